//! One process's sources of names, and which of those names its recording has been told.

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result};
use hashbrown::HashMap;

use super::code_map::{CodeMap, Piece};
use super::dump::Dump;
use super::home::Home;
use super::hotspot::Snapshots;
use super::perf_map::PerfMap;
use crate::machine::{ImageKind, Machine};
use crate::perfdata::code::NamedCode;
use crate::perfdata::record::Mmap;
use crate::text::printable;

/// Past this, the addresses that have been looked up are forgotten, which costs only time.
const MAX_SETTLED: usize = 1 << 18;

pub struct Process {
    pub pid: u32,
    pub home: Home,
    pub map: Option<PerfMap>,
    pub jvm: Option<Snapshots>,
    dump: Option<Dump>,
    /// A jitdump that has no header yet: its path, and whether the samples are on its clock.
    unread_dump: Option<(File, String, bool)>,
    /// Why a source is not used.
    pub problem: Option<String>,
    /// Whether a name that it no longer has must be taken back.
    pub retracts: bool,
    told: CodeMap,
    /// Addresses for which `told` is up to date, and whether they have a name.
    settled: HashMap<u64, bool>,
}

/// Whether a mapping that has just been applied may hold generated code.
pub fn is_generated(machine: &Machine, mmap: &Mmap) -> bool {
    mmap.executable && generated_frames(machine, mmap.pid, [mmap.start]).next().is_some()
}

pub fn generated_frames(
    machine: &Machine,
    pid: u32,
    frames: impl IntoIterator<Item = u64>,
) -> impl Iterator<Item = u64> {
    let space = machine.space(pid);
    frames.into_iter().filter(move |&address| {
        let mapping = space.and_then(|space| space.find(address));
        mapping.is_some_and(|mapping| machine.images[mapping.image].kind == ImageKind::Anonymous)
    })
}

impl Process {
    pub fn new(pid: u32, home: Home) -> Self {
        Self {
            pid,
            home,
            map: None,
            jvm: None,
            dump: None,
            unread_dump: None,
            problem: None,
            retracts: true,
            told: CodeMap::default(),
            settled: HashMap::new(),
        }
    }

    pub fn has_dump(&self) -> bool {
        self.dump.is_some() || self.unread_dump.is_some()
    }

    pub fn has_untimed_dump(&self) -> bool {
        self.dump.as_ref().is_some_and(|dump| !dump.is_timed)
    }

    pub fn add_dump(&mut self, file: std::io::Result<File>, path: &[u8], is_monotonic: bool) {
        let refusal = format!("{} is not used", printable(path));
        let checked = || {
            let file = file?;
            self.home.check_owner(&file).map(|()| file)
        };
        let file = checked().context(refusal.clone());
        self.unread_dump = self.note(file).map(|file| (file, refusal, is_monotonic));
    }

    pub fn open_map(&mut self, is_live: bool) {
        if let Some(file) = self.note(self.home.open_map()).flatten() {
            self.map = Some(PerfMap::new(file, is_live));
            self.settled.clear();
        }
    }

    fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.inspect_err(|error| self.problem = Some(format!("{error:#}"))).ok()
    }

    /// Takes in what has been added to its files.
    pub fn read_on(&mut self) {
        if let Some((file, refusal, is_monotonic)) = self.unread_dump.take() {
            match self.note(Dump::open(&file, is_monotonic).context(refusal.clone())) {
                Some(None) => self.unread_dump = Some((file, refusal, is_monotonic)),
                dump => self.dump = dump.flatten(),
            }
        }
        self.dump.iter_mut().for_each(Dump::read_on);
        if self.map.as_mut().is_some_and(PerfMap::read_on) {
            self.settled.clear();
        }
    }

    /// For names that the recording has from elsewhere.
    pub fn untell(&mut self, addresses: &Range<u64>) {
        if self.told.remove(addresses) {
            self.settled.clear();
        }
    }

    /// Gives the records that a sample with these addresses needs, and says whether all of them have names.
    pub fn tell(&mut self, time: u64, addresses: &[u64], mut take: impl FnMut(NamedCode)) -> bool {
        let changes = [
            self.dump.as_mut().is_some_and(|dump| dump.advance(time)),
            self.map.as_mut().is_some_and(|map| map.advance(time)),
            self.jvm.as_mut().is_some_and(|jvm| jvm.advance(time)),
            self.settled.len() > MAX_SETTLED,
        ];
        if changes.contains(&true) {
            self.settled.clear();
        }
        let mut are_named = true;
        for &address in addresses {
            are_named &= match self.settled.get(&address) {
                Some(&is_named) => is_named,
                None => self.settle(time, address, &mut take),
            };
        }
        are_named
    }

    fn settle(&mut self, time: u64, address: u64, take: &mut impl FnMut(NamedCode)) -> bool {
        let (found, told) = (self.find(address).cloned(), self.told.find(address).cloned());
        let is_same =
            found.as_ref().map(|piece| &piece.function) == told.as_ref().map(|piece| &piece.function);
        let is_named = found.is_some();
        if let Some(piece) = found.or(told.filter(|_| self.retracts)).filter(|_| !is_same) {
            let Piece { addresses: Range { start, end }, function } = &piece;
            let (name, lines) =
                if is_named { (&*function.name, &*function.lines) } else { Default::default() };
            take(NamedCode {
                time,
                pid: self.pid,
                start: *start,
                end: *end,
                entry: function.entry,
                name,
                lines,
            });
            self.untell(&piece.addresses);
            if is_named {
                self.told.insert(piece);
            }
        }
        self.settled.insert(address, is_named);
        is_named
    }

    fn find(&self, address: u64) -> Option<&Piece> {
        let found = (self.dump.as_ref().and_then(|dump| dump.find(address)))
            .or_else(|| self.jvm.as_ref()?.find(address))
            .or_else(|| self.map.as_ref()?.find(address));
        found.filter(|piece| !piece.function.name.is_empty())
    }
}
