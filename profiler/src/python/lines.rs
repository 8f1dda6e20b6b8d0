//! Decodes `co_linetable`, which has had one format since 3.11.

/// The ends of runs of instructions, each with its line. Zero is no line.
pub struct Lines(Box<[(u32, u32)]>);

impl Lines {
    /// A table that is cut short gives the lines up to there.
    pub fn decode(first_line: u32, table: &[u8]) -> Self {
        let (mut runs, mut end, mut line) = (Vec::<(u32, u32)>::new(), 0u32, first_line);
        // Only the first byte of an entry has its high bit set.
        for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
            let form = entry[0] >> 3 & 15;
            let step = match form {
                10..=12 => Some(i32::from(form) - 10),
                13 | 14 => signed_number(&entry[1..]),
                _ => Some(0),
            };
            let Some(step) = step else { break };
            (end, line) = (end + u32::from(entry[0] & 7) + 1, line.wrapping_add_signed(step));
            let shown = if form == 15 { 0 } else { line };
            runs.pop_if(|(_, before)| *before == shown);
            runs.push((end, shown));
        }
        Self(runs.into())
    }

    pub fn at(&self, instruction: u32) -> u32 {
        self.0.get(self.0.partition_point(|&(end, _)| end <= instruction)).map_or(0, |&(_, line)| line)
    }
}

/// Six bits a byte, lowest first, and the sign in the very lowest.
fn signed_number(bytes: &[u8]) -> Option<i32> {
    let last = bytes.iter().position(|byte| byte & 64 == 0)?;
    let number = bytes[..=last].iter().rev().fold(0u32, |number, byte| number << 6 | u32::from(byte & 63));
    let size = (number >> 1).cast_signed();
    Some(if number & 1 == 0 { size } else { -size })
}

#[test]
fn lines_equal_those_of_python() {
    const SHOW: &str = "
import argparse, json, types
def show(code):
    lines = [line or 0 for start, end, line in code.co_lines() for _ in range(start, end, 2)]
    print(json.dumps([code.co_firstlineno, list(code.co_linetable), lines]))
    [show(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)]
show(compile(open(argparse.__file__).read(), '', 'exec'))";
    let shown = std::process::Command::new("/usr/bin/python3").args(["-c", SHOW]).output().unwrap().stdout;
    let codes: Vec<(u32, Vec<u8>, Vec<u32>)> =
        serde_json::Deserializer::from_slice(&shown).into_iter().map(Result::unwrap).collect();
    assert!(codes.len() > 100);
    for (first_line, table, expected) in codes {
        let lines = Lines::decode(first_line, &table);
        assert_eq!((0..expected.len() as u32).map(|at| lines.at(at)).collect::<Vec<_>>(), expected);
    }
}
