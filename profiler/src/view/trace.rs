//! `trace`: each hit and system call as it happens, as a line of text in perf's layout or of JSON.

use std::io::{self, Write};

use hashbrown::HashMap;
use serde_json::{Map, json};

use super::calls::Summary;
use super::syscall::{Call, Decoder};
use crate::analysis::{Hit, StackId, StackList};
use crate::machine::Machine;
use crate::perfdata::record::Record;
use crate::perfdata::sys::PERF_SAMPLE_CALLCHAIN;
use crate::replay::{Item, Replay};
use crate::symbols::Naming;
use crate::text::json_text;
use crate::tracepoint::syscalls::{self, ENTRY_EVENT, EXIT_EVENT, Signatures};
use crate::tracepoint::{DURATION_FIELD, Format, IP_FIELD, Value};

/// Where a call's result stands, counted from its name.
const RESULT_COLUMN: usize = 70;

#[derive(Default)]
pub struct Trace {
    pub json: bool,
    pub shows_lines: bool,
    pub shows_summary: bool,
    pub shows_latency: bool,
    pub only_failures: bool,
    /// In nanoseconds.
    pub min_duration: Option<u64>,
    /// Whether the kernel may have kept an entry and dropped its exit.
    pub is_filtered: bool,
    pub max_events: Option<u64>,
    pub absolute_time: bool,
}

struct EventKind {
    name: String,
    format: Option<Format>,
    has_stack: bool,
}

/// A system call that has begun.
struct Pending {
    hit: Hit,
    raw: Vec<u8>,
}

struct Printer<'a> {
    trace: &'a Trace,
    events: Vec<EventKind>,
    syscalls: Option<Decoder>,
    /// By thread.
    pending: HashMap<u32, Pending>,
    /// The thread whose pending call is the last event, and has not been shown.
    unshown: Option<u32>,
    first_time: Option<u64>,
    shown: u64,
    text: Vec<u8>,
    /// The places in `text` for stacks, which have names only after each batch.
    stacks: Vec<(usize, StackId)>,
    summary: Summary,
}

impl Trace {
    /// Returns at the end of the stream, or once it has shown enough.
    pub fn write(&self, replay: &mut Replay, signatures: Signatures, out: &mut dyn Write) -> io::Result<()> {
        let metadata = &replay.metadata;
        let events = metadata.events.iter().map(|event| EventKind {
            name: event.name.clone(),
            format: metadata.features.format_of(&event.attr).cloned(),
            has_stack: event.attr.samples(PERF_SAMPLE_CALLCHAIN),
        });
        let events: Vec<_> = events.collect();
        let format = |name| events.iter().find(|event| event.name == name)?.format.clone();
        let mut printer = Printer {
            trace: self,
            syscalls: format(ENTRY_EVENT)
                .zip(format(EXIT_EVENT))
                .map(|(entry, exit)| Decoder::new(signatures, entry, exit)),
            events,
            pending: HashMap::new(),
            unshown: None,
            first_time: None,
            shown: 0,
            text: Vec::new(),
            stacks: Vec::new(),
            summary: Summary::default(),
        };
        while !printer.has_shown_enough()
            && replay.advance_with_records(|item, record, machine| printer.take(item, record, machine))
        {
            printer.flush(replay, out)?;
        }
        printer.show_unshown(&replay.machine);
        printer.flush(replay, out)?;
        if self.shows_summary {
            printer.summary.write_syscalls(self.json, out)?;
        }
        if self.shows_latency {
            printer.summary.write_latencies(
                printer.events.iter().map(|event| event.name.as_str()),
                self.json,
                out,
            )?;
        }
        out.flush()
    }
}

impl Printer<'_> {
    fn has_shown_enough(&self) -> bool {
        self.trace.max_events.is_some_and(|most| self.shown >= most)
    }

    fn take(&mut self, item: Option<Item>, record: &Record, machine: &mut Machine) {
        match (item, record) {
            _ if self.has_shown_enough() => {}
            (Some(Item::Sample(hit)), Record::Sample(sample)) => {
                self.first_time.get_or_insert(hit.origin.time);
                match self.events[hit.origin.event].name.as_str() {
                    ENTRY_EVENT if self.syscalls.is_some() => self.enter(hit, sample.raw, machine),
                    EXIT_EVENT if self.syscalls.is_some() => self.leave(hit, sample.raw, machine),
                    _ => self.show_hit(&hit, sample.raw, machine),
                }
            }
            // A call that was under way may have lost its end, and would take that of a later one.
            (Some(Item::Lost { origin, count }), _) => {
                self.show_unshown(machine);
                self.pending.clear();
                let line = if self.trace.json {
                    json!({ "time_ns": origin.time, "lost": count }).to_string()
                } else {
                    format!("LOST {count} events!")
                };
                self.text.extend(line.bytes().chain([b'\n']).filter(|_| self.trace.shows_lines));
            }
            (_, Record::Exit(task)) if self.unshown != Some(task.tid) => _ = self.pending.remove(&task.tid),
            _ => {}
        }
    }

    fn shows_entries(&self) -> bool {
        let trace = self.trace;
        trace.shows_lines && !trace.only_failures && trace.min_duration.is_none() && !trace.is_filtered
    }

    fn enter(&mut self, hit: Hit, raw: &[u8], machine: &Machine) {
        self.show_unshown(machine);
        let Some(call) = self.syscalls.as_ref().and_then(|decoder| decoder.call(Some(raw), None)) else {
            return;
        };
        if !matches!(call.signature.name.as_str(), "exit" | "exit_group") {
            let pending =
                self.pending.entry(hit.origin.tid).or_insert_with(|| Pending { hit, raw: Vec::new() });
            pending.hit = hit;
            raw.clone_into(&mut pending.raw);
            self.unshown = (self.shows_entries() && !self.trace.json).then_some(hit.origin.tid);
        } else if self.shows_entries() {
            self.show_call(&hit, &call, None, "", machine);
            self.shown += 1;
        }
    }

    /// Shows that a call is under way, before what happens meanwhile.
    fn show_unshown(&mut self, machine: &Machine) {
        let Some(Pending { hit, raw }) = self.unshown.take().and_then(|tid| self.pending.get(&tid)) else {
            return;
        };
        let (hit, call) = (*hit, self.syscalls.as_ref().and_then(|decoder| decoder.call(Some(raw), None)));
        call.iter().for_each(|call| self.show_call(&hit, call, None, "...", machine));
    }

    fn leave(&mut self, hit: Hit, raw: &[u8], machine: &Machine) {
        let is_uninterrupted = self.unshown.take_if(|tid| *tid == hit.origin.tid).is_some();
        let pending = self.pending.remove(&hit.origin.tid);
        let Some(call) = self
            .syscalls
            .as_ref()
            .and_then(|decoder| decoder.call(pending.as_ref().map(|pending| &pending.raw[..]), Some(raw)))
        else {
            return;
        };
        let entry = pending.filter(|_| call.has_entry).map(|pending| pending.hit);
        let duration = entry.map(|entry| hit.origin.time.saturating_sub(entry.origin.time));
        let has_failed = call.result.and_then(syscalls::error_of).is_some();
        if (self.trace.only_failures && !has_failed)
            || duration < self.trace.min_duration
            || (self.trace.is_filtered && entry.is_none())
        {
            return;
        }
        if let Some(duration) = duration.filter(|_| self.trace.shows_summary) {
            self.summary.add_syscall(&hit, machine, &call.signature, duration, has_failed);
        }
        self.shown += 1;
        if self.trace.shows_lines {
            self.show_unshown(machine);
            // A call's first line has the time of its entry.
            let is_continued = self.shows_entries() && !self.trace.json && !is_uninterrupted;
            let start = entry.filter(|_| !is_continued).unwrap_or(hit);
            self.show_call(
                &Hit { stack: hit.stack, ..start },
                &call,
                duration,
                if is_continued { " ... [continued]: " } else { "" },
                machine,
            );
            self.add_stack(&hit);
        }
    }

    /// `mark` stands for the half that is on another line.
    fn show_call(&mut self, hit: &Hit, call: &Call, duration: Option<u64>, mark: &str, machine: &Machine) {
        let error = call.result.and_then(syscalls::error_of);
        if self.trace.json {
            let arguments: Map<_, _> =
                call.arguments().map(|(name, value, _)| (name.to_owned(), value.to_json())).collect();
            let error = error.map(|(name, _)| name);
            return self.add_json(hit, machine, json!({ "syscall": call.signature.name, "args": arguments, "ret": call.result, "error": error, "duration_ns": duration }));
        }
        self.start_line(hit, duration, machine);
        let arguments = call
            .arguments()
            .map(|(name, value, named)| format!("{name}: {}", named.unwrap_or_else(|| value.to_string())));
        let start = if call.result.is_some() { mark } else { "" };
        let text = format!("{start}{}({})", call.signature.name, arguments.collect::<Vec<_>>().join(", "));
        let result = match (call.result, error) {
            (None, _) if !mark.is_empty() => mark.to_owned(),
            (None, _) => "= ?".to_owned(),
            (_, Some((name, description))) => format!("= -1 {name} ({description})"),
            (Some(address), _) if call.signature.returns_address() => format!("= {address:#x}"),
            (Some(number), _) => format!("= {number}"),
        };
        self.text.extend(format!("{text:<0$} {result}\n", RESULT_COLUMN - 1).bytes());
    }

    fn show_hit(&mut self, hit: &Hit, raw: &[u8], machine: &Machine) {
        let format = self.events[hit.origin.event].format.as_ref();
        let duration = format.and_then(|format| format.field(DURATION_FIELD)?.number(raw, format.swapped));
        if duration.is_some() && duration < self.trace.min_duration {
            return;
        }
        duration.iter().for_each(|&duration| self.summary.add_latency(hit.origin.event, duration));
        self.shown += 1;
        if !self.trace.shows_lines {
            return;
        }
        self.show_unshown(machine);
        if !self.trace.json {
            self.start_line(hit, duration, machine);
        }
        let EventKind { name, format, .. } = &self.events[hit.origin.event];
        let values =
            format.iter().flat_map(|format| format.values(raw)).filter(|(name, _)| *name != DURATION_FIELD);
        if self.trace.json {
            let fields: Map<_, _> = values.map(|(name, value)| (name.to_owned(), value.to_json())).collect();
            let mut own = json!({ "event": name, "fields": fields });
            duration.iter().for_each(|&duration| own["duration_ns"] = duration.into());
            self.add_json(hit, machine, own);
        } else {
            self.text.extend_from_slice(name.as_bytes());
            self.text.push(b'(');
            for (index, (name, value)) in values.enumerate() {
                // As in perf, this address is in decimal.
                let value = if let (IP_FIELD, Value::Hex(address)) = (name, &value) {
                    Value::Unsigned(*address)
                } else {
                    value
                };
                let _ = write!(self.text, "{}{name}: {value}", if index == 0 { "" } else { ", " });
            }
            self.text.extend_from_slice(b")\n");
        }
        self.add_stack(hit);
    }

    fn start_line(&mut self, hit: &Hit, duration: Option<u64>, machine: &Machine) {
        let since = hit
            .origin
            .time
            .saturating_sub(self.first_time.filter(|_| !self.trace.absolute_time).unwrap_or(0))
            / 1000;
        // Writing to a vector cannot fail.
        let _ = write!(self.text, "{:6}.{:03} ", since / 1000, since % 1000);
        let _ = match duration.map(|duration| (duration + 500) / 1000) {
            Some(micros) => write!(self.text, "({:2}.{:03} ms): ", micros / 1000, micros % 1000),
            None if self.syscalls.is_some() => write!(self.text, "(         ): "),
            None => Ok(()),
        };
        let _ = write!(self.text, "{}/{} ", machine.comm_name(hit.comm), hit.origin.tid.cast_signed());
    }

    fn add_json(&mut self, hit: &Hit, machine: &Machine, own: serde_json::Value) {
        let origin = hit.origin;
        let comm = json_text(&machine.comm_name(hit.comm).into());
        let cpu = origin.cpu.map_or("null".to_owned(), |cpu| cpu.to_string());
        let _ = writeln!(
            self.text,
            "{{\"time_ns\":{},\"comm\":{comm},\"pid\":{},\"tid\":{},\"cpu\":{cpu},{}",
            origin.time,
            origin.pid,
            origin.tid,
            &json_text(&own)[1..]
        );
    }

    /// After the last line or, in JSON, inside it.
    fn add_stack(&mut self, hit: &Hit) {
        if self.events[hit.origin.event].has_stack {
            self.stacks.push((self.text.len() - if self.trace.json { "}\n".len() } else { 0 }, hit.stack));
        }
    }

    fn flush(&mut self, replay: &mut Replay, out: &mut dyn Write) -> io::Result<()> {
        let list = if self.stacks.is_empty() { replay.stacks.take_list() } else { replay.take_stacks() };
        let (mut texts, mut start) = (HashMap::new(), 0);
        for (place, stack) in self.stacks.drain(..) {
            out.write_all(&self.text[std::mem::replace(&mut start, place)..place])?;
            out.write_all(
                texts
                    .entry(stack)
                    .or_insert_with(|| stack_text(replay, &list, stack, self.trace.json))
                    .as_bytes(),
            )?;
        }
        out.write_all(&self.text[start..])?;
        self.text.clear();
        out.flush()
    }
}

fn stack_text(replay: &Replay, list: &StackList, stack: StackId, is_json: bool) -> String {
    let names = &replay.symbolizer.names;
    let functions = list
        .get(stack)
        .iter()
        .flat_map(|&site| names.frames(site))
        .map(|frame| names.function(frame.function));
    let frames = functions.map(|function| {
        let file = function.image.map_or("[unknown]", |image| &replay.machine.images[image].name);
        (&*function.name, file, function.naming == Naming::Inlined)
    });
    if is_json {
        let frames = frames
            .map(|(name, file, is_inlined)| json!({ "function": name, "file": file, "inlined": is_inlined }));
        return format!(",\"stack\":{},\"cut\":{}", json_text(&frames.collect()), list.end(stack).is_cut());
    }
    frames
        .map(|(name, file, is_inlined)| {
            format!("{:39}{name} ({})\n", "", if is_inlined { "inlined" } else { file })
        })
        .collect()
}
