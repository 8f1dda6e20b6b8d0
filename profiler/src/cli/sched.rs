//! `prof sched`

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};

use super::choice::Cpus;
use super::global::{Global, print};
use super::input::{default_input, open_input};
use super::record::Record;
use super::sampling::without_sampling;
use crate::capture::{Tracing, parse_cpu_list};
use crate::replay::{Filter, Options, Replay, TimeRanges};
use crate::view::sched::{self, Key};

#[derive(Args)]
#[command(after_help = "Example:\n  prof sched record -- make -j8\n  prof sched latency")]
pub struct Sched {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Record each time that a target's threads run
    Record(Box<Record>),
    /// Show for each task how long it waited for a CPU, and who woke it most
    #[command(after_help = "Example:\n  prof sched record -- make; prof sched latency --sort max")]
    Latency {
        /// The order of the rows
        #[arg(short, long, value_delimiter = ',', default_value = "avg,max,switch,runtime")]
        sort: Vec<Key>,
        /// A row for each thread, instead of for each name
        #[arg(short, long)]
        pids: bool,
        #[command(flatten)]
        source: Source,
    },
    /// Show each time that a thread ran: its wait, its delay, and who woke it
    #[command(after_help = "Example:\n  prof sched record -- make; prof sched timehist --state")]
    Timehist {
        /// Only these processes
        #[arg(short, long, value_delimiter = ',')]
        pid: Vec<u32>,
        /// Only these threads
        #[arg(short, long, value_delimiter = ',')]
        tid: Vec<u32>,
        /// Add the state in which the thread stopped
        #[arg(long)]
        state: bool,
        /// Show who woke each thread, as prof always does
        #[arg(short, long)]
        wakeups: bool,
        #[command(flatten)]
        source: Source,
    },
}

#[derive(Args)]
struct Source {
    /// The recording to read, or - [default: a pipe on standard input, or else perf.data]
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Only these CPUs
    #[arg(short = 'C', long, alias = "CPU", value_name = "CPUS", value_parser = parse_cpu_list)]
    cpu: Option<Cpus>,
    /// Only what ends in START,STOP (seconds), or in parts such as 10%-20%
    #[arg(long, value_name = "RANGES")]
    time: Option<TimeRanges>,
}

pub fn adjust(command: clap::Command) -> clap::Command {
    command.mut_subcommand("record", |record| {
        without_sampling(record).after_help("Example:\n  prof sched record -a -- sleep 1")
    })
}

impl Source {
    fn show(
        self,
        filter: Filter,
        write: impl FnOnce(&mut Replay, &mut dyn std::io::Write) -> Result<()>,
    ) -> Result<u8> {
        let filter = Filter { cpus: self.cpu.unwrap_or_default(), times: self.time, ..filter };
        let mut replay = Replay::start(
            open_input(self.input.as_deref().unwrap_or_else(|| default_input()))?,
            Options { filter, ..Options::default() },
        )?;
        print(|out| write(&mut replay, out))?;
        replay.finish();
        Ok(0)
    }
}

impl Sched {
    pub fn run(self, global: &Global) -> Result<u8> {
        match self.command {
            Command::Record(record) => record.run(global, Some(Tracing::Scheduling)),
            Command::Latency { sort, pids, source } => {
                source.show(Filter::default(), |replay, out| sched::write_latency(replay, &sort, pids, out))
            }
            Command::Timehist { pid, tid, state, source, .. } => source
                .show(Filter { pids: pid, tids: tid, ..Filter::default() }, |replay, out| {
                    sched::write_timehist(replay, state, global.quiet, out)
                }),
        }
    }
}
