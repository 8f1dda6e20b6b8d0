//! `prof stat`

use std::ffi::OsString;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Args, value_parser};

use super::choice::{EventChoice, Targeting};
use super::global::{Global, open_log};
use super::values::parse_duration;
use crate::capture::counters::{Counters, Split};
use crate::capture::{CallGraph, EventList, EventRequest, Target};
use crate::perfdata::attr::flag;
use crate::stat::{self, Settings};
use crate::text::printable_path;
use crate::view::stat::Style;

const DEFAULT_EVENTS: &str =
    "context-switches,cpu-migrations,page-faults,cycles,instructions,branches,branch-misses";
const DETAILED_EVENTS: [&str; 3] = [
    "L1-dcache-loads,L1-dcache-load-misses,LLC-loads,LLC-load-misses",
    "L1-icache-loads,L1-icache-load-misses,dTLB-loads,dTLB-load-misses,iTLB-loads,iTLB-load-misses",
    "L1-dcache-prefetches,L1-dcache-prefetch-misses",
];

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof stat -- make\n  prof stat -I1000 -e 'sched:*' -p 1234\n  prof stat --exec ./app -e find_by_name -- ./app"
)]
pub struct Stat {
    #[command(flatten)]
    events: EventChoice,
    #[command(flatten)]
    targeting: Targeting,
    /// Add the events of the caches; up to three times
    #[arg(short, long, action = ArgAction::Count)]
    detailed: u8,
    /// Count nothing, and only time the command
    #[arg(short, long, conflicts_with_all = ["event", "detailed"])]
    null: bool,
    /// Leave out the threads and processes that the target starts
    #[arg(short = 'i', long)]
    no_inherit: bool,
    /// Print the counts of each stretch of so many milliseconds
    #[arg(short = 'I', long, value_name = "MS", value_parser = value_parser!(u32).range(1..), conflicts_with = "repeat")]
    interval_print: Option<u32>,
    /// Stop after so many intervals
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..), requires = "interval_print")]
    interval_count: Option<u64>,
    /// Run the command so many times, or with 0 until Ctrl-C, and show the means
    #[arg(short, long, value_name = "RUNS", requires = "command")]
    repeat: Option<u64>,
    /// Start counting only after this many milliseconds
    #[arg(short = 'D', long, value_name = "MS")]
    delay: Option<u32>,
    /// Stop after this long: 10, 1.5s, 500ms, 2m or 1h
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Stop after this many milliseconds
    #[arg(long, value_name = "MS", conflicts_with = "duration")]
    timeout: Option<u32>,
    /// A row for each CPU
    #[arg(short = 'A', long, conflicts_with_all = ["per_thread", "pid", "tid", "uid"])]
    no_aggr: bool,
    /// A row for each thread that is running now, with those that it starts
    #[arg(long, conflicts_with = "cgroup")]
    per_thread: bool,
    /// Separate the columns with this
    #[arg(short = 'x', long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    field_separator: Option<String>,
    /// Print a line of JSON for each count
    #[arg(short, long, conflicts_with = "field_separator")]
    json_output: bool,
    /// Put commas in long numbers, as is the default in English locales
    #[arg(short = 'B', long, overrides_with = "no_big_num")]
    big_num: bool,
    /// Print numbers without commas
    #[arg(long)]
    no_big_num: bool,
    /// Write to this file instead of standard error
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Add to the end of that file
    #[arg(long, requires = "output")]
    append: bool,
    /// The command to count or, with another target, the one whose run bounds the count
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// To `perf stat`, `-x` is the separator.
pub fn adjust(command: clap::Command) -> clap::Command {
    command.mut_arg("exec", |flag| flag.short(None))
}

impl Stat {
    pub fn run(self, global: &Global) -> Result<u8> {
        let mut target = self.targeting.target_or_all(&self.command);
        target.all |= self.no_aggr;
        ensure!(
            !self.per_thread || !target.is_empty(),
            "--per-thread is for threads that are running: give -p, -t or -a"
        );
        let (mut request, finder) =
            (EventRequest::of("", CallGraph::None), self.events.finder(global, &target, &self.command));
        let is_by_cpu = target.pids.is_empty()
            && target.tids.is_empty()
            && target.uid.is_none()
            && !target.is_empty()
            && !self.per_thread;
        let defaults = format!("{}-clock,{DEFAULT_EVENTS}", if is_by_cpu { "cpu" } else { "task" });
        let added = (self.events.lists.is_empty() && !self.null)
            .then_some(defaults.as_str())
            .into_iter()
            .chain(DETAILED_EVENTS.into_iter().take(self.detailed.into()));
        request.lists = self
            .events
            .lists
            .iter()
            .cloned()
            .chain(added.map(|text| EventList { text: text.to_owned(), filters: Vec::new() }))
            .collect();
        let mut specs = request.parse(&finder)?;
        specs.iter_mut().filter(|_| self.no_inherit).for_each(|spec| spec.attr.set(flag::INHERIT, false));

        let locale = ["LC_ALL", "LC_NUMERIC", "LANG"]
            .into_iter()
            .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()));
        let style = match self.field_separator {
            Some(separator) => Style::Separated(separator.replace("\\t", "\t")),
            None if self.json_output => Style::Json,
            None => Style::Table {
                groups_digits: !self.no_big_num
                    && (self.big_num || locale.is_some_and(|name| name.starts_with("en"))),
            },
        };
        let milliseconds =
            |time: Option<u32>| time.filter(|&time| time > 0).map(|time| Duration::from_millis(time.into()));
        let settings = Settings {
            subject: subject(&target, &self.command),
            command: self.command,
            runs: self.repeat.unwrap_or(1),
            delay: milliseconds(self.delay),
            duration: self.duration.or(milliseconds(self.timeout)),
            interval: milliseconds(self.interval_print),
            max_intervals: self.interval_count,
        };
        let split = if self.no_aggr {
            Split::Cpus
        } else if self.per_thread {
            Split::Threads
        } else {
            Split::None
        };
        let counters = Counters::new(specs, target, split)?;
        let mut out = BufWriter::new(open_log(self.output.as_deref(), self.append)?);
        if self.output.is_some() && !global.quiet && !self.json_output {
            writeln!(out, "# started on {}\n", jiff::Zoned::now().strftime("%a %b %e %H:%M:%S %Y"))?;
        }
        stat::run(&settings, counters, &style, &mut out)
    }
}

fn subject(target: &Target, command: &[OsString]) -> String {
    let list = |ids: &[u32]| ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    match target {
        _ if !target.pids.is_empty() => format!("process id '{}'", list(&target.pids)),
        _ if !target.tids.is_empty() => format!("thread id '{}'", list(&target.tids)),
        Target { uid: Some(uid), .. } => format!("user id '{uid}'"),
        Target { cpus: Some(cpus), .. } => format!("'CPU(s) {}'", list(cpus)),
        _ if !target.is_empty() => "'system wide'".to_owned(),
        _ => format!(
            "'{}'",
            command.iter().map(|word| printable_path(word.as_ref())).collect::<Vec<_>>().join(" ")
        ),
    }
}
