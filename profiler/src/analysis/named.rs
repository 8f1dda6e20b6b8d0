//! A recording reduced to names: each sample with its time, its thread and a path of named frames.
//!
//! It refers to no machine and no symbol table. So it can be drawn, exported, or merged with another.

use anyhow::{Context, Result, ensure};
use foldhash::fast::RandomState;
use hashbrown::HashMap;
use indexmap::IndexSet;

use super::paths::{PathId, Paths};
use super::{Hit, StackId, StackList, Weight};
use crate::machine::{CommId, ImageId, ImageKind, Machine};
use crate::perfdata::events::Event;
use crate::perfdata::sys::{PERF_COUNT_SW_TASK_CLOCK, PERF_TYPE_SOFTWARE};
use crate::symbols::{Frame, Names, Naming, SiteId};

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
    fn marker(name: &str, kind: FrameKind) -> Self {
        Self { name: name.into(), kind, is_inlined: false, has_symbol: true, file: None, line: None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct CodeFile {
    pub name: String,
    pub path: String,
    pub build_id: Option<String>,
}

/// A thread that changes its name counts as another.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Thread {
    pub name: String,
    pub pid: u32,
    pub tid: u32,
}

#[derive(Clone, Copy)]
pub struct NamedSample {
    pub time: u64,
    pub period: u64,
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
        Weight { period: self.period, samples: 1 }
    }
}

impl Series {
    pub fn total(&self) -> Weight {
        let period = self.samples.iter().fold(0, |sum: u64, sample| sum.wrapping_add(sample.period));
        Weight { period, samples: self.samples.len() as u64 }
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

/// Keeps samples until their stacks have names.
#[derive(Default)]
pub struct Collector {
    threads: IndexSet<(u32, u32, CommId), RandomState>,
    /// By event: the time, period, stack and thread of each.
    samples: Vec<Vec<(u64, u64, StackId, u32)>>,
}

impl Collector {
    #[inline]
    pub fn add(&mut self, Hit { origin, comm, stack, period, .. }: Hit) {
        if self.samples.len() <= origin.event {
            self.samples.resize_with(origin.event + 1, Vec::new);
        }
        let thread = self.threads.insert_full((origin.pid, origin.tid, comm)).0 as u32;
        self.samples[origin.event].push((origin.time, period, stack, thread));
    }

    pub fn finish(
        self,
        events: &[Event],
        stacks: &StackList,
        names: &Names,
        machine: &Machine,
    ) -> NamedProfile {
        let mut profile = NamedProfile::default();
        let mut threads = Vec::new();
        for (pid, tid, comm) in self.threads {
            let name =
                Some(machine.comm_name(comm)).filter(|name| !name.trim().is_empty()).unwrap_or("[no name]");
            let frame = profile.add_frame(NamedFrame::marker(name, FrameKind::Thread));
            let thread = profile.threads.insert_full(Thread { name: name.to_owned(), pid, tid }).0 as u32;
            threads.push((thread, profile.paths.extend(PathId::EMPTY, frame)));
        }
        let mut finder = PathFinder::new(&mut profile, stacks, names, machine);
        for (event, samples) in events.iter().zip(self.samples).filter(|(_, samples)| !samples.is_empty()) {
            let named = samples.into_iter().map(|(time, period, stack, thread)| {
                let (thread, start) = threads[thread as usize];
                NamedSample { time, period, thread, path: finder.find(&mut profile.paths, start, stack) }
            });
            let (samples, attr) = (named.collect(), &event.attr);
            let is_time = attr.kind == PERF_TYPE_SOFTWARE && attr.config <= PERF_COUNT_SW_TASK_CLOCK.into();
            profile.series.push(Series { event: event.name.clone(), is_time, samples });
        }
        profile
    }
}

/// Turns stacks of sites into paths, each distinct one once.
struct PathFinder<'a> {
    stacks: &'a StackList,
    names: &'a Names,
    /// The named frame for each frame of `names`.
    frames: Vec<u32>,
    cut: u32,
    /// By stack: the thread name under which it was first seen, and its path there.
    first: Vec<(PathId, PathId)>,
    others: HashMap<(PathId, StackId), PathId>,
    /// Where the last new path started, and its sites with their paths. Most of the next is the same.
    last: (PathId, Vec<(SiteId, PathId)>),
}

impl<'a> PathFinder<'a> {
    fn new(profile: &mut NamedProfile, stacks: &'a StackList, names: &'a Names, machine: &Machine) -> Self {
        let (mut known, mut files) = (HashMap::new(), HashMap::new());
        let number = |&frame: &Frame| {
            *known.entry(frame).or_insert_with(|| {
                let image = names.function(frame.function).image;
                let mut add = |image| profile.files.insert_full(code_file(image, machine)).0 as u32;
                let file = image.map(|image| *files.entry(image).or_insert_with(|| add(image)));
                profile.add_frame(name_frame(frame, file, names, machine))
            })
        };
        let frames = names.all_frames().iter().map(number).collect();
        let cut = profile.add_frame(NamedFrame::marker("[cut]", FrameKind::Cut));
        let (first, others, last) = (Vec::new(), HashMap::new(), (PathId::EMPTY, Vec::new()));
        Self { stacks, names, frames, cut, first, others, last }
    }

    #[inline]
    fn find(&mut self, paths: &mut Paths, thread: PathId, stack: StackId) -> PathId {
        if self.first.len() <= stack.index() {
            self.first.resize(stack.index() + 1, (PathId::EMPTY, PathId::EMPTY));
        }
        let (first_thread, path) = self.first[stack.index()];
        if first_thread == thread {
            return path;
        }
        if first_thread == PathId::EMPTY {
            let path = self.walk(paths, thread, stack);
            self.first[stack.index()] = (thread, path);
            return path;
        }
        self.others.get(&(thread, stack)).copied().unwrap_or_else(|| {
            let path = self.walk(paths, thread, stack);
            *self.others.entry((thread, stack)).or_insert(path)
        })
    }

    fn walk(&mut self, paths: &mut Paths, thread: PathId, stack: StackId) -> PathId {
        let start = if self.stacks.end(stack).is_cut() { paths.extend(thread, self.cut) } else { thread };
        let (sites, (last_start, last)) = (self.stacks.get(stack).iter().rev(), &mut self.last);
        let shared = sites.clone().zip(&*last).take_while(|(site, (before, _))| *site == before).count();
        last.truncate(if std::mem::replace(last_start, start) == start { shared } else { 0 });
        let mut path = last.last().map_or(start, |&(_, path)| path);
        for &site in sites.skip(last.len()) {
            let frames = self.frames[self.names.frame_range(site)].iter().rev();
            path = frames.fold(path, |path, &frame| paths.extend(path, frame));
            last.push((site, path));
        }
        path
    }
}

fn code_file(image: ImageId, machine: &Machine) -> CodeFile {
    let image = &machine.images[image];
    let build_id = machine.images.build_id(image).map(|id| id.to_string());
    CodeFile { name: image.short_name().to_owned(), path: image.name.clone(), build_id }
}

fn name_frame(frame: Frame, file: Option<u32>, names: &Names, machine: &Machine) -> NamedFrame {
    let function = names.function(frame.function);
    let image = function.image.map(|image| &machine.images[image]);
    NamedFrame {
        // A frame for each address would be too narrow to see.
        name: match function.naming {
            Naming::Address(_) => name_of_unknown(image.map(|image| image.short_name())),
            _ => function.name.clone(),
        },
        kind: match image.map(|image| &image.kind) {
            _ if function.in_kernel => FrameKind::Kernel,
            Some(ImageKind::Anonymous) => FrameKind::Jit,
            _ => FrameKind::User,
        },
        is_inlined: function.naming == Naming::Inlined,
        has_symbol: function.unnamed().is_none(),
        file,
        line: frame.line.map(|line| (names.file(line).into(), line.number)),
    }
}
