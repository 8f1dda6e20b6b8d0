//! The memory budget: how it is shared out, and what is given up when the agent passes it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use indicatif::DecimalBytes;

use crate::files::mapped::release_mapped_pages;
use crate::record::Recorder;

/// What is evicted may have to be read again at once, so this is not done more often.
const EVICTION_INTERVAL: Duration = Duration::from_secs(10);
/// Blocks from this size on go back to the kernel when they are freed.
const LARGE_BLOCK_BYTES: i32 = 256 << 10;

pub struct MemoryBudget {
    max_bytes: u64,
    /// The BPF maps of a fixed size that our own resident memory does not show.
    pub unmapped_bytes: u64,
    /// As of the last look.
    pub used: u64,
    pub evictions: u64,
    statm: Option<File>,
    /// What was left after the last release.
    floor: u64,
    last_eviction: Option<Instant>,
    has_warned: bool,
}

impl MemoryBudget {
    pub fn new(max_bytes: u64) -> Self {
        // SAFETY: this only sets a parameter. Left to itself, the allocator raises it to the largest block so far.
        unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES) };
        let statm = File::open("/proc/self/statm").ok();
        Self {
            max_bytes,
            unmapped_bytes: 0,
            used: 0,
            evictions: 0,
            statm,
            floor: 0,
            last_eviction: None,
            has_warned: false,
        }
    }

    /// For the unwind tables in the kernel.
    pub fn for_tables(&self) -> usize {
        self.max_bytes as usize / 3
    }

    pub fn for_rings(&self) -> usize {
        self.max_bytes as usize / 8
    }

    /// For records that wait for the worker.
    pub fn for_queue(&self) -> usize {
        self.max_bytes as usize / 8
    }

    /// Gives back what costs little to get again: the pages of mapped files, and what has been freed.
    pub fn release(&mut self) {
        release_mapped_pages();
        // SAFETY: it has no preconditions.
        unsafe { libc::malloc_trim(0) };
        self.floor = self.resident();
    }

    fn resident(&self) -> u64 {
        let mut text = [0; 128];
        let length = self.statm.as_ref().and_then(|file| file.read_at(&mut text, 0).ok()).unwrap_or(0);
        let pages =
            str::from_utf8(&text[..length]).ok().and_then(|text| text.split(' ').nth(1)?.parse::<u64>().ok());
        pages.unwrap_or(0) * rustix::param::page_size() as u64
    }

    pub fn enforce(&mut self, recorder: &mut Recorder) {
        let (mut resident, hidden) = (self.resident(), self.unmapped_bytes + recorder.process_map_bytes());
        // Early, so that the next large file finds room.
        if resident + hidden > self.max_bytes / 2 && resident > self.floor + self.max_bytes / 16 {
            self.release();
            resident = self.floor;
        }
        let may_evict = self.last_eviction.is_none_or(|then| then.elapsed() > EVICTION_INTERVAL);
        for spares_sampled in [true, false] {
            if may_evict && resident + hidden > self.max_bytes {
                let files = recorder.evict(spares_sampled);
                self.release();
                (resident, self.evictions) = (self.floor, self.evictions + files);
                self.last_eviction = (files > 0).then(Instant::now).or(self.last_eviction);
            }
        }
        self.used = resident + hidden;
        if may_evict && self.used > self.max_bytes && !std::mem::replace(&mut self.has_warned, true) {
            log::warn!("the agent takes {} with all evicted: raise --max-memory", DecimalBytes(self.used));
        }
    }
}
