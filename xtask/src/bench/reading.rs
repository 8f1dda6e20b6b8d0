//! How fast recordings are shown.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::measure::{Run, medians, number_before, run};
use super::{Bench, Goal, PERF, print_row};
use crate::{root, target_folder};

pub const LARGE_FILE: &str = "large.data";
pub const MILLION_FILE: &str = "million.data";

/// Times both tools, each on its file.
pub fn compare(
    bench: &Bench,
    what: &str,
    arguments: &[&str],
    files: [&str; 2],
    goal: f64,
) -> Result<[Run; 2]> {
    let runs = medians(
        |side| run(bench.tool(side).args(arguments).args(["-i", files[side]]), false),
        |run| run.seconds,
    )?;
    print_row(what, "ms", runs.each_ref().map(|run| Some(run.seconds * 1e3)), Goal::Ratio(goal));
    Ok(runs)
}

pub fn large_file(bench: &Bench) -> Result<()> {
    let what = format!("{:.0},000 samples of `perf record -g`", make_large_file(bench)? / 1e3);
    for (name, arguments, goal) in
        [("report", &["report", "--stdio"][..], 20.0), ("script", &["script"], 10.0)]
    {
        let runs = compare(bench, &format!("`{name}` of {what}"), arguments, [LARGE_FILE; 2], goal)?;
        print_row("… peak memory", "MB", runs.map(|run| Some(run.peak_bytes / 1e6)), Goal::Ratio(2.0));
    }
    Ok(())
}

/// Go's compiler is a large program with frame pointers. It is built with symbols and without DWARF,
/// which would make perf far slower. Gives the number of samples.
pub fn make_large_file(bench: &Bench) -> Result<f64> {
    const SAMPLES: f64 = 400_000.0;
    let sh = &bench.sh;
    if !sh.path_exists("large.log") {
        cmd!(sh, "go build -ldflags=-w -o compile cmd/compile").quiet().run()?;
        let compile = sh.current_dir().join("compile").display().to_string();
        sh.write_file(
            "toolexec",
            format!("tool=$1; shift\ncase $tool in */compile) tool={compile};; esac\nexec $tool \"$@\"\n"),
        )?;
        let toolexec = format!("-toolexec=sh {}/toolexec", sh.current_dir().display());
        let record = |hz: f64| {
            let command = bench.tool(PERF).args([
                "record",
                "-e",
                "cpu-clock",
                "-g",
                "-o",
                LARGE_FILE,
                "-F",
                &format!("{hz:.0}"),
            ]);
            run(command.args(["--", "go", "build", "-a", &toolexec, "std"]).env("CGO_ENABLED", "0"), false)
        };
        let trial = number_before(&record(5000.0)?.stderr, " samples")?;
        sh.write_file("large.log", record(5000.0 * SAMPLES / trial)?.stderr)?;
    }
    number_before(&sh.read_file("large.log")?, " samples")
}

/// The build of the large file again, sampled more often. Gives the number of samples.
pub fn make_scaled_file(bench: &Bench, file: &str, wanted: f64, flags: &[&str]) -> Result<f64> {
    let (sh, log) = (&bench.sh, &file.replace(".data", ".log"));
    if !sh.path_exists(log) {
        let samples = make_large_file(bench)?;
        let event = cmd!(sh, "perf evlist -F -i {LARGE_FILE}").read()?;
        let hz: f64 =
            event.rsplit('=').next().and_then(|hz| hz.parse().ok()).context("no rate in perf evlist")?;
        let hz = format!("{:.0}", hz * wanted / samples);
        let toolexec = format!("-toolexec=sh {}/toolexec", sh.current_dir().display());
        let record =
            bench.tool(PERF).args(["record", "-e", "cpu-clock", "-o", file, "-F", &hz]).args(flags).arg("--");
        let build = record.args(["go", "build", "-a", &toolexec, "std"]).env("CGO_ENABLED", "0");
        sh.write_file(log, run(build, false)?.stderr)?;
    }
    number_before(&sh.read_file(log)?, " samples")
}

pub fn make_million_file(bench: &Bench) -> Result<f64> {
    make_scaled_file(bench, MILLION_FILE, 1e6, &["-g"])
}

/// The program is prof itself, with full debug data.
pub fn large_dwarf(bench: &Bench) -> Result<()> {
    make_large_file(bench)?;
    let cargo = Shell::new()?;
    cargo.change_dir(root());
    cmd!(cargo, "cargo build --quiet --profile debuginfo --package profiler").quiet().run()?;
    let program = target_folder()?.join("debuginfo/prof");
    let sections = cmd!(bench.sh, "size -A {program}").read()?;
    let sizes = sections
        .lines()
        .filter(|line| line.starts_with(".debug_"))
        .filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok());
    run(bench.record(PERF, 999).arg(&program).args(["report", "-i", LARGE_FILE]), false)?;
    let what =
        format!("`script -F +srcline`, with inlined frames, on {:.0} MB of DWARF", sizes.sum::<f64>() / 1e6);
    compare(bench, &what, &["script", "--inline", "-F", "+srcline"], ["perf.data"; 2], 10.0).map(drop)
}
