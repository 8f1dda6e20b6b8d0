//! Tells the BPF programs that run for every thread of the machine which ones are targets.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::programs::RawTracePoint;
use memmap2::MmapRaw;
use profiler_common::maps::{MAX_CGROUPS, Settings, thread};

use super::object::{program, take_data, with_verifier_log};
use super::target::Target;
use super::{kernel, maps};

/// The highest `kernel.pid_max`.
const MAX_THREADS: u32 = 4 << 20;
const CGROUP2_MAGIC: i64 = 0x6367_7270;

/// A byte of flags for each thread id.
pub struct Threads(MmapRaw);

impl Threads {
    pub(super) fn configure(settings: Settings, target: &Target) -> Result<Settings> {
        ensure!(target.cgroups.len() <= MAX_CGROUPS, "at most {MAX_CGROUPS} cgroups can be traced");
        let mut cgroups = [0; MAX_CGROUPS];
        for (id, folder) in cgroups.iter_mut().zip(target.open_cgroups()?) {
            ensure!(
                rustix::fs::fstatfs(&folder)?.f_type == CGROUP2_MAGIC,
                "only the cgroups of version 2 can be traced"
            );
            *id = folder.metadata()?.ino();
        }
        Ok(Settings {
            follows_forks: (target.is_empty() || target.names_threads()).into(),
            leaves_out_cpus: target.cpus.is_some().into(),
            own_pid: std::process::id(),
            cgroups,
            ..settings
        })
    }

    /// The size of the array, in its elements.
    pub(super) fn elements() -> u32 {
        kernel::setting("pid_max").map_or(MAX_THREADS, |most| most as u32).div_ceil(8)
    }

    /// Threads are followed from now on, even while nothing is recorded.
    pub(super) fn follow(object: &mut Ebpf, elements: u32) -> Result<Self> {
        let fork = program::<RawTracePoint>(object, "fork")?;
        fork.load().map_err(with_verifier_log)?;
        fork.attach("sched_process_fork")
            .context("cannot trace sched:sched_process_fork, which takes CONFIG_BPF_EVENTS")?;
        Ok(Self(maps::map_array(&take_data(object, "THREADS")?, 8 * elements as usize)?))
    }

    /// Makes a thread a target. One that is asleep already is also marked as waiting.
    pub(super) fn mark(&self, tid: u32, is_asleep: bool) {
        if (tid as usize) < self.0.len() {
            // SAFETY: within the mapping, and the programs too write a byte at a time.
            let flags = unsafe { AtomicU8::from_ptr(self.0.as_mut_ptr().add(tid as usize)) };
            flags.fetch_or(thread::TARGET | if is_asleep { thread::OFF_CPU } else { 0 }, Ordering::Relaxed);
        }
    }
}
