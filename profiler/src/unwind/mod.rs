//! Turns what a file says about its frames into a table, and finishes stacks from copies with it.

mod cfi;
mod code;
mod copy;
mod go;
mod spans;
mod state;
mod table;
mod v8;

#[cfg(test)]
mod tests;

pub use self::code::{Executed, Frames, Trampoline};
pub use self::copy::{StackCopy, rule_in};
pub use self::state::State;
pub use self::table::Table;
