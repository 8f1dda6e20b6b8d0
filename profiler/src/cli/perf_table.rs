//! What becomes of each of perf's commands and flags. The table in docs/perf.md is the one list of them:
//! the flags that it calls accepted are added here, and those that it calls absent are refused by name.

use std::ffi::OsString;

use clap::{Arg, ArgAction, Command};

const TABLE: &str = include_str!("../../../docs/perf.md");

struct Row {
    /// Empty for perf's own flags, and for whole commands.
    commands: &'static str,
    /// Each is its spellings and then any value, such as `-m --mmap-pages SIZE`.
    entries: &'static str,
    status: &'static str,
    why: &'static str,
}

fn quoted(text: &'static str) -> impl Iterator<Item = &'static str> {
    text.split('`').skip(1).step_by(2)
}

fn rows(status: &str) -> impl Iterator<Item = Row> {
    let rows = TABLE.lines().filter_map(|line| {
        let mut cells = line.strip_prefix('|')?.split('|').map(str::trim);
        Some(Row {
            commands: cells.next()?,
            entries: cells.next()?,
            status: cells.next()?,
            why: cells.next()?,
        })
    });
    rows.filter(move |row| row.status == status)
}

pub fn add_accepted_flags(mut root: Command) -> Command {
    fn add(command: Command, path: &[&str], entry: &'static str) -> Command {
        if let [first, rest @ ..] = path {
            return command.mut_subcommand(first, |inner| add(inner, rest, entry));
        }
        let flag = entry.split(' ').fold(
            Arg::new(entry).hide(true).action(ArgAction::Count),
            |flag, word| match word.strip_prefix("--") {
                Some(long) => flag.long(long),
                None if word.starts_with('-') => flag.short(word.chars().nth(1)),
                None if word.starts_with('[') => {
                    flag.action(ArgAction::Append).num_args(0..=1).require_equals(true)
                }
                None => flag.action(ArgAction::Append),
            },
        );
        command.arg(flag)
    }
    for row in rows("accepted") {
        let paths: Vec<Vec<_>> = if row.commands.is_empty() {
            vec![Vec::new()]
        } else {
            quoted(row.commands).map(|name| name.split(' ').collect()).collect()
        };
        for (path, entry) in paths.iter().flat_map(|path| quoted(row.entries).map(move |entry| (path, entry)))
        {
            root = add(root, path, entry);
        }
    }
    root
}

/// The message for the first of `words` that is a command or flag of perf's that prof lacks. This comes
/// before parsing, which would take such a flag for the start of another.
pub fn refusal(root: &Command, words: &[OsString]) -> Option<String> {
    let (mut command, mut path, mut words) =
        (root, String::new(), words.iter().skip(1).map(|word| word.to_string_lossy()));
    while let Some(word) = words.next().filter(|word| word != "--") {
        let name = if word.starts_with("--") {
            word.split('=').next()?
        } else if word.starts_with('-') {
            word.get(..2)?
        } else {
            &word
        };
        let is_here = |row: &Row| {
            if path.is_empty() {
                row.commands.is_empty()
            } else {
                quoted(row.commands).any(|own| own == path)
            }
        };
        if let Some(row) = rows("absent").find(|row| {
            is_here(row) && quoted(row.entries).flat_map(|entry| entry.split(' ')).any(|own| own == name)
        }) {
            return Some(format!(
                "there is no `{}` in prof: {}",
                [path.as_str(), name].join(" ").trim_start(),
                row.why.trim_end_matches('.')
            ));
        }
        if word.starts_with('-') {
            let is_own = |flag: &&Arg| {
                flag.get_long().is_some_and(|long| name.strip_prefix("--") == Some(long))
                    || flag.get_short().is_some_and(|short| name == format!("-{short}"))
            };
            let takes_value = |flag: &Arg| {
                flag.get_action().takes_values()
                    && flag.get_num_args().is_none_or(|count| count.min_values() > 0)
            };
            if name == word
                && command.get_arguments().chain(root.get_arguments()).find(is_own).is_some_and(takes_value)
            {
                words.next();
            }
            continue;
        }
        // Any other word starts the command that is to be run, whose flags are its own.
        let mut fitting = command.get_subcommands().filter(|inner| inner.get_name().starts_with(name));
        command =
            command.find_subcommand(name).or_else(|| fitting.next().filter(|_| fitting.next().is_none()))?;
        path = [&path, command.get_name()].join(" ").trim_start().to_owned();
    }
    None
}
