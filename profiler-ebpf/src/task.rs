//! What the programs need to know about a task.

use aya_ebpf::helpers::{
    bpf_get_current_cgroup_id, bpf_get_current_pid_tgid, bpf_get_current_task_btf, bpf_probe_read_kernel,
    bpf_task_pt_regs,
};
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::{BtfTracePointContext, RawTracePointContext};
use profiler_common::ring::{Detail, contention};
use profiler_common::rule::register;
use profiler_common::step::{End, Frame, pt_regs_index};

use crate::maps::setting;

/// The size of `struct upid`, and the offset of its namespace.
const UPID_BYTES: u64 = 16;
const UPID_NAMESPACE: u64 = 8;
/// Places in `struct pt_regs`, in words.
const PT_REGS_ARGUMENTS: [u32; 5] = [14, 13, 12, 7, 9];
const PT_REGS_SYSCALL: u32 = 15;
const PT_REGS_CS: usize = 17;
const TS_COMPAT: u32 = 2;
const PF_EXITING: u32 = 4;
const USER32_CS: u16 = 0x23;

/// The recorder's pid namespace: how deep it is nested, and its address.
static mut NAMESPACE_LEVEL: u64 = 0;
static mut NAMESPACE: u64 = 0;

/// Never attached: the recorder runs it once in its own context, before it enables any event.
#[raw_tracepoint]
pub fn learn_pid_namespace(_: RawTracePointContext) -> u32 {
    let pid = pid_struct(Task::current().0 as u64);
    let level = u64::from(peek::<u32>(pid + u64::from(setting!(offsets.pid_level))));
    // SAFETY: no other program runs yet.
    unsafe { (NAMESPACE_LEVEL, NAMESPACE) = (level, peek(upid(pid, level) + UPID_NAMESPACE)) };
    0
}

/// Reads kernel memory that the verifier has no type for. Gives zero for a bad address.
#[inline(always)]
pub fn peek<T: Default>(address: u64) -> T {
    // SAFETY: the helper checks the address, and is only used for plain numbers.
    unsafe { bpf_probe_read_kernel(address as *const T) }.unwrap_or_default()
}

/// Reads a field through a pointer whose type the verifier knows, which needs no helper call.
#[inline(always)]
fn field<T>(object: *const u8, offset: u32) -> T {
    // SAFETY: the verifier checks the access against BTF, and the JIT handles faults.
    unsafe { object.add(offset as usize).cast::<T>().read_volatile() }
}

#[inline(always)]
fn upid(pid: u64, level: u64) -> u64 {
    pid + u64::from(setting!(offsets.pid_numbers)) + level * UPID_BYTES
}

#[derive(Clone, Copy)]
pub struct Task(*const u8);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { bpf_get_current_task_btf() }.cast())
    }

    /// A task that is an argument of a tracepoint.
    #[inline(always)]
    pub fn argument(context: &BtfTracePointContext, index: usize) -> Self {
        Self(context.arg(index))
    }

    /// The pid and tid of the current task as the recorder sees them; zero outside its namespace.
    #[inline(always)]
    pub fn ids(self) -> (u32, u32) {
        if is_in_first_namespace() {
            let both = bpf_get_current_pid_tgid();
            return ((both >> 32) as u32, both as u32);
        }
        (Self::tid_at(self.leader().0 as u64), Self::tid_at(self.0 as u64))
    }

    #[inline(always)]
    pub fn tid(self) -> u32 {
        if is_in_first_namespace() {
            field(self.0, setting!(offsets.task_pid))
        } else {
            Self::tid_at(self.0 as u64)
        }
    }

    /// The same for a task that is only an address.
    #[inline(always)]
    pub fn tid_at(task: u64) -> u32 {
        // SAFETY: only written before any event is enabled.
        let (level, namespace) = unsafe { (NAMESPACE_LEVEL, NAMESPACE) };
        let pid = pid_struct(task);
        let deep_enough = u64::from(peek::<u32>(pid + u64::from(setting!(offsets.pid_level)))) >= level;
        let upid = upid(pid, level);
        if deep_enough && peek::<u64>(upid + UPID_NAMESPACE) == namespace { peek(upid) } else { 0 }
    }

    /// Its id as it sees it, in its own namespace.
    #[inline(always)]
    pub fn own_tid(self) -> u32 {
        let pid: *const u8 = field(self.0, setting!(offsets.task_thread_pid));
        peek(upid(pid_struct(self.0 as u64), field::<u32>(pid, setting!(offsets.pid_level)).into()))
    }

    /// That of the current task.
    #[inline(always)]
    pub fn cgroup_id() -> u64 {
        // SAFETY: the helper has no preconditions.
        unsafe { bpf_get_current_cgroup_id() }
    }

    /// Negative outside a system call.
    #[inline(always)]
    pub fn syscall(self) -> i64 {
        field(self.user_registers(), PT_REGS_SYSCALL * 8)
    }

    #[inline(always)]
    pub fn system_call(self) -> Detail {
        let registers = self.user_registers();
        let argument = |index: usize| field(registers, PT_REGS_ARGUMENTS[index] * 8);
        Detail {
            syscall: field(registers, PT_REGS_SYSCALL * 8),
            arguments: [argument(0), argument(1), argument(2)],
            ..Detail::default()
        }
    }

    #[inline(always)]
    pub fn fifth_argument(self) -> u64 {
        field(self.user_registers(), PT_REGS_ARGUMENTS[4] * 8)
    }

    /// The address and the number of the inode that an open descriptor leads to.
    #[inline(always)]
    pub fn inode_of(self, descriptor: u32) -> (u64, u64) {
        let follow = |object: u64, offset: u32| peek::<u64>(object + u64::from(offset));
        let table =
            follow(follow(self.0 as u64, setting!(offsets.task_files)), setting!(offsets.files_table));
        let file = peek::<u64>(follow(table, setting!(offsets.table_files)) + 8 * u64::from(descriptor));
        let inode = follow(file, setting!(offsets.file_inode));
        (inode, follow(inode, setting!(offsets.inode_number)))
    }

    #[inline(always)]
    pub fn is_exiting(self) -> bool {
        field::<u32>(self.0, setting!(offsets.task_flags)) & PF_EXITING != 0
    }

    #[inline(always)]
    pub fn is_in_compat_syscall(self) -> bool {
        field::<u32>(self.0, setting!(offsets.task_status)) & TS_COMPAT != 0
    }

    #[inline(always)]
    pub fn has_user_space(self) -> bool {
        !self.mm().is_null()
    }

    /// Whether `address` is on the task's own kernel stack, and not on that of interrupts.
    #[inline(always)]
    pub fn has_on_stack(self, address: u64) -> bool {
        // Its saved registers lie at the top.
        field::<u64>(self.0, setting!(offsets.task_stack)) <= address
            && address < self.user_registers() as u64
    }

    /// Which of the task's own locks this is, or whether it is a run queue's, as a flag of [`contention`].
    #[inline(always)]
    pub fn role_of_lock(self, lock: u64) -> u32 {
        let inside = |pointer: u32, offset: u32| {
            peek::<u64>(self.0 as u64 + u64::from(pointer)) + u64::from(offset) == lock
        };
        let run_queue = lock.wrapping_sub(setting!(offsets.rq_lock).into());
        if inside(setting!(offsets.task_mm), setting!(offsets.mm_mmap_lock)) {
            contention::MMAP_LOCK
        } else if inside(setting!(offsets.task_sighand), setting!(offsets.sighand_siglock)) {
            contention::SIGLOCK
        } else if peek::<u64>(run_queue + u64::from(setting!(offsets.rq_itself))) == run_queue {
            contention::RUN_QUEUE
        } else {
            0
        }
    }

    /// A value that changes with `execve`, and with each new process that gets this pid.
    #[inline(always)]
    pub fn identity(self) -> u64 {
        let started: u64 = field(self.leader().0, setting!(offsets.task_start_time));
        let execs: u64 = field(self.0, setting!(offsets.task_self_exec_id));
        started ^ execs.rotate_right(16)
    }

    /// The registers with which the task last left user space.
    #[inline(always)]
    pub fn user_registers(self) -> *const u8 {
        // SAFETY: the pointer came from the kernel, with its type.
        unsafe { bpf_task_pt_regs(self.0.cast_mut().cast()) as *const u8 }
    }

    #[inline(always)]
    pub fn user_frame(self, registers: *const u8) -> Result<Frame, End> {
        let register = |number| field::<u64>(registers, pt_regs_index(number) as u32 * 8);
        let mm = self.mm();
        // Until `execve` has loaded the new program, the registers are still those of the old one.
        if mm.is_null()
            || field::<u64>(mm, setting!(offsets.mm_start_code)) == 0
            || register(register::IP) == 0
        {
            return Err(End::NoUserStack);
        }
        if field::<u16>(registers, PT_REGS_CS as u32 * 8) == USER32_CS {
            return Err(End::UnsupportedAbi);
        }
        Ok(Frame::sampled(
            register(register::IP),
            register(register::SP),
            register(register::FP),
            register(register::BX),
        ))
    }

    /// Where this thread's stack may end: the first thread's at its arguments, and the others' at
    /// their thread control block.
    #[inline(always)]
    pub fn stack_tops(self) -> [u64; 2] {
        [field(self.mm(), setting!(offsets.mm_start_stack)), field(self.0, setting!(offsets.task_fsbase))]
    }

    #[inline(always)]
    fn mm(self) -> *const u8 {
        field(self.0, setting!(offsets.task_mm))
    }

    #[inline(always)]
    fn leader(self) -> Self {
        Self(field(self.0, setting!(offsets.task_group_leader)))
    }
}

#[inline(always)]
fn pid_struct(task: u64) -> u64 {
    peek(task + u64::from(setting!(offsets.task_thread_pid)))
}

#[inline(always)]
fn is_in_first_namespace() -> bool {
    // SAFETY: only written before any event is enabled.
    unsafe { NAMESPACE_LEVEL == 0 }
}
