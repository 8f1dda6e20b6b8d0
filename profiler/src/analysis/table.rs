//! perf's table: a row for each distinct value of the chosen columns.

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use super::{CallTree, Group, Grouping, Label, NodeId, Selection, Weight};
use crate::machine::Machine;
use crate::symbols::{Frame, FunctionId, Line, Names, Naming};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    Comm,
    Pid,
    Tid,
    Cpu,
    File,
    Function,
    Line,
}

pub struct TableOptions<'a> {
    pub columns: &'a [Column],
    /// Whether a row also gets the samples of what it calls.
    pub children: bool,
    pub selection: &'a Selection,
}

impl Column {
    pub fn title(self) -> &'static str {
        match self {
            Self::Comm => "Command",
            Self::Pid => "    Pid:Command",
            Self::Tid => "    Tid:Command",
            Self::Cpu => "CPU",
            Self::File => "Shared Object",
            Self::Function => "Symbol",
            Self::Line => "Source:Line",
        }
    }

    pub fn grouping(columns: &[Self]) -> Grouping {
        let has = |column| columns.contains(&column);
        Grouping { comm: has(Self::Comm), pid: has(Self::Pid), tid: has(Self::Tid), cpu: has(Self::Cpu) }
    }
}

pub struct Row {
    /// Those of its first sample. Only the chosen columns are the same for the others.
    pub group: Group,
    pub frame: Frame,
    pub own: Weight,
    pub with_children: Weight,
    /// Where its own samples end.
    pub(super) leaves: Vec<NodeId>,
    /// Each node of this row, and the index of the nearest one above it.
    pub(super) calls: Vec<(NodeId, Option<u32>)>,
}

pub struct Table {
    /// Heaviest first.
    pub rows: Vec<Row>,
}

/// The columns of a row that come from a frame.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    file: Option<usize>,
    function: Option<FunctionId>,
    line: Option<Line>,
}

struct Builder<'a> {
    options: &'a TableOptions<'a>,
    names: &'a Names,
    machine: &'a Machine,
    /// Files with the same short name share a row.
    files: IndexSet<&'a str, RandomState>,
    rows: IndexMap<(Group, Place), Row, RandomState>,
}

impl Table {
    pub fn new(tree: &CallTree, names: &Names, machine: &Machine, options: &TableOptions) -> Self {
        let mut builder =
            Builder { options, names, machine, files: IndexSet::default(), rows: IndexMap::default() };
        // By label: the group for which its row was last looked up, and that row.
        let mut known = vec![(CallTree::ROOT, None); tree.labels().count()];
        // By row: the index in its `calls` of the innermost one on the path.
        let mut innermost = Vec::<Option<u32>>::new();
        // For each node on the path: its row, and what `innermost` was before it.
        let mut path = Vec::<Option<(usize, Option<u32>)>>::new();
        for top in tree.children(CallTree::ROOT) {
            let Label::Group(group) = tree.label(top) else { continue };
            if group.comm.is_some_and(|comm| !options.selection.has_comm(comm, machine)) {
                continue;
            }
            tree.walk(top, |node, depth| {
                path.drain(depth..).rev().flatten().for_each(|(row, before)| innermost[row] = before);
                let Label::Frame(frame) = tree.label(node) else {
                    path.push(None);
                    return true;
                };
                let (known_for, row) = &mut known[tree.label_index(node)];
                if std::mem::replace(known_for, top) != top {
                    *row = builder.row(group, frame);
                }
                let row = *row;
                innermost.resize(builder.rows.len(), None);
                path.push(row.filter(|_| options.children).map(|index| {
                    let (row, above) = (&mut builder.rows[index], innermost[index]);
                    if above.is_none() {
                        row.with_children += tree.total(node);
                    }
                    innermost[index] = Some(row.calls.len() as u32);
                    row.calls.push((node, above));
                    (index, above)
                }));
                let own = tree.own(node);
                if own.samples > 0 {
                    let holder = holder_of(tree, node, names);
                    let row = if holder == frame {
                        row
                    } else {
                        builder.row(group, Frame { line: frame.line, ..holder })
                    };
                    if let Some(index) = row {
                        let row = &mut builder.rows[index];
                        row.own += own;
                        row.leaves.push(node);
                        if innermost.get(index).is_none_or(Option::is_none) {
                            row.with_children += own;
                        }
                    }
                }
                true
            });
        }
        let mut rows: Vec<Row> =
            builder.rows.into_values().filter(|row| row.with_children.samples > 0).collect();
        // Of a caller and its only callee, the caller comes first.
        rows.sort_by_key(|row| (std::cmp::Reverse(row.with_children.period), row.own.period));
        Self { rows }
    }
}

/// A sample's own weight goes to the function that holds its instruction, not to one inlined there.
fn holder_of(tree: &CallTree, leaf: NodeId, names: &Names) -> Frame {
    let frames = std::iter::successors(Some(leaf), |&node| Some(tree.parent(node))).map_while(|node| {
        match tree.label(node) {
            Label::Frame(frame) => Some(frame),
            _ => None,
        }
    });
    frames
        .into_iter()
        .find(|frame| names.function(frame.function).naming != Naming::Inlined)
        .expect("each site ends in a function")
}

impl Builder<'_> {
    /// `None` if the selection leaves it out.
    fn row(&mut self, group: Group, frame: Frame) -> Option<usize> {
        let function = self.names.function(frame.function);
        self.options.selection.has_function(function, self.machine).then_some(())?;
        let has = |column| self.options.columns.contains(&column);
        let file = || {
            self.files
                .insert_full(function.image.map_or("", |image| self.machine.images[image].short_name()))
                .0
        };
        let place = Place {
            file: has(Column::File).then(file),
            // Code without lines goes by its function.
            function: (has(Column::Function) || (has(Column::Line) && frame.line.is_none()))
                .then_some(frame.function),
            line: frame.line.filter(|_| has(Column::Line)),
        };
        let entry = self.rows.entry((Column::grouping(self.options.columns).mask(group), place));
        let index = entry.index();
        let nothing = Weight::default();
        entry.or_insert(Row {
            group,
            frame,
            own: nothing,
            with_children: nothing,
            leaves: Vec::new(),
            calls: Vec::new(),
        });
        Some(index)
    }
}
