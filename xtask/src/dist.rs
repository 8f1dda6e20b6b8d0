//! Builds prof as one static file.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::root;

/// With a named target, the flag stays off build scripts and macros, which cannot be static.
const TARGET: &str = "x86_64-unknown-linux-gnu";

pub fn build(sh: &Shell) -> Result<PathBuf> {
    cmd!(sh, "cargo build --release --locked --package profiler --target {TARGET}")
        .env("RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .run()?;
    let program = sh.create_dir(root().join("target/dist"))?.join("prof");
    sh.remove_path(&program)?;
    sh.copy_file(format!("target/{TARGET}/release/prof"), &program)?;
    let headers = cmd!(sh, "readelf --program-headers --dynamic {program}").read()?;
    ensure!(
        !headers.contains("INTERP") && !headers.contains("NEEDED"),
        "{} is not static",
        program.display()
    );
    Ok(program)
}
