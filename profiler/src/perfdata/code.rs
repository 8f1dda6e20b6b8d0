//! The record that names a range of generated code, from its time on.

use crate::cursor::{Cursor, Put};

/// With these limits, a record stays under 64 KiB.
pub const MAX_NAME_BYTES: usize = 4 << 10;
const MAX_LINES_BYTES: usize = 40 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NamedCode<'a> {
    pub time: u64,
    pub pid: u32,
    pub start: u64,
    pub end: u64,
    /// Where its function starts, which is before `start` if other code has taken a part of it.
    pub entry: u64,
    /// Empty for code that has no name any more.
    pub name: &'a [u8],
    /// What [`encode_lines`] made.
    pub lines: &'a [u8],
}

/// The code from this offset in a function, up to the next one, is of this line. Line zero is none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CodeLine<'a> {
    pub offset: u64,
    pub file: &'a [u8],
    pub number: u32,
}

impl<'a> NamedCode<'a> {
    pub(super) fn parse(mut body: Cursor<'a>) -> Option<Self> {
        let (time, start, end, entry) = (body.u64()?, body.u64()?, body.u64()?, body.u64()?);
        let (pid, name, length) = (body.u32()?, body.counted_string()?, body.u64()?);
        let lines = body.bytes(usize::try_from(length).ok()?)?;
        (entry <= start && start < end).then_some(Self { time, pid, start, end, entry, name, lines })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.put([self.time, self.start, self.end, self.entry]).put(self.pid).put_counted_string(self.name);
        out.put(self.lines.len() as u64).put_padded_string(self.lines);
    }
}

/// `lines` are in order of offset. Those that a record has no room for are left out.
pub fn encode_lines(lines: &[CodeLine]) -> Box<[u8]> {
    let (mut out, mut file) = (Vec::new(), &b""[..]);
    for line in lines {
        let new_file = if line.file == file { b"" } else { line.file };
        out.put_varint(line.offset);
        if out.len() + new_file.len() > MAX_LINES_BYTES {
            out.extend([0, 0]);
            break;
        }
        out.put_varint(line.number.into()).put_varint(new_file.len() as u64).extend_from_slice(new_file);
        file = line.file;
    }
    out.into()
}

pub fn line_at(lines: &[u8], offset: u64) -> Option<CodeLine<'_>> {
    let (mut rest, mut file) = (Cursor::new(lines, false), &b""[..]);
    let next = || {
        let (offset, number, length) = (rest.varint()?, rest.varint()?, rest.varint()?);
        if length > 0 {
            file = rest.bytes(usize::try_from(length).ok()?)?;
        }
        Some(CodeLine { offset, file, number: number.try_into().ok()? })
    };
    std::iter::from_fn(next).take_while(|line| line.offset <= offset).last().filter(|line| line.number > 0)
}

#[test]
fn code_past_the_room_for_lines_has_none() {
    let line = |number: u32| CodeLine { offset: 4 * u64::from(number), file: b"app.js", number };
    let lines = encode_lines(&(1..20_000).map(line).collect::<Vec<_>>());
    let numbers = [3, 4, 11, 79_000].map(|offset| line_at(&lines, offset));
    assert_eq!(numbers, [None, Some(line(1)), Some(line(2)), None]);
}
