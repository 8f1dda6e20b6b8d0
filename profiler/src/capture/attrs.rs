//! The attributes with which a recording's events are opened.

use super::event::{CallGraph, EventSpec, MAX_STACK_COPY, ask_for_lbr};
use super::perf_event::{self, PerfEvent, Scope};
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::sample::{STORED_FIELDS, UserRegisters};
use crate::perfdata::sys::*;

/// What all events share, so that their records can share rings and one clock.
fn with_common_fields(attr: Attr) -> Attr {
    Attr {
        sample_type: attr.sample_type | STORED_FIELDS,
        read_format: PERF_FORMAT_LOST.into(),
        flags: attr.flags | flag::SAMPLE_ID_ALL | flag::USE_CLOCKID,
        clockid: libc::CLOCK_MONOTONIC,
        ..attr
    }
}

pub fn side_band_attr() -> Attr {
    let mut attr = with_common_fields(perf_event::dummy());
    attr.flags |= flag::INHERIT
        | flag::MMAP
        | flag::MMAP2
        | flag::BUILD_ID
        | flag::COMM
        | flag::COMM_EXEC
        | flag::TASK
        | flag::KSYMBOL;
    attr
}

/// `bpf_number` is the number by which the BPF program is to know the event, if it runs it.
pub fn sampling_attr(spec: &EventSpec, bpf_number: Option<u16>, ring_bytes: usize) -> Attr {
    let mut attr = with_common_fields(Attr { sample_type: spec.extra_fields(), ..spec.attr });
    attr.flags |= flag::DISABLED;
    // With a fixed period, this field makes software events sample every time. Without it, a tracepoint
    // that counts nanoseconds is sampled once for each period in them.
    if !attr.has(flag::FREQ) && attr.sample_period != 1 {
        attr.sample_type &= !PERF_SAMPLE_PERIOD;
    }
    match (spec.call_graph, bpf_number) {
        (CallGraph::None, _) => return attr,
        (_, Some(number)) => {
            // The program reads the low bits. The high one marks the event as its own.
            attr.sig_data = 1 << 63 | u64::from(number);
            // A precise event's kernel stack is taken before the program runs, and only if asked for.
            if attr.precise_ip() == 0 {
                return attr;
            }
        }
        (CallGraph::FramePointers { .. }, _) => {}
        (CallGraph::Lbr, _) => {
            ask_for_lbr(&mut attr);
            attr.flags |= flag::EXCLUDE_CALLCHAIN_USER;
        }
        (CallGraph::Unwind { copy_bytes }, None) => {
            attr.sample_type |= PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER;
            attr.flags |= flag::EXCLUDE_CALLCHAIN_USER;
            attr.sample_regs_user = UserRegisters::mask(profiler_common::cpu::native::CPU);
            attr.sample_stack_user = copy_bytes.unwrap_or(MAX_STACK_COPY.min(ring_bytes as u32 / 16));
        }
    }
    attr.sample_type |= PERF_SAMPLE_CALLCHAIN;
    // Recent kernels refuse this to a user who may not sample the kernel, even if no sample would fall there.
    attr.set(flag::EXCLUDE_CALLCHAIN_KERNEL, attr.has(flag::EXCLUDE_KERNEL) && bpf_number.is_none());
    attr
}

/// Leaves out what an older kernel does not know, or a newer one keeps from this user.
pub fn fit_to_kernel(mut attr: Attr) -> Attr {
    let dummy = perf_event::dummy();
    let is_allowed = |probe: Attr| PerfEvent::open(&probe, Scope::Thread(0), None, None).is_ok();
    if !is_allowed(Attr { read_format: attr.read_format, ..dummy }) {
        attr.read_format = 0;
    }
    for flag in [flag::BUILD_ID, flag::KSYMBOL] {
        attr.set(flag, attr.has(flag) && is_allowed(Attr { flags: dummy.flags | flag, ..dummy }));
    }
    attr
}
