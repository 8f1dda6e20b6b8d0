//! `prof buildid-list`

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use super::global::{Global, print};
use super::input::{default_input, open_input, replay_plainly};
use crate::binary::{Elf, Root};
use crate::capture::kernel;
use crate::text::{printable, printable_path};

#[derive(Args)]
#[command(after_help = "Example:\n  prof buildid-list -i perf.data")]
pub struct BuildIdList {
    /// A recording, -, or an ELF file [default: a pipe on standard input, or else perf.data]
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Only the files that have samples
    #[arg(short = 'H', long)]
    with_hits: bool,
    /// The build-id of the running kernel instead
    #[arg(short, long, conflicts_with_all = ["input", "with_hits"])]
    kernel: bool,
}

impl BuildIdList {
    pub fn run(self, global: &Global) -> Result<u8> {
        let input =
            self.input.as_deref().unwrap_or_else(|| if self.kernel { "".as_ref() } else { default_input() });
        let lines = if self.kernel {
            vec![kernel::build_id().context("the kernel shows no build-id in /sys/kernel/notes")?.to_string()]
        } else if let Ok(elf) = Elf::open(&Root::Own, input) {
            vec![
                elf.build_id
                    .with_context(|| format!("{} has no build-id", printable_path(input)))?
                    .to_string(),
            ]
        } else {
            let mut replay = replay_plainly(open_input(input)?, global)?;
            let builds = replay.builds(self.with_hits);
            replay.finish();
            builds.iter().map(|build| format!("{} {}", build.id, printable(&build.path))).collect()
        };
        print(|out| Ok(lines.iter().try_for_each(|line| writeln!(out, "{line}")).map(|()| 0)?))
    }
}
