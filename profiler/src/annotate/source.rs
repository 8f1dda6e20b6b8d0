//! The text of source files, which is as untrusted as the paths that name them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hashbrown::HashMap;

use crate::binary::source::read_source;
use crate::text::printable;

/// Generated code can be all on one line.
const MAX_LINE_BYTES: usize = 400;

pub struct Sources<'a> {
    folder: Option<&'a Path>,
    /// By path: the bytes, and where each line starts. Empty for a file that cannot be read.
    files: HashMap<Vec<u8>, (Vec<u8>, Vec<usize>)>,
}

impl<'a> Sources<'a> {
    pub fn new(folder: Option<&'a Path>) -> Self {
        Self { folder, files: HashMap::new() }
    }

    /// Safe to print.
    pub fn line(&mut self, path: &[u8], number: u32) -> Option<String> {
        let (bytes, starts) = self.files.entry_ref(path).or_insert_with(|| {
            let bytes = read_source(OsStr::from_bytes(path).as_ref(), self.folder).unwrap_or_default();
            let starts = [0].into_iter().chain(memchr::memchr_iter(b'\n', &bytes).map(|end| end + 1));
            let starts = starts.filter(|&start| start < bytes.len()).collect();
            (bytes, starts)
        });
        let index = (number as usize).checked_sub(1)?;
        let line =
            bytes[*starts.get(index)?..*starts.get(index + 1).unwrap_or(&bytes.len())].trim_ascii_end();
        let pieces = line[..line.len().min(MAX_LINE_BYTES)].split(|&byte| byte == b'\t');
        Some(pieces.map(printable).collect::<Vec<_>>().join("    "))
    }
}
