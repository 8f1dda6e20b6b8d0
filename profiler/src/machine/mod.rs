//! The recorded machine at one moment: which thread has which name, and which code lies where.
//!
//! Applying a stream's records in order of time keeps it current.

mod image;
mod labels;
mod python;
mod space;

use std::collections::VecDeque;

use foldhash::fast::RandomState;
use hashbrown::{HashMap, HashSet};
use indexmap::IndexSet;

pub use self::image::{Image, ImageKind, Images, KERNEL_NAME};
pub use self::labels::{LabelSets, LabelsId};
pub use self::space::{AddressSpace, ImageId, Mapping};
use crate::perfdata::code::NamedCode;
use crate::perfdata::extension::Extension;
use crate::perfdata::record::{KERNEL_PID, Mmap, Record, Task};
use crate::text::printable;

/// A thread is still sampled after its exit record, for as long as freeing its memory takes.
const EXIT_GRACE_NS: u64 = 10_000_000_000;

/// Of all processes together. A small file could ask for any number, by forking a large process again and again.
pub const MAX_MAPPINGS: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CommId(pub u32);

struct Thread {
    pid: u32,
    comm: Option<CommId>,
    exited_at: Option<u64>,
}

#[derive(Default)]
pub struct Process {
    pub space: AddressSpace,
    /// The generated code that has names, with the offsets that those have. Its images mean nothing.
    named: AddressSpace,
    pub parent: u32,
    /// The first file that `execve` mapped.
    pub program: Option<ImageId>,
    has_just_started: bool,
    /// New with each `fork` and `execve`.
    pub incarnation: u64,
    running_threads: u32,
}

impl Process {
    /// The mapping that gives the site of the code at `address`.
    #[inline]
    pub fn find_code(&self, address: u64, images: &Images) -> Option<Mapping> {
        let mapping = *self.space.find(address)?;
        if self.named.mappings().is_empty() || images[mapping.image].kind != ImageKind::Anonymous {
            return Some(mapping);
        }
        Some(self.named.find(address).map_or(mapping, |&named| Mapping { image: mapping.image, ..named }))
    }

    pub fn has_exited(&self) -> bool {
        self.running_threads == 0
    }
}

#[derive(Default)]
pub struct Machine {
    pub images: Images,
    pub kernel: AddressSpace,
    pub labels: LabelSets,
    processes: HashMap<u32, Process>,
    threads: HashMap<u32, Thread>,
    comms: IndexSet<Box<str>, RandomState>,
    /// Times and tids.
    exits: VecDeque<(u64, u32)>,
    last_version: u64,
    /// Since the mappings were last counted.
    copied_mappings: usize,
    /// Whether [`MAX_MAPPINGS`] was reached, so that later children lose those of their parents.
    pub is_overfull: bool,
}

impl Machine {
    pub fn apply(&mut self, time: u64, record: &Record) {
        match *record {
            Record::Mmap(mmap) if mmap.executable || mmap.pid == KERNEL_PID => self.map(time, &mmap),
            Record::Comm { pid, tid, name, exec } => {
                let comm = self.intern_comm(&printable(name));
                if exec {
                    // The thread that calls `execve` takes over the first thread's id, even after its exit.
                    self.start_thread(pid, tid);
                    let process = self.replace_space(pid, AddressSpace::default());
                    (process.program, process.has_just_started) = (None, true);
                }
                self.thread_mut(pid, tid).comm = Some(comm);
            }
            Record::Fork { task, inherits } => self.fork(task, inherits),
            Record::Exit(task) => self.exit(time, task.tid),
            Record::Ksymbol { start, length, name, removed } => {
                let end = start.saturating_add(length.into());
                self.last_version += 1;
                if removed {
                    self.kernel.remove(start, end, self.last_version);
                } else {
                    let image = self.images.intern_generated_kernel_code(name, start);
                    self.kernel.insert(Mapping { start, end, file_offset: 0, image }, self.last_version);
                }
            }
            Record::Extension(Extension::PythonFunction { number, file, name }) => {
                self.images.add_python_function(number, file, name)
            }
            Record::BuildId(ref entry) => self.images.add_build_id(entry),
            Record::Extension(Extension::Beginning { ref labels, .. }) => {
                self.kernel = AddressSpace::default();
                self.processes.clear();
                self.threads.clear();
                self.exits.clear();
                self.labels.begin(labels);
            }
            Record::Extension(Extension::Labels { pid, ref labels, .. }) => self.labels.set(pid, labels),
            _ => {}
        }
    }

    fn map(&mut self, time: u64, mmap: &Mmap) {
        let mapping = self.images.intern(mmap);
        self.last_version += 1;
        let version = self.last_version;
        if mmap.pid == KERNEL_PID {
            self.kernel.insert(mapping, version);
        } else {
            self.thread_mut(mmap.pid, mmap.tid);
            self.make_room_for_copy(mmap.pid);
            let process = self.processes.entry(mmap.pid).or_default();
            process.space.insert(mapping, version);
            // What ran before the recording is described at time zero.
            if std::mem::take(&mut process.has_just_started) || (time == 0 && process.program.is_none()) {
                process.program = Some(mapping.image).filter(|_| mmap.path.starts_with(b"/"));
            }
        }
    }

    /// A process that shares its mappings gets a copy with its first change.
    fn make_room_for_copy(&mut self, pid: u32) {
        let Some(space) = self.space(pid).filter(|space| space.is_shared()) else { return };
        self.copied_mappings += space.mappings().len();
        if !self.is_overfull && self.copied_mappings > MAX_MAPPINGS {
            let own =
                self.processes.values().map(|process| &process.space).filter(|space| !space.is_shared());
            self.is_overfull =
                own.map(|space| space.mappings().len()).sum::<usize>() > MAX_MAPPINGS - MAX_MAPPINGS / 8;
            self.copied_mappings = MAX_MAPPINGS - MAX_MAPPINGS / 8;
        }
        if self.is_overfull {
            self.replace_space(pid, AddressSpace::default());
        }
    }

    fn fork(&mut self, task: Task, inherits: bool) {
        let comm = self.threads.get(&task.parent_tid).and_then(|parent| parent.comm);
        if task.pid != task.parent_pid && task.pid == task.tid {
            let space = self.space(task.parent_pid).filter(|_| inherits).cloned().unwrap_or_default();
            let program =
                self.process(task.parent_pid).filter(|_| inherits).and_then(|parent| parent.program);
            let process = self.replace_space(task.pid, space);
            (process.parent, process.program, process.has_just_started) = (task.parent_pid, program, false);
        }
        self.start_thread(task.pid, task.tid).comm = comm;
    }

    fn replace_space(&mut self, pid: u32, mut space: AddressSpace) -> &mut Process {
        self.last_version += 1;
        space.version = self.last_version;
        let process = self.processes.entry(pid).or_default();
        (process.space, process.named) = (space, AddressSpace::default());
        process.incarnation = self.last_version;
        process
    }

    /// From now on, the sites of this code count from `offset` or, without one, are its addresses again.
    pub fn name_code(&mut self, code: &NamedCode, offset: Option<u64>) {
        let Some(process) = self.processes.get_mut(&code.pid) else { return };
        let NamedCode { start, end, .. } = *code;
        self.last_version += 1;
        process.space.version = self.last_version;
        match offset {
            Some(file_offset) => {
                process.named.insert(Mapping { start, end, file_offset, image: ImageId(0) }, 0)
            }
            None => process.named.remove(start, end, 0),
        }
    }

    fn start_thread(&mut self, pid: u32, tid: u32) -> &mut Thread {
        self.stop_counting(tid);
        self.processes.entry(pid).or_default().running_threads += 1;
        self.threads.entry(tid).insert(Thread { pid, comm: None, exited_at: None }).into_mut()
    }

    fn thread_mut(&mut self, pid: u32, tid: u32) -> &mut Thread {
        if self.threads.get(&tid).is_none_or(|thread| thread.pid != pid) {
            return self.start_thread(pid, tid);
        }
        self.threads.get_mut(&tid).expect("just found")
    }

    fn stop_counting(&mut self, tid: u32) {
        let running = self.threads.get(&tid).filter(|thread| thread.exited_at.is_none());
        if let Some(process) = running.and_then(|thread| self.processes.get_mut(&thread.pid)) {
            process.running_threads -= 1;
        }
    }

    fn exit(&mut self, time: u64, tid: u32) {
        self.stop_counting(tid);
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.exited_at = Some(time);
            self.exits.push_back((time, tid));
        }
        self.forget_exited(time);
    }

    fn forget_exited(&mut self, time: u64) {
        while let Some((then, tid)) =
            self.exits.pop_front_if(|(then, _)| time.saturating_sub(*then) > EXIT_GRACE_NS)
        {
            let Some(thread) = self.threads.get(&tid).filter(|thread| thread.exited_at == Some(then)) else {
                continue;
            };
            if self.processes.get(&thread.pid).is_some_and(Process::has_exited) {
                self.processes.remove(&thread.pid);
            }
            self.threads.remove(&tid);
        }
    }

    /// The pid and tid of each thread that has not been seen to exit.
    pub fn running_threads(&self) -> impl Iterator<Item = (u32, u32)> {
        self.threads
            .iter()
            .filter(|(_, thread)| thread.exited_at.is_none())
            .map(|(&tid, thread)| (thread.pid, tid))
    }

    /// For a stream without end: forgets the names and images that nothing has any more, and gives the images
    /// that stay. All other [`ImageId`]s, and all [`CommId`]s, are void.
    pub fn forget_unused(&mut self, time: u64) -> HashSet<ImageId> {
        self.forget_exited(time);
        let old = std::mem::take(&mut self.comms);
        for comm in self.threads.values_mut().flat_map(|thread| &mut thread.comm) {
            *comm = CommId(self.comms.insert_full(old[comm.0 as usize].clone()).0 as u32);
        }
        let spaces = self.processes.values().map(|process| &process.space).chain([&self.kernel]);
        let mapped = spaces.flat_map(AddressSpace::mappings).map(|mapping| mapping.image);
        let used: HashSet<_> =
            mapped.chain(self.processes.values().filter_map(|process| process.program)).collect();
        self.images.retain(|image| used.contains(&image));
        used
    }

    #[inline]
    pub fn process(&self, pid: u32) -> Option<&Process> {
        self.processes.get(&pid)
    }

    #[inline]
    pub fn space(&self, pid: u32) -> Option<&AddressSpace> {
        self.process(pid).map(|process| &process.space)
    }

    /// The thread's name. One whose name is not known gets perf's stand-in, `:tid`.
    #[inline]
    pub fn comm(&mut self, tid: u32) -> CommId {
        match self.threads.get(&tid).and_then(|thread| thread.comm) {
            Some(comm) => comm,
            None if tid == 0 => self.intern_comm("swapper"),
            None => self.intern_comm(&format!(":{}", tid.cast_signed())),
        }
    }

    pub fn knows_thread(&self, tid: u32) -> bool {
        self.threads.contains_key(&tid)
    }

    /// Safe to print.
    pub fn comm_name(&self, comm: CommId) -> &str {
        &self.comms[comm.0 as usize]
    }

    /// By [`CommId`].
    pub fn comm_names(&self) -> impl Iterator<Item = &str> {
        self.comms.iter().map(|name| &**name)
    }

    fn intern_comm(&mut self, name: &str) -> CommId {
        CommId(self.comms.get_index_of(name).unwrap_or_else(|| self.comms.insert_full(name.into()).0) as u32)
    }

    /// The kernel's mapping at `address`.
    pub fn kernel_mapping(&mut self, address: u64) -> Option<Mapping> {
        self.kernel.find(address).copied().or_else(|| self.images.entry_trampoline_at(address))
    }
}
