//! Stacks of numbered frames, stored as a tree so that each is one number.

use std::hash::BuildHasher;
use std::ops::AddAssign;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

/// A stack: its innermost frame, and the path of that frame's caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PathId(u32);

impl PathId {
    pub const EMPTY: Self = Self(0);

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy)]
struct Step {
    caller: PathId,
    frame: u32,
    /// The callee that was last asked for, and its frame. It is mostly the next one too.
    recent: (u32, PathId),
}

pub struct Paths {
    /// Each comes after its caller.
    steps: Vec<Step>,
    /// The callees of the paths that have several, by caller and frame.
    forks: HashTable<(PathId, u32, PathId)>,
    hasher: RandomState,
}

const NO_CALLEE: (u32, PathId) = (u32::MAX, PathId::EMPTY);

impl Default for Paths {
    fn default() -> Self {
        let empty = Step { caller: PathId::EMPTY, frame: 0, recent: NO_CALLEE };
        Self { steps: vec![empty], forks: HashTable::new(), hasher: RandomState::default() }
    }
}

impl Paths {
    #[inline]
    pub fn extend(&mut self, caller: PathId, frame: u32) -> PathId {
        let (recent, new) = (self.steps[caller.index()].recent, PathId(self.steps.len() as u32));
        if recent.0 == frame {
            return recent.1;
        }
        let mut path = new;
        if recent != NO_CALLEE {
            path = self.fork(caller, frame, new);
            if path == new {
                self.fork(caller, recent.0, recent.1);
            }
        }
        self.steps[caller.index()].recent = (frame, path);
        if path == new {
            self.steps.push(Step { caller, frame, recent: NO_CALLEE });
        }
        path
    }

    /// The known callee, or else `path`, which is known from now on.
    #[inline]
    fn fork(&mut self, caller: PathId, frame: u32, path: PathId) -> PathId {
        let hash = |caller: PathId, frame| self.hasher.hash_one(u64::from(caller.0) << 32 | u64::from(frame));
        let is_same = |fork: &(PathId, u32, PathId)| (fork.0, fork.1) == (caller, frame);
        let entry = self.forks.entry(hash(caller, frame), is_same, |fork| hash(fork.0, fork.1));
        entry.or_insert((caller, frame, path)).get().2
    }

    /// With the empty path.
    pub fn count(&self) -> usize {
        self.steps.len()
    }

    /// Without the empty path, and each after its caller.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = PathId> + use<> {
        (1..self.steps.len() as u32).map(PathId)
    }

    #[inline]
    pub fn caller(&self, path: PathId) -> PathId {
        self.steps[path.index()].caller
    }

    #[inline]
    pub fn frame(&self, path: PathId) -> u32 {
        self.steps[path.index()].frame
    }

    /// The path, its caller's, and so on out.
    #[inline]
    pub fn outward(&self, path: PathId) -> impl Iterator<Item = PathId> {
        std::iter::successors(Some(path), |&path| Some(self.caller(path)))
            .take_while(|&path| path != PathId::EMPTY)
    }

    /// From each path's own amount, its amount together with all that it calls.
    pub fn totals<T: AddAssign + Copy>(&self, mut amounts: Vec<T>) -> Vec<T> {
        for path in self.ids().rev() {
            let amount = amounts[path.index()];
            amounts[self.caller(path).index()] += amount;
        }
        amounts
    }

    /// Each path with its length, followed by those that it calls. The empty one is first.
    pub fn depth_first(&self) -> Vec<(PathId, u32)> {
        // A path's entry is its size until it is placed. Then it is the place of its next callee.
        let mut next: Vec<_> =
            self.totals(vec![1u32; self.count()]).into_iter().map(|size| (size, 0)).collect();
        let mut order = vec![(PathId::EMPTY, 0); self.count()];
        next[0] = (1, 0);
        for path in self.ids() {
            let (size, caller) = (next[path.index()].0, &mut next[self.caller(path).index()]);
            let (place, length) = (caller.0, caller.1 + 1);
            caller.0 += size;
            next[path.index()] = (place + 1, length);
            order[place as usize] = (path, length);
        }
        order
    }

    /// Adds the paths of `other`, and gives their ids here. Where `frame_of` has none, a step is left out.
    pub fn graft(&mut self, other: &Self, mut frame_of: impl FnMut(PathId) -> Option<u32>) -> Vec<PathId> {
        let mut ids = vec![PathId::EMPTY];
        for path in other.ids() {
            let caller = ids[other.caller(path).index()];
            ids.push(frame_of(path).map_or(caller, |frame| self.extend(caller, frame)));
        }
        ids
    }
}

#[test]
fn equal_stacks_get_one_number_and_are_listed_under_their_callers() {
    let mut paths = Paths::default();
    let stacks: [&[u32]; 6] = [&[1, 2], &[3], &[1, 4], &[1, 2], &[1, 5], &[1, 4]];
    let ids = stacks.map(|stack| stack.iter().fold(PathId::EMPTY, |path, &frame| paths.extend(path, frame)));
    assert_eq!((ids[0], ids[2]), (ids[3], ids[5]));
    let listed = paths.depth_first().into_iter().skip(1).map(|(path, length)| (paths.frame(path), length));
    assert_eq!(listed.collect::<Vec<_>>(), [(1, 1), (2, 2), (4, 2), (5, 2), (3, 1)]);
}
