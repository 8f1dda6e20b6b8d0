//! Probes that a program's own source has placed: their notes, and the assembler's operands in those.

use anyhow::{Context, Result};
use object::{Object as _, ObjectSection};
use profiler_common::fetch::operator;

use super::location::{Content, Missing};
use super::subject::Subject;
use super::types::Type;
use super::values::Object;
use crate::binary::Elf;
use crate::fetch::Expr;
use crate::perfdata::cursor::Cursor;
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
    let mut notes = Cursor::new(&bytes, false);
    let bodies = std::iter::from_fn(|| {
        let (name_size, size, kind) = (notes.u32()? as usize, notes.u32()? as usize, notes.u32()?);
        let (_name, body) =
            (notes.bytes(name_size.next_multiple_of(4))?, notes.bytes(size.next_multiple_of(4))?);
        Some((kind, Cursor::new(body, false)))
    });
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
            operands: texts.next().unwrap_or_default().split_whitespace().map(str::to_owned).collect(),
        })
    };
    bodies.filter_map(parse).collect()
}

/// A register by any of its names, such as `di`, `edi` or `r8d`, at the instruction at `address`.
pub fn register(name: &str, address: u64) -> Option<Expr> {
    const NAMES: [&str; 8] = ["ax", "dx", "cx", "bx", "si", "di", "bp", "sp"];
    let numbered =
        name.strip_prefix('r').map(|rest| rest.split_at(rest.find(['d', 'w', 'b']).unwrap_or(rest.len())));
    let position = |name: &str| NAMES.iter().position(|own| *own == name).map(|number| number as u8);
    let (number, first, width) = match name {
        "ip" | "rip" => return Some(Expr::Static(address)),
        _ if let Some((Ok(number @ 8..=15), suffix)) =
            numbered.map(|(digits, suffix)| (digits.parse::<u8>(), suffix)) =>
        {
            (
                number,
                0,
                [("", 64), ("d", 32), ("w", 16), ("b", 8)].into_iter().find(|(own, _)| *own == suffix)?.1,
            )
        }
        _ if let Some(number) = position(name).or_else(|| position(name.strip_prefix('r')?)) => {
            (number, 0, 64)
        }
        _ if let Some(rest) = name.strip_prefix('e') => (position(rest)?, 0, 32),
        _ if let Some(rest) = name.strip_suffix('h') => (position(&format!("{rest}x"))?, 8, 8),
        _ => name
            .strip_suffix('l')
            .and_then(|rest| position(rest).or_else(|| position(&format!("{rest}x"))))
            .map(|number| (number, 0, 8))?,
    };
    Some(Expr::Register(number).bits(first, width, false))
}

/// `-4@%edi`, `8@16(%rbp,%rax,8)`, `4@$7` or `8@counter(%rip)`. They count from one.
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
    let content = match place {
        _ if place.starts_with("%xmm") || place.starts_with("%st") => {
            Some(Content::Missing(Missing::InVectorRegister))
        }
        _ if place.starts_with("%fs:") => Some(Content::Missing(Missing::ThreadLocal)),
        _ if let Some(name) = place.strip_prefix('%') => register(name, 0).map(Content::Value),
        _ if let Some(constant) = place.strip_prefix('$') => sum(subject, constant).map(Content::Value),
        _ => address(subject, place).map(Content::Memory),
    };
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

fn address(subject: &Subject, text: &str) -> Option<Expr> {
    let (displacement, registers) =
        text.strip_suffix(')').map_or(Some((text, "")), |text| text.split_once('('))?;
    let mut parts = registers.split(',');
    // Beside a symbol, the instruction pointer only says how it is encoded.
    let mut next = || match parts.next().unwrap_or_default() {
        "" | "%rip" => Some(Expr::Constant(0)),
        part => part
            .strip_prefix('%')
            .map_or_else(|| parse_integer(part).map(Expr::Constant), |name| register(name, 0)),
    };
    let (base, index, scale) = (next()?, next()?, next()?);
    let scale = if scale == Expr::Constant(0) { Expr::Constant(1) } else { scale };
    Some(
        base.with(operator::ADD, index.with(operator::MULTIPLY, scale))
            .with(operator::ADD, sum(subject, displacement)?),
    )
}
