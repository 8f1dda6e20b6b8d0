//! What `prof probe` shows before anything is defined: functions, lines and variables, in perf's layout.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gimli::constants::DW_AT_type;

use super::definition::{Point, Position, is_source_file};
use super::finder::Finder;
use super::lines::Lines;
use super::location::Content;
use super::pattern::Pattern;
use super::sites::{self, Resolver};
use super::types::type_name;
use super::{functions, variables};
use crate::binary::source::read_source;
use crate::text::{printable, printable_path};

pub fn functions(finder: &Finder, pattern: &str, is_mangled: bool) -> Result<String> {
    let (subject, pattern) = (finder.subject(&finder.source_of(None)?)?, Pattern::new(pattern));
    let names = functions::all_names(&subject, is_mangled)
        .into_iter()
        .filter(|name| pattern.fits_symbol(name.as_bytes()));
    Ok(names.map(|name| name + "\n").collect())
}

/// `with_statics` adds those of each site's unit.
pub fn variables(finder: &Finder, site: &str, with_statics: bool) -> Result<String> {
    let point: Point = site.parse()?;
    ensure!(!matches!(point, Point::Function(_, Position::Return)), "at a return there is only $retval");
    let subject = finder.subject(&finder.source_of(Some(&point))?)?;
    subject.needed_debug_info()?;
    let resolver = Resolver { subject: &subject, times_calls: false, notes: Vec::new() };
    let mut text = format!("Available variables at {}\n", printable(site.as_bytes()));
    for spot in sites::spots(&subject, &point)? {
        let scope = resolver.scope(&spot);
        let statics = spot
            .outer
            .filter(|_| with_statics)
            .map(|outer| variables::statics(outer.root()))
            .unwrap_or_default();
        let line = |variable| {
            let location = scope.variable(variable).location;
            let is_gone =
                (0..64).all(|offset| matches!(location.plus(offset).start().0, Content::Missing(_)));
            format!(
                "\t\t{}\t{}{}\n",
                type_name(variable.reference(DW_AT_type)),
                variable.label(),
                if is_gone { "\t(optimized out)" } else { "" }
            )
        };
        let mut lines: Vec<_> = scope.locals()?.into_iter().chain(statics).map(line).collect();
        lines.sort();
        write!(
            text,
            "\t@<{}>\n{}",
            subject.label(spot.address),
            if lines.is_empty() { "\t\t(No matched variables)\n".to_owned() } else { lines.concat() }
        )?;
    }
    Ok(text)
}

/// `range` is a function or a file, with `:FIRST`, `:FIRST-LAST` or `:FIRST+COUNT` if not all is wanted.
pub fn lines(finder: &Finder, range: &str, source_folder: Option<&Path>) -> Result<String> {
    let bounds = range.rsplit_once(':').and_then(|(name, bounds)| Some((name, parse_bounds(bounds)?)));
    let (name, (first, last)) = bounds.unwrap_or((range, (0, u32::MAX)));
    ensure!(first <= last, "the range of lines runs backwards");
    let point: Point = name.parse()?;
    let subject = finder.subject(&finder.source_of(Some(&point))?)?;
    let all = match &point {
        _ if is_source_file(name) && !name.contains('@') => Lines::of_file(&subject, name)?,
        Point::Function(function, Position::Entry) => {
            Lines::of_functions(&subject, &functions::find(&subject, function)?)?
        }
        _ => bail!("expected FUNCTION or FILE, with :FIRST-LAST or :FIRST+COUNT for some lines"),
    };
    let mut text = String::new();
    for lines in all {
        let (probed, base, path) = (lines.all(), lines.declared.unwrap_or(0), printable_path(&lines.file));
        let source = read_source(&lines.file, source_folder).with_context(|| {
            let numbers: Vec<_> = probed.iter().map(|line| (line - base).to_string()).collect();
            format!(
                "cannot read {path}: name the source's folder with -s. The lines with code are {}",
                numbers.join(", ")
            )
        })?;
        let source = source.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&source);
        let source: Vec<&[u8]> =
            source.strip_suffix(b"\n").unwrap_or(source).split(|&byte| byte == b'\n').collect();
        // Optimised code has no row for the closing brace.
        let last_code = probed.last().map_or(base, |&line| line) as usize;
        let indent = |line: &[u8]| line.iter().take_while(|byte| byte.is_ascii_whitespace()).count();
        let closes = |line: &&[u8]| {
            line.trim_ascii_start().starts_with(b"}")
                && source.get(base.max(1) as usize - 1).is_some_and(|top| indent(line) <= indent(top))
        };
        let end = match lines.declared {
            Some(_) if last_code > base as usize => {
                last_code + source.iter().skip(last_code - 1).take(20).position(closes).unwrap_or(0)
            }
            Some(_) => last_code,
            None => source.len(),
        };
        match lines.declared {
            Some(_) => writeln!(text, "<{}@{path}:{first}>", printable(name.as_bytes()))?,
            None => writeln!(text, "<{path}:{}>", first.max(1))?,
        }
        for (line, number) in
            source.iter().zip(1u32..).take(end).filter(|(_, number)| {
                number.checked_sub(base).is_some_and(|own| (first..=last).contains(&own))
            })
        {
            let mark = if probed.contains(&number) || lines.declared == Some(number) {
                (number - base).to_string()
            } else {
                String::new()
            };
            let parts: Vec<_> = line.trim_ascii_end().split(|&byte| byte == b'\t').map(printable).collect();
            writeln!(text, "{mark:>7}  {}", parts.join("\t"))?;
        }
    }
    Ok(text)
}

fn parse_bounds(text: &str) -> Option<(u32, u32)> {
    let (first, rest) = text.split_at(text.find(['+', '-']).unwrap_or(text.len()));
    let first: u32 = first.parse().ok()?;
    Some(match rest.split_at_checked(1) {
        Some(("+", count)) => (first, first.saturating_add(count.parse::<u32>().ok()?.checked_sub(1)?)),
        Some((_, last)) => (first, last.parse().ok()?),
        None => (first, u32::MAX),
    })
}
