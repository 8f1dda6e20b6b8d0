//! `prof bench`

use anyhow::Result;
use clap::{Args, Subcommand, value_parser};

use super::global::print;
use crate::selftest::scheduler_load::{self, GROUP_SIZE};

#[derive(Args)]
#[command(after_help = "Example:\n  prof sched record -- prof bench sched messaging")]
pub struct Bench {
    #[command(subcommand)]
    collection: Collection,
}

#[derive(Subcommand)]
enum Collection {
    /// The scheduler
    #[command(after_help = "Example:\n  prof bench sched pipe --loop 10000")]
    #[command(subcommand)]
    Sched(Load),
}

#[derive(Subcommand)]
enum Load {
    /// Groups of 20 senders, each of which writes to 20 receivers
    #[command(after_help = "Example:\n  prof bench sched messaging --group 2")]
    Messaging {
        /// Use pipes instead of sockets
        #[arg(short, long)]
        pipe: bool,
        /// Use threads instead of processes
        #[arg(short, long)]
        thread: bool,
        /// The number of groups
        #[arg(short, long, default_value_t = 10, value_parser = value_parser!(u32).range(1..=1000))]
        group: u32,
        /// The number of messages from each sender to each receiver
        #[arg(short = 'l', long = "nr_loops", default_value_t = 100)]
        loops: u32,
    },
    /// Two tasks that take turns through pipes
    #[command(after_help = "Example:\n  prof bench sched pipe --loop 10000")]
    Pipe {
        /// Use threads instead of processes
        #[arg(short = 'T', long)]
        threaded: bool,
        /// The number of round trips
        #[arg(short, long = "loop", default_value_t = 1_000_000, value_parser = value_parser!(u32).range(1..))]
        loops: u32,
    },
}

impl Bench {
    pub fn run(self) -> Result<u8> {
        let Collection::Sched(load) = self.collection;
        let tasks = |as_threads| if as_threads { "threads" } else { "processes" };
        let text = match load {
            Load::Messaging { pipe, thread, group, loops } => {
                let (seconds, tasks) =
                    (scheduler_load::messaging(group, loops, pipe, thread)?.as_secs_f64(), tasks(thread));
                format!(
                    "# Running 'sched/messaging' benchmark:\n# {GROUP_SIZE} sender and receiver {tasks} per group\n\
                     # {group} groups == {} {tasks} run\n\n     Total time: {seconds:.3} [sec]\n",
                    2 * GROUP_SIZE * group as usize,
                )
            }
            Load::Pipe { threaded, loops } => {
                let seconds = scheduler_load::pipe(loops, threaded)?.as_secs_f64();
                format!(
                    "# Running 'sched/pipe' benchmark:\n# Executed {loops} pipe operations between two {}\n\n     \
                     Total time: {seconds:.3} [sec]\n\n {:14.6} usecs/op\n {:14.0} ops/sec\n",
                    tasks(threaded),
                    seconds * 1e6 / f64::from(loops),
                    f64::from(loops) / seconds,
                )
            }
        };
        print(|out| Ok(out.write_all(text.as_bytes()).map(|()| 0)?))
    }
}
