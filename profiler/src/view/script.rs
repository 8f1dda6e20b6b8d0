//! `script`: each sample as text, in perf's layout. Each site is formatted once.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use anyhow::Result;

use super::script_fields::{self, Field, FieldChoice, Fields};
use super::{records, sample_fields, source_line};
use crate::analysis::{Hit, Selection, StackList};
use crate::machine::{CommId, ImageKind};
use crate::perfdata::framing::{Header, Origin};
use crate::perfdata::record::Record;
use crate::perfdata::sys::PERF_SAMPLE_CALLCHAIN;
use crate::replay::{Item, Replay, Step};
use crate::symbols::{Detail, Frame, Naming, RecordedKernel, SiteId};
use crate::text::{put_hex, put_hex_digits, put_number, put_padded};
use crate::tracepoint::Format;

/// Samples are symbolized this many at a time: enough to keep all cores busy, with bounded memory.
const ITEMS_AT_ONCE: usize = 8 << 10;
const WRITE_BYTES: usize = 64 << 10;

pub struct Script {
    pub fields: Vec<FieldChoice>,
    pub selection: Selection,
    pub stacks: bool,
    pub inlined: bool,
    /// The types of the records to show between the samples.
    pub records: Vec<u32>,
    pub relative_time: Option<Since>,
    pub nanoseconds: bool,
    pub full_paths: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Since {
    First,
    Previous,
}

/// A sample or another record, with its parts of a stretch's `details`.
struct Line {
    origin: Origin,
    comm: CommId,
    hit: Option<Hit>,
    /// A sample's fields before its address, or all that another record says.
    before: Range<usize>,
    after: Range<usize>,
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

/// Some lines, with the threads' names and the sites that are new with them.
struct Stretch {
    lines: Vec<Line>,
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
        let (mut known_comms, mut known_sites, kernel, mut base_time) =
            (0, 0, replay.symbolizer.kernel.clone(), None);
        loop {
            let (mut lines, mut details, mut branches) = (Vec::new(), Vec::new(), Vec::new());
            let (stacks, has_more) = replay.stretch(ITEMS_AT_ONCE, |mut step| {
                let line = self.line(&mut step, formats, &kernel, &mut details);
                if let (Some(line), Record::Sample(sample)) = (&line, step.record)
                    && formats[line.origin.event].fields.has(Field::NamedBranches)
                {
                    branches.extend(
                        step.branch_sites()
                            .map(|sites| (lines.len(), sites, sample.branch_list().collect::<Vec<_>>())),
                    );
                }
                lines.extend(line);
            });
            for (index, sites, branches) in branches {
                let (after, start) = (&mut lines[index].after, details.len());
                details.extend_from_within(after.clone());
                sample_fields::write_named_branches(stacks.get(sites), &branches, replay, &mut details);
                *after = start..details.len();
            }
            lines
                .retain(|line| line.hit.is_none_or(|hit| replay.is_selected(&self.selection, &hit, &stacks)));
            for time in lines
                .iter_mut()
                .map(|line| &mut line.origin.time)
                .filter(|time| self.relative_time.is_some() && **time != 0)
            {
                let base = if self.relative_time == Some(Since::First) {
                    *base_time.get_or_insert(*time)
                } else {
                    base_time.replace(*time).unwrap_or(*time)
                };
                *time = time.saturating_sub(base);
            }
            let comms: Vec<_> = replay.machine.comm_names().skip(known_comms).map(str::to_owned).collect();
            let sites = known_sites..replay.symbolizer.names.site_count();
            (known_comms, known_sites) = (known_comms + comms.len(), sites.end);
            let texts = formats.iter().map(|format| {
                let mut texts = SiteTexts::default();
                let wanted = sites.clone().filter(|_| format.fields.has(Field::Ip));
                wanted.for_each(|site| self.format_site(replay, format, SiteId(site as u32), &mut texts));
                texts
            });
            if ready.send(Stretch { lines, details, stacks, comms, sites: texts.collect() }).is_err()
                || !has_more
            {
                return;
            }
        }
    }

    #[inline]
    fn line(
        &self,
        step: &mut Step,
        formats: &[EventFormat],
        kernel: &RecordedKernel,
        details: &mut Vec<u8>,
    ) -> Option<Line> {
        let start = details.len();
        let (Some(Item::Sample(hit)), Record::Sample(sample)) = (&step.item, step.record) else {
            Header::parse(step.bytes, step.metadata.events.swapped)
                .filter(|header| self.records.contains(&header.kind))?;
            details.extend(records::describe(step).bytes());
            return Some(Line {
                origin: step.origin,
                comm: step.machine.comm(step.origin.tid),
                hit: None,
                before: start..details.len(),
                after: 0..0,
            });
        };
        let (EventFormat { fields, layout, .. }, mut middle) = (&formats[hit.origin.event], start);
        if fields.has_rare() {
            sample_fields::write_before(*fields, step, sample, layout.as_ref(), kernel, details).ok()?;
            middle = details.len();
            sample_fields::write_after(*fields, step, sample, details).ok()?;
        }
        Some(Line {
            origin: hit.origin,
            comm: hit.comm,
            hit: Some(*hit),
            before: start..middle,
            after: middle..details.len(),
        })
    }

    /// In a stack, a site is whole lines. Otherwise it is what follows the sample's address.
    fn format_site(&self, replay: &Replay, format: &EventFormat, id: SiteId, texts: &mut SiteTexts) {
        let (names, site) = (&replay.symbolizer.names, replay.stacks.sites()[id.0 as usize]);
        let image = site.image.map(|image| &replay.machine.images[image]);
        let outer = names.outer_frame(id);
        let holder = names.function(outer.function);
        let alone = [Frame { line: names.frames(id)[0].line, ..outer }];
        let (out, fields) = (&mut texts.text, format.fields);
        // A Python frame has a line, and no address.
        let images = &replay.machine.images;
        let python_line = images.is_python(site.image).then(|| images.python.at(site.offset).2);
        for frame in if format.has_stacks { names.frames(id) } else { &alone } {
            let function = names.function(frame.function);
            if format.has_stacks {
                // Addresses are offsets in a file, and absolute in the kernel.
                let base = image
                    .filter(|image| image.in_kernel() && !matches!(image.kind, ImageKind::Kernel { .. }))
                    .map_or(0, |image| image.start);
                out.push(b'\t');
                let address = || base.wrapping_add(replay.symbolizer.generated.address(site.offset));
                put_hex(out, if python_line.is_some() { 0 } else { address() });
            }
            let is_known = !matches!(function.naming, Naming::Address(_));
            if fields.has(Field::Symbol) {
                out.push(b' ');
                out.extend_from_slice(if is_known { function.name.as_bytes() } else { b"[unknown]" });
                if is_known && python_line.is_none() && fields.has(Field::SymbolOffset) {
                    out.extend_from_slice(b"+0x");
                    put_hex_digits(out, holder.distance_to(site.offset), 0);
                }
            }
            if fields.has(Field::File) && function.naming != Naming::Inlined {
                let line = python_line.flatten().map(|line| format!(":{line}")).unwrap_or_default();
                out.extend(
                    [" (", image.map_or("[unknown]", |image| &image.name), &line, ")"].concat().bytes(),
                );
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
            for line in &stretch.lines {
                let (format, details) = (
                    &self.formats[line.origin.event],
                    [&line.before, &line.after].map(|part| &stretch.details[part.clone()]),
                );
                if format.fields == Fields::default() && line.hit.is_some() {
                    continue;
                }
                self.write_start(&line.origin, &comms[line.comm.0 as usize], &mut text);
                match &line.hit {
                    Some(hit) => {
                        let sites = stretch
                            .stacks
                            .get(hit.stack)
                            .iter()
                            .map(|site| site_texts[hit.origin.event][site.0 as usize]);
                        format.write_sample(hit, details, sites, &mut text);
                    }
                    None => text.extend_from_slice(details[0]),
                }
                text.push(b'\n');
                if text.len() >= WRITE_BYTES {
                    out.write_all(&text)?;
                    text.clear();
                }
            }
            // The next stretch may have to wait for a pipe.
            out.write_all(&text).and_then(|()| out.flush())?;
            text.clear();
        }
        Ok(())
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

impl EventFormat {
    /// All that follows its time.
    fn write_sample<'t>(
        &self,
        hit: &Hit,
        [before, after]: [&[u8]; 2],
        mut sites: impl Iterator<Item = &'t [u8]>,
        out: &mut Vec<u8>,
    ) {
        if self.fields.has(Field::Period) {
            put_number(out, hit.period, 10, b' ');
            out.push(b' ');
        }
        if self.fields.has(Field::Event) {
            out.extend_from_slice(self.name.as_bytes());
        }
        out.extend_from_slice(before);
        if self.has_stacks {
            out.push(b'\n');
            sites.for_each(|text| out.extend_from_slice(text));
        } else if self.fields.has(Field::Ip) {
            out.push(b' ');
            put_hex(out, hit.ip);
            out.extend_from_slice(sites.next().unwrap_or_default());
        }
        out.extend_from_slice(after);
    }
}
