//! Reads the stretches that threads ran out of a recording of `prof sched record`.

use anyhow::{Context, Result};

use super::{Item, Replay};
use crate::analysis::contention::Thread;
use crate::analysis::scheduling::{Run, Waker};
use crate::machine::Machine;
use crate::perfdata::payload::{self, SWITCH_EVENT, SwitchPayload};
use crate::perfdata::record::Record;

impl Replay {
    /// Stops at the first error of `take`.
    pub fn for_each_run(
        &mut self,
        mut take: impl FnMut(&Run, &Machine) -> std::io::Result<()>,
    ) -> Result<()> {
        let event = self.metadata.events.iter().position(|event| event.name == SWITCH_EVENT);
        let event = event.with_context(|| {
            format!("{} has no switches: make a recording with `prof sched record`", self.name)
        })?;
        let mut result = Ok(());
        while result.is_ok()
            && self.advance_with_records(|item, record, machine| {
                let (Some(Item::Sample(hit)), Record::Sample(sample)) = (item, record) else { return };
                let Some(before) = payload::parse::<SwitchPayload>(sample.raw)
                    .filter(|_| hit.origin.event == event && result.is_ok())
                else {
                    return;
                };
                let waker = match before.waker {
                    SwitchPayload::NO_WAKER => None,
                    0 => Some(Waker::Interrupt),
                    tid => Some(Waker::Thread(Thread { tid, comm: machine.comm(tid) })),
                };
                result = take(
                    &Run { origin: hit.origin, comm: hit.comm, length: hit.period, before, waker },
                    machine,
                );
            })
        {}
        Ok(result?)
    }
}
