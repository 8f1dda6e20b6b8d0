//! Code that is not optimised has its parameters where DWARF says only after its prologue. Following the
//! prologue's moves tells where they are at the entry, which is run once a call, and is quick to probe.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};
use profiler_common::fetch::operator;
use profiler_common::rule::register::SP;

use super::code::{Code, dwarf_number, writes};
use crate::fetch::Expr;

/// The machine after a prologue, in terms of the machine before it. `None` is what cannot be told.
pub struct Prologue {
    registers: [Option<Expr>; 16],
    /// Distances from the first stack pointer, sizes and values.
    stores: Vec<(i64, u8, Option<Expr>)>,
}

impl Prologue {
    /// `None` if it branches, calls, or writes outside its frame.
    pub fn follow(code: &Code, entry: u64, end: u64) -> Option<Self> {
        let mut prologue = Self {
            registers: std::array::from_fn(|number| Some(Expr::Register(number as u8))),
            stores: Vec::new(),
        };
        let mut factory = InstructionInfoFactory::new();
        for instruction in code.from(entry)?.iter().take_while(|instruction| instruction.ip() < end) {
            (instruction.flow_control() == FlowControl::Next).then_some(())?;
            prologue.step(&mut factory, instruction)?;
        }
        Some(prologue)
    }

    /// What a value after the prologue is before it.
    pub fn undo(&self, value: &Expr) -> Option<Expr> {
        value.rewrite(&|part| match part {
            Expr::Register(number) => self.registers.get(usize::from(number))?.clone(),
            Expr::Load(address, size) => self.load(*address, size),
            part => Some(part),
        })
    }

    /// The address of a text, which the prologue must not have made.
    pub fn undo_address(&self, address: &Expr) -> Option<Expr> {
        self.undo(address).filter(|address| in_frame(address).is_none_or(|distance| distance >= 0))
    }

    fn load(&self, address: Expr, size: u8) -> Option<Expr> {
        let Some(start) = in_frame(&address) else { return Some(address.load(size)) };
        let end = start.saturating_add(size.into());
        match self
            .stores
            .iter()
            .rfind(|&&(at, length, _)| at < end && start < at.saturating_add(length.into()))
        {
            Some((at, length, value)) if *at <= start && end <= at + i64::from(*length) => {
                Some(value.clone()?.bits(8 * (start - at) as u64, 8 * u64::from(size), false))
            }
            None if start >= 0 => Some(address.load(size)),
            _ => None,
        }
    }

    fn register(&self, register: Register) -> Option<Expr> {
        let is_high = matches!(register, Register::AH | Register::BH | Register::CH | Register::DH);
        let whole = self.registers[usize::from(dwarf_number(register)?)].clone()?;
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
                    self.load(address, size?)
                }
            }
            _ => instruction.try_immediate(number).ok().map(Expr::Constant),
        }
    }

    fn step(&mut self, factory: &mut InstructionInfoFactory, instruction: &Instruction) -> Option<()> {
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
        let info = factory.info(instruction);
        for used in info.used_memory().iter().filter(|used| writes(used.access())) {
            let distance = in_frame(&self.address(used.base(), used.index(), used.displacement())?)?;
            self.stores.push((
                distance,
                u8::try_from(used.memory_size().size()).ok().filter(|&size| size > 0)?,
                result.clone(),
            ));
        }
        for register in
            info.used_registers().iter().filter(|used| writes(used.access())).map(|used| used.register())
        {
            let Some(number) = dwarf_number(register) else { continue };
            let (own, target) = (&mut self.registers[usize::from(number)], instruction.op0_register());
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

/// The distance of an address from the first stack pointer.
fn in_frame(address: &Expr) -> Option<i64> {
    let (base, offset) = address.base_and_offset();
    (*base == Expr::Register(SP)).then_some(offset.cast_signed())
}
