//! The step from a frame to its caller. The kernel runs it on the live stack, user space on a copy.

use crate::rule::{Rule, Slot, TOP_WORDS, kind, register};

/// How a stack ended. The numbers are stored in recordings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum End {
    /// At the thread's first frame: the stack is whole.
    Root = 0,
    /// A kernel thread, or a process that is in `execve` or `exit`.
    NoUserStack = 1,
    /// Collected by the kernel's frame-pointer walk or by the hardware, which do not say.
    Unchecked = 2,
    TooDeep = 3,
    NoRule = 4,
    NoMapping = 5,
    NoFile = 6,
    Unreadable = 7,
    CopyEnded = 8,
    MappingReplaced = 9,
    RingFull = 10,
    UnsupportedAbi = 11,
}

impl End {
    pub const ALL: [Self; 12] = [
        Self::Root,
        Self::NoUserStack,
        Self::Unchecked,
        Self::TooDeep,
        Self::NoRule,
        Self::NoMapping,
        Self::NoFile,
        Self::Unreadable,
        Self::CopyEnded,
        Self::MappingReplaced,
        Self::RingFull,
        Self::UnsupportedAbi,
    ];

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.get(usize::from(number)).copied()
    }

    pub fn is_cut(self) -> bool {
        !matches!(self, Self::Root | Self::NoUserStack | Self::Unchecked)
    }
}

/// The stopped thread, as far as unwinding needs it.
pub trait Thread {
    fn read(&self, address: u64) -> Option<u64>;
    /// A register at the moment of the sample, by its DWARF number.
    fn register(&self, number: u8) -> Option<u64>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Frame {
    /// The interrupted instruction or, in a caller, the last byte of its call: a return address may
    /// already belong to the next function.
    pub pc: u64,
    pub sp: u64,
    /// Zero when lost, so that a rule that needs it fails.
    pub fp: u64,
    pub bx: u64,
    /// Where the other registers are: [`Self::IN_CALLER`], [`Self::SAMPLED`] or a `ucontext_t`.
    pub others: u64,
}

impl Frame {
    const IN_CALLER: u64 = 0;
    const SAMPLED: u64 = 1;

    #[inline(always)]
    pub fn sampled(pc: u64, sp: u64, fp: u64, bx: u64) -> Self {
        Self { pc, sp, fp, bx, others: Self::SAMPLED }
    }

    /// The address that stands for this frame in a stack. A return address outside all code is no frame.
    #[inline(always)]
    pub fn address(&self, rule: Rule) -> Option<u64> {
        match rule.kind() {
            kind::NO_MAPPING if self.others != Self::SAMPLED => None,
            kind::SIGNAL | kind::ROOT if self.others == Self::IN_CALLER => {
                Some(self.pc.wrapping_add_signed(rule.offset()))
            }
            _ => Some(self.pc),
        }
    }

    #[inline(always)]
    pub fn caller(&self, rule: Rule, thread: &impl Thread) -> Result<Self, End> {
        let offset = rule.offset();
        let cfa = match rule.kind() {
            kind::FROM_SP | kind::FROM_FP | kind::RETURN_IN_REGISTER => self.plain_cfa(rule),
            kind::FROM_REGISTER => self.register(rule.register(), thread)?.wrapping_add_signed(offset),
            kind::FROM_MEMORY => {
                let base = self.register(rule.register(), thread)?;
                read(thread, base.wrapping_add_signed((offset as i16).into()))?
                    .wrapping_add_signed(offset >> 16)
            }
            kind::TRY_FP if self.fp >= self.sp && self.fp.is_multiple_of(8) => {
                self.fp.wrapping_add_signed(offset)
            }
            kind::SIGNAL => return self.interrupted(thread),
            kind::ROOT => return Err(End::Root),
            kind::NO_MAPPING => return Err(End::NoMapping),
            kind::NO_FILE => return Err(End::NoFile),
            _ => return Err(End::NoRule),
        };
        let return_address = match rule.kind() {
            kind::RETURN_IN_REGISTER => self.register(rule.register(), thread)?,
            _ => read(thread, cfa.wrapping_sub(8))?,
        };
        if return_address == 0 {
            // Runtimes end a stack this way, but after a guess it is just some zero.
            return Err(if rule.kind() == kind::TRY_FP { End::NoRule } else { End::Root });
        }
        let slots = if rule.slots_count_from_fp() { self.fp } else { cfa };
        let saved = |words: i8| slots.wrapping_add_signed(i64::from(words) * 8);
        self.returned(rule, cfa, return_address, |words, current| {
            // Compilers leave the slot in the rule after its `pop`, and the kernel's stack copies
            // begin at the stack pointer.
            thread.read(saved(words)).or((saved(words) < self.sp).then_some(current))
        })
        .ok_or(End::Unreadable)
    }

    /// [`Self::caller`] for a plain rule, given the words below its CFA. `None` means that the full
    /// step must decide.
    #[inline(always)]
    pub fn plain_caller(&self, rule: Rule, cfa: u64, top: &[u64; TOP_WORDS]) -> Option<Self> {
        let return_address = Some(top[TOP_WORDS - 1]).filter(|&address| address != 0)?;
        self.returned(rule, cfa, return_address, |words, _| Some(top[words as usize % TOP_WORDS]))
    }

    #[inline(always)]
    pub fn plain_cfa(&self, rule: Rule) -> u64 {
        let base = if rule.kind() == kind::FROM_FP { self.fp } else { self.sp };
        base.wrapping_add_signed(rule.offset())
    }

    #[inline(always)]
    fn returned(
        &self,
        rule: Rule,
        cfa: u64,
        to: u64,
        read_slot: impl Fn(i8, u64) -> Option<u64>,
    ) -> Option<Self> {
        let restore = |current, slot| match slot {
            Slot::UNCHANGED => Some(current),
            Slot::LOST => Some(0),
            Slot(words) => read_slot(words, current),
        };
        let (fp, bx) = (restore(self.fp, rule.fp_slot())?, restore(self.bx, rule.bx_slot())?);
        Some(Self { pc: to.wrapping_sub(1), sp: cfa, fp, bx, others: Self::IN_CALLER })
    }

    #[inline(always)]
    fn register(&self, number: u8, thread: &impl Thread) -> Result<u64, End> {
        match (number, self.others) {
            (register::SP, _) => Ok(self.sp),
            (register::FP, _) => Ok(self.fp),
            (register::BX, _) => Ok(self.bx),
            (_, Self::IN_CALLER) => Err(End::NoRule),
            (_, Self::SAMPLED) => thread.register(number).ok_or(End::NoRule),
            (_, context) => read_context(thread, context, number),
        }
    }

    #[inline(always)]
    fn interrupted(&self, thread: &impl Thread) -> Result<Self, End> {
        let context = self.sp;
        Ok(Self {
            pc: read_context(thread, context, register::IP)?,
            sp: read_context(thread, context, register::SP)?,
            fp: read_context(thread, context, register::FP)?,
            bx: read_context(thread, context, register::BX)?,
            others: context,
        })
    }
}

#[inline(always)]
fn read(thread: &impl Thread, address: u64) -> Result<u64, End> {
    thread.read(address).ok_or(End::Unreadable)
}

#[inline(always)]
fn read_context(thread: &impl Thread, context: u64, number: u8) -> Result<u64, End> {
    const GREGS: u64 = 40;
    // The place in `gregs` of each register from 0 to 15, a nibble each.
    const PLACES: u64 = 0x7654_3210_fa89_becd;
    let place = if number < register::IP { PLACES >> (number * 4) & 0xf } else { 16 };
    read(thread, context.wrapping_add(GREGS + place * 8))
}

/// The index, in words, of a DWARF register in the kernel's `struct pt_regs`.
#[inline(always)]
pub fn pt_regs_index(number: u8) -> usize {
    const PLACES: u64 = 0x0123_6789_04ed_5bca;
    match number {
        register::SP => 19,
        register::IP.. => 16,
        _ => (PLACES >> (number * 4) & 0xf) as usize,
    }
}
