//! Finds every copy of the functions that a name means: in the symbols, and inlined.

use anyhow::{Result, bail};
use gimli::constants::*;
use hashbrown::HashSet;
use object::elf::STT_GNU_IFUNC;
use object::read::elf::{ElfFile64, Sym};
use object::{Endianness, Object, ObjectSymbol};
use rayon::prelude::*;

use super::code::Code;
use super::debug_info::Die;
use super::definition::FunctionName;
use super::pattern::{Fit, Pattern, without_generics};
use super::subject::Subject;
use crate::binary::Elf;
use crate::clones::{PARTS, find_suffix, without_suffixes};
use crate::symbols::demangle;
use crate::text::{nearest_few, printable};

pub struct FunctionCopy<'a> {
    /// As the source spells it.
    pub name: String,
    pub entry: u64,
    pub die: Option<Die<'a>>,
    pub is_inlined: bool,
    /// It holds lines of the function, but no call starts there.
    pub is_part: bool,
}

/// Never empty, and in order of address.
pub fn find<'a>(subject: &'a Subject, wanted: &FunctionName) -> Result<Vec<FunctionCopy<'a>>> {
    let pattern = Pattern::new(&wanted.name);
    let mut found = in_symbols(subject, wanted, &pattern)?;
    if let Some(info) = subject.debug_info() {
        // `malloc` may be another name for the `__libc_malloc` that the source has.
        let aliased =
            found.iter().filter(|_| !pattern.is_glob()).filter_map(|(_, copy)| info.function_at(copy.entry));
        let aliased: Vec<_> = aliased.filter_map(|die| Some((die.name()?, die.declared_at()))).collect();
        let is_alias = |name: &[u8]| aliased.iter().any(|(own, _)| *own == name);
        let fit = |die: Die<'a>| {
            let name = die.full_name();
            let is_same =
                die.name().is_some_and(is_alias) && aliased.contains(&(die.name()?, die.declared_at()));
            let by_name = || {
                die.symbol()
                    .and_then(|symbol| pattern.fit_symbol(symbol))
                    .map(|(fit, _)| fit)
                    .or_else(|| pattern.fit(&name))
            };
            Some((by_name().filter(|_| wanted.version.is_none()), is_same, name.clone(), die))
                .filter(|found| found.0.is_some() || is_same)
        };
        let described: Vec<_> = info
            .copies(|name| pattern.may_fit(name) || is_alias(name))
            .into_par_iter()
            .filter_map(fit)
            .collect();
        let in_symbols: HashSet<u64> = found.iter().map(|(_, copy)| copy.entry).collect();
        let alias_fit = found.iter().map(|(fit, _)| *fit).max();
        let has_symbols = !found.is_empty();
        for (fit, is_same, name, die) in described {
            let Some(entry) = die.entry().filter(|&entry| subject.is_present(entry)) else { continue };
            let is_inlined = die.tag == DW_TAG_inlined_subroutine;
            if !is_inlined && in_symbols.contains(&entry) {
                found
                    .iter_mut()
                    .filter(|(_, copy)| copy.entry == entry && !copy.is_inlined)
                    .for_each(|(_, copy)| copy.die = Some(die));
                continue;
            }
            // Wrappers go on to the function itself. Other versions of a symbol were left out on purpose.
            let is_wrapper = die.own(DW_AT_trampoline).is_some()
                || (has_symbols && die.number(DW_AT_artificial) == Some(1));
            let symbol = subject.function_at(entry).filter(|_| !is_inlined);
            let is_part = if is_inlined {
                is_inlined_into_itself(die)
            } else {
                symbol.as_ref().is_some_and(|symbol| find_suffix(&symbol.name, &PARTS).is_some())
            };
            let is_exported = || {
                symbol.is_some_and(|symbol| !symbol.name.contains(&b'.'))
                    && has_symbols
                    && die.number(DW_AT_external) == Some(1)
            };
            if let Some(fit) =
                fit.max(alias_fit.filter(|_| is_same)).filter(|_| !is_wrapper && !is_exported())
            {
                found.push((fit, FunctionCopy { name, entry, die: Some(die), is_inlined, is_part }));
            }
        }
        for (_, copy) in found.iter_mut().filter(|(_, copy)| copy.die.is_none() && !pattern.is_glob()) {
            copy.die = info.function_at(copy.entry);
        }
    }
    if let Some(file) = &wanted.file {
        subject.needed_debug_info()?;
        found.retain(|(_, copy)| {
            copy.die.and_then(Die::declared_at).is_some_and(|(path, _)| path.ends_with(file))
        });
    }
    let best = found.iter().map(|(fit, _)| *fit).max();
    let mut copies: Vec<_> =
        found.into_iter().filter(|(fit, _)| Some(*fit) == best).map(|(_, copy)| copy).collect();
    copies.sort_by_key(|copy| (copy.entry, copy.is_part, copy.is_inlined));
    copies.dedup_by_key(|copy| (copy.entry, copy.is_part));
    if copies.is_empty() {
        bail!(unknown(subject, wanted));
    }
    Ok(copies)
}

/// gcc splits a function, and may then inline the second part again, as if called from its declaration.
fn is_inlined_into_itself(die: Die) -> bool {
    let place = |[line, column]: [DwAt; 2]| [die.number(line), die.number(column)];
    die.is_optimised_by_gcc()
        && place([DW_AT_call_line, DW_AT_call_column]) == place([DW_AT_decl_line, DW_AT_decl_column])
        && die.number(DW_AT_call_file).and_then(|file| die.unit.file(file))
            == die.declared_at().map(|(file, _)| file)
}

fn in_symbols<'a>(
    subject: &'a Subject,
    wanted: &FunctionName,
    pattern: &Pattern,
) -> Result<Vec<(Fit, FunctionCopy<'a>)>> {
    let fit = |symbol: &crate::perfdata::extension::NamedRange| {
        let (fit, name) = pattern.fit_symbol(&symbol.name)?;
        let is_part = find_suffix(&symbol.name, &PARTS).is_some() && *symbol.name != *wanted.name.as_bytes();
        Some((fit, FunctionCopy { name, entry: symbol.start, die: None, is_inlined: false, is_part }))
    };
    let mut found: Vec<_> = subject.symbols().par_iter().filter_map(fit).collect();
    found.retain(|(_, copy)| subject.is_present(copy.entry));

    let versions = subject.elf.as_ref().and_then(|elf| versions_of(elf, pattern)).unwrap_or_default();
    let is_chosen = |version: &Version| {
        wanted.version.as_ref().map_or(version.is_default, |wanted| *wanted == version.name)
    };
    if let Some(version) =
        wanted.version.as_ref().filter(|_| !found.is_empty() && !versions.iter().any(is_chosen))
    {
        let all: Vec<_> = versions.iter().map(|version| version.name.as_str()).collect();
        bail!(
            "{} has no version {version}: it has {}",
            wanted.name,
            if all.is_empty() { "none".to_owned() } else { all.join(", ") }
        );
    }
    if versions.iter().any(is_chosen) && (wanted.version.is_some() || !pattern.is_glob()) {
        let has = |entry, chosen| {
            versions.iter().any(|version| version.address == entry && is_chosen(version) == chosen)
        };
        found.retain(|(_, copy)| {
            has(copy.entry, true) || (wanted.version.is_none() && !has(copy.entry, false))
        });
    }

    let resolvers = resolvers(subject);
    for (fit, resolver) in
        found.extract_if(.., |(_, copy)| resolvers.contains(&copy.entry)).collect::<Vec<_>>()
    {
        let implementations = Code::of(subject, resolver.entry)
            .map(|code| code.functions_named_in(subject))
            .unwrap_or_default();
        if implementations.is_empty() && !pattern.is_glob() {
            bail!(
                "{} is an IFUNC whose implementations are not in {}, as with those in the vDSO",
                resolver.name,
                subject.name
            );
        }
        found.extend(
            implementations
                .into_iter()
                .map(|entry| (fit, FunctionCopy { name: resolver.name.clone(), entry, ..resolver })),
        );
    }
    Ok(found)
}

struct Version {
    address: u64,
    name: String,
    is_default: bool,
}

fn versions_of(elf: &Elf, pattern: &Pattern) -> Option<Vec<Version>> {
    let file = ElfFile64::<Endianness>::parse(&*elf.bytes).ok()?;
    let (endian, table) =
        (file.endian(), file.elf_section_table().versions(file.endian(), file.data()).ok()??);
    let own = file.dynamic_symbols().filter(|symbol| {
        !symbol.is_undefined() && symbol.name_bytes().is_ok_and(|name| pattern.fits_symbol(name))
    });
    let versions = own.filter_map(|symbol| {
        let index = table.version_index(endian, symbol.index());
        Some(Version {
            address: symbol.address(),
            name: printable(table.version(index).ok()??.name()).into_owned(),
            is_default: !index.is_hidden(),
        })
    });
    Some(versions.collect())
}

/// The symbol of an IFUNC is that of the function that chooses its implementation.
fn resolvers(subject: &Subject) -> HashSet<u64> {
    let files = subject
        .elf
        .iter()
        .chain(&subject.debug)
        .filter_map(|elf| ElfFile64::<Endianness>::parse(&*elf.bytes).ok());
    let of_file = |file: ElfFile64<Endianness>| {
        let all = file.elf_symbol_table().iter().chain(file.elf_dynamic_symbol_table().iter());
        all.filter(|symbol| symbol.st_type() == STT_GNU_IFUNC)
            .map(|symbol| symbol.st_value(file.endian()))
            .collect::<Vec<_>>()
    };
    files.flat_map(of_file).collect()
}

/// The names of all functions that have symbols, in order.
pub fn all_names(subject: &Subject, is_mangled: bool) -> Vec<String> {
    let name = |symbol: &[u8]| {
        if is_mangled { printable(symbol).into_owned() } else { demangle(without_suffixes(symbol)).into() }
    };
    let mut names: Vec<String> = subject
        .symbols()
        .par_iter()
        .filter(|symbol| !symbol.name.is_empty())
        .map(|symbol| name(&symbol.name))
        .collect();
    names.par_sort_unstable();
    names.dedup();
    names
}

fn unknown(subject: &Subject, wanted: &FunctionName) -> String {
    let place = wanted.file.as_ref().map(|file| format!(" in {file}")).unwrap_or_default();
    let start = format!("{} has no function {}{place}", subject.name, wanted.name);
    let is_imported = subject.elf.as_ref().and_then(Elf::object).is_some_and(|object| {
        object.dynamic_symbols().any(|symbol| symbol.is_undefined() && symbol.name() == Ok(&wanted.name))
    });
    if is_imported {
        return format!("{start}, but calls it in a library: give -x that library, which ldd names");
    }
    let mut names: Vec<_> = all_names(subject, false).iter().map(|name| without_generics(name)).collect();
    if let Some(info) = subject.debug_info() {
        let is_near = |name: &[u8]| !nearest_few(&wanted.name, [&*String::from_utf8_lossy(name)]).is_empty();
        names.extend(info.copies(is_near).into_iter().map(Die::label));
    }
    // By as much of each name as was typed.
    let depth = wanted.name.matches("::").count() + 1;
    let ends = names
        .iter()
        .map(|name| name.rmatch_indices("::").nth(depth - 1).map_or(&name[..], |(at, _)| &name[at + 2..]));
    let near = nearest_few(&wanted.name, ends);
    let hint = if near.is_empty() {
        "`prof probe -F` lists those it has".to_owned()
    } else {
        format!("the nearest are {}", near.join(", "))
    };
    match subject.needed_debug_info() {
        Ok(_) => format!("{start}: {hint}"),
        Err(advice) => format!("{start}: {hint}. Static and inlined functions may be hidden: {advice}"),
    }
}

#[test]
fn names_fit_as_their_source_spells_them() {
    for (pattern, name, fit) in [
        ("shop::handle", "shop::handle<std::pair<int, int> >", Some(Fit::Whole)),
        ("shop::handle", "app::shop::handle::<u8>", Some(Fit::End)),
        ("Cart::drop", "<app::Cart<T> as core::ops::Drop>::drop", Some(Fit::End)),
        ("Cart::operator<", "Cart<int>::operator<", Some(Fit::Whole)),
        ("max<int>", "max<long>", None),
        ("handle", "(anonymous namespace)::handle", Some(Fit::Whole)),
        ("handle", "unhandle", None),
        ("str*", "strlen", Some(Fit::Whole)),
    ] {
        assert!(Pattern::new(pattern).fit(name) == fit, "{pattern} for {name}");
    }
}
