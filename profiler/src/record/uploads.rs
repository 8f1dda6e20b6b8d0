//! Keeps the kernel's view of each process in step with ours.
//!
//! The kernel gets a process's mappings, and their tables, only after a sample has needed them. Its
//! view is always a little behind, so each version of it has a salt, which comes back with each stack.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use profiler_common::maps::{self, MAX_MAPPINGS};

use super::files::Files;
use crate::capture::KernelTables;
use crate::machine::{AddressSpace, ImageId, ImageKind, Images, Mapping};

/// How many outdated views of a process are kept, for samples that are still on their way.
const OUTDATED_VIEWS: usize = 8;
/// When the tables' memory is full it is cleared for those in use, but no more often than this.
const CLEAR_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
struct View {
    salt: u64,
    /// All that the kernel has been given under this salt.
    mappings: Vec<Mapping>,
}

#[derive(Default)]
struct Process {
    identity: u64,
    current: View,
    /// What the kernel holds now, which is less than `current` past [`MAX_MAPPINGS`].
    held: Vec<(Mapping, maps::Mapping)>,
    outdated: VecDeque<View>,
}

pub struct Uploads {
    kernel: KernelTables,
    /// Where each table lies in the kernel.
    positions: HashMap<ImageId, u32>,
    processes: HashMap<u32, Process>,
    salts: u64,
    hasher: foldhash::quality::RandomState,
    last_cleared: Instant,
}

impl Uploads {
    pub fn new(kernel: KernelTables) -> Self {
        Self {
            kernel,
            positions: HashMap::new(),
            processes: HashMap::new(),
            salts: 0,
            hasher: Default::default(),
            last_cleared: Instant::now(),
        }
    }

    /// Makes sure that the kernel can unwind through `used`, the mappings of a stack that it could not.
    pub fn provide(&mut self, pid: u32, identity: u64, used: &[Mapping], images: &Images, files: &Files) {
        if self.processes.get(&pid).is_some_and(|process| process.identity != identity) {
            self.outdate(pid);
        }
        let is_held = |uploads: &Self, mapping: &Mapping| {
            uploads
                .processes
                .get(&pid)
                .is_some_and(|process| process.held.iter().any(|(held, _)| held == mapping))
        };
        if used.iter().all(|mapping| is_held(self, mapping)) {
            return;
        }
        self.make_room(used, files);
        let missing: Vec<_> = used.iter().filter(|mapping| !is_held(self, mapping)).copied().collect();
        let new: Vec<_> = missing
            .into_iter()
            .filter_map(|mapping| Some((mapping, self.convert(mapping, images, files)?)))
            .collect();
        if new.is_empty() {
            return;
        }
        let process = self.processes.entry(pid).or_default();
        if process.current.salt == 0 {
            self.salts += 1;
            process.current.salt = self.hasher.hash_one(self.salts) | 1;
        }
        process.identity = identity;
        for (mapping, converted) in new {
            // The same code may come again in a larger or smaller piece.
            process.held.retain(|(held, _)| held.end <= mapping.start || mapping.end <= held.start);
            process.held.push((mapping, converted));
            if !process.current.mappings.contains(&mapping) {
                process.current.mappings.push(mapping);
            }
        }
        process.held.drain(..process.held.len().saturating_sub(MAX_MAPPINGS));
        let mut list: Vec<_> = process.held.iter().map(|&(_, converted)| converted).collect();
        list.sort_unstable_by_key(|mapping| mapping.start);
        let is_python =
            |(held, _): &(Mapping, _)| files.get(held.image).is_some_and(|file| file.python.is_some());
        let has_python = process.held.iter().any(is_python);
        self.kernel.set_process(pid, identity, process.current.salt, &list, has_python);
    }

    /// Whether the kernel was told of another program with this pid.
    pub fn knows_another(&self, pid: u32, identity: u64) -> bool {
        self.processes.get(&pid).is_some_and(|process| process.identity != identity)
    }

    fn make_room(&mut self, used: &[Mapping], files: &Files) {
        let absent = used.iter().filter(|mapping| !self.positions.contains_key(&mapping.image));
        let sizes = absent.filter_map(|mapping| Some(files.get(mapping.image)?.table()?.words().len()));
        let needed: usize = sizes.filter(|&words| words <= self.kernel.capacity_in_words()).sum();
        if needed > self.kernel.free_words() && self.last_cleared.elapsed() > CLEAR_INTERVAL {
            let pids: Vec<u32> = self.processes.keys().copied().collect();
            pids.into_iter().for_each(|pid| self.outdate(pid));
            self.kernel.clear_tables();
            self.positions.clear();
            self.last_cleared = Instant::now();
        }
    }

    /// `None` if its table does not fit, so that its stacks go on being unwound in user space.
    fn convert(&mut self, mapping: Mapping, images: &Images, files: &Files) -> Option<maps::Mapping> {
        let length = u32::try_from(mapping.end - mapping.start).unwrap_or(u32::MAX);
        let Some(table) = files.get(mapping.image).and_then(|file| file.table()) else {
            let is_generated = images[mapping.image].kind == ImageKind::Anonymous;
            let table = if is_generated { maps::Mapping::GENERATED } else { maps::Mapping::NO_FILE };
            return Some(maps::Mapping { start: mapping.start, length, code_offset: 0, table, index: 0 });
        };
        let position = match self.positions.get(&mapping.image) {
            Some(&position) => position,
            None => *self.positions.entry(mapping.image).or_insert(self.kernel.add_table(table.words())?),
        };
        // A mapping is whole pages, and a table only the code in them.
        let first = mapping.file_offset.max(table.file_offsets.start);
        let end = mapping.file_offset.saturating_add(length.into()).min(table.file_offsets.end);
        Some(maps::Mapping {
            start: mapping.start + (first - mapping.file_offset),
            length: end.checked_sub(first)? as u32,
            code_offset: (first - table.file_offsets.start) as u32,
            table: position,
            index: table.index,
        })
    }

    /// Takes note of a new mapping, which may replace code that the kernel knows.
    pub fn mapped(&mut self, pid: u32, new: &Mapping) {
        if self
            .processes
            .get(&pid)
            .is_some_and(|process| process.current.mappings.iter().any(|old| old.contradicts(new)))
        {
            self.outdate(pid);
        }
    }

    fn outdate(&mut self, pid: u32) {
        let Some(process) = self.processes.get_mut(&pid).filter(|process| process.current.salt != 0) else {
            return;
        };
        self.kernel.remove_process(pid);
        process.held.clear();
        process.outdated.push_front(std::mem::take(&mut process.current));
        process.outdated.truncate(OUTDATED_VIEWS);
    }

    /// For a process that has exited or called `execve`.
    pub fn forget(&mut self, pid: u32) {
        if self.processes.remove(&pid).is_some() {
            self.kernel.remove_process(pid);
        }
    }

    /// The room of the other tables comes back when all are cleared.
    pub fn retain_tables(&mut self, used: &HashSet<ImageId>) {
        self.positions.retain(|image, _| used.contains(image));
    }

    pub fn process_map_bytes(&self) -> u64 {
        (self.processes.len() * size_of::<maps::Process>().next_power_of_two()) as u64
    }

    /// The index of the first frame that the kernel took for code that was no longer there.
    #[inline]
    pub fn first_stale_frame(
        &self,
        pid: u32,
        salt: u64,
        frames: &[u64],
        space: &AddressSpace,
    ) -> Option<usize> {
        let process = self.processes.get(&pid)?;
        if salt == process.current.salt || salt == 0 {
            return None;
        }
        let Some(view) = process.outdated.iter().find(|view| view.salt == salt) else { return Some(0) };
        frames.iter().position(|&address| {
            let believed = view.mappings.iter().filter(|mapping| mapping.contains(address));
            believed
                .into_iter()
                .any(|believed| space.find(address).is_none_or(|actual| actual.contradicts(believed)))
        })
    }
}
