//! Runs a script in a real pseudo-terminal, and reads its screen as a terminal would show it.

use std::fs::File;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use super::Sandbox;

pub const DOWN: &str = "\x1b[B";
pub const LEFT: &str = "\x1b[D";
pub const ESCAPE: &str = "\x1b";
const PATIENCE: Duration = Duration::from_secs(60);

/// Dropping it hangs up on the script.
pub struct Terminal {
    master: File,
    slave: File,
    parser: vt100::Parser,
    /// All that has been written to it.
    pub bytes: Vec<u8>,
}

impl Terminal {
    /// At 80x24, under a shell with job control that prints the exit status as `status N.` at the end.
    pub fn start(sandbox: &Sandbox, script: &str) -> Self {
        let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let path = ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
        let slave = rustix::fs::open(&path, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty());
        let (master, slave) = (master.into(), slave.unwrap().into());
        let mut terminal = Self { master, slave, parser: vt100::Parser::default(), bytes: Vec::new() };
        terminal.resize(80, 24);
        sandbox.write("terminal.sh", format!("set -m\n{script}\necho \"status $?.\"; read"));
        sandbox.ok(&format!(
            "env -u NO_COLOR TERM=xterm setsid -f --ctty bash -c \"$(cat terminal.sh)\" <>{path} >&0 2>&0"
        ));
        terminal
    }

    pub fn resize(&mut self, columns: u16, rows: u16) -> &mut Self {
        self.parser.screen_mut().set_size(rows.try_into().unwrap(), columns.try_into().unwrap());
        tcsetwinsize(&self.master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
        self
    }

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.master.write_all(keys.as_bytes()).unwrap();
        self
    }

    pub fn screen(&self) -> &vt100::Screen {
        self.parser.screen()
    }

    pub fn lines(&self) -> Vec<String> {
        self.screen().rows(0, self.screen().size().1.get()).map(|line| line.trim_end().to_owned()).collect()
    }

    #[track_caller]
    pub fn wait(&mut self, what: &str, holds: impl Fn(&Self) -> bool) -> &mut Self {
        let (start, mut bytes) = (Instant::now(), vec![0; 64 << 10]);
        while !holds(self) {
            assert!(start.elapsed() < PATIENCE, "waited for {what}, but got:\n{}", self.lines().join("\n"));
            let pause = Timespec::try_from(Duration::from_millis(50)).unwrap();
            if poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&pause))
                .is_ok_and(|ready| ready > 0)
            {
                let length = self.master.read(&mut bytes).unwrap();
                self.parser.process(&bytes[..length]);
                self.bytes.extend(&bytes[..length]);
            }
        }
        self
    }

    /// Waits for a regular expression to match the screen, and gives what its first group matched.
    #[track_caller]
    pub fn find(&mut self, pattern: &str) -> String {
        let pattern = regex_lite::Regex::new(&format!("(?m){pattern}")).unwrap();
        let text = self
            .wait(pattern.as_str(), |terminal| pattern.is_match(&terminal.lines().join("\n")))
            .lines()
            .join("\n");
        pattern.captures(&text).unwrap().get(1).map_or("", |group| group.as_str()).to_owned()
    }

    #[track_caller]
    pub fn shows(&mut self, pattern: &str) -> &mut Self {
        self.find(pattern);
        self
    }

    #[track_caller]
    pub fn lacks(&mut self, text: &str) -> &mut Self {
        self.wait(&format!("{text} to go"), |terminal| !terminal.lines().join("\n").contains(text))
    }

    /// Waits for the shell to print the status, on a terminal that is as it was.
    #[track_caller]
    pub fn is_given_back(&mut self, status: u8) -> &mut Self {
        self.shows(&format!(r"status {status}\."));
        let modes = tcgetattr(&self.slave).unwrap().local_modes;
        assert!(modes.contains(LocalModes::ECHO | LocalModes::ICANON));
        assert!(!self.screen().alternate_screen() && !self.screen().hide_cursor());
        self
    }
}
