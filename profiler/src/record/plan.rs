//! The events of the file, which say how samples are stored rather than how they were taken.

use hashbrown::HashMap;

use crate::capture::{CallGraph, EventSpec, LockTracing, Session, Tracing};
use crate::locks::{HOLD_EVENT, WAIT_EVENT};
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::events::Event;
use crate::perfdata::framing::Origin;
use crate::perfdata::payload::{OFF_CPU_EVENT, SWITCH_EVENT, WAKER_EVENT};
use crate::perfdata::sample::{STACK_FIELDS, STORED_FIELDS, TRACEPOINT_MARK};
use crate::perfdata::sys::{PERF_COUNT_SW_TASK_CLOCK, PERF_TYPE_SOFTWARE};

#[derive(Clone)]
pub struct Plan {
    pub specs: Vec<EventSpec>,
    pub tracing: Tracing,
    /// Whether the target is a command, whose life before `execve` is prof's own.
    pub starts_on_exec: bool,
    pub attaches_to_jvms: bool,
    /// The event of each site that BPF knows.
    pub site_events: HashMap<u32, usize>,
}

impl Plan {
    pub fn of(session: &Session, tracing: Tracing, attaches_to_jvms: bool) -> Self {
        let (specs, site_events) = (session.specs.clone(), session.site_events());
        Self { specs, tracing, starts_on_exec: session.starts_on_exec, attaches_to_jvms, site_events }
    }

    /// The sampled events, and then those of tracing. With `--wall`, waits are samples of the first.
    pub fn events(&self) -> Vec<Event> {
        let sampled = self.specs.iter().map(|spec| {
            let stack = if spec.call_graph == CallGraph::None { 0 } else { STACK_FIELDS };
            let config1 = if spec.traced.is_some() { TRACEPOINT_MARK } else { spec.attr.config1 };
            (spec.name.as_str(), Attr { sample_type: spec.extra_fields() | stack, config1, ..spec.attr })
        });
        let traced: &[&str] = match self.tracing {
            Tracing::Nothing => &[],
            Tracing::OffCpu => &[OFF_CPU_EVENT, WAKER_EVENT],
            Tracing::Wall => &[WAKER_EVENT],
            Tracing::Scheduling => &[SWITCH_EVENT],
            Tracing::Locks(LockTracing { off_cpu: true, .. }) => {
                &[WAIT_EVENT, HOLD_EVENT, OFF_CPU_EVENT, WAKER_EVENT]
            }
            Tracing::Locks(_) => &[WAIT_EVENT, HOLD_EVENT],
        };
        // Their periods are nanoseconds, as a clock's are.
        let clock = Attr {
            kind: PERF_TYPE_SOFTWARE,
            config: PERF_COUNT_SW_TASK_CLOCK.into(),
            sample_period: 1,
            sample_type: STACK_FIELDS,
            ..Attr::default()
        };
        let all = sampled.chain(traced.iter().map(|&name| (name, clock))).enumerate();
        let stored = |(event, (name, attr)): (usize, (&str, Attr))| {
            let side_band = flag::MMAP | flag::MMAP2 | flag::COMM | flag::COMM_EXEC | flag::TASK;
            let flags = attr.flags | flag::SAMPLE_ID_ALL | flag::USE_CLOCKID | side_band;
            let attr = Attr {
                sample_type: attr.sample_type | STORED_FIELDS,
                flags,
                clockid: libc::CLOCK_MONOTONIC,
                ..attr
            };
            Event { attr, name: name.to_owned(), ids: vec![Origin { event, ..Origin::default() }.id()] }
        };
        all.map(stored).collect()
    }
}
