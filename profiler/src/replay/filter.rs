//! Chooses samples by thread, CPU, time and labels.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

use crate::labels::{Condition, Slice};
use crate::machine::{LabelSets, LabelsId};
use crate::perfdata::framing::Origin;
use crate::perfdata::reader::Metadata;
use crate::perfdata::sys::{PERF_SAMPLE_CPU, PERF_SAMPLE_TIME};
use crate::text::printable;

/// An empty list lets all pass.
#[derive(Clone, Default)]
pub struct Filter {
    pub pids: Vec<u32>,
    pub tids: Vec<u32>,
    pub cpus: Vec<u32>,
    pub times: Option<TimeRanges>,
    pub slice: Slice,
}

/// perf's forms: `START,STOP` in seconds, with spaces between several; `10%-20%` or `10%/2`, with commas.
#[derive(Clone, Debug, PartialEq)]
pub enum TimeRanges {
    Nanoseconds(Vec<RangeInclusive<u64>>),
    Percent(Vec<(f64, f64)>),
}

impl FromStr for TimeRanges {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let ranges = if text.contains('%') {
            text.split(',').map(parse_percent).collect::<Option<_>>().map(Self::Percent)
        } else {
            text.split_whitespace().map(parse_seconds).collect::<Option<_>>().map(Self::Nanoseconds)
        };
        ranges.context(
            "expected START,STOP in seconds (either may be left out), or parts such as 10%-20% or 10%/2",
        )
    }
}

fn parse_percent(text: &str) -> Option<(f64, f64)> {
    let percent = |text: &str| text.trim().strip_suffix('%')?.parse::<f64>().ok();
    let (start, end) = match (text.split_once('-'), text.split_once('/')) {
        (Some((start, end)), _) => (percent(start)?, percent(end)?),
        (_, Some((size, number))) => {
            let (size, number) = (percent(size)?, f64::from(number.parse::<u32>().ok()?));
            (size * (number - 1.0), size * number)
        }
        _ => (0.0, percent(text)?),
    };
    (0.0 <= start && start < end && end <= 100.0).then_some((start, end))
}

fn parse_seconds(text: &str) -> Option<RangeInclusive<u64>> {
    let nanoseconds = |text: &str, open: u64| {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        if text.is_empty() {
            Some(open)
        } else {
            format!("{whole}{fraction:0<9}").parse().ok().filter(|_| fraction.len() <= 9)
        }
    };
    let (start, stop) = text.split_once(',').unwrap_or((text, ""));
    Some(nanoseconds(start, 0)?..=nanoseconds(stop, u64::MAX)?).filter(|range| !range.is_empty())
}

pub(super) struct Checked {
    filter: Filter,
    times: Vec<RangeInclusive<u64>>,
    /// By set of labels.
    verdicts: Vec<bool>,
}

impl Filter {
    pub(super) fn checked(self, metadata: &Metadata) -> Result<Checked> {
        let has = |field| metadata.events.iter().any(|event| event.attr.samples(field));
        ensure!(
            self.cpus.is_empty() || has(PERF_SAMPLE_CPU),
            "its samples have no CPU: perf records that with --sample-cpu"
        );
        ensure!(
            self.times.is_none() || has(PERF_SAMPLE_TIME),
            "its samples have no time: perf records that with -T"
        );
        ensure!(
            self.slice.is_everything() || metadata.is_from_agent,
            "--since, --until and --where are for the recordings of `prof agent`: others take --time"
        );
        ensure!(
            !metadata.is_from_agent || !matches!(self.times, Some(TimeRanges::Percent(_))),
            "an agent's samples are chosen by the time of day: use --since and --until"
        );
        let times = match &self.times {
            None => Vec::new(),
            Some(TimeRanges::Nanoseconds(ranges)) => ranges.clone(),
            Some(TimeRanges::Percent(parts)) => {
                let [first, last] = metadata
                    .features
                    .sample_times
                    .context("it does not say when it starts and ends: give --time in seconds")?;
                let at = |percent: f64| {
                    first.saturating_add((last.saturating_sub(first) as f64 * percent / 100.0) as u64)
                };
                parts
                    .iter()
                    .map(|&(start, end)| {
                        at(start)..=if end < 100.0 { at(end).saturating_sub(1) } else { last }
                    })
                    .collect()
            }
        };
        Ok(Checked { filter: self, times, verdicts: Vec::new() })
    }
}

impl Checked {
    #[inline]
    pub fn accepts(&self, origin: &Origin) -> bool {
        let is_in = |list: &[u32], value| list.is_empty() || list.contains(&value);
        is_in(&self.filter.pids, origin.pid)
            && is_in(&self.filter.tids, origin.tid)
            && is_in(&self.filter.cpus, origin.cpu.unwrap_or(u32::MAX))
            && (self.times.is_empty() || self.times.iter().any(|range| range.contains(&origin.time)))
            && self.filter.slice.overlaps(origin.time, origin.time)
    }

    #[inline]
    pub fn accepts_labels(&mut self, id: LabelsId, sets: &LabelSets) -> bool {
        while self.verdicts.len() <= id.0 as usize {
            self.verdicts.push(self.filter.slice.accepts(&sets[LabelsId(self.verdicts.len() as u32)]));
        }
        self.verdicts[id.0 as usize]
    }

    /// A line for each label or value that was asked for, and that no process had.
    pub fn unknown_labels(&self, sets: &LabelSets) -> Vec<String> {
        const SHOWN: usize = 12;
        let list = |all: BTreeSet<&str>| {
            let more = if all.len() > SHOWN { ", ..." } else { "" };
            all.into_iter().take(SHOWN).collect::<Vec<_>>().join(", ") + more
        };
        let complain = |Condition { label, value, .. }: &Condition| {
            let values: BTreeSet<&str> =
                sets.all().filter_map(|labels| Some(&**labels.get(label)?)).collect();
            if values.is_empty() {
                let names = sets.all().flat_map(|labels| labels.keys()).map(String::as_str).collect();
                return Some(format!("no sample has the label {label}: there are {}", list(names)));
            }
            let is_known = value.is_empty() || values.contains(&**value);
            (!is_known).then(|| {
                format!("no sample has {label}={}: there are {}", printable(value.as_bytes()), list(values))
            })
        };
        self.filter.slice.conditions.iter().filter_map(complain).collect()
    }
}

#[test]
fn time_ranges_read_as_perf_writes_them() {
    let parse = |text: &str| text.parse::<TimeRanges>().ok();
    assert_eq!(
        parse("1.5,2 ,0.000001"),
        Some(TimeRanges::Nanoseconds(vec![1_500_000_000..=2_000_000_000, 0..=1000]))
    );
    assert_eq!(parse("7,"), Some(TimeRanges::Nanoseconds(vec![7_000_000_000..=u64::MAX])));
    assert_eq!(parse("10%/2,50%-100%"), Some(TimeRanges::Percent(vec![(10.0, 20.0), (50.0, 100.0)])));
    assert_eq!([parse("2,1"), parse("soon"), parse("60%/2")], [None, None, None]);
}
