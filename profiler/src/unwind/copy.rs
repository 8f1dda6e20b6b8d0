//! Unwinds a copy of a thread's registers and stack, with the same step that the kernel runs.

use profiler_common::MAX_USER_FRAMES;
use profiler_common::ring::PT_REGS_WORDS;
use profiler_common::rule::{Rule, register};
use profiler_common::step::{End, Frame, Thread, pt_regs_index};

use super::Table;
use crate::machine::{AddressSpace, Image, ImageKind};
use crate::perfdata::sample::Sample;

const REGISTERS: usize = register::IP as usize + 1;

/// The rule at an offset of an image, given its table if it has one.
pub fn rule_in(image: &Image, table: Option<&Table>, offset: u64) -> Rule {
    match table {
        Some(table) => table.rule_at(offset),
        None if image.kind == ImageKind::Anonymous => Rule::TRY_FP,
        None => Rule::NO_FILE,
    }
}

pub struct StackCopy<'a> {
    /// By DWARF number.
    registers: [Option<u64>; REGISTERS],
    /// Addresses and their bytes, in order.
    pieces: Vec<(u64, &'a [u8])>,
}

impl<'a> StackCopy<'a> {
    /// From the kernel's own copy, as `perf record --call-graph dwarf` asks for it.
    pub fn of_sample(sample: &Sample<'a>) -> Result<Self, End> {
        let user = sample.user_registers.ok_or(End::NoUserStack)?;
        if !user.is_64_bit {
            return Err(End::UnsupportedAbi);
        }
        let registers = std::array::from_fn(|number| user.by_dwarf_number(number as u8));
        let sp = registers[usize::from(register::SP)].ok_or(End::UnsupportedAbi)?;
        Ok(Self { registers, pieces: vec![(sp, sample.user_stack)] })
    }

    /// From what our BPF program sends.
    pub fn of_pages(pt_regs: &[u64; PT_REGS_WORDS], pieces: Vec<(u64, &'a [u8])>) -> Self {
        Self { registers: std::array::from_fn(|number| Some(pt_regs[pt_regs_index(number as u8)])), pieces }
    }

    pub fn ip(&self) -> u64 {
        self.register(register::IP).unwrap_or(0)
    }

    /// Inside `execve`, the registers are still those of the program that has just been unmapped.
    pub fn is_of_previous_program(&self, in_kernel: bool, space: &AddressSpace) -> bool {
        in_kernel && space.find(self.ip()).is_none()
    }

    /// Appends the frames, leaf first, and says how they ended.
    pub fn unwind(&self, rule_at: &mut impl FnMut(u64) -> Rule, frames: &mut Vec<u64>) -> End {
        self.walk(rule_at, |address, _| frames.push(address))
    }

    /// The same, giving the address and the stack pointer of each frame.
    pub fn walk(&self, rule_at: &mut impl FnMut(u64) -> Rule, mut take: impl FnMut(u64, u64)) -> End {
        let value = |number| self.register(number).unwrap_or(0);
        let mut frame =
            Frame::sampled(self.ip(), value(register::SP), value(register::FP), value(register::BX));
        for _ in 0..MAX_USER_FRAMES {
            let rule = rule_at(frame.pc);
            frame.address(rule).into_iter().for_each(|address| take(address, frame.sp));
            match frame.caller(rule, self) {
                Ok(caller) => frame = caller,
                Err(End::Unreadable) => return End::CopyEnded,
                Err(end) => return end,
            }
        }
        End::TooDeep
    }
}

impl Thread for StackCopy<'_> {
    fn read(&self, address: u64) -> Option<u64> {
        let after = self.pieces.partition_point(|&(start, _)| start <= address);
        let (start, bytes) = self.pieces[after.checked_sub(1)?];
        bytes
            .get(usize::try_from(address - start).ok()?..)?
            .first_chunk()
            .map(|&word| u64::from_le_bytes(word))
    }

    fn register(&self, number: u8) -> Option<u64> {
        *self.registers.get(usize::from(number))?
    }
}
