//! Derives rules from the instructions, for code that has no call frame information: the PLTs of lld
//! and mold, the C runtime's stubs, hand-written assembly, and programs built without tables.
//!
//! It follows each path from a known start of a function, and tracks what happens to the stack.
//! That is exact where trying the frame pointer would skip the caller of a function without one.

use std::collections::{BTreeMap, VecDeque};

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use profiler_common::rule::{Rule, Slot, kind, register};

use super::spans::{Span, Spans};
use crate::binary::{Elf, plt};

/// `push %rbp; mov %rsp,%rbp`
const PROLOGUE: [u8; 4] = [0x55, 0x48, 0x89, 0xe5];
const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// `mov $15,%rax; syscall`
const SIGRETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];
/// Gaps shorter than this are padding between functions.
const MIN_GAP_BYTES: u64 = 16;

#[derive(Clone, Copy)]
struct State {
    /// The CFA less `rsp`, and less `rbp`, where known.
    from_sp: Option<i32>,
    from_fp: Option<i32>,
    /// Of `rbp` and `rbx`.
    slots: [Slot; 2],
    is_root: bool,
}

impl State {
    const ON_ENTRY: Self =
        Self { from_sp: Some(8), from_fp: None, slots: [Slot::UNCHANGED; 2], is_root: false };
    const FOLLOWED: [Register; 2] = [Register::RBP, Register::RBX];

    fn rule(&self) -> Rule {
        let rule = match (self.from_fp, self.from_sp) {
            _ if self.is_root => return Rule::ROOT,
            (Some(offset), _) => Rule::from_register(register::FP, offset),
            (_, Some(offset @ 8..)) => Rule::from_register(register::SP, offset),
            _ => return Rule::MISSING,
        };
        rule.with_slots(self.slots[0], self.slots[1])
    }

    fn top_slot(&self) -> Slot {
        self.from_sp.map_or(Slot::LOST, |depth| Slot::at_byte_offset(-i64::from(depth)))
    }

    fn grow(&mut self, bytes: i32) {
        self.from_sp = self.from_sp.and_then(|depth| depth.checked_add(bytes));
    }

    fn pop(&mut self, into: Register) {
        let top = self.top_slot();
        self.overwrite(into);
        if let Some(index) = Self::FOLLOWED.iter().position(|&followed| followed == into)
            && self.slots[index] == top
            && top != Slot::LOST
        {
            self.slots[index] = Slot::UNCHANGED;
        }
        self.grow(-8);
    }

    fn overwrite(&mut self, register: Register) {
        match register {
            Register::RSP => self.from_sp = None,
            Register::RBP => self.from_fp = None,
            _ => {}
        }
        self.change_unsaved(register, Slot::LOST);
    }

    fn change_unsaved(&mut self, register: Register, to: Slot) {
        for (slot, followed) in self.slots.iter_mut().zip(Self::FOLLOWED) {
            if followed == register && *slot == Slot::UNCHANGED {
                *slot = to;
            }
        }
    }

    fn execute(&mut self, instruction: &Instruction, info: &mut InstructionInfoFactory) {
        let operands = (instruction.op0_register(), instruction.op1_register());
        let is_immediate = matches!(instruction.op1_kind(), OpKind::Immediate8to64 | OpKind::Immediate32to64);
        match (instruction.mnemonic(), operands) {
            (Mnemonic::Call, _) => {}
            (Mnemonic::Push | Mnemonic::Pushfq, (register, _)) => {
                self.grow(8);
                self.change_unsaved(register, self.top_slot());
            }
            (Mnemonic::Pop | Mnemonic::Popfq, (register, _)) => self.pop(register),
            (Mnemonic::Leave, _) => {
                self.from_sp = self.from_fp;
                self.pop(Register::RBP);
            }
            (Mnemonic::Mov, (Register::RBP, Register::RSP)) => {
                self.overwrite(Register::RBP);
                self.from_fp = self.from_sp;
            }
            (Mnemonic::Mov, (Register::RSP, Register::RBP)) => self.from_sp = self.from_fp,
            (Mnemonic::Sub, (Register::RSP, _)) if is_immediate => self.grow(instruction.immediate(1) as i32),
            (Mnemonic::Add, (Register::RSP, _)) if is_immediate => {
                self.grow((instruction.immediate(1) as i32).wrapping_neg())
            }
            _ => {
                for used in info.info(instruction).used_registers() {
                    if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
                        self.overwrite(used.register().full_register());
                    }
                }
            }
        }
    }
}

struct Tracer<'a> {
    elf: &'a Elf,
    known: &'a Spans,
    /// Paths still to follow. Functions' starts come first, so that no other path runs into them.
    paths: VecDeque<(u64, State)>,
    /// Code that only a jump table may lead to.
    guesses: Vec<(u64, State)>,
    found: BTreeMap<u64, Span>,
    info: InstructionInfoFactory,
}

/// Rules for what `known` leaves out.
pub fn spans(elf: &Elf, object: &object::File, known: &Spans) -> Vec<Span> {
    let mut tracer = Tracer {
        elf,
        known,
        paths: VecDeque::new(),
        guesses: Vec::new(),
        found: BTreeMap::new(),
        info: InstructionInfoFactory::new(),
    };
    // A library's entry point is often just the start of its code. That of the dynamic linker,
    // which needs no other file, is where processes start.
    let is_program =
        elf.has_section(".interp") || elf.section(".dynstr").is_none_or(|names| !contains(&names, b"libc."));
    if is_program && object.entry() != 0 {
        tracer.paths.push_back((object.entry(), State { is_root: true, ..State::ON_ENTRY }));
    }
    tracer.paths.extend(function_starts(elf, object).map(|start| (start, State::ON_ENTRY)));
    // These two searches touch each function, so they are kept to files that may hold libc.
    if elf.section(".dynstr").is_none_or(|names| names.len() <= 1 || contains(&names, b"makecontext")) {
        tracer.paths.extend(known.as_slice().iter().filter_map(|span| before_clone_syscall(elf, span)));
        tracer.found.extend(
            known
                .as_slice()
                .iter()
                .filter_map(|span| before_start_context(elf, span))
                .map(|span| (span.addresses.start, span)),
        );
    }
    tracer.run();
    tracer.search_gaps();
    tracer.run();
    tracer.found.into_values().collect()
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}

fn code_at(elf: &Elf, address: u64) -> &[u8] {
    elf.code_segments()
        .find_map(|(start, code)| code.get(address.checked_sub(start)? as usize..))
        .unwrap_or_default()
}

fn function_starts(elf: &Elf, object: &object::File) -> impl Iterator<Item = u64> {
    let symbols = object.symbols().chain(object.dynamic_symbols()).filter(|symbol| {
        // The cold part of a function is entered with its frame already made.
        symbol.kind() == SymbolKind::Text && !symbol.name_bytes().is_ok_and(|name| contains(name, b".cold"))
    });
    let sections =
        [".init", ".fini"].into_iter().filter_map(|name| Some(object.section_by_name(name)?.address()));
    let arrays = [".init_array", ".fini_array"]
        .into_iter()
        .filter_map(|name| object.section_by_name(name)?.data().ok());
    let pointers = arrays.flat_map(|array| array.as_chunks().0).map(|&bytes| u64::from_le_bytes(bytes));
    let stubs = plt::stubs(object).into_iter().map(|stub| stub.addresses.start);
    // mold's lazy binding enters the head of the PLT with nothing pushed.
    let plt_head = object
        .section_by_name(".plt")
        .map(|plt| plt.address())
        .filter(|&at| code_at(elf, at).starts_with(&plt::ENDBR64));
    symbols.map(|symbol| symbol.address()).chain(sections).chain(pointers).chain(stubs).chain(plt_head)
}

/// glibc ends the rules of `clone` before its system call, where they still hold for the parent.
fn before_clone_syscall(elf: &Elf, span: &Span) -> Option<(u64, State)> {
    let rule = span.rule;
    (rule.kind() == kind::FROM_SP
        && rule.offset() == 8
        && code_at(elf, span.addresses.end).starts_with(&SYSCALL))
    .then_some((span.addresses.end, State::ON_ENTRY))
}

/// `makecontext` has a coroutine return to a function that begins `mov %rbx,%rsp`.
fn before_start_context(elf: &Elf, span: &Span) -> Option<Span> {
    let (start, code) = (span.addresses.start, code_at(elf, span.addresses.start));
    let is_start = code.strip_prefix(&plt::ENDBR64).unwrap_or(code).starts_with(&[0x48, 0x89, 0xdc]);
    is_start.then(|| Span { addresses: start.saturating_sub(1)..start, rule: Rule::COROUTINE_ROOT })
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
        if code.starts_with(&SIGRETURN) {
            return self.add_signal_trampoline(address);
        }
        let instruction = Decoder::with_ip(64, code, address, DecoderOptions::NONE).decode();
        if instruction.is_invalid() {
            return;
        }
        let next = instruction.next_ip();
        self.found.insert(address, Span { addresses: address..next, rule: state.rule() });
        state.execute(&instruction, &mut self.info);
        let target = instruction.near_branch_target();
        match instruction.flow_control() {
            FlowControl::Next if instruction.mnemonic() != Mnemonic::Hlt => {
                self.paths.push_back((next, state))
            }
            FlowControl::ConditionalBranch => self.paths.extend([(next, state), (target, state)]),
            FlowControl::UnconditionalBranch => self.paths.push_back((target, state)),
            FlowControl::Call | FlowControl::IndirectCall => {
                self.paths.push_front((target, State::ON_ENTRY));
                self.paths.push_back((next, state));
            }
            _ => {}
        }
        let is_jump = matches!(
            instruction.flow_control(),
            FlowControl::IndirectBranch | FlowControl::UnconditionalBranch
        );
        // A stub of a PLT goes on with a `push` when its function is not bound yet.
        let is_lazy_stub =
            instruction.is_ip_rel_memory_operand() && code.get(instruction.len()) == Some(&0x68);
        if is_jump
            && (state.from_fp.is_some() || is_lazy_stub)
            && !code_at(self.elf, next).starts_with(&PROLOGUE)
        {
            self.guesses.push((next, state));
        }
    }

    fn add_signal_trampoline(&mut self, address: u64) {
        // Callers are looked up one byte before their return address.
        let start = Some(address.saturating_sub(1)).filter(|&before| self.is_open(before)).unwrap_or(address);
        self.found
            .insert(start, Span { addresses: start..address + SIGRETURN.len() as u64, rule: Rule::SIGNAL });
    }

    /// Looks for functions that nothing names, as in a stripped file.
    fn search_gaps(&mut self) {
        for (start, code) in self.elf.code_segments() {
            let ends = self.known.as_slice().iter().map(|span| span.addresses.end);
            for gap in ends.chain([start]).filter(|&gap| gap >= start && gap - start < code.len() as u64) {
                let length = self.known.next_covered(gap).min(start + code.len() as u64) - gap;
                if length >= MIN_GAP_BYTES {
                    let bytes = &code[(gap - start) as usize..][..length as usize];
                    let hits = [&PROLOGUE[..], &SIGRETURN]
                        .into_iter()
                        .flat_map(|pattern| memchr::memmem::find_iter(bytes, pattern));
                    self.paths.extend(hits.map(|offset| (gap + offset as u64, State::ON_ENTRY)));
                }
            }
        }
    }
}
