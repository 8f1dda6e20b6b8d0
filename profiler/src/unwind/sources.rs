//! Collects the rule for each range of a file's code, from the best source that has one.

use profiler_common::cpu::Cpu;
use profiler_common::rule::kind;

use super::spans::{Span, Spans};
use super::{cfi, code, go, v8};
use crate::binary::go::GoTable;
use crate::binary::{Elf, frame_info};

/// `debug` is asked only for a file with no `.eh_frame` to speak of.
pub fn spans(elf: &Elf, cpu: Cpu, debug: impl FnOnce() -> Option<Elf>) -> Spans {
    let mut spans = Spans::default();
    let Some(object) = elf.object() else { return spans };
    if let Some(table) = GoTable::of(elf) {
        spans.fill_gaps(go::spans(elf, &table, cpu));
    }
    if let Some((section, bases)) = frame_info::eh_frame(&object) {
        spans.fill_gaps(cfi::spans(&section, &bases, cpu));
    }
    let code_bytes: u64 = elf.code_segments().map(|(_, code)| code.len() as u64).sum();
    let covered: u64 = spans.as_slice().iter().map(|span| span.addresses.end - span.addresses.start).sum();
    let in_debug_file = || (covered < code_bytes / 2).then(debug)??.section(".debug_frame");
    if let Some(bytes) = elf.section(".debug_frame").or_else(in_debug_file) {
        let section = frame_info::debug_frame(&object, &bytes);
        spans.fill_gaps(cfi::spans(&section, &gimli::BaseAddresses::default(), cpu));
    }
    let mut from_code = code::spans(elf, &object, cpu, &spans);
    if let Some(builtins) = v8::builtins(elf, &spans) {
        v8::mend(builtins, cpu, &mut from_code);
    }
    spans.fill_gaps(from_code);
    // In the system call with which a trampoline ends, a thread is just past it.
    let trampolines = spans.as_slice().iter().filter(|span| span.rule.kind() == kind::SIGNAL);
    let past = |span: &Span| Span {
        addresses: span.addresses.end..span.addresses.end.saturating_add(1),
        rule: span.rule,
    };
    let ends: Vec<_> = trampolines.map(past).collect();
    if !ends.is_empty() {
        spans.fill_gaps(ends);
    }
    spans
}
