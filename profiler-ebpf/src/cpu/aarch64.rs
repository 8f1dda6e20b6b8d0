//! arm64. Its 32-bit programs get no user stacks.

use core::intrinsics::AtomicOrdering::SeqCst;
use core::intrinsics::atomic_xchg;

use aya_ebpf::programs::PerfEventContext;
use profiler_common::cpu::Cpu;
use profiler_common::cpu::aarch64::{CPU, MODE_32_BIT, PT_REGS_MODE, PT_REGS_SYSCALL_ARGUMENTS};

use crate::maps::setting;
use crate::task::field;

#[inline(always)]
pub fn interrupted_address(context: &PerfEventContext) -> u64 {
    // SAFETY: the kernel's context, read a field at a time as it requires.
    unsafe { (&raw const (*context.ctx).regs.pc).read_volatile() }
}

/// The word of `pt_regs` that tells 32-bit code.
#[inline(always)]
pub fn mode(registers: *const u8) -> u64 {
    field(registers, PT_REGS_MODE as u32 * 8)
}

/// No other kind of code is walked.
#[inline(always)]
pub fn walked(_is_native: bool) -> Cpu {
    CPU
}

#[inline(always)]
pub fn address_mask() -> u64 {
    setting!(address_mask)
}

#[inline(always)]
pub fn is_in_compat_syscall(_task: *const u8, registers: *const u8) -> bool {
    mode(registers) & MODE_32_BIT != 0
}

#[inline(always)]
pub fn syscall_argument(registers: *const u8, index: usize, _is_compat: bool) -> u64 {
    field(registers, PT_REGS_SYSCALL_ARGUMENTS[index] as u32 * 8)
}

/// Clears a word of a map value, after all earlier stores.
#[inline(always)]
pub unsafe fn clear_last(word: *mut u64) {
    // SAFETY: the caller's. An exchange is the only barrier that BPF has before Linux 6.15.
    unsafe { atomic_xchg::<u64, { SeqCst }>(word, 0) };
}
