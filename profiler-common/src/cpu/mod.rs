//! What differs by CPU, a module each. [`native`] is that of the kernel that prof runs on.

pub mod aarch64;
pub mod i386;
pub mod x86_64;

#[cfg(any(target_arch = "aarch64", feature = "aarch64"))]
pub use self::aarch64 as native;
#[cfg(not(any(target_arch = "aarch64", feature = "aarch64")))]
pub use self::x86_64 as native;

/// The kind of code that a thread runs. Any of them can be unwound from a copy, on any machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Cpu {
    X86_64,
    I386,
    Aarch64,
}

/// Evaluates an expression among the items of one CPU's module.
macro_rules! on {
    ($cpu:expr, $expression:expr) => {
        match $cpu {
            Cpu::X86_64 => {
                use x86_64::*;
                $expression
            }
            Cpu::I386 => {
                use i386::*;
                $expression
            }
            Cpu::Aarch64 => {
                use aarch64::*;
                $expression
            }
        }
    };
}

impl Cpu {
    #[inline(always)]
    pub const fn word_bytes(self) -> i64 {
        on!(self, WORD_BYTES)
    }

    /// Whether a call leaves its return address in a register. On the stack it may then lie anywhere in a frame.
    #[inline(always)]
    pub const fn has_link_register(self) -> bool {
        self.link_register().is_some()
    }

    #[inline(always)]
    pub const fn link_register(self) -> Option<u8> {
        on!(self, register::LINK)
    }

    #[inline(always)]
    pub const fn sp(self) -> u8 {
        on!(self, register::SP)
    }

    #[inline(always)]
    pub const fn fp(self) -> u8 {
        on!(self, register::FP)
    }

    /// The third register that is followed through callers, if there is one.
    #[inline(always)]
    pub const fn bx(self) -> Option<u8> {
        on!(self, register::BX)
    }

    /// The highest number of a register.
    #[inline(always)]
    pub const fn ip(self) -> u8 {
        on!(self, register::IP)
    }

    /// The register that has the current goroutine in Go code.
    #[inline(always)]
    pub const fn goroutine(self) -> u8 {
        on!(self, register::GOROUTINE)
    }

    /// Where the registers that a signal has saved hold this one, in bytes.
    #[inline(always)]
    pub const fn place_in_context(self, number: u8) -> u64 {
        on!(self, context_index(number) * WORD_BYTES as u64)
    }

    /// The bit that asks `perf_event_open` for a register.
    pub const fn perf_bit(self, number: u8) -> u8 {
        on!(self, perf_bit(number))
    }

    /// For a frame of this size in Go's tables: the offset of its anchor, and how far the CFA lies above that.
    #[inline(always)]
    pub const fn go_frame(self, size: i64) -> (i64, i64) {
        on!(self, go_frame(size))
    }
}
