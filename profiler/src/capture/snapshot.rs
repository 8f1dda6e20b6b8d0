//! Describes a process that is already running, with the records that its start would have made.

use std::os::fd::AsRawFd;

use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};

use super::target::threads_of;
use crate::perfdata::file_id::FileId;
use crate::perfdata::record::{Mmap, Record, Task};
use crate::text::{printable, printable_path};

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
        let mut code: Vec<_> = mappings.map(|(mmap, _)| mmap).filter(|mmap| mmap.executable).collect();
        // `execve` maps the program first.
        let program = std::fs::read_link(format!("/proc/{pid}/task/{tid}/exe")).unwrap_or_default();
        code.sort_by_key(|mmap| mmap.path != program.as_os_str().as_encoded_bytes());
        code.into_iter().for_each(|mmap| take(Record::Mmap(mmap)));
    }
}

/// Its path in the hierarchy of version 2. Safe to print.
pub fn cgroup_of(pid: u32) -> Option<String> {
    let lines = std::fs::read(format!("/proc/{pid}/cgroup")).ok()?;
    lines
        .split(|&byte| byte == b'\n')
        .find_map(|line| Some(printable(line.strip_prefix(b"0::")?).into_owned()))
}

/// Also true of a thread that has exited, until it is reaped.
pub fn exists(tid: u32) -> bool {
    let thread = rustix::process::Pid::from_raw(tid.cast_signed().max(0));
    thread.is_none() || rustix::process::getpriority_process(thread) != Err(rustix::io::Errno::SRCH)
}

/// The mapping around some data.
pub struct Region {
    /// Safe to print.
    pub name: String,
    pub file: FileId,
    /// Of the data, in the file.
    pub offset: u64,
    pub is_shared: bool,
}

pub fn region_at(tid: u32, address: u64) -> Option<Region> {
    let maps = std::fs::read(format!("/proc/{tid}/maps")).ok()?;
    let mut mappings = maps.split(|&byte| byte == b'\n').filter_map(|line| parse_mapping(tid, tid, line));
    let (mmap, is_shared) = mappings.find(|(mmap, _)| address.wrapping_sub(mmap.start) < mmap.length)?;
    let name = match mmap.path {
        b"//anon" => "[anon]".into(),
        b"/dev/zero (deleted)" => "[shared]".into(),
        path => printable(path),
    };
    Some(Region {
        name: name.into_owned(),
        file: mmap.file,
        offset: mmap.file_offset + (address - mmap.start),
        is_shared,
    })
}

/// Safe to print. With the number of an inode, only if the descriptor still leads to that.
pub fn path_of_descriptor(pid: u32, descriptor: u32, inode: Option<u64>) -> Option<String> {
    let link = format!("/proc/{pid}/fd/{descriptor}");
    let file = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    // A file system over the network, or in user space, must not hold us up.
    let about =
        rustix::fs::statx(&file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::INO).ok()?;
    let path = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
    inode.is_none_or(|inode| inode == about.stx_ino).then(|| printable_path(&path).into_owned())
}

/// Also says whether it is shared. procfs's parser would give up the whole file for one path that is not UTF-8.
fn parse_mapping(pid: u32, tid: u32, line: &[u8]) -> Option<(Mmap<'_>, bool)> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let (start, end) = text()?.split_once('-')?;
    let permissions = text()?;
    let (file_offset, (major, minor), inode) =
        (hex(text()?)?, text()?.split_once(':')?, text()?.parse().ok()?);
    let path = fields.next().unwrap_or_default().trim_ascii_start();
    let mmap = Mmap {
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
        executable: permissions.contains('x'),
        path: if path.is_empty() { b"//anon" } else { path },
    };
    Some((mmap, permissions.ends_with('s')))
}
