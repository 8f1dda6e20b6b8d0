//! The records that the BPF programs write to their rings.

use bytemuck::{Pod, Zeroable};

use crate::PAGE_SIZE;
use crate::cpu::native::PT_REGS_WORDS;

/// The values of [`Head::kind`].
pub mod kind {
    /// A [`super::Sample`], its kernel frames, and its user frames.
    pub const UNWOUND: u32 = 0;
    /// A [`super::Sample`], its kernel frames, and a [`super::Copied`]. Its pages came before it.
    pub const COPIED: u32 = 1;
    /// A [`super::StackPage`].
    pub const STACK_PAGE: u32 = 2;
    /// A [`super::Mark`]: the thread runs again.
    pub const RUN: u32 = 3;
    /// A [`super::Mark`]: the thread's wait for a kernel lock is over.
    pub const ACQUIRE: u32 = 4;
    /// A [`super::Hit`], and the record that its site's instructions made.
    pub const HIT: u32 = 5;
    /// A [`crate::python::Stack`].
    pub const PYTHON_STACK: u32 = 6;
    /// A [`crate::python::Code`].
    pub const PYTHON_CODE: u32 = 7;
}

/// The values of [`Sample::event`] that are no perf event's number. A [`Detail`] comes before their frames.
pub mod event {
    pub const FIRST: u16 = 0xfff0;
    pub const BLOCK: u16 = FIRST;
    pub const PREEMPT: u16 = FIRST + 1;
    /// The current thread wakes [`super::Detail::other`].
    pub const WAKE: u16 = FIRST + 2;
    /// It begins to wait for a kernel lock, [`super::Sample::period`] after the record's time.
    pub const CONTEND: u16 = FIRST + 3;
    /// From user space: it was blocked before tracing began. The period is how often it has left a CPU.
    pub const ASLEEP: u16 = FIRST + 4;
    /// The stack of the [`super::Hit`] that follows. This one has no detail.
    pub const HIT: u16 = FIRST + 5;
}

/// [`Detail::flags`] of a wake-up.
pub mod wake {
    pub const INTERRUPT: u32 = 1;
    pub const EXITING: u32 = 2;
}

/// [`Detail::flags`] of a contention: the kernel's `LCB_F_*`, and which lock of the task it is.
pub mod contention {
    pub const SPIN: u32 = 1;
    pub const READ: u32 = 2;
    pub const WRITE: u32 = 4;
    pub const RT: u32 = 8;
    pub const PERCPU: u32 = 16;
    pub const MUTEX: u32 = 32;
    pub const RUN_QUEUE: u32 = 1 << 29;
    pub const MMAP_LOCK: u32 = 1 << 30;
    pub const SIGLOCK: u32 = 1 << 31;
    pub const ROLES: u32 = RUN_QUEUE | MMAP_LOCK | SIGLOCK;

    #[inline(always)]
    pub fn may_sleep(flags: u32) -> bool {
        flags & SPIN == 0 || flags & MUTEX != 0
    }
}

/// The numbers of system calls. Recent ones are the same on all CPUs.
pub mod syscall {
    pub use crate::cpu::native::syscall::*;

    pub const FUTEX_WAITV: i64 = 449;
    pub const FUTEX_WAKE: i64 = 454;
    pub const FUTEX_WAIT: i64 = 455;
    pub const FUTEX_REQUEUE: i64 = 456;

    /// The calls in which the locks that prof knows wait. PostgreSQL's use semaphores and epoll.
    #[inline(always)]
    pub fn may_wait_for_lock(number: i64) -> bool {
        matches!(
            number,
            FUTEX | FUTEX_WAIT | FUTEX_WAITV | FLOCK | FCNTL | SEMOP | SEMTIMEDOP | EPOLL_WAIT | EPOLL_PWAIT
        )
    }
}

/// The operations of `futex(2)`.
pub mod futex {
    pub const WAIT: u32 = 0;
    pub const LOCK_PI: u32 = 6;
    pub const WAIT_BITSET: u32 = 9;
    pub const WAIT_REQUEUE_PI: u32 = 11;
    pub const LOCK_PI2: u32 = 13;
    pub const COMMAND: u32 = 0x7f;
    pub const PRIVATE: u32 = 0x80;
}

/// Starts each record. The pages of a stack copy have the time and thread of their sample.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Head {
    pub time: u64,
    pub kind: u32,
    pub tid: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Sample {
    pub head: Head,
    pub pid: u32,
    pub event: u16,
    pub kernel_frames: u8,
    /// An [`End`](crate::step::End).
    pub end: u8,
    pub ip: u64,
    pub period: u64,
    pub address: u64,
    /// The value for [`Process::identity`](crate::maps::Process::identity).
    pub identity: u64,
    /// The [`Process::salt`](crate::maps::Process::salt) under which the stack was unwound.
    pub salt: u64,
    /// The id of the thread's cgroup of version 2.
    pub cgroup: u64,
}

/// What stands in place of the user frames when the stack was copied.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Copied {
    /// The user's `pt_regs`.
    pub registers: [u64; PT_REGS_WORDS],
    /// The code at which the kernel's own walk stopped. That may be on another stack than the one copied.
    pub stopped_at: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Hit {
    pub head: Head,
    pub pid: u32,
    /// The position of the site's instructions.
    pub site: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct StackPage {
    pub head: Head,
    pub address: u64,
    pub bytes: [u8; PAGE_SIZE],
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Mark {
    pub head: Head,
    pub lock: u64,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Detail {
    /// The system call that the thread is in, or a negative number.
    pub syscall: i64,
    /// Its first ones. For a contention, the first is the lock. For a file lock, the last is the
    /// inode's address.
    pub arguments: [u64; 3],
    /// The address of the lock that a futex stands for, if that is another; or the number of a locked inode.
    pub extra: u64,
    pub cgroup: u64,
    /// For a switch, the thread's state. See also [`wake`] and [`contention`].
    pub flags: u32,
    /// The thread that is woken, or that owns the lock.
    pub other: u32,
}

pub const DETAIL_WORDS: usize = size_of::<Detail>() / 8;

/// The state of a thread at its last switch.
pub const TASK_DEAD: u32 = 0x80;
