//! `prof record`, and the flags that it shares with the commands that can record on the spot.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use rustix::param::page_size;

use super::Global;
use super::choice::{EventChoice, Targeting};
use super::reading::{DEFAULT_FILE, is_pipe};
use crate::capture::{CallGraph, EventRequest, Limits, Rate, Tracing};
use crate::perfdata::attr::flag;
use crate::perfdata::payload::WALL_EVENT;
use crate::record::{self, Output, Settings};

const MAX_RING_BYTES: usize = 1 << 30;
pub const DEFAULT_ZSTD_LEVEL: i32 = 1;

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

#[derive(Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Recording")]
pub struct Sampling {
    #[command(flatten)]
    pub targeting: Targeting,
    /// Stop after this long: 10, 1.5s, 500ms, 2m or 1h
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub duration: Option<Duration>,
    /// Start sampling only after this many milliseconds
    #[arg(short = 'D', long, value_name = "MS")]
    pub delay: Option<u32>,
    #[command(flatten)]
    pub events: EventChoice,
    /// Samples a second, or max [default: 999]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = parse_frequency)]
    pub freq: Option<u64>,
    /// One sample for this many events
    #[arg(short, long, conflicts_with = "freq", value_parser = value_parser!(u64).range(1..1 << 63))]
    pub count: Option<u64>,
    /// How to get stacks: dwarf (prof's unwinder), fp, lbr or none [default: dwarf]
    #[arg(long, value_name = "MODE")]
    pub call_graph: Option<CallGraph>,
    /// Also record blocked time, as the event offcpu-time, and who ended it, as offcpu-waker
    #[arg(long, conflicts_with = "no_bpf")]
    pub off_cpu: bool,
    /// Record time on and off the CPU together, as the event wall-time
    #[arg(long, conflicts_with_all = ["no_bpf", "off_cpu", "event", "call_graph"])]
    pub wall: bool,
    /// The size of each CPU's ring: in pages, or with K, M or G
    #[arg(short, long, value_name = "SIZE", value_parser = parse_ring_size)]
    pub mmap_pages: Option<usize>,
    /// Unwind the kernel's copies of the stack in user space, as prof does without the right to use BPF
    #[arg(long)]
    pub no_bpf: bool,
    /// Do not give a `node` or `java` command the flags that name its code
    #[arg(long)]
    pub no_runtime_flags: bool,
    /// Do not ask running JVMs for the names of their code
    #[arg(long)]
    pub no_jvm_attach: bool,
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

/// The flags that are about sampling, and mean nothing where only waits are traced.
const SAMPLING_FLAGS: [&str; 9] =
    ["event", "filter", "exec", "freq", "count", "call_graph", "no_bpf", "off_cpu", "wall"];

pub fn without_sampling(command: clap::Command) -> clap::Command {
    SAMPLING_FLAGS
        .iter()
        .fold(command, |command, flag| command.mut_arg(flag, |flag| flag.short(None).hide(true)))
}

impl Sampling {
    /// With `tracing`, nothing is sampled.
    pub fn settings(
        self,
        global: &Global,
        command: Vec<OsString>,
        tracing: Option<Tracing>,
    ) -> Result<Settings> {
        let samples = self.events != EventChoice::default()
            || self.freq.or(self.count).is_some()
            || self.call_graph.is_some()
            || self.no_bpf
            || self.off_cpu
            || self.wall;
        ensure!(
            !samples || tracing.is_none(),
            "this records each wait, and takes no flags for sampling: those are for `prof record`"
        );
        let target = self.targeting.target();
        ensure!(
            !command.is_empty() || !target.is_empty(),
            "nothing to record: give a command (-- COMMAND), a process (--pid PID) or the machine (-a)"
        );
        let finder = self.events.finder(global, &target, &command);
        let request = EventRequest {
            lists: self.events.lists,
            rate: self.freq.map(Rate::Hz).or(self.count.map(Rate::Period)),
            call_graph: self.call_graph.unwrap_or(CallGraph::DEFAULT),
            max_frames: None,
        };
        let (specs, tracing) = match tracing {
            Some(tracing) => (Vec::new(), tracing),
            None if self.wall => (
                request.with_events(&format!("cpu-clock/name={WALL_EVENT}/")).resolve(&finder)?,
                Tracing::Wall,
            ),
            None => {
                (request.resolve(&finder)?, if self.off_cpu { Tracing::OffCpu } else { Tracing::Nothing })
            }
        };
        Ok(Settings {
            specs,
            tracing,
            limits: Limits {
                delay: self.delay.filter(|&delay| delay > 0).map(|delay| Duration::from_millis(delay.into())),
                duration: self.duration,
            },
            ring_bytes: self.mmap_pages,
            use_bpf: !self.no_bpf,
            adds_runtime_flags: !self.no_runtime_flags,
            attaches_to_jvms: !self.no_jvm_attach,
            zstd_level: Some(DEFAULT_ZSTD_LEVEL),
            ..Settings::new(target, command)
        })
    }
}

pub fn parse_duration(text: &str) -> Result<Duration> {
    const A_YEAR: f64 = 366.0 * 86400.0;
    let units = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86400.0), ("", 1.0)];
    let seconds = units
        .iter()
        .find_map(|(unit, seconds)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * seconds));
    seconds
        .filter(|&seconds| seconds > 0.0 && seconds <= A_YEAR)
        .map(Duration::from_secs_f64)
        .context("expected a time such as 10, 1.5s, 500ms, 2m or 1h")
}

fn parse_frequency(text: &str) -> Result<u64> {
    // Any rate is lowered to what the kernel allows.
    if text == "max" { Some(1_000_000) } else { text.parse().ok().filter(|&hz| hz > 0) }
        .context("expected a number above 0, or max")
}

pub fn parse_ring_size(text: &str) -> Result<usize> {
    let units = [('B', 1), ('K', 1 << 10), ('M', 1 << 20), ('G', 1 << 30)];
    let upper = text.to_uppercase();
    let (number, unit) = units
        .into_iter()
        .find_map(|(letter, unit)| Some((upper.strip_suffix(letter)?, unit)))
        .unwrap_or((text, page_size()));
    let bytes = number
        .parse::<usize>()
        .ok()
        .and_then(|number| number.checked_mul(unit))
        .filter(|bytes| (1..=MAX_RING_BYTES).contains(bytes));
    Ok(bytes
        .context("expected a number of pages, or a size such as 512K or 8M, up to 1G")?
        .max(page_size())
        .next_power_of_two())
}
