//! The events that the user asked for, fitted to what this machine and this user are allowed.

use std::io;
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use super::kernel;
use super::perf_event::{PerfEvent, Scope};
use crate::fetch::{Hook, Traced};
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

    pub(super) fn fit_to_machine(&mut self, notes: &mut Vec<String>) -> io::Result<()> {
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
