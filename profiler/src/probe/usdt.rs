//! Probes that a program's own source has placed: their notes, and the assembler's operands in those.

use anyhow::{Context, Result};
use object::{Object as _, ObjectSection};
use profiler_common::fetch::operator;

use super::location::{Content, Missing};
use super::object::Object;
use super::subject::Subject;
use super::types::Type;
use crate::binary::Elf;
use crate::cpu::{Operand, native};
use crate::cursor::Cursor;
use crate::expr::Expr;
use crate::text::{parse_integer, printable};

const NT_STAPSDT: u32 = 3;

pub struct StaticProbe {
    pub provider: String,
    pub name: String,
    pub address: u64,
    /// The program skips the probe unless this counter is above zero.
    pub semaphore: Option<u64>,
    pub operands: Vec<String>,
}

impl StaticProbe {
    pub fn group(&self) -> String {
        format!("sdt_{}", self.provider)
    }
}

pub fn all(elf: &Elf) -> Vec<StaticProbe> {
    let bytes = elf.section(".note.stapsdt").unwrap_or_default();
    let base = elf.object().and_then(|object| Some(object.section_by_name(".stapsdt.base")?.address()));
    let bodies = Cursor::new(&bytes, false).notes().map(|(kind, _, body)| (kind, Cursor::new(body, false)));
    let parse = |(kind, mut body): (u32, Cursor)| {
        let (address, linked_base, semaphore) = (body.u64()?, body.u64()?, body.u64()?);
        // Prelinking moves the code, and not the notes.
        let shift = base.map_or(0, |base| base.wrapping_sub(linked_base));
        let mut texts = body.rest.split(|&byte| byte == 0).map(|text| printable(text).into_owned());
        (kind == NT_STAPSDT).then_some(StaticProbe {
            provider: texts.next()?,
            name: texts.next()?,
            address: address.wrapping_add(shift),
            semaphore: (semaphore != 0).then(|| semaphore.wrapping_add(shift)),
            operands: split_operands(&texts.next().unwrap_or_default()),
        })
    };
    bodies.filter_map(parse).collect()
}

/// Spaces part them, except in the brackets of an arm64 address.
fn split_operands(text: &str) -> Vec<String> {
    let mut operands: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match operands.last_mut().filter(|last| last.contains('[') && !last.contains(']')) {
            Some(open) => *open += word,
            None => operands.push(word.to_owned()),
        }
    }
    operands
}

/// Each is a size, an `@` and a place, as in `-4@%edi` or `8@[sp, 16]`. They count from one.
pub fn operand<'a>(subject: &Subject, operands: &[String], number: usize) -> Result<Object<'a>> {
    let text = number.checked_sub(1).and_then(|index| operands.get(index));
    let text = text.with_context(|| {
        format!("there is no arg{number}: it has {}", crate::text::count(operands.len() as u64, "argument"))
    })?;
    let (size, place) = text.split_once('@').unwrap_or(("8", text));
    let bytes = size.trim_matches(['-', 'f']).parse().unwrap_or(8);
    let kind = if size.ends_with('f') {
        Type::Float(bytes)
    } else {
        Type::Integer { size: bytes, is_signed: size.starts_with('-'), is_char: false }
    };
    let content = native::operand(place, &|text| sum(subject, text)).map(|operand| match operand {
        Operand::Value(value) => Content::Value(value),
        Operand::Memory(address) => Content::Memory(address),
        Operand::InVectorRegister => Content::Missing(Missing::InVectorRegister),
        Operand::ThreadLocal => Content::Missing(Missing::ThreadLocal),
    });
    Ok(Object::new(content.unwrap_or(Content::Missing(Missing::OptimizedOut)), Some(kind)))
}

/// Of numbers and symbols.
fn sum(subject: &Subject, text: &str) -> Option<Expr> {
    let text = text.replace('-', "+-");
    let term = |term: &str| {
        parse_integer(term).map(Expr::Constant).or_else(|| subject.address_of(term).map(Expr::Static))
    };
    text.split('+')
        .filter(|term| !term.is_empty())
        .try_fold(Expr::Constant(0), |sum, text| Some(term(text)?.with(operator::ADD, sum)))
}
