//! `prof evlist`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::global::{Global, print};
use super::input::{default_input, open_input};
use crate::view::events::{self, Listing};

#[derive(Args)]
#[command(after_help = "Example:\n  prof evlist -v -i perf.data")]
pub struct EvList {
    /// The recording to read, or - [default: a pipe on standard input, or else perf.data]
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Show how often each event was sampled
    #[arg(short = 'F', long)]
    freq: bool,
    /// Show a group as one line
    #[arg(short, long, conflicts_with_all = ["freq", "trace_fields"])]
    group: bool,
    /// Show the fields of tracepoints and probes
    #[arg(long)]
    trace_fields: bool,
}

impl EvList {
    pub fn run(self, global: &Global) -> Result<u8> {
        let reader = open_input(self.input.as_deref().unwrap_or_else(|| default_input()))?.open()?;
        let listing = Listing {
            attributes: global.verbose > 0,
            rates: self.freq,
            groups: self.group,
            fields: self.trace_fields,
        };
        print(|out| {
            Ok(events::list(&reader.metadata, listing)
                .iter()
                .try_for_each(|line| writeln!(out, "{line}"))
                .map(|()| 0)?)
        })
    }
}
