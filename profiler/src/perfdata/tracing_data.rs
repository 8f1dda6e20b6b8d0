//! The section that holds the format of each tracepoint, in the layout of trace-cmd's files.

use crate::cursor::{Cursor, Put};
use crate::text::until_nul;
use crate::tracepoint::Format;

const MAGIC: &[u8] = b"\x17\x08\x44tracing";
/// Readers want to know how the tracer's own pages begin, though a recording has none.
const PAGE_HEADER: &str = "\tfield: u64 timestamp;\toffset:0;\tsize:8;\tsigned:0;\n\tfield: local_t commit;\toffset:8;\tsize:8;\tsigned:1;\n\
    \tfield: int overwrite;\toffset:8;\tsize:1;\tsigned:1;\n\tfield: char data;\toffset:16;\tsize:4080;\tsigned:1;\n";

pub fn write(formats: &[Format]) -> Vec<u8> {
    let sized = |out: &mut Vec<u8>, text: &str| out.put(text.len() as u64).extend_from_slice(text.as_bytes());
    let mut out = [MAGIC, b"0.6\0", &[cfg!(target_endian = "big").into(), 8]].concat();
    out.put(profiler_common::PAGE_SIZE as u32);
    for (name, text) in [("header_page\0", PAGE_HEADER), ("header_event\0", "")] {
        out.extend_from_slice(name.as_bytes());
        sized(&mut out, text);
    }
    let systems: Vec<_> = formats.chunk_by(|a, b| a.system == b.system).collect();
    out.put([0, systems.len() as u32]);
    for formats in systems {
        out.extend_from_slice(formats[0].system.as_bytes());
        out.put(0u8).put(formats.len() as u32);
        formats.iter().for_each(|format| sized(&mut out, &format.text));
    }
    // No kernel symbols, no texts of printk, and no names of threads.
    out.put([0u32; 2]).put(0u64);
    out
}

/// `None` if it is damaged.
pub fn parse(bytes: &[u8]) -> Option<Vec<Format>> {
    fn string<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
        let text = until_nul(cursor.rest);
        cursor.bytes(text.len() + 1).map(|_| text)
    }
    fn sized<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
        let size = cursor.u64()?;
        cursor.bytes(usize::try_from(size).ok()?)
    }
    let mut cursor = Cursor::new(bytes.strip_prefix(MAGIC)?, false);
    let _version = string(&mut cursor)?;
    cursor.swapped = (cursor.u8()? != 0) != cfg!(target_endian = "big");
    let _sizes_of_long_and_page = cursor.bytes(5)?;
    for _header in 0..2 {
        string(&mut cursor).and_then(|_| sized(&mut cursor))?;
    }
    let mut formats = Vec::new();
    let mut add_system = |cursor: &mut Cursor, system: &[u8]| {
        for _ in 0..cursor.u32()? {
            formats.extend(Format::parse(&String::from_utf8_lossy(system), sized(cursor)?, cursor.swapped));
        }
        Some(())
    };
    add_system(&mut cursor, b"ftrace")?;
    for _ in 0..cursor.u32()? {
        let system = string(&mut cursor).filter(|name| name.len() <= libc::NAME_MAX as usize)?;
        add_system(&mut cursor, system)?;
    }
    Some(formats)
}
