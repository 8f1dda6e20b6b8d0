//! Turns what a file says about its frames into a table, and finishes stacks from copies with it.

mod cfi;
mod code;
mod copy;
mod go;
mod sources;
mod spans;
mod stretches;
mod table;
mod v8;

#[cfg(test)]
mod tests;

pub use self::copy::{StackCopy, rule_in};
pub use self::table::Table;
