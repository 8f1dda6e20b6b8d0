//! The probes that `prof probe` has defined. They are only text, and are armed while a command uses them.
//! docs/format.md describes the file.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::subject::Source;
use crate::files::{make_private_folder, write_atomically};
use crate::text::printable_path;

const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Saved {
    pub source: Source,
    /// What the file was when the probe was defined.
    pub identity: String,
    pub site: String,
    pub arguments: String,
    /// How many sites it had.
    pub sites: usize,
    pub events: Vec<SavedEvent>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedEvent {
    pub group: String,
    pub name: String,
    /// Which of the sites, in order of address.
    pub site: usize,
}

#[derive(Serialize, Deserialize)]
struct Content<P> {
    version: u32,
    probes: P,
}

/// An event's name, and what it is on.
pub type Listed = (String, String);

pub struct Store {
    pub(super) probes: Vec<Saved>,
    /// Held while it may be changed.
    lock: Option<File>,
}

impl SavedEvent {
    pub fn full_name(&self) -> String {
        format!("{}:{}", self.group, self.name)
    }

    /// A pattern without a group is for any.
    pub fn is_like(&self, pattern: &str) -> bool {
        WildMatch::new(pattern).matches(&if pattern.contains(':') {
            self.full_name()
        } else {
            self.name.clone()
        })
    }
}

impl Saved {
    /// `on find:10 in ./app with name`
    pub fn about(&self) -> String {
        let place = match &self.source {
            Source::File(path) => format!(" in {}", printable_path(path)),
            Source::Kernel { module, .. } => {
                module.as_ref().map(|module| format!(" in {module}")).unwrap_or_default()
            }
        };
        crate::text::printable(
            format!(
                "on {}{place}{}{}",
                self.site,
                if self.arguments.is_empty() { "" } else { " with " },
                self.arguments
            )
            .as_bytes(),
        )
        .into_owned()
    }
}

fn folder() -> Result<PathBuf> {
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let home = chosen.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(home.context("there is no home folder to keep probes in: set XDG_STATE_HOME")?.join("prof"))
}

impl Store {
    /// Empty if nothing was ever saved.
    pub fn read() -> Result<Self> {
        let Some(path) = folder().ok().map(|folder| folder.join("probes.json")).filter(|path| path.exists())
        else {
            return Ok(Self { probes: Vec::new(), lock: None });
        };
        let read = || {
            make_private_folder(&folder()?)?;
            let bytes = std::fs::read(&path)?;
            let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
            let Content { version, .. } = serde_json::from_slice::<Content<serde::de::IgnoredAny>>(bytes)?;
            ensure!(version <= VERSION, "a later version of prof wrote it");
            Ok(serde_json::from_slice::<Content<Vec<Saved>>>(bytes)?.probes)
        };
        Ok(Self {
            probes: read()
                .with_context(|| format!("cannot read the saved probes in {}", printable_path(&path)))?,
            lock: None,
        })
    }

    /// Waits for any other prof that is changing them.
    pub fn read_to_change() -> Result<Self> {
        let folder = folder()?;
        let lock = make_private_folder(&folder)
            .and_then(|()| File::open(&folder))
            .and_then(|folder| folder.lock().map(|()| folder));
        let lock = lock.with_context(|| format!("cannot keep probes in {}", printable_path(&folder)))?;
        Ok(Self { lock: Some(lock), ..Self::read()? })
    }

    pub fn save(self) -> Result<()> {
        assert!(self.lock.is_some(), "it was read to be changed");
        let (path, content) =
            (folder()?.join("probes.json"), Content { version: VERSION, probes: &self.probes });
        let write = |file: &mut File| {
            serde_json::to_vec_pretty(&content)
                .map_err(io::Error::from)
                .and_then(|text| file.write_all(&text))
        };
        write_atomically(&path, write).with_context(|| format!("cannot write to {}", printable_path(&path)))
    }

    pub fn list(&self, pattern: &str) -> Vec<Listed> {
        let events =
            self.probes.iter().flat_map(|probe| probe.events.iter().map(move |event| (event, probe)));
        let mut all: Vec<_> = events
            .filter(|(event, _)| event.is_like(pattern))
            .map(|(event, probe)| (event.full_name(), probe.about()))
            .collect();
        all.sort();
        all
    }

    /// Gives the names of those that were there.
    pub fn remove(&mut self, pattern: &str) -> Vec<String> {
        let removed = self.probes.iter_mut().flat_map(|probe| {
            probe.events.extract_if(.., |event| event.is_like(pattern)).collect::<Vec<_>>()
        });
        let removed = removed.map(|event| event.full_name()).collect();
        self.probes.retain(|probe| !probe.events.is_empty());
        removed
    }
}
