//! The tests, on this machine and in the guests, and the linters.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::guest::{self, Kernel};
use crate::{clickhouse, dist, ebpf, npm, packages, pythons};

/// The compilers that build the tests' programs, and the tools that serve as oracles.
const PACKAGES: &[&str] = &[
    "binutils",
    "bpftool",
    "bzip2",
    "chromium",
    "clang-22",
    "debuginfod",
    "default-jdk-headless",
    "dwz",
    "g++",
    "gdb",
    "golang-go",
    "libc6-dbg",
    "linux-perf",
    "lld-22",
    "llvm-22",
    "mold",
    "musl-tools",
    "openssl",
    "postgresql",
    "procps",
    "python3",
    "python3-pip",
    "systemtap-sdt-dev",
    "iputils-ping",
    "kmod",
    "libxml2-utils",
    "binutils-powerpc64-linux-gnu",
    "util-linux",
    "xz-utils",
    "zstd",
];

pub fn test(sh: &Shell) -> Result<()> {
    if let Err(error) =
        packages::install(sh, PACKAGES).and_then(|()| npm::install(sh)).and_then(|()| clickhouse::install(sh))
    {
        ensure!(!is_ci(), error);
        eprintln!("{error:#}\nThe tests that need them will be skipped.");
    }
    match pythons::install(sh) {
        Ok(folder) => sh.set_var("PYTHONS", folder),
        Err(error) => ensure!(!is_ci(), error),
    }
    // The tests run the file that users get.
    let prof = dist::build(sh)?;
    sh.set_var("PROF", prof);
    match Kernel::fetch(sh, guest::KERNELS[1], true) {
        Ok(Kernel { release, folder }) => {
            sh.set_var("VMLINUX", folder.join(format!("usr/lib/debug/boot/vmlinux-{release}")))
        }
        Err(error) => ensure!(!is_ci(), error),
    }
    cmd!(sh, "cargo test --locked --lib --bins").run()?;
    let tests = integration_tests(sh)?;
    cmd!(sh, "bash xtask/run-tests.sh {tests}").run()?;
    if packages::is_root() {
        return guest_tests(sh, &guest::KERNELS.map(String::from), &[]);
    }
    ensure!(!is_ci(), "the guests need root");
    eprintln!("Skipped the tests in QEMU guests: sharing this machine's files with them needs root.");
    Ok(())
}

fn is_ci() -> bool {
    std::env::var_os("CI").is_some()
}

/// Runs the tests that are for guests only, or those that match `filters`.
pub fn guest_tests(sh: &Shell, versions: &[String], filters: &[String]) -> Result<()> {
    let (prof, tests) =
        (sh.var_os("PROF").map_or_else(|| dist::build(sh), |prof| Ok(prof.into()))?, integration_tests(sh)?);
    let filters = if filters.is_empty() { "guest::".to_owned() } else { filters.join(" ") };
    let command = format!(
        "CI=true PROF='{}' bash xtask/run-tests.sh '{}' --include-ignored {filters}",
        prof.display(),
        tests.display()
    );
    // Spin locks are hardly contended with fewer CPUs.
    in_guests(sh, versions, 4, &command, true)
}

pub fn in_guests(
    sh: &Shell,
    versions: &[String],
    cpus: u32,
    command: &str,
    with_debug_files: bool,
) -> Result<()> {
    packages::install(sh, guest::PACKAGES)?;
    for version in versions {
        let kernel = Kernel::fetch(sh, version, with_debug_files)?;
        eprintln!("In a guest with Linux {}:", kernel.release);
        // Under emulation a kernel now and then panics by itself.
        let status = kernel.run(sh, cpus, command).or_else(|error| {
            eprintln!("{error:#}\nTrying once more.");
            kernel.run(sh, cpus, command)
        })?;
        ensure!(status == 0, "the command failed with status {status} under Linux {}", kernel.release);
    }
    Ok(())
}

fn integration_tests(sh: &Shell) -> Result<PathBuf> {
    let messages =
        cmd!(sh, "cargo test --locked --no-run --message-format=json-render-diagnostics").read()?;
    let executables = messages.split("\"executable\":\"").skip(1).filter_map(|rest| rest.split('"').next());
    executables
        .into_iter()
        .find(|path| path.contains("/integration-"))
        .map(PathBuf::from)
        .context("cargo built no integration tests")
}

pub fn lint(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --locked --all-targets -- -D warnings").run()?;
    ebpf::cargo(sh, "clippy")?.args(["--", "-D", "warnings"]).run()?;
    packages::install(sh, &["shellcheck", "g++", "golang-go", "systemtap-sdt-dev", "flake8", "mypy"])?;
    let files = |pattern: &str| {
        cmd!(sh, "git ls-files {pattern}")
            .read()
            .map(|list| list.lines().map(str::to_owned).collect::<Vec<_>>())
    };
    let (scripts, c, cpp, go) = (files("*.sh")?, files("*.c")?, files("*.cc")?, files("*.go")?);
    cmd!(sh, "shellcheck .ci/run {scripts...}").quiet().run()?;
    // Some programs have arrays only to make their frames large.
    cmd!(sh, "gcc -fsyntax-only -Wall -Werror -Wno-unused-but-set-variable -DROOM=1 {c...}").quiet().run()?;
    cmd!(sh, "g++ -fsyntax-only -Wall -Werror {cpp...}").quiet().run()?;
    go.iter().try_for_each(|file| cmd!(sh, "go vet {file}").run())?;
    let python = files("*.py")?;
    cmd!(sh, "flake8 --max-line-length 130 {python...}").quiet().run()?;
    cmd!(sh, "mypy --strict --cache-dir target/mypy profiler/src/scripting/python").run()?;
    npm::install(sh)?;
    let _web = sh.push_dir(npm::FOLDER);
    cmd!(sh, "node_modules/.bin/eslint --max-warnings 0").run()?;
    cmd!(sh, "node_modules/.bin/tsc").run()?;
    Ok(())
}
