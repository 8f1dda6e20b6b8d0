//! `prof trace`

use std::ffi::OsString;
use std::fs::File;
use std::io::BufWriter;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Args, value_parser};
use wildmatch::WildMatch;

use super::choice::{EventChoice, Targeting};
use super::global::{Global, open_log};
use super::input::open_input;
use super::values::{parse_milliseconds, parse_ring_size};
use super::watch::watch;
use crate::binary::{Locator, Root};
use crate::capture::catalog::syscall_format;
use crate::capture::{CallGraph, EventList, EventRequest, EventSpec, Limits, Target};
use crate::fetch::syscalls::{self, Choice};
use crate::progress;
use crate::record::Settings;
use crate::replay::{Filter, Options, Replay};
use crate::symbols::Detail;
use crate::text::{nearest, split_outside_brackets};
use crate::tracepoint::syscalls::{Signatures, all as all_syscalls};
use crate::view::trace;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof trace -e openat --failure -- make\n  prof trace -x ./app -e 'find_by_name:7 name' -- ./app\n  prof trace -x ./app --latency find_by_name -p 1234"
)]
pub struct Trace {
    #[command(flatten)]
    events: EventChoice,
    #[command(flatten)]
    targeting: Targeting,
    /// Trace no system calls, as is the default when -e names only other events
    #[arg(long, conflicts_with_all = ["syscalls", "failure", "summary", "with_summary"])]
    no_syscalls: bool,
    /// Trace all system calls beside the events
    #[arg(long)]
    syscalls: bool,
    /// Only the calls that take at least so many milliseconds
    #[arg(long, value_name = "MS", value_parser = parse_milliseconds)]
    duration: Option<u64>,
    /// Only the system calls that fail
    #[arg(long)]
    failure: bool,
    /// Show each thread's system calls as a table at the end, instead of one by one
    #[arg(short, long)]
    summary: bool,
    /// Show both
    #[arg(short = 'S', long)]
    with_summary: bool,
    /// Show a histogram of how long this function takes, or those in -e
    #[arg(long, value_name = "FUNCTION", num_args = 0..=1, conflicts_with_all = ["syscalls", "failure", "summary", "with_summary", "input"])]
    latency: Option<Option<String>>,
    /// Show stacks: dwarf (prof's unwinder), fp or none
    #[arg(long, value_name = "MODE")]
    call_graph: Option<CallGraph>,
    /// With stacks, do not give a `node` or `java` command the flags that name its code
    #[arg(long)]
    no_runtime_flags: bool,
    /// With stacks, do not ask running JVMs for the names of their code
    #[arg(long)]
    no_jvm_attach: bool,
    /// Show stacks of at most so many frames
    #[arg(long, value_name = "FRAMES", value_parser = value_parser!(u32).range(1..))]
    max_stack: Option<u32>,
    /// Stop after so many events
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..))]
    max_events: Option<u64>,
    /// Print a line of JSON for each event, to standard output
    #[arg(long)]
    json: bool,
    /// Show the time since boot, not since the first event
    #[arg(short = 'T', long)]
    time: bool,
    /// Write to this file instead of standard error
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Show the tracepoints and probes of this recording instead
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["command", "event", "exec", "all_cpus", "cgroup", "uid", "call_graph", "no_runtime_flags", "no_jvm_attach", "syscalls", "no_syscalls", "delay", "mmap_pages", "tree"])]
    input: Option<PathBuf>,
    /// Start only after this many milliseconds
    #[arg(short = 'D', long, value_name = "MS")]
    delay: Option<u32>,
    /// The size of each CPU's ring: in pages, or with K, M or G
    #[arg(short, long, value_name = "SIZE", value_parser = parse_ring_size)]
    mmap_pages: Option<usize>,
    /// The command to trace or, with another target, the one whose run bounds the trace
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn adjust(command: clap::Command) -> clap::Command {
    command.mut_arg("event", |flag| flag.alias("expr").help("System calls (globs, or !NAME for all others), tracepoints and probes [default: all system calls]"))
}

impl Trace {
    pub fn run(mut self, global: &Global) -> Result<u8> {
        progress::hide();
        match self.latency.as_mut().and_then(Option::take) {
            // With -e, what follows the flag is the command.
            Some(word) if !self.events.lists.is_empty() => self.command.insert(0, word.into()),
            Some(text) => self.events.lists.push(EventList { text, filters: Vec::new() }),
            None => {
                ensure!(self.latency.is_none() || !self.events.lists.is_empty(), "--latency needs a function")
            }
        }
        let mut view = trace::Trace {
            json: self.json,
            shows_lines: self.with_summary
                || (!self.summary && (self.latency.is_none() || self.duration.is_some())),
            shows_summary: self.summary || self.with_summary,
            shows_latency: self.latency.is_some(),
            only_failures: self.failure,
            min_duration: self.duration,
            max_events: self.max_events,
            absolute_time: self.time,
            is_filtered: false,
        };
        let uses_stdout = self.json && self.output.is_none();
        let mut options = Options {
            locator: Locator::new(Root::Own, global.cache()).with_debuginfod(),
            detail: Detail { inlined: true, ..Detail::default() },
            ..Options::default()
        };
        let open_output = |path: Option<PathBuf>| {
            anyhow::Ok(if uses_stdout {
                std::io::stdout().as_fd().try_clone_to_owned()?.into()
            } else {
                open_log(path.as_deref(), false)?
            })
        };
        let show = |view: &trace::Trace, input, options, out: File| {
            let mut replay = Replay::start(input, options)?;
            let written = view.write(
                &mut replay,
                Signatures::new(syscall_format),
                &mut BufWriter::with_capacity(64 << 10, out),
            );
            if self.max_stack.is_some() {
                replay.quality.accept_depth_limit();
            }
            replay.finish();
            anyhow::Ok(written?)
        };
        if let Some(path) = &self.input {
            let Targeting { pid, tid, cpu, .. } = self.targeting;
            options.filter =
                Filter { pids: pid, tids: tid, cpus: cpu.unwrap_or_default(), ..Filter::default() };
            options.max_frames = self.max_stack.map(|frames| frames as usize);
            return show(&view, open_input(path)?, options, open_output(self.output)?).map(|()| 0);
        }

        let target = self.targeting.clone().target_or_all(&self.command);
        let specs = self.specs(global, &target, &mut view)?;
        let has_stacks = specs.iter().any(|spec| spec.call_graph != CallGraph::None);
        let settings = Settings {
            specs,
            adds_runtime_flags: has_stacks && !self.no_runtime_flags,
            attaches_to_jvms: !self.no_jvm_attach,
            limits: Limits {
                delay: self.delay.filter(|&delay| delay > 0).map(|delay| Duration::from_millis(delay.into())),
                duration: None,
            },
            ring_bytes: self.mmap_pages,
            stdout_is_ours: uses_stdout,
            ..Settings::new(target, self.command)
        };
        let out = open_output(self.output)?;
        let (status, shown) = watch(settings, "the trace", |input| show(&view, input, options, out))?;
        shown.map(|()| status)
    }

    fn specs(&self, global: &Global, target: &Target, view: &mut trace::Trace) -> Result<Vec<EventSpec>> {
        let mut finder = self.events.finder(global, target, &self.command);
        finder.times_calls = self.latency.is_some();
        let (mut choices, mut lists) = (Vec::new(), Vec::new());
        for list in &self.events.lists {
            // With a file, or for timing, a name is a function's.
            let (numbers, others) = if finder.times_calls || finder.source.is_some() {
                (Vec::new(), list.text.clone())
            } else {
                split_syscalls(&list.text)?
            };
            choices.extend(
                (!numbers.is_empty())
                    .then(|| Choice { numbers: Some(numbers), filters: list.filters.clone() }),
            );
            lists.extend(
                (!others.is_empty()).then(|| EventList { text: others, filters: list.filters.clone() }),
            );
        }
        let wants_syscalls = self.events.lists.is_empty() || self.failure || view.shows_summary;
        if self.syscalls || (choices.is_empty() && wants_syscalls) {
            choices.insert(0, Choice { numbers: None, filters: Vec::new() });
        }
        ensure!(
            !self.no_syscalls || choices.is_empty(),
            "with --no-syscalls, -e must name tracepoints or probes, and no system call"
        );
        ensure!(
            self.duration.is_none() || !choices.is_empty() || finder.times_calls,
            "--duration is for system calls, and for --latency"
        );
        view.is_filtered = choices.iter().any(|choice| !choice.filters.is_empty());

        let call_graph = self.call_graph.unwrap_or(if self.max_stack.is_some() {
            CallGraph::DEFAULT
        } else {
            CallGraph::None
        });
        let request = EventRequest {
            lists,
            rate: None,
            call_graph,
            max_frames: self.max_stack.map(|frames| frames as usize),
        };
        let mut specs = if request.lists.is_empty() { Vec::new() } else { request.resolve(&finder)? };
        ensure!(
            !finder.times_calls
                || specs
                    .iter()
                    .all(|spec| spec.traced.as_ref().is_some_and(|traced| !traced.is_tracepoint())),
            "--latency times functions, and no other events"
        );
        if !choices.is_empty() {
            let [entries, exits] = syscalls::events(&choices, &Signatures::new(syscall_format))?;
            specs.extend([
                EventSpec::of_traced(entries, &EventRequest::of("", CallGraph::None)),
                EventSpec::of_traced(exits, &request),
            ]);
        }
        Ok(specs)
    }
}

/// The numbers of the system calls in a list, and the rest of it.
fn split_syscalls(list: &str) -> Result<(Vec<u32>, String)> {
    let (is_negated, list) = list.strip_prefix('!').map_or((false, list), |rest| (true, rest));
    let (mut numbers, mut others, mut in_terms) = (Vec::new(), Vec::new(), false);
    for word in split_outside_brackets(list, |character| character == ',') {
        let (pattern, before) = (WildMatch::new(word.trim()), numbers.len());
        numbers.extend(
            all_syscalls().filter(|(_, name)| !in_terms && pattern.matches(name)).map(|(number, _)| number),
        );
        if numbers.len() == before {
            let is_event = || {
                in_terms
                    || word.contains([':', '/', ' ', '%', '=', '+', '{'])
                    || EventRequest::of(word, CallGraph::None).parse(&()).is_ok()
            };
            match nearest(word, all_syscalls().map(|(_, name)| name)) {
                _ if is_event() => others.push(word),
                Some(similar) => bail!(
                    "there is no system call {word}: did you mean {similar}? A function needs its file, as in -x ./app"
                ),
                None => bail!(
                    "there is no system call or event {word}: a function needs its file, as in -x ./app"
                ),
            }
        }
        in_terms ^= word.matches('/').count() % 2 == 1;
    }
    if is_negated {
        numbers =
            (0..profiler_common::fetch::SYSCALL_SLOTS).filter(|number| !numbers.contains(number)).collect();
    }
    Ok((numbers, others.join(",")))
}
