//! `prof report`

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::reading::{Choosing, Opened, Reading, without_letters};
use super::{Global, print};
use crate::analysis::{Column, Order};
use crate::symbols::Detail;
use crate::view::call_graph::Style;
use crate::view::{header, report};

const COLUMNS: [(&str, Column); 7] = [
    ("comm", Column::Comm),
    ("pid", Column::Pid),
    ("tid", Column::Tid),
    ("dso", Column::File),
    ("symbol", Column::Function),
    ("srcline", Column::Line),
    ("cpu", Column::Cpu),
];

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof report --no-children --sort dso,symbol\n  prof report -g none -- ./app"
)]
pub struct Report {
    /// Print text, as prof always does
    #[arg(long)]
    stdio: bool,
    /// The columns: comm, pid, tid, dso, symbol, srcline, cpu
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',', value_parser = parse_column, default_value = "comm,dso,symbol")]
    sort: Vec<Column>,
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
        let report = report::Report {
            columns: self.sort,
            selection: self.choosing.selection(),
            children: (self.children || self.no_children).then_some(self.children),
            call_graph,
            inlined: self.reading.shows_inlined(),
            sample_counts: self.show_nr_samples,
            percent_limit: self.percent_limit,
            separator: self.field_separator,
            quiet: global.quiet,
        };
        let (detail, needs_stacks) =
            if self.stats { (Detail::default(), false) } else { (report.detail(), report.needs_stacks()) };
        let records = self.reading.records(false);
        let Opened { mut replay, status } = self.reading.open(global, records, detail, needs_stacks)?;
        print(|out| {
            if self.header || self.header_only {
                header::write_header(&replay.metadata, out)?;
            }
            if self.stats {
                header::write_stats(replay, out)?;
            } else if !self.header_only {
                report.write(&mut replay, out)?;
                out.flush()?;
                replay.finish();
            }
            Ok(status)
        })
    }
}

fn parse_column(text: &str) -> Result<Column> {
    let mut matches = COLUMNS.iter().filter(|(name, _)| name.starts_with(text.trim()));
    let only = matches.next().filter(|_| matches.next().is_none());
    Ok(only.with_context(|| format!("prof sorts by {}", COLUMNS.map(|(name, _)| name).join(", ")))?.1)
}

pub fn parse_percent(text: &str) -> Result<f64> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|percent| (0.0..=100.0).contains(percent))
        .context("expected a number from 0 to 100")
}
