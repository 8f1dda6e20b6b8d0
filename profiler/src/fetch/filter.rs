//! `--filter`, in the kernel's syntax: `size > 4096 && (name ~ "*.so" || !(flags & 1))`.

use anyhow::{Context, Result, anyhow, bail, ensure};
use profiler_common::fetch::{FAULTS_OFFSET, Instruction, op, operator};

use crate::expr::Expr;
use crate::text::{parse_integer, printable};
use crate::tracepoint::{Field, Format, Layout, Value};

const MAX_BYTES: usize = 4096;
const MAX_NESTING: usize = 12;
const COMPARISONS: [&str; 8] = ["==", "!=", "<=", ">=", "<", ">", "&", "~"];

struct Parser<'a> {
    rest: &'a str,
    format: &'a Format,
    /// Where the texts without quotation marks start and end, counted from the filter's end.
    bare_edges: Vec<usize>,
}

/// Gives one or zero, and the filter with each text in quotation marks, as the kernel needs it.
pub fn parse(text: &str, format: &Format) -> Result<(Expr, String)> {
    ensure!(text.len() <= MAX_BYTES, "it is longer than {MAX_BYTES} bytes");
    let mut parser = Parser { rest: text, format, bare_edges: Vec::new() };
    let condition = parser.any(0)?;
    ensure!(parser.rest.trim().is_empty(), "unexpected '{}'", printable(parser.rest.trim().as_bytes()));
    ensure!(condition.fits(), "it is nested too deeply");
    let mut quoted = text.to_owned();
    parser.bare_edges.iter().rev().for_each(|edge| quoted.insert(text.len() - edge, '"'));
    Ok((condition, quoted))
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn until(&mut self, ends: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest.trim_start();
        let (word, rest) = rest.split_at(rest.find(ends).unwrap_or(rest.len()));
        self.rest = rest;
        word
    }

    fn any(&mut self, depth: usize) -> Result<Expr> {
        let mut any = Expr::Constant(0);
        loop {
            let mut all = self.one(depth)?;
            while self.eat("&&") {
                all = all.with(operator::AND, self.one(depth)?);
            }
            any = any.with(operator::OR, all);
            if !self.eat("||") {
                return Ok(any);
            }
        }
    }

    fn one(&mut self, depth: usize) -> Result<Expr> {
        ensure!(depth < MAX_NESTING, "it is nested too deeply");
        if self.eat("!") {
            return Ok(self.one(depth + 1)?.equals_zero());
        }
        if self.eat("(") {
            let inner = self.any(depth + 1)?;
            ensure!(self.eat(")"), "a ')' is missing");
            return Ok(inner);
        }
        let name = self.until(|c| !c.is_alphanumeric() && c != '_');
        let comparison = COMPARISONS.into_iter().find(|comparison| self.eat(comparison));
        let comparison =
            comparison.with_context(|| format!("expected a field, and one of {}", COMPARISONS.join(" ")))?;
        let is_bare = !self.rest.trim_start().starts_with(['"', '\'']);
        let value = self.value()?;
        let verdict = self.compare_named(name, comparison, value)?;
        if is_bare && verdict.has(|part| matches!(part, Expr::Matches(..))) {
            self.bare_edges.extend([self.rest.len() + value.len(), self.rest.len()]);
        }
        Ok(verdict)
    }

    fn compare_named(&self, name: &str, comparison: &str, value: &str) -> Result<Expr> {
        // perf's users know `name:string` by both names.
        match (self.format.field(name).or_else(|| self.format.field(&format!("{name}_string"))), name) {
            (_, "common_pid") => compare(Expr::ThreadId, true, comparison, number(value)?),
            (Some(field), _) if !field.is_common() => self.compare_field(field, comparison, value),
            (_, "comm" | "COMM" | "common_comm") => compare_text(Expr::ThreadName, comparison, value),
            (_, "cpu" | "CPU" | "common_cpu") => compare(Expr::Cpu, true, comparison, number(value)?),
            _ => {
                let own = self
                    .format
                    .fields
                    .iter()
                    .filter(|field| !field.is_common() && !field.name.starts_with("__"));
                let own: String = own.map(|field| format!("{}, ", field.name)).collect();
                bail!("there is no field '{name}': there are {own}common_pid, comm and cpu")
            }
        }
    }

    fn value(&mut self) -> Result<&'a str> {
        let Some(quote) = ["\"", "'"].into_iter().find(|quote| self.eat(quote)) else {
            return Ok(self.until(|c| c.is_whitespace() || "&|)".contains(c)));
        };
        let (text, rest) = self.rest.split_once(quote).context("a quotation mark is missing")?;
        self.rest = rest;
        Ok(text)
    }

    /// A value that is missing passes no comparison.
    fn compare_field(&self, field: &Field, comparison: &str, value: &str) -> Result<Expr> {
        let own = |size: usize| Expr::Field { offset: field.offset as u16, size: size as u8 };
        let verdict = match field.layout {
            _ if field.type_name == Value::OPTIMIZED_OUT_TYPE => Expr::Constant(0),
            Layout::Scalar if !field.is_float() => {
                let value = self.format.number_named(field, value).map_or_else(|| number(value), Ok)?;
                compare(
                    own(field.size).bits(0, 8 * field.size as u64, field.is_signed),
                    field.is_signed,
                    comparison,
                    value,
                )?
            }
            Layout::Array(_) if field.is_text => {
                compare_text(Expr::Constant((field.size << 16 | field.offset) as u64), comparison, value)?
            }
            Layout::Dynamic { is_relative } if field.is_text => compare_text(
                own(4).plus(if is_relative { field.offset as u64 + 4 } else { 0 }),
                comparison,
                value,
            )?,
            _ => bail!("{} is neither a whole number nor a text", field.name),
        };
        let faults = Expr::Field { offset: FAULTS_OFFSET as u16, size: 4 };
        Ok(match field.fault_bit {
            Some(bit) => verdict.with(operator::AND, faults.bits(bit.into(), 1, false).equals_zero()),
            None => verdict,
        })
    }
}

fn number(text: &str) -> Result<u64> {
    parse_integer(text).ok_or_else(|| anyhow!("'{}' is not a number", printable(text.as_bytes())))
}

fn compare(left: Expr, is_signed: bool, comparison: &str, right: u64) -> Result<Expr> {
    let (less, right) =
        (if is_signed { operator::LESS_SIGNED } else { operator::LESS }, Expr::Constant(right));
    Ok(match comparison {
        "==" => left.with(operator::EQUAL, right),
        "!=" => left.with(operator::EQUAL, right).equals_zero(),
        "<" => left.with(less, right),
        ">=" => left.with(less, right).equals_zero(),
        ">" => right.with(less, left),
        "<=" => right.with(less, left).equals_zero(),
        "&" => left.with(operator::AND, right).equals_zero().equals_zero(),
        _ => bail!("~ is for texts"),
    })
}

fn compare_text(place: Expr, comparison: &str, text: &str) -> Result<Expr> {
    ensure!(matches!(comparison, "==" | "!=" | "~"), "texts are compared with ==, != and ~");
    let range =
        |low: u8, high: u8| Instruction { op: op::MATCH_BYTE, size: low, offset: high.into(), value: 0 };
    let (mut rest, mut pattern) = (text.as_bytes(), Vec::new());
    while let Some(&byte) = rest.split_off_first() {
        pattern.push(match (byte, rest) {
            _ if comparison != "~" => range(byte, byte),
            (b'*', _) => Instruction { op: op::MATCH_ANY_TEXT, ..Instruction::default() },
            (b'?', _) => range(1, u8::MAX),
            (b'[', [low, b'-', high, b']', after @ ..]) => {
                rest = after;
                range(*low, *high)
            }
            (b'[', _) => bail!("a set must be one range, such as [0-9]"),
            _ => range(byte, byte),
        });
    }
    let verdict = Expr::Matches(Box::new(place), pattern);
    Ok(if comparison == "!=" { verdict.equals_zero() } else { verdict })
}
