//! Cuts the data of a file into records, and unpacks the compressed ones.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Take};

use anyhow::Result;
use zstd::stream::raw::{Decoder, Operation};

use super::framing::{HEADER_BYTES, Header, kind};
use crate::cursor::Cursor;

/// Room for the largest record, and enough more to make reads cheap.
const BUFFER_BYTES: usize = 256 << 10;

const MAX_TRACING_BYTES: usize = 256 << 20;
/// How far packed records may grow, past a start that is free.
const MAX_UNPACK_RATIO: u64 = 200;
const FREE_UNPACKED_BYTES: u64 = 256 << 20;
/// What records count as for that. Samples without times can all be the same, and then take little memory.
const SAMPLE_BYTES: usize = 4;
const LEAST_RECORD_BYTES: usize = 32;

/// Bytes on their way to becoming records.
struct Buffer {
    bytes: Box<[u8]>,
    start: usize,
    end: usize,
}

/// A record's header gives a size that no record has.
struct BadSize;

impl Buffer {
    fn new() -> Self {
        Self { bytes: vec![0; BUFFER_BYTES].into(), start: 0, end: 0 }
    }

    fn filled(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// The header of the first record, if all of it is here.
    #[inline]
    fn peek(&self, swapped: bool) -> Result<Option<Header>, BadSize> {
        match Header::parse(self.filled(), swapped) {
            Some(header) if header.size < HEADER_BYTES => Err(BadSize),
            header => Ok(header.filter(|header| header.size <= self.filled().len())),
        }
    }

    #[inline]
    fn take(&mut self, count: usize) -> &[u8] {
        self.start += count;
        &self.bytes[self.start - count..self.start]
    }

    /// Adds what `source` writes, and returns how much that is.
    fn refill(&mut self, source: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<usize> {
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        source(&mut self.bytes[self.end..]).inspect(|count| self.end += count)
    }
}

/// The zstd stream that runs through all compressed records. Records may straddle those.
struct Unpacker {
    decoder: Decoder<'static>,
    input: Vec<u8>,
    input_used: usize,
    output: Buffer,
}

impl Unpacker {
    /// Unpacks more, and says whether there was more.
    fn advance(&mut self) -> io::Result<bool> {
        let before = self.input_used;
        let written = self.output.refill(|room| {
            let status = self.decoder.run_on_buffers(&self.input[self.input_used..], room)?;
            self.input_used += status.bytes_read;
            Ok(status.bytes_written)
        })?;
        Ok(written > 0 || self.input_used > before)
    }
}

pub struct RecordStream {
    source: Take<File>,
    /// Whether the header gave the size of the data, so that an early end shows.
    has_size: bool,
    swapped: bool,
    plain: Buffer,
    /// In the file, of the first byte in `plain`.
    offset: u64,
    /// Bytes that belong to the last record, but lie after it.
    payload_to_skip: u64,
    /// Those of a `TRACING_DATA` record are kept here.
    pub tracing_data: Vec<u8>,
    keeps_payload: bool,
    unpacker: Option<Unpacker>,
    unpacking: bool,
    unpacked_bytes: u64,
    /// Indexed by record type. The last one stands for all higher types.
    counts: [u64; 128],
    damage: Option<String>,
}

impl RecordStream {
    /// `file` must be at `offset`. A `size` of zero means up to its end.
    pub fn new(file: File, offset: u64, size: u64, swapped: bool) -> Self {
        Self {
            source: file.take(if size == 0 { u64::MAX } else { size }),
            has_size: size != 0,
            swapped,
            plain: Buffer::new(),
            offset,
            payload_to_skip: 0,
            tracing_data: Vec::new(),
            keeps_payload: false,
            unpacker: None,
            unpacking: false,
            unpacked_bytes: 0,
            counts: [0; 128],
            damage: None,
        }
    }

    #[inline]
    pub fn next(&mut self) -> Option<(Header, &[u8])> {
        self.next_if(|_, _| true)
    }

    /// The next record, unless `wanted` refuses it, the data ends, or it is damaged from here on.
    #[inline]
    pub fn next_if(&mut self, wanted: impl Fn(Header, &[u8]) -> bool) -> Option<(Header, &[u8])> {
        loop {
            let header = self.peek()?;
            let buffer = match &mut self.unpacker {
                Some(unpacker) if self.unpacking => &mut unpacker.output,
                _ => &mut self.plain,
            };
            let record = &buffer.filled()[..header.size];
            if !wanted(header, record) {
                return None;
            }
            self.counts[(header.kind as usize).min(self.counts.len() - 1)] += 1;
            if self.unpacking {
                let is_sample = header.kind == super::sys::PERF_RECORD_SAMPLE;
                self.unpacked_bytes +=
                    if is_sample { SAMPLE_BYTES } else { header.size.max(LEAST_RECORD_BYTES) } as u64;
                if self.unpacked_bytes > FREE_UNPACKED_BYTES + MAX_UNPACK_RATIO * self.offset {
                    return self.fail(&format!(
                        "unpacks to over {MAX_UNPACK_RATIO} times its size, as no recording does,"
                    ));
                }
                return Some((header, self.unpacker.as_mut()?.output.take(header.size)));
            }
            let mut body = Cursor::new(&record[HEADER_BYTES..], self.swapped);
            self.payload_to_skip = match header.kind {
                kind::TRACING_DATA => body.u32().map_or(0, u64::from),
                kind::AUXTRACE => body.u64().unwrap_or(0),
                _ => 0,
            };
            self.keeps_payload = header.kind == kind::TRACING_DATA;
            self.offset += header.size as u64;
            if !matches!(header.kind, kind::COMPRESSED | kind::COMPRESSED2) {
                return Some((header, self.plain.take(header.size)));
            }
            if let Err(error) = self.start_unpacking(header) {
                return self.fail(&format!("cannot be unpacked ({error})"));
            }
        }
    }

    fn start_unpacking(&mut self, header: Header) -> io::Result<()> {
        let mut body = Cursor::new(&self.plain.take(header.size)[HEADER_BYTES..], self.swapped);
        let mut packed = body.rest;
        if header.kind == kind::COMPRESSED2 {
            packed =
                body.u64().and_then(|size| body.bytes(size as usize)).ok_or(io::ErrorKind::UnexpectedEof)?;
        }
        let unpacker = match &mut self.unpacker {
            Some(unpacker) => unpacker,
            none => none.insert(Unpacker {
                decoder: Decoder::new()?,
                input: Vec::new(),
                input_used: 0,
                output: Buffer::new(),
            }),
        };
        packed.clone_into(&mut unpacker.input);
        unpacker.input_used = 0;
        self.unpacking = true;
        Ok(())
    }

    /// Makes the next record whole in the buffer that `unpacking` selects.
    #[inline]
    fn peek(&mut self) -> Option<Header> {
        if self.damage.is_some() {
            return None;
        }
        while self.unpacking {
            let unpacker = self.unpacker.as_mut()?;
            match unpacker.output.peek(self.swapped) {
                Ok(Some(header)) => return Some(header),
                Ok(None) => match unpacker.advance() {
                    Ok(more) => self.unpacking = more,
                    Err(error) => return self.fail(&format!("cannot be unpacked ({error})")),
                },
                Err(BadSize) => return self.fail("is damaged"),
            }
        }
        loop {
            let skipped = self.payload_to_skip.min(self.plain.filled().len() as u64);
            let payload = self.plain.take(skipped as usize);
            if self.keeps_payload && self.tracing_data.len() < MAX_TRACING_BYTES {
                self.tracing_data.extend_from_slice(payload);
            }
            self.payload_to_skip -= skipped;
            self.offset += skipped;
            match self.plain.peek(self.swapped) {
                Ok(Some(header)) => return Some(header),
                Ok(None) => {}
                Err(BadSize) => return self.fail("is damaged"),
            }
            match self.plain.refill(|room| self.source.read(room)) {
                Ok(0) if self.ends_cleanly() => return None,
                Ok(0) => return self.fail("is cut off"),
                Ok(_) => {}
                Err(error) => return self.fail(&format!("cannot be read ({error})")),
            }
        }
    }

    fn ends_cleanly(&self) -> bool {
        self.plain.filled().is_empty()
            && self.payload_to_skip == 0
            && self.unpacker.as_ref().is_none_or(|unpacker| unpacker.output.filled().is_empty())
            && (!self.has_size || self.source.limit() == 0)
    }

    #[cold]
    fn fail<T>(&mut self, what: &str) -> Option<T> {
        self.damage = Some(format!("{what} at offset {}: showing what comes before", self.offset));
        None
    }

    /// Whether the next record has yet to be read.
    pub fn is_drained(&self) -> bool {
        self.plain.filled().is_empty()
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn finish(self) -> Summary {
        Summary {
            counts: (0..).zip(self.counts).filter(|&(_, count)| count > 0).collect(),
            damage: self.damage,
        }
    }
}

/// What is known once all records have been read.
#[derive(Default)]
pub struct Summary {
    /// By record type.
    pub counts: BTreeMap<u32, u64>,
    /// What is wrong with the file, if anything.
    pub damage: Option<String>,
}
