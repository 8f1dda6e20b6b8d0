//! From an object of the target to the numbers and texts that show it.

use anyhow::{Context, Result};

use super::definition::Step;
use super::location::{Location, Missing};
use super::object::{Object, Scope};
use super::types::{Type, all_members, find_member};
use crate::expr::Expr;
use crate::text::parse_integer;

/// Each has a bit among a record's faults, as does a call's duration.
pub const MAX_VALUES: usize = 31;
/// How much of a structure or an array stands for the whole.
const MAX_PARTS: usize = 16;
pub const MAX_NESTING: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    Number {
        size: u8,
        is_signed: bool,
    },
    Hex(u8),
    Float(u8),
    Named {
        size: u8,
        is_signed: bool,
        names: Vec<(u64, String)>,
    },
    /// Its parts are an address and a length. A C string ends sooner, at its NUL.
    Text {
        ends_at_nul: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Value {
    pub name: String,
    pub shape: Shape,
    pub parts: Result<Vec<Expr>, Missing>,
}

impl<'a> Scope<'a> {
    /// The parts of a text, if it is one. `is_cast` takes any pointer, array or number for one.
    fn text(&self, object: &Object<'a>, is_cast: bool) -> Option<(bool, Result<Vec<Expr>, Missing>)> {
        let location = &object.location;
        let c_string = |address: Result<Expr, Missing>, most: u64| {
            Some((true, address.map(|address| vec![address, Expr::Constant(most)])))
        };
        let Some(kind) = &object.kind else {
            return c_string(location.address().or_else(|_| location.read(8)), u64::MAX).filter(|_| is_cast);
        };
        let counted = |location: &Location, address, length| {
            Some((
                false,
                location
                    .plus(address)
                    .read(8)
                    .and_then(|address| Ok(vec![address, location.plus(length).read(8)?])),
            ))
        };
        let is_text = is_cast || matches!(kind.element(), Some(Type::Integer { is_char: true, .. }));
        match kind {
            _ if let Some(layout) = kind.text_layout() => counted(location, layout.address, layout.length),
            Type::Pointer { .. }
                if let Some(layout) = kind.element().and_then(|to| to.text_layout()).filter(|_| is_cast) =>
            {
                counted(&self.pointee(object).location, layout.address, layout.length)
            }
            // Rust's slices.
            Type::Record(record) if is_cast => counted(
                location,
                find_member(*record, "data_ptr")?.offset,
                find_member(*record, "length")?.offset,
            ),
            Type::Pointer { .. } if is_text => c_string(self.pointee(object).location.address(), u64::MAX),
            Type::Array { .. } if is_text => {
                c_string(location.address(), kind.size().filter(|&size| size > 1).unwrap_or(u64::MAX))
            }
            Type::Integer { size: 8, .. } if is_cast => c_string(location.read(8), u64::MAX),
            _ => None,
        }
    }

    /// Says whether it has anything to show.
    pub(super) fn add(
        &self,
        name: String,
        object: Object<'a>,
        depth: usize,
        values: &mut Vec<Value>,
    ) -> bool {
        let referent = self.referent(object.clone());
        // A reference to a whole structure is shown as a pointer would be.
        let is_large = matches!(&referent.kind, Some(kind @ (Type::Record(_) | Type::Array { .. } | Type::Void)) if kind.text_layout().is_none());
        let object = if is_large { object } else { referent };
        if let Some((ends_at_nul, parts)) = self.text(&object, false) {
            values.push(Value { name, shape: Shape::Text { ends_at_nul }, parts });
            return true;
        }
        let before = values.len();
        let mut add_part = |part: String, step| {
            if let Some(inner) = self
                .step(object.clone(), &step)
                .ok()
                .filter(|_| depth < MAX_NESTING && values.len() < before + MAX_PARTS)
            {
                self.add(format!("{name}_{}", part.trim_start_matches('_')), inner, depth + 1, values);
            }
        };
        let (shape, size, is_signed) = match object.kind.clone() {
            None | Some(Type::Pointer { .. }) => (Shape::Hex(8), 8, false),
            Some(Type::Integer { size: size @ (1 | 2 | 4 | 8), is_signed, .. }) => {
                (Shape::Number { size: size as u8, is_signed }, size, is_signed)
            }
            Some(Type::Float(size @ (4 | 8))) => (Shape::Float(size as u8), size, false),
            Some(Type::Enum { size: size @ (1 | 2 | 4 | 8), is_signed, names }) => {
                (Shape::Named { size: size as u8, is_signed, names }, size, is_signed)
            }
            Some(Type::Record(record)) => {
                all_members(record)
                    .into_iter()
                    .for_each(|member| add_part(member.name.clone(), Step::Member(member.name)));
                return values.len() > before;
            }
            Some(Type::Array { lengths, .. }) => {
                (0..lengths.first().copied().unwrap_or(0).min(MAX_PARTS as u64))
                    .for_each(|index| add_part(index.to_string(), Step::Index(index)));
                return values.len() > before;
            }
            Some(_) => return false,
        };
        values.push(Value { name, shape, parts: object.number(size, is_signed).map(|number| vec![number]) });
        true
    }

    pub(super) fn add_cast(
        &self,
        name: String,
        object: Object<'a>,
        cast: &str,
        values: &mut Vec<Value>,
    ) -> Result<()> {
        let object = self.referent(object);
        if let Some((element, count)) = cast.strip_suffix(']').and_then(|cast| cast.split_once('[')) {
            let count = parse_integer(count)
                .filter(|&count| count <= MAX_VALUES as u64)
                .with_context(|| format!("an array has at most {MAX_VALUES} elements"))?;
            let first = if matches!(object.kind, Some(Type::Pointer { .. })) {
                self.pointee(&object)
            } else {
                object
            }
            .location;
            let size = number_cast(element).map_or(8, |(_, size)| size);
            let kind =
                number_cast(element).is_none().then_some(Type::Pointer { to: None, is_reference: false });
            return (0..count).try_for_each(|index| {
                self.add_cast(
                    format!("{name}_{index}"),
                    Object::new(first.plus(index * size), kind.clone()),
                    element,
                    values,
                )
            });
        }
        if let "string" | "ustring" = cast {
            let (ends_at_nul, parts) = self.text(&object, true).with_context(|| {
                format!("{} is neither a string nor a pointer to one", name.trim_end_matches("_string"))
            })?;
            values.push(Value { name, shape: Shape::Text { ends_at_nul }, parts });
            return Ok(());
        }
        let own = match &object.kind {
            Some(Type::Integer { size, is_signed, .. } | Type::Enum { size, is_signed, .. })
                if *size <= 8 =>
            {
                Some((*size, *is_signed))
            }
            Some(Type::Float(size @ (4 | 8))) => Some((*size, false)),
            _ => None,
        };
        let bit_field = || {
            let (width, (first, unit)) = cast
                .strip_prefix('b')?
                .split_once('@')
                .and_then(|(width, rest)| Some((width, rest.split_once('/')?)))?;
            let (shape, size) = number_cast(&format!("u{unit}"))?;
            Some((shape, size, Some((parse_integer(first)?, parse_integer(width)?))))
        };
        let sized = if let "u" | "s" | "x" = cast {
            format!("{cast}{}", 8 * own.map_or(8, |(size, _)| size))
        } else {
            cast.to_owned()
        };
        let (shape, size, bits) = number_cast(&sized).map(|(shape, size)| (shape, size, None)).or_else(bit_field).with_context(|| {
            format!("there is no type {cast}: there are u8 to u64, s8 to s64, x8 to x64, f32, f64, char, string, bWIDTH@FIRST/SIZE and TYPE[COUNT]")
        })?;
        let (size, is_signed) = own.unwrap_or((size, false));
        let number = object.number(size, is_signed).map(|number| {
            vec![bits.map_or(number.clone(), |(first, width)| number.bits(first, width, false))]
        });
        values.push(Value { name, shape, parts: number });
        Ok(())
    }
}

/// With its size.
fn number_cast(cast: &str) -> Option<(Shape, u64)> {
    if cast == "char" {
        let names = (b' '..=b'~')
            .filter(|byte| !b"\"\\}".contains(byte))
            .map(|byte| (byte.into(), format!("'{}'", byte as char)));
        return Some((Shape::Named { size: 1, is_signed: false, names: names.collect() }, 1));
    }
    let size = cast.get(1..)?.parse::<u8>().ok().filter(|bits| [8, 16, 32, 64].contains(bits))? / 8;
    let shape = match cast.as_bytes()[0] {
        letter @ (b'u' | b's') => Shape::Number { size, is_signed: letter == b's' },
        b'x' => Shape::Hex(size),
        b'f' if size >= 4 => Shape::Float(size),
        _ => return None,
    };
    Some((shape, size.into()))
}
