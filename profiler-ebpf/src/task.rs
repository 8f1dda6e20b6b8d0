//! What the programs need to know about the running task, and whether it is a target.

use aya_ebpf::helpers::{
    bpf_get_current_pid_tgid, bpf_get_current_task_btf, bpf_get_current_uid_gid, bpf_probe_read_kernel,
    bpf_task_pt_regs,
};
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::maps::Settings;
use profiler_common::rule::register;
use profiler_common::step::{End, Frame, pt_regs_index};

use crate::maps::setting;

/// The size of `struct upid`, and the offset of its namespace.
const UPID_BYTES: u64 = 16;
const UPID_NAMESPACE: u64 = 8;
const PT_REGS_CS: usize = 17;
const USER32_CS: u16 = 0x23;

/// The recorder's pid namespace: how deep it is nested, and its address.
static mut NAMESPACE_LEVEL: u64 = 0;
static mut NAMESPACE: u64 = 0;

/// Never attached: the recorder runs it once in its own context, before it enables any event.
#[raw_tracepoint]
pub fn learn_pid_namespace(_: RawTracePointContext) -> u32 {
    let pid = Task::current().pid_struct();
    let level = u64::from(peek::<u32>(pid + u64::from(setting!(offsets.pid_level))));
    // SAFETY: no other program runs yet.
    unsafe { (NAMESPACE_LEVEL, NAMESPACE) = (level, peek(upid(pid, level) + UPID_NAMESPACE)) };
    0
}

#[inline(always)]
pub fn is_target() -> bool {
    let uid = setting!(uid);
    uid == Settings::ANY_UID || uid == bpf_get_current_uid_gid() as u32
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

    /// The pid and tid of the current task as the recorder sees them; zero outside its namespace.
    #[inline(always)]
    pub fn ids(self) -> (u32, u32) {
        // SAFETY: only written before any event is enabled.
        let (level, namespace) = unsafe { (NAMESPACE_LEVEL, NAMESPACE) };
        if level == 0 {
            let both = bpf_get_current_pid_tgid();
            return ((both >> 32) as u32, both as u32);
        }
        let number = |pid: u64| {
            let deep_enough = u64::from(peek::<u32>(pid + u64::from(setting!(offsets.pid_level)))) >= level;
            let upid = upid(pid, level);
            if deep_enough && peek::<u64>(upid + UPID_NAMESPACE) == namespace { peek(upid) } else { 0 }
        };
        (number(self.leader().pid_struct()), number(self.pid_struct()))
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

    #[inline(always)]
    fn pid_struct(self) -> u64 {
        peek(self.0 as u64 + u64::from(setting!(offsets.task_thread_pid)))
    }
}
