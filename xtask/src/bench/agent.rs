//! What the agent costs on a busy host, and whether that stays level.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use super::measure::{self, medians, number_before};
use super::{Bench, Goal, print_row, workload};
use crate::packages;

const WARM_UP: Duration = Duration::from_secs(20);
const MEASURED: Duration = Duration::from_secs(120);
/// At this rate, a second has as many samples as a minute has at 19 Hz.
const FAST_HZ: &str = "1140";

/// workloads/host.sh, in a cgroup of its own.
pub struct Load {
    pub cgroup: PathBuf,
    shell: Child,
    _folder: tempfile::TempDir,
}

struct Agent {
    process: Child,
    address: String,
}

pub fn wait_for(what: &str, mut is_done: impl FnMut() -> bool) -> Result<()> {
    let found = (0..1200).inspect(|_| sleep(Duration::from_millis(100))).any(|_| is_done());
    ensure!(found, "{what} has not happened in two minutes");
    Ok(())
}

impl Load {
    pub fn start(bench: &Bench) -> Result<Self> {
        packages::install(&bench.sh, &["postgresql", "python3"])?;
        let mounts = fs::read_to_string("/proc/self/mounts")?;
        let root = mounts.lines().find_map(|line| line.split_once(" cgroup2 ")?.0.split(' ').nth(1));
        let cgroup = Path::new(root.context("cgroup2 is not mounted")?)
            .join(format!("prof-bench-{}", std::process::id()));
        let folder = tempfile::tempdir()?;
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o755))?;
        fs::create_dir(&cgroup)?;
        let (enter, script) = (r#"echo $$ >"$0/cgroup.procs" && exec "$1""#, workload("host.sh"));
        let shell =
            Command::from(cmd!(bench.sh, "sh -c {enter} {cgroup} {script}")).current_dir(&folder).spawn()?;
        let (ready, load) = (folder.path().join("ready"), Self { cgroup, shell, _folder: folder });
        wait_for("the start of the load", || ready.exists()).map(|()| load)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        let _ = fs::write(self.cgroup.join("cgroup.kill"), "1").and_then(|()| self.shell.wait());
        let _ = wait_for("the end of the load", || fs::remove_dir(&self.cgroup).is_ok());
    }
}

impl Agent {
    fn start(bench: &Bench, load: &Load) -> Result<Self> {
        let (Bench { sh, prof, .. }, cgroup) = (bench, &load.cgroup);
        sh.remove_path("agent")?;
        let log = sh.current_dir().join("agent.log");
        let mut command =
            Command::from(cmd!(sh, "{prof} agent --dir agent -G {cgroup} --metrics 127.0.0.1:0"));
        let mut agent =
            Self { process: command.stderr(fs::File::create(&log)?).spawn()?, address: String::new() };
        let address =
            || Some(fs::read_to_string(&log).ok()?.split_once("http://")?.1.split_once('/')?.0.to_owned());
        wait_for("the start of the agent", || address().map(|address| agent.address = address).is_some())?;
        Ok(agent)
    }

    fn metric(&self, name: &str) -> Result<f64> {
        let (mut server, mut answer) = (TcpStream::connect(&self.address)?, String::new());
        server.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        server.read_to_string(&mut answer)?;
        value_after(&answer, &format!("prof_{name} ")).with_context(|| format!("there is no metric {name}"))
    }

    /// In the process, in user space and in the kernel, and in its BPF program.
    fn cpu_seconds(&self) -> Result<[f64; 2]> {
        Ok([
            self.metric(r#"cpu_seconds_total{part="process"}"#)?,
            self.metric(r#"cpu_seconds_total{part="bpf"}"#)?,
        ])
    }

    fn descriptors(&self) -> Result<Vec<String>> {
        let all = fs::read_dir(format!("/proc/{}/fdinfo", self.process.id()))?.flatten();
        Ok(all.flat_map(|entry| fs::read_to_string(entry.path())).collect())
    }

    /// By the kernel's account: a field of its status, and all its BPF maps, of which the mapped ones count twice.
    fn megabytes(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let maps: f64 = self.descriptors()?.iter().filter_map(|about| value_after(about, "memlock:")).sum();
        Ok((1024.0 * value_after(&status, field).context("the agent has ended")? + maps) / 1e6)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// The number on the line that starts with `key`.
fn value_after(text: &str, key: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

pub fn own_row(what: &str, unit: &str, figure: f64, goal: Goal) {
    print_row(what, unit, [None, Some(figure)], goal);
}

pub fn cost(bench: &Bench) -> Result<()> {
    let load = Load::start(bench)?;
    let agent = Agent::start(bench, &load)?;
    let started = || value_after(&fs::read_to_string("/proc/stat").ok()?, "processes ");
    sleep(WARM_UP);
    let (start, before, started_before) = (Instant::now(), agent.cpu_seconds()?, started());
    let mut most: f64 = 0.0;
    while start.elapsed() < MEASURED {
        sleep(Duration::from_secs(1));
        most = most.max(agent.megabytes("VmRSS:")?);
    }
    let (after, seconds) = (agent.cpu_seconds()?, start.elapsed().as_secs_f64());
    let all_cpus = seconds * std::thread::available_parallelism()?.get() as f64;
    let [process, bpf] = [0, 1].map(|part| 100.0 * (after[part] - before[part]) / all_cpus);
    own_row(
        "The agent on a busy host: CPU in user space and kernel",
        "% of all",
        process + bpf,
        Goal::AtMost(0.25),
    );
    own_row("… of which in BPF", "% of all", bpf, Goal::None);
    own_row("… memory with maps", "MB", most, Goal::AtMost(100.0));
    own_row("… the same at its peak, as it starts", "MB", agent.megabytes("VmHWM:")?, Goal::AtMost(100.0));
    own_row("… whole stacks", "%", 100.0 * agent.metric("whole_stacks_ratio")?, Goal::AtLeast(99.0));
    let bytes = agent.metric("recordings_bytes")? / (agent.metric("recordings")? - 0.5);
    own_row("… a minute's recording", "kB", bytes / 1e3, Goal::None);
    let processes = started().zip(started_before).map_or(0.0, |(after, before)| after - before);
    own_row("… processes that the load starts", "a minute", 60.0 * processes / seconds, Goal::None);
    drop(agent);
    hour(bench, load)
}

/// Sixty recordings of a minute's samples each, beside one recording of the same time.
fn hour(bench: &Bench, load: Load) -> Result<()> {
    let (Bench { sh, prof, .. }, cgroup) = (bench, &load.cgroup);
    sh.remove_path("hour")?;
    let both = ["-G".as_ref(), cgroup.as_os_str(), "-F".as_ref(), FAST_HZ.as_ref(), "--duration=60".as_ref()];
    let mut single = Command::from(cmd!(sh, "{prof} record -e cpu-clock -N -o hour.data {both...}"));
    let mut single = single.stderr(Stdio::null()).spawn()?;
    let agent = measure::run(cmd!(sh, "{prof} agent --dir hour --interval 1 --max-cpu 100 {both...}"), false);
    single.wait()?;
    drop(load);
    let samples = number_before(&agent?.stderr, " samples of")?;
    let draw = |side: usize| {
        let input = ["hour.data", "hour"][side];
        Ok(measure::run(cmd!(sh, "{prof} flamegraph -i {input} -o hour.html"), false)?.seconds)
    };
    let [single, folder] = medians(draw, |&seconds| seconds)?;
    own_row(&format!("A flame graph of an hour's folder, {samples} samples"), "ms", 1e3 * folder, Goal::None);
    own_row("… against one recording of as many", "times", folder / single, Goal::AtMost(1.25));
    Ok(())
}

/// Compares the last third of the time with the one before it.
pub fn soak(bench: &Bench) -> Result<()> {
    const LOOKS_A_MINUTE: u32 = 12;
    let load = Load::start(bench)?;
    let (agent, minutes) = (Agent::start(bench, &load)?, bench.soak_minutes);
    let look = |_| {
        sleep(Duration::from_secs(60) / LOOKS_A_MINUTE);
        Ok([agent.megabytes("VmRSS:")?, agent.descriptors()?.len() as f64])
    };
    let looks = (0..minutes * LOOKS_A_MINUTE).map(look).collect::<Result<Vec<_>>>()?;
    for (index, what, unit, slack) in [(0, "memory with maps", "MB", 2.0), (1, "descriptors", "open", 2.0)] {
        let most = |third: &[[f64; 2]]| third.iter().map(|look| look[index]).fold(0.0, f64::max);
        let thirds: Vec<_> = looks.chunks(looks.len() / 3).map(most).collect();
        own_row(
            &format!("A soak of {minutes} minutes: {what}, in its last third"),
            unit,
            thirds[2],
            Goal::None,
        );
        own_row(
            "… more than in the third before",
            unit,
            (thirds[2] - thirds[1]).max(0.0),
            Goal::AtMost(slack),
        );
    }
    Ok(())
}
