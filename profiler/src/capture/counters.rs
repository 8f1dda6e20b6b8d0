//! Counts events on a target, without sampling them.

use std::io;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use hashbrown::HashSet;

use super::bpf::{BpfOptions, Sampler, explain_bpf};
use super::descriptors;
use super::event::EventSpec;
use super::event_syntax::TOOL_KIND;
use super::hooks::{Hooks, open_probe};
use super::perf_event::{PerfEvent, Scope};
use super::refusal::explain;
use super::sysfs::Sysfs;
use super::target::Target;
use super::tracing::Tracing;
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::sys::*;
use crate::text::{printable, printable_path};

/// How often to start again because a thread was born meanwhile.
const ATTACH_ROUNDS: usize = 10;

/// What keeps counts apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Split {
    None,
    Cpus,
    Threads,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Place {
    pub cpu: Option<u32>,
    /// Its name and id. Safe to print, as is the next.
    pub thread: Option<String>,
    pub cgroup: Option<String>,
}

/// So far. The times are nanoseconds, and differ where counters had to take turns.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    pub count: u64,
    pub enabled: u64,
    pub running: u64,
}

/// One event in one place.
pub struct Counter {
    pub event: usize,
    pub place: Place,
    pub is_supported: bool,
    parts: Vec<PerfEvent>,
}

/// The fields are dropped in the order that the kernel needs.
pub struct Counters {
    /// By event.
    pub all: Vec<Counter>,
    others: Vec<PerfEvent>,
    hooks: Option<Hooks>,
    _sampler: Option<Sampler>,
    pub specs: Vec<EventSpec>,
    pub target: Target,
    split: Split,
}

impl Counter {
    pub fn read(&self) -> Reading {
        self.parts.iter().map(PerfEvent::read_words).fold(
            Reading::default(),
            |sum, [count, enabled, running]| Reading {
                count: sum.count + count,
                enabled: sum.enabled + enabled,
                running: sum.running + running,
            },
        )
    }
}

impl Counters {
    pub fn new(mut specs: Vec<EventSpec>, target: Target, split: Split) -> Result<Self> {
        descriptors::allow_many();
        let target = target.checked()?;
        specs.iter_mut().for_each(EventSpec::leave_tracepoint_to_kernel);
        let mut hooks = Hooks::new(&specs, true)?;
        let mut sampler = None;
        // The program then says which hits count, and the perf events say whose.
        if let Some(hooks) = hooks
            .as_mut()
            .filter(|_| specs.iter().flat_map(EventSpec::hooks).any(|hook| hook.program.is_selective()))
        {
            let everything = Target { all: true, ..Target::default() };
            let cpus = Sysfs::get().cpus("present");
            let options = BpfOptions {
                cpus: &cpus,
                ring_bytes: 4096,
                events: 0,
                samples: false,
                target: &everything,
                tracing: &Tracing::Nothing,
                hooks: Some(hooks),
            };
            let (loaded, _) = Sampler::load(&options, &mut Vec::new())
                .map_err(|error| anyhow::anyhow!("cannot filter the hits: {}", explain_bpf(&error)))?;
            hooks.start(|name| loaded.program(name))?;
            sampler = Some(loaded);
        }
        Ok(Self { all: Vec::new(), others: Vec::new(), hooks, _sampler: sampler, specs, target, split })
    }

    /// Opens the counters anew: on the target, or else on a command that has not called `execve` yet.
    pub fn open(&mut self, command_pid: Option<u32>, starts_on_exec: bool) -> Result<()> {
        let by_thread =
            self.target.names_threads() || self.target.uid.is_some() || self.split == Split::Threads;
        let tids = |target: &Target| {
            target
                .threads()
                .into_iter()
                .filter(|thread| thread.is_sampled)
                .map(|thread| thread.tid)
                .collect::<Vec<_>>()
        };
        let cpus = self.target.cpus.clone().unwrap_or_else(|| Sysfs::get().cpus("online"));
        // A thread that is born meanwhile may or may not have inherited the counters.
        for _ in 0..ATTACH_ROUNDS {
            (self.all, self.others) = (Vec::new(), Vec::new());
            let threads = match command_pid.filter(|_| self.target.is_empty()) {
                Some(pid) => vec![pid],
                None if by_thread => tids(&self.target),
                None => return self.open_on_cpus(&cpus),
            };
            for &tid in &threads {
                descriptors::make_room();
                let name = || {
                    printable(std::fs::read(format!("/proc/{tid}/comm")).unwrap_or_default().trim_ascii_end())
                        .into_owned()
                };
                let place = Place {
                    thread: (self.split == Split::Threads).then(|| format!("{}-{tid}", name())),
                    ..Place::default()
                };
                for cpu in
                    self.target.cpus.clone().map_or(vec![None], |cpus| cpus.into_iter().map(Some).collect())
                {
                    self.open_at(Scope::Thread(tid), cpu, &place, starts_on_exec && self.target.is_empty())?;
                }
            }
            let known: HashSet<u32> = threads.into_iter().collect();
            if !self.target.names_threads() || tids(&self.target).iter().all(|tid| known.contains(tid)) {
                break;
            }
        }
        self.all.sort_by_key(|counter| counter.event);
        Ok(())
    }

    fn open_on_cpus(&mut self, cpus: &[u32]) -> Result<()> {
        let (folders, names) = (self.target.open_cgroups()?, self.target.cgroups.clone());
        let scopes = folders.iter().zip(&names).map(|(folder, name)| {
            (Scope::Cgroup(folder.as_fd()), Some(printable_path(&Target::cgroup_name(name)).into_owned()))
        });
        for (scope, cgroup) in scopes.chain(folders.is_empty().then_some((Scope::Everything, None))) {
            for &cpu in cpus {
                self.open_at(
                    scope,
                    Some(cpu),
                    &Place {
                        cpu: (self.split == Split::Cpus).then_some(cpu),
                        thread: None,
                        cgroup: cgroup.clone(),
                    },
                    false,
                )?;
            }
        }
        self.all.sort_by_key(|counter| counter.event);
        Ok(())
    }

    fn open_at(&mut self, scope: Scope, cpu: Option<u32>, place: &Place, starts_on_exec: bool) -> Result<()> {
        // Of the group so far: its counter, and which part of that.
        let mut leader = None::<(usize, usize)>;
        for event in 0..self.specs.len() {
            if self.specs[event].cpus.as_ref().zip(cpu).is_some_and(|(cpus, cpu)| !cpus.contains(&cpu)) {
                continue;
            }
            leader = leader.filter(|_| self.specs[event].is_member);
            let index = self
                .all
                .iter()
                .rposition(|counter| counter.event == event && counter.place == *place)
                .unwrap_or_else(|| {
                    self.all.push(Counter {
                        event,
                        place: place.clone(),
                        is_supported: true,
                        parts: Vec::new(),
                    });
                    self.all.len() - 1
                });
            let opened = loop {
                match self.open_parts(
                    event,
                    scope,
                    cpu,
                    leader.map(|(counter, part)| &self.all[counter].parts[part]),
                    starts_on_exec,
                ) {
                    Err(error)
                        if error.kind() == io::ErrorKind::PermissionDenied
                            && self.specs[event].leave_out_kernel() => {}
                    result => break result,
                }
            };
            match opened {
                Ok(parts) => {
                    for mut part in parts {
                        leader.get_or_insert((index, self.all[index].parts.len()));
                        self.others.extend(part.drain(1..));
                        self.all[index].parts.append(&mut part);
                    }
                }
                // The thread has exited.
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error)
                    if self.specs[event].traced.is_none()
                        && matches!(
                            error.raw_os_error(),
                            Some(libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP | libc::EINVAL | libc::ENXIO)
                        ) =>
                {
                    self.all[index].is_supported = false
                }
                // Some of a user's processes, such as ssh-agent, forbid this.
                Err(error)
                    if error.kind() == io::ErrorKind::PermissionDenied && self.target.uid.is_some() =>
                {
                    log::info!("left out a thread: {error}")
                }
                Err(error) => {
                    let spec = &self.specs[event];
                    return Err(explain(&error, &spec.attr).context(format!("cannot count {}", spec.name)));
                }
            }
        }
        Ok(())
    }

    /// The perf events whose sum is an event's count, each with any that must stay open beside it.
    fn open_parts(
        &self,
        event: usize,
        scope: Scope,
        cpu: Option<u32>,
        leader: Option<&PerfEvent>,
        starts_on_exec: bool,
    ) -> io::Result<Vec<Vec<PerfEvent>>> {
        let spec = &self.specs[event];
        let mut attr = Attr {
            sample_period: 0,
            read_format: (PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING).into(),
            ..spec.attr
        };
        attr.set(flag::FREQ, false);
        attr.set(flag::DISABLED, true);
        attr.set(flag::ENABLE_ON_EXEC, starts_on_exec);
        if attr.kind == TOOL_KIND {
            return Ok(Vec::new());
        } else if spec.hooks().is_empty() {
            return Ok(vec![vec![spec.open(&attr, scope, cpu, leader)?]]);
        }
        let triggers =
            self.hooks.iter().flat_map(|hooks| &hooks.triggers).filter(|trigger| trigger.event == event);
        triggers.map(|trigger| open_probe(&Attr { config: trigger.id, ..attr }, scope, cpu, leader)).collect()
    }

    pub fn set_counting(&self, on: bool) -> Result<()> {
        let mut parts = self.all.iter().flat_map(|counter| &counter.parts);
        parts.try_for_each(|part| part.set_enabled(on)).context("cannot switch the counters on or off")
    }
}
