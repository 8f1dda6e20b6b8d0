//! Puts a record with the current task's stacks into this CPU's ring. All programs share this.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::{
    bpf_get_smp_processor_id, bpf_get_stack, bpf_ktime_get_ns, bpf_probe_read_kernel, bpf_ringbuf_output,
};
use profiler_common::MAX_KERNEL_FRAMES;
use profiler_common::cpu::native::PT_REGS_WORDS;
use profiler_common::ring::{Head, Sample, kind};
use profiler_common::step::End;

use crate::maps::{COUNTERS, PROCESSES, RINGS, Ring, SCRATCH, setting};
use crate::task::Task;
use crate::verifier::{forget_memory, opaque};
use crate::walk::{MAX_WORDS, Scratch};
use crate::{copy, python};

/// Each program has working memory of its own on each CPU. One program can interrupt another, but
/// the kernel never runs the same one twice at once there.
#[derive(Clone, Copy)]
pub enum Slot {
    Sample = 0,
    Switch = 1,
    Wake = 2,
    Contend = 3,
}

pub struct Record {
    pub scratch: &'static mut Scratch,
    ring: &'static Ring,
    pub task: Task,
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_smp_processor_id() }
}

/// Writes the record that `fill` completes, and counts the time that this takes, or its loss.
#[inline(always)]
pub fn write(slot: Slot, event: u16, fill: impl FnOnce(&mut Record)) {
    let (cpu, time) = (cpu(), now());
    let scratch = SCRATCH.get_ptr_mut(cpu * setting!(slots) + slot as u32);
    // SAFETY: this CPU's element for this program.
    let is_written = scratch.and_then(|scratch| write_with(unsafe { &mut *scratch }, cpu, time, event, fill));
    count(cpu, is_written.is_none(), now() - time);
}

#[inline(always)]
pub fn write_with(
    scratch: &'static mut Scratch,
    cpu: u32,
    time: u64,
    event: u16,
    fill: impl FnOnce(&mut Record),
) -> Option<()> {
    let mut record = Record { scratch, ring: RINGS.get(cpu)?, task: Task::current() };
    let (pid, tid) = record.task.ids();
    let sample = &mut record.scratch.sample;
    sample.head = Head { time, kind: kind::UNWOUND, tid };
    (sample.pid, sample.event, sample.kernel_frames, sample.end, sample.salt) =
        (pid, event, 0, End::NoUserStack as u8, 0);
    sample.cgroup = Task::cgroup_id();
    record.scratch.used = 0;
    fill(&mut record);
    record.submit()
}

/// Counts `bytes` that are about to be written.
#[inline(always)]
pub fn is_time_to_wake(bytes_since_wakeup: &mut u64, bytes: u64, is_urgent: bool) -> bool {
    let wakes = is_urgent || *bytes_since_wakeup + bytes > setting!(wake_bytes).into();
    *bytes_since_wakeup = if wakes { 0 } else { *bytes_since_wakeup + bytes };
    wakes
}

/// Writes a record without stacks.
#[inline(always)]
pub fn write_mark<T>(mark: &T) {
    let cpu = cpu();
    if RINGS.get(cpu).is_none_or(|ring| ring.output_untyped::<T>(mark, BPF_RB_NO_WAKEUP.into()).is_err()) {
        count(cpu, true, 0);
    }
}

#[inline(always)]
pub fn count(cpu: u32, is_lost: bool, nanoseconds: u64) {
    use core::intrinsics::{AtomicOrdering::Relaxed, atomic_xadd};
    if let Some(counters) = COUNTERS.get_ptr_mut(cpu) {
        // SAFETY: fields of a map value. Another program may interrupt the addition of times, which
        // then loses one of them.
        unsafe {
            (*counters).nanoseconds += nanoseconds;
            if is_lost {
                let time = now();
                (*counters).last_loss = time;
                if (*counters).first_loss == 0 {
                    (*counters).first_loss = time - nanoseconds;
                }
                atomic_xadd::<_, _, { Relaxed }>(&raw mut (*counters).lost_samples, 1u64);
            }
        }
    }
}

impl Record {
    /// `FIRST` words must be filled already.
    #[inline(always)]
    pub fn add_kernel_stack<const FIRST: usize>(&mut self, context: *mut c_void) {
        let room = &mut self.scratch.words[FIRST..][..MAX_KERNEL_FRAMES];
        // SAFETY: the helper fills no more than that room.
        let bytes = unsafe { bpf_get_stack(context, room.as_mut_ptr().cast(), size_of_val(room) as u32, 0) };
        let frames = bytes.max(0) as u64 / 8;
        self.scratch.sample.kernel_frames = frames as u8;
        self.scratch.used = FIRST as u64 + frames;
    }

    /// Says whether the stack had to be copied.
    #[inline(always)]
    pub fn add_user_stack(&mut self) -> bool {
        let Self { scratch, task, .. } = self;
        let registers = task.user_registers();
        let frame = match task.user_frame(registers) {
            Ok((frame, cpu)) => scratch.begin_walk(frame, registers, cpu),
            Err(end) => {
                scratch.sample.end = end as u8;
                return false;
            }
        };
        scratch.sample.identity = task.identity();
        scratch.first_user_word = scratch.used;
        scratch.may_run_python = 1;
        // SAFETY: user space only ever replaces whole values, which the walk notices.
        match unsafe { PROCESSES.get(scratch.sample.pid) } {
            Some(process) if process.identity == scratch.sample.identity => {
                scratch.may_run_python = process.has_python;
                scratch.walk(process)
            }
            _ => {
                scratch.push(frame.pc);
                scratch.sample.end = End::NoMapping as u8;
            }
        }
        // User space may know mappings and tables that are not here yet. It starts again from the top,
        // since a mapping that was just replaced may have led the walk astray.
        let end = scratch.sample.end;
        if end == End::NoMapping as u8 || end == End::Unreadable as u8 {
            self.copy_stack(registers, frame.sp);
        }
        forget_memory();
        let Self { scratch, ring, task } = self;
        if scratch.may_run_python != 0 {
            python::send_stack(scratch, ring, *task);
        }
        scratch.sample.head.kind == kind::COPIED
    }

    #[inline(always)]
    fn copy_stack(&mut self, registers: *const u8, sp: u64) {
        let Self { scratch, ring, task } = self;
        if !copy::has_room(ring) {
            scratch.sample.end = End::RingFull as u8;
            return;
        }
        copy::send_stack(ring, &scratch.sample.head, *task, sp);
        let first = opaque(scratch.first_user_word) as usize % 256;
        let room = &mut scratch.words[first..][..PT_REGS_WORDS];
        // SAFETY: the helper fills no more than that room.
        unsafe {
            bpf_probe_read_kernel(room.as_mut_ptr().cast(), size_of_val(room) as u32, registers.cast())
        };
        scratch.words[first + PT_REGS_WORDS] = scratch.frame.pc;
        scratch.used = (first + PT_REGS_WORDS + 1) as u64;
        scratch.sample.head.kind = kind::COPIED;
        scratch.may_run_python = 1;
    }

    #[inline(always)]
    fn submit(self) -> Option<()> {
        let Self { scratch, ring, .. } = self;
        let words = opaque(scratch.used);
        if words > MAX_WORDS as u64 {
            return None;
        }
        let bytes = size_of::<Sample>() as u64 + words * 8;
        // After a copy, the sooner user space loads what was missing, the fewer copies follow.
        let is_copy = scratch.sample.head.kind == kind::COPIED;
        let wake = is_time_to_wake(&mut scratch.bytes_since_wakeup, bytes, is_copy);
        let flags = if wake { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
        let ring = core::ptr::from_ref(ring).cast_mut().cast();
        // SAFETY: `words` follows `sample`, and holds that many.
        let failed =
            unsafe { bpf_ringbuf_output(ring, (&raw mut scratch.sample).cast(), bytes, flags.into()) };
        (failed == 0).then_some(())
    }
}
