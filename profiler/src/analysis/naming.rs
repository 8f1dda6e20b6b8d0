//! Makes a [`NamedProfile`] of samples, a stretch at a time, in two halves that can run side by side.
//!
//! The [`Namer`] needs the machine and its symbols. The [`PathFinder`] gets only numbers from it.

use foldhash::fast::RandomState;
use hashbrown::HashMap;
use indexmap::IndexSet;

use super::named::{
    CodeFile, FrameKind, NamedFrame, NamedProfile, NamedSample, Series, Thread, name_of_unknown,
};
use super::paths::{PathId, Paths};
use super::{Hit, StackId, StackList};
use crate::machine::{CommId, ImageId, ImageKind, LabelsId, Machine};
use crate::perfdata::events::Event;
use crate::perfdata::sys::{PERF_COUNT_SW_TASK_CLOCK, PERF_TYPE_SOFTWARE};
use crate::symbols::{Frame, Names, Naming, SiteId};

/// The number of the frame `[cut]`.
const CUT: u32 = 0;
/// How many threads have their last path remembered.
const RECENT_THREADS: usize = 32;

struct Pending {
    time: u64,
    period: u64,
    samples: u64,
    stack: StackId,
    event: u32,
    /// An index into the namer's threads.
    thread: u32,
}

/// Small, since a large program's do not fit the CPU's cache.
#[derive(Clone, Copy)]
struct SiteFrames {
    function: u32,
    /// Where its inlined frames end, in the list of all sites'. They start where those of the site before end.
    inlined_end: u32,
}

/// Some samples, and the numbers of what is new in them.
#[derive(Default)]
pub struct Stretch {
    samples: Vec<Pending>,
    stacks: StackList,
    /// The profile's thread, and the frame of its name.
    threads: Vec<(u32, u32)>,
    sites: Vec<SiteFrames>,
    /// Each site's, outermost first.
    inlined: Vec<u32>,
}

pub struct Namer {
    profile: NamedProfile,
    samples: Vec<Pending>,
    threads: IndexSet<(u32, u32, CommId, LabelsId), RandomState>,
    frames: HashMap<Frame, u32>,
    files: HashMap<ImageId, u32>,
    named_threads: usize,
    named_sites: usize,
    inlined_frames: usize,
}

impl Default for Namer {
    fn default() -> Self {
        Self {
            profile: NamedProfile {
                frames: IndexSet::from_iter([NamedFrame::marker("[cut]", FrameKind::Cut)]),
                ..NamedProfile::default()
            },
            samples: Vec::new(),
            threads: IndexSet::default(),
            frames: HashMap::new(),
            files: HashMap::new(),
            named_threads: 0,
            named_sites: 0,
            inlined_frames: 0,
        }
    }
}

impl Namer {
    #[inline]
    pub fn add(&mut self, Hit { origin, comm, labels, stack, period, samples, .. }: Hit) {
        let thread = self.threads.insert_full((origin.pid, origin.tid, comm, labels)).0 as u32;
        self.samples.push(Pending {
            time: origin.time,
            period,
            samples,
            stack,
            event: origin.event as u32,
            thread,
        });
    }

    /// How many samples the next stretch has so far.
    pub fn pending(&self) -> usize {
        self.samples.len()
    }

    /// `stacks` are those of the samples since the last call.
    pub fn take_stretch(&mut self, stacks: StackList, names: &Names, machine: &Machine) -> Stretch {
        let samples = Vec::with_capacity(self.samples.len());
        let samples = std::mem::replace(&mut self.samples, samples);
        let mut stretch = Stretch { samples, stacks, ..Stretch::default() };
        for &(pid, tid, comm, labels) in
            &self.threads[std::mem::replace(&mut self.named_threads, self.threads.len())..]
        {
            let name =
                Some(machine.comm_name(comm)).filter(|name| !name.trim().is_empty()).unwrap_or("[no name]");
            let thread = Thread { name: name.to_owned(), pid, tid, labels: machine.labels[labels].clone() };
            let thread = self.profile.threads.insert_full(thread).0 as u32;
            stretch
                .threads
                .push((thread, self.profile.add_frame(NamedFrame::marker(name, FrameKind::Thread))));
        }
        for site in std::mem::replace(&mut self.named_sites, names.site_count())..names.site_count() {
            let frames = names.frames(SiteId(site as u32)).iter().rev();
            let mut numbers = frames.map(|&frame| self.number(frame, names, machine));
            let function = numbers.next().expect("each site ends in a function");
            stretch.inlined.extend(numbers);
            stretch.sites.push(SiteFrames {
                function,
                inlined_end: (self.inlined_frames + stretch.inlined.len()) as u32,
            });
        }
        self.inlined_frames += stretch.inlined.len();
        stretch
    }

    fn number(&mut self, frame: Frame, names: &Names, machine: &Machine) -> u32 {
        *self.frames.entry(frame).or_insert_with(|| {
            let mut add = |image| self.profile.files.insert_full(code_file(image, machine)).0 as u32;
            let image = names.function(frame.function).image;
            let file = image.map(|image| *self.files.entry(image).or_insert_with(|| add(image)));
            self.profile.add_frame(name_frame(frame, file, names, machine))
        })
    }

    /// `finder` has had all stretches.
    pub fn finish(self, finder: PathFinder, events: &[Event]) -> NamedProfile {
        let sampled = events.iter().zip(finder.samples).filter(|(_, samples)| !samples.is_empty());
        let series = sampled.map(|(Event { name, attr, .. }, mut samples)| {
            // The clock of an agent may have been set back.
            if !samples.is_sorted_by_key(|sample| sample.time) {
                samples.sort_by_key(|sample| sample.time);
            }
            let is_time = attr.kind == PERF_TYPE_SOFTWARE && attr.config <= PERF_COUNT_SW_TASK_CLOCK.into();
            Series { event: name.clone(), is_time, samples }
        });
        NamedProfile { series: series.collect(), paths: finder.paths, ..self.profile }
    }
}

/// Turns stacks of sites into paths.
#[derive(Default)]
pub struct PathFinder {
    paths: Paths,
    /// By event.
    samples: Vec<Vec<NamedSample>>,
    /// The profile's thread, and the path of its name.
    threads: Vec<(u32, PathId)>,
    sites: Vec<SiteFrames>,
    inlined: Vec<u32>,
    /// By thread: where its last new path started, and its sites with their paths. Most of the next is the same.
    recent: [(PathId, Vec<(SiteId, PathId)>); RECENT_THREADS],
}

impl PathFinder {
    pub fn add(&mut self, stretch: Stretch) {
        for (thread, name) in stretch.threads {
            self.threads.push((thread, self.paths.extend(PathId::EMPTY, name)));
        }
        self.sites.extend(stretch.sites);
        self.inlined.extend(stretch.inlined);

        // By stack: the thread name under which it was last seen, and its path there.
        let stack_count = stretch.samples.iter().map(|sample| sample.stack.index() + 1).max().unwrap_or(0);
        let mut known = vec![(PathId::EMPTY, PathId::EMPTY); stack_count];
        for Pending { time, period, samples, stack, event, thread } in stretch.samples {
            let ((thread, name), known) = (self.threads[thread as usize], &mut known[stack.index()]);
            if known.0 != name {
                let is_cut = stretch.stacks.end(stack).is_cut();
                let start = if is_cut { self.paths.extend(name, CUT) } else { name };
                *known = (name, self.walk(thread, start, stretch.stacks.get(stack)));
            }
            if self.samples.len() <= event as usize {
                self.samples.resize_with(event as usize + 1, Vec::new);
            }
            self.samples[event as usize].push(NamedSample { time, period, samples, thread, path: known.1 });
        }
    }

    fn walk(&mut self, thread: u32, start: PathId, sites: &[SiteId]) -> PathId {
        let (sites, (last_start, last)) =
            (sites.iter().rev(), &mut self.recent[thread as usize % RECENT_THREADS]);
        let shared = sites.clone().zip(&*last).take_while(|(site, (before, _))| *site == before).count();
        last.truncate(if std::mem::replace(last_start, start) == start { shared } else { 0 });
        let mut path = last.last().map_or(start, |&(_, path)| path);
        for &site in sites.skip(last.len()) {
            let SiteFrames { function, inlined_end } = self.sites[site.0 as usize];
            let inlined_start = self.sites[..site.0 as usize].last().map_or(0, |before| before.inlined_end);
            let inlined = &self.inlined[inlined_start as usize..inlined_end as usize];
            path = self.paths.extend(path, function);
            path = inlined.iter().fold(path, |path, &frame| self.paths.extend(path, frame));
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
