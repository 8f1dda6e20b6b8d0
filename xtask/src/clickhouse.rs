//! Unpacks the two ClickHouses that the tests use: today's engine as a Python module, and Debian's old server.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{packages, tool_cache};

/// The engine of PyPI's chdb, without the data frames around it.
const CHDB: &str = "chdb-core==26.12.0";

pub fn install(sh: &Shell) -> Result<()> {
    // Only the server's libraries are installed, since its own package would start a service.
    packages::install(sh, &["clickhouse-common"])?;
    let _inside = sh.push_dir(sh.create_dir(tool_cache()?.join("clickhouse"))?);
    if !sh.path_exists("usr/sbin/clickhouse-server") {
        let scratch = sh.create_temp_dir()?;
        cmd!(sh, "env -C")
            .arg(scratch.path())
            .args("apt-get -qq -o APT::Sandbox::User=root download clickhouse-server".split(' '))
            .run()?;
        let archive = sh.read_dir(scratch.path())?.pop().context("apt left no file")?;
        cmd!(sh, "dpkg -x {archive} .").run()?;
    }
    if !sh.path_exists(CHDB) {
        sh.remove_path("python")?;
        cmd!(
            sh,
            "python3 -m pip install --quiet --no-deps --no-compile --only-binary :all: --target python {CHDB}"
        )
        .run()
        .context("cannot install chdb: that needs pip, and PyPI")?;
        sh.write_file(CHDB, "")?;
    }
    Ok(())
}
