//! What differs by CPU, a module each. Files of any of them are unwound and disassembled anywhere. Probes
//! and system calls are those of [`native`]. Registers are in [`profiler_common::cpu`].

pub mod aarch64;
mod frames;
mod instruction;
mod prologue;
mod state;
pub mod x86;

use object::Architecture;
pub use profiler_common::cpu::Cpu;

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::host as native;
pub use self::frames::{Executed, Frames, Trampoline};
pub use self::instruction::{Flow, Operand, Text};
pub use self::prologue::Prologue;
pub use self::state::State;
#[cfg(target_arch = "x86_64")]
pub use self::x86::host as native;

pub fn frames_of(cpu: Cpu) -> Box<dyn Frames> {
    if cpu == Cpu::Aarch64 {
        Box::new(aarch64::frames::Aarch64)
    } else {
        Box::new(x86::frames::X86::new(cpu))
    }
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
