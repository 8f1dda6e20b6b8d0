//! Writes waits as samples. Short ones are summed until the next tick, so the file does not grow with their number.

use std::rc::Rc;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use profiler_common::step::End;

use super::known_stacks::KnownStack;
use super::wait::Actor;
use crate::locks::bucket;
use crate::perfdata::framing::Origin;
use crate::perfdata::payload::WaitPayload;
use crate::perfdata::sample::Sample;
use crate::record::stack::Stack;
use crate::record::stream::Stream;

/// A wait this long keeps a sample of its own, at the time that it ended.
const LONG_NS: u64 = 10_000_000;

/// An event, a thread, and the address of its stack.
type Party = (usize, u32, *const KnownStack);

#[derive(PartialEq, Eq, Hash)]
struct Key {
    first: Party,
    second: Option<Party>,
    bucket: u16,
    lock: u32,
    other: u32,
    cgroup: u64,
}

struct Sum {
    first: (usize, Actor),
    second: Option<(usize, Actor)>,
    total: u64,
    payload: WaitPayload,
}

pub struct Sums {
    open: IndexMap<Key, Sum, RandomState>,
    lock_wait_event: Option<usize>,
}

impl Sums {
    pub fn new(lock_wait_event: Option<usize>) -> Self {
        Self { open: IndexMap::default(), lock_wait_event }
    }

    /// Adds a wait as a sample of an event by an actor. A `second` one follows it with the same weight,
    /// and each then names the other's thread.
    pub fn add(
        &mut self,
        stream: &mut Stream,
        time: u64,
        first: (usize, &Actor),
        second: Option<(usize, &Actor)>,
        duration: u64,
        payload: WaitPayload,
    ) {
        let new = || Sum {
            first: (first.0, first.1.clone()),
            second: second.map(|(event, actor)| (event, actor.clone())),
            total: 0,
            payload: WaitPayload { shortest: u64::MAX, ..payload },
        };
        if duration >= LONG_NS {
            let mut sum = new();
            sum.add(duration);
            return sum.write(stream, time);
        }
        let party = |(event, actor): (usize, &Actor)| (event, actor.origin.tid, Rc::as_ptr(&actor.stack));
        // Only the waits for a lock are shown by their lengths.
        let bucket = if Some(first.0) == self.lock_wait_event { bucket(duration) } else { 0 };
        let key = Key {
            first: party(first),
            second: second.map(party),
            bucket,
            lock: payload.lock,
            other: payload.other,
            cgroup: payload.cgroup,
        };
        self.open.entry(key).or_insert_with(new).add(duration);
    }

    pub fn flush(&mut self, stream: &mut Stream, time: u64) {
        self.open.drain(..).for_each(|(_, sum)| sum.write(stream, time));
    }
}

impl Sum {
    fn add(&mut self, duration: u64) {
        let WaitPayload { count, shortest, longest, .. } = &mut self.payload;
        (*count, *shortest, *longest) = (*count + 1, duration.min(*shortest), duration.max(*longest));
        self.total += duration;
    }

    fn write(&self, stream: &mut Stream, time: u64) {
        let mut write = |(event, actor): &(usize, Actor), other: Option<&(usize, Actor)>| {
            let payload = WaitPayload {
                other: other.map_or(self.payload.other, |(_, other)| other.origin.tid),
                ..self.payload
            };
            // A waker goes on running, and may have called `execve` by now.
            let is_outdated = actor.detail.other != 0
                && actor.stack.version != 0
                && stream
                    .machine
                    .space(actor.origin.pid)
                    .is_none_or(|space| space.version != actor.stack.version);
            let without_user = is_outdated.then(|| Stack {
                user: Vec::new(),
                end: End::MappingReplaced,
                ..actor.stack.stack.clone()
            });
            let stack = without_user.as_ref().unwrap_or(&actor.stack.stack);
            let ip = stack.kernel.first().or(stack.user.first()).copied().unwrap_or(0);
            let sample = Sample {
                in_kernel: !stack.kernel.is_empty(),
                ip,
                period: self.total,
                raw: bytemuck::bytes_of(&payload),
                ..Sample::default()
            };
            stream.add_sample(&Origin { event: *event, time, ..actor.origin }, sample, Some(stack));
        };
        write(&self.first, self.second.as_ref());
        self.second.iter().for_each(|second| write(second, Some(&self.first)));
    }
}
