//! Lowers DWARF's locations to expressions that a probe can work out.

use std::ops::Range;
use std::rc::Rc;

use gimli::constants::*;
use gimli::{AttributeValue, CfaRule, Operation, UnwindContext, UnwindSection};
use profiler_common::cpu::native::register::{IP, SP};
use profiler_common::fetch::operator;

use super::debug_info::Die;
use super::subject::Subject;
use crate::binary::frame_info::{self, Slice};
use crate::cpu::native;
use crate::expr::Expr;

/// Why a value cannot be read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Missing {
    OptimizedOut,
    InVectorRegister,
    ThreadLocal,
    InModuleData,
    AfterTailCall,
}

#[derive(Clone)]
pub enum Content<'a> {
    Memory(Expr),
    /// At most eight bytes.
    Value(Expr),
    /// A pointer that the compiler has done away with: to a variable, and an offset in it.
    PointerTo(Die<'a>, u64),
    Missing(Missing),
}

/// Where the bytes of a variable, or of a part of one, are.
#[derive(Clone)]
pub struct Location<'a> {
    pieces: Rc<[(Range<u64>, Content<'a>)]>,
    offset: u64,
}

/// An instruction, at which variables are to be read.
#[derive(Clone, Copy)]
pub struct Stop<'a> {
    pub subject: &'a Subject,
    pub address: u64,
    /// The function that holds it.
    pub outer: Option<Die<'a>>,
    pub is_entry: bool,
}

impl Missing {
    /// For those that are not the compiler's doing.
    pub fn cause(self) -> Option<&'static str> {
        Some(match self {
            Self::OptimizedOut => return None,
            Self::InVectorRegister => "is in a vector register, which BPF cannot read",
            Self::ThreadLocal => "is thread-local, which prof cannot read",
            Self::InModuleData => "is in a module's static data, which prof cannot read",
            Self::AfterTailCall => "is not known yet where the function ends by jumping to another file",
        })
    }
}

impl<'a> From<Content<'a>> for Location<'a> {
    fn from(content: Content<'a>) -> Self {
        let size = if matches!(content, Content::Value(_)) { 8 } else { u64::MAX };
        Self::of_pieces(vec![(0..size, content)])
    }
}

impl<'a> Location<'a> {
    pub fn of_pieces(pieces: Vec<(Range<u64>, Content<'a>)>) -> Self {
        Self { pieces: pieces.into(), offset: 0 }
    }

    fn of_bytes(bytes: &[u8]) -> Self {
        Self::of_pieces(constant_pieces(bytes, 0).collect())
    }

    pub fn plus(&self, offset: u64) -> Self {
        Self { offset: self.offset.wrapping_add(offset), ..self.clone() }
    }

    /// The piece that it starts in, and how far into that.
    pub fn start(&self) -> (Content<'a>, u64) {
        let found =
            self.pieces.iter().find(|(bytes, _)| bytes.contains(&self.offset) || bytes.end == u64::MAX);
        found.map_or((Content::Missing(Missing::OptimizedOut), 0), |(bytes, content)| {
            (content.clone(), self.offset.wrapping_sub(bytes.start))
        })
    }

    pub fn address(&self) -> Result<Expr, Missing> {
        match self.start() {
            (Content::Memory(address), offset) => Ok(address.plus(offset)),
            (Content::Missing(cause), _) => Err(cause),
            _ => Err(Missing::OptimizedOut),
        }
    }

    /// At most eight bytes, without a sign.
    pub fn read(&self, size: u64) -> Result<Expr, Missing> {
        let piece =
            self.pieces.iter().find(|(bytes, _)| bytes.contains(&self.offset) && bytes.end != u64::MAX);
        let count = piece.map_or(size, |(bytes, _)| size.min(bytes.end - self.offset));
        let low = match self.start() {
            (Content::Value(value), offset) => value.bits(8 * offset, 8 * count, false),
            _ => self.address()?.load(count as u8),
        };
        if count == size {
            return Ok(low);
        }
        Ok(low.with(
            operator::OR,
            self.plus(count).read(size - count)?.with_constant(operator::SHIFT_LEFT, 8 * count),
        ))
    }
}

fn constant_pieces<'a>(bytes: &[u8], start: u64) -> impl Iterator<Item = (Range<u64>, Content<'a>)> {
    bytes.chunks(8).zip((start..).step_by(8)).map(|(chunk, at)| {
        (
            at..at + chunk.len() as u64,
            Content::Value(Expr::Constant(chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)))),
        )
    })
}

impl<'a> Stop<'a> {
    pub fn locate(&self, variable: Die<'a>) -> Location<'a> {
        let found = self
            .expression(variable, DW_AT_location)
            .map(|(holder, expression)| self.lower(holder, expression, false));
        let constant = || match variable.find(DW_AT_const_value)?.1 {
            AttributeValue::Block(bytes) => Some(Location::of_bytes(bytes.slice())),
            _ => Some(Content::Value(Expr::Constant(variable.number(DW_AT_const_value)?)).into()),
        };
        found.or_else(constant).unwrap_or_else(|| Content::Missing(Missing::OptimizedOut).into())
    }

    fn expression(&self, die: Die<'a>, name: DwAt) -> Option<(Die<'a>, gimli::Expression<Slice<'a>>)> {
        let (holder, value) = die.find(name)?;
        if let Some(expression) = value.exprloc_value() {
            return Some((holder, expression));
        }
        let mut list = holder.unit.entries().attr_locations(value).ok()??;
        // In the kernel, lists may begin only after the call of the tracer.
        let slack = if self.is_entry && self.subject.is_kernel() { 9 } else { 0 };
        let applies = |range: gimli::Range| {
            (range.begin.saturating_sub(slack)..range.end).contains(&self.address)
                || (self.is_entry && range.begin == self.address)
        };
        Some((holder, std::iter::from_fn(|| list.next().ok()?).find(|entry| applies(entry.range))?.data))
    }

    /// `is_base` says that it is for a frame's base, which cannot count from itself.
    fn lower(
        &self,
        holder: Die<'a>,
        expression: gimli::Expression<Slice<'_>>,
        is_base: bool,
    ) -> Location<'a> {
        let mut operations = expression.operations(holder.unit.entries().encoding());
        let (mut pieces, mut stack, mut content, mut bytes, mut end) =
            (Vec::new(), Vec::new(), None, None, 0u64);
        let finish = |stack: &mut Vec<Expr>, content: &mut Option<Content<'a>>| {
            let address = std::mem::take(stack).pop().map(Content::Memory);
            content.take().or(address).unwrap_or(Content::Missing(Missing::OptimizedOut))
        };
        loop {
            match operations.next() {
                Ok(None) if end > 0 => return Location::of_pieces(pieces),
                Ok(None) => {
                    return bytes.map_or_else(|| finish(&mut stack, &mut content).into(), Location::of_bytes);
                }
                Ok(Some(Operation::Piece { size_in_bits, bit_offset: None | Some(0) }))
                    if size_in_bits % 8 == 0 =>
                {
                    let (start, content) = (end, finish(&mut stack, &mut content));
                    end = end.saturating_add(size_in_bits / 8).min(1 << 32);
                    match bytes.take() {
                        Some(bytes) => pieces.extend(constant_pieces(bytes, start)),
                        None if matches!(content, Content::Value(_)) => {
                            pieces.push((start..end.min(start + 8), content))
                        }
                        None => pieces.push((start..end, content)),
                    }
                }
                // What follows has no known place.
                Ok(Some(Operation::Piece { .. })) | Err(_) => return Location::of_pieces(pieces),
                Ok(Some(_)) if matches!(content, Some(Content::Missing(_))) => {}
                Ok(Some(Operation::ImplicitValue { data })) => bytes = Some(data.slice()),
                Ok(Some(operation)) => {
                    content = self
                        .apply(holder, operation, &mut stack, is_base)
                        .unwrap_or_else(|cause| Some(Content::Missing(cause)))
                }
            }
        }
    }

    /// Gives the content, if the operation says what that is.
    fn apply(
        &self,
        holder: Die<'a>,
        operation: Operation<Slice<'_>>,
        stack: &mut Vec<Expr>,
        is_base: bool,
    ) -> Result<Option<Content<'a>>, Missing> {
        use Operation::*;
        const LOST: Missing = Missing::OptimizedOut;
        let mut pop = || stack.pop().ok_or(LOST);
        let in_file = |address| {
            if self.subject.is_module() { Err(Missing::InModuleData) } else { Ok(Expr::Static(address)) }
        };
        let indexed = |index| holder.unit.entries().address(index).map_err(|_| LOST);
        let pushed = match operation {
            Register { register } => return Ok(Some(Content::Value(self.register(register)?))),
            StackValue => return Ok(Some(Content::Value(pop()?))),
            ImplicitPointer { value, byte_offset } => {
                return Ok(Some(Content::PointerTo(
                    holder.info.die_at(false, value).ok_or(LOST)?,
                    byte_offset.cast_unsigned(),
                )));
            }
            TLS => return Err(Missing::ThreadLocal),
            Nop => return Ok(None),
            Drop => return pop().map(|_| None),
            Swap | Rot => {
                let count = if matches!(operation, Swap) { 2 } else { 3 };
                let first = stack.len().checked_sub(count).ok_or(LOST)?;
                stack[first..].rotate_right(1);
                return Ok(None);
            }
            Pick { index } => stack.iter().rev().nth(index.into()).cloned().ok_or(LOST)?,
            UnsignedConstant { value } => Expr::Constant(value),
            SignedConstant { value } => Expr::Constant(value.cast_unsigned()),
            ConstantIndex { index } => Expr::Constant(indexed(index)?),
            // A linker points discarded variables at zero.
            Address { address: 0 } => return Err(LOST),
            Address { address } => in_file(address)?,
            AddressIndex { index } => in_file(indexed(index)?)?,
            RegisterOffset { register, offset, base_type } => {
                typed(holder, self.register(register)?.plus(offset.cast_unsigned()), base_type)?
            }
            FrameOffset { offset } if !is_base => self.frame_base()?.plus(offset.cast_unsigned()),
            CallFrameCFA => self.frame_address().ok_or(LOST)?,
            EntryValue { expression } => match self
                .lower(holder, gimli::Expression(expression), true)
                .read_or_address()?
            {
                value if self.is_entry => value,
                Expr::Register(number) => Expr::AtEntry(number, Box::new(self.frame_address().ok_or(LOST)?)),
                _ => return Err(LOST),
            },
            Deref { base_type, size: size @ 1..=8, space: false } => {
                typed(holder, pop()?.load(size), base_type)?
            }
            Convert { base_type } => typed(holder, pop()?, base_type)?,
            PlusConstant { value } => pop()?.plus(value),
            Neg => Expr::Constant(0).with(operator::SUBTRACT, pop()?),
            Not => pop()?.with_constant(operator::XOR, u64::MAX),
            _ => {
                let (right, left): (Expr, Expr) = (pop()?, pop()?);
                match operation {
                    Ne => left.with(operator::EQUAL, right).equals_zero(),
                    Gt => right.with(operator::LESS_SIGNED, left),
                    Le => right.with(operator::LESS_SIGNED, left).equals_zero(),
                    Ge => left.with(operator::LESS_SIGNED, right).equals_zero(),
                    _ => left.with(binary_operator(&operation).ok_or(LOST)?, right),
                }
            }
        };
        pushed.fits().then(|| stack.push(pushed)).ok_or(LOST).map(|()| None)
    }

    fn register(&self, register: gimli::Register) -> Result<Expr, Missing> {
        match register.0 {
            number if number < u16::from(IP) => Ok(Expr::Register(number as u8)),
            number if number == u16::from(IP) => Ok(Expr::Static(self.address)),
            _ => Err(Missing::InVectorRegister),
        }
    }

    fn frame_base(&self) -> Result<Expr, Missing> {
        let (holder, expression) = self
            .outer
            .and_then(|outer| self.expression(outer, DW_AT_frame_base))
            .ok_or(Missing::OptimizedOut)?;
        self.lower(holder, expression, true).read_or_address()
    }

    /// The stack pointer before the call.
    fn frame_address(&self) -> Option<Expr> {
        if self.is_entry {
            return Some(Expr::Register(SP).plus(native::CALL_BYTES));
        }
        let mut files = self.subject.elf.iter().chain(&self.subject.debug);
        files.find_map(|elf| {
            let object = elf.object()?;
            let in_eh_frame = frame_info::eh_frame(&object)
                .and_then(|(section, bases)| self.frame_address_in(&section, &bases));
            in_eh_frame.or_else(|| {
                let bytes = elf.section(".debug_frame")?;
                self.frame_address_in(
                    &frame_info::debug_frame(&object, &bytes),
                    &gimli::BaseAddresses::default(),
                )
            })
        })
    }

    fn frame_address_in<'s, S: UnwindSection<Slice<'s>>>(
        &self,
        section: &S,
        bases: &gimli::BaseAddresses,
    ) -> Option<Expr> {
        let mut context = UnwindContext::<usize>::new();
        match *section
            .unwind_info_for_address(bases, &mut context, self.address, S::cie_from_offset)
            .ok()?
            .cfa()
        {
            CfaRule::RegisterAndOffset { register, offset } => {
                Some(self.register(register).ok()?.plus(offset.cast_unsigned()))
            }
            CfaRule::Expression(expression) => {
                let expression = expression.get(section).ok()?;
                let mut operations = expression.operations(self.outer?.unit.entries().encoding());
                std::iter::from_fn(|| operations.next().ok()?)
                    .all(|operation| !matches!(operation, Operation::CallFrameCFA))
                    .then_some(())?;
                self.lower(self.outer?, expression, true).address().ok()
            }
        }
    }
}

impl Location<'_> {
    /// A register's content, or what an expression comes to.
    fn read_or_address(&self) -> Result<Expr, Missing> {
        if matches!(self.start().0, Content::Value(_)) { self.read(8) } else { self.address() }
    }
}

/// A number as one of a base type. Floating point is beyond the machine.
fn typed(holder: Die, number: Expr, base_type: gimli::UnitOffset) -> Result<Expr, Missing> {
    if base_type.0 == 0 {
        return Ok(number);
    }
    let about = holder
        .at(base_type)
        .and_then(|base| Some((DwAte(base.number(DW_AT_encoding)? as u8), base.number(DW_AT_byte_size)?)));
    match about {
        Some((
            encoding @ (DW_ATE_signed | DW_ATE_signed_char | DW_ATE_unsigned | DW_ATE_unsigned_char),
            size @ 1..=8,
        )) => Ok(number.bits(0, 8 * size, matches!(encoding, DW_ATE_signed | DW_ATE_signed_char))),
        _ => Err(Missing::OptimizedOut),
    }
}

fn binary_operator(operation: &Operation<Slice>) -> Option<u8> {
    Some(match operation {
        Operation::Plus => operator::ADD,
        Operation::Minus => operator::SUBTRACT,
        Operation::Mul => operator::MULTIPLY,
        Operation::Div => operator::DIVIDE_SIGNED,
        Operation::Mod => operator::REMAINDER,
        Operation::And => operator::AND,
        Operation::Or => operator::OR,
        Operation::Xor => operator::XOR,
        Operation::Shl => operator::SHIFT_LEFT,
        Operation::Shr => operator::SHIFT_RIGHT,
        Operation::Shra => operator::SHIFT_RIGHT_SIGNED,
        Operation::Eq => operator::EQUAL,
        Operation::Lt => operator::LESS_SIGNED,
        _ => return None,
    })
}
