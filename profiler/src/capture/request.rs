//! From the events and rates that the user asked for, to the events to open.

use anyhow::{Result, ensure};

use super::catalog::Probes;
use super::event::{CallGraph, EventList, EventRequest, EventSpec, Rate};
use super::event_syntax;
use super::refusal::explain;
use super::sysfs::Sysfs;
use crate::perfdata::attr::flag;

impl EventRequest {
    pub fn of(text: &str, call_graph: CallGraph) -> Self {
        Self {
            lists: vec![EventList { text: text.to_owned(), filters: Vec::new() }],
            rate: None,
            call_graph,
            max_frames: None,
        }
    }

    /// The same for other events.
    pub fn with_events(&self, text: &str) -> Self {
        Self { rate: self.rate, max_frames: self.max_frames, ..Self::of(text, self.call_graph) }
    }

    /// The events as they were asked for, which is all that counting needs.
    pub fn parse(&self, probes: &dyn Probes) -> Result<Vec<EventSpec>> {
        let mut specs = Vec::new();
        for EventList { text, filters } in &self.lists {
            let mut new = event_syntax::parse(text, self, Sysfs::get(), probes)?;
            for filter in filters {
                ensure!(
                    new.iter().any(|spec| spec.traced.is_some()),
                    "--filter must follow the -e of a tracepoint or a probe"
                );
                new.iter_mut()
                    .flat_map(|spec| &mut spec.traced)
                    .try_for_each(|traced| traced.add_filter(filter))?;
            }
            specs.append(&mut new);
        }
        ensure!(
            specs.len() <= MAX_EVENTS,
            "there are {} events, and a run may have {MAX_EVENTS}",
            specs.len()
        );
        Ok(specs)
    }

    /// The events to sample. It tells the user of the changes that were needed.
    pub fn resolve(&self, probes: &dyn Probes) -> Result<Vec<EventSpec>> {
        let mut notes = Vec::new();
        let specs = self.fit(probes, &mut notes)?;
        notes.dedup();
        notes.iter().for_each(|note| log::warn!("{note}"));
        Ok(specs)
    }

    pub(super) fn fit(&self, probes: &dyn Probes, notes: &mut Vec<String>) -> Result<Vec<EventSpec>> {
        if self.lists.is_empty() {
            let mut notes_on_cycles = Vec::new();
            let cycles = self.with_events("cycles").fit(probes, &mut notes_on_cycles);
            return cycles
                .inspect(|_| notes.append(&mut notes_on_cycles))
                .or_else(|_| self.with_events("cpu-clock").fit(probes, notes));
        }
        let mut specs = self.parse(probes)?;
        let is_probe = |spec: &EventSpec| spec.traced.as_ref().is_some_and(|traced| !traced.is_tracepoint());
        let has_rate = |spec: &EventSpec| spec.attr.has(flag::FREQ) || spec.attr.sample_period != 1;
        let is_rate_unused =
            self.rate.is_some_and(|rate| rate != Rate::Period(1)) && specs.iter().all(is_probe);
        ensure!(
            !is_rate_unused && !specs.iter().any(|spec| is_probe(spec) && has_rate(spec)),
            "a probe takes each hit, and no rate or period: choose among its hits with --filter"
        );
        ensure!(
            specs.iter().all(|spec| spec.attr.kind != event_syntax::TOOL_KIND),
            "that event cannot be sampled: it is for `prof stat`"
        );
        for spec in &mut specs {
            spec.fit_to_machine(notes).map_err(|error| {
                explain(&error, &spec.attr).context(format!("cannot open the event {}", spec.name))
            })?;
        }
        Ok(specs)
    }
}

pub(super) const MAX_EVENTS: usize = 10_000;
