//! Reads /tmp/perf-PID.map, whose lines are `START SIZE NAME`, and follows it as it grows.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};

use super::code_map::{CodeMap, Piece};
use super::growth::Growth;
use crate::capture::kernel;

/// Of more than this, only the end is read. Later lines win, so that costs names and falsifies none.
const MAX_UNREAD_BYTES: u64 = 256 << 20;
const MAX_LINE_BYTES: u64 = 64 << 10;
/// With more than this waiting for their time, lines take effect early.
const MAX_WAITING_LINES: usize = 1 << 18;

pub struct PerfMap {
    file: File,
    growth: Option<Growth>,
    /// The end of the last whole line that was read, and the bytes just before it.
    position: u64,
    tail: Option<[u8; 32]>,
    code: CodeMap,
    /// Lines, and when they were written.
    waiting: VecDeque<(u64, Piece)>,
}

impl PerfMap {
    /// Lines that are added to a map that `is_live` take effect when they were written.
    pub fn new(file: File, is_live: bool) -> Self {
        let growth = is_live.then(|| Growth::watch(&file)).flatten();
        Self { file, growth, position: 0, tail: None, code: CodeMap::default(), waiting: VecDeque::new() }
    }

    pub fn read_all(file: File) -> CodeMap {
        let mut map = Self::new(file, false);
        map.read_on();
        map.code
    }

    pub fn is_deleted(&self) -> bool {
        self.file.metadata().is_ok_and(|about| about.nlink() == 0)
    }

    /// Says whether there was anything new.
    pub fn read_on(&mut self) -> bool {
        let is_rewritten = self.tail != self.read_tail();
        if is_rewritten {
            self.position = 0;
        }
        let before = self.position;
        // What cannot be read now is tried again at the next call.
        let _ = self.read_lines(is_rewritten);
        self.tail = self.read_tail();
        self.position != before
    }

    fn read_tail(&self) -> Option<[u8; 32]> {
        let (mut tail, length) = ([0; 32], self.position.min(32));
        self.file.read_exact_at(&mut tail[..length as usize], self.position - length).ok().map(|()| tail)
    }

    fn read_lines(&mut self, is_rewritten: bool) -> io::Result<()> {
        let size = self.file.metadata()?.len();
        let mut marks = self.growth.as_ref().map(Growth::take_marks).unwrap_or_default();
        if is_rewritten {
            let last_shrinking = (1..marks.len()).rfind(|&index| marks[index].size < marks[index - 1].size);
            marks.drain(..last_shrinking.unwrap_or(0));
        }
        let unmarked = if self.growth.is_some() { kernel::now() } else { 0 };
        let mut is_in_line = size.saturating_sub(self.position) > MAX_UNREAD_BYTES;
        if is_in_line {
            (self.position, self.code) = (size - MAX_UNREAD_BYTES, CodeMap::default());
            self.waiting.clear();
        }
        let mut file = self.file.try_clone()?;
        file.seek(SeekFrom::Start(self.position))?;
        let (mut reader, mut line) =
            (BufReader::new(file.take(size.saturating_sub(self.position))), Vec::new());
        loop {
            line.clear();
            let length = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
            let is_whole = line.ends_with(b"\n");
            if !is_whole && length < MAX_LINE_BYTES {
                return Ok(());
            }
            self.position += length;
            while marks.pop_front_if(|mark| mark.size < self.position).is_some() {}
            if !std::mem::replace(&mut is_in_line, !is_whole)
                && let Some(piece) = parse_line(&line)
            {
                self.add(marks.front().map_or(unmarked, |mark| mark.time), piece);
            }
        }
    }

    fn add(&mut self, time: u64, piece: Piece) {
        if time == 0 && self.waiting.is_empty() {
            return self.code.insert(piece);
        }
        // The first name of an address also goes for what ran there before it was written down.
        if self.code.overlapping(&piece.addresses).next().is_none() {
            self.code.insert(piece.clone());
        }
        self.waiting.push_back((time, piece));
        if self.waiting.len() > MAX_WAITING_LINES {
            self.advance(self.waiting[0].0);
        }
    }

    /// Says whether that changed anything.
    pub fn advance(&mut self, time: u64) -> bool {
        let before = self.waiting.len();
        while let Some((_, piece)) = self.waiting.pop_front_if(|(written, _)| *written <= time) {
            self.code.insert(piece);
        }
        self.waiting.len() != before
    }

    pub fn find(&self, address: u64) -> Option<&Piece> {
        self.code.find(address)
    }
}

fn parse_line(line: &[u8]) -> Option<Piece> {
    let mut rest = line.trim_ascii();
    let mut number = || {
        let (word, after) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace)?);
        rest = after.trim_ascii_start();
        let word = str::from_utf8(word).ok()?;
        u64::from_str_radix(word.strip_prefix("0x").unwrap_or(word), 16).ok()
    };
    let (entry, size) = (number()?, number()?);
    Piece::new(entry, size, rest, Box::default())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn name(map: &PerfMap, address: u64) -> Option<&str> {
        map.find(address).map(|piece| str::from_utf8(&piece.function.name).unwrap())
    }

    #[test]
    fn a_line_counts_once_it_is_whole() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let mut map = PerfMap::new(file.reopen().unwrap(), false);
        let long = "40 8 piece ".repeat(20_000);
        write!(file, "junk\nffffffffffffffff 9 wraps\n0x10 0x8 int f(int, int)\r\n0 0 {long}\n20 8 ha")
            .unwrap();
        map.read_on();
        assert_eq!(
            [0x17, 0x18, 0x20, 0x40].map(|at| name(&map, at)),
            [Some("int f(int, int)"), None, None, None]
        );
        writeln!(file, "lf").unwrap();
        map.read_on();
        assert_eq!(name(&map, 0x20), Some("half"));
    }

    #[test]
    fn a_map_that_is_written_anew_is_read_anew() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut map = PerfMap::new(file.reopen().unwrap(), false);
        for (text, expected) in
            [("10 8 first\n", "first"), ("10 8 second\n20 8 more\n", "second"), ("10 8 c\n", "c")]
        {
            std::fs::write(file.path(), text).unwrap();
            map.read_on();
            assert_eq!(name(&map, 0x10), Some(expected));
        }
    }
}
