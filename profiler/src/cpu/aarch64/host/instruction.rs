//! What probes must know of arm64 instructions.

use profiler_common::cpu::aarch64::PT_REGS_FLAGS;
use profiler_common::cpu::aarch64::register::{GOROUTINE, IP, LR};
use profiler_common::fetch::operator;

use crate::cpu::aarch64::decode::{BYTES, Effect, NOP, Transfer, Word, ZERO, operands, words};
use crate::cpu::{Flow, Prologue};
use crate::expr::Expr;

/// An exclusive load is never further than this from its store.
const MAX_EXCLUSIVE_BYTES: u64 = 128;

#[derive(Clone, Copy)]
pub struct Instruction {
    address: u64,
    word: Word,
    /// A trap between an exclusive load and its store would make that fail each time, for ever.
    is_exclusive: bool,
}

pub fn decode(code: &[u8], address: u64) -> Vec<Instruction> {
    let mut exclusive_until = 0;
    let decode = |(address, word): (u64, Word)| {
        let is_access = word.is(0x3f80_0000, 0x0800_0000) && !word.is(0x8020_0000, 0x0020_0000);
        let is_exclusive = is_access || address < exclusive_until;
        if is_access {
            exclusive_until =
                if word.bits(22, 1) == 1 { address.saturating_add(MAX_EXCLUSIVE_BYTES) } else { 0 };
        }
        Instruction { address, word, is_exclusive }
    };
    words(code, address).map(decode).collect()
}

impl Instruction {
    pub fn ip(&self) -> u64 {
        self.address
    }

    pub fn next_ip(&self) -> u64 {
        self.address + BYTES
    }

    pub fn flow(&self) -> Flow {
        self.word.flow(self.address)
    }

    fn effect(&self) -> Effect {
        self.word.effect(self.address)
    }

    pub fn is_padding(&self) -> bool {
        self.word == NOP || self.word == Word(0)
    }

    /// What says that a jump is taken. `None` for one that prof cannot tell.
    pub fn is_taken(&self) -> Option<Expr> {
        let word = self.word;
        let tested = Some(word.register(0)).filter(|&number| number != ZERO).map(Expr::Register);
        let (condition, is_negated) = match self.flow() {
            Flow::Jump(_) => (Expr::Constant(1), false),
            _ if word.is(0x7e00_0000, 0x3400_0000) => {
                (tested?.bits(0, 32 << word.bits(31, 1), false), word.bits(24, 1) == 0)
            }
            _ if word.is(0x7e00_0000, 0x3600_0000) => (
                tested?.bits((word.bits(31, 1) << 5 | word.bits(19, 5)).into(), 1, false),
                word.bits(24, 1) == 0,
            ),
            _ => {
                let flag =
                    |bit| Expr::Context { offset: PT_REGS_FLAGS as u16 * 8, size: 4 }.bits(bit, 1, false);
                let [negative, zero, carry, overflow] = [31, 30, 29, 28].map(flag);
                let less = negative.clone().with(operator::XOR, overflow.clone());
                // Each odd code is the opposite of the even one before it. From the fifth pair on, these are the odd ones.
                let pair = word.bits(1, 3) as usize;
                let lower_or_same = carry.clone().equals_zero().with(operator::OR, zero.clone());
                let less_or_equal = less.clone().with(operator::OR, zero.clone());
                let conditions = [zero, carry, negative, overflow, lower_or_same, less, less_or_equal];
                (conditions.into_iter().nth(pair)?, (word.bits(0, 1) == 1) == (pair < 4))
            }
        };
        Some(if is_negated { condition.equals_zero() } else { condition })
    }

    /// The kernel refuses exceptions, changes of the CPU's state, and all that authenticates a pointer.
    pub fn can_be_probed(&self) -> bool {
        let word = self.word;
        let is_refused = match word {
            // Of hints it takes `nop`, those that sign or strip a pointer, and `bti`.
            _ if word.is(0xffff_f01f, 0xd503_201f) => {
                !matches!(word.bits(5, 7), 0 | 7 | 8 | 10 | 24..=27 | 32 | 34 | 36 | 38)
            }
            _ if word.is(0xfe00_0000, 0xd600_0000) => word.bits(11, 1) == 1,
            _ => {
                word.is(0xff00_0000, 0xd400_0000)
                    || word.is(0xfff8_f01f, 0xd500_401f)
                    || word.is(0xfff0_0000, 0xd510_0000)
            }
        };
        !is_refused && !self.is_exclusive && self.flow() != Flow::Stop
    }

    /// The kernel emulates these, and steps through all others.
    pub fn is_quick(&self) -> bool {
        self.flow() != Flow::Next || matches!(self.effect(), Effect::Address { .. })
    }

    /// Whether a probe may be moved past it. Only past a hint, which changes no register but the link's signature.
    pub fn can_pass(&self, values: &[&Expr], must: bool) -> bool {
        let is_moved = |part: &Expr| matches!(part, &Expr::Register(LR | IP));
        must && self.word.is(0xffff_f01f, 0xd503_201f) && !values.iter().any(|value| value.has(is_moved))
    }

    /// `None` if it writes outside the frame.
    pub fn follow(&self, prologue: &mut Prologue) -> Option<()> {
        let before = prologue.registers.clone();
        let read = |number: u8| before.get(usize::from(number)).cloned().unwrap_or(Some(Expr::Constant(0)));
        let sum = |number, offset: i64| Some(read(number)?.plus(offset.cast_unsigned()));
        let (effect, mut results) = (self.effect(), Vec::new());
        match effect {
            Effect::Add { to, from, offset, bytes } => {
                results.push((to, sum(from, offset).map(|sum| sum.bits(0, 8 * u64::from(bytes), false))))
            }
            Effect::Transfer(
                transfer @ Transfer { is_load, is_vector, is_signed, bytes, base, advance, .. },
            ) => {
                for (register, offset) in transfer.parts() {
                    if !is_load {
                        prologue.store(&sum(base, offset)?, bytes, read(register).filter(|_| !is_vector))?;
                    } else if !is_vector && !is_signed {
                        results.push((
                            register,
                            sum(base, offset).and_then(|address| prologue.load(address, bytes)),
                        ));
                    }
                }
                results.extend((advance != 0).then(|| (base, sum(base, advance))));
            }
            Effect::Other { stores: true, .. } => return None,
            Effect::Address { .. } | Effect::Other { .. } => {}
        }
        for (register, value) in effect.written().map(|register| (register, None)).chain(results) {
            if let Some(own) = prologue.registers.get_mut(usize::from(register)) {
                *own = value.filter(Expr::fits);
            }
        }
        Some(())
    }
}

/// The jump that ends the check of its stack with which a Go function starts: `b.ls`, after it loads the limit.
pub fn go_stack_check(function: &[Instruction]) -> Option<&Instruction> {
    matches!(function.first()?.effect(), Effect::Transfer(Transfer { is_load: true, base: GOROUTINE, .. }))
        .then_some(())?;
    function.iter().take(8).find(|jump| jump.word.is(0xff00_001f, 0x5400_0009))
}

/// The addresses that these put into registers.
pub fn addresses_in(instructions: &[Instruction]) -> impl Iterator<Item = u64> {
    let all = operands(instructions.iter().map(|instruction| (instruction.address, instruction.word)));
    instructions
        .iter()
        .zip(all)
        .filter(|(instruction, _)| !instruction.word.is_page())
        .filter_map(|(_, operand)| operand)
}

/// Whether a jump stays within its function, as for a `switch`: it adds a table's entry to an address, or Go loads one.
pub fn is_switch(before: &[Instruction], jump: &Instruction) -> bool {
    let mut before = before.iter().rev().take(6).take_while(|instruction| instruction.flow() == Flow::Next);
    let target = jump.word.register(5);
    let last_change =
        before.find(|instruction| instruction.effect().written().any(|register| register == target));
    last_change.is_some_and(|change| {
        change.word.is(0xff00_0000, 0x8b00_0000) || (target == 27 && change.word.is(0xffe0_0c00, 0xf860_0800))
    })
}
