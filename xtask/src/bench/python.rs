//! What a sample of Python costs, beside py-spy.

use anyhow::Result;
use xshell::cmd;

use super::measure::{medians, number_before, run};
use super::{Bench, Goal, PERF, PROF, print_row, workload};
use crate::pythons;

const HZ: u32 = 999;
const SECONDS: &str = "4";
const BARE: usize = 2;

pub fn cost_of_a_sample(bench: &Bench) -> Result<()> {
    let (folder, program, hz) =
        (pythons::install(&xshell::Shell::new()?)?, workload("pause.py"), HZ.to_string());
    for version in ["3.11", "3.13"] {
        let python = folder.join(format!("python-{version}/bin/python"));
        let measure = |side| {
            let command = match side {
                PERF => cmd!(
                    bench.sh,
                    "{folder}/py-spy/bin/py-spy record -r {hz} -f raw -o py-spy.txt -- {python}"
                ),
                PROF => bench.record(PROF, HZ).arg(&python),
                _ => bench.sh.cmd(&python),
            };
            let run = run(command.arg(&program).arg(SECONDS), true)?;
            let samples = match side {
                PERF => number_before(&run.stdout, " Errors")?,
                PROF => number_before(&run.stderr, " samples")?,
                _ => 1.0,
            };
            let own_seconds = if side == BARE { 0.0 } else { run.cpu_seconds };
            Ok((number_before(&run.stdout, " ns")? / 1e3 + own_seconds * 1e6, samples))
        };
        let [peer, prof, (bare, _)] = medians(measure, |(cost, samples)| cost / samples)?;
        print_row(
            &format!(
                "A sample of 30 frames of Python {version}, pause and profiler's CPU (py-spy, not perf)"
            ),
            "µs",
            [peer, prof].map(|(cost, samples)| Some((cost - bare) / samples)),
            Goal::Ratio(2.0),
        );
    }
    Ok(())
}
