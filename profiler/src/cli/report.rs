//! `prof report`

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::annotate::Disassembling;
use super::global::{Global, print};
use super::reading::{Choosing, Opened, Reading, without_letters};
use super::values::parse_percent;
use crate::analysis::{Column, Order};
use crate::browser::{self, Data};
use crate::perfdata::sys::{PERF_SAMPLE_BRANCH_CALL_STACK, PERF_SAMPLE_BRANCH_STACK};
use crate::symbols::Detail;
use crate::view::call_graph::{Layout, Style};
use crate::view::report::Number;
use crate::view::{branches, header, report, tasks};

const COLUMNS: [(&str, Column); 7] = [
    ("comm", Column::Comm),
    ("pid", Column::Pid),
    ("tid", Column::Tid),
    ("dso", Column::File),
    ("symbol", Column::Function),
    ("srcline", Column::Line),
    ("cpu", Column::Cpu),
];

const NUMBERS: [(&str, Number); 4] = [
    ("overhead", Number::Own),
    ("overhead_children", Number::Children),
    ("sample", Number::Samples),
    ("period", Number::Period),
];

#[derive(Clone, Copy, PartialEq)]
enum Key {
    Number(Number),
    Text(branches::Key),
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof report --no-children --sort dso,symbol\n  prof report -g none -- ./app"
)]
pub struct Report {
    /// Print text, as is the default without a terminal
    #[arg(long)]
    stdio: bool,
    /// Open the browser, as is the default on a terminal
    #[arg(long, conflicts_with_all = ["stdio", "field_separator", "stats", "header", "header_only", "tasks", "mmaps", "dump_raw_trace", "branch_stack"])]
    tui: bool,
    /// The columns: comm, pid, tid, dso, symbol, srcline, cpu [default: comm,dso,symbol]; for branches also dso_from, dso_to, symbol_from, symbol_to, mispredict, cycles
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',', value_parser = parse_key)]
    sort: Vec<Key>,
    /// The columns, with those of numbers: overhead, overhead_children, sample, period
    #[arg(short = 'F', long, value_name = "KEYS", value_delimiter = ',', value_parser = parse_key)]
    fields: Vec<Key>,
    /// Count the branches that samples hold, as is the default where they hold any
    #[arg(short, long, overrides_with = "no_branch_stack")]
    branch_stack: bool,
    /// Count the samples themselves
    #[arg(long)]
    no_branch_stack: bool,
    /// Add a column with the sum of the periods
    #[arg(long)]
    show_total_period: bool,
    /// Leave out code that has no name
    #[arg(short = 'U', long)]
    hide_unresolved: bool,
    /// Print the whole path of source files
    #[arg(long)]
    full_source_path: bool,
    /// Show the tree of threads instead
    #[arg(long, conflicts_with_all = ["stats", "time"])]
    tasks: bool,
    /// Show it with the code that each had mapped
    #[arg(long, conflicts_with_all = ["stats", "time"])]
    mmaps: bool,
    /// Print each record's bytes and what they say, and then count them
    #[arg(short = 'D', long, conflicts_with = "time")]
    dump_raw_trace: bool,
    /// Add the samples of a function's callees to its own, as is the default
    #[arg(long, overrides_with = "no_children")]
    children: bool,
    /// Count only the samples in a function itself
    #[arg(long)]
    no_children: bool,
    /// Call graphs: graph|fractal|flat|folded|none,PERCENT[,LIMIT],caller|callee,function|srcline,percent|period|count
    #[arg(short = 'g', long = "call-graph", value_name = "STYLE", num_args = 0..=1, default_missing_value = "graph")]
    style: Option<Style>,
    /// Start call graphs at the outermost caller
    #[arg(short = 'G', long)]
    inverted: bool,
    /// Add a column with the number of samples
    #[arg(short = 'n', long)]
    show_nr_samples: bool,
    /// Leave out what has a smaller share
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    percent_limit: Option<f64>,
    /// Separate the columns with this, without padding
    #[arg(short = 't', long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    field_separator: Option<String>,
    /// Count the records of each type instead
    #[arg(long, conflicts_with = "time")]
    stats: bool,
    /// Start with where and how the recording was made
    #[arg(long)]
    header: bool,
    /// Show only that
    #[arg(long)]
    header_only: bool,
    #[command(flatten)]
    disassembling: Disassembling,
    #[command(flatten)]
    choosing: Choosing,
    #[command(flatten)]
    reading: Reading,
}

/// In `perf report`, these letters and `--call-graph` are about the report.
pub fn adjust(command: clap::Command) -> clap::Command {
    without_letters(command, &["pid", "tid", "cgroup", "delay", "freq", "count", "mmap_pages"])
        .mut_arg("call_graph", |flag| flag.long("record-call-graph"))
}

impl Report {
    pub fn run(self, global: &Global) -> Result<u8> {
        let mut call_graph = self.style.unwrap_or_default();
        call_graph.order = call_graph.order.or(self.inverted.then_some(Order::Caller));
        let (mut keys, mut numbers) = (Vec::new(), Vec::new());
        for &key in self.fields.iter().chain(&self.sort) {
            match key {
                Key::Text(key) if !keys.contains(&key) => keys.push(key),
                Key::Number(number) if !numbers.contains(&number) => numbers.push(number),
                _ => {}
            }
        }
        let columns: Vec<_> = keys
            .iter()
            .filter_map(|key| if let branches::Key::Plain(column) = *key { Some(column) } else { None })
            .collect();
        let needs_branches = self.branch_stack || columns.len() < keys.len();
        let is_summed = |column: &Column| matches!(column, Column::Comm | Column::File | Column::Function);
        if self.stats || self.tasks || self.mmaps || self.dump_raw_trace || !columns.iter().all(is_summed) {
            self.reading.refuse_server("records, pids, CPUs or lines")?;
        }
        let wants_text = self.stdio
            || self.stats
            || self.tasks
            || self.mmaps
            || self.dump_raw_trace
            || needs_branches
            || self.header
            || self.header_only
            || self.field_separator.is_some()
            || matches!(call_graph.layout, Layout::Flat | Layout::Folded);
        let browses = self.tui || (!wants_text && browser::is_interactive());
        let report = report::Report {
            columns: if keys.is_empty() {
                vec![Column::Comm, Column::File, Column::Function]
            } else {
                columns
            },
            periods: self.show_total_period || numbers.contains(&Number::Period),
            hides_unnamed: self.hide_unresolved,
            full_paths: self.full_source_path,
            selection: self.choosing.selection(),
            children: (self.children || self.no_children).then_some(self.children),
            call_graph,
            inlined: self.reading.shows_inlined(),
            sample_counts: self.show_nr_samples || numbers.contains(&Number::Samples),
            numbers: (!self.fields.is_empty()).then_some(numbers),
            percent_limit: self.percent_limit,
            separator: self.field_separator,
            quiet: global.quiet,
        };
        let (detail, needs_stacks) = if self.stats || self.tasks || self.mmaps || self.dump_raw_trace {
            (Detail::default(), false)
        } else {
            (report.detail(), report.needs_stacks())
        };
        let records = self.reading.records(false);
        let Opened { mut replay, status } =
            self.reading.open(global, records, detail, needs_stacks || browses)?;
        let has_branches = replay.metadata.events.iter().any(|event| {
            event.attr.samples(PERF_SAMPLE_BRANCH_STACK)
                && event.attr.branch_sample_type & u64::from(PERF_SAMPLE_BRANCH_CALL_STACK) == 0
        });
        ensure!(
            has_branches || !needs_branches,
            "the recording has no branches: `perf record -b` takes them, on a CPU that has LBR"
        );
        let shows_branches = needs_branches || (has_branches && !self.no_branch_stack);
        if browses && (self.tui || !shows_branches) {
            return Ok(
                browser::browse_table(self.disassembling.apply(Data::read(replay, report)))?.max(status)
            );
        }
        print(|out| {
            if self.header || self.header_only {
                header::write_header(&replay.metadata, out)?;
            }
            match () {
                () if self.header_only => return Ok(status),
                () if self.dump_raw_trace || self.stats => {
                    return Ok(header::write_stats(replay, self.dump_raw_trace, out).map(|()| status)?);
                }
                () if self.tasks || self.mmaps => tasks::write(&mut replay, self.mmaps, out)?,
                () if shows_branches => branches::write(
                    &report,
                    if keys.is_empty() { &branches::DEFAULT_KEYS } else { &keys },
                    &mut replay,
                    out,
                )?,
                () => report.write(&mut replay, out)?,
            }
            out.flush()?;
            replay.finish();
            Ok(status)
        })
    }
}

/// As in perf, the first key that starts so.
fn parse_key(text: &str) -> Result<Key> {
    let columns =
        COLUMNS.map(|(name, column)| (name, branches::Key::Plain(column))).into_iter().chain(branches::KEYS);
    let all = || {
        columns
            .clone()
            .map(|(name, key)| (name, Key::Text(key)))
            .chain(NUMBERS.map(|(name, number)| (name, Key::Number(number))))
    };
    let found = all().find(|(name, _)| !text.trim().is_empty() && name.starts_with(text.trim()));
    Ok(found
        .with_context(|| {
            format!("prof sorts by {}", all().map(|(name, _)| name).collect::<Vec<_>>().join(", "))
        })?
        .1)
}

pub fn parse_column(text: &str) -> Result<Column> {
    let mut matches = COLUMNS.iter().filter(|(name, _)| name.starts_with(text.trim()));
    let only = matches.next().filter(|_| matches.next().is_none());
    Ok(only.with_context(|| format!("prof sorts by {}", COLUMNS.map(|(name, _)| name).join(", ")))?.1)
}
