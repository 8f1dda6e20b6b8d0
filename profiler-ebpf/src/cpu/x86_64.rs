//! x86-64, which also runs 32-bit programs.

use aya_ebpf::programs::PerfEventContext;
use profiler_common::cpu::x86_64::{PT_REGS_MODE, PT_REGS_SYSCALL_ARGUMENTS};
use profiler_common::cpu::{Cpu, i386, x86_64};

use crate::maps::setting;
use crate::task::field;

#[inline(always)]
pub fn interrupted_address(context: &PerfEventContext) -> u64 {
    // SAFETY: the kernel's context, read a field at a time as it requires.
    unsafe { (&raw const (*context.ctx).regs.rip).read_volatile() }
}

/// The word of `pt_regs` that tells 32-bit code.
#[inline(always)]
pub fn mode(registers: *const u8) -> u64 {
    field::<u16>(registers, PT_REGS_MODE as u32 * 8).into()
}

/// In a form from which LLVM knows that it is one of these two.
#[inline(always)]
pub fn walked(is_native: bool) -> Cpu {
    if is_native { x86_64::CPU } else { Cpu::I386 }
}

#[inline(always)]
pub fn address_mask() -> u64 {
    u64::MAX
}

/// 64-bit code can make such a call too.
#[inline(always)]
pub fn is_in_compat_syscall(task: *const u8, _registers: *const u8) -> bool {
    const TS_COMPAT: u32 = 2;
    field::<u32>(task, setting!(offsets.task_status)) & TS_COMPAT != 0
}

#[inline(always)]
pub fn syscall_argument(registers: *const u8, index: usize, is_compat: bool) -> u64 {
    // The verifier wants each load to have one offset.
    let [wide, narrow] = [PT_REGS_SYSCALL_ARGUMENTS[index], i386::PT_REGS_SYSCALL_ARGUMENTS[index]];
    let (wide, narrow) =
        (field::<u64>(registers, wide as u32 * 8), field::<u64>(registers, narrow as u32 * 8));
    if is_compat { narrow & u64::from(u32::MAX) } else { wide }
}

/// Clears a word of a map value, after all earlier stores.
#[inline(always)]
pub unsafe fn clear_last(word: *mut u64) {
    // SAFETY: the caller's. This CPU keeps stores in order.
    unsafe { word.write_volatile(0) };
}
