//! Opens files on the word of other people's processes and files.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::files::Place;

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

    /// Opens only a regular file.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        self.place(path)?.open_regular(OFlags::RDONLY)
    }

    /// A handle that serves only to find what is in the folder.
    pub fn open_folder(&self, path: &Path) -> io::Result<OwnedFd> {
        Ok(self.place(path)?.open(OFlags::PATH | OFlags::DIRECTORY)?.into())
    }

    fn place(&self, path: &Path) -> io::Result<Place> {
        match self {
            Self::Own => Place::of(path),
            Self::Folder(folder) => Place::within(folder, path),
        }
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

    use rustix::fs::{CWD, Mode};

    use super::*;

    #[test]
    fn only_regular_files_inside_the_root_open() {
        let outer = tempfile::tempdir().unwrap();
        let inner = outer.path().join("inner");
        std::fs::create_dir(&inner).unwrap();
        std::fs::write(outer.path().join("secret"), "outer").unwrap();
        std::fs::write(inner.join("secret"), "inner").unwrap();
        symlink("../secret", inner.join("link")).unwrap();
        symlink("/./../link", inner.join("absolute")).unwrap();
        symlink("loop", inner.join("loop")).unwrap();
        rustix::fs::mkfifoat(CWD, inner.join("fifo"), Mode::RWXU).unwrap();

        let root = Root::Folder(inner);
        for path in ["/link", "absolute", "../secret"] {
            assert_eq!(io::read_to_string(root.open(Path::new(path)).unwrap()).unwrap(), "inner");
        }
        assert_eq!(root.open(Path::new("loop")).unwrap_err().raw_os_error(), Some(libc::ELOOP));
        assert_eq!(root.open(Path::new("/fifo")).unwrap_err().kind(), io::ErrorKind::InvalidInput);
        assert_eq!(Root::Own.open(Path::new("/dev/null")).unwrap_err().kind(), io::ErrorKind::InvalidInput);
    }
}
