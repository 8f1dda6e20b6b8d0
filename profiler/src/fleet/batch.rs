//! One recording, summed by minute, event, labels, thread name and stack: what a server gets.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use profiler_common::step::End;

use super::content_id;
use crate::analysis::named::NamedProfile;
use crate::analysis::naming::{Namer, PathFinder};
use crate::analysis::paths::PathId;
use crate::analysis::{Hit, Weight};
use crate::labels::Labels;
use crate::perfdata::folder::{Name, SECOND};
use crate::perfdata::framing::Origin;
use crate::replay::{Input, Item, Options, Replay};
use crate::symbols::Detail;

const MINUTE: u64 = 60 * SECOND;

pub struct Batch {
    /// The same whenever this recording is read, and another for any other.
    pub id: u64,
    /// Of its first sample, since 1970.
    pub start: Duration,
    pub duration: Duration,
    /// For its names and paths.
    pub profile: NamedProfile,
    pub groups: BTreeMap<Group, BTreeMap<Stack, Weight>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    /// An index into the profile's series.
    pub event: usize,
    pub labels: Arc<Labels>,
    pub thread: String,
    /// In seconds since 1970: the start of the minute, or of the recording if that is later.
    pub time: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stack {
    pub path: PathId,
    /// The number of its [`End`].
    pub end: u8,
}

impl Batch {
    /// Opens no other file: the agent has put all names into the recording.
    pub fn read(file: File, name: Name) -> Result<Self> {
        let (start, end) = name.span.unwrap_or_default();
        let options = Options { detail: Detail::ONLY_EMBEDDED, ..Options::default() };
        let mut replay = Replay::start(Input { file, name: name.to_string() }, options)?;
        let (mut sums, mut first) = (IndexMap::<_, Hit, RandomState>::default(), None);
        while replay.advance(|item| {
            let Item::Sample(hit) = item else { return };
            first.get_or_insert((hit.origin.time, hit.labels));
            let (event, time) = (hit.origin.event, (hit.origin.time / MINUTE * MINUTE).max(start * SECOND));
            let empty =
                Hit { origin: Origin { event, time, ..Origin::default() }, period: 0, samples: 0, ..hit };
            let sum = sums.entry((event, time, hit.labels, hit.comm, hit.stack)).or_insert(empty);
            (sum.period, sum.samples) = (sum.period.wrapping_add(hit.period), sum.samples + hit.samples);
        }) {}
        let (first_time, first_labels) = first.unwrap_or_default();
        let id =
            content_id(format!("{name} {first_time} {:?}", replay.machine.labels[first_labels]).as_bytes());

        // The profile has its samples in this order.
        sums.sort_by(|a, _, b, _| (a.0, a.1).cmp(&(b.0, b.1)));
        let (stacks, mut namer, mut finder) = (replay.take_stacks(), Namer::default(), PathFinder::default());
        let ends: Vec<End> = sums.values().map(|sum| stacks.end(sum.stack)).collect();
        sums.into_values().for_each(|sum| namer.add(sum));
        finder.add(namer.take_stretch(stacks, &replay.symbolizer.names, &replay.machine));
        let profile = namer.finish(finder, &replay.metadata.events);

        let mut by_thread = BTreeMap::<_, BTreeMap<Stack, Weight>>::new();
        let samples = profile
            .series
            .iter()
            .enumerate()
            .flat_map(|(event, series)| series.samples.iter().map(move |sample| (event, sample)));
        for ((event, sample), end) in samples.zip(ends) {
            let sums = by_thread.entry((event, sample.thread, (sample.time / SECOND) as u32)).or_default();
            *sums.entry(Stack { path: sample.path, end: end as u8 }).or_default() += sample.weight();
        }
        let group = |((event, thread, time), sums): ((usize, u32, u32), _)| {
            let thread = &profile.threads[thread as usize];
            (Group { event, labels: thread.labels.clone(), thread: thread.name.clone(), time }, sums)
        };
        let groups = by_thread.into_iter().map(group).collect();
        Ok(Self {
            id,
            start: Duration::from_nanos(first_time),
            duration: Duration::from_secs(end - start),
            profile,
            groups,
        })
    }
}
