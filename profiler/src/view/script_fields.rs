//! The value of `script -F`: which fields to show for each kind of event.

use anyhow::{Context, Result, ensure};

use crate::perfdata::attr::Attr;
use crate::perfdata::events::Event;
use crate::perfdata::sys::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Comm,
    Pid,
    Tid,
    Cpu,
    Time,
    Period,
    Event,
    Trace,
    Address,
    Ip,
    Symbol,
    SymbolOffset,
    File,
    Line,
    DataSource,
    Weight,
    InstructionLatency,
    InterruptRegisters,
    UserRegisters,
    Branches,
    NamedBranches,
    PhysicalAddress,
}

/// Each with the `PERF_SAMPLE_*` field that it needs, and whether it is shown by default.
const FIELDS: [(&str, Field, u64, bool); 22] = [
    ("comm", Field::Comm, 0, true),
    ("pid", Field::Pid, PERF_SAMPLE_TID, false),
    ("tid", Field::Tid, PERF_SAMPLE_TID, true),
    ("cpu", Field::Cpu, PERF_SAMPLE_CPU, true),
    ("time", Field::Time, PERF_SAMPLE_TIME, true),
    ("period", Field::Period, 0, true),
    ("event", Field::Event, 0, true),
    ("trace", Field::Trace, 0, true),
    ("addr", Field::Address, PERF_SAMPLE_ADDR, false),
    ("ip", Field::Ip, PERF_SAMPLE_IP, true),
    ("sym", Field::Symbol, 0, true),
    ("symoff", Field::SymbolOffset, 0, true),
    ("dso", Field::File, 0, true),
    ("srcline", Field::Line, 0, false),
    ("data_src", Field::DataSource, PERF_SAMPLE_DATA_SRC, false),
    ("weight", Field::Weight, PERF_SAMPLE_WEIGHT | PERF_SAMPLE_WEIGHT_STRUCT, false),
    ("ins_lat", Field::InstructionLatency, PERF_SAMPLE_WEIGHT_STRUCT, false),
    ("iregs", Field::InterruptRegisters, PERF_SAMPLE_REGS_INTR, false),
    ("uregs", Field::UserRegisters, PERF_SAMPLE_REGS_USER, false),
    ("brstack", Field::Branches, PERF_SAMPLE_BRANCH_STACK, false),
    ("brstacksym", Field::NamedBranches, PERF_SAMPLE_BRANCH_STACK, false),
    ("phys_addr", Field::PhysicalAddress, PERF_SAMPLE_PHYS_ADDR, false),
];

const KINDS: [(&str, &[u32]); 5] = [
    ("hw", &[PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE]),
    ("sw", &[PERF_TYPE_SOFTWARE]),
    ("trace", &[PERF_TYPE_TRACEPOINT]),
    ("raw", &[PERF_TYPE_RAW]),
    ("break", &[PERF_TYPE_BREAKPOINT]),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fields(u32);

impl Fields {
    #[inline]
    pub fn has(self, field: Field) -> bool {
        self.0 >> field as u32 & 1 != 0
    }

    /// Whether any takes more than a sample's thread, time and stack.
    pub fn has_rare(self) -> bool {
        self.has(Field::Trace) || self.has(Field::Address) || self.0 >> Field::DataSource as u32 != 0
    }

    fn with(self, field: Field, on: bool) -> Self {
        Self(self.0 & !(1 << field as u32) | u32::from(on) << field as u32)
    }
}

/// One `-F`: a list that replaces the defaults, or one of `+field` and `-field` that changes them.
#[derive(Clone, Debug)]
pub struct FieldChoice {
    kinds: Option<&'static [u32]>,
    replaces: bool,
    changes: Vec<(Field, bool)>,
}

impl std::str::FromStr for FieldChoice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, list) = text.split_once(':').map_or((None, text), |(kind, list)| (Some(kind), list));
        let kinds = kind.map(|kind| {
            KINDS
                .iter()
                .find(|(name, _)| *name == kind)
                .context("the kinds of event are hw, sw, trace, raw and break")
        });
        let words: Vec<_> = list.split(',').map(str::trim).filter(|word| !word.is_empty()).collect();
        let signed = words.iter().filter(|word| word.starts_with(['+', '-'])).count();
        ensure!(signed == 0 || signed == words.len(), "either all fields have + or -, or none has");
        let change = |word: &&str| {
            let name = word.trim_start_matches(['+', '-']);
            let known = FIELDS.iter().find(|field| field.0 == name);
            let field = known.with_context(|| {
                format!("prof has no field '{name}': it has {}", FIELDS.map(|field| field.0).join(", "))
            })?;
            Ok((field.1, !word.starts_with('-')))
        };
        Ok(Self {
            kinds: kinds.transpose()?.map(|kind| kind.1),
            replaces: signed == 0,
            changes: words.iter().map(change).collect::<Result<_>>()?,
        })
    }
}

impl FieldChoice {
    pub fn asks_for(&self, field: Field) -> bool {
        self.changes.contains(&(field, true))
    }
}

/// The fields of each event. One that was asked for, and that no event has, is an error.
pub fn choose(choices: &[FieldChoice], events: &[Event]) -> Result<Vec<Fields>> {
    let is_there = |attr: &Attr, needs: u64| needs == 0 || attr.samples(needs);
    for (name, field, needs, _) in FIELDS {
        let is_wanted = choices.iter().any(|choice| choice.asks_for(field));
        ensure!(
            !is_wanted || events.iter().any(|event| is_there(&event.attr, needs)),
            "the samples of this recording have no {name}"
        );
    }
    let of_event = |event: &Event| {
        let mut fields = FIELDS
            .iter()
            .fold(Fields::default(), |fields, &(_, field, _, is_default)| fields.with(field, is_default));
        let is_tracepoint = event.attr.kind == PERF_TYPE_TRACEPOINT;
        if is_tracepoint {
            fields =
                fields.with(Field::Period, false).with(Field::Ip, event.attr.samples(PERF_SAMPLE_CALLCHAIN));
        }
        for choice in
            choices.iter().filter(|choice| choice.kinds.is_none_or(|kinds| kinds.contains(&event.attr.kind)))
        {
            let start = if choice.replaces { Fields::default() } else { fields };
            fields = choice.changes.iter().fold(start, |fields, &(field, on)| fields.with(field, on));
        }
        fields = fields.with(Field::Trace, fields.has(Field::Trace) && is_tracepoint);
        FIELDS.iter().fold(fields, |fields, &(_, field, needs, _)| {
            fields.with(field, fields.has(field) && is_there(&event.attr, needs))
        })
    };
    Ok(events.iter().map(of_event).collect())
}
