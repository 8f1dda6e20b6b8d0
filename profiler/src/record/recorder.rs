//! Turns a session's ordered records into those of the file.

use std::io;

use profiler_common::ring::{self, Detail, Head, event, kind};
use profiler_common::step::End;

use super::account::Account;
use super::kernel_code::KernelCode;
use super::plan::Plan;
use super::python::Pythons;
use super::stack::Stack;
use super::stacks::Unwinder;
use super::stream::{Closed, Stream};
use super::uploads::Uploads;
use super::waits::Waits;
use crate::binary::build_id_cache::BuildIdCache;
use crate::capture::{CallGraph, KernelTables, Moment, Source};
use crate::perfdata::attr::flag;
use crate::perfdata::events::Events;
use crate::perfdata::extension::Extension;
use crate::perfdata::framing::Origin;
use crate::perfdata::order::Batch;
use crate::perfdata::record::Record;
use crate::perfdata::sample::Sample;
use crate::perfdata::sys::PERF_SAMPLE_ADDR;
use crate::perfdata::writer::Writer;
use crate::tracepoint::IP_FIELD;

/// What an agent's recorder is made of, on the thread that is to run it.
pub struct Parts {
    pub plan: Plan,
    pub layout: Events,
    pub tables: Option<KernelTables>,
    pub kernel: KernelCode,
}

pub struct Recorder {
    plan: Plan,
    layout: Events,
    stream: Stream,
    unwinder: Unwinder,
    waits: Option<Waits>,
    /// Of the latest record.
    time: u64,
    /// Whether the command is past `execve`. Until then its hits are prof's own.
    has_started: bool,
    /// The time and thread of the hit whose stack the unwinder has.
    stack_of_hit: (u64, u32),
    fields: Vec<u8>,
    /// Of the first event, once it is no longer the plan's.
    changed_period: Option<u64>,
}

impl Recorder {
    pub fn new(plan: Plan, layout: Events, mut tables: Option<KernelTables>, writer: Writer) -> Self {
        // A millisecond, for a clock that never fires.
        let period = plan
            .specs
            .first()
            .filter(|spec| !spec.attr.has(flag::FREQ))
            .map_or(1_000_000, |spec| spec.attr.sample_period);
        let account = Account {
            period,
            events: plan.events().into_iter().map(|event| event.name).collect(),
            ..Account::default()
        };
        let pythons = Pythons::new(tables.as_mut().and_then(|tables| tables.pythons.take()));
        let stream = Stream::new(writer, tables.map(Uploads::new), pythons, account, plan.attaches_to_jvms);
        Self {
            waits: Waits::new(&plan),
            has_started: !plan.starts_on_exec,
            plan,
            layout,
            stream,
            unwinder: Unwinder::default(),
            time: 0,
            stack_of_hit: (0, 0),
            fields: Vec::new(),
            changed_period: None,
        }
    }

    /// For an agent, whose recordings follow one another: see [`Self::turn_to`].
    pub fn without_end(Parts { plan, layout, tables, kernel }: Parts, writer: Writer) -> Self {
        let mut recorder = Self::new(plan, layout, tables, writer);
        recorder.stream.kernel = kernel;
        recorder.stream.begin_sparse();
        recorder
    }

    /// Finishes the recording at `time`, and goes on in another, which needs nothing from it.
    pub fn turn_to(&mut self, writer: Writer, time: u64) -> Closed {
        self.time = self.time.max(time);
        self.waits.iter_mut().for_each(|waits| waits.end_recording(&mut self.stream, self.time));
        self.stream.turn_to(writer, self.time)
    }

    /// Drops the symbols and tables of files, and says of how many. They are read again when they are needed.
    pub fn evict(&mut self, spares_sampled: bool) -> u64 {
        self.waits.iter_mut().for_each(Waits::forget_stacks);
        self.stream.evict(spares_sampled)
    }

    /// Since the start.
    pub fn account(&self) -> &Account {
        &self.stream.account
    }

    /// What the kernel's copy of the processes' mappings takes.
    pub fn process_map_bytes(&self) -> u64 {
        self.stream.uploads.as_ref().map_or(0, Uploads::process_map_bytes)
    }

    pub fn add(&mut self, batch: &Batch, moment: Moment) -> io::Result<()> {
        for (tag, bytes) in batch.iter() {
            match Source::of_tag(tag) {
                Source::Bpf(cpu) => self.add_bpf_record(cpu, bytes),
                Source::Period => self.changed_period = Some(split(bytes).0),
                Source::Gap => self
                    .waits
                    .iter_mut()
                    .for_each(|waits| waits.skip(&mut self.stream, self.time, split(bytes).0)),
                source => self.add_perf_record(source, bytes),
            }
            self.stream.pack_if_full()?;
        }
        if let Moment::End(time) = moment
            && let Some(waits) = self.waits.take()
        {
            waits.finish(&mut self.stream, time);
        }
        if let Moment::End(time) = moment {
            self.stream.await_kernel();
            self.stream.map_unsampled_kernel(time);
            self.stream.release_all()?;
        }
        if moment != Moment::Any {
            self.waits.iter_mut().for_each(|waits| waits.tick(&mut self.stream, self.time));
        }
        if moment != Moment::Any || self.stream.is_watched() {
            self.stream.flush()?;
        }
        if moment != Moment::Any || !self.stream.is_sparse() {
            self.stream.forget_removed_modules(self.time);
        }
        Ok(())
    }

    fn add_perf_record(&mut self, source: Source, bytes: &[u8]) {
        let Some((mut origin, mut record)) = self.layout.parse(bytes) else { return };
        // The side-band event is not in the file.
        origin.event %= self.plan.specs.len().max(1);
        self.time = self.time.max(origin.time);
        match record {
            Record::Sample(sample) => {
                self.unwinder.take_perf_sample(
                    &mut self.stream,
                    &origin,
                    &sample,
                    self.plan.specs[origin.event].call_graph,
                );
                return self.add_sample(&origin, sample);
            }
            Record::Lost(lost) if source == Source::SideBand => {
                record = Record::Extension(Extension::LostSideBand(lost))
            }
            Record::Comm { .. } | Record::Mmap(_) => self.has_started = true,
            Record::Ksymbol { .. } => self.stream.kernel.outdate(),
            _ => {}
        }
        self.waits
            .iter_mut()
            .for_each(|waits| waits.before_record(&mut self.stream, &origin, self.time, &record));
        self.stream.add_record(&origin, &record);
    }

    fn add_bpf_record(&mut self, cpu: u32, bytes: &[u8]) {
        let (head, _) = split::<Head>(bytes);
        self.time = self.time.max(head.time);
        match (head.kind, &mut self.waits) {
            (kind::STACK_PAGE, _) => return self.unwinder.add_page(cpu, split(bytes).0),
            (kind::PYTHON_CODE, _) => return self.stream.pythons.add_code(bytes),
            (kind::PYTHON_STACK, _) => return self.stream.pythons.add_walk(split(bytes)),
            (kind::HIT, _) => return self.add_hit(cpu, bytes),
            (kind::RUN | kind::ACQUIRE, Some(waits)) => {
                return waits.add_mark(&mut self.stream, &split(bytes).0);
            }
            _ => {}
        }
        let (record, words) = split::<ring::Sample>(bytes);
        let mut origin = Origin { event: 0, pid: record.pid, tid: head.tid, time: head.time, cpu: Some(cpu) };
        if self.stream.is_sparse() {
            self.stream.cgroups.saw(record.pid, record.cgroup);
        }
        if record.event == event::HIT {
            if self.has_started {
                self.unwinder.take_bpf_record(&mut self.stream, &origin, &record, words);
                self.stack_of_hit = (head.time, head.tid);
            }
            return;
        }
        if let Some(waits) = self.waits.as_mut().filter(|_| record.event >= event::FIRST) {
            let (detail, words) = split::<Detail>(words);
            if self.has_started {
                self.unwinder.take_bpf_record(&mut self.stream, &origin, &record, words);
                waits.add_event(&mut self.stream, origin, &record, detail, &mut self.unwinder.stack);
            }
            return;
        }
        origin.event = record.event.into();
        self.unwinder.take_bpf_record(&mut self.stream, &origin, &record, words);
        let spec = &self.plan.specs[origin.event];
        let period = if spec.attr.has(flag::FREQ) { record.period } else { spec.attr.sample_period };
        let address = (spec.extra_fields() & PERF_SAMPLE_ADDR != 0).then_some(record.address);
        self.add_sample(
            &origin,
            Sample {
                in_kernel: record.ip.cast_signed() < 0,
                ip: record.ip,
                period,
                address,
                ..Sample::default()
            },
        );
    }

    fn add_hit(&mut self, cpu: u32, bytes: &[u8]) {
        let (ring::Hit { head, pid, site }, record) = split(bytes);
        let Some(&event) = self.plan.site_events.get(&site).filter(|_| self.has_started) else { return };
        let origin = Origin { event, pid, tid: head.tid, time: head.time, cpu: Some(cpu) };
        let (spec, mut fields) = (&self.plan.specs[event], std::mem::take(&mut self.fields));
        record.clone_into(&mut fields);
        fields[..8].copy_from_slice(bytemuck::bytes_of(&[spec.attr.config as u32, head.tid]));

        let stack = &mut self.unwinder.stack;
        if spec.call_graph == CallGraph::None
            || std::mem::take(&mut self.stack_of_hit) != (head.time, head.tid)
        {
            stack.kernel.clear();
            stack.user.clear();
            stack.end = End::RingFull;
        }
        let shown_at =
            spec.traced.as_ref().and_then(|traced| traced.format.field(IP_FIELD)?.number(&fields, false));
        let ip = shown_at.or(stack.kernel.first().copied()).unwrap_or(0);
        // The trap may be a little after the address that was asked for.
        let (in_kernel, has_stack) = (ip.cast_signed() < 0, spec.call_graph != CallGraph::None);
        let own = if in_kernel { &mut stack.kernel } else { &mut stack.user };
        own.splice(..own.len().min(1), has_stack.then_some(ip));
        if !in_kernel && !self.stream.is_mapped(pid, ip) {
            self.stream.reread(&origin);
        }
        self.add_sample(
            &origin,
            Sample { in_kernel, ip, period: 1, raw: &fields, is_tracepoint: true, ..Sample::default() },
        );
        self.fields = fields;
    }

    /// With the unwinder's last stack.
    fn add_sample(&mut self, origin: &Origin, mut sample: Sample) {
        sample.period = self.changed_period.unwrap_or(sample.period);
        let spec = &self.plan.specs[origin.event];
        let has_stack = spec.call_graph != CallGraph::None;
        let Stack { kernel, user, end, .. } = &mut self.unwinder.stack;
        if !has_stack || (sample.in_kernel && kernel.is_empty()) {
            if sample.in_kernel { &mut *kernel } else { &mut *user }.push(sample.ip);
        }
        if kernel.len() + user.len() > spec.max_frames {
            kernel.truncate(spec.max_frames);
            user.truncate(spec.max_frames - kernel.len());
            *end = End::TooDeep;
        }
        self.stream.add_names(origin, &self.unwinder.stack);
        self.stream.add_sample(origin, sample, has_stack.then_some(&self.unwinder.stack));
        if origin.event == 0 {
            let account = &mut self.stream.account;
            (account.sampled, account.period) = (account.sampled + sample.period, sample.period);
        }
    }

    pub fn close(mut self, cache: Option<BuildIdCache>) -> Closed {
        self.stream.close(Writer::to_nowhere(), cache)
    }
}

/// The structure at the start of a record from our own BPF programs, and what follows it.
#[inline]
fn split<T: bytemuck::Pod>(bytes: &[u8]) -> (T, &[u8]) {
    let (start, rest) = bytes.split_at(size_of::<T>());
    (bytemuck::pod_read_unaligned(start), rest)
}
