//! speedscope's own JSON: a profile for each thread, with its samples in order of time.

use std::io::{self, Write};

use serde::{Serialize, Serializer};

use super::Export;
use crate::analysis::named::{NamedProfile, NamedSample, Thread};
use crate::analysis::paths::PathId;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct File<'a> {
    #[serde(rename = "$schema")]
    schema: &'static str,
    exporter: &'static str,
    name: &'a str,
    active_profile_index: usize,
    shared: Shared<'a>,
    profiles: Vec<Profile<'a>>,
}

#[derive(Serialize)]
struct Shared<'a> {
    frames: Vec<Frame<'a>>,
}

#[derive(Serialize)]
struct Frame<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase", tag = "type", rename = "sampled")]
struct Profile<'a> {
    name: String,
    unit: &'static str,
    start_value: u64,
    end_value: u64,
    samples: Stacks<'a>,
    weights: Vec<u64>,
}

/// Each is spelled out only while it is written.
struct Stacks<'a>(&'a NamedProfile, Vec<PathId>);

impl Serialize for Stacks<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(profile, paths) = self;
        serializer.collect_seq(paths.iter().map(|&path| {
            let mut frames: Vec<_> = profile.calls(path).map(|call| profile.paths.frame(call)).collect();
            frames.reverse();
            frames
        }))
    }
}

pub fn write(Export { profile, series, title, .. }: Export, out: &mut dyn Write) -> io::Result<()> {
    let of_thread = |(thread, samples): (&Thread, Vec<NamedSample>)| {
        // Neighbours with the same stack look the same as one heavier sample.
        let runs = samples.chunk_by(|a, b| a.path == b.path);
        let sum = |run: &[NamedSample]| run.iter().map(|sample| sample.period).fold(0, u64::wrapping_add);
        let (paths, weights) = runs.map(|run| (run[0].path, sum(run))).unzip();
        Profile {
            name: format!("{} ({}/{})", thread.name, thread.pid, thread.tid),
            unit: if series.is_time { "nanoseconds" } else { "none" },
            start_value: 0,
            end_value: sum(&samples),
            samples: Stacks(profile, paths),
            weights,
        }
    };
    let mut profiles: Vec<_> = profile.by_thread(series).into_iter().map(of_thread).collect();
    profiles.sort_by_key(|profile| std::cmp::Reverse(profile.end_value));
    let frames =
        profile.frames.iter().map(|frame| Frame { name: &frame.name, file: profile.file_name(frame) });
    let file = File {
        schema: "https://www.speedscope.app/file-format-schema.json",
        exporter: concat!("prof@", env!("CARGO_PKG_VERSION")),
        name: title,
        active_profile_index: 0,
        shared: Shared { frames: frames.collect() },
        profiles,
    };
    // A writer of a known type spares a dynamic call for each number.
    let mut out = io::BufWriter::with_capacity(64 << 10, out);
    serde_json::to_writer(&mut out, &file)?;
    out.flush()
}
