//! Unwinds, on all cores, the copies of stacks that `perf record --call-graph dwarf` stores.

use std::sync::OnceLock;

use profiler_common::rule::Rule;
use profiler_common::step::End;
use rayon::prelude::*;

use crate::binary::Locator;
use crate::cpu::{self, Cpu};
use crate::machine::{AddressSpace, Machine};
use crate::perfdata::attr::Attr;
use crate::perfdata::reader::Metadata;
use crate::perfdata::record::Record;
use crate::perfdata::sample::Sample;
use crate::perfdata::sys::{PERF_SAMPLE_REGS_USER, PERF_SAMPLE_STACK_USER};
use crate::unwind::{StackCopy, Table, rule_in};

/// Fewer are not worth another core's time.
const SAMPLES_A_TASK: usize = 32;

/// User frames, leaf first, and how they end.
pub type Unwound = (Vec<u64>, End);

#[derive(Default)]
pub struct Copies {
    /// By image.
    tables: Vec<OnceLock<Option<Table>>>,
    /// Of the next samples, last first.
    ahead: Vec<Unwound>,
}

pub fn has_copies(attr: &Attr) -> bool {
    attr.samples(PERF_SAMPLE_REGS_USER) && attr.samples(PERF_SAMPLE_STACK_USER)
}

impl Copies {
    /// Must be called for each sample with a copy, in turn. `records` are that sample and those after it:
    /// all up to the next change of mappings are unwound at once.
    pub fn next<'a>(
        &mut self,
        records: impl Iterator<Item = &'a [u8]>,
        metadata: &Metadata,
        machine: &Machine,
        locator: &Locator,
    ) -> Unwound {
        if self.ahead.is_empty() {
            let changes_code = |record: &Record| match record {
                Record::Mmap(mmap) => mmap.executable,
                Record::Comm { exec, .. } => *exec,
                Record::Fork { task, .. } => task.pid == task.tid,
                other => matches!(other, Record::BuildId(_)),
            };
            let parsed = records
                .filter_map(|bytes| metadata.events.parse(bytes))
                .take_while(|(_, record)| !changes_code(record));
            let samples = parsed.filter_map(|(origin, record)| match record {
                Record::Sample(sample) if has_copies(&metadata.events[origin.event].attr) => {
                    Some((origin.pid, sample))
                }
                _ => None,
            });
            let samples: Vec<_> = samples.collect();
            self.tables.resize_with(machine.images.count(), OnceLock::new);
            let cpu = cpu::of_machine(metadata.features.arch.as_deref());
            let unwind = |(pid, sample): &(u32, Sample)| self.unwind(*pid, sample, cpu, machine, locator);
            self.ahead = samples.par_iter().rev().with_min_len(SAMPLES_A_TASK).map(unwind).collect();
        }
        self.ahead.pop().unwrap_or((Vec::new(), End::NoUserStack))
    }

    fn unwind(
        &self,
        pid: u32,
        sample: &Sample,
        cpu: Option<Cpu>,
        machine: &Machine,
        locator: &Locator,
    ) -> Unwound {
        let (empty, images, mut frames) = (AddressSpace::default(), &machine.images, Vec::new());
        let space = machine.space(pid).unwrap_or(&empty);
        let mut rule_at = |address| {
            let Some(mapping) = space.find(address) else { return Rule::NO_MAPPING };
            let image = &images[mapping.image];
            let table = self.tables[mapping.image.0 as usize].get_or_init(|| {
                let elf = locator.runtime(image, images.build_id(image)).ok()?;
                Table::of(&elf, || locator.debug(&elf))
            });
            rule_in(image, table.as_ref(), mapping.offset_of(address))
        };
        let end = match StackCopy::of_sample(sample, cpu) {
            Ok(copy) if copy.is_of_previous_program(sample.in_kernel, space) => End::NoUserStack,
            Ok(copy) => copy.unwind(&mut rule_at, &mut frames),
            Err(end) => end,
        };
        (frames, end)
    }
}
