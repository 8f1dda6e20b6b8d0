//! The tests, on this machine and in the guests, and the linters.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::guest::{self, Kernel};
use crate::{arm64, clickhouse, dist, ebpf, npm, packages, pythons};

const PROFILE: &str = "checks";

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
    "fish",
    "g++",
    "gdb",
    "golang-go",
    "lib32gcc-12-dev",
    "libc6-dbg",
    "libc6-dev-i386",
    "linux-perf",
    "lld-22",
    "llvm-22",
    "make",
    "man-db",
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
    "zsh",
    "zstd",
];

pub fn test(sh: &Shell) -> Result<()> {
    // First, since apt may replace the libraries that a build links.
    optional(packages::install(sh, &[PACKAGES, guest::PACKAGES].concat()))?;
    let builder = sh.clone();
    let (built, fetched) = std::thread::scope(|scope| {
        // The tests run the file that users get.
        let built = scope.spawn(move || anyhow::Ok((dist::build(&builder)?, integration_tests(&builder)?)));
        let fetched = fetch_tools(sh);
        (built.join().expect("building does not panic"), fetched)
    });
    let (prof, tests) = fetched.and(built)?;
    sh.set_var("PROF", prof);
    sh.set_var("XTASK", std::env::current_exe()?);
    optional(arm64::prepare(sh, guest::KERNELS[0]))?;
    cmd!(sh, "cargo test --locked --profile {PROFILE} --lib --bins").run()?;
    cmd!(sh, "bash xtask/run-tests.sh {tests}").run()?;
    if packages::is_root() {
        return guest_tests(sh, &guest::KERNELS.map(String::from), &[]);
    }
    ensure!(!is_ci(), "the guests need root");
    eprintln!("Skipped the tests in QEMU guests: sharing this machine's files with them needs root.");
    Ok(())
}

fn fetch_tools(sh: &Shell) -> Result<()> {
    optional(npm::install(sh))?;
    optional(clickhouse::install(sh))?;
    optional(pythons::install(sh).map(|folder| sh.set_var("PYTHONS", folder)))?;
    optional(Kernel::fetch(sh, guest::KERNELS[0], true).map(drop))?;
    optional(Kernel::fetch(sh, guest::KERNELS[1], true).map(|Kernel { release, folder }| {
        sh.set_var("VMLINUX", folder.join(format!("usr/lib/debug/boot/vmlinux-{release}")))
    }))
}

/// For what a user may do without, and CI may not.
fn optional(step: Result<()>) -> Result<()> {
    step.or_else(|error| {
        ensure!(!is_ci(), error);
        eprintln!("{error:#}\nThe tests that need this will be skipped.");
        Ok(())
    })
}

fn is_ci() -> bool {
    std::env::var_os("CI").is_some()
}

/// Runs the tests that are for guests only, or those that match `filters`.
pub fn guest_tests(sh: &Shell, versions: &[String], filters: &[String]) -> Result<()> {
    let (prof, tests) = (dist::given_or_built(sh)?, integration_tests(sh)?);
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
    let kernels = versions.iter().map(|version| Kernel::fetch(sh, version, with_debug_files));
    let kernels = kernels.collect::<Result<Vec<_>>>()?;
    // Each takes one core. The output of those after the first waits for its turn.
    std::thread::scope(|scope| {
        let guests = kernels.iter().enumerate().map(|(place, kernel)| {
            let sh = sh.clone();
            scope.spawn(move || {
                let (mut held, mut stdout) = (Vec::new(), std::io::stdout());
                let output: &mut dyn Write = if place == 0 { &mut stdout } else { &mut held };
                let result = in_guest(&sh, kernel, cpus, command, output);
                (held, result)
            })
        });
        let results = Vec::from_iter(guests).into_iter().map(|guest| {
            let (held, result) = guest.join().expect("a guest's thread does not panic");
            std::io::stdout().write_all(&held)?;
            result
        });
        // Each has its say, even after another has failed.
        Vec::from_iter(results).into_iter().collect()
    })
}

fn in_guest(sh: &Shell, kernel: &Kernel, cpus: u32, command: &str, output: &mut dyn Write) -> Result<()> {
    writeln!(output, "In a guest with Linux {}:", kernel.release)?;
    // Under emulation a kernel now and then panics by itself.
    let status = kernel.run(sh, cpus, command, output).or_else(|error| {
        writeln!(output, "{error:#}\nTrying once more.")?;
        kernel.run(sh, cpus, command, output)
    })?;
    ensure!(status == 0, "the command failed with status {status} under Linux {}", kernel.release);
    Ok(())
}

/// Runs a command there, or else the tests for arm64, or those that match `filters`.
pub fn in_arm64_guests(
    sh: &Shell,
    versions: &[String],
    command: Option<&str>,
    filters: &[String],
) -> Result<()> {
    for version in versions {
        arm64::prepare(sh, version)?;
        if let Some(command) = command {
            arm64::run(sh, command)?;
        } else {
            let (tests, all) = (integration_tests(sh)?, filters.is_empty().then_some("arm64::"));
            cmd!(sh, "bash xtask/run-tests.sh {tests} {all...} {filters...}").run()?;
        }
    }
    Ok(())
}

fn integration_tests(sh: &Shell) -> Result<PathBuf> {
    let messages =
        cmd!(sh, "cargo test --locked --profile {PROFILE} --no-run --message-format=json-render-diagnostics")
            .read()?;
    let executables = messages.split("\"executable\":\"").skip(1).filter_map(|rest| rest.split('"').next());
    executables
        .into_iter()
        .find(|path| path.contains("/integration-"))
        .map(PathBuf::from)
        .context("cargo built no integration tests")
}

pub fn lint(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --locked --profile {PROFILE} --all-targets -- -D warnings").run()?;
    for cpu in dist::CPUS {
        ebpf::cargo(sh, "clippy", cpu)?.args(["--", "-D", "warnings"]).run()?;
    }
    packages::install(sh, &["shellcheck", "g++", "golang-go", "systemtap-sdt-dev", "flake8", "mypy"])?;
    let files = |pattern: &str| {
        cmd!(sh, "git ls-files {pattern}")
            .read()
            .map(|list| list.lines().map(str::to_owned).collect::<Vec<_>>())
    };
    let (scripts, c, cpp, go) =
        ([files("*.sh")?, files("*.bash")?].concat(), files("*.c")?, files("*.cc")?, files("*.go")?);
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
