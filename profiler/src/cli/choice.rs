//! The flags that say what to watch, and which events: those that `record`, `stat` and `trace` share.

use std::ffi::{CString, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Args, Command, FromArgMatches, value_parser};

use super::global::Global;
use crate::binary::{Locator, Root};
use crate::capture::{EventList, Target, parse_cpu_list, snapshot};
use crate::perfdata::record::Record;
use crate::probe::{Finder, Source};

/// A list of CPUs. The alias keeps clap from taking each element as a value.
pub type Cpus = Vec<u32>;

#[derive(Args, Clone, Default, PartialEq)]
#[command(group(ArgGroup::new("target").args(["cgroup", "uid", "pid"])))]
pub struct Targeting {
    /// Running processes
    #[arg(short, long, value_delimiter = ',', value_parser = value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pid: Vec<u32>,
    /// With --pid, also the descendants that they already have
    #[arg(long, requires = "pid")]
    pub tree: bool,
    /// Running threads
    #[arg(short, long, value_delimiter = ',', value_parser = value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    #[arg(conflicts_with_all = ["all_cpus", "cgroup", "uid"])]
    pub tid: Vec<u32>,
    /// The whole machine
    #[arg(short, long, conflicts_with_all = ["pid", "uid"])]
    pub all_cpus: bool,
    /// Only these CPUs, such as 0,2-5
    #[arg(short = 'C', long, value_name = "CPUS", value_parser = parse_cpu_list)]
    pub cpu: Option<Cpus>,
    /// Cgroups, with those below them
    #[arg(short = 'G', long, value_delimiter = ',', value_name = "NAME")]
    pub cgroup: Vec<PathBuf>,
    /// The processes of a user
    #[arg(short, long, value_name = "USER", value_parser = parse_user)]
    pub uid: Option<u32>,
}

impl Targeting {
    pub fn target(self) -> Target {
        Target {
            pids: self.pid,
            tids: self.tid,
            tree: self.tree,
            all: self.all_cpus,
            cpus: self.cpu,
            cgroups: self.cgroup,
            uid: self.uid,
        }
    }

    /// With neither a target nor a command, it is the whole machine.
    pub fn target_or_all(self, command: &[OsString]) -> Target {
        let target = self.target();
        Target { all: target.all || (target.is_empty() && command.is_empty()), ..target }
    }
}

/// `-e`, each `--filter` after it, and the file in which its probes are.
#[derive(Clone, Default, PartialEq)]
pub struct EventChoice {
    pub lists: Vec<EventList>,
    pub exec: Option<PathBuf>,
}

impl Args for EventChoice {
    fn augment_args(command: Command) -> Command {
        let many = |name: &'static str, value: &'static str| {
            Arg::new(name).long(name).value_name(value).action(ArgAction::Append)
        };
        command
            .arg(
                many("event", "EVENTS")
                    .short('e')
                    .help("Events, in perf's syntax: `prof list` shows them. With --exec, also probes"),
            )
            .arg(
                many("filter", "CONDITION").help(
                    "Keep only the hits of the last -e that pass, such as 'size > 9 && name ~ \"*.so\"'",
                ),
            )
            .arg(
                Arg::new("exec")
                    .long("exec")
                    .short('x')
                    .value_name("FILE")
                    .value_parser(value_parser!(PathBuf))
                    .help("The program or library for the probes in -e"),
            )
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for EventChoice {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let placed = |name| {
            matches
                .indices_of(name)
                .into_iter()
                .flatten()
                .zip(matches.get_many::<String>(name).into_iter().flatten().cloned())
        };
        let mut lists: Vec<_> =
            placed("event").map(|(place, text)| (place, EventList { text, filters: Vec::new() })).collect();
        for (place, filter) in placed("filter") {
            let owner = lists.partition_point(|(before, _)| *before < place).saturating_sub(1);
            let missing = || {
                clap::Error::raw(
                    clap::error::ErrorKind::MissingRequiredArgument,
                    "--filter needs the -e that it is for\n",
                )
            };
            lists.get_mut(owner).ok_or_else(missing)?.1.filters.push(filter);
        }
        Ok(Self {
            lists: lists.into_iter().map(|(_, list)| list).collect(),
            exec: matches.get_one("exec").cloned(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl EventChoice {
    /// Static probes are looked for in the command and the processes too.
    pub fn finder(&self, global: &Global, target: &Target, command: &[OsString]) -> Finder {
        let mut finder = finder(self.exec.clone().map(Source::File), global);
        finder.targets = target.pids.iter().chain(&target.tids).copied().collect();
        if self.lists.iter().any(|list| list.text.contains("sdt_")) {
            finder.nearby.extend(command.first().map(|name| in_path(name.as_ref())));
            for &pid in target.pids.iter().chain(&target.tids) {
                snapshot::describe_process(pid, |record| {
                    if let Record::Mmap(mmap) = record {
                        finder.nearby.push(Root::of_process(pid).outer_path(Path::new(
                            <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(mmap.path),
                        )));
                    }
                });
            }
        }
        finder
    }
}

pub fn finder(source: Option<Source>, global: &Global) -> Finder {
    let source = source.map(|source| {
        if let Source::File(path) = source {
            Source::File(if path.exists() { path } else { in_path(&path) })
        } else {
            source
        }
    });
    Finder::new(source, Locator::new(Root::Own, global.cache()).with_debuginfod())
}

/// Where a shell would find a command.
fn in_path(name: &Path) -> PathBuf {
    let folders = std::env::var_os("PATH").filter(|_| name.components().count() == 1).unwrap_or_default();
    std::env::split_paths(&folders)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
        .unwrap_or(name.to_owned())
}

fn parse_user(text: &str) -> Result<u32> {
    // SAFETY: the entry is read at once, before another thread exists to replace it.
    let by_name =
        || unsafe { libc::getpwnam(CString::new(text).ok()?.as_ptr()).as_ref().map(|entry| entry.pw_uid) };
    text.parse().ok().filter(|&uid| uid != u32::MAX).or_else(by_name).context("no such user")
}
