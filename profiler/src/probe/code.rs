//! What a function's x86-64 instructions say: where they start, where it returns, and where a probe is cheap.

use std::collections::BTreeSet;

use iced_x86::{
    ConditionCode, Decoder, DecoderOptions, EncodingKind, FlowControl, Instruction, InstructionInfoFactory,
    Mnemonic, OpAccess, OpKind, Register,
};
use profiler_common::fetch::operator;
use profiler_common::rule::register::IP;

use super::subject::Subject;
use crate::fetch::Expr;

/// Assembly jumps into the middle of its neighbours, so their jumps are read too.
const NEIGHBOURHOOD: u64 = 4096;
const MAX_MOVE: usize = 8;
const MAX_TAIL_CALLEES: usize = 64;

pub struct Code {
    /// In order.
    instructions: Vec<Instruction>,
}

/// Where calls of a function end.
#[derive(Default)]
pub struct Exits {
    pub returns: Vec<u64>,
    /// Those of the functions that it jumps to, which other calls reach as well.
    pub shared_returns: Vec<u64>,
    /// Jumps to code that only the run decides.
    pub open_jumps: Vec<u64>,
}

/// DWARF's number for a general register of any width.
pub fn dwarf_number(register: Register) -> Option<u8> {
    let number = register.is_gpr().then(|| register.full_register().number())?;
    Some([0, 2, 1, 3, 7, 6, 4, 5].get(number).copied().unwrap_or(number as u8))
}

pub fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

fn is_taken(jump: &Instruction) -> Option<Expr> {
    use ConditionCode as Code;
    let flag = |bit| Expr::Context { offset: 18 * 8, size: 4 }.bits(bit, 1, false);
    let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(flag);
    let less = sign.clone().with(operator::XOR, overflow.clone());
    let (condition, is_negated) = match jump.condition_code() {
        _ if !jump.is_jcc_short_or_near() => return jump.is_jmp_short_or_near().then_some(Expr::Constant(1)),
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

fn decode(subject: &Subject, addresses: std::ops::Range<u64>) -> impl Iterator<Item = Instruction> {
    let code = subject.code(addresses).into_iter();
    code.flat_map(|(start, bytes)| Decoder::with_ip(64, bytes, start, DecoderOptions::NONE))
}

fn direct_target(instruction: &Instruction) -> Option<u64> {
    (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch_target())
}

/// The kernel refuses some prefixes and instructions, and takes some vector instructions for jumps.
fn can_be_probed(instruction: &Instruction) -> bool {
    let is_odd = matches!(instruction.flow_control(), FlowControl::Interrupt | FlowControl::XbeginXabortXend)
        || instruction.is_privileged();
    instruction.encoding() == EncodingKind::Legacy
        && !instruction.has_lock_prefix()
        && matches!(instruction.segment_prefix(), Register::None | Register::FS | Register::GS)
        && !is_odd
        && !instruction.is_invalid()
}

/// The kernel emulates these, which takes a third of the time of stepping through another.
fn is_quick(instruction: &Instruction) -> bool {
    (instruction.mnemonic() == Mnemonic::Push && instruction.op0_register().is_gpr64())
        || (instruction.mnemonic() == Mnemonic::Nop && instruction.len() == 1)
        || instruction.is_jcc_short_or_near()
        || instruction.is_jmp_short_or_near()
}

impl Code {
    /// Of the function that holds an address.
    pub fn of(subject: &Subject, address: u64) -> Option<Self> {
        let function = subject.function_at(address)?;
        let instructions: Vec<_> = decode(subject, function.start..function.start + function.size).collect();
        (!instructions.is_empty()).then_some(Self { instructions })
    }

    /// The instructions from this one on. `None` if none starts there.
    pub fn from(&self, address: u64) -> Option<&[Instruction]> {
        Some(&self.instructions[self.instructions.binary_search_by_key(&address, Instruction::ip).ok()?..])
    }

    /// The starts of the instructions before and after an address.
    pub fn around(&self, address: u64) -> Vec<u64> {
        let after = self.instructions.partition_point(|instruction| instruction.ip() <= address);
        self.instructions[after.saturating_sub(1)..].iter().take(2).map(Instruction::ip).collect()
    }

    pub fn successors(&self, address: u64) -> Vec<u64> {
        let Some([instruction, ..]) = self.from(address) else { return Vec::new() };
        match instruction.flow_control() {
            FlowControl::UnconditionalBranch => direct_target(instruction).into_iter().collect(),
            FlowControl::ConditionalBranch => {
                direct_target(instruction).into_iter().chain([instruction.next_ip()]).collect()
            }
            FlowControl::Return | FlowControl::IndirectBranch | FlowControl::Exception => Vec::new(),
            _ => vec![instruction.next_ip()],
        }
    }

    /// The first of `stops` on each path from `starts`. `with_hidden` adds the paths that begin where only
    /// a table of jumps or an exception leads.
    pub fn first_stops(&self, starts: &[u64], stops: &BTreeSet<u64>, with_hidden: bool) -> BTreeSet<u64> {
        let mut waiting = starts.to_vec();
        if with_hidden {
            let real = || {
                self.instructions
                    .iter()
                    .filter(|instruction| !matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3))
            };
            let led_to: BTreeSet<u64> =
                self.instructions.iter().flat_map(|instruction| self.successors(instruction.ip())).collect();
            waiting.extend(real().map(Instruction::ip).filter(|address| !led_to.contains(address)));
            waiting.extend(stops.iter().filter(|&&stop| self.from(stop).is_none()));
        }
        let mut seen = BTreeSet::new();
        while let Some(address) = waiting.pop() {
            if seen.insert(address) && !stops.contains(&address) {
                waiting.extend(self.successors(address));
            }
        }
        &seen & stops
    }

    /// Each later jump back to an address, and what says that it is taken. `None` for one that prof cannot tell.
    pub fn loops_to(&self, address: u64) -> impl Iterator<Item = (u64, Option<Expr>)> {
        let jumps = self
            .from(address)
            .unwrap_or_default()
            .iter()
            .filter(move |jump| !jump.is_call_near() && direct_target(jump) == Some(address));
        jumps.map(|jump| (jump.ip(), is_taken(jump)))
    }

    /// A Go function starts again after its stack has grown, so a call begins only after that check.
    pub fn after_stack_check(&self, entry: u64) -> u64 {
        let start = self.from(entry).unwrap_or_default().iter().take(6);
        let mut pairs = start.clone().zip(start.skip(1));
        let check = pairs.find(|(compare, jump)| {
            compare.mnemonic() == Mnemonic::Cmp
                && compare.memory_base() == Register::R14
                && jump.mnemonic() == Mnemonic::Jbe
        });
        check.map_or(entry, |(_, jump)| jump.next_ip())
    }

    /// The functions whose addresses it takes, as the resolver of an IFUNC does.
    pub fn functions_named_in(&self, subject: &Subject) -> BTreeSet<u64> {
        let named = self.instructions.iter().filter_map(|instruction| match instruction.mnemonic() {
            Mnemonic::Lea => {
                instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address())
            }
            Mnemonic::Mov => instruction.try_immediate(1).ok(),
            _ => None,
        });
        named
            .filter(|&address| {
                subject.is_present(address)
                    && subject.function_at(address).is_some_and(|function| function.start == address)
            })
            .collect()
    }

    /// Where to stop for a probe on `address`: there, or at a quick instruction that always follows it and
    /// where `values` still hold. `None` if it is nowhere safe.
    pub fn best_stop(&self, subject: &Subject, address: u64, values: &[&Expr]) -> Option<u64> {
        let rest = self.from(address)?;
        let own = Some(address).filter(|_| can_be_probed(&rest[0]));
        let has_table = || {
            self.instructions
                .iter()
                .any(|instruction| instruction.flow_control() == FlowControl::IndirectBranch)
        };
        if own.is_some() && (is_quick(&rest[0]) || (address != self.instructions[0].ip() && has_table())) {
            return own;
        }
        let mut factory = InstructionInfoFactory::new();
        let mut passed = rest
            .iter()
            .take(MAX_MOVE)
            .take_while(|instruction| can_pass(&mut factory, instruction, values, own.is_none()))
            .count();
        let targets = self.jump_targets(subject);
        passed = passed
            .min(rest.iter().skip(1).take_while(|instruction| !targets.contains(&instruction.ip())).count());
        let later = || {
            rest.iter()
                .skip(1)
                .take(passed)
                .filter(|instruction| can_be_probed(instruction) && !instruction.is_call_near())
        };
        later()
            .find(|instruction| is_quick(instruction))
            .map(Instruction::ip)
            .or(own)
            .or_else(|| later().next().map(Instruction::ip))
    }

    /// With those of its neighbours, and of the parts that it jumps to, which may jump back.
    fn jump_targets(&self, subject: &Subject) -> BTreeSet<u64> {
        let (start, end) =
            (self.instructions[0].ip(), self.instructions[self.instructions.len() - 1].next_ip());
        let jumps = self
            .instructions
            .iter()
            .filter(|instruction| !instruction.is_call_near())
            .filter_map(direct_target);
        let parts: BTreeSet<_> = jumps
            .filter(|target| !(start..end).contains(target))
            .filter_map(|target| subject.function_at(target))
            .map(|part| (part.start, part.size))
            .collect();
        let others = [start.saturating_sub(NEIGHBOURHOOD)..start, end..end + NEIGHBOURHOOD]
            .into_iter()
            .chain(parts.into_iter().map(|(start, size)| start..start + size));
        let all = others.flat_map(|range| decode(subject, range)).chain(self.instructions.iter().copied());
        all.filter_map(|instruction| direct_target(&instruction)).collect()
    }

    /// A jump within the function by a table, as for a `switch`.
    fn is_switch(&self, index: usize) -> bool {
        let jump = &self.instructions[index];
        let is_table = |instruction: &Instruction| {
            instruction.memory_index() != Register::None && instruction.memory_base() == Register::None
        };
        let before = || {
            self.instructions[..index]
                .iter()
                .rev()
                .take(6)
                .take_while(|instruction| instruction.flow_control() == FlowControl::Next)
        };
        let last_change = before().find(|instruction| {
            jump.op0_kind() == OpKind::Register && instruction.op0_register() == jump.op0_register()
        });
        jump.segment_prefix() == Register::DS
            || is_table(jump)
            || last_change.is_some_and(|change| change.mnemonic() == Mnemonic::Add)
    }
}

/// Whether a probe may be moved past an instruction. One that could fault is passed only of necessity,
/// since the call that crashes is the one to see.
fn can_pass(
    factory: &mut InstructionInfoFactory,
    instruction: &Instruction,
    values: &[&Expr],
    must: bool,
) -> bool {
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

impl Exits {
    /// `None` if its code cannot be read, or it leads on to too many other functions.
    pub fn of(subject: &Subject, entry: u64) -> Option<Self> {
        let own = subject.function_at(entry)?;
        let (mut exits, mut functions, mut next) = (Self::default(), vec![own.clone()], 0);
        while let Some(function) = functions.get(next).cloned() {
            let is_own = next == 0
                || function.name.strip_prefix(&*own.name).is_some_and(|suffix| suffix.starts_with(b".cold"));
            let code = Code::of(subject, function.start)?;
            for (index, instruction) in code.instructions.iter().enumerate() {
                match instruction.flow_control() {
                    FlowControl::Return => {
                        if is_own { &mut exits.returns } else { &mut exits.shared_returns }
                            .push(instruction.ip())
                    }
                    FlowControl::IndirectBranch if !code.is_switch(index) => {
                        exits.open_jumps.push(instruction.ip());
                        // The rest of a stub only binds it.
                        if function.name.ends_with(b"@plt") {
                            break;
                        }
                    }
                    FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                        let target = direct_target(instruction)
                            .filter(|&target| !functions.iter().any(|known| known.contains(target)));
                        functions.extend(
                            target
                                .map(|target| subject.function_at(target))
                                .map_or(Some(None), |found| found.map(Some))?,
                        );
                    }
                    _ => {}
                }
            }
            next += 1;
            (functions.len() <= MAX_TAIL_CALLEES).then_some(())?;
        }
        Some(exits)
    }
}
