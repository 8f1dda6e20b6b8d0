//! Opens files on the word of other people's processes and files.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};

/// What absolute paths are relative to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Root {
    #[default]
    Own,
    /// Links do not lead out of it.
    Folder(PathBuf),
}

impl Root {
    pub fn of_process(pid: u32) -> Self {
        Self::Folder(format!("/proc/{pid}/root").into())
    }

    /// Opens a regular file. Opening anything else may block, or act on a device.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let handle = self.open_with(path, OFlags::PATH)?;
        if FileType::from_raw_mode(rustix::fs::fstat(&handle)?.st_mode) != FileType::RegularFile {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
        }
        // Through /proc, this is sure to be the file that was checked.
        match File::open(format!("/proc/self/fd/{}", handle.as_raw_fd())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.open_with(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY).map(File::from)
            }
            opened => opened,
        }
    }

    /// A handle that serves only to find what is in the folder.
    pub fn open_folder(&self, path: &Path) -> io::Result<OwnedFd> {
        self.open_with(path, OFlags::PATH | OFlags::DIRECTORY)
    }

    fn open_with(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let flags = flags | OFlags::CLOEXEC;
        Ok(match self {
            Self::Own => rustix::fs::openat(CWD, path, flags, Mode::empty())?,
            Self::Folder(folder) => {
                let folder = rustix::fs::open(
                    folder,
                    OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
                    Mode::empty(),
                )?;
                rustix::fs::openat2(
                    folder,
                    path,
                    flags,
                    Mode::empty(),
                    ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS,
                )?
            }
        })
    }

    /// The path as this process would write it. Links in it may lead out of the root.
    pub fn outer_path(&self, path: &Path) -> PathBuf {
        match self {
            Self::Own => path.to_owned(),
            Self::Folder(folder) => folder.join(path.strip_prefix("/").unwrap_or(path)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_regular_files_inside_the_root_open() {
        let outer = tempfile::tempdir().unwrap();
        let inner = outer.path().join("inner");
        std::fs::create_dir(&inner).unwrap();
        std::fs::write(outer.path().join("secret"), "outer").unwrap();
        std::fs::write(inner.join("secret"), "inner").unwrap();
        symlink("../secret", inner.join("link")).unwrap();
        rustix::fs::mkfifoat(CWD, inner.join("fifo"), Mode::RWXU).unwrap();

        let root = Root::Folder(inner);
        assert_eq!(io::read_to_string(root.open(Path::new("/link")).unwrap()).unwrap(), "inner");
        assert_eq!(root.open(Path::new("/fifo")).unwrap_err().kind(), io::ErrorKind::InvalidInput);
        assert_eq!(Root::Own.open(Path::new("/dev/null")).unwrap_err().kind(), io::ErrorKind::InvalidInput);
    }
}
