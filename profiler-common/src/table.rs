//! The layout of an unwind table, and the look-up in it.
//!
//! A table is an array of 32-bit words in three parts:
//!
//! - the distinct rules, two words each;
//! - the index: for each block of 256 bytes of code, and one more, the position of its first row;
//! - the rows, in order of address: the offset in the block (high 8 bits), and the position of the
//!   rule that holds from there on. A row for "no rule" precedes them all.
//!
//! A look-up thus touches three cache lines, where a binary search of the whole table touches twenty.

use crate::rule::Rule;

pub const BLOCK_BITS: u32 = 8;
pub const RULE_BITS: u32 = 24;

/// The words of one table.
pub trait Words {
    /// Zero past the end, which leads to "no rule".
    fn word(&self, position: u32) -> u32;
}

impl Words for [u32] {
    fn word(&self, position: u32) -> u32 {
        self.get(position as usize).copied().unwrap_or(0)
    }
}

/// The rule at `code_offset`, which the table must cover. `index` is the position of its index.
#[inline(always)]
pub fn find_rule(table: &(impl Words + ?Sized), index: u32, code_offset: u32) -> Rule {
    let entry = index.wrapping_add(code_offset >> BLOCK_BITS);
    // The answer is the last row in `low..high` that starts at or before the offset, or else the
    // row before them, whose rule reaches into this block.
    let (mut low, mut high) = (table.word(entry), table.word(entry.wrapping_add(1)));
    let wanted = code_offset << RULE_BITS | ((1 << RULE_BITS) - 1);
    for _ in 0..=BLOCK_BITS {
        if low >= high {
            break;
        }
        let middle = low.wrapping_add(high) / 2;
        if table.word(middle) <= wanted {
            low = middle.wrapping_add(1);
        } else {
            high = middle;
        }
    }
    let rule = table.word(low.wrapping_sub(1)) & ((1 << RULE_BITS) - 1);
    Rule(u64::from(table.word(rule)) | u64::from(table.word(rule + 1)) << 32)
}
