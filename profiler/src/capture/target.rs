//! What to record other than a command: processes, threads, CPUs, cgroups or a user.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hashbrown::HashSet;
use procfs::process::{Process, all_processes};

use super::kernel;
use super::status::Status;
use super::sysfs::Sysfs;
use crate::text::printable_path;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Target {
    pub pids: Vec<u32>,
    pub tids: Vec<u32>,
    /// Also the descendants that `pids` already have.
    pub tree: bool,
    pub all: bool,
    pub cpus: Option<Vec<u32>>,
    pub cgroups: Vec<PathBuf>,
    pub uid: Option<u32>,
}

#[derive(Clone, Copy)]
pub(super) struct TargetThread {
    pub pid: u32,
    pub tid: u32,
    /// The others are watched only for the code that they map.
    pub is_sampled: bool,
}

impl Target {
    /// Whether there is nothing to record but a command.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn names_threads(&self) -> bool {
        !self.pids.is_empty() || !self.tids.is_empty()
    }

    /// Refuses what does not exist, and puts the rest in its usual form.
    pub(super) fn checked(mut self) -> Result<Self> {
        ensure!(
            self.is_empty() || kernel::has_proc(),
            "without /proc, only a command can be recorded: mount it"
        );
        for pid in &mut self.pids {
            *pid = process_of(*pid)
                .filter(|&pid| is_running(pid))
                .with_context(|| format!("no process has the pid {pid}"))?;
        }
        for &tid in &self.tids {
            ensure!(is_thread_running(tid), "no thread has the id {tid}");
        }
        let online = Sysfs::get().cpus("online");
        for cpu in self.cpus.iter().flatten() {
            ensure!(online.contains(cpu), "CPU {cpu} is offline, or does not exist");
        }
        let mut folders = self.cgroups.iter().map(|name| cgroup_folder(name)).collect::<Result<Vec<_>>>()?;
        // A cgroup includes those below it, which must not be sampled twice.
        folders.sort();
        folders.dedup_by(|inner, outer| inner.starts_with(outer));
        Ok(Self { cgroups: folders, ..self })
    }

    /// A checked cgroup's path from the root of its hierarchy.
    pub(super) fn cgroup_name(folder: &Path) -> PathBuf {
        let root = folder
            .ancestors()
            .take_while(|above| above.join("cgroup.procs").exists())
            .last()
            .unwrap_or(folder);
        folder
            .strip_prefix(root)
            .ok()
            .filter(|name| *name != Path::new(""))
            .unwrap_or(Path::new("/"))
            .to_owned()
    }

    pub(super) fn open_cgroups(&self) -> Result<Vec<File>> {
        let open = |folder: &PathBuf| {
            File::open(folder).with_context(|| format!("cannot open {}", printable_path(folder)))
        };
        self.cgroups.iter().map(open).collect()
    }

    /// The processes that may be sampled, as of now.
    pub(super) fn processes(&self) -> Vec<u32> {
        let mut pids = Vec::new();
        if self.names_threads() {
            pids = self.whole_processes();
            pids.extend(self.tids.iter().filter_map(|&tid| process_of(tid)));
        } else if self.cgroups.is_empty() {
            pids.extend(every_process().filter(|&pid| self.uid.is_none_or(|uid| owner_of(pid) == Some(uid))));
        }
        for folder in self.cgroups.iter().flat_map(|folder| cgroups_under(folder)) {
            pids.extend(
                std::fs::read_to_string(folder.join("cgroup.procs"))
                    .unwrap_or_default()
                    .lines()
                    .flat_map(str::parse::<u32>),
            );
        }
        pids.sort_unstable();
        pids.dedup();
        pids
    }

    pub(super) fn threads(&self) -> Vec<TargetThread> {
        let whole: HashSet<u32> =
            if self.names_threads() { self.whole_processes() } else { self.processes() }
                .into_iter()
                .collect();
        let of_process = |pid| {
            let is_whole = whole.contains(&pid);
            threads_of(pid).into_iter().map(move |tid| TargetThread {
                pid,
                tid,
                is_sampled: is_whole || self.tids.contains(&tid),
            })
        };
        self.processes().into_iter().flat_map(of_process).collect()
    }

    fn whole_processes(&self) -> Vec<u32> {
        let mut pids = self.pids.clone();
        if self.tree {
            let parent_of =
                |pid: u32| Some(Process::new(pid.cast_signed()).ok()?.stat().ok()?.ppid.cast_unsigned());
            // The shell that runs prof may be the target, and prof must not sample itself.
            let others = every_process().filter(|&pid| pid != std::process::id());
            let mut parents: Vec<(u32, u32)> =
                others.filter_map(|pid| Some((pid, parent_of(pid)?))).collect();
            let mut next = 0;
            while let Some(&parent) = pids.get(next) {
                pids.extend(parents.extract_if(.., |&mut (_, of)| of == parent).map(|(child, _)| child));
                next += 1;
            }
        }
        pids
    }

    /// How many children the named processes already have, and that only `tree` would add.
    pub(super) fn children_left_out(&self) -> usize {
        let children = |pid: &u32| std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
        let all = self.pids.iter().filter(|_| !self.tree).flat_map(children).collect::<Vec<_>>().join(" ");
        let pids = all.split_whitespace().flat_map(str::parse);
        pids.filter(|pid| *pid != std::process::id() && !self.pids.contains(pid) && is_running(*pid)).count()
    }

    /// Whether all the processes and threads that the user named are gone.
    pub fn has_ended(&self) -> bool {
        self.names_threads()
            && !self.pids.iter().any(|&pid| is_running(pid))
            && !self.tids.iter().any(|&tid| is_thread_running(tid))
    }
}

fn every_process() -> impl Iterator<Item = u32> {
    all_processes().into_iter().flatten().flatten().map(|process| process.pid.cast_unsigned())
}

pub(super) fn threads_of(pid: u32) -> Vec<u32> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn process_of(tid: u32) -> Option<u32> {
    Status::of(tid)?.numbers("Tgid").first().copied()
}

fn owner_of(pid: u32) -> Option<u32> {
    std::fs::metadata(format!("/proc/{pid}")).ok().map(|about| about.uid())
}

fn is_thread_running(tid: u32) -> bool {
    let stat =
        Process::new(tid.cast_signed()).and_then(|thread| thread.task_from_tid(tid.cast_signed())?.stat());
    stat.is_ok_and(|stat| !matches!(stat.state, 'Z' | 'X'))
}

/// The first thread of a process may exit before the others.
fn is_running(pid: u32) -> bool {
    is_thread_running(pid) || threads_of(pid).into_iter().any(is_thread_running)
}

/// A cgroup is named from the root of the hierarchy that has perf events, or by its whole path.
fn cgroup_folder(name: &Path) -> Result<PathBuf> {
    let mounts = Process::myself()?.mountinfo()?.0;
    let first_version = mounts
        .iter()
        .find(|mount| mount.fs_type == "cgroup" && mount.super_options.contains_key("perf_event"));
    let mount = first_version.or_else(|| mounts.iter().find(|mount| mount.fs_type == "cgroup2"));
    let root = &mount.context("no cgroup file system is mounted")?.mount_point;
    let folder = if name.starts_with(root) {
        name.to_owned()
    } else {
        root.join(name.strip_prefix("/").unwrap_or(name))
    };
    ensure!(
        folder.join("cgroup.procs").exists(),
        "there is no cgroup {} under {}",
        printable_path(name),
        printable_path(root)
    );
    Ok(folder.canonicalize()?)
}

/// The path of each cgroup of version 2, by the id that BPF sees.
pub fn cgroup_names() -> Vec<(u64, String)> {
    let mounts =
        Process::myself().and_then(|myself| myself.mountinfo()).map(|mounts| mounts.0).unwrap_or_default();
    let Some(root) =
        mounts.into_iter().find(|mount| mount.fs_type == "cgroup2").map(|mount| mount.mount_point)
    else {
        return Vec::new();
    };
    let name = |folder: PathBuf| {
        Some((
            folder.metadata().ok()?.ino(),
            printable_path(&Path::new("/").join(folder.strip_prefix(&root).ok()?)).into_owned(),
        ))
    };
    cgroups_under(&root).filter_map(name).collect()
}

/// With the folder itself.
fn cgroups_under(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let mut waiting = vec![folder.to_owned()];
    std::iter::from_fn(move || {
        let folder = waiting.pop()?;
        let entries = folder.read_dir().into_iter().flatten().flatten();
        waiting.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
        Some(folder)
    })
}
