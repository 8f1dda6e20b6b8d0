//! The agent's folder: it names recordings when they are whole, mends those that were left, and removes the oldest.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, OFlags};

use crate::files::make_private_folder;
use crate::fleet::Uploads;
use crate::perfdata::extension::Extension;
use crate::perfdata::features::Features;
use crate::perfdata::folder::{Name, SECOND};
use crate::perfdata::reader::Reader;
use crate::perfdata::record::Record;
use crate::perfdata::writer::Writer;
use crate::text::printable_path;

#[derive(Clone, Copy)]
pub struct Retention {
    pub max_bytes: u64,
    pub max_age: Duration,
}

#[derive(Clone, Copy, Default)]
pub struct ShelfFigures {
    pub recordings: u64,
    pub bytes: u64,
    pub written: u64,
    pub recovered: u64,
    pub removed: u64,
}

pub struct Shelf {
    path: PathBuf,
    /// Locked, so that no other agent writes there.
    folder: File,
    retention: Retention,
    /// With their sizes, oldest first.
    finished: Vec<(Name, u64)>,
    /// What a kill or a full disk left unfinished.
    left: Vec<Name>,
    last_number: u64,
    pub figures: ShelfFigures,
    /// Is told of each recording that comes or goes.
    pub uploads: Uploads,
}

impl Shelf {
    pub fn open(path: &Path, retention: Retention) -> Result<Self> {
        let open = || {
            make_private_folder(path)?;
            rustix::fs::accessat(rustix::fs::CWD, path, rustix::fs::Access::WRITE_OK, AtFlags::EACCESS)
                .map_err(io::Error::from)?;
            let folder = File::open(path)?;
            if let Err(std::fs::TryLockError::WouldBlock) = folder.try_lock() {
                bail!("another agent is writing there");
            }
            Ok((Name::all_in(&folder)?, folder))
        };
        let (names, folder) =
            open().with_context(|| format!("cannot keep recordings in {} (--dir)", printable_path(path)))?;
        let mut shelf = Self {
            path: path.to_owned(),
            folder,
            retention,
            finished: Vec::new(),
            left: names.iter().copied().filter(|name| name.span.is_none()).collect(),
            last_number: names.last().map_or(0, |name| name.number),
            figures: ShelfFigures::default(),
            uploads: Uploads::default(),
        };
        names.into_iter().filter(|name| name.span.is_some()).for_each(|name| shelf.add(name));
        Ok(shelf)
    }

    /// Makes the next file, and lets `begin` write its start.
    pub fn create<T>(&mut self, begin: impl FnOnce(File) -> io::Result<T>) -> io::Result<(Name, T)> {
        self.last_number += 1;
        let name = Name { number: self.last_number, span: None };
        let file = name.create_in(&self.folder)?;
        Ok((name, begin(file).inspect_err(|_| self.remove(name))?))
    }

    /// `span` has the times of day between which its samples lie. One that was not `written` is mended later.
    pub fn put_away(&mut self, draft: Name, written: io::Result<()>, span: [u64; 2]) -> io::Result<()> {
        written.and_then(|()| self.publish(draft, span)).inspect_err(|_| self.left.push(draft))?;
        self.figures.written += 1;
        Ok(())
    }

    fn publish(&mut self, draft: Name, [first, last]: [u64; 2]) -> io::Result<()> {
        let name = Name { span: Some((first / SECOND, last.max(first).div_ceil(SECOND))), ..draft };
        rustix::fs::renameat(&self.folder, draft.to_string(), &self.folder, name.to_string())?;
        self.add(name);
        self.uploads.add(name);
        Ok(())
    }

    fn add(&mut self, name: Name) {
        if let Ok(about) = rustix::fs::statat(&self.folder, name.to_string(), AtFlags::SYMLINK_NOFOLLOW) {
            let place = self.finished.partition_point(|(other, _)| *other < name);
            self.finished.insert(place, (name, about.st_size.cast_unsigned()));
        }
    }

    fn remove(&self, name: Name) {
        match rustix::fs::unlinkat(&self.folder, name.to_string(), AtFlags::empty()) {
            Ok(()) | Err(rustix::io::Errno::NOENT) => {}
            Err(error) => log::warn!("cannot remove {name} from {self}: {}", io::Error::from(error)),
        }
    }

    /// Mends what was left, and keeps the limits. The newest recording stays, whatever its size.
    pub fn tidy(&mut self) {
        let (Retention { max_bytes, max_age }, mut kept) = (self.retention, 0u64);
        let oldest = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(max_age).as_secs();
        for draft in std::mem::take(&mut self.left) {
            if let Err(error) = self.recover(draft) {
                log::info!("cannot finish {draft} yet: {error}");
                self.left.push(draft);
            }
        }
        let mut finished = std::mem::take(&mut self.finished);
        finished.reverse();
        finished.retain(|&(name, bytes)| {
            let fits = kept == 0 || kept.saturating_add(bytes) <= max_bytes;
            let stays = fits && name.span.is_some_and(|(_, end)| end >= oldest);
            kept = if stays {
                kept + bytes
            } else if fits {
                kept
            } else {
                u64::MAX
            };
            if !stays {
                self.remove(name);
                self.uploads.forget(name);
                self.figures.removed += 1;
            }
            stays
        });
        finished.reverse();
        (self.figures.recordings, self.figures.bytes) =
            (finished.len() as u64, finished.iter().map(|(_, bytes)| bytes).sum());
        self.finished = finished;
    }

    /// Gives a recording its closing sections and its name. One without samples is removed.
    fn recover(&mut self, draft: Name) -> io::Result<()> {
        let file = match draft.open_in(&self.folder, OFlags::RDWR) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => file?,
        };
        let Some((reader, times, clock_offset)) = survey(file.try_clone()?) else {
            self.remove(draft);
            return Ok(());
        };
        Writer::resume(file, &reader)
            .finish(&Features { sample_times: Some(times), ..Features::default() })?;
        self.publish(draft, times.map(|time| time.wrapping_add(clock_offset)))?;
        self.figures.recovered += 1;
        log::warn!("recovered {draft}, which was left unfinished");
        Ok(())
    }
}

/// Reads all of a recording, for the times of its first and its last sample, and the offset of its clock.
fn survey(file: File) -> Option<(Reader, [u64; 2], u64)> {
    let mut reader = Reader::open(file).ok()?;
    let (mut times, mut offset) = (None, None);
    while let Some(batch) = reader.next_batch(Default::default()) {
        for (origin, record) in batch.iter().filter_map(|(_, bytes)| reader.metadata.events.parse(bytes)) {
            match record {
                Record::Sample(_) => times.get_or_insert([origin.time; 2])[1] = origin.time,
                Record::Extension(Extension::Beginning { clock_offset, .. }) => offset = Some(clock_offset),
                _ => {}
            }
        }
    }
    Some((reader, times?, offset?))
}

impl fmt::Display for Shelf {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&printable_path(&self.path))
    }
}
