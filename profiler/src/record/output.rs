//! The file that a recording goes to. An earlier one stays as it is until recording has begun.

use std::fmt;
use std::fs::File;
use std::io::{IsTerminal, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::MemfdFlags;
use tempfile::TempPath;

use crate::text::printable_path;

pub struct Output {
    file: File,
    path: Option<PathBuf>,
    /// The name that the file has until it is published.
    draft: Option<TempPath>,
    is_pipe: bool,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self> {
        let is_own = |about: &std::fs::Metadata| {
            about.uid() == 0 || about.uid() == rustix::process::geteuid().as_raw()
        };
        if path == Path::new("-") || path == Path::new("/dev/stdout") {
            ensure!(
                !std::io::stdout().is_terminal(),
                "a recording is no text for a terminal: send it into a pipe, or name a file with -o"
            );
            return Ok(Self::stream(std::io::stdout().as_fd().try_clone_to_owned()?.into()));
        } else if path.metadata().is_ok_and(|about| about.file_type().is_fifo() && is_own(&about))
            && path.symlink_metadata().is_ok_and(|about| is_own(&about))
        {
            return Ok(Self::stream(
                File::options()
                    .write(true)
                    .open(path)
                    .with_context(|| format!("cannot write to {}", printable_path(path)))?,
            ));
        }
        // It is the file behind a link that makes way, never the link.
        let target = if path.is_symlink() { path.canonicalize().ok() } else { None };
        let (given, path) = (path, target.as_deref().unwrap_or(path));
        let create = || {
            // Another user may have laid the link, to have root replace any file.
            let is_trusted =
                !given.is_symlink() || given.symlink_metadata().is_ok_and(|about| is_own(&about));
            ensure!(is_trusted && !path.is_symlink(), "it is another user's link, or leads to no file");
            match path.metadata().map(|about| about.file_type()) {
                Ok(kind) if kind.is_char_device() => Ok((File::options().write(true).open(path)?, None)),
                Ok(kind) if !kind.is_file() => anyhow::bail!("it is not a regular file"),
                _ => {
                    // Private from the start: a recording holds kernel addresses, and others' file names.
                    let folder =
                        path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
                    let draft = tempfile::Builder::new().prefix(".prof").tempfile_in(folder);
                    let (file, name) =
                        draft.map_err(|error| std::io::Error::from(error.kind()))?.into_parts();
                    Ok((file, Some(name)))
                }
            }
        };
        let (file, draft) = create().with_context(|| format!("cannot write to {}", printable_path(given)))?;
        Ok(Self { file, path: Some(path.to_owned()), draft, is_pipe: false })
    }

    /// For a recording that is only made to be shown.
    pub fn in_memory() -> Result<Self> {
        Ok(Self {
            file: rustix::fs::memfd_create("recording", MemfdFlags::CLOEXEC)?.into(),
            path: None,
            draft: None,
            is_pipe: false,
        })
    }

    /// With the layout of a pipe, whatever kind of file it is.
    pub fn stream(file: File) -> Self {
        // A larger pipe means fewer switches between us and its reader. It fails on anything else.
        let _ = rustix::pipe::fcntl_setpipe_size(&file, 1 << 20);
        Self { file, path: None, draft: None, is_pipe: true }
    }

    pub fn is_pipe(&self) -> bool {
        self.is_pipe
    }

    pub fn file(&self) -> Result<File> {
        Ok(self.file.try_clone()?)
    }

    pub fn publish(&mut self) -> Result<()> {
        let (Some(draft), Some(path)) = (self.draft.take(), &self.path) else { return Ok(()) };
        if path.symlink_metadata().is_ok_and(|about| about.len() > 0) {
            let old = path.with_added_extension("old");
            std::fs::rename(path, &old)
                .with_context(|| format!("cannot keep the last recording as {}", printable_path(&old)))?;
        }
        draft.persist(path).with_context(|| format!("cannot write to {}", printable_path(path)))
    }

    pub fn into_file(mut self) -> Result<File> {
        self.file.rewind()?;
        Ok(self.file)
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(
            &self
                .path
                .as_deref()
                .map_or(if self.is_pipe { "the pipe" } else { "memory" }.into(), printable_path),
        )
    }
}
