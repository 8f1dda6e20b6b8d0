//! One function, with its callers above it and its callees below.

use anyhow::{Context, Result, ensure};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

use super::keys::Key;
use super::outline::{Item, Line, Outline};
use super::paint::{HEADING, heat, put, split_top};
use super::screen::{Action, KeyList, Screen};
use super::text::TextScreen;
use super::{CodeScreen, Data};
use crate::analysis::{Fan, Label, Order, Weight};
use crate::symbols::{Frame, FunctionId};

const SIDES: [(&str, Order); 2] = [("Callers", Order::Callee), ("Callees", Order::Caller)];

struct CallsScreen {
    function: FunctionId,
    own: Weight,
    with_children: Weight,
    sides: [Outline; 2],
    focus: usize,
}

/// The keys that lead from a function on any screen to more about it.
pub fn inspect(key: Key, data: &Data, function: impl FnOnce() -> Result<FunctionId>) -> Result<Action> {
    Ok(Action::Open(match key {
        Key::Enter | Key::Char('a') => Box::new(CodeScreen::new(data, function()?, None)?),
        Key::Char('c') => {
            ensure!(
                data.event().has_stacks,
                "these samples have no stacks: record without `--call-graph none`"
            );
            let nothing = Weight::default();
            Box::new(CallsScreen {
                function: function()?,
                own: nothing,
                with_children: nothing,
                sides: Default::default(),
                focus: 0,
            })
        }
        Key::Char('n') => {
            let function = data.names().function(function()?);
            let file = function.image.map(|image| format!("in {}", data.replay.machine.images[image].name));
            Box::new(TextScreen::new(
                "The function",
                [function.name.to_string()].into_iter().chain(file).collect(),
            ))
        }
        _ => return Ok(Action::Pass),
    }))
}

impl Screen for CallsScreen {
    fn title(&self, data: &Data) -> String {
        data.describe()
    }

    fn hints(&self) -> &'static str {
        "? keys  + unfold  Enter go to this function  a annotate  q back"
    }

    fn keys(&self) -> KeyList {
        &[
            ("+ Right Left", "Unfold or fold one level"),
            ("e E C", "Unfold or fold this whole branch; unfold all; fold all"),
            ("Enter c", "Show the callers and callees of the chosen function"),
            ("a n", "Annotate it; show its whole name"),
            ("v", "Go to the other side"),
            ("V", "Show or hide files"),
            ("Tab", "Switch to the next event"),
        ]
    }

    fn refresh(&mut self, data: &Data) {
        let rows = data.rows_of(self.function);
        (self.own, self.with_children) = Default::default();
        for row in &rows {
            self.own += row.own;
            self.with_children += row.with_children;
        }
        for (side, (_, order)) in self.sides.iter_mut().zip(SIDES) {
            let fan = Fan::of_calls(&data.event().tree, rows.iter().copied(), order);
            side.replace(Line::of_fan(&fan, self.with_children, None, data), data, &|_| None);
        }
        if self.sides[self.focus].lines.is_empty() {
            self.focus ^= 1;
        }
    }

    fn draw(&mut self, data: &Data, area: Rect, buffer: &mut Buffer) {
        let whole = data.whole();
        let (upper, rest) = split_top(area, area.height.saturating_sub(1) / 2);
        let (middle, lower) = split_top(rest, 1);
        let name = data.name_of(Label::Frame(Frame { function: self.function, line: None }));
        let (all, own) = (self.with_children.percent_of(whole), self.own.percent_of(whole));
        put(
            buffer,
            middle,
            &format!("━━ {all:.2}% (self {own:.2}%) {name} {}", "━".repeat(area.width.into())),
            HEADING,
        );
        for (index, (side, area)) in self.sides.iter_mut().zip([upper, lower]).enumerate() {
            let (heading, body) = split_top(area, 1);
            put(
                buffer,
                heading,
                &format!("{}{}", SIDES[index].0, if side.lines.is_empty() { ": none" } else { "" }),
                HEADING,
            );
            side.prepare(body.height, data, &|_| None);
            let mut cursor = std::mem::take(&mut side.cursor);
            cursor.draw(buffer, body, side.lines.len(), index == self.focus, |index| {
                let line = &side.lines[index];
                let Item::Branch(branch) = &line.item else { unreachable!("a side has no rows") };
                let (text, percent) = side.branch_text(line, branch, whole, data);
                (text, heat(percent))
            });
            side.cursor = cursor;
        }
    }

    fn press(&mut self, key: Key, data: &mut Data) -> Result<Action> {
        let has_other_side = !self.sides[self.focus ^ 1].lines.is_empty();
        let side = &mut self.sides[self.focus];
        let crosses = match (key, self.focus) {
            (Key::Down, 0) => side.cursor.index + 1 >= side.lines.len(),
            (Key::Up, 1) => side.cursor.index == 0,
            _ => key == Key::Char('v'),
        };
        if crosses && has_other_side {
            self.focus ^= 1;
        } else if !side.press(key) {
            let function = || {
                side.selected()
                    .map_or(Some(self.function), |line| line.function(data))
                    .context("this line is no function")
            };
            return inspect(if key == Key::Enter { Key::Char('c') } else { key }, data, function);
        }
        Ok(Action::Done)
    }
}
