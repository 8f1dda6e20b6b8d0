//! The scheduler's events: a thread stops running, is woken, and runs again.
//!
//! The saved registers of a thread give its system call, and so a futex's address. That spares the
//! tracepoints of system calls, which slow down every call on the machine.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::bpf_probe_read_user;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::maps::{thread, tracing};
use profiler_common::ring::{DETAIL_WORDS, Detail, Head, Mark, TASK_DEAD, event, futex, kind, syscall, wake};

use crate::maps::setting;
use crate::record::{self, Record, Slot};
use crate::target::{self, Flags};
use crate::task::Task;

#[inline(always)]
fn traces(what: u32) -> bool {
    setting!(tracing) & what != 0
}

/// Whether a thread's wait is one that the recording is for.
#[inline(always)]
fn is_wanted(task: Task, flags: Flags) -> bool {
    traces(tracing::ALL_WAITS)
        || flags.has(thread::CONTENDING)
        || (traces(tracing::USER_LOCKS) && syscall::may_wait_for_lock(task.syscall()))
}

#[btf_tracepoint]
pub fn switch(context: BtfTracePointContext) -> i32 {
    let (is_preempted, state) = (context.arg::<u64>(0) as u8 != 0, context.arg::<u64>(3) as u32);
    if let Some(flags) = target::current() {
        // A preempted thread is not blocked, whatever its state says.
        let is_blocked = !is_preempted && state != 0 && state & TASK_DEAD == 0;
        let is_wanted =
            if is_blocked { is_wanted(Task::current(), flags) } else { traces(tracing::PREEMPTION) };
        if is_wanted {
            flags.set(thread::OFF_CPU, true);
            record::write(Slot::Switch, if is_blocked { event::BLOCK } else { event::PREEMPT }, |record| {
                describe_wait(record, state);
                if traces(tracing::KERNEL_STACKS) {
                    record.add_kernel_stack::<DETAIL_WORDS>(context.as_ptr());
                }
                // A wait for a kernel lock has its stacks already.
                if traces(tracing::USER_STACKS)
                    && (traces(tracing::KERNEL_STACKS) || !flags.has(thread::CONTENDING))
                {
                    record.add_user_stack();
                }
            });
        }
    }
    let tid = Task::argument(&context, 2).tid();
    if let Some(flags) = Flags::of(tid)
        && (flags.has(thread::OFF_CPU) || (traces(tracing::PREEMPTION) && flags.has(thread::TARGET)))
    {
        flags.set(thread::OFF_CPU, false);
        record::write_mark(&Mark { head: Head { time: record::now(), kind: kind::RUN, tid }, lock: 0 });
    }
    0
}

#[inline(always)]
fn describe_wait(record: &mut Record, state: u32) {
    let task = record.task;
    let detail = record.scratch.begin_detail();
    *detail = Detail { flags: state, ..task.system_call() };
    if traces(tracing::USER_LOCKS) {
        detail.cgroup = Task::cgroup_id();
        if detail.syscall == syscall::FLOCK || detail.syscall == syscall::FCNTL {
            // The descriptor may be another file's by the time that the recorder looks.
            (detail.arguments[2], detail.extra) = task.inode_of(detail.arguments[0] as u32);
        } else {
            detail.extra = find_lock(detail, task);
        }
    }
}

/// The address of the lock, where that is not the futex in the first argument.
#[inline(always)]
fn find_lock(detail: &Detail, task: Task) -> u64 {
    /// parking_lot's threads sleep on a word of their own, which follows the lock's address.
    const PARKING_KEY: u64 = 32;
    const PARKED_BITS: u8 = 0b11;
    // SAFETY: the helper checks the address.
    let read = |address: u64| unsafe { bpf_probe_read_user(address as *const u64) }.unwrap_or(0);
    let [address, operation, value] = detail.arguments;
    match (detail.syscall, operation as u32 & futex::COMMAND, value as u32) {
        (syscall::FUTEX_WAITV, ..) => read(address.wrapping_add(8)),
        (syscall::FUTEX, futex::WAIT_REQUEUE_PI, _) => task.fifth_argument(),
        (syscall::FUTEX, futex::WAIT, 1) => {
            let lock = read(address.wrapping_sub(PARKING_KEY));
            // A bad address would cost a page fault.
            if (1 << 16..1 << 47).contains(&lock) && read(lock) as u8 & PARKED_BITS != 0 { lock } else { 0 }
        }
        _ => 0,
    }
}

/// Runs in the waker, so its stack is what ended the wait. It may come before the sleeper's switch.
#[btf_tracepoint]
pub fn waking(context: BtfTracePointContext) -> i32 {
    let sleeper = Task::argument(&context, 0);
    let tid = sleeper.tid();
    let Some(flags) = Flags::of(tid).filter(|&flags| flags.has(thread::TARGET) && is_wanted(sleeper, flags))
    else {
        return 0;
    };
    record::write(Slot::Wake, event::WAKE, |record| {
        let task = record.task;
        // The program's arguments lie on the stack that the kernel is running on.
        let is_interrupt = !task.has_on_stack(context.as_ptr() as u64);
        let detail = record.scratch.begin_detail();
        *detail = Detail { other: tid, ..task.system_call() };
        detail.flags = if is_interrupt {
            wake::INTERRUPT
        } else if task.is_exiting() {
            wake::EXITING
        } else {
            0
        };
        // In a system call, the user stack says it all, and is far cheaper.
        let is_plain = detail.flags == 0 && detail.syscall >= 0 && task.has_user_space();
        if !is_plain || flags.has(thread::CONTENDING) {
            record.add_kernel_stack::<DETAIL_WORDS>(context.as_ptr());
        }
        if traces(tracing::USER_STACKS) && !is_interrupt {
            record.add_user_stack();
        }
    });
    0
}
