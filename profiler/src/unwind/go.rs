//! Rules for Go. Its table has the size of each frame, except in the few functions that switch stacks.

use std::collections::BTreeMap;
use std::ops::Range;

use profiler_common::rule::{Rule, Slot, kind};

use super::code::code_at;
use super::spans::Span;
use crate::binary::Elf;
use crate::binary::go::{GoFunction, GoTable};
use crate::cpu::{Cpu, Flow, Frames, State, frames_of};

struct Converter<'a> {
    elf: &'a Elf,
    go: &'a GoTable,
    cpu: Cpu,
    frames: Box<dyn Frames>,
    /// Where a thread points to its goroutine.
    current_goroutine: Option<i16>,
}

/// An instruction of a function that switches stacks.
struct Traced {
    end: u64,
    before: State,
    flow: Flow,
    /// Whether it gives the stack pointer a value from elsewhere.
    switches: bool,
}

pub fn spans(elf: &Elf, go: &GoTable, cpu: Cpu) -> Vec<Span> {
    let mut converter = Converter { elf, go, cpu, frames: frames_of(cpu), current_goroutine: None };
    // The wrappers between calling conventions have the same names.
    converter.current_goroutine = go
        .functions()
        .find(|function| function.switches_stack && function.name == b"runtime.systemstack")
        .and_then(|function| converter.frames.go_current_goroutine(converter.code(&function)));
    let mut spans = Vec::new();
    for function in go.functions() {
        if converter.code(&function).len() as u64
            == function.addresses.end.wrapping_sub(function.addresses.start)
        {
            converter.add(&function, &mut spans);
        }
    }
    spans
}

impl<'a> Converter<'a> {
    fn code(&self, function: &GoFunction) -> &'a [u8] {
        let (code, Range { start, end }) = (code_at(self.elf, function.addresses.start), &function.addresses);
        &code[..code.len().min(end.saturating_sub(*start) as usize)]
    }

    fn add(&mut self, function: &GoFunction, spans: &mut Vec<Span>) {
        let (name, addresses) = (function.name, function.addresses.clone());
        let trampolines =
            if name.starts_with(b"runtime.sigreturn") { self.frames.trampolines() } else { &[] };
        if let Some(trampoline) = trampolines.iter().find(|known| self.code(function).starts_with(known.code))
        {
            // Callers are looked up one byte before their return address.
            let start = addresses.start.saturating_sub(1);
            spans.last_mut().into_iter().for_each(|last| last.addresses.end = last.addresses.end.min(start));
            spans.push(Span { addresses: start..addresses.end, rule: trampoline.rule() });
        // Go calls its signal handler a top frame too, though the interrupted code lies below it.
        } else if function.is_top_frame && !name.starts_with(b"runtime.sigtramp") {
            spans.push(Span { addresses, rule: Rule::ROOT });
        // C calls Go through the last, whose frame is laid out for C.
        } else if function.switches_stack || name == b"crosscall2" {
            self.add_traced(function, spans);
        } else {
            let is_injected = [&b"runtime.asyncPreempt"[..], b"runtime.sigpanic"].contains(&name);
            let rule = |size| {
                if is_injected { self.special(kind::GO_INJECTED, size, Some(0)) } else { self.plain(size) }
            };
            spans.extend(
                self.go.frame_sizes(function).map(|(addresses, size)| Span { addresses, rule: rule(size) }),
            );
        }
    }

    /// A function with a frame keeps the frame pointer next to its return address.
    fn slots(&self, size: i32) -> [Slot; 2] {
        [
            if self.cpu == Cpu::I386 {
                Slot::LOST
            } else if size == 0 {
                Slot::UNCHANGED
            } else {
                Slot(-2)
            },
            Slot::LOST,
        ]
    }

    fn plain(&self, size: i32) -> Rule {
        let (offset, above) = self.cpu.go_frame(size.into());
        match self.cpu.link_register() {
            Some(link) if size == 0 => Rule::new(kind::RETURN_IN_REGISTER, link, 0),
            _ => Rule::from_register(self.cpu, self.cpu.sp(), offset, above, self.slots(size)),
        }
    }

    fn special(&self, kind: u8, size: i32, offset: Option<i16>) -> Rule {
        let [fp, bx] = self.slots(size);
        match (i16::try_from(size), offset) {
            (Ok(size @ 0..), Some(offset)) => {
                Rule::with_halves(kind, self.cpu.link_register().unwrap_or(0), size, offset)
                    .with_slots(fp, bx)
            }
            _ => Rule::MISSING,
        }
    }

    fn add_traced(&mut self, function: &GoFunction, spans: &mut Vec<Span>) {
        let (code, traced) = (self.code(function), self.trace(function));
        let sizes: Vec<_> = self.go.frame_sizes(function).collect();
        let mut end = function.addresses.start;
        for (&address, instruction) in &traced {
            let size = sizes.iter().find(|(range, _)| range.contains(&address)).map_or(0, |&(_, size)| size);
            let rest = traced.range(address..).map(|(_, later)| later);
            let is_back = rest
                .take_while(|later| !later.switches)
                .find(|later| later.flow != Flow::Next)
                .is_some_and(|last| last.flow == Flow::Return);
            let resumed = || self.special(kind::GO_SYSTEM_STACK, size, self.current_goroutine);
            let rule = match function.name {
                _ if instruction.before.stack_depth().is_some() => instruction.before.rule(),
                // These leave the goroutine for good.
                b"runtime.mcall" | b"gogo" | b"runtime.gogo" => Rule::ROOT,
                b"runtime.morestack" => match (self.frames.go_saved_link(code), self.current_goroutine) {
                    (Some(link), Some(offset)) => Rule::with_halves(kind::GO_MORE_STACK, 0, link, offset),
                    _ => Rule::MISSING,
                },
                b"runtime.asmcgocall"
                    if matches!(instruction.flow, Flow::Call(_)) && !self.calls_helper(instruction) =>
                {
                    self.special(kind::GO_C_CALL, size, self.frames.go_noted_goroutine(code))
                }
                _ if instruction.before.has_frame_pointer() => instruction.before.rule(),
                _ if is_back => self.plain(size),
                b"runtime.systemstack" | b"runtime.asmcgocall" => resumed(),
                _ => Rule::MISSING,
            };
            // No other source may fill the gaps: Go's DWARF takes no notice of the switch.
            spans.push(Span { addresses: end..address, rule: Rule::MISSING });
            spans.push(Span { addresses: address..instruction.end, rule });
            end = instruction.end;
        }
        spans.push(Span { addresses: end..function.addresses.end, rule: Rule::MISSING });
    }

    /// Whether a call is of the function that notes the goroutine for C, which is not the call of C.
    fn calls_helper(&self, call: &Traced) -> bool {
        call.flow
            .target()
            .and_then(|target| self.go.find(target))
            .is_some_and(|callee| callee.name == b"runtime.save_g")
    }

    fn trace(&mut self, function: &GoFunction) -> BTreeMap<u64, Traced> {
        let (code, start, mut traced) = (self.code(function), function.addresses.start, BTreeMap::new());
        let mut paths = vec![(start, State::on_entry(self.cpu))];
        while let Some((address, before)) = paths.pop() {
            let rest =
                code.get(address.wrapping_sub(start) as usize..).filter(|_| !traced.contains_key(&address));
            let (mut after, mut alone) = (before, State::on_entry(self.cpu));
            let Some(executed) = rest.and_then(|rest| {
                self.frames.execute(&mut alone, rest, address)?;
                self.frames.execute(&mut after, rest, address)
            }) else {
                continue;
            };
            let (end, flow) = (address + executed.bytes, executed.flow);
            traced.insert(address, Traced { end, before, flow, switches: alone.stack_depth().is_none() });
            // A call that reports an error does not return, so jumps are followed first.
            if matches!(flow, Flow::Next | Flow::Branch(_) | Flow::Call(_)) {
                paths.insert(if matches!(flow, Flow::Call(_)) { 0 } else { paths.len() }, (end, after));
            }
            if let Flow::Jump(target) | Flow::Branch(target) = flow {
                paths.push((target, after));
            }
        }
        traced
    }
}
