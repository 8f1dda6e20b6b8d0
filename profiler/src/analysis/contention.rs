//! The waits for locks in a recording, and the sums that the reports of `prof lock` are made of.

use std::hash::Hash;

use hashbrown::HashMap;

pub use super::durations::{Histogram, Waits};
use super::{StackId, StackList};
use crate::locks::{self, bucket};
use crate::machine::{CommId, Machine};
use crate::perfdata::record::KERNEL_PID;
use crate::symbols::{Frame, Names, Naming, SiteId};

/// A lock, as it is taken in one way. Its strings are safe to print.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lock {
    /// Empty if it has none.
    pub name: String,
    pub address: u64,
    pub pid: u32,
    /// Such as `mutex` or `rwsem:R`.
    pub kind: String,
}

impl Lock {
    pub fn in_kernel(&self) -> bool {
        self.pid == KERNEL_PID
    }

    /// The same for reading and for writing.
    pub fn whole(&self) -> Self {
        Self { kind: self.kind.split(':').next().unwrap_or_default().to_owned(), ..self.clone() }
    }

    pub fn label(&self) -> String {
        if self.name.is_empty() { format!("{:#x}", self.address) } else { self.name.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Thread {
    pub tid: u32,
    pub comm: CommId,
}

/// What some waits, or the holds that caused them, have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Circumstances {
    pub lock: u32,
    pub thread: Thread,
    pub stack: StackId,
    pub owner: Option<Thread>,
    pub cgroup: u64,
    /// Of their lengths.
    pub bucket: u16,
}

#[derive(Default)]
pub struct Contention {
    pub locks: HashMap<u32, Lock>,
    pub cgroups: HashMap<u64, String>,
    pub waits: HashMap<Circumstances, Waits>,
    /// The time that others waited for them.
    pub holds: HashMap<Circumstances, u64>,
    pub stacks: StackList,
}

/// An empty list lets all pass.
#[derive(Clone, Default)]
pub struct LockFilter {
    pub kinds: Vec<String>,
    /// Names, or addresses in hexadecimal.
    pub locks: Vec<String>,
    /// Parts of the name of any function in the waiter's stack.
    pub functions: Vec<String>,
    pub cgroups: Vec<String>,
}

impl Contention {
    pub fn add_waits(&mut self, circumstances: Circumstances, waits: Waits) {
        self.waits
            .entry(Circumstances { bucket: bucket(waits.mean()), ..circumstances })
            .or_default()
            .add(waits);
    }

    /// Also drops what belongs to a lock that the recording does not describe.
    pub fn retain(&mut self, filter: &LockFilter, names: &Names) {
        let any = |list: &[String], test: &dyn Fn(&str) -> bool| {
            list.is_empty() || list.iter().any(|chosen| test(chosen))
        };
        self.locks.retain(|_, lock| {
            let is_address =
                |chosen: &str| u64::from_str_radix(chosen.trim_start_matches("0x"), 16) == Ok(lock.address);
            any(&filter.kinds, &|chosen| chosen == lock.kind || chosen == lock.whole().kind)
                && any(&filter.locks, &|chosen| chosen == lock.name || is_address(chosen))
        });
        let is_chosen = |circumstances: &Circumstances| {
            let cgroup = self.cgroups.get(&circumstances.cgroup).map(std::path::Path::new);
            self.locks.contains_key(&circumstances.lock)
                && any(&filter.cgroups, &|chosen| {
                    cgroup.is_some_and(|path| path.starts_with(std::path::Path::new("/").join(chosen)))
                })
        };
        self.holds.retain(|circumstances, _| is_chosen(circumstances));
        self.waits.retain(|circumstances, _| {
            let frames = || self.stacks.get(circumstances.stack).iter().flat_map(|&site| names.frames(site));
            is_chosen(circumstances)
                && any(&filter.functions, &|chosen| {
                    frames().any(|frame| names.function(frame.function).name.contains(chosen))
                })
        });
    }

    /// Sums the waits by a key.
    pub fn sum_by<K: Hash + Eq>(&self, mut key: impl FnMut(&Circumstances, &Lock) -> K) -> HashMap<K, Waits> {
        let mut sums = HashMap::<K, Waits>::new();
        self.waits.iter().for_each(|(circumstances, &waits)| {
            sums.entry(key(circumstances, &self.locks[&circumstances.lock])).or_default().add(waits)
        });
        sums
    }
}

/// Finds the first function outside the locking code in each stack.
pub struct Callers<'a> {
    pub names: &'a Names,
    pub machine: &'a Machine,
    pub stacks: &'a StackList,
}

impl Callers<'_> {
    /// That function and its callers, innermost first. For a user's lock, the kernel's frames are left out.
    pub fn of(&self, stack: StackId, lock: &Lock) -> Vec<(SiteId, Frame)> {
        let sites = self.stacks.get(stack).iter();
        let mut frames: Vec<_> =
            sites.flat_map(|&site| self.names.frames(site).iter().map(move |&frame| (site, frame))).collect();
        let function = |frame: &Frame| self.names.function(frame.function);
        frames.retain(|(_, frame)| lock.in_kernel() || !function(frame).in_kernel);
        let is_locking = |frame: &Frame| {
            let function = function(frame);
            let file = function.image.map_or("", |image| self.machine.images[image].short_name());
            file.starts_with("libc.so")
                || file.starts_with("libpthread")
                || locks::known(&function.name, function.in_kernel)
                    .is_some_and(|known| known.value != "inlined" || function.naming == Naming::Inlined)
        };
        // Python takes its locks, and all that it calls takes the GIL, deep inside the interpreter.
        let is_python = |(_, frame): &(SiteId, Frame)| self.machine.images.is_python(function(frame).image);
        let is_interpreter = |(_, frame): &(SiteId, Frame)| {
            let file = function(frame).image.map_or("", |image| self.machine.images[image].short_name());
            is_locking(frame) || file.trim_start_matches("lib").starts_with("python")
        };
        if let Some(first) = frames.iter().position(is_python)
            && (lock.kind == locks::GIL || frames[..first].iter().all(is_interpreter))
        {
            return frames.split_off(first);
        }
        // A lock that goes by a function ends there, however much lies inside it.
        let mut first = frames
            .iter()
            .position(|(_, frame)| *function(frame).name == lock.name)
            .map_or(0, |index| index + 1);
        // What is inlined into the locking code, and its functions without names, belong to it.
        for (index, (site, frame)) in frames.iter().enumerate().skip(first) {
            let is_outside = function(frame).unnamed().is_none()
                && !self.names.frames(*site).iter().skip_while(|own| *own != frame).any(is_locking);
            if is_locking(frame) {
                first = index + 1;
            } else if is_outside || (function(frame).naming != Naming::Inlined && index >= first + 2) {
                break;
            }
        }
        frames.split_off(if first < frames.len() { first } else { 0 })
    }
}
