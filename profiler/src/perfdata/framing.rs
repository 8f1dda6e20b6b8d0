//! What all records have: a header, and where they come from.

use super::attr::Attr;
use super::sys::*;
use crate::cursor::{Cursor, Put};

pub const HEADER_BYTES: usize = 8;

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

    pub(super) fn is_kernel(self) -> bool {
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

pub(super) fn cpu_mode(in_kernel: bool) -> u32 {
    if in_kernel { PERF_RECORD_MISC_KERNEL } else { PERF_RECORD_MISC_USER }
}
