//! `prof script`

use std::io::IsTerminal;

use anyhow::Result;
use clap::Args;

use super::reading::{Choosing, Opened, Reading, without_letters};
use super::{Global, print};
use crate::progress;
use crate::view::script_fields::FieldChoice;
use crate::view::{header, script};

#[derive(Args)]
#[command(after_help = "Examples:\n  prof script -F +srcline\n  prof script -F comm,tid,ip,sym -- ./app")]
pub struct Script {
    /// What to print: comm, pid, tid, cpu, time, period, event, trace, addr, ip, sym, symoff, dso, srcline; + and - change the default
    #[arg(short = 'F', long, allow_hyphen_values = true)]
    fields: Vec<FieldChoice>,
    /// Print a line a sample, without its stack
    #[arg(short = 'G', long)]
    hide_call_graph: bool,
    /// Print where samples were lost
    #[arg(long)]
    show_lost_events: bool,
    /// Print times to the nanosecond
    #[arg(long)]
    ns: bool,
    /// Print the whole path of source files
    #[arg(long)]
    full_source_path: bool,
    /// Start with where and how the recording was made
    #[arg(long)]
    header: bool,
    #[command(flatten)]
    choosing: Choosing,
    #[command(flatten)]
    reading: Reading,
}

/// In `perf script`, these letters are about the output.
pub fn adjust(command: clap::Command) -> clap::Command {
    without_letters(command, &["cgroup", "delay", "freq", "count"]).mut_arg("dsos", |flag| flag.short(None))
}

impl Script {
    pub fn run(self, global: &Global) -> Result<u8> {
        if std::io::stdout().is_terminal() {
            progress::hide();
        }
        let script = script::Script {
            fields: self.fields,
            selection: self.choosing.selection(),
            stacks: !self.hide_call_graph,
            inlined: self.reading.shows_inlined(),
            lost_events: self.show_lost_events,
            nanoseconds: self.ns,
            full_paths: self.full_source_path,
        };
        let records = self.reading.records(false);
        let Opened { mut replay, status } =
            self.reading.open(global, records, script.detail(), script.stacks)?;
        print(|out| {
            if self.header {
                header::write_header(&replay.metadata, out)?;
            }
            script.write(&mut replay, out)
        })?;
        replay.finish();
        Ok(status)
    }
}
