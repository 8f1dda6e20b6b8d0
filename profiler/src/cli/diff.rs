//! `prof diff`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};

use super::choice::Cpus;
use super::converting::{Destination, has_extension, read_named};
use super::fleet::{Credentials, as_url};
use super::global::{Global, print};
use super::input::replay_source;
use super::places::Places;
use super::reading::Choosing;
use super::slicing::{Slicing, When, parse_when};
use super::values::parse_percent;
use crate::analysis::Column;
use crate::analysis::comparison::Comparison;
use crate::analysis::matching::Matched;
use crate::analysis::named::NamedProfile;
use crate::capture::parse_cpu_list;
use crate::labels::{Condition, Slice};
use crate::replay::{Filter, Options, TimeRanges};
use crate::symbols::Detail;
use crate::text::printable_path;
use crate::view::diff::{Compute, DiffTable};
use crate::view::page::{Choice, Page};

const DEFAULT_BASELINE: &str = "perf.data.old";
const DEFAULT_OTHER: &str = "perf.data";
/// Apart from 1 for an error, and 2 for a wrong flag.
const GREW_TOO_MUCH: u8 = 3;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof diff\n  prof diff main.data branch.data --fail-above 2 --flamegraph diff.html\n  prof diff -i /var/lib/prof --since 1h --base-since 25h --base-until 24h"
)]
pub struct Diff {
    /// The baseline, and then the recordings to compare with it [default: perf.data.old perf.data]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// An agent's folder or ClickHouse's URL, to compare with itself: the --base flags say how the baseline differs
    #[arg(short, long, value_name = "DIR", conflicts_with = "files")]
    input: Option<PathBuf>,
    /// Also draw a differential flame graph into this page
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "diff.html")]
    flamegraph: Option<PathBuf>,
    /// Exit with 3 if a row's share grew by more than this many points, and by more than noise
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_above: Option<f64>,
    /// The columns that make a row: comm, dso, symbol, srcline
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',', value_parser = parse_column, default_value = "dso,symbol")]
    sort: Vec<Column>,
    /// How to show a change: delta, delta-abs, ratio or wdiff:W1,W2
    #[arg(short, long, value_name = "HOW", value_parser = parse_compute, default_value = "delta-abs")]
    compute: Compute,
    /// Order rows by their change in this file, or with 0 by the baseline
    #[arg(short, long, value_name = "NUMBER", value_parser = parse_order, default_value = "1")]
    order: usize,
    /// Only rows that the baseline has
    #[arg(short, long)]
    baseline_only: bool,
    /// Add columns with the periods
    #[arg(short, long)]
    period: bool,
    /// Add a column that shows how the change is computed
    #[arg(short = 'F', long)]
    formula: bool,
    /// Separate the columns with this, without padding
    #[arg(short = 't', long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    field_separator: Option<String>,
    /// Only this event
    #[arg(short, long)]
    event: Option<String>,
    #[command(flatten)]
    choosing: Choosing,
    /// Whether shares are those of the chosen rows, or of all samples
    #[arg(long, default_value = "absolute")]
    percentage: Percentage,
    #[command(flatten)]
    source: Source,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Percentage {
    Relative,
    Absolute,
}

/// How each of the files is read.
#[derive(Args)]
struct Source {
    /// Only samples in parts such as 10%-20%, or in START,STOP with a : before each further file's
    #[arg(long, value_name = "RANGES", value_delimiter = ':')]
    time: Vec<TimeRanges>,
    #[command(flatten)]
    slicing: Slicing,
    #[command(flatten)]
    credentials: Credentials,
    /// The start of the baseline's own range
    #[arg(long, value_name = "WHEN", value_parser = parse_when)]
    base_since: Option<When>,
    /// The end of that
    #[arg(long, value_name = "WHEN", value_parser = parse_when)]
    base_until: Option<When>,
    /// For the baseline, in place of what --where says of this label
    #[arg(long, value_name = "LABEL=VALUE")]
    base_where: Vec<Condition>,
    /// Only these processes
    #[arg(long, value_name = "PIDS", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Only these threads
    #[arg(long, value_name = "TIDS", value_delimiter = ',')]
    tid: Vec<u32>,
    /// Only these CPUs
    #[arg(long, value_name = "CPUS", value_parser = parse_cpu_list)]
    cpu: Option<Cpus>,
    /// Read the files whoever owns them, as prof always does
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    places: Places,
}

/// In `perf diff`, `-c` is the computation and `-C` the thread names.
pub fn adjust(command: clap::Command) -> clap::Command {
    command.mut_arg("comms", |flag| flag.short('C'))
}

impl Source {
    /// Of the baseline, or of another side.
    fn slice(&self, index: usize) -> Result<Slice> {
        let mut slicing = self.slicing.clone();
        if index == 0 {
            if self.base_since.or(self.base_until).is_some() {
                (slicing.since, slicing.until) = (self.base_since, self.base_until);
            }
            slicing.conditions.retain(|common| self.base_where.iter().all(|own| own.label != common.label));
            slicing.conditions.extend(self.base_where.iter().cloned());
        }
        slicing.slice()
    }

    fn read(&self, global: &Global, index: usize, path: &Path, detail: Detail) -> Result<NamedProfile> {
        ensure!(
            !detail.lines || as_url(path).is_none(),
            "ClickHouse has no lines: sort by comm, dso or symbol"
        );
        let filter = Filter {
            pids: self.pid.clone(),
            tids: self.tid.clone(),
            cpus: self.cpu.clone().unwrap_or_default(),
            times: self.time.get(index).or(self.time.first()).cloned(),
            slice: self.slice(index)?,
        };
        let options = Options { filter, detail, ..self.places.options(global)? };
        Ok(read_named(replay_source(path, &self.credentials, options)?).0)
    }
}

impl Diff {
    pub fn run(self, global: &Global) -> Result<u8> {
        let paths = self.paths()?;
        let describe = |(index, path): (usize, &PathBuf)| {
            let slice = self.source.slice(index)?;
            Ok(format!("{}{}{slice}", printable_path(path), if slice.is_everything() { "" } else { " " }))
        };
        let files: Vec<_> = paths.iter().enumerate().map(describe).collect::<Result<_>>()?;
        let page = self.flamegraph.clone().map(page_destination).transpose()?;
        let matched = self.read(global, &paths, &files)?;
        let table = DiffTable {
            files: &files,
            columns: &self.sort,
            compute: self.compute,
            order: self.order,
            baseline_only: self.baseline_only,
            periods: self.period,
            formula: self.formula,
            separator: self.field_separator.as_deref(),
            quiet: global.quiet,
        };
        let (profile, selection) = (&matched.profile, self.choosing.selection());
        let compare = |indexes: &Vec<Option<usize>>| {
            let series: Vec<_> =
                indexes.iter().map(|index| index.map(|index| &profile.series[index])).collect();
            let is_relative = self.percentage == Percentage::Relative;
            Some((series[0]?, Comparison::new(profile, &series, &self.sort, &selection, is_relative)))
        };
        let comparisons: Vec<_> = matched.events.iter().filter_map(compare).collect();
        ensure!(
            comparisons.iter().any(|(_, comparison)| !comparison.rows.is_empty()),
            "no sample passes --comms, --dsos and --symbols: give names as the table shows them"
        );
        if let Some(page) = page {
            let (title, choices) = (files.join(" → "), choices(&matched, &files));
            page.write(|out| {
                Page { profile, title: &title, choices, chosen: 0, notes: Vec::new() }.write(out)
            })?;
        }
        let printed = print(|out| {
            Ok(comparisons
                .iter()
                .try_for_each(|(baseline, comparison)| table.write(baseline, comparison, out))?)
        });

        // The verdict holds even if the table's reader has left.
        let mut status = 0;
        for (baseline, comparison) in &comparisons {
            for (row, recording) in self.fail_above.iter().flat_map(|&limit| comparison.growths_above(limit))
            {
                let (name, event, file) = (row.cells.join(" "), &baseline.event, &files[recording]);
                let [before, after] = [0, recording].map(|side| comparison.percent(row, side));
                log::error!("{name} grew from {before:.2}% to {after:.2}% of {event} in {file}");
                status = GREW_TOO_MUCH;
            }
        }
        if status == 0 { printed.map(|()| 0) } else { Ok(status) }
    }

    /// As in perf, a single file is compared with `perf.data.old`.
    fn paths(&self) -> Result<Vec<PathBuf>> {
        let mut paths = self.files.clone();
        if let Some(input) = &self.input {
            let Source { base_since, base_until, base_where, .. } = &self.source;
            ensure!(
                base_since.or(*base_until).is_some() || !base_where.is_empty(),
                "say what the baseline is: --base-since and --base-until, or --base-where"
            );
            paths = vec![input.clone(); 2];
        } else if paths.len() < 2 {
            ensure!(
                Path::new(DEFAULT_BASELINE).exists(),
                "there is no {DEFAULT_BASELINE} here: run `prof record` twice, or name two recordings"
            );
            paths = vec![DEFAULT_BASELINE.into(), paths.pop().unwrap_or(DEFAULT_OTHER.into())];
        }
        ensure!(self.order < paths.len(), "--order takes the number of a file: 0 to {}", paths.len() - 1);
        let ranges = self.source.time.len();
        ensure!(ranges <= 1 || ranges == paths.len(), "--time needs one range, or one for each file");
        Ok(paths)
    }

    /// Only the events that can be compared are left.
    fn read(&self, global: &Global, paths: &[PathBuf], files: &[String]) -> Result<Matched> {
        // Samples go to the function that holds their instruction, so inlined calls are not read.
        let detail = Detail { lines: self.sort.contains(&Column::Line), ..Detail::default() };
        let (mut recordings, mut contents) = (Vec::new(), Vec::new());
        for (index, (path, file)) in paths.iter().zip(files).enumerate() {
            let mut profile = self.source.read(global, index, path, detail)?;
            let chosen =
                profile.choose(self.event.as_deref()).with_context(|| format!("cannot compare {file}"))?;
            if self.event.is_some() {
                profile.series = vec![profile.series.swap_remove(chosen)];
            }
            contents.push(format!("{file} has {}", profile.event_names()));
            recordings.push(profile);
        }
        let mut matched = Matched::new(recordings);
        matched.events.retain(|indexes| indexes[1..].iter().any(Option::is_some));
        let is_compared =
            |recording: usize| matched.events.iter().any(|indexes| indexes[recording].is_some());
        ensure!((1..paths.len()).all(is_compared), "there is no event in common: {}", contents.join("; "));
        if matched.events.iter().flatten().flatten().count() < matched.profile.series.len() {
            log::warn!(
                "events that the baseline shares with no other file are left out: {}",
                contents.join("; ")
            );
        }
        matched.renamed.iter().for_each(|(new, old)| log::warn!("taking {new} for a build of {old}"));
        Ok(matched)
    }
}

fn page_destination(path: PathBuf) -> Result<Destination> {
    // This also keeps a recording that follows the flag from being written over.
    let name = printable_path(&path);
    ensure!(has_extension(&path, "html"), "a differential flame graph is a page: end {name} in .html");
    Destination::new(path)
}

/// Each pair is offered twice, since what one recording lacks has no width in it.
fn choices(matched: &Matched, files: &[String]) -> Vec<Choice> {
    let mut choices = Vec::new();
    for indexes in &matched.events {
        for (index, file) in indexes.iter().zip(files).skip(1) {
            let (Some(before), Some(after)) = (indexes[0], *index) else { continue };
            let event = &matched.profile.series[before].event;
            let labels = [
                (after, format!("{event}: {file}")),
                (before, format!("{event}: {}, before {file}", files[0])),
            ];
            choices.extend(labels.map(|(series, label)| Choice {
                label,
                series,
                compared: Some([before, after]),
            }));
        }
    }
    choices
}

fn parse_column(text: &str) -> Result<Column> {
    Ok(match text.trim() {
        "comm" => Column::Comm,
        "dso" => Column::File,
        "sym" | "symbol" => Column::Function,
        "srcline" => Column::Line,
        _ => bail!("recordings are matched by comm, dso, symbol or srcline"),
    })
}

fn parse_compute(text: &str) -> Result<Compute> {
    let weighted = || {
        let (first, second) = text.strip_prefix("wdiff:")?.split_once(',')?;
        Some(Compute::Weighted(first.parse().ok()?, second.parse().ok()?))
    };
    match text {
        "delta" => Ok(Compute::Delta),
        "delta-abs" => Ok(Compute::DeltaAbs),
        "ratio" => Ok(Compute::Ratio),
        _ => weighted().context("expected delta, delta-abs, ratio, or wdiff:W1,W2 with two whole numbers"),
    }
}

fn parse_order(text: &str) -> Result<usize> {
    text.parse().ok().context("expected the number of a file; a picture is written with --flamegraph FILE")
}
