//! An event's `format` file: parsed once, it says where each field of a record lies.

use std::fmt;

use super::expression::Names;
use super::print::{Notation, PrintFormat};
use crate::cursor::Cursor;
use crate::text::{printable, until_nul};

/// In prof's own formats: a bit for each field after this one that could not be read.
pub const FAULTS_FIELD: &str = "__faults";
pub const IP_FIELD: &str = "__probe_ip";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Scalar,
    /// Elements of this size, which fill the field.
    Array(usize),
    /// The field has a length in its high half, and an offset in its low half: from the record's start,
    /// or else from the field's end.
    Dynamic {
        is_relative: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    /// In C, without the bounds of an array.
    pub type_name: String,
    pub offset: usize,
    pub size: usize,
    pub is_signed: bool,
    pub layout: Layout,
    pub is_text: bool,
    pub fault_bit: Option<u8>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Format {
    pub system: String,
    pub name: String,
    pub id: u64,
    /// With the common ones.
    pub fields: Vec<Field>,
    /// The file itself.
    pub text: String,
    /// Whether its records are in the byte order opposite to this machine's.
    pub swapped: bool,
    /// `None` if it is beyond our part of C.
    print: Option<PrintFormat>,
    /// By field.
    notations: Vec<Notation>,
}

/// A field of one record.
#[derive(Debug, PartialEq)]
pub enum Value<'a> {
    Signed(i64),
    Unsigned(u64),
    Hex(u64),
    Float(f64),
    /// What the format calls this number.
    Name(String),
    Text(&'a [u8]),
    List(Vec<Value<'a>>),
    /// Its memory could not be read.
    Fault,
    OptimizedOut,
}

impl Field {
    /// `field:char comm[16]; offset:8; size:16; signed:0;`
    fn parse(line: &str) -> Option<Self> {
        let mut parts = line.trim().strip_prefix("field:")?.split(';');
        let declaration = parts.next()?.trim();
        let mut number =
            |key: &str| parts.next()?.trim().strip_prefix(key)?.parse::<u16>().ok().map(usize::from);
        let (offset, size, is_signed) = (number("offset:")?, number("size:")?, number("signed:") == Some(1));
        let bounds = declaration.strip_suffix(']').and_then(|rest| rest.rsplit_once('['));
        let declaration = bounds.map_or(declaration, |(declaration, _)| declaration);
        let (type_name, name) = declaration.split_at(declaration.rfind([' ', '*'])? + 1);
        let layout = match bounds {
            _ if type_name.contains("_loc ") => {
                Layout::Dynamic { is_relative: type_name.starts_with("__rel_loc") }
            }
            Some((_, count)) => Layout::Array(
                count.parse().ok().and_then(|count| size.checked_div(count)).unwrap_or(1).max(1),
            ),
            None if matches!(size, 1 | 2 | 4 | 8) => Layout::Scalar,
            None => Layout::Array(1),
        };
        Some(Self {
            name: name.to_owned(),
            is_text: layout != Layout::Scalar
                && type_name.contains("char")
                && !type_name.contains("unsigned"),
            type_name: type_name.trim().to_owned(),
            offset,
            size,
            is_signed,
            layout,
            fault_bit: None,
        })
    }

    pub fn is_common(&self) -> bool {
        self.name.starts_with("common_")
    }

    fn is_own(&self) -> bool {
        !self.is_common() && self.name != FAULTS_FIELD
    }

    pub fn is_float(&self) -> bool {
        matches!(self.type_name.as_str(), "float" | "double")
    }

    /// `None` if the record is too short.
    pub fn bytes<'a>(&self, raw: &'a [u8], swapped: bool) -> Option<&'a [u8]> {
        let own = raw.get(self.offset..)?;
        match self.layout {
            Layout::Dynamic { is_relative } => {
                let place = Cursor::new(own, swapped).u32()? as usize;
                raw.get((place & 0xffff) + if is_relative { self.offset + 4 } else { 0 }..)?
                    .get(..place >> 16)
            }
            Layout::Array(_) if self.size == 0 => Some(own),
            _ => own.get(..self.size),
        }
    }

    /// With its sign, if it has one.
    #[inline]
    pub fn number(&self, raw: &[u8], swapped: bool) -> Option<u64> {
        number_in(raw.get(self.offset..)?.get(..self.size)?, self.is_signed, swapped)
    }

    /// prof's own texts may hold NULs.
    pub fn text<'a>(&self, raw: &'a [u8], swapped: bool) -> Option<&'a [u8]> {
        let bytes = self.bytes(raw, swapped)?;
        Some(if self.fault_bit.is_some() {
            bytes.strip_suffix(&[0]).unwrap_or(bytes)
        } else {
            until_nul(bytes)
        })
    }

    pub(super) fn float(&self, bits: u64) -> f64 {
        // By its shortest digits, or 0.1 would gain nine more.
        let single = || f32::from_bits(bits as u32).to_string().parse().unwrap_or(f64::NAN);
        if self.size == 4 { single() } else { f64::from_bits(bits) }
    }
}

#[inline]
pub(super) fn number_in(bytes: &[u8], is_signed: bool, swapped: bool) -> Option<u64> {
    let mut cursor = Cursor::new(bytes, swapped);
    let number = match bytes.len() {
        1 => cursor.u8()?.into(),
        2 => cursor.u16()?.into(),
        4 => cursor.u32()?.into(),
        8 => cursor.u64()?,
        _ => return None,
    };
    Some(narrow(number, bytes.len(), is_signed))
}

/// As a cast to a type of that size would.
#[inline]
pub(super) fn narrow(number: u64, bytes: usize, is_signed: bool) -> u64 {
    let unused = 64 - 8 * bytes;
    if is_signed {
        ((number << unused).cast_signed() >> unused).cast_unsigned()
    } else {
        number << unused >> unused
    }
}

impl Format {
    pub fn parse(system: &str, text: &[u8], swapped: bool) -> Option<Self> {
        let text = String::from_utf8_lossy(text).into_owned();
        let (head, print) = text.split_once("print fmt:").unwrap_or((&text, ""));
        let head: Vec<_> =
            head.lines().map(|line| printable(line.replace('\t', " ").as_bytes()).into_owned()).collect();
        let entry = |key: &str| head.iter().find_map(|line| Some(line.strip_prefix(key)?.trim()));
        let mut fields: Vec<_> = head.iter().filter_map(|line| Field::parse(line)).collect();
        let checked = fields.iter_mut().skip_while(|field| field.name != FAULTS_FIELD).skip(1);
        checked.zip(0..32).for_each(|(field, bit)| field.fault_bit = Some(bit));
        let print = PrintFormat::parse(print, &fields);
        let notation = |index| print.as_ref().map_or(Notation::Decimal, |print| print.notation_of(index));
        Some(Self {
            system: printable(system.as_bytes()).into_owned(),
            name: entry("name:")?.to_owned(),
            id: entry("ID:")?.parse().ok()?,
            notations: (0..fields.len()).map(notation).collect(),
            fields,
            swapped,
            print,
            text: text.clone(),
        })
    }

    /// A format of prof's own. `fields` are declarations with their offsets, sizes and signs.
    pub fn of_own(system: &str, name: &str, fields: &[(String, usize, usize, bool)], print: &str) -> Self {
        let line = |(declaration, offset, size, is_signed): (&str, usize, usize, bool)| {
            format!(
                "\tfield:{declaration};\toffset:{offset};\tsize:{size};\tsigned:{};\n",
                u8::from(is_signed)
            )
        };
        let common = [
            ("unsigned short common_type", 0, 2, false),
            ("unsigned char common_flags", 2, 1, false),
            ("unsigned char common_preempt_count", 3, 1, false),
            ("int common_pid", 4, 4, true),
        ];
        let own: String = fields.iter().map(|field| line((&field.0, field.1, field.2, field.3))).collect();
        let text = format!(
            "name: {name}\nID: 0\nformat:\n{}\n{own}\nprint fmt: {print}\n",
            common.map(line).concat()
        );
        Self::parse(system, text.as_bytes(), false).expect("it has a name and an id")
    }

    pub fn with_id(self, id: u64) -> Self {
        Self {
            text: self.text.replacen(&format!("\nID: {}\n", self.id), &format!("\nID: {id}\n"), 1),
            id,
            ..self
        }
    }

    /// Another view of the same records, which cannot print them.
    pub fn with_fields(&self, fields: Vec<Field>) -> Self {
        let (system, name) = (self.system.clone(), self.name.clone());
        Self {
            system,
            name,
            notations: vec![Notation::Decimal; fields.len()],
            fields,
            text: String::new(),
            print: None,
            ..*self
        }
    }

    /// The value that the format calls `name` in this field.
    pub fn number_named(&self, field: &Field, name: &str) -> Option<u64> {
        self.names_of(field)?.names.iter().find(|(_, own)| own == name).map(|&(number, _)| number)
    }

    pub fn names_of(&self, field: &Field) -> Option<&Names> {
        match &self.notations[self.fields.iter().position(|own| own == field)?] {
            Notation::Names(names) => Some(names),
            _ => None,
        }
    }

    /// Without those that every event has.
    pub fn own_fields(&self) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(|field| field.is_own())
    }

    pub fn full_name(&self) -> String {
        format!("{}:{}", self.system, self.name)
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    /// The size of the part that every record has.
    pub fn fixed_bytes(&self) -> usize {
        self.fields.iter().map(|field| field.offset + field.size).max().unwrap_or(0)
    }

    /// The event's own fields, as far as the record has them.
    pub fn values<'a>(&'a self, raw: &'a [u8]) -> impl Iterator<Item = (&'a str, Value<'a>)> {
        let own = self.fields.iter().zip(&self.notations).filter(|(field, _)| field.is_own());
        own.filter_map(|(field, notation)| Some((field.name.as_str(), self.value(field, notation, raw)?)))
    }

    pub fn value_of<'a>(&self, name: &str, raw: &'a [u8]) -> Option<Value<'a>> {
        let index = self.fields.iter().position(|field| field.name == name)?;
        self.value(&self.fields[index], &self.notations[index], raw)
    }

    fn value<'a>(&self, field: &Field, notation: &Notation, raw: &'a [u8]) -> Option<Value<'a>> {
        let plain = |number: u64| {
            if field.is_signed { Value::Signed(number.cast_signed()) } else { Value::Unsigned(number) }
        };
        let faults = || Cursor::new(raw.get(profiler_common::fetch::FAULTS_OFFSET..)?, self.swapped).u32();
        if field.fault_bit.is_some_and(|bit| faults().is_some_and(|faults| faults >> bit & 1 != 0)) {
            return Some(Value::Fault);
        } else if field.type_name == Value::OPTIMIZED_OUT_TYPE {
            return Some(Value::OptimizedOut);
        } else if field.is_text {
            return field.text(raw, self.swapped).map(Value::Text);
        } else if field.layout != Layout::Scalar {
            let size = if let Layout::Array(size) = field.layout { size } else { 1 };
            let elements = field.bytes(raw, self.swapped)?.chunks_exact(size);
            return Some(Value::List(
                elements
                    .filter_map(|bytes| number_in(bytes, field.is_signed, self.swapped).map(plain))
                    .collect(),
            ));
        }
        let number = field.number(raw, self.swapped)?;
        Some(match notation {
            _ if field.is_float() => Value::Float(field.float(number)),
            Notation::Decimal if !field.type_name.ends_with('*') => plain(number),
            Notation::Names(names) => names.name_of(number).map_or_else(|| plain(number), Value::Name),
            _ => Value::Hex(narrow(number, field.size, false)),
        })
    }

    /// The record as the format says to print it, and safe to print.
    pub fn print(&self, raw: &[u8], symbol: &dyn Fn(u64) -> Option<String>, out: &mut Vec<u8>) {
        let start = out.len();
        if self.print.as_ref().and_then(|print| print.write(self, raw, symbol, out)).is_none() {
            out.truncate(start);
            out.extend(
                self.values(raw)
                    .map(|(name, value)| format!("{name}={value}"))
                    .collect::<Vec<_>>()
                    .join(" ")
                    .bytes(),
            );
        }
        let end = start + out[start..].trim_ascii_end().len();
        out.truncate(end);
        if let std::borrow::Cow::Owned(safe) = printable(&out[start..]) {
            out.splice(start.., safe.into_bytes());
        }
    }
}

impl Value<'_> {
    /// The type of a field whose variable is nowhere at its site.
    pub const OPTIMIZED_OUT_TYPE: &'static str = "optimized_out_t";
    pub const OPTIMIZED_OUT: &'static str = "<optimized out>";

    pub fn to_json(&self) -> serde_json::Value {
        match self {
            Self::Signed(number) => (*number).into(),
            Self::Unsigned(number) | Self::Hex(number) => (*number).into(),
            Self::Float(number) if number.is_finite() => (*number).into(),
            Self::Text(text) => String::from_utf8_lossy(text).into(),
            Self::List(values) => values.iter().map(Self::to_json).collect(),
            Self::Fault => serde_json::json!({ "missing": "fault" }),
            Self::OptimizedOut => serde_json::json!({ "missing": "optimized out" }),
            Self::Float(_) | Self::Name(_) => self.to_string().into(),
        }
    }
}

/// Safe to print.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Signed(number) => f.write_str(itoa::Buffer::new().format(*number)),
            Self::Unsigned(number) => f.write_str(itoa::Buffer::new().format(*number)),
            Self::Hex(number) => write!(f, "{number:#x}"),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Name(name) => f.write_str(&printable(name.as_bytes())),
            Self::Text(text) if text.contains(&b'"') => {
                write!(f, "\"{}\"", printable(text).replace('"', "\\\""))
            }
            Self::Text(text) => write!(f, "\"{}\"", printable(text)),
            Self::List(values) => {
                write!(f, "[{}]", values.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
            Self::Fault => f.write_str("(fault)"),
            Self::OptimizedOut => f.write_str(Self::OPTIMIZED_OUT),
        }
    }
}

/// Of an event that pairs returns with entries: how long the call took, in nanoseconds.
pub const DURATION_FIELD: &str = "__duration";

#[cfg(test)]
mod tests {
    use super::*;

    fn format(print: &str) -> Format {
        let fields = [
            ("char comm[4]", 8, 4, false),
            ("int state", 12, 4, true),
            ("__data_loc char[] path", 16, 4, false),
            ("u8 ip[4]", 20, 4, false),
        ];
        Format::of_own(
            "test",
            "event",
            &fields.map(|(text, offset, size, is_signed)| (text.to_owned(), offset, size, is_signed)),
            print,
        )
    }

    fn record(state: i32) -> Vec<u8> {
        [
            &[0; 8][..],
            b"sh\0x",
            &state.to_ne_bytes(),
            &(4u32 << 16 | 24).to_ne_bytes(),
            &[10, 0, 0, 1],
            b"/\x1bc\0",
        ]
        .concat()
    }

    fn printed(print: &str, state: i32) -> String {
        let mut out = Vec::new();
        format(print).print(&record(state), &|_| Some("schedule+0x4".to_owned()), &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn records_print_as_c_would() {
        for (print, state, text) in [
            (
                r#""%s|%-4s|%3d|%04x|%u", __get_str(path), REC->comm, REC->state, REC->state & 0xff, REC->state"#,
                -2,
                r"/\x1bc|sh  | -2|00fe|4294967294",
            ),
            (
                r#""%s%s", REC->state & (2 * 2 - 1) ? __print_flags(REC->state, "|", { 1, "S" }, { (unsigned long)1 << 1, "D" }) : "R", "+""#,
                11,
                "S|D|0x8+",
            ),
            (r#""%s", __print_symbolic(REC->state, { -1, "NONE" }, { 0, "ZERO" })"#, -1, "NONE"),
            (
                r#""%pI4 %ps %pS %d" "%%", REC->ip, (void *)1, 1, REC->ip[0] > 9 && !REC->state"#,
                0,
                "10.0.0.1 schedule schedule+0x4 1%",
            ),
            (r#""[%.*d]%c", 0, REC->state, 'a'"#, 0, "[]a"),
            (r#""%d", unknown(REC->state)"#, 5, r#"comm="sh" state=5 path="/\x1bc" ip=[10, 0, 0, 1]"#),
        ] {
            assert_eq!(printed(print, state), text, "{print}");
        }
    }

    #[test]
    fn a_field_is_shown_as_the_format_shows_it() {
        let format = format(r#""%s", __print_symbolic(REC->state, { 3, "THREE" })"#);
        let state = |state| format.values(&record(state)).nth(1).unwrap().1.to_string();
        assert_eq!([state(3), state(-4)], ["THREE", "-4"]);
        assert_eq!(format.values(&record(0)[..14]).count(), 1);
    }
}
