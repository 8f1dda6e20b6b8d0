//! x86-64, and 32-bit x86 as far as it is unwound and disassembled. iced-x86 decodes both.

pub mod frames;
#[cfg_attr(
    not(target_arch = "x86_64"),
    expect(dead_code, unused_imports, reason = "it is checked on all CPUs")
)]
pub mod host;
pub mod text;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpAccess, OpKind, Register};

use super::{Cpu, Flow};

pub const PERF_REGISTERS: &str =
    "AX BX CX DX SI DI BP SP IP FLAGS CS SS DS ES FS GS R8 R9 R10 R11 R12 R13 R14 R15";

/// x86-64's DWARF number for each of the first registers, in the order of their encoding. 32-bit DWARF has that order.
pub const DWARF_NUMBERS: [u8; 8] = [0, 2, 1, 3, 7, 6, 4, 5];

fn decoder(cpu: Cpu, code: &[u8], address: u64) -> Decoder<'_> {
    Decoder::with_ip(8 * cpu.word_bytes() as u32, code, address, DecoderOptions::NONE)
}

/// For a general register of any width.
fn dwarf_number(register: Register) -> Option<u8> {
    let number = register.is_gpr().then(|| register.full_register().number())?;
    Some(DWARF_NUMBERS.get(number).copied().unwrap_or(number as u8))
}

fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

fn flow(instruction: &Instruction) -> Flow {
    let is_direct =
        matches!(instruction.op0_kind(), OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64);
    match (instruction.flow_control(), is_direct.then(|| instruction.near_branch_target())) {
        (FlowControl::Call | FlowControl::IndirectCall, target) => Flow::Call(target),
        (FlowControl::UnconditionalBranch, Some(target)) => Flow::Jump(target),
        (_, Some(target)) => Flow::Branch(target),
        (FlowControl::UnconditionalBranch | FlowControl::IndirectBranch, _) => Flow::IndirectJump,
        (FlowControl::Return, _) => Flow::Return,
        (FlowControl::Exception, _) => Flow::Stop,
        _ if matches!(instruction.mnemonic(), Mnemonic::Hlt | Mnemonic::Int3) => Flow::Stop,
        _ => Flow::Next,
    }
}
