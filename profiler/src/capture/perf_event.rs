//! `perf_event_open`, and what can be done with its descriptor.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use perf_event_open_sys::ioctls;

use super::descriptors::Descriptor;
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::sys::*;

/// What an event watches.
#[derive(Clone, Copy, Debug)]
pub enum Scope<'a> {
    /// Zero is the calling thread.
    Thread(u32),
    Cgroup(BorrowedFd<'a>),
    Everything,
}

pub struct PerfEvent(Descriptor);

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An event that counts nothing, on the clock that all of ours use. Anyone may open it on themselves.
pub fn dummy() -> Attr {
    Attr {
        kind: PERF_TYPE_SOFTWARE,
        config: PERF_COUNT_SW_DUMMY.into(),
        flags: flag::DISABLED | flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV | flag::USE_CLOCKID,
        clockid: libc::CLOCK_MONOTONIC,
        ..Attr::default()
    }
}

pub fn cpu_exists(cpu: u32) -> bool {
    PerfEvent::open(&dummy(), Scope::Thread(0), Some(cpu), None).is_ok()
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

impl PerfEvent {
    pub fn open(attr: &Attr, scope: Scope, cpu: Option<u32>, leader: Option<&Self>) -> io::Result<Self> {
        let mut attr = Attr { size: size_of::<Attr>() as u32, ..*attr };
        let (pid, flags) = match scope {
            Scope::Thread(tid) => (tid.cast_signed(), 0),
            Scope::Cgroup(folder) => (folder.as_raw_fd(), PERF_FLAG_PID_CGROUP),
            Scope::Everything => (-1, 0),
        };
        let (cpu, leader) =
            (cpu.map_or(-1, u32::cast_signed), leader.map_or(-1, |leader| leader.as_fd().as_raw_fd()));
        // SAFETY: the kernel reads `attr.size` bytes, and returns a descriptor that nobody else owns.
        unsafe {
            let flags = libc::c_ulong::from(flags | PERF_FLAG_FD_CLOEXEC);
            let fd = checked(perf_event_open_sys::perf_event_open(
                (&raw mut attr).cast(),
                pid,
                cpu,
                leader,
                flags,
            ))?;
            Ok(Self(Descriptor::new(OwnedFd::from_raw_fd(fd), matches!(scope, Scope::Thread(1..)))))
        }
    }

    /// Applies to the events that were inherited from this one too.
    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        let request = if enabled { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: the request takes a number.
        self.0.with(move |own| checked(unsafe { request(own.as_raw_fd(), 0) })).map(drop)
    }

    pub fn set_period(&self, period: u64) -> io::Result<()> {
        // SAFETY: the request reads one `u64`.
        self.0
            .with(move |own| checked(unsafe { libc::ioctl(own.as_raw_fd(), PERIOD as _, &raw const period) }))
            .map(drop)
    }

    /// Sends its records to the ring of another event on the same CPU.
    pub fn redirect(&self, ring: BorrowedFd) -> io::Result<()> {
        // SAFETY: the request takes a number.
        checked(unsafe { ioctls::SET_OUTPUT(self.as_fd().as_raw_fd(), ring.as_raw_fd()) }).map(drop)
    }

    pub fn run_on_overflow(&self, program: BorrowedFd) -> io::Result<()> {
        // SAFETY: the request takes a number.
        checked(unsafe { ioctls::SET_BPF(self.as_fd().as_raw_fd(), program.as_raw_fd().cast_unsigned()) })
            .map(drop)
    }

    pub fn id(&self) -> io::Result<u64> {
        self.0.with(|own| {
            let mut id = 0;
            // SAFETY: the request writes one `u64`.
            checked(unsafe { ioctls::ID(own.as_raw_fd(), &raw mut id) }).map(|_| id)
        })
    }

    pub fn set_filter(&self, filter: &str) -> io::Result<()> {
        let filter = std::ffi::CString::new(filter)?;
        // SAFETY: the request reads a string.
        checked(unsafe { ioctls::SET_FILTER(self.as_fd().as_raw_fd(), filter.as_ptr().cast_mut()) }).map(drop)
    }

    /// Its count, with those of the events that were inherited from it, and what its `read_format` adds.
    pub fn read_words(&self) -> [u64; 3] {
        self.0.with(|own| {
            let mut words = [0; 3];
            // Only an event that could not be scheduled fails, and it has counted nothing.
            let _ = rustix::io::read(own, bytemuck::bytes_of_mut(&mut words));
            words
        })
    }
}
