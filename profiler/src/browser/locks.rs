//! The locks, and under them the waiters and the holders of the chosen one, side by side.

use anyhow::{Context, Result};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

use super::data::{Samples, Zoom};
use super::flame::FlameScreen;
use super::keys::Key;
use super::paint::{Cursor, HEADING, PLAIN, heat, matches, put, split_top};
use super::screen::{Action, KeyList, Question, Screen};
use super::{Data, TableScreen};
use crate::analysis::contention::{Circumstances, Contention};
use crate::analysis::{Group, WeighedStack, Weight};
use crate::text::{count, share};
use crate::view::locks::{COLUMNS, Shown};
use crate::view::table::{aligned, duration};

const SIDES: [&str; 2] = ["Waiters", "Holders"];
/// The columns before those of the waiter and the holder, which the sides replace.
const COLUMNS_SHOWN: usize = 7;

pub struct LockScreen {
    contention: Contention,
    locks: Vec<Shown>,
    /// The titles, and a line for each lock.
    table: Vec<String>,
    search: String,
    /// The indexes of the locks that match the search.
    listed: Vec<usize>,
    /// Of the chosen lock: each line, and its percentage.
    sides: [Vec<(String, f64)>; 2],
    /// Of the list and of each side.
    cursors: [Cursor; 3],
    focus: usize,
}

impl LockScreen {
    pub fn new(contention: Contention, locks: Vec<Shown>) -> Self {
        let cells: Vec<_> = locks.iter().map(Shown::cells).collect();
        let mut screen = Self {
            contention,
            table: aligned(&COLUMNS[..COLUMNS_SHOWN], &cells),
            listed: (0..locks.len()).collect(),
            locks,
            search: String::new(),
            sides: Default::default(),
            cursors: Default::default(),
            focus: 0,
        };
        screen.show_sides();
        screen
    }

    fn selected(&self) -> Option<&Shown> {
        self.listed.get(self.cursors[0].index).map(|&index| &self.locks[index])
    }

    fn show_sides(&mut self) {
        self.sides =
            [0, 1].map(|side| self.selected().map(|lock| side_lines(lock, side)).unwrap_or_default());
        self.cursors[1..].fill_with(Cursor::default);
    }

    fn filter(&mut self, search: String) {
        self.listed =
            (0..self.locks.len()).filter(|&index| matches(&self.table[index + 1], &search)).collect();
        (self.search, self.cursors[0]) = (search, Cursor::default());
        self.show_sides();
    }

    /// Makes the two sides of the chosen lock the events of the other screens.
    fn load(&self, data: &mut Data) -> Result<()> {
        let (lock, all) =
            (&self.selected().context("no lock is chosen: Esc ends the search")?.lock, &self.contention);
        let numbers: Vec<u32> =
            all.locks.iter().filter(|(_, other)| other.whole() == *lock).map(|(&number, _)| number).collect();
        let samples = |side: usize, weights: &mut dyn Iterator<Item = (&Circumstances, Weight)>| {
            let own = weights.filter(|(of, weight)| weight.samples > 0 && numbers.contains(&of.lock));
            let weighed = own.map(|(of, weight)| {
                WeighedStack::new(
                    (Group { comm: Some(of.thread.comm), ..Group::default() }, of.stack, weight),
                    &all.stacks,
                )
            });
            let mut stacks: Vec<_> = weighed.collect();
            stacks.sort_by_key(|stack| stack.group);
            Samples {
                name: format!("{} of {}", SIDES[side].to_lowercase(), lock.label()),
                has_stacks: true,
                is_time: true,
                stacks,
            }
        };
        let mut waits =
            all.waits.iter().map(|(of, waits)| (of, Weight { period: waits.total, samples: waits.count }));
        let mut holds = all.holds.iter().map(|(of, &period)| (of, Weight { period, samples: 1 }));
        data.zoom = Zoom::default();
        data.show(vec![samples(0, &mut waits), samples(1, &mut holds)]);
        if data.event().name.starts_with("holders") != (self.focus == 2) {
            data.switch_event(1);
        }
        Ok(())
    }
}

/// Each stack under its time, heaviest first. Holders without stacks go by their threads.
fn side_lines(lock: &Shown, side: usize) -> Vec<(String, f64)> {
    let (whole, mut lines) = (lock.whole(side), Vec::new());
    let mut add = |time: u64, names: &[String]| {
        let first = names.first().map_or("[unknown]", String::as_str);
        let percent = 100.0 * time as f64 / whole.max(1) as f64;
        lines.push((format!("{:>6} {:>9}  {first}", share(time, whole), duration(time)), percent));
        lines.extend(names.iter().skip(1).map(|name| (format!("{:8}← {name}", ""), 0.0)));
    };
    let stacks = lock.stacks(side);
    stacks.iter().for_each(|(names, time)| add(*time, names));
    if side == 1 && stacks.is_empty() {
        lock.owners.iter().for_each(|(thread, time)| add(*time, std::slice::from_ref(thread)));
    }
    lines
}

impl Screen for LockScreen {
    fn title(&self, _: &Data) -> String {
        let search =
            if self.search.is_empty() { String::new() } else { format!(", search: {}", self.search) };
        let chosen = self.selected().map(|shown| format!(", chosen: {}", shown.lock.label()));
        format!("{}{search}{}", count(self.locks.len() as u64, "contended lock"), chosen.unwrap_or_default())
    }

    fn hints(&self) -> &'static str {
        "? keys  Tab next pane  Enter functions  g flame  / search  q quit"
    }

    fn keys(&self) -> KeyList {
        &[
            ("Tab", "Go to the waiters, the holders or the list of locks"),
            ("Enter", "Browse this side as a table, with trees and annotation"),
            ("g", "Show this side as a flame graph"),
            ("/ Esc", "Show only the locks with this in their line; show all"),
        ]
    }

    fn draw(&mut self, _: &Data, area: Rect, buffer: &mut Buffer) {
        let (titles, rest) = split_top(area, 1);
        let (list, rest) =
            split_top(rest, (rest.height / 3).min(self.listed.len().try_into().unwrap_or(u16::MAX)).max(1));
        let (_, sides) = split_top(rest, 1);
        // At 80 columns, the name needs the room that the first column is padded with.
        let margin = self.table.iter().map(|line| line.len() - line.trim_start().len()).min().unwrap_or(0);
        put(buffer, titles, self.cursors[0].shifted(&self.table[0][margin..]), HEADING);
        let line = |index: usize| (self.table[self.listed[index] + 1][margin..].to_owned(), PLAIN);
        self.cursors[0].draw(buffer, list, self.listed.len(), true, line);

        let width = sides.width.saturating_sub(1) / 2;
        sides.rows().for_each(|row| {
            put(buffer, Rect { x: row.x + width, width: 1, ..row }.intersection(row), "│", PLAIN)
        });
        for (side, lines) in self.sides.iter().enumerate() {
            let (heading, body) =
                split_top(Rect { x: sides.x + side as u16 * (width + 1), width, ..sides }, 1);
            put(
                buffer,
                heading,
                &format!("{}{}", SIDES[side], if lines.is_empty() { ": not known" } else { "" }),
                HEADING,
            );
            let line = |index: usize| (lines[index].0.clone(), heat(lines[index].1));
            self.cursors[side + 1].draw(buffer, body, lines.len(), self.focus == side + 1, line);
        }
    }

    fn press(&mut self, key: Key, data: &mut Data) -> Result<Action> {
        let length = [self.listed.len(), self.sides[0].len(), self.sides[1].len()][self.focus];
        match key {
            _ if self.cursors[self.focus].press(key, length) => {
                if self.focus == 0 {
                    self.show_sides();
                }
            }
            Key::Tab | Key::Right => self.focus = (self.focus + 1) % 3,
            Key::BackTab | Key::Left => self.focus = (self.focus + 2) % 3,
            Key::Enter | Key::Char('g') => {
                self.load(data)?;
                let screen: Box<dyn Screen> = if key == Key::Enter {
                    Box::new(TableScreen::new(data))
                } else {
                    Box::<FlameScreen>::default()
                };
                return Ok(Action::Open(screen));
            }
            Key::Char('/') => return Ok(Action::Ask(Question::Search)),
            Key::Escape => self.filter(String::new()),
            _ => return Ok(Action::Pass),
        }
        Ok(Action::Done)
    }

    fn answer(&mut self, _: Question, text: String, _: &mut Data) -> Result<Action> {
        self.filter(text);
        Ok(Action::Done)
    }
}
