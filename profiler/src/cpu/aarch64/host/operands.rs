//! Registers and operands, as the assembler writes them.

use profiler_common::cpu::aarch64::register::{FP, LR, SP};
use profiler_common::fetch::operator;

use crate::cpu::Operand;
use crate::expr::Expr;
use crate::text::parse_integer;

/// A register by any of its names, such as `x0`, `w0` or `lr`, at the instruction at `address`.
pub fn register(name: &str, address: u64) -> Option<Expr> {
    let numbered = |letter| name.strip_prefix(letter)?.parse().ok().filter(|&number| number <= LR);
    Some(match name {
        "pc" | "ip" => Expr::Static(address),
        "sp" => Expr::Register(SP),
        "fp" => Expr::Register(FP),
        "lr" => Expr::Register(LR),
        "xzr" | "wzr" => Expr::Constant(0),
        _ if let Some(number) = numbered('w') => Expr::Register(number).bits(0, 32, false),
        _ => Expr::Register(numbered('x')?),
    })
}

/// `x0`, `[sp,16]`, `[x1,x2]` or `7`. `sum` reads numbers and symbols.
pub fn operand(text: &str, sum: &dyn Fn(&str) -> Option<Expr>) -> Option<Operand> {
    let value = |text: &str| register(text, 0).or_else(|| sum(text.trim_start_matches('#')));
    let is_vector =
        text.strip_prefix(['v', 'q', 'd', 's', 'h']).is_some_and(|rest| parse_integer(rest).is_some());
    match text.strip_prefix('[') {
        None if is_vector => Some(Operand::InVectorRegister),
        None => value(text).map(Operand::Value),
        Some(rest) => {
            let mut parts = rest.strip_suffix(']')?.split(',');
            let address =
                parts.try_fold(Expr::Constant(0), |sum, part| Some(value(part)?.with(operator::ADD, sum)));
            address.map(Operand::Memory)
        }
    }
}
