//! Follows the moves of an x86-64 prologue.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};
use profiler_common::fetch::operator;

use crate::cpu::Prologue;
use crate::cpu::x86::{dwarf_number, writes};
use crate::expr::Expr;

pub struct Follower<'a>(pub &'a mut Prologue);

impl Follower<'_> {
    fn register(&self, register: Register) -> Option<Expr> {
        let is_high = matches!(register, Register::AH | Register::BH | Register::CH | Register::DH);
        let whole = self.0.registers[usize::from(dwarf_number(register)?)].clone()?;
        Some(whole.bits(if is_high { 8 } else { 0 }, 8 * register.size() as u64, false))
    }

    fn address(&self, base: Register, index: Register, displacement: u64) -> Option<Expr> {
        (index == Register::None).then_some(())?;
        Some(self.register(base)?.plus(displacement))
    }

    fn operand(&self, instruction: &Instruction, number: u32) -> Option<Expr> {
        match instruction.op_kind(number) {
            OpKind::Register => self.register(instruction.op_register(number)),
            OpKind::Memory if instruction.segment_prefix() == Register::None => {
                let address = self.address(
                    instruction.memory_base(),
                    instruction.memory_index(),
                    instruction.memory_displacement64(),
                )?;
                let size = Some(instruction.memory_size().size() as u8).filter(|size| (1..=8).contains(size));
                if instruction.mnemonic() == Mnemonic::Lea {
                    Some(address)
                } else {
                    self.0.load(address, size?)
                }
            }
            _ => instruction.try_immediate(number).ok().map(Expr::Constant),
        }
    }

    pub fn step(&mut self, instruction: &Instruction) -> Option<()> {
        let combined =
            |operator| Some(self.operand(instruction, 0)?.with(operator, self.operand(instruction, 1)?));
        let result = match instruction.mnemonic() {
            Mnemonic::Push => self.operand(instruction, 0),
            Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Lea => self.operand(instruction, 1),
            Mnemonic::Add => combined(operator::ADD),
            Mnemonic::Sub => combined(operator::SUBTRACT),
            Mnemonic::And => combined(operator::AND),
            _ => None,
        }
        .filter(Expr::fits);
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(instruction);
        for used in info.used_memory().iter().filter(|used| writes(used.access())) {
            let size = u8::try_from(used.memory_size().size()).ok().filter(|&size| size > 0)?;
            self.0.store(
                &self.address(used.base(), used.index(), used.displacement())?,
                size,
                result.clone(),
            )?;
        }
        for register in
            info.used_registers().iter().filter(|used| writes(used.access())).map(|used| used.register())
        {
            let Some(number) = dwarf_number(register) else { continue };
            let (own, target) = (&mut self.0.registers[usize::from(number)], instruction.op0_register());
            *own = match (instruction.mnemonic(), target.size()) {
                (Mnemonic::Push, _) => own.take().map(|pointer| pointer.plus(8u64.wrapping_neg())),
                _ if target.full_register() != register.full_register()
                    || (Register::AH..=Register::BH).contains(&target) =>
                {
                    None
                }
                (_, size @ (4 | 8)) => result.clone().map(|result| result.bits(0, 8 * size as u64, false)),
                (_, size) => own.take().zip(result.clone()).map(|(old, result)| {
                    old.with_constant(operator::AND, u64::MAX << (8 * size))
                        .with(operator::OR, result.bits(0, 8 * size as u64, false))
                }),
            };
        }
        Some(())
    }
}
