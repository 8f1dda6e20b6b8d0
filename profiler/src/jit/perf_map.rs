//! Reads /tmp/perf-PID.map, whose lines are `START SIZE NAME`, and follows it as it grows.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::RangeInclusive;
use std::os::unix::fs::{FileExt, MetadataExt};

use super::code_map::{CodeMap, Piece};
use super::growth::{Growth, Mark};

/// Of more than this, only the end is read. Later lines win, so that costs names and falsifies none.
const MAX_UNREAD_BYTES: u64 = 256 << 20;
const MAX_LINE_BYTES: u64 = 64 << 10;
/// With more than this waiting for their time, lines take effect early.
const MAX_WAITING_BYTES: usize = 64 << 20;

pub struct PerfMap {
    file: File,
    growth: Option<Growth>,
    /// The end of the last whole line that was read, and the bytes just before it.
    position: u64,
    tail: Option<[u8; 32]>,
    /// Whether `position` is inside a line that is skipped.
    is_in_line: bool,
    code: CodeMap,
    /// Lines, and when they were written.
    waiting: VecDeque<(RangeInclusive<u64>, Piece)>,
    waiting_bytes: usize,
    /// How many of those may have been written by now.
    begun: usize,
}

impl PerfMap {
    /// Lines that are added to a map that `is_live` take effect when they were written.
    pub fn new(file: File, is_live: bool) -> Self {
        Self {
            growth: is_live.then(|| Growth::watch(&file)).flatten(),
            file,
            position: 0,
            tail: None,
            is_in_line: false,
            code: CodeMap::default(),
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            begun: 0,
        }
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
        let mut marks = self.growth.as_ref().map(Growth::take_marks).unwrap_or_default();
        let size = self.file.metadata().map_or(0, |about| about.len());
        if self.tail != self.read_tail() {
            (self.position, self.is_in_line) = (0, false);
            let last_shrinking = (1..marks.len()).rfind(|&index| marks[index].size < marks[index - 1].size);
            marks.drain(..last_shrinking.unwrap_or(0));
        }
        let before = self.position;
        if size.saturating_sub(before) > MAX_UNREAD_BYTES {
            (self.position, self.is_in_line) = (size - MAX_UNREAD_BYTES, true);
            (self.code, self.waiting, self.waiting_bytes, self.begun) = Default::default();
        }
        for Mark { size, written } in marks {
            let lines = self.read_lines(size);
            self.add(&written, lines);
        }
        if self.growth.is_none() {
            let lines = self.read_lines(size);
            self.add(&(0..=0), lines);
        }
        self.tail = self.read_tail();
        self.position != before
    }

    fn read_tail(&self) -> Option<[u8; 32]> {
        let (mut tail, length) = ([0; 32], self.position.min(32));
        self.file.read_exact_at(&mut tail[..length as usize], self.position - length).ok().map(|()| tail)
    }

    /// Up to `size`. Gives the last one for each address.
    fn read_lines(&mut self, size: u64) -> CodeMap {
        let (mut lines, mut line) = (CodeMap::default(), Vec::new());
        // What cannot be read now is tried again at the next call.
        if size <= self.position || self.file.seek(SeekFrom::Start(self.position)).is_err() {
            return lines;
        }
        let mut reader = BufReader::new((&self.file).take(size - self.position));
        while let Ok(length) = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
            let is_whole = line.ends_with(b"\n");
            if !is_whole && (length as u64) < MAX_LINE_BYTES {
                break;
            }
            self.position += length as u64;
            if !std::mem::replace(&mut self.is_in_line, !is_whole) {
                parse_line(&line).into_iter().for_each(|piece| lines.insert(piece));
            }
            line.clear();
        }
        lines
    }

    /// Takes lines that were written in one span of time.
    fn add(&mut self, written: &RangeInclusive<u64>, lines: CodeMap) {
        for piece in lines.into_pieces() {
            if *written.end() == 0 {
                self.code.insert(piece);
                continue;
            }
            // The first name of an address also goes for what ran there before it was written down.
            if self.code.overlapping(&piece.addresses).next().is_none() {
                self.code.insert(piece.clone());
            }
            self.waiting_bytes += piece.bytes();
            self.waiting.push_back((written.clone(), piece));
        }
        while let Some((written, _)) = self.waiting.front().filter(|_| self.waiting_bytes > MAX_WAITING_BYTES)
        {
            self.advance(*written.end());
        }
    }

    /// Says whether that changed anything.
    pub fn advance(&mut self, time: u64) -> bool {
        let before = (self.waiting.len(), self.begun);
        while let Some((_, piece)) = self.waiting.pop_front_if(|(written, _)| *written.end() <= time) {
            (self.begun, self.waiting_bytes) =
                (self.begun.saturating_sub(1), self.waiting_bytes - piece.bytes());
            self.code.insert(piece);
        }
        // Until a line has surely been written, its addresses may hold the old code or the new.
        while let Some((_, piece)) =
            self.waiting.get(self.begun).filter(|(written, _)| *written.start() <= time)
        {
            self.code.disputed(piece).into_iter().for_each(|nameless| self.code.insert(nameless));
            self.begun += 1;
        }
        (self.waiting.len(), self.begun) != before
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
