//! V8's builtins lie in the file of the program, without call frame information. Many move their return
//! address about, which misleads a reading of their instructions, but their frames are all of the usual kind.

use std::ops::Range;

use profiler_common::rule::{Rule, kind};

use super::spans::{Span, Spans};
use crate::binary::Elf;

/// They take about six times as much.
const MIN_BYTES: u64 = 256 << 10;

/// Where the builtins are, with or without symbols: in the longest stretch of code that has no rules.
pub fn builtins(elf: &Elf, known: &Spans) -> Option<Range<u64>> {
    let gaps = known.as_slice().windows(2).map(|pair| pair[0].addresses.end..pair[1].addresses.start);
    let in_code =
        gaps.filter(|gap| gap.end - gap.start >= MIN_BYTES && elf.offsets_of(gap.clone()).is_some());
    let longest = in_code.max_by_key(|gap| gap.end - gap.start)?;
    memchr::memmem::find(&elf.section(".dynstr")?, b"_ZN2v87Isolate").map(|_| longest)
}

/// Goes by the frame pointer wherever `traced`, which is in order, has no rule or an unlikely one.
pub fn mend(builtins: Range<u64>, traced: &mut Vec<Span>) {
    let is_likely =
        |rule: Rule| rule.kind() == kind::FROM_SP || (rule.kind() == kind::FROM_FP && rule.offset() == 16);
    traced.retain(|span| !builtins.contains(&span.addresses.start) || is_likely(span.rule));
    let (mut from, mut rest) = (builtins.start, Vec::new());
    let inside =
        traced.iter().map(|span| span.addresses.clone()).filter(|kept| builtins.contains(&kept.start));
    for kept in inside.chain(std::iter::once(builtins.end..builtins.end)) {
        rest.extend((from < kept.start).then_some(Span { addresses: from..kept.start, rule: Rule::TRY_FP }));
        from = from.max(kept.end);
    }
    traced.append(&mut rest);
}
