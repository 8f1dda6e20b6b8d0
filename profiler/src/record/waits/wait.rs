//! Who waits, and who ends a wait.

use std::rc::Rc;

use profiler_common::ring::{Detail, wake};

use super::known_stacks::KnownStack;
use crate::perfdata::framing::Origin;

/// A thread, and where it was.
#[derive(Clone)]
pub(super) struct Actor {
    pub origin: Origin,
    pub stack: Rc<KnownStack>,
    pub detail: Detail,
}

/// A thread that is off the CPU.
pub(super) struct Wait {
    pub thread: Actor,
    pub is_blocked: bool,
}

impl Actor {
    /// A wake-up from an interrupt has a cause in the kernel, and no thread behind it.
    pub fn is_interrupt(&self) -> bool {
        self.detail.flags == wake::INTERRUPT
    }
}
