//! Reads the description of a code object that a walk gave.

use profiler_common::python::{self, MAX_PART_BYTES};

use super::lines::Lines;

pub struct Code {
    pub key: u64,
    pub name: String,
    pub file: String,
    pub lines: Lines,
}

impl Code {
    pub fn parse(record: &[u8]) -> Option<Self> {
        let (head, mut rest) = record.split_at_checked(size_of::<python::Code>())?;
        let python::Code { key, first_line, lengths, widths, .. } = bytemuck::pod_read_unaligned(head);
        let [name, file, table] = lengths.map(|length| rest.split_off(..usize::from(length)));
        let (mut name, file) =
            (text(name?, widths[0], MAX_PART_BYTES[0])?, text(file?, widths[1], MAX_PART_BYTES[1])?);
        // Each file's top level has this name, and they would all be one box in a flame graph.
        if name == "<module>" {
            let parts = if file.ends_with("/__init__.py") || file.ends_with("/__main__.py") { 2 } else { 1 };
            let start = file.rmatch_indices('/').nth(parts - 1).map_or(0, |(slash, _)| slash + 1);
            name = format!("<module {}>", file[start..].trim_matches(['<', '>']));
        }
        Some(Self { key, name, file, lines: Lines::decode(first_line, table?) })
    }
}

/// Python keeps each character of a string in one, two or four bytes.
fn text(bytes: &[u8], width: u8, limit: usize) -> Option<String> {
    let characters = bytes.chunks_exact(matches!(width, 1 | 2 | 4).then_some(width.into())?).map(|unit| {
        let number = unit.iter().rev().fold(0, |number, &byte| number << 8 | u32::from(byte));
        char::from_u32(number).filter(|&character| character != '\0').unwrap_or(char::REPLACEMENT_CHARACTER)
    });
    Some(characters.chain((bytes.len() == limit).then_some('…')).collect())
}
