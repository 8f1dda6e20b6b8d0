//! Reads a jitdump file, which tells when each function was loaded or moved, and its lines.
//!
//! It is read only as far as the samples have come, and never the machine code in it.

use std::fs::File;
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use super::code_map::{CodeMap, Piece};
use crate::cursor::Cursor;
use crate::perfdata::code::{CodeLine, MAX_NAME_BYTES, encode_lines};
use crate::text::{printable, until_nul};

const MAGIC: u32 = 0x4a69_5444;
const HEADER_BYTES: usize = 40;
/// A flag: its times are those of the CPU's own counter.
const ARCH_TIMESTAMP: u64 = 1;

const HEAD_BYTES: u64 = 16;
const LOAD: u32 = 0;
const MOVE: u32 = 1;
const DEBUG_INFO: u32 = 2;
const LOAD_FIELD_BYTES: usize = 40;
const MAX_DEBUG_INFO_BYTES: usize = 4 << 20;
/// V8 gives the addresses of lines as they will be in the ELF files that `perf inject` makes.
const V8_LINE_SHIFT: u64 = 0x40;
/// What it leaves in the header's padding.
const V8_PADDING: u32 = 0xdead_beef;

#[derive(Clone, Copy)]
struct Head {
    kind: u32,
    size: u32,
    time: u64,
}

pub struct Dump {
    file: File,
    swapped: bool,
    /// Whether its times compare with those of the samples.
    pub is_timed: bool,
    is_v8: bool,
    /// As of the last look.
    size: u64,
    position: u64,
    /// Of the record at `position`.
    next: Option<Head>,
    /// The record that has the lines of the next function.
    debug_info: Vec<u8>,
    code: CodeMap,
}

/// A JIT maps the file as code, only so that a recording has its path.
pub fn is_dump(path: &[u8]) -> bool {
    let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    name.starts_with(b"jit-") && name.ends_with(b".dump")
}

impl Dump {
    /// `None` while it has no header yet. `is_monotonic` is about the clock of the samples.
    pub fn open(file: &File, is_monotonic: bool) -> Result<Option<Self>> {
        let mut bytes = [0; HEADER_BYTES];
        if file.read_exact_at(&mut bytes, 0).is_err() {
            return Ok(None);
        }
        let (file, swapped) = (file.try_clone()?, bytes[..4] != MAGIC.to_ne_bytes());
        let mut header = Cursor::new(&bytes, swapped);
        let parse = || {
            let (magic, _version, length) = (header.u32()?, header.u32()?, header.u32()?);
            let (_machine, padding, _pid, _time) =
                (header.u32()?, header.u32()?, header.u32()?, header.u64()?);
            (magic == MAGIC && length as usize >= HEADER_BYTES).then_some(Self {
                file,
                swapped,
                is_timed: is_monotonic && header.u64()? & ARCH_TIMESTAMP == 0,
                is_v8: padding == V8_PADDING,
                size: 0,
                position: length.into(),
                next: None,
                debug_info: Vec::new(),
                code: CodeMap::default(),
            })
        };
        parse().context("it is no jitdump file").map(Some)
    }

    pub fn read_on(&mut self) {
        self.size = self.file.metadata().map_or(0, |about| about.len());
    }

    /// Says whether that changed anything.
    pub fn advance(&mut self, time: u64) -> bool {
        let before = self.position;
        while let Some(head) = self.peek().filter(|head| head.time <= time || !self.is_timed) {
            self.apply(head);
            (self.position, self.next) = (self.position + u64::from(head.size), None);
        }
        self.position != before
    }

    pub fn find(&self, address: u64) -> Option<&Piece> {
        self.code.find(address)
    }

    /// The next record, if all of it has been written.
    fn peek(&mut self) -> Option<Head> {
        if self.next.is_none() && self.position + HEAD_BYTES <= self.size {
            let mut bytes = [0; HEAD_BYTES as usize];
            self.file.read_exact_at(&mut bytes, self.position).ok()?;
            let mut head = Cursor::new(&bytes, self.swapped);
            self.next = Some(Head { kind: head.u32()?, size: head.u32()?, time: head.u64()? });
        }
        self.next
            .filter(|head| (HEAD_BYTES..=self.size.saturating_sub(self.position)).contains(&head.size.into()))
    }

    fn apply(&mut self, head: Head) -> Option<()> {
        let most = match head.kind {
            LOAD | MOVE => LOAD_FIELD_BYTES + MAX_NAME_BYTES,
            DEBUG_INFO => MAX_DEBUG_INFO_BYTES,
            _ => return None,
        };
        let length = (u64::from(head.size) - HEAD_BYTES) as usize;
        (head.kind != DEBUG_INFO || length <= most).then_some(())?;
        let mut bytes = vec![0; length.min(most)];
        self.file.read_exact_at(&mut bytes, self.position + HEAD_BYTES).ok()?;
        if head.kind == DEBUG_INFO {
            self.debug_info = bytes;
            return Some(());
        }
        let mut body = Cursor::new(&bytes, self.swapped);
        let (_thread, _virtual_address, address) = (body.u64()?, body.u64()?, body.u64()?);
        let piece = if head.kind == LOAD {
            let (size, _index, debug_info) = (body.u64()?, body.u64()?, std::mem::take(&mut self.debug_info));
            let name = until_nul(body.rest);
            Piece::new(address, size, name, self.lines(&debug_info, address, size, name).unwrap_or_default())?
        } else {
            let (to, size) = (body.u64()?, body.u64()?);
            let old = self.code.find(address).filter(|old| old.function.entry == address).cloned();
            if let Some(old) = old.as_ref().filter(|_| self.is_timed) {
                self.code.remove(&old.addresses);
            }
            let (name, lines) =
                old.as_ref().map(|old| (&*old.function.name, old.function.lines.clone())).unzip();
            Piece::new(to, size, name.unwrap_or_default(), lines.unwrap_or_default())?
        };
        self.insert(piece);
        Some(())
    }

    /// Without times, an address that two functions have had gets the name of neither.
    fn insert(&mut self, piece: Piece) {
        let disputed = if self.is_timed { Vec::new() } else { self.code.disputed(&piece) };
        std::iter::once(piece).chain(disputed).for_each(|piece| self.code.insert(piece));
    }

    fn lines(&self, debug_info: &[u8], entry: u64, size: u64, function: &[u8]) -> Option<Box<[u8]>> {
        let parse = |script| self.parse_lines(debug_info, entry..=entry.checked_add(size)?, script);
        // Node 20 writes freed memory for the name of a script. Its length is right, and the function's name has it.
        let place =
            function.rsplitn(3, |&byte| byte == b':').nth(2).filter(|_| self.is_v8).unwrap_or_default();
        let mut scripts = memchr::memchr_iter(b' ', place).take(8).map(|space| &place[space + 1..]);
        let mut lines = scripts.find_map(|script| parse(Some(script))).or_else(|| parse(None))?;
        lines.sort_by_key(|line| line.offset);
        Some(encode_lines(&lines))
    }

    /// `None` unless all of it makes sense. With `script`, each name must be as long as that, and stands for it.
    fn parse_lines<'a>(
        &self,
        debug_info: &'a [u8],
        code: RangeInclusive<u64>,
        script: Option<&'a [u8]>,
    ) -> Option<Vec<CodeLine<'a>>> {
        let mut body = Cursor::new(debug_info, self.swapped);
        (body.u64()? == *code.start()).then_some(())?;
        let (mut lines, mut file) = (Vec::new(), &b""[..]);
        for _ in 0..body.u64()? {
            let (address, number, _column) = (body.u64()?, body.u32()?, body.u32()?);
            let address = address.wrapping_sub(if self.is_v8 { V8_LINE_SHIFT } else { 0 });
            let name = script.unwrap_or_else(|| until_nul(body.rest));
            body.bytes(name.len()).filter(|_| body.u8() == Some(0))?;
            // This stands for the file of the line before.
            if name != b"\xff" {
                file = name;
            }
            if code.contains(&address) && (!self.is_v8 || printable(file).as_bytes() == file) {
                lines.push(CodeLine { offset: address - code.start(), file, number });
            } else if self.is_v8 {
                return None;
            }
        }
        (!self.is_v8 || body.rest.len() < 8).then_some(lines)
    }
}
