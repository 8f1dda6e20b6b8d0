//! From a probe's arguments to the values that are read at one site.

use anyhow::{Context, Result, anyhow, bail, ensure};
use gimli::constants::*;
use profiler_common::cpu::native::register::SP;

use super::debug_info::Die;
use super::definition::{Argument, Root, Step};
use super::location::{Content, Location, Missing};
use super::object::{Object, Scope, SiteKind, content_of};
use super::shapes::{MAX_NESTING, MAX_VALUES, Shape, Value};
use super::types::{Type, all_members, count_floats, find_member, is_returned_in_memory};
use super::usdt;
use super::variables::{self, Wanted};
use crate::cpu::native::{self, ARGUMENT_REGISTERS, CALL_BYTES, RESULT_BUFFER_REGISTER, RESULT_REGISTERS};
use crate::expr::Expr;
use crate::text::{free_name, identifier, nearest_few};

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
            let name = identifier(&values[index].name);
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
            (Root::Register(name), _) => {
                raw(Content::Value(native::register(name, self.stop.address).with_context(|| {
                    format!("there is no register %{name}: try {}", native::SOME_REGISTERS)
                })?))
            }
            (Root::Numbered(number), SiteKind::Code { .. }) if self.stop.is_entry => {
                raw(match ARGUMENT_REGISTERS.get(number - 1) {
                    Some(&register) => Content::Value(Expr::Register(register)),
                    None => Content::Memory(
                        Expr::Register(SP)
                            .plus(CALL_BYTES + 8 * (number - ARGUMENT_REGISTERS.len() - 1) as u64),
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
        // x86-64 has this address in rax too, but LLVM spares an internal function that.
        let buffer = Expr::AtEntry(RESULT_BUFFER_REGISTER, Box::new(Expr::Register(SP).plus(CALL_BYTES)));
        let in_registers = Location::of_pieces(vec![(0..8, register(0)), (8..16, register(1))]);
        let location = match (&kind, kind.size().unwrap_or(32)) {
            _ if let Some(cause) = missing => Content::Missing(cause).into(),
            _ if is_changed => Content::Missing(Missing::OptimizedOut).into(),
            (Type::Float(_), _) => Content::Missing(Missing::InVectorRegister).into(),
            (Type::Record(record), _)
                if in_memory(*record) != Some(true)
                    && count_floats(&kind, 0)
                        .is_some_and(|count| (1..native::MAX_VECTOR_RESULTS + 1).contains(&count)) =>
            {
                Content::Missing(Missing::InVectorRegister).into()
            }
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

    pub(super) fn pointee(&self, pointer: &Object<'a>) -> Object<'a> {
        let location = match pointer.location.start() {
            (Content::PointerTo(variable, offset), 0) => self.stop.locate(variable).plus(offset),
            _ => content_of(pointer.location.read(8).map(Content::Memory)).into(),
        };
        Object::new(location, pointer.kind.as_ref().and_then(Type::element))
    }

    /// A reference stands for what it refers to.
    pub(super) fn referent(&self, object: Object<'a>) -> Object<'a> {
        let follow = |object: &Object<'a>| {
            matches!(object.kind, Some(Type::Pointer { is_reference: true, .. }))
                .then(|| self.pointee(object))
        };
        std::iter::successors(Some(object), follow).take(MAX_NESTING + 1).last().expect("it has the first")
    }

    pub(super) fn step(&self, object: Object<'a>, step: &Step) -> Result<Object<'a>> {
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
}

/// The error for a variable that a site does not have.
#[derive(Debug)]
struct Unknown(String);

impl std::fmt::Display for Unknown {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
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
