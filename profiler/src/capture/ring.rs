//! The rings that perf events write their records to, one for each CPU.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use memmap2::{MmapOptions, MmapRaw};
use rustix::param::page_size;

use super::perf_event::{self, PerfEvent, Scope};
use super::refusal::OUT_OF_DESCRIPTORS;
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::events::Events;
use crate::perfdata::framing::{HEADER_BYTES, Header};
use crate::perfdata::order::Batch;
use crate::perfdata::record::Record;
use crate::perfdata::sys::{PERF_RECORD_LOST, perf_event_mmap_page};

const MIN_RING_BYTES: usize = 16 << 10;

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
        let memory = MmapOptions::new()
            .len(page_size() + bytes.max(page_size()))
            .map_raw(owner.as_fd().as_raw_fd())?;
        Ok(Self { owner, memory, joined: Vec::new() })
    }

    pub fn drain(&mut self, mut take: impl FnMut(&[u8])) {
        let page = self.memory.as_mut_ptr().cast::<perf_event_mmap_page>();
        let size = self.memory.len() - page_size();
        // SAFETY: the first page has these two aligned counters, which the kernel uses atomically.
        let (head, tail) = unsafe {
            (AtomicU64::from_ptr(&raw mut (*page).data_head), AtomicU64::from_ptr(&raw mut (*page).data_tail))
        };
        // SAFETY: callers stay within the data, and between tail and head, which the kernel leaves alone.
        let data = |offset: usize, length: usize| unsafe {
            std::slice::from_raw_parts(self.memory.as_ptr().add(page_size() + offset), length)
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

/// One ring for each CPU.
#[derive(Default)]
pub struct Rings {
    pub by_cpu: Vec<(u32, PerfRing)>,
    pub bytes: usize,
    /// The events that write here, and how many of their records the rings have said were lost.
    pub events: Vec<PerfEvent>,
    pub reported_lost: u64,
}

impl Rings {
    /// With smaller rings than `bytes`, if this user may not lock that much memory.
    pub fn open(cpus: &[u32], mut bytes: usize, wake_bytes: impl Fn(usize) -> usize) -> Result<Self> {
        loop {
            match cpus
                .iter()
                .map(|&cpu| Ok((cpu, PerfRing::new(cpu, bytes, wake_bytes(bytes))?)))
                .collect::<io::Result<_>>()
            {
                Ok(by_cpu) => return Ok(Self { by_cpu, bytes, ..Self::default() }),
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM))
                        && bytes > MIN_RING_BYTES =>
                {
                    bytes /= 2
                }
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => anyhow::bail!(OUT_OF_DESCRIPTORS),
                Err(error) => {
                    return Err(error)
                        .context("cannot map a ring: raise `ulimit -l` or kernel.perf_event_mlock_kb");
                }
            }
        }
    }

    /// A ring reports a loss only before its next record.
    pub fn unreported_lost(&self) -> u64 {
        self.events.iter().map(|event| event.read_words()[1]).sum::<u64>().saturating_sub(self.reported_lost)
    }

    pub fn drain(&mut self, layout: &Events, source: u32, into: &mut Batch) {
        for (_, ring) in &mut self.by_cpu {
            ring.drain(|record| {
                if record.starts_with(&PERF_RECORD_LOST.to_ne_bytes())
                    && let Some((_, Record::Lost(count))) = layout.parse(record)
                {
                    self.reported_lost += count;
                }
                into.push(layout.time_of(record).unwrap_or(0), source, record);
            });
        }
    }
}
