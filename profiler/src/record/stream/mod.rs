//! The records on their way into the file, with the machine that they describe.

mod turning;

use std::io;

use hashbrown::HashSet;
use profiler_common::step::End;

use super::account::Account;
use super::cgroups::Cgroups;
use super::files::Files;
use super::kernel_code::KernelCode;
use super::names::NameCollector;
use super::python::Pythons;
use super::sparse::Told;
use super::stack::Stack;
use super::uploads::Uploads;
use crate::binary::build_id_cache::BuildIdCache;
use crate::capture::snapshot;
use crate::cursor::Words;
use crate::files::mapped::release_mapped_pages;
use crate::jit;
use crate::machine::Machine;
use crate::perfdata::features::Features;
use crate::perfdata::framing::Origin;
use crate::perfdata::record::{KERNEL_PID, Mmap, Record};
use crate::perfdata::sample::{Sample, context};
use crate::perfdata::writer::{self, Writer};

/// Records are compressed in pieces of this size, while they are still in the CPU's cache.
const PIECE_BYTES: usize = writer::CHUNK_BYTES - (10 << 10);

/// So much waits for the kernel's symbols, before the recorder does.
const MAX_HELD_BYTES: usize = 64 << 20;
/// Looking into a file maps some of its pages, so an agent gives them back after opening so many.
const FILES_A_RELEASE: usize = 64;

/// A recording that has been finished, or has failed.
pub struct Closed {
    /// Of what has reached a file, since the start.
    pub account: Account,
    pub unwritten_samples: u64,
    pub sample_times: Option<[u64; 2]>,
    pub result: io::Result<()>,
}

pub struct Stream {
    pub machine: Machine,
    pub files: Files,
    pub kernel: KernelCode,
    pub uploads: Option<Uploads>,
    pub cgroups: Cgroups,
    pub pythons: Pythons,
    pub account: Account,
    /// The account of what is in the file.
    written: Account,
    names: NameCollector,
    jit: jit::Live,
    /// For an agent, whose recordings leave out the processes and mappings that no sample has.
    told: Option<Told>,
    /// Kernel frames that wait for the kernel's symbols, and the first of their samples. So do `records`.
    held: Option<(Origin, HashSet<u64>)>,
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
            cgroups: Cgroups::default(),
            told: None,
            held: None,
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
        let describes = matches!(
            record,
            Record::Comm { .. } | Record::Fork { .. } | Record::Exit(_) | Record::Ksymbol { .. }
        );
        if !(describes && self.is_sparse()) {
            record.write(origin, &mut self.records);
        }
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
        let known = self.files.count();
        let file = self.files.open(&mut mmap, origin.time, &self.machine);
        let record = Record::Mmap(mmap);
        self.machine.apply(origin.time, &record);
        self.jit.add_record(&self.machine, origin.time, &record);
        if !self.is_sparse() {
            record.write(origin, &mut self.records);
        } else if self.files.count() > known && self.files.count().is_multiple_of(FILES_A_RELEASE) {
            release_mapped_pages();
        }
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
            if self.names.python_functions.insert(function)
                && let Some(name) = self.pythons.describe(function)
            {
                Record::Extension(name).write(origin, &mut self.records);
            }
        }
        if stack.kernel.is_empty() {
            return;
        }
        if self.held.is_some() || !self.kernel.is_ready() {
            self.held.get_or_insert_with(|| (*origin, HashSet::new())).1.extend(&stack.kernel);
        } else {
            self.add_kernel_names(origin, &stack.kernel);
        }
    }

    fn add_kernel_names(&mut self, origin: &Origin, addresses: &[u64]) {
        let mut next = 0;
        while let Some(unmapped) = self.names.add(&self.machine.kernel, &addresses[next..]) {
            next += unmapped;
            let mut is_mapped = false;
            self.kernel.describe(addresses[next], self.machine.images.kernel().is_some(), |record| {
                self.machine.apply(origin.time, &record);
                if self.told.is_none() {
                    record.write(origin, &mut self.records);
                }
                is_mapped = true;
            });
            next += usize::from(!is_mapped);
        }
    }

    /// Puts what the held frames need ahead of their samples, and waits for the kernel's symbols if it must.
    pub fn await_kernel(&mut self) {
        if let Some((origin, addresses)) = self.held.take() {
            let later = std::mem::take(&mut self.records);
            self.add_kernel_names(&origin, &Vec::from_iter(addresses));
            self.writer.add(&std::mem::replace(&mut self.records, later)).expect("records can be packed");
        }
    }

    fn is_holding(&mut self) -> bool {
        if self.held.is_some() && (self.kernel.is_ready() || self.records.len() > MAX_HELD_BYTES) {
            self.await_kernel();
        }
        self.held.is_some()
    }

    /// `stack` is `None` for an event without stacks.
    pub fn add_sample(&mut self, origin: &Origin, sample: Sample, stack: Option<&Stack>) {
        if let Some(stack) = stack.filter(|_| self.is_sparse()) {
            // The stack of a wait may have been named in an earlier recording.
            self.add_names(origin, stack);
            let Self { machine, cgroups, records, told, .. } = self;
            told.iter_mut().for_each(|told| told.tell(machine, cgroups, origin, stack, records));
        }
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
        if self.is_holding() {
            return Ok(());
        }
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
        // An address that kallsyms does not have must not make an agent read that each second.
        if !self.is_sparse() {
            self.kernel.tick();
        }
        if self.is_holding() {
            return Ok(());
        }
        self.pack()?;
        if self.is_watched() {
            // A second round lets the reader go on to the last record, and shows us if it has left.
            writer::end_round(&mut self.records);
            self.writer.add(&self.records).map(|()| self.records.clear())?;
        }
        self.writer.flush()?;
        if !self.writer.has_failed() {
            self.written.clone_from(&self.account);
        }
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

    #[inline]
    pub fn is_sparse(&self) -> bool {
        self.told.is_some()
    }

    /// Finishes the file, with what has been flushed.
    pub fn close(&mut self, next: Writer, cache: Option<BuildIdCache>) -> Closed {
        let mut account = self.written.clone();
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
        let result = std::mem::replace(&mut self.writer, next)
            .finish(&self.late)
            .map(|bytes| account.file_bytes = bytes);
        let unwritten_samples = self.account.quality.samples - account.quality.samples;
        Closed { account, unwritten_samples, sample_times: self.late.sample_times, result }
    }
}
