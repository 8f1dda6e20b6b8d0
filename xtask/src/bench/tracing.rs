//! What tracing waits and locks costs its target, and the rest of the machine.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::Result;
use xshell::cmd;

use super::measure::{medians, number_before, run};
use super::{Bench, Goal, PERF, PROF, file_of, print_row, workload};

const BARE: usize = 2;
const SCHEDULER: &str = "sched:sched_switch,sched:sched_waking";
/// On one CPU, so that the time of a round trip does not depend on how fast an idle one wakes.
const PING_PONG: &str = "taskset -c 0 perf bench sched pipe -l 200000";
/// The workload reports its own time, which leaves out the tools' start and end.
const TIMED: &str = "TIMEFORMAT='took %3R s in all'; time $0";

pub fn slowdown(bench: &Bench) -> Result<()> {
    let (sh, source) = (&bench.sh, workload("mutex.c"));
    cmd!(sh, "gcc -O2 -pthread {source} -o mutex").quiet().run()?;
    let locks = format!("{SCHEDULER},lock:contention_begin,lock:contention_end");
    for (what, program, events, form) in [
        ("`lock record`, a contended mutex", "./mutex", locks.as_str(), ["lock", "record"]),
        ("`record --off-cpu`, a pipe ping-pong", PING_PONG, SCHEDULER, ["record", "--off-cpu"]),
    ] {
        let measure = |side| {
            let tool = match side {
                PERF => bench.with_tracefs("perf").args(["record", "--call-graph", "dwarf", "-e", events]),
                PROF => bench.tool(PROF).args(form),
                _ => sh.cmd("env"),
            };
            let output = if side == BARE { &[][..] } else { &["-o", file_of(side), "--"] };
            let run = run(tool.args(output).args(["bash", "-c", TIMED, program]), false)?;
            Ok((number_before(&run.stderr, " s in all")?, run.stderr))
        };
        let [(perf, _), (prof, account), (bare, _)] = medians(measure, |(seconds, _)| *seconds)?;
        let added = [perf, prof].map(|seconds| Some((seconds - bare) * 1e3));
        print_row(&format!("{what}: time added to {bare:.2} s"), "ms", added, Goal::Ratio(2.0));
        let statistics = run(bench.tool(PERF).args(["report", "--stats", "-i", file_of(PERF)]), true)?.stdout;
        let lost = statistics
            .split("LOST_SAMPLES events:")
            .skip(2)
            .filter_map(|rest| rest.split_whitespace().next());
        let lost = [lost.flat_map(str::parse::<f64>).sum::<f64>().abs(), number_before(&account, " lost")?];
        print_row("… lost", "events", lost.map(Some), Goal::None);
        sh.remove_path(file_of(PERF))?;
    }
    bystanders(bench)
}

fn bystanders(bench: &Bench) -> Result<()> {
    let measure = |is_traced| {
        // It traces a command that says when it has started, and ends with its input.
        let mut tracer = Command::from(bench.tool(PROF).args(["lock", "-q", "--", "sh", "-c", "echo; cat"]));
        tracer.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut tracer = (is_traced == 1).then(|| tracer.spawn()).transpose()?;
        if let Some(output) = tracer.as_mut().and_then(|tracer| tracer.stderr.as_mut()) {
            BufReader::new(output).read_line(&mut String::new())?;
        }
        let run = run(bench.sh.cmd("sh").args(["-c", PING_PONG]), true)?;
        tracer.map(|mut tracer| tracer.wait()).transpose()?;
        // A round trip is two switches.
        Ok(number_before(&run.stdout, " usecs/op")? * 1e3 / 2.0)
    };
    let [bare, traced] = medians(measure, |&nanoseconds| nanoseconds)?;
    let what = format!("`lock`: time added to another process's switch and wake-up of {bare:.0} ns");
    print_row(&what, "ns", [None, Some(traced - bare)], Goal::None);
    Ok(())
}
