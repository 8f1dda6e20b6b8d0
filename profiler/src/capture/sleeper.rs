//! Describes a thread that was asleep before tracing began, with the records that the kernel would have sent.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytemuck::{Zeroable, bytes_of};
use profiler_common::PAGE_SIZE;
use profiler_common::cpu::native::{self, MODE_32_BIT, PT_REGS_MODE, pt_regs_index, register};
use profiler_common::ring::{Copied, Detail, Head, Sample, StackPage, event, kind};
use profiler_common::step::End;

use super::Status;

const MAX_PAGES: usize = 32;

/// Gives nothing for a thread that is running, or that ran while it was read.
pub fn describe(pid: u32, tid: u32, time: u64) -> Option<Vec<Vec<u8>>> {
    // The system call's number, its six arguments, the stack pointer and the instruction pointer.
    let state = || std::fs::read_to_string(format!("/proc/{pid}/task/{tid}/syscall")).ok();
    let (switches, before) = (Status::of(tid)?.switches(), state()?);
    let (number, rest) = before.split_once(' ')?;
    let fields: Vec<u64> = rest
        .split_whitespace()
        .flat_map(|field| u64::from_str_radix(field.trim_start_matches("0x"), 16))
        .collect();
    let [first, second, third, _, _, _, sp, pc @ 1..=u64::MAX] = fields[..] else { return None };

    let (memory, mut records) = (File::open(format!("/proc/{pid}/task/{tid}/mem")).ok()?, Vec::new());
    for address in (sp & !(PAGE_SIZE as u64 - 1)..u64::MAX).step_by(PAGE_SIZE).take(MAX_PAGES) {
        let mut page =
            StackPage { head: Head { time, kind: kind::STACK_PAGE, tid }, address, ..StackPage::zeroed() };
        if memory.read_exact_at(&mut page.bytes, address).is_err() {
            break;
        }
        records.push(bytes_of(&page).to_vec());
    }
    // The other registers are not shown, so a frame that needs one before it is restored ends the stack.
    let (mut copied, mut syscall) = (Copied::zeroed(), number.parse().ok()?);
    let registers = &mut copied.registers;
    (registers[pt_regs_index(register::SP)], registers[pt_regs_index(register::IP)]) = (sp, pc);
    if sp <= u32::MAX.into() && runs_32_bit_program(pid, tid) {
        native::cpu_in_mode(MODE_32_BIT)?;
        (registers[PT_REGS_MODE], syscall) = (MODE_32_BIT, native::from_compat_syscall(syscall));
    }
    let sample = Sample {
        head: Head { time, kind: kind::COPIED, tid },
        pid,
        event: event::ASLEEP,
        period: switches,
        end: End::NoMapping as u8,
        ..Sample::zeroed()
    };
    // As in the kernel, the first of several futexes stands for them.
    let mut extra = [0; 8];
    if syscall == profiler_common::ring::syscall::FUTEX_WAITV {
        memory.read_exact_at(&mut extra, first.checked_add(8)?).ok()?;
    }
    let detail = Detail {
        syscall,
        arguments: [first, second, third],
        extra: u64::from_ne_bytes(extra),
        ..Detail::default()
    };
    records.push([bytes_of(&sample), bytes_of(&detail), bytes_of(&copied)].concat());
    (state()? == before).then_some(records)
}

fn runs_32_bit_program(pid: u32, tid: u32) -> bool {
    let mut start = [0; 5];
    File::open(format!("/proc/{pid}/task/{tid}/exe"))
        .and_then(|file| file.read_exact_at(&mut start, 0))
        .is_ok()
        && start == *b"\x7fELF\x01"
}
