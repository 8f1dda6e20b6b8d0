//! Derives rules from the instructions, for code that has no call frame information: the PLTs of lld,
//! mold and arm64, the C runtime's stubs, hand-written assembly, and programs built without tables.
//!
//! It follows each path from a known start of a function, and tracks what happens to the stack.
//! That is exact where trying the frame pointer would skip the caller of a function without one.

use std::collections::{BTreeMap, VecDeque};

use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use profiler_common::rule::Rule;

use super::spans::{Span, Spans};
use super::stretches::{CERTAIN, Stretch, Stretches};
use crate::binary::{Elf, plt};
use crate::cpu::x86::frames::ENDBR64;
use crate::cpu::{Cpu, Executed, Flow, Frames, State, Trampoline, frames_of};

/// Gaps shorter than this are padding between functions.
const MIN_GAP_BYTES: u64 = 16;

struct Tracer<'a> {
    elf: &'a Elf,
    cpu: Cpu,
    frames: Box<dyn Frames>,
    known: &'a Spans,
    /// Functions' starts and their branches, which come first so that no other path runs into them.
    paths: VecDeque<Path>,
    after_calls: VecDeque<Path>,
    /// Code that only a jump table may lead to.
    guesses: Vec<Path>,
    stretches: Stretches,
    found: BTreeMap<u64, Found>,
}

type Path = (u64, State, Stretch);

struct Found {
    span: Span,
    depth: Option<i64>,
    stretch: Stretch,
}

impl Found {
    fn special(addresses: std::ops::Range<u64>, rule: Rule) -> Self {
        Self { span: Span { addresses, rule }, depth: None, stretch: CERTAIN }
    }
}

/// Rules for what `known` leaves out.
pub fn spans(elf: &Elf, object: &object::File, cpu: Cpu, known: &Spans) -> Vec<Span> {
    let mut tracer = Tracer {
        elf,
        cpu,
        frames: frames_of(cpu),
        known,
        paths: VecDeque::new(),
        after_calls: VecDeque::new(),
        guesses: Vec::new(),
        stretches: Stretches::new(),
        found: BTreeMap::new(),
    };
    // A library's entry point is often just the start of its code. That of the dynamic linker,
    // which needs no other file, is where processes start. The vDSO's is its way into the kernel.
    let is_program = elf.has_section(".interp")
        || elf
            .section(".dynstr")
            .is_none_or(|names| !contains(&names, b"libc.") && !contains(&names, b"LINUX_2."));
    if is_program && object.entry() != 0 {
        tracer.paths.push_back((object.entry(), State::root(cpu), CERTAIN));
    }
    tracer
        .paths
        .extend(function_starts(elf, object, cpu).map(|start| (start, State::on_entry(cpu), CERTAIN)));
    // These two searches touch each function, so they are kept to files that may hold libc.
    if elf.section(".dynstr").is_none_or(|names| names.len() <= 1 || contains(&names, b"makecontext")) {
        for Span { addresses, rule } in known.as_slice() {
            // glibc ends the rules of `clone` before its system call, where they still hold for the parent.
            if tracer.frames.starts_with_syscall(code_at(elf, addresses.end))
                && let Some(state) = State::with_rule(cpu, *rule)
            {
                tracer.paths.push_back((addresses.end, state, CERTAIN));
            }
            if tracer.frames.ends_coroutine(code_at(elf, addresses.start)) {
                let addresses = addresses.start.saturating_sub(1)..addresses.start;
                tracer.found.insert(addresses.start, Found::special(addresses, Rule::COROUTINE_ROOT));
            }
        }
    }
    tracer.run();
    tracer.search_gaps();
    tracer.run();
    let is_doubtful = tracer.stretches.judge();
    tracer.found.into_values().filter(|found| !is_doubtful(found.stretch)).map(|found| found.span).collect()
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}

pub fn code_at(elf: &Elf, address: u64) -> &[u8] {
    elf.code_segments()
        .find_map(|(start, code)| code.get(address.checked_sub(start)? as usize..))
        .unwrap_or_default()
}

fn function_starts(elf: &Elf, object: &object::File, cpu: Cpu) -> impl Iterator<Item = u64> {
    let symbols = object.symbols().chain(object.dynamic_symbols()).filter(|symbol| {
        // The cold part of a function is entered with its frame already made.
        symbol.kind() == SymbolKind::Text && !symbol.name_bytes().is_ok_and(|name| contains(name, b".cold"))
    });
    let sections =
        [".init", ".fini"].into_iter().filter_map(|name| Some(object.section_by_name(name)?.address()));
    let arrays = [".init_array", ".fini_array"]
        .into_iter()
        .filter_map(|name| object.section_by_name(name)?.data().ok());
    let pointers = arrays
        .flat_map(move |array| array.chunks_exact(cpu.word_bytes() as usize))
        .map(|bytes| bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)));
    let stubs = plt::starts(object);
    // mold's lazy binding enters the head of the PLT with nothing pushed.
    let plt_head = object
        .section_by_name(".plt")
        .map(|plt| plt.address())
        .filter(|&at| code_at(elf, at).starts_with(&ENDBR64));
    symbols.map(|symbol| symbol.address()).chain(sections).chain(pointers).chain(stubs).chain(plt_head)
}

impl Tracer<'_> {
    fn run(&mut self) {
        while let Some(path) =
            self.paths.pop_front().or_else(|| self.after_calls.pop_front()).or_else(|| self.guesses.pop())
        {
            self.step(path);
        }
    }

    fn is_open(&self, address: u64) -> bool {
        self.known.next_covered(address) != address
            && self
                .found
                .range(..=address)
                .next_back()
                .is_none_or(|(_, found)| found.span.addresses.end <= address)
    }

    fn step(&mut self, (address, mut state, stretch): Path) {
        let (depth, entry_depth) = (state.stack_depth(), State::on_entry(self.cpu).stack_depth());
        if !self.is_open(address) {
            // Running into the next function says only that the last call does not return.
            if let Some(found) = self.found.get(&address).filter(|found| found.depth.and(depth).is_some())
                && (found.depth == depth || found.depth != entry_depth)
            {
                self.stretches.meet(stretch, found.stretch, found.depth == depth);
            }
            return;
        }
        let code = code_at(self.elf, address);
        if let Some(trampoline) = self.frames.trampolines().iter().find(|known| code.starts_with(known.code))
        {
            return self.add_trampoline(address, trampoline);
        }
        let rule = state.rule();
        let Some(Executed { bytes, flow, may_go_on }) = self.frames.execute(&mut state, code, address) else {
            return;
        };
        let next = address + bytes;
        self.found.insert(address, Found { span: Span { addresses: address..next, rule }, depth, stretch });
        match flow {
            Flow::Next => self.paths.push_back((next, state, stretch)),
            Flow::Branch(target) => self.paths.extend([(next, state, stretch), (target, state, stretch)]),
            Flow::Jump(target) => self.paths.push_back((target, state, stretch)),
            Flow::Call(Some(start)) => self.paths.push_front((start, State::on_entry(self.cpu), CERTAIN)),
            Flow::Return if depth.is_some() => self.stretches.meet(stretch, CERTAIN, depth == entry_depth),
            Flow::Call(None) | Flow::IndirectJump | Flow::Return | Flow::Stop => {}
        }
        if may_go_on && matches!(flow, Flow::Call(_)) {
            self.after_calls.push_back((next, state, self.stretches.following(stretch)));
        } else if may_go_on && matches!(flow, Flow::Jump(_) | Flow::IndirectJump) {
            self.guesses.push((next, state, self.stretches.following(stretch)));
        }
    }

    fn add_trampoline(&mut self, address: u64, trampoline: &Trampoline) {
        // Callers are looked up one byte before their return address.
        let start = Some(address.saturating_sub(1)).filter(|&before| self.is_open(before)).unwrap_or(address);
        let end = address + trampoline.bytes;
        self.found.insert(start, Found::special(start..end, trampoline.rule()));
        if trampoline.bytes < trampoline.code.len() as u64 {
            self.paths.push_front((end, State::on_entry(self.cpu), CERTAIN));
        }
    }

    /// Looks for functions that nothing names, as in a stripped file.
    fn search_gaps(&mut self) {
        for (start, code) in self.elf.code_segments() {
            let ends = self.known.as_slice().iter().map(|span| span.addresses.end);
            for gap in ends.chain([start]).filter(|&gap| gap >= start && gap - start < code.len() as u64) {
                let length = self.known.next_covered(gap).min(start + code.len() as u64) - gap;
                if length >= MIN_GAP_BYTES {
                    let bytes = &code[(gap - start) as usize..][..length as usize];
                    let trampolines = self.frames.trampolines().iter();
                    let returns = trampolines.flat_map(|known| memchr::memmem::find_iter(bytes, known.code));
                    let starts = returns
                        .map(|offset| gap + offset as u64)
                        .chain(self.frames.find_prologues(bytes, gap));
                    self.paths.extend(starts.map(|start| (start, State::on_entry(self.cpu), CERTAIN)));
                }
            }
        }
    }
}
