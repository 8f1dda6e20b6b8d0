//! Gives each lock a number and a name, and tells the recording.

use std::cell::OnceCell;

use hashbrown::HashMap;
use profiler_common::ring::contention;

use super::classify::Place;
use super::wait::Actor;
use crate::capture::{cgroup_names, snapshot};
use crate::locks::kernel_type;
use crate::perfdata::extension::Extension;
use crate::perfdata::file_id::FileId;
use crate::perfdata::framing::Origin;
use crate::perfdata::record::{KERNEL_PID, Record};
use crate::record::stream::Stream;
use crate::symbols::{Kallsyms, demangle};

/// What makes two waits be for the same lock.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Identity {
    /// A pid, or the kernel's, and an address.
    Memory(u32, u64),
    /// In a file or shared memory, by its offset.
    Shared(FileId, u64),
    /// By its address and its number.
    Inode(u64, u64),
    Named(String),
}

/// A lock, and the number of each of its types in the recording.
struct Lock {
    address: u64,
    pid: u32,
    name: String,
    /// Whether a later wait may still tell a better name.
    is_nameless: bool,
    types: Vec<(&'static str, u32)>,
}

impl Lock {
    fn tell(&self, stream: &mut Stream, kind: &str, number: u32) {
        let (pid, address) = (self.pid, self.address);
        let extension =
            Extension::Lock { number, pid, address, kind: kind.as_bytes(), name: self.name.as_bytes() };
        stream.add_record(&Origin::default(), &Record::Extension(extension));
    }
}

#[derive(Default)]
pub struct LockNames {
    locks: Vec<Lock>,
    by_identity: HashMap<Identity, usize>,
    /// By the version of an address space, and an address in it.
    by_address: HashMap<(u64, u64), usize>,
    last_number: u32,
    kernel_variables: OnceCell<Option<Kallsyms>>,
    cgroups: HashMap<u64, Option<String>>,
    told_cgroups: hashbrown::HashSet<u64>,
}

impl LockNames {
    pub fn user_lock(&mut self, stream: &mut Stream, pid: u32, place: Place) -> usize {
        match place {
            Place::Function(name) => self.intern(Identity::Named(name.to_owned()), 0, 0, || name.to_owned()),
            Place::Gil => self.intern(Identity::Memory(pid, 0), 0, pid, || "GIL".to_owned()),
            Place::File { descriptor, inode } => {
                let path = || snapshot::path_of_descriptor(pid, descriptor, inode.map(|(_, number)| number));
                let Some((address, number)) = inode else {
                    let name = path().unwrap_or_else(|| format!("descriptor {descriptor} of {pid}"));
                    return self.intern(Identity::Named(name.clone()), 0, 0, || name);
                };
                let lock = self.intern(Identity::Inode(address, number), 0, 0, || format!("inode {number}"));
                self.improve_name(stream, lock, path);
                lock
            }
            Place::Futex { address, is_shared } => {
                let key = (stream.machine.space(pid).map_or(0, |space| space.version), address);
                self.by_address.get(&key).copied().unwrap_or_else(|| {
                    let lock = self.futex(stream, pid, address, is_shared);
                    *self.by_address.entry(key).or_insert(lock)
                })
            }
        }
    }

    fn futex(&mut self, stream: &Stream, pid: u32, address: u64, is_shared: bool) -> usize {
        if let Some(name) = variable_at(stream, pid, address) {
            return self.intern(Identity::Memory(pid, address), address, pid, || name);
        }
        let region = snapshot::region_at(pid, address);
        let identity = match &region {
            Some(region) if is_shared && region.is_shared => Identity::Shared(region.file, region.offset),
            // It is gone, but what its relatives share with it lies at the same address.
            None if is_shared => Identity::Memory(0, address),
            _ => Identity::Memory(pid, address),
        };
        let place = region.map(|region| format!(" in {}", region.name)).unwrap_or_default();
        self.intern(identity, address, pid, || format!("{address:#x}{place}"))
    }

    pub(super) fn kernel_lock(&mut self, stream: &mut Stream, waiter: &Actor) -> (usize, &'static str) {
        /// Static variables lie above this, and all that is allocated below.
        const IMAGE_START: u64 = 0xffff_ffff_8000_0000;
        let (address, flags) = (waiter.detail.arguments[0], waiter.detail.flags);
        let role = match flags & contention::ROLES {
            contention::MMAP_LOCK => Some("mmap_lock"),
            contention::SIGLOCK => Some("siglock"),
            contention::RUN_QUEUE => Some("rq_lock"),
            _ => None,
        };
        let variables = std::mem::take(&mut self.kernel_variables);
        let variable = || {
            let variables = (address >= IMAGE_START)
                .then(|| variables.get_or_init(|| Kallsyms::of_running_variables().ok()))?;
            let found = variables.as_ref()?.find(address)?.range;
            // Without CONFIG_KALLSYMS_ALL, there are only the bounds of sections.
            let is_bound = [&b"__start_"[..], b"__stop_"].iter().any(|start| found.name.starts_with(start));
            (!is_bound).then(|| found.label(address, demangle))
        };
        let lock = self.intern(Identity::Memory(KERNEL_PID, address), address, KERNEL_PID, || {
            variable().unwrap_or_default()
        });
        self.kernel_variables = variables;
        // A waiter knows only its own process's locks for what they are.
        self.improve_name(stream, lock, || role.map(str::to_owned));
        (lock, kernel_type(flags & !contention::ROLES))
    }

    fn intern(&mut self, identity: Identity, address: u64, pid: u32, name: impl FnOnce() -> String) -> usize {
        let is_inode = matches!(identity, Identity::Inode(..));
        *self.by_identity.entry(identity).or_insert_with(|| {
            let name = name();
            self.locks.push(Lock {
                address,
                pid,
                is_nameless: is_inode || name.is_empty(),
                name,
                types: Vec::new(),
            });
            self.locks.len() - 1
        })
    }

    fn improve_name(&mut self, stream: &mut Stream, lock: usize, name: impl FnOnce() -> Option<String>) {
        let lock = &mut self.locks[lock];
        if let Some(name) = lock.is_nameless.then(name).flatten() {
            (lock.name, lock.is_nameless) = (name, false);
            lock.types.iter().for_each(|&(kind, number)| lock.tell(stream, kind, number));
        }
    }

    /// The number under which the recording knows this lock, when it is taken in this way.
    pub fn number(&mut self, stream: &mut Stream, lock: usize, kind: &'static str) -> u32 {
        let lock = &mut self.locks[lock];
        lock.types.iter().find(|(known, _)| *known == kind).map(|&(_, number)| number).unwrap_or_else(|| {
            self.last_number += 1;
            lock.types.push((kind, self.last_number));
            lock.tell(stream, kind, self.last_number);
            self.last_number
        })
    }

    pub fn forget_numbers(&mut self) {
        self.locks.iter_mut().for_each(|lock| lock.types.clear());
        self.last_number = 0;
        self.told_cgroups.clear();
    }

    /// How many entries it has made.
    pub fn count(&self) -> usize {
        self.locks.len().max(self.by_address.len()).max(self.cgroups.len())
    }

    pub fn tell_cgroup(&mut self, stream: &mut Stream, id: u64) {
        if id == 0 || !self.told_cgroups.insert(id) {
            return;
        }
        if !self.cgroups.contains_key(&id) {
            self.cgroups.extend(cgroup_names().into_iter().map(|(id, name)| (id, Some(name))));
        }
        if let Some(name) = self.cgroups.entry(id).or_default() {
            stream.add_record(
                &Origin::default(),
                &Record::Extension(Extension::Cgroup { id, name: name.as_bytes() }),
            );
        }
    }
}

/// The name of a static variable or, in a stripped file, its place there.
fn variable_at(stream: &Stream, pid: u32, address: u64) -> Option<String> {
    // A file's data follows its code.
    let mappings = stream.machine.space(pid)?.mappings();
    let mapping = mappings[..mappings.partition_point(|mapping| mapping.start <= address)].last()?;
    let file = stream.files.get(mapping.image)?;
    let in_file = file
        .elf
        .data_address(mapping.file_offset..mapping.offset_of(mapping.end), address - mapping.start)?;
    Some(match file.variables().at(in_file) {
        Some(variable) => variable.label(in_file, demangle),
        None => format!("{}+{in_file:#x}", stream.machine.images[mapping.image].short_name()),
    })
}
