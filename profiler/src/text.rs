//! Turns other people's bytes, and our own numbers, into text for a terminal.

use std::borrow::Cow;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The bytes as one line of text that cannot steer a terminal. What is not such text is escaped.
pub fn printable(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes)
        && !text.contains(is_unsafe)
    {
        return Cow::Borrowed(text);
    }
    let mut text = String::with_capacity(bytes.len());
    let escape = |text: &mut String, bytes: &[u8]| {
        bytes.iter().for_each(|byte| write!(text, "\\x{byte:02x}").expect("a String takes any text"));
    };
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_unsafe(character) {
                escape(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(character);
            }
        }
        escape(&mut text, chunk.invalid());
    }
    Cow::Owned(text)
}

/// JSON on one line, which cannot steer a terminal either.
pub fn json_text(value: &serde_json::Value) -> String {
    let text = value.to_string();
    if !text.contains(is_unsafe) {
        return text;
    }
    text.chars()
        .map(
            |character| {
                if is_unsafe(character) {
                    format!("\\u{:04x}", u32::from(character))
                } else {
                    character.into()
                }
            },
        )
        .collect()
}

pub fn printable_path(path: &Path) -> Cow<'_, str> {
    printable(path.as_os_str().as_bytes())
}

/// Controls, line separators, the marks that reorder text, and what XML forbids.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Nanoseconds since 1970, in the local time zone.
pub fn time_of_day(nanoseconds: u64) -> String {
    let time = jiff::Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or(jiff::Timestamp::MAX);
    time.to_zoned(jiff::tz::TimeZone::system()).strftime("%F %T").to_string()
}

/// The bytes before the first NUL.
pub fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// What follows the last slash.
pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `1 sample`, `2 samples`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A share to one decimal, which reads 0% or 100% only when it is.
pub fn share(part: u64, whole: u64) -> String {
    let percent = 100.0 * part as f64 / whole.max(1) as f64;
    match part {
        0 => "0%".to_owned(),
        _ if part >= whole => "100%".to_owned(),
        _ if percent < 0.1 => "<0.1%".to_owned(),
        _ => format!("{:.1}%", percent.min(99.9)),
    }
}

/// As C writes one: `-12`, `0x1f` or `0644`.
pub fn parse_integer(text: &str) -> Option<u64> {
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
    let number = match digits.strip_prefix("0x").or(digits.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    number.ok().map(|number| if text.starts_with('-') { number.wrapping_neg() } else { number })
}

/// Splits where `is_separator` says, except inside brackets as in `map<int, int>::find`.
pub fn split_outside_brackets(text: &str, is_separator: impl Fn(char) -> bool) -> impl Iterator<Item = &str> {
    let (mut depth, mut previous) = (0u32, ' ');
    let closes = |opening: usize| text[opening..].contains(['>', ')', ']']);
    let mut position = 0;
    text.split(move |character: char| {
        match character {
            '<' | '(' | '[' if closes(position) => depth += 1,
            '>' | ')' | ']' if previous != '-' => depth = depth.saturating_sub(1),
            _ => {}
        }
        (previous, position) = (character, position + character.len_utf8());
        depth == 0 && is_separator(character)
    })
}

/// The few candidates that are most like `typed`, for a message.
pub fn nearest_few<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let distance = |candidate: &str| {
        let extra = candidate.len().abs_diff(typed.len());
        match candidate.contains(typed) {
            true => Some(1 + extra / 8),
            false if extra > typed.len() / 2 + 1 => None,
            false => Some(strsim::damerau_levenshtein(typed, candidate))
                .filter(|&distance| distance <= typed.len() / 2 + 1),
        }
    };
    let mut near: Vec<_> =
        candidates.into_iter().filter_map(|candidate| Some((distance(candidate)?, candidate))).collect();
    near.sort_unstable();
    near.dedup();
    near.into_iter().take(5).map(|(_, candidate)| candidate).collect()
}

/// The first of `name`, `name_1`, ... that is not taken.
pub fn free_name(name: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let numbered = (1..).map(|number| format!("{name}_{number}"));
    std::iter::once(name.to_owned())
        .chain(numbered)
        .find(|name| !is_taken(name))
        .expect("some number is free")
}

/// The candidate that `typed` may be a misspelling of.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    candidates
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(typed, candidate), candidate))
        .filter(|&(distance, _)| distance <= typed.len() / 3 + 1)
        .min()
        .map(|(_, candidate)| candidate)
}

pub fn seconds(nanoseconds: u64) -> String {
    format!("{}.{:06}", nanoseconds / 1_000_000_000, nanoseconds % 1_000_000_000 / 1000)
}

/// With `_` for all but letters and digits.
pub fn identifier(text: &str) -> String {
    text.replace(|character: char| !character.is_ascii_alphanumeric(), "_")
}

#[inline]
pub fn put_padded(out: &mut Vec<u8>, text: &str, width: usize, padding: u8) {
    out.resize(out.len() + width.saturating_sub(text.len()), padding);
    out.extend_from_slice(text.as_bytes());
}

#[inline]
pub fn put_number(out: &mut Vec<u8>, number: impl itoa::Integer, width: usize, padding: u8) {
    put_padded(out, itoa::Buffer::new().format(number), width, padding);
}

pub fn put_hex(out: &mut Vec<u8>, number: u64) {
    put_hex_digits(out, number, 16);
}

#[inline]
pub fn put_hex_digits(out: &mut Vec<u8>, number: u64, width: usize) {
    let digits = (number | 1).ilog2() as usize / 4 + 1;
    out.resize(out.len() + width.saturating_sub(digits), b' ');
    out.extend((0..digits).rev().map(|digit| b"0123456789abcdef"[(number >> (4 * digit)) as usize & 15]));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_and_the_rest_is_escaped() {
        assert_eq!(printable("a;b é 日本".as_bytes()), "a;b é 日本");
        assert_eq!(printable(b"\x1b[2J\n\xc3"), r"\x1b[2J\x0a\xc3");
        assert_eq!(printable("a\u{9b}\u{202e}".as_bytes()), r"a\xc2\x9b\xe2\x80\xae");
    }

    #[test]
    fn shares_never_round_to_all_or_nothing() {
        assert_eq!(
            [0, 1, 50_000, 99_999, 100_000].map(|n| share(n, 100_000)),
            ["0%", "<0.1%", "50.0%", "99.9%", "100%"]
        );
    }
}
