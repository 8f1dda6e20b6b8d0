//! `PERF_RECORD_SAMPLE`: one parser for rings and files, and the layout of our own samples.

use profiler_common::cpu::Cpu;
use profiler_common::step::End;

use super::attr::{Attr, flag};
use super::framing::{HEADER_BYTES, Origin, cpu_mode, put_record};
use super::memory::Tail;
use super::sys::*;
use crate::cursor::{Cursor, Put, Words};

/// The fields of the samples that prof writes. Those with a stack also have [`STACK_FIELDS`].
pub const STORED_FIELDS: u64 = PERF_SAMPLE_IDENTIFIER
    | PERF_SAMPLE_IP
    | PERF_SAMPLE_TID
    | PERF_SAMPLE_TIME
    | PERF_SAMPLE_CPU
    | PERF_SAMPLE_PERIOD;
pub const STACK_FIELDS: u64 = PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_RAW;

/// Starts the raw payload of our samples: a mark, and the payload's version.
const PAYLOAD_TAG: [u8; 3] = *b"pf\x01";
/// The same for a sample with Python frames: those, and then their number, end what it would otherwise hold.
const PYTHON_TAG: [u8; 3] = *b"pf\x02";

/// The `config1` of our tracepoints and probes. Their raw data is the event's own record, and the
/// mark, version and end come last.
pub const TRACEPOINT_MARK: u64 = u64::from_le_bytes(*b"prof\x01\0\0\0");

/// Markers in a call chain, which say whose frames follow.
pub mod context {
    pub const KERNEL: u64 = -128i64 as u64;
    pub const USER: u64 = -512i64 as u64;
    /// A cookie follows, and the frames come in a later record.
    pub const USER_DEFERRED: u64 = -640i64 as u64;
    /// The lowest value that is a marker.
    pub const FIRST: u64 = -4095i64 as u64;
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sample<'a> {
    pub in_kernel: bool,
    pub ip: u64,
    pub address: Option<u64>,
    pub period: u64,
    /// Leaf first, with [`context`] markers.
    pub chain: Option<Words<'a>>,
    /// Set by prof alone. Its user frames are then call sites, where perf's are return addresses.
    pub end: Option<End>,
    /// A tracepoint's fields or, in our own samples, what follows the end in their payload.
    pub raw: &'a [u8],
    pub is_tracepoint: bool,
    /// Each a [`PythonFrame`](super::python::PythonFrame).
    pub python: Words<'a>,
    /// Three words a branch: from, to and flags.
    pub branches: Words<'a>,
    pub user_registers: Option<UserRegisters<'a>>,
    /// The user stack from its stack pointer up.
    pub user_stack: &'a [u8],
    /// Where the counters, the chain, the raw data, the branches, the user registers and the rest begin:
    /// how many bytes are left from there. Only a parsed sample has them.
    pub starts: [u16; 6],
}

#[derive(Clone, Copy)]
pub struct Branch {
    pub from: u64,
    pub to: u64,
    /// `None` where the hardware does not say.
    pub is_mispredicted: Option<bool>,
    pub in_transaction: bool,
    pub is_abort: bool,
    /// Since the branch before it, or zero.
    pub cycles: u16,
}

/// The bytes of a sample's body, in order.
pub(super) struct Parts<'a> {
    pub before: &'a [u8],
    pub chain: &'a [u8],
    pub raw: &'a [u8],
    pub branches: &'a [u8],
    /// The registers and the stack.
    pub user: &'a [u8],
    pub after: &'a [u8],
}

/// Some registers, in the order of their bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UserRegisters<'a> {
    pub is_64_bit: bool,
    mask: u64,
    pub values: Words<'a>,
}

impl UserRegisters<'_> {
    /// The general registers and the instruction pointer.
    pub fn mask(cpu: Cpu) -> u64 {
        (0..=cpu.ip()).fold(0, |mask, number| mask | 1 << cpu.perf_bit(number))
    }

    pub fn by_bit(&self, bit: u8) -> Option<u64> {
        let place = (self.mask & ((1 << bit) - 1)).count_ones();
        self.values.get(place as usize).filter(|_| self.mask >> bit & 1 != 0)
    }
}

impl<'a> Sample<'a> {
    /// The fields that few readers need are left to [`Self::tail`] and [`Self::counters`].
    #[inline]
    pub(super) fn parse(attr: &Attr, misc: u16, mut body: Cursor<'a>) -> Option<(Origin, Self)> {
        let mut origin = Origin::default();
        let mut sample = Self {
            in_kernel: u32::from(misc) & PERF_RECORD_MISC_CPUMODE_MASK == PERF_RECORD_MISC_KERNEL,
            period: if attr.has(flag::FREQ) { 1 } else { attr.sample_period },
            ..Self::default()
        };
        if attr.samples(PERF_SAMPLE_IDENTIFIER) {
            body.u64()?;
        }
        if attr.samples(PERF_SAMPLE_IP) {
            sample.ip = body.u64()?;
        }
        origin.parse_thread_and_time(attr, &mut body)?;
        if attr.samples(PERF_SAMPLE_ADDR) {
            sample.address = Some(body.u64()?);
        }
        origin.parse_cpu(attr, &mut body)?;
        if attr.samples(PERF_SAMPLE_PERIOD) {
            sample.period = body.u64()?;
        }
        sample.starts[0] = body.rest.len() as u16;
        if attr.samples(PERF_SAMPLE_READ) {
            read_counters(attr.read_format, &mut body, |_, _| {})?;
        }
        sample.starts[1] = body.rest.len() as u16;
        if attr.samples(PERF_SAMPLE_CALLCHAIN) {
            let count = body.u64()?;
            sample.chain = Some(body.words(count)?);
        }
        sample.starts[2] = body.rest.len() as u16;
        if attr.samples(PERF_SAMPLE_RAW) {
            let size = body.u32()?;
            sample.raw = body.bytes(size as usize)?;
            sample.is_tracepoint = attr.kind == PERF_TYPE_TRACEPOINT;
            let marked = match sample.raw {
                raw if !sample.is_tracepoint => raw.split_first_chunk(),
                raw if attr.config1 == TRACEPOINT_MARK => {
                    raw.split_last_chunk().map(|(record, mark)| (mark, record))
                }
                _ => None,
            };
            if let Some((&[first, second, version, end], rest)) = marked
                && let tag @ (PAYLOAD_TAG | PYTHON_TAG) = [first, second, version]
            {
                (sample.end, sample.raw) = (Some(End::from_number(end).unwrap_or(End::Unchecked)), rest);
                if tag == PYTHON_TAG {
                    (sample.raw, sample.python) = split_python(rest, body.swapped)?;
                }
            }
        }
        sample.starts[3] = body.rest.len() as u16;
        if attr.samples(PERF_SAMPLE_BRANCH_STACK) {
            let count = body.u64()?;
            if attr.branch_sample_type & u64::from(PERF_SAMPLE_BRANCH_HW_INDEX) != 0 {
                body.u64()?;
            }
            sample.branches = body.words(count.checked_mul(3)?)?;
            if attr.branch_sample_type & u64::from(PERF_SAMPLE_BRANCH_COUNTERS) != 0 {
                body.words(count)?;
            }
        }
        sample.starts[4] = body.rest.len() as u16;
        if attr.samples(PERF_SAMPLE_REGS_USER)
            && let abi @ 1.. = body.u64()?
        {
            let mask = attr.sample_regs_user;
            let values = body.words(mask.count_ones().into())?;
            sample.user_registers =
                Some(UserRegisters { is_64_bit: abi == u64::from(PERF_SAMPLE_REGS_ABI_64), mask, values });
        }
        if attr.samples(PERF_SAMPLE_STACK_USER)
            && let size @ 1.. = body.u64()?
        {
            let room = body.bytes(usize::try_from(size).ok()?)?;
            sample.user_stack = room.get(..usize::try_from(body.u64()?).ok()?)?;
        }
        sample.starts[5] = body.rest.len() as u16;
        Some((origin, sample))
    }

    /// `record` is what it was parsed from, as in the next two.
    pub(super) fn parts(&self, record: &'a [u8]) -> Parts<'a> {
        let [_, chain, raw, branches, user, after] = self.starts.map(|left| record.len() - usize::from(left));
        Parts {
            before: &record[HEADER_BYTES..chain],
            chain: &record[chain..raw],
            raw: &record[raw..branches],
            branches: &record[branches..user],
            user: &record[user..after],
            after: &record[after..],
        }
    }

    pub fn tail(&self, record: &'a [u8], attr: &Attr, swapped: bool) -> Tail<'a> {
        Tail::parse(attr, Cursor::new(self.parts(record).after, swapped)).unwrap_or_default()
    }

    /// The id and the value of each counter that was read with it.
    pub fn counters(&self, record: &'a [u8], attr: &Attr, swapped: bool) -> Vec<(u64, u64)> {
        let mut counters = Vec::new();
        if attr.samples(PERF_SAMPLE_READ) {
            read_counters(
                attr.read_format,
                &mut Cursor::new(&record[record.len() - usize::from(self.starts[0])..], swapped),
                |id, value| counters.push((id, value)),
            );
        }
        counters
    }

    /// Appends [`STORED_FIELDS`], the address if there is one, and [`STACK_FIELDS`] if there is a chain.
    #[inline]
    pub(super) fn write(&self, origin: &Origin, out: &mut Vec<u8>) {
        put_record(out, PERF_RECORD_SAMPLE, cpu_mode(self.in_kernel), |out| {
            out.put([origin.id(), self.ip]).put([origin.pid, origin.tid]).put(origin.time);
            if let Some(address) = self.address {
                out.put(address);
            }
            out.put([origin.cpu.unwrap_or(0), 0]).put(self.period);
            if let Some(chain) = self.chain {
                out.put(chain.len() as u64).put_words(chain);
            }
            if self.is_tracepoint || self.chain.is_some() {
                put_raw(out, self.raw, self.python, self.is_tracepoint, self.end.unwrap_or(End::Unchecked));
            }
        });
    }

    /// Gives the kernel's frames of the call chain, and the user's unless there are some already.
    /// A guest's frames are left out.
    #[inline]
    pub fn split_chain(&self, kernel: &mut Vec<u64>, user: &mut Vec<u64>) {
        kernel.clear();
        let wants_user = user.is_empty();
        let mut current = if self.in_kernel { context::KERNEL } else { context::USER };
        for word in self.chain.unwrap_or_default().iter() {
            match (word, current) {
                (context::FIRST.., _) => current = word,
                (_, context::KERNEL) => kernel.push(word),
                (_, context::USER) if wants_user => user.push(word),
                _ => {}
            }
        }
    }

    /// The latest first.
    pub fn branch_list(&self) -> impl Iterator<Item = Branch> + use<'a> {
        let (mut words, swapped) = (self.branches.iter(), self.branches.swapped);
        std::iter::from_fn(move || {
            let (from, to, flags) = (words.next()?, words.next()?, words.next()?);
            // In the other byte order, bit fields fill the word from its other end.
            let (bits, cycles) =
                if swapped { (flags.reverse_bits(), flags >> 44) } else { (flags, flags >> 4) };
            Some(Branch {
                from,
                to,
                is_mispredicted: (bits & 3 != 0).then_some(bits & 1 != 0),
                in_transaction: bits & 4 != 0,
                is_abort: bits & 8 != 0,
                cycles: cycles as u16,
            })
        })
    }

    /// The user frames that the hardware's call stack gives. In the kernel, the last call's target
    /// stands for the innermost one.
    pub fn branch_call_stack(&self) -> impl Iterator<Item = u64> + use<'a> {
        let leaf = if self.in_kernel { self.branches.get(1) } else { Some(self.ip) };
        leaf.into_iter().chain(self.branches.iter().step_by(3))
    }
}

/// Appends the raw data of one of our samples, with how its stack ended.
#[inline]
pub(super) fn put_raw(out: &mut Vec<u8>, raw: &[u8], python: Words, is_tracepoint: bool, end: End) {
    let (tag, python_bytes) =
        if python.len() == 0 { (PAYLOAD_TAG, 0) } else { (PYTHON_TAG, 8 * python.len() + 8) };
    let padded = raw.len().next_multiple_of(8);
    out.put((4 + padded + python_bytes) as u32);
    if !is_tracepoint {
        out.put(tag).put(end as u8);
    }
    out.extend_from_slice(raw);
    out.resize(out.len() + padded - raw.len(), 0);
    if tag == PYTHON_TAG {
        out.put_words(python).put(python.len() as u64);
    }
    if is_tracepoint {
        out.put(tag).put(end as u8);
    }
}

fn split_python(raw: &[u8], swapped: bool) -> Option<(&[u8], Words<'_>)> {
    let (raw, count) = raw.split_last_chunk::<8>()?;
    let count = Cursor::new(count, swapped).u64()?;
    let (raw, frames) = raw.split_at(raw.len().checked_sub(usize::try_from(count).ok()?.checked_mul(8)?)?);
    Some((raw, Cursor::new(frames, swapped).words(count)?))
}

/// A group has its times before its counters, and a single counter has them before its id.
fn read_counters(format: u64, body: &mut Cursor, mut take: impl FnMut(u64, u64)) -> Option<()> {
    let fields = |mask: u32| u64::from((format & u64::from(mask)).count_ones());
    let (is_group, times) = (
        fields(PERF_FORMAT_GROUP) != 0,
        fields(PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING),
    );
    let count = if is_group { body.u64()? } else { 1 };
    body.words(if is_group { times } else { 0 })?;
    for _ in 0..count {
        let value = body.u64()?;
        body.words(if is_group { 0 } else { times })?;
        take(body.words(fields(PERF_FORMAT_ID))?.get(0).unwrap_or(0), value);
        body.words(fields(PERF_FORMAT_LOST))?;
    }
    Some(())
}
