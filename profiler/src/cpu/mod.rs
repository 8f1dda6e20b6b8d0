//! What differs by CPU, a module each. Files of any of them are unwound and disassembled anywhere. Probes
//! and system calls are those of [`native`]. Registers are in [`profiler_common::cpu`].

pub mod aarch64;
pub mod x86;

use object::Architecture;
pub use profiler_common::cpu::Cpu;

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::host as native;
#[cfg(target_arch = "x86_64")]
pub use self::x86::host as native;

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Next,
    Jump(u64),
    /// There, or to the next instruction.
    Branch(u64),
    IndirectJump,
    /// With its target, where the instruction tells it.
    Call(Option<u64>),
    Return,
    /// It traps, or is no instruction.
    Stop,
}

impl Flow {
    pub fn target(self) -> Option<u64> {
        match self {
            Self::Jump(target) | Self::Branch(target) | Self::Call(Some(target)) => Some(target),
            _ => None,
        }
    }
}

/// An instruction as `annotate` shows it.
pub struct Text {
    pub addresses: std::ops::Range<u64>,
    /// Without the target of its flow.
    pub text: String,
    pub flow: Flow,
    /// The address of data or code that it refers to.
    pub operand: Option<u64>,
}

pub fn of_file(architecture: Architecture) -> Option<Cpu> {
    match architecture {
        Architecture::X86_64 => Some(Cpu::X86_64),
        Architecture::I386 => Some(Cpu::I386),
        Architecture::Aarch64 => Some(Cpu::Aarch64),
        _ => None,
    }
}

/// By the name that a recording has for its machine. One that has none is taken for this machine's.
pub fn of_machine(name: Option<&str>) -> Option<Cpu> {
    match name.unwrap_or(std::env::consts::ARCH) {
        "x86_64" => Some(Cpu::X86_64),
        "i386" | "i586" | "i686" => Some(Cpu::I386),
        "aarch64" | "arm64" => Some(Cpu::Aarch64),
        _ => None,
    }
}

/// The bits of a return address that pointer authentication leaves alone.
pub fn address_mask(cpu: Cpu) -> u64 {
    if cpu == Cpu::Aarch64 { aarch64::address_mask() } else { u64::MAX }
}

/// perf's name for the register with this bit.
pub fn perf_register_name(cpu: Cpu, bit: usize) -> Option<&'static str> {
    if cpu == Cpu::Aarch64 { aarch64::PERF_REGISTERS } else { x86::PERF_REGISTERS }.split(' ').nth(bit)
}
