//! Attaches the programs that follow waits and locks to the kernel's tracepoints.

use anyhow::{Context, Result};
use aya::programs::{BtfTracePoint, ProgramError};
use aya::{Btf, Ebpf};
use profiler_common::maps::tracing;

use super::object::{program, with_verifier_log};
use super::sysfs::Sysfs;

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
    /// Whether to record all blocked time as well.
    pub off_cpu: bool,
}

impl Tracing {
    pub(super) fn flags(&self) -> u32 {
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
                    | if locks.off_cpu { Self::OffCpu.flags() } else { 0 }
            }
        }
    }
}

pub struct Tracer {
    /// Loaded, and attached while tracing is on.
    programs: Vec<&'static str>,
}

impl Tracer {
    /// `notes` gets what this kernel cannot trace.
    pub(super) fn load(object: &mut Ebpf, tracing: &Tracing, notes: &mut Vec<String>) -> Result<Self> {
        let btf = Btf::parse(&Sysfs::get().read("kernel/btf/vmlinux")?, object::Endianness::default())?;
        let mut load = |name, tracepoint| -> Result<Result<(), ProgramError>> {
            Ok(program::<BtfTracePoint>(object, name)?.load(tracepoint, &btf))
        };
        let mut programs = vec!["waking", "switch"];
        for (name, tracepoint) in [("waking", "sched_waking"), ("switch", "sched_switch")] {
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
        Ok(Self { programs })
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
            missed += crate::capture::bpf_calls::missed_runs(program.fd()?);
            program.unload()?;
        }
        Ok(missed)
    }
}
