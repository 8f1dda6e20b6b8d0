//! Runs `stat`: counts over a command's runs or a target's life, in one piece or in intervals.

use std::ffi::OsString;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::capture::command::Child;
use crate::capture::counters::{Counters, Reading};
use crate::capture::{Ending, Live, TOOL_KIND};
use crate::view::stat::{Row, Stat, Style, Times};

pub struct Settings {
    pub command: Vec<OsString>,
    /// What is counted, for the heading.
    pub subject: String,
    /// Zero is until a signal.
    pub runs: u64,
    pub delay: Option<Duration>,
    pub duration: Option<Duration>,
    pub interval: Option<Duration>,
    pub max_intervals: Option<u64>,
}

struct Run<'a> {
    settings: &'a Settings,
    counters: Counters,
    live: Live,
    rows: Vec<Row>,
    times: Times,
}

/// Gives the exit status that is to be ours.
pub fn run(settings: &Settings, counters: Counters, style: &Style, out: &mut dyn Write) -> Result<u8> {
    let mut run = Run { settings, counters, live: Live::new()?, rows: Vec::new(), times: Times::default() };
    let mut status = 0;
    for _ in 0..if settings.runs == 0 { u64::MAX } else { settings.runs } {
        let ending;
        (ending, status) = run.once(style, out)?;
        if matches!(ending, Ending::Keyboard | Ending::Signal) {
            break;
        }
    }
    if settings.interval.is_none() {
        Stat { style, specs: &run.counters.specs }.write_totals(
            &settings.subject,
            &run.rows,
            &run.times,
            out,
        )?;
    }
    out.flush()?;
    Ok(status)
}

/// In user space and in the kernel, of the commands that have been waited for.
fn children_cpu_time() -> [f64; 2] {
    // SAFETY: the structure is plain numbers, which the call fills.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime].map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6)
}

impl Run<'_> {
    fn once(&mut self, style: &Style, out: &mut dyn Write) -> Result<(Ending, u8)> {
        let Settings { command, delay, duration, interval, max_intervals, .. } = self.settings;
        let mut child = (!command.is_empty()).then(|| Child::fork(command, false)).transpose()?;
        self.counters.open(child.as_ref().map(Child::pid), delay.is_none())?;
        let (specs, cpu_before) = (self.counters.specs.clone(), children_cpu_time());
        let stat = Stat { style, specs: &specs };
        if delay.is_none() && !self.counters.target.is_empty() {
            self.counters.set_counting(true)?;
        }
        let mut start = Instant::now();
        child.as_mut().map(Child::release).transpose()?;
        let mut ending = None;
        if let Some(delay) = delay {
            ending = self.live.wait(child.as_ref(), &self.counters.target, Some(start + *delay))?;
            self.counters.set_counting(true)?;
            start = Instant::now();
        }

        let (mut before, mut last, mut intervals) =
            (vec![Reading::default(); self.counters.all.len()], Duration::ZERO, 0);
        let ending = loop {
            let next =
                interval.map(|interval| interval * (intervals as u32 + 1)).into_iter().chain(*duration).min();
            if ending.is_none() {
                ending =
                    self.live.wait(child.as_ref(), &self.counters.target, next.map(|next| start + next))?;
            }
            let now = start.elapsed();
            intervals += 1;
            let is_over = duration.is_some_and(|duration| now >= duration)
                || max_intervals.is_some_and(|most| intervals >= most);
            if interval.is_some() {
                self.rows.clear();
                self.add_counts(&mut before, now - last);
                stat.write_interval(
                    intervals - 1,
                    now.as_secs_f64(),
                    (now - last).as_secs_f64(),
                    &self.rows,
                    out,
                )?;
                out.flush()?;
            }
            last = now;
            if let Some(ending) = ending.or(is_over.then_some(Ending::Complete)) {
                break ending;
            }
        };
        self.counters.set_counting(false)?;
        let status = child.map(|child| self.live.reap(child, ending)).transpose()?;
        let cpu = children_cpu_time();
        self.times.cpu = status
            .filter(|_| self.counters.target.is_empty())
            .map(|_| [cpu[0] - cpu_before[0], cpu[1] - cpu_before[1]]);
        self.times.elapsed.add(last.as_secs_f64());
        self.add_counts(&mut before, last);
        Ok((ending, status.unwrap_or(0)))
    }

    /// Adds to the rows what has been counted since `before`, and updates that.
    fn add_counts(&mut self, before: &mut [Reading], elapsed: Duration) {
        for (index, (counter, before)) in self.counters.all.iter().zip(before).enumerate() {
            let (now, attr) = (counter.read(), &self.counters.specs[counter.event].attr);
            let mut new = Reading {
                count: now.count - before.count,
                enabled: now.enabled - before.enabled,
                running: now.running - before.running,
            };
            *before = now;
            if attr.kind == TOOL_KIND {
                let seconds = [
                    Some(elapsed.as_secs_f64()),
                    self.times.cpu.map(|cpu| cpu[0]),
                    self.times.cpu.map(|cpu| cpu[1]),
                ][attr.config as usize];
                let time = seconds.map_or(0, |_| elapsed.as_nanos() as u64);
                new = Reading { count: (seconds.unwrap_or(0.0) * 1e9) as u64, enabled: time, running: time };
            }
            // Each run has the same rows, unless threads have come or gone.
            let is_own = |row: &Row| row.event == counter.event && row.place == counter.place;
            let known = if self.times.elapsed.count > 1 {
                self.rows
                    .get(index)
                    .filter(|row| is_own(row))
                    .map(|_| index)
                    .or_else(|| self.rows.iter().position(is_own))
            } else {
                None
            };
            let index = known.unwrap_or_else(|| {
                self.rows.push(Row::new(counter.event, counter.place.clone(), counter.is_supported));
                self.rows.len() - 1
            });
            self.rows[index].add(new);
        }
    }
}
