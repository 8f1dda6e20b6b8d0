//! Which threads the programs on tracepoints follow. Those run for every thread of the machine, so
//! this is all that the others pay.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::bpf_get_current_uid_gid;
use aya_ebpf::helpers::generated::bpf_get_current_ancestor_cgroup_id;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::maps::{MAX_CGROUPS, Settings, thread};

use crate::maps::{COUNTERS, SETTINGS, THREADS, setting};
use crate::record;
use crate::task::Task;
use crate::verifier::{Flow, repeat};

const MAX_CGROUP_DEPTH: u32 = 256;

/// A thread's byte of [`thread`] flags. The thread itself, and what switches or forks it, write it. So does
/// user space, once as a run begins: a switch at that instant costs at most the wait that was under way.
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
    let flags = Flags::of(Task::current().tid())?;
    if setting!(follows_forks) == 0 {
        // Others see only this flag, so it is kept up to date for them.
        flags.set(thread::TARGET, is_chosen());
    }
    (flags.has(thread::TARGET) && is_on_chosen_cpu()).then_some(flags)
}

/// The same for a program that needs no flags. The whole machine then includes its idle tasks.
#[inline(always)]
pub fn includes_current() -> bool {
    let is_marked = || Flags::of(Task::current().tid()).is_some_and(|flags| flags.has(thread::TARGET));
    (if setting!(follows_forks) == 0 { is_chosen() } else { is_marked() }) && is_on_chosen_cpu()
}

#[inline(always)]
fn is_chosen() -> bool {
    Task::current().ids().0 != setting!(own_pid) && has_chosen_user() && is_in_chosen_cgroup()
}

#[inline(always)]
fn is_on_chosen_cpu() -> bool {
    setting!(leaves_out_cpus) == 0 || COUNTERS.get(record::cpu()).is_some_and(|cpu| cpu.is_left_out == 0)
}

/// By ids, since a program that may sleep cannot use an array of cgroups.
#[inline(always)]
fn is_in_chosen_cgroup() -> bool {
    let mut is_chosen = u64::from(chosen_cgroup(0) == 0);
    if is_chosen == 0 {
        repeat(MAX_CGROUP_DEPTH, is_chosen_at, &mut is_chosen);
    }
    is_chosen != 0
}

#[inline(always)]
fn chosen_cgroup(index: usize) -> u64 {
    let settings = (&raw const SETTINGS).cast::<Settings>();
    // SAFETY: as in `setting!`.
    unsafe { (&raw const (*settings).cgroups[index]).read_volatile() }
}

#[inline(never)]
extern "C" fn is_chosen_at(level: u32, is_chosen: &mut u64) -> Flow {
    // SAFETY: the helper has no preconditions.
    let id = unsafe { bpf_get_current_ancestor_cgroup_id(level.cast_signed()) };
    if id != 0 && (0..MAX_CGROUPS).any(|index| chosen_cgroup(index) == id) {
        *is_chosen = 1;
    }
    if id == 0 || *is_chosen != 0 { Flow::Break } else { Flow::Continue }
}

/// A new thread is a target if its parent is. This also clears the flags of its id's last owner.
#[raw_tracepoint]
pub fn fork(context: RawTracePointContext) -> i32 {
    let is_target = Flags::of(Task::current().tid()).is_some_and(|parent| parent.has(thread::TARGET));
    // SAFETY: the tracepoint has two arguments.
    let child = unsafe { context.as_ptr().cast::<u64>().add(1).read() };
    if let Some(child) = Flags::of(Task::tid_at(child)) {
        child.set(u8::MAX, false);
        child.set(thread::TARGET, is_target);
    }
    0
}
