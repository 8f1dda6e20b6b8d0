//! A table of symbols by address, for ELF files and kallsyms alike. Names are read only when asked for.

use bytemuck::{Pod, Zeroable};
use bytes::Bytes;

use crate::perfdata::extension::NamedRange;
use crate::text::until_nul;

/// How many earlier symbols a look-up tries, to get past those nested in a function.
pub const NESTING: usize = 64;

/// The values of [`Symbol::binding`], from the most to the least preferred among aliases.
pub mod binding {
    pub const GLOBAL: u8 = 0;
    pub const WEAK: u8 = 1;
    pub const LOCAL: u8 = 2;
    /// Marks where a section starts, and names code only if nothing else does.
    pub const MARKER: u8 = 3;
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Symbol {
    pub start: u64,
    /// For a symbol without a size, the furthest that it may reach.
    pub end: u64,
    /// The offset of its name in a string table.
    pub name: u32,
    pub strings: u16,
    pub binding: u8,
    /// Zero or one. A symbol without a size ends at the next one.
    pub has_size: u8,
}

#[derive(Default)]
pub struct SymbolTable {
    /// In order of address.
    pub(super) symbols: Vec<Symbol>,
    pub(super) strings: Vec<Bytes>,
}

impl SymbolTable {
    pub fn new(mut symbols: Vec<Symbol>, strings: Vec<Bytes>) -> Self {
        symbols.sort_unstable_by_key(|symbol| symbol.start);
        let mut sized_end = 0;
        let mut groups = symbols.chunk_by_mut(|a, b| a.start == b.start).peekable();
        while let Some(aliases) = groups.next() {
            let start = aliases[0].start;
            let own_end = aliases.iter().filter(|symbol| symbol.has_size != 0).map(|symbol| symbol.end).max();
            let next = groups.peek().map_or(u64::MAX, |next| next[0].start);
            // A label gives way to a function at its address, and ends with a function around it.
            let limit = if own_end.is_some() {
                start
            } else if sized_end > start {
                next.min(sized_end)
            } else {
                next
            };
            aliases
                .iter_mut()
                .filter(|symbol| symbol.has_size == 0)
                .for_each(|symbol| symbol.end = symbol.end.min(limit));
            sized_end = sized_end.max(own_end.unwrap_or(0));
        }
        Self { symbols, strings }
    }

    /// The innermost symbol at `address`. Of aliases, the one that a programmer would have written.
    pub fn find(&self, address: u64) -> Option<&Symbol> {
        let before = &self.symbols[..self.symbols.partition_point(|symbol| symbol.start <= address)];
        let last = before.iter().rev().take(NESTING).position(|symbol| address < symbol.end)?;
        let nearer = before[..before.len() - last].iter().rev();
        let start = before[before.len() - last - 1].start;
        let rank = |symbol: &Symbol| {
            let name = self.name(symbol);
            let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
            (symbol.binding.saturating_sub(binding::WEAK), underscores, name.len(), symbol.binding, name)
        };
        nearer
            .take_while(|symbol| symbol.start == start)
            .filter(|symbol| address < symbol.end)
            .min_by(|a, b| rank(a).cmp(&rank(b)))
    }

    pub fn by_name(&self, name: &[u8]) -> impl Iterator<Item = &Symbol> {
        self.symbols.iter().filter(move |symbol| self.name(symbol) == name)
    }

    /// The whole string, which after an `@` has the symbol's version, or in kallsyms its module.
    pub fn versioned_name(&self, symbol: &Symbol) -> &[u8] {
        let strings = self.strings.get(usize::from(symbol.strings));
        until_nul(strings.and_then(|strings| strings.get(symbol.name as usize..)).unwrap_or_default())
    }

    pub fn name(&self, symbol: &Symbol) -> &[u8] {
        let name = self.versioned_name(symbol);
        &name[..memchr::memchr(b'@', name).unwrap_or(name.len())]
    }

    pub fn range(&self, symbol: &Symbol) -> NamedRange<'_> {
        NamedRange { start: symbol.start, size: symbol.end - symbol.start, name: self.name(symbol).into() }
    }
}
