//! The flags that `record` shares with the commands that can record on the spot.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

use super::choice::{EventChoice, Targeting};
use super::global::Global;
use super::values::{parse_duration, parse_frequency, parse_ring_size};
use crate::capture::{CallGraph, EventRequest, Limits, Rate, Tracing};
use crate::perfdata::payload::WALL_EVENT;
use crate::record::Settings;

pub const DEFAULT_ZSTD_LEVEL: i32 = 1;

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
