//! The terminal browser of `report`, `top`, `lock` and `annotate`: a stack of screens on the same data.

mod calls;
mod code;
mod data;
mod flame;
mod held;
mod keys;
mod live;
mod locks;
mod outline;
mod paint;
pub mod screen;
mod table;
mod terminal;
mod text;

use anyhow::Result;
use ratatui::buffer::Buffer;

pub use self::code::CodeScreen;
pub use self::data::{Data, plain_report};
use self::keys::Key;
pub use self::live::{Live, LiveOptions};
pub use self::locks::LockScreen;
use self::paint::{BAR, HEADING, put, split_top, wrap};
use self::screen::{Action, KeyList, Question, Screen};
pub use self::table::TableScreen;
use self::terminal::Event;
pub use self::terminal::{Terminal, is_interactive};
use self::text::TextScreen;
use crate::text::printable;

const COMMON_KEYS: KeyList = &[
    ("Up Down", "Move; also PgUp, PgDn, Space, Home and End"),
    ("< >", "Scroll sideways"),
    ("q Esc", "Go back; q leaves from the first screen"),
    ("Ctrl-C", "Leave at once"),
    ("? h F1", "List the keys"),
];

struct Browser<'a> {
    data: &'a mut Data,
    live: Option<&'a mut Live>,
    /// The last one is shown.
    screens: Vec<Box<dyn Screen>>,
    question: Option<(Question, String)>,
    message: Option<String>,
}

/// Shows the last of `screens`, and the others as the user goes back. Gives the exit status.
pub fn browse(
    mut terminal: Terminal,
    data: &mut Data,
    screens: Vec<Box<dyn Screen>>,
    live: Option<&mut Live>,
) -> Result<u8> {
    let mut browser = Browser { data, live, screens, question: None, message: None };
    browser.refresh();
    let mut is_stale = true;
    while !browser.screens.is_empty() {
        if std::mem::take(&mut is_stale) {
            terminal.draw(|buffer| browser.draw(buffer))?;
        }
        match terminal.next_event(browser.live.as_ref().and_then(|live| live.patience()))? {
            Event::End(status) => return Ok(status),
            Event::Key(key) => {
                browser.press(key);
                is_stale = true;
            }
            Event::Stale => is_stale = true,
            Event::Nothing => {}
        }
        if let Some(live) = &mut browser.live
            && live.update(browser.data)
        {
            if live.has_ended() && !browser.data.has_samples() {
                break;
            }
            browser.refresh();
            is_stale = true;
        }
    }
    Ok(0)
}

/// Browses the table of a whole recording, and then tells what was wrong with it.
pub fn browse_table(mut data: Data) -> Result<u8> {
    let status = if data.has_samples() {
        let table = Box::new(TableScreen::new(&data));
        browse(Terminal::open()?, &mut data, vec![table], None)
    } else {
        log::warn!("there are no samples to show");
        Ok(0)
    };
    data.finish();
    status
}

impl Browser<'_> {
    fn refresh(&mut self) {
        self.screens.iter_mut().for_each(|screen| screen.refresh(self.data));
    }

    fn draw(&mut self, buffer: &mut Buffer) {
        let Some(screen) = self.screens.last_mut() else { return };
        let (title, rest) = split_top(buffer.area, 1);
        let (foot, style) = match (&self.question, &self.message) {
            (Some((Question::Search, text)), _) => (format!("Search: {text}_"), HEADING),
            (Some((Question::PercentLimit, text)), _) => {
                (format!("Leave out rows under this percentage: {text}_"), HEADING)
            }
            (None, Some(message)) => (message.clone(), HEADING),
            (None, None) => (paint::fit(screen.hints(), rest.width.into()), BAR),
        };
        let lines = wrap(&foot, rest.width.into());
        let (body, foot) = split_top(rest, rest.height.saturating_sub(lines.len().min(5) as u16));
        screen.draw(self.data, body, buffer);
        put(buffer, title, &screen.title(self.data), BAR);
        lines.iter().zip(foot.rows()).for_each(|(line, row)| put(buffer, row, line, style));
    }

    fn press(&mut self, key: Key) {
        self.message = None;
        let Some(screen) = self.screens.last_mut() else { return };
        let action = match self.question.take() {
            Some((question, text)) if key == Key::Enter => {
                screen.answer(question, printable(text.as_bytes()).into(), self.data)
            }
            Some(_) if key == Key::Escape => return,
            Some((question, mut text)) => {
                match key {
                    Key::Char(character) => text.push(character),
                    Key::Backspace => drop(text.pop()),
                    _ => {}
                }
                return self.question = Some((question, text));
            }
            None => screen.press(key, self.data),
        };
        let action =
            action.map(|action| if matches!(action, Action::Pass) { self.press_common(key) } else { action });
        match action {
            Ok(Action::Done | Action::Pass) => {}
            Ok(Action::Refresh) => self.refresh(),
            Ok(Action::Open(mut screen)) => {
                screen.refresh(self.data);
                self.screens.push(screen);
            }
            Ok(Action::Ask(question)) => self.question = Some((question, String::new())),
            Ok(Action::Say(message)) => self.message = Some(message),
            Err(error) => self.message = Some(format!("{error:#}")),
        }
    }

    fn press_common(&mut self, key: Key) -> Action {
        match key {
            Key::Char('q') => drop(self.screens.pop()),
            Key::Escape | Key::Left if self.screens.len() > 1 => drop(self.screens.pop()),
            Key::Char('?' | 'h' | 'm') | Key::F1 => {
                let own = self.screens.last().map(|screen| screen.keys());
                let lists =
                    own.into_iter().chain(self.live.as_ref().map(|_| live::KEYS)).chain([COMMON_KEYS]);
                let lines = lists.flatten().map(|(keys, effect)| format!(" {keys:<12} {effect}"));
                return Action::Open(Box::new(TextScreen::new("Keys", lines.collect())));
            }
            Key::Tab | Key::BackTab if self.data.event_count() == 1 => {
                return Action::Say("there is no other event with samples".to_owned());
            }
            Key::Tab | Key::BackTab => {
                self.data.switch_event(if key == Key::Tab { 1 } else { -1 });
                return Action::Refresh;
            }
            _ => self.live.iter_mut().for_each(|live| live.press(key, self.data)),
        }
        Action::Done
    }
}
