//! Why the kernel refused an event, and what would help.

use std::io;

use anyhow::anyhow;

use super::kernel;
use crate::perfdata::attr::Attr;
use crate::perfdata::sys::*;

/// The likely cause of a refusal by `perf_event_open`, and its fix.
pub(super) fn explain(error: &io::Error, attr: &Attr) -> anyhow::Error {
    let is_hardware = matches!(attr.kind, PERF_TYPE_HARDWARE | PERF_TYPE_HW_CACHE | PERF_TYPE_RAW);
    match error.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => explain_refusal(),
        Some(libc::ENOENT | libc::ENODEV) if is_hardware => {
            anyhow!(
                "this machine has no such hardware counter, as is usual in a virtual machine: use -e cpu-clock"
            )
        }
        Some(libc::ENOENT) => anyhow!("this kernel does not have it"),
        Some(libc::EOPNOTSUPP) if attr.precise_ip() > 0 => {
            anyhow!("it cannot be that precise: use :P for the most that it can")
        }
        Some(libc::EOPNOTSUPP) => anyhow!("its source can count, but not sample"),
        Some(libc::ENOSPC) if attr.kind == PERF_TYPE_BREAKPOINT => {
            anyhow!("all breakpoint registers are taken")
        }
        Some(libc::EINVAL) if attr.kind == PERF_TYPE_BREAKPOINT => {
            anyhow!(
                "the CPU cannot watch that: the address must be a multiple of the length, and x86 has w, rw and x, but no r"
            )
        }
        Some(libc::EINVAL) if attr.kind == PERF_TYPE_TRACEPOINT => {
            anyhow!("the kernel refuses it, or its filter")
        }
        Some(ENOTSUPP) => anyhow!("the kernel cannot probe that instruction"),
        Some(libc::EINVAL) => anyhow!(
            "the kernel refuses it: its source may be unable to sample, or a term or group may not fit it"
        ),
        Some(libc::EMFILE) => anyhow!(OUT_OF_DESCRIPTORS),
        Some(libc::ENOSYS) => {
            anyhow!("this kernel has no perf events (CONFIG_PERF_EVENTS), or a seccomp filter hides them")
        }
        _ => anyhow!("{error}"),
    }
}

pub(super) const OUT_OF_DESCRIPTORS: &str = "prof is out of descriptors: raise `ulimit -n`";

pub(super) fn explain_refusal() -> anyhow::Error {
    if rustix::process::geteuid().is_root() {
        return anyhow!(
            "permission denied: in a container, add the capabilities PERFMON and BPF, and allow perf_event_open"
        );
    }
    let level =
        kernel::setting("perf_event_paranoid").map_or("unknown".to_owned(), |level| level.to_string());
    anyhow!(
        "permission denied: run as root, or lower kernel.perf_event_paranoid from {level} \
         (2 allows your own programs, 1 their time in the kernel, 0 whole CPUs)"
    )
}

/// The kernel's own number, which escapes from its uprobes.
pub(super) const ENOTSUPP: i32 = 524;
