//! What the commands that turn a recording into another file share: reading it, and writing that file.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use rustix::fs::FileType;

use super::fleet::as_url;
use super::global::{Global, print};
use super::reading::{Opened, Reading};
use crate::analysis::named::{NamedProfile, Series};
use crate::files::{self, Draft, Place};
use crate::perfdata::payload::OFF_CPU_EVENT;
use crate::replay::Replay;
use crate::symbols::Detail;
use crate::text::{base_name, printable_path};

/// A file, or standard output.
pub struct Destination(PathBuf);

impl Destination {
    /// Fails now, so that no recording is lost to a mistake in the name.
    pub fn new(path: PathBuf) -> Result<Self> {
        let check = || {
            let place = Place::of(&path)?;
            ensure!(place.kind() != Some(FileType::Directory), "it is a folder");
            match place.kind() {
                None => drop(Draft::new(place)?),
                Some(FileType::RegularFile) => drop(place.create(true)?),
                Some(_) => {}
            }
            Ok(())
        };
        if path != Path::new("-") {
            check().with_context(|| format!("cannot write to {}", printable_path(&path)))?;
        }
        Ok(Self(path))
    }

    pub fn write(&self, write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
        if self.0 == Path::new("-") {
            return print(|out| Ok(write(out)?));
        }
        let name = printable_path(&self.0);
        let file = files::create(&self.0, false).map(|file| BufWriter::with_capacity(64 << 10, file));
        let written = file.and_then(|mut out| write(&mut out).and_then(|()| out.flush()));
        written.with_context(|| format!("cannot write to {name}"))?;
        log::warn!("wrote {name}");
        Ok(())
    }
}

pub fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// Plays all of it. Also gives what was cut or lost, which the user has been told.
pub fn read_named(mut replay: Replay) -> (NamedProfile, Vec<String>) {
    let profile = replay.named();
    let problems = replay.quality.problems();
    replay.finish();
    (profile, problems)
}

pub struct Loaded {
    pub profile: NamedProfile,
    pub problems: Vec<String>,
    /// The index of the series that `-e` names, or else of the first.
    pub chosen: usize,
    was_chosen_by_user: bool,
    /// The command that was recorded, or the name of the file.
    pub title: String,
    pub ended: SystemTime,
}

impl Loaded {
    /// For output that holds one event.
    pub fn only_series(&self) -> &Series {
        if !self.was_chosen_by_user && self.profile.series.len() > 1 {
            log::warn!("showing the first of {}: choose another with -e", self.profile.event_names());
        }
        &self.profile.series[self.chosen]
    }
}

/// Reads or records, and lets `write` fill the file at `path`. Gives the exit status.
pub fn convert(
    mut reading: Reading,
    global: &Global,
    with_lines: bool,
    path: PathBuf,
    write: impl FnOnce(&Loaded, &mut dyn Write) -> std::io::Result<()>,
) -> Result<u8> {
    let records = reading.records(true);
    reading.check_output(&path, records)?;
    let destination = Destination::new(path)?;
    // For a file, -e chooses among its events.
    let off_cpu = reading.sampling.off_cpu.then(|| OFF_CPU_EVENT.to_owned());
    let event = if records { off_cpu } else { reading.sampling.events.lists.pop().map(|list| list.text) };
    let source = if records { "Live recording".into() } else { printable_path(reading.input()) };
    let source = if as_url(Path::new(&*source)).is_some() { &source } else { base_name(&source) };
    let title = reading.describe().unwrap_or_else(|| source.to_owned());
    let detail = Detail { inlined: reading.shows_inlined(), lines: with_lines, ..Detail::default() };
    let Opened { replay, status } = reading.open(global, records, detail, true)?;
    let ended = replay.metadata.modified.unwrap_or_else(SystemTime::now);
    let (profile, problems) = read_named(replay);
    match profile.choose(event.as_deref()) {
        // The command's own failure is the likely cause, and so gives the status.
        Err(error) if status != 0 => log::error!("{error:#}"),
        chosen => {
            let was_chosen_by_user = event.is_some();
            let loaded = Loaded { profile, problems, chosen: chosen?, was_chosen_by_user, title, ended };
            destination.write(|out| write(&loaded, out))?;
        }
    }
    Ok(status)
}
