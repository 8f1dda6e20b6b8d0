//! The records on their way into the file, with the machine that they describe.

use std::io;

use hashbrown::HashSet;
use profiler_common::step::End;

use super::account::Account;
use super::files::Files;
use super::kernel_code::KernelCode;
use super::names::NameCollector;
use super::python::Pythons;
use super::uploads::Uploads;
use crate::binary::build_id_cache::BuildIdCache;
use crate::capture::snapshot;
use crate::jit;
use crate::machine::Machine;
use crate::perfdata::cursor::Words;
use crate::perfdata::features::Features;
use crate::perfdata::python::PythonFrame;
use crate::perfdata::record::{KERNEL_PID, Mmap, Origin, Record};
use crate::perfdata::sample::{Sample, context};
use crate::perfdata::writer::{self, Writer};

/// Records are compressed in pieces of this size, while they are still in the CPU's cache.
const PIECE_BYTES: usize = writer::CHUNK_BYTES - (10 << 10);

/// Leaf first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stack {
    pub kernel: Vec<u64>,
    pub user: Vec<u64>,
    /// Those whose native frames have been cut off since do not count.
    pub python: Vec<PythonFrame>,
    pub end: End,
}

impl Default for Stack {
    fn default() -> Self {
        Self { kernel: Vec::new(), user: Vec::new(), python: Vec::new(), end: End::NoUserStack }
    }
}

impl Stack {
    fn python_words(&self) -> Words<'_> {
        let kept =
            self.python.partition_point(|frame| !self.user.is_empty() && frame.depth() <= self.user.len());
        Words::native(bytemuck::cast_slice(&self.python[..kept]))
    }
}

pub struct Stream {
    pub machine: Machine,
    pub files: Files,
    pub kernel: KernelCode,
    pub uploads: Option<Uploads>,
    pub pythons: Pythons,
    pub account: Account,
    /// The account of what is in the file.
    written: Account,
    names: NameCollector,
    jit: jit::Live,
    /// Processes that were read from /proc since the last flush.
    reread: HashSet<u32>,
    chain: Vec<u64>,
    /// What follows the names that it needs.
    records: Vec<u8>,
    writer: Writer,
    /// What only the end can tell.
    late: Features,
}

impl Stream {
    pub fn new(
        writer: Writer,
        uploads: Option<Uploads>,
        pythons: Pythons,
        account: Account,
        attaches_to_jvms: bool,
    ) -> Self {
        Self {
            machine: Machine::default(),
            files: Files::default(),
            kernel: KernelCode::default(),
            uploads,
            pythons,
            written: account.clone(),
            account,
            names: NameCollector::default(),
            jit: jit::Live::new(attaches_to_jvms, writer.is_pipe),
            reread: HashSet::new(),
            chain: Vec::new(),
            records: Vec::new(),
            writer,
            late: Features::default(),
        }
    }

    /// Adds a record that is not a sample.
    pub fn add_record(&mut self, origin: &Origin, record: &Record) {
        if let Record::Mmap(mmap) = record
            && mmap.pid != KERNEL_PID
        {
            return self.add_mapping(origin, *mmap);
        }
        self.machine.apply(origin.time, record);
        self.jit.add_record(&self.machine, origin.time, record);
        self.account.quality.add_record(record);
        record.write(origin, &mut self.records);
        let has_exited = |pid| self.machine.process(pid).is_none_or(|process| process.has_exited());
        let gone = match *record {
            Record::Comm { pid, exec: true, .. } => pid,
            Record::Exit(task) if has_exited(task.pid) => task.pid,
            Record::Fork { task, inherits: true } if task.pid != task.parent_pid && task.pid == task.tid => {
                return self.pythons.forked(task.parent_pid, task.pid);
            }
            _ => return,
        };
        self.uploads.iter_mut().for_each(|uploads| uploads.forget(gone));
        self.pythons.forget(gone);
    }

    fn add_mapping(&mut self, origin: &Origin, mut mmap: Mmap) {
        let file = self.files.open(&mut mmap, origin.time, &self.machine);
        let record = Record::Mmap(mmap);
        self.machine.apply(origin.time, &record);
        self.jit.add_record(&self.machine, origin.time, &record);
        record.write(origin, &mut self.records);
        let Some(mapping) = self.machine.space(mmap.pid).and_then(|space| space.find(mmap.start)) else {
            return;
        };
        if let Some(file) = file {
            self.pythons.mapped(mmap.pid, mapping, &file);
            self.files.assign(mapping.image, file);
        }
        if let Some(uploads) = &mut self.uploads {
            uploads.mapped(mmap.pid, mapping);
        }
    }

    pub fn is_mapped(&self, pid: u32, address: u64) -> bool {
        self.machine.space(pid).is_some_and(|space| space.find(address).is_some())
    }

    /// For a process that the side band has not described: it is no target but wakes one, it joined the
    /// cgroup or user late, or its records were lost.
    pub fn reread(&mut self, origin: &Origin) {
        if origin.pid != 0 && self.reread.insert(origin.pid) {
            let mut is_first = true;
            snapshot::describe_process(origin.pid, |mut record| {
                // What was known of it may be of an earlier program.
                if let Record::Comm { exec, .. } = &mut record {
                    *exec = std::mem::take(&mut is_first);
                }
                self.add_record(origin, &record);
            });
        }
    }

    /// Sees to it that the file has the mappings and names of this stack.
    pub fn add_names(&mut self, origin: &Origin, stack: &Stack) {
        if let Some(space) = self.machine.space(origin.pid) {
            self.names.add_user_stack(space, &stack.user);
        }
        for function in stack.python.iter().map(|frame| frame.function()) {
            if self.names.python_functions.insert(function) {
                Record::Extension(self.pythons.describe(function)).write(origin, &mut self.records);
            }
        }
        let mut next = 0;
        while let Some(unmapped) = self.names.add(&self.machine.kernel, &stack.kernel[next..]) {
            next += unmapped;
            let mut is_mapped = false;
            self.kernel.describe(stack.kernel[next], self.machine.images.kernel().is_some(), |record| {
                self.machine.apply(origin.time, &record);
                record.write(origin, &mut self.records);
                is_mapped = true;
            });
            next += usize::from(!is_mapped);
        }
    }

    /// `stack` is `None` for an event without stacks.
    pub fn add_sample(&mut self, origin: &Origin, sample: Sample, stack: Option<&Stack>) {
        if self.jit.is_needed() {
            let frames = stack.map_or(std::slice::from_ref(&sample.ip), |stack| &stack.user);
            let file_of = |image| self.files.get(image).map(|file| &file.elf);
            self.jit.add_sample(&self.machine, origin, frames, self.records.len(), file_of);
        }
        self.chain.clear();
        for (marker, frames) in
            stack.iter().flat_map(|stack| [(context::KERNEL, &stack.kernel), (context::USER, &stack.user)])
        {
            if !frames.is_empty() {
                self.chain.push(marker);
                self.chain.extend_from_slice(frames);
            }
        }
        let (chain, end) =
            (stack.map(|_| Words::native(&self.chain)), stack.map_or(End::Unchecked, |stack| stack.end));
        let python = stack.map(Stack::python_words).unwrap_or_default();
        Record::Sample(Sample { chain, python, end: Some(end), ..sample }).write(origin, &mut self.records);
        self.account.quality.add_sample(end);
        let [_, last] = self.late.sample_times.get_or_insert([origin.time; 2]);
        *last = origin.time.max(*last);
    }

    /// Compresses the records so far, if they are many.
    #[inline]
    pub fn pack_if_full(&mut self) -> io::Result<()> {
        if self.records.len() >= PIECE_BYTES { self.pack() } else { Ok(()) }
    }

    fn pack(&mut self) -> io::Result<()> {
        if !self.records.is_empty() {
            self.writer.add(&self.names.take_records(&self.machine.images, &self.files, &mut self.kernel))?;
            writer::end_round(&mut self.records);
        }
        self.jit.release(&mut self.records);
        self.writer.add(&self.records).map(|()| self.records.clear())
    }

    /// For the end, when no more names of generated code are to be waited for.
    pub fn release_all(&mut self) -> io::Result<()> {
        self.pack()?;
        let (records, notes) = self.jit.end_recording();
        self.account.jit_notes = notes;
        self.writer.add(&records)
    }

    /// Whether a reader takes the records as they come.
    pub fn is_watched(&self) -> bool {
        self.writer.is_pipe
    }

    /// Puts all records so far in the file.
    pub fn flush(&mut self) -> io::Result<()> {
        self.reread.clear();
        self.kernel.tick();
        self.pack()?;
        if self.is_watched() {
            // A second round lets the reader go on to the last record, and shows us if it has left.
            writer::end_round(&mut self.records);
            self.writer.add(&self.records).map(|()| self.records.clear())?;
        }
        self.writer.flush()?;
        self.written.clone_from(&self.account);
        Ok(())
    }

    /// perf warns of hidden addresses if a recording does not map the kernel, even where no sample is in it.
    pub fn map_unsampled_kernel(&mut self, time: u64) {
        if self.machine.images.kernel().is_none() {
            let empty = Record::Mmap(Mmap::in_kernel(b"[kernel.kallsyms]_text", 0, 0));
            empty.write(&Origin { time, ..Origin::default() }, &mut self.records);
        }
    }

    pub fn forget_removed_modules(&mut self, time: u64) {
        for record in self.kernel.forget_removed_modules(&self.machine) {
            self.add_record(&Origin { time, ..Origin::default() }, &record);
        }
    }

    pub fn finish(mut self, cache: Option<BuildIdCache>) -> (Account, io::Result<()>) {
        let mut account = self.written;
        let mut cache_error = None;
        for id in self.names.sampled_images() {
            let image = &self.machine.images[id];
            let Some(build) = self.machine.images.build_id_entry(image) else { continue };
            self.late.build_ids.push(build);
            if let Some((cache, file)) =
                cache.as_ref().zip(self.files.get(id).filter(|file| file.elf.is_intact()))
            {
                cache_error = file.add_to_cache(cache, image).err().or(cache_error);
            }
        }
        if let Some(error) = cache_error {
            log::info!("not all sampled files are in the build-id cache: {error:#}");
        }
        account.kernel_problem = self.kernel.problem();
        let finished = self.writer.finish(&self.late).map(|bytes| account.file_bytes = bytes);
        (account, finished)
    }
}
