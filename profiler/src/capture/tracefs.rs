//! The kernel's tracepoints, and the events that a run adds to them for its probes.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::fs::OFlags;
use rustix::process::Pid;

use super::kernel;
use super::sysfs::Sysfs;
use crate::text::printable;
use crate::tracepoint::Format;

const GROUP_PREFIX: &str = "prof_run_";
pub const USER_PROBES: &str = "uprobe_events";
pub const KERNEL_PROBES: &str = "kprobe_events";
/// A run in another pid namespace cannot be looked for, but has opened its events by then, and the kernel
/// keeps those that are open.
const SECONDS_TO_OPEN: u64 = 600;

pub struct Tracefs(Sysfs);

impl Tracefs {
    /// The machine's mount, or else one that only this process has.
    pub fn get() -> Result<&'static Self> {
        static TRACEFS: OnceLock<Result<Tracefs, io::ErrorKind>> = OnceLock::new();
        let find = || {
            let mut mounted = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"].into_iter().map(Sysfs::at);
            let own = || Sysfs::mount_detached("tracefs", true).map_err(|error| error.kind());
            mounted.find(|folder| folder.open("events").is_ok()).map_or_else(own, Ok).map(Self)
        };
        TRACEFS.get_or_init(find).as_ref().map_err(|kind| match kind {
            io::ErrorKind::PermissionDenied => {
                anyhow!("tracepoints and probes take root, or in a container the capability SYS_ADMIN")
            }
            _ => anyhow!("this kernel has no tracefs (CONFIG_FTRACE)"),
        })
    }

    /// Without those of runs of prof, and the tracer's own, which are no perf events.
    pub fn systems(&self) -> Vec<String> {
        let is_file = |name: &str| ["enable", "header_event", "header_page", "ftrace"].contains(&name);
        self.0
            .list("events")
            .into_iter()
            .filter(|name| !is_file(name) && !name.starts_with(GROUP_PREFIX))
            .collect()
    }

    pub fn events(&self, system: &str) -> Vec<String> {
        self.0
            .list(&format!("events/{system}"))
            .into_iter()
            .filter(|name| name != "enable" && name != "filter")
            .collect()
    }

    pub fn format(&self, system: &str, name: &str) -> Option<Format> {
        Format::parse(system, &self.0.read(&format!("events/{system}/{name}/format")).ok()?, false)
    }

    /// The events that tools have defined, as `group/name`.
    pub fn dynamic_events(&self) -> Vec<String> {
        let text = self.0.read("dynamic_events").unwrap_or_default();
        let name = |line: &str| Some(line.split(' ').next()?.split_once(':')?.1.to_owned());
        String::from_utf8_lossy(&text).lines().filter_map(name).collect()
    }

    fn command(&self, file: &str, line: &[u8]) -> io::Result<()> {
        // Truncating it would remove everyone's probes.
        self.0.open_with(file, OFlags::WRONLY | OFlags::APPEND)?.write_all(&[line, b"\n"].concat())
    }
}

/// The events of this run. They are armed only while perf events are open on them.
pub struct RunEvents {
    tracefs: &'static Tracefs,
    group: String,
    /// By number, the file that defines each.
    defined: Vec<&'static str>,
}

impl RunEvents {
    /// Also removes what runs that were killed have left.
    pub fn new() -> Result<Self> {
        let tracefs = Tracefs::get()?;
        let (namespace, now) = (
            std::fs::metadata("/proc/self/ns/pid").map_or(0, |about| about.ino()),
            kernel::now() / 1_000_000_000,
        );
        for event in tracefs.dynamic_events() {
            let numbers =
                event.strip_prefix(GROUP_PREFIX).and_then(|rest| rest.split('/').next()).unwrap_or_default();
            let [its_namespace, pid, started] =
                numbers.split('_').flat_map(str::parse::<u64>).collect::<Vec<_>>()[..]
            else {
                continue;
            };
            let is_gone = || {
                Pid::from_raw(pid as i32).is_some_and(|pid| {
                    rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH)
                })
            };
            if (its_namespace == namespace && namespace != 0 && is_gone()) || now > started + SECONDS_TO_OPEN
            {
                // It may be in use, or another run may have been quicker.
                let _ = tracefs.command("dynamic_events", format!("-:{event}").as_bytes());
            }
        }
        Ok(Self {
            tracefs,
            group: format!("{GROUP_PREFIX}{namespace}_{}_{now}", std::process::id()),
            defined: Vec::new(),
        })
    }

    /// Defines an event on all of `places`, and gives its id. `kind` is `p` or `r`.
    pub fn define(&mut self, file: &'static str, kind: &str, places: &[Vec<u8>]) -> Result<u64> {
        let name = event_name(self.defined.len());
        self.defined.push(file);
        for place in places {
            let line = [format!("{kind}:{}/{name} ", self.group).as_bytes(), place].concat();
            self.tracefs.command(file, &line).map_err(|error| self.explain(file, &error))?;
        }
        Ok(self.tracefs.format(&self.group, &name).context("tracefs does not show the new event")?.id)
    }

    fn explain(&self, file: &str, error: &io::Error) -> anyhow::Error {
        if self.tracefs.0.open(file).is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            return anyhow!("this kernel has no {}s (CONFIG_{})", &file[..6], file.to_uppercase());
        }
        let log = printable(&self.tracefs.0.read("error_log").unwrap_or_default()).into_owned();
        let own = log.rsplit_once("error: ").filter(|(_, last)| last.contains(&self.group));
        match own.and_then(|(_, last)| last.split("\\x0a").next()) {
            Some(reason) => anyhow!("the kernel refuses it: {reason}"),
            None if error.kind() == io::ErrorKind::PermissionDenied => anyhow!("probes take root"),
            None => {
                anyhow!("the kernel refuses it ({error}): it allows no probes on the code that runs them")
            }
        }
    }

    /// How many hits of its kprobes the kernel had to pass over.
    pub fn missed(&self) -> u64 {
        let profile = self
            .tracefs
            .0
            .text("kprobe_profile")
            .filter(|_| self.defined.contains(&KERNEL_PROBES))
            .unwrap_or_default();
        let own = profile
            .lines()
            .filter(|line| line.trim_start().starts_with(&format!("site{}_", std::process::id())));
        own.filter_map(|line| line.split_whitespace().nth(2)?.parse::<u64>().ok()).sum()
    }
}

impl Drop for RunEvents {
    fn drop(&mut self) {
        for (number, file) in self.defined.iter().enumerate() {
            let line = format!("-:{}/{}", self.group, event_name(number));
            // The kernel lets go of a closed event a little later. Failing that, the next run removes it.
            for _ in 0..100 {
                match self.tracefs.command(file, line.as_bytes()) {
                    Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                        std::thread::sleep(Duration::from_millis(5))
                    }
                    _ => break,
                }
            }
        }
    }
}

/// With the pid, since the kernel's list of missed hits has no groups.
fn event_name(number: usize) -> String {
    format!("site{}_{number}", std::process::id())
}
