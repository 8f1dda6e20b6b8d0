//! The records that the BPF programs write to their rings.

use bytemuck::{Pod, Zeroable};

use crate::PAGE_SIZE;

/// The values of [`Head::kind`].
pub mod kind {
    /// A [`super::Sample`], its kernel frames, and its user frames.
    pub const UNWOUND: u32 = 0;
    /// A [`super::Sample`], its kernel frames, and the user's `pt_regs`. Its pages came before it.
    pub const COPIED: u32 = 1;
    /// A [`super::StackPage`].
    pub const STACK_PAGE: u32 = 2;
}

/// The number of words in `struct pt_regs`.
pub const PT_REGS_WORDS: usize = 21;

/// Starts each record. The pages of a stack copy have the time and thread of their sample.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Head {
    pub time: u64,
    pub kind: u32,
    pub tid: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Sample {
    pub head: Head,
    pub pid: u32,
    pub event: u16,
    pub kernel_frames: u8,
    /// An [`End`](crate::step::End).
    pub end: u8,
    pub ip: u64,
    pub period: u64,
    pub address: u64,
    /// The value for [`Process::identity`](crate::maps::Process::identity).
    pub identity: u64,
    /// The [`Process::salt`](crate::maps::Process::salt) under which the stack was unwound.
    pub salt: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct StackPage {
    pub head: Head,
    pub address: u64,
    pub bytes: [u8; PAGE_SIZE],
}
