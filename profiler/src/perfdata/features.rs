//! The feature sections of a file: where, when and how it was recorded.

use std::collections::BTreeMap;

use super::attr::Attr;
use super::events::Event;
use super::framing::{HEADER_BYTES, Header};
use super::record::BuildIdEntry;
use super::sys::PERF_TYPE_TRACEPOINT;
use super::tracing_data;
use crate::cursor::{Cursor, Put};
use crate::text::printable;
use crate::tracepoint::Format;

pub const TRACING_DATA: u64 = 1;
pub const BUILD_ID: u64 = 2;
const HOSTNAME: u64 = 3;
const OS_RELEASE: u64 = 4;
const VERSION: u64 = 5;
const ARCH: u64 = 6;
const NR_CPUS: u64 = 7;
const CPU_DESC: u64 = 8;
const TOTAL_MEM: u64 = 10;
const CMDLINE: u64 = 11;
const CPU_ID: u64 = 9;
pub const EVENT_DESC: u64 = 12;
const GROUP_DESC: u64 = 17;
pub const AUXTRACE: u64 = 18;
pub const SAMPLE_TIME: u64 = 21;
pub const DIR_FORMAT: u64 = 24;
pub const COMPRESSED: u64 = 27;

const ZSTD: u32 = 1;
/// What readers are told that one compressed record unpacks to at most.
const UNPACKED_LIMIT: u32 = 512 << 10;

/// Strings are safe to print.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Features {
    pub hostname: Option<String>,
    pub os_release: Option<String>,
    pub version: Option<String>,
    pub arch: Option<String>,
    pub cpu_description: Option<String>,
    /// Available and online.
    pub cpus: Option<[u32; 2]>,
    pub memory_kib: Option<u64>,
    pub command_line: Vec<String>,
    /// The name of each event, in order.
    pub event_names: Vec<String>,
    /// The events of each group.
    pub groups: Vec<std::ops::Range<usize>>,
    pub cpu_id: Option<String>,
    pub build_ids: Vec<BuildIdEntry>,
    /// Of the first and the last sample.
    pub sample_times: Option<[u64; 2]>,
    pub zstd_level: Option<i32>,
    /// Of the tracepoints and probes.
    pub formats: Vec<Format>,
}

impl Features {
    /// Takes in one section. `None` means that it is damaged.
    pub fn parse(&mut self, feature: u64, mut body: Cursor) -> Option<()> {
        let string = |body: &mut Cursor| Some(printable(body.counted_string()?).into_owned());
        match feature {
            TRACING_DATA => self.formats = tracing_data::parse(body.rest)?,
            BUILD_ID => {
                // In a pipe, a section is padded.
                while body.rest.len() >= HEADER_BYTES {
                    let header = Header::parse(body.rest, body.swapped)?;
                    let rest = body.bytes(header.size)?.get(HEADER_BYTES..)?;
                    self.build_ids.extend(BuildIdEntry::parse(header, Cursor { rest, ..body })?);
                }
            }
            HOSTNAME => self.hostname = Some(string(&mut body)?),
            OS_RELEASE => self.os_release = Some(string(&mut body)?),
            VERSION => self.version = Some(string(&mut body)?),
            ARCH => self.arch = Some(string(&mut body)?),
            CPU_DESC => self.cpu_description = Some(string(&mut body)?),
            NR_CPUS => self.cpus = Some([body.u32()?, body.u32()?]),
            TOTAL_MEM => self.memory_kib = Some(body.u64()?),
            CMDLINE => {
                self.command_line = (0..body.u32()?).map(|_| string(&mut body)).collect::<Option<_>>()?
            }
            EVENT_DESC => {
                let (count, attr_bytes) = (body.u32()?, body.u32()?);
                let mut name = || {
                    body.bytes(attr_bytes as usize)?;
                    let (ids, name) = (body.u32()?, string(&mut body)?);
                    body.words(ids.into()).map(|_| name)
                };
                self.event_names = (0..count).map(|_| name()).collect::<Option<_>>()?;
            }
            CPU_ID => self.cpu_id = Some(string(&mut body)?),
            GROUP_DESC => {
                let count = body.u32()?;
                let mut group = || {
                    string(&mut body)
                        .and_then(|_| body.u32())
                        .and_then(|first| Some(first as usize..first as usize + body.u32()? as usize))
                };
                self.groups = (0..count).map(|_| group()).collect::<Option<_>>()?;
            }
            SAMPLE_TIME => {
                self.sample_times = Some([body.u64()?, body.u64()?]).filter(|&times| times != [0, 0])
            }
            COMPRESSED => {
                let _version_and_method = body.u64()?;
                self.zstd_level = Some(body.u32()?.cast_signed());
            }
            _ => {}
        }
        Some(())
    }

    pub fn format_of(&self, attr: &Attr) -> Option<&Format> {
        self.formats.iter().find(|format| attr.kind == PERF_TYPE_TRACEPOINT && format.id == attr.config)
    }

    /// How a recording of these events is to describe itself.
    pub fn stored(&self, events: &[Event]) -> Stored {
        let mut sections = self.sections();
        sections.insert(EVENT_DESC, describe_events(events));
        Stored {
            may_stay_unfinished: true,
            attrs: events.iter().map(|event| (event.attr.stored_bytes(), event.ids.clone())).collect(),
            sections,
            prologue: Vec::new(),
        }
    }

    /// The sections that have a value.
    pub(super) fn sections(&self) -> BTreeMap<u64, Vec<u8>> {
        let mut sections = BTreeMap::new();
        let mut add = |feature, fill: &dyn Fn(&mut Vec<u8>)| {
            let mut bytes = Vec::new();
            fill(&mut bytes);
            if !bytes.is_empty() {
                sections.insert(feature, bytes);
            }
        };
        add(TRACING_DATA, &|out| {
            if !self.formats.is_empty() {
                out.extend(tracing_data::write(&self.formats));
            }
        });
        add(BUILD_ID, &|out| self.build_ids.iter().for_each(|entry| entry.write(out)));
        let strings = [
            (HOSTNAME, &self.hostname),
            (OS_RELEASE, &self.os_release),
            (VERSION, &self.version),
            (ARCH, &self.arch),
            (CPU_DESC, &self.cpu_description),
        ];
        for (feature, text) in strings {
            add(feature, &|out| _ = text.as_ref().map(|text| out.put_counted_string(text.as_bytes())));
        }
        add(NR_CPUS, &|out| _ = self.cpus.map(|cpus| out.put(cpus)));
        add(TOTAL_MEM, &|out| _ = self.memory_kib.map(|kib| out.put(kib)));
        add(CMDLINE, &|out| {
            out.extend(
                (!self.command_line.is_empty())
                    .then_some((self.command_line.len() as u32).to_ne_bytes())
                    .into_iter()
                    .flatten(),
            );
            self.command_line.iter().for_each(|word| _ = out.put_counted_string(word.as_bytes()));
        });
        add(SAMPLE_TIME, &|out| _ = self.sample_times.map(|times| out.put(times)));
        sections
    }
}

pub fn describe_events(events: &[Event]) -> Vec<u8> {
    let mut out = Vec::new();
    out.put([events.len() as u32, Attr::STORED_BYTES as u32]);
    for event in events {
        out.extend(event.attr.stored_bytes());
        out.put(event.ids.len() as u32).put_counted_string(event.name.as_bytes());
        out.extend_from_slice(bytemuck::cast_slice(&event.ids));
    }
    out
}

pub(super) fn describe_compression(level: i32, ratio: u32) -> Vec<u8> {
    bytemuck::bytes_of(&[0, ZSTD, level.cast_unsigned(), ratio, UNPACKED_LIMIT]).to_vec()
}

/// The same as it is stored, for a copy that is to lose nothing.
#[derive(Clone, Default)]
pub struct Stored {
    /// Each event's attribute, and its ids.
    pub attrs: Vec<(Vec<u8>, Vec<u64>)>,
    /// By feature.
    pub sections: BTreeMap<u64, Vec<u8>>,
    /// The records at the start that describe the session, such as its maps of threads and CPUs.
    pub prologue: Vec<u8>,
    /// Whether a file may be left without its sections, and so needs them as records too.
    pub may_stay_unfinished: bool,
}
