//! Writes a sample for each stretch that a thread runs: how long it had waited, and who woke it.

use hashbrown::HashMap;
use profiler_common::ring::TASK_DEAD;

use super::wait::{Actor, Wait};
use crate::perfdata::framing::Origin;
use crate::perfdata::payload::SwitchPayload;
use crate::perfdata::record::Task;
use crate::perfdata::sample::Sample;
use crate::record::stack::Stack;
use crate::record::stream::Stream;

#[derive(Default)]
pub struct Scheduling {
    /// Since when each thread runs, and what came before.
    running: HashMap<u32, (u64, SwitchPayload)>,
    /// When each new thread was started, and by which.
    unborn: HashMap<u32, (u64, u32)>,
}

impl Scheduling {
    pub fn forked(&mut self, task: &Task, time: u64) {
        if time != 0 {
            self.unborn.insert(task.tid, (time, task.parent_tid));
        }
    }

    pub(super) fn runs(&mut self, tid: u32, wait: Option<Wait>, waker: Option<Actor>, time: u64) {
        let stopped = wait.as_ref().map(|wait| wait.thread.origin.time);
        let woken = waker
            .map(|waker| (waker.origin.time.max(stopped.unwrap_or(0)), waker.origin.tid))
            .or(self.unborn.remove(&tid));
        // A thread that was preempted could have run all along.
        let runnable =
            woken.map(|(time, _)| time).or(stopped.filter(|_| wait.is_some_and(|wait| !wait.is_blocked)));
        let since = |start: Option<u64>| start.map_or(0, |start| time.saturating_sub(start));
        let payload = SwitchPayload {
            waited: since(stopped),
            delay: since(runnable),
            waker: woken.map_or(SwitchPayload::NO_WAKER, |(_, tid)| tid),
            state: 0,
        };
        self.running.insert(tid, (time, payload));
    }

    pub(super) fn stops(&mut self, stream: &mut Stream, origin: &Origin, state: u32) {
        // It was running before the recording began.
        let Some((since, payload)) = self.running.remove(&origin.tid) else { return };
        let payload = SwitchPayload { state: state & (2 * TASK_DEAD - 1), ..payload };
        let sample = Sample {
            period: origin.time.saturating_sub(since),
            raw: bytemuck::bytes_of(&payload),
            ..Sample::default()
        };
        stream.add_sample(origin, sample, Some(&Stack::default()));
    }
}
