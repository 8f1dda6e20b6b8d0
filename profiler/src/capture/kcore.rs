//! Reads the running kernel's code from /proc/kcore.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use object::NativeEndian;
use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};

/// Room for a thousand program headers.
const HEADER_BYTES: u64 = 64 << 10;

pub fn read(address: u64, size: u64) -> io::Result<Vec<u8>> {
    let (file, mut start) = (File::open("/proc/kcore")?, Vec::new());
    (&file).take(HEADER_BYTES).read_to_end(&mut start)?;
    let segments = FileHeader64::<NativeEndian>::parse(&*start)
        .and_then(|header| header.program_headers(NativeEndian, &*start))
        .map_err(io::Error::other)?;
    let mut loaded = segments.iter().filter(|segment| segment.p_type(NativeEndian) == PT_LOAD);
    let offset = loaded.find_map(|segment| {
        let distance = address.checked_sub(segment.p_vaddr(NativeEndian))?;
        (distance.checked_add(size)? <= segment.p_filesz(NativeEndian))
            .then(|| segment.p_offset(NativeEndian) + distance)
    });
    let mut bytes = vec![0; size as usize];
    file.read_exact_at(&mut bytes, offset.ok_or_else(|| io::Error::other("it lacks this address"))?)?;
    Ok(bytes)
}
