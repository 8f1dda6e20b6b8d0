//! What the samples of waits carry beyond their stacks, and the names of their events. docs/format.md
//! describes them. A later version may only add fields at the end.

use bytemuck::{Pod, Zeroable};

/// perf's name for blocked time.
pub const OFF_CPU_EVENT: &str = "offcpu-time";
pub const WAKER_EVENT: &str = "offcpu-waker";
pub const WALL_EVENT: &str = "wall-time";
pub const SWITCH_EVENT: &str = "sched-run";

/// The sample's period is the sum of these waits.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct WaitPayload {
    pub count: u64,
    pub shortest: u64,
    pub longest: u64,
    /// The waiter's.
    pub cgroup: u64,
    /// Zero if it is no wait for a lock.
    pub lock: u32,
    /// The thread that woke it or owned the lock; in a waker's sample, the one that it woke. Or zero.
    pub other: u32,
}

/// The sample's period is how long the thread then ran, and its time is when it stopped.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SwitchPayload {
    /// How long it had been off the CPU, and for how much of that it could have run.
    pub waited: u64,
    pub delay: u64,
    /// Zero for an interrupt.
    pub waker: u32,
    /// The kernel's state of the thread as it stopped.
    pub state: u32,
}

impl SwitchPayload {
    pub const NO_WAKER: u32 = u32::MAX;
}

/// The `config1` of events whose samples a server has summed. Their payload is how many each stands for.
pub const SUMS_MARK: u64 = u64::from_le_bytes(*b"prof\x01sum");

/// Within a limit that keeps the totals of a damaged file from overflowing.
pub fn summed_samples(raw: &[u8]) -> u64 {
    parse(raw).unwrap_or(1u64).clamp(1, 1 << 44)
}

pub fn parse<T: Pod>(raw: &[u8]) -> Option<T> {
    raw.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
}
