//! Turns a server's sums into a recording, which every view can read.
//!
//! Each frame becomes a function of two bytes, in a made-up mapping of its file, with its name embedded.

use std::collections::BTreeMap;
use std::fs::File;

use anyhow::Result;
use hashbrown::HashMap;
use profiler_common::MAX_USER_FRAMES;
use profiler_common::step::End;

use crate::analysis::Weight;
use crate::analysis::named::{FrameKind, NamedFrame, NamedProfile};
use crate::cursor::Words;
use crate::locks::{HOLD_EVENT, WAIT_EVENT};
use crate::machine::{KERNEL_NAME, Machine};
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::code::NamedCode;
use crate::perfdata::events::Event;
use crate::perfdata::extension::{Extension, MAX_NAME_BYTES, NamedRange};
use crate::perfdata::features::Features;
use crate::perfdata::file_id::FileId;
use crate::perfdata::framing::Origin;
use crate::perfdata::payload::{OFF_CPU_EVENT, SUMS_MARK, WAKER_EVENT, WALL_EVENT};
use crate::perfdata::record::{KERNEL_PID, Mmap, Record};
use crate::perfdata::sample::{STACK_FIELDS, STORED_FIELDS, Sample, context};
use crate::perfdata::sys::{PERF_COUNT_SW_TASK_CLOCK, PERF_TYPE_RAW, PERF_TYPE_SOFTWARE};
use crate::perfdata::writer::{self, CHUNK_BYTES, Writer};
use crate::record::{Output, VERSION};
use crate::text::{base_name, count, share};

const KERNEL: &str = "kernel";
const JIT: &str = "jit";
const USER: &str = "user";
const ANONYMOUS: &str = "//anon";
/// Has the stamp of an ELF file, so that no path is taken for memory with generated code.
const SOME_FILE: FileId = FileId::Inode { major: 0, minor: 0, inode: 1, generation: 1 << 32 };
const UNKNOWN: &str = "[unknown]";
/// A caller in the kernel is looked up one byte before its address.
const FUNCTION_BYTES: u64 = 2;
const USER_START: u64 = 1 << 32;
const KERNEL_START: u64 = 0xffff_9000_0000_0000;
/// These two keep records under 64 KiB, whatever the server holds.
const MAX_FRAMES: usize = 4 * MAX_USER_FRAMES;
const MAX_TEXT_BYTES: usize = 8 << 10;

/// A function, without what differs between hosts and builds.
pub struct Frame {
    pub kind: String,
    pub file: String,
    pub name: String,
}

pub struct Sum {
    pub event: String,
    pub thread: String,
    pub stack: u64,
    pub weight: Weight,
}

pub struct Summary {
    /// In nanoseconds since 1970.
    pub start: u64,
    pub sums: Vec<Sum>,
    /// By id. Frames are innermost first.
    pub stacks: HashMap<u64, (End, Vec<u64>)>,
    pub frames: HashMap<u64, Frame>,
}

impl Frame {
    pub fn of(profile: &NamedProfile, frame: &NamedFrame) -> Self {
        let path = frame.file.map_or("", |file| &profile.files[file as usize].path);
        let (kind, file) = match frame.kind {
            FrameKind::Kernel => (KERNEL, path),
            // The name of such memory has a pid.
            FrameKind::Jit if path.starts_with("[JIT]") => (JIT, ""),
            _ => (USER, path),
        };
        let name = if frame.name.starts_with("[JIT] tid") { "[JIT]" } else { &frame.name };
        Self { kind: kind.to_owned(), file: file.to_owned(), name: name.to_owned() }
    }
}

impl Summary {
    pub fn into_recording(mut self) -> Result<File> {
        // The first event is the one that views show unless told, and the order makes output repeatable.
        self.sums.sort_unstable_by(|a, b| a.order().cmp(&b.order()));
        let by_event = || self.sums.chunk_by(|a, b| a.event == b.event).enumerate();
        let events: Vec<_> = by_event().map(|(index, sums)| event(index, &sums[0].event)).collect();
        let output = Output::in_memory()?;
        let mut writer = Writer::create(
            output.file()?,
            false,
            Features { version: Some(VERSION.to_owned()), ..Features::default() }.stored(&events),
            None,
        )?;

        let (mut records, origin) = (Vec::new(), Origin { time: self.start, ..Origin::default() });
        let addresses = Addresses::lay_out(&self.frames, &origin, &mut records);
        let (mut chain, mut incomplete, mut all) = (Vec::new(), 0u64, 0u64);
        for (event, sums) in by_event() {
            // The server knows threads only by name, so one with the id 0 takes each name in turn.
            for sums in sums.chunk_by(|a, b| a.thread == b.thread) {
                Record::Comm { pid: 0, tid: 0, name: cut(&sums[0].thread, MAX_TEXT_BYTES), exec: false }
                    .write(&origin, &mut records);
                for Sum { stack, weight, .. } in sums {
                    let (end, frames) = self
                        .stacks
                        .get(stack)
                        .map_or((End::Unchecked, &[][..]), |(end, frames)| (*end, frames));
                    let is_complete = addresses.chain(frames, &mut chain);
                    all = all.saturating_add(weight.samples);
                    incomplete = incomplete.saturating_add(if is_complete { 0 } else { weight.samples });
                    let sample = Sample {
                        in_kernel: chain[0] == context::KERNEL,
                        ip: chain[1],
                        period: weight.period,
                        chain: Some(Words::native(&chain)),
                        end: Some(end),
                        raw: bytemuck::bytes_of(&weight.samples),
                        ..Sample::default()
                    };
                    Record::Sample(sample).write(&Origin { event, ..origin }, &mut records);
                    if records.len() > CHUNK_BYTES {
                        writer::end_round(&mut records);
                        writer.add(&std::mem::take(&mut records)).and_then(|()| writer.flush())?;
                    }
                }
            }
        }
        writer.add(&records).and_then(|()| writer.flush())?;
        writer.finish(&Features::default())?;
        if incomplete > 0 {
            log::warn!(
                "the server lacks the stacks or frames of {} ({}), shown as {UNKNOWN}: their tables must keep rows longer than the samples' does",
                count(incomplete, "sample"),
                share(incomplete, all)
            );
        }
        output.into_file()
    }
}

impl Sum {
    fn order(&self) -> impl Ord {
        (
            is_wait(&self.event),
            self.event == WAKER_EVENT || self.event == HOLD_EVENT,
            &self.event,
            &self.thread,
            self.stack,
        )
    }
}

fn is_wait(event: &str) -> bool {
    [OFF_CPU_EVENT, WAKER_EVENT, WAIT_EVENT, HOLD_EVENT].contains(&event)
}

fn event(index: usize, name: &str) -> Event {
    let is_time =
        is_wait(name) || ["cpu-clock", "task-clock", WALL_EVENT].iter().any(|clock| name.starts_with(clock));
    let attr = Attr {
        kind: if is_time { PERF_TYPE_SOFTWARE } else { PERF_TYPE_RAW },
        config: PERF_COUNT_SW_TASK_CLOCK.into(),
        config1: SUMS_MARK,
        sample_period: 1,
        sample_type: STORED_FIELDS | STACK_FIELDS,
        flags: flag::SAMPLE_ID_ALL,
        ..Attr::default()
    };
    Event { attr, name: name.to_owned(), ids: vec![Origin { event: index, ..Origin::default() }.id()] }
}

fn cut(text: &str, max_bytes: usize) -> &[u8] {
    &text.as_bytes()[..text.floor_char_boundary(max_bytes)]
}

/// Where each frame lies.
struct Addresses {
    by_id: HashMap<u64, u64>,
    /// For what the server lacks.
    unknown: u64,
}

impl Addresses {
    /// Appends the mappings and their names.
    fn lay_out(frames: &HashMap<u64, Frame>, origin: &Origin, records: &mut Vec<u8>) -> Self {
        let mut files = BTreeMap::<(bool, &str), Vec<(&str, Option<u64>)>>::new();
        files.insert((false, UNKNOWN), vec![(UNKNOWN, None)]);
        for (&id, Frame { kind, file, name }) in frames {
            let path = match (kind.as_str(), file.as_str()) {
                (JIT, "") => ANONYMOUS,
                (KERNEL, "") => KERNEL_NAME,
                (_, "") => UNKNOWN,
                (_, path) => path,
            };
            files.entry((kind == KERNEL, path)).or_default().push((name, Some(id)));
        }

        let (mut addresses, mut machine) = (Self { by_id: HashMap::new(), unknown: 0 }, Machine::default());
        let mut next = [USER_START, KERNEL_START];
        for ((in_kernel, path), mut functions) in files {
            functions.sort_unstable();
            let (start, length) = (next[usize::from(in_kernel)], FUNCTION_BYTES * functions.len() as u64);
            next[usize::from(in_kernel)] += length;
            let short_name = base_name(path);
            let is_generated = path == ANONYMOUS;
            let file = if path.starts_with('/') && !is_generated { SOME_FILE } else { FileId::Unknown };
            let path = cut(path, MAX_TEXT_BYTES);
            let pid = if in_kernel { KERNEL_PID } else { origin.pid };
            // A BPF program is one function, and has its name.
            let record = match in_kernel && !path.starts_with(b"[") {
                true => Record::Ksymbol { start, length: length as u32, name: path, removed: false },
                false => Record::Mmap(Mmap { pid, file, ..Mmap::in_kernel(path, start, length) }),
            };
            machine.apply(origin.time, &record);
            record.write(origin, records);
            let space = if in_kernel { Some(&machine.kernel) } else { machine.space(pid) };
            let first =
                space.and_then(|space| space.find(start)).map_or(0, |mapping| mapping.offset_of(start));

            let mut names = Vec::new();
            for (place, (name, id)) in (0..).step_by(FUNCTION_BYTES as usize).zip(functions) {
                match id {
                    Some(id) => _ = addresses.by_id.insert(id, start + place + 1),
                    None => addresses.unknown = start + place + 1,
                }
                // A function without a symbol is named by its file and its address.
                let name =
                    name.strip_prefix(short_name).filter(|rest| rest.starts_with("+0x")).unwrap_or(name);
                names.push(NamedRange {
                    start: first + place,
                    size: FUNCTION_BYTES,
                    name: cut(name, MAX_NAME_BYTES).into(),
                });
            }
            if is_generated {
                for NamedRange { start, size, name } in &names {
                    let (time, start, end) = (origin.time, *start, start + size);
                    let code = NamedCode { time, pid, start, end, entry: start, name, lines: &[] };
                    Record::Extension(Extension::Code(code)).write(origin, records);
                }
            } else {
                Record::Extension(Extension::Names { path, file, functions: names }).write(origin, records);
            }
        }
        addresses
    }

    /// Makes `chain` that of these frames, and says whether all of them were known.
    fn chain(&self, frames: &[u64], chain: &mut Vec<u64>) -> bool {
        chain.clear();
        let (mut current, mut is_complete) = (0, !frames.is_empty());
        for frame in frames.iter().take(MAX_FRAMES) {
            let address = self.by_id.get(frame).copied();
            is_complete &= address.is_some();
            let address = address.unwrap_or(self.unknown);
            let marker = if address >= KERNEL_START { context::KERNEL } else { context::USER };
            chain.extend((std::mem::replace(&mut current, marker) != marker).then_some(marker));
            chain.push(address);
        }
        if chain.is_empty() {
            chain.extend([context::USER, self.unknown]);
        }
        is_complete
    }
}
