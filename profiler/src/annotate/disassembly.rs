//! Turns machine code into text, with names for what it calls and refers to.

use std::fmt::Write;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Formatter, GasFormatter, IntelFormatter, OpKind};

use crate::symbols::Code;

const MNEMONIC_WIDTH: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Syntax {
    #[default]
    Att,
    Intel,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Onward,
    /// To this address in the same function.
    Jump(u64),
    /// Or a jump out of the function: with its target, where the instruction tells it.
    Call(Option<u64>),
    Return,
}

pub struct Instruction {
    pub address: u64,
    pub text: String,
    pub flow: Flow,
}

impl Instruction {
    /// Shows where control goes.
    pub fn arrow(&self) -> char {
        match self.flow {
            Flow::Onward => ' ',
            Flow::Jump(target) if target <= self.address => '↑',
            Flow::Jump(_) => '↓',
            Flow::Call(_) => '→',
            Flow::Return => '←',
        }
    }
}

pub fn disassemble(code: &Code, syntax: Syntax) -> Vec<Instruction> {
    let mut formatter = formatter(syntax);
    let decoder = Decoder::with_ip(code.bitness, &code.bytes, code.address, DecoderOptions::NONE);
    decoder.into_iter().map(|decoded| describe(&decoded, code, &mut *formatter)).collect()
}

/// Set to write as the GNU tools do.
fn formatter(syntax: Syntax) -> Box<dyn Formatter> {
    let mut formatter: Box<dyn Formatter> = match syntax {
        Syntax::Att => Box::new(GasFormatter::new()),
        Syntax::Intel => Box::new(IntelFormatter::new()),
    };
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

fn describe(decoded: &iced_x86::Instruction, code: &Code, formatter: &mut dyn Formatter) -> Instruction {
    let (address, mut text) = (decoded.ip(), String::new());
    let unlinked = code.unlinked_name(address..address.saturating_add(decoded.len() as u64));
    let is_direct =
        matches!(decoded.op0_kind(), OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64);
    let target = (is_direct && unlinked.is_none()).then(|| decoded.near_branch_target());
    let operand =
        (decoded.is_ip_rel_memory_operand() && unlinked.is_none()).then(|| decoded.ip_rel_memory_address());
    if is_direct {
        formatter.format_mnemonic(decoded, &mut text);
        text = format!("{text:MNEMONIC_WIDTH$}");
    } else {
        formatter.format(decoded, &mut text);
        text += if operand.is_some() || unlinked.is_some() { "        #" } else { "" };
    }
    if let Some(address) = target.or(operand) {
        write!(text, " {address:x}").expect("a String takes any text");
    }
    let name =
        target.or(operand).and_then(|address| code.name_at(address)).or_else(|| code.name_behind(operand?));
    if let Some(name) = name.as_deref().or(unlinked) {
        write!(text, " <{name}>").expect("a String takes any text");
    }
    let inside = target.filter(|target| target.wrapping_sub(code.address) < code.bytes.len() as u64);
    let flow = match decoded.flow_control() {
        FlowControl::Return => Flow::Return,
        FlowControl::Call | FlowControl::IndirectCall => Flow::Call(target),
        _ if is_direct => inside.map_or(Flow::Call(target), Flow::Jump),
        _ => Flow::Onward,
    };
    Instruction { address, text, flow }
}
