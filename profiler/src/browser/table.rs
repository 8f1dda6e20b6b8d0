//! The first screen: perf's table, with a tree under each row.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use unicode_width::UnicodeWidthStr;

use super::data::Zoom;
use super::flame::FlameScreen;
use super::keys::Key;
use super::outline::{Item, Line, Outline};
use super::paint::{HEADING, fit, heat, matches, put, split_top};
use super::screen::{Action, KeyList, Question, Screen};
use super::text::TextScreen;
use super::{Data, calls};
use crate::analysis::{Column, Fan, Group, Order, Row, Weight};
use crate::symbols::FunctionId;
use crate::view::call_graph::Layout;
use crate::view::header::write_header;
use crate::view::report::Page;

/// So many of the first rows decide how wide the columns are.
const ROWS_MEASURED: usize = 200;
/// For text that goes to no screen.
const UNLIMITED_WIDTH: usize = 400;

pub struct TableScreen {
    outline: Outline,
    mode: Mode,
    shows_titles: bool,
    /// The most rows to show.
    pub entries: usize,
    /// Of each column's widest cell.
    widths: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Mode {
    /// Whether rows also count what they call, where there are stacks.
    children: bool,
    order: Option<Order>,
}

impl Mode {
    fn has_children(self, data: &Data) -> bool {
        self.children && data.event().has_stacks
    }

    fn weight(self, row: &Row, data: &Data) -> Weight {
        if self.has_children(data) { row.with_children } else { row.own }
    }

    fn has_trees(data: &Data) -> bool {
        data.event().has_stacks && data.report.call_graph.layout != Layout::None
    }

    /// Callees where the row counts them, unless it has none. Else callers.
    fn fan(self, row: usize, data: &Data) -> Option<(Fan, Weight)> {
        let (tree, row) = (&data.event().tree, data.event().rows.get(row).filter(|_| Self::has_trees(data))?);
        let calls_others = self.children && row.with_children != row.own;
        Some(match self.order.unwrap_or(if calls_others { Order::Caller } else { Order::Callee }) {
            Order::Callee if !self.children => (Fan::of_own_samples(tree, data.names(), row), row.own),
            order => (Fan::of_calls(tree, [row], order), row.with_children),
        })
    }
}

impl TableScreen {
    pub fn new(data: &Data) -> Self {
        let mode =
            Mode { children: data.report.children.unwrap_or(true), order: data.report.call_graph.order };
        Self {
            outline: Outline::default(),
            mode,
            shows_titles: true,
            entries: usize::MAX,
            widths: Vec::new(),
        }
    }

    pub fn unfold_all(&mut self) {
        self.outline.reset(true);
    }

    /// Writes the title and all lines as text.
    pub fn write(&mut self, data: &Data, with_headings: bool, out: &mut dyn Write) -> std::io::Result<()> {
        let (mode, page) = (self.mode, data.page(self.mode.has_children(data)));
        self.outline.unfold_wanted(0..usize::MAX, data, &|row| mode.fan(row, data));
        if with_headings {
            writeln!(out, "{}\n{}", data.describe(), self.join(' ', &page.titles(), &page, UNLIMITED_WIDTH))?;
        }
        self.outline
            .lines
            .iter()
            .try_for_each(|line| writeln!(out, "{}", self.text(line, &page, data, UNLIMITED_WIDTH).0))
    }

    /// Lays cells out. Names before the last one leave it most of the width.
    fn join(&self, marker: char, cells: &[impl AsRef<str>], page: &Page, width: usize) -> String {
        let (numbers, mut text) = (cells.len() - page.columns.len(), marker.to_string());
        for (index, (cell, &wanted)) in cells.iter().map(AsRef::as_ref).zip(&self.widths).enumerate() {
            text += &match index {
                _ if index < numbers => format!("{:>wanted$}  ", cell.trim_start()),
                _ if index + 1 < cells.len() => fit(cell, wanted.min((width / 5).max(13))) + "  ",
                _ => cell.to_owned(),
            };
        }
        text
    }

    /// With its percentage.
    fn text(&self, line: &Line, page: &Page, data: &Data, width: usize) -> (String, f64) {
        match &line.item {
            Item::Branch(branch) => self.outline.branch_text(line, branch, page.total, data),
            Item::Row(row) => {
                let row = &data.event().rows[*row];
                let text = self.join(line.marker(Mode::has_trees(data)), &page.cells(row), page, width);
                (text, self.mode.weight(row, data).percent_of(page.total))
            }
        }
    }

    fn selected_row<'a>(&self, data: &'a Data) -> Result<&'a Row> {
        match self.outline.root_of(self.outline.cursor.index).map(|root| &self.outline.lines[root].item) {
            Some(Item::Row(row)) => Ok(&data.event().rows[*row]),
            _ => anyhow::bail!("no row is chosen: Esc zooms out"),
        }
    }

    /// The function of the chosen line, if the table has one of `columns` to make it the row's.
    fn selected_function(&self, data: &Data, columns: &[Column]) -> Result<FunctionId> {
        let line = self.outline.selected().context("no row is chosen: Esc zooms out")?;
        let is_known = matches!(line.item, Item::Branch(_))
            || columns.iter().any(|column| data.report.columns.contains(column));
        ensure!(is_known, "this row sums many functions: add symbol to --sort");
        line.function(data).context("this line is no function")
    }

    fn zoom(&self, key: Key, data: &Data) -> Result<Option<Zoom>> {
        let mut zoom = data.zoom.clone();
        let toggle = |only: bool| Some(only).filter(|&only| data.zoom.in_kernel != Some(only));
        let file_columns = [Column::File, Column::Function, Column::Line];
        if matches!(key, Key::Char('k' | 'K' | 'U')) {
            let has_files = file_columns.iter().any(|column| data.report.columns.contains(column));
            ensure!(has_files, "these rows sum all files: add dso to --sort");
        }
        match key {
            Key::Char('t') if zoom.thread.take().is_none() => {
                let thread = data.shown_part(self.selected_row(data)?.group);
                ensure!(thread != Group::default(), "this row sums all threads: add comm or tid to --sort");
                zoom.thread = Some(thread);
            }
            Key::Char('d') if zoom.file.take().is_none() => {
                let function = data.names().function(self.selected_function(data, &file_columns)?);
                zoom.file = Some(data.file_of(function).to_owned());
            }
            Key::Char('t' | 'd') => {}
            Key::Char('k' | 'U') => zoom.in_kernel = toggle(true),
            Key::Char('K') => zoom.in_kernel = toggle(false),
            Key::Escape | Key::Left => {
                let undone = !std::mem::take(&mut zoom.search).is_empty()
                    || zoom.file.take().is_some()
                    || zoom.in_kernel.take().is_some()
                    || zoom.thread.take().is_some();
                return Ok(undone.then_some(zoom));
            }
            _ => return Ok(None),
        }
        Ok(Some(zoom))
    }

    /// Into the first `perf.hist.N` that is not there yet.
    fn save(&mut self, data: &Data) -> Result<Action> {
        let free = (0..)
            .map(|number| format!("perf.hist.{number}"))
            .find(|name| std::fs::symlink_metadata(name).is_err());
        let name = free.expect("some number is free");
        let write = |file| {
            let mut out = std::io::BufWriter::new(file);
            self.write(data, true, &mut out).and_then(|()| out.flush())
        };
        File::create_new(&name).and_then(write).with_context(|| format!("cannot write to {name}"))?;
        Ok(Action::Say(format!("wrote {name}")))
    }
}

impl Screen for TableScreen {
    fn title(&self, data: &Data) -> String {
        data.describe()
    }

    fn hints(&self) -> &'static str {
        "? keys  + unfold  Enter annotate  c calls  g flame  / search  t d zoom  q quit"
    }

    fn keys(&self) -> KeyList {
        &[
            ("+ Right Left", "Unfold or fold one level: → is a callee, ← a caller"),
            ("e E C", "Unfold or fold this whole row; unfold all; fold all"),
            ("Enter a", "Annotate the function"),
            ("c", "Show its callers and callees"),
            ("g", "Show the flame graph"),
            ("/", "Search: show only the functions with this in their name"),
            ("t d k", "Zoom into this thread, this file or the kernel, or out again"),
            ("K U", "Hide the kernel's functions, or all others"),
            ("Esc", "Zoom out"),
            ("Tab", "Switch to the next event; with Shift, to the one before"),
            ("o v", "Order by Self or by Children; turn the trees around"),
            ("F L", "Shares of the zoomed thread, or of all; set a lowest share"),
            ("H V", "Show or hide the titles; the files in trees"),
            ("n i", "Show the whole name; how the recording was made"),
            ("P", "Write the table as it is unfolded to perf.hist.N"),
        ]
    }

    fn refresh(&mut self, data: &Data) {
        let (mode, page, Zoom { file, in_kernel, search, .. }) =
            (self.mode, data.page(self.mode.has_children(data)), &data.zoom);
        let (rows, limit) = (&data.event().rows, data.report.percent_limit.unwrap_or(0.0));
        let is_shown = |row: &Row| {
            let (function, weight) = (data.names().function(row.frame.function), mode.weight(row, data));
            weight.samples > 0
                && weight.percent_of(page.total) >= limit
                && data.zoom.thread.is_none_or(|thread| thread == data.shown_part(row.group))
                && in_kernel.is_none_or(|in_kernel| in_kernel == function.in_kernel)
                && file.as_ref().is_none_or(|file| file == data.file_of(function))
                && !(data.report.hides_unnamed && function.unnamed().is_some())
                && (search.is_empty() || matches(&function.name, search))
        };
        let mut shown: Vec<_> = (0..rows.len()).filter(|&row| is_shown(&rows[row])).collect();
        if !page.children {
            shown.sort_by_key(|&row| std::cmp::Reverse(rows[row].own.period));
        }
        shown.truncate(self.entries);

        self.widths = page.titles().iter().map(|title| title.len()).collect();
        for cells in shown.iter().take(ROWS_MEASURED).map(|&row| page.cells(&rows[row])) {
            self.widths.iter_mut().zip(cells).for_each(|(width, cell)| *width = cell.width().max(*width));
        }
        let [by_function, by_file, by_line] =
            [Column::Function, Column::File, Column::Line].map(|column| page.columns.contains(&column));
        let line = |index: usize| {
            let Row { group, frame, .. } = rows[index];
            let function = (by_function || (by_line && frame.line.is_none())).then_some(frame.function);
            let file =
                (by_file && function.is_none()).then(|| data.file_of(data.names().function(frame.function)));
            Line::of_row(index, (data.shown_part(group), function, file, frame.line.filter(|_| by_line)))
        };
        self.outline.replace(shown.into_iter().map(line).collect(), data, &|row| mode.fan(row, data));
    }

    fn draw(&mut self, data: &Data, area: Rect, buffer: &mut Buffer) {
        let (mode, page, width) = (self.mode, data.page(self.mode.has_children(data)), area.width.into());
        let (titles, body) = split_top(area, self.shows_titles.into());
        put(
            buffer,
            titles,
            self.outline.cursor.shifted(&self.join(' ', &page.titles(), &page, width)),
            HEADING,
        );
        if self.outline.lines.is_empty() {
            let excuse =
                if data.has_samples() { " No row matches: Esc zooms out." } else { " No samples yet." };
            return put(buffer, body, excuse, HEADING);
        }
        self.outline.prepare(body.height, data, &|row| mode.fan(row, data));
        let mut cursor = std::mem::take(&mut self.outline.cursor);
        cursor.draw(buffer, body, self.outline.lines.len(), true, |index| {
            let (text, percent) = self.text(&self.outline.lines[index], &page, data, width);
            (text, heat(percent))
        });
        self.outline.cursor = cursor;
    }

    fn press(&mut self, key: Key, data: &mut Data) -> Result<Action> {
        if self.outline.press(key) {
            return Ok(Action::Done);
        }
        if let Some(zoom) = self.zoom(key, data)? {
            data.zoom = zoom;
            return Ok(Action::Refresh);
        }
        match key {
            Key::Char('g') => return Ok(Action::Open(Box::<FlameScreen>::default())),
            Key::Char('/') => {
                ensure!(
                    data.report.columns.contains(&Column::Function),
                    "these rows are not functions: add symbol to --sort"
                );
                return Ok(Action::Ask(Question::Search));
            }
            Key::Char('L') => return Ok(Action::Ask(Question::PercentLimit)),
            Key::Char('P') => return self.save(data),
            Key::Char('i') => {
                let mut text = Vec::new();
                write_header(&data.replay.metadata, &mut text)?;
                let lines = String::from_utf8_lossy(&text).lines().map(str::to_owned).collect();
                return Ok(Action::Open(Box::new(TextScreen::new("The recording", lines))));
            }
            Key::Char('H') => self.shows_titles ^= true,
            Key::Char('F') => data.is_relative ^= true,
            Key::Char('o') => self.mode.children ^= true,
            Key::Char('v') => {
                let usual = if self.mode.children { Order::Caller } else { Order::Callee };
                let turned = if self.mode.order.unwrap_or(usual) == Order::Caller {
                    Order::Callee
                } else {
                    Order::Caller
                };
                self.mode.order = Some(turned).filter(|&turned| turned != usual);
            }
            _ => {
                return calls::inspect(key, data, || {
                    self.selected_function(data, &[Column::Function, Column::Line])
                });
            }
        }
        Ok(Action::Refresh)
    }

    fn answer(&mut self, question: Question, text: String, data: &mut Data) -> Result<Action> {
        match question {
            Question::Search => data.zoom.search = text,
            Question::PercentLimit => {
                let percent =
                    text.trim_end_matches('%').parse().ok().filter(|percent| (0.0..=100.0).contains(percent));
                data.report.percent_limit = Some(percent.context("expected a number from 0 to 100")?);
            }
        }
        Ok(Action::Refresh)
    }
}
