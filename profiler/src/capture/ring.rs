//! The ring that perf events on one CPU write their records to.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use profiler_common::PAGE_SIZE;

use super::perf_event::{self, PerfEvent, Scope};
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::record::{HEADER_BYTES, Header};
use crate::perfdata::sys::perf_event_mmap_page;

pub struct PerfRing {
    /// An event of our own, so that the ring outlives each target that writes to it.
    owner: PerfEvent,
    memory: MmapRaw,
    /// For a record that wraps around the end.
    joined: Vec<u8>,
}

impl AsFd for PerfRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}

impl PerfRing {
    /// `bytes` is a power of two. The descriptor becomes readable each time that `wake_bytes` have come.
    pub fn new(cpu: u32, bytes: usize, wake_bytes: usize) -> io::Result<Self> {
        let dummy = perf_event::dummy();
        let attr =
            Attr { flags: dummy.flags | flag::WATERMARK, wakeup_watermark: wake_bytes as u32, ..dummy };
        let owner = PerfEvent::open(&attr, Scope::Thread(0), Some(cpu), None)?;
        let memory = MmapOptions::new().len(PAGE_SIZE + bytes).map_raw(owner.as_fd().as_raw_fd())?;
        Ok(Self { owner, memory, joined: Vec::new() })
    }

    pub fn drain(&mut self, mut take: impl FnMut(&[u8])) {
        let page = self.memory.as_mut_ptr().cast::<perf_event_mmap_page>();
        let size = self.memory.len() - PAGE_SIZE;
        // SAFETY: the first page has these two aligned counters, which the kernel uses atomically.
        let (head, tail) = unsafe {
            (AtomicU64::from_ptr(&raw mut (*page).data_head), AtomicU64::from_ptr(&raw mut (*page).data_tail))
        };
        // SAFETY: callers stay within the data, and between tail and head, which the kernel leaves alone.
        let data = |offset: usize, length: usize| unsafe {
            std::slice::from_raw_parts(self.memory.as_ptr().add(PAGE_SIZE + offset), length)
        };
        let (mut position, end) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
        while position < end {
            // Records are aligned, so a header never wraps.
            let offset = position as usize % size;
            let length = Header::parse(data(offset, HEADER_BYTES), false)
                .map_or(size, |header| header.size)
                .clamp(HEADER_BYTES, size);
            if offset + length <= size {
                take(data(offset, length));
            } else {
                data(offset, size - offset).clone_into(&mut self.joined);
                self.joined.extend_from_slice(data(0, offset + length - size));
                take(&self.joined);
            }
            position += length as u64;
        }
        tail.store(position, Ordering::Release);
    }
}
