//! The flame graph, hanging from the top: a box for each call, as wide as its share.

use std::hash::BuildHasher;

use anyhow::{Context, Result};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};

use super::keys::Key;
use super::paint::{HAS_COLOR, HEADING, PLAIN, matches, put, split_top};
use super::screen::{Action, KeyList, Question, Screen};
use super::{Data, calls};
use crate::analysis::{Fan, Label, Spoke, Weight};
use crate::symbols::Naming;

/// Of the 256 colours: user code, the kernel, inlined functions, what is no function, and matches.
const USER: &[u8] = &[220, 221, 222, 227, 228];
const KERNEL: &[u8] = &[208, 209, 214, 215];
const INLINED: &[u8] = &[81, 117, 153];
const OTHER: &[u8] = &[250, 252];
const MATCH: &[u8] = &[213];

#[derive(Default)]
pub struct FlameScreen {
    /// The labels from a thread down to the chosen box. They outlive the samples of a live view.
    path: Vec<Label>,
    /// How much of the path is as wide as the screen.
    zoomed: usize,
    top: usize,
    /// As last drawn, by depth and from the left.
    levels: Vec<Vec<Slab>>,
}

struct Slab {
    spoke: Spoke,
    /// An index into the level above.
    parent: usize,
    /// In columns.
    left: f64,
    width: f64,
}

impl FlameScreen {
    /// Lays out the boxes that are at least a column wide, down to `depth`.
    fn lay_out(&mut self, data: &Data, width: u16, depth: usize) {
        let tree = &data.event().tree;
        let mut threads = Fan::of_root().spread(tree, false);
        threads.retain(|spoke| matches!(spoke.label, Label::Group(group) if data.has_group(group)));
        let mut all = Weight::default();
        threads.iter().for_each(|spoke| all += spoke.weight);
        self.levels = vec![self.place(0, threads, 0, (0.0, width.into()), all)];
        while let Some(above) =
            self.levels.last().filter(|above| !above.is_empty() && self.levels.len() < depth)
        {
            let level = above.iter().enumerate().flat_map(|(index, Slab { spoke, left, width, .. })| {
                self.place(
                    self.levels.len(),
                    spoke.fan.spread(tree, false),
                    index,
                    (*left, *width),
                    spoke.weight,
                )
            });
            self.levels.push(level.collect());
        }
    }

    /// Shares out the columns of a parent that weighs `whole`.
    fn place(
        &self,
        depth: usize,
        spokes: Vec<Spoke>,
        parent: usize,
        (mut left, room): (f64, f64),
        whole: Weight,
    ) -> Vec<Slab> {
        let only = self.path[..self.zoomed].get(depth);
        let slabs =
            spokes.into_iter().filter(|spoke| only.is_none_or(|only| *only == spoke.label)).map(|spoke| {
                let width = if only.is_some() { room } else { room * spoke.weight.percent_of(whole) / 100.0 };
                left += width;
                Slab { spoke, parent, left: left - width, width }
            });
        slabs.take_while(|slab| slab.width >= 1.0).collect()
    }

    /// The index in its level of each box on the path, as far as they are there.
    fn locate(&self) -> Vec<usize> {
        let mut parent = 0;
        let found = self.path.iter().zip(&self.levels).map_while(|(label, level)| {
            parent = level.iter().position(|slab| slab.parent == parent && slab.spoke.label == *label)?;
            Some(parent)
        });
        found.collect()
    }

    fn selected(&self) -> Option<(usize, usize)> {
        let indexes = self.locate();
        Some((indexes.len().checked_sub(1)?, *indexes.last()?))
    }

    fn select(&mut self, depth: usize, mut index: usize) {
        self.path.clear();
        for level in self.levels[..=depth].iter().rev() {
            self.path.push(level[index].spoke.label);
            index = level[index].parent;
        }
        self.path.reverse();
        self.zoomed = self.zoomed.min(self.path.len());
    }

    fn step(&mut self, key: Key) -> Option<()> {
        let (depth, index) = self.selected()?;
        let (depth, index) = match key {
            Key::Up => (depth.checked_sub(1)?, self.levels[depth][index].parent),
            Key::Down => {
                (depth + 1, self.levels.get(depth + 1)?.iter().position(|slab| slab.parent == index)?)
            }
            Key::Left => (depth, index.checked_sub(1)?),
            _ => (depth, Some(index + 1).filter(|&next| next < self.levels[depth].len())?),
        };
        self.select(depth, index);
        Some(())
    }
}

fn style_of(label: Label, name: &str, is_selected: bool, data: &Data) -> Style {
    let is_match = !data.zoom.search.is_empty() && matches(name, &data.zoom.search);
    let function =
        if let Label::Frame(frame) = label { Some(data.names().function(frame.function)) } else { None };
    let shades = match function {
        _ if is_selected => return HEADING.reversed(),
        _ if !*HAS_COLOR => return if is_match { HEADING.underlined() } else { PLAIN },
        _ if is_match => MATCH,
        None => OTHER,
        Some(function) if function.naming == Naming::Inlined => INLINED,
        Some(function) if function.in_kernel => KERNEL,
        Some(_) => USER,
    };
    let shade = shades[foldhash::fast::FixedState::default().hash_one(name) as usize % shades.len()];
    PLAIN.fg(Color::Indexed(16)).bg(Color::Indexed(shade))
}

impl Screen for FlameScreen {
    fn title(&self, data: &Data) -> String {
        format!("Flame graph. {}", data.describe())
    }

    fn hints(&self) -> &'static str {
        "? keys  arrows move  Enter zoom  Esc zoom out  / search  a annotate  q back"
    }

    fn keys(&self) -> KeyList {
        &[
            ("Arrows", "Go to the caller, the heaviest callee or a neighbour"),
            ("Enter", "Zoom: make this box as wide as the screen"),
            ("Esc", "Zoom out"),
            ("/", "Mark the functions with this in their name"),
            ("a c n", "Annotate the function; show its calls; show its whole name"),
            ("Tab", "Switch to the next event"),
        ]
    }

    fn draw(&mut self, data: &Data, area: Rect, buffer: &mut Buffer) {
        let (body, detail) = split_top(area, area.height.saturating_sub(1));
        let height = usize::from(body.height).max(1);
        // Another event, or time, may have taken the chosen box away.
        loop {
            self.lay_out(data, area.width, self.path.len().max(self.top) + height + 1);
            let found = self.locate().len();
            self.path.truncate(found);
            if self.zoomed <= found {
                break;
            }
            self.zoomed = found;
        }
        if self.path.is_empty() && !self.levels[0].is_empty() {
            self.select(0, 0);
        }
        let Some((depth, index)) = self.selected() else { return };
        self.top = self.top.clamp((depth + 1 + height / 3).saturating_sub(height).min(depth), depth);
        for ((level, slabs), row) in self.levels.iter().enumerate().skip(self.top).zip(body.rows()) {
            for (position, slab) in slabs.iter().enumerate() {
                let (start, end) = (slab.left.round() as u16, (slab.left + slab.width).round() as u16);
                let name = data.name_of(slab.spoke.label);
                let style = style_of(slab.spoke.label, &name, (level, position) == (depth, index), data);
                let area = Rect { x: row.x + start, width: end - start, ..row }.intersection(row);
                put(buffer, area, &if area.width > 2 { format!("▏{name}") } else { "▏".to_owned() }, style);
            }
        }
        let Spoke { label, weight, .. } = self.levels[depth][index].spoke;
        let samples = data.event().amount(weight);
        put(
            buffer,
            detail,
            &format!("{:.2}%, {samples}: {}", weight.percent_of(data.whole()), data.name_of(label)),
            HEADING,
        );
    }

    fn press(&mut self, key: Key, data: &mut Data) -> Result<Action> {
        match key {
            Key::Up | Key::Down | Key::Left | Key::Right => drop(self.step(key)),
            Key::PageUp | Key::PageDown | Key::Char(' ') => {
                let key = if key == Key::PageUp { Key::Up } else { Key::Down };
                (0..10).try_for_each(|_| self.step(key));
            }
            Key::Home => (self.path, self.zoomed) = (Vec::new(), 0),
            Key::Enter => self.zoomed = self.path.len(),
            Key::Escape if self.zoomed > 0 => self.zoomed = 0,
            Key::Char('/') => return Ok(Action::Ask(Question::Search)),
            _ => {
                let frame = if let Some(Label::Frame(frame)) = self.path.last() { Some(frame) } else { None };
                return calls::inspect(key, data, || Ok(frame.context("this box is no function")?.function));
            }
        }
        Ok(Action::Done)
    }

    fn answer(&mut self, _: Question, text: String, data: &mut Data) -> Result<Action> {
        data.zoom.search = text;
        Ok(Action::Refresh)
    }
}
