//! The file that a recording goes to. An earlier one stays as it is until recording has begun.

use std::fmt;
use std::fs::File;
use std::io::{IsTerminal, Seek};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FileType, MemfdFlags};

use crate::files::{Draft, Place};
use crate::text::printable_path;

pub struct Output {
    file: File,
    path: Option<PathBuf>,
    draft: Option<Draft>,
    is_pipe: bool,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self> {
        if path == Path::new("-") || path == Path::new("/dev/stdout") {
            ensure!(
                !std::io::stdout().is_terminal(),
                "a recording is no text for a terminal: send it into a pipe, or name a file with -o"
            );
            return Ok(Self::stream(std::io::stdout().as_fd().try_clone_to_owned()?.into()));
        }
        let create = || {
            // It is the file behind a link that makes way, never the link.
            let (place, path) = (Place::of(path)?, Some(path.to_owned()));
            Ok::<_, std::io::Error>(match place.kind() {
                Some(FileType::Fifo) => Self::stream(place.create(false)?),
                Some(FileType::CharacterDevice) => {
                    Self { file: place.create(false)?, path, draft: None, is_pipe: false }
                }
                _ => {
                    let draft = Draft::new(place)?;
                    Self { file: draft.file.try_clone()?, path, draft: Some(draft), is_pipe: false }
                }
            })
        };
        create().with_context(|| format!("cannot write to {}", printable_path(path)))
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
        let name = printable_path(path);
        draft.keep_old().with_context(|| format!("cannot keep the last recording as {name}.old"))?;
        draft.publish().with_context(|| format!("cannot write to {name}"))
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
