//! x86-64: its registers, and where the kernel keeps them.

use super::Cpu;

pub const CPU: Cpu = Cpu::X86_64;
pub const WORD_BYTES: i64 = 8;

/// DWARF's numbers.
pub mod register {
    pub const FP: u8 = 6;
    pub const SP: u8 = 7;
    pub const IP: u8 = 16;
    /// `rbx` defines the CFA in the dynamic linker.
    pub const BX: Option<u8> = Some(3);
    pub const LINK: Option<u8> = None;
    pub const GOROUTINE: u8 = 14;
}

pub mod syscall {
    pub const FCNTL: i64 = 72;
    pub const FLOCK: i64 = 73;
    pub const FUTEX: i64 = 202;
    pub const SEMOP: i64 = 65;
    pub const SEMTIMEDOP: i64 = 220;
    pub const EPOLL_WAIT: i64 = 232;
    pub const EPOLL_PWAIT: i64 = 281;
}

/// The number of words in `struct pt_regs`, and places in it.
pub const PT_REGS_WORDS: usize = 21;
pub const PT_REGS_SYSCALL: usize = 15;
pub const PT_REGS_SYSCALL_ARGUMENTS: [usize; 6] = [14, 13, 12, 7, 9, 8];
pub const PT_REGS_FLAGS: usize = 18;
/// The word that tells 32-bit code, which is `cs`, and what it holds there.
pub const PT_REGS_MODE: usize = 17;
pub const MODE_32_BIT: u64 = 0x23;

/// From the stack pointer in the signal trampoline to the saved registers.
pub const SIGNAL_CONTEXT: i32 = 40;

/// `None` for code that prof cannot unwind.
#[inline(always)]
pub const fn cpu_in_mode(mode: u64) -> Option<Cpu> {
    Some(if mode & 0xffff == MODE_32_BIT { Cpu::I386 } else { CPU })
}

/// The number of the 64-bit call that does the same as one of 32-bit code.
#[inline(always)]
pub const fn from_compat_syscall(number: i64) -> i64 {
    super::i386::as_64_bit_syscall(number)
}

#[inline(always)]
pub const fn pt_regs_index(number: u8) -> usize {
    // A nibble for each register from 0 to 15.
    const PLACES: u64 = 0x0123_6789_04ed_5bca;
    match number {
        register::SP => 19,
        register::IP.. => 16,
        _ => (PLACES >> (number * 4) & 0xf) as usize,
    }
}

#[inline(always)]
pub const fn context_index(number: u8) -> u64 {
    const PLACES: u64 = 0x7654_3210_fa89_becd;
    if number < register::IP { PLACES >> (number * 4) & 0xf } else { 16 }
}

pub const fn perf_bit(number: u8) -> u8 {
    match number {
        0..8 => [0, 3, 2, 1, 4, 5, 6, 7][number as usize],
        8..register::IP => number + 8,
        _ => 8,
    }
}

#[inline(always)]
pub const fn go_frame(size: i64) -> (i64, i64) {
    (size + WORD_BYTES, 0)
}
