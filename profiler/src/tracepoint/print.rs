//! A format's `print fmt`: the kernel's `printf`, with its extensions for pointers.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::expression::{Expression, Names, Operand, Parser};
use super::format::{Field, Format, narrow};
use crate::text::until_nul;

const MAX_WIDTH: u64 = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct PrintFormat {
    /// Each conversion after the text before it.
    conversions: Vec<(Vec<u8>, Conversion)>,
    end: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq)]
struct Conversion {
    flags: Vec<u8>,
    width: Option<Expression>,
    precision: Option<Expression>,
    /// Of a number, in bytes.
    size: usize,
    /// Its letter and, after a `p`, the kernel's.
    kind: Vec<u8>,
    argument: Expression,
}

/// How a format prints one of its numbers.
#[derive(Clone, Debug, PartialEq)]
pub enum Notation {
    Decimal,
    Hex,
    Names(Names),
}

fn take_while<'a>(rest: &mut &'a [u8], accepts: impl Fn(&u8) -> bool) -> &'a [u8] {
    let (taken, after) = rest.split_at(rest.iter().take_while(|byte| accepts(byte)).count());
    *rest = after;
    taken
}

impl PrintFormat {
    pub fn parse(text: &str, fields: &[Field]) -> Option<Self> {
        let text = text.replace("(REC)->", "REC->");
        let mut parser = Parser::new(&text, fields);
        let template = parser.string()?;
        let mut argument = || parser.eat(",").and_then(|()| parser.expression());
        let (mut rest, mut conversions, mut literal) = (&template[..], Vec::new(), Vec::new());
        while let Some(&byte) = rest.split_off_first() {
            if byte != b'%' || rest.strip_prefix(b"%").map(|after| rest = after).is_some() {
                literal.push(byte);
                continue;
            }
            let flags = take_while(&mut rest, |byte| b"-+ #0".contains(byte)).to_vec();
            let mut amount =
                |rest: &mut &[u8]| match take_while(rest, |byte| byte.is_ascii_digit() || *byte == b'*') {
                    b"*" => argument(),
                    digits => str::from_utf8(digits).ok()?.parse().ok().map(Expression::Number),
                };
            let width = amount(&mut rest);
            let precision =
                rest.strip_prefix(b".").map(|after| rest = after).and_then(|()| amount(&mut rest));
            let size = match take_while(&mut rest, |byte| b"hlLzZt".contains(byte)) {
                b"" => 4,
                b"h" => 2,
                b"hh" => 1,
                _ => 8,
            };
            let mut kind = vec![*rest.split_off_first()?];
            if kind == b"p" {
                kind.extend(take_while(&mut rest, u8::is_ascii_alphanumeric));
            }
            let conversion = Conversion { flags, width, precision, size, kind, argument: argument()? };
            conversions.push((std::mem::take(&mut literal), conversion));
        }
        Some(Self { conversions, end: literal })
    }

    pub fn notation_of(&self, field: usize) -> Notation {
        fn find(argument: &Expression, kind: u8, field: usize) -> Option<Notation> {
            match argument {
                Expression::Field(own) if *own == field && b"xXp".contains(&kind) => Some(Notation::Hex),
                Expression::Named(inner, names) if **inner == Expression::Field(field) => {
                    Some(Notation::Names(names.clone()))
                }
                Expression::Choice(parts) => parts[1..].iter().find_map(|part| find(part, kind, field)),
                _ => None,
            }
        }
        let mut all = self.conversions.iter().map(|(_, conversion)| conversion);
        all.find_map(|conversion| find(&conversion.argument, conversion.kind[0], field))
            .unwrap_or(Notation::Decimal)
    }

    pub fn write(
        &self,
        format: &Format,
        raw: &[u8],
        symbol: &dyn Fn(u64) -> Option<String>,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        for (literal, conversion) in &self.conversions {
            out.extend_from_slice(literal);
            conversion.write(format, raw, symbol, out)?;
        }
        out.extend_from_slice(&self.end);
        Some(())
    }
}

impl Conversion {
    fn write(
        &self,
        format: &Format,
        raw: &[u8],
        symbol: &dyn Fn(u64) -> Option<String>,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        let amount =
            |amount: &Option<Expression>| Some(amount.as_ref()?.number(format, raw)?.min(MAX_WIDTH) as usize);
        let (width, precision, start) =
            (amount(&self.width).unwrap_or(0), amount(&self.precision), out.len());
        let float = match self.argument {
            Expression::Field(index) => Some(&format.fields[index]).filter(|field| field.is_float()),
            _ => None,
        };
        match (self.argument.evaluate(format, raw)?, &self.kind[..], float) {
            (Operand::Number(bits), _, Some(field)) if precision != Some(0) => {
                out.extend(format!("{:?}", field.float(bits)).bytes())
            }
            (Operand::Bytes(bytes), b"s", _) => {
                let text = if matches!(self.argument, Expression::Field(index) if format.fields[index].is_text)
                {
                    &bytes
                } else {
                    until_nul(&bytes)
                };
                out.extend(text.iter().take(precision.unwrap_or(usize::MAX)));
            }
            (Operand::Bytes(bytes), [b'p', kind @ ..], _) => {
                out.extend(network_address(kind, &bytes)?.bytes())
            }
            (Operand::Bytes(_), ..) => return None,
            (Operand::Number(character), b"c", _) => out.push(character as u8),
            (Operand::Number(address), [b'p', kind @ (b'S' | b's' | b'F' | b'f' | b'B'), ..], _) => {
                let name = symbol(address).unwrap_or_else(|| format!("{address:#x}"));
                out.extend(name.bytes().take_while(|&byte| kind.is_ascii_uppercase() || byte != b'+'));
            }
            (Operand::Number(0), [b'p', ..], _) => out.extend(b"(nil)"),
            (Operand::Number(address), [b'p' | b's', ..], _) => out.extend(format!("{address:#x}").bytes()),
            (Operand::Number(number), ..) => self.write_number(number, width, precision, out)?,
        }
        let padding = std::iter::repeat_n(b' ', width.saturating_sub(out.len() - start));
        let place = if self.flags.contains(&b'-') { out.len() } else { start };
        out.splice(place..place, padding);
        Some(())
    }

    fn write_number(
        &self,
        number: u64,
        width: usize,
        precision: Option<usize>,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        let has = |flag| self.flags.contains(&flag);
        let (signed, unsigned) =
            (narrow(number, self.size, true).cast_signed(), narrow(number, self.size, false));
        let alternate = |prefix| if has(b'#') && unsigned != 0 { prefix } else { "" };
        let (prefix, digits) = match self.kind[0] {
            _ if unsigned == 0 && precision == Some(0) => ("", String::new()),
            b'd' | b'i' => (
                if signed < 0 {
                    "-"
                } else if has(b'+') {
                    "+"
                } else {
                    ""
                },
                signed.unsigned_abs().to_string(),
            ),
            b'u' => ("", unsigned.to_string()),
            b'x' => (alternate("0x"), format!("{unsigned:x}")),
            b'X' => (alternate("0X"), format!("{unsigned:X}")),
            b'o' => (alternate("0"), format!("{unsigned:o}")),
            _ => return None,
        };
        let least =
            precision.unwrap_or(if has(b'0') && !has(b'-') { width.saturating_sub(prefix.len()) } else { 0 });
        out.extend(
            prefix
                .bytes()
                .chain(std::iter::repeat_n(b'0', least.saturating_sub(digits.len())))
                .chain(digits.bytes()),
        );
        Some(())
    }
}

fn network_address(kind: &[u8], bytes: &[u8]) -> Option<String> {
    let (four, sixteen) = (
        |bytes: &[u8]| bytes.first_chunk().copied().map(Ipv4Addr::from),
        |bytes: &[u8]| bytes.first_chunk::<16>().copied().map(Ipv6Addr::from),
    );
    Some(match kind {
        b"I4" => four(bytes)?.to_string(),
        [b'I', b'6', ..] => sixteen(bytes)?.to_string(),
        // A `sockaddr`, whose family is in one of its first two bytes.
        [b'I', b'S', more @ ..] => {
            let port = u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?);
            match (i32::from(bytes[0] | bytes[1]), more.contains(&b'p')) {
                (libc::AF_INET, true) => format!("{}:{port}", four(&bytes[4..])?),
                (libc::AF_INET, false) => four(&bytes[4..])?.to_string(),
                (libc::AF_INET6, true) => format!("[{}]:{port}", sixteen(bytes.get(8..)?)?),
                (libc::AF_INET6, false) => sixteen(bytes.get(8..)?)?.to_string(),
                _ => return None,
            }
        }
        b"M" => bytes.get(..6)?.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":"),
        _ => return None,
    })
}
