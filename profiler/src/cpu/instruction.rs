//! What is said of an instruction in the same way for all CPUs.

use crate::expr::Expr;

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Next,
    Jump(u64),
    /// There, or to the next instruction.
    Branch(u64),
    IndirectJump,
    /// With its target, where the instruction tells it.
    Call(Option<u64>),
    Return,
    /// It traps, or is no instruction.
    Stop,
}

impl Flow {
    pub fn target(self) -> Option<u64> {
        match self {
            Self::Jump(target) | Self::Branch(target) | Self::Call(Some(target)) => Some(target),
            _ => None,
        }
    }
}

/// An instruction as `annotate` shows it.
pub struct Text {
    pub addresses: std::ops::Range<u64>,
    /// Without the target of its flow.
    pub text: String,
    pub flow: Flow,
    /// The address of data or code that it refers to.
    pub operand: Option<u64>,
}

/// What the assembler's text for an operand says.
pub enum Operand {
    Value(Expr),
    Memory(Expr),
    InVectorRegister,
    ThreadLocal,
}
