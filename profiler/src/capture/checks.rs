//! Tries what prof needs from this machine. A failure names its fix.

use anyhow::{Context, Result, anyhow, ensure};

use super::bpf::{BpfOptions, Sampler};
use super::event::{CallGraph, EventRequest};
use super::perf_event::{self, PerfEvent, Scope};
use super::refusal::explain_refusal;
use super::ring::PerfRing;
use super::sysfs::Sysfs;
use super::{LockTracing, Target, Tracing, btf, kernel};

/// Opens an event on ourselves. Each change that it would need is a failure.
pub fn event(text: &str, call_graph: CallGraph) -> Result<()> {
    let mut notes = Vec::new();
    EventRequest::of(text, call_graph).fit(&(), &mut notes)?;
    notes.pop().map_or(Ok(()), |note| Err(anyhow!(note)))
}

/// Opens a disabled event that counts nothing on a whole CPU.
pub fn whole_machine() -> Result<()> {
    let cpu = Sysfs::get().cpus("online").first().copied();
    PerfEvent::open(&perf_event::dummy(), Scope::Everything, cpu, None)
        .map(drop)
        .map_err(|_| explain_refusal())
}

pub fn locked_memory() -> Result<()> {
    let rings = Sysfs::get().cpus("present").into_iter().map(|cpu| PerfRing::new(cpu, 1 << 20, 1));
    rings
        .collect::<Result<Vec<_>, _>>()
        .map(drop)
        .context("rings of 1 MiB a CPU do not fit: raise `ulimit -l` or kernel.perf_event_mlock_kb")
}

pub fn btf() -> Result<()> {
    btf::kernel_offsets().map(drop).context("use a kernel that was built with CONFIG_DEBUG_INFO_BTF=y")
}

pub fn bpf() -> Result<()> {
    load(&Tracing::Nothing)
}

/// Loads the programs for `prof lock`, and attaches none that records.
pub fn lock_tracing() -> Result<()> {
    load(&Tracing::Locks(LockTracing { kernel: true, ..LockTracing::default() }))
}

fn load(tracing: &Tracing) -> Result<()> {
    let options = BpfOptions {
        cpus: &[0],
        ring_bytes: 64 << 10,
        events: 1,
        samples: true,
        hooks: None,
        target: &Target::default(),
        tracing,
    };
    Sampler::load(&options, &mut Vec::new())
        .map(drop)
        .context("it takes Linux 6.1 or later, and root or the capabilities BPF and PERFMON")
}

pub fn proc() -> Result<()> {
    ensure!(
        kernel::has_proc(),
        "mount it with `mount -t proc proc /proc`; until then only a command can be recorded"
    );
    Ok(())
}

pub fn kernel_symbols() -> Result<()> {
    ensure!(
        kernel::shows_addresses(),
        "/proc/kallsyms shows no addresses: run as root, with kernel.kptr_restrict at 0 or 1"
    );
    Ok(())
}
