//! Attaches the programs that follow waits and locks to the kernel's tracepoints.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use aya::maps::CgroupArray;
use aya::programs::{BtfTracePoint, ProgramError};
use aya::{Btf, Ebpf};
use memmap2::MmapRaw;
use profiler_common::maps::{MAX_CGROUPS, Settings, thread, tracing};

use super::bpf::{program, take_data, take_map, with_verifier_log};
use super::sysfs::Sysfs;
use super::target::Target;
use super::{kernel, maps};

/// The highest `kernel.pid_max`.
const MAX_THREADS: u32 = 4 << 20;

/// What to follow besides perf events.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Tracing {
    #[default]
    Nothing,
    /// Blocked time.
    OffCpu,
    /// All time off the CPU.
    Wall,
    /// Each switch, without stacks.
    Scheduling,
    Locks(LockTracing),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LockTracing {
    pub user: bool,
    pub kernel: bool,
    /// Whether waiting for work counts too.
    pub idle: bool,
    /// Functions under which any wait is one for a lock.
    pub wait_in: Vec<String>,
}

impl Tracing {
    fn flags(&self) -> u32 {
        use tracing::*;
        match self {
            Self::Nothing => 0,
            Self::OffCpu => ALL_WAITS | KERNEL_STACKS | USER_STACKS,
            Self::Wall => ALL_WAITS | KERNEL_STACKS | USER_STACKS | PREEMPTION,
            Self::Scheduling => ALL_WAITS | PREEMPTION,
            Self::Locks(locks) => {
                USER_STACKS
                    | if locks.user { USER_LOCKS } else { 0 }
                    | if locks.wait_in.is_empty() { 0 } else { ALL_WAITS }
            }
        }
    }

    /// Adds what its programs need to know.
    pub(super) fn configure(&self, settings: Settings, target: &Target) -> Result<Settings> {
        if *self == Self::Nothing {
            return Ok(settings);
        }
        ensure!(target.cgroups.len() <= MAX_CGROUPS, "waits can be traced in at most {MAX_CGROUPS} cgroups");
        Ok(Settings {
            slots: 4,
            // Three programs fill the ring, and each counts only its own bytes.
            wake_bytes: settings.ring_bytes / 64,
            tracing: self.flags(),
            follows_forks: (target.is_empty() || target.names_threads()).into(),
            leaves_out_cpus: target.cpus.is_some().into(),
            cgroups: target.cgroups.len() as u32,
            own_pid: std::process::id(),
            ..settings
        })
    }

    /// The size of the array with a byte for each thread, in its elements.
    pub(super) fn thread_elements(&self) -> u32 {
        if *self == Self::Nothing {
            1
        } else {
            kernel::setting("pid_max").map_or(MAX_THREADS, |most| most as u32).div_ceil(8)
        }
    }
}

pub struct Tracer {
    /// Loaded, and attached while tracing is on.
    programs: Vec<&'static str>,
    threads: MmapRaw,
    /// The kernel drops its references to the cgroups with the last descriptor of their map.
    _cgroups: CgroupArray<aya::maps::MapData>,
}

impl Tracer {
    /// `notes` gets what this kernel cannot trace.
    pub(super) fn load(
        object: &mut Ebpf,
        tracing: &Tracing,
        cgroups: &[File],
        notes: &mut Vec<String>,
    ) -> Result<Self> {
        let btf = Btf::parse(&Sysfs::get().read("kernel/btf/vmlinux")?, object::Endianness::default())?;
        let mut load = |name, tracepoint| -> Result<Result<(), ProgramError>> {
            Ok(program::<BtfTracePoint>(object, name)?.load(tracepoint, &btf))
        };
        let mut programs = vec!["waking", "switch"];
        for (name, tracepoint) in
            [("fork", "sched_process_fork"), ("waking", "sched_waking"), ("switch", "sched_switch")]
        {
            let advice = format!(
                "cannot trace sched:{tracepoint}, which takes Linux 5.18 or later with CONFIG_BPF_EVENTS"
            );
            load(name, tracepoint)?.map_err(with_verifier_log).context(advice)?;
        }
        if let Tracing::Locks(locks @ LockTracing { kernel: true, .. }) = tracing {
            const MISSING: &str = "cannot trace kernel locks: this kernel has no lock:contention_begin tracepoint (Linux 5.19 and later have it)";
            match load("contention_begin", "contention_begin")? {
                Err(ProgramError::Btf(_)) if locks.user => notes.push(MISSING.to_owned()),
                Err(ProgramError::Btf(_)) => anyhow::bail!(MISSING),
                begin => {
                    begin.and(load("contention_end", "contention_end")?).map_err(with_verifier_log)?;
                    // No wait may begin before its end can be seen.
                    programs.extend(["contention_end", "contention_begin"]);
                }
            }
        }
        let mut chosen = CgroupArray::try_from(take_map(object, "CGROUPS")?)?;
        for (index, folder) in (0..).zip(cgroups) {
            chosen
                .set(index, std::os::fd::AsRawFd::as_raw_fd(folder), 0)
                .context("waits can be traced only in the cgroups of version 2")?;
        }
        let threads =
            maps::map_array(&take_data(object, "THREADS")?, 8 * tracing.thread_elements() as usize)?;
        // Threads are followed from now on, even while nothing is recorded.
        program::<BtfTracePoint>(object, "fork")?.attach()?;
        Ok(Self { programs, threads, _cgroups: chosen })
    }

    /// Makes a thread a target. One that is asleep already is also marked as waiting.
    pub(super) fn mark(&self, tid: u32, is_asleep: bool) {
        if (tid as usize) < self.threads.len() {
            // SAFETY: within the mapping, and the programs too write a byte at a time.
            let flags =
                unsafe { std::sync::atomic::AtomicU8::from_ptr(self.threads.as_mut_ptr().add(tid as usize)) };
            flags.fetch_or(
                thread::TARGET | if is_asleep { thread::OFF_CPU } else { 0 },
                std::sync::atomic::Ordering::Relaxed,
            );
        }
    }

    pub(super) fn start(&self, object: &mut Ebpf) -> Result<()> {
        self.programs
            .iter()
            .try_for_each(|name| Ok(program::<BtfTracePoint>(object, name)?.attach().map(drop)?))
    }

    /// Gives how many events the kernel kept from the programs, because they were running already.
    pub(super) fn stop(&mut self, object: &mut Ebpf) -> Result<u64> {
        let mut missed = 0;
        for name in std::mem::take(&mut self.programs).into_iter().rev() {
            let program = program::<BtfTracePoint>(object, name)?;
            missed += kernel::bpf_program_info(program.fd()?, |_| {}).recursion_misses;
            program.unload()?;
        }
        Ok(missed)
    }
}
