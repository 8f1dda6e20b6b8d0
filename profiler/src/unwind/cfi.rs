//! Reduces DWARF call frame information to our rules.

use std::sync::atomic::{AtomicU64, Ordering};

use gimli::{
    BaseAddresses, CfaRule, Operation, Register, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection, UnwindTableRow,
};
use profiler_common::cpu::Cpu;
use profiler_common::rule::{Rule, Slot, kind};
use rayon::prelude::*;

use super::spans::Span;
use crate::binary::frame_info::{self, Fde, Slice};
use crate::cpu::frames_of;
use crate::cpu::x86::DWARF_NUMBERS;

/// Enough work to be worth handing to another thread.
const FDES_A_TASK: usize = 8192;
const PLT_ENTRY_BYTES: u64 = 16;
/// A PLT has an entry for each imported function, and no file imports this many.
const MAX_PLT_BYTES: u64 = 16 << 20;

pub fn spans<'a, S: UnwindSection<Slice<'a>> + Sync>(
    section: &S,
    bases: &BaseAddresses,
    cpu: Cpu,
) -> Vec<Span> {
    let mut fdes: Vec<Fde> = frame_info::entries(section, bases).collect();
    fdes.sort_by_cached_key(Fde::initial_address);
    let plt_bytes = AtomicU64::new(0);
    let convert = |fdes: &[Fde<'a>]| {
        let (mut spans, mut context) = (Vec::with_capacity(8 * fdes.len()), UnwindContext::new());
        for fde in fdes {
            Converter { cpu, section, fde, spans: &mut spans, plt_bytes: &plt_bytes }
                .convert(bases, &mut context);
        }
        spans
    };
    if fdes.len() <= FDES_A_TASK {
        return convert(&fdes);
    }
    fdes.par_chunks(FDES_A_TASK).map(convert).collect::<Vec<_>>().concat()
}

struct Converter<'s, 'a, S> {
    cpu: Cpu,
    section: &'s S,
    fde: &'s Fde<'a>,
    spans: &'s mut Vec<Span>,
    /// Of the whole file so far.
    plt_bytes: &'s AtomicU64,
}

impl<'a, S: UnwindSection<Slice<'a>>> Converter<'_, 'a, S> {
    fn convert(&mut self, bases: &BaseAddresses, context: &mut UnwindContext<usize>) {
        let end = self.fde.end_address();
        if self.fde.is_signal_trampoline() {
            // Where there are several kinds, their code tells them apart.
            if let [only] = frames_of(self.cpu).trampolines() {
                self.spans.push(Span { addresses: self.fde.initial_address()..end, rule: only.rule() });
            }
            return;
        }
        let Ok(mut rows) = self.fde.rows(self.section, bases, context) else { return };
        while let Ok(Some(row)) = rows.next_row() {
            let addresses = row.start_address()..row.end_address().min(end);
            match self.plt_threshold(row) {
                Some(pushed_from) => self.add_plt(addresses, pushed_from),
                None => self.spans.push(Span { addresses, rule: self.rule(row).unwrap_or(Rule::MISSING) }),
            }
        }
    }

    /// Our number for one of the file's registers.
    fn number(&self, register: Register) -> Option<u8> {
        match self.cpu {
            Cpu::I386 => DWARF_NUMBERS.get(usize::from(register.0)).copied(),
            cpu => u8::try_from(register.0).ok().filter(|&number| number < cpu.ip()),
        }
    }

    /// The reverse.
    fn register(&self, number: u8) -> Register {
        let narrow = DWARF_NUMBERS.iter().position(|&own| own == number).filter(|_| self.cpu == Cpu::I386);
        Register(narrow.map_or(number.into(), |position| position as u16))
    }

    fn rule(&self, row: &UnwindTableRow<usize>) -> Option<Rule> {
        let (cpu, column) = (self.cpu, self.fde.cie().return_address_register());
        let return_address = match row.register(column) {
            None | Some(RegisterRule::SameValue) if cpu.has_link_register() => RegisterRule::Register(column),
            None | Some(RegisterRule::Undefined) => return Some(Rule::ROOT),
            Some(other) => other,
        };
        // Only `longjmp` and its like give the stack pointer a rule of its own.
        if row.register(self.register(cpu.sp())).is_some_and(|rule| rule != RegisterRule::ValOffset(0)) {
            return None;
        }
        let anchor = if let RegisterRule::Offset(offset) = return_address {
            offset.checked_add(cpu.word_bytes())?
        } else {
            0
        };
        let saved = [Some(cpu.fp()), cpu.bx()].map(|number| row.register(self.register(number?)));
        let from_fp = saved.iter().any(|rule| matches!(rule, Some(RegisterRule::Expression(_))));
        let slots @ [fp, bx] = saved.map(|rule| match rule {
            None | Some(RegisterRule::SameValue) => Slot::UNCHANGED,
            Some(RegisterRule::Offset(offset)) if !from_fp => {
                Slot::at_byte_offset(cpu, offset.saturating_sub(anchor))
            }
            Some(RegisterRule::Expression(expression)) => match self.operations(&expression).as_deref() {
                Some(&[Operation::RegisterOffset { register, offset, .. }])
                    if register == self.register(cpu.fp()) =>
                {
                    Slot::at_byte_offset(cpu, offset)
                }
                _ => Slot::LOST,
            },
            _ => Slot::LOST,
        });
        let rule = match (return_address, row.cfa()) {
            (RegisterRule::Offset(_), &CfaRule::RegisterAndOffset { register, offset }) => {
                // glibc's lazy binding on arm64 leaves the words that the PLT has pushed out of its CFA.
                let above = if cpu.has_link_register() {
                    anchor.checked_neg()?.max(0)
                } else {
                    anchor.checked_neg()?
                };

                Rule::from_register(cpu, self.number(register)?, offset.checked_add(anchor)?, above, slots)
            }
            (RegisterRule::Offset(_), CfaRule::Expression(expression)) if anchor == 0 => {
                let (register, before, after) = match *self.operations(expression)? {
                    [Operation::RegisterOffset { register, offset, .. }, Operation::Deref { .. }] => {
                        (register, offset, 0)
                    }
                    [
                        Operation::RegisterOffset { register, offset, .. },
                        Operation::Deref { .. },
                        Operation::PlusConstant { value },
                    ] => (register, offset, value),
                    _ => return None,
                };
                let (before, after) = (before.try_into().ok()?, after.try_into().ok()?);
                Rule::with_halves(kind::FROM_MEMORY, self.number(register)?, before, after).with_slots(fp, bx)
            }
            (RegisterRule::Register(holder), &CfaRule::RegisterAndOffset { register, offset })
                if register == self.register(cpu.sp()) =>
            {
                Rule::new(kind::RETURN_IN_REGISTER, self.number(holder)?, offset.try_into().ok()?)
                    .with_slots(fp, bx)
            }
            _ => return None,
        };
        Some(if from_fp { rule.with_slots_from_fp() } else { rule })
    }

    /// Recognises `rsp + 8 + ((rip & 15) >= n) * 8`, which covers all entries of an x86 PLT, and gives `n`.
    fn plt_threshold(&self, row: &UnwindTableRow<usize>) -> Option<u64> {
        let CfaRule::Expression(expression) = row.cfa() else { return None };
        match *self.operations(expression)? {
            [
                Operation::RegisterOffset { register: sp, offset, .. },
                Operation::RegisterOffset { register: ip, offset: 0, .. },
                Operation::UnsignedConstant { value: 15 },
                Operation::And,
                Operation::UnsignedConstant { value: threshold @ 0..PLT_ENTRY_BYTES },
                Operation::Ge,
                Operation::UnsignedConstant { value: shift @ 2..=3 },
                Operation::Shl,
                Operation::Plus,
            ] if (sp, ip) == (self.register(self.cpu.sp()), self.fde.cie().return_address_register())
                && [offset, 1 << shift] == [self.cpu.word_bytes(); 2]
                && row.end_address().wrapping_sub(row.start_address()) <= MAX_PLT_BYTES =>
            {
                Some(threshold)
            }
            _ => None,
        }
    }

    fn add_plt(&mut self, addresses: std::ops::Range<u64>, pushed_from: u64) {
        if self.plt_bytes.fetch_add(addresses.end.saturating_sub(addresses.start), Ordering::Relaxed)
            > MAX_PLT_BYTES
        {
            return;
        }
        for entry in addresses.step_by(PLT_ENTRY_BYTES as usize) {
            let (pushed, end) = (entry.saturating_add(pushed_from), entry.saturating_add(PLT_ENTRY_BYTES));
            for (addresses, words) in [(entry..pushed, 1), (pushed..end, 2)] {
                let offset = words * self.cpu.word_bytes();
                let rule = Rule::from_register(self.cpu, self.cpu.sp(), offset, 0, [Slot::UNCHANGED; 2]);
                self.spans.push(Span { addresses, rule });
            }
        }
    }

    fn operations(&self, expression: &UnwindExpression<usize>) -> Option<Vec<Operation<Slice<'a>>>> {
        let mut operations = expression.get(self.section).ok()?.operations(self.fde.cie().encoding());
        std::iter::from_fn(|| operations.next().transpose()).collect::<Result<_, _>>().ok()
    }
}
