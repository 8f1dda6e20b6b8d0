//! pprof's `profile.proto`. Names, lines and inlined calls are in it, so a reader needs no binaries.

use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use prost::Message;

use super::Export;
use crate::analysis::Weight;
use crate::analysis::named::{FrameKind, NamedProfile};
use crate::analysis::paths::PathId;

/// Strings are indexes into `string_table`, and ids count from 1. The schema's signed numbers are
/// unsigned here, which encodes alike.
#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = "12")]
    period: u64,
}

#[derive(Clone, Copy, Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    kind: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    value: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    label: Vec<Label>,
}

#[derive(Clone, Message)]
struct Label {
    #[prost(uint64, tag = "1")]
    key: u64,
    #[prost(uint64, tag = "2")]
    text: u64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "5")]
    filename: u64,
    #[prost(uint64, tag = "6")]
    build_id: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    /// Inlined calls first, and last the function that holds them.
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(uint64, tag = "2")]
    line: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    filename: u64,
}

/// Numbers what the samples refer to, in order of first use.
struct Tables<'a> {
    profile: &'a NamedProfile,
    strings: IndexSet<String, RandomState>,
    files: IndexSet<u32, RandomState>,
    /// Each is a list of frames.
    locations: IndexSet<Vec<u32>, RandomState>,
    /// By path: the id of its innermost location, and the path of that one's caller.
    known: Vec<Option<(u64, PathId)>>,
}

/// What a profile says of itself.
pub struct Heading<'a> {
    pub event: &'a str,
    pub is_time: bool,
    /// Since 1970.
    pub start: Duration,
    pub duration: Duration,
    pub period: u64,
}

/// The message, which files and most servers want in gzip. A sample's labels are `thread`, `pid` and `tid`.
pub fn encode(export: Export) -> Vec<u8> {
    let Export { profile, series, .. } = export;
    let mut tables = Tables::new(profile, series.samples.iter().map(|sample| sample.path));
    let mut sample = Vec::new();
    for (thread, samples) in profile.by_thread(series) {
        let labels = [
            ("thread", thread.name.clone()),
            ("pid", thread.pid.to_string()),
            ("tid", thread.tid.to_string()),
        ];
        let labels = labels.map(|(key, text)| Label { key: tables.string(key), text: tables.string(&text) });
        let mut weights = IndexMap::<PathId, Weight, RandomState>::default();
        samples.iter().for_each(|sample| *weights.entry(sample.path).or_default() += sample.weight());
        sample.extend(weights.into_iter().map(|(path, weight)| tables.sample(path, weight, &labels)));
    }
    let (start, duration, period) = (export.start(), export.duration(), export.mean_period());
    tables.finish(sample, Heading { event: &series.event, is_time: series.is_time, start, duration, period })
}

/// The same for these sums, without labels.
pub fn encode_sums(profile: &NamedProfile, sums: &[(PathId, Weight)], heading: Heading) -> Vec<u8> {
    let mut tables = Tables::new(profile, sums.iter().map(|&(path, _)| path));
    let sample = sums.iter().map(|&(path, weight)| tables.sample(path, weight, &[])).collect();
    tables.finish(sample, heading)
}

fn id_of((index, _): (usize, bool)) -> u64 {
    index as u64 + 1
}

impl<'a> Tables<'a> {
    fn new(profile: &'a NamedProfile, mut paths: impl Iterator<Item = PathId>) -> Self {
        // pprof names a profile after its first mapping, which should be the program.
        let program = paths.find_map(|path| {
            let frames = profile.calls(path).map(|call| profile.frame(call));
            let files = frames.filter(|frame| frame.kind == FrameKind::User).filter_map(|frame| frame.file);
            files.filter(|&file| !profile.files[file as usize].name.contains(".so")).last()
        });
        Self {
            profile,
            strings: IndexSet::from_iter([String::new()]),
            files: program.into_iter().collect(),
            locations: IndexSet::default(),
            known: vec![None; profile.paths.count()],
        }
    }

    fn sample(&mut self, path: PathId, weight: Weight, labels: &[Label]) -> Sample {
        let value = vec![weight.samples, weight.period];
        Sample { location_id: self.location_ids(path), value, label: labels.to_vec() }
    }

    fn finish(mut self, sample: Vec<Sample>, heading: Heading) -> Vec<u8> {
        let unit = if heading.is_time { "nanoseconds" } else { "count" };
        let types = [("samples", "count"), (heading.event, unit)]
            .map(|(kind, unit)| ValueType { kind: self.string(kind), unit: self.string(unit) });
        let (location, function) = self.locations_and_functions();
        let message = Profile {
            sample_type: types.into(),
            sample,
            mapping: self.mappings(),
            location,
            function,
            string_table: self.strings.into_iter().collect(),
            time_nanos: heading.start.as_nanos() as u64,
            duration_nanos: heading.duration.as_nanos() as u64,
            period_type: Some(types[1]),
            period: heading.period,
        };
        message.encode_to_vec()
    }

    fn string(&mut self, text: &str) -> u64 {
        self.strings.get_index_of(text).unwrap_or_else(|| self.strings.insert_full(text.to_owned()).0) as u64
    }

    /// Innermost first.
    fn location_ids(&mut self, mut path: PathId) -> Vec<u64> {
        let (profile, mut ids) = (self.profile, Vec::new());
        while profile.calls(path).next().is_some() {
            let (id, caller) = *self.known[path.index()].get_or_insert_with(|| {
                let inlined = profile.calls(path).take_while(|&call| profile.frame(call).is_inlined).count();
                let calls: Vec<_> = profile.calls(path).take(inlined + 1).collect();
                let frames = calls.iter().map(|&call| profile.paths.frame(call)).collect();
                (id_of(self.locations.insert_full(frames)), profile.paths.caller(calls[calls.len() - 1]))
            });
            ids.push(id);
            path = caller;
        }
        ids
    }

    fn locations_and_functions(&mut self) -> (Vec<Location>, Vec<Function>) {
        let (frames, mut functions) = (&self.profile.frames, IndexSet::<_, RandomState>::default());
        let all = std::mem::take(&mut self.locations);
        let location = |(id, calls): (u64, Vec<u32>)| {
            let file = frames[calls[0] as usize].file;
            let mapping_id = file.map_or(0, |file| id_of(self.files.insert_full(file)));
            let lines = calls.iter().map(|&frame| {
                let frame = &frames[frame as usize];
                let (source, line) = frame.line.as_ref().map_or(("", 0), |(source, line)| (source, *line));
                let function = (self.string(&frame.name), self.string(source));
                Line { function_id: id_of(functions.insert_full(function)), line: line.into() }
            });
            Location { id, mapping_id, line: lines.collect() }
        };
        let locations = (1..).zip(all).map(location).collect();
        let functions = (1..).zip(functions).map(|(id, (name, filename))| Function { id, name, filename });
        (locations, functions.collect())
    }

    fn mappings(&mut self) -> Vec<Mapping> {
        let (files, all) = (&self.profile.files, std::mem::take(&mut self.files));
        let mapping = |(id, file): (u64, u32)| {
            let file = &files[file as usize];
            let build_id = self.string(file.build_id.as_deref().unwrap_or(""));
            Mapping { id, filename: self.string(&file.path), build_id, has_functions: true }
        };
        (1..).zip(all).map(mapping).collect()
    }
}
