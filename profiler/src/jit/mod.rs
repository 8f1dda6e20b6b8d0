//! Names for the code that processes generate as they run. docs/jit.md tells where they come from.
//!
//! A [`process::Process`] knows which function was at an address at a time, and makes a record of it before
//! the first sample that needs it. [`Live`] does that for the recorder, and [`Recorded`] for a reader.

mod code_map;
mod dump;
mod growth;
mod home;
mod hotspot;
mod launch;
mod live;
mod perf_map;
mod process;
mod recorded;

pub use self::launch::Launch;
pub use self::live::Live;
pub use self::recorded::{Recorded, call_sites};

const SECOND: u64 = 1_000_000_000;
