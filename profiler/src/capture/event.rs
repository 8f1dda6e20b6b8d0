//! The events that the user asked for, fitted to what this machine and this user are allowed.

use std::io;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::catalog::Probes;
use super::perf_event::{PerfEvent, Scope};
use super::sysfs::Sysfs;
use super::{event_syntax, kernel};
use crate::fetch::{Hook, Traced};
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::sys::*;

const MAX_EVENTS: usize = 10_000;
/// The kernel's own number, which escapes from its uprobes.
const ENOTSUPP: i32 = 524;
const DEFAULT_HZ: u64 = 999;
const MIN_CLOCK_PERIOD: u64 = 10_000;
/// The most that the kernel copies for one sample.
pub const MAX_STACK_COPY: u32 = 65528;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    Hz(u64),
    /// One sample for this many events.
    Period(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallGraph {
    None,
    FramePointers {
        max_frames: Option<u16>,
    },
    /// Our unwinder. The size counts only without BPF.
    Unwind {
        copy_bytes: Option<u32>,
    },
    Lbr,
}

impl CallGraph {
    pub const DEFAULT: Self = Self::Unwind { copy_bytes: None };
}

impl FromStr for CallGraph {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.split_once(',').map_or((text, None), |(mode, size)| (mode, Some(size))) {
            ("dwarf", size) => Self::Unwind { copy_bytes: size.map(parse_copy_bytes).transpose()? },
            ("fp", frames) => Self::FramePointers {
                max_frames: frames
                    .map(|frames| frames.parse().map(std::num::NonZero::get))
                    .transpose()
                    .context("bad number of frames")?,
            },
            ("lbr", None) => Self::Lbr,
            ("none" | "no", None) => Self::None,
            _ => bail!("expected dwarf[,BYTES], fp[,FRAMES], lbr or none"),
        })
    }
}

pub(super) fn parse_copy_bytes(text: &str) -> Result<u32> {
    let bytes = text.parse::<u32>().ok().filter(|bytes| (1..=MAX_STACK_COPY).contains(bytes));
    Ok(bytes
        .with_context(|| format!("the size of a stack copy must be from 1 to {MAX_STACK_COPY}"))?
        .next_multiple_of(8))
}

/// The command line's part in choosing events. An event's own terms override the rest.
#[derive(Clone, Debug)]
pub struct EventRequest {
    pub lists: Vec<EventList>,
    pub rate: Option<Rate>,
    pub call_graph: CallGraph,
    pub max_frames: Option<usize>,
}

/// What was typed after one `-e`, and after each `--filter` that follows it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EventList {
    pub text: String,
    pub filters: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct EventSpec {
    pub name: String,
    /// What to count, at which privilege levels, and how often to sample.
    pub attr: Attr,
    /// For a probe, a tracepoint or system calls.
    pub traced: Option<Traced>,
    pub call_graph: CallGraph,
    pub max_frames: usize,
    /// Whether it joins the group of the event before it.
    pub is_member: bool,
    /// For a PMU that only some CPUs have.
    pub cpus: Option<Vec<u32>>,
    /// What one count is, if its PMU says: so much of this unit.
    pub unit: Option<(f64, String)>,
    /// Whether the user gave `:u` or `:k`, and `:P`.
    pub(super) levels_chosen: bool,
    pub(super) most_precise: bool,
}

impl EventSpec {
    pub(super) fn new(name: &str, attr: Attr, request: &EventRequest) -> Self {
        let mut spec = Self {
            name: name.to_owned(),
            attr: Attr { flags: flag::INHERIT, ..attr },
            call_graph: request.call_graph,
            traced: None,
            unit: None,
            max_frames: request.max_frames.unwrap_or(usize::MAX),
            is_member: false,
            cpus: None,
            levels_chosen: false,
            most_precise: false,
        };
        let default = if matches!(attr.kind, PERF_TYPE_BREAKPOINT | PERF_TYPE_TRACEPOINT) {
            Rate::Period(1)
        } else {
            Rate::Hz(DEFAULT_HZ)
        };
        spec.set_rate(request.rate.unwrap_or(default));
        spec
    }

    pub fn of_traced(traced: Traced, request: &EventRequest) -> Self {
        let attr = Attr { kind: PERF_TYPE_TRACEPOINT, config: traced.format.id, ..Attr::default() };
        // Each hit of a probe has been paid for, and is kept.
        let request = EventRequest {
            rate: request.rate.filter(|_| traced.is_tracepoint()),
            lists: Vec::new(),
            ..*request
        };
        Self { levels_chosen: true, ..Self::new(&traced.format.full_name(), attr, &request) }.with(traced)
    }

    fn with(self, traced: Traced) -> Self {
        Self { traced: Some(traced), ..self }
    }

    /// Where BPF makes its samples. Empty if a perf event does.
    pub fn hooks(&self) -> &[Hook] {
        self.traced.as_ref().map_or(&[], |traced| &traced.hooks)
    }

    pub(super) fn leave_tracepoint_to_kernel(&mut self) {
        self.traced
            .iter_mut()
            .filter(|traced| traced.is_tracepoint())
            .for_each(|traced| traced.hooks.clear());
    }

    /// With its filter.
    pub(super) fn open(
        &self,
        attr: &Attr,
        scope: Scope,
        cpu: Option<u32>,
        leader: Option<&PerfEvent>,
    ) -> io::Result<PerfEvent> {
        let event = PerfEvent::open(attr, scope, cpu, leader)?;
        self.traced
            .iter()
            .flat_map(|traced| &traced.filter)
            .try_for_each(|filter| event.set_filter(filter))?;
        Ok(event)
    }

    /// For a user who may not see the kernel. Says whether that was left to choose.
    pub(super) fn leave_out_kernel(&mut self) -> bool {
        if std::mem::replace(&mut self.levels_chosen, true) {
            return false;
        }
        self.attr.set(flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV, true);
        self.name += if self.name.ends_with('/') || self.name.contains(':') { "u" } else { ":u" };
        true
    }

    pub(super) fn set_rate(&mut self, rate: Rate) {
        let (Rate::Hz(number) | Rate::Period(number)) = rate;
        self.attr.sample_period = number;
        self.attr.set(flag::FREQ, matches!(rate, Rate::Hz(_)));
    }

    /// The `PERF_SAMPLE_*` fields that only some events need.
    pub fn extra_fields(&self) -> u64 {
        match self.attr.kind {
            PERF_TYPE_BREAKPOINT => PERF_SAMPLE_ADDR,
            PERF_TYPE_TRACEPOINT => PERF_SAMPLE_RAW,
            _ => 0,
        }
    }

    /// Whether it may be opened on ourselves, with `adjust`'s changes.
    fn try_open(&self, adjust: impl Fn(&mut Attr)) -> io::Result<()> {
        let mut attr = Attr { flags: self.attr.flags | flag::DISABLED, ..self.attr };
        adjust(&mut attr);
        let cpu = self.cpus.as_ref().and_then(|cpus| cpus.first().copied());
        PerfEvent::open(&attr, Scope::Thread(0), cpu, None).map(drop)
    }

    fn fit_to_machine(&mut self, notes: &mut Vec<String>) -> io::Result<()> {
        if let Some(limit) = kernel::setting("perf_event_max_sample_rate").map(i64::cast_unsigned)
            && self.attr.has(flag::FREQ)
            && self.attr.sample_period > limit
        {
            notes.push(format!(
                "sampling at {limit} Hz, the most that kernel.perf_event_max_sample_rate allows"
            ));
            self.attr.sample_period = limit;
        }
        let is_clock =
            self.attr.kind == PERF_TYPE_SOFTWARE && self.attr.config <= PERF_COUNT_SW_TASK_CLOCK.into();
        if is_clock && !self.attr.has(flag::FREQ) && self.attr.sample_period < MIN_CLOCK_PERIOD {
            notes.push(format!(
                "sampling {} each {MIN_CLOCK_PERIOD} ns, the shortest period of the kernel's timer",
                self.name
            ));
            self.attr.sample_period = MIN_CLOCK_PERIOD;
        }
        // Closing a tracepoint's event takes long, and its session will tell what is wrong.
        while self.traced.is_none() {
            match self.try_open(|_| {}) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied && self.leave_out_kernel() => {
                    notes.push("time in the kernel is left out: sampling it takes root, or kernel.perf_event_paranoid=1".into());
                }
                Err(_) if self.most_precise && self.attr.precise_ip() > 0 => {
                    self.attr.set_precise_ip(self.attr.precise_ip() - 1)
                }
                result => {
                    result?;
                    break;
                }
            }
        }
        if self.call_graph == CallGraph::Lbr && (self.traced.is_some() || self.try_open(ask_for_lbr).is_err())
        {
            notes
                .push(format!("{} has no LBR call stacks on this machine: using prof's unwinder", self.name));
            self.call_graph = CallGraph::DEFAULT;
        }
        if let CallGraph::FramePointers { max_frames: Some(frames) } = self.call_graph {
            self.max_frames = self.max_frames.min(frames.into());
        }
        Ok(())
    }
}

pub(super) fn ask_for_lbr(attr: &mut Attr) {
    attr.sample_type |= PERF_SAMPLE_BRANCH_STACK;
    attr.branch_sample_type = (PERF_SAMPLE_BRANCH_USER
        | PERF_SAMPLE_BRANCH_CALL_STACK
        | PERF_SAMPLE_BRANCH_NO_CYCLES
        | PERF_SAMPLE_BRANCH_NO_FLAGS)
        .into();
}

impl EventRequest {
    pub fn of(text: &str, call_graph: CallGraph) -> Self {
        Self {
            lists: vec![EventList { text: text.to_owned(), filters: Vec::new() }],
            rate: None,
            call_graph,
            max_frames: None,
        }
    }

    /// The same for other events.
    pub fn with_events(&self, text: &str) -> Self {
        Self { rate: self.rate, max_frames: self.max_frames, ..Self::of(text, self.call_graph) }
    }

    /// The events as they were asked for, which is all that counting needs.
    pub fn parse(&self, probes: &dyn Probes) -> Result<Vec<EventSpec>> {
        let mut specs = Vec::new();
        for EventList { text, filters } in &self.lists {
            let mut new = event_syntax::parse(text, self, Sysfs::get(), probes)?;
            for filter in filters {
                ensure!(
                    new.iter().any(|spec| spec.traced.is_some()),
                    "--filter must follow the -e of a tracepoint or a probe"
                );
                new.iter_mut()
                    .flat_map(|spec| &mut spec.traced)
                    .try_for_each(|traced| traced.add_filter(filter))?;
            }
            specs.append(&mut new);
        }
        ensure!(
            specs.len() <= MAX_EVENTS,
            "there are {} events, and a run may have {MAX_EVENTS}",
            specs.len()
        );
        Ok(specs)
    }

    /// The events to sample. It tells the user of the changes that were needed.
    pub fn resolve(&self, probes: &dyn Probes) -> Result<Vec<EventSpec>> {
        let mut notes = Vec::new();
        let specs = self.fit(probes, &mut notes)?;
        notes.dedup();
        notes.iter().for_each(|note| log::warn!("{note}"));
        Ok(specs)
    }

    pub(super) fn fit(&self, probes: &dyn Probes, notes: &mut Vec<String>) -> Result<Vec<EventSpec>> {
        if self.lists.is_empty() {
            let mut notes_on_cycles = Vec::new();
            let cycles = self.with_events("cycles").fit(probes, &mut notes_on_cycles);
            return cycles
                .inspect(|_| notes.append(&mut notes_on_cycles))
                .or_else(|_| self.with_events("cpu-clock").fit(probes, notes));
        }
        let mut specs = self.parse(probes)?;
        let is_probe = |spec: &EventSpec| spec.traced.as_ref().is_some_and(|traced| !traced.is_tracepoint());
        let has_rate = |spec: &EventSpec| spec.attr.has(flag::FREQ) || spec.attr.sample_period != 1;
        let is_rate_unused =
            self.rate.is_some_and(|rate| rate != Rate::Period(1)) && specs.iter().all(is_probe);
        ensure!(
            !is_rate_unused && !specs.iter().any(|spec| is_probe(spec) && has_rate(spec)),
            "a probe takes each hit, and no rate or period: choose among its hits with --filter"
        );
        ensure!(
            specs.iter().all(|spec| spec.attr.kind != event_syntax::TOOL_KIND),
            "that event cannot be sampled: it is for `prof stat`"
        );
        for spec in &mut specs {
            spec.fit_to_machine(notes).map_err(|error| {
                explain(&error, &spec.attr).context(format!("cannot open the event {}", spec.name))
            })?;
        }
        Ok(specs)
    }
}

/// The likely cause of a refusal by `perf_event_open`, and its fix.
pub(super) fn explain(error: &io::Error, attr: &Attr) -> anyhow::Error {
    let is_hardware = matches!(attr.kind, PERF_TYPE_HARDWARE | PERF_TYPE_HW_CACHE | PERF_TYPE_RAW);
    match error.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => explain_refusal(),
        Some(libc::ENOENT | libc::ENODEV) if is_hardware => {
            anyhow!(
                "this machine has no such hardware counter, as is usual in a virtual machine: use -e cpu-clock"
            )
        }
        Some(libc::ENOENT) => anyhow!("this kernel does not have it"),
        Some(libc::EOPNOTSUPP) if attr.precise_ip() > 0 => {
            anyhow!("it cannot be that precise: use :P for the most that it can")
        }
        Some(libc::EOPNOTSUPP) => anyhow!("its source can count, but not sample"),
        Some(libc::ENOSPC) if attr.kind == PERF_TYPE_BREAKPOINT => {
            anyhow!("all breakpoint registers are taken")
        }
        Some(libc::EINVAL) if attr.kind == PERF_TYPE_BREAKPOINT => {
            anyhow!(
                "the CPU cannot watch that: the address must be a multiple of the length, and x86 has w, rw and x, but no r"
            )
        }
        Some(libc::EINVAL) if attr.kind == PERF_TYPE_TRACEPOINT => {
            anyhow!("the kernel refuses it, or its filter")
        }
        Some(ENOTSUPP) => anyhow!("the kernel cannot probe that instruction"),
        Some(libc::EINVAL) => anyhow!(
            "the kernel refuses it: its source may be unable to sample, or a term or group may not fit it"
        ),
        Some(libc::EMFILE) => anyhow!(OUT_OF_DESCRIPTORS),
        Some(libc::ENOSYS) => {
            anyhow!("this kernel has no perf events (CONFIG_PERF_EVENTS), or a seccomp filter hides them")
        }
        _ => anyhow!("{error}"),
    }
}

pub(super) const OUT_OF_DESCRIPTORS: &str =
    "prof is out of descriptors: raise `ulimit -n`. With -p, -t and -u, it takes two for each thread and CPU";

pub(super) fn explain_refusal() -> anyhow::Error {
    if rustix::process::geteuid().is_root() {
        return anyhow!(
            "permission denied: in a container, add the capabilities PERFMON and BPF, and allow perf_event_open"
        );
    }
    let level =
        kernel::setting("perf_event_paranoid").map_or("unknown".to_owned(), |level| level.to_string());
    anyhow!(
        "permission denied: run as root, or lower kernel.perf_event_paranoid from {level} \
         (2 allows your own programs, 1 their time in the kernel, 0 whole CPUs)"
    )
}
