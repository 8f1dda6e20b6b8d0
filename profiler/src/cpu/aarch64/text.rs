//! arm64 code as text.

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::InstDecoder;

use super::decode::{BYTES, Word, operands, words};
use crate::cpu::Text;

const MNEMONIC_WIDTH: usize = 6;

pub fn disassemble(code: &[u8], address: u64) -> Vec<Text> {
    let describe = |((address, word), operand): ((u64, Word), Option<u64>)| {
        let decoded = InstDecoder::default().decode(&mut U8Reader::new(&word.0.to_le_bytes()));
        let whole = decoded.map_or_else(|_| format!(".inst {:#010x}", word.0), |decoded| decoded.to_string());
        // The library knows these only as hints.
        let whole = if word.is(0xffff_ff3f, 0xd503_241f) {
            format!("bti {}", ["", "c", "j", "jc"][word.bits(6, 2) as usize])
        } else {
            whole
        };
        // The library writes a place as its distance, after a `$`.
        let (before, is_relative) =
            whole.split_once(" $").map_or((&whole[..], false), |(before, _)| (before, true));
        let (mnemonic, rest) = before.split_once(' ').unwrap_or((before, ""));
        let (flow, mut text) = (word.flow(address), format!("{mnemonic:MNEMONIC_WIDTH$} {rest}"));
        if is_relative && let Some(place) = operand {
            text += &format!(" {place:#x}");
        }
        text.truncate(if flow.target().is_some() && rest.is_empty() {
            text.len() - 1
        } else {
            text.trim_end().len()
        });
        // A page alone is the address of nothing.
        Text { addresses: address..address + BYTES, text, flow, operand: operand.filter(|_| !word.is_page()) }
    };
    words(code, address).zip(operands(words(code, address))).map(describe).collect()
}
