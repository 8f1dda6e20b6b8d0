//! A screen of plain text: the keys, the recording's header, or a name that fits nowhere else.

use anyhow::Result;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

use super::Data;
use super::keys::Key;
use super::paint::{Cursor, PLAIN, wrap};
use super::screen::{Action, KeyList, Screen};

pub struct TextScreen {
    title: &'static str,
    lines: Vec<String>,
    /// Once they are wrapped.
    line_count: usize,
    cursor: Cursor,
}

impl TextScreen {
    pub fn new(title: &'static str, lines: Vec<String>) -> Self {
        Self { title, lines, line_count: 0, cursor: Cursor::default() }
    }
}

impl Screen for TextScreen {
    fn title(&self, _: &Data) -> String {
        self.title.to_owned()
    }

    fn hints(&self) -> &'static str {
        "q back  Space next page"
    }

    fn keys(&self) -> KeyList {
        &[]
    }

    fn draw(&mut self, _: &Data, area: Rect, buffer: &mut Buffer) {
        let lines: Vec<_> = self.lines.iter().flat_map(|line| wrap(line, area.width.into())).collect();
        self.line_count = lines.len();
        let scrolls = lines.len() > area.height.into();
        self.cursor.draw(buffer, area, lines.len(), scrolls, |index| (lines[index].to_owned(), PLAIN));
    }

    fn press(&mut self, key: Key, _: &mut Data) -> Result<Action> {
        Ok(if self.cursor.press(key, self.line_count) { Action::Done } else { Action::Pass })
    }
}
