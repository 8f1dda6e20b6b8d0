//! What prof needs when it runs on arm64: its BPF object, the calling convention, and what probes must know.

mod instruction;
mod operands;

use profiler_common::cpu::aarch64::register::LR;

pub use self::instruction::{Instruction, addresses_in, decode, go_stack_check, is_switch};
pub use self::operands::{operand, register};
use crate::expr::Expr;

pub const NAME: &str = "arm64";
pub const COMPAT_NAME: &str = "arm";
pub const SOME_REGISTERS: &str = "%x0, %w1 or %lr";

/// Fields of `task_struct`.
pub const THREAD_POINTER_FIELD: &str = "thread.uw.tp_value";
pub const COMPAT_STATUS_FIELD: Option<&str> = None;

pub const ARGUMENT_REGISTERS: &[u8] = &[0, 1, 2, 3, 4, 5, 6, 7];
pub const RESULT_REGISTERS: [u8; 2] = [0, 1];
/// It says where a result that is returned in memory is to go.
pub const RESULT_BUFFER_REGISTER: u8 = 8;
pub const RETURNS_PACKED_IN_MEMORY: bool = false;
/// The most floating-point members that a structure has if it is returned in vector registers.
pub const MAX_VECTOR_RESULTS: u64 = 4;
/// What a call puts on the stack.
pub const CALL_BYTES: u64 = 0;
/// A kprobe's program sees the address of the breakpoint.
pub const KPROBE_SKID: u64 = 0;
pub const O_LARGEFILE: u64 = 0o400000;

/// At a function's first and last instructions, where it has no signature.
pub fn return_address() -> Expr {
    Expr::Register(LR)
}

pub fn bpf_object() -> &'static [u8] {
    aya::include_bytes_aligned!("../../../../bpf/aarch64.o")
}
