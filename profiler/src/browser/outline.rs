//! A list whose lines unfold into their callers or callees.
//!
//! A line is unfolded only when it comes into view, so even "unfold all" costs one screen's worth. What
//! the user has unfolded is kept by a hash of each line's path, which outlives the samples of a live view.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::Data;
use super::keys::Key;
use super::paint::Cursor;
use crate::analysis::{Fan, Label, Order, Spoke, Weight};
use crate::symbols::FunctionId;
use crate::view::call_graph::{Layout, Value};

/// "Unfold all" stops at branches with a smaller percentage, unless `-g` has a threshold.
const WORTH_UNFOLDING: f64 = 0.5;

pub enum Item {
    /// An index into the event's rows.
    Row(usize),
    Branch(Box<Branch>),
}

pub struct Branch {
    spoke: Spoke,
    parent: Weight,
    /// It has all the samples of its parent, so the two are drawn as one chain.
    is_only: bool,
}

pub struct Line {
    pub item: Item,
    path: u64,
    depth: u32,
    indent: u32,
    is_open: bool,
}

/// Gives the callers or callees of a row, and its weight.
pub type RowFan<'a> = &'a dyn Fn(usize) -> Option<(Fan, Weight)>;

#[derive(Default)]
pub struct Outline {
    pub lines: Vec<Line>,
    pub cursor: Cursor,
    pub shows_files: bool,
    /// By path: whether the user wants it open.
    chosen: HashMap<u64, bool>,
    /// Everything is to be open, or everything under the rows with these paths.
    opens_all: bool,
    opened_rows: Vec<u64>,
}

fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

impl Line {
    /// `identity` stays the same when the samples change.
    pub fn of_row(index: usize, identity: impl Hash) -> Self {
        Self { item: Item::Row(index), path: hash(identity), depth: 0, indent: 0, is_open: false }
    }

    /// The next step of `fan`, whose samples weigh `weight`, under `parent` if there is one.
    pub fn of_fan(fan: &Fan, weight: Weight, parent: Option<&Line>, data: &Data) -> Vec<Self> {
        let (style, whole) = (data.report.call_graph, data.whole());
        let base = if style.layout == Layout::Fractal { weight } else { whole };
        let spokes = fan.spread(&data.event().tree, style.by_line).into_iter();
        let shown =
            spokes.take_while(|spoke| spoke.weight.percent_of(base) >= style.threshold.unwrap_or(0.0));
        let line = |spoke: Spoke| {
            let is_only = spoke.weight == weight && parent.is_some();
            let follows_chain =
                is_only && parent.is_some_and(|parent| matches!(parent.item, Item::Branch(_)));
            Self {
                path: hash((parent.map(|parent| parent.path), spoke.label)),
                depth: parent.map_or(0, |parent| parent.depth + 1),
                indent: parent.map_or(0, |parent| parent.indent + u32::from(!follows_chain)),
                is_open: false,
                item: Item::Branch(Box::new(Branch { spoke, parent: weight, is_only })),
            }
        };
        shown.take(style.limit).map(line).collect()
    }

    pub fn marker(&self, can_open: bool) -> char {
        match (can_open, self.is_open) {
            (false, _) => ' ',
            (_, true) => '-',
            (_, false) => '+',
        }
    }

    pub fn function(&self, data: &Data) -> Option<FunctionId> {
        match &self.item {
            Item::Row(row) => Some(data.event().rows[*row].frame.function),
            Item::Branch(branch) => match branch.spoke.label {
                Label::Frame(frame) => Some(frame.function),
                _ => None,
            },
        }
    }
}

impl Outline {
    /// Starts anew from these lines, with the same ones unfolded and chosen as far as they are there.
    pub fn replace(&mut self, lines: Vec<Line>, data: &Data, row_fan: RowFan) {
        // At the very top, the cursor stays there while the rows change places.
        let chosen =
            self.lines.get(self.cursor.index).filter(|_| self.cursor.index > 0).map(|line| line.path);
        let was_open: hashbrown::HashSet<u64> =
            self.lines.iter().filter(|line| line.is_open).map(|line| line.path).collect();
        let above = self.cursor.index.saturating_sub(self.cursor.top);
        self.lines = lines;
        let mut index = 0;
        while index < self.lines.len() && !was_open.is_empty() {
            if was_open.contains(&self.lines[index].path) {
                self.open(index, data, row_fan);
            }
            index += 1;
        }
        self.cursor.index =
            chosen.and_then(|path| self.lines.iter().position(|line| line.path == path)).unwrap_or(0);
        self.cursor.top = self.cursor.index.saturating_sub(above);
    }

    pub fn selected(&self) -> Option<&Line> {
        self.lines.get(self.cursor.index)
    }

    /// The line at the top level that this one hangs under.
    pub fn root_of(&self, index: usize) -> Option<usize> {
        self.lines.get(..=index)?.iter().rposition(|line| line.depth == 0)
    }

    /// Unfolds what should be unfolded on a screen of this height.
    pub fn prepare(&mut self, height: u16, data: &Data, row_fan: RowFan) {
        let top = self.cursor.window(height, self.lines.len()).start;
        self.unfold_wanted(top..top + usize::from(height), data, row_fan);
    }

    pub fn unfold_wanted(&mut self, indexes: std::ops::Range<usize>, data: &Data, row_fan: RowFan) {
        let (whole, threshold) = (data.whole(), data.report.call_graph.threshold.unwrap_or(WORTH_UNFOLDING));
        for index in indexes {
            let Some(line) = self.lines.get(index) else { break };
            let opens_all = || {
                self.opens_all
                    || self
                        .root_of(index)
                        .is_some_and(|root| self.opened_rows.contains(&self.lines[root].path))
            };
            let by_default = || match &line.item {
                Item::Row(row) => {
                    data.event().rows[*row].with_children.percent_of(whole) >= threshold && opens_all()
                }
                Item::Branch(branch) => {
                    branch.is_only || (branch.spoke.weight.percent_of(whole) >= threshold && opens_all())
                }
            };
            if !line.is_open && self.chosen.get(&line.path).copied().unwrap_or_else(by_default) {
                self.open(index, data, row_fan);
            }
        }
    }

    fn open(&mut self, index: usize, data: &Data, row_fan: RowFan) {
        let line = &self.lines[index];
        let below = match &line.item {
            Item::Row(row) => row_fan(*row)
                .map(|(fan, weight)| Line::of_fan(&fan, weight, Some(line), data))
                .unwrap_or_default(),
            Item::Branch(branch) => Line::of_fan(&branch.spoke.fan, branch.spoke.weight, Some(line), data),
        };
        if self.cursor.index > index {
            self.cursor.index += below.len();
        }
        self.lines[index].is_open = true;
        self.lines.splice(index + 1..index + 1, below);
    }

    /// Folds the chosen line, and gives its path.
    fn close(&mut self) -> u64 {
        let index = self.cursor.index;
        let below =
            self.lines[index + 1..].iter().take_while(|line| line.depth > self.lines[index].depth).count();
        self.lines.drain(index + 1..index + 1 + below);
        self.lines[index].is_open = false;
        self.lines[index].path
    }

    /// Folds everything, and then has everything unfold or not.
    pub fn reset(&mut self, opens_all: bool) {
        let root = self.root_of(self.cursor.index).unwrap_or(0);
        self.cursor.index = self.lines[..root].iter().filter(|line| line.depth == 0).count();
        self.lines.retain(|line| line.depth == 0);
        self.lines.iter_mut().for_each(|line| line.is_open = false);
        (self.chosen, self.opened_rows, self.opens_all) = (HashMap::new(), Vec::new(), opens_all);
    }

    /// Says whether it is a key that moves or folds.
    pub fn press(&mut self, key: Key) -> bool {
        let Some(&Line { path, depth, is_open, .. }) = self.selected() else { return false };
        match key {
            Key::Char('+' | '-') | Key::Left if is_open => {
                self.close();
                self.chosen.insert(path, false);
            }
            Key::Char('+') | Key::Right => drop(self.chosen.insert(path, true)),
            Key::Left if depth > 0 => {
                self.cursor.index =
                    self.lines[..self.cursor.index].iter().rposition(|line| line.depth < depth).unwrap_or(0)
            }
            Key::Char('e') => {
                self.cursor.index = self.root_of(self.cursor.index).unwrap_or(0);
                let opens = !self.lines[self.cursor.index].is_open;
                let path = self.close();
                self.chosen.insert(path, opens);
                self.opened_rows.retain(|&row| row != path);
                self.opened_rows.extend(opens.then_some(path));
            }
            Key::Char('E' | 'C') => self.reset(key == Key::Char('E')),
            Key::Char('V') => self.shows_files ^= true,
            _ => return self.cursor.press(key, self.lines.len()),
        }
        true
    }

    /// A branch as text, and its percentage of `whole`.
    pub fn branch_text(&self, line: &Line, branch: &Branch, whole: Weight, data: &Data) -> (String, f64) {
        let (style, Spoke { label, weight, fan }) = (data.report.call_graph, &branch.spoke);
        let value = match style.value {
            Value::Percent if style.layout == Layout::Fractal => {
                format!("{:6.2}%", weight.percent_of(branch.parent))
            }
            Value::Percent => format!("{:6.2}%", weight.percent_of(whole)),
            Value::Period => weight.period.to_string(),
            Value::Count => weight.samples.to_string(),
        };
        let file = line
            .function(data)
            .filter(|_| self.shows_files)
            .map(|function| format!(" in {}", data.file_of(data.names().function(function))));
        let text = format!(
            "{:indent$}{} {value} {} {}{}",
            "",
            line.marker(fan.goes_on(&data.event().tree)),
            if fan.order == Order::Caller { '→' } else { '←' },
            data.name_of(*label),
            file.unwrap_or_default(),
            indent = 2 * line.indent as usize
        );
        (text, weight.percent_of(whole))
    }
}
