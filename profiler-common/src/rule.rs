//! How to get from one frame to its caller, in eight bytes.
//!
//! The terms are DWARF's: the CFA is the stack pointer before the call, and registers go by their
//! DWARF numbers. Besides the stack pointer, only the frame pointer and x86's `rbx` are followed
//! through callers, because only they define the CFA across calls in real code.
//!
//! A frame's anchor is the address just above its saved return address. On x86 that is the CFA.

use crate::cpu::Cpu;

/// The return address and the registers that a function pushes lie within so many words of the anchor.
pub const TOP_WORDS: usize = 8;

/// The values of [`Rule::kind`].
pub mod kind {
    /// Nothing is known about this code.
    pub const MISSING: u8 = 0;
    /// Anchor = stack pointer + offset, and the slots lie within [`super::TOP_WORDS`].
    pub const FROM_SP: u8 = 1;
    /// The same from the frame pointer.
    pub const FROM_FP: u8 = 2;
    /// Anchor = register + offset.
    pub const FROM_REGISTER: u8 = 3;
    /// Anchor = \*(register + low half of offset) + high half of offset.
    pub const FROM_MEMORY: u8 = 4;
    /// CFA = stack pointer + offset, and the return address is in the register.
    pub const RETURN_IN_REGISTER: u8 = 5;
    /// The signal trampoline: the saved registers lie at stack pointer + offset.
    pub const SIGNAL: u8 = 6;
    /// The thread's first frame.
    pub const ROOT: u8 = 7;
    /// Generated code, which may or may not keep a frame pointer.
    pub const TRY_FP: u8 = 8;
    /// Never in a table: the address is in no known mapping, or in one whose file cannot be read.
    pub const NO_MAPPING: u8 = 9;
    pub const NO_FILE: u8 = 10;
    /// Go's functions that have left a goroutine's stack for the thread's. The low half of the offset is
    /// the size of their frame there. The high half is where a thread points to its goroutine.
    pub const GO_SYSTEM_STACK: u8 = 16;
    /// Likewise. It has no frame, and the low half is where a goroutine keeps the link register.
    pub const GO_MORE_STACK: u8 = 17;
    /// Likewise, but the high half is where it has noted the goroutine, from the stack pointer.
    pub const GO_C_CALL: u8 = 18;
    /// A function that a signal has made the thread call, with a frame of that size.
    pub const GO_INJECTED: u8 = 19;
}

/// Where a frame keeps its caller's value of a register: in words from the anchor, or one of the constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub i8);

impl Slot {
    pub const UNCHANGED: Self = Self(i8::MAX);
    pub const LOST: Self = Self(i8::MIN);

    const fn is_near_top(self) -> bool {
        matches!(self, Self::UNCHANGED | Self::LOST) || (self.0 < 0 && self.0 >= -(TOP_WORDS as i8))
    }

    pub fn at_byte_offset(cpu: Cpu, offset: i64) -> Self {
        match i8::try_from(offset / cpu.word_bytes()) {
            Ok(words) if offset % cpu.word_bytes() == 0 && words != Self::UNCHANGED.0 => Self(words),
            _ => Self::LOST,
        }
    }
}

/// From the low bits up: kind (8), register (7), whether slots count from `rbp` (1), the slots of
/// `rbp` (8) and `rbx` (8), and the offset (32). With a link register, the rules from a register have
/// two numbers of words in place of the last two: the CFA above the anchor (20), and the offset (20).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Rule(pub u64);

impl Rule {
    pub const MISSING: Self = Self::new(kind::MISSING, 0, 0);
    pub const NO_MAPPING: Self = Self::new(kind::NO_MAPPING, 0, 0);
    pub const NO_FILE: Self = Self::new(kind::NO_FILE, 0, 0);
    /// No call precedes the code that this is for: its return address is made up. The offset says so.
    pub const COROUTINE_ROOT: Self = Self::new(kind::ROOT, 0, 1);
    pub const ROOT: Self = Self::new(kind::ROOT, 0, 0);
    pub const TRY_FP: Self = Self::new(kind::TRY_FP, 0, 0).with_slots(Slot(-2), Slot::LOST);

    const SLOTS_FROM_FP: u64 = 1 << 15;

    pub const fn new(kind: u8, register: u8, offset: i32) -> Self {
        Self(kind as u64 | (register as u64 & 0x7f) << 8 | (offset as u32 as u64) << 32)
            .with_slots(Slot::UNCHANGED, Slot::UNCHANGED)
    }

    /// The anchor lies at `offset` from the register, and the CFA `above` that. `slots` are those of the
    /// frame pointer and `rbx`. Gives [`Self::MISSING`] for a frame that no rule can describe.
    pub fn from_register(cpu: Cpu, register: u8, offset: i64, above: i64, slots: [Slot; 2]) -> Self {
        let kind = match register {
            // The kernel's short step knows one size of word.
            _ if cpu.word_bytes() != 8 => kind::FROM_REGISTER,
            _ if register == cpu.sp() => kind::FROM_SP,
            _ if register == cpu.fp() => kind::FROM_FP,
            _ => kind::FROM_REGISTER,
        };
        let mut rule = Self::new(kind, register, offset as i32).with_slots(slots[0], slots[1]);
        if cpu.has_link_register() {
            rule.0 = rule.0 & 0xff_ffff | ((above / 8) as u64 & 0xf_ffff) << 24 | ((offset / 8) as u64) << 44;
        }
        if rule.reach(cpu) == (offset, above) { rule } else { Self::MISSING }
    }

    pub const fn with_halves(kind: u8, register: u8, low: i16, high: i16) -> Self {
        Self::new(kind, register, (high as i32) << 16 | low as u16 as i32)
    }

    pub const fn with_slots(self, fp: Slot, bx: Slot) -> Self {
        let rule = if fp.is_near_top() && bx.is_near_top() { self } else { self.not_plain() };
        Self(rule.0 & !0xffff_0000 | (fp.0 as u8 as u64) << 16 | (bx.0 as u8 as u64) << 24)
    }

    /// Counts the slots from `rbp`, as a function that realigns its stack does.
    pub const fn with_slots_from_fp(self) -> Self {
        Self(self.not_plain().0 | Self::SLOTS_FROM_FP)
    }

    const fn not_plain(self) -> Self {
        if self.is_plain() { Self(self.0 & !0xff | kind::FROM_REGISTER as u64) } else { self }
    }

    #[inline(always)]
    pub const fn kind(self) -> u8 {
        self.0 as u8
    }

    /// Whether this is one of the two kinds that nearly all frames have.
    #[inline(always)]
    pub const fn is_plain(self) -> bool {
        matches!(self.kind(), kind::FROM_SP | kind::FROM_FP)
    }

    #[inline(always)]
    pub const fn register(self) -> u8 {
        (self.0 >> 8) as u8 & 0x7f
    }

    #[inline(always)]
    pub const fn slots_count_from_fp(self) -> bool {
        self.0 & Self::SLOTS_FROM_FP != 0
    }

    #[inline(always)]
    pub const fn fp_slot(self) -> Slot {
        Slot((self.0 >> 16) as i8)
    }

    #[inline(always)]
    pub const fn bx_slot(self) -> Slot {
        Slot((self.0 >> 24) as i8)
    }

    #[inline(always)]
    pub const fn offset(self) -> i64 {
        self.0 as i64 >> 32
    }

    /// The low and the high half of the offset.
    #[inline(always)]
    pub const fn halves(self) -> (i64, i64) {
        (self.offset() as i16 as i64, self.offset() >> 16)
    }

    /// The `offset` and `above` of [`Self::from_register`].
    #[inline(always)]
    pub const fn reach(self, cpu: Cpu) -> (i64, i64) {
        if cpu.has_link_register() {
            ((self.0 as i64 >> 44) * 8, (self.0 >> 24 & 0xf_ffff) as i64 * 8)
        } else {
            (self.offset(), 0)
        }
    }
}
