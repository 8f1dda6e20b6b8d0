//! Describes a process that is already running, with the records that its start would have made.

use super::target::threads_of;
use crate::perfdata::record::{FileId, Mmap, Record, Task};

/// Gives nothing for a process that is gone.
pub fn describe_process(pid: u32, mut take: impl FnMut(Record)) {
    let mut tids = threads_of(pid);
    tids.sort_by_key(|&tid| tid != pid);
    for &tid in &tids {
        let Ok(name) = std::fs::read(format!("/proc/{pid}/task/{tid}/comm")) else { continue };
        if tid != pid {
            take(Record::Fork { task: Task { pid, parent_pid: pid, tid, parent_tid: pid }, inherits: false });
        }
        take(Record::Comm { pid, tid, name: name.strip_suffix(b"\n").unwrap_or(&name), exec: false });
    }
    // Once the first thread has exited, only the others show the mappings.
    let read_maps = |&tid| {
        Some((
            tid,
            std::fs::read(format!("/proc/{pid}/task/{tid}/maps")).ok().filter(|maps| !maps.is_empty())?,
        ))
    };
    if let Some((tid, maps)) = tids.iter().find_map(read_maps) {
        let mappings = maps.split(|&byte| byte == b'\n').filter_map(|line| parse_mapping(pid, tid, line));
        mappings.for_each(|mmap| take(Record::Mmap(mmap)));
    }
}

/// An executable mapping. procfs's parser would give up the whole file for one path that is not UTF-8.
fn parse_mapping(pid: u32, tid: u32, line: &[u8]) -> Option<Mmap<'_>> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let (start, end) = text()?.split_once('-')?;
    text()?.contains('x').then_some(())?;
    let (file_offset, (major, minor), inode) =
        (hex(text()?)?, text()?.split_once(':')?, text()?.parse().ok()?);
    let path = fields.next().unwrap_or_default().trim_ascii_start();
    Some(Mmap {
        pid,
        tid,
        start: hex(start)?,
        length: hex(end)? - hex(start)?,
        file_offset,
        file: match inode {
            0 => FileId::Unknown,
            inode => {
                FileId::Inode { major: hex(major)? as u32, minor: hex(minor)? as u32, inode, generation: 0 }
            }
        },
        executable: true,
        path: if path.is_empty() { b"//anon" } else { path },
    })
}
