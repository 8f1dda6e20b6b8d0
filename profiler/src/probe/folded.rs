//! Tells where a compiler or a linker has given several functions one body, so that a probe hits for all.

use std::collections::{BTreeMap, BTreeSet};

use gimli::constants::*;

use super::debug_info::Die;
use super::definition::Point;
use super::pattern::Pattern;
use super::subject::Subject;
use crate::clones::without_suffixes;
use crate::symbols::demangle;

const MAX_SHOWN: usize = 3;

/// For the first few such bodies that hold one of these addresses.
pub fn notes(subject: &Subject, point: &Point, addresses: impl Iterator<Item = u64>) -> Vec<String> {
    let symbols = subject.symbols();
    let starts = addresses.filter_map(|address| Some(subject.function_at(address)?.start));
    let mut bodies: BTreeMap<_, _> = starts.map(|start| (start, Vec::new())).collect();
    for symbol in &symbols {
        if let Some(names) = bodies.get_mut(&symbol.start) {
            names.push(without_suffixes(&symbol.name));
        }
    }
    // The overloads and instances of one name are counted together anyway.
    let pattern = if let Point::Function(name, _) = point { Some(Pattern::new(&name.name)) } else { None };
    let is_meant = |symbol: &&[u8]| {
        pattern.as_ref().is_some_and(|pattern| !pattern.is_glob() && pattern.fits_symbol(symbol))
    };
    let note = |(start, symbols): (u64, Vec<&[u8]>)| {
        (symbols.len() > 1 && !symbols.iter().all(is_meant)).then_some(())?;
        let functions = symbols.into_iter().filter(|symbol| is_function(subject, start, symbol));
        let names: BTreeSet<_> = functions.map(|symbol| String::from(demangle(symbol))).collect();
        let more = if names.len() > MAX_SHOWN { " and others" } else { "" };
        let shown: Vec<_> = names.into_iter().take(MAX_SHOWN).collect();
        (shown.len() > 1).then(|| {
            format!(
                "{}{more} were folded into one function, so a hit may be of any of them",
                shown.join(", ")
            )
        })
    };
    bodies.into_iter().filter_map(note).take(MAX_SHOWN).collect()
}

/// In C, a symbol may be only another name for a function, as `malloc` is for `__libc_malloc`.
fn is_function(subject: &Subject, start: u64, symbol: &[u8]) -> bool {
    let is_defined = |die: Die| {
        let declaration = die.lineage().last().unwrap_or(die);
        let mut functions = declaration.root().children_with(DW_TAG_subprogram);
        functions.any(|other| other.own(DW_AT_declaration).is_none() && other.name() == Some(symbol))
    };
    symbol.starts_with(b"_Z")
        || symbol.starts_with(b"_R")
        || subject.debug_info().and_then(|info| info.function_at(start)).is_some_and(is_defined)
}
