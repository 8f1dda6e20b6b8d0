//! Waits come far more often than new stacks do, so each distinct stack is named and judged once.

use std::cell::OnceCell;
use std::hash::BuildHasher;
use std::rc::Rc;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use profiler_common::ring::{Detail, wake};
use profiler_common::step::End;

use super::classify::Functions;
use crate::perfdata::framing::Origin;
use crate::record::stack::Stack;
use crate::record::stream::Stream;

/// Past this many, the stacks that no open wait has are forgotten.
const MAX_STACKS: usize = 1 << 16;

pub struct KnownStack {
    pub stack: Stack,
    /// Of the address space that its user frames are in.
    pub version: u64,
    pub functions: OnceCell<Functions>,
    hash: u64,
}

#[derive(Default)]
pub struct KnownStacks {
    /// Each with its stack as it came.
    table: HashTable<(Stack, Rc<KnownStack>)>,
    hasher: RandomState,
}

impl KnownStacks {
    pub fn intern(&mut self, stream: &mut Stream, origin: &Origin, raw: &Stack) -> Rc<KnownStack> {
        let version = stream
            .machine
            .space(origin.pid)
            .filter(|_| !raw.user.is_empty())
            .map_or(0, |space| space.version);
        let hash = self.hasher.hash_one((version, raw));
        let entry = self.table.entry(
            hash,
            |(stack, known)| known.version == version && stack == raw,
            |(_, known)| known.hash,
        );
        let new = || {
            let mut stack = raw.clone();
            let tracing = stack.kernel.iter().take_while(|&&address| is_tracing(stream, address)).count();
            // Without the kernel's names, nothing can be told apart.
            stack.kernel.drain(..if tracing < stack.kernel.len() { tracing } else { 0 });
            stream.add_names(origin, &stack);
            (raw.clone(), Rc::new(KnownStack { stack, version, functions: OnceCell::new(), hash }))
        };
        entry.or_insert_with(new).get().1.clone()
    }

    pub fn prune(&mut self) {
        if self.table.len() > MAX_STACKS {
            self.forget_unused();
        }
    }

    pub fn forget_unused(&mut self) {
        self.table.retain(|(_, known)| Rc::strong_count(known) > 1);
    }
}

/// Whether a frame is our own program, or the code that calls it.
fn is_tracing(stream: &Stream, address: u64) -> bool {
    const PREFIXES: [&[u8]; 4] = [b"bpf_", b"__bpf_", b"__traceiter_", b"trace_"];
    stream.kernel.core_name(address).is_none_or(|name| PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
}

/// Says whether a wake-up came from an interrupt, and then takes off the frames of the task that it hit.
pub fn keep_only_interrupt(stream: &Stream, detail: &Detail, stack: &mut Stack) -> bool {
    let is_entry =
        |address: &u64| stream.kernel.core_name(*address).is_some_and(|name| name.starts_with(b"asm_"));
    let is_fault =
        |address: &u64| stream.kernel.core_name(*address).is_some_and(|name| name.starts_with(b"asm_exc_"));
    // An interrupt from user space runs on the task's own stack, outside any system call. So does a fault.
    let from_user = detail.syscall < 0
        && detail.flags == 0
        && !stack.user.is_empty()
        && !stack.kernel.last().is_some_and(is_fault);
    if detail.flags != wake::INTERRUPT && !from_user {
        return false;
    }
    stack.kernel.truncate(stack.kernel.iter().position(is_entry).map_or(usize::MAX, |entry| entry + 1));
    stack.user.clear();
    stack.python.clear();
    stack.end = End::NoUserStack;
    true
}
