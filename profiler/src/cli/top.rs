//! `prof top`

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, value_parser};
use rustix::process::{Signal, getpid, kill_process};

use super::annotate::Disassembling;
use super::global::{Global, print};
use super::reading::{Choosing, without_letters};
use super::report::parse_column;
use super::sampling::Sampling;
use super::values::{parse_duration, parse_percent};
use super::watch::watch;
use crate::analysis::Column;
use crate::binary::{Locator, Root};
use crate::browser::{self, Data, Live, LiveOptions, TableScreen, Terminal};
use crate::capture::CallGraph;
use crate::progress;
use crate::record::Settings;
use crate::replay::{Options, Replay};
use crate::symbols::{Detail, KernelFiles};
use crate::view::call_graph::{Layout, Style};
use crate::view::report::Report;

const ENTRIES_IN_A_LOG: usize = 20;
/// In a log, lighter branches are left out.
const THRESHOLD_IN_A_LOG: f64 = 0.5;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof top\n  prof top -g -p 1234\n  prof top --stdio -d 10 -E 5 >>top.log"
)]
pub struct Top {
    /// Print a table at each refresh, as is the default without a terminal
    #[arg(long)]
    stdio: bool,
    /// Open the browser, as is the default on a terminal
    #[arg(long, conflicts_with = "stdio")]
    tui: bool,
    /// The time between refreshes: 2, 0.5 or 500ms
    #[arg(short = 'd', long = "delay", value_name = "TIME", value_parser = parse_duration, default_value = "2")]
    interval: Duration,
    /// Show only the samples since the last refresh, instead of letting older ones fade
    #[arg(short, long)]
    zero: bool,
    /// Add the samples of a function's callees to its own, and print trees with --stdio
    #[arg(short = 'g')]
    trees: bool,
    /// Add the samples of a function's callees to its own
    #[arg(long, overrides_with = "no_children")]
    children: bool,
    /// Count only the samples in a function itself, even with -g
    #[arg(long)]
    no_children: bool,
    /// The columns: comm, pid, tid, dso, symbol, srcline, cpu
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',', value_parser = parse_column, default_value = "comm,dso,symbol")]
    sort: Vec<Column>,
    /// Show at most this many rows [default: all; with --stdio, 20]
    #[arg(short = 'E', long, value_name = "ROWS")]
    entries: Option<usize>,
    /// Add a column with the number of samples
    #[arg(short = 'n', long)]
    show_nr_samples: bool,
    /// Leave out the rows with a smaller share
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    percent_limit: Option<f64>,
    /// Leave out the kernel's functions
    #[arg(short = 'K', long, alias = "hide_kernel_symbols")]
    hide_kernel_symbols: bool,
    /// Show only the kernel's functions
    #[arg(short = 'U', long, alias = "hide_user_symbols", conflicts_with = "hide_kernel_symbols")]
    hide_user_symbols: bool,
    /// Also show the idle task and the kernel's idle functions
    #[arg(long)]
    idle: bool,
    /// Show inlined functions in stacks, at the cost of reading the DWARF
    #[arg(long)]
    inline: bool,
    /// Leave out the frames further than this from the leaf
    #[arg(long, value_name = "FRAMES", value_parser = value_parser!(u32).range(1..))]
    max_stack: Option<u32>,
    /// The kernel's ELF file, for its code and lines
    #[arg(short = 'k', long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
    #[command(flatten)]
    disassembling: Disassembling,
    #[command(flatten)]
    choosing: Choosing,
    #[command(flatten)]
    sampling: Sampling,
    /// Run this command, and watch it unless there is another target
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// In `perf top`, these letters and `--delay` have other uses.
pub fn adjust(command: clap::Command) -> clap::Command {
    without_letters(command, &["comms", "dsos", "delay"]).mut_arg("delay", |flag| flag.long("start-delay"))
}

impl Top {
    pub fn run(mut self, global: &Global) -> Result<u8> {
        let browses = self.tui || (!self.stdio && browser::is_interactive());
        let trees = self.trees || self.sampling.call_graph.is_some_and(|mode| mode != CallGraph::None);
        let children = self.children || (trees && !self.no_children);
        // A log of plain rows has no use for stacks. Waits are nothing without them.
        if !(browses || trees || children || self.sampling.off_cpu || self.sampling.wall) {
            self.sampling.call_graph = Some(CallGraph::None);
        }
        let layout = if browses || trees { Layout::Graph } else { Layout::None };
        let report = Report {
            columns: self.sort,
            selection: self.choosing.selection(),
            children: Some(children),
            call_graph: Style {
                layout,
                threshold: (!browses).then_some(THRESHOLD_IN_A_LOG),
                ..Style::default()
            },
            sample_counts: self.show_nr_samples,
            percent_limit: self.percent_limit,
            quiet: global.quiet,
            ..browser::plain_report()
        };
        let options = Options {
            locator: Locator::new(Root::Own, global.cache()),
            kernel_files: KernelFiles::open(self.vmlinux, None)?,
            detail: Detail { inlined: self.inline, ..report.detail() },
            max_frames: self.max_stack.map(|frames| frames as usize),
            ..Options::default()
        };
        self.sampling.targeting.all_cpus = self.sampling.targeting.clone().target_or_all(&self.command).all;
        let settings = self.sampling.settings(global, self.command, None)?;
        let settings = Settings { zstd_level: None, stdout_is_ours: true, ..settings };

        progress::hide();
        let terminal = browses.then(Terminal::open).transpose()?;
        // Gives an exit status if it was the user who ended it.
        let show = |input| {
            let mut data = self.disassembling.apply(Data::new(Replay::start(input, options)?, report));
            data.zoom.in_kernel =
                (self.hide_kernel_symbols || self.hide_user_symbols).then_some(self.hide_user_symbols);
            let mut live = Live::new(
                &mut data,
                LiveOptions { interval: self.interval, zeroes: self.zero, shows_idle: self.idle },
            );
            let mut table = TableScreen::new(&data);
            table.entries = self.entries.unwrap_or(if browses { usize::MAX } else { ENTRIES_IN_A_LOG });
            let shown = match terminal {
                Some(terminal) => {
                    browser::browse(terminal, &mut data, vec![Box::new(table)], Some(&mut live))
                }
                None => {
                    table.unfold_all();
                    print(|out| Ok(live.log(&mut data, table, out)?)).map(|()| 0)
                }
            };
            let was_left = !live.has_ended();
            if was_left {
                // The recorder ends on this as it does on anyone's, and ends the command too.
                kill_process(getpid(), Signal::TERM)?;
                Live::drain(&mut data);
            }
            data.finish();
            shown.map(|status| (was_left || status != 0).then_some(status))
        };
        let (status, shown) = watch(settings, "the recording", show)?;
        Ok(shown?.unwrap_or(status))
    }
}
