//! The command line: a file a command. Each turns flags into checked settings, and calls the library.

mod agent;
mod annotate;
mod archive;
mod bench;
mod buildid_cache;
mod buildid_list;
mod choice;
mod config;
mod converting;
mod data;
mod diff;
mod evlist;
mod export;
mod flamegraph;
mod fleet;
mod generate;
mod global;
mod inject;
mod input;
mod kallsyms;
mod list;
mod lock;
mod messages;
mod perf_table;
mod places;
mod probe;
mod reading;
mod record;
mod report;
mod sampling;
mod sched;
mod script;
mod slicing;
mod stat;
mod test;
mod top;
mod trace;
mod values;
mod version;
mod watch;

use std::ffi::OsString;
use std::io::{self};
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::global::Global;
use crate::capture::command::CannotRun;

/// A Linux profiler: whole stacks without frame pointers, with perf's flags and files
#[derive(Parser)]
#[command(
    name = "prof",
    version,
    infer_long_args = true,
    infer_subcommands = true,
    args_override_self = true,
    max_term_width = 110
)]
#[command(after_help = "Example:\n  prof flamegraph -- make")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    /// Sample a command, processes or the machine into perf.data
    Record(record::Record),
    /// Show where the samples fell, as a table with call graphs
    Report(report::Report),
    /// Sample the machine all the time, into a folder of recordings
    Agent(config::Configured<agent::Agent>),
    /// Show where the time goes right now
    Top(Box<top::Top>),
    /// Show a function's source and instructions, with their samples
    Annotate(Box<annotate::Annotate>),
    /// Print each sample with its stack
    Script(script::Script),
    /// Draw a flame graph
    Flamegraph(flamegraph::Flamegraph),
    /// Compare recordings, as a table or a flame graph
    Diff(diff::Diff),
    /// Write a recording for pprof, the Firefox Profiler or speedscope
    Export(export::Export),
    /// Show who waited for which lock, and who held it
    Lock(Box<lock::Lock>),
    /// Show how long threads waited for a CPU, and who woke them
    Sched(sched::Sched),
    /// Define probes on functions and lines, or show where they can go
    Probe(probe::Probe),
    /// Print system calls, tracepoints and probes as they happen
    Trace(trace::Trace),
    /// Count events
    Stat(stat::Stat),
    /// List the events that this machine has
    List(list::List),
    /// Make load for the scheduler
    Bench(bench::Bench),
    /// Check what this machine allows, or run a workload
    Test(test::Test),
    /// Look up symbols of the running kernel
    Kallsyms(kallsyms::Kallsyms),
    /// List the build-ids of a recording or an ELF file
    BuildidList(buildid_list::BuildIdList),
    /// Add to, remove from or list the build-id cache
    BuildidCache(buildid_cache::BuildIdCache),
    /// Copy a recording: add build-ids, drop unused mappings, or unwind its copies of stacks
    Inject(inject::Inject),
    /// List a recording's events
    Evlist(evlist::EvList),
    /// Convert a recording to JSON or SQLite
    Data(Box<data::Data>),
    /// Show the version
    Version(version::Version),
    /// Pack the files that a recording sampled, for another machine
    Archive(archive::Archive),
    /// Write man pages, or completion for a shell
    Generate(generate::Generate),
}

pub fn main() -> ExitCode {
    let Cli { command, global } = parse(std::env::args_os().collect());
    messages::init(global.verbose, global.quiet);
    let result = match command {
        Command::Record(command) => command.run(&global, None),
        Command::Agent(command) => command.settings().and_then(|agent| agent.run(&global)),
        Command::Lock(command) => command.run(&global),
        Command::Sched(command) => command.run(&global),
        Command::Probe(command) => command.run(&global),
        Command::Trace(command) => command.run(&global),
        Command::Stat(command) => command.run(&global),
        Command::List(command) => command.run(&global),
        Command::Bench(command) => command.run(),
        Command::Report(command) => command.run(&global),
        Command::Top(command) => command.run(&global),
        Command::Annotate(command) => command.run(&global),
        Command::Script(command) => command.run(&global),
        Command::Flamegraph(command) => command.run(&global),
        Command::Diff(command) => command.run(&global),
        Command::Export(command) => command.run(&global),
        Command::Test(command) => command.run(&global),
        Command::Kallsyms(command) => command.run(),
        Command::BuildidList(command) => command.run(&global),
        Command::BuildidCache(command) => command.run(&global),
        Command::Inject(command) => command.run(&global),
        Command::Evlist(command) => command.run(&global),
        Command::Data(command) => command.run(&global),
        Command::Version(command) => {
            let is_perf = std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("perf"));
            command.run(&global, if is_perf { "perf" } else { "prof" })
        }
        Command::Archive(command) => command.run(&global),
        Command::Generate(generate) => generate.run(&global, self::command()),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        // A reader that has seen enough is no failure.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
            && error.chain().count() == 1
        {
            return 0;
        }
        log::error!("{error:#}");
        error.downcast_ref::<CannotRun>().map_or(1, |cannot_run| cannot_run.status)
    }))
}

fn command() -> clap::Command {
    perf_table::add_accepted_flags(Cli::command())
        .mut_subcommand("data", data::adjust)
        .mut_subcommand("report", report::adjust)
        .mut_subcommand("top", top::adjust)
        .mut_subcommand("annotate", report::adjust)
        .mut_subcommand("script", script::adjust)
        .mut_subcommand("diff", diff::adjust)
        .mut_subcommand("lock", lock::adjust)
        .mut_subcommand("sched", sched::adjust)
        .mut_subcommand("stat", stat::adjust)
        .mut_subcommand("trace", trace::adjust)
}

fn parse(mut words: Vec<OsString>) -> Cli {
    let root = command();
    if let Some(refusal) = perf_table::refusal(&root, &words) {
        eprintln!("prof: {refusal}");
        std::process::exit(2);
    }
    let first = 1 + usize::from(words.get(1).is_some_and(|word| word == "--no-pager"));
    match words.get_mut(first..).unwrap_or_default() {
        [only] if *only == "--version" || *only == "-v" => *only = "version".into(),
        // clap's own `help` takes no prefixes.
        [help, name] if *help == "help" => *help = std::mem::replace(name, "--help".into()),
        _ => {}
    }
    let matches = root.try_get_matches_from(&words).unwrap_or_else(|_| {
        // perf takes `-z3`, but not `-z 3`. clap can only ask for `-z=3`.
        let level = |word: &OsString| word.to_str()?.strip_prefix("-z")?.parse::<u8>().ok();
        if let Some((level, word)) = words.iter_mut().find_map(|word| Some((level(word)?, word))) {
            *word = format!("-z={level}").into();
        }
        command().get_matches_from(words)
    });
    Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

#[test]
fn flags_do_not_clash() {
    command().debug_assert();
}
