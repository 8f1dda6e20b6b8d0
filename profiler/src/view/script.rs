//! `script`: each sample as text, in perf's layout. Each site is formatted once.

use std::io::Write;

use anyhow::Result;

use super::script_fields::{self, Field, FieldChoice, Fields};
use super::source_line;
use crate::analysis::{Hit, Selection};
use crate::machine::{CommId, ImageKind};
use crate::perfdata::record::Origin;
use crate::perfdata::sys::PERF_SAMPLE_CALLCHAIN;
use crate::replay::{Item, Replay};
use crate::symbols::{Detail, Frame, Naming, SiteId};

/// Samples are symbolized this many at a time: enough to keep all cores busy, with bounded memory.
const ITEMS_AT_ONCE: usize = 16 << 10;
const WRITE_BYTES: usize = 128 << 10;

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
    /// With its padding and colon.
    name: String,
    /// The text of all sites end to end, and where each one starts.
    text: Vec<u8>,
    starts: Vec<usize>,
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
                name: format!("{:>width$}: ", event.name),
                text: Vec::new(),
                starts: vec![0],
            },
        );
        let (mut formats, mut items, mut text): (Vec<_>, Vec<_>, Vec<u8>) =
            (formats.collect(), Vec::new(), Vec::new());
        let mut has_more = true;
        while has_more {
            while has_more && items.len() < ITEMS_AT_ONCE {
                has_more = replay.advance(|item| items.push(item));
            }
            replay.symbolize();
            for item in items.drain(..) {
                match item {
                    Item::Sample(hit) => {
                        self.write_sample(replay, &mut formats[hit.origin.event], &hit, &mut text)
                    }
                    Item::Lost { origin, comm, count } if self.lost_events => {
                        self.write_start(replay, &formats[origin.event], &origin, comm, &mut text);
                        writeln!(text, "PERF_RECORD_LOST lost {count}")?;
                    }
                    Item::Lost { .. } => {}
                }
                if text.len() >= WRITE_BYTES {
                    out.write_all(&text)?;
                    text.clear();
                }
            }
            replay.stacks.clear();
        }
        Ok(out.write_all(&text)?)
    }

    fn write_sample(&self, replay: &Replay, format: &mut EventFormat, hit: &Hit, out: &mut Vec<u8>) {
        let (names, sites, fields) = (&replay.symbolizer.names, replay.stacks.get(hit.stack), format.fields);
        let leaf = names.function(names.outer_frame(sites[0]).function);
        if fields == Fields::default()
            || !self.selection.has_comm(hit.comm, &replay.machine)
            || !self.selection.has_function(leaf, &replay.machine)
        {
            return;
        }
        self.write_start(replay, format, &hit.origin, hit.comm, out);
        if fields.has(Field::Period) {
            put_number(out, hit.period, 10, b' ');
            out.push(b' ');
        }
        if fields.has(Field::Event) {
            out.extend_from_slice(format.name.as_bytes());
        }
        if fields.has(Field::Address) {
            put_hex(out, hit.address);
        }
        while format.starts.len() <= names.site_count() {
            self.format_site(replay, format, SiteId(format.starts.len() as u32 - 1));
        }
        let text_of =
            |site: SiteId| &format.text[format.starts[site.0 as usize]..format.starts[site.0 as usize + 1]];
        if format.has_stacks {
            out.push(b'\n');
            sites.iter().for_each(|&site| out.extend_from_slice(text_of(site)));
        } else if fields.has(Field::Ip) {
            out.push(b' ');
            put_hex(out, hit.ip);
            out.extend_from_slice(text_of(sites[0]));
        }
        out.push(b'\n');
    }

    fn write_start(
        &self,
        replay: &Replay,
        format: &EventFormat,
        origin: &Origin,
        comm: CommId,
        out: &mut Vec<u8>,
    ) {
        let has = |field| format.fields.has(field);
        if has(Field::Comm) {
            let comm = replay.machine.comm_name(comm);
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
            let (unit, digits) = if self.nanoseconds { (1, 9) } else { (1000, 6) };
            put_number(out, origin.time / 1_000_000_000, 5, b' ');
            out.push(b'.');
            put_number(out, origin.time % 1_000_000_000 / unit, digits, b'0');
            out.extend_from_slice(b": ");
        }
    }

    /// In a stack, a site is whole lines. Otherwise it is what follows the sample's address.
    fn format_site(&self, replay: &Replay, format: &mut EventFormat, id: SiteId) {
        let (names, site) = (&replay.symbolizer.names, replay.stacks.sites()[id.0 as usize]);
        let image = site.image.map(|image| &replay.machine.images[image]);
        let outer = names.outer_frame(id);
        let holder = names.function(outer.function);
        let alone = [Frame { line: names.frames(id)[0].line, ..outer }];
        let (out, fields) = (&mut format.text, format.fields);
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
        format.starts.push(format.text.len());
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

fn put_hex_digits(out: &mut Vec<u8>, number: u64, width: usize) {
    write!(out, "{number:width$x}").expect("a Vec takes any bytes");
}
