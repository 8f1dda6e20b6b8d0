//! A number that can be worked out at a hit.

use profiler_common::fetch::{Instruction, Operator, apply, operator};

#[derive(Clone, Debug, PartialEq)]
pub enum Expr {
    Constant(u64),
    /// By its DWARF number.
    Register(u8),
    /// Where an address of the file lies at run time. A site turns it into a distance from itself.
    Static(u64),
    /// Bytes of a tracepoint's own record, or of the saved registers.
    Context {
        offset: u16,
        size: u8,
    },
    /// An address, and how many bytes to read there.
    Load(Box<Self>, u8),
    Binary(Operator, Box<[Self; 2]>),
    /// Bytes of the record so far.
    Field {
        offset: u16,
        size: u8,
    },
    /// The place of a text, and a pattern.
    Matches(Box<Self>, Vec<Instruction>),
    /// What a register held when the call with this frame began. Its site has to mark that.
    AtEntry(u8, Box<Self>),
    ThreadName,
    ThreadId,
    Cpu,
}

impl Expr {
    /// Folds what it can, so that an address comes out as a base and one offset.
    pub fn with(self, operator: Operator, right: Self) -> Self {
        match (operator, self, right) {
            (_, Self::Constant(left), Self::Constant(right))
                if let Some(result) = apply(operator, left, right) =>
            {
                Self::Constant(result)
            }
            (
                operator::ADD
                | operator::OR
                | operator::SHIFT_LEFT
                | operator::SHIFT_RIGHT
                | operator::SHIFT_RIGHT_SIGNED,
                left,
                Self::Constant(0),
            )
            | (operator::OR, Self::Constant(0), left) => left,
            (operator::SUBTRACT, left, Self::Constant(right)) => left.plus(right.wrapping_neg()),
            (operator::ADD, Self::Static(address), Self::Constant(more)) => {
                Self::Static(address.wrapping_add(more))
            }
            (operator::ADD, ref left, Self::Constant(more))
                if let (base, offset @ 1..) = left.base_and_offset() =>
            {
                base.clone().plus(offset.wrapping_add(more))
            }
            (_, left, right) => Self::Binary(operator, Box::new([left, right])),
        }
    }

    pub fn with_constant(self, operator: Operator, right: u64) -> Self {
        self.with(operator, Self::Constant(right))
    }

    pub fn plus(self, offset: u64) -> Self {
        self.with_constant(operator::ADD, offset)
    }

    pub fn load(self, size: u8) -> Self {
        Self::Load(Box::new(self), size)
    }

    pub fn equals_zero(self) -> Self {
        self.with_constant(operator::EQUAL, 0)
    }

    /// `count` bits from `first` on.
    pub fn bits(self, first: u64, count: u64, is_signed: bool) -> Self {
        match (first, count) {
            (0, 64..) => self,
            _ if is_signed => self
                .with_constant(operator::SHIFT_LEFT, 64u64.saturating_sub(first.saturating_add(count)))
                .with_constant(operator::SHIFT_RIGHT_SIGNED, 64u64.saturating_sub(count)),
            _ => self
                .with_constant(operator::SHIFT_RIGHT, first)
                .with_constant(operator::AND, !u64::MAX.unbounded_shl(count as u32)),
        }
    }

    pub fn base_and_offset(&self) -> (&Self, u64) {
        match self {
            Self::Binary(operator::ADD, sides) if let Self::Constant(offset) = sides[1] => {
                (&sides[0], offset)
            }
            _ => (self, 0),
        }
    }

    /// Rebuilds it from the leaves up, with each part as `change` gives it.
    pub fn rewrite(&self, change: &impl Fn(Self) -> Option<Self>) -> Option<Self> {
        change(match self {
            Self::Load(address, size) => address.rewrite(change)?.load(*size),
            Self::Binary(operator, sides) => {
                sides[0].rewrite(change)?.with(*operator, sides[1].rewrite(change)?)
            }
            Self::AtEntry(register, frame) => Self::AtEntry(*register, Box::new(frame.rewrite(change)?)),
            leaf => leaf.clone(),
        })
    }

    /// Whether any part of it is such.
    pub fn has(&self, is_such: impl Fn(&Self) -> bool) -> bool {
        self.rewrite(&|part| Some(part).filter(|part| !is_such(part))).is_none()
    }

    /// How many words of the stack it takes, and how many instructions.
    pub fn cost(&self) -> (usize, usize) {
        match self {
            Self::Load(inner, _) | Self::Matches(inner, _) | Self::AtEntry(_, inner) => {
                let (words, instructions) = inner.cost();
                (words, instructions + 1)
            }
            Self::Binary(_, sides) => {
                let [left, right] = [sides[0].cost(), sides[1].cost()];
                (left.0.max(right.0 + 1), left.1 + right.1 + 1)
            }
            Self::Static(_) => (2, 3),
            _ => (1, 1),
        }
    }

    /// Whether the machine has room for it beside one other value.
    pub fn fits(&self) -> bool {
        matches!(self.cost(), (words, ..4096) if words < profiler_common::fetch::STACK_WORDS - 1)
    }
}
