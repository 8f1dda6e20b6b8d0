//! arm64: its registers, and where the kernel keeps them. That is always in the order of their numbers.

use super::Cpu;

pub const CPU: Cpu = Cpu::Aarch64;
pub const WORD_BYTES: i64 = 8;

/// DWARF's numbers.
pub mod register {
    pub const FP: u8 = 29;
    pub const LR: u8 = 30;
    pub const SP: u8 = 31;
    pub const IP: u8 = 32;
    pub const BX: Option<u8> = None;
    pub const LINK: Option<u8> = Some(LR);
    pub const GOROUTINE: u8 = 28;
}

pub mod syscall {
    pub const FCNTL: i64 = 25;
    pub const FLOCK: i64 = 32;
    pub const FUTEX: i64 = 98;
    pub const SEMOP: i64 = 193;
    pub const SEMTIMEDOP: i64 = 192;
    /// Only `epoll_pwait2`: there is no plain one.
    pub const EPOLL_WAIT: i64 = 441;
    pub const EPOLL_PWAIT: i64 = 22;
}

/// The number of words that prof reads of `struct pt_regs`, and places in it.
pub const PT_REGS_WORDS: usize = 36;
pub const PT_REGS_SYSCALL: usize = 35;
/// A call's result takes the place of `x0`, so the kernel keeps a copy.
pub const PT_REGS_SYSCALL_ARGUMENTS: [usize; 6] = [34, 1, 2, 3, 4, 5];
pub const PT_REGS_FLAGS: usize = 33;
/// The word that tells 32-bit code, which is `pstate`, and its bit for that.
pub const PT_REGS_MODE: usize = PT_REGS_FLAGS;
pub const MODE_32_BIT: u64 = 0x10;

/// From the stack pointer in the signal trampoline to the saved registers.
pub const SIGNAL_CONTEXT: i32 = 312;

/// `None` for code that prof cannot unwind.
#[inline(always)]
pub const fn cpu_in_mode(mode: u64) -> Option<Cpu> {
    if mode & MODE_32_BIT == 0 { Some(CPU) } else { None }
}

/// A number that no call has: the waits of 32-bit code are not taken for locks.
#[inline(always)]
pub const fn from_compat_syscall(number: i64) -> i64 {
    number | 1 << 30
}

#[inline(always)]
pub const fn pt_regs_index(number: u8) -> usize {
    context_index(number) as usize
}

#[inline(always)]
pub const fn context_index(number: u8) -> u64 {
    perf_bit(number) as u64
}

#[inline(always)]
pub const fn perf_bit(number: u8) -> u8 {
    if number < register::IP { number } else { register::IP }
}

/// Go keeps the return address at the bottom of a frame.
#[inline(always)]
pub const fn go_frame(size: i64) -> (i64, i64) {
    (WORD_BYTES, size - WORD_BYTES)
}
