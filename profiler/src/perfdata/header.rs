//! What a recording says about itself before its records: in a file's header and sections, or at a pipe's start.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::FILE_HEADER_BYTES;
use super::attr::Attr;
use super::events::Event;
use super::extension::Extension;
use super::features::{Features, Stored, TRACING_DATA};
use super::framing::{HEADER_BYTES, Header, kind};
use super::stream::RecordStream;
use crate::cursor::Cursor;
use crate::text::printable;

pub(super) const MAX_EVENTS: u64 = 1 << 16;
/// A whole machine's formats and kernel symbols take a tenth of this.
pub(super) const MAX_SECTION_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(super) struct Layout {
    pub events: Vec<Event>,
    pub features: Features,
    pub stored: Stored,
    pub data_offset: u64,
    pub data_size: u64,
    pub damage: Option<String>,
    pub is_from_agent: bool,
}

fn extension(record: &[u8], swapped: bool) -> Option<Extension<'_>> {
    Some(Cursor::new(&record[HEADER_BYTES..], swapped))
        .filter(|&body| Extension::is_ours(body))
        .and_then(Extension::parse)
}

impl Layout {
    pub fn of_file(file: &File, file_size: u64, swapped: bool) -> Option<Self> {
        let read = |offset: u64, size: u64| {
            (offset.checked_add(size)? <= file_size && size <= MAX_SECTION_BYTES).then_some(())?;
            let mut bytes = vec![0; usize::try_from(size).ok()?];
            file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
        };
        let read_section = |cursor: &mut Cursor| read(cursor.u64()?, cursor.u64()?);
        let header = read(0, FILE_HEADER_BYTES)?;
        let mut header = Cursor::new(&header[16..], swapped);
        let (attr_bytes, attrs) = (header.u64()?, read_section(&mut header)?);
        let mut layout = Self { data_offset: header.u64()?, data_size: header.u64()?, ..Self::default() };
        (attr_bytes > 16 && attrs.len() as u64 / attr_bytes <= MAX_EVENTS).then_some(())?;
        // Sections do not overlap, so together they are no larger than the file.
        let mut room = file_size;
        let mut within_file =
            |bytes: Vec<u8>| room.checked_sub(bytes.len() as u64).map(|rest| room = rest).map(|()| bytes);
        for entry in attrs.chunks_exact(usize::try_from(attr_bytes).ok()?) {
            let (attr, ids) = entry.split_at(entry.len() - 16);
            let ids = within_file(read_section(&mut Cursor::new(ids, swapped))?)?;
            layout.add_event(Cursor::new(attr, swapped), Cursor::new(&ids, swapped))?;
        }

        let _event_types = header.words(2)?;
        let present = header.u64()?;
        if layout.data_size == 0 || present == 0 {
            layout.damage = Some("is unfinished: its recorder was killed, or is still running".to_owned());
            return Some(layout);
        }
        // A 32-bit machine of the other byte order has stored the bits as two words. Each file has a host name.
        let present = if swapped && present >> 3 & 1 == 0 { present.rotate_left(32) } else { present };
        let mut entry = layout.data_offset.checked_add(layout.data_size)?;
        for feature in (0..64).filter(|feature| present >> feature & 1 != 0) {
            let section = read(entry, 16)
                .and_then(|entry| within_file(read_section(&mut Cursor::new(&entry, swapped))?));
            if section.and_then(|bytes| layout.add_section(feature, bytes, swapped)).is_none() {
                layout.damage.get_or_insert_with(|| {
                    format!("has a damaged feature section, listed at offset {entry}")
                });
            }
            entry = entry.saturating_add(16);
        }
        Some(layout)
    }

    fn add_event(&mut self, stored: Cursor, mut ids: Cursor) -> Option<()> {
        let (attr, ids): (_, Vec<u64>) =
            (Attr::parse(stored)?, ids.words(ids.rest.len() as u64 / 8)?.iter().collect());
        self.stored
            .attrs
            .push((stored.rest.get(..attr.size as usize).unwrap_or(stored.rest).to_vec(), ids.clone()));
        self.events.push(Event::unnamed(attr, ids));
        Some(())
    }

    fn add_section(&mut self, feature: u64, bytes: Vec<u8>, swapped: bool) -> Option<()> {
        // Old versions of perf leave a section empty when they have nothing to say.
        if !bytes.is_empty() {
            self.features.parse(feature, Cursor::new(&bytes, swapped))?;
            self.stored.sections.insert(feature, bytes);
        }
        Some(())
    }

    /// Takes in the records that describe a stream, which come before all others.
    pub fn read_prologue(&mut self, stream: &mut RecordStream, swapped: bool) {
        let is_from_agent = std::cell::Cell::new(false);
        let is_prologue = |header: Header, record: &[u8]| {
            // That record ends the prologue, and stays in the stream.
            is_from_agent.set(matches!(extension(record, swapped), Some(Extension::Beginning { .. })));
            let is_data = matches!(
                header.kind,
                kind::COMPRESSED | kind::COMPRESSED2 | kind::BUILD_ID | kind::FINISHED_ROUND | kind::AUXTRACE
            );
            header.kind >= kind::FIRST_OF_TOOLS
                && !is_data
                && extension(record, swapped).is_none_or(|own| matches!(own, Extension::Formats(_)))
        };
        // Sections at the end of a file are complete, where records at its start are not.
        let (has_sections, mut formats, mut offset) =
            (!self.stored.sections.is_empty(), Vec::new(), stream.offset());
        while let Some((header, record)) = stream
            .next_if(|header, record| is_prologue(header, record) && self.events.len() < MAX_EVENTS as usize)
        {
            let mut body = Cursor::new(&record[HEADER_BYTES..], swapped);
            let parsed = match (header.kind, extension(record, swapped)) {
                (_, Some(Extension::Formats(piece))) => {
                    (formats.len() < MAX_SECTION_BYTES as usize).then(|| formats.extend_from_slice(piece))
                }
                (kind::ATTR, _) => Attr::parse(body).and_then(|attr| {
                    self.add_event(body, Cursor { rest: body.rest.get(attr.size as usize..)?, ..body })
                }),
                (kind::FEATURE, _) if !has_sections => {
                    body.u64().and_then(|feature| self.add_section(feature, body.rest.to_vec(), swapped))
                }
                (kind::FEATURE | kind::TRACING_DATA, _) => Some(()),
                (other, _) => {
                    self.stored.prologue.extend_from_slice(
                        if self.stored.prologue.len() < MAX_SECTION_BYTES as usize { record } else { &[] },
                    );
                    match other {
                        kind::EVENT_UPDATE => self.update_event(body),
                        kind::EVENT_TYPE => self.name_events(body),
                        _ => Some(()),
                    }
                }
            };
            if parsed.is_none() {
                self.damage.get_or_insert(format!(
                    "has a damaged {} record at offset {offset}",
                    kind::name(header.kind)
                ));
            }
            offset = stream.offset();
        }
        self.is_from_agent = is_from_agent.get();
        formats.append(&mut stream.tracing_data);
        if !has_sections && self.add_section(TRACING_DATA, formats, swapped).is_none() {
            self.damage.get_or_insert(format!("has damaged formats of tracepoints before offset {offset}"));
        }
        self.events
            .iter_mut()
            .zip(&self.features.event_names)
            .for_each(|(event, name)| event.name.clone_from(name));
        for event in self.events.iter_mut().filter(|event| event.name.starts_with("type=")) {
            event.name =
                self.features.format_of(&event.attr).map_or(event.name.clone(), |format| format.full_name());
        }
    }

    fn update_event(&mut self, mut body: Cursor) -> Option<()> {
        const NAME: u64 = 2;
        let (what, id) = (body.u64()?, body.u64()?);
        if let Some(event) = self.events.iter_mut().find(|event| what == NAME && event.ids.contains(&id)) {
            event.name = printable(body.padded_string()).into_owned();
        }
        Some(())
    }

    /// The pipes of perf 3 name tracepoints so.
    fn name_events(&mut self, mut body: Cursor) -> Option<()> {
        let config = body.u64()?;
        let unnamed = self
            .events
            .iter_mut()
            .filter(|event| event.attr.config == config && event.name.starts_with("type="));
        unnamed.for_each(|event| event.name = printable(body.padded_string()).into_owned());
        Some(())
    }
}
