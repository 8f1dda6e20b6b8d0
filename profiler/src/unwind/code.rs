//! Derives rules from the instructions, for code that has no call frame information: the PLTs of lld,
//! mold and arm64, the C runtime's stubs, hand-written assembly, and programs built without tables.
//!
//! It follows each path from a known start of a function, and tracks what happens to the stack.
//! That is exact where trying the frame pointer would skip the caller of a function without one.

use std::collections::{BTreeMap, VecDeque};

use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use profiler_common::rule::{Rule, kind};

use super::spans::{Span, Spans};
use super::state::State;
use crate::binary::{Elf, plt};
use crate::cpu::aarch64::frames::Aarch64;
use crate::cpu::x86::frames::{ENDBR64, X86};
use crate::cpu::{Cpu, Flow};

/// Gaps shorter than this are padding between functions.
const MIN_GAP_BYTES: u64 = 16;

/// What unwinding needs to know of a CPU's instructions.
pub trait Frames {
    /// Applies the first instruction of `code` to `state`. `None` if there is none.
    fn execute(&mut self, state: &mut State, code: &[u8], address: u64) -> Option<Executed>;
    fn trampolines(&self) -> &'static [Trampoline];
    /// The addresses of what looks like the start of a function with a frame.
    fn find_prologues(&self, code: &[u8], address: u64) -> Vec<u64>;
    fn starts_with_syscall(&self, code: &[u8]) -> bool;
    /// Whether this is the function to which `makecontext` has a coroutine return.
    fn ends_coroutine(&self, code: &[u8]) -> bool;
    /// Offsets that differ between versions of Go, from the code of `systemstack`, `asmcgocall` and `morestack`.
    /// The [`kind`]s of their rules say what these are.
    fn go_current_goroutine(&self, system_stack: &[u8]) -> Option<i16>;
    fn go_noted_goroutine(&self, c_call: &[u8]) -> Option<i16>;
    fn go_saved_link(&self, more_stack: &[u8]) -> Option<i16>;
}

pub struct Executed {
    pub bytes: u64,
    pub flow: Flow,
    /// For a jump, or a call that may not return: whether what follows is likely to be more of the same function.
    pub may_go_on: bool,
}

/// The code to which a signal's handler returns.
pub struct Trampoline {
    pub code: &'static [u8],
    /// For how much of it the saved registers lie at `context` from the stack pointer.
    pub bytes: u64,
    pub context: i32,
}

impl Trampoline {
    pub const fn whole(code: &'static [u8], context: i32) -> Self {
        Self { code, bytes: code.len() as u64, context }
    }

    pub fn rule(&self) -> Rule {
        Rule::new(kind::SIGNAL, 0, self.context)
    }
}

pub fn frames_of(cpu: Cpu) -> Box<dyn Frames> {
    if cpu == Cpu::Aarch64 { Box::new(Aarch64) } else { Box::new(X86::new(cpu)) }
}

struct Tracer<'a> {
    elf: &'a Elf,
    cpu: Cpu,
    frames: Box<dyn Frames>,
    known: &'a Spans,
    /// Paths still to follow. Functions' starts come first, so that no other path runs into them.
    paths: VecDeque<(u64, State)>,
    /// Code that only a jump table may lead to.
    guesses: Vec<(u64, State)>,
    found: BTreeMap<u64, Span>,
}

/// Rules for what `known` leaves out.
pub fn spans(elf: &Elf, object: &object::File, cpu: Cpu, known: &Spans) -> Vec<Span> {
    let mut tracer = Tracer {
        elf,
        cpu,
        frames: frames_of(cpu),
        known,
        paths: VecDeque::new(),
        guesses: Vec::new(),
        found: BTreeMap::new(),
    };
    // A library's entry point is often just the start of its code. That of the dynamic linker,
    // which needs no other file, is where processes start. The vDSO's is its way into the kernel.
    let is_program = elf.has_section(".interp")
        || elf
            .section(".dynstr")
            .is_none_or(|names| !contains(&names, b"libc.") && !contains(&names, b"LINUX_2."));
    if is_program && object.entry() != 0 {
        tracer.paths.push_back((object.entry(), State::root(cpu)));
    }
    tracer.paths.extend(function_starts(elf, object, cpu).map(|start| (start, State::on_entry(cpu))));
    // These two searches touch each function, so they are kept to files that may hold libc.
    if elf.section(".dynstr").is_none_or(|names| names.len() <= 1 || contains(&names, b"makecontext")) {
        for Span { addresses, rule } in known.as_slice() {
            // glibc ends the rules of `clone` before its system call, where they still hold for the parent.
            if tracer.frames.starts_with_syscall(code_at(elf, addresses.end))
                && let Some(state) = State::with_rule(cpu, *rule)
            {
                tracer.paths.push_back((addresses.end, state));
            }
            if tracer.frames.ends_coroutine(code_at(elf, addresses.start)) {
                let addresses = addresses.start.saturating_sub(1)..addresses.start;
                tracer.found.insert(addresses.start, Span { addresses, rule: Rule::COROUTINE_ROOT });
            }
        }
    }
    tracer.run();
    tracer.search_gaps();
    tracer.run();
    tracer.found.into_values().collect()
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
        while let Some((address, state)) = self.paths.pop_front().or_else(|| self.guesses.pop()) {
            self.step(address, state);
        }
    }

    fn is_open(&self, address: u64) -> bool {
        self.known.next_covered(address) != address
            && self.found.range(..=address).next_back().is_none_or(|(_, span)| span.addresses.end <= address)
    }

    fn step(&mut self, address: u64, mut state: State) {
        if !self.is_open(address) {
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
        self.found.insert(address, Span { addresses: address..next, rule });
        match flow {
            Flow::Next => self.paths.push_back((next, state)),
            Flow::Branch(target) => self.paths.extend([(next, state), (target, state)]),
            Flow::Jump(target) => self.paths.push_back((target, state)),
            Flow::Call(target) => {
                target
                    .into_iter()
                    .for_each(|start| self.paths.push_front((start, State::on_entry(self.cpu))));
                self.paths.extend(may_go_on.then_some((next, state)));
            }
            Flow::IndirectJump | Flow::Return | Flow::Stop => {}
        }
        if may_go_on && matches!(flow, Flow::Jump(_) | Flow::IndirectJump) {
            self.guesses.push((next, state));
        }
    }

    fn add_trampoline(&mut self, address: u64, trampoline: &Trampoline) {
        // Callers are looked up one byte before their return address.
        let start = Some(address.saturating_sub(1)).filter(|&before| self.is_open(before)).unwrap_or(address);
        let end = address + trampoline.bytes;
        self.found.insert(start, Span { addresses: start..end, rule: trampoline.rule() });
        if trampoline.bytes < trampoline.code.len() as u64 {
            self.paths.push_front((end, State::on_entry(self.cpu)));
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
                    self.paths.extend(starts.map(|start| (start, State::on_entry(self.cpu))));
                }
            }
        }
    }
}
