//! Opens a perf.data file, and gives its records in order of time, a batch at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};

use super::attr::Attr;
use super::cursor::Cursor;
use super::events::{Event, Events};
use super::extension::Extension;
use super::features::{Features, TRACING_DATA};
use super::order::Batch;
use super::record::{HEADER_BYTES, Header, kind};
use super::stream::RecordStream;
use super::{FILE_HEADER_BYTES, MAGIC, PIPE_HEADER_BYTES};
use crate::text::printable;

/// A batch ends at the first round after this size, which keeps it in the CPU's cache.
const BATCH_BYTES: usize = 256 << 10;
/// Where a file has no rounds, disorder is put right only within this many bytes.
const MAX_UNORDERED_BYTES: usize = 1 << 30;
const MAX_EVENTS: u64 = 1 << 16;

/// What a file says about itself.
#[derive(Clone)]
pub struct Metadata {
    pub events: Events,
    pub features: Features,
    pub data_offset: u64,
    /// Zero where the header does not say.
    pub data_size: u64,
    pub modified: Option<std::time::SystemTime>,
}

/// What is known once all records have been read.
#[derive(Default)]
pub struct Summary {
    /// By record type.
    pub counts: BTreeMap<u32, u64>,
    /// What is wrong with the file, if anything.
    pub damage: Option<String>,
}

pub struct Reader {
    pub metadata: Metadata,
    stream: RecordStream,
    pending: Batch,
    /// The latest time so far, and as of the previous round.
    latest: u64,
    previous_round: u64,
    damage: Option<String>,
    ended: bool,
    is_pipe: bool,
}

#[derive(Default)]
struct Layout {
    events: Vec<Event>,
    features: Features,
    data_offset: u64,
    data_size: u64,
    damage: Option<String>,
}

impl Reader {
    pub fn open(mut file: File) -> Result<Self> {
        let about = file.metadata()?;
        ensure!(!about.is_dir(), "it is a folder, not a recording");
        let mut start = Vec::new();
        (&mut file).take(PIPE_HEADER_BYTES).read_to_end(&mut start)?;
        ensure!(!start.is_empty(), "it is empty");
        let swapped = match Cursor::new(&start, false).u64() {
            Some(MAGIC) => false,
            Some(magic) if magic.swap_bytes() == MAGIC => true,
            _ => bail!("it is not a recording: those of `prof record` and `perf record` begin with PERFILE2"),
        };
        let mut layout = Layout { data_offset: PIPE_HEADER_BYTES, ..Layout::default() };
        if Cursor::new(&start[8..], swapped).u64() != Some(PIPE_HEADER_BYTES) {
            ensure!(
                about.is_file(),
                "this recording has the layout of a file, and cannot be read from a pipe"
            );
            layout =
                Layout::of_file(&file, about.len(), swapped).context("its header is damaged or cut off")?;
            file.seek(SeekFrom::Start(layout.data_offset))?;
        }
        let mut stream = RecordStream::new(file, layout.data_offset, layout.data_size, swapped);
        layout.read_prologue(&mut stream, swapped);
        let Layout { mut events, features, data_offset, data_size, damage } = layout;
        events.iter_mut().zip(&features.event_names).for_each(|(event, name)| event.name.clone_from(name));
        for event in events.iter_mut().filter(|event| event.name.starts_with("type=")) {
            event.name =
                features.format_of(&event.attr).map_or(event.name.clone(), |format| format.full_name());
        }
        let events = Events::new(events, swapped).context("it describes no event")?;
        let metadata = Metadata { events, features, data_offset, data_size, modified: about.modified().ok() };
        Ok(Self {
            metadata,
            stream,
            pending: Batch::default(),
            latest: 0,
            previous_round: 0,
            damage,
            ended: false,
            is_pipe: !about.is_file(),
        })
    }

    /// The next records, or `None` at the end. `spare` is a batch that has been used up.
    pub fn next_batch(&mut self, spare: Batch) -> Option<Batch> {
        if self.ended {
            return None;
        }
        while let Some((header, record)) = self.stream.next() {
            if header.kind == kind::FINISHED_ROUND {
                // Each ring has been read since the previous round, so nothing older can follow.
                let horizon = std::mem::replace(&mut self.previous_round, self.latest);
                // What comes through a pipe is wanted as it happens.
                if self.pending.byte_count() >= BATCH_BYTES || (self.is_pipe && self.stream.is_drained()) {
                    return Some(self.pending.take_until(horizon, spare));
                }
                continue;
            }
            // A damaged record is passed on, for its parser to count.
            let time = self.metadata.events.time_of(record).filter(|&time| time != u64::MAX).unwrap_or(0);
            self.latest = self.latest.max(time);
            self.pending.push(time, 0, record);
            if self.pending.byte_count() >= MAX_UNORDERED_BYTES {
                return Some(self.pending.take_until(u64::MAX, spare));
            }
        }
        self.ended = true;
        Some(self.pending.take_until(u64::MAX, spare))
    }

    /// How much of the file has been read.
    pub fn offset(&self) -> u64 {
        self.stream.offset()
    }

    pub fn finish(self) -> Summary {
        let summary = self.stream.finish();
        Summary { damage: summary.damage.or(self.damage), ..summary }
    }
}

impl Layout {
    fn of_file(file: &File, file_size: u64, swapped: bool) -> Option<Self> {
        let read = |offset: u64, size: u64| {
            (offset.checked_add(size)? <= file_size).then_some(())?;
            let mut bytes = vec![0; usize::try_from(size).ok()?];
            file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
        };
        let read_section = |cursor: &mut Cursor| read(cursor.u64()?, cursor.u64()?);

        let header = read(0, FILE_HEADER_BYTES)?;
        let mut header = Cursor::new(&header[16..], swapped);
        let (attr_bytes, attrs) = (header.u64()?, read_section(&mut header)?);
        let mut layout = Self { data_offset: header.u64()?, data_size: header.u64()?, ..Self::default() };
        (attr_bytes > 16 && attrs.len() as u64 / attr_bytes <= MAX_EVENTS).then_some(())?;
        let mut id_bytes = 0;
        for entry in attrs.chunks_exact(usize::try_from(attr_bytes).ok()?) {
            let (attr, ids) = entry.split_at(entry.len() - 16);
            let ids = read_section(&mut Cursor::new(ids, swapped))?;
            id_bytes = Some(id_bytes + ids.len() as u64).filter(|&total| total <= file_size)?;
            let ids = Cursor::new(&ids, swapped).words(ids.len() as u64 / 8)?.iter().collect();
            layout.events.push(Event::unnamed(Attr::parse(Cursor::new(attr, swapped))?, ids));
        }

        let _event_types = header.words(2)?;
        let present = header.u64()?;
        if layout.data_size == 0 || present == 0 {
            layout.damage = Some("is unfinished: its recorder was killed, or is still running".to_owned());
            return Some(layout);
        }
        let mut entry = layout.data_offset.checked_add(layout.data_size)?;
        for feature in (0..64).filter(|feature| present >> feature & 1 != 0) {
            let section = read(entry, 16).and_then(|entry| read_section(&mut Cursor::new(&entry, swapped)));
            // Old versions of perf leave a section empty when they have nothing to say.
            let parsed = section.and_then(|bytes| {
                if bytes.is_empty() {
                    Some(())
                } else {
                    layout.features.parse(feature, Cursor::new(&bytes, swapped))
                }
            });
            if parsed.is_none() {
                layout.damage.get_or_insert_with(|| {
                    format!("has a damaged feature section, listed at offset {entry}")
                });
            }
            entry = entry.saturating_add(16);
        }
        Some(layout)
    }

    /// Takes in the records that describe a stream, which come before all others.
    fn read_prologue(&mut self, stream: &mut RecordStream, swapped: bool) {
        let is_prologue = |header: Header| {
            header.kind >= kind::FIRST_OF_TOOLS
                && !matches!(
                    header.kind,
                    kind::COMPRESSED | kind::COMPRESSED2 | kind::BUILD_ID | kind::FINISHED_ROUND
                )
        };
        // Sections at the end of the file are complete, where records at its start are not.
        let mut features = Features::default();
        let mut formats = Vec::new();
        fn extension(record: &[u8], swapped: bool) -> Option<Extension<'_>> {
            Some(Cursor::new(&record[HEADER_BYTES..], swapped))
                .filter(|&body| Extension::is_ours(body))
                .and_then(Extension::parse)
        }
        while let Some((header, record)) = stream.next_if(|header, record| {
            is_prologue(header)
                && extension(record, swapped).is_none_or(|own| matches!(own, Extension::Formats(_)))
        }) {
            if let Some(Extension::Formats(piece)) = extension(record, swapped) {
                formats.extend_from_slice(piece);
            }
            let mut body = Cursor::new(&record[HEADER_BYTES..], swapped);
            let parsed = match header.kind {
                kind::ATTR => self.add_event(body),
                kind::FEATURE => body.u64().and_then(|feature| features.parse(feature, body)),
                kind::EVENT_UPDATE => self.update_event(body),
                _ => Some(()),
            };
            if parsed.is_none() {
                self.damage = Some(format!("has a damaged {} record", kind::name(header.kind)));
            }
        }
        if self.features == Features::default() {
            formats.append(&mut stream.tracing_data);
            if !formats.is_empty() && features.parse(TRACING_DATA, Cursor::new(&formats, swapped)).is_none() {
                self.damage = Some("has damaged formats of tracepoints".to_owned());
            }
            self.features = features;
        }
    }

    fn add_event(&mut self, mut body: Cursor) -> Option<()> {
        let attr = Attr::parse(body)?;
        body.bytes(attr.size as usize)?;
        let ids = body.words(body.rest.len() as u64 / 8)?.iter().collect();
        self.events.push(Event::unnamed(attr, ids));
        Some(())
    }

    fn update_event(&mut self, mut body: Cursor) -> Option<()> {
        const NAME: u64 = 2;
        let (what, id) = (body.u64()?, body.u64()?);
        if let Some(event) = self.events.iter_mut().find(|event| what == NAME && event.ids.contains(&id)) {
            event.name = printable(body.padded_string()).into_owned();
        }
        Some(())
    }
}
