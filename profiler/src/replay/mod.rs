//! Plays a recording back: its records in order, through the machine, into samples with interned stacks.

mod contention;
pub mod copies;
mod filter;
mod named;
mod switches;
mod unnamed;

use std::collections::BTreeSet;
use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result};
use hashbrown::HashMap;
use profiler_common::step::End;

use self::copies::{Copies, Unwound, has_copies};
pub use self::filter::{Filter, TimeRanges};
use self::unnamed::UnnamedTally;
use crate::analysis::{Hit, RawStack, Selection, StackId, StackList, Stacks};
use crate::binary::Locator;
use crate::jit;
use crate::labels::Slice;
use crate::machine::{ImageId, KERNEL_NAME, MAX_MAPPINGS, Machine};
use crate::perfdata::attr::flag;
use crate::perfdata::batches::Batches;
use crate::perfdata::extension::Extension;
use crate::perfdata::folder::{FolderReader, Name};
use crate::perfdata::framing::{Origin, kind};
use crate::perfdata::payload::{self, SUMS_MARK};
use crate::perfdata::python::PythonFrame;
use crate::perfdata::reader::{Metadata, Reader};
use crate::perfdata::record::{BuildIdEntry, Record};
use crate::perfdata::sample::Sample;
use crate::perfdata::stream::Summary;
use crate::perfdata::sys::{PERF_SAMPLE_BRANCH_CALL_STACK, PERF_SAMPLE_READ};
use crate::quality::Quality;
use crate::symbols::{Detail, KernelFiles, RecordedKernel, Symbolizer};
use crate::text::count;

/// A recording, and how to call it in messages.
pub struct Input {
    pub file: File,
    pub name: String,
}

#[derive(Default)]
pub struct Options {
    pub filter: Filter,
    pub locator: Locator,
    pub kernel_files: KernelFiles,
    pub detail: Detail,
    /// Frames further from the leaf are left out.
    pub max_frames: Option<usize>,
}

pub enum Item {
    Sample(Hit),
    Lost { origin: Origin, count: u64 },
}

/// One record, for a reader that needs more than its item.
pub struct Step<'a> {
    /// A sample that has read several counters makes a step for each.
    pub item: Option<Item>,
    pub origin: Origin,
    pub record: &'a Record<'a>,
    pub bytes: &'a [u8],
    pub metadata: &'a Metadata,
    pub machine: &'a mut Machine,
    /// The addresses of the item's stack.
    pub addresses: &'a RawStack,
    stacks: &'a mut Stacks,
}

impl Step<'_> {
    /// The source and the target of each of a sample's branches, as if they were a stack.
    pub fn branch_sites(&mut self) -> Option<StackId> {
        let Record::Sample(sample) = self.record else { return None };
        let ends = sample.branch_list().flat_map(|branch| [branch.from, branch.to]);
        (sample.branches.len() > 0).then(|| self.stacks.intern_places(self.machine, &self.origin, ends))
    }
}

pub struct Replay {
    pub metadata: Metadata,
    pub machine: Machine,
    pub stacks: Stacks,
    pub symbolizer: Symbolizer,
    pub quality: Quality,
    /// How long `advance` waits for a live recording before it returns without items.
    pub patience: Duration,
    name: String,
    filter: filter::Checked,
    max_frames: usize,
    copies: Copies,
    jit: jit::Recorded,
    /// By id and thread, the last value of each counter that samples read.
    counters: HashMap<(u64, u32), u64>,
    unnamed: UnnamedTally,
    damaged_records: u64,
    /// Turns the times of an agent's recording into times of day.
    clock_offset: u64,
    raw: RawStack,
    batches: Batches,
}

impl Input {
    pub fn open(self) -> Result<Reader> {
        Reader::open(self.file).with_context(|| format!("cannot read {}", self.name))
    }

    /// It may also be an agent's folder, of which only what reaches into `slice` is read.
    fn spawn(self, slice: &Slice) -> Result<(Metadata, Batches)> {
        let is_folder = self.file.metadata().is_ok_and(|about| about.is_dir());
        let names = if is_folder { Name::all_in(&self.file).unwrap_or_default() } else { Vec::new() };
        if names.is_empty() {
            return self.open().map(|reader| (reader.metadata.clone(), reader.spawn()));
        }
        let reader = FolderReader::open(self.file, names, slice)
            .with_context(|| format!("cannot read {}", self.name))?;
        Ok((reader.metadata.clone(), reader.spawn()))
    }
}

impl Replay {
    /// The file is read, unpacked and ordered on a thread of its own.
    pub fn start(input: Input, options: Options) -> Result<Self> {
        let Options { filter, mut locator, kernel_files, detail, max_frames } = options;
        let name = input.name.clone();
        let (metadata, batches) = input.spawn(&filter.slice)?;
        let mut machine = Machine::default();
        metadata.features.build_ids.iter().for_each(|entry| machine.images.add_build_id(entry));
        let kernel = RecordedKernel::new(kernel_files, &metadata.features);
        (locator.same_kernel, locator.recorded_at) = (kernel.looks_like_running, metadata.modified);
        let filter = filter.checked(&metadata).with_context(|| format!("cannot filter {name}"))?;

        Ok(Self {
            jit: jit::Recorded::new(&metadata, &locator),
            metadata,
            machine,
            stacks: Stacks::default(),
            symbolizer: Symbolizer::new(locator, kernel, detail),
            quality: Quality::default(),
            patience: Duration::MAX,
            name,
            filter,
            max_frames: max_frames.unwrap_or(usize::MAX),
            copies: Copies::default(),
            counters: HashMap::new(),
            unnamed: UnnamedTally::default(),
            damaged_records: 0,
            clock_offset: 0,
            raw: RawStack::default(),
            batches,
        })
    }

    /// For a reader that only counts: from now on, the stack of a hit means nothing.
    pub fn leave_out_stacks(&mut self) {
        self.max_frames = 0;
    }

    /// Gives the next stretch of items to `take`. Returns false at the end.
    pub fn advance(&mut self, mut take: impl FnMut(Item)) -> bool {
        self.advance_with_records(|item, _, _| item.into_iter().for_each(&mut take))
    }

    /// The same for a reader that needs more: each record, with the item that it makes if any.
    #[inline]
    pub fn advance_with_records(
        &mut self,
        mut take: impl FnMut(Option<Item>, &Record, &mut Machine),
    ) -> bool {
        self.advance_fully(|step| take(step.item, step.record, step.machine))
    }

    #[inline]
    pub fn advance_fully(&mut self, mut take: impl FnMut(Step)) -> bool {
        if self.batches.is_pending(self.patience) {
            return true;
        }
        let Some(batch) = self.batches.next() else { return false };
        let mut records = batch.iter().map(|(_, bytes)| bytes);
        while let (rest, Some(bytes)) = (records.clone(), records.next()) {
            let Some((mut origin, record)) = self.metadata.events.parse(bytes) else {
                self.damaged_records += 1;
                continue;
            };
            if origin.time != 0 {
                origin.time = origin.time.wrapping_add(self.clock_offset);
            }
            let mut step = |replay: &mut Self, item| {
                let Self { metadata, machine, raw, stacks, .. } = replay;
                take(Step {
                    item,
                    origin,
                    record: &record,
                    bytes,
                    metadata,
                    machine,
                    addresses: raw,
                    stacks,
                });
            };
            let Record::Sample(sample) = &record else {
                let item = self.apply(origin, &record);
                step(self, item);
                continue;
            };
            let attr = &self.metadata.events[origin.event].attr;
            let (has_counters, needs_copy) =
                (attr.samples(PERF_SAMPLE_READ), self.max_frames > 1 && has_copies(attr));
            let unwound = needs_copy
                .then(|| self.copies.next(rest, &self.metadata, &self.machine, self.symbolizer.locator()));
            let hit = self.hit(origin, sample, unwound);
            if !has_counters {
                step(self, hit.map(Item::Sample));
                continue;
            }
            for (event, period) in self.counted(origin, sample, bytes) {
                step(
                    self,
                    hit.map(|hit| Item::Sample(Hit { origin: Origin { event, ..origin }, period, ..hit })),
                );
            }
        }
        drop(records);
        self.batches.give_back(batch);
        true
    }

    /// Plays about `count` records, or what a pipe has ready, and gives their stacks with their names.
    /// Also says whether more follow.
    pub fn stretch(&mut self, count: usize, mut take: impl FnMut(Step)) -> (StackList, bool) {
        let mut taken = 0;
        loop {
            let has_more = self.advance_fully(|step| {
                taken += 1;
                take(step)
            });
            if !has_more || taken >= count || (taken > 0 && self.batches.would_wait()) {
                return (self.take_stacks(), has_more);
            }
        }
    }

    /// By its thread and its innermost function.
    pub fn is_selected(&self, selection: &Selection, hit: &Hit, stacks: &StackList) -> bool {
        let names = &self.symbolizer.names;
        let leaf = || names.function(names.outer_frame(stacks.get(hit.stack)[0]).function);
        selection.is_empty()
            || (selection.has_comm(hit.comm, &self.machine) && selection.has_function(leaf(), &self.machine))
    }

    fn apply(&mut self, origin: Origin, record: &Record) -> Option<Item> {
        if let Record::Extension(Extension::Names { path, file, functions }) = record {
            self.symbolizer.embed(path, *file, functions, self.shift_of_names(path));
        }
        if let Record::Extension(Extension::Beginning { clock_offset, .. }) = record {
            self.clock_offset = *clock_offset;
        }
        if let Record::Extension(Extension::Code(code)) = record {
            self.symbolizer.name_code(&mut self.machine, code);
        }
        self.machine.apply(origin.time, record);
        if !self.symbolizer.detail.only_embedded {
            self.jit.add_record(&self.machine, record);
        }
        self.quality.add_record(record);
        if let Record::Lost(count) = *record { Some(Item::Lost { origin, count }) } else { None }
    }

    /// The kernel's names are by address, and it lies elsewhere after each boot.
    fn shift_of_names(&self, path: &[u8]) -> u64 {
        let mappings =
            self.machine.kernel.mappings().iter().filter(|_| path.starts_with(KERNEL_NAME.as_bytes()));
        let mut of_kernel = mappings.filter(|mapping| *self.machine.images[mapping.image].path == *path);
        of_kernel.next().map_or(0, |mapping| mapping.offset_of(0))
    }

    /// Each event that a sample has read, with what it has counted since its last one, if anything.
    fn counted(&mut self, origin: Origin, sample: &Sample, bytes: &[u8]) -> Vec<(usize, u64)> {
        let events = &self.metadata.events;
        let attr = &events[origin.event].attr;
        // An inherited event gives each thread's own count.
        let thread = if attr.has(flag::INHERIT) { origin.tid } else { 0 };
        let since = |(id, value): (u64, u64)| {
            let before =
                self.counters.insert((id, thread), value).filter(|&before| before <= value).unwrap_or(0);
            Some((events.with_id(id).unwrap_or(origin.event), value - before))
                .filter(|&(_, period)| period > 0)
        };
        sample.counters(bytes, attr, events.swapped).into_iter().filter_map(since).collect()
    }

    /// Plays all that is left, and gives its stacks, symbolized.
    pub fn for_each_sample(&mut self, mut take: impl FnMut(Hit)) -> StackList {
        while self.advance(|item| {
            if let Item::Sample(hit) = item {
                take(hit)
            }
        }) {}
        self.take_stacks()
    }

    #[inline]
    fn hit(&mut self, origin: Origin, sample: &Sample, unwound: Option<Unwound>) -> Option<Hit> {
        let comm = self.machine.comm(origin.tid);
        let labels = self.machine.labels.of(origin.pid);
        if !self.filter.accepts(&origin) || !self.filter.accepts_labels(labels, &self.machine.labels) {
            return None;
        }
        let attr = &self.metadata.events[origin.event].attr;
        let mut end = sample.end.unwrap_or(End::Unchecked);
        self.raw.user.clear();
        if let Some(unwound) = unwound {
            (self.raw.user, end) = unwound;
        } else if attr.branch_sample_type & u64::from(PERF_SAMPLE_BRANCH_CALL_STACK) != 0 {
            self.raw.user.extend(sample.branch_call_stack());
        }
        let samples = if attr.config1 == SUMS_MARK { payload::summed_samples(sample.raw) } else { 1 };
        self.quality.add_samples(end, samples);

        let hit = |stack| Hit { origin, comm, labels, stack, ip: sample.ip, period: sample.period, samples };
        if self.max_frames == 0 {
            return Some(hit(StackId::default()));
        }
        let RawStack { kernel, user, user_frames_return } = &mut self.raw;
        // perf's chains hold return addresses. Ours hold call sites, except in the kernel.
        *user_frames_return = sample.end.is_none() && user.is_empty();
        sample.split_chain(kernel, user);
        // The sample's own address is the leaf, whatever the chain says.
        let own = if sample.in_kernel { &mut *kernel } else { &mut *user };
        own.splice(..own.len().min(1), [sample.ip]);
        if sample.python.len() > 0 && !self.symbolizer.detail.native {
            self.machine.images.python.splice(sample.python.iter().map(PythonFrame), user);
        }
        kernel.truncate(if sample.in_kernel { self.max_frames } else { 0 });
        user.truncate(self.max_frames - kernel.len());
        if self.jit.is_needed() {
            let calls = jit::call_sites(user.iter().copied(), *user_frames_return);
            self.jit.name(&mut self.machine, &origin, calls, |machine, code| {
                self.symbolizer.name_code(machine, &code)
            });
        }
        let stack = self.stacks.intern(&mut self.machine, &origin, &self.raw, end);
        if samples > 1 {
            self.stacks.count(stack, samples - 1);
        }
        Some(hit(stack))
    }

    /// Plays all that is left, and gives the images that its stacks pass through.
    pub fn sampled_images(&mut self) -> BTreeSet<ImageId> {
        while self.advance(drop) {
            self.stacks.take_list();
        }
        self.stacks.sites().iter().filter_map(|site| site.image).collect()
    }

    /// The builds in the recording's own table or, without one, those that its mappings name.
    pub fn builds(&mut self, only_sampled: bool) -> Vec<BuildIdEntry> {
        if !only_sampled && !self.metadata.features.build_ids.is_empty() {
            return self.metadata.features.build_ids.clone();
        }
        let sampled = self.sampled_images();
        let images = &self.machine.images;
        let chosen = images.iter().filter(|(id, _)| !only_sampled || sampled.contains(id));
        let (mut builds, mut seen): (Vec<_>, _) =
            (chosen.filter_map(|(_, image)| images.build_id_entry(image)).collect(), BTreeSet::new());
        builds.retain(|build| seen.insert((build.id, build.path.clone())));
        builds
    }

    /// The stacks of the samples since the last call. All their sites then have frames.
    pub fn take_stacks(&mut self) -> StackList {
        self.symbolizer.resolve(&self.machine.images, self.stacks.sites());
        self.unnamed.add(&mut self.stacks, &self.symbolizer.names);
        self.stacks.take_list()
    }

    /// Tells the user, once, all that was wrong or missing.
    pub fn finish(self) -> Summary {
        let summary = self.batches.finish();
        let problems = (problems_of_file(&self.name, &summary, self.damaged_records).into_iter())
            .chain(self.filter.unknown_labels(&self.machine.labels))
            .chain(self.quality.problems())
            .chain(self.machine.is_overfull.then(|| {
                format!("{} has over {MAX_MAPPINGS} mappings at once: later ones are left out", self.name)
            }))
            .chain(self.jit.problems())
            .chain(self.symbolizer.kernel.refusal(&self.machine.images))
            .chain(self.unnamed.summary(&self.machine.images, self.quality.samples));
        problems.for_each(|problem| log::warn!("{problem}"));
        // Freeing each of these takes longer than the exit that follows.
        std::mem::forget((self.symbolizer, self.stacks, self.copies));
        summary
    }
}

/// One warning at most for a file that is damaged, and a note for what it holds that is skipped.
pub fn problems_of_file(name: &str, summary: &Summary, damaged_records: u64) -> Vec<String> {
    let records =
        (damaged_records > 0).then(|| format!("has {}, left out", count(damaged_records, "damaged record")));
    let damage: Vec<_> = records.into_iter().chain(summary.damage.clone()).collect();
    let traces = summary.counts.get(&kind::AUXTRACE).map(|&records| {
        format!(
            "{name} has {} of a hardware trace, which prof skips: perf can decode them",
            count(records, "record")
        )
    });
    (!damage.is_empty())
        .then(|| format!("{name} {}", damage.join(", and ")))
        .into_iter()
        .chain(traces)
        .collect()
}
