//! What probes must know of x86-64 instructions.

use iced_x86::{
    ConditionCode, EncodingKind, FlowControl, InstructionInfoFactory, Mnemonic, OpKind, Register,
};
use profiler_common::cpu::x86_64::PT_REGS_FLAGS;
use profiler_common::cpu::x86_64::register::IP;
use profiler_common::fetch::operator;

use super::prologue::Follower;
use crate::cpu::x86::{decoder, dwarf_number, flow, writes};
use crate::cpu::{Cpu, Flow, Prologue};
use crate::expr::Expr;

#[derive(Clone, Copy)]
pub struct Instruction(iced_x86::Instruction);

pub fn decode(code: &[u8], address: u64) -> Vec<Instruction> {
    decoder(Cpu::X86_64, code, address).into_iter().map(Instruction).collect()
}

impl Instruction {
    pub fn ip(&self) -> u64 {
        self.0.ip()
    }

    pub fn next_ip(&self) -> u64 {
        self.0.next_ip()
    }

    pub fn flow(&self) -> Flow {
        flow(&self.0)
    }

    pub fn is_padding(&self) -> bool {
        matches!(self.0.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
    }

    /// What says that a jump is taken. `None` for one that prof cannot tell.
    pub fn is_taken(&self) -> Option<Expr> {
        use ConditionCode as Code;
        let jump = &self.0;
        let flag = |bit| Expr::Context { offset: PT_REGS_FLAGS as u16 * 8, size: 4 }.bits(bit, 1, false);
        let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(flag);
        let less = sign.clone().with(operator::XOR, overflow.clone());
        let (condition, is_negated) = match jump.condition_code() {
            _ if !jump.is_jcc_short_or_near() => {
                return jump.is_jmp_short_or_near().then_some(Expr::Constant(1));
            }
            code @ (Code::o | Code::no) => (overflow, code == Code::no),
            code @ (Code::b | Code::ae) => (carry, code == Code::ae),
            code @ (Code::e | Code::ne) => (zero, code == Code::ne),
            code @ (Code::be | Code::a) => (carry.with(operator::OR, zero), code == Code::a),
            code @ (Code::s | Code::ns) => (sign, code == Code::ns),
            code @ (Code::p | Code::np) => (parity, code == Code::np),
            code @ (Code::l | Code::ge) => (less, code == Code::ge),
            code => (less.with(operator::OR, zero), code == Code::g),
        };
        Some(if is_negated { condition.equals_zero() } else { condition })
    }

    /// The kernel refuses some prefixes and instructions, and takes some vector instructions for jumps.
    pub fn can_be_probed(&self) -> bool {
        let instruction = &self.0;
        let is_odd =
            matches!(instruction.flow_control(), FlowControl::Interrupt | FlowControl::XbeginXabortXend)
                || instruction.is_privileged();
        instruction.encoding() == EncodingKind::Legacy
            && !instruction.has_lock_prefix()
            && matches!(instruction.segment_prefix(), Register::None | Register::FS | Register::GS)
            && !is_odd
            && !instruction.is_invalid()
    }

    /// The kernel emulates these, which takes a third of the time of stepping through another.
    pub fn is_quick(&self) -> bool {
        let instruction = &self.0;
        (instruction.mnemonic() == Mnemonic::Push && instruction.op0_register().is_gpr64())
            || (instruction.mnemonic() == Mnemonic::Nop && instruction.len() == 1)
            || instruction.is_jcc_short_or_near()
            || instruction.is_jmp_short_or_near()
    }

    /// Whether a probe may be moved past it. One that could fault is passed only of necessity,
    /// since the call that crashes is the one to see.
    pub fn can_pass(&self, values: &[&Expr], must: bool) -> bool {
        let (instruction, mut factory) = (&self.0, InstructionInfoFactory::new());
        let info = factory.info(instruction);
        let written: Vec<u8> = info
            .used_registers()
            .iter()
            .filter(|used| writes(used.access()))
            .filter_map(|used| dwarf_number(used.register()))
            .collect();
        let writes_memory = info.used_memory().iter().any(|used| writes(used.access()));
        let is_sure = |used: &iced_x86::UsedMemory| {
            used.index() == Register::None && matches!(used.base(), Register::RSP | Register::None)
        };
        let is_changed = |part: &Expr| match part {
            Expr::Register(number) => *number == IP || written.contains(number),
            Expr::Load(..) => writes_memory,
            _ => false,
        };
        instruction.flow_control() == FlowControl::Next
            && !matches!(instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv)
            && (must || info.used_memory().iter().all(is_sure))
            && !values.iter().any(|value| value.has(is_changed))
    }

    /// `None` if it writes outside the frame.
    pub fn follow(&self, prologue: &mut Prologue) -> Option<()> {
        Follower(prologue).step(&self.0)
    }
}

/// The jump that ends the check of its stack with which a Go function starts.
pub fn go_stack_check(function: &[Instruction]) -> Option<&Instruction> {
    let is_check = |[Instruction(compare), Instruction(jump)]: &&[Instruction; 2]| {
        compare.mnemonic() == Mnemonic::Cmp
            && compare.memory_base() == Register::R14
            && jump.mnemonic() == Mnemonic::Jbe
    };
    function.array_windows().take(5).find(is_check).map(|[_, jump]| jump)
}

/// The addresses that these put into registers.
pub fn addresses_in(instructions: &[Instruction]) -> impl Iterator<Item = u64> {
    instructions.iter().filter_map(|Instruction(instruction)| match instruction.mnemonic() {
        Mnemonic::Lea => instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address()),
        Mnemonic::Mov => instruction.try_immediate(1).ok(),
        _ => None,
    })
}

/// Whether a jump stays within its function, by a table, as for a `switch`.
pub fn is_switch(before: &[Instruction], Instruction(jump): &Instruction) -> bool {
    let is_table = jump.memory_index() != Register::None && jump.memory_base() == Register::None;
    let before = before.iter().rev().take(6).take_while(|instruction| instruction.flow() == Flow::Next);
    let last_change = before.map(|Instruction(instruction)| instruction).find(|instruction| {
        jump.op0_kind() == OpKind::Register && instruction.op0_register() == jump.op0_register()
    });
    jump.segment_prefix() == Register::DS
        || is_table
        || last_change.is_some_and(|change| change.mnemonic() == Mnemonic::Add)
}
