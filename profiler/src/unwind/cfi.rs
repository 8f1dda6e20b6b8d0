//! Reduces DWARF call frame information to our rules.

use gimli::{
    BaseAddresses, CfaRule, Operation, Register, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection, UnwindTableRow, X86_64,
};
use profiler_common::rule::{Rule, Slot, kind, register};
use rayon::prelude::*;

use super::spans::Span;
use crate::binary::frame_info::{self, Fde, Slice};

/// Enough work to be worth handing to another thread.
const FDES_A_TASK: usize = 8192;
const PLT_ENTRY_BYTES: u64 = 16;
/// A PLT has an entry for each imported function, and no file imports this many.
const MAX_PLT_BYTES: u64 = 16 << 20;

pub fn spans<'a, S: UnwindSection<Slice<'a>> + Sync>(section: &S, bases: &BaseAddresses) -> Vec<Span> {
    let mut fdes: Vec<Fde> = frame_info::entries(section, bases).collect();
    fdes.sort_by_cached_key(Fde::initial_address);
    let convert = |fdes: &[Fde<'a>]| {
        let (mut spans, mut context) = (Vec::with_capacity(8 * fdes.len()), UnwindContext::new());
        for fde in fdes {
            Converter { section, fde, spans: &mut spans }.convert(bases, &mut context);
        }
        spans
    };
    if fdes.len() <= FDES_A_TASK {
        return convert(&fdes);
    }
    fdes.par_chunks(FDES_A_TASK).map(convert).collect::<Vec<_>>().concat()
}

struct Converter<'s, 'a, S> {
    section: &'s S,
    fde: &'s Fde<'a>,
    spans: &'s mut Vec<Span>,
}

impl<'a, S: UnwindSection<Slice<'a>>> Converter<'_, 'a, S> {
    fn convert(&mut self, bases: &BaseAddresses, context: &mut UnwindContext<usize>) {
        let end = self.fde.end_address();
        if self.fde.is_signal_trampoline() {
            return self.spans.push(Span { addresses: self.fde.initial_address()..end, rule: Rule::SIGNAL });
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

    fn rule(&self, row: &UnwindTableRow<usize>) -> Option<Rule> {
        let small =
            |register: Register| u8::try_from(register.0).ok().filter(|&number| number < register::IP);
        let rule = match (row.register(X86_64::RA), row.cfa()) {
            (None | Some(RegisterRule::Undefined), _) => return Some(Rule::ROOT),
            (Some(RegisterRule::Offset(-8)), &CfaRule::RegisterAndOffset { register, offset }) => {
                Rule::from_register(small(register)?, offset.try_into().ok()?)
            }
            (Some(RegisterRule::Offset(-8)), CfaRule::Expression(expression)) => {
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
                Rule::from_memory(small(register)?, before.try_into().ok()?, after.try_into().ok()?)
            }
            (
                Some(RegisterRule::Register(holder)),
                &CfaRule::RegisterAndOffset { register: X86_64::RSP, offset },
            ) => Rule::new(kind::RETURN_IN_REGISTER, small(holder)?, offset.try_into().ok()?),
            _ => return None,
        };
        // Only `longjmp` and its like give the stack pointer a rule of its own.
        if row.register(X86_64::RSP).is_some_and(|rule| rule != RegisterRule::ValOffset(0)) {
            return None;
        }
        let saved = [X86_64::RBP, X86_64::RBX].map(|register| row.register(register));
        let from_fp = saved.iter().any(|rule| matches!(rule, Some(RegisterRule::Expression(_))));
        let [fp, bx] = saved.map(|rule| match rule {
            None | Some(RegisterRule::SameValue) => Slot::UNCHANGED,
            Some(RegisterRule::Offset(offset)) if !from_fp => Slot::at_byte_offset(offset),
            Some(RegisterRule::Expression(expression)) => match self.operations(&expression).as_deref() {
                Some(&[Operation::RegisterOffset { register: X86_64::RBP, offset, .. }]) => {
                    Slot::at_byte_offset(offset)
                }
                _ => Slot::LOST,
            },
            _ => Slot::LOST,
        });
        let rule = rule.with_slots(fp, bx);
        Some(if from_fp { rule.with_slots_from_fp() } else { rule })
    }

    /// Recognises `rsp + 8 + ((rip & 15) >= n) * 8`, which covers all entries of a PLT, and gives `n`.
    fn plt_threshold(&self, row: &UnwindTableRow<usize>) -> Option<u64> {
        let CfaRule::Expression(expression) = row.cfa() else { return None };
        match *self.operations(expression)? {
            [
                Operation::RegisterOffset { register: X86_64::RSP, offset: 8, .. },
                Operation::RegisterOffset { register: X86_64::RA, offset: 0, .. },
                Operation::UnsignedConstant { value: 15 },
                Operation::And,
                Operation::UnsignedConstant { value: threshold @ 0..PLT_ENTRY_BYTES },
                Operation::Ge,
                Operation::UnsignedConstant { value: 3 },
                Operation::Shl,
                Operation::Plus,
            ] if row.end_address().wrapping_sub(row.start_address()) <= MAX_PLT_BYTES => Some(threshold),
            _ => None,
        }
    }

    fn add_plt(&mut self, addresses: std::ops::Range<u64>, pushed_from: u64) {
        for entry in addresses.step_by(PLT_ENTRY_BYTES as usize) {
            let (pushed, end) = (entry.saturating_add(pushed_from), entry.saturating_add(PLT_ENTRY_BYTES));
            for (addresses, offset) in [(entry..pushed, 8), (pushed..end, 16)] {
                self.spans.push(Span { addresses, rule: Rule::from_register(register::SP, offset) });
            }
        }
    }

    fn operations(&self, expression: &UnwindExpression<usize>) -> Option<Vec<Operation<Slice<'a>>>> {
        let mut operations = expression.get(self.section).ok()?.operations(self.fde.cie().encoding());
        std::iter::from_fn(|| operations.next().transpose()).collect::<Result<_, _>>().ok()
    }
}
