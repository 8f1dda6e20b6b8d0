//! Ranges of a file's code, each with its rule.

use std::ops::Range;

use profiler_common::rule::Rule;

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
