//! What `trace` shows at its end: each thread's system calls, and how long a function's calls took.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::json;

use super::table::{duration, write_histogram};
use crate::analysis::Hit;
use crate::analysis::durations::{Histogram, Spread};
use crate::machine::Machine;
use crate::text::{count, json_text};
use crate::tracepoint::syscalls::Signature;

/// For each system call, its durations in milliseconds and its failures.
type Calls = BTreeMap<String, (Spread, u64)>;

#[derive(Default)]
pub struct Summary {
    /// By id: the thread's last name, and its calls.
    threads: BTreeMap<u32, (String, Calls)>,
    /// By event.
    latencies: BTreeMap<usize, Histogram>,
}

impl Summary {
    pub fn add_syscall(
        &mut self,
        hit: &Hit,
        machine: &Machine,
        signature: &Signature,
        nanoseconds: u64,
        has_failed: bool,
    ) {
        let (name, calls) = self.threads.entry(hit.origin.tid).or_default();
        machine.comm_name(hit.comm).clone_into(name);
        let (spread, failures) = match calls.get_mut(&signature.name) {
            Some(known) => known,
            None => calls.entry(signature.name.clone()).or_default(),
        };
        spread.add(nanoseconds as f64 / 1e6);
        *failures += u64::from(has_failed);
    }

    pub fn add_latency(&mut self, event: usize, nanoseconds: u64) {
        self.latencies.entry(event).or_default().add(nanoseconds);
    }

    pub fn write_syscalls(&self, is_json: bool, out: &mut dyn Write) -> io::Result<()> {
        let calls_of = |calls: &Calls| calls.values().map(|(spread, _)| spread.count).sum::<u64>();
        let mut threads: Vec<_> =
            self.threads.iter().map(|(tid, (name, calls))| (calls_of(calls), tid, name, calls)).collect();
        threads.sort_by_key(|&(count, ..)| count);
        let all: u64 = threads.iter().map(|(count, ..)| count).sum();
        if !is_json {
            writeln!(out, "\n Summary of events:\n")?;
        }
        for (count, tid, name, calls) in threads {
            let mut calls: Vec<_> = calls.iter().collect();
            calls.sort_by(|(_, (a, _)), (_, (b, _))| b.total().total_cmp(&a.total()));
            if !is_json {
                // An entry and an exit are two events to perf.
                writeln!(
                    out,
                    " {name} ({tid}), {} events, {:.1}%\n",
                    2 * count,
                    100.0 * count as f64 / all as f64
                )?;
                writeln!(
                    out,
                    "   syscall            calls  errors  total       min       avg       max       stddev"
                )?;
                writeln!(
                    out,
                    "                                     (msec)    (msec)    (msec)    (msec)        (%)"
                )?;
                writeln!(
                    out,
                    "   --------------- --------  ------ -------- --------- --------- ---------     ------"
                )?;
            }
            for (call, (spread @ Spread { count, mean, least, most, .. }, failures)) in calls {
                if is_json {
                    let [total, least, most] =
                        [spread.total(), *least, *most].map(|time| (time * 1e6).round() as u64);
                    let row = json!({ "summary": call, "comm": name, "tid": tid, "calls": count, "errors": failures, "total_ns": total, "shortest_ns": least, "longest_ns": most });
                    writeln!(out, "{}", json_text(&row))?;
                } else {
                    writeln!(
                        out,
                        "   {call:<15} {count:8} {failures:6} {:9.3} {least:9.3} {mean:9.3} {most:9.3} {:9.2}%",
                        spread.total(),
                        spread.percent_error()
                    )?;
                }
            }
            out.write_all(if is_json { b"" } else { b"\n\n" })?;
        }
        Ok(())
    }

    /// `names` are those of all events.
    pub fn write_latencies<'a>(
        &self,
        names: impl Iterator<Item = &'a str>,
        is_json: bool,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let (names, none): (Vec<_>, _) = (names.collect(), Histogram::default());
        // Of a glob's many functions, only those that were called.
        for (event, name) in names
            .iter()
            .enumerate()
            .filter(|(event, _)| self.latencies.contains_key(event) || names.len() == 1)
        {
            let histogram = self.latencies.get(&event).unwrap_or(&none);
            let (all, [median, p99]) =
                (histogram.sum(), [50, 99].map(|percent| histogram.percentile(percent)));
            if is_json {
                let octaves: Vec<_> = histogram
                    .octaves()
                    .into_iter()
                    .map(|(octave, calls)| json!({ "from_ns": 1u64 << octave, "calls": calls }))
                    .collect();
                let row = json!({
                    "latency": name, "calls": all.count, "total_ns": all.total, "mean_ns": all.mean(), "shortest_ns": all.shortest,
                    "p50_ns": median, "p99_ns": p99, "longest_ns": all.longest, "histogram": octaves,
                });
                writeln!(out, "{}", json_text(&row))?;
                continue;
            }
            let figures = [
                ("total", all.total),
                ("mean", all.mean()),
                ("median", median),
                ("p99", p99),
                ("longest", all.longest),
            ];
            let figures: String = figures
                .iter()
                .filter(|_| all.count > 0)
                .map(|(name, time)| format!(", {name} {}", duration(*time).trim_end()))
                .collect();
            writeln!(out, "\n {name}: {}{figures}", count(all.count, "call"))?;
            write_histogram(histogram, out)?;
        }
        Ok(())
    }
}
