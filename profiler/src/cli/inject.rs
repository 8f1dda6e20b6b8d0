//! `prof inject`

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgGroup, Args, value_parser};

use super::global::Global;
use super::input::{default_input, open_input};
use super::places::root_of;
use crate::binary::Locator;
use crate::inject::{self, BuildIds, Options};
use crate::record::Output;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  perf record --call-graph dwarf ./app; prof inject --unwind -o small.data\n  perf record -o - ./app | prof inject -b | prof report -i -"
)]
#[command(group(ArgGroup::new("ids").args(["build_ids", "buildid_all", "mmap2_buildids", "mmap2_buildid_all"])))]
pub struct Inject {
    /// The recording to read, or - [default: a pipe on standard input, or else perf.data]
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// The file to write, or -; an older one becomes FILE.old
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    /// Add the build-ids of the files that have samples
    #[arg(short, long)]
    build_ids: bool,
    /// Add those of all files
    #[arg(long)]
    buildid_all: bool,
    /// Put build-ids into the mappings that have samples, and leave out the other mappings
    #[arg(short = 'B', long)]
    mmap2_buildids: bool,
    /// Put build-ids into all mappings
    #[arg(long)]
    mmap2_buildid_all: bool,
    /// Turn the copies of stacks from `perf record --call-graph dwarf` into call chains
    #[arg(long)]
    unwind: bool,
    /// Store the names of generated code, so that prof needs its map or jitdump no longer
    #[arg(short, long)]
    jit: bool,
    /// The level of zstd [default: 1 for a file that was compressed or is unwound, and else none]
    #[arg(short = 'z', long, value_name = "LEVEL", require_equals = true, num_args = 0..=1, default_missing_value = "1", value_parser = value_parser!(i32).range(0..=22))]
    compression_level: Option<i32>,
    /// Do not compress, for readers that lack zstd
    #[arg(long, conflicts_with = "compression_level")]
    no_compress: bool,
    /// Look for the recorded files under this folder
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
}

impl Inject {
    pub fn run(self, global: &Global) -> Result<u8> {
        let choices = [
            (self.build_ids, BuildIds::Sampled),
            (self.buildid_all, BuildIds::All),
            (self.mmap2_buildids, BuildIds::InSampledMappings),
            (self.mmap2_buildid_all, BuildIds::InAllMappings),
        ];
        let options = Options {
            build_ids: choices
                .into_iter()
                .find(|&(is_chosen, _)| is_chosen)
                .map_or(BuildIds::Keep, |(_, ids)| ids),
            unwinds: self.unwind,
            names_generated_code: self.jit,
            zstd_level: self.compression_level.or(self.no_compress.then_some(0)),
            locator: Locator::new(root_of(self.symfs)?, global.cache()),
        };
        let mut output = Output::create(&self.output)?;
        inject::inject(
            open_input(self.input.as_deref().unwrap_or_else(|| default_input()))?,
            &mut output,
            options,
        )
        .map(|()| 0)
    }
}
