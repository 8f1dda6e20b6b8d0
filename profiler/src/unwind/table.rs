//! Builds the unwind table of a file, in the layout that [`profiler_common::table`] reads.

use std::ops::Range;

use bytes::Bytes;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use object::Object;
use profiler_common::rule::Rule;
use profiler_common::table::{BLOCK_BITS, RULE_BITS, find_rule};

use super::sources;
use crate::binary::Elf;
use crate::cpu;
use crate::files::PrivateCache;

/// Count up when the same file would give another table.
const CACHE_KIND: &str = "unwind-4";
/// A file with less code is quicker to convert than to look up.
const MIN_CACHED_CODE_BYTES: u64 = 64 << 10;

/// Covers the file offsets of all executable segments. Code offsets count from the first of them.
pub struct Table {
    pub file_offsets: Range<u64>,
    /// The position of the index.
    pub index: u32,
    /// That position, and then the table's words.
    stored: Bytes,
}

struct Words(Vec<u32>);

impl AsRef<[u8]> for Words {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Table {
    /// `None` for a file without code of a CPU that prof knows. `debug` finds its debug file, should that be needed.
    pub fn of(elf: &Elf, debug: impl FnOnce() -> Option<Elf>) -> Option<Self> {
        let cpu = elf
            .object()
            .filter(Object::is_little_endian)
            .and_then(|object| cpu::of_file(object.architecture()))?;
        let segments =
            elf.code_segments().filter_map(|(start, code)| elf.offsets_of(start..start + code.len() as u64));
        let file_offsets = segments.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end))?;
        let code_bytes = u32::try_from(file_offsets.end - file_offsets.start).ok()?;

        let cache = (u64::from(code_bytes) >= MIN_CACHED_CODE_BYTES)
            .then(|| PrivateCache::open(CACHE_KIND))
            .flatten();
        let cached = cache.as_ref().and_then(|cache| cache.load(&elf.cache_key()?));
        let stored = cached.unwrap_or_else(|| {
            // With a debug file, the table depends on more than the key says.
            let mut asked_for_debug = false;
            let spans = sources::spans(elf, cpu, || {
                asked_for_debug = true;
                debug()
            });
            let rows = spans.as_slice().iter().filter_map(|span| {
                let Range { start, end } = elf.offsets_of(span.addresses.clone())?;
                Some(((start - file_offsets.start) as u32..(end - file_offsets.start) as u32, span.rule))
            });
            let words = Words(encode(rows, code_bytes));
            if let Some((cache, key)) = cache.zip(elf.cache_key()).filter(|_| !asked_for_debug) {
                cache.store(&key, &[words.as_ref()]);
            }
            Bytes::from_owner(words)
        });
        let index = *bytemuck::try_cast_slice::<u8, u32>(&stored).ok()?.first()?;
        Some(Self { file_offsets, index, stored })
    }

    pub fn words(&self) -> &[u32] {
        &bytemuck::cast_slice(&self.stored)[1..]
    }

    pub fn rule_at(&self, file_offset: u64) -> Rule {
        let code_offset =
            self.file_offsets.contains(&file_offset).then(|| (file_offset - self.file_offsets.start) as u32);
        code_offset.map_or(Rule::MISSING, |offset| find_rule(self.words(), self.index, offset))
    }
}

/// Lays out spans of code offsets, which must be in order, after the position of their index.
pub(super) fn encode(spans: impl Iterator<Item = (Range<u32>, Rule)>, code_bytes: u32) -> Vec<u32> {
    let mut rules = IndexSet::<Rule, RandomState>::from_iter([Rule::MISSING]);
    // For each block, how many rows come before it.
    let mut index = Vec::with_capacity((code_bytes >> BLOCK_BITS) as usize + 2);
    let mut rows = vec![0];
    let mut add_row = |offset: u32, rule: Rule| {
        let position =
            Some(2 * rules.insert_full(rule).0 as u32).filter(|&position| position < 1 << RULE_BITS);
        index.resize((offset >> BLOCK_BITS) as usize + 1, rows.len() as u32);
        rows.push(offset << RULE_BITS | position.unwrap_or(0));
    };
    let (mut end, mut last_rule) = (0, Rule::MISSING);
    for (offsets, rule) in spans {
        if offsets.start < end || offsets.is_empty() {
            continue;
        }
        if offsets.start > end && last_rule != Rule::MISSING {
            add_row(end, Rule::MISSING);
            last_rule = Rule::MISSING;
        }
        if rule != last_rule {
            add_row(offsets.start, rule);
        }
        (end, last_rule) = (offsets.end, rule);
    }
    add_row(end, Rule::MISSING);
    index.resize((code_bytes >> BLOCK_BITS) as usize + 2, rows.len() as u32);

    let first_row = (2 * rules.len() + index.len()) as u32;
    let mut words = vec![2 * rules.len() as u32];
    words.extend(rules.iter().flat_map(|rule| [rule.0 as u32, (rule.0 >> 32) as u32]));
    words.extend(index.iter().map(|row| first_row + row));
    words.extend(rows);
    words
}
