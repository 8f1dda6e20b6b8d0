//! 32-bit x86 code on a 64-bit kernel. Its registers go by the numbers of the x86-64 ones that they are part of.

pub use super::x86_64::{perf_bit, register};
use crate::ring::syscall;

pub const WORD_BYTES: i64 = 4;
pub const PT_REGS_SYSCALL_ARGUMENTS: [usize; 6] = [5, 11, 12, 13, 14, 4];

/// From the stack pointer to the saved registers, in the trampolines of handlers without and with `SA_SIGINFO`.
pub const SIGNAL_CONTEXT: i32 = 4;
pub const RT_SIGNAL_CONTEXT: i32 = 160;

/// Only for the calls in which locks wait. The others get numbers that no call has.
#[inline(always)]
pub const fn as_64_bit_syscall(number: i64) -> i64 {
    match number {
        240 | 422 => syscall::FUTEX,
        55 | 221 => syscall::FCNTL,
        143 => syscall::FLOCK,
        syscall::FUTEX_WAITV | syscall::FUTEX_WAKE..=syscall::FUTEX_REQUEUE => number,
        _ => number | 1 << 30,
    }
}

#[inline(always)]
pub const fn context_index(number: u8) -> u64 {
    // A nibble for each register from 0 to 7.
    const PLACES: u64 = 0x7645_8a9b;
    if number <= register::SP { PLACES >> (number * 4) & 0xf } else { 14 }
}

#[inline(always)]
pub const fn go_frame(size: i64) -> (i64, i64) {
    (size + WORD_BYTES, 0)
}
