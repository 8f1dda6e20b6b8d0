//! The tree of all calls, from the threads down. Tables, call graphs and flame graphs are read off it.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use indexmap::IndexSet;

use super::{Group, StackId, StackList, Weight};
use crate::symbols::{Frame, Names, SiteId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Label {
    /// The children of the root.
    Group(Group),
    /// Stands for the callers that a cut stack lacks.
    Cut,
    Frame(Frame),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeId(pub(super) u32);

/// The samples of one group that have one stack.
#[derive(Clone, Copy)]
pub struct WeighedStack<'a> {
    pub group: Group,
    /// Leaf first.
    pub sites: &'a [SiteId],
    pub is_cut: bool,
    pub weight: Weight,
}

impl<'a> WeighedStack<'a> {
    pub fn new((group, stack, weight): (Group, StackId, Weight), stacks: &'a StackList) -> Self {
        Self { group, sites: stacks.get(stack), is_cut: stacks.end(stack).is_cut(), weight }
    }
}

#[derive(Clone, Copy)]
struct Node {
    parent: u32,
    label: u32,
    /// Zero where there is none, since the root is nobody's child.
    first_child: u32,
    next_sibling: u32,
    total: Weight,
}

pub struct CallTree {
    labels: IndexSet<Label, RandomState>,
    /// Each comes after its parent.
    nodes: Vec<Node>,
}

struct Builder<'a> {
    tree: CallTree,
    names: &'a Names,
    /// Nodes by their parent and label.
    edges: HashTable<u32>,
    hasher: RandomState,
    /// The label of each frame of `names`.
    frame_labels: Vec<u32>,
}

impl CallTree {
    pub const ROOT: NodeId = NodeId(0);

    /// `relabel` says which frames are one node.
    pub fn new(
        samples: impl Iterator<Item = (Group, StackId, Weight)>,
        stacks: &StackList,
        names: &Names,
        marks_cuts: bool,
        relabel: impl FnMut(Frame) -> Frame,
    ) -> Self {
        Self::of_stacks(samples.map(|sample| WeighedStack::new(sample, stacks)), names, marks_cuts, relabel)
    }

    pub fn of_stacks<'a>(
        stacks: impl Iterator<Item = WeighedStack<'a>>,
        names: &Names,
        marks_cuts: bool,
        mut relabel: impl FnMut(Frame) -> Frame,
    ) -> Self {
        let root = Node { parent: 0, label: 0, first_child: 0, next_sibling: 0, total: Weight::default() };
        let mut tree = Self { labels: IndexSet::from_iter([Label::Cut]), nodes: vec![root] };
        let frame_labels =
            names.all_frames().iter().map(|&frame| tree.intern(Label::Frame(relabel(frame)))).collect();
        let mut builder =
            Builder { tree, names, edges: HashTable::new(), hasher: RandomState::default(), frame_labels };
        // The last stack from its outermost site, with each site's node. Most of the next is the same.
        let (mut path, mut last_top) = (Vec::<(SiteId, u32)>::new(), 0);
        for WeighedStack { group, sites, is_cut, weight } in stacks {
            let group = builder.tree.intern(Label::Group(group));
            let mut top = builder.child(0, group);
            if marks_cuts && is_cut {
                top = builder.child(top, 0);
            }
            let sites = sites.iter().rev();
            let shared = sites.clone().zip(&path).take_while(|(site, (before, _))| *site == before).count();
            path.truncate(if std::mem::replace(&mut last_top, top) == top { shared } else { 0 });
            let mut node = path.last().map_or(top, |&(_, node)| node);
            for &site in sites.skip(path.len()) {
                node = builder.descend(node, site);
                path.push((site, node));
            }
            builder.tree.nodes[node as usize].total += weight;
        }
        let mut tree = builder.tree;
        for index in (1..tree.nodes.len()).rev() {
            let Node { parent, total, .. } = tree.nodes[index];
            tree.nodes[parent as usize].total += total;
        }
        tree
    }

    fn intern(&mut self, label: Label) -> u32 {
        self.labels.insert_full(label).0 as u32
    }

    pub fn labels(&self) -> impl Iterator<Item = Label> {
        self.labels.iter().copied()
    }

    /// The position of the node's label in [`Self::labels`].
    #[inline]
    pub fn label_index(&self, node: NodeId) -> usize {
        self.nodes[node.0 as usize].label as usize
    }

    #[inline]
    pub fn label(&self, node: NodeId) -> Label {
        self.labels[self.label_index(node)]
    }

    #[inline]
    pub fn parent(&self, node: NodeId) -> NodeId {
        NodeId(self.nodes[node.0 as usize].parent)
    }

    #[inline]
    pub fn children(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        let some = |index: u32| (index != 0).then_some(NodeId(index));
        std::iter::successors(some(self.nodes[node.0 as usize].first_child), move |child| {
            some(self.nodes[child.0 as usize].next_sibling)
        })
    }

    /// With the calls that it makes.
    #[inline]
    pub fn total(&self, node: NodeId) -> Weight {
        self.nodes[node.0 as usize].total
    }

    /// Of the stacks that end here.
    #[inline]
    pub fn own(&self, node: NodeId) -> Weight {
        self.children(node).fold(self.total(node), |rest, child| rest - self.total(child))
    }

    /// Visits `top` and all below it, with their depth from it. `visit` says whether to go deeper.
    pub fn walk(&self, top: NodeId, mut visit: impl FnMut(NodeId, usize) -> bool) {
        let mut waiting = vec![(top, 0)];
        while let Some((node, depth)) = waiting.pop() {
            if visit(node, depth) {
                waiting.extend(self.children(node).map(|child| (child, depth + 1)));
            }
        }
    }
}

impl Builder<'_> {
    #[inline]
    fn descend(&mut self, node: u32, site: SiteId) -> u32 {
        self.names
            .frame_range(site)
            .rev()
            .fold(node, |node, frame| self.child(node, self.frame_labels[frame]))
    }

    #[inline]
    fn child(&mut self, parent: u32, label: u32) -> u32 {
        let nodes = &mut self.tree.nodes;
        // Most nodes have one child, so that one needs no entry in the table.
        let first = nodes[parent as usize].first_child;
        if first != 0 && nodes[first as usize].label == label {
            return first;
        }
        let new = nodes.len() as u32;
        let mut next_sibling = 0;
        if first == 0 {
            nodes[parent as usize].first_child = new;
        } else {
            let key = |index: &u32| (nodes[*index as usize].parent, nodes[*index as usize].label);
            let entry = self.edges.entry(
                self.hasher.hash_one((parent, label)),
                |index| key(index) == (parent, label),
                |index| self.hasher.hash_one(key(index)),
            );
            let found = *entry.or_insert(new).get();
            if found != new {
                return found;
            }
            next_sibling = std::mem::replace(&mut nodes[first as usize].next_sibling, new);
        }
        nodes.push(Node { parent, label, first_child: 0, next_sibling, total: Weight::default() });
        new
    }
}
