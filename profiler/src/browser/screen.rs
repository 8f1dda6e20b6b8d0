//! What each screen of the browser can do, and ask for.

use anyhow::Result;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

use super::data::Data;
use super::keys::Key;

/// Keys, and what they do.
pub(super) type KeyList = &'static [(&'static str, &'static str)];

pub trait Screen {
    fn title(&self, data: &Data) -> String;
    /// The few keys that the last line has room for.
    fn hints(&self) -> &'static str;
    fn keys(&self) -> KeyList;
    fn draw(&mut self, data: &Data, area: Rect, buffer: &mut Buffer);
    /// An error is shown, and the browser goes on.
    fn press(&mut self, key: Key, data: &mut Data) -> Result<Action>;
    /// Takes what was typed after an [`Action::Ask`].
    fn answer(&mut self, _question: Question, _text: String, _data: &mut Data) -> Result<Action> {
        Ok(Action::Done)
    }
    /// The samples, the event or the zoom have changed. Also comes before the first `draw`.
    fn refresh(&mut self, _data: &Data) {}
}

pub enum Action {
    Done,
    /// The key means nothing to this screen.
    Pass,
    /// The data has changed.
    Refresh,
    Open(Box<dyn Screen>),
    Ask(Question),
    Say(String),
}

#[derive(Clone, Copy)]
pub enum Question {
    Search,
    PercentLimit,
}
