//! The call graph under one row of the table.
//!
//! As in perf, the row's own samples show their whole stacks, and the samples of its callees the part
//! from the row on. Each is a set of cursors into the call tree. Cursors with the same frame are merged
//! and advanced together, and only while they weigh enough to be shown: the cost follows the size of
//! the output, not the number of stacks.

use super::{CallTree, Label, NodeId, Row, Weight};
use crate::symbols::Frame;

/// Which end of a stack comes first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Caller,
    Callee,
}

#[derive(Clone, Copy)]
pub struct BranchOptions {
    pub order: Order,
    /// Lighter branches are left out: in percent of `whole` or, without one, of their parent.
    pub threshold: f64,
    pub whole: Option<Weight>,
    /// Whether different lines of a function are different frames.
    pub by_line: bool,
}

/// A run of frames that all its stacks share.
pub struct Branch {
    pub frames: Vec<Frame>,
    pub weight: Weight,
    /// Of the stacks that end with it.
    pub own: Weight,
    /// Heaviest first.
    pub children: Vec<Branch>,
}

#[derive(Clone, Copy)]
enum Path {
    Up,
    /// Down along the row's own samples, or along all others.
    DownOwn,
    DownOthers,
}

#[derive(Clone, Copy)]
struct Cursor {
    /// Cursors with the same key merge.
    key: u32,
    node: NodeId,
    path: Path,
    weight: Weight,
}

pub struct Branches<'a> {
    tree: &'a CallTree,
    options: BranchOptions,
    /// By label: the first one that shows as the same frame.
    keys: Vec<u32>,
}

/// The search for one row's branches.
struct Search<'a> {
    tree: &'a CallTree,
    options: BranchOptions,
    keys: &'a [u32],
    /// By node: how much of it is the row's own samples.
    own: hashbrown::HashMap<u32, Weight>,
}

impl<'a> Branches<'a> {
    pub fn new(tree: &'a CallTree, options: BranchOptions) -> Self {
        let mut first = hashbrown::HashMap::new();
        let keys = tree.labels().zip(0..).map(|(label, index)| match label {
            Label::Frame(frame) if !options.by_line => *first.entry(frame.function).or_insert(index),
            _ => index,
        });
        Self { tree, options, keys: keys.collect() }
    }

    pub fn of(&self, row: &Row) -> Vec<Branch> {
        if self
            .options
            .whole
            .is_some_and(|whole| row.with_children.percent_of(whole) < self.options.threshold)
        {
            return Vec::new();
        }
        Search { tree: self.tree, options: self.options, keys: &self.keys, own: Default::default() }.run(row)
    }
}

impl Search<'_> {
    fn run(mut self, row: &Row) -> Vec<Branch> {
        let tree = self.tree;
        self.weigh_own_samples(row);
        let mut cursors = Vec::new();
        match self.options.order {
            Order::Caller => {
                for top in tree.children(CallTree::ROOT).filter(|top| self.own.contains_key(&top.0)) {
                    self.advance(self.cursor(top, Path::DownOwn), &mut cursors);
                }
                let outermost = row.calls.iter().filter(|(_, above)| above.is_none());
                cursors.extend(outermost.map(|&(node, _)| self.cursor(node, Path::DownOthers)));
            }
            Order::Callee => {
                // A recursive function counts each stack at its innermost call.
                cursors.extend(
                    row.calls
                        .iter()
                        .map(|&(node, _)| Cursor { path: Path::Up, ..self.cursor(node, Path::DownOthers) }),
                );
                for &(node, above) in &row.calls {
                    if let Some(above) = above {
                        cursors[above as usize].weight =
                            cursors[above as usize].weight - self.cursor(node, Path::DownOthers).weight;
                    }
                }
                cursors.extend(
                    row.leaves
                        .iter()
                        .map(|&leaf| Cursor { weight: tree.own(leaf), ..self.cursor(leaf, Path::Up) }),
                );
            }
        }
        cursors.retain(|cursor| cursor.weight.samples > 0);
        self.merge(cursors, row.with_children)
    }

    /// Sums the row's own samples up the tree. Deeper nodes have higher numbers, so each is visited once.
    fn weigh_own_samples(&mut self, row: &Row) {
        if self.options.order == Order::Callee && row.calls.is_empty() {
            return;
        }
        self.own.extend(row.leaves.iter().map(|&leaf| (leaf.0, self.tree.own(leaf))));
        let mut waiting: std::collections::BinaryHeap<u32> = row.leaves.iter().map(|leaf| leaf.0).collect();
        while let Some(node @ 1..) = waiting.pop() {
            let (parent, weight) = (self.tree.parent(NodeId(node)).0, self.own[&node]);
            *self.own.entry(parent).or_insert_with(|| {
                waiting.push(parent);
                Weight::default()
            }) += weight;
        }
    }

    #[inline]
    fn cursor(&self, node: NodeId, path: Path) -> Cursor {
        let own = || self.own.get(&node.0).copied().unwrap_or_default();
        let weight = match path {
            Path::Up => Weight::default(),
            Path::DownOwn => own(),
            Path::DownOthers => self.tree.total(node) - own(),
        };
        Cursor { key: self.keys[self.tree.label_index(node)], node, path, weight }
    }

    #[inline]
    fn advance(&self, cursor: Cursor, next: &mut Vec<Cursor>) {
        if let Path::Up = cursor.path {
            let parent = self.tree.parent(cursor.node);
            if matches!(self.tree.label(parent), Label::Frame(_)) {
                next.push(Cursor { weight: cursor.weight, ..self.cursor(parent, Path::Up) });
            }
        } else {
            let children = self.tree.children(cursor.node).map(|child| self.cursor(child, cursor.path));
            next.extend(children.filter(|child| child.weight.samples > 0));
        }
    }

    fn merge(&self, mut cursors: Vec<Cursor>, parent: Weight) -> Vec<Branch> {
        cursors.sort_unstable_by_key(|cursor| cursor.key);
        let groups = cursors.chunk_by(|a, b| a.key == b.key).map(|group| (group, sum(group)));
        let is_shown = |weight: Weight| {
            weight.percent_of(self.options.whole.unwrap_or(parent)) >= self.options.threshold
        };
        let mut branches: Vec<_> = groups
            .filter(|&(_, weight)| is_shown(weight))
            .map(|(group, weight)| self.follow(group, weight))
            .collect();
        branches.sort_by_key(|branch| std::cmp::Reverse(branch.weight));
        branches
    }

    fn follow(&self, start: &[Cursor], weight: Weight) -> Branch {
        let (mut frames, mut cursors, mut next) = (Vec::new(), start.to_vec(), Vec::new());
        loop {
            if let Label::Frame(frame) = self.tree.label(cursors[0].node) {
                frames.push(frame);
            }
            next.clear();
            cursors.iter().for_each(|&cursor| self.advance(cursor, &mut next));
            let onward = sum(&next);
            if onward != weight || next.iter().any(|cursor| cursor.key != next[0].key) {
                return Branch { frames, weight, own: weight - onward, children: self.merge(next, onward) };
            }
            std::mem::swap(&mut cursors, &mut next);
        }
    }
}

fn sum(cursors: &[Cursor]) -> Weight {
    let mut total = Weight::default();
    cursors.iter().for_each(|cursor| total += cursor.weight);
    total
}
