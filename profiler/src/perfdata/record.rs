//! The kinds of record, and the bodies of those that are not samples.

use std::fmt;

use super::attr::Attr;
use super::cursor::{Cursor, Put};
use super::extension::Extension;
use super::sample::Sample;
use super::sys::*;

pub const HEADER_BYTES: usize = 8;
/// The pid of the kernel's own mappings.
pub const KERNEL_PID: u32 = u32::MAX;

/// The record types that tools write, and those that the bindings lack.
pub mod kind {
    /// The kernel's, since Linux 6.19.
    pub const CALLCHAIN_DEFERRED: u32 = 22;
    pub const FIRST_OF_TOOLS: u32 = 64;
    pub const ATTR: u32 = 64;
    /// perf has retired this type and skips it, so prof keeps its own records in it.
    pub const EVENT_TYPE: u32 = 65;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const AUXTRACE_INFO: u32 = 70;
    pub const AUXTRACE: u32 = 71;
    pub const EVENT_UPDATE: u32 = 78;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;

    /// perf's name for a record type.
    pub fn name(kind: u32) -> &'static str {
        const KERNEL: &str = "UNKNOWN MMAP LOST COMM EXIT THROTTLE UNTHROTTLE FORK READ SAMPLE MMAP2 AUX \
            ITRACE_START LOST_SAMPLES SWITCH SWITCH_CPU_WIDE NAMESPACES KSYMBOL BPF_EVENT CGROUP TEXT_POKE \
            AUX_OUTPUT_HW_ID CALLCHAIN_DEFERRED";
        const TOOLS: &str = "ATTR EVENT_TYPE TRACING_DATA BUILD_ID FINISHED_ROUND ID_INDEX AUXTRACE_INFO AUXTRACE \
            AUXTRACE_ERROR THREAD_MAP CPU_MAP STAT_CONFIG STAT STAT_ROUND EVENT_UPDATE TIME_CONV FEATURE \
            COMPRESSED FINISHED_INIT COMPRESSED2 BPF_METADATA";
        let (names, index) = kind.checked_sub(FIRST_OF_TOOLS).map_or((KERNEL, kind), |index| (TOOLS, index));
        names.split(' ').nth(index as usize).unwrap_or("UNKNOWN")
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub kind: u32,
    pub misc: u16,
    /// Of the whole record.
    pub size: usize,
}

impl Header {
    #[inline]
    pub fn parse(bytes: &[u8], swapped: bool) -> Option<Self> {
        let mut cursor = Cursor::new(bytes, swapped);
        Some(Self { kind: cursor.u32()?, misc: cursor.u16()?, size: cursor.u16()?.into() })
    }

    pub fn has(self, misc: u32) -> bool {
        u32::from(self.misc) & misc != 0
    }

    fn is_kernel(self) -> bool {
        u32::from(self.misc) & PERF_RECORD_MISC_CPUMODE_MASK == PERF_RECORD_MISC_KERNEL
    }
}

/// Appends a record whose body `fill` writes.
#[inline]
pub fn put_record(out: &mut Vec<u8>, kind: u32, misc: u32, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.put(kind).put(misc as u16).put(0u16);
    fill(out);
    let size = u16::try_from(out.len() - start).expect("callers keep records under 64 KiB");
    out[start + 6..start + HEADER_BYTES].copy_from_slice(&size.to_ne_bytes());
}

/// Whose a record is, and when it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// An index into the stream's events.
    pub event: usize,
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
    pub cpu: Option<u32>,
}

impl Origin {
    #[inline]
    pub(super) fn parse_thread_and_time(&mut self, attr: &Attr, body: &mut Cursor) -> Option<()> {
        if attr.samples(PERF_SAMPLE_TID) {
            (self.pid, self.tid) = (body.u32()?, body.u32()?);
        }
        if attr.samples(PERF_SAMPLE_TIME) {
            self.time = body.u64()?;
        }
        Some(())
    }

    /// Also skips the ids that precede the CPU.
    #[inline]
    pub(super) fn parse_cpu(&mut self, attr: &Attr, body: &mut Cursor) -> Option<()> {
        body.words((attr.sample_type & (PERF_SAMPLE_ID | PERF_SAMPLE_STREAM_ID)).count_ones().into())?;
        if attr.samples(PERF_SAMPLE_CPU) {
            self.cpu = Some(body.u32()?);
            body.u32()?;
        }
        Some(())
    }

    /// The id of the event in our own files.
    pub fn id(&self) -> u64 {
        self.event as u64 + 1
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BuildId {
    bytes: [u8; Self::MAX_BYTES],
    length: u8,
}

impl BuildId {
    pub const MAX_BYTES: usize = 20;

    /// `None` for an empty id. A longer one than records can hold is cut, as perf does.
    pub fn new(id: &[u8]) -> Option<Self> {
        let id = &id[..id.len().min(Self::MAX_BYTES)];
        let mut bytes = [0; Self::MAX_BYTES];
        bytes[..id.len()].copy_from_slice(id);
        (bytes != [0; Self::MAX_BYTES]).then_some(Self { bytes, length: id.len() as u8 })
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }

    /// Old files do not give an id's length, but pad it with zeros.
    pub fn matches(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.as_bytes()))
    }
}

impl fmt::Debug for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What a recording knows about a file beyond its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FileId {
    Unknown,
    Inode { major: u32, minor: u32, inode: u64, generation: u64 },
    Build(BuildId),
}

impl FileId {
    pub(super) fn parse(body: &mut Cursor, is_build_id: bool) -> Option<Self> {
        if is_build_id {
            let field = body.bytes(24)?;
            return Some(
                field[4..].get(..field[0].into()).and_then(BuildId::new).map_or(Self::Unknown, Self::Build),
            );
        }
        let (major, minor, inode, generation) = (body.u32()?, body.u32()?, body.u64()?, body.u64()?);
        Some(if inode == 0 { Self::Unknown } else { Self::Inode { major, minor, inode, generation } })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Unknown => out.put([0u64; 3]),
            Self::Inode { major, minor, inode, generation } => {
                out.put([major, minor]).put([inode, generation])
            }
            Self::Build(id) => out.put([id.length, 0, 0, 0]).put(id.bytes),
        };
    }

    /// Whether the recorder saw an ELF file: by its build-id, or by the stamp in its generation.
    pub fn is_known_elf(&self) -> bool {
        matches!(self, Self::Build(_))
            || matches!(self, Self::Inode { generation, .. } if generation >> 32 & 1 != 0)
    }

    pub fn build_id(&self) -> Option<BuildId> {
        if let Self::Build(id) = self { Some(*id) } else { None }
    }
}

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

pub(super) fn cpu_mode(in_kernel: bool) -> u32 {
    if in_kernel { PERF_RECORD_MISC_KERNEL } else { PERF_RECORD_MISC_USER }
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
