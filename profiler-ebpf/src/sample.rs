//! The program that runs on each overflow of a perf event.

use aya_ebpf::bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::{
    bpf_get_smp_processor_id, bpf_get_stack, bpf_ktime_get_ns, bpf_probe_read_kernel, bpf_ringbuf_output,
};
use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use aya_log_ebpf::debug;
use profiler_common::MAX_KERNEL_FRAMES;
use profiler_common::ring::{Head, PT_REGS_WORDS, Sample, kind};
use profiler_common::step::End;

use crate::copy;
use crate::maps::{COUNTERS, PROCESSES, RINGS, Ring, SCRATCH, setting};
use crate::task::{self, Task, peek};
use crate::verifier::opaque;
use crate::walk::{MAX_WORDS, Scratch};

/// The offset of `event` in `struct bpf_perf_event_data_kern`, after two other pointers.
const CONTEXT_EVENT: u64 = 16;

/// Returns 0, so that the kernel writes no sample of its own.
#[perf_event]
pub fn sample(context: PerfEventContext) -> u32 {
    if !task::is_target() {
        return 0;
    }
    // SAFETY: the helpers have no preconditions.
    let (cpu, time) = unsafe { (bpf_get_smp_processor_id(), bpf_ktime_get_ns()) };
    let is_lost = take_sample(&context, cpu, time).is_none();
    if let Some(counters) = COUNTERS.get_ptr_mut(cpu) {
        // SAFETY: only this CPU writes these counters.
        unsafe {
            (*counters).lost_samples += u64::from(is_lost);
            (*counters).nanoseconds += bpf_ktime_get_ns() - time;
        }
    }
    0
}

#[inline(always)]
fn take_sample(context: &PerfEventContext, cpu: u32, time: u64) -> Option<()> {
    // SAFETY: this CPU's own element, and sampling programs do not nest.
    let scratch = unsafe { &mut *SCRATCH.get_ptr_mut(cpu)? };
    let ring = RINGS.get(cpu)?;
    let task = Task::current();
    describe(scratch, context, task, time);
    add_kernel_stack(scratch, context);
    add_user_stack(scratch, context, ring, task);
    submit(scratch, ring)
}

#[inline(always)]
fn describe(scratch: &mut Scratch, context: &PerfEventContext, task: Task, time: u64) {
    let sample = &mut scratch.sample;
    let (pid, tid) = task.ids();
    sample.head = Head { time, kind: kind::UNWOUND, tid };
    sample.pid = pid;
    // SAFETY: the kernel's context, read a field at a time as it requires.
    unsafe {
        sample.ip = (&raw const (*context.ctx).regs.rip).read_volatile();
        sample.period = (&raw const (*context.ctx).sample_period).read_volatile();
        sample.address = (&raw const (*context.ctx).addr).read_volatile();
    }
    if setting!(several_events) != 0 {
        // A link's cookie would be simpler, but inherited events do not get it.
        let event: u64 = peek(context.ctx as u64 + CONTEXT_EVENT);
        sample.event = peek(event + u64::from(setting!(offsets.event_sig_data)));
    }
}

#[inline(always)]
fn add_kernel_stack(scratch: &mut Scratch, context: &PerfEventContext) {
    let mut frames = 0;
    if scratch.sample.ip.cast_signed() < 0 {
        let room = (MAX_KERNEL_FRAMES * 8) as u32;
        // SAFETY: `words` has that much room.
        let bytes = unsafe { bpf_get_stack(context.ctx.cast(), scratch.words.as_mut_ptr().cast(), room, 0) };
        frames = bytes.max(0) as u64 / 8;
    }
    scratch.sample.kernel_frames = frames as u8;
    scratch.used = frames;
}

#[inline(always)]
fn add_user_stack(scratch: &mut Scratch, context: &PerfEventContext, ring: &Ring, task: Task) {
    let registers = task.user_registers();
    scratch.sample.salt = 0;
    let frame = match task.user_frame(registers) {
        Ok(frame) => frame,
        Err(end) => return scratch.sample.end = end as u8,
    };
    scratch.sample.identity = task.identity();
    // SAFETY: user space only ever replaces whole values, which the walk notices.
    match unsafe { PROCESSES.get(scratch.sample.pid) } {
        Some(process) if process.identity == scratch.sample.identity => {
            scratch.walk(process, frame, registers)
        }
        _ => {
            scratch.push(frame.pc);
            scratch.sample.end = End::NoMapping as u8;
        }
    }
    // User space may know mappings and tables that are not here yet. It starts again from the top,
    // since a mapping that was just replaced may have led the walk astray.
    let end = scratch.sample.end;
    if end != End::NoMapping as u8 && end != End::Unreadable as u8 {
        return;
    }
    if !copy::has_room(ring) {
        return scratch.sample.end = End::RingFull as u8;
    }
    debug!(context, "copying the stack of thread {}", scratch.sample.head.tid);
    copy::send_stack(ring, &scratch.sample.head, task, frame.sp);
    let first = opaque(scratch.sample.kernel_frames.into()) as usize;
    // SAFETY: `words` has room for the registers after any number of frames that a byte can count.
    unsafe {
        let place = scratch.words.as_mut_ptr().add(first % 256);
        bpf_probe_read_kernel(place.cast(), (PT_REGS_WORDS * 8) as u32, registers.cast());
    }
    scratch.used = (first + PT_REGS_WORDS) as u64;
    scratch.sample.head.kind = kind::COPIED;
}

#[inline(always)]
fn submit(scratch: &mut Scratch, ring: &Ring) -> Option<()> {
    let words = opaque(scratch.used);
    if words > MAX_WORDS as u64 {
        return None;
    }
    let bytes = size_of::<Sample>() as u64 + words * 8;
    scratch.bytes_since_wakeup += bytes;
    // After a copy, the sooner user space loads what was missing, the fewer copies follow.
    let wake = scratch.sample.head.kind == kind::COPIED
        || scratch.bytes_since_wakeup > u64::from(setting!(ring_bytes)) / 4;
    if wake {
        scratch.bytes_since_wakeup = 0;
    }
    let flags = if wake { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    let ring = core::ptr::from_ref(ring).cast_mut().cast();
    // SAFETY: `words` follows `sample`, and holds that many.
    let failed = unsafe { bpf_ringbuf_output(ring, (&raw mut scratch.sample).cast(), bytes, flags.into()) };
    (failed == 0).then_some(())
}
