//! prof's own records, kept in a record type that perf skips. docs/format.md describes them.

use std::borrow::Cow;

use super::code::NamedCode;
use super::file_id::FileId;
use super::framing::{kind, put_record};
use crate::cursor::{Cursor, Put};

pub(super) const MAGIC: &[u8] = b"prof";
const VERSION: u16 = 1;
const NAMES: u16 = 1;
const LOST_SIDE_BAND: u16 = 2;
const LOCK: u16 = 3;
const CGROUP: u16 = 4;
const FORMATS: u16 = 5;
const PYTHON_FUNCTION: u16 = 6;
const CODE: u16 = 8;
const BEGINNING: u16 = 11;
const LABELS: u16 = 12;

/// Longer names are not embedded. With this limit, a record stays under 64 KiB.
pub const MAX_NAME_BYTES: usize = 32 << 10;
const FULL_RECORD_BYTES: usize = 24 << 10;

/// A range of a file's offsets, or of the kernel's addresses, and its name as the file has it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NamedRange<'a> {
    pub start: u64,
    pub size: u64,
    /// For a function that is known only from the unwind tables, `+0x` and its ELF address.
    pub name: Cow<'a, [u8]>,
}

impl NamedRange<'_> {
    pub fn unnamed(start: u64, size: u64) -> Self {
        Self { start, size, name: format!("+{start:#x}").into_bytes().into() }
    }

    pub fn has_name(&self) -> bool {
        !self.name.starts_with(b"+0x")
    }

    pub fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.size
    }

    /// `name` or `name+0x10`, demangled by `show`.
    pub fn label(&self, address: u64, show: impl Fn(&[u8]) -> Box<str>) -> String {
        let name = show(&self.name);
        if address == self.start { name.into() } else { format!("{name}+{:#x}", address - self.start) }
    }

    pub fn into_owned(self) -> NamedRange<'static> {
        NamedRange { name: self.name.into_owned().into(), ..self }
    }
}

/// Names and values. Together they must fit a record.
pub type LabelList<'a> = Vec<(&'a [u8], &'a [u8])>;

#[derive(Clone, Debug, PartialEq)]
pub enum Extension<'a> {
    /// The functions of a file that the samples after this record need, in order of address.
    Names {
        path: &'a [u8],
        file: FileId,
        functions: Vec<NamedRange<'a>>,
    },
    /// How many records about mappings and threads a ring had no room for.
    LostSideBand(u64),
    /// What the samples that have this number waited for. `pid` is the kernel's for its locks, and zero
    /// for one that belongs to no single process.
    Lock {
        number: u32,
        pid: u32,
        address: u64,
        kind: &'a [u8],
        name: &'a [u8],
    },
    Cgroup {
        id: u64,
        name: &'a [u8],
    },
    /// A piece of the section with the formats, for a file that never gets its sections.
    Formats(&'a [u8]),
    /// What the Python frames with this number are in, from here on.
    PythonFunction {
        number: u32,
        file: &'a [u8],
        name: &'a [u8],
    },
    Code(NamedCode<'a>),
    /// Starts an agent's recording. Nothing that earlier ones said of processes holds from here on.
    Beginning {
        /// What to add to a record's time, wrapping, for nanoseconds since 1970.
        clock_offset: u64,
        /// Those of all its samples.
        labels: LabelList<'a>,
    },
    /// The further labels of a process's samples, from this time on.
    Labels {
        time: u64,
        pid: u32,
        labels: LabelList<'a>,
    },
    /// From a later version of prof.
    Unknown,
}

impl<'a> Extension<'a> {
    pub(super) fn is_ours(body: Cursor) -> bool {
        body.rest.starts_with(MAGIC)
    }

    /// Most have no time, and are read ahead of the samples around them.
    pub(super) fn time_of(mut body: Cursor) -> Option<u64> {
        let is_timed = body.bytes(MAGIC.len())? == MAGIC
            && matches!((body.u16()?, body.u16()?), (VERSION, CODE | LABELS));
        body.u64().filter(|_| is_timed)
    }

    pub(super) fn parse(mut body: Cursor<'a>) -> Option<Self> {
        body.bytes(MAGIC.len())?;
        Some(match (body.u16()?, body.u16()?) {
            (VERSION, NAMES) => {
                let (count, is_build_id) = (body.u32()?, body.u32()? != 0);
                let (file, path) = (FileId::parse(&mut body, is_build_id)?, body.counted_string()?);
                let mut start = 0u64;
                let mut function = || {
                    start = start.checked_add(body.varint()?)?;
                    let (size, length) = (body.varint()?, body.varint()?);
                    Some(NamedRange { start, size, name: body.bytes(usize::try_from(length).ok()?)?.into() })
                };
                Self::Names { path, file, functions: (0..count).map(|_| function()).collect::<Option<_>>()? }
            }
            (VERSION, LOST_SIDE_BAND) => Self::LostSideBand(body.u64()?),
            (VERSION, LOCK) => Self::Lock {
                number: body.u32()?,
                pid: body.u32()?,
                address: body.u64()?,
                kind: body.counted_string()?,
                name: body.counted_string()?,
            },
            (VERSION, CGROUP) => Self::Cgroup { id: body.u64()?, name: body.padded_string() },
            (VERSION, FORMATS) => {
                Self::Formats(body.u64().and_then(|size| body.bytes(usize::try_from(size).ok()?))?)
            }
            (VERSION, PYTHON_FUNCTION) => Self::PythonFunction {
                number: body.u64()? as u32,
                file: body.counted_string()?,
                name: body.counted_string()?,
            },
            (VERSION, CODE) => Self::Code(NamedCode::parse(body)?),
            (VERSION, BEGINNING) => {
                Self::Beginning { clock_offset: body.u64()?, labels: parse_labels(body)? }
            }
            (VERSION, LABELS) => {
                Self::Labels { time: body.u64()?, pid: body.u64()? as u32, labels: parse_labels(body)? }
            }
            _ => Self::Unknown,
        })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Names { path, file, functions } => {
                let mut functions = functions.iter().filter(|f| f.name.len() <= MAX_NAME_BYTES).peekable();
                while functions.peek().is_some() {
                    let (mut list, mut count, mut previous) = (Vec::new(), 0u32, 0);
                    while let Some(function) = functions.next_if(|_| list.len() < FULL_RECORD_BYTES) {
                        list.put_varint(function.start - previous).put_varint(function.size);
                        list.put_varint(function.name.len() as u64).extend_from_slice(&function.name);
                        (count, previous) = (count + 1, function.start);
                    }
                    list.resize(list.len().next_multiple_of(8) + 4, 0);
                    put_extension(out, NAMES, |out| {
                        file.write(out.put([count, file.build_id().is_some().into()]));
                        out.put_counted_string(path).extend_from_slice(&list);
                    });
                }
            }
            Self::LostSideBand(count) => put_extension(out, LOST_SIDE_BAND, |out| _ = out.put(*count)),
            Self::Lock { number, pid, address, kind, name } => put_extension(out, LOCK, |out| {
                out.put([*number, *pid])
                    .put(*address)
                    .put_counted_string(kind)
                    .put_counted_string(&name[..name.len().min(MAX_NAME_BYTES)]);
            }),
            Self::Cgroup { id, name } => put_extension(out, CGROUP, |out| {
                _ = out.put(*id).put_padded_string(&name[..name.len().min(MAX_NAME_BYTES)])
            }),
            Self::Formats(section) => section.chunks(FULL_RECORD_BYTES).for_each(|piece| {
                put_extension(out, FORMATS, |out| _ = out.put(piece.len() as u64).put_padded_string(piece))
            }),
            Self::PythonFunction { number, file, name } => put_extension(out, PYTHON_FUNCTION, |out| {
                _ = out.put(u64::from(*number)).put_counted_string(file).put_counted_string(name)
            }),
            Self::Code(code) => put_extension(out, CODE, |out| code.write(out)),
            Self::Beginning { clock_offset, labels } => {
                put_extension(out, BEGINNING, |out| put_labels(out.put(*clock_offset), labels))
            }
            Self::Labels { time, pid, labels } => {
                put_extension(out, LABELS, |out| put_labels(out.put([*time, (*pid).into()]), labels))
            }
            Self::Unknown => {}
        }
    }
}

fn parse_labels(mut body: Cursor<'_>) -> Option<LabelList<'_>> {
    (0..body.u64()?).map(|_| Some((body.counted_string()?, body.counted_string()?))).collect()
}

fn put_labels(out: &mut Vec<u8>, labels: &LabelList) {
    out.put(labels.len() as u64);
    labels.iter().for_each(|(name, value)| _ = out.put_counted_string(name).put_counted_string(value));
}

fn put_extension(out: &mut Vec<u8>, extension: u16, fill: impl FnOnce(&mut Vec<u8>)) {
    put_record(out, kind::EVENT_TYPE, 0, |out| {
        out.extend_from_slice(MAGIC);
        fill(out.put([VERSION, extension]));
    });
}
