//! What user space tells the BPF programs: their settings, and the code of each process.

use bytemuck::{Pod, Zeroable};

/// Fixed before loading, so that the verifier drops the code that a run does not use.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    pub offsets: KernelOffsets,
    pub ring_bytes: u32,
    /// A program wakes user space each time that it has written so much to a ring.
    pub wake_bytes: u32,
    /// How many programs need working memory.
    pub slots: u32,
    /// Only this user's threads are recorded, unless it is [`Self::ANY_UID`].
    pub uid: u32,
    /// Non-zero when several events run the program: each then has its number in `attr.sig_data`.
    pub several_events: u32,
    /// The bits of [`tracing`]. What follows is for the programs on tracepoints.
    pub tracing: u32,
    /// Non-zero when the targets are marked threads and their descendants. Otherwise they are all
    /// threads but the recorder's, in one of `cgroups` if there are any.
    pub follows_forks: u32,
    pub own_pid: u32,
    /// Non-zero when [`Counters::is_left_out`] counts.
    pub leaves_out_cpus: u32,
    /// How many elements hits may claim: of the machines, and of the working memory after the CPUs' own.
    pub machines: u32,
    pub shared_scratch: u32,
    pub first_shared_scratch: u32,
    /// See [`Thread::address_mask`](crate::step::Thread::address_mask).
    pub address_mask: u64,
    /// The ids of cgroups, and then zeros.
    pub cgroups: [u64; MAX_CGROUPS],
}

pub const MAX_CGROUPS: usize = 8;

/// Which of a target's waits are recorded, and with what.
pub mod tracing {
    /// Those in a system call that may wait for a lock.
    pub const USER_LOCKS: u32 = 1;
    pub const ALL_WAITS: u32 = 2;
    pub const PREEMPTION: u32 = 4;
    pub const KERNEL_STACKS: u32 = 8;
    pub const USER_STACKS: u32 = 16;
}

/// The bits of the byte that each thread id has.
pub mod thread {
    pub const TARGET: u8 = 1;
    /// Its switch was recorded, and so must its next run be.
    pub const OFF_CPU: u8 = 2;
    /// It waits for a kernel lock that may sleep, or for one that spins.
    pub const CONTENDING: u8 = 4;
    pub const SPINNING: u8 = 8;
}

impl Settings {
    pub const ANY_UID: u32 = u32::MAX;
}

/// Byte offsets of fields, from the running kernel's BTF.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct KernelOffsets {
    pub task_mm: u32,
    pub task_group_leader: u32,
    pub task_start_time: u32,
    pub task_self_exec_id: u32,
    pub task_thread_pid: u32,
    pub task_thread_pointer: u32,
    pub mm_start_code: u32,
    pub mm_start_stack: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub event_sig_data: u32,
    pub task_pid: u32,
    pub task_flags: u32,
    /// Only on x86-64.
    pub task_status: u32,
    pub task_stack: u32,
    pub task_sighand: u32,
    pub mm_mmap_lock: u32,
    pub sighand_siglock: u32,
    pub mutex_owner: u32,
    pub rwsem_owner: u32,
    pub rt_mutex_owner: u32,
    pub task_files: u32,
    pub files_table: u32,
    pub table_files: u32,
    pub file_inode: u32,
    pub inode_number: u32,
    pub rq_lock: u32,
    /// Of the pointer that a run queue has to itself.
    pub rq_itself: u32,
}

/// The element of the arrays that hold the unwind tables: one cache line of words.
pub type TableLine = [u32; 16];
/// Those arrays are chunks of 1 MiB, since the kernel allocates all of an array at once.
pub const CHUNK_LINES: usize = 1 << 14;
pub const CHUNK_WORDS: u32 = CHUNK_LINES as u32 * 16;
/// The tables of clang, the largest usual program, take 12 of them.
pub const MAX_CHUNKS: usize = 128;

/// How many keys of Python code the kernel remembers having described.
pub const SEEN_CODE_SLOTS: u32 = 1 << 15;

/// As many as keep a [`Process`] within the 4 KiB that BPF's allocator hands out.
pub const MAX_MAPPINGS: usize = 160;

/// The code of one process, as far as its samples have needed it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Process {
    /// Tells this program from earlier ones with the same pid.
    pub identity: u64,
    /// Keys the rule cache. It changes whenever an address comes to mean other code.
    pub salt: u64,
    pub count: u64,
    /// Non-zero if a mapping is CPython's, which spares all other processes a look-up.
    pub has_python: u64,
    /// In order of address.
    pub mappings: [Mapping; MAX_MAPPINGS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Mapping {
    pub start: u64,
    pub length: u32,
    /// The table's code offset for `start`.
    pub code_offset: u32,
    /// The position of the table in the array of tables, in words, or one of the constants.
    pub table: u32,
    /// The position of the index within the table.
    pub index: u32,
}

impl Mapping {
    /// Anonymous memory, which holds generated code.
    pub const GENERATED: u32 = u32::MAX;
    /// A file that cannot be read, so that a stack copy would be of no use.
    pub const NO_FILE: u32 = u32::MAX - 1;
}

/// What each CPU counts for user space, alone in its cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Counters {
    pub lost_samples: u64,
    /// The time spent in the programs.
    pub nanoseconds: u64,
    /// Set by user space, for a CPU that is not among the chosen ones.
    pub is_left_out: u64,
    /// The times between which records were lost. User space takes the first, and leaves zero.
    pub first_loss: u64,
    pub last_loss: u64,
    pub unused: [u64; 3],
}
