//! The program that runs on each overflow of a perf event.

use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use aya_log_ebpf::debug;

use crate::maps::setting;
use crate::record::{self, Slot};
use crate::task::peek;
use crate::{cpu, target};

/// The offset of `event` in `struct bpf_perf_event_data_kern`, after two other pointers.
const CONTEXT_EVENT: u64 = 16;

/// Returns 0, so that the kernel writes no sample of its own.
#[perf_event]
pub fn sample(context: PerfEventContext) -> u32 {
    // The event itself has chosen the threads, CPUs and cgroups.
    if !target::has_chosen_user() {
        return 0;
    }
    let mut event = 0;
    if setting!(several_events) != 0 {
        // A link's cookie would be simpler, but inherited events do not get it.
        event = peek(
            peek::<u64>(context.ctx as u64 + CONTEXT_EVENT) + u64::from(setting!(offsets.event_sig_data)),
        );
    }
    record::write(Slot::Sample, event, |record| {
        let sample = &mut record.scratch.sample;
        sample.ip = cpu::interrupted_address(&context);
        // SAFETY: the kernel's context, read a field at a time as it requires.
        unsafe {
            sample.period = (&raw const (*context.ctx).sample_period).read_volatile();
            sample.address = (&raw const (*context.ctx).addr).read_volatile();
        }
        if sample.ip.cast_signed() < 0 {
            record.add_kernel_stack::<0>(context.ctx.cast());
        }
        if record.add_user_stack() {
            debug!(&context, "copied the stack of thread {}", record.scratch.sample.head.tid);
        }
    });
    0
}
