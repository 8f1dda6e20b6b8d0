//! Builds the BPF objects, one for each CPU, which are committed so that prof builds with stable Rust alone.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use xshell::{Cmd, Shell, cmd};

use crate::dist::CPUS;
use crate::{packages, root, tool_cache};

// Other versions give other bytes.
const RUST: &str = "1.95.0";
const BPF_LINKER: &str = "0.13.0";
const LLVM_BIN: &str = "/usr/lib/llvm-22/bin";

const SOURCE_HASH: &str = "profiler/bpf/source.sha256";

pub fn build(sh: &Shell, check: bool) -> Result<()> {
    for cpu in CPUS {
        cargo(sh, "build", cpu)?.run()?;
        let built = "target/bpfel-unknown-none/bpf/profiler-ebpf";
        // Loading needs only BTF.
        cmd!(sh, "{LLVM_BIN}/llvm-objcopy --strip-debug {built} {built}.o").quiet().run()?;
        let (object, committed) =
            (sh.read_binary_file(format!("{built}.o"))?, format!("profiler/bpf/{cpu}.o"));
        if check {
            ensure!(
                object == sh.read_binary_file(&committed)?,
                "{committed} is stale: run `cargo xtask build-ebpf`"
            );
        } else {
            sh.write_file(committed, object)?;
        }
    }
    if check { Ok(()) } else { Ok(sh.write_file(SOURCE_HASH, source_hash()?)?) }
}

/// A cargo command for the BPF crate, with its toolchain installed.
pub fn cargo<'a>(sh: &'a Shell, verb: &str, cpu: &str) -> Result<Cmd<'a>> {
    let version = cmd!(sh, "rustc --version").read()?;
    ensure!(version.contains(RUST), "the BPF object is built with Rust {RUST}, not with {version}");
    let linker = install_linker(sh)?;
    let sysroot = install_rust_source(sh)?;

    let mut flags = vec![
        "-Clink-arg=--btf".to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
        format!("-Clinker={}", linker.display()),
    ];
    // BTF names the source of each instruction, and must not depend on where that lies.
    let cargo_home = PathBuf::from(sh.var("CARGO_HOME").context("run this as `cargo xtask`")?);
    cmd!(sh, "cargo fetch --locked").quiet().run()?;
    let registries = sh.read_dir(cargo_home.join("registry/src"))?.into_iter().map(|path| (path, "crates"));
    for (path, name) in registries.chain([(sysroot, "rust"), (root().to_owned(), "prof")]) {
        flags.push(format!("--remap-path-prefix={}={name}", path.display()));
    }
    Ok(cmd!(
        sh,
        "cargo {verb} --package profiler-ebpf --profile bpf --target bpfel-unknown-none -Zbuild-std=core"
    )
    .args(["--features", cpu])
    .env("AYA_BPF_TARGET_ARCH", cpu)
    .env("RUSTC_BOOTSTRAP", "1")
    .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
}

fn install_linker(sh: &Shell) -> Result<PathBuf> {
    packages::install(sh, &["llvm-22-dev", "libpolly-22-dev", "libzstd-dev"])?;
    let prefix = tool_cache()?.join(format!("bpf-linker-{BPF_LINKER}"));
    let linker = prefix.join("bin/bpf-linker");
    if !linker.exists() {
        cmd!(sh, "cargo install bpf-linker --version {BPF_LINKER} --locked --root {prefix}")
            .args(["--no-default-features", "--features", "llvm-22"])
            .env("PATH", format!("{LLVM_BIN}:{}", sh.var("PATH")?))
            .run()?;
    }
    Ok(linker)
}

/// Makes sure that the standard library's source is in the sysroot, and returns the sysroot.
pub fn install_rust_source(sh: &Shell) -> Result<PathBuf> {
    let sysroot = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?);
    let sources = sysroot.join("lib/rustlib/src");
    if sources.join("rust/library/core").exists() || cmd!(sh, "rustup component add rust-src").run().is_ok() {
        return Ok(sysroot);
    }
    let temporary = sh.create_temp_dir()?;
    let prefix = temporary.path().join("rust-src");
    cmd!(sh, "micromamba create -q -y -p {prefix} -c conda-forge --no-deps rust-src={RUST}")
        .run()
        .context("neither rustup nor micromamba can install rust-src")?;
    sh.create_dir(&sources)?;
    cmd!(sh, "cp -rL {prefix}/lib/rustlib/src/rust {sources}").run()?;
    Ok(sysroot)
}

fn source_hash() -> Result<String> {
    let sh = Shell::new()?;
    let mut hash = Sha256::new();
    for package in ["profiler-common", "profiler-ebpf"] {
        let folder = root().join(package);
        let sources = [sh.read_dir(folder.join("src"))?, sh.read_dir(folder.join("src/cpu"))?].concat();
        for file in sources.into_iter().filter(|path| path.is_file()).chain([folder.join("Cargo.toml")]) {
            hash.update(sh.read_binary_file(file)?);
        }
    }
    Ok(hex::encode(hash.finalize()) + "\n")
}

#[test]
fn committed_object_was_built_from_this_source() {
    let committed = std::fs::read_to_string(root().join(SOURCE_HASH)).unwrap();
    assert_eq!(committed, source_hash().unwrap(), "run `cargo xtask build-ebpf`");
}
