//! The BPF maps that hold unwind tables and the code of each process.

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use bytemuck::Zeroable;
use memmap2::MmapRaw;
use profiler_common::maps::{CHUNK_WORDS, MAX_CHUNKS, MAX_MAPPINGS, Mapping, Process};

use super::{KernelPythons, maps};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct ProcessValue(Process);

// SAFETY: `Process` is `bytemuck::Pod`, which promises the same.
unsafe impl aya::Pod for ProcessValue {}

const WORDS_A_CHUNK: usize = CHUNK_WORDS as usize;

pub struct KernelTables {
    chunk_slots: MapData,
    chunks: Vec<MmapRaw>,
    used_words: usize,
    capacity_in_words: usize,
    processes: HashMap<MapData, u32, ProcessValue>,
    pub pythons: Option<KernelPythons>,
}

impl KernelTables {
    pub(super) fn new(chunk_slots: MapData, processes: HashMap<MapData, u32, ProcessValue>) -> Self {
        Self {
            chunk_slots,
            chunks: Vec::new(),
            used_words: 0,
            capacity_in_words: MAX_CHUNKS * WORDS_A_CHUNK,
            processes,
            pythons: None,
        }
    }

    /// Before any table is added.
    pub fn limit_to(&mut self, bytes: usize) {
        self.capacity_in_words = (bytes / 4 / WORDS_A_CHUNK).clamp(1, MAX_CHUNKS) * WORDS_A_CHUNK;
    }

    pub fn capacity_in_words(&self) -> usize {
        self.capacity_in_words
    }

    pub(super) fn grow_to(&mut self, chunks: usize) -> Result<()> {
        let new = (self.chunks.len()..chunks)
            .map(|index| Ok((index as u32, maps::create_table_chunk()?)))
            .collect::<Result<Vec<_>>>()?;
        maps::insert_all(&self.chunk_slots, &new)?;
        new.iter().try_for_each(|(_, chunk)| {
            maps::map_array(chunk, 4 * WORDS_A_CHUNK).map(|mapped| self.chunks.push(mapped))
        })
    }

    /// Gives the table's position, or `None` if there is no room left.
    pub fn add_table(&mut self, mut table: &[u32]) -> Option<u32> {
        let position = self.used_words;
        (table.len() <= self.free_words()).then_some(())?;
        self.grow_to((position + table.len()).div_ceil(WORDS_A_CHUNK))
            .inspect_err(|error| log::debug!("{error:#}"))
            .ok()?;
        while !table.is_empty() {
            let (chunk, offset) =
                (&self.chunks[self.used_words / WORDS_A_CHUNK], self.used_words % WORDS_A_CHUNK);
            let part = table.split_off(..table.len().min(WORDS_A_CHUNK - offset))?;
            // SAFETY: within the mapping, and in a part that no process's entry points to yet.
            unsafe {
                chunk
                    .as_mut_ptr()
                    .cast::<u32>()
                    .add(offset)
                    .copy_from_nonoverlapping(part.as_ptr(), part.len())
            };
            self.used_words += part.len();
        }
        Some(position as u32)
    }

    pub fn free_words(&self) -> usize {
        self.capacity_in_words - self.used_words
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
    pub fn set_process(
        &mut self,
        pid: u32,
        identity: u64,
        salt: u64,
        mappings: &[Mapping],
        has_python: bool,
    ) {
        let mut process = Process {
            identity,
            salt,
            count: mappings.len() as u64,
            has_python: has_python.into(),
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
