//! The records of tracepoints and probes: their layout, as tracefs describes it, and their text.

mod expression;
mod format;
mod print;
pub mod syscalls;

pub use self::format::{DURATION_FIELD, FAULTS_FIELD, Field, Format, IP_FIELD, Layout, Value};
