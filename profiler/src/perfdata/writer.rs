//! Writes a perf.data file that is readable at every moment, whatever becomes of the writer, or a pipe.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use zstd::stream::raw::{Encoder, InBuffer, Operation, OutBuffer};

use super::extension::Extension;
use super::features::{self, Features, Stored};
use super::framing::{HEADER_BYTES, kind, put_record};
use super::reader::Reader;
use super::{FILE_HEADER_BYTES, MAGIC, PIPE_HEADER_BYTES};
use crate::cursor::{Cursor, Put};

/// So much input fits one compressed record even if it does not shrink.
pub const CHUNK_BYTES: usize = 60 << 10;
const MAX_BODY_BYTES: usize = u16::MAX as usize - HEADER_BYTES;

pub struct Writer {
    file: Option<File>,
    /// Whether it has the layout of a pipe, which is never gone back to.
    pub is_pipe: bool,
    stored: Stored,
    zstd_level: Option<i32>,
    encoder: Option<Encoder<'static>>,
    /// What is to be written next, as the file holds it.
    packed: Vec<u8>,
    attrs_start: u64,
    data_start: u64,
    /// The end of the last record that is whole in the file.
    data_end: u64,
    unpacked_bytes: u64,
    /// Whether a failure to write waits in `failure` until the end, while all further records are dropped.
    keeps_errors: bool,
    failure: Option<io::Error>,
}

impl Writer {
    pub fn create(
        mut file: File,
        is_pipe: bool,
        mut stored: Stored,
        zstd_level: Option<i32>,
    ) -> io::Result<Self> {
        stored.sections.remove(&features::COMPRESSED);
        stored
            .sections
            .extend(zstd_level.map(|level| (features::COMPRESSED, features::describe_compression(level, 0))));
        let (mut bytes, mut attrs) = (Vec::new(), Vec::new());
        if is_pipe {
            bytes.put([MAGIC, PIPE_HEADER_BYTES]);
        } else {
            bytes.resize(FILE_HEADER_BYTES as usize, 0);
        }
        let attr_bytes = stored.attrs.iter().map(|(attr, _)| attr.len()).max().unwrap_or(0);
        for (attr, ids) in &mut stored.attrs {
            let ids: &[u8] = bytemuck::cast_slice(ids);
            if is_pipe {
                let fits = attr.len() + ids.len() <= MAX_BODY_BYTES;
                fits.then_some(())
                    .ok_or_else(|| io::Error::other("an event has too many ids for a pipe: write a file"))?;
                put_record(&mut attrs, kind::ATTR, 0, |out| out.extend([attr, ids].concat()));
            } else {
                attr.resize(attr_bytes, 0);
                attrs.extend_from_slice(attr);
                attrs.put([bytes.len() as u64, ids.len() as u64]);
                bytes.extend_from_slice(ids);
            }
        }
        let attrs_start = bytes.len() as u64;
        bytes.extend(attrs);
        let data_start = bytes.len() as u64;
        let mut build_ids = Vec::new();
        // The sections come last, so a pipe, and a file that is never finished, need them as records.
        for (feature, mut section) in
            stored.sections.clone().into_iter().filter(|_| is_pipe || stored.may_stay_unfinished)
        {
            if feature == features::BUILD_ID {
                let mut table = Features::default();
                table.parse(feature, Cursor::new(&section, false));
                table.build_ids.iter().filter(|_| is_pipe).for_each(|entry| entry.write(&mut build_ids));
                continue;
            }
            section.resize(section.len().next_multiple_of(8), 0);
            match feature {
                features::TRACING_DATA if is_pipe => {
                    put_record(&mut bytes, kind::TRACING_DATA, 0, |out| {
                        _ = out.put([section.len() as u32, 0])
                    });
                    bytes.extend(section);
                }
                features::TRACING_DATA => Extension::Formats(&section).write(&mut bytes),
                _ if section.len() + 8 <= MAX_BODY_BYTES => {
                    put_record(&mut bytes, kind::FEATURE, 0, |out| out.put(feature).extend(section))
                }
                _ => {}
            }
        }
        bytes.extend([std::mem::take(&mut stored.prologue), build_ids].concat());
        file.write_all(&bytes)?;
        let writer = Self {
            file: Some(file),
            is_pipe,
            stored,
            zstd_level,
            encoder: zstd_level.map(Encoder::new).transpose()?,
            packed: Vec::new(),
            attrs_start,
            data_start,
            data_end: bytes.len() as u64,
            unpacked_bytes: 0,
            keeps_errors: false,
            failure: None,
        };
        writer.write_header(0)?;
        Ok(writer)
    }

    /// For finishing one of our own files, which `reader` has open.
    pub fn resume(file: File, reader: &Reader) -> Self {
        let (stored, data_start) = (reader.stored.clone(), reader.metadata.data_offset);
        let attr_bytes: usize = stored.attrs.iter().map(|(attr, _)| attr.len() + 16).sum();
        Self {
            file: Some(file),
            stored,
            attrs_start: data_start.saturating_sub(attr_bytes as u64),
            data_start,
            data_end: data_start.saturating_add(reader.metadata.data_size),
            failure: None,
            ..Self::to_nowhere()
        }
    }

    /// Stands in for one whose file could not be made.
    pub fn to_nowhere() -> Self {
        Self {
            file: None,
            is_pipe: false,
            stored: Stored::default(),
            zstd_level: None,
            encoder: None,
            packed: Vec::new(),
            attrs_start: 0,
            data_start: 0,
            data_end: 0,
            unpacked_bytes: 0,
            keeps_errors: true,
            failure: Some(io::ErrorKind::NotFound.into()),
        }
    }

    /// Only [`Self::finish`] will fail.
    pub fn keeping_errors(self) -> Self {
        Self { keeps_errors: true, ..self }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    fn file(&self) -> io::Result<&File> {
        self.file.as_ref().ok_or(io::ErrorKind::NotFound.into())
    }

    /// Adds whole records. They reach the file at the next [`Self::flush`].
    pub fn add(&mut self, records: &[u8]) -> io::Result<()> {
        self.unpacked_bytes += records.len() as u64;
        match &mut self.encoder {
            Some(encoder) => {
                records.chunks(CHUNK_BYTES).try_for_each(|chunk| compress(encoder, chunk, &mut self.packed))
            }
            None => self.packed.write_all(records),
        }
    }

    /// Puts the records in the file, and counts them in its header. After an error, only
    /// [`Self::finish`] may follow.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.packed.is_empty() || self.has_failed() {
            self.packed.clear();
            return Ok(());
        }
        let written = self.file()?.write_all(&self.packed).and_then(|()| {
            self.data_end += self.packed.len() as u64;
            self.write_header(0)
        });
        self.packed.clear();
        match written {
            Err(error) if self.keeps_errors => self.failure = Some(error),
            written => written?,
        }
        Ok(())
    }

    /// Adds the feature sections after the last flush, with those of `late` that have a value, and returns
    /// the size of the file.
    pub fn finish(mut self, late: &Features) -> io::Result<u64> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        } else if self.is_pipe {
            return Ok(self.data_end);
        }
        let ratio = self.unpacked_bytes / (self.data_end - self.data_start).max(1);
        let mut sections = std::mem::take(&mut self.stored.sections);
        sections.extend(late.sections());
        sections.extend(
            self.zstd_level
                .map(|level| (features::COMPRESSED, features::describe_compression(level, ratio as u32))),
        );
        // The header has room for more, which no perf uses yet.
        sections.retain(|&feature, _| feature < 64);
        let (mut table, mut bodies, mut present) = (Vec::new(), Vec::<u8>::new(), 0);
        for (feature, section) in &sections {
            let offset = self.data_end + (16 * sections.len() + bodies.len()) as u64;
            table.put([offset, section.len() as u64]);
            bodies.extend(section);
            present |= 1 << feature;
        }
        table.extend(bodies);
        // A write that failed may have left part of a record.
        if self.file()?.metadata()?.len() > self.data_end {
            self.file()?.set_len(self.data_end)?;
        }
        self.file()?.write_all_at(&table, self.data_end)?;
        self.write_header(present)?;
        Ok(self.data_end + table.len() as u64)
    }

    fn write_header(&self, features: u64) -> io::Result<()> {
        if self.is_pipe {
            return Ok(());
        }
        let mut header = Vec::new();
        header.put([
            MAGIC,
            FILE_HEADER_BYTES,
            self.stored.attrs.first().map_or(0, |(attr, _)| attr.len() as u64) + 16,
        ]);
        header.put([self.attrs_start, self.data_start - self.attrs_start]);
        header.put([self.data_start, self.data_end - self.data_start]);
        header.put([0u64; 2]).put([features, 0, 0, 0]);
        self.file()?.write_all_at(&header, 0)
    }
}

/// Appends the record that tells readers that no later record is older than those before the last such one.
pub fn end_round(records: &mut Vec<u8>) {
    put_record(records, kind::FINISHED_ROUND, 0, |_| {});
}

/// Appends one compressed record. All of them form one zstd stream, and so share its history.
fn compress(encoder: &mut Encoder, chunk: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let mut result = Ok(());
    put_record(out, kind::COMPRESSED, 0, |out| {
        out.reserve(MAX_BODY_BYTES);
        let position = out.len();
        let (mut input, mut output) = (InBuffer::around(chunk), OutBuffer::around_pos(out, position));
        result = (|| {
            while input.pos() < chunk.len() {
                encoder.run(&mut input, &mut output)?;
            }
            while encoder.flush(&mut output)? != 0 {}
            Ok(())
        })();
    });
    result
}
