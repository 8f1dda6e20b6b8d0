//! What arm64 code does to its frame, and the instructions by which special code is known.

use std::ops::Range;

use profiler_common::cpu::aarch64::SIGNAL_CONTEXT;
use profiler_common::cpu::aarch64::register::SP;

use super::decode::{BTI_C, BYTES, Effect, NOP, PACIASP, Word, operands, words};
use crate::cpu::{Executed, Flow, Frames, State, Trampoline};

pub struct Aarch64;

fn first(code: &[u8]) -> Option<Word> {
    words(code, 0).next().map(|(_, word)| word)
}

fn starts_function(word: Word) -> bool {
    word == PACIASP || word.pushes_frame_record()
}

/// The offset in the first load or store of a word that has these other bits.
fn offset_in(code: &[u8], bits: u32) -> Option<i16> {
    words(code, 0).find(|(_, word)| word.is(0xffc0_03ff, bits)).map(|(_, word)| 8 * word.bits(10, 12) as i16)
}

impl Frames for Aarch64 {
    fn execute(&mut self, state: &mut State, code: &[u8], address: u64) -> Option<Executed> {
        let word = first(code).filter(|_| address.is_multiple_of(BYTES))?;
        match word.effect(address) {
            // A frame of more than 4 KiB has its size in a register.
            _ if let Some((register, value)) = word.small_constant() => state.set(register, value),
            _ if let Some(bytes) =
                word.stack_step().and_then(|(register, sign)| Some(sign * state.value_of(register)?)) =>
            {
                state.copy(SP, SP, bytes)
            }
            Effect::Add { to, from, offset, bytes: 8 } => state.copy(to, from, offset),
            Effect::Transfer(transfer) if transfer.is_vector || transfer.bytes == 8 => {
                for (register, offset) in transfer.parts().filter(|_| !transfer.is_vector) {
                    if transfer.is_load {
                        state.load(register, transfer.base, offset);
                    } else {
                        state.store(register, transfer.base, offset);
                    }
                }
                if transfer.advance != 0 {
                    state.copy(transfer.base, transfer.base, transfer.advance);
                }
            }
            effect => effect.written().for_each(|register| state.overwrite(register)),
        }
        let flow = word.flow(address);
        let next = words(code, 0).skip(1).take(16).map(|(_, word)| word).find(|&word| word != NOP);
        let may_go_on = (state.has_frame_pointer() || matches!(flow, Flow::Call(_)))
            && !next.is_some_and(|next| next == BTI_C || starts_function(next));
        Some(Executed { bytes: BYTES, flow, may_go_on })
    }

    fn trampolines(&self) -> &'static [Trampoline] {
        // `mov x8, #139; svc #0`
        const ALL: &[Trampoline] =
            &[Trampoline::whole(&[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4], SIGNAL_CONTEXT)];
        ALL
    }

    fn find_prologues(&self, code: &[u8], address: u64) -> Vec<u64> {
        // Constants share the segment, so only what may be either instruction is decoded.
        let candidates = memchr::memchr2_iter(PACIASP.0 as u8, 0xfd, code)
            .filter(|&at| (address + at as u64).is_multiple_of(BYTES));
        candidates
            .filter(|&at| first(&code[at..]).is_some_and(starts_function))
            .map(|at| address + at as u64)
            .collect()
    }

    fn starts_with_syscall(&self, code: &[u8]) -> bool {
        first(code) == Some(Word(0xd400_0001))
    }

    /// `mov x0, x19; cbnz x0, …`
    fn ends_coroutine(&self, code: &[u8]) -> bool {
        let mut words = words(code, 0).map(|(_, word)| word).skip_while(|&word| word == BTI_C);
        words.next() == Some(Word(0xaa13_03e0))
            && words.next().is_some_and(|word| word.is(0xff00_001f, 0xb500_0000))
    }

    /// In `ldr x6, [x4, #OFFSET]`
    fn go_current_goroutine(&self, system_stack: &[u8]) -> Option<i16> {
        offset_in(system_stack, 0xf940_0086)
    }

    fn go_noted_goroutine(&self, _c_call: &[u8]) -> Option<i16> {
        Some(0)
    }

    /// In `str x3, [x28, #OFFSET]`
    fn go_saved_link(&self, more_stack: &[u8]) -> Option<i16> {
        offset_in(more_stack, 0xf900_0383)
    }
}

/// Each entry in a PLT, with the slot that it jumps through. It loads that into `x17`.
pub fn stubs(code: &[u8], address: u64) -> Vec<(Range<u64>, u64)> {
    let (mut stubs, mut start, mut slot) = (Vec::new(), None, None);
    for ((address, word), operand) in words(code, address).zip(operands(words(code, address))) {
        if word != NOP {
            start.get_or_insert(address);
        }
        if matches!(word.effect(address), Effect::Transfer(load) if load.is_load && load.first == 17) {
            slot = operand;
        }
        if word.flow(address) == Flow::IndirectJump {
            stubs.extend(start.take().map(|start| start..address + BYTES).zip(slot.take()));
        }
    }
    stubs
}
