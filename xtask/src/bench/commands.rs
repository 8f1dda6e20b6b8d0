//! Each of the other commands beside perf's, on a usual input and on one of ten times that.

use anyhow::Result;
use xshell::cmd;

use super::measure::{medians, run};
use super::{Bench, Goal, PERF, print_row, workload};

/// A shell command without its tool. `$FILE` is that tool's input, and `$N` is 1 or 10.
type Line = &'static str;

const WITHOUT_RECORDING: &[Line] = &[
    "version",
    "list",
    "kallsyms schedule",
    "stat true",
    "trace -o /dev/null true",
    "probe -x $LIBC -F",
    "probe -x $LIBC -V malloc",
    "probe -x ./hits -L main",
    "--buildid-dir cache$$ buildid-cache -a $LIBC",
];
const ON_SAMPLES: &[Line] = &[
    "evlist -i $FILE",
    "buildid-list -H -i $FILE",
    "report --stats -i $FILE",
    "report -D -i $FILE",
    "report --stdio --no-inline -i $FILE",
    "script --no-inline -i $FILE",
    "annotate --stdio -d libc.so.6 -s _int_malloc -i $FILE",
    "diff $FILE $FILE",
    "inject -b -o /dev/null -i $FILE",
    "data convert -f --to-json out.json -i $FILE",
];
const ON_SWITCHES: &[Line] = &["sched latency -i $FILE", "sched timehist -i $FILE"];
const ON_LOCKS: &[Line] = &["lock contention -i $FILE", "lock report -i $FILE"];
const LIVE: &[Line] = &["trace -o /dev/null dd if=/dev/zero of=/dev/null count=${N}0000"];

pub fn commands(bench: &Bench) -> Result<()> {
    let (hits, big) = (workload("hits.c"), workload("big.cc").display().to_string());
    cmd!(bench.sh, "gcc -O2 -g {hits} -o hits").quiet().run()?;
    let samples = format!(
        "record -e cpu-clock -g -F $((500 * N)) -o $FILE -- sh -c 'g++ -O2 -c {big}; tar c /usr/include | gzip >/dev/null'"
    );
    // perf's own forms of these record the whole machine.
    let messaging = "-o $FILE -- perf bench sched messaging -g 2 -l $((300 * N))";
    let scheduler = "sched:sched_switch,sched:sched_waking,sched:sched_wakeup_new,sched:sched_process_fork,sched:sched_stat_runtime";
    let switches =
        [format!("record -m 64M -R -e {scheduler} {messaging}"), format!("sched record {messaging}")];
    let locks =
        [format!("record -m 64M -g -e 'lock:contention_*' {messaging}"), format!("lock record {messaging}")];

    WITHOUT_RECORDING.iter().try_for_each(|line| compare(bench, line, ["", ""], 1))?;
    for times in [1, 10] {
        shell(bench, PERF, &samples, "samples.data", times)?;
        ON_SAMPLES.iter().try_for_each(|line| compare(bench, line, ["samples.data"; 2], times))?;
        for (recorders, lines) in [(&switches, ON_SWITCHES), (&locks, ON_LOCKS)] {
            let files = ["perf.data", "prof.data"];
            (0..2).try_for_each(|side| shell(bench, side, &recorders[side], files[side], times).map(drop))?;
            lines.iter().try_for_each(|line| compare(bench, line, files, times))?;
        }
        LIVE.iter().try_for_each(|line| compare(bench, line, ["", ""], times))?;
    }
    Ok(())
}

fn compare(bench: &Bench, line: Line, files: [&str; 2], times: u32) -> Result<()> {
    // The third side is the shell that starts each.
    let measure = |side| shell(bench, side, line, files.get(side).unwrap_or(&""), times);
    let [perf, prof, start] = medians(measure, |&seconds| seconds)?;
    let shown = line.replace(" -i $FILE", "").replace(" $FILE", "").replace("-o /dev/null ", "");
    let shown = shown
        .replace("${N}", &times.to_string())
        .replace("--buildid-dir cache$$ ", "")
        .replace("$LIBC", "libc.so.6");
    let what = format!("`{shown}`{}", if times > 1 { ", ten times the size" } else { "" });
    print_row(&what, "ms", [perf, prof].map(|seconds| Some((seconds - start) * 1e3)), Goal::Ratio(2.0));
    Ok(())
}

/// Gives the seconds that it took.
fn shell(bench: &Bench, side: usize, line: &str, file: &str, times: u32) -> Result<f64> {
    let tool = ["exec perf".to_owned(), format!("exec '{}'", bench.prof.display()), ":".to_owned()];
    let command = bench.with_tracefs("sh").arg("-c").arg(format!("{} {line} 2>/dev/null", tool[side]));
    let libc = format!("/lib/{}-linux-gnu/libc.so.6", std::env::consts::ARCH);
    Ok(run(command.env("FILE", file).env("N", times.to_string()).env("LIBC", libc), false)?.seconds)
}
