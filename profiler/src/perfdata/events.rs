//! The events of a record stream, which say how its records are laid out and whose they are.

use hashbrown::HashMap;

use super::attr::{Attr, flag};
use super::extension::Extension;
use super::framing::{HEADER_BYTES, Header, Origin, kind};
use super::record::Record;
use super::sample::Sample;
use super::sys::*;
use crate::cursor::Cursor;

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub attr: Attr,
    pub name: String,
    /// The numbers that mark this event's records.
    pub ids: Vec<u64>,
}

impl Event {
    /// An event that has no name but the one that its attribute implies.
    pub fn unnamed(attr: Attr, ids: Vec<u64>) -> Self {
        let name = match attr.generic_name() {
            Some(name) => name.to_owned(),
            None if attr.kind == PERF_TYPE_RAW => format!("raw {:#x}", attr.config),
            None => format!("type={},config={:#x}", attr.kind, attr.config),
        };
        let levels = [(flag::EXCLUDE_KERNEL, 'k'), (flag::EXCLUDE_USER, 'u'), (flag::EXCLUDE_HV, 'h')];
        let is_limited = levels.iter().any(|&(excluded, _)| attr.has(excluded));
        let counted = levels.iter().filter(|&&(excluded, _)| is_limited && !attr.has(excluded));
        let modifiers =
            counted.map(|&(_, letter)| letter).collect::<String>() + &"p".repeat(attr.precise_ip() as usize);
        let host = if attr.has(flag::EXCLUDE_GUEST) { "H" } else { "" };
        Self {
            attr,
            name: if modifiers.is_empty() { name } else { format!("{name}:{modifiers}{host}") },
            ids,
        }
    }
}

#[derive(Clone)]
pub struct Events {
    list: Vec<Event>,
    by_id: HashMap<u64, usize>,
    pub swapped: bool,
}

impl std::ops::Deref for Events {
    type Target = [Event];

    fn deref(&self) -> &[Event] {
        &self.list
    }
}

/// The fields that `sample_id_all` appends to other records.
const TRAILER_FIELDS: u64 = PERF_SAMPLE_TID
    | PERF_SAMPLE_TIME
    | PERF_SAMPLE_ID
    | PERF_SAMPLE_STREAM_ID
    | PERF_SAMPLE_CPU
    | PERF_SAMPLE_IDENTIFIER;

impl Events {
    /// `None` if there is no event.
    pub fn new(list: Vec<Event>, swapped: bool) -> Option<Self> {
        let ids =
            list.iter().enumerate().flat_map(|(index, event)| event.ids.iter().map(move |&id| (id, index)));
        (!list.is_empty()).then_some(Self { by_id: ids.collect(), list: list.clone(), swapped })
    }

    /// Parses a whole record. `None` means that it is damaged.
    #[inline]
    pub fn parse<'a>(&self, bytes: &'a [u8]) -> Option<(Origin, Record<'a>)> {
        let (header, mut body) = self.split(bytes)?;
        if header.kind == PERF_RECORD_SAMPLE {
            let event = self.event_of_sample(body)?;
            let (origin, sample) = Sample::parse(&self.list[event].attr, header.misc, body)?;
            return Some((Origin { event, ..origin }, Record::Sample(sample)));
        }
        let origin = self.split_trailer(header, &mut body)?;
        Some((origin, Record::parse(header, body)?))
    }

    /// Appends what `sample_id_all` adds to a record.
    pub fn put_trailer(&self, origin: &Origin, out: &mut Vec<u8>) {
        let Event { attr, ids, .. } = &self.list[origin.event];
        let (id, pair) = (ids.first().copied().unwrap_or(0), |first: u32, second: u32| {
            bytemuck::cast::<_, u64>([first, second])
        });
        let fields = [
            (PERF_SAMPLE_TID, pair(origin.pid, origin.tid)),
            (PERF_SAMPLE_TIME, origin.time),
            (PERF_SAMPLE_ID, id),
            (PERF_SAMPLE_STREAM_ID, id),
            (PERF_SAMPLE_CPU, pair(origin.cpu.unwrap_or(0), 0)),
            (PERF_SAMPLE_IDENTIFIER, id),
        ];
        out.extend(
            fields
                .iter()
                .filter(|(field, _)| attr.has(flag::SAMPLE_ID_ALL) && attr.samples(*field))
                .flat_map(|(_, word)| word.to_ne_bytes()),
        );
    }

    pub fn with_id(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// The time by which a record is ordered: zero if it has none, or the stream cannot be ordered.
    #[inline]
    pub fn time_of(&self, bytes: &[u8]) -> Option<u64> {
        let (header, mut body) = self.split(bytes)?;
        if header.kind == kind::EVENT_TYPE {
            let is_ordered = self.list[0].attr.has(flag::SAMPLE_ID_ALL);
            return Some(Extension::time_of(body).filter(|_| is_ordered).unwrap_or(0));
        }
        if header.kind != PERF_RECORD_SAMPLE {
            return Some(self.split_trailer(header, &mut body)?.time);
        }
        let attr = &self.list[self.event_of_sample(body)?].attr;
        if !attr.samples(PERF_SAMPLE_TIME) || !attr.has(flag::SAMPLE_ID_ALL) {
            return Some(0);
        }
        body.bytes(bytes_of_fields(attr, PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_IP | PERF_SAMPLE_TID))?;
        body.u64()
    }

    #[inline]
    fn split<'a>(&self, bytes: &'a [u8]) -> Option<(Header, Cursor<'a>)> {
        Some((Header::parse(bytes, self.swapped)?, Cursor::new(&bytes[HEADER_BYTES..], self.swapped)))
    }

    /// All events keep their id in the same place, so the first one says where.
    #[inline]
    fn event_of_sample(&self, mut body: Cursor) -> Option<usize> {
        let first = &self.list[0].attr;
        if self.list.len() == 1 || !first.samples(PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_ID) {
            return Some(0);
        }
        if !first.samples(PERF_SAMPLE_IDENTIFIER) {
            body.bytes(bytes_of_fields(
                first,
                PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_ADDR,
            ))?;
        }
        match body.u64()? {
            0 => Some(0),
            id => self.by_id.get(&id).copied(),
        }
    }

    fn split_trailer(&self, header: Header, body: &mut Cursor) -> Option<Origin> {
        let first = &self.list[0].attr;
        if header.kind >= kind::FIRST_OF_TOOLS || !first.has(flag::SAMPLE_ID_ALL) {
            return Some(Origin::default());
        }
        let mut event = 0;
        if first.samples(PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_ID) {
            let after_id = if first.samples(PERF_SAMPLE_IDENTIFIER) {
                0
            } else {
                PERF_SAMPLE_STREAM_ID | PERF_SAMPLE_CPU
            };
            let at = body.rest.len().checked_sub(8 + bytes_of_fields(first, after_id))?;
            let id = Cursor { rest: &body.rest[at..], ..*body }.u64()?;
            // Records that a tool made up have no id.
            event = self.by_id.get(&id).copied().unwrap_or(0);
        }
        let attr = &self.list[event].attr;
        let at = body.rest.len().checked_sub(bytes_of_fields(attr, TRAILER_FIELDS))?;
        let mut trailer = Cursor { rest: body.rest.split_off(at..)?, ..*body };
        let mut origin = Origin { event, ..Origin::default() };
        origin.parse_thread_and_time(attr, &mut trailer)?;
        origin.parse_cpu(attr, &mut trailer)?;
        Some(origin)
    }
}

/// The size of those of the given one-word fields that the event's samples have.
#[inline]
fn bytes_of_fields(attr: &Attr, fields: u64) -> usize {
    8 * (attr.sample_type & fields).count_ones() as usize
}
