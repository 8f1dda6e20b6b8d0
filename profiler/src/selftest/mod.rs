//! `prof test`: what this machine allows, and small programs to try prof on.

pub mod scheduler_load;
pub mod workloads;

use anyhow::{Context, Result, ensure};

use crate::capture::{CallGraph, EventRequest, Target, checks};
use crate::record::{self, Output};
use crate::replay::{self, Input, Replay};

pub struct Check {
    pub name: &'static str,
    /// What it tries, and what depends on it.
    pub about: &'static str,
    /// Whether it needs hardware that many machines lack, which no setting can give them.
    pub is_optional: bool,
    pub run: fn() -> Result<()>,
}

const fn check(name: &'static str, about: &'static str, run: fn() -> Result<()>) -> Check {
    Check { name, about, is_optional: false, run }
}

pub const CHECKS: [Check; 12] = [
    check("Sampling your own programs", "opens cpu-clock:u, which every recording needs", || {
        checks::event("cpu-clock:u", CallGraph::None)
    }),
    check("Sampling the kernel", "opens cpu-clock:k, for kernel frames", || {
        checks::event("cpu-clock:k", CallGraph::None)
    }),
    check("Sampling whole CPUs", "opens an idle event on a CPU, for -a, -C and -G", checks::whole_machine),
    Check {
        is_optional: true,
        ..check("Hardware counters", "opens cycles:u; without it the default is cpu-clock", || {
            checks::event("cycles:u", CallGraph::None)
        })
    },
    Check {
        is_optional: true,
        ..check("LBR call stacks", "opens cycles:u with a branch stack, for --call-graph lbr", || {
            checks::event("cycles:u", CallGraph::Lbr)
        })
    },
    check(
        "Locked memory for rings",
        "maps a ring on each CPU; small rings cut and lose stacks",
        checks::locked_memory,
    ),
    check("Kernel BTF", "finds the kernel's fields that the BPF program reads", checks::btf),
    check("BPF unwinder", "loads the program that unwinds stacks in the kernel", checks::bpf),
    check(
        "Tracing waits and locks",
        "loads the programs for lock, sched and --off-cpu",
        checks::lock_tracing,
    ),
    check("The /proc file system", "looks for /proc, which describes running processes", checks::proc),
    check(
        "Kernel symbols",
        "reads addresses from /proc/kallsyms, for the names of kernel frames",
        checks::kernel_symbols,
    ),
    check("Whole, named stacks", "records the leafloop workload, and reads its stacks back", whole_stacks),
];

fn whole_stacks() -> Result<()> {
    let program = std::env::current_exe().context("prof cannot find its own file: mount /proc")?;
    let command = [program.as_os_str(), "test".as_ref(), "-w".as_ref(), "leafloop".as_ref(), "0.1".as_ref()];
    let settings = record::Settings {
        specs: EventRequest::of("cpu-clock:u", CallGraph::DEFAULT).resolve(&())?,
        use_bpf: checks::bpf().is_ok(),
        stdout_is_ours: true,
        ..record::Settings::new(Target::default(), command.map(Into::into).into())
    };
    let mut output = Output::in_memory()?;
    record::record(settings, &mut output, |_| {})?;
    let mut replay = Replay::start(
        Input { file: output.into_file()?, name: "the recording".to_owned() },
        replay::Options::default(),
    )?;
    let mut stacks = Vec::new();
    let list = replay.for_each_sample(|hit| stacks.push(hit.stack));
    let names = &replay.symbolizer.names;
    let is_right = |&stack: &_| {
        let functions =
            list.get(stack).iter().map(|&site| &*names.function(names.outer_frame(site).function).name);
        functions.take(3).eq(["leaf", "parent", "leafloop"]) && !list.end(stack).is_cut()
    };
    let right = stacks.iter().filter(|stack| is_right(stack)).count();
    ensure!(
        right * 2 > stacks.len(),
        "only {right} of {} stacks were right: if prof's file was stripped, build it again",
        stacks.len()
    );
    Ok(())
}
