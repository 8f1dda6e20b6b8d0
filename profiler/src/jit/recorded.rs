//! Finds the names that a recording lacks, as it is read: perf's never has any, and a jitdump may
//! have been written out only after prof's was finished.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use hashbrown::HashMap;

use super::dump::is_dump;
use super::home::Home;
use super::process::{Process, generated_frames, is_generated};
use crate::binary::{Locator, Root};
use crate::machine::Machine;
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::code::NamedCode;
use crate::perfdata::extension::Extension;
use crate::perfdata::framing::Origin;
use crate::perfdata::reader::Metadata;
use crate::perfdata::record::Record;

const MAX_PROBLEMS: usize = 4;
const PIPE_POLL: u64 = super::SECOND / 100;

/// What is known of a process that has generated code. Its files are opened when a sample needs them.
#[derive(Default)]
struct Known {
    dump: Option<Box<[u8]>>,
    has_stored_names: bool,
    opened: Option<Box<Process>>,
    /// The time of the sample for which they were last read.
    read_at: u64,
}

pub struct Recorded {
    root: Root,
    is_from_here: bool,
    /// Otherwise prof has made it, and has taken from the maps all that was sure.
    is_perfs: bool,
    reads_maps: bool,
    is_monotonic: bool,
    /// `None` for a pipe.
    modified: Option<SystemTime>,
    owner: Option<u32>,
    processes: HashMap<u32, Known>,
    addresses: Vec<u64>,
    problems: BTreeSet<String>,
}

impl Recorded {
    pub fn new(metadata: &Metadata, locator: &Locator) -> Self {
        let is_perfs =
            !metadata.features.version.as_ref().is_some_and(|version| version.starts_with("prof "));
        let is_monotonic = |attr: &Attr| attr.has(flag::USE_CLOCKID) && attr.clockid == libc::CLOCK_MONOTONIC;
        Self {
            root: locator.root.clone(),
            is_from_here: locator.same_kernel,
            is_perfs,
            // Another machine's pids say nothing of the files here.
            reads_maps: is_perfs && (locator.same_kernel || locator.root != Root::Own),
            is_monotonic: metadata.events.iter().any(|event| is_monotonic(&event.attr)),
            modified: metadata.modified,
            owner: metadata.owner,
            processes: HashMap::new(),
            addresses: Vec::new(),
            problems: BTreeSet::new(),
        }
    }

    /// Sees each record that is not a sample, after the machine.
    pub fn add_record(&mut self, machine: &Machine, record: &Record) {
        match *record {
            Record::Mmap(mmap) if is_dump(mmap.path) && (self.is_perfs || self.modified.is_some()) => {
                let known = self.processes.entry(mmap.pid).or_default();
                (known.dump, known.opened) = (Some(mmap.path.into()), None);
            }
            Record::Mmap(mmap) if self.reads_maps && is_generated(machine, &mmap) => {
                self.processes.entry(mmap.pid).or_default();
            }
            Record::Comm { pid, exec: true, .. } => _ = self.processes.remove(&pid),
            Record::Fork { task, .. } if task.pid == task.tid && task.pid != task.parent_pid => {
                self.processes.remove(&task.pid);
                if self.reads_maps && self.processes.contains_key(&task.parent_pid) {
                    self.processes.insert(task.pid, Known::default());
                }
            }
            // Its files are opened again, should a sample follow.
            Record::Exit(task) if machine.process(task.pid).is_none_or(|process| process.has_exited()) => {
                self.processes.entry(task.pid).and_modify(|known| known.opened = None);
            }
            Record::Extension(Extension::Code(code)) => {
                if let Some(known) = self.processes.get_mut(&code.pid) {
                    known.has_stored_names = true;
                    known.opened.iter_mut().for_each(|process| process.untell(&(code.start..code.end)));
                }
            }
            _ => {}
        }
    }

    #[inline]
    pub fn is_needed(&self) -> bool {
        !self.processes.is_empty()
    }

    /// Gives the names for a sample's frames, which are call sites.
    pub fn name(
        &mut self,
        machine: &mut Machine,
        origin: &Origin,
        frames: impl Iterator<Item = u64>,
        mut take: impl FnMut(&mut Machine, NamedCode),
    ) {
        let Some(known) = self.processes.get(&origin.pid) else { return };
        self.addresses.clear();
        self.addresses.extend(generated_frames(machine, origin.pid, frames));
        if self.addresses.is_empty() {
            return;
        }
        let opened = known.opened.is_none().then(|| self.open(origin.pid, known));
        // While a recording comes through a pipe, its processes go on writing.
        let is_due =
            opened.is_some() || (self.modified.is_none() && origin.time.abs_diff(known.read_at) > PIPE_POLL);
        let known = self.processes.entry(origin.pid).or_default();
        known.opened = opened.or(known.opened.take());
        let Some(process) = &mut known.opened else { return };
        if is_due {
            if process.map.is_none() && self.reads_maps && !known.has_stored_names {
                process.open_map(false);
            }
            process.read_on();
            known.read_at = origin.time;
        }
        if !process.tell(origin.time, &self.addresses, |code| take(machine, code)) {
            let untimed =
                "code that shared its address with other code has no name: record with `perf record -k mono`";
            let problem = process.problem.as_deref().or(process.has_untimed_dump().then_some(untimed));
            if let Some(problem) = problem.filter(|_| self.is_perfs && self.problems.len() < MAX_PROBLEMS) {
                self.problems.insert(problem.to_owned());
            }
        }
    }

    fn open(&self, pid: u32, known: &Known) -> Box<Process> {
        // One that started before the recording ended, and still has the pid, is the one that was recorded.
        let running =
            (self.is_from_here && self.root == Root::Own).then(|| Home::of_running(pid, pid)).flatten();
        let running = running.filter(|home| self.modified.is_none_or(|modified| home.started <= modified));
        let home = running
            .unwrap_or_else(|| Home::of_gone(pid, self.root.clone(), SystemTime::UNIX_EPOCH, self.owner));
        let mut process = Box::new(Process::new(pid, home));
        process.retracts = false;
        if let Some(path) = &known.dump {
            let file = process.home.root.open(Path::new(OsStr::from_bytes(path)));
            process.add_dump(file, path, self.is_monotonic);
        }
        process
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.problems.iter().cloned()
    }
}

/// Of a stack whose callers may be return addresses.
pub fn call_sites(frames: impl Iterator<Item = u64>, are_returns: bool) -> impl Iterator<Item = u64> {
    frames.enumerate().map(move |(depth, address)| address.wrapping_sub((are_returns && depth > 0).into()))
}
