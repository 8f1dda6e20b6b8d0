//! The programs on probes, tracepoints and system calls. Each finds its site's instructions and runs them.

use core::ffi::c_void;
use core::intrinsics::AtomicOrdering::SeqCst;
use core::intrinsics::atomic_cxchg;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::{bpf_get_attach_cookie, bpf_ringbuf_output};
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::cpu::native::{pt_regs_index, register};
use profiler_common::fetch::{COMPAT_SYSCALL, Machine, NAME_OFFSET, SYSCALL_SLOTS, UNKNOWN_SYSCALL, site};
use profiler_common::ring::{Head, Hit, event, kind};

use crate::fetch::{self, outcome};
use crate::maps::{CODE, MACHINES, RINGS, SCRATCH, setting};
use crate::task::{Task, peek};
use crate::verifier::{Flow, forget_memory, opaque, repeat};
use crate::{record, target};

const PT_REGS_IP: u64 = pt_regs_index(register::IP) as u64 * 8;

// aya's macros for the next three return 0 whatever happens. Here 1 lets the perf event count the hit.

/// One event in tracefs has many sites, which differ in the low bits of their addresses. The cookie
/// has the position of their table, and above that the mask for those bits.
#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe.s")]
pub fn user_probe(context: *mut c_void) -> u32 {
    // SAFETY: the kernel's context.
    let cookie = unsafe { bpf_get_attach_cookie(context) };
    let registers = Task::current().user_registers() as u64;
    let slot = peek::<u64>(registers + PT_REGS_IP) & cookie >> 32;
    hit::<true, false>(context, registers, cookie.wrapping_add(slot) as u32).into()
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "kprobe")]
pub fn kernel_probe(context: *mut c_void) -> u32 {
    // SAFETY: the kernel's context.
    hit::<false, true>(context, context as u64, unsafe { bpf_get_attach_cookie(context) } as u32).into()
}

/// Returning 0 would hide the event from all other users of this tracepoint.
#[unsafe(no_mangle)]
#[unsafe(link_section = "tracepoint")]
pub fn tracepoint_hit(context: *mut c_void) -> u32 {
    // SAFETY: the kernel's context.
    hit::<false, true>(context, context as u64, unsafe { bpf_get_attach_cookie(context) } as u32);
    1
}

#[raw_tracepoint]
pub fn syscall_enter(context: RawTracePointContext) -> u32 {
    system_call(&context, 0)
}

#[raw_tracepoint]
pub fn syscall_exit(context: RawTracePointContext) -> u32 {
    system_call(&context, SYSCALL_SLOTS)
}

#[inline(always)]
fn system_call(context: &RawTracePointContext, table: u32) -> u32 {
    let task = Task::current();
    let slot = if task.is_in_compat_syscall() {
        COMPAT_SYSCALL
    } else {
        (task.syscall() as u32).min(UNKNOWN_SYSCALL)
    };
    hit::<false, false>(context.as_ptr(), task.user_registers() as u64, table + slot);
    0
}

/// Says whether the hit counts. `values` is the address of what [`Machine::context`] says.
#[inline(always)]
fn hit<const SLEEPS: bool, const IN_KERNEL: bool>(context: *mut c_void, values: u64, slot: u32) -> bool {
    let Some(&site) = CODE.get(slot).filter(|site| site.value != 0) else { return false };
    if !target::includes_current() {
        return false;
    }
    let (cpu, time) = (record::cpu(), record::now());
    let Some(machine) = MACHINES.get_ptr_mut(claim::<false>(0, setting!(machines), cpu, time)) else {
        record::count(cpu, true, 0);
        return false;
    };
    // SAFETY: it is ours until `claimed_at` is cleared.
    let machine = unsafe { &mut *machine };
    let (pid, tid) = Task::current().ids();
    machine.hit = Hit { head: Head { time, kind: kind::HIT, tid }, pid, site: site.value.cast_unsigned() };
    machine.context = values;
    fetch::run::<SLEEPS>(machine, site);

    let outcome = machine.outcome;
    let mut is_lost = outcome == outcome::UNFINISHED;
    if outcome == outcome::KEPT && site.op & site::SILENT == 0 {
        if setting!(shared_scratch) != 0 && site.op & site::STACK != 0 {
            send_stack::<IN_KERNEL>(context, cpu, time);
        }
        is_lost = submit(machine, cpu).is_none();
    }
    release(&raw mut machine.claimed_at);
    record::count(cpu, is_lost, record::now() - time);
    outcome == outcome::KEPT
}

/// Comes before its hit, with the same time. A hit that lacks it is counted as cut.
#[inline(always)]
fn send_stack<const IN_KERNEL: bool>(context: *mut c_void, cpu: u32, time: u64) {
    let index = claim::<true>(setting!(first_shared_scratch), setting!(shared_scratch), cpu, time);
    let Some(scratch) = SCRATCH.get_ptr_mut(index) else { return };
    // SAFETY: it is ours until `claimed_at` is cleared.
    record::write_with(unsafe { &mut *scratch }, cpu, time, event::HIT, |record| {
        if IN_KERNEL {
            record.add_kernel_stack::<0>(context);
        }
        record.add_user_stack();
    });
    // SAFETY: a field of a map value.
    release(unsafe { &raw mut (*scratch).claimed_at });
}

#[inline(always)]
fn submit(machine: &mut Machine, cpu: u32) -> Option<()> {
    let ring = core::ptr::from_ref(RINGS.get(cpu)?).cast_mut().cast();
    let bytes = size_of::<Hit>() as u64 + opaque(machine.used.into()).min(NAME_OFFSET as u64);
    let wakes = record::is_time_to_wake(&mut machine.bytes_since_wakeup, bytes, false);
    let flags = if wakes { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    // SAFETY: `record` follows `hit`, and holds that many.
    (unsafe { bpf_ringbuf_output(ring, (&raw mut machine.hit).cast(), bytes, flags.into()) } == 0)
        .then_some(())
}

struct Search {
    first: u32,
    count: u32,
    start: u32,
    time: u64,
    found: u32,
}

/// Takes one of `count` elements of `SCRATCH` or of `MACHINES`, preferring the CPU's own. Gives its
/// index, or one that no map has.
#[inline(always)]
fn claim<const IS_SCRATCH: bool>(first: u32, count: u32, cpu: u32, time: u64) -> u32 {
    let mut search = Search { first, count, start: cpu, time, found: u32::MAX };
    repeat(count, try_to_claim::<IS_SCRATCH>, &mut search);
    search.found
}

#[inline(never)]
extern "C" fn try_to_claim<const IS_SCRATCH: bool>(round: u32, search: &mut Search) -> Flow {
    let index = search.first + (search.start + round).checked_rem(search.count).unwrap_or(0);
    // Both begin with their claim.
    let element = if IS_SCRATCH {
        SCRATCH.get_ptr_mut(index).map(<*mut _>::cast::<u64>)
    } else {
        MACHINES.get_ptr_mut(index).map(<*mut _>::cast::<u64>)
    };
    let Some(claimed_at) = element else { return Flow::Break };
    // SAFETY: an aligned word of a map value.
    if unsafe { atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(claimed_at, 0, search.time) }.0 != 0 {
        return Flow::Continue;
    }
    search.found = index;
    Flow::Break
}

#[inline(always)]
fn release(claimed_at: *mut u64) {
    forget_memory();
    // SAFETY: a word of a map value.
    unsafe { crate::cpu::clear_last(claimed_at) };
}
