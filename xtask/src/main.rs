//! The project's tasks: `cargo xtask --help`.

mod ebpf;
mod packages;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the committed BPF object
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
        Task::BuildEbpf { check } => ebpf::build(&sh, check),
    }
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

/// Where tools and kernels are kept between checkouts.
fn tool_cache() -> Result<PathBuf> {
    Ok(std::env::home_dir().context("HOME is not set")?.join(".cache/prof-dev"))
}
