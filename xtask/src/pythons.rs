//! Installs conda-forge's builds of CPython, and py-spy.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::tool_cache;

/// The first is one that prof does not know.
const VERSIONS: [&str; 5] = ["3.10", "3.11", "3.12", "3.13", "3.14"];

/// Gives the folder that has `python-VERSION/bin/python` for each, and `py-spy/bin/py-spy`.
pub fn install(sh: &Shell) -> Result<PathBuf> {
    let folder = tool_cache()?;
    for version in VERSIONS {
        let prefix = folder.join(format!("python-{version}"));
        if !prefix.join("bin/pip").exists() {
            cmd!(sh, "micromamba create -q -y -p {prefix} -c conda-forge python={version} pip")
                .run()
                .context("the tests of Python get its versions with micromamba")?;
        }
    }
    if !folder.join("py-spy/bin/py-spy").exists() {
        cmd!(sh, "{folder}/python-3.11/bin/pip install -q --target {folder}/py-spy py-spy==0.4.4").run()?;
    }
    Ok(folder)
}
