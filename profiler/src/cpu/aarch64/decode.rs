//! The flow of an A64 instruction, and what it does to the general registers and the stack.

use profiler_common::cpu::aarch64::register::{FP, LR, SP};

use crate::cpu::Flow;

pub const BYTES: u64 = 4;
/// Stands for the register that is always zero, which instructions encode as they do the stack pointer.
pub const ZERO: u8 = 64;
pub const NOP: Word = Word(0xd503_201f);
pub const PACIASP: Word = Word(0xd503_233f);
pub const BTI_C: Word = Word(0xd503_245f);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Word(pub u32);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// `to = from + offset`, of so many bytes.
    Add {
        to: u8,
        from: u8,
        offset: i64,
        bytes: u8,
    },
    /// `adr`, and `adrp`.
    Address {
        to: u8,
        address: u64,
    },
    Transfer(Transfer),
    /// It may write these registers, and memory that is not known.
    Other {
        writes: [Option<u8>; 3],
        stores: bool,
    },
}

/// A load or store of one or two registers, at a constant offset from another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transfer {
    pub is_load: bool,
    /// Whether these are not general registers.
    pub is_vector: bool,
    pub is_signed: bool,
    pub first: u8,
    pub second: Option<u8>,
    /// Of each.
    pub bytes: u8,
    pub base: u8,
    pub offset: i64,
    /// What is added to the base afterwards.
    pub advance: i64,
}

impl Transfer {
    /// Each register with its offset.
    pub fn parts(&self) -> impl Iterator<Item = (u8, i64)> {
        [(self.first, self.offset)]
            .into_iter()
            .chain(self.second.map(|second| (second, self.offset + i64::from(self.bytes))))
    }
}

/// With their addresses.
pub fn words(code: &[u8], address: u64) -> impl Iterator<Item = (u64, Word)> {
    let words = code.as_chunks().0.iter().map(|&bytes| Word(u32::from_le_bytes(bytes)));
    (address..=u64::MAX - BYTES).step_by(BYTES as usize).zip(words)
}

/// For each instruction, the address that it makes or reads, alone or from a page that an `adrp` has given.
pub fn operands(all: impl Iterator<Item = (u64, Word)>) -> impl Iterator<Item = Option<u64>> {
    let mut pages = [None::<u64>; 32];
    all.map(move |(address, word)| {
        let effect = word.effect(address);
        let from_page =
            |base: u8, offset| Some((*pages.get(usize::from(base))?)?.wrapping_add_signed(offset));
        let operand = match effect {
            Effect::Address { address, .. } => Some(address),
            Effect::Add { from, offset, bytes: 8, .. } if word.is(0x1f00_0000, 0x1100_0000) => {
                from_page(from, offset)
            }
            Effect::Transfer(transfer) => from_page(transfer.base, transfer.offset),
            _ => word.is_literal_load().then(|| word.relative(address, 5, 19)),
        };
        match effect {
            // What follows is reached from elsewhere, or finds the registers changed.
            _ if !matches!(word.flow(address), Flow::Next | Flow::Branch(_)) => pages.fill(None),
            Effect::Address { to, address } if word.is_page() && to != ZERO => {
                pages[usize::from(to)] = Some(address)
            }
            _ => effect.written().for_each(|register| pages[usize::from(register)] = None),
        }
        operand
    })
}

impl Effect {
    pub fn written(self) -> impl Iterator<Item = u8> {
        let all = match self {
            Self::Add { to, .. } | Self::Address { to, .. } => [Some(to), None, None],
            Self::Transfer(Transfer { is_load, is_vector, first, second, base, advance, .. }) => {
                let loaded = |register: Option<u8>| register.filter(|_| is_load && !is_vector);
                [loaded(Some(first)), loaded(second), (advance != 0).then_some(base)]
            }
            Self::Other { writes, .. } => writes,
        };
        all.into_iter().flatten().filter(|&register| register != ZERO)
    }
}

impl Word {
    pub fn is(self, mask: u32, bits: u32) -> bool {
        self.0 & mask == bits
    }

    pub fn bits(self, first: u32, count: u32) -> u32 {
        self.0 >> first & ((1 << count) - 1)
    }

    fn signed(self, first: u32, count: u32) -> i64 {
        ((self.0 << (32 - first - count)).cast_signed() >> (32 - count)).into()
    }

    fn relative(self, address: u64, first: u32, count: u32) -> u64 {
        address.wrapping_add_signed(self.signed(first, count) * BYTES as i64)
    }

    fn register_or_sp(self, first: u32) -> u8 {
        self.bits(first, 5) as u8
    }

    pub fn register(self, first: u32) -> u8 {
        Some(self.register_or_sp(first)).filter(|&number| number != SP).unwrap_or(ZERO)
    }

    pub fn is_page(self) -> bool {
        self.is(0x9f00_0000, 0x9000_0000)
    }

    fn is_literal_load(self) -> bool {
        self.is(0x3b00_0000, 0x1800_0000)
    }

    /// The register and the number of a `mov` that takes one instruction and no shift.
    pub fn small_constant(self) -> Option<(u8, i64)> {
        self.is(0x7fe0_0000, 0x5280_0000).then(|| (self.register(0), self.bits(5, 16).into()))
    }

    /// The register of `add sp, sp, REGISTER`, with 1, or of such a `sub`, with -1.
    pub fn stack_step(self) -> Option<(u8, i64)> {
        self.is(0xbfe0_ffff, 0x8b20_63ff).then(|| (self.register(16), 1 - 2 * i64::from(self.bits(30, 1))))
    }

    /// `stp x29, x30, [sp, #-N]!`
    pub fn pushes_frame_record(self) -> bool {
        matches!(
            self.effect(0),
            Effect::Transfer(Transfer {
                is_load: false,
                is_vector: false,
                bytes: 8,
                first: FP,
                second: Some(LR),
                base: SP,
                advance: ..0,
                ..
            })
        )
    }

    pub fn flow(self, address: u64) -> Flow {
        match self {
            _ if self.is(0xfc00_0000, 0x1400_0000) => Flow::Jump(self.relative(address, 0, 26)),
            _ if self.is(0xfc00_0000, 0x9400_0000) => Flow::Call(Some(self.relative(address, 0, 26))),
            // On a condition, on a register being zero, and on one of its bits.
            _ if self.is(0xff00_0000, 0x5400_0000) || self.is(0x7e00_0000, 0x3400_0000) => {
                Flow::Branch(self.relative(address, 5, 19))
            }
            _ if self.is(0x7e00_0000, 0x3600_0000) => Flow::Branch(self.relative(address, 5, 14)),
            // To a register, with or without authentication.
            _ if self.is(0xfe00_0000, 0xd600_0000) => match self.bits(21, 3) {
                0 => Flow::IndirectJump,
                1 => Flow::Call(None),
                2 => Flow::Return,
                _ => Flow::Stop,
            },
            // Exceptions other than `svc`, and the reserved encodings.
            _ if self.is(0xff00_0000, 0xd400_0000) && !self.is(0x00e0_001f, 1) => Flow::Stop,
            _ if self.is(0x9e00_0000, 0) => Flow::Stop,
            _ => Flow::Next,
        }
    }

    pub fn effect(self, address: u64) -> Effect {
        let (bytes, to) = (if self.bits(31, 1) == 1 { 8 } else { 4 }, self.register(0));
        let writes = |register| Effect::Other { writes: [register, None, None], stores: false };
        match self {
            // `add` and `sub` of a constant, which set no flags.
            _ if self.is(0x3f80_0000, 0x1100_0000) => {
                let size = i64::from(self.bits(10, 12)) << (12 * self.bits(22, 1));
                let offset = if self.bits(30, 1) == 1 { -size } else { size };
                Effect::Add { to: self.register_or_sp(0), from: self.register_or_sp(5), offset, bytes }
            }
            // `mov`, which is an `orr` with zero.
            _ if self.is(0x7fe0_ffe0, 0x2a00_03e0) => {
                Effect::Add { to, from: self.register(16), offset: 0, bytes }
            }
            _ if self.is(0x1f00_0000, 0x1000_0000) => {
                let offset = self.signed(5, 19) << 2 | i64::from(self.bits(29, 2));
                let (base, shift) = if self.is_page() { (address & !0xfff, 12) } else { (address, 0) };
                Effect::Address { to, address: base.wrapping_add_signed(offset << shift) }
            }
            // `add` and `sub` of an extended register, and logic with a constant, may set the stack pointer.
            _ if self.is(0x3fe0_0000, 0x0b20_0000)
                || (self.is(0x1f80_0000, 0x1200_0000) && self.bits(29, 2) != 3) =>
            {
                writes(Some(self.register_or_sp(0)))
            }
            // `ccmp` and `ccmn` have flags where others have a register.
            _ if self.is(0x1fe0_0000, 0x1a40_0000) => writes(None),
            _ if self.is(0x1c00_0000, 0x1000_0000) || self.is(0x0e00_0000, 0x0a00_0000) => writes(Some(to)),
            _ if self.is(0x0a00_0000, 0x0800_0000) => self.memory_effect(),
            // `mrs`; conversions to an integer, and moves out of a vector.
            _ if self.is(0xffe0_0000, 0xd520_0000) => writes(Some(to)),
            _ if self.is(0x5f20_fc00, 0x1e20_0000) => {
                writes((!matches!(self.bits(16, 3), 2 | 3 | 7)).then_some(to))
            }
            _ if self.is(0x5f3e_0000, 0x1e18_0000) || self.is(0xbfe0_ec00, 0x0e00_2c00) => writes(Some(to)),
            // SVE's `addvl` and `addpl`; its others may count into a register, or store.
            _ if self.is(0xffa0_f800, 0x0420_5000) => writes(Some(self.register_or_sp(0))),
            _ if self.is(0x1e00_0000, 0x0400_0000) => {
                Effect::Other { writes: [Some(to), None, None], stores: true }
            }
            _ => writes(matches!(self.flow(address), Flow::Call(_)).then_some(LR)),
        }
    }

    fn memory_effect(self) -> Effect {
        let (is_vector, size, operation) = (self.bits(26, 1) == 1, self.bits(30, 2), self.bits(22, 2));
        let (first, base) = (self.register(0), self.register_or_sp(5));
        // The second of these bits says to advance, and with the first, to do so before the access.
        let place =
            |offset, mode| (if mode == 1 { 0 } else { offset }, if mode & 1 == 1 { offset } else { 0 });
        if self.is(0x3800_0000, 0x2800_0000) {
            let bytes = 4 << if is_vector { size } else { size / 2 };
            let (offset, advance) = place(self.signed(15, 7) * i64::from(bytes), self.bits(23, 2));
            let (is_load, is_signed, second) = (operation & 1 == 1, size == 1, Some(self.register(10)));
            return Effect::Transfer(Transfer {
                is_load,
                is_vector,
                is_signed,
                first,
                second,
                bytes,
                base,
                offset,
                advance,
            });
        }
        let is_single = self.is(0x3800_0000, 0x3800_0000);
        let is_load = if is_vector { operation & 1 == 1 } else { operation != 0 };
        let is_prefetch = is_single && !is_vector && (size, operation) == (3, 2);
        let bytes = if is_vector && operation >= 2 { 16 } else { 1 << size };
        let (offset, advance) = match self {
            _ if is_prefetch => return Effect::Other { writes: [None; 3], stores: false },
            _ if is_single && self.bits(24, 1) == 1 => (i64::from(self.bits(10, 12)) * i64::from(bytes), 0),
            _ if is_single && self.bits(21, 1) == 0 => place(self.signed(12, 9), self.bits(10, 2)),
            // At an index, or a label.
            _ if (is_single && self.bits(10, 2) == 2) || self.is_literal_load() => {
                let is_load = is_load || self.is_literal_load();
                return Effect::Other {
                    writes: [(is_load && !is_vector).then_some(first), None, None],
                    stores: !is_load,
                };
            }
            // Structures of vectors, and atomic operations.
            _ if is_vector => {
                return Effect::Other {
                    writes: [(self.bits(23, 1) == 1).then_some(base), None, None],
                    stores: true,
                };
            }
            _ => {
                return Effect::Other { writes: [0, 10, 16].map(|at| Some(self.register(at))), stores: true };
            }
        };
        let is_signed = operation >= 2;
        Effect::Transfer(Transfer {
            is_load,
            is_vector,
            is_signed,
            first,
            second: None,
            bytes,
            base,
            offset,
            advance,
        })
    }
}
