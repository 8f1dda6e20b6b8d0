//! The kinds of record, and the bodies of those that are not samples.

use super::extension::Extension;
use super::file_id::{BuildId, FileId};
use super::framing::{Header, Origin, cpu_mode, kind, put_record};
use super::sample::Sample;
use super::sys::*;
use crate::cursor::{Cursor, Put};

/// The pid of the kernel's own mappings.
pub const KERNEL_PID: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mmap<'a> {
    /// [`KERNEL_PID`] for the kernel and its modules.
    pub pid: u32,
    pub tid: u32,
    pub start: u64,
    pub length: u64,
    pub file_offset: u64,
    pub file: FileId,
    pub executable: bool,
    pub path: &'a [u8],
}

impl<'a> Mmap<'a> {
    pub fn in_kernel(path: &'a [u8], start: u64, length: u64) -> Self {
        Self {
            pid: KERNEL_PID,
            tid: 0,
            start,
            length,
            file_offset: 0,
            file: FileId::Unknown,
            executable: true,
            path,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Task {
    pub pid: u32,
    pub parent_pid: u32,
    pub tid: u32,
    pub parent_tid: u32,
}

/// An entry of the table that names the build of each sampled file.
#[derive(Clone, Debug, PartialEq)]
pub struct BuildIdEntry {
    pub id: BuildId,
    pub path: Vec<u8>,
    pub in_kernel: bool,
}

impl BuildIdEntry {
    const HAS_LENGTH: u32 = 1 << 15;

    /// The inner `None` is an entry without an id.
    pub(super) fn parse(header: Header, mut body: Cursor) -> Option<Option<Self>> {
        body.u32()?;
        let field = body.bytes(24)?;
        let length = if header.has(Self::HAS_LENGTH) { field[20].into() } else { BuildId::MAX_BYTES };
        let path = body.padded_string().to_vec();
        Some(BuildId::new(field.get(..length)?).map(|id| Self { id, path, in_kernel: header.is_kernel() }))
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put_record(out, kind::BUILD_ID, cpu_mode(self.in_kernel) | Self::HAS_LENGTH, |out| {
            out.put(KERNEL_PID)
                .put(self.id.bytes)
                .put([self.id.length, 0, 0, 0])
                .put_padded_string(&self.path);
        });
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Record<'a> {
    Sample(Sample<'a>),
    Mmap(Mmap<'a>),
    Comm {
        pid: u32,
        tid: u32,
        name: &'a [u8],
        exec: bool,
    },
    /// `inherits` is false for a thread that was already running, whose mappings follow.
    Fork {
        task: Task,
        inherits: bool,
    },
    Exit(Task),
    /// Records for which a ring had no room.
    Lost(u64),
    /// Samples that the hardware dropped, or perf's closing sum of the [`Self::Lost`] ones.
    LostSamples(u64),
    Throttle,
    /// `other` is the pid and tid that came before or come next, where a whole CPU was recorded.
    Switch {
        is_out: bool,
        is_preempted: bool,
        other: Option<[u32; 2]>,
    },
    /// Code that the kernel generated, such as a BPF program.
    Ksymbol {
        start: u64,
        length: u32,
        name: &'a [u8],
        removed: bool,
    },
    BuildId(BuildIdEntry),
    Extension(Extension<'a>),
    /// Of no use to prof.
    Other,
}

impl<'a> Record<'a> {
    /// Parses anything but a sample. `body` must not include the trailer.
    pub(super) fn parse(header: Header, mut body: Cursor<'a>) -> Option<Self> {
        let task = |body: &mut Cursor| {
            Some(Task {
                pid: body.u32()?,
                parent_pid: body.u32()?,
                tid: body.u32()?,
                parent_tid: body.u32()?,
            })
        };
        Some(match header.kind {
            PERF_RECORD_MMAP | PERF_RECORD_MMAP2 => Self::parse_mmap(header, body)?,
            PERF_RECORD_COMM => Self::Comm {
                pid: body.u32()?,
                tid: body.u32()?,
                name: body.padded_string(),
                exec: header.has(PERF_RECORD_MISC_COMM_EXEC),
            },
            PERF_RECORD_FORK => {
                Self::Fork { task: task(&mut body)?, inherits: !header.has(PERF_RECORD_MISC_FORK_EXEC) }
            }
            PERF_RECORD_EXIT => Self::Exit(task(&mut body)?),
            PERF_RECORD_LOST => Self::Lost(body.words(2)?.get(1)?),
            // Those that `perf record --filter` was asked to drop.
            PERF_RECORD_LOST_SAMPLES if header.has(1 << 15) => Self::Other,
            PERF_RECORD_LOST_SAMPLES => Self::LostSamples(body.u64()?),
            PERF_RECORD_THROTTLE => Self::Throttle,
            PERF_RECORD_SWITCH | PERF_RECORD_SWITCH_CPU_WIDE => Self::Switch {
                is_out: header.has(PERF_RECORD_MISC_SWITCH_OUT),
                is_preempted: header.has(PERF_RECORD_MISC_SWITCH_OUT_PREEMPT),
                other: if header.kind == PERF_RECORD_SWITCH {
                    None
                } else {
                    Some([body.u32()?, body.u32()?])
                },
            },
            PERF_RECORD_KSYMBOL => {
                let (start, length, _kind, flags) = (body.u64()?, body.u32()?, body.u16()?, body.u16()?);
                let removed = u32::from(flags) & PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER != 0;
                Self::Ksymbol { start, length, name: body.padded_string(), removed }
            }
            kind::BUILD_ID => BuildIdEntry::parse(header, body)?.map_or(Self::Other, Self::BuildId),
            kind::EVENT_TYPE if Extension::is_ours(body) => Self::Extension(Extension::parse(body)?),
            _ => Self::Other,
        })
    }

    fn parse_mmap(header: Header, mut body: Cursor<'a>) -> Option<Self> {
        let (pid, tid, start, length, file_offset) =
            (body.u32()?, body.u32()?, body.u64()?, body.u64()?, body.u64()?);
        let mut file = FileId::Unknown;
        if header.kind == PERF_RECORD_MMAP2 {
            file = FileId::parse(&mut body, header.has(PERF_RECORD_MISC_MMAP_BUILD_ID))?;
            let _protection_and_flags = body.u64()?;
        }
        if u32::from(header.misc) & PERF_RECORD_MISC_CPUMODE_MASK >= PERF_RECORD_MISC_GUEST_KERNEL {
            return Some(Self::Other);
        }
        Some(Self::Mmap(Mmap {
            pid: if header.is_kernel() { KERNEL_PID } else { pid },
            tid,
            start,
            length,
            file_offset,
            file,
            executable: !header.has(PERF_RECORD_MISC_MMAP_DATA),
            path: body.padded_string(),
        }))
    }

    /// Appends the record as our own files hold it.
    pub fn write(&self, origin: &Origin, out: &mut Vec<u8>) {
        match self {
            Self::Sample(sample) => sample.write(origin, out),
            _ => self.write_with(out, origin.time, origin.id(), |out| {
                out.put([origin.pid, origin.tid])
                    .put(origin.time)
                    .put([origin.cpu.unwrap_or(0), 0])
                    .put(origin.id());
            }),
        }
    }

    /// Appends anything but a sample, with the trailer that its event has.
    pub fn write_with(&self, out: &mut Vec<u8>, time: u64, id: u64, put_trailer: impl Fn(&mut Vec<u8>)) {
        let mut put = |kind, misc, fill: &dyn Fn(&mut Vec<u8>) -> &mut Vec<u8>| {
            put_record(out, kind, misc, |out| put_trailer(fill(out)))
        };
        let misc_if = |condition: bool, misc: u32| if condition { misc } else { 0 };
        let ids = |task: &Task| [task.pid, task.parent_pid, task.tid, task.parent_tid];
        match self {
            Self::Mmap(mmap) => {
                let misc = cpu_mode(mmap.pid == KERNEL_PID)
                    | misc_if(mmap.file.build_id().is_some(), PERF_RECORD_MISC_MMAP_BUILD_ID)
                    | misc_if(!mmap.executable, PERF_RECORD_MISC_MMAP_DATA);
                let protection = libc::PROT_READ | if mmap.executable { libc::PROT_EXEC } else { 0 };
                put(PERF_RECORD_MMAP2, misc, &|out| {
                    out.put([mmap.pid, mmap.tid]).put([mmap.start, mmap.length, mmap.file_offset]);
                    mmap.file.write(out);
                    out.put([protection, libc::MAP_PRIVATE]).put_padded_string(mmap.path)
                });
            }
            Self::Comm { pid, tid, name, exec } => {
                put(PERF_RECORD_COMM, misc_if(*exec, PERF_RECORD_MISC_COMM_EXEC), &|out| {
                    out.put([*pid, *tid]).put_padded_string(name)
                });
            }
            Self::Fork { task, inherits } => {
                put(PERF_RECORD_FORK, misc_if(!inherits, PERF_RECORD_MISC_FORK_EXEC), &|out| {
                    out.put(ids(task)).put(time)
                });
            }
            Self::Exit(task) => put(PERF_RECORD_EXIT, 0, &|out| out.put(ids(task)).put(time)),
            Self::Lost(count) => put(PERF_RECORD_LOST, 0, &|out| out.put([id, *count])),
            Self::LostSamples(count) => put(PERF_RECORD_LOST_SAMPLES, 0, &|out| out.put(*count)),
            Self::Throttle => put(PERF_RECORD_THROTTLE, 0, &|out| out.put([time, id, id])),
            Self::Ksymbol { start, length, name, removed } => put(PERF_RECORD_KSYMBOL, 0, &|out| {
                let kind_and_flags = [PERF_RECORD_KSYMBOL_TYPE_BPF as u16, u16::from(*removed)];
                out.put(*start).put(*length).put(kind_and_flags).put_padded_string(name)
            }),
            Self::BuildId(entry) => entry.write(out),
            Self::Extension(extension) => extension.write(out),
            Self::Switch { is_out, is_preempted, other } => {
                let misc = misc_if(*is_out, PERF_RECORD_MISC_SWITCH_OUT)
                    | misc_if(*is_preempted, PERF_RECORD_MISC_SWITCH_OUT_PREEMPT);
                match other {
                    Some(other) => put(PERF_RECORD_SWITCH_CPU_WIDE, misc, &|out| out.put(*other)),
                    None => put(PERF_RECORD_SWITCH, misc, &|out| out),
                }
            }
            Self::Sample(_) | Self::Other => {}
        }
    }
}
