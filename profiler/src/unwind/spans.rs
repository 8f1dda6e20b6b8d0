//! Collects the rule for each range of a file's code, from the best source that has one.

use std::ops::Range;

use gimli::DebugFrame;
use profiler_common::rule::{Rule, Slot, register};

use super::{cfi, code, v8};
use crate::binary::go::GoTable;
use crate::binary::{Elf, frame_info};

#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    /// ELF addresses.
    pub addresses: Range<u64>,
    pub rule: Rule,
}

/// In order of address, without overlaps.
#[derive(Default)]
pub struct Spans(Vec<Span>);

impl Spans {
    /// `debug` is asked only for a file with no `.eh_frame` to speak of.
    pub fn of(elf: &Elf, debug: impl FnOnce() -> Option<Elf>) -> Self {
        let mut spans = Self::default();
        let Some(object) = elf.object() else { return spans };
        if let Some(go) = GoTable::of(elf) {
            spans.fill_gaps(go_spans(&go));
        }
        if let Some((section, bases)) = frame_info::eh_frame(&object) {
            spans.fill_gaps(cfi::spans(&section, &bases));
        }
        let code_bytes: u64 = elf.code_segments().map(|(_, code)| code.len() as u64).sum();
        let covered: u64 = spans.0.iter().map(|span| span.addresses.end - span.addresses.start).sum();
        let in_debug_file = || (covered < code_bytes / 2).then(debug)??.section(".debug_frame");
        if let Some(bytes) = elf.section(".debug_frame").or_else(in_debug_file) {
            let section = DebugFrame::new(&bytes, frame_info::endian_of(&object));
            spans.fill_gaps(cfi::spans(&section, &gimli::BaseAddresses::default()));
        }
        let mut from_code = code::spans(elf, &object, &spans);
        if let Some(builtins) = v8::builtins(elf, &spans) {
            v8::mend(builtins, &mut from_code);
        }
        spans.fill_gaps(from_code);
        spans
    }

    /// Adds those spans that overlap no other.
    pub fn fill_gaps(&mut self, mut more: Vec<Span>) {
        more.retain(|span| {
            !span.addresses.is_empty() && self.next_covered(span.addresses.start) >= span.addresses.end
        });
        if self.0.is_empty() {
            self.0 = more;
        } else {
            self.0.append(&mut more);
        }
        self.0.sort_by_key(|span| span.addresses.start);
        self.0.dedup_by(|next, kept| next.addresses.start < kept.addresses.end);
    }

    /// The first address from `address` on that has a rule.
    pub fn next_covered(&self, address: u64) -> u64 {
        let index = self.0.partition_point(|span| span.addresses.end <= address);
        self.0.get(index).map_or(u64::MAX, |span| span.addresses.start.max(address))
    }

    pub fn as_slice(&self) -> &[Span] {
        &self.0
    }
}

fn go_spans(go: &GoTable) -> Vec<Span> {
    let mut spans = Vec::new();
    for function in go.functions() {
        let addresses = function.addresses.clone();
        // Go calls its signal handler a top frame too, though the interrupted code lies below it.
        if function.is_top_frame && !function.name.starts_with(b"runtime.sigtramp") {
            spans.push(Span { addresses, rule: Rule::ROOT });
        } else if function.is_top_frame || function.switches_stack {
            spans.push(Span { addresses, rule: Rule::MISSING });
        } else {
            spans.extend(go.frame_sizes(&function).map(|(addresses, size)| {
                Span {
                    addresses,
                    rule: Rule::from_register(register::SP, size.saturating_add(8))
                        .with_slots(Slot::LOST, Slot::LOST),
                }
            }));
        }
    }
    spans
}
