//! Turns what a file says about its frames into a table, and finishes stacks from copies with it.

mod cfi;
mod code;
mod copy;
mod spans;
mod table;
mod v8;

#[cfg(test)]
mod tests;

pub use self::copy::{StackCopy, rule_in};
pub use self::table::Table;
