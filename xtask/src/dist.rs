//! Builds prof as one static file, for this CPU or the other.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{ebpf, packages, target_folder};

pub const CPUS: [&str; 2] = ["x86_64", "aarch64"];
pub const OWN_CPU: &str = std::env::consts::ARCH;

pub fn debian_name(cpu: &str) -> &'static str {
    if cpu == "aarch64" { "arm64" } else { "amd64" }
}

/// The file that users get.
pub fn build(sh: &Shell) -> Result<PathBuf> {
    build_for(sh, OWN_CPU)
}

/// The file that `PROF` names, or else a new one.
pub fn given_or_built(sh: &Shell) -> Result<PathBuf> {
    sh.var_os("PROF").map_or_else(|| build(sh), |prof| Ok(prof.into()))
}

pub fn build_for(sh: &Shell, cpu: &str) -> Result<PathBuf> {
    let name = if cpu == OWN_CPU { "prof".to_owned() } else { format!("prof-{cpu}") };
    let program = sh.create_dir(target_folder()?.join("dist"))?.join(name);
    let built = compile(sh, cpu, "release")?;
    sh.remove_path(&program)?;
    sh.copy_file(built, &program)?;
    Ok(program)
}

pub fn compile(sh: &Shell, cpu: &str, profile: &str) -> Result<PathBuf> {
    // With a named target, the flag stays off build scripts and macros, which cannot be static.
    let target = format!("{cpu}-unknown-linux-gnu");
    let mut cargo = cmd!(sh, "cargo build --profile {profile} --locked --package profiler --target {target}")
        .env("RUSTFLAGS", "-Ctarget-feature=+crt-static");
    if cpu != OWN_CPU {
        let debian = debian_name(cpu);
        packages::install(
            sh,
            &[&format!("gcc-{}-linux-gnu", cpu.replace('_', "-")), &format!("libc6-dev-{debian}-cross")],
        )?;
        let linker = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"));
        cargo = cargo.env(linker, format!("{cpu}-linux-gnu-gcc"));
        // `rustup target add` spares this.
        if !sh.path_exists(cmd!(sh, "rustc --print target-libdir --target {target}").read()?) {
            ebpf::install_rust_source(sh)?;
            cargo = cargo.arg("-Zbuild-std=std").env("RUSTC_BOOTSTRAP", "1");
        }
    }
    cargo.run()?;
    let program = target_folder()?.join(format!("{target}/{profile}/prof"));
    let headers = cmd!(sh, "readelf --program-headers --dynamic {program}").read()?;
    ensure!(
        !headers.contains("INTERP") && !headers.contains("NEEDED"),
        "{} is not static",
        program.display()
    );
    Ok(program)
}
