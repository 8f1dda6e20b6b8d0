//! Opens a recording, and gives its records in order of time, a batch at a time.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Dir, OFlags};

use super::batches::Batches;
use super::edit::Deferred;
use super::events::Events;
use super::features::{Features, Stored};
use super::framing::kind;
use super::header::{Layout, MAX_EVENTS, MAX_SECTION_BYTES};
use super::order::Batch;
use super::stream::{RecordStream, Summary};
use super::sys::PERF_SAMPLE_STACK_USER;
use super::{MAGIC, PIPE_HEADER_BYTES};
use crate::cursor::Cursor;
use crate::files::open_in;
use crate::progress;

/// A batch ends at the first round after this size, which keeps it in the CPU's cache. With copies of
/// the stack, it must have enough samples for all cores.
const BATCH_BYTES: usize = 256 << 10;
const BATCH_BYTES_WITH_COPIES: usize = 2 << 20;
/// Disorder is put right only within so many bytes: in a file that has rounds, and in one that has none.
const MAX_UNORDERED_BYTES: [usize; 2] = [1 << 30, 128 << 20];
/// The files of `perf record --threads` have no rounds. So much of each stands for one.
const ROUND_BYTES: usize = 1 << 20;
/// One for each CPU that Linux can have.
const MAX_FILES: usize = 8192;

/// What a file says about itself.
#[derive(Clone)]
pub struct Metadata {
    pub events: Events,
    pub features: Features,
    pub data_offset: u64,
    /// Zero where the header does not say.
    pub data_size: u64,
    pub modified: Option<std::time::SystemTime>,
    /// The user whose file it is.
    pub owner: Option<u32>,
    /// Whether its samples have labels, and a time of day.
    pub is_from_agent: bool,
}

/// One file of the recording.
struct Source {
    stream: RecordStream,
    /// The latest time so far, and as of the previous round.
    latest: u64,
    previous_round: u64,
    /// Nothing older follows. The highest time once it has ended.
    horizon: u64,
}

pub struct Reader {
    pub metadata: Metadata,
    pub stored: Stored,
    sources: Vec<Source>,
    pending: Batch,
    batch_bytes: usize,
    deferred: Option<Deferred>,
    damage: Option<String>,
    size: Option<u64>,
}

/// The header's file, and then those that `perf record --threads` writes beside it.
fn files_in(folder: &File) -> Result<Vec<File>> {
    let numbers = Dir::read_from(folder)?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str().ok()?.strip_prefix("data.")?.parse::<u32>().ok());
    let mut numbers: Vec<_> = numbers.collect();
    numbers.sort_unstable();
    ensure!(numbers.len() <= MAX_FILES, "it has over {MAX_FILES} files");
    let open = |name: String| {
        open_in(folder, &name, OFlags::RDONLY).with_context(|| format!("cannot open its {name}"))
    };
    let first = open("data".to_owned()).map_err(|_| anyhow::anyhow!("it is a folder, not a recording"));
    std::iter::once(first).chain(numbers.into_iter().map(|number| open(format!("data.{number}")))).collect()
}

impl Reader {
    pub fn open(file: File) -> Result<Self> {
        let mut others = if file.metadata()?.is_dir() { files_in(&file)? } else { vec![file] };
        let mut file = others.remove(0);
        let (about, mut start) = (file.metadata()?, Vec::new());
        (&mut file).take(PIPE_HEADER_BYTES).read_to_end(&mut start)?;
        ensure!(!start.is_empty(), "it is empty");
        let swapped = match Cursor::new(&start, false).u64() {
            Some(MAGIC) => false,
            Some(magic) if magic.swap_bytes() == MAGIC => true,
            _ => bail!("it is not a recording: those of `prof record` and `perf record` begin with PERFILE2"),
        };
        let mut layout = Layout { data_offset: PIPE_HEADER_BYTES, ..Layout::default() };
        if Cursor::new(&start[8..], swapped).u64() != Some(PIPE_HEADER_BYTES) {
            // A file's layout has its sections last, so it must be kept whole.
            if !about.is_file() {
                let keep = |mut copy: File| {
                    copy.write_all(&start).and_then(|()| std::io::copy(&mut file, &mut copy)).map(|_| copy)
                };
                file = tempfile::tempfile()
                    .and_then(keep)
                    .context("it has the layout of a file, and there is no room for it in TMPDIR")?;
            }
            layout = Layout::of_file(&file, file.metadata()?.len(), swapped)
                .with_context(|| format!("its header is damaged or cut off, or has over {MAX_EVENTS} events or a section over {} MiB", MAX_SECTION_BYTES >> 20))?;
            file.seek(SeekFrom::Start(layout.data_offset))?;
        }
        let size = file.metadata().ok().filter(|about| about.is_file()).map(|about| {
            about.len() + others.iter().flat_map(File::metadata).map(|about| about.len()).sum::<u64>()
        });
        let mut stream = RecordStream::new(file, layout.data_offset, layout.data_size, swapped);
        layout.read_prologue(&mut stream, swapped);

        let Layout { events, features, stored, data_offset, data_size, damage, is_from_agent } = layout;
        let events = Events::new(events, swapped).context("it describes no event")?;
        let streams = std::iter::once(stream)
            .chain(others.into_iter().map(|file| RecordStream::new(file, 0, 0, swapped)));
        Ok(Self {
            sources: streams
                .map(|stream| Source { stream, latest: 0, previous_round: 0, horizon: 0 })
                .collect(),
            pending: Batch::default(),
            batch_bytes: if events.iter().any(|event| event.attr.samples(PERF_SAMPLE_STACK_USER)) {
                BATCH_BYTES_WITH_COPIES
            } else {
                BATCH_BYTES
            },
            deferred: Deferred::is_needed(&events).then(Deferred::default),
            metadata: Metadata {
                events,
                features,
                data_offset,
                data_size,
                modified: about.modified().ok().filter(|_| about.is_file()),
                owner: about.is_file().then(|| about.uid()),
                is_from_agent,
            },
            stored,
            damage,
            size,
        })
    }

    /// The next records, or `None` at the end. `spare` is a batch that has been used up.
    pub fn next_batch(&mut self, spare: Batch) -> Option<Batch> {
        let horizon_of =
            |sources: &[Source]| sources.iter().map(|source| source.horizon).min().unwrap_or(u64::MAX);
        (horizon_of(&self.sources) < u64::MAX).then_some(())?;
        let most = if self.sources.len() > 1 { ROUND_BYTES } else { usize::MAX };
        let batch = loop {
            let source = self.sources.iter_mut().min_by_key(|source| source.horizon)?;
            if !source.read_round(&self.metadata.events, &mut self.pending, most) {
                break self.pending.take_until(self.pending.median_time(), spare);
            }
            // What comes through a pipe is wanted as it happens.
            let (is_waiting, horizon) =
                (self.size.is_none() && source.stream.is_drained(), horizon_of(&self.sources));
            if horizon == u64::MAX
                || is_waiting
                || (self.pending.byte_count() >= self.batch_bytes && horizon > 0)
            {
                break self.pending.take_until(horizon, spare);
            }
        };
        let is_last = horizon_of(&self.sources) == u64::MAX;
        Some(match &mut self.deferred {
            Some(deferred) => deferred.join(&batch, &self.metadata.events, is_last),
            None => batch,
        })
    }

    pub fn finish(self) -> Summary {
        let mut all = Summary::default();
        for Summary { counts, damage } in self.sources.into_iter().map(|source| source.stream.finish()) {
            counts.into_iter().for_each(|(kind, count)| *all.counts.entry(kind).or_default() += count);
            all.damage = all.damage.or(damage);
        }
        Summary { damage: all.damage.or(self.damage), ..all }
    }

    /// Goes on reading, unpacking and ordering on a thread of its own.
    pub fn spawn(mut self) -> Batches {
        Batches::from_thread(self.size.is_none(), move |feed| {
            // The other end of a pipe shows its own progress.
            let bar = self.size.map(|size| progress::bytes("reading", Some(size)));
            feed.with(|spare| {
                bar.iter().for_each(|bar| {
                    bar.set_position(self.sources.iter().map(|source| source.stream.offset()).sum())
                });
                self.next_batch(spare)
            });
            self.finish()
        })
    }
}

impl Source {
    /// Reads to the end of a round, or `most` bytes. Gives false if it had to stop for want of room.
    #[inline]
    fn read_round(&mut self, events: &Events, into: &mut Batch, most: usize) -> bool {
        let (start, room) = (
            into.byte_count(),
            MAX_UNORDERED_BYTES[usize::from(self.previous_round == 0 && most == usize::MAX)],
        );
        while into.byte_count() - start < most {
            let Some((header, record)) = self.stream.next() else {
                self.horizon = u64::MAX;
                return true;
            };
            if header.kind == kind::FINISHED_ROUND {
                break;
            }
            // A damaged record is passed on, for its parser to count.
            let time = events.time_of(record).filter(|&time| time != u64::MAX).unwrap_or(0);
            self.latest = self.latest.max(time);
            into.push(time, 0, record);
            if into.byte_count() >= room {
                return false;
            }
        }
        // Each ring has been read since the previous round, so nothing older can follow.
        self.horizon = std::mem::replace(&mut self.previous_round, self.latest).max(1);
        true
    }
}
