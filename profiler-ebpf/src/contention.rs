//! Contention on the kernel's own locks.
//!
//! `contention_end` runs with the lock held, and that may be any lock: taking it again would hang the
//! machine. So these programs take one lock only, that of their CPU's own ring. No other CPU writes
//! there, so it is never contended, and never the lock that is held. Their maps are arrays, or only read.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::maps::thread;
use profiler_common::ring::{DETAIL_WORDS, Detail, Head, Mark, contention, event, kind};

use crate::maps::setting;
use crate::record::{self, Slot};
use crate::target::{self, Flags};
use crate::task::{Task, peek};

#[btf_tracepoint]
pub fn contention_begin(context: BtfTracePointContext) -> i32 {
    let Some(flags) = target::current() else { return 0 };
    let (lock, kind) = (context.arg::<u64>(0), context.arg::<u64>(1) as u32);
    // A mutex begins again each time that it goes from spinning to sleeping, or back.
    if kind & contention::MUTEX != 0 && flags.has(thread::CONTENDING) {
        return 0;
    }
    flags.set(if contention::may_sleep(kind) { thread::CONTENDING } else { thread::SPINNING }, true);
    record::write(Slot::Contend, event::CONTEND, |record| {
        let task = record.task;
        let detail = record.scratch.begin_detail();
        let role = task.role_of_lock(lock);
        *detail = Detail {
            flags: kind | role,
            other: owner(lock, kind),
            arguments: [lock, 0, 0],
            ..Detail::default()
        };
        detail.cgroup = Task::cgroup_id();
        record.add_kernel_stack::<DETAIL_WORDS>(context.as_ptr());
        if task.has_on_stack(context.as_ptr() as u64) {
            record.add_user_stack();
        }
        // Taking the stacks is no part of the wait.
        record.scratch.sample.period = record::now() - record.scratch.sample.head.time;
    });
    0
}

#[btf_tracepoint]
pub fn contention_end(context: BtfTracePointContext) -> i32 {
    let tid = Task::current().tid();
    if let Some(flags) = Flags::of(tid).filter(|flags| flags.has(thread::TARGET)) {
        // A thread that waits for a sleeping lock may spin on another meanwhile.
        flags.set(if flags.has(thread::SPINNING) { thread::SPINNING } else { thread::CONTENDING }, false);
        let lock = context.arg::<u64>(0);
        record::write_mark(&Mark { head: Head { time: record::now(), kind: kind::ACQUIRE, tid }, lock });
    }
    0
}

/// The thread that holds the lock, where the kernel notes one.
#[inline(always)]
fn owner(lock: u64, kind: u32) -> u32 {
    const READER_OWNED: u64 = 1;
    const FLAG_BITS: u64 = 7;
    let read = |offset: u32| peek::<u64>(lock + u64::from(offset));
    let owner = match kind {
        _ if kind & contention::MUTEX != 0 => read(setting!(offsets.mutex_owner)),
        contention::READ | contention::WRITE => {
            Some(read(setting!(offsets.rwsem_owner))).filter(|owner| owner & READER_OWNED == 0).unwrap_or(0)
        }
        contention::RT => read(setting!(offsets.rt_mutex_owner)),
        _ => 0,
    };
    if owner & !FLAG_BITS == 0 { 0 } else { Task::tid_at(owner & !FLAG_BITS) }
}
