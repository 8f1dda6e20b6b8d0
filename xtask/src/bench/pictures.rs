//! How fast a million samples become a flame graph or an export, and how the page copes with them.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use super::measure::{medians, run};
use super::reading::{MILLION_FILE as FILE, make_million_file};
use super::{Bench, Goal, print_row};
use crate::{npm, packages, root, tool_cache};

const INFERNO: &str = "0.12.8";
const SAMPLY: &str = "0.13.1";
/// What still feels immediate.
const STALL_MS: f64 = 100.0;

pub fn pictures(bench: &Bench) -> Result<()> {
    let tools = Shell::new()?;
    let (inferno, samply) = (install(&tools, "inferno", INFERNO)?, install(&tools, "samply", SAMPLY)?);
    packages::install(&tools, &["chromium"])?;
    npm::install(&tools)?;
    let (sh, prof, millions) = (&bench.sh, &bench.prof, make_million_file(bench)? / 1e6);

    let pipeline =
        format!("perf script -i {FILE} | \"$0\"/inferno-collapse-perf | \"$0\"/inferno-flamegraph >peer.svg");
    compare(
        &format!("Flame graph of {millions:.2} million samples, beside `perf script` and inferno"),
        20.0,
        || {
            [
                cmd!(sh, "bash -o pipefail -c {pipeline} {inferno}"),
                cmd!(sh, "{prof} flamegraph -i {FILE} -o page.html"),
            ]
        },
    )?;
    let bytes = sh.read_binary_file("page.html")?.len();
    print_row("… the size of the page", "MB", [None, Some(bytes as f64 / 1e6)], Goal::AtMost(5.0));
    print_row(
        "… its slowest zoom, in Chromium",
        "ms",
        [None, Some(slowest_zoom(sh)?)],
        Goal::AtMost(STALL_MS),
    );

    compare(&format!("Firefox export of the same, beside `samply import` {SAMPLY}"), 2.0, || {
        [
            cmd!(sh, "{samply}/samply import --save-only -o peer.json {FILE}"),
            cmd!(sh, "{prof} export --format firefox -i {FILE} -o export.json"),
        ]
    })?;
    ["peer.json", "export.json"].iter().try_for_each(|file| Ok(sh.remove_path(file)?))
}

fn compare<'a>(what: &str, goal: f64, commands: impl Fn() -> [Cmd<'a>; 2]) -> Result<()> {
    let of_side = |side: usize| run(commands().into_iter().nth(side).expect("there are two sides"), false);
    let runs = medians(of_side, |run| run.seconds)?;
    print_row(what, "ms", runs.map(|run| Some(run.seconds * 1e3)), Goal::Ratio(goal));
    Ok(())
}

/// Gives the folder of the crate's programs.
fn install(sh: &Shell, name: &str, version: &str) -> Result<PathBuf> {
    let prefix = tool_cache()?.join(format!("{name}-{version}"));
    if !prefix.join("bin").exists() {
        cmd!(sh, "cargo install {name} --version {version} --locked --root {prefix}").quiet().run()?;
    }
    Ok(prefix.join("bin"))
}

/// In milliseconds: twenty frames in along the heaviest calls, and out again.
fn slowest_zoom(sh: &Shell) -> Result<f64> {
    let keys = format!("slowest{}{}", "\tArrowUp".repeat(20), "\tArrowDown".repeat(20));
    let (driver, wait) = (root().join(npm::FOLDER).join("test/drive.js"), "wait\t[data-ready]");
    Ok(cmd!(sh, "node {driver} page.html {wait} {keys}").read()?.parse()?)
}
