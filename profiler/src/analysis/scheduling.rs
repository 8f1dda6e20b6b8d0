//! How long threads ran and waited for a CPU.

use hashbrown::HashMap;

use super::contention::{Thread, Waits};
use crate::machine::CommId;
use crate::perfdata::framing::Origin;
use crate::perfdata::payload::SwitchPayload;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Waker {
    Interrupt,
    Thread(Thread),
}

/// One stretch on a CPU. Its origin has the time at which it ended.
pub struct Run {
    pub origin: Origin,
    pub comm: CommId,
    pub length: u64,
    pub before: SwitchPayload,
    /// `None` after a preemption.
    pub waker: Option<Waker>,
}

#[derive(Default)]
pub struct Latency {
    pub run_time: u64,
    pub delays: Waits,
    /// When the longest delay ended.
    pub worst_end: u64,
    pub threads: hashbrown::HashSet<u32>,
    pub wakers: HashMap<Waker, u64>,
}

impl Latency {
    pub fn add(&mut self, run: &Run) {
        if run.before.delay >= self.delays.longest {
            self.worst_end = run.origin.time.saturating_sub(run.length);
        }
        self.run_time = self.run_time.saturating_add(run.length);
        self.delays.add(Waits::one(run.before.delay));
        self.threads.insert(run.origin.tid);
        run.waker.into_iter().for_each(|waker| *self.wakers.entry(waker).or_default() += 1);
    }
}
