//! Styles, lines that fit, and lists that scroll.

use std::ops::Range;
use std::sync::LazyLock;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::keys::Key;

pub const PLAIN: Style = Style::new();
pub const HEADING: Style = Style::new().bold();
pub const SELECTED: Style = Style::new().reversed();
/// For the lines at the top and the bottom.
pub const BAR: Style = Style::new().reversed().bold();

pub static HAS_COLOR: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()));

pub fn colored(color: Color) -> Style {
    if *HAS_COLOR { PLAIN.fg(color) } else { PLAIN }
}

/// For a line with this share.
pub fn heat(percent: f64) -> Style {
    match percent {
        5.0.. => colored(Color::Red),
        0.5.. => colored(Color::Green),
        _ => PLAIN,
    }
}

/// Exactly `width` columns: padded, or cut with an ellipsis.
pub fn fit(text: &str, width: usize) -> String {
    let (first, rest) = split_at_column(text, width);
    let kept = if rest.is_empty() || width == 0 {
        first.to_owned()
    } else {
        format!("{}…", split_at_column(first, width - 1).0)
    };
    let padding = " ".repeat(width.saturating_sub(kept.width()));
    kept + &padding
}

/// As much as fits in `width` columns, and the rest.
pub fn split_at_column(text: &str, width: usize) -> (&str, &str) {
    let mut used = 0;
    let end = text.char_indices().find(|(_, character)| {
        used += character.width().unwrap_or(0);
        used > width
    });
    text.split_at(end.map_or(text.len(), |(end, _)| end))
}

/// Breaks at spaces where it can.
pub fn wrap(mut text: &str, width: usize) -> Vec<&str> {
    let mut lines = Vec::new();
    loop {
        let (first, rest) = split_at_column(text, width.max(2));
        if rest.is_empty() {
            lines.push(first);
            return lines;
        }
        let end =
            first.rfind(' ').filter(|&space| space > first.len() / 2).map_or(first.len(), |space| space + 1);
        lines.push(&text[..end]);
        text = &text[end..];
    }
}

/// Fills the first line of `area`, if it has one.
pub fn put(buffer: &mut Buffer, area: Rect, text: &str, style: Style) {
    if !area.is_empty() {
        buffer.set_stringn(area.x, area.y, fit(text, area.width.into()), area.width.into(), style);
    }
}

/// The first lines of `area`, and the rest.
pub fn split_top(area: Rect, lines: u16) -> (Rect, Rect) {
    let height = lines.min(area.height);
    (Rect { height, ..area }, Rect { y: area.y + height, height: area.height - height, ..area })
}

/// Whether `name` holds `wanted`, in any case unless that has a capital.
pub fn matches(name: &str, wanted: &str) -> bool {
    if wanted.is_empty() || wanted.contains(char::is_uppercase) {
        return name.contains(wanted);
    }
    name.as_bytes().windows(wanted.len()).any(|part| part.eq_ignore_ascii_case(wanted.as_bytes()))
}

/// The chosen line of a list, and the part of the list that is on the screen.
#[derive(Default)]
pub struct Cursor {
    pub index: usize,
    pub top: usize,
    height: usize,
    /// How many columns of text are off the left edge.
    shift: usize,
}

impl Cursor {
    /// Says whether it is a key that moves.
    pub fn press(&mut self, key: Key, length: usize) -> bool {
        const COLUMNS_A_STEP: usize = 20;
        let page = self.height.max(1);
        match key {
            Key::Up => self.index = self.index.saturating_sub(1),
            Key::Down => self.index += 1,
            Key::PageUp => {
                (self.index, self.top) = (self.index.saturating_sub(page), self.top.saturating_sub(page))
            }
            Key::PageDown | Key::Char(' ') => (self.index, self.top) = (self.index + page, self.top + page),
            Key::Home => self.index = 0,
            Key::End => self.index = length,
            Key::Char('<') => self.shift = self.shift.saturating_sub(COLUMNS_A_STEP),
            Key::Char('>') => self.shift += COLUMNS_A_STEP,
            _ => return false,
        }
        self.index = self.index.min(length.saturating_sub(1));
        true
    }

    /// Goes to a line, and leaves some room around it.
    pub fn jump(&mut self, index: usize) {
        self.index = index;
        if !(self.top..self.top + self.height).contains(&index) {
            self.top = index.saturating_sub(self.height.max(20) / 2);
        }
    }

    /// Scrolls so that the chosen line is among those to show, and gives them.
    pub fn window(&mut self, height: u16, length: usize) -> Range<usize> {
        self.height = height.into();
        self.index = self.index.min(length.saturating_sub(1));
        self.top = self
            .top
            .min(length.saturating_sub(self.height))
            .clamp((self.index + 1).saturating_sub(self.height.max(1)), self.index);
        self.top..length.min(self.top + self.height)
    }

    /// Draws the lines that `line` makes of the indexes in view. Without focus, none is marked.
    pub fn draw(
        &mut self,
        buffer: &mut Buffer,
        area: Rect,
        length: usize,
        has_focus: bool,
        mut line: impl FnMut(usize) -> (String, Style),
    ) {
        for (index, row) in self.window(area.height, length).zip(area.rows()) {
            let (text, style) = line(index);
            put(
                buffer,
                row,
                self.shifted(&text),
                if has_focus && index == self.index { SELECTED } else { style },
            );
        }
    }

    pub fn shifted<'a>(&self, text: &'a str) -> &'a str {
        split_at_column(text, self.shift).1
    }
}

#[test]
fn wide_characters_are_never_cut_in_half() {
    assert_eq!([6, 5, 4, 1, 0].map(|width| fit("日本語", width)), ["日本語", "日本…", "日… ", "…", ""]);
}
