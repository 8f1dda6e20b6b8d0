//! Puts the names of generated code into a recording that is being made.
//!
//! A name must come before the sample that needs it, but a JVM tells it only when asked, and other
//! programs when they flush a buffer. So records are held back here until their names are known.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use hashbrown::HashMap;

use super::dump::is_dump;
use super::home::{Home, date_of};
use super::hotspot::{self, Snapshots};
use super::process::{Process, generated_frames, is_generated};
use super::{SECOND, launch};
use crate::binary::{Elf, Root};
use crate::capture::kernel;
use crate::machine::{ImageId, Machine};
use crate::perfdata::extension::Extension;
use crate::perfdata::file_id::FileId;
use crate::perfdata::framing::Origin;
use crate::perfdata::record::{Mmap, Record};

/// How long a sample waits for a name that no file has yet.
const PATIENCE: u64 = 5 * SECOND;
/// With more than this held back, nothing waits.
const MAX_HELD_BYTES: usize = 64 << 20;
/// Summed waits are written after their process has exited.
const EXIT_GRACE: u64 = 2 * SECOND;
const MAX_NOTES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Runtime {
    Node { lacks_interpreted_frames: bool },
    Other,
}

struct Watched {
    process: Process,
    /// The thread that was seen last.
    tid: u32,
    /// Known from its first sample on.
    runtime: Option<Runtime>,
    ended_at: Option<u64>,
    /// When to look for its map again, and how long to wait after that.
    search: (u64, u64),
    /// The release in which its files were last read.
    read_in: u64,
    has_unnamed_frames: bool,
}

/// A sample that has generated frames.
struct Need {
    /// Of its record, among all that have been added.
    position: u64,
    time: u64,
    process: Rc<RefCell<Watched>>,
    addresses: Box<[u64]>,
}

pub struct Live {
    attaches: bool,
    /// Whether a reader takes the records as they come, and would rather miss a name than wait for it.
    is_watched: bool,
    processes: HashMap<u32, Rc<RefCell<Watched>>>,
    /// Those that have been replaced or have exited, until no sample needs them.
    former: Vec<Rc<RefCell<Watched>>>,
    needs: VecDeque<Need>,
    held: Vec<u8>,
    /// The position of `held`.
    released: u64,
    releases: u64,
    notes: Vec<String>,
}

impl Live {
    pub fn new(attaches: bool, is_watched: bool) -> Self {
        Self {
            attaches,
            is_watched,
            processes: HashMap::new(),
            former: Vec::new(),
            needs: VecDeque::new(),
            held: Vec::new(),
            released: 0,
            releases: 0,
            notes: Vec::new(),
        }
    }

    /// Sees each record that is not a sample, after the machine.
    pub fn add_record(&mut self, machine: &Machine, time: u64, record: &Record) {
        match *record {
            Record::Mmap(mmap) if is_dump(mmap.path) => {
                let process = &mut self.watch(mmap.pid, mmap.tid, time).borrow_mut().process;
                process.add_dump(open_mapped(&mmap), mmap.path, true);
            }
            Record::Mmap(mmap) if is_generated(machine, &mmap) => _ = self.watch(mmap.pid, mmap.tid, time),
            Record::Comm { pid, exec: true, .. } => self.retire(pid, time),
            Record::Fork { task, inherits: true } if task.pid == task.tid && task.pid != task.parent_pid => {
                self.retire(task.pid, time);
                if self.processes.contains_key(&task.parent_pid) {
                    // No runtime lives on in a copy of its process.
                    self.watch(task.pid, task.tid, time).borrow_mut().runtime = Some(Runtime::Other);
                }
            }
            Record::Exit(task) if machine.process(task.pid).is_none_or(|process| process.has_exited()) => {
                self.processes.get(&task.pid).inspect(|watched| watched.borrow_mut().ended_at = Some(time));
            }
            _ => {}
        }
    }

    /// Its folder is opened now, while it still can be.
    fn watch(&mut self, pid: u32, tid: u32, time: u64) -> &RefCell<Watched> {
        self.processes.entry(pid).or_insert_with(|| {
            let home = Home::of_running(pid, tid).or_else(|| Home::of_running(pid, pid));
            let home = home.unwrap_or_else(|| Home::of_gone(pid, Root::Own, date_of(time), None));
            Rc::new(RefCell::new(Watched {
                process: Process::new(pid, home),
                tid,
                runtime: None,
                ended_at: None,
                search: (0, SECOND / 100),
                read_in: 0,
                has_unnamed_frames: false,
            }))
        })
    }

    fn retire(&mut self, pid: u32, time: u64) {
        if let Some(watched) = self.processes.remove(&pid) {
            watched.borrow_mut().ended_at.get_or_insert(time);
            self.former.push(watched);
        }
    }

    #[inline]
    pub fn is_needed(&self) -> bool {
        !self.processes.is_empty()
    }

    /// For a sample whose record will be at `position` of the next ones to be released.
    pub fn add_sample<'a>(
        &mut self,
        machine: &Machine,
        origin: &Origin,
        frames: &[u64],
        position: usize,
        file_of: impl Fn(ImageId) -> Option<&'a Elf>,
    ) {
        let Some(shared) = self.processes.get(&origin.pid) else { return };
        let addresses: Box<[u64]> = generated_frames(machine, origin.pid, frames.iter().copied()).collect();
        let watched = &mut *shared.borrow_mut();
        watched.tid = origin.tid;
        // Node's interpreter is no generated code, and all that shows of a program that lacks the flags.
        if watched.runtime.is_none() && (frames.len() > 1 || !addresses.is_empty()) {
            watched.runtime = Some(runtime_of(machine, origin.pid));
            let jvm = hotspot::Jvm::find(machine, origin.pid, self.attaches, file_of);
            watched.process.jvm = jvm.filter(|_| !watched.process.has_dump()).map(Snapshots::new);
        }
        if addresses.is_empty() {
            return;
        }
        // The sooner a map is watched, the more of its lines have a time.
        if let (due, pause) = watched.search
            && origin.time >= due
        {
            watched.search = (origin.time + pause, SECOND.min(2 * pause));
            watched.look_for_map();
        }
        let position = self.released + (self.held.len() + position) as u64;
        self.needs.push_back(Need { position, time: origin.time, process: shared.clone(), addresses });
    }

    /// Takes the next records, and leaves in their place those that can be written, with their names.
    pub fn release(&mut self, records: &mut Vec<u8>) {
        if self.needs.is_empty() && self.held.is_empty() {
            self.released += records.len() as u64;
        } else {
            self.held.append(records);
            self.release_held(records, false);
        }
        let now = kernel::now();
        let has_ended =
            |watched: &RefCell<Watched>| watched.borrow().ended_at.is_some_and(|at| at + EXIT_GRACE < now);
        self.former
            .extend(self.processes.extract_if(|_, watched| has_ended(watched)).map(|(_, watched)| watched));
        for watched in self.former.extract_if(.., |watched| Rc::strong_count(watched) == 1) {
            watched.borrow().notes().for_each(|note| add_note(&mut self.notes, note));
        }
    }

    /// Gives all records that are left, and what the user should know. Another recording may follow, which is
    /// told all names anew.
    pub fn end_recording(&mut self) -> (Vec<u8>, Vec<String>) {
        let mut records = Vec::new();
        self.release_held(&mut records, true);
        for watched in self.former.drain(..).chain(self.processes.values().cloned()) {
            watched.borrow_mut().process.untell(&(0..u64::MAX));
            watched.borrow().notes().for_each(|note| add_note(&mut self.notes, note));
        }
        (records, std::mem::take(&mut self.notes))
    }

    fn release_held(&mut self, out: &mut Vec<u8>, is_last: bool) {
        self.releases += 1;
        // All JVMs are asked at once, not each when its turn comes.
        for need in self.needs.iter().rev() {
            need.process.borrow_mut().read_on(self.releases, need.time, is_last);
        }
        let (now, mut taken) = (kernel::now(), 0);
        while let Some(need) = self.needs.front() {
            let position = (need.position - self.released) as usize;
            out.extend_from_slice(&self.held[std::mem::replace(&mut taken, position)..position]);
            let shared = need.process.clone();
            let watched = &mut *shared.borrow_mut();
            let may_wait = !is_last && self.held.len() - taken < MAX_HELD_BYTES;
            let is_young = now.saturating_sub(need.time) < PATIENCE;
            if is_last {
                watched.wait_for_jvm();
            }
            if may_wait
                && watched.process.jvm.as_ref().is_some_and(|jvm| jvm.is_worth_waiting(need.time, now))
            {
                break;
            }
            let are_named = watched.process.tell(need.time, &need.addresses, |code| {
                if code.name == hotspot::INTERPRETER {
                    add_note(&mut self.notes, hotspot::INTERPRETER_NOTE.to_owned());
                }
                Record::Extension(Extension::Code(code)).write(&Origin::default(), out);
            });
            let may_learn = watched.ended_at.is_none() && !watched.is_asked();
            if !are_named && may_wait && may_learn && is_young && !self.is_watched {
                break;
            }
            watched.has_unnamed_frames |= !are_named;
            self.needs.pop_front();
        }
        if self.needs.is_empty() {
            out.extend_from_slice(&self.held[std::mem::replace(&mut taken, self.held.len())..]);
        }
        self.held.drain(..taken);
        self.released += taken as u64;
    }
}

impl Watched {
    /// Whether its names come from asking it, so that its map is ours.
    fn is_asked(&self) -> bool {
        self.process.jvm.as_ref().is_some_and(Snapshots::is_open)
    }

    /// It may have changed its user or its root since it was first seen.
    fn refresh_home(&mut self) {
        let Process { pid, home, .. } = &mut self.process;
        let running = || Home::of_running(*pid, self.tid).or_else(|| Home::of_running(*pid, *pid));
        if let Some(running) = self.ended_at.is_none().then(running).flatten() {
            *home = running;
        }
    }

    fn look_for_map(&mut self) {
        if !self.is_asked() && self.process.map.as_ref().is_none_or(|map| map.is_deleted()) {
            self.refresh_home();
            self.process.open_map(true);
        }
    }

    /// Once in each release. `time` is that of its last sample.
    fn read_on(&mut self, release: u64, time: u64, is_last: bool) {
        if std::mem::replace(&mut self.read_in, release) == release {
            return;
        }
        if let Some(jvm) = &mut self.process.jvm {
            jvm.keep_up(&self.process.home, time, self.ended_at.is_some(), is_last);
        }
        self.look_for_map();
        self.process.read_on();
    }

    fn wait_for_jvm(&mut self) {
        if self.process.jvm.as_mut().is_some_and(Snapshots::wait) {
            self.look_for_map();
            self.process.read_on();
        }
    }

    fn notes(&self) -> impl Iterator<Item = String> {
        let Process { pid, map, jvm, problem, .. } = &self.process;
        let has_source = map.is_some() || self.process.has_dump();
        let [map_flag, frames_flag] = launch::NODE_FLAGS;
        let node = match self.runtime {
            Some(Runtime::Node { .. }) if !has_source && problem.is_none() => {
                Some(format!("JavaScript has no names: restart node with {map_flag} {frames_flag}"))
            }
            Some(Runtime::Node { lacks_interpreted_frames: true }) => Some(format!(
                "JavaScript that is not compiled yet has no names: restart node with {frames_flag}"
            )),
            _ => None,
        };
        let problem = problem.clone().filter(|_| self.has_unnamed_frames);
        let java = jvm.iter().flat_map(|jvm| jvm.notes(self.has_unnamed_frames));
        node.into_iter().chain(problem).chain(java).map(move |note| format!("process {pid}: {note}"))
    }
}

fn add_note(notes: &mut Vec<String>, note: String) {
    if notes.len() < MAX_NOTES && !notes.contains(&note) {
        notes.push(note);
    } else if notes.len() == MAX_NOTES && !notes.contains(&note) {
        notes.push("more processes lack names for their generated code".to_owned());
    }
}

fn runtime_of(machine: &Machine, pid: u32) -> Runtime {
    let mappings = machine.space(pid).map(|space| space.mappings()).unwrap_or_default();
    let mut names = mappings.iter().map(|mapping| machine.images[mapping.image].short_name());
    if !names.any(|name| launch::is_node(name) || name.starts_with("libnode.so")) {
        return Runtime::Other;
    }
    let read = |file| std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let environment = read("environ");
    let options = environment.split(|&byte| byte == 0).find_map(|pair| pair.strip_prefix(b"NODE_OPTIONS="));
    let flags =
        String::from_utf8_lossy(&[&read("cmdline"), options.unwrap_or_default()].concat()).replace('_', "-");
    // A process that has set its title shows no flags at all.
    Runtime::Node {
        lacks_interpreted_frames: flags.contains("--perf-") && !flags.contains(launch::NODE_FLAGS[1]),
    }
}

/// Even if it has been deleted, or lies in a container.
fn open_mapped(mmap: &Mmap) -> io::Result<File> {
    let path = Path::new(OsStr::from_bytes(mmap.path));
    let link = format!("/proc/{}/map_files/{:x}-{:x}", mmap.tid, mmap.start, mmap.start + mmap.length);
    let is_mapped = |file: &File| match mmap.file {
        FileId::Inode { inode, .. } => file.metadata().is_ok_and(|about| about.ino() == inode),
        _ => false,
    };
    let places = [(Root::of_process(mmap.tid), path), (Root::Own, link.as_ref()), (Root::Own, path)];
    let mut files = places.iter().flat_map(|(root, path)| root.open(path));
    files.find(is_mapped).ok_or_else(|| io::Error::other("it is gone, or not readable by this user"))
}
