//! Runs one command, and measures it.

use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

pub struct Run {
    pub seconds: f64,
    /// Of the process itself, without its children.
    pub cpu_seconds: f64,
    pub peak_bytes: f64,
    pub stdout: String,
    pub stderr: String,
}

/// Unless `keep_output`, standard output goes to /dev/null.
pub fn run(command: impl Into<Command>, keep_output: bool) -> Result<Run> {
    let (mut command, mut files) = (command.into(), [tempfile::tempfile()?, tempfile::tempfile()?]);
    command.stdin(Stdio::null()).stdout(if keep_output {
        files[0].try_clone()?.into()
    } else {
        Stdio::null()
    });
    let start = Instant::now();
    #[allow(clippy::zombie_processes, reason = "wait4 reaps it")]
    let pid = command
        .stderr(files[1].try_clone()?)
        .spawn()
        .with_context(|| format!("cannot run {command:?}"))?
        .id();
    // SAFETY: each call gets memory of the type that it fills. A zombie's CPU clock can still be read.
    let (seconds, cpu, status, usage) = unsafe {
        let (mut clock, mut status, mut cpu, mut usage) =
            (0, 0, std::mem::zeroed::<libc::timespec>(), std::mem::zeroed::<libc::rusage>());
        libc::waitid(libc::P_PID, pid, &mut std::mem::zeroed(), libc::WEXITED | libc::WNOWAIT);
        let seconds = start.elapsed().as_secs_f64();
        libc::clock_getcpuclockid(pid.cast_signed(), &mut clock);
        libc::clock_gettime(clock, &mut cpu);
        libc::wait4(pid.cast_signed(), &mut status, 0, &mut usage);
        (seconds, cpu, status, usage)
    };
    let [stdout, stderr] = files.each_mut().map(|file| {
        let mut bytes = Vec::new();
        file.rewind()
            .and_then(|()| file.read_to_end(&mut bytes))
            .map(|_| String::from_utf8_lossy(&bytes).into_owned())
    });
    let (stdout, stderr) = (stdout?, stderr?);
    ensure!(status == 0, "{command:?} failed: {stderr}");
    Ok(Run {
        seconds,
        cpu_seconds: cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9,
        peak_bytes: usage.ru_maxrss as f64 * 1024.0,
        stdout,
        stderr,
    })
}

/// Takes turns between the sides for five rounds, and gives each side's median by `key`. A side stops
/// once it has taken 20 seconds.
pub fn medians<T, const SIDES: usize>(
    mut measure: impl FnMut(usize) -> Result<T>,
    key: impl Fn(&T) -> f64,
) -> Result<[T; SIDES]> {
    let mut all: [Vec<T>; SIDES] = std::array::from_fn(|_| Vec::new());
    let mut spent = [0.0; SIDES];
    for _ in 0..5 {
        for (side, (results, spent)) in
            all.iter_mut().zip(&mut spent).enumerate().filter(|(_, (_, spent))| **spent < 20.0)
        {
            let start = Instant::now();
            results.push(measure(side)?);
            *spent += start.elapsed().as_secs_f64();
        }
    }
    Ok(all.map(|mut results| {
        results.sort_by(|a, b| key(a).total_cmp(&key(b)));
        results.swap_remove((results.len() - 1) / 2)
    }))
}

/// The number that stands just before `words`.
pub fn number_before(text: &str, words: &str) -> Result<f64> {
    let number =
        text.split_once(words).and_then(|(before, _)| before.rsplit([' ', '(']).next()?.parse().ok());
    number.with_context(|| format!("no number before '{words}' in: {text}"))
}
