//! Installs the npm packages that lint and test the flame graph's page, as `web/package-lock.json` pins them.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::root;

pub const FOLDER: &str = "web";

pub fn install(sh: &Shell) -> Result<()> {
    let _web = sh.push_dir(root().join(FOLDER));
    let (wanted, installed) = (sh.read_file("package-lock.json")?, "node_modules/.installed-lock.json");
    if sh.read_file(installed).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    cmd!(sh, "npm ci --no-audit --no-fund --loglevel=error")
        .quiet()
        .ignore_stdout()
        .run()
        .context("cannot install the packages of web/: that needs npm, and Node.js 20.19 or later")?;
    Ok(sh.write_file(installed, wanted)?)
}
