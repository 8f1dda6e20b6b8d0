//! The project's tasks: `cargo xtask --help`.

mod arm64;
mod bench;
mod check;
mod clickhouse;
mod dist;
mod ebpf;
mod guest;
mod install;
mod npm;
mod packages;
mod pythons;
mod release;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what the tests need, and run them here and in the guests
    Test,
    /// Run the formatter's check and the linters
    Lint,
    /// Run the tests that need a machine of their own, in QEMU
    Guest {
        /// The versions of Linux
        #[arg(short, long, value_parser = guest::KERNELS, default_values = guest::KERNELS)]
        kernel: Vec<String>,
        /// Take an arm64 guest instead
        #[arg(long, conflicts_with = "cpus")]
        arm64: bool,
        /// Run this shell command instead
        #[arg(long, conflicts_with = "filters")]
        run: Option<String>,
        /// The number of CPUs for that command
        #[arg(long, default_value_t = 2, requires = "run")]
        cpus: u32,
        /// Run the tests whose names hold one of these
        filters: Vec<String>,
    },
    /// Measure prof beside perf
    Bench {
        /// Only these, as docs/performance.md names them
        sections: Vec<String>,
        /// The length of the section `soak`, which runs only if it is named
        #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
        minutes: u32,
    },
    /// Build the static prof, its tarball and its .deb, in target/dist
    Dist {
        /// Build for this CPU. For the other one, the file is prof-CPU
        #[arg(long, value_parser = dist::CPUS, default_value = dist::OWN_CPU)]
        cpu: String,
    },
    /// Build the static prof, and install it with its unit, man pages and completions
    Install {
        /// DESTDIR=DIR, prefix=DIR [default: /usr/local] or sysconfdir=DIR; the environment has them too
        #[arg(allow_hyphen_values = true)]
        variables: Vec<String>,
    },
    /// Rebuild the committed BPF objects
    BuildEbpf {
        /// Fail if the result differs from the committed object, and change nothing
        #[arg(long)]
        check: bool,
    },
}

fn main() -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(root());
    match Task::parse() {
        Task::Test => check::test(&sh),
        Task::Lint => check::lint(&sh),
        Task::Guest { arm64: true, kernel, run, filters, .. } => {
            check::in_arm64_guests(&sh, &kernel, run.as_deref(), &filters)
        }
        Task::Guest { kernel, run: Some(command), cpus, .. } => {
            check::in_guests(&sh, &kernel, cpus, &command, false)
        }
        Task::Guest { kernel, filters, .. } => check::guest_tests(&sh, &kernel, &filters),
        Task::Dist { cpu } => release::build(&sh, &cpu)
            .map(|files| files.iter().for_each(|file| println!("{}", file.display()))),
        Task::Install { variables } => install::run(&sh, &variables),
        Task::Bench { sections, minutes } => bench::run(&sh, &sections, minutes),
        Task::BuildEbpf { check } => ebpf::build(&sh, check),
    }
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

/// Where cargo builds: `target`, unless it is told otherwise. This program lies two levels below it.
fn target_folder() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.ancestors().nth(2).context("xtask runs through cargo")?.to_owned())
}

/// Where tools and kernels are kept between checkouts.
fn tool_cache() -> Result<PathBuf> {
    Ok(std::env::home_dir().context("HOME is not set")?.join(".cache/prof-dev"))
}
