//! Load for the scheduler, of the two kinds that `perf bench sched` makes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, WaitOptions};

/// Each group has so many senders, and as many receivers.
pub const GROUP_SIZE: usize = 20;
const MESSAGE: [u8; 100] = [0; 100];

type Task = Box<dyn FnOnce() -> io::Result<()> + Send>;

/// The reading end and the writing end.
fn channel(is_pipe: bool) -> io::Result<(File, File)> {
    let (from, to): (OwnedFd, OwnedFd) = if is_pipe {
        io::pipe().map(|(a, b)| (a.into(), b.into()))?
    } else {
        UnixStream::pair().map(|(a, b)| (a.into(), b.into()))?
    };
    Ok((from.into(), to.into()))
}

/// Two tasks pass a number to and fro.
pub fn pipe(rounds: u32, as_threads: bool) -> Result<Duration> {
    let ((mut from_first, mut to_second), (mut from_second, mut to_first)) = (channel(true)?, channel(true)?);
    let first = move || {
        (0..rounds)
            .try_for_each(|_| to_second.write_all(&[0; 4]).and_then(|()| from_second.read_exact(&mut [0; 4])))
    };
    let second = move || {
        (0..rounds)
            .try_for_each(|_| from_first.read_exact(&mut [0; 4]).and_then(|()| to_first.write_all(&[0; 4])))
    };
    run(vec![Box::new(first), Box::new(second)], as_threads)
}

/// In each group, each sender sends `rounds` messages to each receiver.
pub fn messaging(groups: u32, rounds: u32, is_pipe: bool, as_threads: bool) -> Result<Duration> {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let mut tasks = Vec::<Task>::new();
    for _ in 0..groups {
        let channels = (0..GROUP_SIZE)
            .map(|_| channel(is_pipe))
            .collect::<io::Result<Vec<_>>>()
            .context("too many groups")?;
        let (inboxes, outboxes): (Vec<_>, Vec<_>) = channels.into_iter().unzip();
        let (messages, outboxes) = (u64::from(rounds) * GROUP_SIZE as u64, std::sync::Arc::new(outboxes));
        for mut inbox in inboxes {
            let outboxes = outboxes.clone();
            tasks.push(Box::new(move || {
                (0..messages).try_for_each(|_| inbox.read_exact(&mut [0; MESSAGE.len()]))
            }));
            tasks.push(Box::new(move || {
                (0..rounds)
                    .try_for_each(|_| outboxes.iter().try_for_each(|mut outbox| outbox.write_all(&MESSAGE)))
            }));
        }
    }
    run(tasks, as_threads)
}

/// Starts all tasks, lets them go at once, and times them.
fn run(tasks: Vec<Task>, as_threads: bool) -> Result<Duration> {
    let (count, (gate, mut opener)) = (tasks.len(), channel(true)?);
    let gate = std::sync::Arc::new(gate);
    let (mut threads, mut unused) = (Vec::new(), Vec::new());
    for task in tasks {
        let gate = gate.clone();
        let task = move || (&*gate).read_exact(&mut [0]).and_then(|()| task());
        if as_threads {
            threads.push(std::thread::Builder::new().spawn(task).context("cannot start a thread")?);
            continue;
        }
        // SAFETY: this process has one thread, and the child never returns.
        match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error()).context("cannot start a process"),
            0 => {
                drop(opener);
                // SAFETY: ends the child without the parent's clean-up.
                unsafe { libc::_exit(task().is_err().into()) }
            }
            _ => unused.push(task),
        }
    }
    let start = Instant::now();
    opener.write_all(&vec![0; count])?;
    threads.into_iter().try_for_each(|thread| thread.join().expect("a task does not panic"))?;
    for _ in unused {
        ensure!(
            rustix::process::wait(WaitOptions::empty())?
                .is_some_and(|(_, status)| status.exit_status() == Some(0)),
            "a task failed"
        );
    }
    Ok(start.elapsed())
}
