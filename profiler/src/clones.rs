//! What compilers append to the names of a function's variants and pieces.

/// What compilers append to the name of a function's variant.
const CLONES: [&str; 10] = [
    ".clone",
    ".constprop",
    ".isra",
    ".lto_priv",
    ".llvm",
    ".localalias",
    ".specialized",
    ".argprom",
    ".argelim",
    ".__uniq",
];

/// The same for a piece that the rest of the function jumps to or calls.
pub const PARTS: [&str; 2] = [".part", ".cold"];

pub fn find_suffix(symbol: &[u8], suffixes: &[&str]) -> Option<usize> {
    let is_whole = |rest: &[u8]| matches!(rest, [] | [b'.', b'0'..=b'9', ..]);
    memchr::memchr_iter(b'.', symbol).find(|&at| {
        suffixes.iter().any(|suffix| symbol[at..].strip_prefix(suffix.as_bytes()).is_some_and(is_whole))
    })
}

pub fn without_suffixes(symbol: &[u8]) -> &[u8] {
    let starts = [&CLONES[..], &PARTS].into_iter().filter_map(|suffixes| find_suffix(symbol, suffixes));
    &symbol[..starts.min().unwrap_or(symbol.len())]
}

/// Without its dot and number.
pub fn is_suffix(word: &str) -> bool {
    CLONES.iter().chain(&PARTS).any(|suffix| suffix[1..] == *word)
}
