//! Starts the recorded command in two steps, so that events can be attached before it runs.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, anyhow};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};

use crate::text::printable;

pub struct Child {
    pid: Pid,
    name: String,
    /// Readable once it has exited.
    pub(super) pidfd: OwnedFd,
    /// A byte lets it go on. If this is closed instead, it exits.
    go: File,
    /// Gives `execvp`'s error, or nothing.
    failure: File,
}

/// The command could not be run. A shell would exit with `status`.
#[derive(Debug)]
pub struct CannotRun {
    pub status: u8,
    message: String,
}

impl std::fmt::Display for CannotRun {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl Child {
    /// `stdout_to_stderr` keeps its output out of a report that goes to a pipe or a file.
    pub fn fork(command: &[OsString], stdout_to_stderr: bool) -> Result<Self> {
        let words =
            command.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<Vec<_>, _>>()?;
        let arguments: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
        let ((wait, go), (failure, report)) =
            (pipe_with(PipeFlags::CLOEXEC)?, pipe_with(PipeFlags::CLOEXEC)?);
        // SAFETY: the child makes only calls that are safe after `fork`, and never returns.
        let pid = unsafe {
            // If this is ignored, the kernel throws the child's exit status away.
            let inherited = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            let pid = libc::fork();
            if pid == 0 {
                libc::signal(libc::SIGCHLD, inherited);
                libc::close(go.as_raw_fd());
                // Rust's runtime ignores it, and that would be inherited.
                libc::signal(libc::SIGPIPE, libc::SIG_DFL);
                if stdout_to_stderr {
                    libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO);
                }
                if libc::read(wait.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1) == 1 {
                    libc::execvp(arguments[0], arguments.as_ptr());
                    libc::write(report.as_raw_fd(), libc::__errno_location().cast(), size_of::<i32>());
                }
                libc::_exit(127);
            }
            pid
        };
        let pid = Pid::from_raw(pid.max(0))
            .ok_or_else(io::Error::last_os_error)
            .context("cannot start a process")?;
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        Ok(Self {
            pid,
            name: printable(words[0].as_bytes()).into_owned(),
            pidfd,
            go: go.into(),
            failure: failure.into(),
        })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().cast_unsigned()
    }

    /// Lets it call `execvp`, and waits for the outcome.
    pub fn release(&mut self) -> Result<()> {
        self.go.write_all(&[1]).context("the command ended before it could start")?;
        let mut errno = [0; 4];
        if self.failure.read_exact(&mut errno).is_err() {
            return Ok(());
        }
        let error = io::Error::from_raw_os_error(i32::from_ne_bytes(errno));
        let (status, cause) = match error.kind() {
            io::ErrorKind::NotFound if !self.name.contains('/') => {
                (127, "no such command in PATH".to_owned())
            }
            io::ErrorKind::NotFound => (127, "no such file, or its interpreter is missing".to_owned()),
            _ => (126, error.to_string()),
        };
        Err(anyhow!(CannotRun { status, message: format!("cannot run {}: {cause}", self.name) }))
    }

    /// Ends it before it has run.
    pub fn dismiss(self) {
        drop(self.go);
        // It cannot have been waited for.
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
    }

    pub(super) fn terminate(&self) {
        // It may have exited just now.
        let _ = rustix::process::kill_process(self.pid, Signal::TERM);
    }

    /// Its exit status as a shell gives it.
    pub(super) fn wait(self) -> u8 {
        let Ok(Some((_, status))) = rustix::process::waitpid(Some(self.pid), WaitOptions::empty()) else {
            return 1;
        };
        status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
    }
}
