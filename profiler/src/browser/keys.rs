//! Reads keys out of a terminal's bytes. crossterm's reader is not used: it spins once the terminal is gone.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Char(char),
    Up,
    Down,
    Left,
    Right,
    PageUp,
    PageDown,
    Home,
    End,
    Enter,
    Escape,
    Tab,
    BackTab,
    Backspace,
    F1,
    Redraw,
}

/// The first key, unless it is one without a use, and its length. `None` if more bytes must come.
pub fn decode(bytes: &[u8]) -> Option<(Option<Key>, usize)> {
    let key = match bytes {
        [] | [0x1b] => return None,
        [0x1b, b'[' | b'O', rest @ ..] => {
            let last = rest.iter().position(|byte| !(0x20..0x40).contains(byte))?;
            return Some((of_sequence(&rest[..last], rest[last]), last + 3));
        }
        [0x1b, ..] => Key::Escape,
        [b'\r' | b'\n', ..] => Key::Enter,
        [b'\t', ..] => Key::Tab,
        [0x7f | 0x08, ..] => Key::Backspace,
        [0x0c, ..] => Key::Redraw,
        _ => {
            let chunk = bytes.utf8_chunks().next()?;
            return match chunk.valid().chars().next() {
                Some(first) => Some(((!first.is_control()).then_some(Key::Char(first)), first.len_utf8())),
                None => (chunk.invalid().len() < bytes.len()).then_some((None, chunk.invalid().len())),
            };
        }
    };
    Some((Some(key), 1))
}

fn of_sequence(parameters: &[u8], last: u8) -> Option<Key> {
    Some(match (last, parameters) {
        (b'A', _) => Key::Up,
        (b'B', _) => Key::Down,
        (b'C', _) => Key::Right,
        (b'D', _) => Key::Left,
        (b'Z', _) => Key::BackTab,
        (b'H', _) | (b'~', b"1" | b"7") => Key::Home,
        (b'F', _) | (b'~', b"4" | b"8") => Key::End,
        (b'P', _) | (b'~', b"11") => Key::F1,
        (b'~', b"5") => Key::PageUp,
        (b'~', b"6") => Key::PageDown,
        _ => return None,
    })
}

#[test]
fn a_key_in_pieces_waits_for_its_end() {
    for (bytes, key) in [("\x1b[6~", Key::PageDown), ("\x1bOA", Key::Up), ("日", Key::Char('日'))] {
        let bytes = bytes.as_bytes();
        assert!((0..bytes.len()).all(|length| decode(&bytes[..length]).is_none()));
        assert_eq!(decode(&[bytes, b"q"].concat()), Some((Some(key), bytes.len())));
    }
    assert_eq!(decode(b"\x1b[200~q"), Some((None, 6)));
    assert_eq!(decode(b"\xffq"), Some((None, 1)));
}
