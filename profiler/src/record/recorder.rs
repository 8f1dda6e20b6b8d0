//! Turns a session's ordered records into those of the file: stacks finished, files identified, names added.

use std::fs::File;
use std::io;

use hashbrown::{HashMap, HashSet};
use profiler_common::ring::{self, Head, PT_REGS_WORDS, StackPage};
use profiler_common::rule::Rule;
use profiler_common::step::End;

use super::account::Account;
use super::files::Files;
use super::kernel_code::KernelCode;
use super::names::NameCollector;
use super::uploads::Uploads;
use crate::binary::build_id_cache::BuildIdCache;
use crate::capture::{CallGraph, EventSpec, KernelTables, Source, snapshot};
use crate::machine::{Machine, Mapping};
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::cursor::Words;
use crate::perfdata::events::{Event, Events};
use crate::perfdata::extension::Extension;
use crate::perfdata::features::Features;
use crate::perfdata::order::Batch;
use crate::perfdata::record::{KERNEL_PID, Mmap, Origin, Record};
use crate::perfdata::sample::{STACK_FIELDS, STORED_FIELDS, Sample, context};
use crate::perfdata::writer::{self, Writer};
use crate::unwind::{StackCopy, rule_in};

/// Records are compressed in pieces of this size, while they are still in the CPU's cache.
const PIECE_BYTES: usize = writer::CHUNK_BYTES - (10 << 10);

/// The frames of the sample at hand.
#[derive(Default)]
struct Stack {
    kernel: Vec<u64>,
    user: Vec<u64>,
    /// The mappings that unwinding a copy went through.
    mappings: Vec<Mapping>,
    chain: Vec<u64>,
}

pub struct Recorder {
    specs: Vec<EventSpec>,
    layout: Events,
    machine: Machine,
    files: Files,
    kernel: KernelCode,
    names: NameCollector,
    uploads: Option<Uploads>,
    /// By CPU, the pages of the stack copy whose sample is still to come.
    pages: HashMap<u32, Vec<StackPage>>,
    /// Processes that were read from /proc since the last tick, for a sample outside their known code.
    reread: HashSet<u32>,
    stack: Stack,
    /// What follows the names that it needs.
    records: Vec<u8>,
    writer: Writer,
    cache: Option<BuildIdCache>,
    account: Account,
    /// The account of what is in the file.
    written: Account,
}

impl Recorder {
    pub fn create_writer(specs: &[EventSpec], file: File, features: Features) -> io::Result<Writer> {
        let events = specs
            .iter()
            .enumerate()
            .map(|(event, spec)| stored_event(spec, Origin { event, ..Origin::default() }.id()));
        Writer::create(file, events.collect(), features)
    }

    pub fn new(
        specs: Vec<EventSpec>,
        layout: Events,
        tables: Option<KernelTables>,
        writer: Writer,
        cache: Option<BuildIdCache>,
    ) -> Self {
        // A millisecond, for a clock that never fires.
        let period = if specs[0].attr.has(flag::FREQ) { 1_000_000 } else { specs[0].attr.sample_period };
        let account = Account {
            period,
            events: specs.iter().map(|spec| spec.name.clone()).collect(),
            ..Account::default()
        };
        Self {
            writer,
            specs,
            layout,
            machine: Machine::default(),
            files: Files::default(),
            kernel: KernelCode::default(),
            names: NameCollector::default(),
            uploads: tables.map(Uploads::new),
            pages: HashMap::new(),
            reread: HashSet::new(),
            stack: Stack::default(),
            records: Vec::new(),
            cache,
            written: account.clone(),
            account,
        }
    }

    pub fn add(&mut self, batch: &Batch, is_tick: bool) -> io::Result<()> {
        for (tag, bytes) in batch.iter() {
            match Source::of_tag(tag) {
                Source::Bpf(cpu) => self.add_bpf_record(cpu, bytes),
                source => self.add_perf_record(source, bytes),
            }
            if self.records.len() >= PIECE_BYTES {
                self.pack()?;
            }
        }
        if is_tick {
            self.reread.clear();
            self.kernel.tick();
            self.pack()?;
            self.writer.flush()?;
            self.written.clone_from(&self.account);
        }
        let time = self.writer.features.sample_times.map_or(0, |[_, last]| last);
        for record in self.kernel.forget_removed_modules(&self.machine) {
            self.add_record(&Origin { time, ..Origin::default() }, &record);
        }
        Ok(())
    }

    fn pack(&mut self) -> io::Result<()> {
        if self.records.is_empty() {
            return Ok(());
        }
        self.writer.add(&self.names.take_records(&self.machine.images, &self.files, &mut self.kernel))?;
        writer::end_round(&mut self.records);
        self.writer.add(&self.records).map(|()| self.records.clear())
    }

    fn add_perf_record(&mut self, source: Source, bytes: &[u8]) {
        let Some((mut origin, record)) = self.layout.parse(bytes) else { return };
        // The side-band event is not in the file.
        origin.event %= self.specs.len();
        match record {
            Record::Sample(sample) => self.add_perf_sample(&origin, sample),
            Record::Lost(lost) if source == Source::SideBand => {
                self.add_record(&origin, &Record::Extension(Extension::LostSideBand(lost)))
            }
            Record::Ksymbol { .. } => {
                self.kernel.outdate();
                self.add_record(&origin, &record);
            }
            _ => self.add_record(&origin, &record),
        }
    }

    fn add_record(&mut self, origin: &Origin, record: &Record) {
        if let Record::Mmap(mmap) = record
            && mmap.pid != KERNEL_PID
        {
            return self.add_mapping(origin, *mmap);
        }
        self.machine.apply(origin.time, record);
        self.account.quality.add_record(record);
        record.write(origin, &mut self.records);
        match (record, &mut self.uploads) {
            (Record::Comm { pid, exec: true, .. }, Some(uploads)) => uploads.forget(*pid),
            (Record::Exit(task), Some(uploads))
                if self.machine.process(task.pid).is_none_or(|process| process.has_exited()) =>
            {
                uploads.forget(task.pid);
            }
            _ => {}
        }
    }

    fn add_mapping(&mut self, origin: &Origin, mut mmap: Mmap) {
        let file = self.files.open(&mut mmap, origin.time, &self.machine);
        let record = Record::Mmap(mmap);
        self.machine.apply(origin.time, &record);
        record.write(origin, &mut self.records);
        let Some(mapping) = self.machine.space(mmap.pid).and_then(|space| space.find(mmap.start)) else {
            return;
        };
        if let Some(file) = file {
            self.files.assign(mapping.image, file);
        }
        if let Some(uploads) = &mut self.uploads {
            uploads.mapped(mmap.pid, mapping);
        }
    }

    fn add_perf_sample(&mut self, origin: &Origin, sample: Sample) {
        let Stack { kernel, user, .. } = &mut self.stack;
        user.clear();
        sample.split_chain(kernel, user);
        // The kernel's walk gives return addresses, and our files hold call sites.
        user.iter_mut().skip(1).for_each(|address| *address = address.wrapping_sub(1));
        let end = match self.specs[origin.event].call_graph {
            CallGraph::Unwind { .. } => StackCopy::of_sample(&sample)
                .map_or_else(|end| end, |copy| self.unwind(origin, &copy, sample.in_kernel)),
            CallGraph::Lbr => {
                user.extend(sample.branch_call_stack());
                End::Unchecked
            }
            CallGraph::FramePointers { .. } | CallGraph::None => End::Unchecked,
        };
        self.finish_sample(origin, sample, end);
    }

    fn add_bpf_record(&mut self, cpu: u32, bytes: &[u8]) {
        let head: Head = bytemuck::pod_read_unaligned(&bytes[..size_of::<Head>()]);
        if head.kind == ring::kind::STACK_PAGE {
            return self.pages.entry(cpu).or_default().push(bytemuck::pod_read_unaligned(bytes));
        }
        let (fixed, words) = bytes.split_at(size_of::<ring::Sample>());
        let ring::Sample { pid, event, kernel_frames, end, ip, period, address, identity, salt, .. } =
            bytemuck::pod_read_unaligned(fixed);
        let origin = Origin { event: event.into(), pid, tid: head.tid, time: head.time, cpu: Some(cpu) };
        let (kernel, rest) = words.as_chunks().0.split_at(kernel_frames.into());
        let fill = |frames: &mut Vec<u64>, words: &[[u8; 8]]| {
            frames.clear();
            frames.extend(words.iter().map(|&word| u64::from_ne_bytes(word)));
        };
        fill(&mut self.stack.kernel, kernel);
        let in_kernel = ip.cast_signed() < 0;
        let end = if head.kind == ring::kind::COPIED {
            self.finish_copy(&origin, identity, &bytemuck::pod_read_unaligned(rest.as_flattened()), in_kernel)
        } else {
            fill(&mut self.stack.user, rest);
            self.check_unwound(pid, salt, End::from_number(end).unwrap_or(End::Unchecked))
        };
        let spec = &self.specs[origin.event];
        let period = if spec.attr.has(flag::FREQ) { period } else { spec.attr.sample_period };
        let address = (spec.extra_fields() != 0).then_some(address);
        self.finish_sample(&origin, Sample { in_kernel, ip, period, address, ..Sample::default() }, end);
    }

    fn check_unwound(&mut self, pid: u32, salt: u64, mut end: End) -> End {
        if let (Some(uploads), Some(space)) = (&self.uploads, self.machine.space(pid))
            && let Some(stale) = uploads.first_stale_frame(pid, salt, &self.stack.user, space)
        {
            self.stack.user.truncate(stale + 1);
            end = End::MappingReplaced;
        }
        self.account.unwound_in_kernel += u64::from(end == End::Root || end.is_cut());
        end
    }

    fn finish_copy(
        &mut self,
        origin: &Origin,
        identity: u64,
        registers: &[u64; PT_REGS_WORDS],
        in_kernel: bool,
    ) -> End {
        let cpu = origin.cpu.unwrap_or(0);
        let mut pages = self.pages.remove(&cpu).unwrap_or_default();
        // Pages whose sample was lost stay behind.
        let own = pages.iter().filter(|page| (page.head.time, page.head.tid) == (origin.time, origin.tid));
        let copy = StackCopy::of_pages(registers, own.map(|page| (page.address, &page.bytes[..])).collect());
        let end = self.unwind(origin, &copy, in_kernel);
        if let Some(uploads) = &mut self.uploads {
            uploads.provide(origin.pid, identity, &self.stack.mappings, &self.machine.images, &self.files);
        }
        pages.clear();
        self.pages.insert(cpu, pages);
        end
    }

    fn unwind(&mut self, origin: &Origin, copy: &StackCopy, in_kernel: bool) -> End {
        self.stack.user.clear();
        self.stack.mappings.clear();
        if self.machine.space(origin.pid).is_some_and(|space| copy.is_of_previous_program(in_kernel, space)) {
            return End::NoUserStack;
        }
        if !self.is_mapped(origin.pid, copy.ip()) {
            self.reread(origin);
        }
        let Stack { user, mappings, .. } = &mut self.stack;
        let space = self.machine.space(origin.pid);
        let mut rule_at = |address| {
            let Some(mapping) = space.and_then(|space| space.find(address)) else { return Rule::NO_MAPPING };
            if !mappings.contains(mapping) {
                mappings.push(*mapping);
            }
            let table = self.files.get(mapping.image).and_then(|file| file.table());
            rule_in(&self.machine.images[mapping.image], table, mapping.offset_of(address))
        };
        copy.unwind(&mut rule_at, user)
    }

    fn is_mapped(&self, pid: u32, address: u64) -> bool {
        self.machine.space(pid).is_some_and(|space| space.find(address).is_some())
    }

    /// For a process that the side band has not described: it joined the cgroup or user late, or
    /// its records were lost.
    fn reread(&mut self, origin: &Origin) {
        if origin.pid != 0 && self.reread.insert(origin.pid) {
            snapshot::describe_process(origin.pid, |record| self.add_record(origin, &record));
        }
    }

    fn finish_sample(&mut self, origin: &Origin, sample: Sample, mut end: End) {
        let spec = &self.specs[origin.event];
        let (has_stack, max_frames) = (spec.call_graph != CallGraph::None, spec.max_frames);
        let Stack { kernel, user, .. } = &mut self.stack;
        if !has_stack || (sample.in_kernel && kernel.is_empty()) {
            if sample.in_kernel { &mut *kernel } else { &mut *user }.push(sample.ip);
        }
        if kernel.len() + user.len() > max_frames {
            kernel.truncate(max_frames);
            user.truncate(max_frames - kernel.len());
            end = End::TooDeep;
        }
        if end == End::Unchecked
            && self.stack.user.first().is_some_and(|&leaf| !self.is_mapped(origin.pid, leaf))
            && !sample.in_kernel
        {
            self.reread(origin);
        }
        self.collect_names(origin);

        let Stack { kernel, user, chain, .. } = &mut self.stack;
        chain.clear();
        for (marker, frames) in [(context::KERNEL, &*kernel), (context::USER, user)] {
            if !frames.is_empty() {
                chain.push(marker);
                chain.extend_from_slice(frames);
            }
        }
        let chain = has_stack.then(|| Words::native(chain));
        Record::Sample(Sample { chain, end: Some(end), ..sample }).write(origin, &mut self.records);
        self.account.quality.add_sample(end);
        if origin.event == 0 {
            (self.account.sampled, self.account.period) =
                (self.account.sampled + sample.period, sample.period);
        }
        self.writer.features.sample_times.get_or_insert([origin.time; 2])[1] = origin.time;
    }

    fn collect_names(&mut self, origin: &Origin) {
        if let Some(space) = self.machine.space(origin.pid) {
            self.names.add_user_stack(space, &self.stack.user);
        }
        let mut next = 0;
        while let Some(unmapped) = self.names.add(&self.machine.kernel, &self.stack.kernel[next..]) {
            next += unmapped;
            let mut bytes = Vec::new();
            self.kernel
                .describe(self.stack.kernel[next], &self.machine, |record| record.write(origin, &mut bytes));
            match self.layout.parse(&bytes) {
                Some((_, record)) => self.add_record(origin, &record),
                None => next += 1,
            }
        }
    }

    pub fn finish(mut self) -> (Account, io::Result<()>) {
        let mut account = self.written;
        let mut cache_error = None;
        for id in self.names.sampled_images() {
            let image = &self.machine.images[id];
            let Some(build) = self.machine.images.build_id_entry(image) else { continue };
            self.writer.features.build_ids.push(build);
            if let Some((cache, file)) =
                self.cache.as_ref().zip(self.files.get(id).filter(|file| file.elf.is_intact()))
            {
                cache_error = file.add_to_cache(cache, image).err().or(cache_error);
            }
        }
        if let Some(error) = cache_error {
            log::info!("not all sampled files are in the build-id cache: {error:#}");
        }
        account.notes.extend(
            self.kernel.problem().map(|cause| format!("kernel frames have no names: {}", cause.advice())),
        );
        let finished = self.writer.finish().map(|bytes| account.file_bytes = bytes);
        (account, finished)
    }
}

/// The event as the file describes it, which is how its samples are stored rather than taken.
fn stored_event(spec: &EventSpec, id: u64) -> Event {
    let attr = Attr {
        sample_type: STORED_FIELDS
            | spec.extra_fields()
            | if spec.call_graph == CallGraph::None { 0 } else { STACK_FIELDS },
        flags: spec.attr.flags
            | flag::SAMPLE_ID_ALL
            | flag::USE_CLOCKID
            | flag::MMAP
            | flag::MMAP2
            | flag::COMM
            | flag::COMM_EXEC
            | flag::TASK,
        clockid: libc::CLOCK_MONOTONIC,
        ..spec.attr
    };
    Event { attr, name: spec.name.clone(), ids: vec![id] }
}
