//! Opens the events of a recording on its target, and drains their rings into one ordered stream.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, bail, ensure};
use hashbrown::{HashMap, HashSet};

use super::attrs::{fit_to_kernel, sampling_attr, side_band_attr};
use super::bpf::{BpfOptions, Loss, Sampler, explain_bpf};
use super::event::{CallGraph, EventSpec};
use super::hooks::Hooks;
use super::perf_event::{PerfEvent, Scope};
use super::places::Places;
use super::refusal::{OUT_OF_DESCRIPTORS, explain};
use super::ring::Rings;
use super::sysfs::Sysfs;
use super::tables::KernelTables;
use super::target::{Target, TargetThread};
use super::threads::Threads;
use super::tracing::Tracing;
use super::{descriptors, kernel, sleeper, snapshot};
use crate::perfdata::attr::flag;
use crate::perfdata::events::{Event, Events};
use crate::perfdata::framing::Origin;
use crate::perfdata::order::Batch;
use crate::perfdata::record::Record;

/// Each CPU's ring gets its share of this, within the two limits.
const ALL_RINGS_BYTES: usize = 32 << 20;
const RING_BYTES: std::ops::RangeInclusive<usize> = 512 << 10..=4 << 20;
/// Unwound stacks need less room than copies.
const BPF_RING_BYTES: usize = 1 << 20;
const FREQUENT_HZ: u64 = 10_000;
const SIDE_BAND_RING_BYTES: usize = 512 << 10;
/// The least for a frugal session, which leaves room for a few copies.
const SMALL_RING_BYTES: usize = 128 << 10;
/// How often to look for threads that were born while the others were being attached.
const ATTACH_ROUNDS: usize = 10;

/// Where a record in a [`Batch`] came from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// A perf record about threads and mappings.
    SideBand,
    /// A perf record from a ring of samples.
    Samples,
    /// A record of [`profiler_common::ring`], from this CPU.
    Bpf(u32),
    /// The period of the first event from here on, as one word.
    Period,
    /// Some records of BPF are missing from here on, up to the time in its one word.
    Gap,
}

impl Source {
    fn tag(self) -> u32 {
        match self {
            Self::SideBand => u32::MAX,
            Self::Samples => u32::MAX - 1,
            Self::Period => u32::MAX - 2,
            Self::Gap => u32::MAX - 3,
            Self::Bpf(cpu) => cpu,
        }
    }

    pub fn of_tag(tag: u32) -> Self {
        [Self::SideBand, Self::Samples, Self::Period, Self::Gap]
            .into_iter()
            .find(|source| source.tag() == tag)
            .unwrap_or(Self::Bpf(tag))
    }
}

pub struct SessionOptions {
    pub specs: Vec<EventSpec>,
    pub tracing: Tracing,
    pub target: Target,
    /// The command, which is the target if `target` is empty. It has not called `execve` yet.
    pub command_pid: Option<u32>,
    /// Whether sampling starts only at [`Session::start`], even for a command.
    pub delayed: bool,
    pub ring_bytes: Option<usize>,
    pub use_bpf: bool,
    pub frugality: Option<Frugality>,
}

/// For a session that is always on, where waking up would be most of the cost: it drains by the clock.
#[derive(Clone, Copy)]
pub struct Frugality {
    pub drain_interval: std::time::Duration,
    pub all_rings_bytes: usize,
}

pub struct Session {
    pub specs: Vec<EventSpec>,
    pub(super) target: Target,
    /// Each of `specs` as it was opened, and then the side-band event.
    opened: Vec<Event>,
    layout: Events,
    side_band: Rings,
    samples: Rings,
    hooks: Option<Hooks>,
    sampler: Option<Sampler>,
    /// The events that run the sampler.
    bpf_events: Vec<PerfEvent>,
    pub tables: Option<KernelTables>,
    pending: Batch,
    pub starts_on_exec: bool,
    pub(super) frugality: Option<Frugality>,
    /// Events that the kernel kept from our programs, since those were running already.
    pub missed: u64,
}

impl Session {
    /// `notes` gets what the user should know about how it had to be done.
    pub fn open(options: SessionOptions, notes: &mut Vec<String>) -> Result<Self> {
        let SessionOptions {
            mut specs,
            tracing,
            target,
            command_pid,
            delayed,
            ring_bytes,
            use_bpf,
            frugality,
        } = options;
        let target = target.checked()?;
        if let children @ 1.. = target.children_left_out() {
            notes.push(format!(
                "the children that the target already has ({children}) are left out: --tree adds them"
            ));
        }
        let command_pid = command_pid.filter(|_| target.is_empty());
        descriptors::allow_many();
        let cpus = Sysfs::get().cpus("present");
        let share = (ALL_RINGS_BYTES / cpus.len().max(1).next_power_of_two())
            .clamp(*RING_BYTES.start(), *RING_BYTES.end());
        // A BPF ring is mapped twice, and each CPU also has the side band's.
        let frugal_share = frugality.map_or(usize::MAX, |frugality| {
            1 << (frugality.all_rings_bytes / cpus.len().max(1) / 3).max(SMALL_RING_BYTES).ilog2()
        });
        let share = share.min(frugal_share);
        let unwinds = |spec: &EventSpec| matches!(spec.call_graph, CallGraph::Unwind { .. });
        // BPF is for a tracepoint's whole stacks, and takes every hit.
        let is_plain = |spec: &EventSpec| {
            !use_bpf || !unwinds(spec) || spec.attr.sample_period != 1 || spec.attr.has(flag::FREQ)
        };
        specs.iter_mut().filter(|spec| is_plain(spec)).for_each(EventSpec::leave_tracepoint_to_kernel);
        let has_probes =
            specs.iter().any(|spec| spec.traced.as_ref().is_some_and(|traced| !traced.is_tracepoint()));
        ensure!(use_bpf || !has_probes, "probes are read by BPF: leave out --no-bpf");
        let mut hooks = Hooks::new(&specs, false)?;
        let traces = tracing != Tracing::Nothing;
        let is_sampled_by_bpf = |spec: &EventSpec| unwinds(spec) && spec.traced.is_none();
        // Until a program's tables are loaded, each of its samples takes pages of the ring.
        let is_frequent = |EventSpec { attr, .. }: &EventSpec| {
            if attr.has(flag::FREQ) { attr.sample_period > FREQUENT_HZ } else { attr.sample_period == 1 }
        };
        let options = BpfOptions {
            cpus: &cpus,
            ring_bytes: ring_bytes.unwrap_or(if traces || hooks.is_some() || specs.iter().any(is_frequent) {
                (4 * share).min(frugal_share.max(BPF_RING_BYTES))
            } else {
                share.min(BPF_RING_BYTES)
            }),
            events: specs.len(),
            samples: specs.iter().any(is_sampled_by_bpf),
            target: &target,
            tracing: &tracing,
            hooks: hooks.as_ref(),
        };
        let needs_bpf = use_bpf && (traces || options.samples || hooks.is_some());
        let (sampler, tables) = match needs_bpf.then(|| Sampler::load(&options, notes)) {
            Some(Ok(loaded)) => Some(loaded),
            Some(Err(error)) if traces => bail!("cannot trace waits: {}", explain_bpf(&error)),
            Some(Err(error)) if has_probes => bail!("cannot trace: {}", explain_bpf(&error)),
            Some(Err(error)) => {
                notes.push(format!(
                    "unwinding copies of the stack, which costs more and cuts deep stacks: {}",
                    explain_bpf(&error)
                ));
                specs.iter_mut().for_each(EventSpec::leave_tracepoint_to_kernel);
                hooks = None;
                None
            }
            None => None,
        }
        .unzip();
        let uses_bpf =
            |spec: &EventSpec| sampler.is_some() && (is_sampled_by_bpf(spec) || !spec.hooks().is_empty());

        let all_use_bpf = specs.iter().all(uses_bpf);
        let samples = if all_use_bpf {
            Rings::default()
        } else {
            // Where locked memory is short, these must leave some for the side band.
            let _left = Rings::open(&cpus, SMALL_RING_BYTES, |bytes| bytes)?;
            Rings::open(&cpus, ring_bytes.unwrap_or(share), |bytes| bytes / 4)?
        };
        let side_band = Rings::open(&cpus, SIDE_BAND_RING_BYTES.min(frugal_share), |bytes| {
            frugality.map_or(1, |_| bytes / 4)
        })?;
        if !all_use_bpf && samples.bytes < ring_bytes.unwrap_or(share).min(*RING_BYTES.start() / 2) {
            notes.push(format!(
                "there is locked memory only for rings of {} KiB, so deep stacks are cut: raise `ulimit -l`",
                samples.bytes >> 10
            ));
        }
        let starts_on_exec = command_pid.is_some() && !delayed;
        let attrs = specs.iter().zip(0..).map(|(spec, number)| {
            let mut attr = sampling_attr(spec, uses_bpf(spec).then_some(number), samples.bytes);
            attr.set(flag::ENABLE_ON_EXEC, starts_on_exec);
            attr
        });
        let mut side_band_attr = side_band_attr();
        side_band_attr.set(flag::ENABLE_ON_EXEC | flag::DISABLED, command_pid.is_some());
        let opened: Vec<_> = attrs
            .chain([side_band_attr])
            .map(|attr| Event::unnamed(fit_to_kernel(attr), Vec::new()))
            .collect();

        // Without BPF to tell one user from another, that user's threads are attached one by one.
        let by_thread = target.names_threads() || (target.uid.is_some() && !all_use_bpf);
        let layout = Events::new(opened.clone(), false).expect("there is the side-band event");
        let pending = Batch::default();
        let bpf_events = Vec::new();
        let mut session = Self {
            specs,
            target,
            opened,
            layout,
            side_band,
            samples,
            hooks,
            sampler,
            bpf_events,
            tables,
            pending,
            starts_on_exec,
            frugality,
            missed: 0,
        };
        match command_pid {
            Some(pid) => session.attach(Scope::Thread(pid), true).map(drop)?,
            None if by_thread => session.attach_threads()?,
            None => session.attach_cpus()?,
        }
        // With a single event no ids are needed, and so the layout outlasts `reattach`.
        let described = if frugality.is_some() { &session.opened[..1] } else { &session.opened[..] };
        session.layout = Events::new(described.to_vec(), false).expect("there is the side-band event");
        if command_pid.is_none() {
            // The side band is on by now, and replays over this whatever happens meanwhile.
            for pid in session.target.processes() {
                snapshot::describe_process(pid, |record| {
                    session.add_own(Source::SideBand, &Origin::default(), &record)
                });
            }
        }
        Ok(session)
    }

    /// How to parse the perf records of this session's batches.
    pub fn layout(&self) -> Events {
        self.layout.clone()
    }

    /// All that the first event has counted, sampled or not, if it follows threads and sees all their time.
    pub fn first_event_count(&self) -> Option<u64> {
        let first = self.specs.first().filter(|spec| spec.traced.is_none())?;
        let sees_all = !first.attr.has(flag::EXCLUDE_KERNEL | flag::EXCLUDE_USER);
        let ids: HashSet<&u64> = self.opened[0].ids.iter().collect();
        let events = self
            .samples
            .events
            .iter()
            .chain(&self.bpf_events)
            .filter(|event| event.id().is_ok_and(|id| ids.contains(&id)));
        let follows_threads = self.target.is_empty() || self.target.names_threads();
        (follows_threads && sees_all).then(|| events.map(|event| event.read_words()[0]).sum())
    }

    /// The event of each site that BPF knows.
    pub fn site_events(&self) -> HashMap<u32, usize> {
        self.hooks.as_ref().map(|hooks| hooks.events.clone()).unwrap_or_default()
    }

    pub fn bpf_run_time(&self) -> Option<std::time::Duration> {
        self.sampler.as_ref().map(Sampler::run_time)
    }

    /// The kernel's memory for this session that is not mapped into ours, apart from the map of processes.
    pub fn unmapped_bytes(&self) -> u64 {
        self.sampler.as_ref().map_or(0, Sampler::scratch_bytes)
    }

    /// For a session of one event with a fixed period.
    pub fn set_period(&mut self, period: u64) {
        for event in self.samples.events.iter().chain(&self.bpf_events) {
            // Only the event of a CPU that has gone can refuse.
            let _ = event.set_period(period);
        }
        self.opened[0].attr.sample_period = period;
        self.pending.push(kernel::now(), Source::Period.tag(), &period.to_ne_bytes());
    }

    pub fn places(&self) -> Places {
        Places::of(&self.target)
    }

    /// Replaces the events of such a session by new ones, on the CPUs and cgroups that there are now.
    pub fn reattach(&mut self) -> Result<()> {
        // The old side band lasts until the new one is on. New events are off until the old ones are gone.
        let old =
            [&mut self.side_band.events, &mut self.samples.events, &mut self.bpf_events].map(std::mem::take);
        self.opened.iter_mut().for_each(|event| event.ids.clear());
        let folders: Vec<_> = self.target.cgroups.iter().flat_map(std::fs::File::open).collect();
        let attached = if self.target.cgroups.is_empty() {
            self.attach_cpus()
        } else {
            folders.iter().try_for_each(|folder| self.attach(Scope::Cgroup(folder.as_fd()), true).map(drop))
        };
        drop(old);
        attached.and(self.set_sampling(true))
    }

    fn attach_cpus(&mut self) -> Result<()> {
        let cgroups = self.target.open_cgroups()?;
        let scopes = cgroups
            .iter()
            .map(|folder| Scope::Cgroup(folder.as_fd()))
            .chain(cgroups.is_empty().then_some(Scope::Everything));
        scopes.into_iter().try_for_each(|scope| self.attach(scope, true).map(drop))
    }

    fn attach_threads(&mut self) -> Result<()> {
        let (mut covered, mut attached) = (HashSet::new(), false);
        for round in 0..ATTACH_ROUNDS {
            let mut threads = self.target.threads();
            threads.retain(|thread| !covered.contains(&thread.tid));
            if round > 0 && !threads.is_empty() {
                // A thread that has inherited its events shows in /proc just before its record is written.
                std::thread::sleep(std::time::Duration::from_millis(2));
                self.drain();
                covered.extend(self.pending.iter().filter_map(
                    |(_, record)| match self.layout.parse(record)? {
                        (_, Record::Fork { task, .. }) => Some(task.tid),
                        _ => None,
                    },
                ));
            }
            threads.retain(|thread| covered.insert(thread.tid));
            if threads.is_empty() {
                break;
            }
            for thread in threads {
                descriptors::make_room();
                match self.attach(Scope::Thread(thread.tid), thread.is_sampled) {
                    // Some of a user's processes, such as ssh-agent, forbid this.
                    Err(error)
                        if !self.target.names_threads()
                            && error.downcast_ref() != Some(&OUT_OF_DESCRIPTORS) =>
                    {
                        log::info!("{error:#}")
                    }
                    result => attached |= result?,
                }
            }
        }
        ensure!(attached, "the target has no thread that can be recorded");
        Ok(())
    }

    /// Opens the events on each CPU. Says whether there was anything to open them on.
    fn attach(&mut self, scope: Scope, is_sampled: bool) -> Result<bool> {
        if let (Scope::Thread(tid), Some(threads)) = (scope, self.threads().filter(|_| is_sampled)) {
            threads.mark(tid, false);
        }
        if let Some(hooks) = self.hooks.as_mut().filter(|_| is_sampled) {
            // One event is enough for the breakpoints, on whichever CPU.
            let cpu =
                Sysfs::get().cpus("online").first().copied().filter(|_| !matches!(scope, Scope::Thread(_)));
            match hooks.arm(scope, cpu) {
                Err(error) if error.raw_os_error() != Some(libc::ESRCH) => {
                    return Err(explain(&error, &Default::default()).context("cannot arm the probes"));
                }
                _ => {}
            }
        }
        let mut attached = false;
        for ring in 0..self.side_band.by_cpu.len() {
            let cpu = self.side_band.by_cpu[ring].0;
            let is_sampled = is_sampled && self.target.cpus.as_ref().is_none_or(|cpus| cpus.contains(&cpu));
            match self.attach_on_cpu(scope, ring, is_sampled) {
                Ok(()) => attached = true,
                // The thread has exited, or the CPU is offline.
                Err((_, error)) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENODEV)) => {}
                Err((event, error)) => {
                    let name =
                        self.specs.get(event).or(self.specs.first()).map_or("dummy", |spec| &spec.name);
                    let place = match scope {
                        Scope::Thread(tid) => format!("thread {tid}"),
                        Scope::Cgroup(_) => "a cgroup".to_owned(),
                        Scope::Everything => format!("all of CPU {cpu}"),
                    };
                    let is_unready =
                        matches!(scope, Scope::Cgroup(_)) && error.kind() == io::ErrorKind::NotFound;
                    ensure!(
                        !is_unready,
                        "the cgroup has no perf events yet: enable any controller in the root's cgroup.subtree_control"
                    );
                    return Err(explain(&error, &self.opened[event].attr)
                        .context(format!("cannot open the event {name} on {place}")));
                }
            }
        }
        Ok(attached)
    }

    /// An error comes with the number of its event.
    fn attach_on_cpu(
        &mut self,
        scope: Scope,
        ring: usize,
        is_sampled: bool,
    ) -> Result<(), (usize, io::Error)> {
        let (cpu, side_band_ring) = &self.side_band.by_cpu[ring];
        let mut open = |number: usize, leader: Option<&PerfEvent>| {
            let runs_bpf = self.sampler.as_ref().filter(|_| self.opened[number].attr.sig_data != 0);
            let has_samples = number < self.specs.len() && runs_bpf.is_none();
            let attr = &self.opened[number].attr;
            let event = match self.specs.get(number) {
                Some(spec) => spec.open(attr, scope, Some(*cpu), leader)?,
                None => PerfEvent::open(attr, scope, Some(*cpu), leader)?,
            };
            event.redirect(if has_samples {
                self.samples.by_cpu[ring].1.as_fd()
            } else {
                side_band_ring.as_fd()
            })?;
            if let Some(sampler) = runs_bpf {
                event.run_on_overflow(sampler.program("sample").map_err(io::Error::other)?)?;
            }
            self.opened[number].ids.push(event.id()?);
            Ok((event, has_samples))
        };
        let side_band = self.specs.len();
        self.side_band.events.push(open(side_band, None).map_err(|error| (side_band, error))?.0);
        let (mut opened, mut leader) = (Vec::<(PerfEvent, bool)>::new(), None::<usize>);
        for (number, spec) in self.specs.iter().enumerate() {
            leader = leader.filter(|_| spec.is_member);
            if is_sampled
                && spec.hooks().is_empty()
                && spec.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu))
            {
                opened.push(
                    open(number, leader.map(|index| &opened[index].0)).map_err(|error| (number, error))?,
                );
                leader.get_or_insert(opened.len() - 1);
            }
        }
        for (event, has_samples) in opened {
            if has_samples { &mut self.samples.events } else { &mut self.bpf_events }.push(event);
        }
        Ok(())
    }

    fn threads(&self) -> Option<&Threads> {
        self.sampler.as_ref()?.threads.as_ref()
    }

    /// Whether it follows waits or hits, and not only samples.
    pub fn is_tracing(&self) -> bool {
        self.threads().is_some()
    }

    /// Starts tracing and, unless the command's `execve` is to do that, sampling.
    pub(super) fn start(&mut self) -> Result<()> {
        self.sampler.as_mut().map_or(Ok(()), Sampler::start_tracing)?;
        if let Some((hooks, sampler)) = self.hooks.as_mut().zip(self.sampler.as_ref()) {
            hooks.start(|name| sampler.program(name))?;
        }
        let traces_waits = self.sampler.as_ref().is_some_and(|sampler| sampler.tracer.is_some());
        if self.starts_on_exec {
            return Ok(());
        }
        let threads = if traces_waits && !self.target.is_empty() && self.target.cpus.is_none() {
            self.target.threads()
        } else {
            Vec::new()
        };
        for TargetThread { pid, tid, .. } in
            threads.into_iter().filter(|thread| thread.is_sampled && thread.pid != std::process::id())
        {
            // First, so that the end of its sleep is seen.
            self.threads().inspect(|threads| threads.mark(tid, true));
            let time = kernel::now();
            for record in sleeper::describe(pid, tid, time).unwrap_or_default() {
                self.pending.push(time, Source::Bpf(self.side_band.by_cpu[0].0).tag(), &record);
            }
        }
        self.set_sampling(true)
    }

    fn set_sampling(&self, on: bool) -> Result<()> {
        let mut events = self.samples.events.iter().chain(&self.bpf_events);
        events.try_for_each(|event| event.set_enabled(on)).context("cannot switch the events on or off")
    }

    /// The descriptors that become readable when it is time to drain, and whether each is the side band's.
    pub(super) fn wakers(&self) -> impl Iterator<Item = (BorrowedFd<'_>, bool)> {
        let sampler = self.sampler.iter().filter(|_| self.frugality.is_none() || self.is_tracing());
        let bpf = sampler.flat_map(|sampler| &sampler.rings).map(|cpu| (cpu.ring.as_fd(), false));
        let perf = [(&self.samples, false), (&self.side_band, true)];
        bpf.chain(perf.into_iter().flat_map(|(rings, is_side_band)| {
            rings.by_cpu.iter().map(move |(_, ring)| (ring.as_fd(), is_side_band))
        }))
    }

    /// All records up to now, in order. `spare` is a batch that has been used up.
    pub(super) fn take_batch(&mut self, spare: Batch) -> Batch {
        // Whatever led to a record that is older than this was written before this moment.
        let now = kernel::now();
        let horizon = self.sampler.as_ref().map_or(now, |sampler| sampler.horizon(now));
        self.drain();
        self.pending.take_until(horizon, spare)
    }

    /// Stops recording, and gives all that is left and the time that it stopped.
    pub(super) fn take_last_batch(&mut self) -> Result<(Batch, u64)> {
        self.set_sampling(false)?;
        // Detaching the programs takes a while, in which they would see only half of some waits.
        let (end, is_tracing) = (kernel::now(), self.is_tracing());
        if let Some(sampler) = &mut self.sampler {
            self.missed = sampler.stop_tracing()?;
            if let Some(hooks) = &mut self.hooks {
                self.missed += hooks.stop(|name| sampler.program(name))?;
            }
        }
        self.drain();
        for (source, lost) in [
            (Source::Samples, self.samples.unreported_lost()),
            (Source::SideBand, self.side_band.unreported_lost()),
        ] {
            if lost > 0 {
                self.add_own(source, &Origin { time: end, ..Origin::default() }, &Record::Lost(lost));
            }
        }
        Ok((self.pending.take_until(if is_tracing { end } else { u64::MAX }, Batch::default()), end))
    }

    fn drain(&mut self) {
        let mut take = |cpu, time, record: &[u8]| self.pending.push(time, Source::Bpf(cpu).tag(), record);
        let losses = self.sampler.as_mut().map(|sampler| sampler.drain(&mut take)).unwrap_or_default();
        for Loss { cpu, count, times: [first, last] } in losses {
            self.pending.push(first, Source::Gap.tag(), &last.to_ne_bytes());
            if count > 0 {
                let origin = Origin { time: first, cpu: Some(cpu), ..Origin::default() };
                self.add_own(Source::Samples, &origin, &Record::Lost(count));
            }
        }
        self.samples.drain(&self.layout, Source::Samples.tag(), &mut self.pending);
        self.side_band.drain(&self.layout, Source::SideBand.tag(), &mut self.pending);
    }

    fn add_own(&mut self, source: Source, origin: &Origin, record: &Record) {
        let mut bytes = Vec::new();
        record.write(origin, &mut bytes);
        self.pending.push(origin.time, source.tag(), &bytes);
    }
}
