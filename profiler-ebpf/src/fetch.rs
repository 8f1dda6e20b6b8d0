//! Runs the instructions of [`profiler_common::fetch`].

use aya_ebpf::helpers::generated::{
    bpf_copy_from_user, bpf_get_current_comm, bpf_probe_read_kernel, bpf_probe_read_kernel_str,
    bpf_probe_read_user, bpf_probe_read_user_str,
};
use profiler_common::PAGE_SIZE;
use profiler_common::fetch::{
    CUT, FAULT, FAULTS_OFFSET, Instruction, LAST_TEXT_START, MAX_TEXT_BYTES, Machine, NAME_END, NAME_OFFSET,
    STACK_WORDS, apply, op,
};

use crate::maps::{CODE, MARKS};
use crate::record;
use crate::verifier::{Flow, forget_memory, opaque, repeat};

/// Enough to match a pattern against the longest text.
const MAX_STEPS: u32 = 1 << 18;

/// The values of [`Machine::outcome`].
pub mod outcome {
    pub const UNFINISHED: u32 = 0;
    pub const KEPT: u32 = 1;
    pub const DROPPED: u32 = 2;
}

/// With `SLEEPS`, all addresses are the process's, and pages that it has not touched yet are brought in.
#[inline(always)]
pub fn run<const SLEEPS: bool>(machine: &mut Machine, site: Instruction) {
    (machine.next, machine.used) = (site.value.cast_unsigned(), site.offset.into());
    (machine.depth, machine.faulted, machine.outcome) = (0, 0, outcome::UNFINISHED);
    machine.record[FAULTS_OFFSET..][..4].copy_from_slice(&[0; 4]);
    repeat(MAX_STEPS, step::<SLEEPS>, &mut Running(machine));
}

struct Running<'a>(&'a mut Machine);

#[inline(never)]
extern "C" fn step<const SLEEPS: bool>(_: u32, running: &mut Running) -> Flow {
    let Some(&instruction) = CODE.get(running.0.next) else { return Flow::Break };
    running.0.next += 1;
    running.execute::<SLEEPS>(instruction);
    forget_memory();
    if running.0.outcome == outcome::UNFINISHED { Flow::Continue } else { Flow::Break }
}

impl Running<'_> {
    #[inline(always)]
    fn execute<const SLEEPS: bool>(&mut self, instruction: Instruction) {
        let Instruction { op, size, offset, value } = instruction;
        let bytes = (opaque(size.into()).wrapping_sub(1) % 8 + 1) as u32;
        match op {
            op::CONSTANT => self.push(i64::from(value).cast_unsigned()),
            op::WIDEN => {
                let high = self.pop();
                self.push(high << 32 | u64::from(value.cast_unsigned()));
            }
            op::CONTEXT => self.load::<false>(self.0.context + u64::from(offset), bytes),
            op::LOAD => {
                let address = self.pop();
                self.load::<SLEEPS>(address, bytes);
            }
            op::BINARY => {
                let (right, left) = (self.pop(), self.pop());
                match apply(size, left, right) {
                    Some(result) => self.push(result),
                    None => self.push_fault(),
                }
            }
            op::STORE => {
                let word = self.pop();
                self.store(if self.0.faulted == 0 { word } else { 0 }, instruction, size);
            }
            op::TEXT => self.text::<SLEEPS>(instruction),
            op::COPY => {
                self.0.used = self.pop().min(LAST_TEXT_START as u64) as u32;
                forget_memory();
                let length = opaque(self.0.used.into()).min(LAST_TEXT_START as u64);
                // SAFETY: `record` is longer than that, and the helper checks the source.
                unsafe { bpf_probe_read_kernel(self.at(0).cast(), length as u32, self.0.context as _) };
            }
            op::FIELD => {
                // SAFETY: see `at`.
                let word = unsafe { self.at(offset.into()).cast::<u64>().read_volatile() };
                self.push(word & u64::MAX >> (64 - 8 * bytes));
            }
            op::THREAD_NAME => {
                // SAFETY: `record` ends with room for a name.
                unsafe { bpf_get_current_comm(self.0.record[NAME_OFFSET..].as_mut_ptr().cast(), 16) };
                self.push(16 << 16 | NAME_OFFSET as u64);
            }
            op::THREAD_ID => self.push(self.0.hit.head.tid.into()),
            op::CPU => self.push(record::cpu().into()),
            op::REQUIRE => {
                if self.pop() == 0 {
                    self.0.outcome = outcome::DROPPED;
                }
            }
            op::REQUIRE_MARK => match self.pop().checked_sub(1) {
                Some(time) => self.push(time),
                None => self.0.outcome = outcome::DROPPED,
            },
            op::MARK | op::TAKE_MARK | op::RECALL => self.use_mark(op, value),
            op::END => self.0.outcome = outcome::KEPT,
            _ => self.match_text(instruction),
        }
    }

    #[inline(always)]
    fn top(&mut self) -> &mut u64 {
        &mut self.0.stack[opaque(self.0.depth.into()) as usize % STACK_WORDS]
    }

    #[inline(always)]
    fn push(&mut self, word: u64) {
        self.0.depth = self.0.depth.wrapping_add(1);
        *self.top() = word;
    }

    #[inline(always)]
    fn push_fault(&mut self) {
        self.0.faulted = 1;
        self.push(0);
    }

    #[inline(always)]
    fn pop(&mut self) -> u64 {
        let word = *self.top();
        self.0.depth = self.0.depth.wrapping_sub(1);
        word
    }

    /// A place in the record with at least 16 bytes after it.
    #[inline(always)]
    fn at(&mut self, offset: u64) -> *mut u8 {
        self.0.record.as_mut_ptr().wrapping_add(opaque(offset).min(NAME_END as u64) as usize)
    }

    #[inline(always)]
    fn load<const SLEEPS: bool>(&mut self, address: u64, bytes: u32) {
        self.push(0);
        // SAFETY: at most the eight bytes of that word.
        if unsafe { read::<SLEEPS>(core::ptr::from_mut(self.top()).cast(), bytes, address) } != 0 {
            self.0.faulted = 1;
        }
    }

    /// Also ends the current value.
    #[inline(always)]
    fn store(&mut self, word: u64, field: Instruction, size: u8) {
        let place = self.at(field.offset.into());
        // SAFETY: see `at`. User space aligns the fields.
        unsafe {
            match size {
                1 => place.write_volatile(word as u8),
                2 => place.cast::<u16>().write_volatile(word as u16),
                4 => place.cast::<u32>().write_volatile(word as u32),
                _ => place.cast::<u64>().write_volatile(word),
            }
            *self.0.record.as_mut_ptr().add(FAULTS_OFFSET).cast::<u32>() |=
                self.0.faulted << (field.value & 31);
        }
        self.0.faulted = 0;
    }

    #[inline(always)]
    fn text<const SLEEPS: bool>(&mut self, field: Instruction) {
        let (wanted, address) = (self.pop(), self.pop());
        let start = opaque(self.0.used.into());
        let room =
            if start < LAST_TEXT_START as u64 { MAX_TEXT_BYTES as u64 - 1 } else { CUT.len() as u64 - 1 };
        let place =
            self.0.record.as_mut_ptr().wrapping_add(opaque(start).min(LAST_TEXT_START as u64) as usize);
        let most = opaque(wanted.min(room)) % MAX_TEXT_BYTES as u64;
        // SAFETY: a text and its NUL fit after `place`, and see `at`.
        unsafe {
            let length = if self.0.faulted != 0 {
                -1
            } else if field.size == 1 {
                read_until_nul::<SLEEPS>(place, most as u32 + 1, address) - 1
            } else if most == 0 || read::<SLEEPS>(place, most as u32, address) == 0 {
                most.cast_signed()
            } else {
                -1
            };
            let mut length = opaque(length.cast_unsigned());
            if length > most {
                self.0.faulted = 1;
                self.at(start).cast::<u64>().write_volatile(u64::from_ne_bytes(FAULT));
                length = FAULT.len() as u64 - 1;
            } else if length == room && wanted > room {
                self.at(start + length + 1 - CUT.len() as u64)
                    .cast::<u32>()
                    .write_volatile(u32::from_ne_bytes(CUT));
            }
            self.at(start + length).write_volatile(0);
            self.0.used = (start + length + 1).min(NAME_OFFSET as u64) as u32;
            self.store((length + 1) << 16 | start, field, 4);
        }
    }

    /// Carries a word and a time from one instruction of a call to a later one.
    #[inline(always)]
    fn use_mark(&mut self, op: u8, id: i32) {
        let word = if op == op::RECALL { 0 } else { self.pop() };
        let key = [u64::from(self.0.hit.pid) << 32 | u64::from(id.cast_unsigned()), self.pop()];
        if op == op::MARK {
            // The oldest marks make way, so this does not fail.
            let _ = MARKS.insert(key, [self.0.claimed_at, word], 0);
            return;
        }
        // SAFETY: only this thread has that frame.
        match unsafe { MARKS.get(key) } {
            Some(&[_, marked]) if op == op::RECALL => self.push(marked),
            None if op == op::RECALL => self.push_fault(),
            Some(&[time, marked]) if marked == word => {
                self.push(self.0.claimed_at.wrapping_sub(time) + 1);
                let _ = MARKS.remove(key);
            }
            _ => self.push(0),
        }
    }

    /// On a mismatch, the last `*` takes one more byte.
    #[inline(always)]
    fn match_text(&mut self, instruction: Instruction) {
        if instruction.op == op::MATCH {
            let place = self.pop() as u32;
            let matching = &mut self.0.matching;
            (matching.at, matching.end) = (place & 0xffff, (place & 0xffff) + (place >> 16));
            (matching.retry, matching.exit) = (0, self.0.next.wrapping_add_signed(instruction.value));
            return;
        }
        // SAFETY: see `at`.
        let byte = unsafe { self.at(self.0.matching.at.into()).read_volatile() };
        let (next, matching) = (self.0.next, &mut self.0.matching);
        let is_at_end = matching.at >= matching.end || byte == 0;
        match instruction.op {
            op::MATCH_ANY_TEXT => (matching.retry, matching.retry_at) = (next, matching.at),
            op::MATCH_END if is_at_end => self.push(1),
            op::MATCH_BYTE
                if !is_at_end && instruction.size <= byte && u16::from(byte) <= instruction.offset =>
            {
                matching.at += 1
            }
            _ if matching.retry != 0 && !is_at_end => {
                matching.retry_at += 1;
                (matching.at, self.0.next) = (matching.retry_at, matching.retry);
            }
            _ => {
                self.0.next = matching.exit;
                self.push(0);
            }
        }
    }
}

/// Gives zero, or an error. `to` must have room for `bytes`.
#[inline(always)]
unsafe fn read<const SLEEPS: bool>(to: *mut u8, bytes: u32, address: u64) -> i64 {
    // SAFETY: the helpers check the source.
    unsafe {
        if SLEEPS {
            bpf_copy_from_user(to.cast(), bytes, address as _)
        } else if address.cast_signed() < 0 {
            bpf_probe_read_kernel(to.cast(), bytes, address as _)
        } else {
            bpf_probe_read_user(to.cast(), bytes, address as _)
        }
    }
}

/// Gives the length with the NUL, or an error. `to` must have room for `bytes`.
#[inline(always)]
unsafe fn read_until_nul<const SLEEPS: bool>(to: *mut u8, bytes: u32, address: u64) -> i64 {
    // SAFETY: the helpers check the source.
    unsafe {
        if !SLEEPS && address.cast_signed() < 0 {
            return bpf_probe_read_kernel_str(to.cast(), bytes, address as _);
        }
        let length = bpf_probe_read_user_str(to.cast(), bytes, address as _);
        if !SLEEPS || length > 0 {
            return length;
        }
        // That helper cannot sleep, so another brings in each page that the text may lie in.
        for page in 0..=(MAX_TEXT_BYTES / PAGE_SIZE) as u64 {
            bpf_copy_from_user(to.cast(), 1, address.wrapping_add(page * PAGE_SIZE as u64) as _);
        }
        bpf_probe_read_user_str(to.cast(), bytes, address as _)
    }
}
