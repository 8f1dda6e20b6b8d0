//! `report --stdio`: perf's table, with a call graph under each row.

use std::borrow::Cow;
use std::io::{self, Write};

use rayon::prelude::*;
use unicode_width::UnicodeWidthStr;

use super::call_graph::{Layout, Printer, Style};
use super::source_line;
use crate::analysis::{
    BranchOptions, Branches, CallTree, Column, Group, Grouping, Hit, Order, Profile, Row, Selection, Table,
    TableOptions, Weight,
};
use crate::machine::{CommId, Machine};
use crate::perfdata::sys::PERF_SAMPLE_CALLCHAIN;
use crate::replay::Replay;
use crate::symbols::{Detail, Frame, Names, Naming};

const DEFAULT_THRESHOLD: f64 = 0.5;
/// Where there are more call graphs than this to draw, they wait their turn to be written.
const ROWS_AT_ONCE: usize = 512;
/// The widest that one long name makes a column that is not the last.
const MAX_PADDING: usize = 100;

pub struct Report {
    pub columns: Vec<Column>,
    pub selection: Selection,
    /// `None` leaves it to whether the samples have stacks.
    pub children: Option<bool>,
    pub call_graph: Style,
    pub inlined: bool,
    pub sample_counts: bool,
    pub periods: bool,
    /// The columns of numbers, if the user has chosen them.
    pub numbers: Option<Vec<Number>>,
    pub hides_unnamed: bool,
    pub full_paths: bool,
    pub percent_limit: Option<f64>,
    pub separator: Option<String>,
    pub quiet: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Number {
    Children,
    Own,
    Samples,
    Period,
}

/// The table of one event, as it is to be shown.
pub struct Page<'a> {
    pub report: &'a Report,
    pub names: &'a Names,
    pub machine: &'a Machine,
    /// The name of each process and thread, for the columns of their ids.
    pub thread_names: &'a ThreadNames,
    pub columns: Vec<Column>,
    pub children: bool,
    pub total: Weight,
}

/// By whether it is a process, and its id.
pub type ThreadNames = hashbrown::HashMap<(bool, u32), CommId>;

impl Report {
    /// Whether anything beyond the sampled function is shown.
    pub fn needs_stacks(&self) -> bool {
        self.children != Some(false) || self.call_graph.layout != Layout::None
    }

    pub fn detail(&self) -> Detail {
        Detail {
            inlined: self.inlined && self.needs_stacks(),
            lines: self.columns.contains(&Column::Line) || self.call_graph.by_line,
            ..Detail::default()
        }
    }

    pub fn write(&self, replay: &mut Replay, out: &mut dyn Write) -> io::Result<()> {
        let grouping = Column::grouping(&self.columns);
        let mut profile = Profile::new(
            replay.metadata.events.len(),
            Grouping { comm: grouping.comm || !self.selection.comms.is_empty(), ..grouping },
        );
        let mut thread_names = ThreadNames::new();
        let stacks = replay.for_each_sample(|hit| {
            profile.add(hit);
            name_thread(&mut thread_names, grouping, &hit);
        });
        let (names, machine) = (&replay.symbolizer.names, &replay.machine);
        let totals = profile.totals.clone();
        let tree_of = |event| CallTree::new(profile.stacks_of(event), &stacks, names, false, |frame| frame);
        let trees: Vec<_> = (0..totals.len()).map(tree_of).collect();
        drop((profile, stacks));

        if !self.quiet {
            self.write_preamble(replay.quality.lost_samples(), out)?;
        }
        for ((event, tree), total) in
            replay.metadata.events.iter().zip(&trees).zip(totals).filter(|(_, total)| total.samples > 0)
        {
            if !self.quiet {
                writeln!(out, "#\n# Samples: {} of event '{}'", rounded(total.samples), event.name)?;
                writeln!(out, "# Event count (approx.): {}\n#", total.period)?;
            }
            let has_stacks = event.attr.samples(PERF_SAMPLE_CALLCHAIN);
            let children = has_stacks && self.children.unwrap_or(true);
            let page = Page {
                report: self,
                names,
                machine,
                thread_names: &thread_names,
                columns: self.shown_columns(),
                children,
                total,
            };
            page.write(tree, has_stacks, out)?;
            writeln!(out, "\n")?;
        }
        if replay.quality.samples == 0 {
            log::warn!("there are no samples to show");
        }
        Ok(())
    }

    /// The list that chooses the values of a column.
    fn chosen(&self, column: Column) -> Option<(&'static str, &str)> {
        let (title, list) = match column {
            Column::Comm => ("comm", &self.selection.comms),
            Column::File => ("dso", &self.selection.files),
            Column::Function => ("symbol", &self.selection.functions),
            _ => return None,
        };
        if let [only] = &list[..] { Some((title, only)) } else { None }
    }

    /// As in perf, a column that can have only one value is named above the table instead.
    fn shown_columns(&self) -> Vec<Column> {
        let shown: Vec<_> =
            self.columns.iter().copied().filter(|&column| self.chosen(column).is_none()).collect();
        if shown.is_empty() { self.columns.clone() } else { shown }
    }

    fn write_preamble(&self, lost: u64, out: &mut dyn Write) -> io::Result<()> {
        for (title, value) in self.columns.iter().filter_map(|&column| self.chosen(column)) {
            writeln!(out, "# {title}: {value}")?;
        }
        writeln!(out, "#\n# Total Lost Samples: {lost}")
    }
}

impl Page<'_> {
    fn write(&self, tree: &CallTree, has_stacks: bool, out: &mut dyn Write) -> io::Result<()> {
        let report = self.report;
        let options =
            TableOptions { columns: &report.columns, children: self.children, selection: &report.selection };
        let mut rows = Table::new(tree, self.names, self.machine, &options).rows;
        rows.retain(|row| row.with_children.percent_of(self.total) >= report.percent_limit.unwrap_or(0.0));
        rows.retain(|row| {
            !report.hides_unnamed || self.names.function(row.frame.function).unnamed().is_none()
        });
        let cells: Vec<Vec<Cow<str>>> = rows.par_iter().map(|row| self.cells(row)).collect();
        let titles = self.titles();
        let numbers = titles.len() - self.columns.len();
        let width = |index: usize| {
            cells
                .iter()
                .map(|cells| cells[index].width())
                .max()
                .unwrap_or(0)
                .min(MAX_PADDING)
                .max(titles[index].len())
        };
        let widths: Vec<usize> = (0..titles.len()).map(width).collect();
        if !report.quiet {
            out.write_all(self.line("# ", &titles, &widths, numbers).as_bytes())?;
            if report.separator.is_none() {
                let dots: Vec<_> = widths.iter().map(|&width| ".".repeat(width)).collect();
                writeln!(out, "{}#", self.line("# ", &dots, &widths, numbers))?;
            }
        }

        let style =
            if has_stacks { report.call_graph } else { Style { layout: Layout::None, ..report.call_graph } };
        let threshold = style.threshold.or(report.percent_limit).unwrap_or(DEFAULT_THRESHOLD);
        let order = style.order.unwrap_or(if self.children { Order::Caller } else { Order::Callee });
        let whole = (style.layout != Layout::Fractal).then_some(self.total);
        let branch_options = BranchOptions { order, threshold, whole, by_line: style.by_line };
        let skips_first_frame = self.columns.first() == Some(&Column::Function) && order == Order::Callee;
        let printer = Printer {
            style,
            threshold,
            names: self.names,
            whole: self.total,
            separator: report.separator.as_deref(),
            skips_first_frame,
        };
        let branches = Branches::new(tree, branch_options);
        for (rows, cells) in rows.chunks(ROWS_AT_ONCE).zip(cells.chunks(ROWS_AT_ONCE)) {
            let texts = rows.par_iter().zip(cells).with_max_len(4).map(|(row, cells)| {
                let mut text = self
                    .line(if report.separator.is_some() { "" } else { "  " }, cells, &widths, numbers)
                    .into_bytes();
                if style.layout != Layout::None {
                    printer.write(&branches.of(row), row.with_children, &mut text)?;
                }
                Ok(text)
            });
            texts.collect::<io::Result<Vec<_>>>()?.iter().try_for_each(|text| out.write_all(text))?;
        }
        Ok(())
    }

    fn numbers(&self) -> impl Iterator<Item = Number> {
        let report = self.report;
        let chosen = report
            .numbers
            .clone()
            .unwrap_or(vec![Number::Children, Number::Own])
            .into_iter()
            .filter(|&number| self.children || number != Number::Children);
        let added = [(report.sample_counts, Number::Samples), (report.periods, Number::Period)].into_iter();
        chosen.chain(
            added
                .filter(|(is_added, number)| {
                    *is_added && !report.numbers.iter().flatten().any(|own| own == number)
                })
                .map(|(_, number)| number),
        )
    }

    pub fn titles(&self) -> Vec<&'static str> {
        let numbers = self.numbers().map(|number| match number {
            Number::Children => "Children",
            Number::Own if self.children => "    Self",
            Number::Own => "Overhead",
            Number::Samples => "     Samples",
            Number::Period => "      Period",
        });
        numbers.chain(self.columns.iter().map(|column| column.title())).collect()
    }

    pub fn cells(&self, row: &Row) -> Vec<Cow<'_, str>> {
        let numbers = self.numbers().map(|number| match number {
            Number::Children => format!("{:.2}%", row.with_children.percent_of(self.total)),
            Number::Own => format!("{:.2}%", row.own.percent_of(self.total)),
            Number::Samples => row.own.samples.to_string(),
            Number::Period => row.own.period.to_string(),
        });
        let mut cells: Vec<Cow<str>> = numbers.map(Cow::from).collect();
        cells.extend(self.columns.iter().map(|&column| self.cell(column, row.group, row.frame)));
        cells
    }

    fn cell(&self, column: Column, group: Group, frame: Frame) -> Cow<'_, str> {
        let function = self.names.function(frame.function);
        let thread = |is_process, id: Option<u32>| {
            let id = id.unwrap_or(0);
            format!(
                "{:7}:{}",
                id.cast_signed(),
                self.thread_names.get(&(is_process, id)).map_or("", |&comm| self.machine.comm_name(comm))
            )
        };
        match column {
            Column::Comm => group.comm.map_or("", |comm| self.machine.comm_name(comm)).into(),
            Column::Pid => thread(true, group.pid).into(),
            Column::Tid => thread(false, group.tid).into(),
            Column::Cpu => group.cpu.map_or("-001".to_owned(), |cpu| format!("{cpu:03}")).into(),
            Column::File => {
                function.image.map_or("[unknown]", |image| self.machine.images[image].short_name()).into()
            }
            Column::Function => {
                let suffix = if function.naming == Naming::Inlined { " (inlined)" } else { "" };
                format!("[{}] {}{suffix}", if function.in_kernel { 'k' } else { '.' }, function.name).into()
            }
            Column::Line => frame.line.map_or((&*function.name).into(), |line| {
                source_line(self.names, line, self.report.full_paths).into()
            }),
        }
    }

    /// The first `numbers` cells stand to the right.
    fn line(&self, start: &str, cells: &[impl AsRef<str>], widths: &[usize], numbers: usize) -> String {
        let mut line = start.to_owned();
        if let Some(separator) = &self.report.separator {
            // As in perf, the separator becomes a dot in names, so that only it separates.
            let fields: Vec<_> =
                cells.iter().map(|cell| cell.as_ref().trim_start().replace(separator, ".")).collect();
            return line + &fields.join(separator) + "\n";
        }
        for (index, (cell, width)) in cells.iter().map(AsRef::as_ref).zip(widths).enumerate() {
            let padding = std::iter::repeat_n(' ', width.saturating_sub(cell.width()));
            if index < numbers {
                line.extend(padding);
                line.push_str(cell);
            } else {
                line.push_str(cell);
                line.extend(padding);
            }
            line.push_str("  ");
        }
        line.truncate(line.trim_end_matches(' ').len());
        line + "\n"
    }
}

/// perf's way to write a number of samples: `332 `, `4K`, `12M`.
fn rounded(count: u64) -> String {
    let (number, unit) = ["K", "M", "G"]
        .into_iter()
        .fold((count, " "), |(n, unit), next| if n > 1000 { (n / 1000, next) } else { (n, unit) });
    format!("{number}{unit}")
}

/// A process goes by the name of its first thread.
pub fn name_thread(names: &mut ThreadNames, grouping: Grouping, hit: &Hit) {
    let (pid, tid) = (hit.origin.pid, hit.origin.tid);
    if grouping.tid {
        names.insert((false, tid), hit.comm);
    }
    if grouping.pid && (tid == pid || !names.contains_key(&(true, pid))) {
        names.insert((true, pid), hit.comm);
    }
}
