//! Which threads the programs on tracepoints follow. Those run for every thread of the machine, so
//! this is all that the others pay.

use aya_ebpf::helpers::bpf_get_current_uid_gid;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::maps::{Settings, thread};

use crate::maps::{CGROUPS, COUNTERS, THREADS, setting};
use crate::record;
use crate::task::Task;

/// A thread's byte of [`thread`] flags. Only the thread itself, and what switches or forks it, write it.
#[derive(Clone, Copy)]
pub struct Flags(*mut u8);

impl Flags {
    /// `None` for the idle task, and outside the recorder's pid namespace.
    #[inline(always)]
    pub fn of(tid: u32) -> Option<Self> {
        let flags = THREADS.get_ptr_mut(tid / 8).filter(|_| tid != 0)?;
        // SAFETY: within the element.
        Some(Self(unsafe { flags.cast::<u8>().add(tid as usize % 8) }))
    }

    #[inline(always)]
    pub fn has(self, flag: u8) -> bool {
        // SAFETY: a byte of a map value.
        unsafe { *self.0 & flag != 0 }
    }

    #[inline(always)]
    pub fn set(self, flag: u8, on: bool) {
        // SAFETY: a byte of a map value. Writing only a change keeps its cache line shared.
        unsafe {
            if self.has(flag) != on {
                *self.0 = *self.0 & !flag | if on { flag } else { 0 };
            }
        }
    }
}

#[inline(always)]
pub fn has_chosen_user() -> bool {
    let uid = setting!(uid);
    uid == Settings::ANY_UID || uid == bpf_get_current_uid_gid() as u32
}

/// The flags of the current thread, if it is a target.
#[inline(always)]
pub fn current() -> Option<Flags> {
    let task = Task::current();
    let flags = Flags::of(task.tid())?;
    if setting!(follows_forks) == 0 {
        // Others see only this flag, so it is kept up to date for them.
        flags.set(
            thread::TARGET,
            task.ids().0 != setting!(own_pid) && has_chosen_user() && is_in_chosen_cgroup(),
        );
    }
    let is_on_chosen_cpu = || COUNTERS.get(record::cpu()).is_some_and(|cpu| cpu.is_left_out == 0);
    (flags.has(thread::TARGET) && (setting!(leaves_out_cpus) == 0 || is_on_chosen_cpu())).then_some(flags)
}

#[inline(always)]
fn is_in_chosen_cgroup() -> bool {
    let count = setting!(cgroups);
    count == 0 || (0..count).any(|index| CGROUPS.current_task_under_cgroup(index) == Ok(true))
}

/// A new thread is a target if its parent is. This also clears the flags of its id's last owner.
#[btf_tracepoint]
pub fn fork(context: BtfTracePointContext) -> i32 {
    let is_target = Flags::of(Task::current().tid()).is_some_and(|parent| parent.has(thread::TARGET));
    if let Some(child) = Flags::of(Task::argument(&context, 1).tid()) {
        child.set(u8::MAX, false);
        child.set(thread::TARGET, is_target);
    }
    0
}
