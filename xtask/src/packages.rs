//! Installs the Debian packages that a task needs.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

pub fn is_root() -> bool {
    // SAFETY: no preconditions.
    unsafe { libc::geteuid() == 0 }
}

fn apt_get<'a>(sh: &'a Shell) -> xshell::Cmd<'a> {
    let as_root = if is_root() { "env" } else { "sudo" };
    cmd!(sh, "{as_root} DEBIAN_FRONTEND=noninteractive apt-get -qq")
}

pub fn update_lists(sh: &Shell) -> Result<()> {
    Ok(apt_get(sh).arg("update").run()?)
}

pub fn install(sh: &Shell, packages: &[&str]) -> Result<()> {
    let format = "${db:Status-Status}";
    let is_installed = |package: &str| {
        cmd!(sh, "dpkg-query -W -f {format} {package}").ignore_stderr().read().is_ok_and(|s| s == "installed")
    };
    let missing: Vec<&str> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    update_lists(sh)
        .and_then(|()| {
            Ok(apt_get(sh).args(["install", "-y", "--no-install-recommends"]).args(&missing).run()?)
        })
        .with_context(|| format!("cannot install these Debian packages: {}", missing.join(" ")))
}
