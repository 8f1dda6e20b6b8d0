//! A function's instructions and source lines, with the samples of each.

mod disassembly;
mod listing;
mod source;
pub mod text;

pub use self::disassembly::{Flow, Syntax};
pub use self::listing::{Counts, Entry, Listing, Options, Unit, View};
