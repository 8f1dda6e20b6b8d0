//! Ways to say things so that the verifier can follow them.

use core::ffi::c_void;

use aya_ebpf::helpers::bpf_loop;

/// Hides a value from LLVM, which would otherwise drop a bounds check that it can prove and the
/// verifier cannot.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: it moves a register to itself. With no instruction at all, the kernel refuses the line table.
    unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// Makes LLVM load values again. The verifier knows nothing of what is in a map, so the paths that
/// led here then look the same to it, and it follows only one of them further.
#[inline(always)]
pub fn forget_memory() {
    // SAFETY: a jump to the next instruction.
    unsafe { core::arch::asm!("goto +0", options(nostack, preserves_flags)) };
}

/// What the body of [`repeat`] returns.
#[repr(u64)]
pub enum Flow {
    Continue = 0,
    Break = 1,
}

/// Runs `body` up to `times` times, at the price of verifying it once.
#[inline(always)]
pub fn repeat<T>(times: u32, body: extern "C" fn(u32, &mut T) -> Flow, state: &mut T) {
    // SAFETY: the kernel calls `body` with the round and `state`, as its type says.
    unsafe { bpf_loop(times, body as *mut c_void, core::ptr::from_mut(state).cast(), 0) };
}
