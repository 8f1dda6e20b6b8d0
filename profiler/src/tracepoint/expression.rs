//! The part of C in which a format gives the arguments of its `printf`.

use std::borrow::Cow;

use super::format::{Field, Format, Layout, narrow, number_in};
use crate::text::parse_integer;

/// A damaged or hostile file must not overflow the stack.
const MAX_DEPTH: usize = 200;
/// By precedence, and longer ones first.
const OPERATORS: [(&str, u8); 18] = [
    ("||", 1),
    ("&&", 2),
    ("==", 6),
    ("!=", 6),
    ("<<", 8),
    (">>", 8),
    ("<=", 7),
    (">=", 7),
    ("|", 3),
    ("^", 4),
    ("&", 5),
    ("<", 7),
    (">", 7),
    ("+", 9),
    ("-", 9),
    ("*", 10),
    ("/", 10),
    ("%", 10),
];

#[derive(Clone, Debug, PartialEq)]
pub enum Expression {
    Number(u64),
    Text(Vec<u8>),
    /// By its index.
    Field(usize),
    Length(usize),
    Element(usize, Box<Self>),
    /// To a size, with or without a sign.
    Cast(usize, bool, Box<Self>),
    Binary(&'static str, Box<[Self; 2]>),
    Choice(Box<[Self; 3]>),
    Named(Box<Self>, Names),
    /// Bytes, their count, and what to put between them.
    Hex(Box<[Self; 2]>, &'static str),
    /// Bytes, a count of elements, and their size.
    Array(Box<[Self; 3]>),
}

/// The names of a number's values or, with a separator, of its bits.
#[derive(Clone, Debug, PartialEq)]
pub struct Names {
    pub separator: Option<String>,
    pub names: Vec<(u64, String)>,
}

pub enum Operand<'a> {
    Number(u64),
    Bytes(Cow<'a, [u8]>),
}

impl Names {
    pub fn name_of(&self, number: u64) -> Option<String> {
        let Some(separator) = self.separator.as_ref().filter(|_| number != 0) else {
            return self.names.iter().find(|(value, _)| *value == number).map(|(_, name)| name.clone());
        };
        let mut rest = number;
        let mut takes = |bits: u64| (bits != 0 && rest & bits == bits).then(|| rest &= !bits).is_some();
        let mut parts: Vec<_> =
            self.names.iter().filter(|(bits, _)| takes(*bits)).map(|(_, name)| name.clone()).collect();
        parts.extend((rest != 0).then(|| format!("{rest:#x}")));
        Some(parts.join(separator))
    }
}

pub struct Parser<'a> {
    pub rest: &'a str,
    fields: &'a [Field],
    depth: usize,
}

impl<'a> Parser<'a> {
    pub fn new(rest: &'a str, fields: &'a [Field]) -> Self {
        Self { rest, fields, depth: 0 }
    }

    pub fn eat(&mut self, token: &str) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(token)?;
        Some(())
    }

    fn word(&mut self) -> &'a str {
        let rest = self.rest.trim_start();
        let (word, rest) =
            rest.split_at(rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len()));
        self.rest = rest;
        word
    }

    /// Neighbours are joined, as in C.
    pub fn string(&mut self) -> Option<Vec<u8>> {
        self.eat("\"")?;
        let (mut text, mut bytes) = (Vec::new(), self.rest.bytes());
        loop {
            text.push(match bytes.next()? {
                b'"' => break,
                b'\\' => match bytes.next()? {
                    b'n' => b'\n',
                    b't' => b'\t',
                    other => other,
                },
                other => other,
            });
        }
        self.rest = &self.rest[self.rest.len() - bytes.len()..];
        text.extend(self.nested(Self::string).unwrap_or_default());
        Some(text)
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let depth = self.depth;
        self.depth = Some(depth + 1).filter(|&depth| depth < MAX_DEPTH)?;
        let result = parse(self);
        self.depth = depth;
        result
    }

    pub fn expression(&mut self) -> Option<Expression> {
        self.nested(|parser| {
            let condition = parser.binary(0)?;
            if parser.eat("?").is_none() {
                return Some(condition);
            }
            Some(Expression::Choice(Box::new([condition, parser.expression()?, parser.after(":")?])))
        })
    }

    fn after(&mut self, token: &str) -> Option<Expression> {
        self.eat(token)?;
        self.expression()
    }

    fn binary(&mut self, lowest: u8) -> Option<Expression> {
        let mut left = self.nested(Self::unary)?;
        while let Some(&(operator, precedence)) = OPERATORS
            .iter()
            .find(|(operator, _)| self.rest.trim_start().starts_with(operator))
            .filter(|found| found.1 > lowest)
        {
            self.eat(operator)?;
            left = Expression::binary(operator, left, self.binary(precedence)?);
            // Constants fold, and the rest nests.
            self.depth += usize::from(!matches!(left, Expression::Number(_)));
        }
        Some(left)
    }

    fn unary(&mut self) -> Option<Expression> {
        for (sign, operator, left) in [("-", "-", 0), ("+", "+", 0), ("~", "^", u64::MAX), ("!", "==", 0)] {
            if self.eat(sign).is_some() {
                return Some(Expression::binary(
                    operator,
                    Expression::Number(left),
                    self.nested(Self::unary)?,
                ));
            }
        }
        if self.eat("(").is_some() {
            if let Some((size, is_signed)) = self.cast() {
                return Some(match self.nested(Self::unary)? {
                    Expression::Number(number) => Expression::Number(narrow(number, size, is_signed)),
                    inner if size == 8 => inner,
                    inner => Expression::Cast(size, is_signed, Box::new(inner)),
                });
            }
            let inner = self.expression()?;
            return self.eat(")").map(|()| inner);
        }
        if self.rest.trim_start().starts_with('"') {
            return self.string().map(Expression::Text);
        }
        if let [b'\'', character, b'\'', ..] = self.rest.trim_start().as_bytes() {
            self.rest = &self.rest.trim_start()[3..];
            return Some(Expression::Number((*character).into()));
        }
        match self.word() {
            "REC" => self.field(),
            "true" => Some(Expression::Number(1)),
            "false" => Some(Expression::Number(0)),
            word if word.starts_with(|c: char| c.is_ascii_digit()) => {
                parse_integer(word.trim_end_matches(['u', 'U', 'l', 'L'])).map(Expression::Number)
            }
            function => {
                self.eat("(")?;
                let call = self.call(function)?;
                self.eat(")").map(|()| call)
            }
        }
    }

    /// Takes the rest of `(unsigned long)`, if it is a type and an operand follows.
    fn cast(&mut self) -> Option<(usize, bool)> {
        let (name, rest) = self.rest.split_once(')')?;
        let is_type = name.trim_start().starts_with(|c: char| c.is_ascii_lowercase() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || " _*".contains(c))
            && rest.trim_start().starts_with(|c: char| c.is_ascii_alphanumeric() || "(_~!-\"".contains(c));
        is_type.then(|| self.rest = rest)?;
        Some(size_and_sign(name))
    }

    fn field_index(&mut self) -> Option<usize> {
        let name = self.word();
        self.fields.iter().position(|field| field.name == name)
    }

    fn field(&mut self) -> Option<Expression> {
        self.eat("->")?;
        let field = self.field_index()?;
        if self.eat("[").is_none() {
            return Some(Expression::Field(field));
        }
        let index = self.expression()?;
        self.eat("]").map(|()| Expression::Element(field, Box::new(index)))
    }

    fn call(&mut self, function: &str) -> Option<Expression> {
        Some(match function.replace("_rel_", "_").trim_end_matches("_u64") {
            "__get_str" | "__get_dynamic_array" => Expression::Field(self.field_index()?),
            "__get_dynamic_array_len" => Expression::Length(self.field_index()?),
            "__print_symbolic" => Expression::Named(Box::new(self.expression()?), self.names(None)?),
            "__print_flags" => {
                let number = Box::new(self.expression()?);
                let separator = self.eat(",").and_then(|()| String::from_utf8(self.string()?).ok())?;
                Expression::Named(number, self.names(Some(separator))?)
            }
            "__print_hex" => Expression::Hex(Box::new([self.expression()?, self.after(",")?]), " "),
            "__print_hex_str" => Expression::Hex(Box::new([self.expression()?, self.after(",")?]), ""),
            "__print_array" => {
                Expression::Array(Box::new([self.expression()?, self.after(",")?, self.after(",")?]))
            }
            "sizeof" => {
                let (name, _) = self.rest.split_once(')').filter(|(name, _)| !name.contains("struct"))?;
                self.rest = &self.rest[name.len()..];
                Expression::Number(size_and_sign(name).0 as u64)
            }
            _ => return None,
        })
    }

    /// `, { 1, "A" }, { 2, "B" }`. An entry that names a constant of the kernel, or ends the list, is left out.
    fn names(&mut self, separator: Option<String>) -> Option<Names> {
        let mut names = Vec::new();
        while self.eat(",").is_some() && self.eat("{").is_some() {
            let (entry, rest) = self.rest.split_once('}')?;
            let mut entry = Parser { rest: entry, ..*self };
            if let (Some(Expression::Number(value)), Some(Expression::Text(name))) =
                (entry.expression(), entry.after(","))
            {
                names.push((value, String::from_utf8_lossy(&name).into_owned()));
            }
            self.rest = rest;
        }
        Some(Names { separator, names })
    }
}

fn size_and_sign(type_name: &str) -> (usize, bool) {
    let has = |words: &[&str]| type_name.split(' ').any(|word| words.contains(&word.trim_start_matches('_')));
    let size = match () {
        () if type_name.contains('*') || has(&["long"]) => 8,
        () if has(&["char", "u8", "s8", "bool"]) => 1,
        () if has(&["short", "u16", "s16"]) => 2,
        () if has(&["int", "u32", "s32", "unsigned"]) => 4,
        () => 8,
    };
    (size, !has(&["unsigned", "u8", "u16", "u32", "bool"]))
}

fn apply(operator: &str, left: u64, right: u64) -> Option<u64> {
    let order = left.cast_signed().cmp(&right.cast_signed());
    Some(match operator {
        "||" => (left != 0 || right != 0).into(),
        "&&" => (left != 0 && right != 0).into(),
        "==" => order.is_eq().into(),
        "!=" => order.is_ne().into(),
        "<" => order.is_lt().into(),
        "<=" => order.is_le().into(),
        ">" => order.is_gt().into(),
        ">=" => order.is_ge().into(),
        "<<" => left.unbounded_shl(right as u32),
        ">>" => left.unbounded_shr(right as u32),
        "|" => left | right,
        "^" => left ^ right,
        "&" => left & right,
        "+" => left.wrapping_add(right),
        "-" => left.wrapping_sub(right),
        "*" => left.wrapping_mul(right),
        "/" => left.checked_div(right)?,
        _ => left.checked_rem(right)?,
    })
}

impl Expression {
    fn binary(operator: &'static str, left: Self, right: Self) -> Self {
        match (&left, &right) {
            (&Self::Number(left), &Self::Number(right)) => apply(operator, left, right).map(Self::Number),
            _ => None,
        }
        .unwrap_or_else(|| Self::Binary(operator, Box::new([left, right])))
    }

    /// `None` if the record is too short, or an operand of the wrong kind.
    pub fn evaluate<'a>(&'a self, format: &Format, raw: &'a [u8]) -> Option<Operand<'a>> {
        let number = |inner: &Self| inner.number(format, raw);
        let text = |text: String| Operand::Bytes(text.into_bytes().into());
        let swapped = format.swapped;
        Some(match self {
            Self::Number(number) => Operand::Number(*number),
            Self::Text(text) => Operand::Bytes(text.into()),
            Self::Field(index) => match &format.fields[*index] {
                field @ Field { layout: Layout::Scalar, .. } => Operand::Number(field.number(raw, swapped)?),
                field if field.is_text => Operand::Bytes(field.text(raw, swapped)?.into()),
                field => Operand::Bytes(field.bytes(raw, swapped)?.into()),
            },
            Self::Length(index) => Operand::Number(format.fields[*index].bytes(raw, swapped)?.len() as u64),
            Self::Element(index, position) => {
                let field = &format.fields[*index];
                let size = if let Layout::Array(size) = field.layout { size } else { 1 };
                let element = field.bytes(raw, swapped)?.chunks_exact(size).nth(number(position)? as usize)?;
                Operand::Number(number_in(element, field.is_signed, swapped)?)
            }
            Self::Cast(size, is_signed, inner) => Operand::Number(narrow(number(inner)?, *size, *is_signed)),
            Self::Binary(operator, sides) => {
                Operand::Number(apply(operator, number(&sides[0])?, number(&sides[1])?)?)
            }
            Self::Choice(parts) => {
                return parts[if number(&parts[0])? != 0 { 1 } else { 2 }].evaluate(format, raw);
            }
            Self::Named(inner, names) => {
                let number = number(inner)?;
                let unnamed =
                    || if names.separator.is_some() { String::new() } else { format!("{number:#x}") };
                text(names.name_of(number).unwrap_or_else(unnamed))
            }
            Self::Hex(parts, separator) => {
                let bytes = parts[0].bytes(format, raw)?;
                let digits = bytes.iter().take(number(&parts[1])? as usize).map(|byte| format!("{byte:02x}"));
                text(digits.collect::<Vec<_>>().join(separator))
            }
            Self::Array(parts) => {
                let bytes = parts[0].bytes(format, raw)?;
                let elements = bytes
                    .chunks_exact((number(&parts[2])? as usize).max(1))
                    .take(number(&parts[1])? as usize);
                let numbers = elements.map(|bytes| Some(format!("{:#x}", number_in(bytes, false, swapped)?)));
                text(format!("{{{}}}", numbers.collect::<Option<Vec<_>>>()?.join(",")))
            }
        })
    }

    pub fn number(&self, format: &Format, raw: &[u8]) -> Option<u64> {
        if let Operand::Number(number) = self.evaluate(format, raw)? { Some(number) } else { None }
    }

    fn bytes<'a>(&'a self, format: &Format, raw: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        if let Operand::Bytes(bytes) = self.evaluate(format, raw)? { Some(bytes) } else { None }
    }
}
