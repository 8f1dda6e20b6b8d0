//! Sums samples by event, thread and stack.

use std::ops::{AddAssign, Sub};

use foldhash::fast::RandomState;
use hashbrown::HashMap;
use indexmap::IndexSet;

use super::StackId;
use crate::machine::{CommId, LabelsId};
use crate::perfdata::framing::Origin;

/// One sample, with its stack interned.
#[derive(Clone, Copy)]
pub struct Hit {
    pub origin: Origin,
    pub comm: CommId,
    pub labels: LabelsId,
    pub stack: StackId,
    pub ip: u64,
    pub period: u64,
    /// More than one where a server has summed them.
    pub samples: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weight {
    /// How many events the samples stand for.
    pub period: u64,
    pub samples: u64,
}

impl AddAssign for Weight {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        // Only a damaged file has periods that wrap.
        *self =
            Self { period: self.period.wrapping_add(other.period), samples: self.samples + other.samples };
    }
}

impl Sub for Weight {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self { period: self.period.wrapping_sub(other.period), samples: self.samples - other.samples }
    }
}

impl Weight {
    pub fn percent_of(self, whole: Self) -> f64 {
        100.0 * self.period as f64 / whole.period.max(1) as f64
    }
}

/// What keeps samples with the same stack apart.
#[derive(Clone, Copy, Default)]
pub struct Grouping {
    pub comm: bool,
    pub pid: bool,
    pub tid: bool,
    pub cpu: bool,
}

/// A field is `None` unless the [`Grouping`] has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Group {
    pub comm: Option<CommId>,
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    pub cpu: Option<u32>,
}

impl Grouping {
    pub fn mask(self, group: Group) -> Group {
        Group {
            comm: group.comm.filter(|_| self.comm),
            pid: group.pid.filter(|_| self.pid),
            tid: group.tid.filter(|_| self.tid),
            cpu: group.cpu.filter(|_| self.cpu),
        }
    }
}

pub struct Profile {
    grouping: Grouping,
    groups: IndexSet<(usize, Group), RandomState>,
    /// By stack: the first group that had it. Most stacks have no other.
    firsts: Vec<(u32, Weight)>,
    /// The rest, by group and stack.
    weights: HashMap<(u32, StackId), Weight>,
    /// By event.
    pub totals: Vec<Weight>,
}

impl Profile {
    pub fn new(events: usize, grouping: Grouping) -> Self {
        Self {
            grouping,
            groups: IndexSet::default(),
            firsts: Vec::new(),
            weights: HashMap::new(),
            totals: vec![Weight::default(); events],
        }
    }

    #[inline]
    pub fn add(&mut self, hit: Hit) {
        let Origin { event, pid, tid, cpu, .. } = hit.origin;
        let group = self.grouping.mask(Group { comm: Some(hit.comm), pid: Some(pid), tid: Some(tid), cpu });
        let weight = Weight { period: hit.period, samples: hit.samples };
        let group = self.groups.insert_full((event, group)).0 as u32;
        if self.firsts.len() <= hit.stack.index() {
            self.firsts.resize(hit.stack.index() + 1, Default::default());
        }
        match &mut self.firsts[hit.stack.index()] {
            (_, Weight { samples: 0, .. }) => self.firsts[hit.stack.index()] = (group, weight),
            (first, sum) if *first == group => *sum += weight,
            _ => *self.weights.entry((group, hit.stack)).or_default() += weight,
        }
        self.totals[event] += weight;
    }

    /// In order of each group's and stack's first sample, in which neighbours share the most callers.
    pub fn stacks_of(&self, event: usize) -> impl Iterator<Item = (Group, StackId, Weight)> {
        let firsts =
            self.firsts.iter().zip(0..).map(|(&(group, weight), stack)| ((group, StackId(stack)), weight));
        let all = firsts.chain(self.weights.iter().map(|(&key, &weight)| (key, weight)));
        let mut all: Vec<_> = all
            .filter(|&((group, _), weight)| weight.samples > 0 && self.groups[group as usize].0 == event)
            .collect();
        all.sort_unstable_by_key(|&(key, _)| key);
        all.into_iter().map(|((group, stack), weight)| (self.groups[group as usize].1, stack, weight))
    }
}
