//! `prof agent`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};

use super::choice::finder;
use super::fleet::Sending;
use super::global::{Global, print};
use super::values::{parse_duration, parse_share, parse_size};
use crate::agent::{self, Retention, Settings};
use crate::capture::{CallGraph, EventRequest, LockTracing, Rate, Target, Tracing, kernel};
use crate::fleet::clickhouse::SCHEMA;
use crate::labels::{self, own};
use crate::perfdata::attr::flag;

/// So many fit one record.
const MAX_LABELS: usize = 32;
const MIN_MEMORY: u64 = 10_000_000;

/// Each of these is also a key of the file that `--config` names.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof agent --dir /var/lib/prof --label env=prod\n  prof agent --clickhouse https://prof@ch.example.com:8443\n  prof flamegraph -i /var/lib/prof --since 03:10 --until 03:15 --where unit=nginx.service"
)]
pub struct Agent {
    /// The folder for the recordings
    #[arg(long, value_name = "DIR", default_value = "/var/lib/prof")]
    dir: PathBuf,
    /// Only these cgroups, with those below them [default: the whole machine]
    #[arg(short = 'G', long, value_name = "NAME")]
    cgroup: Vec<PathBuf>,
    /// Samples a second, on each CPU
    #[arg(short = 'F', long, value_name = "HZ", default_value = "19", value_parser = value_parser!(u32).range(1..=10_000))]
    freq: u32,
    /// Also record blocked time, and who ended it
    #[arg(long)]
    off_cpu: bool,
    /// Also record the waits for locks, and who held them
    #[arg(long)]
    locks: bool,
    /// Ask running JVMs for the names of their code, which pauses them for a moment
    #[arg(long)]
    jvm_attach: bool,
    /// A label for all samples
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// How much time one recording holds
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = parse_interval)]
    interval: Duration,
    /// Remove the oldest recordings when all take more than this
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = parse_size)]
    max_size: u64,
    /// Remove recordings that are older than this
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = parse_duration)]
    max_age: Duration,
    /// Evict unwind tables and symbols to stay within this much memory, BPF maps included
    #[arg(long, value_name = "SIZE", default_value = "100M", value_parser = parse_size)]
    max_memory: u64,
    /// Sample less often while the agent takes more than this share of all CPUs
    #[arg(long, value_name = "PERCENT", default_value = "1", value_parser = parse_share)]
    max_cpu: f64,
    /// Serve the agent's own figures to Prometheus here, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
    #[command(flatten)]
    sending: Sending,
    /// Stop after this long [default: at a signal]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
}

impl Agent {
    pub fn run(self, global: &Global) -> Result<u8> {
        if self.sending.clickhouse_schema {
            return print(|out| Ok(out.write_all(SCHEMA.as_bytes())?)).map(|()| 0);
        }
        let destinations = self.sending.destinations()?;
        ensure!(self.label.len() <= MAX_LABELS, "there may be at most {MAX_LABELS} labels");
        ensure!(self.max_memory >= MIN_MEMORY, "--max-memory must be at least {}M", MIN_MEMORY / 1_000_000);
        let target = Target { all: self.cgroup.is_empty(), cgroups: self.cgroup, ..Target::default() };
        let rate = Some(Rate::Period(1_000_000_000 / u64::from(self.freq)));
        let request =
            EventRequest { lists: Vec::new(), rate, call_graph: CallGraph::DEFAULT, max_frames: None };
        let mut spec = request.with_events("cpu-clock").resolve(&finder(None, global))?.remove(0);
        spec.attr.set(flag::EXCLUDE_IDLE, true);
        let tracing = match (self.locks, self.off_cpu) {
            (true, off_cpu) => {
                Tracing::Locks(LockTracing { user: true, kernel: true, off_cpu, ..LockTracing::default() })
            }
            (false, true) => Tracing::OffCpu,
            (false, false) => Tracing::Nothing,
        };
        agent::run(Settings {
            spec,
            tracing,
            target,
            attaches_to_jvms: self.jvm_attach,
            labels: [(own::HOST.to_owned(), kernel::hostname())].into_iter().chain(self.label).collect(),
            folder: self.dir,
            interval: self.interval,
            retention: Retention { max_bytes: self.max_size, max_age: self.max_age },
            max_memory: self.max_memory,
            max_cpu: self.max_cpu,
            metrics: self.metrics,
            destinations,
            duration: self.duration,
        })
        .map(|()| 0)
    }
}

fn parse_label(text: &str) -> Result<(String, String)> {
    let (name, value) = labels::parse_pair(text)?;
    ensure!(!own::OF_PROCESSES.contains(&&*name), "the agent sets {name} by itself: choose another name");
    ensure!(!value.is_empty(), "the label {name} needs a value");
    Ok((name, value))
}

fn parse_interval(text: &str) -> Result<Duration> {
    let interval = parse_duration(text)
        .ok()
        .filter(|time| (1..=3600).contains(&time.as_secs()) && time.subsec_nanos() == 0);
    interval.context("expected whole seconds from 1s to 1h")
}
