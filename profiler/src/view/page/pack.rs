//! Packs a profile for the page. `web/page/profile.js` unpacks it.
//!
//! The data is a list of parts, each deflated and in base64, so no name is ever seen by the HTML parser.
//! The first is JSON, and the others are columns of LEB128 numbers:
//!
//! - Two for the paths, depth first: each one's frame, and how far to climb to its caller.
//! - One for the *slots*, each of which is a series, a thread and a step of time, with its least period.
//! - Four for the *cells*, which sum the samples of a path in a slot: how many cells each path has, and
//!   for each cell the distance to its slot, its samples, and its weight beyond that least.

use std::io::{self, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::Compression;
use flate2::write::DeflateEncoder;
use prost::encoding::encode_varint;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::json;

use crate::analysis::Weight;
use crate::analysis::comparison::{STANDARD_ERRORS, Whole};
use crate::analysis::named::{NamedProfile, Series};
use crate::analysis::paths::{PathId, Paths};
use crate::text::{count, share};

/// Higher levels take several times as long, for a few percent.
const DEFLATE_LEVEL: u32 = 3;

#[derive(Clone, Copy)]
pub struct Resolution {
    /// Of the timeline.
    pub steps: u64,
    /// The calls of a path that have less of their event than this are merged into one frame.
    pub min_share: f64,
}

#[derive(Default)]
pub struct Packed {
    pub text: String,
    /// Tells what was merged.
    pub note: Option<String>,
}

/// The paths that are left after merging small ones.
struct Pruned {
    paths: Paths,
    /// What each of the profile's paths has become.
    ids: Vec<PathId>,
    merged_samples: u64,
}

struct Clock {
    start: u64,
    step: u64,
    steps: u64,
}

pub fn pack(page: &Page, resolution: Resolution) -> io::Result<Packed> {
    let profile = page.profile;
    let pruned = (resolution.min_share > 0.0).then(|| prune(profile, resolution.min_share));
    let paths = pruned.as_ref().map_or(&profile.paths, |pruned| &pruned.paths);
    let clock = Clock::new(&profile.series, resolution.steps);
    let note = pruned.as_ref().map(|pruned| merging_note(profile, pruned.merged_samples, resolution));

    let order = paths.depth_first();
    let of_paths = || {
        let (used_frames, [frames, climbs]) = path_columns(paths, &order, profile.frames.len() + 1);
        let head = head(page, &used_frames, &clock, note.as_deref());
        [head.to_string().into_bytes(), frames, climbs]
    };
    let of_samples = || {
        let mut places = vec![0; order.len()];
        (0..).zip(&order).for_each(|(place, (path, _))| places[path.index()] = place);
        if let Some(pruned) = &pruned {
            places = pruned.ids.iter().map(|path| places[path.index()]).collect();
        }
        sample_columns(profile, &places, order.len(), &clock)
    };
    let (first, second) = rayon::join(|| deflate_all(&of_paths()), || deflate_all(&of_samples()));
    Ok(Packed { text: [first?, second?].concat().join("\n"), note })
}

fn deflate_all(parts: &[Vec<u8>]) -> io::Result<Vec<String>> {
    let deflate = |part: &Vec<u8>| {
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::new(DEFLATE_LEVEL));
        encoder.write_all(part)?;
        Ok(STANDARD.encode(encoder.finish()?))
    };
    parts.par_iter().map(deflate).collect()
}

impl Clock {
    fn new(series: &[Series], steps: u64) -> Self {
        let spans = series.iter().map(Series::span);
        let (start, end) = spans.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
        let step = ((end - start) / steps).saturating_add(1);
        Self { start, step, steps: (end - start) / step + 1 }
    }
}

/// The frame that stands for merged ones has the number after the profile's last.
fn prune(profile: &NamedProfile, min_share: f64) -> Pruned {
    let (all, mut shares) = (&profile.paths, vec![0.0; profile.paths.count()]);
    for series in &profile.series {
        let whole = series.total().period.max(1) as f64;
        series.samples.iter().for_each(|sample| shares[sample.path.index()] += sample.period as f64 / whole);
    }
    let shares = all.totals(shares);
    let is_kept = |path: PathId| path == PathId::EMPTY || shares[path.index()] >= min_share;
    let mut paths = Paths::default();
    let ids = paths.graft(all, |path| match is_kept(path) {
        true => Some(all.frame(path)),
        false => is_kept(all.caller(path)).then_some(profile.frames.len() as u32),
    });
    let samples = profile.series.iter().flat_map(|series| &series.samples);
    Pruned {
        paths,
        ids,
        merged_samples: samples.filter(|sample| !is_kept(sample.path)).map(|sample| sample.samples).sum(),
    }
}

fn merging_note(profile: &NamedProfile, merged: u64, resolution: Resolution) -> String {
    let all = profile.series.iter().map(|series| series.total().samples).sum();
    format!(
        "to keep the page under 5 MB, calls under {:.5}% are drawn together as [merged], in {} ({}); --time or --pid gives a part in full",
        resolution.min_share * 100.0,
        count(merged, "sample"),
        share(merged, all)
    )
}

/// Frames are numbered anew as they are used. Gives those, and the columns.
fn path_columns(paths: &Paths, order: &[(PathId, u32)], frame_count: usize) -> (Vec<u32>, [Vec<u8>; 2]) {
    let (mut numbers, mut used) = (vec![None; frame_count], Vec::new());
    let (mut frames, mut climbs) = (Vec::new(), Vec::new());
    for (&(_, last_length), &(path, length)) in order.iter().zip(&order[1..]) {
        let frame = paths.frame(path);
        let number = *numbers[frame as usize].get_or_insert_with(|| {
            used.push(frame);
            used.len() as u32 - 1
        });
        encode_varint(number.into(), &mut frames);
        encode_varint((last_length + 1 - length).into(), &mut climbs);
    }
    (used, [frames, climbs])
}

/// `places` has the position in the page of each of the profile's paths.
fn sample_columns(profile: &NamedProfile, places: &[u32], path_count: usize, clock: &Clock) -> [Vec<u8>; 5] {
    let (all, mut slots) = (&profile.series, Vec::<([u32; 3], u64)>::new());
    let mut samples = Vec::with_capacity(all.iter().map(|series| series.samples.len()).sum());
    for (index, series) in (0..).zip(all) {
        // Time moves on, so only a thread's latest slot is used again.
        let mut latest = vec![usize::MAX; profile.threads.len()];
        for sample in &series.samples {
            let key = [index, sample.thread, ((sample.time - clock.start) / clock.step) as u32];
            let period = if sample.samples == 1 { sample.period } else { sample.period / sample.samples };
            let slot = &mut latest[sample.thread as usize];
            match slots.get_mut(*slot) {
                Some((known, least)) if *known == key => *least = period.min(*least),
                _ => {
                    *slot = slots.len();
                    slots.push((key, period));
                }
            }
            samples.push((u64::from(places[sample.path.index()]) << 32 | *slot as u64, sample.weight()));
        }
    }
    samples.par_sort_unstable_by_key(|&(cell, _)| cell);

    let [mut slot_column, mut cell_counts, mut distances, mut counts, mut excesses] =
        [const { Vec::new() }; 5];
    for &(slot, least) in &slots {
        slot.map(u64::from)
            .into_iter()
            .chain([least])
            .for_each(|number| encode_varint(number, &mut slot_column));
    }
    let mut cells = samples.chunk_by(|a, b| a.0 == b.0).peekable();
    for place in 0..path_count as u64 {
        let (mut cell_count, mut last_slot) = (0, 0);
        while let Some(cell) = cells.next_if(|cell| cell[0].0 >> 32 == place) {
            let slot = cell[0].0 as u32;
            let mut sum = Weight::default();
            cell.iter().for_each(|&(_, weight)| sum += weight);
            let excess = sum.period.wrapping_sub(sum.samples.wrapping_mul(slots[slot as usize].1));
            encode_varint((slot - last_slot).into(), &mut distances);
            encode_varint(sum.samples, &mut counts);
            encode_varint(excess, &mut excesses);
            (cell_count, last_slot) = (cell_count + 1, slot);
        }
        encode_varint(cell_count, &mut cell_counts);
    }
    [slot_column, cell_counts, distances, counts, excesses]
}

fn head(page: &Page, used_frames: &[u32], clock: &Clock, note: Option<&str>) -> serde_json::Value {
    let profile = page.profile;
    let frames = used_frames.iter().map(|&frame| match profile.frames.get_index(frame as usize) {
        Some(frame) => {
            json!([frame.name, frame.kind, frame.is_inlined, profile.file_name(frame).unwrap_or("")])
        }
        None => json!(["[merged]", "merged", false, ""]),
    });
    let series = profile.series.iter().map(|series| {
        let efficiency = Whole::of(series).effective_samples() / series.total().samples as f64;
        json!({ "isTime": series.is_time, "efficiency": efficiency })
    });
    json!({
        "title": page.title,
        "choices": page.choices,
        "chosen": page.chosen,
        "notes": page.notes.iter().map(String::as_str).chain(note).collect::<Vec<_>>(),
        "series": series.collect::<Vec<_>>(),
        "threads": profile.threads.iter().collect::<Vec<_>>(),
        "frames": frames.collect::<Vec<_>>(),
        "steps": clock.steps,
        "stepNanoseconds": clock.step,
        "standardErrors": STANDARD_ERRORS,
    })
}

/// One entry of the page's event picker.
#[derive(Serialize)]
pub struct Choice {
    pub label: String,
    /// The series that gives frames their widths.
    pub series: usize,
    /// In a differential graph, the series before and after. Their difference gives the colours.
    pub compared: Option<[usize; 2]>,
}

pub struct Page<'a> {
    pub profile: &'a NamedProfile,
    pub title: &'a str,
    pub choices: Vec<Choice>,
    /// The one that is shown at first.
    pub chosen: usize,
    /// What was lost or cut while recording.
    pub notes: Vec<String>,
}
