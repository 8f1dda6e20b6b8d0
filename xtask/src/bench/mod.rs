//! Measures prof beside perf, and prints the table of docs/performance.md.

mod agent;
mod commands;
mod files;
mod fleet;
mod measure;
mod pictures;
mod probing;
mod python;
mod reading;
mod recording;
mod terminal;
mod tracing;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{dist, packages, root, target_folder};

const PACKAGES: &[&str] =
    &["linux-perf", "g++", "clang-22", "golang-go", "libc6-dbg", "binutils", "bpftrace"];
const PERF: usize = 0;
const PROF: usize = 1;

const SOAK: &str = "soak";

type Section = fn(&Bench) -> Result<()>;

const SECTIONS: &[(&str, Section)] = &[
    ("pause", recording::cost_of_a_sample),
    ("compilers", recording::compilers),
    ("short", recording::short_programs),
    ("start", recording::start_to_end),
    ("python", python::cost_of_a_sample),
    ("tracing", tracing::slowdown),
    ("probes", probing::cost_of_a_hit),
    ("pictures", pictures::pictures),
    ("large-file", reading::large_file),
    ("large-dwarf", reading::large_dwarf),
    ("files", files::files),
    ("commands", commands::commands),
    ("terminal", terminal::terminal),
    ("agent", agent::cost),
    ("fleet", fleet::sizes),
    (SOAK, agent::soak),
];

struct Bench {
    /// In a folder of its own, which is also the home of both tools' caches.
    sh: Shell,
    prof: PathBuf,
    soak_minutes: u32,
}

/// What the ratio of perf's figure to prof's should be at least.
enum Goal {
    Ratio(f64),
    /// For prof's own figure.
    AtLeast(f64),
    AtMost(f64),
    None,
}

pub fn run(sh: &Shell, chosen: &[String], soak_minutes: u32) -> Result<()> {
    let names: Vec<_> = SECTIONS.iter().map(|&(name, _)| name).collect();
    ensure!(
        chosen.iter().all(|name| names.contains(&name.as_str())),
        "the sections are {}",
        names.join(", ")
    );
    ensure!(packages::is_root(), "the benchmark needs root");
    packages::install(sh, PACKAGES)?;
    let prof = dist::given_or_built(sh)?;
    let bench = Bench { sh: Shell::new()?, prof, soak_minutes };
    let folder = bench.sh.create_dir(target_folder()?.join("bench"))?;
    bench.sh.change_dir(&folder);
    bench.sh.set_var("HOME", &folder);
    bench.sh.set_var("XDG_CACHE_HOME", folder.join(".cache"));
    bench.sh.set_var("XDG_STATE_HOME", folder.join(".state"));
    bench.sh.set_var("DEBUGINFOD_URLS", "");

    println!(
        "| | {} | prof | perf / prof | Goal |\n|---|---|---|---|---|",
        cmd!(sh, "perf version").read()?.replace("version ", "")
    );
    SECTIONS
        .iter()
        .filter(|(name, _)| {
            (chosen.is_empty() && *name != SOAK) || chosen.iter().any(|chosen| chosen == name)
        })
        .try_for_each(|(_, section)| section(&bench))
}

impl Bench {
    fn tool(&self, side: usize) -> Cmd<'_> {
        if side == PERF { self.sh.cmd("perf") } else { self.sh.cmd(&self.prof) }
    }

    /// For a tool that needs tracefs, which only it then sees mounted.
    fn with_tracefs(&self, tool: &str) -> Cmd<'_> {
        let script = "mount -t tracefs none /sys/kernel/tracing 2>/dev/null; exec \"$@\"";
        cmd!(self.sh, "unshare -m sh -c {script} - {tool}")
    }

    /// `record` with whole stacks, into the file of that side.
    fn record(&self, side: usize, hz: u32) -> Cmd<'_> {
        self.tool(side)
            .args(["record", "-e", "cpu-clock", "--call-graph", "dwarf", "-o", file_of(side), "-F"])
            .arg(hz.to_string())
            .arg("--")
    }
}

fn file_of(side: usize) -> &'static str {
    ["perf.data", "prof.data"][side]
}

fn workload(name: &str) -> PathBuf {
    root().join("xtask/workloads").join(name)
}

fn print_row(what: &str, unit: &str, figures: [Option<f64>; 2], goal: Goal) {
    let show = |figure: f64| match figure {
        _ if unit == "%" => format!("{figure:.1}%"),
        0.0 | 100.0.. => format!("{figure:.0} {unit}"),
        10.0.. => format!("{figure:.1} {unit}"),
        _ => format!("{figure:.2} {unit}"),
    };
    let ratio = figures[PERF]
        .zip(figures[PROF])
        .map(|(perf, prof)| perf / prof)
        .filter(|ratio| unit != "%" && ratio.is_finite());
    let verdict = |is_met: bool| if is_met { "met" } else { "**missed**" };
    let goal = match goal {
        Goal::Ratio(least) => format!("{least}: {}", verdict(ratio >= Some(least))),
        Goal::AtLeast(least) => format!("{least}%: {}", verdict(figures[PROF] >= Some(least))),
        Goal::AtMost(most) => {
            format!("{most} {unit}: {}", verdict(figures[PROF].is_some_and(|own| own <= most)))
        }
        Goal::None => String::new(),
    };
    let [perf, prof] = figures.map(|figure| figure.map(show).unwrap_or_default());
    println!(
        "| {what} | {perf} | {prof} | {} | {goal} |",
        ratio.map(|ratio| format!("{ratio:.1}")).unwrap_or_default()
    );
}
