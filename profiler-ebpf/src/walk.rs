//! Unwinds the current task's user stack.
//!
//! Helper calls and cache misses are what a walk costs, so rules come from a cache and the stack is
//! read a page at a time into a window. Frames that both can serve take a tight loop with no calls.

use aya_ebpf::helpers::generated::bpf_probe_read_user;
use profiler_common::maps::{MAX_MAPPINGS, Mapping, Process};
use profiler_common::ring::{PT_REGS_WORDS, Sample};
use profiler_common::rule::Rule;
use profiler_common::step::{End, Frame, Thread, pt_regs_index};
use profiler_common::table::{Words, find_rule};
use profiler_common::{MAX_KERNEL_FRAMES, MAX_USER_FRAMES, PAGE_SIZE};

use crate::maps::TABLES;
use crate::task::peek;
use crate::verifier::{Flow, opaque, repeat};

const CACHE_BITS: u32 = 14;
/// How many frames the tight loop takes between two calls of [`walk_on`].
const RUN: usize = 8;
/// How far below the CFA a frame's saved registers usually lie.
const SAVED_REGISTERS: u64 = 64;
pub const MAX_WORDS: usize = MAX_KERNEL_FRAMES + MAX_USER_FRAMES;

/// One CPU's working memory. Sampling programs never interrupt each other, so it needs no claim.
#[repr(C)]
pub struct Scratch {
    pub bytes_since_wakeup: u64,
    /// How many of `words` are filled, and how many may be.
    pub used: u64,
    limit: u64,
    frame: Frame,
    registers: u64,
    /// The record under construction: this and `words`.
    pub sample: Sample,
    pub words: [u64; MAX_WORDS + PT_REGS_WORDS],
    window: Window,
    cache: [CachedRule; 1 << CACHE_BITS],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct CachedRule {
    /// The address, xor the salt of its process.
    key: u64,
    rule: Rule,
}

#[repr(C)]
struct Window {
    start: u64,
    /// One more than the last offset at which a word can be read.
    reach: u64,
    bytes: [u8; PAGE_SIZE + 2 * SAVED_REGISTERS as usize],
}

impl Window {
    /// Moves the window over the top of the frame with this CFA, and its callers in that page.
    #[inline(always)]
    fn cover(&mut self, cfa: u64) {
        let start = cfa.wrapping_sub(SAVED_REGISTERS);
        if self.read(start).is_some() && self.read(cfa.wrapping_sub(8)).is_some() {
            return;
        }
        let length = opaque(cfa.wrapping_neg()) % PAGE_SIZE as u64 + SAVED_REGISTERS;
        // SAFETY: `length` is less than the size of `bytes`, and the helper checks the source.
        let failed =
            unsafe { bpf_probe_read_user(self.bytes.as_mut_ptr().cast(), length as u32, start as _) };
        self.start = start;
        self.reach = if failed == 0 { length - 7 } else { 0 };
    }
}

impl Thread for Window {
    #[inline(always)]
    fn read(&self, address: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.start);
        if offset >= self.reach {
            return None;
        }
        let offset = opaque(offset);
        if offset > self.bytes.len() as u64 - 8 {
            return None;
        }
        // SAFETY: within `bytes`, and x86-64 reads words at any alignment.
        Some(unsafe { self.bytes.as_ptr().add(offset as usize).cast::<u64>().read() })
    }

    #[inline(always)]
    fn register(&self, _: u8) -> Option<u64> {
        None
    }
}

/// The window, and behind it the thread itself.
struct Live<'a>(&'a Scratch);

impl Thread for Live<'_> {
    #[inline(always)]
    fn read(&self, address: u64) -> Option<u64> {
        self.0.window.read(address).or_else(|| {
            // SAFETY: the helper checks the address.
            unsafe { aya_ebpf::helpers::bpf_probe_read_user(address as *const u64) }.ok()
        })
    }

    #[inline(always)]
    fn register(&self, number: u8) -> Option<u64> {
        Some(peek(self.0.registers + pt_regs_index(number) as u64 * 8))
    }
}

/// The table at this position in [`TABLES`].
struct Table(u32);

impl Words for Table {
    #[inline(always)]
    fn word(&self, position: u32) -> u32 {
        let position = self.0.wrapping_add(position);
        TABLES.get(position / 16).map_or(0, |line| line[opaque(position.into()) as usize % 16])
    }
}

struct Walk<'a> {
    scratch: &'a mut Scratch,
    process: &'a Process,
}

impl Scratch {
    /// Appends the user frames to `words`, and notes in `sample` how they ended.
    #[inline(always)]
    pub fn walk(&mut self, process: &Process, frame: Frame, registers: *const u8) {
        self.frame = frame;
        self.registers = registers as u64;
        self.limit = self.used + MAX_USER_FRAMES as u64;
        self.window.reach = 0;
        self.sample.salt = process.salt;
        self.sample.end = End::TooDeep as u8;
        repeat(MAX_USER_FRAMES as u32, walk_on, &mut Walk { scratch: self, process });
    }

    #[inline(always)]
    pub fn push(&mut self, word: u64) {
        if let Some(place) = self.words.get_mut(opaque(self.used) as usize) {
            *place = word;
            self.used += 1;
        }
    }

    #[inline(always)]
    fn cache_entry(&mut self, key: u64) -> &mut CachedRule {
        &mut self.cache[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CACHE_BITS)) as usize]
    }

    #[inline(always)]
    fn rule(&mut self, process: &Process) -> Rule {
        let key = self.frame.pc ^ self.sample.salt;
        let cached = *self.cache_entry(key);
        if cached.key == key {
            return cached.rule;
        }
        let rule = look_up(process, self.frame.pc);
        // SAFETY: a field of a map value. The kernel reuses a replaced value at once, so that what
        // was read may have been another process's.
        if rule == Rule::NO_MAPPING
            || unsafe { (&raw const process.salt).read_volatile() } != self.sample.salt
        {
            return Rule::NO_MAPPING;
        }
        *self.cache_entry(key) = CachedRule { key, rule };
        rule
    }

    #[inline(always)]
    fn full_step(&mut self, process: &Process) -> Result<(), End> {
        let rule = Rule(opaque(self.rule(process).0));
        if let Some(address) = self.frame.address(rule) {
            self.push(address);
        }
        if rule.is_plain() {
            self.window.cover(self.frame.plain_cfa(rule));
        }
        self.frame = self.frame.caller(rule, &Live(self))?;
        Ok(())
    }

    #[inline(always)]
    fn plain_step(&mut self) -> Option<()> {
        let frame = self.frame;
        let key = frame.pc ^ self.sample.salt;
        let cached = *self.cache_entry(key);
        if cached.key != key || !cached.rule.is_plain() || self.used >= self.limit {
            return None;
        }
        self.frame = frame.plain_caller(cached.rule, &self.window)?;
        self.push(frame.pc);
        Some(())
    }
}

#[inline(never)]
extern "C" fn walk_on(_: u32, walk: &mut Walk) -> Flow {
    let scratch = &mut *walk.scratch;
    for _ in 0..RUN {
        if scratch.plain_step().is_none() {
            if scratch.used >= scratch.limit {
                return Flow::Break;
            }
            if let Err(end) = scratch.full_step(walk.process) {
                scratch.sample.end = end as u8;
                return Flow::Break;
            }
            break;
        }
    }
    Flow::Continue
}

#[inline(always)]
fn look_up(process: &Process, pc: u64) -> Rule {
    let Some(mapping) = find_mapping(process, pc) else { return Rule::NO_MAPPING };
    match mapping.table {
        Mapping::GENERATED => Rule::TRY_FP,
        Mapping::NO_FILE => Rule::NO_FILE,
        table => find_rule(
            &Table(table),
            mapping.index,
            mapping.code_offset.wrapping_add(pc.wrapping_sub(mapping.start) as u32),
        ),
    }
}

#[inline(always)]
fn find_mapping(process: &Process, pc: u64) -> Option<&Mapping> {
    // The search starts from values that the verifier does not know, or it would follow every path.
    let (mut low, mut high) = (process.count >> 32, process.count);
    for _ in 0..=MAX_MAPPINGS.ilog2() {
        if low >= high {
            break;
        }
        let middle = low.wrapping_add(high) / 2;
        let mapping = process.mappings.get(opaque(middle) as usize)?;
        if pc < mapping.start {
            high = middle;
        } else if pc - mapping.start < u64::from(mapping.length) {
            return Some(mapping);
        } else {
            low = middle + 1;
        }
    }
    None
}
