//! Takes over the terminal, and gives it back however the browser ends.

use std::fs::File;
use std::io::{self, IsTerminal, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
use ratatui::backend::{Backend, CrosstermBackend};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

use super::held::HeldOutput;
use super::keys::{self, Key};

/// The other screen, without a cursor, and with long lines cut.
const ENTER: &[u8] = b"\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &[u8] = b"\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l";
const CLEAR: &[u8] = b"\x1b[0m\x1b[2J";
/// With nothing after it for so long, an escape is the key and not the start of another.
const ESCAPE_DELAY: Duration = Duration::from_millis(10);

pub enum Event {
    Key(Key),
    /// The screen must be drawn again.
    Stale,
    Nothing,
    /// With the exit status.
    End(u8),
}

pub struct Terminal {
    input: File,
    output: File,
    modes: Termios,
    /// A byte for each signal.
    signals: PipeReader,
    unread: Vec<u8>,
    /// What is on the screen, if that is known.
    shown: Option<Buffer>,
    held: Option<HeldOutput>,
}

/// Whether somebody is there to use a browser.
pub fn is_interactive() -> bool {
    io::stdin().is_terminal()
        && io::stdout().is_terminal()
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// The stream if it is a terminal, and else that of the process.
fn terminal_of(stream: impl AsFd) -> Result<File> {
    if stream.as_fd().is_terminal() {
        return Ok(stream.as_fd().try_clone_to_owned()?.into());
    }
    File::options()
        .read(true)
        .write(true)
        .open("/dev/tty")
        .ok()
        .context("there is no terminal for the browser: use --stdio")
}

impl Terminal {
    pub fn open() -> Result<Self> {
        let (input, output) = (terminal_of(io::stdin())?, terminal_of(io::stdout())?);
        let (modes, signals) = (tcgetattr(&input)?, catch_signals()?);
        // The keys are not for a command that we start.
        if io::stdin().is_terminal() {
            rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        }
        let mut terminal = Self {
            input,
            output,
            modes,
            signals,
            unread: Vec::new(),
            shown: None,
            held: HeldOutput::start()?,
        };
        terminal.enter().context("cannot set up the terminal: use --stdio")?;
        Ok(terminal)
    }

    fn enter(&mut self) -> io::Result<()> {
        let mut raw = self.modes.clone();
        raw.make_raw();
        raw.local_modes |= LocalModes::ISIG;
        tcsetattr(&self.input, OptionalActions::Now, &raw)?;
        self.shown = None;
        self.output.write_all(ENTER)
    }

    /// Fails only if the terminal is gone.
    fn leave(&mut self) {
        let _ = self.output.write_all(LEAVE);
        let _ = tcsetattr(&self.input, OptionalActions::Now, &self.modes);
    }

    fn suspend(&mut self) -> io::Result<()> {
        self.leave();
        // SAFETY: a zeroed `sigaction` is the default action, and ours is put back as it was. Unlike
        // SIGSTOP, that action does nothing where no shell could continue us.
        unsafe {
            let mut ours = std::mem::zeroed();
            libc::sigaction(SIGTSTP, &std::mem::zeroed(), &mut ours);
            libc::raise(SIGTSTP);
            libc::sigaction(SIGTSTP, &ours, std::ptr::null_mut());
        }
        self.enter()
    }

    /// Sends what `paint` has made different from the last time.
    pub fn draw(&mut self, paint: impl FnOnce(&mut Buffer)) -> io::Result<()> {
        // A serial line does not know its size.
        let size = tcgetwinsize(&self.output).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0);
        let area = size.map_or(Rect::new(0, 0, 80, 24), |size| Rect::new(0, 0, size.ws_col, size.ws_row));
        let (mut next, mut bytes) = (Buffer::empty(area), Vec::new());
        paint(&mut next);
        let shown = self.shown.take().filter(|shown| shown.area == area).unwrap_or_else(|| {
            bytes.extend(CLEAR);
            Buffer::empty(area)
        });
        CrosstermBackend::new(&mut bytes).draw(shown.diff(&next).into_iter())?;
        self.shown = Some(next);
        self.output.write_all(&bytes)
    }

    /// Waits for at most `patience`, or without one for good.
    pub fn next_event(&mut self, patience: Option<Duration>) -> io::Result<Event> {
        self.held.as_ref().map(HeldOutput::trim);
        while let Some((key, length)) = keys::decode(&self.unread) {
            self.unread.drain(..length);
            match key {
                Some(Key::Redraw) => return self.on_signal(SIGWINCH),
                Some(key) => return Ok(Event::Key(key)),
                None => {}
            }
        }
        let is_escape = self.unread == [0x1b];
        let patience = if is_escape { Some(ESCAPE_DELAY) } else { patience };
        let mut sources =
            [PollFd::new(&self.signals, PollFlags::IN), PollFd::new(&self.input, PollFlags::IN)];
        match poll(&mut sources, patience.and_then(|time| Timespec::try_from(time).ok()).as_ref()) {
            Err(rustix::io::Errno::INTR) => return Ok(Event::Nothing),
            result => result?,
        };
        let mut bytes = [0; 256];
        match sources.map(|source| !source.revents().is_empty()) {
            [true, _] => {
                self.signals.read_exact(&mut bytes[..1])?;
                return self.on_signal(bytes[0].into());
            }
            [_, true] => match self.input.read(&mut bytes) {
                Ok(length @ 1..) => self.unread.extend(&bytes[..length]),
                _ => return self.on_signal(SIGHUP),
            },
            _ if is_escape => {
                self.unread.clear();
                return Ok(Event::Key(Key::Escape));
            }
            _ => {}
        }
        Ok(Event::Nothing)
    }

    fn on_signal(&mut self, signal: libc::c_int) -> io::Result<Event> {
        match signal {
            SIGWINCH => self.shown = None,
            SIGTSTP => self.suspend()?,
            // After SIGSTOP, the shell has had the terminal.
            SIGCONT => self.enter()?,
            SIGINT => return Ok(Event::End(0)),
            _ => return Ok(Event::End(128 + signal as u8)),
        }
        Ok(Event::Stale)
    }
}

impl Drop for Terminal {
    /// The messages that were held back follow, as their field is dropped.
    fn drop(&mut self) {
        self.leave();
    }
}

fn catch_signals() -> io::Result<PipeReader> {
    let (reader, writer) = io::pipe()?;
    rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK)?;
    let writer = Arc::new(writer);
    for signal in [SIGWINCH, SIGTSTP, SIGCONT, SIGINT, SIGQUIT, SIGTERM, SIGHUP] {
        let writer = writer.clone();
        // SAFETY: the action makes one system call, which does not block.
        unsafe {
            signal_hook_registry::register(signal, move || _ = rustix::io::write(&*writer, &[signal as u8]))
        }?;
    }
    Ok(reader)
}
