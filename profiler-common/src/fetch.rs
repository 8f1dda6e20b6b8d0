//! The small stack machine that makes a record out of a probe's hit, a tracepoint or a system call.
//!
//! User space lowers DWARF locations and filters to its instructions, so one BPF program serves every site.

use bytemuck::{Pod, Zeroable};

use crate::ring::Hit;

pub const STACK_WORDS: usize = 16;
/// The longest text, with its NUL. One that is cut ends in [`CUT`].
pub const MAX_TEXT_BYTES: usize = 8 << 10;
/// Texts start below this offset, so that each has room.
pub const LAST_TEXT_START: usize = 12 << 10;
pub const CUT: [u8; 4] = *b"...\0";
/// What stands for a text that could not be read.
pub const FAULT: [u8; 8] = *b"(fault)\0";
/// Where a record has 32 bits, one for each value that could not be read.
pub const FAULTS_OFFSET: usize = 16;
/// Where [`op::THREAD_NAME`] puts it: past all records.
pub const NAME_OFFSET: usize = LAST_TEXT_START + MAX_TEXT_BYTES;
/// The last place that an instruction can name.
pub const NAME_END: usize = NAME_OFFSET + 16;

/// The code begins with two tables by system call number: for entries, and for exits.
pub const SYSCALL_SLOTS: u32 = 1024;
pub const UNKNOWN_SYSCALL: u32 = SYSCALL_SLOTS - 2;
/// The calls of 32-bit code have other numbers.
pub const COMPAT_SYSCALL: u32 = SYSCALL_SLOTS - 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Instruction {
    pub op: u8,
    pub size: u8,
    pub offset: u16,
    pub value: i32,
}

/// A table's entry is an [`Instruction`] too: `op` has these flags, `offset` the size of the record's
/// fixed part, and `value` the position of the program, or zero.
pub mod site {
    pub const STACK: u8 = 1;
    /// The hit is only counted, by its perf event.
    pub const SILENT: u8 = 2;
}

pub mod op {
    pub const END: u8 = 0;
    /// Pushes `value`.
    pub const CONSTANT: u8 = 1;
    /// Shifts `value` into the top word from below.
    pub const WIDEN: u8 = 2;
    /// Pushes the `size` bytes at `offset` of the registers, or of a tracepoint's own record.
    pub const CONTEXT: u8 = 3;
    /// Replaces an address with the `size` bytes there.
    pub const LOAD: u8 = 4;
    /// Applies the [`super::Operator`] in `size`.
    pub const BINARY: u8 = 5;
    /// Pops `size` bytes into the record at `offset`. `value` is its bit among the faults.
    pub const STORE: u8 = 6;
    /// Pops a length and an address, appends that text, and stores its place as [`STORE`] would.
    /// With a `size` of one, a NUL ends it sooner.
    pub const TEXT: u8 = 7;
    /// Pops a length, and makes so much of a tracepoint's own record the record.
    pub const COPY: u8 = 8;
    /// Pushes the `size` bytes at `offset` of the record.
    pub const FIELD: u8 = 9;
    /// Pushes the place of the thread's name, as [`TEXT`] stores one.
    pub const THREAD_NAME: u8 = 10;
    pub const THREAD_ID: u8 = 11;
    pub const CPU: u8 = 12;
    /// Pops a word, and drops the hit if it is zero.
    pub const REQUIRE: u8 = 13;
    /// Pops a word and a frame, and keeps that word and the time as the frame's mark with the id in `value`.
    pub const MARK: u8 = 14;
    /// Pops the same, removes such a mark, and pushes one more than the time since it; or zero without one.
    pub const TAKE_MARK: u8 = 15;
    /// Replaces a frame with the word of its mark.
    pub const RECALL: u8 = 16;
    /// Drops the hit if the top word is zero, and else takes one from it.
    pub const REQUIRE_MARK: u8 = 17;
    /// Pops the place of a text, to match it with the `value` instructions that follow. They push the verdict.
    pub const MATCH: u8 = 18;
    /// One byte from `size` to `offset`.
    pub const MATCH_BYTE: u8 = 19;
    pub const MATCH_ANY_TEXT: u8 = 20;
    pub const MATCH_END: u8 = 21;
}

/// The numbers of [`apply`].
pub type Operator = u8;

pub mod operator {
    pub const ADD: u8 = 0;
    pub const SUBTRACT: u8 = 1;
    pub const MULTIPLY: u8 = 2;
    pub const DIVIDE_SIGNED: u8 = 3;
    pub const REMAINDER: u8 = 4;
    pub const AND: u8 = 5;
    pub const OR: u8 = 6;
    pub const XOR: u8 = 7;
    pub const SHIFT_LEFT: u8 = 8;
    pub const SHIFT_RIGHT: u8 = 9;
    pub const SHIFT_RIGHT_SIGNED: u8 = 10;
    pub const EQUAL: u8 = 11;
    pub const LESS: u8 = 12;
    pub const LESS_SIGNED: u8 = 13;
    pub const MAX: u8 = 14;
}

/// `None` for a division by zero.
#[inline(always)]
pub fn apply(operator: Operator, left: u64, right: u64) -> Option<u64> {
    use operator::*;
    let (signed_left, signed_right) = (left.cast_signed(), right.cast_signed());
    Some(match operator {
        ADD => left.wrapping_add(right),
        SUBTRACT => left.wrapping_sub(right),
        MULTIPLY => left.wrapping_mul(right),
        // BPF has no signed division before Linux 6.6.
        DIVIDE_SIGNED => {
            let quotient = signed_left.unsigned_abs().checked_div(signed_right.unsigned_abs())?;
            if signed_left ^ signed_right < 0 { quotient.wrapping_neg() } else { quotient }
        }
        REMAINDER => left.checked_rem(right)?,
        AND => left & right,
        OR => left | right,
        XOR => left ^ right,
        SHIFT_LEFT if right < 64 => left << right,
        SHIFT_RIGHT if right < 64 => left >> right,
        SHIFT_RIGHT_SIGNED => (signed_left >> right.min(63)).cast_unsigned(),
        EQUAL => (left == right).into(),
        LESS => (left < right).into(),
        LESS_SIGNED => (signed_left < signed_right).into(),
        MAX => left.max(right),
        _ => 0,
    })
}

/// The working memory for one hit. A uprobe's program may sleep or be preempted, so it claims one.
#[repr(C, align(64))]
pub struct Machine {
    /// The time of the hit that holds it, or zero. No later record is passed on until it is done.
    pub claimed_at: u64,
    pub bytes_since_wakeup: u64,
    /// The address of the registers, or of a tracepoint's record.
    pub context: u64,
    pub next: u32,
    pub depth: u32,
    /// Non-zero once a read for the current value has failed.
    pub faulted: u32,
    /// How much of `record` is filled.
    pub used: u32,
    pub outcome: u32,
    pub matching: Matching,
    pub stack: [u64; STACK_WORDS],
    /// What goes to the ring: this and `record`.
    pub hit: Hit,
    pub record: [u8; NAME_END + 16],
}

#[repr(C)]
pub struct Matching {
    pub at: u32,
    pub end: u32,
    /// The instruction after the last `*`, or zero, and where its text ends so far.
    pub retry: u32,
    pub retry_at: u32,
    /// The instruction after the pattern.
    pub exit: u32,
}
