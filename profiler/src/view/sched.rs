//! `sched latency` and `sched timehist`, with perf's columns and one for the waker.

use std::io::Write;

use anyhow::Result;
use hashbrown::HashMap;

use crate::analysis::scheduling::{Latency, Run, Waker};
use crate::machine::Machine;
use crate::replay::Replay;
use crate::text::{put_number, seconds, share};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Key {
    Runtime,
    Switch,
    Avg,
    Max,
}

fn milliseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e6
}

fn waker_name(waker: Waker, machine: &Machine) -> String {
    match waker {
        Waker::Interrupt => "[interrupt]".to_owned(),
        Waker::Thread(thread) => format!("{}[{}]", machine.comm_name(thread.comm), thread.tid),
    }
}

/// Threads with the same name share a row, unless `by_thread`.
pub fn write_latency(replay: &mut Replay, keys: &[Key], by_thread: bool, out: &mut dyn Write) -> Result<()> {
    let mut tasks = HashMap::<_, Latency>::new();
    replay.for_each_run(|run, _| {
        tasks.entry((run.comm, by_thread.then_some(run.origin.tid))).or_default().add(run);
        Ok(())
    })?;
    let value = |key: &Key, task: &Latency| {
        [task.run_time, task.delays.count, task.delays.mean(), task.delays.longest][*key as usize]
    };
    let mut tasks = Vec::from_iter(tasks);
    tasks.sort_by_cached_key(|(name, task)| {
        (std::cmp::Reverse(keys.iter().map(|key| value(key, task)).collect::<Vec<_>>()), *name)
    });

    let rule = format!(" {}", "-".repeat(160));
    writeln!(out, "\n{rule}")?;
    writeln!(
        out,
        "  Task                  |   Runtime ms  | Switches | Avg delay ms    | Max delay ms    | Max delay start           | Max delay end            | Woken most by"
    )?;
    writeln!(out, "{rule}")?;
    for ((comm, _), task @ Latency { delays, .. }) in &tasks {
        let id = task
            .threads
            .iter()
            .next()
            .filter(|_| task.threads.len() == 1)
            .map_or(format!("({})", task.threads.len()), u32::to_string);
        let waker = task.wakers.iter().max_by_key(|&(waker, count)| (count, waker));
        writeln!(
            out,
            "  {:22}|{:11.3} ms |{:9} | avg:{:8.3} ms | max:{:8.3} ms | max start: {:>12} s | max end: {:>13} s | {}",
            format!("{}:{id}", replay.machine.comm_name(*comm)),
            milliseconds(task.run_time),
            delays.count,
            milliseconds(delays.mean()),
            milliseconds(delays.longest),
            seconds(task.worst_end.saturating_sub(delays.longest)),
            seconds(task.worst_end),
            waker.map_or("-".to_owned(), |(&waker, &count)| format!(
                "{} ({})",
                waker_name(waker, &replay.machine),
                share(count, task.wakers.values().sum())
            )),
        )?;
    }
    let sum =
        |field: fn(&Latency) -> u64| tasks.iter().map(|(_, task)| field(task)).fold(0, u64::saturating_add);
    writeln!(
        out,
        "{rule}\n  TOTAL:                |{:11.3} ms |{:9} |\n{}\n",
        milliseconds(sum(|task| task.run_time)),
        sum(|task| task.delays.count),
        &rule[..52]
    )?;
    Ok(())
}

pub fn write_timehist(replay: &mut Replay, with_state: bool, quiet: bool, out: &mut dyn Write) -> Result<()> {
    let (mut needs_heading, mut line, mut tasks, mut wakers) =
        (!quiet, Vec::new(), HashMap::new(), HashMap::new());
    replay.for_each_run(|Run { origin, comm, length, before, waker }, machine| {
        if std::mem::take(&mut needs_heading) {
            let [title, rule] = if with_state { ["  state", "  -----"] } else { [""; 2] };
            writeln!(out, "           time    cpu  task name                       wait time  sch delay   run time{title}  woken by")?;
            writeln!(out, "                        [tid/pid]                          (msec)     (msec)     (msec)")?;
            writeln!(out, "--------------- ------  ------------------------------  ---------  ---------  ---------{rule}  --------")?;
        }
        line.clear();
        put_decimal(&mut line, origin.time / 1000, 6, 15);
        line.extend_from_slice(b" [");
        put_number(&mut line, origin.cpu.unwrap_or(0), 4, b'0');
        line.extend_from_slice(b"]  ");
        let task = tasks.entry((*comm, origin.tid, origin.pid)).or_insert_with(|| {
            let process = if origin.pid == origin.tid { String::new() } else { format!("/{}", origin.pid) };
            format!("{:30}", format!("{}[{}{process}]", machine.comm_name(*comm), origin.tid))
        });
        line.extend_from_slice(task.as_bytes());
        for nanoseconds in [before.waited, before.delay, *length] {
            line.extend_from_slice(b"  ");
            put_decimal(&mut line, nanoseconds.saturating_add(500) / 1000, 3, 9);
        }
        if with_state {
            write!(line, "  {:>5}", state_letter(before.state))?;
        }
        let waker = wakers
            .entry(*waker)
            .or_insert_with(|| format!("  {}\n", waker.map_or("-".to_owned(), |waker| waker_name(waker, machine))));
        line.extend_from_slice(waker.as_bytes());
        out.write_all(&line)
    })
}

/// With a point before the last `decimals` digits.
fn put_decimal(out: &mut Vec<u8>, number: u64, decimals: usize, width: usize) {
    let unit = 10u64.pow(decimals as u32);
    put_number(out, number / unit, width - decimals - 1, b' ');
    out.push(b'.');
    put_number(out, number % unit, decimals, b'0');
}

/// As `ps` writes a state.
fn state_letter(state: u32) -> char {
    "SDTtXZPX".chars().nth(state.trailing_zeros() as usize).unwrap_or('R')
}
