//! What prof knows about CPython: which builds it can walk, and how their code objects are read.

mod build;
mod code;
mod lines;
mod sleeping;

pub use self::build::{Build, Loaded};
pub use self::code::Code;
pub use self::lines::Lines;
pub use self::sleeping::walk_sleeping;
