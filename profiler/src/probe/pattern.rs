//! Matches the name that the user typed against those of functions.

use wildmatch::WildMatch;

use crate::clones::without_suffixes;
use crate::symbols::demangle;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fit {
    /// `handle` for `shop::handle`. It counts only if no name fits better.
    End,
    Whole,
}

pub struct Pattern<'a> {
    text: &'a str,
    glob: Option<WildMatch>,
    /// A word that the symbol and the short name of any function that fits must hold.
    word: &'a str,
}

impl<'a> Pattern<'a> {
    pub fn new(text: &'a str) -> Self {
        let is_glob = text.contains(['*', '?']) && !text.contains("operator*") && !text.contains("(*");
        let plain = without_generics(text);
        let last = plain.rsplit("::").next().unwrap_or_default();
        let word = if is_glob || last.starts_with("operator") {
            ""
        } else {
            last.trim_start_matches('~').split('<').next().unwrap_or_default()
        };
        let word = text.rfind(word).map_or("", |start| &text[start..][..word.len()]);
        Self { text, glob: is_glob.then(|| WildMatch::new(text)), word }
    }

    pub fn is_glob(&self) -> bool {
        self.glob.is_some()
    }

    pub(super) fn may_fit(&self, name: &[u8]) -> bool {
        memchr::memmem::find(name, self.word.as_bytes()).is_some()
    }

    pub(super) fn fit(&self, name: &str) -> Option<Fit> {
        let is_same = |name: &str| self.glob.as_ref().map_or(name == self.text, |glob| glob.matches(name));
        if is_same(name) {
            return Some(Fit::Whole);
        }
        let spellings = [name.replace("(anonymous namespace)::", ""), without_generics(name)];
        if spellings.iter().any(|name| is_same(name)) {
            return Some(Fit::Whole);
        }
        let is_end = |name: &String| {
            name.match_indices("::").any(|(at, _)| !name[..at].contains('<') && is_same(&name[at + 2..]))
        };
        spellings.iter().any(is_end).then_some(Fit::End)
    }

    /// With the function's name.
    pub(super) fn fit_symbol(&self, symbol: &[u8]) -> Option<(Fit, String)> {
        self.may_fit(symbol).then_some(())?;
        let name = String::from(demangle(without_suffixes(symbol)));
        if symbol == self.text.as_bytes() || without_suffixes(symbol) == self.text.as_bytes() {
            return Some((Fit::Whole, name));
        }
        Some((self.fit(&name)?, name))
    }

    pub fn fits_symbol(&self, symbol: &[u8]) -> bool {
        self.text == "*" || self.fit_symbol(symbol).is_some()
    }
}

/// `Cart::add` for `Cart<int>::add[abi:cxx11]`, and for Rust's `<Cart<T> as Add>::add`.
pub fn without_generics(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "").replace("[abi:cxx11]", "");
    let (name, operator) = name.find("operator").map_or((&name[..], ""), |at| name.split_at(at));
    let (mut plain, mut depth, mut skips) = (String::new(), -i32::from(name.starts_with('<')), false);
    for (at, character) in name.char_indices() {
        skips |= depth == 0 && name[at..].starts_with(" as ");
        match character {
            '<' => depth += 1,
            '>' if name[..at].ends_with('-') => {}
            '>' if depth == 0 => skips = false,
            '>' => depth -= 1,
            _ if depth == 0 && !skips => plain.push(character),
            _ => {}
        }
    }
    plain.replace("::::", "::").trim_end_matches(if operator.is_empty() { "::" } else { "\0" }).to_owned()
        + operator
}
