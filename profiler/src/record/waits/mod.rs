//! Pairs the scheduler's events into waits, each with what ended it, for the three kinds of recording that want them.

mod classify;
mod known_stacks;
mod lock_names;
mod locks;
mod scheduling;
mod sums;
mod wait;

use std::time::Duration;

use hashbrown::HashMap;
use profiler_common::ring::{self, Detail, Mark, TASK_DEAD, event, kind, wake};

use self::known_stacks::KnownStacks;
use self::locks::Locks;
use self::scheduling::Scheduling;
use self::sums::Sums;
use self::wait::{Actor, Wait};
use super::plan::Plan;
use super::stack::Stack;
use super::stream::Stream;
use crate::capture::{Tracing, snapshot};
use crate::perfdata::framing::Origin;
use crate::perfdata::payload::WaitPayload;
use crate::perfdata::record::Record;

#[derive(Default)]
struct Thread {
    wait: Option<Wait>,
    /// The last one since it ran. This may come before the wait, or without one.
    waker: Option<Actor>,
}

enum Consumer {
    /// There is nothing to do but write the blocked time.
    OffCpu,
    Scheduling(Scheduling),
    Locks(Box<Locks>),
}

pub struct Waits {
    consumer: Consumer,
    /// Those for blocked time and for wakers, if they are wanted.
    off_cpu_events: Option<[usize; 2]>,
    threads: HashMap<u32, Thread>,
    stacks: KnownStacks,
    sums: Sums,
    skipped_until: u64,
}

impl Waits {
    pub fn new(plan: &Plan) -> Option<Self> {
        let first = plan.specs.len();
        let (consumer, off_cpu_events) = match &plan.tracing {
            Tracing::Nothing => return None,
            Tracing::OffCpu => (Consumer::OffCpu, Some([first, first + 1])),
            Tracing::Wall => (Consumer::OffCpu, Some([0, first])),
            Tracing::Scheduling => (Consumer::Scheduling(Scheduling::default()), None),
            Tracing::Locks(options) => (
                Consumer::Locks(Box::new(Locks::new(options.clone(), first))),
                options.off_cpu.then_some([first + 2, first + 3]),
            ),
        };
        Some(Self {
            sums: Sums::new(matches!(consumer, Consumer::Locks(_)).then_some(first)),
            consumer,
            off_cpu_events,
            threads: HashMap::new(),
            stacks: KnownStacks::default(),
            skipped_until: 0,
        })
    }

    /// Sees each record that is not a sample, before the stream does.
    pub fn before_record(&mut self, stream: &mut Stream, origin: &Origin, time: u64, record: &Record) {
        match (record, &mut self.consumer) {
            // What has been summed must be read with the names and mappings that it had.
            (Record::Comm { .. } | Record::Mmap(_), _) => self.sums.flush(stream, time),
            (Record::Fork { task, .. }, Consumer::Scheduling(scheduling)) => scheduling.forked(task, time),
            (Record::Exit(task), consumer) => {
                self.threads.remove(&task.tid);
                // In a pid namespace, such a thread has lost its id by its last switch.
                if let (Consumer::Scheduling(scheduling), true) = (consumer, task.tid != task.pid) {
                    scheduling.stops(
                        stream,
                        &Origin { pid: task.pid, tid: task.tid, time, ..*origin },
                        TASK_DEAD,
                    );
                }
            }
            _ => {}
        }
    }

    /// For a time in which events were lost. A wait that reaches into it may have lost its end, and would
    /// then take that of a later one.
    pub fn skip(&mut self, stream: &mut Stream, from: u64, until: u64) {
        self.skipped_until = self.skipped_until.max(until);
        for wait in self.threads.drain().filter_map(|(_, thread)| thread.wait) {
            stream.account.dropped_waits += 1;
            stream.account.dropped_time += Duration::from_nanos(from.saturating_sub(wait.thread.origin.time));
        }
        match &mut self.consumer {
            Consumer::Locks(locks) => locks.forget_open_waits(),
            Consumer::Scheduling(scheduling) => *scheduling = Scheduling::default(),
            Consumer::OffCpu => {}
        }
    }

    pub fn add_event(
        &mut self,
        stream: &mut Stream,
        mut origin: Origin,
        record: &ring::Sample,
        mut detail: Detail,
        stack: &mut Stack,
    ) {
        if origin.time <= self.skipped_until {
            return stream.account.dropped_waits += u64::from(record.event != event::WAKE);
        }
        let is_interrupt =
            record.event == event::WAKE && known_stacks::keep_only_interrupt(stream, &detail, stack);
        if is_interrupt {
            (origin.pid, origin.tid, detail.flags) = (0, 0, wake::INTERRUPT);
        } else if record.event == event::WAKE && !stream.machine.knows_thread(origin.tid) {
            stream.reread(&origin);
        }
        let actor = Actor { stack: self.stacks.intern(stream, &origin, stack), origin, detail };
        match (record.event, &mut self.consumer) {
            (event::WAKE, consumer) => {
                if let Consumer::Locks(locks) = consumer {
                    locks.woken(stream, detail.other, &actor);
                }
                self.threads.entry(detail.other).or_default().waker = Some(actor);
            }
            (event::CONTEND, Consumer::Locks(locks)) => locks.contends(stream, actor, record.period),
            (event::ASLEEP, _)
                if self.threads.get(&origin.tid).is_some_and(|thread| thread.wait.is_some()) => {}
            (_, consumer) => {
                match consumer {
                    Consumer::Locks(locks) => locks.blocks(stream, &mut self.sums, &actor),
                    Consumer::Scheduling(scheduling) => scheduling.stops(stream, &origin, detail.flags),
                    Consumer::OffCpu => {}
                }
                if detail.flags & TASK_DEAD != 0 {
                    self.threads.remove(&origin.tid);
                } else {
                    self.threads.entry(origin.tid).or_default().wait =
                        Some(Wait { thread: actor, is_blocked: record.event != event::PREEMPT });
                }
            }
        }
    }

    pub fn add_mark(&mut self, stream: &mut Stream, mark: &Mark) {
        let (tid, time) = (mark.head.tid, mark.head.time);
        match (mark.head.kind, &mut self.consumer) {
            _ if time <= self.skipped_until => {}
            (kind::ACQUIRE, Consumer::Locks(locks)) => {
                locks.acquires(stream, &mut self.sums, tid, mark.lock, time)
            }
            _ => {
                let Thread { wait, waker } = self.threads.remove(&tid).unwrap_or_default();
                self.end_wait(stream, tid, wait, waker, time);
            }
        }
    }

    fn end_wait(
        &mut self,
        stream: &mut Stream,
        tid: u32,
        wait: Option<Wait>,
        waker: Option<Actor>,
        time: u64,
    ) {
        let waker = waker.filter(|_| wait.as_ref().is_none_or(|wait| wait.is_blocked));
        if let Some(([event, waker_event], Wait { thread, .. })) = self.off_cpu_events.zip(wait.as_ref()) {
            let duration = time.saturating_sub(thread.origin.time);
            let waker = waker.as_ref().map(|waker| (waker_event, waker));
            self.sums.add(stream, time, (event, thread), waker, duration, WaitPayload::default());
        }
        match (&mut self.consumer, wait) {
            (Consumer::Scheduling(scheduling), wait) => scheduling.runs(tid, wait, waker, time),
            (Consumer::Locks(locks), Some(_)) => locks.runs(stream, &mut self.sums, tid, waker, time),
            _ => {}
        }
    }

    pub fn tick(&mut self, stream: &mut Stream, time: u64) {
        if let Consumer::Locks(locks) = &mut self.consumer {
            locks.tick(stream, &mut self.sums, time);
        }
        self.sums.flush(stream, time);
        self.stacks.prune();
    }

    /// For a recording that another follows. Blocked time so far belongs to this one, while a wait for a lock
    /// stays whole, and goes into the recording in which it ends.
    pub fn end_recording(&mut self, stream: &mut Stream, time: u64) {
        self.threads.retain(|&tid, _| stream.machine.knows_thread(tid) || snapshot::exists(tid));
        for Wait { thread, .. } in self.threads.values_mut().flat_map(|thread| &mut thread.wait) {
            let Some([event, _]) = self.off_cpu_events else { break };
            let duration = time.saturating_sub(std::mem::replace(&mut thread.origin.time, time));
            self.sums.add(stream, time, (event, thread), None, duration, WaitPayload::default());
        }
        self.sums.flush(stream, time);
        self.forget_stacks();
        if let Consumer::Locks(locks) = &mut self.consumer {
            locks.end_recording(stream);
        }
    }

    pub fn forget_stacks(&mut self) {
        self.stacks.forget_unused();
    }

    /// Waits that are still open count up to `time`.
    pub fn finish(mut self, stream: &mut Stream, time: u64) {
        let mut open: Vec<_> = std::mem::take(&mut self.threads).into_iter().collect();
        open.sort_by_key(|&(tid, _)| tid);
        let asleep: Vec<u32> =
            open.iter().filter(|(_, thread)| thread.wait.is_some()).map(|&(tid, _)| tid).collect();
        for (tid, Thread { wait, waker }) in open {
            let waker = waker.filter(|waker| {
                wait.as_ref().is_some_and(|wait| wait.thread.origin.time <= waker.origin.time)
            });
            self.end_wait(stream, tid, wait, waker, time);
        }
        if let Consumer::Locks(locks) = self.consumer {
            locks.finish(stream, &mut self.sums, &asleep, time);
        }
        self.sums.flush(stream, time);
    }
}
