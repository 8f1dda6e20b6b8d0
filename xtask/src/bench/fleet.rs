//! What a host sends to its servers and what ClickHouse keeps of it, for the sums in docs/fleet.md.

use std::process::{Child, Command};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::agent::{Load, own_row, wait_for};
use super::{Bench, Goal, measure};
use crate::{clickhouse, packages, root, tool_cache};

/// Each recording lasts a second, and stands for a minute: so the rate is 60 times 19 Hz, for each two CPUs.
const RECORDINGS: u32 = 60;
const RATES: [(&str, u32); 2] = [("a small host", 1140), ("a large host", 9120)];

/// One of tests/programs/servers.py.
struct Server {
    process: Child,
    url: String,
}

impl Server {
    fn start(bench: &Bench, kind: &str) -> Result<Self> {
        let (sh, script) = (&bench.sh, root().join("tests/programs/servers.py"));
        sh.remove_path(kind).and_then(|()| sh.create_dir(kind))?;
        let command = cmd!(sh, "python3 -B {script} {kind} {kind}")
            .env("PYTHONPATH", tool_cache()?.join("clickhouse/python"));
        let mut server = Self { process: Command::from(command).spawn()?, url: String::new() };
        let port = || sh.read_file(format!("{kind}/port")).ok().filter(|port| port.ends_with('\n'));
        wait_for("the start of the server", || {
            port().map(|port| server.url = format!("http://127.0.0.1:{}", port.trim())).is_some()
        })?;
        Ok(server)
    }

    fn ask(&self, bench: &Bench, statement: &str) -> Result<Vec<f64>> {
        let url = &self.url;
        let answer = cmd!(bench.sh, "curl -fsS --noproxy * -d {statement} {url}").read()?;
        answer.split_whitespace().map(|number| number.parse().context("that is no number")).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

pub fn sizes(bench: &Bench) -> Result<()> {
    let Bench { sh, prof, .. } = bench;
    clickhouse::install(&Shell::new()?)?;
    packages::install(sh, &["curl"])?;
    let load = Load::start(bench)?;
    let cgroup = &load.cgroup;
    let agent = |hz: u32| {
        let folder = format!("fleet-{hz}");
        cmd!(sh, "{prof} agent -G {cgroup} --interval 1 --max-cpu 100 --dir {folder}")
    };
    for (_, hz) in RATES {
        sh.remove_path(format!("fleet-{hz}"))?;
        measure::run(agent(hz).args([format!("-F{hz}"), format!("--duration={RECORDINGS}")]), false)?;
    }
    // From here on the agent has nothing to do but send.
    sh.write_file(cgroup.join("cgroup.kill"), "1")?;
    for (host, hz) in RATES {
        let row = |what: &str, unit, total: f64| {
            own_row(&format!("… {what}"), unit, total / f64::from(RECORDINGS), Goal::None)
        };
        let cpu = |flags: &[&str]| {
            anyhow::Ok(measure::run(agent(hz).arg("--duration=20").args(flags), false)?.cpu_seconds)
        };
        let (idle, [clickhouse, pyroscope]) =
            (cpu(&[])?, ["clickhouse", "pyroscope"].map(|kind| Server::start(bench, kind)));
        let (clickhouse, pyroscope) = (clickhouse?, pyroscope?);
        let costs = [cpu(&["--clickhouse", &clickhouse.url])?, cpu(&["--pyroscope", &pyroscope.url])?];

        let sums = clickhouse
            .ask(bench, "SELECT sum(arraySum(counts)), sum(length(stacks)) FROM prof_v1_samples")?;
        own_row(&format!("A minute of {host}: samples"), "", sums[0] / f64::from(RECORDINGS), Goal::None);
        row("their sums", "", sums[1]);
        let inserts = sh.read_file("clickhouse/inserts")?;
        let sent = inserts.lines().filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        row("sent to ClickHouse", "kB", sent.sum::<f64>() / 1e3);
        for table in ["samples", "stacks", "frames"] {
            clickhouse.ask(bench, &format!("OPTIMIZE TABLE prof_v1_{table} FINAL"))?;
            let parts = format!(
                "SELECT sum(rows), sum(bytes_on_disk) FROM system.parts WHERE active AND table = 'prof_v1_{table}'"
            );
            let kept = clickhouse.ask(bench, &parts)?;
            row(&format!("rows of {table}"), "", kept[0]);
            row("their bytes on disk", "kB", kept[1] / 1e3);
        }
        let profiles = sh
            .read_dir("pyroscope")?
            .into_iter()
            .filter(|file| file.extension().is_some_and(|end| end == "gz"));
        row(
            "sent to Pyroscope",
            "kB",
            profiles.flat_map(|file| file.metadata()).map(|about| about.len() as f64).sum::<f64>() / 1e3,
        );
        row("the agent's CPU for ClickHouse", "ms", 1e3 * (costs[0] - idle));
        row("the agent's CPU for Pyroscope", "ms", 1e3 * (costs[1] - idle));
    }
    Ok(())
}
