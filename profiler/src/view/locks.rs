//! `prof lock`: a row for each lock, with who waited for it most and who held it most.

use std::collections::BTreeMap;
use std::io::{self, Write};

use hashbrown::HashMap;
use serde_json::json;

use super::lock_tables::Key;
use super::table::{self, Column, duration, write_histogram};
use crate::analysis::StackId;
use crate::analysis::contention::{Callers, Contention, Histogram, Lock, Thread, Waits};
use crate::text::share;

pub const COLUMNS: [Column; 9] = [
    Column::right("count", 9),
    Column::right("total", 10),
    Column::right("mean", 10),
    Column::right("p99", 10),
    Column::right("longest", 10),
    Column::left("type"),
    Column::left("lock"),
    Column::left("waiter"),
    Column::left("holder"),
];
/// Of each side, with `-v`.
const STACKS_SHOWN: usize = 3;

pub enum Format {
    Table { with_stacks: bool },
    Separated(String),
    Json,
}

pub struct LockReport {
    pub format: Format,
    pub key: Key,
    pub entries: usize,
    pub quiet: bool,
}

/// Time waited, by the functions of a stack from the first outside the locking code on.
type Stacks = BTreeMap<Vec<String>, u64>;

#[derive(Default)]
struct Row {
    waits: Waits,
    histogram: Histogram,
    /// The waiters' and the holders'.
    sides: [HashMap<StackId, u64>; 2],
    /// The threads that held it, which are known even where their stacks are not.
    owners: HashMap<Thread, u64>,
}

/// One lock. Side 0 is its waiters, and side 1 its holders.
pub struct Shown {
    pub lock: Lock,
    row: Row,
    sides: [Stacks; 2],
    pub owners: Vec<(String, u64)>,
}

impl LockReport {
    /// The locks to show, in order, and the time waited for each of the others.
    pub fn locks(&self, contention: &Contention, callers: &Callers) -> (Vec<Shown>, Vec<u64>) {
        let wholes: HashMap<u32, Lock> =
            contention.locks.iter().map(|(&number, lock)| (number, lock.whole())).collect();
        let mut rows = HashMap::<&Lock, Row>::new();
        for (circumstances, &waits) in contention.waits.iter().filter(|(_, waits)| waits.count > 0) {
            let row = rows.entry(&wholes[&circumstances.lock]).or_default();
            row.waits.add(waits);
            row.histogram.0.entry(circumstances.bucket).or_default().add(waits);
            add_time(row.sides[0].entry(circumstances.stack).or_default(), waits.total);
            circumstances
                .owner
                .into_iter()
                .for_each(|owner| add_time(row.owners.entry(owner).or_default(), waits.total));
        }
        for (circumstances, &time) in &contention.holds {
            rows.get_mut(&wholes[&circumstances.lock])
                .into_iter()
                .for_each(|row| add_time(row.sides[1].entry(circumstances.stack).or_default(), time));
        }
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|(lock, row)| (std::cmp::Reverse(self.key.of(&row.waits)), *lock));
        let hidden = rows.split_off(rows.len().min(self.entries));
        let show = |(lock, row): (&Lock, Row)| {
            let sides = row.sides.each_ref().map(|side| {
                let mut stacks = Stacks::new();
                for (&stack, &time) in side {
                    let names = callers
                        .of(stack, lock)
                        .into_iter()
                        .map(|(_, frame)| callers.names.function(frame.function).name.to_string());
                    add_time(stacks.entry(names.collect()).or_default(), time);
                }
                stacks
            });
            let owners = row.owners.iter().map(|(owner, &time)| {
                (format!("{}[{}]", callers.machine.comm_name(owner.comm), owner.tid), time)
            });
            Shown { lock: lock.clone(), owners: by_time(BTreeMap::from_iter(owners)), row, sides }
        };
        (rows.into_iter().map(show).collect(), hidden.iter().map(|(_, row)| row.waits.total).collect())
    }

    pub fn write(&self, contention: &Contention, callers: &Callers, out: &mut dyn Write) -> io::Result<()> {
        let (shown, hidden) = self.locks(contention, callers);
        match &self.format {
            Format::Table { with_stacks } => self.write_table(&shown, *with_stacks, out)?,
            Format::Separated(separator) => self.write_separated(&shown, separator, out)?,
            Format::Json => {
                writeln!(out, "{:#}", json!({ "locks": shown.iter().map(Shown::json).collect::<Vec<_>>() }))?
            }
        }
        out.flush()?;
        if shown.is_empty() && hidden.is_empty() {
            log::warn!("no lock was contended");
        } else if !hidden.is_empty() {
            let total = hidden.iter().fold(0u64, |total, &time| total.saturating_add(time));
            log::warn!(
                "left out {} with {} of waiting: -E shows more",
                crate::text::count(hidden.len() as u64, "lock"),
                duration(total).trim_end()
            );
        }
        Ok(())
    }

    fn write_table(&self, shown: &[Shown], with_stacks: bool, out: &mut dyn Write) -> io::Result<()> {
        let lines = table::aligned(&COLUMNS, &shown.iter().map(Shown::cells).collect::<Vec<_>>());
        if !self.quiet {
            writeln!(out, "{}", lines[0])?;
        }
        for (line, shown) in lines[1..].iter().zip(shown) {
            writeln!(out, "{line}")?;
            if with_stacks {
                shown.write_details(out)?;
            }
        }
        Ok(())
    }

    fn write_separated(&self, shown: &[Shown], separator: &str, out: &mut dyn Write) -> io::Result<()> {
        if !self.quiet {
            let titles = [
                "count",
                "total_ns",
                "mean_ns",
                "p99_ns",
                "longest_ns",
                "type",
                "lock",
                "waiter",
                "waiter_ns",
                "holder",
                "holder_ns",
            ];
            table::write_separated(&titles, separator, out)?;
        }
        shown.iter().try_for_each(|shown| {
            let tops = [0, 1].into_iter().flat_map(|side| {
                shown.top(side).map_or([String::new(), "0".to_owned()], |(name, time)| {
                    [name.to_owned(), time.to_string()]
                })
            });
            let numbers = shown.numbers().map(|number| number.to_string()).into_iter();
            table::write_separated(
                &numbers.chain([shown.lock.kind.clone(), shown.lock.label()]).chain(tops).collect::<Vec<_>>(),
                separator,
                out,
            )
        })
    }
}

impl Shown {
    /// One for each of [`COLUMNS`].
    pub fn cells(&self) -> Vec<String> {
        let with_share = |side| {
            self.top(side)
                .map_or("-".to_owned(), |(name, time)| format!("{name} ({})", share(time, self.whole(side))))
        };
        let [count, times @ ..] = self.numbers();
        let names = [self.lock.kind.clone(), self.lock.label(), with_share(0), with_share(1)];
        [count.to_string()].into_iter().chain(times.map(duration)).chain(names).collect()
    }

    fn numbers(&self) -> [u64; 5] {
        let waits = &self.row.waits;
        [waits.count, waits.total, waits.mean(), self.row.histogram.percentile(99), waits.longest]
    }

    /// Time by function, most first.
    fn functions(&self, side: usize) -> Vec<(&str, u64)> {
        let mut functions = BTreeMap::<&str, u64>::new();
        self.sides[side].iter().for_each(|(stack, &time)| {
            add_time(functions.entry(stack.first().map_or("[unknown]", String::as_str)).or_default(), time)
        });
        by_time(functions)
    }

    fn top(&self, side: usize) -> Option<(&str, u64)> {
        let owner = self.owners.first().filter(|_| side == 1).map(|(name, time)| (name.as_str(), *time));
        self.functions(side).first().copied().or(owner)
    }

    /// What a side's shares are of. A filter on the waiters leaves the holders of the other waits in.
    pub fn whole(&self, side: usize) -> u64 {
        self.row.waits.total.max(self.sides[side].values().fold(0, |sum, &time| sum.saturating_add(time)))
    }

    pub fn stacks(&self, side: usize) -> Vec<(&Vec<String>, u64)> {
        by_time(self.sides[side].iter().map(|(stack, &time)| (stack, time)))
    }

    fn write_details(&self, out: &mut dyn Write) -> io::Result<()> {
        for (side, verb) in ["waited in", "held by"].into_iter().enumerate() {
            let stacks = self.stacks(side);
            for (stack, time) in stacks.iter().take(STACKS_SHOWN) {
                writeln!(
                    out,
                    "\n          {verb} ({}, {})",
                    duration(*time).trim_end(),
                    share(*time, self.whole(side))
                )?;
                stack.iter().try_for_each(|name| writeln!(out, "              {name}"))?;
            }
            if stacks.len() > STACKS_SHOWN {
                writeln!(out, "\n          and {} more", stacks.len() - STACKS_SHOWN)?;
            }
        }
        write_histogram(&self.row.histogram, out)
    }

    fn json(&self) -> serde_json::Value {
        let [count, total, mean, p99, longest] = self.numbers();
        let functions = |side| {
            self.functions(side)
                .into_iter()
                .map(|(name, time)| json!({ "function": name, "ns": time }))
                .collect::<Vec<_>>()
        };
        let stacks = |side| {
            self.stacks(side)
                .into_iter()
                .map(|(stack, time)| json!({ "stack": stack, "ns": time }))
                .collect::<Vec<_>>()
        };
        json!({
            "lock": self.lock.label(), "type": self.lock.kind, "kernel": self.lock.in_kernel(),
            "address": (self.lock.address != 0).then(|| format!("{:#x}", self.lock.address)),
            "pid": Some(self.lock.pid).filter(|&pid| pid != 0 && !self.lock.in_kernel()),
            "count": count, "total_ns": total, "mean_ns": mean, "p99_ns": p99, "longest_ns": longest,
            "waiters": functions(0), "holders": functions(1), "waiter_stacks": stacks(0), "holder_stacks": stacks(1),
            "owners": self.owners.iter().map(|(thread, time)| json!({ "thread": thread, "ns": time })).collect::<Vec<_>>(),
            "histogram": self.row.histogram.octaves().into_iter().map(|(octave, count)| json!({ "from_ns": 1u64 << octave, "count": count })).collect::<Vec<_>>(),
        })
    }
}

fn add_time(sum: &mut u64, time: u64) {
    *sum = sum.saturating_add(time);
}

fn by_time<T>(items: impl IntoIterator<Item = (T, u64)>) -> Vec<(T, u64)> {
    let mut items = Vec::from_iter(items);
    items.sort_by_key(|&(_, time)| std::cmp::Reverse(time));
    items
}
