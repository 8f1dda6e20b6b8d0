//! HotSpot keeps no map as it runs. It writes down all its code when it is asked to, or at its exit.

mod attach;
mod flags;
mod snapshots;

pub use self::attach::Jvm;
pub use self::snapshots::Snapshots;

/// The first version of Java that writes maps.
pub const FIRST_WITH_MAPS: u32 = 16;
pub const FRAME_POINTER_FLAG: &str = "-XX:+PreserveFramePointer";
pub const INTERPRETER: &[u8] = b"Interpreter";
pub const INTERPRETER_NOTE: &str = "Java methods that are not compiled yet show as Interpreter";
