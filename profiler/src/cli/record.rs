//! `prof record`

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

use super::global::Global;
use super::input::{DEFAULT_FILE, is_pipe};
use super::sampling::{DEFAULT_ZSTD_LEVEL, Sampling};
use crate::capture::Tracing;
use crate::perfdata::attr::flag;
use crate::record::{self, Output, Settings};

#[derive(Args)]
#[command(after_help = "Examples:\n  prof record -- make -j8\n  prof record -p 1234 -- sleep 10")]
pub struct Record {
    /// The file to write, or -; an older one becomes FILE.old [default: a pipe on standard output, or else perf.data]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The level of zstd, or 0 for none [default: 1, and 0 for a pipe]
    #[arg(short = 'z', long, value_name = "LEVEL", require_equals = true, num_args = 0..=1, value_parser = value_parser!(i32).range(0..=22))]
    #[arg(default_missing_value = "1")]
    compression_level: Option<i32>,
    /// Do not compress, for readers that lack zstd
    #[arg(long, conflicts_with = "compression_level")]
    no_compress: bool,
    /// Leave out the threads and processes that the target starts
    #[arg(short = 'i', long)]
    no_inherit: bool,
    /// Sample only in user space, as :u does
    #[arg(long)]
    all_user: bool,
    /// Sample only in the kernel, as :k does
    #[arg(long, conflicts_with = "all_user")]
    all_kernel: bool,
    /// Do not keep the sampled files in the build-id cache
    #[arg(short = 'N', long)]
    no_buildid_cache: bool,
    /// Record the time, period, CPU and raw data of each sample, as prof always does
    #[arg(short = 'R', long, short_aliases = ['T', 'P'], aliases = ["timestamp", "period", "sample-cpu"])]
    raw_samples: bool,
    /// Record stacks, as prof does unless told `--call-graph none`
    #[arg(short = 'g')]
    stacks: bool,
    #[command(flatten)]
    sampling: Sampling,
    /// The command to record or, with another target, the one whose run bounds the recording
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Record {
    /// `tracing` is for `lock record` and `sched record`.
    pub fn run(self, global: &Global, tracing: Option<Tracing>) -> Result<u8> {
        let mut settings = self.sampling.settings(global, self.command, tracing)?;
        let changes = [
            (self.no_inherit, flag::INHERIT, false),
            (self.all_user, flag::EXCLUDE_KERNEL, true),
            (self.all_kernel, flag::EXCLUDE_USER, true),
        ];
        for (_, flag, on) in changes.into_iter().filter(|&(is_given, ..)| is_given) {
            let is_sampled = settings.tracing == Tracing::Nothing
                && settings.specs.iter().all(|spec| spec.traced.is_none());
            ensure!(
                is_sampled,
                "-i, --all-user and --all-kernel are for sampled events, not for waits, tracepoints or probes"
            );
            settings.specs.iter_mut().for_each(|spec| spec.attr.set(flag, on));
        }
        let is_level = settings
            .command
            .first()
            .is_some_and(|word| word.to_str().is_some_and(|word| word.parse::<u8>().is_ok()));
        ensure!(
            !is_level,
            "a number is no command: a level of compression is written -z3, or --compression-level=3"
        );
        let mut output = Output::create(
            self.output
                .as_deref()
                .unwrap_or(if is_pipe(&std::io::stdout()) { "-" } else { DEFAULT_FILE }.as_ref()),
        )?;
        let (place, is_plain) = (output.to_string(), self.no_compress || output.is_pipe());
        let settings = Settings {
            zstd_level: self
                .compression_level
                .or((!is_plain).then_some(DEFAULT_ZSTD_LEVEL))
                .filter(|&level| level > 0),
            cache: global.cache().filter(|_| !self.no_buildid_cache),
            stdout_is_ours: output.is_pipe(),
            ..settings
        };
        record::record(settings, &mut output, |account| {
            account
                .summary(Some(&place))
                .into_iter()
                .chain(account.problems())
                .for_each(|line| log::warn!("{line}"));
        })
    }
}
