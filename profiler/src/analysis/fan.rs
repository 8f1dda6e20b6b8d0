//! The callers or callees of some calls, one step at a time: a browser pays only for what is unfolded.

use hashbrown::HashMap;

use super::{CallTree, Label, NodeId, Order, Row, Weight};
use crate::symbols::{Frame, Names, Naming};

/// Nodes of a call tree that are shown as one, and the way to go on from them.
pub struct Fan {
    /// As in a call graph: with callers first, the next step is to the callees.
    pub order: Order,
    nodes: Vec<(NodeId, Weight)>,
}

pub struct Spoke {
    pub label: Label,
    pub weight: Weight,
    pub fan: Fan,
}

impl Fan {
    /// Leads to the threads.
    pub fn of_root() -> Self {
        Self { order: Order::Caller, nodes: vec![(CallTree::ROOT, Weight::default())] }
    }

    /// All samples of the rows. A recursive function counts at its outermost call.
    pub fn of_calls<'a>(tree: &CallTree, rows: impl IntoIterator<Item = &'a Row>, order: Order) -> Self {
        let outermost = rows.into_iter().flat_map(|row| &row.calls).filter(|(_, above)| above.is_none());
        Self { order, nodes: outermost.map(|&(node, _)| (node, tree.total(node))).collect() }
    }

    /// Leads to the callers of the row's own samples.
    pub fn of_own_samples(tree: &CallTree, names: &Names, row: &Row) -> Self {
        let is_inlined = |node: &NodeId| matches!(tree.label(*node), Label::Frame(frame) if names.function(frame.function).naming == Naming::Inlined);
        let holder = |leaf| {
            std::iter::successors(Some(leaf), |&node| Some(tree.parent(node))).find(|node| !is_inlined(node))
        };
        let nodes = row.leaves.iter().filter_map(|&leaf| Some((holder(leaf)?, tree.own(leaf))));
        Self { order: Order::Callee, nodes: nodes.collect() }
    }

    pub fn goes_on(&self, tree: &CallTree) -> bool {
        self.nodes.iter().any(|&(node, _)| match self.order {
            Order::Caller => tree.children(node).next().is_some(),
            Order::Callee => caller_of(tree, node).is_some(),
        })
    }

    /// The next step, heaviest first. Unless `by_line`, the lines of a function are one spoke.
    pub fn spread(&self, tree: &CallTree, by_line: bool) -> Vec<Spoke> {
        // On its own, this loop lets the CPU wait for many nodes at once.
        let with_label = |node, weight| (tree.label_index(node), node, weight);
        let next: Vec<_> = match self.order {
            Order::Caller => {
                let callees = self.nodes.iter().flat_map(|&(node, _)| tree.children(node));
                callees.map(|callee| with_label(callee, tree.total(callee))).collect()
            }
            Order::Callee => {
                self.nodes.iter().map(|&(node, weight)| with_label(tree.parent(node), weight)).collect()
            }
        };
        let (mut spokes, mut by_index, mut by_label) = (Vec::new(), HashMap::new(), HashMap::new());
        for (index, node, weight) in next {
            let spoke = *by_index.entry(index).or_insert_with(|| {
                let label = match tree.label(node) {
                    Label::Frame(frame) if !by_line => Label::Frame(Frame { line: None, ..frame }),
                    label => label,
                };
                *by_label.entry(label).or_insert_with(|| {
                    let fan = Self { order: self.order, nodes: Vec::new() };
                    spokes.push(Spoke { label, weight: Weight::default(), fan });
                    spokes.len() - 1
                })
            });
            spokes[spoke].weight += weight;
            spokes[spoke].fan.nodes.push((node, weight));
        }
        spokes.retain(|spoke| self.order == Order::Caller || !matches!(spoke.label, Label::Group(_)));
        spokes.sort_by_key(|spoke| std::cmp::Reverse(spoke.weight));
        spokes
    }
}

fn caller_of(tree: &CallTree, node: NodeId) -> Option<NodeId> {
    Some(tree.parent(node)).filter(|&parent| !matches!(tree.label(parent), Label::Group(_)))
}
