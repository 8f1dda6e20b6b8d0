//! `prof script`

use std::ffi::OsString;
use std::fs::File;
use std::io::{IsTerminal, Write};

use anyhow::{Context, Result, bail};
use clap::Args;

use super::global::{Global, print};
use super::reading::{Choosing, Opened, Reading, without_letters};
use crate::perfdata::sys::*;
use crate::text::printable_path;
use crate::view::script::Since;
use crate::view::script_fields::FieldChoice;
use crate::view::{header, records, script};
use crate::{progress, scripting};

const TEMPLATE: &str = "perf-script.py";

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof script -F +srcline\n  prof script -F comm,tid,ip,sym -- ./app\n  prof script -s stackcollapse.py"
)]
pub struct Script {
    /// What to print: comm, pid, tid, cpu, time, period, event, trace, addr, ip, sym, symoff, dso, srcline, data_src, weight, ins_lat, iregs, uregs, brstack, brstacksym, phys_addr; + and - change the default
    #[arg(short = 'F', long, allow_hyphen_values = true)]
    fields: Vec<FieldChoice>,
    /// Print a line a sample, without its stack
    #[arg(short = 'G', long)]
    hide_call_graph: bool,
    /// Run this Python script on the samples, as perf would
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["fields", "header", "header_only", "dump_raw_trace"])]
    script: Option<String>,
    /// Write perf-script.py, a script to start from, for this recording's events
    #[arg(short, long, value_name = "LANGUAGE", value_parser = ["python", "py", "Python"], conflicts_with = "script")]
    gen_script: Option<String>,
    /// Print each record's bytes, and what they say
    #[arg(short = 'D', long)]
    dump_raw_trace: bool,
    /// Print where samples were lost
    #[arg(long)]
    show_lost_events: bool,
    /// Print where code was mapped
    #[arg(long)]
    show_mmap_events: bool,
    /// Print where threads started, were named and exited
    #[arg(long)]
    show_task_events: bool,
    /// Print context switches
    #[arg(long)]
    show_switch_events: bool,
    /// Print the namespaces of threads
    #[arg(long)]
    show_namespace_events: bool,
    /// Print the cgroups that were made
    #[arg(long)]
    show_cgroup_events: bool,
    /// Print where BPF programs came and went
    #[arg(long)]
    show_bpf_events: bool,
    /// Print where the kernel changed its own code
    #[arg(long)]
    show_text_poke_events: bool,
    /// Print times since the first sample
    #[arg(long)]
    reltime: bool,
    /// Print times since the sample before
    #[arg(long, conflicts_with = "reltime")]
    deltatime: bool,
    /// Print times to the nanosecond
    #[arg(long)]
    ns: bool,
    /// Print the whole path of source files
    #[arg(long)]
    full_source_path: bool,
    /// Start with where and how the recording was made
    #[arg(long)]
    header: bool,
    /// Show only that
    #[arg(long)]
    header_only: bool,
    /// The script's arguments; those that start with - go after --
    #[arg(value_name = "ARGUMENT")]
    arguments: Vec<OsString>,
    #[command(flatten)]
    choosing: Choosing,
    #[command(flatten)]
    reading: Reading,
}

/// In `perf script`, these letters are about the output.
pub fn adjust(command: clap::Command) -> clap::Command {
    without_letters(command, &["cgroup", "delay", "freq", "count"]).mut_arg("dsos", |flag| flag.short(None))
}

impl Script {
    pub fn run(mut self, global: &Global) -> Result<u8> {
        if std::io::stdout().is_terminal() {
            progress::hide();
        }
        let python = self.script.as_deref().map(scripting::find).transpose()?;
        if let Some(word) = self.arguments.first().filter(|_| python.is_none()) {
            bail!(
                "unexpected {}: a script goes after -s, a recording after -i, and a command to record after --",
                printable_path(word.as_ref())
            );
        }
        self.arguments
            .extend(python.as_ref().map(|_| std::mem::take(&mut self.reading.command)).unwrap_or_default());
        let kinds: [(bool, &[u32]); 8] = [
            (self.show_lost_events, &[PERF_RECORD_LOST]),
            (self.show_mmap_events, &[PERF_RECORD_MMAP, PERF_RECORD_MMAP2]),
            (self.show_task_events, &[PERF_RECORD_FORK, PERF_RECORD_COMM, PERF_RECORD_EXIT]),
            (self.show_switch_events, &[PERF_RECORD_SWITCH, PERF_RECORD_SWITCH_CPU_WIDE]),
            (self.show_namespace_events, &[PERF_RECORD_NAMESPACES]),
            (self.show_cgroup_events, &[PERF_RECORD_CGROUP]),
            (self.show_bpf_events, &[PERF_RECORD_KSYMBOL, PERF_RECORD_BPF_EVENT]),
            (self.show_text_poke_events, &[PERF_RECORD_TEXT_POKE]),
        ];
        let script = script::Script {
            fields: self.fields,
            selection: self.choosing.selection(),
            stacks: !self.hide_call_graph,
            // perf gives its scripts no inlined frames.
            inlined: if python.is_some() { self.reading.inline } else { self.reading.shows_inlined() },
            records: kinds
                .into_iter()
                .filter(|&(is_shown, _)| is_shown)
                .flat_map(|(_, kinds)| kinds)
                .copied()
                .collect(),
            relative_time: self.reltime.then_some(Since::First).or(self.deltatime.then_some(Since::Previous)),
            nanoseconds: self.ns,
            full_paths: self.full_source_path,
        };
        let records = self.reading.records(false);
        let Opened { mut replay, mut status } =
            self.reading.open(global, records, script.detail(), script.stacks)?;
        if self.gen_script.is_some() {
            let written = File::create_new(TEMPLATE).and_then(|mut file| {
                file.write_all(scripting::template::python(&replay.metadata).as_bytes())
            });
            written.with_context(|| format!("cannot write a new {TEMPLATE}"))?;
            log::warn!("generated Python script: {TEMPLATE}");
            return Ok(status);
        }
        match python {
            Some(path) => {
                status = status.max(scripting::run(&path, &self.arguments, &script.selection, &mut replay)?)
            }
            None => print(|out| {
                if self.header || self.header_only {
                    header::write_header(&replay.metadata, out)?;
                }
                match (self.header_only, self.dump_raw_trace) {
                    (true, _) => Ok(()),
                    (_, true) => Ok(records::for_each(&mut replay, |step| records::dump(step, out))?),
                    _ => script.write(&mut replay, out),
                }
            })?,
        }
        replay.finish();
        Ok(status)
    }
}
