//! `prof buildid-list`

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use super::reading::{DEFAULT_INPUT, open_input, replay_plainly};
use super::{Global, print};
use crate::binary::{Elf, Root};
use crate::capture::kernel;
use crate::text::{printable, printable_path};

#[derive(Args)]
#[command(after_help = "Example:\n  prof buildid-list -i perf.data")]
pub struct BuildIdList {
    /// A recording, or an ELF file
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_INPUT)]
    input: PathBuf,
    /// Only the files that have samples
    #[arg(short = 'H', long)]
    with_hits: bool,
    /// The build-id of the running kernel instead
    #[arg(short, long, conflicts_with_all = ["input", "with_hits"])]
    kernel: bool,
}

impl BuildIdList {
    pub fn run(self, global: &Global) -> Result<u8> {
        let lines = if self.kernel {
            vec![kernel::build_id().context("the kernel shows no build-id in /sys/kernel/notes")?.to_string()]
        } else if let Ok(elf) = Elf::open(&Root::Own, &self.input) {
            vec![
                elf.build_id
                    .with_context(|| format!("{} has no build-id", printable_path(&self.input)))?
                    .to_string(),
            ]
        } else {
            let mut replay = replay_plainly(open_input(&self.input)?, global)?;
            let builds = replay.builds(self.with_hits);
            replay.finish();
            builds.iter().map(|build| format!("{} {}", build.id, printable(&build.path))).collect()
        };
        print(|out| Ok(lines.iter().try_for_each(|line| writeln!(out, "{line}")).map(|()| 0)?))
    }
}
