//! What a function's instructions say: where they start, where it returns, and where a probe is cheap.

use std::collections::BTreeSet;

use super::subject::Subject;
use crate::cpu::native::{self, Instruction};
use crate::cpu::{Flow, Prologue};
use crate::expr::Expr;

/// Assembly jumps into the middle of its neighbours, so their jumps are read too.
const NEIGHBOURHOOD: u64 = 4096;
const MAX_MOVE: usize = 8;
const MAX_TAIL_CALLEES: usize = 64;

pub struct Code {
    /// In order.
    instructions: Vec<Instruction>,
}

/// Where calls of a function end.
#[derive(Default)]
pub struct Exits {
    pub returns: Vec<u64>,
    /// Those of the functions that it jumps to, which other calls reach as well.
    pub shared_returns: Vec<u64>,
    /// Jumps to code that only the run decides.
    pub open_jumps: Vec<u64>,
}

fn decode(subject: &Subject, addresses: std::ops::Range<u64>) -> Vec<Instruction> {
    subject.code(addresses).map(|(start, bytes)| native::decode(bytes, start)).unwrap_or_default()
}

fn jump_target(instruction: &Instruction) -> Option<u64> {
    Some(instruction.flow()).filter(|flow| !matches!(flow, Flow::Call(_)))?.target()
}

impl Code {
    /// Of the function that holds an address.
    pub fn of(subject: &Subject, address: u64) -> Option<Self> {
        let function = subject.function_at(address)?;
        let instructions = decode(subject, function.start..function.start + function.size);
        (!instructions.is_empty()).then_some(Self { instructions })
    }

    /// The instructions from this one on. `None` if none starts there.
    pub fn from(&self, address: u64) -> Option<&[Instruction]> {
        Some(&self.instructions[self.instructions.binary_search_by_key(&address, Instruction::ip).ok()?..])
    }

    /// `None` if it branches, calls, or writes outside its frame.
    pub fn prologue(&self, entry: u64, end: u64) -> Option<Prologue> {
        let mut prologue = Prologue::empty();
        for instruction in self.from(entry)?.iter().take_while(|instruction| instruction.ip() < end) {
            (instruction.flow() == Flow::Next).then_some(())?;
            instruction.follow(&mut prologue)?;
        }
        Some(prologue)
    }

    /// The starts of the instructions before and after an address.
    pub fn around(&self, address: u64) -> Vec<u64> {
        let after = self.instructions.partition_point(|instruction| instruction.ip() <= address);
        self.instructions[after.saturating_sub(1)..].iter().take(2).map(Instruction::ip).collect()
    }

    pub fn successors(&self, address: u64) -> Vec<u64> {
        let Some([instruction, ..]) = self.from(address) else { return Vec::new() };
        match instruction.flow() {
            Flow::Jump(target) => vec![target],
            Flow::Branch(target) => vec![target, instruction.next_ip()],
            Flow::Return | Flow::IndirectJump | Flow::Stop => Vec::new(),
            Flow::Next | Flow::Call(_) => vec![instruction.next_ip()],
        }
    }

    /// The first of `stops` on each path from `starts`. `with_hidden` adds the paths that begin where only
    /// a table of jumps or an exception leads.
    pub fn first_stops(&self, starts: &[u64], stops: &BTreeSet<u64>, with_hidden: bool) -> BTreeSet<u64> {
        let mut waiting = starts.to_vec();
        if with_hidden {
            let real = || self.instructions.iter().filter(|instruction| !instruction.is_padding());
            let led_to: BTreeSet<u64> =
                self.instructions.iter().flat_map(|instruction| self.successors(instruction.ip())).collect();
            waiting.extend(real().map(Instruction::ip).filter(|address| !led_to.contains(address)));
            waiting.extend(stops.iter().filter(|&&stop| self.from(stop).is_none()));
        }
        let mut seen = BTreeSet::new();
        while let Some(address) = waiting.pop() {
            if seen.insert(address) && !stops.contains(&address) {
                waiting.extend(self.successors(address));
            }
        }
        &seen & stops
    }

    /// Each later jump back to an address, and what says that it is taken. `None` for one that prof cannot tell.
    pub fn loops_to(&self, address: u64) -> impl Iterator<Item = (u64, Option<Expr>)> {
        let jumps = self
            .from(address)
            .unwrap_or_default()
            .iter()
            .filter(move |jump| jump_target(jump) == Some(address));
        jumps.map(|jump| (jump.ip(), jump.is_taken()))
    }

    /// A Go function starts again after its stack has grown, so a call begins only after that check.
    pub fn after_stack_check(&self, entry: u64) -> u64 {
        native::go_stack_check(self.from(entry).unwrap_or_default()).map_or(entry, Instruction::next_ip)
    }

    /// The functions whose addresses it takes, as the resolver of an IFUNC does.
    pub fn functions_named_in(&self, subject: &Subject) -> BTreeSet<u64> {
        native::addresses_in(&self.instructions)
            .filter(|&address| {
                subject.is_present(address)
                    && subject.function_at(address).is_some_and(|function| function.start == address)
            })
            .collect()
    }

    /// Where to stop for a probe on `address`: there, or at a quick instruction that always follows it and
    /// where `values` still hold. `None` if it is nowhere safe.
    pub fn best_stop(&self, subject: &Subject, address: u64, values: &[&Expr]) -> Option<u64> {
        let rest = self.from(address)?;
        let own = Some(address).filter(|_| rest[0].can_be_probed());
        let has_table =
            || self.instructions.iter().any(|instruction| instruction.flow() == Flow::IndirectJump);
        if own.is_some() && (rest[0].is_quick() || (address != self.instructions[0].ip() && has_table())) {
            return own;
        }
        let mut passed = rest
            .iter()
            .take(MAX_MOVE)
            .take_while(|instruction| instruction.can_pass(values, own.is_none()))
            .count();
        let targets = self.jump_targets(subject);
        passed = passed
            .min(rest.iter().skip(1).take_while(|instruction| !targets.contains(&instruction.ip())).count());
        let later = || {
            rest.iter().skip(1).take(passed).filter(|instruction| {
                instruction.can_be_probed() && !matches!(instruction.flow(), Flow::Call(_))
            })
        };
        later()
            .find(|instruction| instruction.is_quick())
            .map(Instruction::ip)
            .or(own)
            .or_else(|| later().next().map(Instruction::ip))
    }

    /// With those of its neighbours, and of the parts that it jumps to, which may jump back.
    fn jump_targets(&self, subject: &Subject) -> BTreeSet<u64> {
        let (start, end) =
            (self.instructions[0].ip(), self.instructions[self.instructions.len() - 1].next_ip());
        let jumps = self.instructions.iter().filter_map(jump_target);
        let parts: BTreeSet<_> = jumps
            .filter(|target| !(start..end).contains(target))
            .filter_map(|target| subject.function_at(target))
            .map(|part| (part.start, part.size))
            .collect();
        let others = [start.saturating_sub(NEIGHBOURHOOD)..start, end..end + NEIGHBOURHOOD]
            .into_iter()
            .chain(parts.into_iter().map(|(start, size)| start..start + size));
        let all = others.flat_map(|range| decode(subject, range)).chain(self.instructions.iter().copied());
        all.filter_map(|instruction| instruction.flow().target()).collect()
    }
}

impl Exits {
    /// `None` if its code cannot be read or probed, or it leads on to too many other functions.
    pub fn of(subject: &Subject, entry: u64) -> Option<Self> {
        let own = subject.function_at(entry)?;
        let (mut exits, mut functions, mut next) = (Self::default(), vec![own.clone()], 0);
        while let Some(function) = functions.get(next).cloned() {
            let is_own = next == 0
                || function.name.strip_prefix(&*own.name).is_some_and(|suffix| suffix.starts_with(b".cold"));
            let code = Code::of(subject, function.start)?;
            for (index, instruction) in code.instructions.iter().enumerate() {
                match instruction.flow() {
                    Flow::Return if !instruction.can_be_probed() => return None,
                    Flow::Return => if is_own { &mut exits.returns } else { &mut exits.shared_returns }
                        .push(instruction.ip()),
                    Flow::IndirectJump if !native::is_switch(&code.instructions[..index], instruction) => {
                        exits.open_jumps.push(instruction.ip());
                        // The rest of a stub only binds it.
                        if function.name.ends_with(b"@plt") {
                            break;
                        }
                    }
                    Flow::Jump(target) | Flow::Branch(target) => {
                        let target = Some(target)
                            .filter(|&target| !functions.iter().any(|known| known.contains(target)));
                        functions.extend(
                            target
                                .map(|target| subject.function_at(target))
                                .map_or(Some(None), |found| found.map(Some))?,
                        );
                    }
                    _ => {}
                }
            }
            next += 1;
            (functions.len() <= MAX_TAIL_CALLEES).then_some(())?;
        }
        Some(exits)
    }
}
