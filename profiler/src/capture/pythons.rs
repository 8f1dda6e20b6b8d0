//! The BPF maps that say which processes run CPython, and which of their code has been described.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use memmap2::MmapRaw;
use profiler_common::maps::SEEN_CODE_SLOTS;
use profiler_common::python::Interpreter;

use super::maps;

type Value = [u8; size_of::<Interpreter>()];

pub struct KernelPythons {
    processes: HashMap<MapData, u32, Value>,
    seen_code: MmapRaw,
}

impl KernelPythons {
    pub(super) fn new(processes: HashMap<MapData, u32, Value>, seen_code: &MapData) -> Result<Self> {
        Ok(Self { processes, seen_code: maps::map_array(seen_code, 8 * SEEN_CODE_SLOTS as usize)? })
    }

    /// If the map is full, the process's stacks are counted as lacking their Python frames.
    pub fn set(&mut self, pid: u32, python: &Interpreter) {
        if let Err(error) = self.processes.insert(pid, bytemuck::cast::<_, Value>(*python), 0) {
            log::debug!("cannot tell the kernel that process {pid} runs Python: {error}");
        }
    }

    pub fn remove(&mut self, pid: u32) {
        // It is absent if the map was full.
        let _ = self.processes.remove(&pid);
    }

    /// Has all code described again when it is next met.
    pub fn forget_code(&self) {
        for slot in 0..SEEN_CODE_SLOTS as usize {
            // SAFETY: within the mapping, and BPF reads and writes each word at once.
            unsafe { AtomicU64::from_ptr(self.seen_code.as_mut_ptr().cast::<u64>().add(slot)) }
                .store(0, Ordering::Relaxed);
        }
    }
}
