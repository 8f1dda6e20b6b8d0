//! A file that takes its name only when it is ready, so that no reader sees a part and no failure costs the old one.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, OFlags};

use super::place::Place;

/// Private from the start: a recording holds kernel addresses, and others' file names.
pub struct Draft {
    pub file: File,
    place: Place,
    name: OsString,
}

pub fn write_atomically(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let mut draft = Draft::new(Place::of(path)?)?;
    fill(&mut draft.file)?;
    draft.publish()
}

impl Draft {
    pub fn new(mut place: Place) -> io::Result<Self> {
        if place.entry.is_handed_over && place.kind().is_some_and(FileType::is_file) {
            place = Place::of(&place.folder_path.join(&place.entry.name).canonicalize()?)?;
        }
        place.refuse_lure()?;
        if !place.kind().is_none_or(FileType::is_file) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
        }
        let random: String = std::iter::repeat_with(fastrand::alphanumeric).take(10).collect();
        let name = OsString::from(format!(".prof{random}"));
        Ok(Self { file: place.create_new(&name, OFlags::RDWR, 0o600)?, place, name })
    }

    /// For a library that takes no descriptor. It must follow no link in this.
    pub fn path(&self) -> io::Result<PathBuf> {
        Ok(self.place.folder_path.canonicalize()?.join(&self.name))
    }

    /// Adds `.old` to the name of the file that is to be replaced, unless that is empty.
    pub fn keep_old(&self) -> io::Result<()> {
        let (folder, name) = (&self.place.folder, &self.place.entry.name);
        if rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|about| about.st_size > 0) {
            rustix::fs::renameat(folder, name, folder, Path::new(name).with_added_extension("old"))?;
        }
        Ok(())
    }

    pub fn publish(self) -> io::Result<()> {
        let Place { folder, entry, .. } = &self.place;
        Ok(rustix::fs::renameat(folder, &self.name, folder, &entry.name)?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // Once it is published, there is no such name.
        let _ = rustix::fs::unlinkat(&self.place.folder, &self.name, AtFlags::empty());
    }
}
