//! The messages for `python/driver.py`.

use std::ops::Range;

use hashbrown::HashMap;
use serde_pickle::{HashableValue, SerOptions, Value as Py};

use crate::analysis::{Hit, RawStack, Selection, StackId};
use crate::machine::{ImageId, ImageKind};
use crate::perfdata::framing::Origin;
use crate::perfdata::record::Record;
use crate::perfdata::sample::{Branch, Sample};
use crate::perfdata::sys::*;
use crate::replay::{Item, Replay, Step};
use crate::symbols::{FunctionId, Naming, SiteId};
use crate::tracepoint::{Field, Format, Layout, Value, syscalls};
use crate::view::sample_fields::{place_of, registers};

const MODULES: [(&str, &str); 4] = [
    ("perf_trace_context", include_str!("python/perf_trace_context.py")),
    ("Core", include_str!("python/Core.py")),
    ("Util", include_str!("python/Util.py")),
    ("EventClass", include_str!("python/EventClass.py")),
];
const RECORDS_A_MESSAGE: usize = 4 << 10;
/// The fields of a sample that are not in every row.
const RARE_FIELDS: u64 = PERF_SAMPLE_ADDR
    | PERF_SAMPLE_READ
    | PERF_SAMPLE_WEIGHT
    | PERF_SAMPLE_WEIGHT_STRUCT
    | PERF_SAMPLE_DATA_SRC
    | PERF_SAMPLE_TRANSACTION
    | PERF_SAMPLE_PHYS_ADDR;

pub struct Messages<'a> {
    selection: &'a Selection,
    /// By event.
    formats: Vec<Option<Format>>,
    known_comms: usize,
    /// The numbers of the frames that have been sent: by site, and its address.
    frames: HashMap<(SiteId, u64), Range<usize>>,
    frame_count: usize,
    /// The numbers of the places that have been sent: by event, function and the bounds of its mapping.
    places: HashMap<(usize, FunctionId, Option<Range<u64>>), usize>,
    has_ended: bool,
}

/// A sample before its stack has names.
struct Pending {
    hit: Hit,
    in_kernel: bool,
    /// The bounds of the mapping that it fell in.
    mapping: Option<Range<u64>>,
    /// Its number among the message's distinct stacks, from one. Zero for an event without stacks.
    chain: usize,
    extra: Vec<(&'static str, Py)>,
    branches: Option<(StackId, Vec<Branch>)>,
}

/// A message's distinct stacks, with their addresses. The same code has others in another process.
#[derive(Default)]
struct Chains {
    list: Vec<(StackId, Vec<u64>)>,
    by_stack: HashMap<StackId, Vec<usize>>,
}

impl Chains {
    fn number(&mut self, stack: StackId, raw: &RawStack) -> usize {
        let (addresses, same) =
            (|| raw.kernel.iter().chain(&raw.user), self.by_stack.entry(stack).or_default());
        let known =
            same.iter().rev().take(8).copied().find(|&chain| self.list[chain - 1].1.iter().eq(addresses()));
        known.unwrap_or_else(|| {
            self.list.push((stack, addresses().copied().collect()));
            same.push(self.list.len());
            self.list.len()
        })
    }
}

fn number(number: impl Into<u64>) -> Py {
    let number = number.into();
    i64::try_from(number).map_or_else(|_| Py::Int(number.into()), Py::I64)
}

fn index(index: usize) -> Py {
    number(index as u64)
}

fn text(text: &str) -> Py {
    Py::String(text.to_owned())
}

fn dictionary<'k>(pairs: impl IntoIterator<Item = (&'k str, Py)>) -> Py {
    Py::Dict(pairs.into_iter().map(|(key, value)| (HashableValue::String(key.to_owned()), value)).collect())
}

fn pickled(parts: Vec<Py>) -> Vec<u8> {
    let bytes =
        serde_pickle::value_to_vec(&Py::Tuple(parts), SerOptions::new()).expect("a vector takes any value");
    [&(bytes.len() as u64).to_ne_bytes(), &bytes[..]].concat()
}

impl<'a> Messages<'a> {
    pub fn new(replay: &Replay, selection: &'a Selection) -> Self {
        let formats = replay
            .metadata
            .events
            .iter()
            .map(|event| replay.metadata.features.format_of(&event.attr).cloned());
        Self {
            selection,
            formats: formats.collect(),
            known_comms: 0,
            frames: HashMap::new(),
            frame_count: 0,
            places: HashMap::new(),
            has_ended: false,
        }
    }

    pub fn first(&self, replay: &Replay) -> Vec<u8> {
        let events = replay.metadata.events.iter().zip(&self.formats).map(|(event, format)| {
            let named = |format: &Format| {
                let names =
                    format.own_fields().filter_map(|field| Some((field, format.names_of(field)?))).map(
                        |(field, names)| {
                            let values = names.names.iter().map(|(value, name)| {
                                Py::Tuple(vec![Py::I64(value.cast_signed()), text(name)])
                            });
                            Py::Tuple(vec![
                                text(&field.name),
                                names.separator.as_deref().map_or(Py::None, text),
                                Py::List(values.collect()),
                            ])
                        },
                    );
                Py::Tuple(vec![
                    text(&format!("{}__{}", format.system, format.name)),
                    Py::List(format.own_fields().map(|field| text(&field.name)).collect()),
                    Py::List(names.collect()),
                ])
            };
            Py::Tuple(vec![
                text(&event.name),
                Py::Bytes(bytemuck::bytes_of(&event.attr).to_vec()),
                format.as_ref().map_or(Py::None, named),
            ])
        });
        let is_own_cpu =
            replay.metadata.features.arch.as_ref().is_none_or(|arch| arch == std::env::consts::ARCH);
        let calls =
            syscalls::all().filter(|_| is_own_cpu).map(|(id, name)| Py::Tuple(vec![number(id), text(name)]));
        pickled(vec![
            dictionary(MODULES.map(|(name, source)| (name, text(source)))),
            Py::List(events.collect()),
            Py::List(calls.collect()),
        ])
    }

    /// `None` after the last.
    pub fn next(&mut self, replay: &mut Replay) -> Option<Vec<u8>> {
        (!self.has_ended).then_some(())?;
        let (mut all, mut chains) = (Vec::new(), Chains::default());
        let (list, has_more) =
            replay.stretch(RECORDS_A_MESSAGE, |mut step| match (step.item.take(), step.record) {
                (Some(Item::Sample(hit)), Record::Sample(sample)) => {
                    let has_stacks =
                        step.metadata.events[hit.origin.event].attr.samples(PERF_SAMPLE_CALLCHAIN);
                    let chain = if has_stacks { chains.number(hit.stack, step.addresses) } else { 0 };
                    let space = if sample.in_kernel {
                        Some(&step.machine.kernel)
                    } else {
                        step.machine.space(hit.origin.pid)
                    };
                    let mapping =
                        space.and_then(|space| space.find(hit.ip)).map(|mapping| mapping.start..mapping.end);
                    let (extra, branches) = (
                        self.extra(&step, sample),
                        step.branch_sites().map(|sites| (sites, sample.branch_list().collect())),
                    );
                    all.push(Ok(Pending {
                        hit,
                        in_kernel: sample.in_kernel,
                        mapping,
                        chain,
                        extra,
                        branches,
                    }));
                }
                (_, &Record::Switch { is_out, is_preempted, other }) => {
                    let Origin { time, cpu, pid, tid, .. } = step.origin;
                    let ids = [cpu.unwrap_or(u32::MAX), pid, tid]
                        .into_iter()
                        .chain(other.unwrap_or([u32::MAX; 2]))
                        .chain([u32::MAX])
                        .map(|id| Py::I64(id.cast_signed().into()));
                    all.push(Err([number(time)]
                        .into_iter()
                        .chain(ids)
                        .chain([Py::Bool(is_out), Py::Bool(is_preempted), Py::I64(0), Py::I64(-1)])
                        .collect::<Vec<_>>()));
                }
                _ => {}
            });
        self.has_ended = !has_more;

        let (mut frames, mut places) = (Vec::new(), Vec::new());
        let chains: Vec<_> = (chains.list.iter())
            .map(|(stack, addresses)| self.chain(list.get(*stack), addresses, replay, &mut frames))
            .collect();
        let comms: Vec<_> = replay.machine.comm_names().skip(self.known_comms).map(text).collect();
        self.known_comms += comms.len();
        let (mut rows, mut extras) = (Vec::<u64>::new(), Vec::new());
        for pending in all {
            let (row, extra) =
                match pending {
                    Ok(pending) if !replay.is_selected(self.selection, &pending.hit, &list) => continue,
                    Ok(Pending {
                        hit: Hit { origin, comm, ip, period, stack, .. },
                        in_kernel,
                        mapping,
                        chain,
                        mut extra,
                        branches,
                    }) => {
                        extra.extend(branches.into_iter().flat_map(|(sites, branches)| {
                            describe_branches(list.get(sites), &branches, replay)
                        }));
                        let (place, offset) =
                            self.place(origin.event, list.get(stack)[0], mapping, replay, &mut places);
                        let row = [
                            origin.event as u64,
                            comm.0.into(),
                            place as u64,
                            offset,
                            chain as u64,
                            origin.pid.into(),
                            origin.tid.into(),
                            origin.cpu.unwrap_or(u32::MAX).into(),
                            ip,
                            origin.time,
                            period,
                            2 - u64::from(in_kernel),
                        ];
                        (row, (!extra.is_empty()).then(|| dictionary(extra)))
                    }
                    Err(switch) => ([u64::MAX; 12], Some(Py::Tuple(switch))),
                };
            extras.extend(extra);
            rows.extend(row.into_iter().chain([extras.len() as u64]));
        }
        Some(pickled(vec![
            Py::List(comms),
            Py::List(places),
            Py::List(frames),
            Py::List(chains),
            Py::Bytes(bytemuck::cast_slice(&rows).to_vec()),
            Py::List(extras),
        ]))
    }

    /// What only some kinds of event have.
    fn extra(&self, step: &Step, sample: &Sample) -> Vec<(&'static str, Py)> {
        let (events, mut extra) = (&step.metadata.events, Vec::new());
        let attr = &events[step.origin.event].attr;
        if !sample.raw.is_empty() {
            extra.push(("raw_buf", Py::Bytes(sample.raw.to_vec())));
        }
        if let Some(format) = &self.formats[step.origin.event] {
            extra.push((
                "fields",
                Py::List(
                    format
                        .own_fields()
                        .map(|field| field_value(format, field, sample.raw).unwrap_or(Py::None))
                        .collect(),
                ),
            ));
        }
        if attr.samples(PERF_SAMPLE_REGS_INTR | PERF_SAMPLE_REGS_USER) {
            extra.extend(["iregs", "uregs"].into_iter().zip(registers(step, sample).map(|all| {
                text(&all.split_whitespace().skip(1).map(|pair| format!("{pair:>5} ")).collect::<String>())
            })));
        }
        if attr.samples(RARE_FIELDS) {
            let tail = sample.tail(step.bytes, attr, events.swapped);
            let counters = sample
                .counters(step.bytes, attr, events.swapped)
                .into_iter()
                .map(|(id, value)| Py::Tuple(vec![number(id), number(value)]));
            let numbers = [
                ("addr", sample.address.unwrap_or(0)),
                ("phys_addr", tail.physical_address),
                ("weight", tail.weight),
                ("transaction", tail.transaction),
                ("datasrc", tail.data_source),
            ];
            let values = attr.samples(PERF_SAMPLE_READ).then(|| ("values", Py::List(counters.collect())));
            extra.push((
                "sample",
                dictionary(
                    numbers
                        .map(|(key, value)| (key, number(value)))
                        .into_iter()
                        .chain([("datasrc_decode", text(&tail.describe_source()))])
                        .chain(values),
                ),
            ));
        }
        extra
    }

    /// The number of what samples in one function have in common, and the offset in that function.
    fn place(
        &mut self,
        event: usize,
        site: SiteId,
        mapping: Option<Range<u64>>,
        replay: &Replay,
        new_places: &mut Vec<Py>,
    ) -> (usize, u64) {
        let (names, next) = (&replay.symbolizer.names, self.places.len());
        let id = names.outer_frame(site).function;
        let function = names.function(id);
        let place = *self.places.entry((event, id, mapping.clone())).or_insert_with(|| {
            new_places.push(Py::Tuple(vec![
                index(event),
                if matches!(function.naming, Naming::Address(_)) { Py::None } else { text(&function.name) },
                describe_file(function.image, replay),
                mapping
                    .map_or(Py::None, |mapping| Py::Tuple(vec![number(mapping.start), number(mapping.end)])),
            ]));
            next
        });
        (place, function.distance_to(replay.stacks.sites()[site.0 as usize].offset))
    }

    /// The numbers of a stack's frames.
    fn chain(
        &mut self,
        sites: &[SiteId],
        addresses: &[u64],
        replay: &Replay,
        new_frames: &mut Vec<Py>,
    ) -> Py {
        let mut numbers = Vec::<u32>::new();
        for (&site, &address) in sites.iter().zip(addresses) {
            let frames = self.frames.entry((site, address)).or_insert_with(|| {
                let (first, frames) = (self.frame_count, replay.symbolizer.names.frames(site));
                new_frames
                    .extend((0..frames.len()).map(|level| describe_frame(site, level, address, replay)));
                self.frame_count += frames.len();
                first..self.frame_count
            });
            numbers.extend(frames.clone().map(|number| number as u32));
        }
        Py::Bytes(bytemuck::cast_slice(&numbers).to_vec())
    }
}

/// Its address; its function's name, start, end and the offset in it, or `None`; its file and build-id, or `None`.
fn describe_frame(site: SiteId, level: usize, address: u64, replay: &Replay) -> Py {
    let (names, place) = (&replay.symbolizer.names, replay.stacks.sites()[site.0 as usize]);
    let (function, holder) = (
        names.function(names.frames(site)[level].function),
        names.function(names.outer_frame(site).function),
    );
    let start = replay.symbolizer.generated.address(holder.start);
    let symbol = match function.naming {
        Naming::Address(_) => Py::None,
        _ => Py::Tuple(vec![
            text(&function.name),
            number(start),
            number(start.saturating_add(holder.size)),
            number(holder.distance_to(place.offset)),
        ]),
    };
    Py::Tuple(vec![number(address), symbol, describe_file(place.image, replay)])
}

fn describe_file(image: Option<ImageId>, replay: &Replay) -> Py {
    image
        .map(|image| &replay.machine.images[image])
        .filter(|image| image.kind != ImageKind::KernelGenerated)
        .map_or(Py::None, |image| {
            Py::Tuple(vec![
                text(&image.name),
                text(&replay.machine.images.build_id(image).map(|id| id.to_string()).unwrap_or_default()),
            ])
        })
}

fn describe_branches(sites: &[SiteId], branches: &[Branch], replay: &Replay) -> [(&'static str, Py); 2] {
    let file = |site: SiteId| {
        text(
            replay.stacks.sites()[site.0 as usize]
                .image
                .map_or("[unknown]", |image| &replay.machine.images[image].name),
        )
    };
    let letter = |is_so: bool, letter| text(if is_so { letter } else { "-" });
    let (plain, named) = sites
        .as_chunks()
        .0
        .iter()
        .zip(branches)
        .map(|(&[from, to], branch)| {
            let flags = [
                ("mispred", branch.is_mispredicted == Some(true)),
                ("predicted", branch.is_mispredicted == Some(false)),
                ("in_tx", branch.in_transaction),
                ("abort", branch.is_abort),
            ];
            let plain = [
                ("from", number(branch.from)),
                ("to", number(branch.to)),
                ("cycles", number(branch.cycles)),
                ("from_dsoname", file(from)),
                ("to_dsoname", file(to)),
            ];
            let prediction = letter(
                branch.is_mispredicted.is_some(),
                if branch.is_mispredicted == Some(true) { "M" } else { "P" },
            );
            let named = [
                ("from", text(&place_of(from, replay))),
                ("to", text(&place_of(to, replay))),
                ("pred", prediction),
                ("in_tx", letter(branch.in_transaction, "X")),
                ("abort", letter(branch.is_abort, "A")),
            ];
            (
                dictionary(plain.into_iter().chain(flags.map(|(key, is_so)| (key, Py::Bool(is_so))))),
                dictionary(named),
            )
        })
        .unzip();
    [("brstack", Py::List(plain)), ("brstacksym", Py::List(named))]
}

/// `None` for a value that is missing.
fn field_value(format: &Format, field: &Field, raw: &[u8]) -> Option<Py> {
    fn convert(value: Value) -> Option<Py> {
        Some(match value {
            Value::Signed(value) => Py::I64(value),
            Value::Unsigned(value) | Value::Hex(value) => number(value),
            Value::Float(value) => Py::F64(value),
            Value::Text(bytes) => text(&String::from_utf8_lossy(bytes)),
            Value::List(values) => Py::List(values.into_iter().filter_map(convert).collect()),
            Value::Name(_) | Value::Fault | Value::OptimizedOut => return None,
        })
    }
    let is_bytes = matches!(field.layout, Layout::Dynamic { .. } | Layout::Array(1)) && !field.is_text;
    match format.value_of(&field.name, raw)? {
        _ if is_bytes => Some(Py::Bytes(field.bytes(raw, format.swapped)?.to_vec())),
        Value::Name(_) | Value::Hex(_) if field.is_signed => {
            Some(Py::I64(field.number(raw, format.swapped)?.cast_signed()))
        }
        Value::Name(_) => field.number(raw, format.swapped).map(number),
        value => convert(value),
    }
}
