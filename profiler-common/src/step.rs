//! The step from a frame to its caller. The kernel runs it on the live stack, user space on a copy.

use crate::cpu::Cpu;
use crate::go;
use crate::rule::{Rule, Slot, TOP_WORDS, kind};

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
    fn cpu(&self) -> Cpu;
    /// The bits of a return address that pointer authentication leaves alone.
    fn address_mask(&self) -> u64;
    /// A word of its CPU's size.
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
    /// Where the other registers are: [`Self::IN_CALLER`], [`Self::SAMPLED`] or a signal's context.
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
            // No call precedes a signal's trampoline.
            kind::SIGNAL if self.others == Self::IN_CALLER => Some(self.pc.wrapping_add(1)),
            kind::ROOT if self.others == Self::IN_CALLER => Some(self.pc.wrapping_add_signed(rule.offset())),
            _ => Some(self.pc),
        }
    }

    #[inline(always)]
    pub fn caller(&self, rule: Rule, thread: &impl Thread) -> Result<Self, End> {
        let (cpu, (low, high)) = (thread.cpu(), rule.halves());
        let word = cpu.word_bytes();
        let (base, (offset, above)) = match rule.kind() {
            kind::FROM_SP | kind::FROM_FP | kind::FROM_REGISTER => {
                (self.register(rule.register(), thread)?, rule.reach(cpu))
            }
            kind::RETURN_IN_REGISTER => (self.sp, (rule.offset(), 0)),
            kind::FROM_MEMORY => {
                (read(thread, self.register(rule.register(), thread)?.wrapping_add_signed(low))?, (high, 0))
            }
            kind::TRY_FP if self.fp >= self.sp && self.fp & (word as u64 - 1) == 0 => {
                (self.fp, (2 * word, 0))
            }
            kind::GO_SYSTEM_STACK | kind::GO_MORE_STACK => {
                let goroutine = go::left_goroutine(thread, self.sp, high as u64)?;
                let sp = read(thread, goroutine.wrapping_add(go::STOPPED_SP))?;
                if rule.kind() == kind::GO_MORE_STACK {
                    let pc = read(thread, goroutine.wrapping_add(go::STOPPED_PC))?.wrapping_sub(1);
                    let others = Self::with_link_register_at(cpu, goroutine.wrapping_add_signed(low));
                    return Ok(Self { pc, sp, fp: 0, bx: 0, others });
                }
                (sp, cpu.go_frame(low))
            }
            kind::GO_C_CALL => {
                let noted = self.sp.wrapping_add_signed(high);
                let depth = noted.wrapping_add_signed(if cpu.has_link_register() { word } else { -word });
                (go::sp_before_c(thread, noted, depth)?, cpu.go_frame(low))
            }
            kind::GO_INJECTED => (self.sp, cpu.go_frame(low)),
            kind::SIGNAL => return Self::interrupted(self.sp.wrapping_add_signed(rule.offset()), thread),
            kind::ROOT => return Err(End::Root),
            kind::NO_MAPPING => return Err(End::NoMapping),
            kind::NO_FILE => return Err(End::NoFile),
            _ => return Err(End::NoRule),
        };
        let anchor = base.wrapping_add_signed(offset);
        let is_in_register = rule.kind() == kind::RETURN_IN_REGISTER
            || (rule.kind() == kind::GO_INJECTED && low == 0 && cpu.has_link_register());
        let return_address = if is_in_register {
            self.register(rule.register(), thread)?
        } else {
            read(thread, anchor.wrapping_add_signed(-word))?
        };
        if return_address == 0 {
            // Runtimes end a stack this way. After a guess it is just some zero, and a register may be unknown.
            return Err(if rule.kind() == kind::TRY_FP || is_in_register { End::NoRule } else { End::Root });
        }
        let slots = if rule.slots_count_from_fp() { self.fp } else { anchor };
        let saved = |words: i8| slots.wrapping_add_signed(i64::from(words) * word);
        let cfa = anchor.wrapping_add_signed(above);
        let caller = self.returned(rule, cfa, return_address, thread, |words, current| {
            // Compilers leave the slot in the rule after its `pop`, and the kernel's stack copies
            // begin at the stack pointer.
            thread.read(saved(words)).or((saved(words) < self.sp).then_some(current))
        });
        let caller = caller.ok_or(End::Unreadable)?;
        Ok(if rule.kind() == kind::GO_INJECTED { caller.before_injected_call(cpu) } else { caller })
    }

    /// [`Self::caller`] for a plain rule, given the words below its anchor. `None` means that the full
    /// step must decide.
    #[inline(always)]
    pub fn plain_caller(
        &self,
        rule: Rule,
        anchor: u64,
        top: &[u64; TOP_WORDS],
        thread: &impl Thread,
    ) -> Option<Self> {
        let return_address = Some(top[TOP_WORDS - 1]).filter(|&address| address != 0)?;
        let cfa = anchor.wrapping_add_signed(rule.reach(thread.cpu()).1);
        self.returned(rule, cfa, return_address, thread, |words, _| Some(top[words as usize % TOP_WORDS]))
    }

    #[inline(always)]
    pub fn plain_anchor(&self, rule: Rule, cpu: Cpu) -> u64 {
        let base = if rule.kind() == kind::FROM_FP { self.fp } else { self.sp };
        base.wrapping_add_signed(rule.reach(cpu).0)
    }

    #[inline(always)]
    fn returned(
        &self,
        rule: Rule,
        cfa: u64,
        to: u64,
        thread: &impl Thread,
        read_slot: impl Fn(i8, u64) -> Option<u64>,
    ) -> Option<Self> {
        let restore = |current, slot| match slot {
            Slot::UNCHANGED => Some(current),
            Slot::LOST => Some(0),
            Slot(words) => read_slot(words, current),
        };
        let fp = restore(self.fp, rule.fp_slot())?;
        let bx = if thread.cpu().bx().is_some() { restore(self.bx, rule.bx_slot())? } else { 0 };
        Some(Self {
            pc: (to & thread.address_mask()).wrapping_sub(1),
            sp: cfa,
            fp,
            bx,
            others: Self::IN_CALLER,
        })
    }

    /// Go's signal handler makes up a call from the interrupted instruction, and pushes any link register.
    #[inline(always)]
    fn before_injected_call(self, cpu: Cpu) -> Self {
        let sp = self.sp.wrapping_add(if cpu.has_link_register() { 16 } else { 0 });
        Self { pc: self.pc.wrapping_add(1), sp, others: Self::with_link_register_at(cpu, self.sp), ..self }
    }

    /// A context for Go code, whose rules need no other register.
    #[inline(always)]
    fn with_link_register_at(cpu: Cpu, address: u64) -> u64 {
        cpu.link_register().map_or(Self::IN_CALLER, |link| address.wrapping_sub(cpu.place_in_context(link)))
    }

    #[inline(always)]
    fn register(&self, number: u8, thread: &impl Thread) -> Result<u64, End> {
        let cpu = thread.cpu();
        match self.others {
            _ if number == cpu.sp() => Ok(self.sp),
            _ if number == cpu.fp() => Ok(self.fp),
            _ if Some(number) == cpu.bx() => Ok(self.bx),
            Self::IN_CALLER => Err(End::NoRule),
            Self::SAMPLED => thread.register(number).ok_or(End::NoRule),
            context => read_context(thread, context, number),
        }
    }

    #[inline(always)]
    fn interrupted(context: u64, thread: &impl Thread) -> Result<Self, End> {
        let cpu = thread.cpu();
        Ok(Self {
            pc: read_context(thread, context, cpu.ip())?,
            sp: read_context(thread, context, cpu.sp())?,
            fp: read_context(thread, context, cpu.fp())?,
            bx: cpu.bx().map_or(Ok(0), |bx| read_context(thread, context, bx))?,
            others: context,
        })
    }
}

#[inline(always)]
pub(crate) fn read(thread: &impl Thread, address: u64) -> Result<u64, End> {
    thread.read(address).ok_or(End::Unreadable)
}

#[inline(always)]
fn read_context(thread: &impl Thread, context: u64, number: u8) -> Result<u64, End> {
    read(thread, context.wrapping_add(thread.cpu().place_in_context(number)))
}
