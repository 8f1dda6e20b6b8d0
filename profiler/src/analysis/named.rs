//! A recording reduced to names: each sample with its time, its thread and a path of named frames.
//!
//! It refers to no machine and no symbol table. So it can be drawn, exported, or merged with another.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::Weight;
use super::paths::{PathId, Paths};
use crate::labels::Labels;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FrameKind {
    /// The name of the thread, with which each path starts.
    Thread,
    /// Stands for the callers that a cut stack lacks.
    Cut,
    User,
    Kernel,
    Jit,
}

/// Strings are safe to print, here and below.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NamedFrame {
    pub name: Box<str>,
    pub kind: FrameKind,
    pub is_inlined: bool,
    /// Otherwise the name is made of its file's, and perhaps an address.
    pub has_symbol: bool,
    /// An index into the profile's files.
    pub file: Option<u32>,
    /// The source file and the line in it, if lines were read.
    pub line: Option<(Box<str>, u32)>,
}

impl NamedFrame {
    pub fn marker(name: &str, kind: FrameKind) -> Self {
        Self { name: name.into(), kind, is_inlined: false, has_symbol: true, file: None, line: None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct CodeFile {
    pub name: String,
    pub path: String,
    pub build_id: Option<String>,
}

/// A thread that changes its name or its labels counts as another.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Thread {
    pub name: String,
    pub pid: u32,
    pub tid: u32,
    /// Only an agent's recordings have them.
    #[serde(skip)]
    pub labels: Arc<Labels>,
}

#[derive(Clone, Copy)]
pub struct NamedSample {
    /// Nanoseconds: since 1970 in an agent's recording, and otherwise since the machine started.
    pub time: u64,
    pub period: u64,
    /// More than one where a server has summed them.
    pub samples: u64,
    pub path: PathId,
    /// An index into the profile's threads.
    pub thread: u32,
}

/// The samples of one event.
pub struct Series {
    pub event: String,
    /// Whether periods are nanoseconds, rather than counts.
    pub is_time: bool,
    /// In order of time, and never empty.
    pub samples: Vec<NamedSample>,
}

#[derive(Default)]
pub struct NamedProfile {
    pub series: Vec<Series>,
    pub threads: IndexSet<Thread, RandomState>,
    pub files: IndexSet<CodeFile, RandomState>,
    pub frames: IndexSet<NamedFrame, RandomState>,
    pub paths: Paths,
}

impl NamedSample {
    #[inline]
    pub fn weight(&self) -> Weight {
        Weight { period: self.period, samples: self.samples }
    }
}

impl Series {
    pub fn total(&self) -> Weight {
        let mut total = Weight::default();
        self.samples.iter().for_each(|sample| total += sample.weight());
        total
    }

    /// By path: the weight of the samples that end there.
    pub fn own_weights(&self, paths: &Paths) -> Vec<Weight> {
        let mut weights = vec![Weight::default(); paths.count()];
        self.samples.iter().for_each(|sample| weights[sample.path.index()] += sample.weight());
        weights
    }

    /// The times of the first and the last sample.
    pub fn span(&self) -> (u64, u64) {
        let times = self.samples.iter().map(|sample| sample.time);
        times.fold((u64::MAX, 0), |(first, last), time| (first.min(time), last.max(time)))
    }

    /// The event's name without its modifiers: `cycles` for `cycles:u`. A tracepoint keeps both parts.
    pub fn plain_event(&self) -> &str {
        let is_modifier = |text: &str| text.chars().all(|letter| "ukhpPGHISDWe".contains(letter));
        self.event.rsplit_once(':').filter(|(_, end)| is_modifier(end)).map_or(&self.event, |(name, _)| name)
    }
}

impl NamedProfile {
    /// The innermost frame of a path.
    #[inline]
    pub fn frame(&self, path: PathId) -> &NamedFrame {
        &self.frames[self.paths.frame(path) as usize]
    }

    pub fn file_name(&self, frame: &NamedFrame) -> Option<&str> {
        frame.file.map(|file| self.files[file as usize].name.as_str())
    }

    /// As [`Paths::outward`], without the thread's name.
    #[inline]
    pub fn calls(&self, path: PathId) -> impl Iterator<Item = PathId> {
        self.paths.outward(path).take_while(|&path| self.paths.caller(path) != PathId::EMPTY)
    }

    pub fn add_frame(&mut self, frame: NamedFrame) -> u32 {
        self.frames.insert_full(frame).0 as u32
    }

    /// The samples of each thread that has some.
    pub fn by_thread(&self, series: &Series) -> Vec<(&Thread, Vec<NamedSample>)> {
        let mut all: Vec<_> = self.threads.iter().map(|thread| (thread, Vec::new())).collect();
        series.samples.iter().for_each(|&sample| all[sample.thread as usize].1.push(sample));
        all.retain(|(_, samples)| !samples.is_empty());
        all
    }

    pub fn event_names(&self) -> String {
        self.series.iter().map(|series| series.event.as_str()).collect::<Vec<_>>().join(", ")
    }

    /// The index of the series of the event called `wanted`, or else of the first.
    pub fn choose(&self, wanted: Option<&str>) -> Result<usize> {
        ensure!(
            !self.series.is_empty(),
            "there are no samples: none was recorded, or none passes the filters"
        );
        let Some(wanted) = wanted else { return Ok(0) };
        let is_wanted = |series: &Series| {
            let name = &series.event;
            name == wanted || name.split([':', '/']).next() == Some(wanted) || series.plain_event() == wanted
        };
        let found = self.series.iter().position(is_wanted);
        found.with_context(|| {
            format!("the recording has no samples of that event: it has {}", self.event_names())
        })
    }
}

/// What the name of code is when only its file is known.
pub fn name_of_unknown(file: Option<&str>) -> Box<str> {
    match file.unwrap_or("unknown") {
        file if file.starts_with('[') => file.into(),
        file => format!("[{file}]").into(),
    }
}
