//! An agent's folder: what its recordings are called, and reading them as one.

use std::collections::VecDeque;
use std::fmt;
use std::fs::File;
use std::io::{self, Seek};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use rustix::fs::{Dir, Mode, OFlags};

use super::batches::Batches;
use super::events::{Event, Events};
use super::framing::{HEADER_BYTES, Header, Origin};
use super::order::Batch;
use super::reader::{Metadata, Reader};
use super::stream::Summary;
use super::sys::PERF_RECORD_SAMPLE;
use crate::labels::Slice;
use crate::progress;
use crate::text::count;

pub const SECOND: u64 = 1_000_000_000;
const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";

/// `00000042-20270102T031200Z-60s.data`, or `00000042.part` while it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    /// Counts up, whatever the clock does.
    pub number: u64,
    /// The seconds since 1970 between which its samples lie, once it is finished.
    pub span: Option<(u64, u64)>,
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let name = match text.strip_suffix(".part") {
            Some(number) => Self { number: number.parse().ok()?, span: None },
            None => {
                let [number, start, length] = *text.strip_suffix("s.data")?.split('-').collect::<Vec<_>>()
                else {
                    return None;
                };
                let start = Offset::UTC.to_timestamp(DateTime::strptime(TIME_FORMAT, start).ok()?).ok()?;
                let start = u64::try_from(start.as_second()).ok()?;
                let end = start + u64::from(length.parse::<u32>().ok()?);
                Self { number: number.parse().ok()?, span: Some((start, end)) }
            }
        };
        (name.to_string() == text).then_some(name)
    }

    /// All in the folder, oldest first. Other files are passed over.
    pub fn all_in(folder: &File) -> io::Result<Vec<Self>> {
        let entries = Dir::read_from(folder)?.flatten();
        let mut names: Vec<_> =
            entries.filter_map(|entry| Self::parse(entry.file_name().to_str().ok()?)).collect();
        names.sort_unstable();
        Ok(names)
    }

    /// Only a regular file opens.
    pub fn open_in(&self, folder: &File, access: OFlags) -> io::Result<File> {
        crate::files::open_in(folder, &self.to_string(), access)
    }

    pub fn create_in(&self, folder: &File) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(folder, self.to_string(), flags, Mode::RUSR | Mode::WUSR | Mode::RGRP)?.into())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some((start, end)) = self.span else { return write!(f, "{:08}.part", self.number) };
        let time = Timestamp::from_second(start.cast_signed()).unwrap_or(Timestamp::MAX);
        write!(f, "{:08}-{}-{}s.data", self.number, time.strftime(TIME_FORMAT), end - start)
    }
}

/// Gives the records of one recording after another's, with one numbering of events.
pub struct FolderReader {
    pub metadata: Metadata,
    folder: File,
    /// One that is still written stays open, since it is about to be renamed.
    waiting: VecDeque<(Name, Option<File>)>,
    current: Option<(Name, Reader)>,
    /// The id of each event of the current recording, unless they stay as they are.
    ids: Vec<u64>,
    summary: Summary,
    damaged: Vec<String>,
    pub count: usize,
}

impl FolderReader {
    /// `names` are those in `folder`. Only the recordings that reach into `slice` are read.
    pub fn open(folder: File, names: Vec<Name>, slice: &Slice) -> Result<Self> {
        let (mut waiting, mut damaged) = (VecDeque::new(), Vec::new());
        let (mut events, mut newest) = (Vec::<Event>::new(), None);
        let is_wanted = |name: &&Name| {
            name.span.is_none_or(|(start, end)| {
                slice.overlaps(start.saturating_mul(SECOND), end.saturating_mul(SECOND))
            })
        };
        let spans = || names.iter().filter_map(|name| name.span);
        let show =
            |seconds: Option<u64>| crate::text::time_of_day(seconds.unwrap_or(0).saturating_mul(SECOND));
        for &name in names.iter().filter(is_wanted) {
            let mut describe = || {
                let file = name.open_in(&folder, OFlags::RDONLY)?;
                let metadata = Reader::open(file.try_clone()?)?.metadata;
                ensure!(metadata.is_from_agent && !metadata.events.swapped, "it is not an agent's");
                for event in metadata.events.iter() {
                    if !events.iter().any(|known| is_same(known, event)) {
                        let id = Origin { event: events.len(), ..Origin::default() }.id();
                        events.push(Event { ids: vec![id], ..event.clone() });
                    }
                }
                newest = Some(metadata);
                Ok(name.span.is_none().then_some(file))
            };
            match describe() {
                Ok(file) => waiting.push_back((name, file)),
                Err(error) => damaged.extend(complaint(name, &error)),
            }
        }
        ensure!(newest.is_some() || damaged.is_empty(), "{}", damaged[0]);
        let mut metadata = newest.with_context(|| match spans().next() {
            Some(_) => format!(
                "it has no recording of that time: they reach from {} to {}",
                show(spans().map(|(start, _)| start).min()),
                show(spans().map(|(_, end)| end).max())
            ),
            None => "it has no recording yet".to_owned(),
        })?;
        metadata.events = Events::new(events, false).context("it describes no event")?;
        (metadata.features.sample_times, metadata.features.build_ids) = (None, Vec::new());
        let (count, summary) = (waiting.len(), Summary::default());
        Ok(Self { metadata, folder, waiting, current: None, ids: Vec::new(), summary, damaged, count })
    }

    /// How many recordings have been begun.
    pub fn position(&self) -> usize {
        self.count - self.waiting.len()
    }

    /// As [`Reader::next_batch`]. No batch has records of two recordings.
    pub fn next_batch(&mut self, mut spare: Batch) -> Option<Batch> {
        loop {
            let next =
                self.current.as_mut().and_then(|(_, reader)| reader.next_batch(std::mem::take(&mut spare)));
            if let Some(mut batch) = next {
                if !self.ids.is_empty() {
                    batch.edit_each(|record| _ = renumber(record, &self.ids));
                }
                return Some(batch);
            }
            self.close_current();
            let (name, file) = self.waiting.pop_front()?;
            if let Err(error) = self.open_next(name, file) {
                self.damaged.extend(complaint(name, &error));
            }
        }
    }

    fn open_next(&mut self, name: Name, file: Option<File>) -> Result<()> {
        let mut file = file.map_or_else(|| name.open_in(&self.folder, OFlags::RDONLY), Ok)?;
        file.rewind()?;
        let reader = Reader::open(file)?;
        let id = |event| Some(self.metadata.events.iter().find(|known| is_same(known, event))?.ids[0]);
        self.ids = reader.metadata.events.iter().map(id).collect::<Option<_>>().context("it has changed")?;
        if self.ids.iter().copied().eq(1..=self.ids.len() as u64) {
            self.ids.clear();
        }
        self.current = Some((name, reader));
        Ok(())
    }

    fn close_current(&mut self) {
        let Some((name, reader)) = self.current.take() else { return };
        let Summary { counts, damage } = reader.finish();
        counts.into_iter().for_each(|(kind, count)| *self.summary.counts.entry(kind).or_default() += count);
        self.damaged.extend(damage.filter(|_| name.span.is_some()).map(|damage| format!("{name} {damage}")));
    }

    pub fn finish(mut self) -> Summary {
        self.close_current();
        let all = count(self.damaged.len() as u64, "damaged recording");
        Summary { damage: self.damaged.first().map(|first| format!("has {all}: {first}")), ..self.summary }
    }
}

fn is_same(one: &Event, other: &Event) -> bool {
    one.name == other.name && one.attr.sample_type == other.attr.sample_type
}

/// None for a recording that the agent has just removed or just begun.
fn complaint(name: Name, error: &anyhow::Error) -> Option<String> {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    let is_passing = kind == Some(io::ErrorKind::NotFound) || (name.span.is_none() && kind.is_none());
    (!is_passing).then(|| format!("{name} cannot be read ({error:#})"))
}

/// In our own files, a sample starts with the id of its event, which counts from one.
fn renumber(record: &mut [u8], ids: &[u64]) -> Option<()> {
    Header::parse(record, false).filter(|header| header.kind == PERF_RECORD_SAMPLE)?;
    let id = record[HEADER_BYTES..].first_chunk_mut()?;
    *id = ids.get(usize::try_from(u64::from_ne_bytes(*id).checked_sub(1)?).ok()?)?.to_ne_bytes();
    Some(())
}

impl FolderReader {
    /// As [`Reader::spawn`].
    pub fn spawn(mut self) -> Batches {
        Batches::from_thread(false, move |feed| {
            let bar = progress::items("reading", self.count);
            feed.with(|spare| {
                bar.set_position(self.position() as u64);
                self.next_batch(spare)
            });
            self.finish()
        })
    }
}

#[test]
fn names_read_back_and_others_are_passed_over() {
    let name = Name { number: 42, span: Some((1_798_859_520, 1_798_859_580)) };
    assert_eq!(name.to_string(), "00000042-20270102T031200Z-60s.data");
    for name in [name, Name { span: None, ..name }] {
        assert_eq!(Name::parse(&name.to_string()), Some(name));
    }
    assert_eq!(
        ["perf.data", "42.part", "00000042-20270102T031200Z-60s.data.old"].map(Name::parse),
        [None; 3]
    );
}
