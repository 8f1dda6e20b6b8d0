//! `script`: each sample as text, in perf's layout. Each site is formatted once.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use anyhow::Result;

use super::script_fields::{self, Field, FieldChoice, Fields};
use super::source_line;
use crate::analysis::{Hit, Selection, StackList};
use crate::machine::ImageKind;
use crate::perfdata::record::{Origin, Record};
use crate::perfdata::sys::PERF_SAMPLE_CALLCHAIN;
use crate::replay::{Item, Replay};
use crate::symbols::{Detail, Frame, Naming, SiteId};
use crate::tracepoint::Format;

/// Samples are symbolized this many at a time: enough to keep all cores busy, with bounded memory.
const ITEMS_AT_ONCE: usize = 8 << 10;
const WRITE_BYTES: usize = 64 << 10;

pub struct Script {
    pub fields: Vec<FieldChoice>,
    pub selection: Selection,
    pub stacks: bool,
    pub inlined: bool,
    pub lost_events: bool,
    pub nanoseconds: bool,
    pub full_paths: bool,
}

/// How the samples of one event are written.
struct EventFormat {
    fields: Fields,
    has_stacks: bool,
    layout: Option<Format>,
    /// With its padding and colon.
    name: String,
}

/// The text of some sites end to end, and where each one ends.
#[derive(Default)]
struct SiteTexts {
    text: Vec<u8>,
    ends: Vec<usize>,
}

/// Some items, with the threads' names and the sites that are new with them.
struct Stretch {
    /// Each with its part of `details`: the fields of a tracepoint.
    items: Vec<(Item, Range<usize>)>,
    details: Vec<u8>,
    stacks: StackList,
    comms: Vec<String>,
    /// By event.
    sites: Vec<SiteTexts>,
}

struct Printer<'a> {
    script: &'a Script,
    /// By event.
    formats: Vec<EventFormat>,
}

impl Script {
    pub fn detail(&self) -> Detail {
        Detail {
            inlined: self.inlined && self.stacks,
            lines: self.fields.iter().any(|choice| choice.asks_for(Field::Line)),
            ..Detail::default()
        }
    }

    pub fn write(&self, replay: &mut Replay, out: &mut dyn Write) -> Result<()> {
        let events = &replay.metadata.events;
        let width = events.iter().map(|event| event.name.chars().count()).max().unwrap_or(0);
        let formats = script_fields::choose(&self.fields, events)?.into_iter().zip(events.iter()).map(
            |(fields, event)| EventFormat {
                fields,
                has_stacks: self.stacks && fields.has(Field::Ip) && event.attr.samples(PERF_SAMPLE_CALLCHAIN),
                layout: replay
                    .metadata
                    .features
                    .format_of(&event.attr)
                    .filter(|_| fields.has(Field::Trace))
                    .cloned(),
                name: format!("{:>width$}: ", event.name),
            },
        );
        let printer = Printer { script: self, formats: formats.collect() };
        let (ready, stretches) = sync_channel(1);
        // The next stretch is read and symbolized while this one is written.
        std::thread::scope(|scope| {
            scope.spawn(|| self.read(replay, &printer.formats, ready));
            Ok(printer.write(stretches, out)?)
        })
    }

    fn read(&self, replay: &mut Replay, formats: &[EventFormat], ready: SyncSender<Stretch>) {
        let (mut known_comms, mut known_sites, kernel) = (0, 0, replay.symbolizer.kernel.clone());
        loop {
            let (mut items, mut details) = (Vec::new(), Vec::new());
            while items.len() < ITEMS_AT_ONCE
                && replay.advance_with_records(|item, record, machine| {
                    let start = details.len();
                    if let (Some(Item::Sample(hit)), Record::Sample(sample)) = (&item, record)
                        && let Some(layout) = &formats[hit.origin.event].layout
                    {
                        layout.print(
                            sample.raw,
                            &|address| kernel.function_name(address, &machine.images),
                            &mut details,
                        );
                    }
                    items.extend(item.map(|item| (item, start..details.len())));
                })
            {}
            let (stacks, is_last) = (replay.take_stacks(), items.len() < ITEMS_AT_ONCE);
            items.retain(|(item, _)| self.shows(item, &stacks, replay));
            let comms: Vec<_> = replay.machine.comm_names().skip(known_comms).map(str::to_owned).collect();
            let sites = known_sites..replay.symbolizer.names.site_count();
            (known_comms, known_sites) = (known_comms + comms.len(), sites.end);
            let texts = formats.iter().map(|format| {
                let mut texts = SiteTexts::default();
                let wanted = sites.clone().filter(|_| format.fields.has(Field::Ip));
                wanted.for_each(|site| self.format_site(replay, format, SiteId(site as u32), &mut texts));
                texts
            });
            if ready.send(Stretch { items, details, stacks, comms, sites: texts.collect() }).is_err()
                || is_last
            {
                return;
            }
        }
    }

    fn shows(&self, item: &Item, stacks: &StackList, replay: &Replay) -> bool {
        let Item::Sample(hit) = item else { return self.lost_events };
        let (names, machine) = (&replay.symbolizer.names, &replay.machine);
        let leaf = || names.function(names.outer_frame(stacks.get(hit.stack)[0]).function);
        self.selection.is_empty()
            || (self.selection.has_comm(hit.comm, machine) && self.selection.has_function(leaf(), machine))
    }

    /// In a stack, a site is whole lines. Otherwise it is what follows the sample's address.
    fn format_site(&self, replay: &Replay, format: &EventFormat, id: SiteId, texts: &mut SiteTexts) {
        let (names, site) = (&replay.symbolizer.names, replay.stacks.sites()[id.0 as usize]);
        let image = site.image.map(|image| &replay.machine.images[image]);
        let outer = names.outer_frame(id);
        let holder = names.function(outer.function);
        let alone = [Frame { line: names.frames(id)[0].line, ..outer }];
        let (out, fields) = (&mut texts.text, format.fields);
        for frame in if format.has_stacks { names.frames(id) } else { &alone } {
            let function = names.function(frame.function);
            if format.has_stacks {
                // Addresses are offsets in a file, and absolute in the kernel.
                let base = image
                    .filter(|image| image.in_kernel() && !matches!(image.kind, ImageKind::Kernel { .. }))
                    .map_or(0, |image| image.start);
                out.push(b'\t');
                put_hex(out, base.wrapping_add(site.offset));
            }
            let is_known = !matches!(function.naming, Naming::Address(_));
            if fields.has(Field::Symbol) {
                out.push(b' ');
                out.extend_from_slice(if is_known { function.name.as_bytes() } else { b"[unknown]" });
                if is_known && fields.has(Field::SymbolOffset) {
                    out.extend_from_slice(b"+0x");
                    put_hex_digits(out, site.offset.saturating_sub(holder.start), 0);
                }
            }
            if fields.has(Field::File) && function.naming != Naming::Inlined {
                out.extend([b" (", image.map_or("[unknown]", |image| &image.name).as_bytes(), b")"].concat());
            }
            if let Some(line) = frame.line.filter(|_| fields.has(Field::Line)) {
                out.extend([b"\n  ", source_line(names, line, self.full_paths).as_bytes()].concat());
            }
            if function.naming == Naming::Inlined {
                out.extend_from_slice(b" (inlined)");
            }
            if format.has_stacks {
                out.push(b'\n');
            }
        }
        texts.ends.push(texts.text.len());
    }
}

impl Printer<'_> {
    fn write(&self, stretches: Receiver<Stretch>, out: &mut dyn Write) -> io::Result<()> {
        let (mut text, mut comms) = (Vec::new(), Vec::new());
        // By event and site. Each stretch's texts stay where they are until the end.
        let mut site_texts: Vec<Vec<&[u8]>> = vec![Vec::new(); self.formats.len()];
        for mut stretch in stretches {
            comms.append(&mut stretch.comms);
            for (all, SiteTexts { text, ends }) in site_texts.iter_mut().zip(stretch.sites) {
                let (text, mut start) = (&*Box::leak(text.into_boxed_slice()), 0);
                all.extend(ends.into_iter().map(|end| &text[std::mem::replace(&mut start, end)..end]));
            }
            for (item, detail) in &stretch.items {
                match item {
                    Item::Sample(hit) => {
                        let sites = stretch
                            .stacks
                            .get(hit.stack)
                            .iter()
                            .map(|site| site_texts[hit.origin.event][site.0 as usize]);
                        self.write_sample(
                            hit,
                            &comms[hit.comm.0 as usize],
                            &stretch.details[detail.clone()],
                            sites,
                            &mut text,
                        );
                    }
                    Item::Lost { origin, comm, count } => {
                        self.write_start(origin, &comms[comm.0 as usize], &mut text);
                        writeln!(text, "PERF_RECORD_LOST lost {count}")?;
                    }
                }
                if text.len() >= WRITE_BYTES {
                    out.write_all(&text)?;
                    text.clear();
                }
            }
        }
        out.write_all(&text)
    }

    fn write_sample<'t>(
        &self,
        hit: &Hit,
        comm: &str,
        detail: &[u8],
        mut sites: impl Iterator<Item = &'t [u8]>,
        out: &mut Vec<u8>,
    ) {
        let format @ EventFormat { fields, .. } = &self.formats[hit.origin.event];
        if *fields == Fields::default() {
            return;
        }
        self.write_start(&hit.origin, comm, out);
        if fields.has(Field::Period) {
            put_number(out, hit.period, 10, b' ');
            out.push(b' ');
        }
        if fields.has(Field::Event) {
            out.extend_from_slice(format.name.as_bytes());
        }
        out.extend_from_slice(detail);
        if fields.has(Field::Address) {
            put_hex(out, hit.address);
        }
        if format.has_stacks {
            out.push(b'\n');
            sites.for_each(|text| out.extend_from_slice(text));
        } else if fields.has(Field::Ip) {
            out.push(b' ');
            put_hex(out, hit.ip);
            out.extend_from_slice(sites.next().unwrap_or_default());
        }
        out.push(b'\n');
    }

    fn write_start(&self, origin: &Origin, comm: &str, out: &mut Vec<u8>) {
        let format = &self.formats[origin.event];
        let has = |field| format.fields.has(field);
        if has(Field::Comm) {
            put_padded(out, comm, if format.has_stacks { 0 } else { 16 }, b' ');
            out.push(b' ');
        }
        if has(Field::Pid) || has(Field::Tid) {
            put_number(out, if has(Field::Pid) { origin.pid } else { origin.tid }.cast_signed(), 5, b' ');
            if has(Field::Pid) && has(Field::Tid) {
                let start = out.len();
                out.push(b'/');
                put_number(out, origin.tid.cast_signed(), 0, b' ');
                out.resize(out.len().max(start + 6), b' ');
            }
            out.push(b' ');
        }
        if has(Field::Cpu) {
            out.push(b'[');
            put_number(out, origin.cpu.unwrap_or(0), 3, b'0');
            out.extend_from_slice(b"] ");
        }
        if has(Field::Time) {
            let (unit, digits) = if self.script.nanoseconds { (1, 9) } else { (1000, 6) };
            put_number(out, origin.time / 1_000_000_000, 5, b' ');
            out.push(b'.');
            put_number(out, origin.time % 1_000_000_000 / unit, digits, b'0');
            out.extend_from_slice(b": ");
        }
    }
}

#[inline]
fn put_padded(out: &mut Vec<u8>, text: &str, width: usize, padding: u8) {
    out.resize(out.len() + width.saturating_sub(text.len()), padding);
    out.extend_from_slice(text.as_bytes());
}

#[inline]
fn put_number(out: &mut Vec<u8>, number: impl itoa::Integer, width: usize, padding: u8) {
    put_padded(out, itoa::Buffer::new().format(number), width, padding);
}

fn put_hex(out: &mut Vec<u8>, number: u64) {
    put_hex_digits(out, number, 16);
}

#[inline]
fn put_hex_digits(out: &mut Vec<u8>, number: u64, width: usize) {
    let digits = (number | 1).ilog2() as usize / 4 + 1;
    out.resize(out.len() + width.saturating_sub(digits), b' ');
    out.extend((0..digits).rev().map(|digit| b"0123456789abcdef"[(number >> (4 * digit)) as usize & 15]));
}
