//! The Firefox Profiler's processed format, version 55, which it upgrades as it loads.
//!
//! Each thread has tables of its own, stored by column. The library for this format takes only 32-bit
//! whole weights, which hold neither a long wait in nanoseconds nor a short one in milliseconds.

use std::io::{self, Write};

use foldhash::fast::RandomState;
use hashbrown::HashMap;
use indexmap::IndexSet;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::json;

use super::Export;
use crate::analysis::named::{FrameKind, NamedFrame, NamedProfile, NamedSample, Series, Thread};
use crate::analysis::paths::PathId;

/// Names and colours. The profiler needs a grey one, as its default.
const CATEGORIES: [(&str, &str); 5] =
    [("Other", "grey"), ("User", "yellow"), ("Kernel", "orange"), ("Inlined", "lightblue"), ("JIT", "green")];
const RESOURCE_IS_LIBRARY: u8 = 1;
/// Threads are turned into text side by side, this many at a time.
const THREADS_AT_ONCE: usize = 64;

fn category(frame: &NamedFrame) -> u8 {
    match frame.kind {
        FrameKind::Thread | FrameKind::Cut => 0,
        FrameKind::User if frame.is_inlined => 3,
        FrameKind::User => 1,
        FrameKind::Kernel => 2,
        FrameKind::Jit => 4,
    }
}

fn is_cpu_time(series: &Series) -> bool {
    matches!(series.plain_event(), "cpu-clock" | "task-clock")
}

fn milliseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e6
}

pub fn write(export: Export, out: &mut dyn Write) -> io::Result<()> {
    let Export { profile, series, .. } = export;
    let libraries = profile.files.iter().map(|file| {
        json!({
            "name": file.name, "path": file.path, "debugName": file.name, "debugPath": file.path,
            "breakpadId": "", "codeId": file.build_id, "arch": null,
        })
    });
    let libraries = serde_json::Value::from_iter(libraries);
    write!(out, r#"{{"meta":{},"libs":{libraries},"pages":[],"counters":[],"threads":["#, meta(export))?;

    let mut threads = profile.by_thread(series);
    // A process is named after its first thread, under the last name that this had.
    let mut processes = HashMap::new();
    for &(thread, _) in &threads {
        if thread.tid == thread.pid || !processes.contains_key(&thread.pid) {
            processes.insert(thread.pid, thread);
        }
    }
    threads.sort_by_key(|(thread, _)| (thread.pid, processes[&thread.pid] != *thread));
    // The profiler tells tracks apart by their ids, and a thread has one for each name that it had.
    let mut uses = HashMap::<u32, u32>::new();
    let mut track_id = |tid| match *uses.entry(tid).and_modify(|uses| *uses += 1).or_default() {
        0 => tid.to_string(),
        earlier => format!("{tid}.{earlier}"),
    };
    let threads: Vec<_> =
        threads.into_iter().map(|(thread, samples)| (thread, track_id(thread.tid), samples)).collect();
    let (start, mut separator) = (series.span().0, "");
    for threads in threads.chunks(THREADS_AT_ONCE) {
        let texts = threads.par_iter().with_max_len(1).map(|(thread, tid, samples)| {
            serde_json::to_vec(&Track::new(export, [thread, processes[&thread.pid]], tid, samples, start))
        });
        for text in texts.collect::<Result<Vec<_>, _>>()? {
            out.write_all(std::mem::replace(&mut separator, ",").as_bytes())?;
            out.write_all(&text)?;
        }
    }
    out.write_all(b"]}")
}

fn meta(export: Export) -> serde_json::Value {
    let categories =
        CATEGORIES.map(|(name, color)| json!({ "name": name, "color": color, "subcategories": ["Other"] }));
    // How wide a sample is drawn on the timeline.
    let interval =
        if export.series.is_time { milliseconds(export.mean_period()).clamp(0.001, 10.0) } else { 1.0 };
    let mut meta = json!({
        "version": 24,
        "preprocessedProfileVersion": 55,
        "product": format!("{} ({})", export.title, export.series.event),
        "importedFrom": "prof",
        "processType": 0,
        "interval": interval,
        "startTime": export.start().as_secs_f64() * 1e3,
        "categories": categories,
        "markerSchema": [],
        "symbolicated": true,
        "symbolicationNotSupported": true,
        "usesOnlyOneStackType": true,
        "sourceCodeIsNotOnSearchfox": true,
    });
    if is_cpu_time(export.series) {
        meta["sampleUnits"] = json!({ "time": "ms", "eventDelay": "ms", "threadCPUDelta": "µs" });
    }
    meta
}

/// A column with one value in all of its rows.
struct Same<T>(T, usize);

impl<T: Serialize> Serialize for Same<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(std::iter::repeat_n(&self.0, self.1))
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Track<'a> {
    name: &'a str,
    process_name: &'a str,
    process_type: &'static str,
    is_main_thread: bool,
    pid: String,
    tid: String,
    process_startup_time: f64,
    process_shutdown_time: (),
    register_time: f64,
    unregister_time: (),
    paused_ranges: [(); 0],
    samples: Samples,
    stack_table: StackTable,
    frame_table: FrameTable,
    func_table: FuncTable,
    resource_table: ResourceTable,
    string_array: Vec<&'a str>,
    markers: serde_json::Value,
    native_symbols: serde_json::Value,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Samples {
    length: usize,
    stack: Vec<Option<u32>>,
    time: Vec<f64>,
    weight: Vec<f64>,
    weight_type: &'static str,
    /// The profiler draws and ranks threads by it.
    #[serde(rename = "threadCPUDelta", skip_serializing_if = "Option::is_none")]
    cpu_time: Option<Vec<u64>>,
}

#[derive(Default, Serialize)]
struct StackTable {
    length: usize,
    prefix: Vec<Option<u32>>,
    frame: Vec<u32>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FrameTable {
    length: usize,
    func: Vec<usize>,
    category: Vec<u8>,
    subcategory: Same<u8>,
    address: Same<i8>,
    inline_depth: Same<u8>,
    native_symbol: Same<()>,
    #[serde(rename = "innerWindowID")]
    inner_window_id: Same<u8>,
    line: Same<()>,
    column: Same<()>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FuncTable {
    length: usize,
    name: Vec<usize>,
    resource: Vec<i64>,
    #[serde(rename = "isJS")]
    is_js: Same<bool>,
    #[serde(rename = "relevantForJS")]
    relevant_for_js: Same<bool>,
    file_name: Same<()>,
    line_number: Same<()>,
    column_number: Same<()>,
}

#[derive(Serialize)]
struct ResourceTable {
    length: usize,
    lib: Vec<u32>,
    name: Vec<usize>,
    host: Same<()>,
    #[serde(rename = "type")]
    kind: Same<u8>,
}

/// Numbers the paths and frames that one thread uses.
#[derive(Default)]
struct Numbering {
    table: StackTable,
    rows: HashMap<PathId, u32>,
    frames: IndexSet<u32, RandomState>,
    new_calls: Vec<PathId>,
}

impl Numbering {
    fn row_of(&mut self, profile: &NamedProfile, path: PathId) -> Option<u32> {
        let mut row = profile.calls(path).find_map(|call| {
            let known = self.rows.get(&call).copied();
            self.new_calls.extend(known.is_none().then_some(call));
            known
        });
        while let Some(call) = self.new_calls.pop() {
            let new = self.table.length as u32;
            self.table.prefix.push(row.replace(new));
            self.table.frame.push(self.frames.insert_full(profile.paths.frame(call)).0 as u32);
            self.table.length += 1;
            self.rows.insert(call, new);
        }
        row
    }
}

impl<'a> Track<'a> {
    fn new(
        export: Export<'a>,
        [thread, main]: [&'a Thread; 2],
        tid: &str,
        samples: &[NamedSample],
        start: u64,
    ) -> Self {
        let Export { profile, series, .. } = export;
        let mut numbering = Numbering::default();
        let weight = |period| if series.is_time { milliseconds(period) } else { period as f64 };
        let samples = Samples {
            length: samples.len(),
            stack: samples.iter().map(|sample| numbering.row_of(profile, sample.path)).collect(),
            time: samples.iter().map(|sample| milliseconds(sample.time - start)).collect(),
            weight: samples.iter().map(|sample| weight(sample.period)).collect(),
            weight_type: if series.is_time { "tracing-ms" } else { "samples" },
            cpu_time: is_cpu_time(series)
                .then(|| samples.iter().map(|sample| sample.period / 1000).collect()),
        };

        // A frame is a function, and a function's name has its index.
        let frames: Vec<_> = numbering.frames.iter().map(|&frame| &profile.frames[frame as usize]).collect();
        let (length, mut files) = (frames.len(), IndexSet::<u32, RandomState>::default());
        let resource = |frame: &&NamedFrame| frame.file.map_or(-1, |file| files.insert_full(file).0 as i64);
        let func_table = FuncTable {
            length,
            name: (0..length).collect(),
            resource: frames.iter().map(resource).collect(),
            is_js: Same(false, length),
            relevant_for_js: Same(false, length),
            file_name: Same((), length),
            line_number: Same((), length),
            column_number: Same((), length),
        };
        let file_names = files.iter().map(|&file| profile.files[file as usize].name.as_str());
        Self {
            name: &thread.name,
            process_name: &main.name,
            process_type: "default",
            is_main_thread: thread == main,
            pid: thread.pid.to_string(),
            tid: tid.to_owned(),
            process_startup_time: 0.0,
            process_shutdown_time: (),
            register_time: samples.time[0],
            unregister_time: (),
            paused_ranges: [],
            samples,
            stack_table: numbering.table,
            frame_table: FrameTable::new(&frames),
            func_table,
            string_array: frames.iter().map(|frame| &*frame.name).chain(file_names).collect(),
            resource_table: ResourceTable {
                length: files.len(),
                name: (length..length + files.len()).collect(),
                host: Same((), files.len()),
                kind: Same(RESOURCE_IS_LIBRARY, files.len()),
                lib: files.into_iter().collect(),
            },
            markers: empty_table(&["category", "data", "name", "phase", "startTime", "endTime"]),
            native_symbols: empty_table(&["address", "functionSize", "libIndex", "name"]),
        }
    }
}

impl FrameTable {
    fn new(frames: &[&NamedFrame]) -> Self {
        let length = frames.len();
        Self {
            length,
            func: (0..length).collect(),
            category: frames.iter().map(|frame| category(frame)).collect(),
            subcategory: Same(0, length),
            address: Same(-1, length),
            inline_depth: Same(0, length),
            native_symbol: Same((), length),
            inner_window_id: Same(0, length),
            line: Same((), length),
            column: Same((), length),
        }
    }
}

fn empty_table(columns: &[&str]) -> serde_json::Value {
    columns.iter().map(|&column| (column, json!([]))).chain([("length", json!(0))]).collect()
}
