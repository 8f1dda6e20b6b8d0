//! What the screens show: each event's samples, and how far the user has zoomed into them.

use std::cell::OnceCell;

use rayon::prelude::*;

use crate::analysis::{
    CallTree, Column, Group, Grouping, Hit, Label, Profile, Row, Selection, Spot, Spots, Table, TableOptions,
    WeighedStack, Weight,
};
use crate::annotate;
use crate::machine::Machine;
use crate::perfdata::sys::PERF_SAMPLE_CALLCHAIN;
use crate::replay::{Item, Replay};
use crate::symbols::{Function, FunctionId, Names, Naming};
use crate::text::count;
use crate::view::call_graph::Style;
use crate::view::report::{Page, Report, ThreadNames, name_thread};
use crate::view::source_line;
use crate::view::table::duration;

/// The samples of one event, a group at a time.
pub struct Samples<'a> {
    pub name: String,
    pub has_stacks: bool,
    /// Whether the periods are nanoseconds, and all that is known.
    pub is_time: bool,
    pub stacks: Vec<WeighedStack<'a>>,
}

pub struct Event {
    pub name: String,
    pub has_stacks: bool,
    pub is_time: bool,
    pub tree: CallTree,
    pub rows: Vec<Row>,
    pub spots: Spots,
    /// A row for each function of each group, where `rows` are not that.
    functions: OnceCell<Vec<Row>>,
}

#[derive(Clone, Default)]
pub struct Zoom {
    pub thread: Option<Group>,
    pub file: Option<String>,
    /// Only the kernel's functions, or only the others.
    pub in_kernel: Option<bool>,
    pub search: String,
}

pub struct Data {
    pub replay: Replay,
    pub report: Report,
    pub annotation: annotate::Options,
    pub zoom: Zoom,
    /// Whether shares are of the thread that is zoomed into, and not of all samples.
    pub(super) is_relative: bool,
    /// What a live view is doing.
    pub(super) state: String,
    /// Never empty. Has an event without samples only if it has no other.
    events: Vec<Event>,
    current: usize,
    thread_names: ThreadNames,
}

/// The table that `prof report` shows without flags.
pub fn plain_report() -> Report {
    Report {
        columns: vec![Column::Comm, Column::File, Column::Function],
        selection: Selection::default(),
        children: None,
        call_graph: Style::default(),
        inlined: true,
        sample_counts: false,
        percent_limit: None,
        separator: None,
        quiet: false,
        periods: false,
        numbers: None,
        hides_unnamed: false,
        full_paths: false,
    }
}

impl Data {
    /// Without samples yet.
    pub fn new(replay: Replay, report: Report) -> Self {
        let mut data = Self {
            annotation: annotate::Options { hides_inlined: !report.inlined, ..Default::default() },
            replay,
            report,
            zoom: Zoom::default(),
            is_relative: false,
            state: String::new(),
            events: Vec::new(),
            current: 0,
            thread_names: ThreadNames::new(),
        };
        data.show(vec![data.samples_of(0, Vec::new())]);
        data
    }

    /// Reads the whole recording.
    pub fn read(replay: Replay, report: Report) -> Self {
        let mut data = Self::new(replay, report);
        let (mut profile, grouping) = (data.new_profile(), data.grouping());
        let stacks = data.replay.for_each_sample(|hit| {
            profile.add(hit);
            name_thread(&mut data.thread_names, grouping, &hit);
        });
        let weighed =
            |event| profile.stacks_of(event).map(|sample| WeighedStack::new(sample, &stacks)).collect();
        data.show((0..profile.totals.len()).map(|event| data.samples_of(event, weighed(event))).collect());
        data
    }

    pub(super) fn grouping(&self) -> Grouping {
        Grouping { comm: true, ..Column::grouping(&self.report.columns) }
    }

    pub(super) fn new_profile(&self) -> Profile {
        Profile::new(self.replay.metadata.events.len(), self.grouping())
    }

    /// Plays the next stretch into `take`. Gives the number of its records, or `None` at the end.
    pub(super) fn advance(&mut self, mut take: impl FnMut(Hit)) -> Option<usize> {
        let (grouping, mut records) = (self.grouping(), 0);
        let goes_on = self.replay.advance_with_records(|item, _, _| {
            records += 1;
            if let Some(Item::Sample(hit)) = item {
                name_thread(&mut self.thread_names, grouping, &hit);
                take(hit);
            }
        });
        goes_on.then_some(records)
    }

    pub(super) fn samples_of<'a>(&self, event: usize, stacks: Vec<WeighedStack<'a>>) -> Samples<'a> {
        let event = &self.replay.metadata.events[event];
        Samples {
            name: event.name.clone(),
            has_stacks: event.attr.samples(PERF_SAMPLE_CALLCHAIN),
            is_time: false,
            stacks,
        }
    }

    /// Replaces the events, and stays with the one of the same name.
    pub(super) fn show(&mut self, mut all: Vec<Samples>) {
        let (names, machine, report) = (&self.replay.symbolizer.names, &self.replay.machine, &self.report);
        if all.iter().any(|samples| !samples.stacks.is_empty()) {
            all.retain(|samples| !samples.stacks.is_empty());
        }
        let shown = self
            .events
            .drain(..)
            .nth(self.current)
            .filter(|event| event.total().samples > 0)
            .map(|event| event.name);
        self.events =
            all.into_par_iter().map(|samples| Event::new(samples, names, machine, report)).collect();
        self.current = self.events.iter().position(|event| Some(&event.name) == shown.as_ref()).unwrap_or(0);
    }

    pub fn has_samples(&self) -> bool {
        self.event().total().samples > 0
    }

    pub fn event(&self) -> &Event {
        &self.events[self.current]
    }

    pub fn event_count(&self) -> usize {
        self.events.len()
    }

    /// Goes round the events, forwards or backwards.
    pub fn switch_event(&mut self, step: isize) {
        self.current =
            (self.current.cast_signed() + step).rem_euclid(self.events.len().cast_signed()).cast_unsigned();
    }

    pub fn names(&self) -> &Names {
        &self.replay.symbolizer.names
    }

    pub(super) fn file_of(&self, function: &Function) -> &str {
        function.image.map_or("[unknown]", |image| self.replay.machine.images[image].short_name())
    }

    /// The part of a group that the table has columns for.
    pub(super) fn shown_part(&self, group: Group) -> Group {
        Column::grouping(&self.report.columns).mask(group)
    }

    pub(super) fn has_group(&self, group: Group) -> bool {
        self.zoom.thread.is_none_or(|thread| thread == self.shown_part(group))
            && group.comm.is_none_or(|comm| self.report.selection.has_comm(comm, &self.replay.machine))
    }

    /// What shares are of.
    pub(super) fn whole(&self) -> Weight {
        let (tree, mut sum) = (&self.event().tree, Weight::default());
        if !self.is_relative {
            return self.event().total();
        }
        let is_chosen = |&top: &_| matches!(tree.label(top), Label::Group(group) if self.has_group(group));
        tree.children(CallTree::ROOT).filter(is_chosen).for_each(|top| sum += tree.total(top));
        sum
    }

    /// Of the chosen threads.
    pub fn spots_of(&self, function: FunctionId) -> Vec<Spot> {
        self.event().spots.of(function).iter().filter(|spot| self.has_group(spot.group)).copied().collect()
    }

    /// Of the chosen threads.
    pub(super) fn rows_of(&self, function: FunctionId) -> Vec<&Row> {
        let (event, Report { columns, selection, .. }) = (self.event(), &self.report);
        let are_functions = columns.contains(&Column::Function) && !columns.contains(&Column::Line);
        let rows = if are_functions && selection.is_empty() {
            &event.rows
        } else {
            event.functions.get_or_init(|| {
                let columns = &[Column::Comm, Column::Pid, Column::Tid, Column::Cpu, Column::Function];
                let options = TableOptions { columns, children: true, selection: &Selection::default() };
                Table::new(&event.tree, self.names(), &self.replay.machine, &options).rows
            })
        };
        rows.iter().filter(|row| row.frame.function == function && self.has_group(row.group)).collect()
    }

    /// Makes the cells of the table.
    pub(super) fn page(&self, children: bool) -> Page<'_> {
        Page {
            report: &self.report,
            names: self.names(),
            machine: &self.replay.machine,
            thread_names: &self.thread_names,
            columns: self.report.columns.clone(),
            children,
            total: self.whole(),
        }
    }

    pub(super) fn name_of(&self, label: Label) -> String {
        match label {
            Label::Cut => "[cut]".to_owned(),
            Label::Group(Group { comm, pid, tid, cpu }) => {
                let name = comm.map(|comm| self.replay.machine.comm_name(comm).to_owned());
                let ids = [("pid", pid), ("tid", tid), ("CPU", cpu)].into_iter();
                let ids = ids.filter_map(|(kind, id)| Some(format!("{kind} {}", id?.cast_signed())));
                name.into_iter().chain(ids).collect::<Vec<_>>().join(" ")
            }
            Label::Frame(frame) => {
                let function = self.names().function(frame.function);
                let line = frame.line.map(|line| format!(" {}", source_line(self.names(), line, false)));
                let suffix = if function.naming == Naming::Inlined { " (inlined)" } else { "" };
                format!("{}{}{suffix}", function.name, line.unwrap_or_default())
            }
        }
    }

    /// The event and the zoom.
    pub(super) fn describe(&self) -> String {
        let (event, Zoom { thread, file, in_kernel, search }) = (self.event(), &self.zoom);
        let position = format!(" ({} of {})", self.current + 1, self.events.len());
        let parts = [
            Some(format!(
                "{} of '{}'{}",
                event.amount(event.total()),
                event.name,
                if self.events.len() > 1 { &position } else { "" }
            )),
            thread.map(|group| format!("thread: {}", self.name_of(Label::Group(group)))),
            file.as_ref().map(|file| format!("file: {file}")),
            in_kernel.map(|in_kernel| if in_kernel { "kernel only" } else { "no kernel" }.to_owned()),
            (!search.is_empty()).then(|| format!("search: {search}")),
            (!self.state.is_empty()).then(|| self.state.clone()),
            (!event.is_time).then(|| format!("event count: {}", event.total().period)),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    /// Tells the user what was wrong with the recording.
    pub fn finish(self) {
        self.replay.finish();
    }
}

impl Event {
    fn new(samples: Samples, names: &Names, machine: &Machine, report: &Report) -> Self {
        let Samples { name, has_stacks, is_time, stacks } = samples;
        let options = TableOptions { columns: &report.columns, children: true, selection: &report.selection };
        let tabulate = || {
            let tree = CallTree::of_stacks(stacks.iter().copied(), names, true, |frame| frame);
            let rows = Table::new(&tree, names, machine, &options).rows;
            (tree, rows)
        };
        let ((tree, rows), spots) = rayon::join(tabulate, || Spots::new(&stacks, names));
        Self { name, has_stacks, is_time, tree, rows, spots, functions: OnceCell::new() }
    }

    /// `12 samples`, or `1.50 ms`.
    pub fn amount(&self, weight: Weight) -> String {
        if self.is_time {
            duration(weight.period).trim_end().to_owned()
        } else {
            count(weight.samples, "sample")
        }
    }

    pub fn total(&self) -> Weight {
        self.tree.total(CallTree::ROOT)
    }
}
