//! Turns machine code into text, with names for what it calls and refers to.

use std::fmt::Write;

use crate::cpu::{self, Cpu, Text, aarch64, x86};
use crate::symbols::Code;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Syntax {
    #[default]
    Att,
    Intel,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Onward,
    /// To this address in the same function.
    Jump(u64),
    /// Or a jump out of the function: with its target, where the instruction tells it.
    Call(Option<u64>),
    Return,
}

pub struct Instruction {
    pub address: u64,
    pub text: String,
    pub flow: Flow,
}

impl Instruction {
    /// Shows where control goes.
    pub fn arrow(&self) -> char {
        match self.flow {
            Flow::Onward => ' ',
            Flow::Jump(target) if target <= self.address => '↑',
            Flow::Jump(_) => '↓',
            Flow::Call(_) => '→',
            Flow::Return => '←',
        }
    }
}

/// arm64 has one syntax.
pub fn disassemble(code: &Code, syntax: Syntax) -> Vec<Instruction> {
    let (all, comment) = match code.cpu {
        Cpu::Aarch64 => (aarch64::text::disassemble(&code.bytes, code.address), "        //"),
        cpu => (x86::text::disassemble(cpu, &code.bytes, code.address, syntax == Syntax::Intel), "        #"),
    };
    all.into_iter().map(|instruction| describe(instruction, code, comment)).collect()
}

fn describe(instruction: Text, code: &Code, comment: &str) -> Instruction {
    let Text { addresses, mut text, flow, operand } = instruction;
    let (address, unlinked) = (addresses.start, code.unlinked_name(addresses));
    let is_direct = flow.target().is_some();
    let (target, operand) = if unlinked.is_none() { (flow.target(), operand) } else { (None, None) };
    if !is_direct && (operand.is_some() || unlinked.is_some()) {
        text += comment;
    }
    if let Some(address) = target.or(operand) {
        write!(text, " {address:x}").expect("a String takes any text");
    }
    let name =
        target.or(operand).and_then(|address| code.name_at(address)).or_else(|| code.name_behind(operand?));
    if let Some(name) = name.as_deref().or(unlinked) {
        write!(text, " <{name}>").expect("a String takes any text");
    }
    let inside = target.filter(|target| target.wrapping_sub(code.address) < code.bytes.len() as u64);
    let flow = match flow {
        cpu::Flow::Return => Flow::Return,
        cpu::Flow::Call(_) => Flow::Call(target),
        _ if is_direct => inside.map_or(Flow::Call(target), Flow::Jump),
        _ => Flow::Onward,
    };
    Instruction { address, text, flow }
}
