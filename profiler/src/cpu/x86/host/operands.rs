//! Registers and operands, as the assembler writes them.

use profiler_common::fetch::operator;

use crate::cpu::Operand;
use crate::expr::Expr;
use crate::text::parse_integer;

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

/// `%edi`, `16(%rbp,%rax,8)`, `$7` or `counter(%rip)`. `sum` reads numbers and symbols.
pub fn operand(text: &str, sum: &dyn Fn(&str) -> Option<Expr>) -> Option<Operand> {
    match text {
        _ if text.starts_with("%xmm") || text.starts_with("%st") => Some(Operand::InVectorRegister),
        _ if text.starts_with("%fs:") => Some(Operand::ThreadLocal),
        _ if let Some(name) = text.strip_prefix('%') => register(name, 0).map(Operand::Value),
        _ if let Some(constant) = text.strip_prefix('$') => sum(constant).map(Operand::Value),
        _ => address(text, sum).map(Operand::Memory),
    }
}

fn address(text: &str, sum: &dyn Fn(&str) -> Option<Expr>) -> Option<Expr> {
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
            .with(operator::ADD, sum(displacement)?),
    )
}
