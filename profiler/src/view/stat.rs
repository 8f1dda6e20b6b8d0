//! `stat`: counts in perf's layouts, for people, with a separator, or as JSON.

use std::io::{self, Write};

use super::table::write_separated;
use crate::analysis::durations::Spread;
use crate::capture::counters::{Place, Reading};
use crate::capture::{EventSpec, TOOL_KIND};
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::sys::*;
use crate::text::json_text;

pub enum Style {
    /// With or without commas in long numbers.
    Table {
        groups_digits: bool,
    },
    Separated(String),
    Json,
}

/// One event in one place, over all runs.
pub struct Row {
    pub event: usize,
    pub place: Place,
    pub is_supported: bool,
    /// Scaled up for the time that it was not counting.
    count: Spread,
    enabled: u64,
    running: u64,
}

/// In seconds.
#[derive(Default)]
pub struct Times {
    pub elapsed: Spread,
    /// Of a command: in user space, and in the kernel.
    pub cpu: Option<[f64; 2]>,
}

pub struct Stat<'a> {
    pub style: &'a Style,
    pub specs: &'a [EventSpec],
}

impl Row {
    pub fn new(event: usize, place: Place, is_supported: bool) -> Self {
        Self { event, place, is_supported, count: Spread::default(), enabled: 0, running: 0 }
    }

    /// What one run or interval has counted.
    pub fn add(&mut self, Reading { count, enabled, running }: Reading) {
        self.count.add(
            count as f64
                * if running < enabled && running > 0 { enabled as f64 / running as f64 } else { 1.0 },
        );
        (self.enabled, self.running) = (self.enabled + enabled, self.running + running);
    }

    fn percent_running(&self) -> f64 {
        if self.running >= self.enabled { 100.0 } else { 100.0 * self.running as f64 / self.enabled as f64 }
    }
}

fn is_clock(attr: &Attr) -> bool {
    attr.kind == PERF_TYPE_SOFTWARE && attr.config <= PERF_COUNT_SW_TASK_CLOCK.into()
}

impl Stat<'_> {
    /// `subject` is what was counted, as in `process id '12'`.
    pub fn write_totals(
        &self,
        subject: &str,
        rows: &[Row],
        times: &Times,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let (elapsed, is_table) = (times.elapsed, matches!(self.style, Style::Table { .. }));
        if is_table {
            let runs = if elapsed.count > 1 { format!(" ({} runs)", elapsed.count) } else { String::new() };
            writeln!(out, "\n Performance counter stats for {subject}{runs}:\n")?;
        }
        rows.iter().try_for_each(|row| self.write_row(row, rows, None, elapsed.mean, out))?;
        match times.cpu {
            _ if !is_table => Ok(()),
            _ if elapsed.count > 1 => {
                let digits = (2.0 - elapsed.error().max(1e-9).log10().floor()).clamp(3.0, 9.0) as usize;
                writeln!(
                    out,
                    "\n {:17.digits$} +- {:.digits$} seconds time elapsed  ( +-{:6.2}% )\n",
                    elapsed.mean,
                    elapsed.error(),
                    elapsed.percent_error()
                )
            }
            Some([user, system]) => writeln!(
                out,
                "\n {:17.9} seconds time elapsed\n\n {user:17.9} seconds user\n {system:17.9} seconds sys\n\n",
                elapsed.mean
            ),
            None => writeln!(out, "\n {:17.9} seconds time elapsed\n", elapsed.mean),
        }
    }

    /// The rows of the `number`th interval, which took `length` seconds and ended at `end`.
    pub fn write_interval(
        &self,
        number: u64,
        end: f64,
        length: f64,
        rows: &[Row],
        out: &mut dyn Write,
    ) -> io::Result<()> {
        if matches!(self.style, Style::Table { .. }) && number.is_multiple_of(25) {
            let place = match rows.first().map(|row| &row.place) {
                Some(Place { cpu: Some(_), .. }) => "CPU       ",
                Some(Place { thread: Some(_), .. }) => "            comm-pid     ",
                _ => "",
            };
            writeln!(out, "#           time {place}            counts unit events")?;
        }
        rows.iter().try_for_each(|row| self.write_row(row, rows, Some(end), length, out))
    }

    fn write_row(
        &self,
        row: &Row,
        all: &[Row],
        time: Option<f64>,
        seconds: f64,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let (spec, Place { cpu, thread, cgroup }) = (&self.specs[row.event], &row.place);
        let (scale, unit) = match &spec.unit {
            Some((scale, unit)) => (*scale, unit.as_str()),
            None if is_clock(&spec.attr) => (1e-6, "msec"),
            None => (1.0, if spec.attr.kind == TOOL_KIND { "ns" } else { "" }),
        };
        let absence = if row.is_supported {
            (row.running == 0).then_some("<not counted>")
        } else {
            Some("<not supported>")
        };
        let value = |digits: usize| {
            absence.map_or_else(|| format!("{:.digits$}", row.count.mean * scale), str::to_owned)
        };
        let (plain, metric) = (
            value(if scale == 1.0 { 0 } else { 2 }),
            self.metric(row, all, seconds).filter(|_| absence.is_none()),
        );
        let (noise, runtime) =
            ((row.count.count > 1).then(|| row.count.percent_error()), row.running / row.count.count.max(1));
        match self.style {
            Style::Table { groups_digits } => {
                let places = [
                    time.map(|time| format!("{time:16.9} ")),
                    cpu.map(|cpu| format!("CPU{cpu:<7} ")),
                    thread.as_ref().map(|thread| format!("{thread:>24} ")),
                ];
                let mut line: String = places.into_iter().flatten().collect();
                line += &format!(
                    "{:>18} {unit:<4} {:<32} ",
                    if *groups_digits && absence.is_none() { grouped(&plain) } else { plain },
                    spec.name
                );
                line += &cgroup.as_ref().map(|name| format!("{name} ")).unwrap_or_default();
                line += &match &metric {
                    Some((value, _, unit)) if let Some(unit) = unit.strip_prefix('%') => {
                        format!("# {value:7.2}%{unit:<24}")
                    }
                    Some((value, digits, unit)) => format!("# {value:8.digits$} {unit:<23}"),
                    None => " ".repeat(34),
                };
                line += &noise
                    .filter(|&noise| noise > 0.0)
                    .map(|noise| format!("  ( +-{noise:6.2}% )"))
                    .unwrap_or_default();
                if row.running < row.enabled {
                    line += &format!("  ({:.2}%)", row.percent_running());
                }
                writeln!(out, "{}", line.trim_end())
            }
            Style::Separated(separator) => {
                let metric = metric.map_or(Default::default(), |(value, digits, unit)| {
                    [format!("{value:.digits$}"), unit.trim_start_matches(['%', ' ']).to_owned()]
                });
                let start = [
                    time.map(|time| format!("{time:16.9}")),
                    cpu.map(|cpu| format!("CPU{cpu}")),
                    thread.clone(),
                    Some(plain),
                    Some(unit.to_owned()),
                    Some(spec.name.clone()),
                ];
                let rest = [
                    cgroup.clone(),
                    noise.map(|noise| format!("{noise:.2}%")),
                    Some(runtime.to_string()),
                    Some(format!("{:.2}", row.percent_running())),
                ];
                write_separated(
                    &start.into_iter().chain(rest).flatten().chain(metric).collect::<Vec<_>>(),
                    separator,
                    out,
                )
            }
            Style::Json => {
                let text = |text: &str| Some(json_text(&text.into()));
                let pairs = [
                    ("interval", time.map(|time| format!("{time:.9}"))),
                    ("cpu", cpu.and_then(|cpu| text(&cpu.to_string()))),
                    ("thread", thread.as_deref().and_then(text)),
                    ("counter-value", text(&value(6))),
                    ("unit", text(unit)),
                    ("event", text(&spec.name)),
                    ("cgroup", cgroup.as_deref().and_then(text)),
                    ("variance", noise.map(|noise| format!("{noise:.2}"))),
                    ("event-runtime", Some(runtime.to_string())),
                    ("pcnt-running", Some(format!("{:.2}", row.percent_running()))),
                    ("metric-value", Some(format!("{:.6}", metric.as_ref().map_or(0.0, |metric| metric.0)))),
                    (
                        "metric-unit",
                        text(metric.as_ref().map_or("", |metric| metric.2.trim_start_matches(['%', ' ']))),
                    ),
                ];
                writeln!(
                    out,
                    "{{{}}}",
                    pairs
                        .into_iter()
                        .filter_map(|(key, value)| Some(format!("\"{key}\" : {}", value?)))
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            }
        }
    }

    /// What a count comes to beside the others of its place: a figure, its digits, and its unit.
    fn metric(&self, row: &Row, all: &[Row], seconds: f64) -> Option<(f64, usize, String)> {
        const LEVELS: u64 = flag::EXCLUDE_USER | flag::EXCLUDE_KERNEL;
        let (attr, count) = (&self.specs[row.event].attr, row.count.mean);
        let beside = |is_wanted: &dyn Fn(&Attr) -> bool| {
            let mut own = all.iter().filter(|other| other.place == row.place && other.running > 0);
            own.find(|other| is_wanted(&self.specs[other.event].attr))
                .map(|other| other.count.mean)
                .filter(|&count| count > 0.0)
        };
        // The high half of a config says which kind of core it is for.
        let related = |low: u64| {
            beside(&|other| {
                (other.kind, other.config, other.flags & LEVELS)
                    == (attr.kind, attr.config >> 32 << 32 | low, attr.flags & LEVELS)
            })
        };
        let share = |of: u64, what: &str| Some((100.0 * count / related(of)?, 2, format!("% {what}")));
        let special = match (attr.kind, attr.config as u32) {
            _ if is_clock(attr) => Some((count / 1e9 / seconds, 3, "CPUs utilized".to_owned())),
            (PERF_TYPE_HARDWARE, PERF_COUNT_HW_CPU_CYCLES) => {
                beside(&is_clock).map(|clock| (count / clock, 3, "GHz".to_owned()))
            }
            (PERF_TYPE_HARDWARE, PERF_COUNT_HW_INSTRUCTIONS) => related(PERF_COUNT_HW_CPU_CYCLES.into())
                .map(|cycles| (count / cycles, 2, " insn per cycle".to_owned())),
            (PERF_TYPE_HARDWARE, PERF_COUNT_HW_BRANCH_MISSES) => {
                share(PERF_COUNT_HW_BRANCH_INSTRUCTIONS.into(), "of all branches")
            }
            (PERF_TYPE_HARDWARE, PERF_COUNT_HW_CACHE_MISSES) => {
                share(PERF_COUNT_HW_CACHE_REFERENCES.into(), "of all cache refs")
            }
            (PERF_TYPE_HARDWARE, PERF_COUNT_HW_STALLED_CYCLES_FRONTEND) => {
                share(PERF_COUNT_HW_CPU_CYCLES.into(), "frontend cycles idle")
            }
            (PERF_TYPE_HARDWARE, PERF_COUNT_HW_STALLED_CYCLES_BACKEND) => {
                share(PERF_COUNT_HW_CPU_CYCLES.into(), "backend cycles idle")
            }
            (PERF_TYPE_HW_CACHE, config @ 0x10000..) => share((config & 0xffff).into(), "of all accesses"),
            _ => None,
        };
        special.or_else(|| {
            let rate = count * 1e9 / beside(&is_clock)?;
            let (size, prefix) = [(1e9, "G"), (1e6, "M"), (1e3, "K")]
                .into_iter()
                .find(|&(size, _)| rate > size)
                .unwrap_or((1.0, ""));
            Some((rate / size, 3, format!("{prefix}/sec")))
        })
    }
}

/// `1,234.50` for `1234.50`.
fn grouped(number: &str) -> String {
    let (whole, fraction) = number.split_at(number.find('.').unwrap_or(number.len()));
    let groups: Vec<_> = whole.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",") + fraction
}

#[test]
fn counters_that_took_turns_are_scaled_and_say_so() {
    let specs = crate::capture::EventRequest::of("cycles,instructions", crate::capture::CallGraph::None)
        .parse(&())
        .unwrap();
    let row = |event, count, running| {
        let mut row = Row::new(event, Place::default(), true);
        row.add(Reading { count, enabled: 1000, running });
        row
    };
    let mut out = Vec::new();
    let stat = Stat { style: &Style::Table { groups_digits: true }, specs: &specs };
    stat.write_interval(
        1,
        1.0,
        1.0,
        &[row(0, 500_000, 250), row(specs.len() / 2, 3_000_000, 1000)],
        &mut out,
    )
    .unwrap();
    let lines: Vec<String> = str::from_utf8(&out)
        .unwrap()
        .lines()
        .map(|line| line.split_whitespace().skip(1).collect::<Vec<_>>().join(" "))
        .collect();
    assert!(lines[0].starts_with("2,000,000 ") && lines[0].ends_with(" (25.00%)"), "{lines:?}");
    assert!(lines[1].starts_with("3,000,000 ") && lines[1].ends_with("# 1.50 insn per cycle"), "{lines:?}");
}
