//! How soon the browser shows and answers, and what `top` costs.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::measure::medians;
use super::{Bench, Goal, PERF, PROF, print_row, reading};

/// In the titles of both tools' tables.
const FIRST_SCREEN: &[u8] = b"Children";
/// prof ends each screen that it sends by resetting the style.
const END_OF_SCREEN: &[u8] = b"\x1b[49m\x1b[59m\x1b[0m";
const PATIENCE: Duration = Duration::from_secs(60);
/// perf is stopped once it has taken so many times as long as prof.
const CAP: f64 = 20.0;
const FRAME_MS: f64 = 16.0;
const TOP_TIME: Duration = Duration::from_secs(20);

/// A tour of the screens: move, unfold, order by Self, unfold the hottest function and then all, its
/// calls, its code, zoom, search and the flame graph.
const TOUR: &[&str] = &[
    "\x1b[B", "+", "\x1b[6~", "\x1b[F", "\x1b[H", "o", "+", "E", "\x1b[6~", "\x1b[6~", "C", "\x1b[H", "c",
    "+", "q", "\r", "\t", "q", "t", "d", "d", "t", "/", "a", "\r", "/", "\r", "g", "\x1b[B", "\x1b[B", "\r",
    "\x1b[6~", "q", "o",
];

/// A process group, which ends when this is dropped.
struct Group(Child);

/// A command on a pseudo-terminal.
struct Session {
    group: Group,
    master: File,
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}

impl Session {
    fn start(command: impl Into<Command>) -> Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags)?;
        unlockpt(&master)?;
        tcsetwinsize(&master, Winsize { ws_row: 50, ws_col: 160, ws_xpixel: 0, ws_ypixel: 0 })?;
        let (slave, mut command) = (ioctl_tiocgptpeer(&master, flags)?, command.into());
        command.env("TERM", "xterm").stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
        let take_terminal = || {
            Ok(rustix::process::setsid()
                .and_then(|_| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?)
        };
        // SAFETY: between `fork` and `exec` there are only two system calls.
        let child = unsafe { command.pre_exec(take_terminal) }.spawn()?;
        Ok(Self { group: Group(child), master: master.into() })
    }

    /// Reads until `text` has come and says so, or until the time is up.
    fn read_until(&mut self, text: &[u8], patience: Duration) -> Result<bool> {
        let (start, mut seen, mut bytes) = (Instant::now(), Vec::new(), vec![0; 64 << 10]);
        while let Some(left) = patience.checked_sub(start.elapsed()) {
            if poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&Timespec::try_from(left)?))? > 0 {
                let ended = || format!("it ended after: {}", String::from_utf8_lossy(&seen));
                let length = self.master.read(&mut bytes).with_context(ended)?;
                let from = seen.len().saturating_sub(text.len());
                seen.extend(&bytes[..length]);
                if seen[from..].windows(text.len()).any(|part| part == text) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Takes in whatever comes for a while.
    fn watch(&mut self, time: Duration) -> Result<()> {
        self.read_until(b"\0never", time).map(drop)
    }

    /// Of all its threads.
    fn cpu_seconds(&self) -> f64 {
        // SAFETY: each call gets memory of the type that it fills.
        let time = unsafe {
            let (mut clock, mut time) = (0, std::mem::zeroed::<libc::timespec>());
            libc::clock_getcpuclockid(self.group.0.id().cast_signed(), &mut clock);
            libc::clock_gettime(clock, &mut time);
            time
        };
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    }
}

pub fn terminal(bench: &Bench) -> Result<()> {
    browser(bench)?;
    top(bench)
}

fn browser(bench: &Bench) -> Result<()> {
    let (file, samples) = (reading::MILLION_FILE, reading::make_million_file(bench)?);
    let open = |side, patience| {
        let start = Instant::now();
        let mut session = Session::start(bench.tool(side).args(["report", "--tui", "-i", file]))?;
        let has_shown = session.read_until(FIRST_SCREEN, patience)?;
        anyhow::Ok((start.elapsed(), has_shown.then_some(session)))
    };
    let tour = |_| {
        let (first, session) = open(PROF, PATIENCE)?;
        let mut session = session.context("prof showed no table")?;
        let answer = |key: &&str| {
            session.watch(Duration::from_millis(30))?;
            let start = Instant::now();
            session.master.write_all(key.as_bytes())?;
            ensure!(session.read_until(END_OF_SCREEN, PATIENCE)?, "prof did not answer {key:?}");
            Ok(start.elapsed().as_secs_f64() * 1e3)
        };
        Ok((first, TOUR.iter().map(answer).collect::<Result<Vec<_>>>()?))
    };
    let mut tours = (0..3).map(tour).collect::<Result<Vec<_>>>()?;
    tours.sort_by_key(|(first, _)| *first);
    let ours = tours[1].0;
    let (perfs, shown) = open(PERF, ours.mul_f64(CAP))?;
    let note = if shown.is_some() { "" } else { " (perf was stopped)" };
    let what = format!("The browser's first screen, on {:.1} million samples{note}", samples / 1e6);
    print_row(&what, "ms", [perfs, ours].map(|time| Some(time.as_secs_f64() * 1e3)), Goal::Ratio(10.0));

    let median_of_key = |key: usize| {
        let mut times: Vec<f64> = tours.iter().map(|(_, times)| times[key]).collect();
        times.sort_by(f64::total_cmp);
        times[1]
    };
    let slowest = (0..TOUR.len()).map(median_of_key).fold(0.0, f64::max);
    print_row(
        &format!("… the slowest of {} keys", TOUR.len()),
        "ms",
        [None, Some(slowest)],
        Goal::AtMost(FRAME_MS),
    );
    Ok(())
}

/// The watched program is a compiler's worth of distinct stacks, with frame pointers for perf's sake.
fn top(bench: &Bench) -> Result<()> {
    let source = super::workload("typecheck.go");
    xshell::cmd!(bench.sh, "go build -o typecheck {source}").quiet().run()?;
    let mut workload: Command = bench.sh.cmd(bench.sh.current_dir().join("typecheck")).into();
    let workload = Group(workload.env("GOMAXPROCS", "1").stdin(Stdio::null()).process_group(0).spawn()?);
    let cost = |side| {
        let command = bench.tool(side).args(["top", "-g", "-e", "cpu-clock", "-F", "999", "-p"]);
        let mut session = Session::start(command.arg(workload.0.id().to_string()))?;
        ensure!(session.read_until(b"runtime.", PATIENCE)?, "top showed no function");
        session.watch(TOP_TIME)?;
        Ok(session.cpu_seconds() * 1e3)
    };
    let what = format!(
        "CPU time of `top -g -p PID` at 999 Hz, from its start to {} s after its first rows",
        TOP_TIME.as_secs()
    );
    print_row(&what, "ms", medians(cost, |&time| time)?.map(Some), Goal::Ratio(2.0));
    Ok(())
}
