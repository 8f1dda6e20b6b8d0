//! x86 code as text.

use iced_x86::{Formatter, GasFormatter, Instruction, IntelFormatter};

use super::{decoder, flow};
use crate::cpu::{Cpu, Text};

const MNEMONIC_WIDTH: usize = 6;

pub fn disassemble(cpu: Cpu, code: &[u8], address: u64, is_intel: bool) -> Vec<Text> {
    let mut formatter = formatter(is_intel);
    let describe = |decoded: Instruction| {
        let (flow, mut text) = (flow(&decoded), String::new());
        if flow.target().is_some() {
            formatter.format_mnemonic(&decoded, &mut text);
            text = format!("{text:MNEMONIC_WIDTH$}");
        } else {
            formatter.format(&decoded, &mut text);
        }
        let operand = decoded.is_ip_rel_memory_operand().then(|| decoded.ip_rel_memory_address());
        Text {
            addresses: decoded.ip()..decoded.ip().saturating_add(decoded.len() as u64),
            text,
            flow,
            operand,
        }
    };
    decoder(cpu, code, address).into_iter().map(describe).collect()
}

/// Set to write as the GNU tools do.
fn formatter(is_intel: bool) -> Box<dyn Formatter> {
    let mut formatter: Box<dyn Formatter> =
        if is_intel { Box::new(IntelFormatter::new()) } else { Box::new(GasFormatter::new()) };
    let options = formatter.options_mut();
    options.set_first_operand_char_index(MNEMONIC_WIDTH as u32 + 1);
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_small_hex_numbers_in_decimal(false);
    options.set_rip_relative_addresses(true);
    options.set_show_branch_size(false);
    formatter
}
