//! Finds the instructions at which a line of source begins, once for each time that it runs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use gimli::constants::*;
use rayon::prelude::*;

use super::code::Code;
use super::debug_info::{Die, Row};
use super::functions::FunctionCopy;
use super::subject::Subject;
use crate::text::{nearest_few, printable_path};

#[derive(Clone, Copy)]
pub struct Statement<'a> {
    pub row: Row,
    /// The function that holds the instruction.
    pub outer: Die<'a>,
    /// The copy, whole or inlined, of the function that has the line. gcc may put a line outside it.
    pub function: Option<Die<'a>>,
}

/// The code of one source file, or of one function in it.
pub struct Lines<'a> {
    pub file: PathBuf,
    /// The line of the function's declaration, from which its lines are counted.
    pub declared: Option<u32>,
    /// The top entries of the units that use the file, and its numbers in each.
    units: Vec<(Die<'a>, Vec<u64>)>,
}

fn numbers_of(root: Die, file: &Path) -> Vec<u64> {
    root.unit.files().filter(|(_, path)| path == file).map(|(number, _)| number).collect()
}

impl<'a> Lines<'a> {
    /// For each file whose path ends so.
    pub fn of_file(subject: &'a Subject, name: &str) -> Result<Vec<Self>> {
        let info = subject.needed_debug_info()?;
        let given = Path::new(name.trim_start_matches("./"));
        let whole = given.canonicalize().ok();
        let files = info
            .roots()
            .flat_map_iter(|root| root.unit.files().map(move |(number, path)| (path, root, number)));
        let mut by_file = BTreeMap::<PathBuf, Vec<(Die, Vec<u64>)>>::new();
        for (path, root, number) in files
            .filter(|(path, ..)| path.ends_with(given) || Some(path) == whole.as_ref())
            .collect::<Vec<_>>()
        {
            let units = by_file.entry(path).or_default();
            match units.last_mut().filter(|(last, _)| *last == root) {
                Some((_, numbers)) => numbers.push(number),
                None => units.push((root, vec![number])),
            }
        }
        if by_file.is_empty() {
            let names = info
                .roots()
                .flat_map_iter(|root| root.unit.files())
                .filter_map(|(_, path)| Some(printable_path(path.file_name()?.as_ref()).into_owned()));
            let names: BTreeSet<_> = names.collect();
            let near = nearest_few(crate::text::base_name(name), names.iter().map(String::as_str));
            let hint = if near.is_empty() {
                String::new()
            } else {
                format!(": the nearest are {}", near.join(", "))
            };
            bail!("{} has no source file {name}{hint}", subject.name);
        }
        Ok(by_file.into_iter().map(|(file, units)| Self { file, declared: None, units }).collect())
    }

    /// For each function that these are copies of.
    pub fn of_functions(subject: &Subject, copies: &[FunctionCopy<'a>]) -> Result<Vec<Self>> {
        subject.needed_debug_info()?;
        let mut by_declaration = BTreeMap::<(PathBuf, u32), Vec<Die>>::new();
        for die in copies.iter().filter_map(|copy| copy.die) {
            if let Some(roots) = die
                .declared_at()
                .map(|place| by_declaration.entry(place).or_default())
                .filter(|roots| !roots.contains(&die.root()))
            {
                roots.push(die.root());
            }
        }
        let all = by_declaration.into_iter().map(|((file, line), roots)| {
            let units = roots.into_iter().map(|root| (root, numbers_of(root, &file))).collect();
            Self { file, declared: Some(line), units }
        });
        Some(all.collect::<Vec<_>>())
            .filter(|all| !all.is_empty())
            .with_context(|| format!("{} has no lines: build its file with -g", copies[0].name))
    }

    fn statements(&self, is_wanted: impl Fn(u32) -> bool + Sync) -> Vec<Statement<'a>> {
        let of_unit = |(root, numbers): &(Die<'a>, Vec<u64>)| {
            let rows =
                root.unit.rows().iter().filter(|row| numbers.contains(&row.file) && is_wanted(row.line));
            rows.filter_map(|&row| self.statement(*root, row)).collect::<Vec<_>>()
        };
        self.units.par_iter().flat_map_iter(of_unit).collect()
    }

    fn statement(&self, root: Die<'a>, row: Row) -> Option<Statement<'a>> {
        let outer = root.function_at(row.address)?;
        let functions =
            outer.scopes_at(row.address).into_iter().filter(|scope| scope.tag != DW_TAG_lexical_block);
        let declared = functions.filter_map(|function| {
            Some((
                function.declared_at().filter(|(file, line)| *file == self.file && *line <= row.line)?.1,
                function,
            ))
        });
        let function = declared.max_by_key(|&(line, _)| line).map(|(_, function)| function);
        Some(Statement { row, outer, function })
    }

    fn is_own(&self, statement: &Statement) -> bool {
        self.declared.is_none_or(|line| {
            statement.function.and_then(Die::declared_at).is_some_and(|(_, own)| own == line)
        })
    }

    /// The lines that can be probed.
    pub fn all(&self) -> BTreeSet<u32> {
        let all = self.statements(|line| line >= self.declared.unwrap_or(0));
        all.iter().filter(|statement| self.is_own(statement)).map(|statement| statement.row.line).collect()
    }

    /// Where a line begins, in each copy of it.
    pub fn find(&self, subject: &Subject, line: u32) -> Vec<Statement<'a>> {
        let mut all = self.statements(|own| own == line);
        all.retain(|statement| subject.is_present(statement.row.address));
        if !all.iter().any(|statement| self.is_own(statement)) {
            return Vec::new();
        }
        let mut copies = Vec::<Vec<Statement>>::new();
        for statement in all {
            let is_stray = statement.function.is_none_or(|function| function == statement.outer)
                && statement.outer.is_optimised_by_gcc();
            let statement = match self.is_own(&statement) {
                true => statement,
                false
                    if is_stray
                        && self.declared
                            > statement.function.and_then(Die::declared_at).map(|(_, line)| line) =>
                {
                    Statement { function: None, ..statement }
                }
                false => continue,
            };
            match copies
                .iter_mut()
                .rfind(|copy| (copy[0].outer, copy[0].function) == (statement.outer, statement.function))
            {
                Some(copy) => copy.push(statement),
                None => copies.push(vec![statement]),
            }
        }
        let mut found: Vec<_> =
            copies.into_iter().flat_map(|copy| first_of_each_run(subject, copy)).collect();
        found.sort_by_key(|statement| statement.row.address);
        found.dedup_by_key(|statement| statement.row.address);
        found
    }

    /// For a message about a line that has no code.
    pub fn nearest(all: &[Self], line: u32) -> String {
        let mut near: Vec<u32> = all
            .iter()
            .flat_map(|lines| lines.all().into_iter().map(|own| own - lines.declared.unwrap_or(0)))
            .collect();
        near.sort_unstable_by_key(|&own| (own.abs_diff(line), own));
        near.dedup();
        near.truncate(4);
        near.sort_unstable();
        near.iter().map(u32::to_string).collect::<Vec<_>>().join(", ")
    }
}

/// A line has many rows: for its parts, and for copies of it, as in an unrolled loop. gcc mostly marks each
/// copy of a statement once. Otherwise, a row counts if it can be reached without passing another.
fn first_of_each_run<'a>(subject: &Subject, mut rows: Vec<Statement<'a>>) -> Vec<Statement<'a>> {
    let Statement { outer, row: first, function } = rows[0];
    // The rows that gcc puts outside their function may be of several inlined calls, one after another.
    let is_each_a_copy =
        outer.has_statement_frontiers() || (function.is_none() && outer.is_optimised_by_gcc());
    let code =
        outer.entry().filter(|_| !is_each_a_copy).and_then(|entry| Some((entry, Code::of(subject, entry)?)));
    let Some((entry, code)) = code else {
        rows.retain(|statement| statement.row.column == first.column);
        return rows;
    };
    let stops: BTreeSet<u64> = rows.iter().map(|statement| statement.row.address).collect();
    let reached = code.first_stops(&[entry], &stops, true);
    let repeats = |row: Row| {
        row.column == first.column
            && code.first_stops(&code.successors(row.address), &stops, false).contains(&row.address)
    };
    rows.retain(|&Statement { row, .. }| reached.contains(&row.address) || repeats(row));
    rows
}
