//! What prof needs when it runs on x86-64: its BPF object, the calling convention, and what probes must know.

mod instruction;
mod operands;
mod prologue;

use profiler_common::cpu::x86_64::register::SP;

pub use self::instruction::{Instruction, addresses_in, decode, go_stack_check, is_switch};
pub use self::operands::{operand, register};
use crate::expr::Expr;

pub const NAME: &str = "x86-64";
pub const COMPAT_NAME: &str = "i386";
pub const SOME_REGISTERS: &str = "%ax, %di or %r8";

/// Fields of `task_struct`.
pub const THREAD_POINTER_FIELD: &str = "thread.fsbase";
pub const COMPAT_STATUS_FIELD: Option<&str> = Some("thread_info.status");

/// rdi, rsi, rdx, rcx, r8 and r9.
pub const ARGUMENT_REGISTERS: &[u8] = &[5, 4, 1, 2, 8, 9];
/// rax and rdx.
pub const RESULT_REGISTERS: [u8; 2] = [0, 1];
/// It says where a result that is returned in memory is to go.
pub const RESULT_BUFFER_REGISTER: u8 = ARGUMENT_REGISTERS[0];
pub const RETURNS_PACKED_IN_MEMORY: bool = true;
/// The most floating-point members that a structure has if it is returned in vector registers.
pub const MAX_VECTOR_RESULTS: u64 = 0;
/// What a call puts on the stack.
pub const CALL_BYTES: u64 = 8;
/// A kprobe's program sees the address after the breakpoint.
pub const KPROBE_SKID: u64 = 1;
pub const O_LARGEFILE: u64 = 0o100000;

/// At a function's first and last instructions.
pub fn return_address() -> Expr {
    Expr::Register(SP).load(8)
}

pub fn bpf_object() -> &'static [u8] {
    aya::include_bytes_aligned!("../../../../bpf/x86_64.o")
}
