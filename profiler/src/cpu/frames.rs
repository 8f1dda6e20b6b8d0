//! What the unwinder asks of each CPU.

use profiler_common::rule::{Rule, kind};

use super::instruction::Flow;
use super::state::State;

/// What unwinding needs to know of a CPU's instructions.
pub trait Frames {
    /// Applies the first instruction of `code` to `state`. `None` if there is none.
    fn execute(&mut self, state: &mut State, code: &[u8], address: u64) -> Option<Executed>;
    fn trampolines(&self) -> &'static [Trampoline];
    /// The addresses of what looks like the start of a function with a frame.
    fn find_prologues(&self, code: &[u8], address: u64) -> Vec<u64>;
    fn starts_with_syscall(&self, code: &[u8]) -> bool;
    /// Whether this is the function to which `makecontext` has a coroutine return.
    fn ends_coroutine(&self, code: &[u8]) -> bool;
    /// Offsets that differ between versions of Go, from the code of `systemstack`, `asmcgocall` and `morestack`.
    /// The [`kind`]s of their rules say what these are.
    fn go_current_goroutine(&self, system_stack: &[u8]) -> Option<i16>;
    fn go_noted_goroutine(&self, c_call: &[u8]) -> Option<i16>;
    fn go_saved_link(&self, more_stack: &[u8]) -> Option<i16>;
}

pub struct Executed {
    pub bytes: u64,
    pub flow: Flow,
    /// For a jump, or a call that may not return: whether what follows is likely to be more of the same function.
    pub may_go_on: bool,
}

/// The code to which a signal's handler returns.
pub struct Trampoline {
    pub code: &'static [u8],
    /// For how much of it the saved registers lie at `context` from the stack pointer.
    pub bytes: u64,
    pub context: i32,
}

impl Trampoline {
    pub const fn whole(code: &'static [u8], context: i32) -> Self {
        Self { code, bytes: code.len() as u64, context }
    }

    pub fn rule(&self) -> Rule {
        Rule::new(kind::SIGNAL, 0, self.context)
    }
}
