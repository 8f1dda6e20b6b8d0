//! One function's source and instructions, with their shares.

use anyhow::{Context, Result, ensure};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Color;

use super::keys::Key;
use super::paint::{Cursor, HEADING, colored, heat, matches, put, split_top};
use super::screen::{Action, KeyList, Question, Screen};
use super::{Data, calls};
use crate::analysis::Weight;
use crate::annotate::{Counts, Entry, Flow, Listing, Unit, View};
use crate::symbols::{FunctionId, Naming};

pub struct CodeScreen {
    listing: Listing,
    counts: Counts,
    entries: Vec<(Entry, Weight)>,
    cursor: Cursor,
    view: View,
    unit: Unit,
    with_callees: Option<bool>,
    with_addresses: bool,
    draws_jumps: bool,
    search: String,
}

/// The function that holds most of the samples of an inlined one.
fn holder_of(data: &Data, inlined: FunctionId) -> Option<FunctionId> {
    let (spots, names) = (&data.event().spots, data.names());
    let weight_in = |holder| {
        let inside = spots
            .of(holder)
            .iter()
            .filter(|spot| names.frames(spot.site).iter().any(|frame| frame.function == inlined));
        inside.map(|spot| spot.own.samples + spot.called.samples).sum::<u64>()
    };
    let nearby =
        spots.functions().filter(|&holder| names.function(holder).image == names.function(inlined).image);
    nearby
        .map(|holder| (weight_in(holder), holder))
        .max()
        .filter(|&(samples, _)| samples > 0)
        .map(|(_, holder)| holder)
}

impl CodeScreen {
    /// Starts at the hottest instruction. `with_callees` is as for [`Listing::count`].
    pub fn new(data: &Data, function: FunctionId, with_callees: Option<bool>) -> Result<Self> {
        let is_inlined = data.names().function(function).naming == Naming::Inlined;
        let function = is_inlined.then(|| holder_of(data, function)).flatten().unwrap_or(function);
        let listing = Listing::new(&data.replay, function, &data.annotation)?;
        let mut screen = Self {
            counts: listing.count(&[], &[], with_callees),
            listing,
            entries: Vec::new(),
            cursor: Cursor::default(),
            view: data.annotation.view,
            unit: data.annotation.unit,
            with_callees,
            with_addresses: false,
            draws_jumps: true,
            search: String::new(),
        };
        screen.refresh(data);
        screen.go_to_hot(None);
        Ok(screen)
    }

    /// To the hottest line, or by `step` places from the chosen one in order of heat.
    fn go_to_hot(&mut self, step: Option<isize>) {
        let counts = |&index: &usize| match self.entries[index] {
            (Entry::Source(_), _) if self.view != View::Source => false,
            (_, weight) => weight.samples > 0,
        };
        let mut hot: Vec<_> = (0..self.entries.len()).filter(counts).collect();
        hot.sort_by_key(|&index| std::cmp::Reverse(self.entries[index].1));
        let place = step.zip(hot.iter().position(|&index| index == self.cursor.index));
        let next =
            place.map_or(0, |(step, place)| (place.cast_signed() + step).rem_euclid(hot.len().cast_signed()));
        hot.get(next.cast_unsigned()).into_iter().for_each(|&index| self.cursor.jump(index));
    }

    fn selected_flow(&self) -> Option<Flow> {
        let (Entry::Instruction(index), _) = self.entries.get(self.cursor.index)? else { return None };
        Some(self.listing.instructions[*index].flow)
    }

    /// The line that the chosen one jumps to.
    fn jump_target(&self) -> Option<usize> {
        let Flow::Jump(address) = self.selected_flow()? else { return None };
        let target = Entry::Instruction(self.listing.instruction_at(address));
        self.entries.iter().position(|&(entry, _)| entry == target)
    }

    fn follow(&mut self, data: &Data) -> Result<Action> {
        if let Some(target) = self.jump_target() {
            self.cursor.jump(target);
            return Ok(Action::Done);
        }
        let Some(Flow::Call(target)) = self.selected_flow() else {
            anyhow::bail!("this is neither a jump nor a call")
        };
        let start = self
            .listing
            .offset_of(target.context("the instruction does not say where it goes: c shows the callees")?);
        let image = data.names().function(self.listing.function).image;
        let is_target = |&id: &FunctionId| {
            (data.names().function(id).image, data.names().function(id).start) == (image, start)
        };
        let callee =
            data.event().spots.functions().find(is_target).context("no sample fell in that function")?;
        Ok(Action::Open(Box::new(Self::new(data, callee, self.with_callees)?)))
    }

    fn find_next(&mut self) -> Result<Action> {
        ensure!(!self.search.is_empty(), "there is nothing to look for: / searches");
        let mut onward = (1..=self.entries.len()).map(|step| (self.cursor.index + step) % self.entries.len());
        let found = onward.find(|&index| {
            matches(&self.listing.text(self.entries[index].0, self.with_addresses), &self.search)
        });
        self.cursor.jump(found.with_context(|| format!("no line has '{}'", self.search))?);
        Ok(Action::Done)
    }

    /// Switches to `view`, or from it back to the mixed one.
    fn toggle(&mut self, view: View, data: &Data) -> Result<()> {
        ensure!(
            !self.listing.lines.is_empty(),
            "{} has no source lines: build it with -g, or install its debug package",
            self.listing.file
        );
        self.view = if self.view == view { View::Mixed } else { view };
        self.refresh(data);
        self.go_to_hot(None);
        Ok(())
    }
}

/// The piece, at `line`, of the arrow from one line to another.
fn arrow(line: usize, from: usize, to: usize) -> &'static str {
    match line {
        _ if from == to || !(from.min(to)..=from.max(to)).contains(&line) => "  ",
        _ if line == to => {
            if to < from {
                "┌>"
            } else {
                "└>"
            }
        }
        _ if line == from => {
            if to < from {
                "└─"
            } else {
                "┌─"
            }
        }
        _ => "│ ",
    }
}

impl Screen for CodeScreen {
    fn title(&self, data: &Data) -> String {
        let samples = data.event().amount(self.counts.total);
        let callees = if self.counts.with_callees { " with callees" } else { "" };
        format!(
            "{samples} of '{}'{callees} in {}: {}",
            data.event().name,
            self.listing.file,
            self.listing.name
        )
    }

    fn hints(&self) -> &'static str {
        "? keys  Tab next hot line  Enter follow  s S source  w with callees  q back"
    }

    fn keys(&self) -> KeyList {
        &[
            ("H Tab", "Go to the hottest line; to the next hottest, or with Shift back"),
            ("Enter Right", "Follow the jump, or annotate the function that is called"),
            ("s S", "Show only instructions; show only source lines"),
            ("w", "Charge each call with the samples of its callees, or not"),
            ("t", "Show percentages, periods or numbers of samples"),
            ("o j", "Show addresses or offsets; draw the chosen jump or not"),
            ("/ n", "Search; go to the next match"),
            ("c", "Show the function's callers and callees"),
            ("e", "Switch to the next event"),
        ]
    }

    fn refresh(&mut self, data: &Data) {
        let spots = data.spots_of(self.listing.function);
        self.counts = self.listing.count(&spots, data.replay.stacks.sites(), self.with_callees);
        self.entries = self.listing.entries(self.view, &self.counts);
    }

    fn draw(&mut self, _: &Data, area: Rect, buffer: &mut Buffer) {
        let ((heading, body), width) = (split_top(area, 1), self.unit.width());
        put(buffer, heading, self.cursor.shifted(&format!("{:>width$} │", self.unit.title())), HEADING);
        let (from, total) = (self.cursor.index, self.counts.total);
        let to = self.jump_target().filter(|_| self.draws_jumps).unwrap_or(from);
        self.cursor.draw(buffer, body, self.entries.len(), true, |index| {
            let (entry, weight) = self.entries[index];
            let number = if weight.samples > 0 { self.unit.show(weight, total) } else { String::new() };
            let style = match entry {
                Entry::Scope(_) => colored(Color::Cyan),
                Entry::Source(_) if self.view == View::Mixed => HEADING,
                _ => heat(weight.percent_of(total)),
            };
            (
                format!(
                    "{number:>width$} │{}{}",
                    arrow(index, from, to),
                    self.listing.text(entry, self.with_addresses)
                ),
                style,
            )
        });
    }

    fn press(&mut self, key: Key, data: &mut Data) -> Result<Action> {
        match key {
            _ if self.cursor.press(key, self.entries.len()) => {}
            Key::Enter | Key::Right => return self.follow(data),
            Key::Char('H') => self.go_to_hot(None),
            Key::Tab => self.go_to_hot(Some(1)),
            Key::BackTab => self.go_to_hot(Some(-1)),
            Key::Char('s') => self.toggle(View::Instructions, data)?,
            Key::Char('S') => self.toggle(View::Source, data)?,
            Key::Char('t') if data.event().is_time && self.unit == Unit::Period => self.unit = Unit::Percent,
            Key::Char('t') => self.unit = [Unit::Period, Unit::Samples, Unit::Percent][self.unit as usize],
            Key::Char('o') => self.with_addresses ^= true,
            Key::Char('j') => self.draws_jumps ^= true,
            Key::Char('w') => {
                self.with_callees = Some(!self.counts.with_callees);
                self.refresh(data);
            }
            Key::Char('e') => {
                data.switch_event(1);
                return Ok(Action::Refresh);
            }
            Key::Char('/') => return Ok(Action::Ask(Question::Search)),
            Key::Char('n') => return self.find_next(),
            Key::Char('c') => return calls::inspect(key, data, || Ok(self.listing.function)),
            _ => return Ok(Action::Pass),
        }
        Ok(Action::Done)
    }

    fn answer(&mut self, _: Question, text: String, _: &mut Data) -> Result<Action> {
        self.search = text;
        self.find_next()
    }
}
