//! The flags that all commands which show a recording share: where it comes from, and where its names do.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, Command, value_parser};

use super::choice::Targeting;
use super::fleet::{Credentials, as_url};
use super::global::Global;
use super::input::{default_input, open_input, replay_source};
use super::places::Places;
use super::sampling::Sampling;
use super::slicing::Slicing;
use crate::analysis::Selection;
use crate::capture::Tracing;
use crate::record::{self, Output, Settings};
use crate::replay::{Filter, Input, Options, Replay, TimeRanges};
use crate::symbols::Detail;
use crate::text::{printable_path, split_outside_brackets};

#[derive(Args)]
pub struct Reading {
    /// The recording to read, an agent's folder, ClickHouse's URL, or - [default: a pipe on standard input, or else perf.data]
    #[arg(short, long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// When recording, also keep the recording in this file
    #[arg(long, value_name = "FILE", conflicts_with = "input")]
    save: Option<PathBuf>,
    /// Only samples in START,STOP (seconds), or in parts such as 10%-20% or 10%/2
    #[arg(long, value_name = "RANGES")]
    time: Option<TimeRanges>,
    #[command(flatten)]
    slicing: Slicing,
    #[command(flatten)]
    credentials: Credentials,
    /// Leave out the frames further than this from the leaf
    #[arg(long, value_name = "FRAMES", value_parser = value_parser!(u32).range(1..))]
    max_stack: Option<u32>,
    /// Show inlined functions, as is the default
    #[arg(long, overrides_with = "no_inline")]
    pub inline: bool,
    /// Leave out inlined functions, and so spare reading the DWARF
    #[arg(long)]
    no_inline: bool,
    /// Show the frames of Python's evaluator, as perf does, instead of the functions that it runs
    #[arg(long)]
    no_python: bool,
    /// Read the file whoever owns it, as prof always does
    #[arg(short, long)]
    pub force: bool,
    /// Show names as the source has them, as is the default
    #[arg(long, overrides_with = "no_demangle")]
    demangle: bool,
    /// Show symbols as the files have them
    #[arg(long)]
    no_demangle: bool,
    #[command(flatten)]
    places: Places,
    #[command(flatten)]
    pub sampling: Sampling,
    /// Record this command now, instead of reading a file
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    /// What to trace, if it records.
    #[arg(skip)]
    pub tracing: Option<Tracing>,
}

#[derive(Args)]
pub struct Choosing {
    /// Only threads with these names
    #[arg(short, long, value_delimiter = ',', value_name = "NAMES")]
    comms: Vec<String>,
    /// Only these files
    #[arg(short, long, value_delimiter = ',', value_name = "NAMES")]
    dsos: Vec<String>,
    /// Only these functions
    #[arg(short = 'S', long, value_name = "NAMES")]
    symbols: Vec<String>,
}

impl Choosing {
    pub fn selection(self) -> Selection {
        Selection {
            comms: self.comms,
            files: self.dsos,
            functions: self
                .symbols
                .iter()
                .flat_map(|list| split_outside_brackets(list, |c| c == ','))
                .map(|name| name.trim().to_owned())
                .collect(),
        }
    }
}

/// Takes from these recording flags the letters that mean something else to perf's command.
pub fn without_letters(command: Command, flags: &[&str]) -> Command {
    flags.iter().fold(command, |command, flag| command.mut_arg(flag, |flag| flag.short(None)))
}

/// A recording, and the exit status of the command that was run to make it.
pub struct Opened {
    pub replay: Replay,
    pub status: u8,
}

impl Reading {
    pub fn input(&self) -> &Path {
        self.input.as_deref().unwrap_or_else(|| default_input())
    }

    /// Refuses to write over the recording that is to be read.
    pub fn check_output(&self, path: &Path, records: bool) -> Result<()> {
        let is_input = !records
            && path
                .canonicalize()
                .is_ok_and(|path| self.input().canonicalize().is_ok_and(|input| input == path));
        let is_input = is_input || self.save.as_deref() == Some(path);
        ensure!(!is_input, "{} is the recording itself: name another output", printable_path(path));
        Ok(())
    }

    /// For a command that needs more than the sums of stacks that a server has.
    pub fn refuse_server(&self, lacking: &str) -> Result<()> {
        let is_server = self.input.as_deref().and_then(as_url).is_some();
        ensure!(!is_server, "ClickHouse has no {lacking}: read the agent's folder on its host");
        Ok(())
    }

    pub fn shows_inlined(&self) -> bool {
        !self.no_inline
    }

    /// Whether to record now. `--pid`, `--tid` and `--cpu` alone choose samples from a file, as in perf.
    pub fn records(&self, ids_are_targets: bool) -> bool {
        let (Targeting { pid, tid, cpu, all_cpus, cgroup, uid, tree }, duration) =
            (&self.sampling.targeting, self.sampling.duration);
        let names_ids = !pid.is_empty() || !tid.is_empty() || cpu.is_some();
        let names_target = *all_cpus || *tree || !cgroup.is_empty() || uid.is_some() || duration.is_some();
        self.input.is_none() && (!self.command.is_empty() || names_target || (ids_are_targets && names_ids))
    }

    pub fn describe(&self) -> Option<String> {
        let words: Vec<_> = self.command.iter().map(|word| printable_path(word.as_ref())).collect();
        (!words.is_empty()).then(|| words.join(" "))
    }

    pub fn open(self, global: &Global, records: bool, detail: Detail, needs_stacks: bool) -> Result<Opened> {
        ensure!(
            self.input.is_none() || self.command.is_empty(),
            "-i reads a recording, and a command makes one: give one of them"
        );
        let path = if records { PathBuf::new() } else { self.input().to_owned() };
        let mut options = Options {
            filter: Filter { times: self.time, slice: self.slicing.slice()?, ..Filter::default() },
            detail: Detail { mangled: self.no_demangle, native: self.no_python, ..detail },
            max_frames: if needs_stacks { self.max_stack.map(|frames| frames as usize) } else { Some(1) },
            ..self.places.options(global)?
        };
        let (replay, status) = if records {
            ensure!(
                options.filter.slice.is_everything(),
                "--since, --until and --where need an agent's recordings: name them with -i"
            );
            self.credentials.check_unused()?;
            let settings = self.sampling.settings(global, self.command, self.tracing)?;
            let (input, status) =
                record_now(Settings { stdout_is_ours: true, ..settings }, self.save.as_deref())?;
            (Replay::start(input, options)?, status)
        } else {
            let Targeting { pid, tid, cpu, .. } = self.sampling.targeting.clone();
            let filters = Sampling {
                targeting: Targeting {
                    pid: pid.clone(),
                    tid: tid.clone(),
                    cpu: cpu.clone(),
                    ..Targeting::default()
                },
                ..Sampling::default()
            };
            ensure!(
                self.sampling == filters && self.save.is_none(),
                "flags for recording need something to record instead of a file: add `-- COMMAND`"
            );
            options.filter = Filter { pids: pid, tids: tid, cpus: cpu.unwrap_or_default(), ..options.filter };
            (replay_source(&path, &self.credentials, options)?, 0)
        };
        Ok(Opened { replay, status })
    }
}

fn record_now(settings: Settings, save: Option<&Path>) -> Result<(Input, u8)> {
    let mut output = save.map_or_else(Output::in_memory, Output::create)?;
    ensure!(!output.is_pipe(), "--save needs a file, which is read back");
    // Reading it back tells what was cut or lost.
    let status = record::record(settings, &mut output, |account| {
        [account.summary(None), account.notes()].concat().iter().for_each(|line| log::warn!("{line}"))
    })?;
    let input = match save {
        Some(path) => open_input(path)?,
        None => Input { file: output.into_file()?, name: "the recording".to_owned() },
    };
    Ok((input, status))
}
