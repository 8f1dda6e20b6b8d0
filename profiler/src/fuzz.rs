//! The ways into our parsers for the fuzzer in fuzz/. Each may refuse its input, but must come back.

use std::io::{Seek, Write, sink};

use crate::perfdata::record::Record;
use crate::replay::{Input, Options, Replay};
use crate::tracepoint::Format;
use crate::view::{header, records};

/// Gives the number of samples that could be read.
pub fn recording(bytes: &[u8]) -> usize {
    let mut file = tempfile::tempfile().expect("TMPDIR has room");
    file.write_all(bytes).and_then(|()| file.rewind()).expect("TMPDIR has room");
    let Ok(mut replay) = Replay::start(Input { file, name: String::new() }, Options::default()) else {
        return 0;
    };
    let mut samples = 0;
    let shown = header::write_header(&replay.metadata, &mut sink()).and_then(|()| {
        records::for_each(&mut replay, |step| {
            if let Record::Sample(sample) = step.record {
                let format = step.metadata.features.format_of(&step.metadata.events[step.origin.event].attr);
                format.inspect(|format| show(format, sample.raw));
                samples += 1;
            }
            sink().write_all(records::describe(&step).as_bytes())
        })
    });
    shown.map_or(0, |()| samples)
}

/// The text of a tracepoint's format, a zero, and a hit of it.
pub fn tracepoint(bytes: &[u8]) {
    let mut parts = bytes.splitn(2, |&byte| byte == 0);
    if let Some(format) = parts.next().and_then(|text| Format::parse("", text, false)) {
        show(&format, parts.next().unwrap_or_default());
    }
}

fn show(format: &Format, raw: &[u8]) {
    format.print(raw, &|_| None, &mut Vec::new());
    format.values(raw).for_each(|(_, value)| drop(value.to_json()));
}
