//! What recording costs, and how many of its stacks are whole.

use anyhow::{Context, Result};
use xshell::cmd;

use super::measure::{Run, medians, number_before, run};
use super::reading::compare;
use super::{Bench, Goal, PERF, PROF, file_of, print_row, workload};

pub fn cost_of_a_sample(bench: &Bench) -> Result<()> {
    const HZ: u32 = 4999;
    const SECONDS: u32 = 3;
    const BARE: usize = 2;
    let (sh, source) = (&bench.sh, workload("pause.c"));
    cmd!(sh, "gcc -O2 -fomit-frame-pointer -fno-optimize-sibling-calls {source} -o pause").quiet().run()?;
    for (chain, frames, goal) in [("fixed", "36", 3.0), ("fixed", "124", 2.0), ("random", "36", 2.0)] {
        let measure = |side| {
            let command =
                if side == BARE { sh.cmd("./pause") } else { bench.record(side, HZ).arg("./pause") };
            let output = run(
                command.args([chain, frames, &SECONDS.to_string()]).args((side == BARE).then_some("bare")),
                true,
            )?
            .stdout;
            let numbers: Vec<f64> = output.split_whitespace().flat_map(str::parse).collect();
            let [pause, _, recorder] = numbers.try_into().ok().context("the workload printed no result")?;
            Ok([pause / 1e3, recorder / 1e3 / f64::from(HZ * SECONDS)])
        };
        let [perf, prof, [bare, _]] = medians(measure, |[pause, recorder]| pause + recorder)?;
        let what = format!("A sample of {frames} frames, {chain} chain");
        print_row(
            &what,
            "µs",
            [perf, prof].map(|[pause, recorder]| Some(pause - bare + recorder)),
            Goal::Ratio(goal),
        );
        print_row(
            &format!("… of which the pause, beyond the interrupt's {bare:.1} µs"),
            "µs",
            [perf, prof].map(|[pause, _]| Some(pause - bare)),
            Goal::None,
        );
    }
    Ok(())
}

pub fn compilers(bench: &Bench) -> Result<()> {
    for compiler in ["g++", "clang++-22"] {
        let record = |side| {
            run(
                bench.record(side, 999).args([compiler, "-O2", "-std=c++17", "-c"]).arg(workload("big.cc")),
                false,
            )
        };
        bench.sh.remove_path(".cache/prof")?;
        let cold = record(PROF)?;
        let cost = |side: usize, run: Run| -> Result<(f64, f64, Run)> {
            let samples = number_before(&run.stderr, " samples")?;
            let bpf = if side == PROF { number_before(&run.stderr, " ms\n")? / 1e3 } else { 0.0 };
            Ok(((run.cpu_seconds + bpf) * 1e6 / samples, bpf * 1e6 / samples, run))
        };
        let [(perf_cost, _, perf), (prof_cost, in_bpf, prof)] =
            medians(|side| cost(side, record(side)?), |&(cost, ..)| cost)?;
        print_row(
            &format!("`{compiler}`: CPU a sample, recorder and BPF"),
            "µs",
            [Some(perf_cost), Some(prof_cost)],
            Goal::Ratio(1.0),
        );
        print_row("… of which in BPF", "µs", [None, Some(in_bpf)], Goal::None);
        print_row(
            "… whole stacks",
            "%",
            [Some(whole_stacks(bench, PERF)?), Some(whole_stacks(bench, PROF)?)],
            Goal::AtLeast(99.5),
        );
        for (what, run) in [("… unwound in the kernel", &prof), ("… the same, with no table cached", &cold)]
        {
            print_row(
                what,
                "%",
                [None, Some(number_before(&run.stderr, "% were unwound")?)],
                Goal::AtLeast(90.0),
            );
        }
        if compiler == "g++" {
            let bytes = |side, run: &Run| -> Result<_> {
                Ok(Some(
                    bench.sh.current_dir().join(file_of(side)).metadata()?.len() as f64
                        / number_before(&run.stderr, " samples")?,
                ))
            };
            print_row(
                "… file size, a sample",
                "B",
                [bytes(PERF, &perf)?, bytes(PROF, &prof)?],
                Goal::Ratio(100.0),
            );
            // Most of perf's time goes to addr2line, unless it leaves out inlined frames.
            for arguments in [
                &["report", "--stdio"][..],
                &["script"],
                &["report", "--stdio", "--no-inline"],
                &["script", "--no-inline"],
            ] {
                compare(
                    bench,
                    &format!("… `{}`", arguments.join(" ")),
                    arguments,
                    [PERF, PROF].map(file_of),
                    20.0,
                )?;
            }
        }
    }
    Ok(())
}

pub fn short_programs(bench: &Bench) -> Result<()> {
    let source = workload("short.c");
    cmd!(bench.sh, "gcc -O2 -fomit-frame-pointer {source} -o short").quiet().run()?;
    let whole = |side| {
        run(bench.record(side, 999).args(["bash", "-c", "for _ in {1..500}; do ./short; done"]), false)?;
        whole_stacks(bench, side).map(Some)
    };
    print_row(
        "Whole stacks in 500 runs of a 20 ms program",
        "%",
        [whole(PERF)?, whole(PROF)?],
        Goal::AtLeast(99.0),
    );
    Ok(())
}

pub fn start_to_end(bench: &Bench) -> Result<()> {
    let runs = medians(|side| run(bench.record(side, 999).arg("true"), false), |run| run.seconds)?;
    print_row(
        "`record -- true`, start to end",
        "ms",
        runs.map(|run| Some(run.seconds * 1e3)),
        Goal::Ratio(5.0),
    );
    Ok(())
}

/// The percentage of stacks that reach a program's start, judged for both tools by the frames that they print.
fn whole_stacks(bench: &Bench, side: usize) -> Result<f64> {
    let arguments = ["script", "--no-inline", "--max-stack", "1024", "-F", "tid,ip,sym", "-i", file_of(side)];
    let text = run(bench.tool(side).args(arguments), true)?.stdout;
    let has = |stack: &str, names: &[&str]| {
        stack.lines().any(|line| names.contains(&line.split_whitespace().nth(1).unwrap_or_default()))
    };
    let with_user_stack =
        text.split_terminator("\n\n").filter(|stack| !has(stack, &["do_exit", "__x64_sys_execve"]));
    let roots = ["_start", "_dl_start_user", "__libc_start_call_main", "clone3", "__clone3"];
    let (whole, all) =
        with_user_stack.fold((0, 0), |(whole, all), stack| (whole + u32::from(has(stack, &roots)), all + 1));
    Ok(100.0 * f64::from(whole) / f64::from(all))
}
