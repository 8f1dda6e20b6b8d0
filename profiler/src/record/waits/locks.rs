//! Follows the waits for locks, and charges each to those who held the lock.
//!
//! A release shows only as the wake-up that it causes. A long wait may be ended by a quick holder that
//! merely came last, so a wait is shared among all the releases that it spanned: each gets the time
//! since the one before it.
//!
//! A thread that waits for the GIL times out every 5 ms, asks the holder to let go, and sleeps again:
//! all that is one wait. The holder may let go before it sleeps, and then wakes nobody. It shows by
//! being the next to wait.

use std::collections::VecDeque;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use profiler_common::ring::{contention, syscall, wake};

use super::classify::{self, Class, Place};
use super::lock_names::LockNames;
use super::sums::Sums;
use super::wait::Actor;
use crate::capture::LockTracing;
use crate::locks::GIL;
use crate::perfdata::framing::Origin;
use crate::perfdata::payload::WaitPayload;
use crate::record::stream::Stream;

/// An agent forgets the locks that it has met when they are more than this.
const MAX_KNOWN_LOCKS: usize = 1 << 14;
/// A wait that spans more releases than this blames nobody for its first part.
const MAX_RELEASES: usize = 1 << 16;
/// After a time-out, a thread has the GIL or sleeps again within this time.
const HANDOVER_NS: u64 = 1_000_000;

struct Open {
    waiter: Actor,
    lock: usize,
    kind: Option<&'static str>,
    is_futex: bool,
    /// Whether `lock` is a function, and so stands for any number of locks.
    is_function: bool,
    /// For the GIL, while the thread runs after a time-out.
    timed_out: Option<u64>,
}

#[derive(Default)]
struct Queue {
    /// When each open wait began, oldest first, and whose it is.
    waiters: VecDeque<(u64, u32)>,
    releases: VecDeque<Actor>,
    /// The time of the last release that did not fit.
    forgotten_until: u64,
}

impl Queue {
    fn add_release(&mut self, holder: &Actor) {
        self.releases.push_back(holder.clone());
        if self.releases.len() > MAX_RELEASES {
            self.forgotten_until = self.releases.pop_front().map_or(0, |release| release.origin.time);
        }
    }
}

/// A wait for a kernel lock. Its actor has the time at which it began.
struct Contention {
    open: Open,
    holder: Option<Actor>,
}

pub struct Locks {
    options: LockTracing,
    wait_event: usize,
    hold_event: usize,
    names: LockNames,
    open: HashMap<u32, Open>,
    /// For each lock that has waiters.
    queues: HashMap<usize, Queue>,
    /// By thread, innermost last: an interrupt may contend while its thread does.
    contentions: HashMap<u32, Vec<Contention>>,
}

impl Locks {
    pub fn new(options: LockTracing, wait_event: usize) -> Self {
        Self {
            options,
            wait_event,
            hold_event: wait_event + 1,
            names: LockNames::default(),
            open: HashMap::new(),
            queues: HashMap::new(),
            contentions: HashMap::new(),
        }
    }

    pub(super) fn blocks(&mut self, stream: &mut Stream, sums: &mut Sums, waiter: &Actor) {
        let Origin { tid, time, .. } = waiter.origin;
        let class = self.options.user.then(|| classify::classify(stream, waiter, &self.options)).flatten();
        if let Some(open) = self.open.get_mut(&tid)
            && let Some(then) = open.timed_out
        {
            match (&class, time.saturating_sub(then) < HANDOVER_NS) {
                (Some(Class { place: Place::Gil, .. }), true) => return open.timed_out = None,
                (None, true) => return,
                _ => self.end(stream, sums, tid, None, then),
            }
        }
        self.close(tid);
        // Nothing sleeps while it spins, so such a wait has missed its end.
        if let Entry::Occupied(mut entry) = self.contentions.entry(tid) {
            entry.get_mut().retain(|contention| contention::may_sleep(contention.open.waiter.detail.flags));
            if entry.get().is_empty() {
                entry.remove();
            }
        }
        let Some(Class { place, kind, is_idle }) = class.filter(|_| !self.contentions.contains_key(&tid))
        else {
            return;
        };
        // A cut stack may lack the very function that says so.
        if (is_idle && !self.options.idle)
            || (matches!(kind, None | Some("semaphore")) && waiter.stack.stack.user.len() < 2)
        {
            stream.account.unexplained_waits += u64::from(!is_idle);
            return;
        }
        let (lock, is_futex) = (
            self.names.user_lock(stream, waiter.origin.pid, place),
            matches!(place, Place::Futex { .. } | Place::Gil),
        );
        if place == Place::Gil {
            self.hand_over(stream, sums, lock, waiter);
        }
        self.queues.entry(lock).or_default().waiters.push_back((time, tid));
        let is_function = matches!(place, Place::Function(_));
        self.open
            .insert(tid, Open { waiter: waiter.clone(), lock, kind, is_futex, is_function, timed_out: None });
    }

    /// `holder` begins to wait for the GIL. If a waiter has just timed out and still runs, it has let that have it.
    fn hand_over(&mut self, stream: &mut Stream, sums: &mut Sums, lock: usize, holder: &Actor) {
        let (time, Some(queue)) = (holder.origin.time, self.queues.get_mut(&lock)) else { return };
        let running =
            queue.waiters.iter().filter_map(|&(_, tid)| Some((self.open.get(&tid)?.timed_out?, tid)));
        if let Some((_, tid)) = running.max().filter(|&(then, _)| time.saturating_sub(then) < HANDOVER_NS) {
            queue.add_release(holder);
            self.end(stream, sums, tid, Some(holder.clone()), time);
        }
    }

    /// Ends the waits of those who have found the GIL free after a time-out.
    pub fn tick(&mut self, stream: &mut Stream, sums: &mut Sums, time: u64) {
        let timed_out = self.open.iter().filter_map(|(&tid, open)| Some((tid, open.timed_out?)));
        for (tid, then) in Vec::from_iter(timed_out.filter(|&(_, then)| then + HANDOVER_NS < time)) {
            self.end(stream, sums, tid, None, then);
        }
    }

    pub(super) fn woken(&mut self, stream: &Stream, tid: u32, waker: &Actor) {
        if let Some(contentions) = self.contentions.get_mut(&tid) {
            let sleeping = contentions
                .iter_mut()
                .find(|contention| contention::may_sleep(contention.open.waiter.detail.flags));
            return sleeping.into_iter().for_each(|contention| {
                contention.holder = Some(waker.clone()).filter(|waker| !waker.is_interrupt())
            });
        }
        let Some(open) =
            self.open.get_mut(&tid).filter(|open| open.timed_out.is_none() && is_release(open, waker))
        else {
            return;
        };
        open.kind = open.kind.or_else(|| classify::functions(stream, waker, &self.options).releases());
        self.queues.get_mut(&open.lock).into_iter().for_each(|queue| queue.add_release(waker));
    }

    pub(super) fn runs(
        &mut self,
        stream: &mut Stream,
        sums: &mut Sums,
        tid: u32,
        waker: Option<Actor>,
        time: u64,
    ) {
        let Some(open) = self.open.get_mut(&tid).filter(|open| open.timed_out.is_none()) else { return };
        // The kernel ends a join for the thread that exits.
        if open.kind.is_none()
            && waker.as_ref().is_some_and(|waker| waker.detail.flags == wake::EXITING)
            && !self.options.idle
        {
            return self.close(tid);
        }
        // A time-out blames nobody. Nor does a signal, except for locks like PostgreSQL's, which use them.
        let holder = waker.filter(|waker| is_release(open, waker));
        if holder.is_none() && open.kind == Some(GIL) {
            return open.timed_out = Some(time);
        }
        self.end(stream, sums, tid, holder, time);
    }

    fn end(&mut self, stream: &mut Stream, sums: &mut Sums, tid: u32, holder: Option<Actor>, time: u64) {
        let Some(open) = self.open.get(&tid) else { return };
        let (start, waiter) = (open.waiter.origin.time, &open.waiter);
        // After a requeue, or among several futexes, the one that was released is the lock.
        let released = holder.as_ref().filter(|holder| {
            open.kind.is_none()
                && holder.origin.pid == waiter.origin.pid
                && matches!(holder.detail.syscall, syscall::FUTEX | syscall::FUTEX_WAKE)
        });
        let released = released
            .map(|holder| holder.detail.arguments[0])
            .filter(|&address| address != waiter.detail.arguments[0]);
        let lock = released.map_or(open.lock, |address| {
            self.names.user_lock(stream, waiter.origin.pid, Place::Futex { address, is_shared: true })
        });
        let number = self.names.number(stream, lock, open.kind.unwrap_or("futex"));
        self.names.tell_cgroup(stream, waiter.detail.cgroup);
        let payload = WaitPayload { lock: number, cgroup: waiter.detail.cgroup, ..WaitPayload::default() };
        let other = holder.as_ref().map_or(0, |holder| holder.origin.tid);
        sums.add(
            stream,
            time,
            (self.wait_event, waiter),
            None,
            time.saturating_sub(start),
            WaitPayload { other, ..payload },
        );

        if let Some((last, queue)) = holder.as_ref().zip(self.queues.get(&open.lock)) {
            let (mut next, mut until) = (last, time);
            let since = start.max(queue.forgotten_until);
            let before = queue.releases.partition_point(|release| release.origin.time < last.origin.time);
            for release in
                queue.releases.range(..before).rev().take_while(|release| release.origin.time > since)
            {
                // Among many locks, the same one is known by its passing from hand to hand.
                if !open.is_function || release.detail.other == next.origin.tid {
                    sums.add(
                        stream,
                        time,
                        (self.hold_event, next),
                        None,
                        until.saturating_sub(release.origin.time),
                        payload,
                    );
                    (next, until) = (release, release.origin.time);
                }
            }
            sums.add(stream, time, (self.hold_event, next), None, until.saturating_sub(since), payload);
        }
        self.close(tid);
    }

    fn close(&mut self, tid: u32) {
        let Some(open) = self.open.remove(&tid) else { return };
        let Some(queue) = self.queues.get_mut(&open.lock) else { return };
        if let Some(place) = queue.waiters.iter().position(|&(_, waiter)| waiter == tid) {
            queue.waiters.remove(place);
        }
        let Some(&(oldest, _)) = queue.waiters.front() else { return drop(self.queues.remove(&open.lock)) };
        queue.releases.drain(..queue.releases.partition_point(|release| release.origin.time <= oldest));
    }

    /// `delay` is how long after the event the wait really began.
    pub(super) fn contends(&mut self, stream: &mut Stream, mut waiter: Actor, delay: u64) {
        let (lock, kind) = self.names.kernel_lock(stream, &waiter);
        waiter.origin.time += delay;
        let contentions = self.contentions.entry(waiter.origin.tid).or_default();
        // An earlier wait for the same lock has missed its end.
        contentions.retain(|contention| contention.open.lock != lock);
        contentions.push(Contention {
            open: Open {
                waiter,
                lock,
                kind: Some(kind),
                is_futex: false,
                is_function: false,
                timed_out: None,
            },
            holder: None,
        });
    }

    pub fn acquires(&mut self, stream: &mut Stream, sums: &mut Sums, tid: u32, address: u64, time: u64) {
        let Some(contentions) = self.contentions.get_mut(&tid) else { return };
        let Some(place) =
            contentions.iter().position(|contention| contention.open.waiter.detail.arguments[0] == address)
        else {
            return;
        };
        // Those that began inside it have missed their ends.
        let ended = contentions.drain(place..).next();
        if contentions.is_empty() {
            self.contentions.remove(&tid);
        }
        ended.into_iter().for_each(|contention| self.add_contention(stream, sums, contention, time));
    }

    fn add_contention(
        &mut self,
        stream: &mut Stream,
        sums: &mut Sums,
        Contention { mut open, holder }: Contention,
        time: u64,
    ) {
        let lock = self.names.number(stream, open.lock, open.kind.unwrap_or_default());
        let (owner, cgroup) = (std::mem::take(&mut open.waiter.detail.other), open.waiter.detail.cgroup);
        self.names.tell_cgroup(stream, cgroup);
        let (payload, duration) = (
            WaitPayload { lock, cgroup, ..WaitPayload::default() },
            time.saturating_sub(open.waiter.origin.time),
        );
        sums.add(
            stream,
            time,
            (self.wait_event, &open.waiter),
            None,
            duration,
            WaitPayload { other: owner, ..payload },
        );
        holder
            .iter()
            .for_each(|holder| sums.add(stream, time, (self.hold_event, holder), None, duration, payload));
    }

    /// The next recording must be told of each lock again.
    pub fn end_recording(&mut self, stream: &mut Stream) {
        self.names.forget_numbers();
        if self.names.count() > MAX_KNOWN_LOCKS {
            stream.account.dropped_waits += (self.open.len() + self.contentions.len()) as u64;
            self.forget_open_waits();
            self.names = LockNames::default();
        }
    }

    pub fn forget_open_waits(&mut self) {
        self.open.clear();
        self.queues.clear();
        self.contentions.clear();
    }

    /// A thread that still sleeps for a kernel lock has waited until `time`.
    pub fn finish(mut self, stream: &mut Stream, sums: &mut Sums, asleep: &[u32], time: u64) {
        self.tick(stream, sums, u64::MAX);
        let open: Vec<_> =
            asleep.iter().filter_map(|tid| self.contentions.remove(tid)?.into_iter().next()).collect();
        open.into_iter().for_each(|contention| self.add_contention(stream, sums, contention, time));
    }
}

fn is_release(open: &Open, waker: &Actor) -> bool {
    let is_futex_call =
        matches!(waker.detail.syscall, syscall::FUTEX | syscall::FUTEX_WAKE | syscall::FUTEX_REQUEUE);
    !waker.is_interrupt() && !waker.stack.stack.user.is_empty() && (is_futex_call || !open.is_futex)
}
