//! What the programs do differently on each CPU. Registers and their places are in [`profiler_common::cpu`].

#[cfg_attr(feature = "aarch64", path = "aarch64.rs")]
#[cfg_attr(feature = "x86_64", path = "x86_64.rs")]
mod native;

pub use self::native::*;
