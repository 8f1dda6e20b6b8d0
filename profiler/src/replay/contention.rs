//! Reads the waits for locks out of a recording: our own, or the tracepoints of `perf lock record`.

use std::ops::Range;

use anyhow::{Result, ensure};
use hashbrown::HashMap;

use super::{Item, Replay};
use crate::analysis::Hit;
use crate::analysis::contention::{Circumstances, Contention, Lock, Thread, Waits};
use crate::cursor::Cursor;
use crate::locks::{HOLD_EVENT, WAIT_EVENT, kernel_type};
use crate::machine::Machine;
use crate::perfdata::extension::Extension;
use crate::perfdata::payload::{self, WaitPayload};
use crate::perfdata::record::{KERNEL_PID, Record};
use crate::text::{printable, until_nul};

/// What the samples of one event mean.
#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    Nothing,
    Waits,
    Holds,
    Begin,
    End,
    /// lockdep's end, which also comes without a wait.
    Acquired,
}

#[derive(Clone, Default)]
struct Fields {
    address: Range<usize>,
    flags: Option<Range<usize>>,
    name: Option<Range<usize>>,
}

#[derive(Default)]
struct Reader {
    contention: Contention,
    swapped: bool,
    numbers: HashMap<(u64, &'static str), u32>,
    /// Each of an agent's recordings numbers its locks anew: ours for its numbers, and for what it says of them.
    renumbered: Option<HashMap<u32, u32>>,
    described: HashMap<(u32, u64, Vec<u8>, Vec<u8>), u32>,
    /// The waits that have begun, by thread (or idle CPU) and address.
    open: HashMap<(u32, Option<u32>, u64), (u64, Circumstances)>,
}

impl Replay {
    pub fn contention(&mut self) -> Result<Contention> {
        let (events, features) = (&self.metadata.events, &self.metadata.features);
        let has_lockdep = events.iter().any(|event| event.name == "lock:lock_contended");
        let meanings = events.iter().map(|event| {
            let field = |name| {
                features
                    .format_of(&event.attr)?
                    .field(name)
                    .map(|field| field.offset..field.offset + field.size)
            };
            let address = field("lock_addr").or_else(|| field("lockdep_addr"));
            let meaning = match (event.name.as_str(), &address) {
                (WAIT_EVENT, _) => Meaning::Waits,
                (HOLD_EVENT, _) => Meaning::Holds,
                ("lock:lock_contended", Some(_)) => Meaning::Begin,
                ("lock:lock_acquired", Some(_)) => Meaning::Acquired,
                // With both kinds, each wait would count twice.
                ("lock:contention_begin", Some(_)) if !has_lockdep => Meaning::Begin,
                ("lock:contention_end", Some(_)) if !has_lockdep => Meaning::End,
                _ => Meaning::Nothing,
            };
            (
                meaning,
                Fields { address: address.unwrap_or_default(), flags: field("flags"), name: field("name") },
            )
        });
        let meanings: Vec<_> = meanings.collect();
        let has_locks =
            meanings.iter().any(|(meaning, _)| matches!(meaning, Meaning::Waits | Meaning::Begin));
        ensure!(
            has_locks,
            "{} has no waits for locks: make a recording with `prof lock record`, or give a command to trace",
            self.name
        );

        let mut reader = Reader { swapped: events.swapped, ..Reader::default() };
        let mut take = |item, record: &Record, machine: &mut Machine| match (item, record) {
            (Some(Item::Sample(hit)), Record::Sample(sample)) => {
                _ = reader.add_sample(&meanings[hit.origin.event], &hit, sample.raw, machine)
            }
            (_, Record::Extension(extension)) => reader.add_extension(extension),
            (Some(Item::Lost { .. }), _) => reader.open.clear(),
            _ => {}
        };
        while self.advance_with_records(&mut take) {}
        let mut contention = reader.contention;
        contention.stacks = self.take_stacks();
        if !reader.numbers.is_empty() {
            for lock in contention.locks.values_mut().filter(|lock| lock.name.is_empty()) {
                lock.name =
                    self.symbolizer.kernel.variable(lock.address, &self.machine.images).unwrap_or_default();
            }
        }
        Ok(contention)
    }
}

impl Reader {
    fn add_extension(&mut self, extension: &Extension) {
        match *extension {
            Extension::Beginning { .. } => self.renumbered = Some(HashMap::new()),
            Extension::Lock { mut number, pid, address, kind, name } => {
                if let Some(renumbered) = &mut self.renumbered {
                    // The same number again brings a better name.
                    let next =
                        renumbered.get(&number).copied().unwrap_or(self.contention.locks.len() as u32 + 1);
                    let own = *self.described.entry((pid, address, kind.into(), name.into())).or_insert(next);
                    renumbered.insert(std::mem::replace(&mut number, own), own);
                }
                self.contention.locks.insert(
                    number,
                    Lock { name: printable(name).into(), address, pid, kind: printable(kind).into() },
                );
            }
            Extension::Cgroup { id, name } => _ = self.contention.cgroups.insert(id, printable(name).into()),
            _ => {}
        }
    }

    /// `None` for a sample that is too short.
    fn add_sample(
        &mut self,
        (meaning, fields): &(Meaning, Fields),
        hit: &Hit,
        raw: &[u8],
        machine: &mut Machine,
    ) -> Option<()> {
        let thread = Thread { tid: hit.origin.tid, comm: hit.comm };
        let circumstances =
            Circumstances { lock: 0, thread, stack: hit.stack, owner: None, cgroup: 0, bucket: 0 };
        match meaning {
            Meaning::Nothing => {}
            Meaning::Waits | Meaning::Holds => {
                let WaitPayload { count, shortest, longest, cgroup, lock, other } = payload::parse(raw)?;
                let lock = self
                    .renumbered
                    .as_ref()
                    .map_or(Some(lock), |renumbered| renumbered.get(&lock).copied())?;
                let owner = (other != 0).then(|| Thread { tid: other, comm: machine.comm(other) });
                let circumstances = Circumstances { lock, owner, cgroup, ..circumstances };
                if *meaning == Meaning::Waits {
                    self.contention.add_waits(
                        circumstances,
                        Waits { count, total: hit.period, shortest, longest, acquired: count },
                    );
                } else {
                    let held = self.contention.holds.entry(circumstances).or_default();
                    *held = held.saturating_add(hit.period);
                }
            }
            Meaning::Begin | Meaning::End | Meaning::Acquired => {
                self.add_tracepoint(*meaning, fields, hit, raw, circumstances)?
            }
        }
        Some(())
    }

    fn add_tracepoint(
        &mut self,
        meaning: Meaning,
        fields: &Fields,
        hit: &Hit,
        raw: &[u8],
        mut circumstances: Circumstances,
    ) -> Option<()> {
        let number = |field: &Range<usize>| {
            let mut cursor = Cursor::new(raw.get(field.clone())?, self.swapped);
            if field.len() == 8 { cursor.u64() } else { cursor.u32().map(u64::from) }
        };
        let address = number(&fields.address)?;
        let key = (hit.origin.tid, hit.origin.cpu.filter(|_| hit.origin.tid == 0), address);
        if meaning != Meaning::Begin
            && let Some((start, circumstances)) = self.open.remove(&key)
        {
            self.contention.add_waits(circumstances, Waits::one(hit.origin.time.saturating_sub(start)));
        } else if meaning != Meaning::End {
            let kind =
                fields.flags.as_ref().and_then(number).map_or("unknown", |flags| kernel_type(flags as u32));
            // The low half of a string's field is its offset.
            let name =
                fields.name.as_ref().and_then(number).and_then(|field| raw.get(field as usize & 0xffff..));
            let next = self.numbers.len() as u32;
            circumstances.lock = *self.numbers.entry((address, kind)).or_insert(next);
            let lock = || Lock {
                name: printable(until_nul(name.unwrap_or_default())).into(),
                address,
                pid: KERNEL_PID,
                kind: kind.to_owned(),
            };
            self.contention.locks.entry(circumstances.lock).or_insert_with(lock);
            if meaning == Meaning::Begin {
                // A mutex begins again when it stops spinning.
                self.open.entry(key).or_insert((hit.origin.time, circumstances));
            } else {
                self.contention.add_waits(circumstances, Waits { acquired: 1, ..Waits::default() });
            }
        }
        Some(())
    }
}
