//! What a hit of a probe costs when it is counted, traced or recorded.

use anyhow::{Context, Result};
use xshell::{Cmd, cmd};

use super::measure::{Run, medians, number_before, run};
use super::{Bench, Goal, PERF, PROF, file_of, print_row, workload};

const HITS: u32 = 300_000;
const BPFTRACE: usize = 2;
/// Of perf's probes, which stay in the kernel until they are deleted.
const GROUP: &str = "bench_hits";

/// A probe that each tool has saved, until this is dropped.
struct Probe<'a> {
    bench: &'a Bench,
    function: &'a str,
    event: String,
}

impl<'a> Probe<'a> {
    fn add(bench: &'a Bench, function: &'a str, values: &str) -> Result<Self> {
        let probe = Self { bench, function, event: format!("{GROUP}_{}:{function}", std::process::id()) };
        for side in [PERF, PROF] {
            let definition = format!("{}={function} {values}", probe.event);
            run(probe.tool(side).args(["probe", "-x", "./hits", &definition]), false)?;
        }
        Ok(probe)
    }

    fn tool(&self, side: usize) -> Cmd<'a> {
        if side == PERF { self.bench.with_tracefs("perf") } else { self.bench.tool(PROF) }
    }

    fn hit(&self, side: usize, arguments: &[&str]) -> Result<Run> {
        let command = ["-e", &self.event, "--", "./hits", self.function, &HITS.to_string()];
        run(self.tool(side).args(arguments).args(command), true)
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        for side in [PERF, PROF] {
            if let Err(error) = run(self.tool(side).args(["probe", "-d", &self.event]), false) {
                eprintln!("{error:#}");
            }
        }
    }
}

pub fn cost_of_a_hit(bench: &Bench) -> Result<()> {
    let (sh, source) = (&bench.sh, workload("hits.c"));
    cmd!(sh, "gcc -O2 -g -fcf-protection -fno-optimize-sibling-calls {source} -o hits").quiet().run()?;
    counted(&Probe::add(bench, "pushes", "")?, "`endbr64` and `push`", 2.0)?;
    counted(&Probe::add(bench, "plain", "")?, "a function with no `push`", 1.0)?;
    let probe = Probe::add(bench, "pushes", "number text:string")?;
    traced(&probe)?;
    recorded(&probe)
}

/// The microseconds a call, as the workload has timed them.
fn own_time(run: &Run) -> Result<f64> {
    let nanoseconds = run.stdout.lines().find_map(|line| line.parse::<f64>().ok());
    Ok(nanoseconds.context("the workload printed no result")? / 1e3)
}

fn counted(probe: &Probe, start: &str, goal: f64) -> Result<()> {
    let measure = |side| {
        let function = probe.function;
        let (program, command) =
            (format!("uprobe:./hits:{function} {{ @ = count(); }}"), format!("./hits {function} {HITS}"));
        own_time(&match side {
            BPFTRACE => {
                run(probe.bench.with_tracefs("bpftrace").args(["-e", &program, "-c", &command]), true)?
            }
            _ => probe.hit(side, &["stat"])?,
        })
    };
    let [perf, prof, bpftrace] = medians(measure, |&time| time)?.map(Some);
    print_row(&format!("`stat`, a hit on {start}"), "µs", [perf, prof], Goal::Ratio(goal));
    print_row("… with bpftrace in perf's place", "µs", [bpftrace, prof], Goal::Ratio(goal));
    Ok(())
}

fn traced(probe: &Probe) -> Result<()> {
    let sh = &probe.bench.sh;
    let measure = |side| {
        let seconds = probe.hit(side, &["trace", "--no-syscalls", "-o", "hits.txt"])?.seconds;
        let shown = sh.read_file("hits.txt")?.matches(&probe.event).count();
        sh.remove_path("hits.txt")?;
        Ok((seconds * 1e6 / f64::from(HITS), shown as f64))
    };
    let sides: [_; 2] = medians(measure, |(time, _)| *time)?;
    let what = "`trace` of 300,000 hits with two values, a hit";
    print_row(what, "µs", sides.map(|(time, _)| Some(time)), Goal::Ratio(2.0));
    print_kept(sides.map(|(_, shown)| shown));
    Ok(())
}

fn recorded(probe: &Probe) -> Result<()> {
    let sh = &probe.bench.sh;
    let measure = |side| {
        let run = probe.hit(side, &["record", "--call-graph", "dwarf", "-o", file_of(side)])?;
        let bytes = sh.current_dir().join(file_of(side)).metadata()?.len();
        sh.remove_path(file_of(side))?;
        Ok((own_time(&run)?, number_before(&run.stderr, " samples")?, bytes as f64 / 1e6))
    };
    let sides: [_; 2] = medians(measure, |(time, ..)| *time)?;
    let what = "`record` of 300,000 hits with whole stacks, a hit";
    print_row(what, "µs", sides.map(|(time, ..)| Some(time)), Goal::None);
    print_kept(sides.map(|(_, samples, _)| samples));
    print_row("… file size", "MB", sides.map(|(.., size)| Some(size)), Goal::Ratio(100.0));
    Ok(())
}

fn print_kept(hits: [f64; 2]) {
    print_row(
        "… hits kept",
        "%",
        hits.map(|hits| Some(100.0 * hits / f64::from(HITS))),
        Goal::AtLeast(100.0),
    );
}
