//! Gives each lock a number and a name, and tells the recording.

use std::cell::OnceCell;

use hashbrown::HashMap;
use profiler_common::ring::contention;

use super::Actor;
use super::classify::Place;
use crate::capture::{cgroup_names, snapshot};
use crate::locks::kernel_type;
use crate::perfdata::extension::Extension;
use crate::perfdata::record::{FileId, KERNEL_PID, Origin, Record};
use crate::record::stream::Stream;
use crate::symbols::{Kallsyms, demangle};

/// What makes two waits be for the same lock.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Identity {
    /// A pid, or the kernel's, and an address.
    Memory(u32, u64),
    /// In a file or shared memory, by its offset.
    Shared(FileId, u64),
    Named(String),
}

/// A lock, and the number of each of its types in the recording.
struct Lock {
    address: u64,
    pid: u32,
    name: String,
    types: Vec<(&'static str, u32)>,
}

#[derive(Default)]
pub struct LockNames {
    locks: Vec<Lock>,
    by_identity: HashMap<Identity, usize>,
    /// By the version of an address space, and an address or a descriptor in it. Descriptors last a tick.
    by_address: HashMap<(u64, u64), usize>,
    by_descriptor: HashMap<(u32, u32), usize>,
    last_number: u32,
    kernel_variables: OnceCell<Option<Kallsyms>>,
    cgroups: HashMap<u64, Option<String>>,
    told_cgroups: hashbrown::HashSet<u64>,
}

impl LockNames {
    pub fn user_lock(&mut self, stream: &Stream, pid: u32, place: Place) -> usize {
        match place {
            Place::Function(name) => self.intern(Identity::Named(name.to_owned()), 0, 0, || name.to_owned()),
            Place::Descriptor(descriptor) => {
                self.by_descriptor.get(&(pid, descriptor)).copied().unwrap_or_else(|| {
                    let path = snapshot::path_of_descriptor(pid, descriptor)
                        .unwrap_or_else(|| format!("descriptor {descriptor} of {pid}"));
                    let lock = self.intern(Identity::Named(path.clone()), 0, 0, || path);
                    *self.by_descriptor.entry((pid, descriptor)).or_insert(lock)
                })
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

    pub(super) fn kernel_lock(&mut self, waiter: &Actor) -> (usize, &'static str) {
        /// Static variables lie above this, and all that is allocated below.
        const IMAGE_START: u64 = 0xffff_ffff_8000_0000;
        let (address, flags) = (waiter.detail.arguments[0], waiter.detail.flags);
        let role = || match flags & contention::ROLES {
            contention::MMAP_LOCK => "mmap_lock",
            contention::SIGLOCK => "siglock",
            contention::RUN_QUEUE => "rq_lock",
            _ => "",
        };
        let variables = std::mem::take(&mut self.kernel_variables);
        let variable = || {
            let variables = (address >= IMAGE_START)
                .then(|| variables.get_or_init(|| Kallsyms::of_running_variables().ok()))?;
            Some(variables.as_ref()?.find(address)?.range.label(address, demangle))
        };
        let lock = self.intern(Identity::Memory(KERNEL_PID, address), address, KERNEL_PID, || {
            variable().unwrap_or_else(|| role().to_owned())
        });
        self.kernel_variables = variables;
        (lock, kernel_type(flags & !contention::ROLES))
    }

    fn intern(&mut self, identity: Identity, address: u64, pid: u32, name: impl FnOnce() -> String) -> usize {
        *self.by_identity.entry(identity).or_insert_with(|| {
            self.locks.push(Lock { address, pid, name: name(), types: Vec::new() });
            self.locks.len() - 1
        })
    }

    /// The number under which the recording knows this lock, when it is taken in this way.
    pub fn number(&mut self, stream: &mut Stream, lock: usize, kind: &'static str) -> u32 {
        let Lock { address, pid, name, types } = &mut self.locks[lock];
        types.iter().find(|(known, _)| *known == kind).map(|&(_, number)| number).unwrap_or_else(|| {
            self.last_number += 1;
            types.push((kind, self.last_number));
            let extension = Extension::Lock {
                number: self.last_number,
                pid: *pid,
                address: *address,
                kind: kind.as_bytes(),
                name: name.as_bytes(),
            };
            stream.add_record(&Origin::default(), &Record::Extension(extension));
            self.last_number
        })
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

    pub fn tick(&mut self) {
        self.by_descriptor.clear();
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
