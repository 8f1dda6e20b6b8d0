//! The functions of JITs that a recording has named so far.
//!
//! Their addresses are used again for other code, so a site there is not known by its address. Each
//! function gets a slot of offsets, above all addresses of a process.

use std::sync::Arc;

use foldhash::fast::RandomState;
use hashbrown::HashMap;
use indexmap::IndexSet;

use super::names::{Detail, FIRST_SLOT, Naming, RawFrame, SLOT_BITS, distance_in_slot};
use crate::perfdata::code::{NamedCode, line_at};

#[derive(PartialEq, Eq, Hash)]
struct Compiled {
    entry: u64,
    name: Arc<[u8]>,
    lines: Box<[u8]>,
    /// The first slot with this name. Code that is compiled again, or moved, is still one function.
    first: usize,
}

#[derive(Default)]
pub struct Generated {
    slots: IndexSet<Compiled, RandomState>,
    first_slots: HashMap<Arc<[u8]>, usize>,
}

impl Generated {
    /// The offset that the start of `code` has, unless it has no name.
    pub(super) fn add(&mut self, code: &NamedCode, detail: Detail) -> Option<u64> {
        (!code.name.is_empty() && (code.end - code.entry) >> SLOT_BITS == 0).then_some(())?;
        let name: Arc<[u8]> = without_tier(code.name).filter(|_| !detail.mangled).unwrap_or(code.name.into());
        let first = *self.first_slots.entry(name.clone()).or_insert(self.slots.len());
        let lines = if detail.lines { code.lines.into() } else { Box::default() };
        let (slot, _) = self.slots.insert_full(Compiled { entry: code.entry, name, lines, first });
        Some(offset_of(slot) + (code.start - code.entry))
    }

    fn get(&self, offset: u64) -> Option<(&Compiled, u64)> {
        let slot = offset.checked_sub(FIRST_SLOT)? >> SLOT_BITS;
        Some((self.slots.get_index(usize::try_from(slot).ok()?)?, distance_in_slot(offset)?))
    }

    /// The address that an offset stands for. Any other offset stays as it is.
    pub fn address(&self, offset: u64) -> u64 {
        self.get(offset).map_or(offset, |(compiled, distance)| compiled.entry.wrapping_add(distance))
    }

    pub(super) fn frame(&self, offset: u64) -> Option<RawFrame<'_>> {
        let (compiled, distance) = self.get(offset)?;
        Some(RawFrame {
            naming: Naming::Symbol,
            symbol: (&*compiled.name).into(),
            start: offset_of(compiled.first),
            size: 0,
            line: line_at(&compiled.lines, distance).map(|line| (line.file.into(), line.number)),
        })
    }
}

fn offset_of(slot: usize) -> u64 {
    FIRST_SLOT + ((slot as u64) << SLOT_BITS)
}

/// V8 marks each name with the compiler that made the code, as in `JS:*main app.js:3:14`.
fn without_tier(name: &[u8]) -> Option<Arc<[u8]>> {
    const KINDS: [&[u8]; 6] =
        [b"JS:", b"Eval:", b"Script:", b"Function:", b"LazyCompile:", b"InterpretedFunction:"];
    let rest = KINDS.iter().find_map(|kind| name.strip_prefix(*kind))?;
    let rest = rest.split_first().filter(|(tier, _)| b"~^+*".contains(tier)).map_or(rest, |(_, rest)| rest);
    // Later versions add this for code that is specialized to one closure.
    let rest = rest.strip_prefix(b"'").unwrap_or(rest);
    let anonymous: &[u8] = if rest.starts_with(b" ") { b"(anonymous)" } else { b"" };
    Some([b"JS:", anonymous, rest].concat().into())
}

#[test]
fn the_tiers_of_a_function_have_one_name() {
    let shown =
        |name: &str| without_tier(name.as_bytes()).map(|name| String::from_utf8(name.to_vec()).unwrap());
    for name in
        ["JS:~f a.js:1:2", "JS:^f a.js:1:2", "LazyCompile:*f a.js:1:2", "InterpretedFunction:f a.js:1:2"]
    {
        assert_eq!(shown(name).unwrap(), "JS:f a.js:1:2");
    }
    assert_eq!(shown("JS:* a.js:1:1").unwrap(), "JS:(anonymous) a.js:1:1");
    assert_eq!(shown("RegExp:*a"), None);
}
