//! Unwinds the current task's user stack.
//!
//! Helper calls and cache misses are what a walk costs, so rules come from a cache and the stack is
//! read a page at a time into a window. Frames that both can serve take a tight loop with no calls.

use aya_ebpf::helpers::generated::bpf_probe_read_user;
use profiler_common::maps::{CHUNK_WORDS, MAX_MAPPINGS, Mapping, Process};
use profiler_common::ring::{DETAIL_WORDS, Detail, Sample};
use profiler_common::rule::{Rule, TOP_WORDS};
use profiler_common::step::{End, Frame, Thread, pt_regs_index};
use profiler_common::table::{Words, find_rule};
use profiler_common::{MAX_KERNEL_FRAMES, MAX_USER_FRAMES, PAGE_SIZE};

use crate::maps::TABLES;
use crate::python::PythonScratch;
use crate::task::peek;
use crate::verifier::{Flow, forget_memory, opaque, repeat};

/// The rule cache has this many sets, each a cache line of four entries.
const SET_BITS: u32 = 10;
const WAYS: usize = 4;
/// How many frames the tight loop takes between two calls of [`walk_on`].
const RUN: u64 = 16;
const TOP_BYTES: u64 = TOP_WORDS as u64 * 8;
pub const MAX_WORDS: usize = DETAIL_WORDS + MAX_KERNEL_FRAMES + MAX_USER_FRAMES;

/// One program's working memory on one CPU.
#[repr(C)]
pub struct Scratch {
    /// For those that hits share: as in a [`Machine`](profiler_common::fetch::Machine).
    pub claimed_at: u64,
    pub bytes_since_wakeup: u64,
    /// How many of `words` are filled, and how many may be.
    pub used: u64,
    limit: u64,
    pub first_user_word: u64,
    pub may_run_python: u64,
    frame: Frame,
    registers: u64,
    /// The record under construction: this and `words`.
    pub sample: Sample,
    pub words: [u64; MAX_WORDS + RUN as usize],
    /// The low half of that of each frame in `words`.
    pub stack_pointers: [u32; MAX_WORDS + RUN as usize],
    window: Window,
    cache: [CacheSet; 1 << SET_BITS],
    pub python: PythonScratch,
}

/// The newest entry comes first.
#[repr(C, align(64))]
struct CacheSet([CachedRule; WAYS]);

#[derive(Clone, Copy)]
#[repr(C)]
struct CachedRule {
    /// The address, xor the salt of its process.
    key: u64,
    rule: Rule,
}

#[repr(C, align(64))]
struct Window {
    bytes: [u8; 2 * PAGE_SIZE + TOP_BYTES as usize],
    /// The CFAs from `first` on, and less than `count` above it, have their top words here.
    first: u64,
    count: u64,
}

impl Window {
    /// Moves the window over the frame with this CFA, and its callers in the same page.
    #[inline(always)]
    fn cover(&mut self, cfa: u64) {
        // Whole cache lines copy faster.
        let first = cfa & !63;
        let above = opaque(cfa.wrapping_neg()) % PAGE_SIZE as u64 + opaque(cfa) % 64;
        let (length, start) = ((above + TOP_BYTES) as u32, first.wrapping_sub(TOP_BYTES));
        // SAFETY: `length` is less than the size of `bytes`, and the helper checks the source.
        let failed = unsafe { bpf_probe_read_user(self.bytes.as_mut_ptr().cast(), length, start as _) };
        self.first = first;
        self.count = if failed == 0 { above + 1 } else { 0 };
    }

    #[inline(always)]
    fn top(&self, cfa: u64) -> Option<&[u64; TOP_WORDS]> {
        let offset = Some(cfa.wrapping_sub(self.first)).filter(|&offset| offset < self.count)?;
        // SAFETY: within `bytes`, and x86-64 reads words at any alignment.
        Some(unsafe { &*self.bytes.as_ptr().add(opaque(offset) as usize % (2 * PAGE_SIZE)).cast() })
    }
}

/// The thread itself, by the address of its `pt_regs`.
struct Live(u64);

impl Thread for Live {
    #[inline(always)]
    fn read(&self, address: u64) -> Option<u64> {
        // SAFETY: the helper checks the address.
        unsafe { aya_ebpf::helpers::bpf_probe_read_user(address as *const u64) }.ok()
    }

    #[inline(always)]
    fn register(&self, number: u8) -> Option<u64> {
        Some(peek(self.0 + pt_regs_index(number) as u64 * 8))
    }
}

/// The table at this position among all tables' words.
struct Table(u32);

impl Words for Table {
    #[inline(always)]
    fn word(&self, position: u32) -> u32 {
        let position = self.0.wrapping_add(position);
        let line = TABLES.get_value(position / CHUNK_WORDS, &(position % CHUNK_WORDS / 16));
        line.map_or(0, |line| line[opaque(position.into()) as usize % 16])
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
        self.window.count = 0;
        self.sample.salt = process.salt;
        self.sample.end = End::TooDeep as u8;
        repeat(MAX_USER_FRAMES as u32, walk_on, &mut Walk { scratch: self, process });
    }

    /// Makes the first of `words` a detail, to be filled.
    #[inline(always)]
    pub fn begin_detail(&mut self) -> &mut Detail {
        self.used = DETAIL_WORDS as u64;
        // SAFETY: plain numbers, which fit and are aligned.
        unsafe { &mut *self.words.as_mut_ptr().cast() }
    }

    #[inline(always)]
    pub fn push(&mut self, word: u64) {
        let used = opaque(self.used) as usize;
        if let Some(place) = self.words.get_mut(used) {
            *place = word;
            self.stack_pointers[used] = self.frame.sp as u32;
            self.used += 1;
        }
    }

    #[inline(always)]
    fn cached_rule(&self, key: u64) -> Rule {
        let [a, b, c, d] = &self.cache[set_of(key)].0;
        [a, b, c, d].into_iter().find(|entry| entry.key == key).map_or(Rule::NO_MAPPING, |entry| entry.rule)
    }

    #[inline(always)]
    fn rule(&mut self, process: &Process) -> Rule {
        let key = self.frame.pc ^ self.sample.salt;
        let cached = Rule(opaque(self.cached_rule(key).0));
        if cached != Rule::NO_MAPPING {
            return cached;
        }
        let rule = look_up(process, self.frame.pc);
        // SAFETY: a field of a map value. The kernel reuses a replaced value at once, so that what
        // was read may have been another process's.
        let salt = unsafe { (&raw const process.salt).read_volatile() };
        if rule == Rule::NO_MAPPING || salt != self.sample.salt {
            return Rule::NO_MAPPING;
        }
        let set = &mut self.cache[set_of(self.frame.pc ^ self.sample.salt)].0;
        *set = [CachedRule { key, rule }, set[0], set[1], set[2]];
        rule
    }

    /// Takes one step of any kind, and fills the cache and the window on the way.
    #[inline(always)]
    fn full_step(&mut self, process: &Process) -> Result<(), End> {
        let rule = Rule(opaque(self.rule(process).0));
        if let Some(address) = self.frame.address(rule) {
            self.push(address);
        }
        if rule.is_plain() {
            let cfa = self.frame.plain_cfa(rule);
            if self.window.top(cfa).is_none() {
                self.window.cover(cfa);
            }
            if let Some(caller) = self.window.top(cfa).and_then(|top| self.frame.plain_caller(rule, cfa, top))
            {
                self.frame = caller;
                return Ok(());
            }
        }
        self.frame = self.frame.caller(rule, &Live(self.registers))?;
        Ok(())
    }

    /// Takes the steps that need neither a table nor more of the stack. Says whether it could go on.
    #[inline(always)]
    fn plain_run(&mut self) -> bool {
        let (mut frame, used, salt) = (self.frame, opaque(self.used), self.sample.salt);
        if used >= MAX_WORDS as u64 {
            return false;
        }
        let mut steps = 0;
        while steps < RUN {
            let rule = Rule(opaque(self.cached_rule(frame.pc ^ salt).0));
            let cfa = frame.plain_cfa(rule);
            let top = self.window.top(cfa).filter(|_| rule.is_plain());
            let Some(caller) = top.and_then(|top| frame.plain_caller(rule, cfa, top)) else { break };
            self.words[(used + steps) as usize] = frame.pc;
            self.stack_pointers[(used + steps) as usize] = frame.sp as u32;
            frame = caller;
            steps += 1;
        }
        (self.frame, self.used) = (frame, used + steps);
        steps == RUN
    }
}

#[inline(always)]
fn set_of(key: u64) -> usize {
    ((key as u32).wrapping_mul(0x9e37_79b1) >> (32 - SET_BITS)) as usize
}

#[inline(never)]
extern "C" fn walk_on(_: u32, walk: &mut Walk) -> Flow {
    let can_go_on = walk.scratch.plain_run();
    forget_memory();
    let scratch = &mut *walk.scratch;
    if scratch.used >= scratch.limit {
        scratch.used = scratch.limit;
        return Flow::Break;
    }
    if !can_go_on && let Err(end) = scratch.full_step(walk.process) {
        scratch.sample.end = end as u8;
        return Flow::Break;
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
