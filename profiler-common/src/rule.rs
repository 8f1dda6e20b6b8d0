//! How to get from one x86-64 frame to its caller, in eight bytes.
//!
//! The terms are DWARF's: the CFA is the stack pointer before the call, and registers go by their
//! DWARF numbers. Besides the stack pointer, only `rbp` and `rbx` are followed through callers,
//! because only they define the CFA across calls in real code (`rbx` in the dynamic linker).

/// The return address and the registers that a function pushes lie within so many words of the CFA.
pub const TOP_WORDS: usize = 8;

pub mod register {
    pub const BX: u8 = 3;
    pub const FP: u8 = 6;
    pub const SP: u8 = 7;
    pub const IP: u8 = 16;
}

/// The values of [`Rule::kind`]. Unless it says otherwise, the return address lies just below the CFA.
pub mod kind {
    /// Nothing is known about this code.
    pub const MISSING: u8 = 0;
    /// CFA = `rsp` + offset, and the slots lie within [`super::TOP_WORDS`].
    pub const FROM_SP: u8 = 1;
    /// The same from `rbp`.
    pub const FROM_FP: u8 = 2;
    /// CFA = register + offset.
    pub const FROM_REGISTER: u8 = 3;
    /// CFA = \*(register + low half of offset) + high half of offset.
    pub const FROM_MEMORY: u8 = 4;
    /// CFA = `rsp` + offset, and the return address is in the register.
    pub const RETURN_IN_REGISTER: u8 = 5;
    /// The signal trampoline: a `ucontext_t` lies at `rsp`.
    pub const SIGNAL: u8 = 6;
    /// The thread's first frame.
    pub const ROOT: u8 = 7;
    /// Generated code, which may or may not keep a frame pointer.
    pub const TRY_FP: u8 = 8;
    /// Never in a table: the address is in no known mapping, or in one whose file cannot be read.
    pub const NO_MAPPING: u8 = 9;
    pub const NO_FILE: u8 = 10;
}

/// Where a frame keeps its caller's value of a register: in words from the CFA, or one of the constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub i8);

impl Slot {
    pub const UNCHANGED: Self = Self(i8::MAX);
    pub const LOST: Self = Self(i8::MIN);

    const fn is_near_top(self) -> bool {
        matches!(self, Self::UNCHANGED | Self::LOST) || (self.0 < 0 && self.0 >= -(TOP_WORDS as i8))
    }

    pub fn at_byte_offset(offset: i64) -> Self {
        match i8::try_from(offset / 8) {
            Ok(words) if offset % 8 == 0 && words != Self::UNCHANGED.0 => Self(words),
            _ => Self::LOST,
        }
    }
}

/// From the low bits up: kind (8), register (7), whether slots count from `rbp` (1), the slots of
/// `rbp` (8) and `rbx` (8), and the offset (32).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Rule(pub u64);

impl Rule {
    pub const MISSING: Self = Self::new(kind::MISSING, 0, 0);
    pub const NO_MAPPING: Self = Self::new(kind::NO_MAPPING, 0, 0);
    pub const NO_FILE: Self = Self::new(kind::NO_FILE, 0, 0);
    /// No call precedes the code that this and [`Self::COROUTINE_ROOT`] are for: its return address
    /// is made up. The offset says so.
    pub const SIGNAL: Self = Self::new(kind::SIGNAL, 0, 1);
    pub const COROUTINE_ROOT: Self = Self::new(kind::ROOT, 0, 1);
    pub const ROOT: Self = Self::new(kind::ROOT, 0, 0);
    pub const TRY_FP: Self = Self::new(kind::TRY_FP, register::FP, 16).with_slots(Slot(-2), Slot::LOST);

    const SLOTS_FROM_FP: u64 = 1 << 15;

    pub const fn new(kind: u8, register: u8, offset: i32) -> Self {
        Self(kind as u64 | (register as u64 & 0x7f) << 8 | (offset as u32 as u64) << 32)
            .with_slots(Slot::UNCHANGED, Slot::UNCHANGED)
    }

    pub const fn from_register(register: u8, offset: i32) -> Self {
        let kind = match register {
            register::SP => kind::FROM_SP,
            register::FP => kind::FROM_FP,
            _ => kind::FROM_REGISTER,
        };
        Self::new(kind, register, offset)
    }

    pub const fn from_memory(register: u8, before: i16, after: i16) -> Self {
        Self::new(kind::FROM_MEMORY, register, (after as i32) << 16 | before as u16 as i32)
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
}
