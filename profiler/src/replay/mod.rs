//! Plays a recording back: its records in order, through the machine, into samples with interned stacks.

mod contention;
mod filter;
mod switches;
mod tables;
mod unnamed;

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use profiler_common::step::End;

pub use self::filter::{Filter, TimeRanges};
use self::tables::Tables;
use self::unnamed::UnnamedTally;
use crate::analysis::{Hit, RawStack, StackList, Stacks};
use crate::binary::Locator;
use crate::machine::{AddressSpace, CommId, ImageId, Machine};
use crate::perfdata::extension::Extension;
use crate::perfdata::order::Batch;
use crate::perfdata::reader::{Metadata, Reader, Summary};
use crate::perfdata::record::{BuildIdEntry, Origin, Record};
use crate::perfdata::sample::Sample;
use crate::perfdata::sys::{PERF_SAMPLE_BRANCH_CALL_STACK, PERF_SAMPLE_REGS_USER, PERF_SAMPLE_STACK_USER};
use crate::progress;
use crate::quality::Quality;
use crate::symbols::{Detail, KernelFiles, RecordedKernel, Symbolizer};
use crate::text::count;
use crate::unwind::StackCopy;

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
    Lost { origin: Origin, comm: CommId, count: u64 },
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
    tables: Tables,
    unnamed: UnnamedTally,
    damaged_records: u64,
    raw: RawStack,
    batches: Receiver<Batch>,
    used: Sender<Batch>,
    reader: JoinHandle<Summary>,
}

impl Input {
    pub fn open(self) -> Result<Reader> {
        Reader::open(self.file).with_context(|| format!("cannot read {}", self.name))
    }
}

impl Replay {
    /// The file is read, unpacked and ordered on a thread of its own.
    pub fn start(input: Input, options: Options) -> Result<Self> {
        let Options { filter, mut locator, kernel_files, detail, max_frames } = options;
        let (name, size) = (
            input.name.clone(),
            input.file.metadata().ok().filter(|about| about.is_file()).map(|about| about.len()),
        );
        let mut reader = input.open()?;
        let metadata = reader.metadata.clone();
        let mut machine = Machine::default();
        metadata.features.build_ids.iter().for_each(|entry| machine.images.add_build_id(entry));
        let kernel = RecordedKernel::new(kernel_files, &metadata.features);
        (locator.same_kernel, locator.recorded_at) = (kernel.looks_like_running, metadata.modified);
        let filter = filter.checked(&metadata).with_context(|| format!("cannot filter {name}"))?;

        let ((ready, batches), (used, spares)) = (sync_channel(2), channel());
        let reader = std::thread::spawn(move || {
            let bar = progress::bytes("reading", size);
            while let Some(batch) = reader.next_batch(spares.try_recv().unwrap_or_default()) {
                bar.set_position(reader.offset());
                if ready.send(batch).is_err() {
                    break;
                }
            }
            reader.finish()
        });
        Ok(Self {
            metadata,
            machine,
            stacks: Stacks::default(),
            symbolizer: Symbolizer::new(locator, kernel, detail),
            quality: Quality::default(),
            patience: Duration::MAX,
            name,
            filter,
            max_frames: max_frames.unwrap_or(usize::MAX),
            tables: Tables::default(),
            unnamed: UnnamedTally::default(),
            damaged_records: 0,
            raw: RawStack::default(),
            batches,
            used,
            reader,
        })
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
        let batch = match self.batches.recv_timeout(self.patience) {
            Ok(batch) => batch,
            Err(error) => return error == RecvTimeoutError::Timeout,
        };
        for (_, bytes) in batch.iter() {
            let Some((origin, record)) = self.metadata.events.parse(bytes) else {
                self.damaged_records += 1;
                continue;
            };
            let item = match &record {
                Record::Sample(sample) => self.hit(origin, sample).map(Item::Sample),
                Record::Extension(Extension::Names { path, file, functions }) => {
                    self.symbolizer.embed(path, *file, functions);
                    None
                }
                _ => {
                    self.machine.apply(origin.time, &record);
                    self.quality.add_record(&record);
                    if let Record::Lost(count) = record {
                        Some(Item::Lost { origin, comm: self.machine.comm(origin.tid), count })
                    } else {
                        None
                    }
                }
            };
            take(item, &record, &mut self.machine);
        }
        // The reader may be done.
        let _ = self.used.send(batch);
        true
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
    fn hit(&mut self, origin: Origin, sample: &Sample) -> Option<Hit> {
        let comm = self.machine.comm(origin.tid);
        if !self.filter.accepts(&origin) {
            return None;
        }
        let attr = &self.metadata.events[origin.event].attr;
        let empty = AddressSpace::default;
        let mut end = sample.end.unwrap_or(End::Unchecked);
        self.raw.user.clear();
        if self.max_frames > 1 && attr.samples(PERF_SAMPLE_REGS_USER) && attr.samples(PERF_SAMPLE_STACK_USER)
        {
            let space = self.machine.space(origin.pid).cloned().unwrap_or_else(empty);
            let is_x86 = self.metadata.features.arch.as_ref().is_none_or(|arch| arch == "x86_64");
            end = match StackCopy::of_sample(sample)
                .and_then(|copy| if is_x86 { Ok(copy) } else { Err(End::UnsupportedAbi) })
            {
                Ok(copy) if copy.is_of_previous_program(sample.in_kernel, &space) => End::NoUserStack,
                Ok(copy) => copy.unwind(
                    &mut self.tables.code(&space, &self.machine.images, self.symbolizer.locator()),
                    &mut self.raw.user,
                ),
                Err(end) => end,
            };
        } else if attr.branch_sample_type & u64::from(PERF_SAMPLE_BRANCH_CALL_STACK) != 0 {
            self.raw.user.extend(sample.branch_call_stack());
        }
        self.quality.add_sample(end);

        let RawStack { kernel, user, user_frames_return } = &mut self.raw;
        // perf's chains hold return addresses. Ours hold call sites, except in the kernel.
        *user_frames_return = sample.end.is_none() && user.is_empty();
        sample.split_chain(kernel, user);
        // The sample's own address is the leaf, whatever the chain says.
        let own = if sample.in_kernel { &mut *kernel } else { &mut *user };
        own.splice(..own.len().min(1), [sample.ip]);
        kernel.truncate(if sample.in_kernel { self.max_frames } else { 0 });
        user.truncate(self.max_frames - kernel.len());
        let stack = self.stacks.intern(&mut self.machine, &origin, &self.raw, end);
        Some(Hit {
            origin,
            comm,
            stack,
            ip: sample.ip,
            address: sample.address.unwrap_or(0),
            period: sample.period,
        })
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
        let mut builds: Vec<_> = chosen.filter_map(|(_, image)| images.build_id_entry(image)).collect();
        builds.dedup();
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
        drop(self.batches);
        let summary = self.reader.join().expect("the reader does not panic");
        let name = &self.name;
        let damaged = (self.damaged_records > 0)
            .then(|| format!("{name} has {}, left out", count(self.damaged_records, "damaged record")));
        let problems = (summary.damage.iter().map(|damage| format!("{name} {damage}")).chain(damaged))
            .chain(self.quality.problems())
            .chain(self.symbolizer.kernel.refusal(&self.machine.images))
            .chain(self.unnamed.summary(&self.machine.images, self.quality.samples));
        problems.for_each(|problem| log::warn!("{problem}"));
        // Freeing each of these takes longer than the exit that follows.
        std::mem::forget((self.symbolizer, self.stacks, self.tables));
        summary
    }
}
