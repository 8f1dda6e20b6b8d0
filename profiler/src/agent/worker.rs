//! The thread that turns the session's records into one recording after another.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use hashbrown::HashSet;

use super::memory::MemoryBudget;
use super::metrics::Metrics;
use super::pacer::{Clocks, Delivery};
use super::shelf::Shelf;
use crate::capture::{Moment, kernel};
use crate::labels::Labels;
use crate::perfdata::extension::Extension;
use crate::perfdata::features::Stored;
use crate::perfdata::folder::{Name, SECOND};
use crate::perfdata::framing::Origin;
use crate::perfdata::order::Batch;
use crate::perfdata::record::Record;
use crate::perfdata::writer::Writer;
use crate::record::{Account, Closed, Parts, Recorder};
use crate::text::count;

const ZSTD_LEVEL: i32 = 1;
const MAX_NOTES: usize = 64;
/// A larger change of the wall clock against ours is a step, or a sleep of the machine.
const CLOCK_STEP: u64 = SECOND / 2;

pub struct Worker {
    pub shelf: Shelf,
    /// How each recording describes itself.
    pub stored: Stored,
    pub labels: Labels,
    pub interval: Duration,
    pub budget: MemoryBudget,
    pub metrics: Metrics,
    /// The notes that the user has had, without their numbers.
    pub said: HashSet<String>,
}

/// The recording that is being written.
struct Draft {
    /// An error if its file could not be made.
    name: io::Result<Name>,
    start: u64,
    clock_offset: u64,
}

impl Worker {
    /// Gives the account of all its recordings.
    pub fn run(
        mut self,
        start: Clocks,
        parts: Parts,
        deliveries: Receiver<Delivery>,
        used: Sender<Batch>,
        queued_bytes: &AtomicUsize,
    ) -> Account {
        let (mut draft, writer) = self.begin(start);
        let mut recorder = Recorder::without_end(parts, writer);
        let mut is_failing = false;
        for Delivery { batch, moment, clocks } in deliveries {
            recorder.add(&batch, moment).expect("the writer keeps its errors for the end");
            queued_bytes.fetch_sub(batch.byte_count(), Ordering::Relaxed);
            // The other end goes away first.
            let _ = used.send(batch);
            if moment != Moment::Tick {
                continue;
            }
            if self.is_due(&draft, clocks) {
                let ((next, writer), time) = (self.begin(clocks), clocks.time);
                self.put_away(
                    std::mem::replace(&mut draft, next),
                    recorder.turn_to(writer, time),
                    time,
                    &mut is_failing,
                );
                self.budget.release();
            }
            self.budget.enforce(&mut recorder);
            self.metrics.update(|figures| {
                figures.account.clone_from(recorder.account());
                (figures.memory, figures.evictions) = (self.budget.used, self.budget.evictions);
                figures.shelf = self.shelf.figures;
            });
        }
        let account = recorder.account().clone();
        let closed = recorder.close(None);
        self.put_away(draft, closed, kernel::now(), &mut is_failing);
        account
    }

    /// Recordings end when the wall clock reaches a multiple of the interval. Each has one setting of that clock.
    fn is_due(&self, draft: &Draft, Clocks { time, offset }: Clocks) -> bool {
        let step = offset.wrapping_sub(draft.clock_offset).cast_signed();
        if step.unsigned_abs() > CLOCK_STEP {
            log::warn!("the clock has moved by {:+.1} s: starting a new recording", step as f64 / 1e9);
            return true;
        }
        let [first, current] = [draft.start, time]
            .map(|time| time.wrapping_add(draft.clock_offset) / SECOND / self.interval.as_secs());
        current > first
    }

    /// If no file can be made, the records go nowhere until the next is due.
    fn begin(&mut self, Clocks { time: start, offset: clock_offset }: Clocks) -> (Draft, Writer) {
        let mut stored = self.stored.clone();
        let labels = self.labels.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())).collect();
        Record::Extension(Extension::Beginning { clock_offset, labels })
            .write(&Origin::default(), &mut stored.prologue);
        let write_to = |file: File| Writer::create(file, false, stored.clone(), Some(ZSTD_LEVEL));
        let (name, writer) = match self.shelf.create(write_to) {
            Ok((name, writer)) => (Ok(name), writer),
            Err(error) => (Err(error), Writer::to_nowhere()),
        };
        (Draft { name, start, clock_offset }, writer.keeping_errors())
    }

    fn put_away(&mut self, draft: Draft, closed: Closed, end: u64, is_failing: &mut bool) {
        let [first, last] = closed.sample_times.unwrap_or([draft.start, end]);
        let span = [first.min(draft.start), last.max(end)].map(|time| time.wrapping_add(draft.clock_offset));
        let kept = draft.name.and_then(|name| self.shelf.put_away(name, closed.result, span));
        self.shelf.tidy();
        for note in closed.account.notes() {
            if self.said.len() < MAX_NOTES
                && self.said.insert(note.replace(|letter: char| letter.is_ascii_digit(), ""))
            {
                log::warn!("{note}");
            }
        }
        let mut unwritten = 0;
        self.metrics.update(|figures| {
            figures.unwritten_samples += closed.unwritten_samples;
            figures.write_failures += u64::from(kept.is_err());
            unwritten = figures.unwritten_samples;
        });
        match (std::mem::replace(is_failing, kept.is_err()), kept) {
            (false, Err(error)) => {
                log::warn!("cannot write to {}: {error}; samples are lost until that passes", self.shelf)
            }
            (true, Ok(())) => log::warn!("writing again, after losing {} in all", count(unwritten, "sample")),
            _ => {}
        }
    }
}
