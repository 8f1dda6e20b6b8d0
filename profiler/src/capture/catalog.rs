//! The events that this machine really has, and the tracepoints and probes that a name means.

use anyhow::{Result, anyhow};
use wildmatch::WildMatch;

use super::event_names::{TOOL_EVENTS, cache_events};
use super::perf_event::{PerfEvent, Scope};
use super::pmu::Pmu;
use super::sysfs::Sysfs;
use super::tracefs::Tracefs;
use crate::fetch::Traced;
use crate::perfdata::attr::{Attr, flag, generic_events};
use crate::perfdata::sys::*;
use crate::text::nearest_few;
use crate::tracepoint::Format;

/// Where probes come from.
pub trait Probes {
    fn saved_names(&self) -> Result<Vec<String>>;
    /// Those that `prof probe` has defined, and whose `group:name` fits.
    fn saved(&self, pattern: &str) -> Result<Vec<Traced>>;
    /// Whether what is no other event is to be taken for a probe's definition.
    fn is_definition(&self, text: &str) -> bool;
    fn define(&self, text: &str) -> Result<Vec<Traced>>;
}

/// For those who need no probes.
impl Probes for () {
    fn saved_names(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn saved(&self, _: &str) -> Result<Vec<Traced>> {
        Ok(Vec::new())
    }

    fn is_definition(&self, _: &str) -> bool {
        false
    }

    fn define(&self, text: &str) -> Result<Vec<Traced>> {
        self.saved(text)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Hardware,
    Software,
    Tool,
    Cache,
    Pmu,
    Tracepoint,
    Static,
}

impl Kind {
    pub const ALL: [Self; 7] =
        [Self::Hardware, Self::Software, Self::Tool, Self::Cache, Self::Pmu, Self::Tracepoint, Self::Static];
}

/// The events of a kind, each by its names.
pub fn list(kind: Kind) -> Result<Vec<Vec<String>>> {
    let can_count = |kind, config| {
        let attr = Attr {
            kind,
            config,
            flags: flag::DISABLED | flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV,
            ..Attr::default()
        };
        // Every kernel has the software events, whoever may use them.
        PerfEvent::open(&attr, Scope::Thread(0), None, None).map_or_else(
            |error| kind == PERF_TYPE_SOFTWARE && error.raw_os_error() != Some(libc::ENOENT),
            |_| true,
        )
    };
    let generic = |wanted| {
        let own = generic_events().filter(|&(kind, config, _)| kind == wanted && can_count(kind, config));
        own.map(|(.., names)| names.iter().map(|&name| name.to_owned()).collect()).collect()
    };
    let alone = |name| vec![name];
    Ok(match kind {
        Kind::Hardware => generic(PERF_TYPE_HARDWARE),
        Kind::Software => generic(PERF_TYPE_SOFTWARE),
        Kind::Tool => TOOL_EVENTS.map(str::to_owned).map(alone).into(),
        Kind::Cache => cache_events()
            .filter(|&(_, config)| can_count(PERF_TYPE_HW_CACHE, config))
            .map(|(name, _)| alone(name))
            .collect(),
        Kind::Pmu => {
            let of_pmu = |pmu: Pmu| {
                pmu.names("events")
                    .into_iter()
                    .filter(|name| !name.contains('.'))
                    .map(|name| format!("{}/{name}/", pmu.name))
                    .collect::<Vec<_>>()
            };
            Pmu::all(Sysfs::get()).flat_map(of_pmu).map(alone).collect()
        }
        Kind::Tracepoint => tracepoint_names(Tracefs::get()?, "*", "*")
            .into_iter()
            .map(|(system, name)| alone(format!("{system}:{name}")))
            .collect(),
        Kind::Static => Vec::new(),
    })
}

fn tracepoint_names(tracefs: &Tracefs, system: &str, name: &str) -> Vec<(String, String)> {
    let (system, name) = (WildMatch::new(system), WildMatch::new(name));
    let of_system = |system: String| {
        tracefs
            .events(&system)
            .into_iter()
            .filter(|own| name.matches(own))
            .map(move |name| (system.clone(), name))
    };
    tracefs.systems().into_iter().filter(|own| system.matches(own)).flat_map(of_system).collect()
}

/// The saved probes and the tracepoints that fit. A probe hides a tracepoint of the same name.
pub(super) fn traced(system: &str, name: &str, probes: &dyn Probes) -> Result<Vec<Traced>> {
    let mut all = probes.saved(&format!("{system}:{name}"))?;
    let Ok(tracefs) = Tracefs::get() else { return Ok(all) };
    let dynamic = tracefs.dynamic_events();
    for (system, name) in tracepoint_names(tracefs, system, name) {
        let format = tracefs
            .format(&system, &name)
            .filter(|format| all.iter().all(|probe| probe.format.full_name() != format.full_name()));
        all.extend(
            format
                .map(|format| Traced::of_tracepoint(format, !dynamic.contains(&format!("{system}/{name}")))),
        );
    }
    Ok(all)
}

pub(super) fn unknown_tracepoint(typed: &str, probes: &dyn Probes) -> anyhow::Error {
    let mut names = match list(Kind::Tracepoint) {
        Ok(names) => names.concat(),
        Err(error) => return error,
    };
    names.extend(probes.saved_names().unwrap_or_default());
    match nearest_few(typed, names.iter().map(String::as_str)).first() {
        _ if typed.starts_with("probe") && !names.iter().any(|name| name.starts_with("probe")) => {
            anyhow!("no probe is defined: add one with `prof probe`")
        }
        Some(similar) => anyhow!("no such tracepoint or probe: did you mean {similar}?"),
        None => anyhow!("no such tracepoint or probe: `prof list` shows those there are"),
    }
}

/// The format of a system call's own tracepoint, which names its arguments.
pub fn syscall_format(name: &str) -> Option<Format> {
    Tracefs::get().ok()?.format("syscalls", name)
}
