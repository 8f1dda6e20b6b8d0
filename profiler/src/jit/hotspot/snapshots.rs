//! Names a JVM's code from the maps that it wrote before and after a sample.
//!
//! HotSpot frees compiled methods and uses their memory again. Where the two maps disagree, nothing
//! tells which method ran, and the frame gets no name.

use std::collections::VecDeque;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;

use super::FRAME_POINTER_FLAG;
use super::attach::{Jvm, Refusal};
use crate::capture::kernel;
use crate::jit::SECOND;
use crate::jit::code_map::{CodeMap, Piece};
use crate::jit::home::{Home, date_of};
use crate::jit::perf_map::PerfMap;

/// The pause after a map is this many times what it took, within these limits.
const PAUSE_FACTOR: u32 = 50;
const PAUSE: [u64; 2] = [SECOND, 30 * SECOND];
/// What an answer may take, beyond the pause.
const PATIENCE: u64 = 5 * SECOND;
/// A map says nothing of samples that are further from it.
const REACH: u64 = PAUSE[1] + PATIENCE;
/// One in so many new methods may take another's place before that counts as churn.
const CHURN_DIVISOR: usize = 10;
/// The times of files are coarse.
const FILE_TIME_SLACK: Duration = Duration::from_millis(20);

struct Snapshot {
    /// It has all code that was there by then, and still is.
    time: u64,
    code: CodeMap,
    /// Whether methods came and went so fast since the map before, that some may be in neither.
    follows_churn: bool,
}

/// A map, and the pause that it has earned.
type Answer = Result<(Snapshot, u64)>;

pub struct Snapshots {
    /// While it is being asked, the thread that asks has it.
    jvm: Option<Jvm>,
    asking: Option<JoinHandle<(Jvm, Answer)>>,
    /// Not to be asked before this.
    rests_until: u64,
    /// Why the last question had no answer.
    failure: Option<anyhow::Error>,
    /// Whether it has been asked for the last time.
    is_over: bool,
    taken: VecDeque<Snapshot>,
    /// The times of those just before and after the current sample.
    around: [Option<u64>; 2],
}

impl Snapshots {
    pub fn new(jvm: Jvm) -> Self {
        Self {
            jvm: Some(jvm),
            asking: None,
            rests_until: 0,
            failure: None,
            is_over: false,
            taken: VecDeque::new(),
            around: [None; 2],
        }
    }

    /// False once it is known that the JVM will not answer.
    pub fn is_open(&self) -> bool {
        !self.failure.as_ref().is_some_and(|failure| failure.is::<Refusal>())
    }

    fn covers(&self, time: u64) -> bool {
        self.taken.back().is_some_and(|last| last.time >= time)
    }

    /// Asks for a map, if a sample at `time` needs one and the pause is over. One that `has_ended` has its last
    /// chance, and `is_urgent` ends the pause.
    pub fn keep_up(&mut self, home: &Home, time: u64, has_ended: bool, is_urgent: bool) {
        if is_urgent || self.asking.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait();
        }
        let is_due = has_ended || is_urgent || kernel::now() >= self.rests_until;
        if !is_due || self.is_over || !self.is_open() || self.covers(time) {
            return;
        }
        let (Some(mut jvm), home) = (self.jvm.take(), home.clone()) else { return };
        self.is_over = has_ended;
        let ask = move || {
            let answer = take(&mut jvm, &home, time);
            (jvm, answer)
        };
        self.asking = std::thread::Builder::new().spawn(ask).ok();
    }

    /// Says whether there was an answer to wait for.
    pub fn wait(&mut self) -> bool {
        let Some(asking) = self.asking.take() else { return false };
        let (jvm, answer) = asking.join().expect("asking does not panic");
        self.jvm = Some(jvm);
        self.failure = answer.map(|(snapshot, pause)| self.add(snapshot, pause)).err();
        true
    }

    fn add(&mut self, mut snapshot: Snapshot, pause: u64) {
        snapshot.follows_churn = self.taken.back().is_some_and(|last| is_churn(&last.code, &snapshot.code));
        self.rests_until = snapshot.time + pause;
        self.taken.push_back(snapshot);
    }

    /// Whether a sample at `time` should wait for the next map.
    pub fn is_worth_waiting(&self, time: u64, now: u64) -> bool {
        let may_come = self.asking.is_some() || (self.is_open() && !self.is_over);
        may_come && !self.covers(time) && now < time.max(self.rests_until) + PATIENCE
    }

    /// Says whether that changed anything.
    pub fn advance(&mut self, time: u64) -> bool {
        while self.taken.get(1).is_some_and(|second| second.time < time) {
            self.taken.pop_front();
        }
        let near =
            || self.taken.iter().map(|snapshot| snapshot.time).filter(|taken| taken.abs_diff(time) < REACH);
        let around = [near().find(|&taken| taken < time), near().find(|&taken| taken >= time)];
        std::mem::replace(&mut self.around, around) != around
    }

    pub fn find(&self, address: u64) -> Option<&Piece> {
        let maps = self.around.map(|time| self.taken.iter().find(|snapshot| Some(snapshot.time) == time));
        let needs_both = maps[1].or(maps[0])?.follows_churn;
        agreed(maps.map(|snapshot| snapshot.map(|snapshot| &snapshot.code)), address).filter(|_| {
            !needs_both || maps.iter().flatten().all(|snapshot| snapshot.code.find(address).is_some())
        })
    }

    pub fn notes(&self, has_unnamed_frames: bool) -> impl Iterator<Item = String> {
        let flags = self.jvm.as_ref().and_then(|jvm| jvm.flags);
        let cut = flags
            .filter(|flags| !flags.preserves_frame_pointer)
            .map(|_| format!("Java stacks are cut, or skip methods: restart java with {FRAME_POINTER_FLAG}"));
        let failure = self.failure.as_ref().filter(|_| has_unnamed_frames);
        cut.into_iter().chain(
            failure.map(|failure| format!("cannot ask the JVM for the names of its code: {failure:#}")),
        )
    }
}

impl Drop for Snapshots {
    /// The question has files to remove.
    fn drop(&mut self) {
        self.wait();
    }
}

fn agreed(maps: [Option<&CodeMap>; 2], address: u64) -> Option<&Piece> {
    let found = maps.into_iter().flatten().find_map(|map| map.find(address))?;
    let mut others = maps.into_iter().flatten().flat_map(|map| map.overlapping(&found.addresses));
    others.all(|other| other.function == found.function).then_some(found)
}

/// Whether much of the new code lies where other code was.
fn is_churn(before: &CodeMap, after: &CodeMap) -> bool {
    let new = after.pieces().filter(|&piece| before.find(piece.addresses.start) != Some(piece));
    let reuses: Vec<bool> = new.map(|piece| before.overlapping(&piece.addresses).next().is_some()).collect();
    reuses.iter().filter(|&&reuses| reuses).count() * CHURN_DIVISOR > reuses.len()
}

/// A map for the samples up to `needed`.
fn take(jvm: &mut Jvm, home: &Home, needed: u64) -> Answer {
    let time = kernel::now();
    let (code, took) = jvm.ask(home).or_else(|failure| {
        // It may have left one at its exit, which its last samples come after.
        let file = home.open_map().ok().flatten().filter(|_| !failure.is::<Refusal>());
        let since = date_of(needed.saturating_sub(SECOND)) - FILE_TIME_SLACK;
        let is_recent = |file: &std::fs::File| {
            file.metadata().and_then(|about| about.modified()).is_ok_and(|at| at >= since)
        };
        file.filter(is_recent).map(|file| (PerfMap::read_all(file), Duration::ZERO)).ok_or(failure)
    })?;
    Ok((
        Snapshot { time, code, follows_churn: false },
        ((took * PAUSE_FACTOR).as_nanos() as u64).clamp(PAUSE[0], PAUSE[1]),
    ))
}

#[test]
fn code_that_was_replaced_between_two_maps_has_no_name() {
    let map = |functions: &[(u64, u64, &str)]| {
        let mut map = CodeMap::default();
        for &(entry, size, name) in functions {
            map.insert(Piece::new(entry, size, name.as_bytes(), Box::default()).unwrap());
        }
        map
    };
    let before = map(&[(0, 8, "stays"), (10, 8, "freed"), (30, 8, "old")]);
    let after = map(&[(0, 8, "stays"), (20, 8, "compiled"), (34, 8, "new")]);
    let name =
        |address| agreed([Some(&before), Some(&after)], address).map(|piece| piece.function.name.to_vec());
    let expected = [Some("stays"), Some("freed"), Some("compiled"), None, None, None];
    assert!(is_churn(&before, &after) && !is_churn(&map(&[(0, 8, "stays")]), &after));
    assert_eq!([1, 11, 21, 31, 35, 41].map(name), expected.map(|name| name.map(Vec::from)));
}
