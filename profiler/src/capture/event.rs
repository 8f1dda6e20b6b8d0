//! The events that the user asked for, fitted to what this machine and this user are allowed.

use std::io;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::perf_event::{PerfEvent, Scope};
use super::sysfs::Sysfs;
use super::{event_syntax, kernel};
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::sys::*;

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
    /// As typed after each `-e`.
    pub lists: Vec<String>,
    pub rate: Option<Rate>,
    pub call_graph: CallGraph,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EventSpec {
    pub name: String,
    /// What to count, at which privilege levels, and how often to sample.
    pub attr: Attr,
    pub call_graph: CallGraph,
    pub max_frames: usize,
    /// Whether it joins the group of the event before it.
    pub is_member: bool,
    /// For a PMU that only some CPUs have.
    pub cpus: Option<Vec<u32>>,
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
            max_frames: usize::MAX,
            is_member: false,
            cpus: None,
            levels_chosen: false,
            most_precise: false,
        };
        let default = if attr.kind == PERF_TYPE_BREAKPOINT { Rate::Period(1) } else { Rate::Hz(DEFAULT_HZ) };
        spec.set_rate(request.rate.unwrap_or(default));
        spec
    }

    pub(super) fn set_rate(&mut self, rate: Rate) {
        let (Rate::Hz(number) | Rate::Period(number)) = rate;
        self.attr.sample_period = number;
        self.attr.set(flag::FREQ, matches!(rate, Rate::Hz(_)));
    }

    /// The `PERF_SAMPLE_*` fields that only some events need.
    pub fn extra_fields(&self) -> u64 {
        if self.attr.kind == PERF_TYPE_BREAKPOINT { PERF_SAMPLE_ADDR } else { 0 }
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
        loop {
            match self.try_open(|_| {}) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !self.levels_chosen => {
                    self.attr.set(flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV, true);
                    self.name += if self.name.ends_with('/') || self.name.contains(':') { "u" } else { ":u" };
                    self.levels_chosen = true;
                    notes.push("time in the kernel is left out: sampling it takes root, or kernel.perf_event_paranoid=1".into());
                }
                Err(_) if self.most_precise && self.attr.precise_ip() > 0 => {
                    self.attr.set_precise_ip(self.attr.precise_ip() - 1)
                }
                result => break result?,
            }
        }
        if self.call_graph == CallGraph::Lbr && self.try_open(ask_for_lbr).is_err() {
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
    /// `notes` gets what the user should know about the changes that were needed.
    pub fn resolve(&self, notes: &mut Vec<String>) -> Result<Vec<EventSpec>> {
        if !self.lists.is_empty() {
            return self.resolve_lists(&self.lists, notes);
        }
        let mut notes_on_cycles = Vec::new();
        let cycles = self.resolve_lists(&["cycles".to_owned()], &mut notes_on_cycles);
        cycles
            .inspect(|_| notes.append(&mut notes_on_cycles))
            .or_else(|_| self.resolve_lists(&["cpu-clock".to_owned()], notes))
    }

    fn resolve_lists(&self, lists: &[String], notes: &mut Vec<String>) -> Result<Vec<EventSpec>> {
        let mut specs = Vec::new();
        for list in lists {
            specs.extend(event_syntax::parse(list, self, Sysfs::get())?);
        }
        ensure!(specs.len() <= profiler_common::ring::event::FIRST.into(), "too many events");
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
        Some(libc::EINVAL) => anyhow!(
            "the kernel refuses it: its source may be unable to sample, or a term or group may not fit it"
        ),
        Some(libc::EMFILE) => {
            anyhow!("it takes two descriptors for each thread and CPU: raise `ulimit -n`, or use -a or -G")
        }
        Some(libc::ENOSYS) => {
            anyhow!("this kernel has no perf events (CONFIG_PERF_EVENTS), or a seccomp filter hides them")
        }
        _ => anyhow!("{error}"),
    }
}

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
