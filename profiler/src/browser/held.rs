//! Holds back what is written to standard error while the screen is in use: messages, panics, and the
//! output of a command.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, MemfdFlags, OFlags};
use rustix::stdio::dup2_stderr;

/// Only the end of a command's output is kept.
const KEPT_BYTES: u64 = 1 << 20;

/// Passes it all on when it is dropped.
pub struct HeldOutput {
    original: OwnedFd,
    held: File,
}

impl HeldOutput {
    /// `None` if standard error goes elsewhere anyway.
    pub fn start() -> io::Result<Option<Self>> {
        if !io::stderr().is_terminal() {
            return Ok(None);
        }
        let original = io::stderr().as_fd().try_clone_to_owned()?;
        let held = File::from(rustix::fs::memfd_create("messages", MemfdFlags::CLOEXEC)?);
        rustix::fs::fcntl_setfl(&held, OFlags::APPEND)?;
        dup2_stderr(&held)?;
        Ok(Some(Self { original, held }))
    }

    /// Frees what is too old, and gives the offsets of the rest.
    pub fn trim(&self) -> std::ops::Range<u64> {
        let end = self.held.metadata().map_or(0, |about| about.len());
        let start = end.saturating_sub(KEPT_BYTES);
        if start > 0 {
            let _ = rustix::fs::fallocate(
                &self.held,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                0,
                start,
            );
        }
        start..end
    }
}

impl Drop for HeldOutput {
    fn drop(&mut self) {
        // There is nowhere to report a failure.
        let _ = dup2_stderr(&self.original);
        let kept = self.trim();
        let mut bytes = vec![0; (kept.end - kept.start) as usize];
        let _ = self.held.read_exact_at(&mut bytes, kept.start).and_then(|()| io::stderr().write_all(&bytes));
    }
}
