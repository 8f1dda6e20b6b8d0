//! Resolves a definition: each place that it means, where to stop for it, and what to read there.

use anyhow::{Context, Result, bail, ensure};
use gimli::constants::*;
use wildmatch::WildMatch;

use super::code::Code;
use super::debug_info::Die;
use super::definition::{Argument, Definition, Point, Position, Root};
use super::functions::FunctionCopy;
use super::lines::Lines;
use super::location::{Missing, Stop};
use super::object::{Scope, SiteKind};
use super::pattern::{Pattern, without_generics};
use super::shapes::{Shape, Value};
use super::subject::Subject;
use super::traps::{self, Trap};
use super::variables::{self, Wanted};
use super::{folded, functions, usdt};
use crate::cpu::Prologue;
use crate::expr::Expr;
use crate::text::{count, nearest_few};

/// Each costs the kernel a breakpoint, and the time to take it out again.
const MAX_SITES: usize = 10_000;

/// One copy of a function or of a line.
pub struct Site {
    /// The name that its event has unless the user gives one.
    pub name: String,
    pub group: Option<String>,
    /// `main+12`
    pub label: String,
    pub traps: Vec<Trap>,
}

/// A place in the code, before anything is read there.
pub struct Spot<'a> {
    pub name: String,
    pub address: u64,
    pub function: Option<Die<'a>>,
    pub outer: Option<Die<'a>>,
    /// Whether the call is meant, and not a line that starts at the same instruction.
    pub is_call: bool,
}

pub struct Resolver<'a> {
    pub subject: &'a Subject,
    /// Whether a function's site is each of its returns, with the time since its entry.
    pub times_calls: bool,
    pub notes: Vec<String>,
}

impl<'a> Resolver<'a> {
    /// Never empty.
    pub fn resolve(&mut self, definition: &Definition) -> Result<Vec<Site>> {
        let (arguments, subject) = (&definition.arguments[..], self.subject);
        let is_glob =
            matches!(&definition.point, Point::Function(name, _) if Pattern::new(&name.name).is_glob());
        let results: Vec<Result<Site>> = match &definition.point {
            Point::Function(name, position @ (Position::Entry | Position::Return))
                if self.times_calls || *position == Position::Return =>
            {
                let mut copies = functions::find(subject, name)?;
                let inlined = copies.iter().filter(|copy| copy.is_inlined && !copy.is_part).count() as u64;
                copies.retain(|copy| !copy.is_inlined && !copy.is_part);
                ensure!(
                    !copies.is_empty(),
                    "{} is inlined wherever it is called, and so never returns: probe its last line, or its caller",
                    name.name
                );
                self.notes.extend((inlined > 0).then(|| {
                    format!(
                        "left out {} of {}, where nothing returns",
                        count(inlined, "inlined call"),
                        name.name
                    )
                }));
                check_count(copies.len())?;
                self.notes.extend(folded::notes(
                    subject,
                    &definition.point,
                    copies.iter().map(|copy| copy.entry),
                ));
                copies
                    .iter()
                    .map(|copy| self.returns_of(copy, name_for(&name.name, &copy.name), arguments))
                    .collect()
            }
            _ if self.times_calls => bail!("--latency times a whole function: give its name alone"),
            Point::Static { provider, name } => self.static_sites(provider, name, arguments)?,
            point => {
                let spots = spots(subject, point)?;
                self.notes.extend(folded::notes(subject, point, spots.iter().map(|spot| spot.address)));
                spots.iter().map(|spot| self.site_at(spot, arguments)).collect()
            }
        };
        // A glob covers what it can.
        let (sites, errors): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
        let left_out = errors.len() as u64;
        match errors.into_iter().next().and_then(Result::err) {
            Some(error) if sites.is_empty() || !is_glob => return Err(error),
            Some(error) => self
                .notes
                .push(format!("left out {}, such as this one: {error:#}", count(left_out, "function"))),
            None => {}
        }
        Ok(sites.into_iter().flatten().collect())
    }

    fn static_sites(
        &mut self,
        provider: &str,
        name: &str,
        arguments: &[Argument],
    ) -> Result<Vec<Result<Site>>> {
        let (subject, wanted) = (self.subject, format!("sdt_{provider}:{name}"));
        let all = subject.elf.as_ref().map(usdt::all).unwrap_or_default();
        let names: Vec<_> = all.iter().map(|probe| format!("{}:{}", probe.group(), probe.name)).collect();
        let pattern = WildMatch::new(&wanted);
        let chosen = all
            .iter()
            .zip(&names)
            .filter(|(probe, name)| pattern.matches(name) && subject.is_present(probe.address));
        let sites = chosen.map(|(probe, _)| {
            let numbered = (1..=probe.operands.len()).map(|number| Argument {
                name: None,
                root: Root::Numbered(number),
                steps: Vec::new(),
                cast: None,
            });
            let arguments = if arguments.is_empty() { numbered.collect() } else { arguments.to_vec() };
            let names_variables = arguments
                .iter()
                .any(|argument| matches!(&argument.root, Root::Variable(name) if !name.starts_with("arg")));
            let spot = if names_variables {
                spot_at(subject, String::new(), probe.address, None)
            } else {
                Spot {
                    name: String::new(),
                    address: probe.address,
                    function: None,
                    outer: None,
                    is_call: false,
                }
            };
            let scope = Scope {
                stop: self.stop(&spot, probe.address),
                function: spot.function,
                kind: SiteKind::Static(&probe.operands),
            };
            let mut values = scope
                .values(&arguments, &mut self.notes)
                .with_context(|| format!("cannot read the values of {wanted}"))?;
            let mut traps = traps::marks_at_entry(subject, spot.outer.and_then(Die::entry), &mut values)?;
            self.note_missing(&values);
            traps.push(Trap::new(
                subject,
                probe.address,
                probe.semaphore,
                Vec::new(),
                Some((probe.address, values)),
            )?);
            Ok(Site {
                name: probe.name.clone(),
                group: Some(probe.group()),
                label: subject.label(probe.address),
                traps,
            })
        });
        let sites: Vec<_> = sites.collect();
        let near = nearest_few(&wanted, names.iter().map(String::as_str));
        let hint = if near.is_empty() {
            "`prof list -x FILE sdt` lists those it has".to_owned()
        } else {
            format!("the nearest are {}", near.join(", "))
        };
        ensure!(!sites.is_empty(), "{} has no static probe {wanted}: {hint}", subject.name);
        Ok(sites)
    }

    fn stop(&self, spot: &Spot<'a>, address: u64) -> Stop<'a> {
        let is_entry = self
            .subject
            .function_at(address)
            .is_some_and(|function| function.start == address && !function.name.ends_with(b".cold"));
        Stop { subject: self.subject, address, outer: spot.outer, is_entry }
    }

    /// Where a spot's variables are to be looked up: after the prologue, if DWARF describes them only from there on.
    pub fn scope(&self, spot: &Spot<'a>) -> Scope<'a> {
        let is_entry = spot
            .function
            .is_some_and(|function| Some(function) == spot.outer && function.entry() == Some(spot.address));
        let body = spot.outer.filter(|_| is_entry && !self.subject.is_kernel()).and_then(body_of);
        Scope {
            stop: self.stop(spot, body.unwrap_or(spot.address)),
            function: spot.function,
            kind: SiteKind::Code { is_call: spot.is_call },
        }
    }

    fn site_at(&mut self, spot: &Spot<'a>, arguments: &[Argument]) -> Result<Site> {
        let (subject, label) = (self.subject, self.subject.label(spot.address));
        let code = Code::of(subject, spot.address);
        let entry = code
            .as_ref()
            .filter(|_| subject.is_go())
            .map_or(spot.address, |code| code.after_stack_check(spot.address));
        let is_raw = |argument: &Argument| needs_no_variable(&argument.root);
        let at_entry =
            Scope { stop: Stop { address: entry, ..self.stop(spot, spot.address) }, ..self.scope(spot) };
        let scope = if arguments.iter().all(is_raw) || subject.is_go() { at_entry } else { self.scope(spot) };
        let mut address = scope.stop.address;
        let prologue =
            code.as_ref().filter(|_| address != entry).and_then(|code| code.prologue(entry, address));
        let (mut values, mut undone) = (Vec::new(), Vec::new());
        for (argument, position) in arguments.iter().zip(1..) {
            // Registers mean those at the entry, wherever the variables are looked up.
            let own = if is_raw(argument) { at_entry } else { scope };
            own.add_argument(argument, position, &mut values, &mut self.notes)
                .with_context(|| format!("cannot read the values at {label}"))?;
            let new = &values[undone.len()..];
            undone.extend(new.iter().map(|value| {
                if own.stop.address == entry {
                    Some(value.parts.clone())
                } else {
                    undo(prologue.as_ref(), value)
                }
            }));
        }
        let can_stay = !arguments.iter().any(is_raw)
            && code.as_ref().is_some_and(|code| code.loops_to(address).next().is_none());
        if undone.iter().all(Option::is_some) || !can_stay {
            address = entry;
            values
                .iter_mut()
                .zip(undone)
                .for_each(|(value, parts)| value.parts = parts.unwrap_or(Err(Missing::OptimizedOut)));
        }
        self.note_missing(&values);
        let begins_call =
            address == entry && spot.function == spot.outer && self.stop(spot, spot.address).is_entry;
        let mut traps = traps::marks_at_entry(subject, spot.outer.and_then(Die::entry), &mut values)?;
        traps.extend(traps::at(subject, address, begins_call, Vec::new(), Some((spot.address, values)))?);
        Ok(Site { name: spot.name.clone(), group: None, label, traps })
    }

    fn returns_of(&mut self, copy: &FunctionCopy<'a>, name: String, arguments: &[Argument]) -> Result<Site> {
        let (subject, times_calls) = (self.subject, self.times_calls);
        let spot = Spot { name, address: copy.entry, function: copy.die, outer: copy.die, is_call: true };
        let read = |address, missing| {
            let scope = Scope {
                stop: Stop { is_entry: false, ..self.stop(&spot, address) },
                function: copy.die,
                kind: SiteKind::Return(missing),
            };
            let values = scope
                .values(arguments, &mut self.notes)
                .with_context(|| format!("cannot read the values at the return from {}", copy.name))?;
            self.note_missing(&values);
            self.notes.extend(missing.filter(|_| times_calls).map(|_| {
                format!(
                    "a call of {} that ends by jumping to another file is timed up to that jump",
                    copy.name
                )
            }));
            Ok(values)
        };
        let traps = traps::at_returns(subject, copy.entry, times_calls, read)
            .with_context(|| format!("cannot probe the return from {}", copy.name))?;
        Ok(Site {
            name: spot.name + if times_calls { "" } else { "__return" },
            group: None,
            label: subject.label(copy.entry),
            traps,
        })
    }

    fn note_missing(&mut self, values: &[Value]) {
        self.notes.extend(
            values
                .iter()
                .filter_map(|value| Some(format!("{} {}", value.name, value.parts.as_ref().err()?.cause()?))),
        );
    }
}

fn needs_no_variable(root: &Root) -> bool {
    match root {
        Root::Memory(_, inner) => needs_no_variable(inner),
        _ => matches!(root, Root::Register(_) | Root::Numbered(_)),
    }
}

/// A value's parts as they are before the prologue.
fn undo(prologue: Option<&Prologue>, value: &Value) -> Option<Result<Vec<Expr>, Missing>> {
    let Ok(parts) = &value.parts else { return Some(value.parts.clone()) };
    let is_text = matches!(value.shape, Shape::Text { .. });
    let undone = parts.iter().enumerate().map(|(index, part)| {
        if is_text && index == 0 { prologue?.undo_address(part) } else { prologue?.undo(part) }
    });
    undone.map(|part| part.filter(Expr::fits)).collect::<Option<_>>().map(Ok)
}

/// The end of a function's prologue, if a parameter has one place for the whole function, which holds only from there.
fn body_of(function: Die) -> Option<u64> {
    let (entry, ranges) = (function.entry()?, function.ranges());
    let has_one_place =
        |variable: &Die| variable.own(DW_AT_location).is_some_and(|place| place.exprloc_value().is_some());
    (!function.is_optimised_by_gcc()
        && variables::locals(function, entry, Wanted::All).iter().any(has_one_place))
    .then_some(())?;
    let rows = function.unit.rows();
    let own = rows[rows.partition_point(|row| row.address < entry)..]
        .iter()
        .take_while(|row| ranges.iter().any(|range| range.contains(&row.address)));
    own.clone()
        .find(|row| row.ends_prologue)
        .or_else(|| own.clone().find(|row| row.address > entry))
        .map(|row| row.address)
}

fn check_count(sites: usize) -> Result<()> {
    ensure!(sites <= MAX_SITES, "it has {sites} sites, and a probe may have {MAX_SITES}: narrow it");
    Ok(())
}

/// The places that anything but a return or a static probe means. Never empty.
pub fn spots<'a>(subject: &'a Subject, point: &Point) -> Result<Vec<Spot<'a>>> {
    let of_lines = |all: &[Lines<'a>], line: u32, what: &str| {
        let found = all
            .iter()
            .flat_map(|lines| lines.find(subject, line.saturating_add(lines.declared.unwrap_or(0))));
        let spot = |statement: super::lines::Statement<'a>| Spot {
            name: format!(
                "{}_L{line}",
                name_for(
                    if all[0].declared.is_some() { what } else { "*" },
                    &statement.function.unwrap_or(statement.outer).full_name()
                )
            ),
            address: statement.row.address,
            function: statement.function,
            outer: Some(statement.outer),
            is_call: false,
        };
        Some(found.map(spot).collect::<Vec<_>>()).filter(|spots| !spots.is_empty()).with_context(|| {
            format!(
                "line {line} of {what} has no code: the nearest lines that have are {}",
                Lines::nearest(all, line)
            )
        })
    };
    let spots = match point {
        Point::Line { file, line } => of_lines(&Lines::of_file(subject, file)?, *line, file)?,
        Point::Function(name, Position::Line(line)) => {
            of_lines(&Lines::of_functions(subject, &functions::find(subject, name)?)?, *line, &name.name)?
        }
        Point::Function(name, Position::Offset(offset)) => {
            let copies =
                functions::find(subject, name)?.into_iter().filter(|copy| !copy.is_part && !copy.is_inlined);
            let spot = |copy: FunctionCopy<'a>| {
                let size = subject
                    .function_at(copy.entry)
                    .map_or(0, |function| function.start + function.size - copy.entry);
                ensure!(*offset < size, "{} has only {size} bytes", copy.name);
                Ok(spot_at(subject, name_for(&name.name, &copy.name), copy.entry + offset, copy.die))
            };
            copies.map(spot).collect::<Result<_>>()?
        }
        Point::Function(name, _) => {
            let copies = functions::find(subject, name)?.into_iter().filter(|copy| !copy.is_part);
            let spot = |copy: FunctionCopy<'a>| Spot {
                name: name_for(&name.name, &copy.name),
                address: copy.entry,
                function: copy.die,
                outer: copy
                    .die
                    .and_then(|die| if copy.is_inlined { die.function_at(copy.entry) } else { Some(die) }),
                is_call: true,
            };
            copies.map(spot).collect()
        }
        Point::Address(address) => {
            ensure!(subject.is_present(*address), "{address:#x} is not in the code of {}", subject.name);
            vec![spot_at(subject, format!("abs_{address:x}"), *address, None)]
        }
        Point::Static { .. } => {
            bail!("a static probe has its arguments, arg1 and so on: give a function or a line")
        }
    };
    ensure!(
        !spots.is_empty(),
        "no call of it begins anywhere: it is only inlined, or a part of another function"
    );
    check_count(spots.len())?;
    Ok(spots)
}

/// With the variables of `function`, or else of the innermost one there.
fn spot_at<'a>(subject: &'a Subject, name: String, address: u64, function: Option<Die<'a>>) -> Spot<'a> {
    let outer = function.or_else(|| subject.debug_info()?.function_at(address));
    let innermost = || outer?.scopes_at(address).into_iter().rfind(|scope| scope.tag != DW_TAG_lexical_block);
    Spot { name, address, function: function.or_else(innermost), outer, is_call: false }
}

/// An event is called what the user typed, unless that is a glob or a symbol.
fn name_for(typed: &str, function: &str) -> String {
    event_name(if Pattern::new(typed).is_glob() || typed.starts_with("_Z") || typed.starts_with("_R") {
        function
    } else {
        typed
    })
}

/// `shop_handle` for `shop::handle<T>`.
fn event_name(function: &str) -> String {
    let plain = spell_operators(&without_generics(function));
    let words: Vec<_> = plain
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
        .collect();
    Some(words.join("_")).filter(|name| !name.is_empty()).unwrap_or("unnamed".to_owned())
}

/// C++'s operators and destructors differ only in their signs, which a name cannot have.
fn spell_operators(function: &str) -> String {
    // Each comes before those that it begins with.
    const WORDS: &str = "<=>:cmp <<=:shl_assign >>=:shr_assign ->*:arrow_star ==:eq !=:ne <=:le >=:ge <<:shl >>:shr \
        &&:and ||:or ++:inc --:dec ->:arrow ():call []:index +=:add_assign -=:sub_assign *=:mul_assign \
        /=:div_assign %=:rem_assign &=:and_assign |=:or_assign ^=:xor_assign <:lt >:gt +:add -:sub *:mul /:div \
        %:rem &:bitand |:bitor ^:xor ~:compl !:not =:assign ,:comma";
    let spell = |rest: &str| {
        let mut words = WORDS.split(' ').filter_map(|pair| pair.split_once(':'));
        words
            .find_map(|(sign, word)| Some(format!(" {word} {}", rest.strip_prefix(sign)?)))
            .unwrap_or_else(|| rest.replace("[]", " array"))
    };
    let mut parts = function.split("operator");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |all, rest| all + "operator" + &spell(rest)).replace('~', "destroy ")
}

#[test]
fn operators_and_destructors_have_their_own_names() {
    for (function, name) in [
        ("shop::Cart<int>::operator==", "shop_Cart_operator_eq"),
        ("Cart::operator<", "Cart_operator_lt"),
        ("Cart::operator<<=", "Cart_operator_shl_assign"),
        ("Cart::operator~", "Cart_operator_compl"),
        ("operator new[]", "operator_new_array"),
        ("Cart::~Cart", "Cart_destroy_Cart"),
        ("find_operator_in", "find_operator_in"),
    ] {
        assert_eq!(event_name(function), name);
    }
}
