//! Finds a goroutine's stack from the thread's own, on which Go runs its scheduler and all C code.
//!
//! The offsets here are the same from Go 1.18 on. Those that have changed come with the rules.

use crate::step::{End, Thread, read};

/// In a goroutine: the top of its stack, its thread, and where it stopped.
const STACK_TOP: u64 = 8;
const THREAD: u64 = 48;
pub const STOPPED_SP: u64 = 56;
pub const STOPPED_PC: u64 = 64;
/// The functions that switch to the thread's stack keep no more than this on it.
const MAX_SWITCH_BYTES: u64 = 128;

/// The goroutine that the thread has left for the frame at `sp`. `offset` is where a thread points to it.
#[inline(always)]
pub fn left_goroutine(thread: &impl Thread, sp: u64, offset: u64) -> Result<u64, End> {
    let running = thread.register(thread.cpu().goroutine()).ok_or(End::NoRule)?;
    let runtime_thread = read(thread, running.wrapping_add(THREAD))?;
    // C code may have put anything in that register. The right thread has its stack here.
    let own_stack = read(thread, read(thread, runtime_thread)?.wrapping_add(STOPPED_SP))?;
    if own_stack.wrapping_sub(sp) > MAX_SWITCH_BYTES {
        return Err(End::NoRule);
    }
    // Without a goroutine, the scheduler is all that runs.
    Some(read(thread, runtime_thread.wrapping_add(offset))?).filter(|&left| left != 0).ok_or(End::Root)
}

/// The stack pointer before a call of C, given where that noted its goroutine and its depth. A call back
/// into Go may have moved the stack since. A call from the thread's own stack has no goroutine.
#[inline(always)]
pub fn sp_before_c(thread: &impl Thread, goroutine_at: u64, depth_at: u64) -> Result<u64, End> {
    let depth = read(thread, depth_at)?;
    match read(thread, goroutine_at)? {
        0 => Ok(depth),
        goroutine => Ok(read(thread, goroutine.wrapping_add(STACK_TOP))?.wrapping_sub(depth)),
    }
}
