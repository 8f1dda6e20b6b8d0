//! DWARF's types, as far as reading a value needs them.

use gimli::constants::*;
use rayon::prelude::*;

use super::debug_info::{Die, MAX_REFERENCES};
use crate::cpu::native;

/// Without its typedefs and qualifiers.
#[derive(Clone)]
pub enum Type<'a> {
    Void,
    Integer {
        size: u64,
        is_signed: bool,
        is_char: bool,
    },
    Float(u64),
    /// A `bool` too.
    Enum {
        size: u64,
        is_signed: bool,
        names: Vec<(u64, String)>,
    },
    Pointer {
        to: Option<Die<'a>>,
        is_reference: bool,
    },
    /// With the length of each dimension, or zero.
    Array {
        of: Option<Die<'a>>,
        lengths: Vec<u64>,
    },
    Record(Die<'a>),
}

#[derive(Clone)]
pub struct Member<'a> {
    /// Empty for a base class, and for an anonymous part.
    pub name: String,
    pub offset: u64,
    /// Of a bit field: its first bit from `offset` on, and its width.
    pub bits: Option<(u64, u64)>,
    pub kind: Option<Die<'a>>,
}

/// Where a string type has the address and the length of its text.
pub struct TextLayout {
    pub address: u64,
    pub length: u64,
}

fn strip(die: Option<Die>) -> Option<Die> {
    let is_wrapper = |die: &Die| {
        matches!(
            die.tag,
            DW_TAG_typedef
                | DW_TAG_const_type
                | DW_TAG_volatile_type
                | DW_TAG_restrict_type
                | DW_TAG_atomic_type
        )
    };
    std::iter::successors(die, |die| die.reference(DW_AT_type))
        .take(MAX_REFERENCES)
        .find(|die| !is_wrapper(die))
}

impl<'a> Type<'a> {
    pub fn of(die: Option<Die<'a>>) -> Self {
        let Some(die) = strip(die) else { return Self::Void };
        let (size, inner) = (die.number(DW_AT_byte_size).unwrap_or(0), die.reference(DW_AT_type));
        let encoding = |die: Die| DwAte(die.number(DW_AT_encoding).unwrap_or(0) as u8);
        let has_sign = |die: Die| matches!(encoding(die), DW_ATE_signed | DW_ATE_signed_char);
        match die.tag {
            DW_TAG_base_type => match encoding(die) {
                DW_ATE_float | DW_ATE_complex_float => {
                    Self::Float(if encoding(die) == DW_ATE_float { size } else { 0 })
                }
                DW_ATE_boolean => Self::Enum {
                    size,
                    is_signed: false,
                    names: vec![(0, "false".to_owned()), (1, "true".to_owned())],
                },
                _ => Self::Integer {
                    size,
                    is_signed: has_sign(die),
                    is_char: die.name() == Some(b"char") && size == 1,
                },
            },
            DW_TAG_enumeration_type => {
                let names = die
                    .children_with(DW_TAG_enumerator)
                    .filter_map(|name| Some((name.number(DW_AT_const_value)?, name.label())));
                Self::Enum {
                    size,
                    is_signed: strip(inner).map_or(has_sign(die), has_sign),
                    names: names.collect(),
                }
            }
            DW_TAG_pointer_type | DW_TAG_reference_type | DW_TAG_rvalue_reference_type => Self::Pointer {
                to: inner,
                is_reference: die.tag != DW_TAG_pointer_type
                    || die.name().is_some_and(|name| name.starts_with(b"&")),
            },
            DW_TAG_array_type => {
                let length = |range: Die| {
                    range
                        .number(DW_AT_count)
                        .or_else(|| Some(range.number(DW_AT_upper_bound)?.wrapping_add(1)))
                };
                Self::Array {
                    of: inner,
                    lengths: die
                        .children_with(DW_TAG_subrange_type)
                        .map(|range| length(range).unwrap_or(0))
                        .collect(),
                }
            }
            DW_TAG_structure_type | DW_TAG_class_type | DW_TAG_union_type => Self::Record(die),
            _ => Self::Void,
        }
    }

    pub fn size(&self) -> Option<u64> {
        match self {
            Self::Void => None,
            Self::Integer { size, .. } | Self::Float(size) | Self::Enum { size, .. } => Some(*size),
            Self::Pointer { .. } => Some(8),
            Self::Record(die) => definition_of(*die).number(DW_AT_byte_size),
            // An array of arrays, as Rust has them, may refer to itself in damaged data.
            Self::Array { .. } => {
                let (mut kind, mut count) = (self.clone(), 1u64);
                for _ in 0..MAX_REFERENCES {
                    let Self::Array { of, lengths } = kind else { return kind.size()?.checked_mul(count) };
                    (count, kind) = (
                        lengths.iter().try_fold(count, |count, &length| count.checked_mul(length))?,
                        Self::of(of),
                    );
                }
                None
            }
        }
    }

    /// What an index gives.
    pub fn element(&self) -> Option<Self> {
        Some(match self {
            Self::Array { of, lengths } if lengths.len() > 1 => {
                Self::Array { of: *of, lengths: lengths[1..].to_vec() }
            }
            Self::Array { of, .. } | Self::Pointer { to: of, .. } => Self::of(*of),
            _ => return None,
        })
    }

    /// For Rust's `&str`, `Box<str>` and `String`, libstdc++'s `string` and `string_view`, and Go's `string`.
    pub fn text_layout(&self) -> Option<TextLayout> {
        let Self::Record(die) = *self else { return None };
        let offset = |name| find_member(die, name).map(|member| member.offset);
        let pair = |address, length| Some(TextLayout { address: offset(address)?, length: offset(length)? });
        match &*die.label() {
            "&str" | "&mut str" | "*const str" | "&std::path::Path" => pair("data_ptr", "length"),
            name if name.starts_with("alloc::boxed::Box<str") => pair("data_ptr", "length"),
            "String" if die.language() == DW_LANG_Rust => {
                let vector = find_member(die, "vec")?;
                let inner = strip(vector.kind)?;
                Some(TextLayout {
                    address: vector.offset + first_pointer(inner, 0)?,
                    length: vector.offset + find_member(inner, "len")?.offset,
                })
            }
            "string" => pair("str", "len"),
            name if name.starts_with("basic_string_view<char,") => pair("_M_str", "_M_len"),
            // clang leaves its definition to the library.
            name if name.starts_with("basic_string<char,") => die
                .ancestors()
                .last()
                .is_some_and(|space| space.name() == Some(b"__cxx11"))
                .then_some(TextLayout { address: 0, length: 8 }),
            _ => None,
        }
    }
}

/// A unit may only declare a type that another one defines.
fn definition_of(die: Die) -> Die {
    let Some(name) = die.name().filter(|_| die.own(DW_AT_declaration).is_some()) else { return die };
    let full_name = die.full_name();
    let in_unit = |root| {
        let mut records = Die::all_with(
            root,
            &[DW_TAG_structure_type, DW_TAG_class_type, DW_TAG_union_type],
            &[DW_AT_byte_size],
        )
        .into_iter();
        records.find(|other| other.name() == Some(name) && other.full_name() == full_name)
    };
    die.info.roots().find_map_first(in_unit).unwrap_or(die)
}

pub fn members(record: Die) -> Vec<Member> {
    let member = |die: Die<'_>| {
        let is_static = die.own(DW_AT_declaration).is_some() || die.own(DW_AT_external).is_some();
        (matches!(die.tag, DW_TAG_member | DW_TAG_inheritance) && !is_static).then_some(())?;
        // A virtual base lies where only the object knows.
        let offset = die
            .own(DW_AT_data_member_location)
            .map_or(Some(0), |_| die.number(DW_AT_data_member_location))?;
        let first_bit = |width: u64| {
            // Before DWARF 5, bits count from the top of their unit.
            let from_top = || {
                Some(
                    (8 * die.number(DW_AT_byte_size)?)
                        .wrapping_sub(die.number(DW_AT_bit_offset)?)
                        .wrapping_sub(width),
                )
            };
            die.number(DW_AT_data_bit_offset).or_else(from_top).unwrap_or(0)
        };
        let bits = die.number(DW_AT_bit_size).map(|width| (first_bit(width), width));
        Some((
            offset.wrapping_add(bits.map_or(0, |(first, _)| first / 8)),
            bits.map(|(first, width)| (first % 8, width)),
        ))
    };
    let all = definition_of(record).children().into_iter();
    all.filter_map(|die| {
        member(die).map(|(offset, bits)| Member {
            name: die.label(),
            offset,
            bits,
            kind: die.reference(DW_AT_type),
        })
    })
    .collect()
}

/// With those of its bases and anonymous parts.
pub fn all_members(record: Die) -> Vec<Member> {
    let (mut all, mut waiting) = (Vec::new(), vec![(record, 0u64)]);
    for _ in 0..MAX_REFERENCES {
        let Some((record, base)) = waiting.pop() else { break };
        for member in members(record) {
            let offset = base.wrapping_add(member.offset);
            match Type::of(member.kind) {
                Type::Record(part) if member.name.is_empty() => waiting.push((part, offset)),
                _ => all.push(Member { offset, ..member }),
            }
        }
    }
    all
}

/// Rust calls the fields of a tuple `__0` and so on.
pub fn find_member<'a>(record: Die<'a>, name: &str) -> Option<Member<'a>> {
    all_members(record)
        .into_iter()
        .find(|member| member.name == name || member.name.strip_prefix("__") == Some(name))
}

/// How many floating-point numbers something is made of. `None` if it has other parts.
pub fn count_floats(kind: &Type, depth: usize) -> Option<u64> {
    let of = |kind| count_floats(&Type::of(kind), depth + 1);
    match kind {
        _ if depth > 4 => None,
        Type::Float(_) => Some(1),
        Type::Array { of: element, lengths } => {
            lengths.iter().try_fold(of(*element)?, |count, &length| count.checked_mul(length))
        }
        Type::Record(record) => members(*record)
            .iter()
            .take(8)
            .try_fold(0u64, |count, member| count.checked_add(of(member.kind)?)),
        _ => None,
    }
}

/// Whether C and C++ return a structure through a pointer however small it is. `None` if that is not sure.
pub fn is_returned_in_memory(record: Die) -> Option<bool> {
    let convention = definition_of(record).number(DW_AT_calling_convention);
    if convention == Some(DW_CC_pass_by_reference.0.into()) {
        return Some(true);
    }
    // clang says so if it can be copied as bytes. gcc leaves that to be worked out.
    let is_plain = convention == Some(DW_CC_pass_by_value.0.into());
    let (mut waiting, mut is_sure) = (vec![(Type::Record(record), 0u64)], true);
    for _ in 0..MAX_REFERENCES {
        match waiting.pop() {
            None => return is_sure.then_some(false),
            Some((Type::Record(part), base)) => {
                match if is_plain { Some(false) } else { minds_its_address(definition_of(part)) } {
                    Some(true) => return Some(true),
                    verdict => is_sure &= verdict.is_some(),
                }
                let whole = members(part).into_iter().filter(|member| member.bits.is_none());
                waiting.extend(whole.map(|member| (Type::of(member.kind), base.wrapping_add(member.offset))));
            }
            Some((Type::Array { of, .. }, offset)) => waiting.push((Type::of(of), offset)),
            Some((scalar, offset)) => {
                if native::RETURNS_PACKED_IN_MEMORY
                    && scalar.size().is_some_and(|size| size > 0 && !offset.is_multiple_of(size))
                {
                    return Some(true);
                }
            }
        }
    }
    None
}

/// Whether a class itself has anything virtual, or code of its own to copy, move or destroy it.
fn minds_its_address(class: Die) -> Option<bool> {
    let name = class.label();
    let is_copier = |function: Die| {
        let mut parameters = function.children_with(DW_TAG_formal_parameter);
        let first = parameters.find(|parameter| parameter.own(DW_AT_artificial).is_none());
        name.split('<').next() == Some(&function.label())
            && matches!(
                Type::of(first.and_then(|first| first.reference(DW_AT_type))),
                Type::Pointer { to, is_reference: true } if strip(to).is_some_and(|to| to.name() == class.name())
            )
    };
    let mut is_sure = class.own(DW_AT_declaration).is_none();
    for child in class.children() {
        if child.own(DW_AT_virtuality).is_some() {
            return Some(true);
        }
        let is_written = child.tag == DW_TAG_subprogram
            && child.own(DW_AT_artificial).is_none()
            && child.number(DW_AT_defaulted) != Some(DW_DEFAULTED_in_class.0.into());
        if is_written && (child.label().starts_with('~') || is_copier(child)) {
            if child.own(DW_AT_deleted).is_none() {
                return Some(true);
            }
            is_sure = false;
        }
    }
    is_sure.then_some(false)
}

fn first_pointer(record: Die, depth: usize) -> Option<u64> {
    members(record).into_iter().find_map(|member| match Type::of(member.kind) {
        Type::Pointer { .. } => Some(member.offset),
        Type::Record(inner) if depth < 8 => Some(member.offset + first_pointer(inner, depth + 1)?),
        _ => None,
    })
}

/// As perf writes it: `struct item*`.
pub fn type_name(die: Option<Die>) -> String {
    let mut suffix = String::new();
    for die in std::iter::successors(die, |die| die.reference(DW_AT_type)).take(MAX_REFERENCES) {
        let keyword = match die.tag {
            _ if die.language() == DW_LANG_Rust => "",
            DW_TAG_structure_type => "struct ",
            DW_TAG_union_type => "union ",
            DW_TAG_enumeration_type => "enum ",
            _ => "",
        };
        match die.tag {
            _ if die.name().is_some() || !keyword.is_empty() => {
                return format!("{keyword}{}{suffix}", die.label());
            }
            DW_TAG_pointer_type => suffix.insert(0, '*'),
            DW_TAG_reference_type | DW_TAG_rvalue_reference_type => suffix.insert(0, '&'),
            DW_TAG_array_type => suffix.insert_str(0, "[]"),
            DW_TAG_subroutine_type => return format!("(function_type){suffix}"),
            _ => {}
        }
    }
    format!("void{suffix}")
}
