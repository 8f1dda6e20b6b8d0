//! What x86 code does to its frame, and the bytes by which special code is known.

use std::ops::Range;

use iced_x86::{FlowControl, InstructionInfoFactory, Mnemonic, OpKind, Register};
use profiler_common::cpu::x86_64::register::{FP, SP};
use profiler_common::cpu::{i386, x86_64};

use super::{decoder, dwarf_number, flow, writes};
use crate::cpu::{Cpu, Executed, Flow, Frames, State, Trampoline};

pub const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

pub struct X86 {
    cpu: Cpu,
    info: InstructionInfoFactory,
}

impl X86 {
    pub fn new(cpu: Cpu) -> Self {
        Self { cpu, info: InstructionInfoFactory::new() }
    }

    fn by_width<T>(&self, wide: T, narrow: T) -> T {
        if self.cpu == Cpu::X86_64 { wide } else { narrow }
    }

    /// `push %rbp; mov %rsp,%rbp`
    fn prologue(&self) -> &'static [u8] {
        self.by_width(&[0x55, 0x48, 0x89, 0xe5], &[0x55, 0x89, 0xe5])
    }
}

impl Frames for X86 {
    fn execute(&mut self, state: &mut State, code: &[u8], address: u64) -> Option<Executed> {
        let instruction =
            Some(decoder(self.cpu, code, address).decode()).filter(|decoded| !decoded.is_invalid())?;
        let word = self.cpu.word_bytes();
        let whole = |register: Register| dwarf_number(register).filter(|_| register.size() as i64 == word);
        let (first, second) = (whole(instruction.op0_register()), whole(instruction.op1_register()));
        let is_memory = [instruction.op0_kind(), instruction.op1_kind()].contains(&OpKind::Memory)
            && instruction.memory_index() == Register::None
            && instruction.segment_prefix() == Register::None;
        let base = whole(instruction.memory_base()).filter(|_| is_memory);
        let offset = i64::from(instruction.memory_displacement32().cast_signed());
        let immediate = instruction.try_immediate(1).ok().map(|value| i64::from(value as i32));
        let mut flow = flow(&instruction);
        match (instruction.mnemonic(), first, second) {
            // 32-bit code learns its own address this way.
            (Mnemonic::Call, ..) if flow.target() == Some(instruction.next_ip()) => {
                state.copy(SP, SP, -word);
                flow = Flow::Next;
            }
            (Mnemonic::Call, ..) => {}
            (Mnemonic::Push | Mnemonic::Pushfq | Mnemonic::Pushfd, ..) => {
                state.copy(SP, SP, -word);
                first.into_iter().for_each(|register| state.store(register, SP, 0));
            }
            (Mnemonic::Pop | Mnemonic::Popfq | Mnemonic::Popfd, ..) => {
                first.into_iter().for_each(|register| state.load(register, SP, 0));
                state.copy(SP, SP, word);
            }
            (Mnemonic::Leave, ..) => {
                state.copy(SP, FP, word);
                state.load(FP, SP, -word);
            }
            (Mnemonic::Mov, Some(to), Some(from)) => state.copy(to, from, 0),
            (Mnemonic::Mov, Some(to), _) if let Some(base) = base => state.load(to, base, offset),
            (Mnemonic::Mov, _, Some(from)) if let Some(base) = base => state.store(from, base, offset),
            (Mnemonic::Lea, Some(to), _) if let Some(base) = base => state.copy(to, base, offset),
            (Mnemonic::Sub, Some(SP), _) if let Some(bytes) = immediate => state.copy(SP, SP, -bytes),
            (Mnemonic::Add, Some(SP), _) if let Some(bytes) = immediate => state.copy(SP, SP, bytes),
            _ if flow == Flow::Return => {}
            _ => {
                let written =
                    self.info.info(&instruction).used_registers().iter().filter(|used| writes(used.access()));
                written
                    .filter_map(|used| dwarf_number(used.register()))
                    .for_each(|number| state.overwrite(number));
            }
        }
        // A stub of a PLT goes on with a `push` when its function is not bound yet.
        let rest = &code[instruction.len()..];
        let is_stub =
            self.by_width(instruction.is_ip_rel_memory_operand(), instruction.op0_kind() == OpKind::Memory);
        let may_go_on = ((is_stub && rest.first() == Some(&0x68)) || state.has_frame_pointer())
            && !rest.starts_with(self.prologue());
        Some(Executed {
            bytes: instruction.len() as u64,
            flow,
            may_go_on: may_go_on || matches!(flow, Flow::Call(_)),
        })
    }

    fn trampolines(&self) -> &'static [Trampoline] {
        // `mov $15,%rax; syscall`
        const WIDE: &[Trampoline] =
            &[Trampoline::whole(&[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05], x86_64::SIGNAL_CONTEXT)];
        // `pop %eax; mov $119,%eax; int $0x80`, the same after its first instruction, and `mov $173,%eax; int $0x80`
        const NARROW: &[Trampoline] = &[
            Trampoline {
                code: &[0x58, 0xb8, 0x77, 0, 0, 0, 0xcd, 0x80],
                bytes: 1,
                context: i386::SIGNAL_CONTEXT,
            },
            Trampoline::whole(&[0xb8, 0x77, 0, 0, 0, 0xcd, 0x80], i386::SIGNAL_CONTEXT - 4),
            Trampoline::whole(&[0xb8, 0xad, 0, 0, 0, 0xcd, 0x80], i386::RT_SIGNAL_CONTEXT),
        ];
        self.by_width(WIDE, NARROW)
    }

    fn find_prologues(&self, code: &[u8], address: u64) -> Vec<u64> {
        memchr::memmem::find_iter(code, self.prologue()).map(|offset| address + offset as u64).collect()
    }

    fn starts_with_syscall(&self, code: &[u8]) -> bool {
        code.starts_with(&self.by_width([0x0f, 0x05], [0xcd, 0x80]))
    }

    /// `mov %rbx,%rsp`, or `lea (%esp,%ebx,4),%esp`
    fn ends_coroutine(&self, code: &[u8]) -> bool {
        code.strip_prefix(&ENDBR64)
            .unwrap_or(code)
            .starts_with(&self.by_width([0x48, 0x89, 0xdc], [0x8d, 0x24, 0x9c]))
    }

    /// In `mov OFFSET(%rbx),%rax`
    fn go_current_goroutine(&self, system_stack: &[u8]) -> Option<i16> {
        let at =
            memchr::memmem::find(system_stack, &[0x48, 0x8b, 0x83]).filter(|_| self.cpu == Cpu::X86_64)?;
        i32::from_le_bytes(*system_stack[at + 3..].first_chunk()?).try_into().ok()
    }

    /// In `mov %rdi,OFFSET(%rsp)`
    fn go_noted_goroutine(&self, c_call: &[u8]) -> Option<i16> {
        let at =
            memchr::memmem::find(c_call, &[0x48, 0x89, 0x7c, 0x24]).filter(|_| self.cpu == Cpu::X86_64)?;
        Some((*c_call.get(at + 4)?).into())
    }

    fn go_saved_link(&self, _more_stack: &[u8]) -> Option<i16> {
        Some(0)
    }
}

/// Each entry of this size in a PLT of x86-64, with the slot that it jumps through.
pub fn stubs(code: &[u8], address: u64, size: u64) -> Vec<(Range<u64>, u64)> {
    let entries = (address..=u64::MAX - size).step_by(size as usize).zip(code.chunks(size as usize));
    let with_slot = |(start, entry)| {
        let jump = decoder(Cpu::X86_64, entry, start).into_iter().find(|instruction| {
            instruction.flow_control() == FlowControl::IndirectBranch
                && instruction.is_ip_rel_memory_operand()
        });
        Some((start..start + size, jump?.ip_rel_memory_address()))
    };
    entries.filter_map(with_slot).collect()
}
