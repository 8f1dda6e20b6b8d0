//! The BPF maps that hold unwind tables and the code of each process.

use aya::maps::{HashMap, MapData};
use bytemuck::Zeroable;
use memmap2::MmapRaw;
use profiler_common::maps::{MAX_MAPPINGS, Mapping, Process, TableLine};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct ProcessValue(Process);

// SAFETY: `Process` is `bytemuck::Pod`, which promises the same.
unsafe impl aya::Pod for ProcessValue {}

pub struct KernelTables {
    words: MmapRaw,
    used_words: usize,
    processes: HashMap<MapData, u32, ProcessValue>,
}

impl KernelTables {
    pub(super) fn new(words: MmapRaw, processes: HashMap<MapData, u32, ProcessValue>) -> Self {
        Self { words, used_words: 0, processes }
    }

    pub fn capacity_in_words(&self) -> usize {
        self.words.len() / 4
    }

    /// Gives the table's position, or `None` if there is no room left.
    pub fn add_table(&mut self, table: &[u32]) -> Option<u32> {
        let position = self.used_words;
        (position + table.len() <= self.capacity_in_words()).then_some(())?;
        // SAFETY: within the mapping, and in a part that no process's entry points to yet.
        unsafe {
            self.words
                .as_mut_ptr()
                .cast::<u32>()
                .add(position)
                .copy_from_nonoverlapping(table.as_ptr(), table.len())
        };
        self.used_words = (position + table.len()).next_multiple_of(size_of::<TableLine>() / 4);
        Some(position as u32)
    }

    pub fn free_words(&self) -> usize {
        self.capacity_in_words() - self.used_words
    }

    /// All processes must have been removed.
    pub fn clear_tables(&mut self) {
        // Programs that are running may still read the old tables. This waits for an RCU grace period.
        if rustix::thread::membarrier(rustix::thread::MembarrierCommand::Global).is_err() {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        self.used_words = 0;
    }

    /// `mappings` are in order, and at most [`MAX_MAPPINGS`]. If the map is full, the process's
    /// stacks go on being unwound in user space.
    pub fn set_process(&mut self, pid: u32, identity: u64, salt: u64, mappings: &[Mapping]) {
        let mut process = Process {
            identity,
            salt,
            count: mappings.len() as u64,
            mappings: [Mapping::zeroed(); MAX_MAPPINGS],
        };
        process.mappings[..mappings.len()].copy_from_slice(mappings);
        if let Err(error) = self.processes.insert(pid, ProcessValue(process), 0) {
            log::debug!("cannot give the kernel the mappings of process {pid}: {error}");
        }
    }

    pub fn remove_process(&mut self, pid: u32) {
        // It is absent if the map was full.
        let _ = self.processes.remove(&pid);
    }
}
