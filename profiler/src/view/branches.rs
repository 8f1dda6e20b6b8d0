//! `report -b`: a row for each kind of branch that the hardware has recorded, in perf's layout.

use std::io::{self, Write};

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use super::report::Report;
use super::table::{Column as Heading, aligned, write_separated};
use crate::analysis::Column;
use crate::machine::CommId;
use crate::perfdata::record::Record;
use crate::replay::{Item, Replay};
use crate::symbols::SiteId;

#[derive(Clone, Copy, PartialEq)]
pub enum Key {
    /// Of the branch's target, where that matters.
    Plain(Column),
    File {
        is_source: bool,
    },
    Function {
        is_source: bool,
    },
    Mispredicted,
    Cycles,
}

pub const KEYS: [(&str, Key); 6] = [
    ("dso_from", Key::File { is_source: true }),
    ("dso_to", Key::File { is_source: false }),
    ("symbol_from", Key::Function { is_source: true }),
    ("symbol_to", Key::Function { is_source: false }),
    ("mispredict", Key::Mispredicted),
    ("cycles", Key::Cycles),
];
pub const DEFAULT_KEYS: [Key; 5] = [Key::Plain(Column::Comm), KEYS[0].1, KEYS[2].1, KEYS[3].1, Key::Cycles];

#[derive(PartialEq, Eq, Hash)]
struct Kind {
    event: usize,
    comm: CommId,
    /// pid, tid and CPU, where they are asked for.
    ids: [u32; 3],
    ends: [SiteId; 2],
    is_mispredicted: Option<bool>,
    cycles: u16,
}

pub fn write(report: &Report, keys: &[Key], replay: &mut Replay, out: &mut dyn Write) -> io::Result<()> {
    let (mut counts, has) = (IndexMap::<Kind, u64, RandomState>::default(), |key| keys.contains(&key));
    loop {
        let mut samples = Vec::new();
        let (list, has_more) = replay.stretch(8 << 10, |mut step| {
            if let (Some(Item::Sample(hit)), Record::Sample(sample)) = (step.item.take(), step.record) {
                samples.extend(
                    step.branch_sites().map(|sites| (hit, sites, sample.branch_list().collect::<Vec<_>>())),
                );
            }
        });
        for (hit, sites, branches) in samples {
            let origin = hit.origin;
            let ids = [
                (Column::Pid, origin.pid),
                (Column::Tid, origin.tid),
                (Column::Cpu, origin.cpu.unwrap_or(u32::MAX)),
            ]
            .map(|(column, id)| if has(Key::Plain(column)) { id } else { 0 });
            for (&ends, branch) in list.get(sites).as_chunks().0.iter().zip(branches) {
                let cycles = if has(Key::Cycles) { branch.cycles } else { 0 };
                *counts
                    .entry(Kind {
                        event: origin.event,
                        comm: hit.comm,
                        ids,
                        ends,
                        is_mispredicted: branch.is_mispredicted,
                        cycles,
                    })
                    .or_default() += 1;
            }
        }
        if !has_more {
            break;
        }
    }
    for event in counts.keys().map(|kind| kind.event).collect::<IndexSet<_, RandomState>>() {
        let (mut rows, mut total) = (IndexMap::<Vec<String>, u64, RandomState>::default(), 0);
        for (kind, &count) in counts.iter().filter(|(kind, _)| kind.event == event) {
            let target =
                replay.symbolizer.names.function(replay.symbolizer.names.outer_frame(kind.ends[1]).function);
            total += count;
            if report.selection.has_comm(kind.comm, &replay.machine)
                && report.selection.has_function(target, &replay.machine)
            {
                *rows.entry(keys.iter().map(|&key| cell(key, kind, replay)).collect()).or_default() += count;
            }
        }
        rows.sort_by(|_, a, _, b| b.cmp(a));
        let percent = |count: u64| 100.0 * count as f64 / total as f64;
        let shown =
            rows.into_iter().filter(|&(_, count)| percent(count) >= report.percent_limit.unwrap_or(0.0));
        let row = |(cells, count): (Vec<String>, u64)| {
            [format!("{:.2}%", percent(count))]
                .into_iter()
                .chain(report.sample_counts.then(|| count.to_string()))
                .chain(cells)
                .collect()
        };
        write_table(
            report,
            keys,
            &replay.metadata.events[event].name,
            total,
            &shown.map(row).collect::<Vec<_>>(),
            out,
        )?;
    }
    Ok(())
}

fn write_table(
    report: &Report,
    keys: &[Key],
    event: &str,
    total: u64,
    rows: &[Vec<String>],
    out: &mut dyn Write,
) -> io::Result<()> {
    let numbers = [Heading::right("Overhead", 8)]
        .into_iter()
        .chain(report.sample_counts.then_some(Heading::right("Samples", 13)));
    let headings: Vec<_> = numbers.chain(keys.iter().map(|&key| Heading::left(title(key)))).collect();
    let lines = aligned(&headings, rows);
    if !report.quiet {
        writeln!(
            out,
            "#\n# Samples: {total} of event '{event}'\n# Event count (approx.): {total}\n#\n# {}\n#",
            lines[0]
        )?;
    }
    match &report.separator {
        Some(separator) => rows.iter().try_for_each(|row| write_separated(row, separator, out))?,
        None => lines[1..].iter().try_for_each(|line| writeln!(out, "  {line}"))?,
    }
    writeln!(out, "\n")
}

fn title(key: Key) -> &'static str {
    match key {
        Key::Plain(column) => column.title(),
        Key::File { is_source } => {
            if is_source {
                "Source Shared Object"
            } else {
                "Target Shared Object"
            }
        }
        Key::Function { is_source } => {
            if is_source {
                "Source Symbol"
            } else {
                "Target Symbol"
            }
        }
        Key::Mispredicted => "Branch Mispredicted",
        Key::Cycles => "Basic Block Cycles",
    }
}

fn cell(key: Key, kind: &Kind, replay: &Replay) -> String {
    let (names, machine) = (&replay.symbolizer.names, &replay.machine);
    let frame = names.outer_frame(
        kind.ends
            [usize::from(!matches!(key, Key::File { is_source: true } | Key::Function { is_source: true }))],
    );
    let (function, comm) = (names.function(frame.function), machine.comm_name(kind.comm));
    match key {
        Key::Plain(Column::Comm) => comm.to_owned(),
        Key::Plain(Column::Pid) => format!("{:7}:{comm}", kind.ids[0].cast_signed()),
        Key::Plain(Column::Tid) => format!("{:7}:{comm}", kind.ids[1].cast_signed()),
        Key::Plain(Column::Cpu) => format!("{:03}", kind.ids[2].cast_signed()),
        Key::Plain(Column::Line) => {
            frame.line.map_or(function.name.to_string(), |line| super::source_line(names, line, false))
        }
        Key::Plain(Column::File) | Key::File { .. } => {
            function.image.map_or("[unknown]", |image| machine.images[image].short_name()).to_owned()
        }
        Key::Plain(Column::Function) | Key::Function { .. } => {
            format!("[{}] {}", if function.in_kernel { 'k' } else { '.' }, function.name)
        }
        Key::Mispredicted => {
            kind.is_mispredicted.map_or("N/A", |is_so| if is_so { "Y" } else { "N" }).to_owned()
        }
        Key::Cycles => {
            if kind.cycles == 0 {
                "-".to_owned()
            } else {
                kind.cycles.to_string()
            }
        }
    }
}
