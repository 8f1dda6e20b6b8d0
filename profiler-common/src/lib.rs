//! What the BPF programs and user space share: the unwinder, and the layout of maps and ring records.
//!
//! Code here also runs under the BPF verifier, so it never panics, allocates or loops without a bound.

#![no_std]

pub mod fetch;
pub mod maps;
pub mod python;
pub mod ring;
pub mod rule;
pub mod step;
pub mod table;

/// The most user frames that a stack holds.
pub const MAX_USER_FRAMES: usize = 1024;
/// The most kernel frames that a stack holds: the default of `kernel.perf_event_max_stack`.
pub const MAX_KERNEL_FRAMES: usize = 127;
pub const PAGE_SIZE: usize = 4096;
