//! From a probe's arguments to the values that are read at one site.

use anyhow::{Context, Result, anyhow, bail, ensure};
use gimli::constants::*;
use profiler_common::rule::register::SP;

use super::debug_info::Die;
use super::definition::{Argument, Root, Step};
use super::location::{Content, Location, Missing, Stop};
use super::types::{Type, all_members, find_member, is_returned_in_memory};
use super::usdt;
use super::variables::{self, Wanted};
use crate::fetch::Expr;
use crate::text::{free_name, nearest_few, parse_integer};

/// Each has a bit among a record's faults, as does a call's duration.
pub const MAX_VALUES: usize = 31;
/// How much of a structure or an array stands for the whole.
const MAX_PARTS: usize = 16;
const MAX_NESTING: usize = 3;
/// DWARF's numbers for rdi, rsi, rdx, rcx, r8 and r9, and then for rax and rdx.
const ARGUMENT_REGISTERS: [u8; 6] = [5, 4, 1, 2, 8, 9];
const RESULT_REGISTERS: [u8; 2] = [0, 1];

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

/// What a site's arguments can refer to.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub stop: Stop<'a>,
    /// The copy of a function whose variables are meant.
    pub function: Option<Die<'a>>,
    pub kind: SiteKind<'a>,
}

#[derive(Clone, Copy)]
pub enum SiteKind<'a> {
    Code {
        is_call: bool,
    },
    /// With why the result is not there, if it is not.
    Return(Option<Missing>),
    /// With its operands.
    Static(&'a [String]),
}

/// A place, and what lies there.
#[derive(Clone)]
pub struct Object<'a> {
    pub location: Location<'a>,
    /// `None` for a register or raw memory.
    pub kind: Option<Type<'a>>,
    bits: Option<(u64, u64)>,
}

impl<'a> Object<'a> {
    pub fn new(location: impl Into<Location<'a>>, kind: Option<Type<'a>>) -> Self {
        Self { location: location.into(), kind, bits: None }
    }

    fn number(&self, size: u64, is_signed: bool) -> Result<Expr, Missing> {
        let (first, width) = self.bits.unwrap_or((0, 8 * size));
        let bytes = Some(first.saturating_add(width).div_ceil(8))
            .filter(|bytes| (1..=8).contains(bytes))
            .ok_or(Missing::OptimizedOut)?;
        let whole = self.location.read(bytes)?;
        Ok(if is_signed || self.bits.is_some() { whole.bits(first, width, is_signed) } else { whole })
    }
}

fn content_of<'a>(made: Result<Content<'a>, Missing>) -> Content<'a> {
    made.unwrap_or_else(Content::Missing)
}

impl<'a> Scope<'a> {
    /// `notes` gets what had to be left out of `$params` and `$vars`.
    pub fn values(&self, arguments: &[Argument], notes: &mut Vec<String>) -> Result<Vec<Value>> {
        let mut values = Vec::new();
        for (argument, position) in arguments.iter().zip(1..) {
            self.add_argument(argument, position, &mut values, notes)?;
        }
        Ok(values)
    }

    /// Adds its values, under names that the earlier ones do not have.
    pub fn add_argument(
        &self,
        argument: &Argument,
        position: usize,
        values: &mut Vec<Value>,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let first = values.len();
        if let Root::Parameters | Root::Variables = argument.root {
            self.add_locals(argument, values, notes)?;
        } else {
            let name = argument.name.clone().unwrap_or_else(|| default_name(argument, position));
            let object = self.root(&argument.root).and_then(|root| {
                argument.steps.iter().try_fold(root, |object, step| self.step(object, step))
            });
            match (object, &argument.cast) {
                // A copy of a line may lie outside its function's code, where no variable is known.
                (Err(error), _)
                    if error.is::<Unknown>() && self.function.is_none() && self.stop.outer.is_some() =>
                {
                    values.push(Value { name, shape: Shape::Hex(8), parts: Err(Missing::OptimizedOut) })
                }
                (object, Some(cast)) => self.add_cast(name, object?, cast, values)?,
                (object, None) => ensure!(
                    self.add(name.clone(), object?, 0, values),
                    "{name} has no value that prof can show: name a member of it, or give it a :type"
                ),
            }
        }
        ensure!(values.len() <= MAX_VALUES, "a probe reads at most {MAX_VALUES} values");
        for index in first..values.len() {
            let name = values[index].name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            // Such names are the record's own.
            let name =
                if name.starts_with("common_") || name.starts_with("__") { format!("v{name}") } else { name };
            values[index].name =
                free_name(&name, |name| values[..index].iter().any(|earlier| earlier.name == name));
            if values[index].parts.iter().flatten().any(|part| !part.fits()) {
                values[index].parts = Err(Missing::OptimizedOut);
            }
        }
        Ok(())
    }

    fn add_locals(
        &self,
        argument: &Argument,
        values: &mut Vec<Value>,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        ensure!(
            argument.name.is_none() && argument.steps.is_empty() && argument.cast.is_none(),
            "$params and $vars take no name, member or type"
        );
        let all = if argument.root == Root::Variables {
            self.locals()
        } else {
            self.some_locals(Wanted::Parameters)
        };
        for variable in all? {
            let (before, name) = (values.len(), variable.label());
            if !self.add(name.clone(), self.variable(variable), 0, values) {
                notes.push(format!("left out {name}, which has no value that prof can show"));
            } else if values.len() > MAX_VALUES {
                values.truncate(before);
                notes.push(format!("left out {name}, as a probe reads at most {MAX_VALUES} values"));
            }
        }
        Ok(())
    }

    pub fn locals(&self) -> Result<Vec<Die<'a>>> {
        let is_call = matches!(self.kind, SiteKind::Code { is_call: true });
        self.some_locals(if is_call { Wanted::AtCall } else { Wanted::All })
    }

    fn some_locals(&self, wanted: Wanted) -> Result<Vec<Die<'a>>> {
        ensure!(
            !matches!(self.kind, SiteKind::Return(_)),
            "variables are gone when a function returns: read $retval there, and them at its entry"
        );
        self.stop.subject.needed_debug_info()?;
        Ok(self
            .function
            .map(|function| variables::locals(function, self.stop.address, wanted))
            .unwrap_or_default())
    }

    pub fn variable(&self, variable: Die<'a>) -> Object<'a> {
        Object::new(self.stop.locate(variable), Some(Type::of(variable.reference(DW_AT_type))))
    }

    fn root(&self, root: &Root) -> Result<Object<'a>> {
        let raw = |content| Ok(Object::new(content, None));
        match (root, self.kind) {
            (Root::Numbered(number), SiteKind::Static(operands)) => {
                usdt::operand(self.stop.subject, operands, *number)
            }
            (Root::Variable(name), SiteKind::Static(operands))
                if let Some(Ok(number)) = name.strip_prefix("arg").map(str::parse) =>
            {
                usdt::operand(self.stop.subject, operands, number)
            }
            (Root::Variable(name), _) => self.named(name),
            (Root::Register(name), _) => raw(Content::Value(
                usdt::register(name, self.stop.address)
                    .with_context(|| format!("there is no register %{name}: try %ax, %di or %r8"))?,
            )),
            (Root::Numbered(number), SiteKind::Code { .. }) if self.stop.is_entry => {
                raw(match ARGUMENT_REGISTERS.get(number - 1) {
                    Some(&register) => Content::Value(Expr::Register(register)),
                    None => Content::Memory(
                        Expr::Register(SP).plus(8 * (number - ARGUMENT_REGISTERS.len()) as u64),
                    ),
                })
            }
            (Root::Numbered(_), _) => {
                bail!("$argN is known only where a function that is not inlined begins: name the variable")
            }
            (Root::Memory(offset, inner), _) => raw(content_of(
                self.root(inner)?.location.read(8).map(|address| Content::Memory(address.plus(*offset))),
            )),
            (Root::Result, SiteKind::Return(missing)) => self.result(missing),
            (Root::Result, _) => bail!("$retval needs a probe on FUNCTION%return"),
            (Root::Parameters | Root::Variables, _) => bail!("$params and $vars must stand alone"),
        }
    }

    fn named(&self, name: &str) -> Result<Object<'a>> {
        let (locals, info) = (self.locals()?, self.stop.subject.needed_debug_info()?);
        let local = |name: &str| {
            locals
                .iter()
                .find(|variable| variable.name() == Some(name.as_bytes()))
                .map(|&variable| self.variable(variable))
        };
        if let Some(object) =
            local(name).or_else(|| self.step(local("this")?, &Step::Member(name.to_owned())).ok())
        {
            return Ok(object);
        }
        let near = self.function.or(self.stop.outer);
        match variables::global(info, near, name)
            .map_err(|all| anyhow!("several variables are called {name}: {}", all.join(", ")))?
        {
            Some(variable) => Ok(self.variable(variable)),
            None => {
                let in_scope: Vec<_> = locals.iter().map(|variable| variable.label()).collect();
                let statics: Vec<_> = near
                    .map(|die| variables::statics(die.root()))
                    .unwrap_or_default()
                    .into_iter()
                    .map(Die::label)
                    .collect();
                Err(anyhow!(Unknown(unknown("there is no variable", name, &in_scope, &statics))))
            }
        }
    }

    /// Where the calling convention puts it, as far as that is sure.
    fn result(&self, missing: Option<Missing>) -> Result<Object<'a>> {
        let register = |index: usize| Content::Value(Expr::Register(RESULT_REGISTERS[index]));
        let Some(function) = self.function.filter(|function| {
            function.language() != DW_LANG_Go && function.language() != DW_LANG_Mips_Assembler
        }) else {
            return Ok(Object::new(missing.map_or(register(0), Content::Missing), None));
        };
        let kind = Type::of(function.reference(DW_AT_type));
        ensure!(!matches!(kind, Type::Void), "{} returns nothing", function.label());
        let is_changed = function.number(DW_AT_calling_convention) == Some(DW_CC_nocall.0.into())
            || self
                .stop
                .subject
                .function_at(function.entry().unwrap_or(0))
                .is_some_and(|symbol| memchr::memmem::find(&symbol.name, b".isra").is_some());
        let is_whole_numbers = |record| {
            all_members(record).iter().all(|member| {
                matches!(
                    Type::of(member.kind),
                    Type::Integer { .. } | Type::Enum { .. } | Type::Pointer { .. }
                )
            })
        };
        // Rust has a convention of its own for small structures.
        let in_memory =
            |record| is_returned_in_memory(record).filter(|_| function.language() != DW_LANG_Rust);
        // The convention has this address in rax too, but LLVM spares an internal function that.
        let buffer = Expr::AtEntry(ARGUMENT_REGISTERS[0], Box::new(Expr::Register(SP).plus(8)));
        let in_registers = Location::of_pieces(vec![(0..8, register(0)), (8..16, register(1))]);
        let location = match (&kind, kind.size().unwrap_or(32)) {
            _ if let Some(cause) = missing => Content::Missing(cause).into(),
            _ if is_changed => Content::Missing(Missing::OptimizedOut).into(),
            (Type::Float(_), _) => Content::Missing(Missing::InVectorRegister).into(),
            (Type::Record(record), size) if size > 16 || in_memory(*record) == Some(true) => {
                Content::Memory(buffer).into()
            }
            (Type::Record(record), _)
                if kind.text_layout().is_some()
                    || (in_memory(*record) == Some(false) && is_whole_numbers(*record)) =>
            {
                in_registers
            }
            (Type::Record(_) | Type::Array { .. }, _) => Content::Missing(Missing::OptimizedOut).into(),
            _ => in_registers,
        };
        Ok(Object::new(location, Some(kind)))
    }

    fn pointee(&self, pointer: &Object<'a>) -> Object<'a> {
        let location = match pointer.location.start() {
            (Content::PointerTo(variable, offset), 0) => self.stop.locate(variable).plus(offset),
            _ => content_of(pointer.location.read(8).map(Content::Memory)).into(),
        };
        Object::new(location, pointer.kind.as_ref().and_then(Type::element))
    }

    /// A reference stands for what it refers to.
    fn referent(&self, object: Object<'a>) -> Object<'a> {
        let follow = |object: &Object<'a>| {
            matches!(object.kind, Some(Type::Pointer { is_reference: true, .. }))
                .then(|| self.pointee(object))
        };
        std::iter::successors(Some(object), follow).take(MAX_NESTING + 1).last().expect("it has the first")
    }

    fn step(&self, object: Object<'a>, step: &Step) -> Result<Object<'a>> {
        let is_star_of_reference =
            *step == Step::Index(0) && matches!(object.kind, Some(Type::Pointer { is_reference: true, .. }));
        let mut object = self.referent(object);
        match (step, &object.kind) {
            (Step::Address, _) => {
                Ok(Object::new(content_of(object.location.address().map(Content::Value)), None))
            }
            (Step::Index(index), Some(kind)) if let Some(element) = kind.element() => {
                if let Type::Array { lengths, .. } = kind
                    && let Some(&length @ 2..) = lengths.first()
                {
                    ensure!(
                        *index < length,
                        "the index {} is outside an array of {length}",
                        index.cast_signed()
                    );
                }
                let size = element.size().context("what it points to has no known size")?;
                let first = if matches!(kind, Type::Pointer { .. }) {
                    self.pointee(&object).location
                } else {
                    object.location
                };
                Ok(Object::new(first.plus(index.wrapping_mul(size)), Some(element)))
            }
            (Step::Index(_), _) if is_star_of_reference => Ok(object),
            (Step::Index(_), _) => {
                bail!("only a pointer or an array takes an index or *: for raw memory, write +OFFSET(VALUE)")
            }
            (Step::Member(name), _) => {
                if matches!(object.kind, Some(Type::Pointer { .. } | Type::Array { .. })) {
                    object = self
                        .step(object, &Step::Index(0))
                        .with_context(|| format!("cannot reach the member {name}"))?;
                }
                let Some(Type::Record(record)) = object.kind else {
                    bail!("only a structure has a member such as {name}")
                };
                let member = find_member(record, name).with_context(|| {
                    let all: Vec<_> = all_members(record).into_iter().map(|member| member.name).collect();
                    unknown(&format!("{} has no member", record.label()), name, &all, &[])
                })?;
                Ok(Object {
                    location: object.location.plus(member.offset),
                    kind: Some(Type::of(member.kind)),
                    bits: member.bits,
                })
            }
        }
    }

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
    fn add(&self, name: String, object: Object<'a>, depth: usize, values: &mut Vec<Value>) -> bool {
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

    fn add_cast(&self, name: String, object: Object<'a>, cast: &str, values: &mut Vec<Value>) -> Result<()> {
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

/// The error for a variable that a site does not have.
#[derive(Debug)]
struct Unknown(String);

impl std::fmt::Display for Unknown {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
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

/// As perf names them: by the last member, or by the variable and its type, or by position.
fn default_name(argument: &Argument, position: usize) -> String {
    let member = argument
        .steps
        .iter()
        .rev()
        .find_map(|step| if let Step::Member(name) = step { Some(name) } else { None });
    match (member, &argument.root, &argument.cast) {
        (Some(member), ..) => member.clone(),
        (None, Root::Variable(name), cast)
            if name.strip_prefix("arg").is_none_or(|number| number.parse::<u8>().is_err()) =>
        {
            let name = name.rsplit("::").next().unwrap_or(name);
            cast.as_ref()
                .filter(|cast| !cast.contains(['[', '@']))
                .map_or(name.to_owned(), |cast| format!("{name}_{cast}"))
        }
        (None, Root::Variable(name), _) => name.clone(),
        (None, Root::Numbered(number), _) => format!("arg{number}"),
        _ => format!("arg{position}"),
    }
}

fn unknown(what: &str, name: &str, own: &[String], others: &[String]) -> String {
    let near = nearest_few(name, own.iter().chain(others).map(String::as_str));
    match (near.is_empty(), own.is_empty()) {
        (false, _) => format!("{what} {name}: the nearest are {}", near.join(", ")),
        (true, false) => format!("{what} {name}: there are {}", own[..own.len().min(20)].join(", ")),
        (true, true) => format!("{what} {name}"),
    }
}
