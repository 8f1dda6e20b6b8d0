//! `lock contention`, `lock report` and `lock info`, with perf's columns.

use std::collections::BTreeSet;
use std::io::{self, Write};

use hashbrown::HashMap;

use super::table::{self, Column, duration};
use crate::analysis::contention::{Callers, Circumstances, Contention, Lock, Thread, Waits};
use crate::symbols::{Naming, Site};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Key {
    Acquired,
    Contended,
    AvgWait,
    WaitTotal,
    WaitMax,
    WaitMin,
}

impl Key {
    pub fn of(self, waits: &Waits) -> u64 {
        [waits.acquired, waits.count, waits.mean(), waits.total, waits.longest, waits.shortest][self as usize]
    }

    fn column(self) -> Column {
        let title =
            ["acquired", "contended", "avg wait", "total wait", "max wait", "min wait"][self as usize];
        Column::right(title, if self.is_time() { 12 } else { 10 })
    }

    fn is_time(self) -> bool {
        !matches!(self, Self::Acquired | Self::Contended)
    }
}

/// What a row stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    Callers,
    Threads,
    Owners,
    Addresses,
    Cgroups,
    /// These three are for `lock report`, which puts the name first.
    Locks,
    LockNames,
    ThreadNames,
}

pub struct LockTable {
    pub rows: Rows,
    pub fields: Vec<Key>,
    pub key: Key,
    pub entries: usize,
    pub separator: Option<String>,
    pub with_stacks: bool,
    pub quiet: bool,
}

/// The cells that name a row, what else keeps it apart, and the stack to show under it.
type Name = (Vec<String>, u64, Vec<String>);

impl LockTable {
    pub fn write(
        &self,
        contention: &Contention,
        callers: &Callers,
        sites: &[Site],
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let mut by_stack = HashMap::new();
        let sums = contention.sum_by(|circumstances, lock| match self.rows {
            Rows::Callers => by_stack
                .entry((circumstances.stack, circumstances.lock))
                .or_insert_with(|| self.caller(circumstances, lock, callers, sites))
                .clone(),
            _ => self.name(circumstances, lock, contention, callers),
        });
        let is_report = matches!(self.rows, Rows::Locks | Rows::LockNames | Rows::ThreadNames);
        let mut sums: Vec<_> = sums.into_iter().filter(|(_, waits)| is_report || waits.count > 0).collect();
        sums.sort_by(|(a, first), (b, second)| {
            self.key.of(second).cmp(&self.key.of(first)).then_with(|| a.cmp(b))
        });
        sums.truncate(self.entries);

        let names = match self.rows {
            Rows::Callers => vec![Column::right("type", 12), Column::left("caller")],
            Rows::Threads => vec![Column::right("pid", 12), Column::left("comm")],
            Rows::Owners => vec![Column::right("pid", 12), Column::left("owner")],
            Rows::Addresses => vec![Column::right("address", 18), Column::left("symbol")],
            Rows::Cgroups => vec![Column::left("cgroup")],
            _ => vec![Column::right("Name", 20)],
        };
        fn arrange<T>(is_report: bool, names: Vec<T>, numbers: impl Iterator<Item = T>) -> Vec<T> {
            if is_report {
                names.into_iter().chain(numbers).collect()
            } else {
                numbers.chain(names).collect()
            }
        }
        let columns = arrange(is_report, names, self.fields.iter().map(|field| field.column()));
        let number = |field: Key, waits| {
            if field.is_time() && self.separator.is_none() {
                duration(field.of(waits))
            } else {
                field.of(waits).to_string()
            }
        };
        let rows = sums.iter().map(|((names, ..), waits)| {
            arrange(is_report, names.clone(), self.fields.iter().map(|&field| number(field, waits)))
        });
        let rows: Vec<_> = rows.collect();

        if let Some(separator) = self.separator.as_ref().map(|separator| format!("{separator} ")) {
            let has_stacks = self.with_stacks && matches!(self.rows, Rows::Callers);
            if !self.quiet {
                writeln!(
                    out,
                    "# output: {}",
                    columns
                        .iter()
                        .map(|column| column.title)
                        .chain(has_stacks.then_some("stacktrace"))
                        .collect::<Vec<_>>()
                        .join(&separator)
                )?;
            }
            return rows.into_iter().zip(&sums).try_for_each(|(mut row, ((.., stack), _))| {
                row.extend(has_stacks.then(|| stack.join(";")));
                table::write_separated(&row, &separator, out)
            });
        }
        let lines = table::aligned(&columns, &rows);
        if !self.quiet {
            writeln!(out, "{}\n", lines[0])?;
        }
        lines[1..].iter().zip(&sums).try_for_each(|(line, ((.., stack), _))| {
            writeln!(out, "{line}")?;
            stack.iter().try_for_each(|frame| writeln!(out, "\t\t\t{frame}"))
        })
    }

    fn caller(&self, circumstances: &Circumstances, lock: &Lock, callers: &Callers, sites: &[Site]) -> Name {
        let frames = callers.of(circumstances.stack, lock).into_iter().map(|(site, frame)| {
            let function = callers.names.function(frame.function);
            match function.naming {
                Naming::Symbol => {
                    format!("{}+{:#x}", function.name, function.distance_to(sites[site.0 as usize].offset))
                }
                _ => function.name.to_string(),
            }
        });
        let frames: Vec<_> = frames.collect();
        let caller = frames.first().cloned().unwrap_or("Unknown".to_owned());
        (vec![lock.kind.clone(), caller], 0, if self.with_stacks { frames } else { Vec::new() })
    }

    fn name(
        &self,
        circumstances: &Circumstances,
        lock: &Lock,
        contention: &Contention,
        callers: &Callers,
    ) -> Name {
        let comm = |thread: Thread| callers.machine.comm_name(thread.comm).to_owned();
        let thread = |thread: Thread| vec![thread.tid.to_string(), comm(thread)];
        let (cells, apart) = match self.rows {
            Rows::Callers | Rows::Threads => (thread(circumstances.thread), 0),
            Rows::Owners => {
                (circumstances.owner.map_or(vec!["-1".to_owned(), "Unknown".to_owned()], thread), 0)
            }
            Rows::Addresses => (
                vec![
                    format!("{:016x}", lock.address),
                    format!("{} ({})", lock.name, lock.whole().kind).trim_start().to_owned(),
                ],
                lock.pid.into(),
            ),
            Rows::Cgroups => (
                vec![
                    contention
                        .cgroups
                        .get(&circumstances.cgroup)
                        .map_or("Unknown", String::as_str)
                        .to_owned(),
                ],
                0,
            ),
            Rows::Locks => (vec![lock.label()], lock.address ^ u64::from(lock.pid) << 48),
            Rows::LockNames => (vec![lock.label()], 0),
            Rows::ThreadNames => (vec![comm(circumstances.thread)], circumstances.thread.tid.into()),
        };
        (cells, apart, Vec::new())
    }
}

pub fn write_threads(contention: &Contention, callers: &Callers, out: &mut dyn Write) -> io::Result<()> {
    let threads: BTreeSet<_> = contention
        .waits
        .keys()
        .chain(contention.holds.keys())
        .map(|circumstances| circumstances.thread)
        .collect();
    writeln!(out, "{:>10}: comm", "Thread ID")?;
    threads
        .iter()
        .try_for_each(|thread| writeln!(out, "{:10}: {}", thread.tid, callers.machine.comm_name(thread.comm)))
}

pub fn write_map(contention: &Contention, out: &mut dyn Write) -> io::Result<()> {
    let locks: BTreeSet<_> = contention.locks.values().map(|lock| (&lock.name, lock.address)).collect();
    writeln!(out, "Address of instance: name of class")?;
    locks.iter().try_for_each(|(name, address)| writeln!(out, " {address:#x}: {name}"))
}
