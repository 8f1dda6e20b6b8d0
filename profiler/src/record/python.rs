//! Knows which processes run CPython, and gives their stacks the frames that the kernel walked.

use std::collections::BTreeSet;

use foldhash::fast::RandomState;
use hashbrown::HashMap;
use indexmap::IndexSet;
use profiler_common::python::{self, Frame};
use profiler_common::step::End;

use super::files::MappedFile;
use super::stack::Stack;
use crate::capture::{KernelPythons, Status};
use crate::machine::Mapping;
use crate::perfdata::extension::Extension;
use crate::perfdata::framing::Origin;
use crate::perfdata::python::PythonFrame;
use crate::python::{Build, Code, Lines, Loaded, walk_sleeping};
use crate::text::{base_name, count};

/// Past this many code objects, the kernel is made to describe those that are still in use again.
const MAX_CODES: usize = 1 << 15;
/// More distinct functions than any program has, unless it makes up names without end.
const MAX_FUNCTIONS: usize = 1 << 20;
/// An agent forgets them all when they are more than this.
const MAX_KEPT_FUNCTIONS: usize = 1 << 15;

const MAX_EVALUATOR_BYTES: u32 = 64 << 10;

/// Why stacks lack Python's frames.
#[derive(Clone, Default)]
pub struct Lacks {
    unknown_builds: BTreeSet<String>,
    without_bpf: bool,
    stacks: u64,
}

impl Lacks {
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let builds = self.unknown_builds.iter().map(|build| {
            format!("{build} has only native frames: prof knows the usual builds of CPython 3.11 to 3.14")
        });
        let without_bpf = "Python has only native frames: its own take BPF, and prof's own unwinder";
        let stacks = (self.stacks > 0).then(|| {
            format!(
                "{} the evaluator in place of some Python frames, which were being changed, could not be read, or ran before prof had seen the process",
                count(self.stacks, "stack") + if self.stacks == 1 { " has" } else { " have" }
            )
        });
        builds.chain(self.without_bpf.then(|| without_bpf.to_owned())).chain(stacks)
    }
}

#[derive(Default)]
pub struct Pythons {
    kernel: Option<KernelPythons>,
    processes: HashMap<u32, Loaded>,
    /// Those with a build that cannot be walked, until they are sampled.
    unknown: HashMap<u32, String>,
    /// Files and names.
    functions: IndexSet<(String, String), RandomState>,
    /// The number of the first of those. A wait that is still open may have an earlier one.
    first_number: u32,
    /// By key, each with the number of its function: since the kernel last forgot them, and before.
    codes: [HashMap<u64, (u32, Lines)>; 2],
    /// The time and thread of the last walk, and its frames.
    walked: (u64, u32),
    frames: Vec<Frame>,
    /// The low half of that of each native frame of the next stack.
    pub stack_pointers: Vec<u32>,
}

impl Pythons {
    pub fn new(kernel: Option<KernelPythons>) -> Self {
        Self { kernel, ..Self::default() }
    }

    pub fn mapped(&mut self, pid: u32, mapping: &Mapping, file: &MappedFile) {
        match &file.python {
            Some(Build::Known(loaded)) => {
                let address =
                    file.elf.address_of_mapping(mapping.file_offset..mapping.offset_of(mapping.end));
                address
                    .into_iter()
                    .for_each(|address| self.add(pid, loaded.moved_by(mapping.start.wrapping_sub(address))))
            }
            Some(Build::Unknown(name)) => drop(self.unknown.insert(pid, name.clone())),
            None => {}
        }
    }

    fn add(&mut self, pid: u32, loaded: Loaded) {
        self.kernel.iter_mut().for_each(|kernel| kernel.set(pid, &loaded.interpreter));
        self.processes.insert(pid, loaded);
    }

    pub fn forked(&mut self, parent: u32, child: u32) {
        self.forget(child);
        self.processes.get(&parent).cloned().into_iter().for_each(|loaded| self.add(child, loaded));
    }

    /// For a process that has exited or called `execve`.
    pub fn forget(&mut self, pid: u32) {
        self.unknown.remove(&pid);
        if self.processes.remove(&pid).is_some() {
            self.kernel.iter_mut().for_each(|kernel| kernel.remove(pid));
        }
    }

    pub fn is_gil(&self, pid: u32, futex: u64) -> bool {
        self.processes.get(&pid).is_some_and(|loaded| loaded.runtime.contains(&futex))
    }

    pub fn add_code(&mut self, record: &[u8]) {
        let Some(Code { key, name, file, lines }) = Code::parse(record) else { return };
        if self.codes[0].len() >= MAX_CODES {
            self.codes = [HashMap::new(), std::mem::take(&mut self.codes[0])];
            self.kernel.iter().for_each(KernelPythons::forget_code);
        }
        let function = (file, name);
        let new = (self.functions.len() < MAX_FUNCTIONS).then_some(());
        let known = self.functions.get_index_of(&function);
        if let Some(number) = known.or_else(|| new.map(|()| self.functions.insert_full(function).0)) {
            self.codes[0].insert(key, ((self.first_number + number as u32) % PythonFrame::FUNCTIONS, lines));
        }
    }

    pub fn add_walk(&mut self, (walk, rest): (python::Stack, &[u8])) {
        let (frames, pointers) = rest.split_at(walk.frames as usize * size_of::<Frame>());
        self.walked = (walk.head.time, walk.head.tid);
        self.frames.clear();
        self.frames
            .extend(frames.chunks_exact(size_of::<Frame>()).map(bytemuck::pod_read_unaligned::<Frame>));
        self.stack_pointers.clear();
        self.stack_pointers.extend(pointers.as_chunks().0.iter().map(|&bytes| u32::from_ne_bytes(bytes)));
    }

    /// Walks a thread that slept before tracing began, if it has been switched `switches` times even afterwards.
    pub fn add_sleeper(&mut self, origin: &Origin, switches: u64) {
        let Some(python) = self.processes.get(&origin.pid).map(|loaded| loaded.interpreter) else { return };
        let own_tid =
            Status::of(origin.tid).and_then(|status| status.numbers("NSpid").pop()).unwrap_or(origin.tid);
        self.frames = walk_sleeping(&python, origin.tid, own_tid, |record| self.add_code(record));
        if Status::of(origin.tid).is_some_and(|status| status.switches() == switches) {
            self.walked = (origin.time, origin.tid);
        }
    }

    /// Gives `stack`, whose native frames are complete, its Python frames.
    #[inline]
    pub fn complete(&mut self, origin: &Origin, stack: &mut Stack, is_walked: bool, lacks: &mut Lacks) {
        stack.python.clear();
        if !self.unknown.is_empty() {
            lacks.unknown_builds.extend(self.unknown.remove(&origin.pid));
        }
        let Some(loaded) = self.processes.get(&origin.pid) else { return };
        let is_complete = self.walked != (origin.time, origin.tid) || self.place_frames(loaded, stack);
        // The innermost call of the evaluator has no frame as it begins and ends.
        let evaluators = (0..).zip(&stack.user).filter(|(_, address)| loaded.evaluator.contains(address));
        let is_bare = |depth| stack.python.binary_search_by_key(&depth, |frame| frame.depth()).is_err();
        if !is_complete || evaluators.skip(1).any(|(depth, _)| is_bare(depth)) {
            if is_walked { lacks.stacks += 1 } else { lacks.without_bpf = true }
        }
    }

    /// Each call of the evaluator keeps a structure in its native frame, whose address the walk has
    /// noted. That needs no symbols, and holds wherever the compiler has put the evaluator's code.
    fn place_frames(&self, loaded: &Loaded, stack: &mut Stack) -> bool {
        let pointers = &self.stack_pointers[..stack.user.len().min(self.stack_pointers.len())];
        let mut depth = 0;
        for call in self.frames.split_inclusive(|frame| frame.entry != 0) {
            let entry = call[call.len() - 1].entry;
            // From one frame to the next, the stack may be another, as for a signal.
            let holds_entry = |pair: &[u32]| {
                let size = pair[1].wrapping_sub(pair[0]);
                size < MAX_EVALUATOR_BYTES && entry.wrapping_sub(pair[0]) < size
            };
            let found = if entry != 0 {
                let inside =
                    pointers.windows(2).skip(depth).position(holds_entry).map(|further| depth + further);
                inside.or(stack.end.is_cut().then_some(stack.user.len()))
            } else if self.frames.len() == python::MAX_FRAMES {
                let first = stack.python.last().map_or(0, |frame| frame.depth() + 1);
                let next =
                    (first..stack.user.len()).find(|&depth| loaded.evaluator.contains(&stack.user[depth]));
                next.inspect(|&depth| {
                    stack.user.truncate(depth + 1);
                    stack.end = End::TooDeep;
                })
            } else {
                None
            };
            let Some(found) = found else { return false };
            depth = found;
            let before = stack.python.len();
            for frame in call.iter().filter(|frame| frame.code != 0) {
                let Some((function, lines)) = self.codes.iter().find_map(|codes| codes.get(&frame.code))
                else {
                    stack.python.truncate(before);
                    return false;
                };
                stack.python.push(PythonFrame::new(depth, *function, lines.at(frame.instruction)));
            }
        }
        true
    }

    /// For an agent, between two recordings.
    pub fn prune(&mut self) {
        if self.functions.len() > MAX_KEPT_FUNCTIONS {
            self.first_number = (self.first_number + self.functions.len() as u32) % PythonFrame::FUNCTIONS;
            (self.functions, self.codes) = Default::default();
            self.kernel.iter().for_each(KernelPythons::forget_code);
        }
    }

    fn function(&self, number: u32) -> Option<&(String, String)> {
        self.functions.get_index((number.wrapping_sub(self.first_number) % PythonFrame::FUNCTIONS) as usize)
    }

    /// Such as `threading.py:Thread.join`.
    pub fn label(&self, number: u32) -> Option<String> {
        self.function(number).map(|(file, name)| format!("{}:{name}", base_name(file)))
    }

    /// The record that names a function.
    pub fn describe(&self, number: u32) -> Option<Extension<'_>> {
        let (file, name) = self.function(number)?;
        Some(Extension::PythonFunction { number, file: file.as_bytes(), name: name.as_bytes() })
    }
}

#[test]
fn a_number_from_before_pruning_names_no_later_function() {
    let mut pythons = Pythons::default();
    pythons
        .functions
        .extend((0..=MAX_KEPT_FUNCTIONS).map(|number| ("old.py".to_owned(), number.to_string())));
    pythons.prune();
    pythons.functions.insert(("/new.py".to_owned(), "f".to_owned()));
    assert_eq!(
        [0, MAX_KEPT_FUNCTIONS as u32 + 1].map(|number| pythons.label(number)),
        [None, Some("new.py:f".to_owned())]
    );
}
