//! Tells contention from idling. The system call is the same for both, so mostly the stack must say.

use profiler_common::ring::{Detail, futex, syscall};

use super::wait::Actor;
use crate::capture::LockTracing;
use crate::locks::{self, Known, Role};
use crate::machine::ImageKind;
use crate::record::stream::Stream;
use crate::symbols::demangle;

/// A lock's own functions lie within so many frames of the system call.
const LOCKING_FRAMES: usize = 6;

/// What the functions of a stack say.
#[derive(Default)]
pub struct Functions {
    /// A function under which any wait is for a lock, and that lock's type.
    wait_in: Option<(Box<str>, &'static str)>,
    innermost: Option<Known>,
    is_in_glibc: bool,
    is_parking_lot: bool,
    is_rust_writer: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place<'a> {
    Futex {
        address: u64,
        is_shared: bool,
    },
    /// The inode's address and number are known unless the wait began before the recording.
    File {
        descriptor: u32,
        inode: Option<(u64, u64)>,
    },
    Function(&'a str),
    Gil,
}

pub struct Class<'a> {
    pub place: Place<'a>,
    /// `None` for a futex that only its waker may explain.
    pub kind: Option<&'static str>,
    pub is_idle: bool,
}

pub(super) fn functions<'a>(stream: &Stream, actor: &'a Actor, options: &LockTracing) -> &'a Functions {
    actor.stack.functions.get_or_init(|| {
        let stack = &actor.stack.stack;
        let mut found = Functions::default();
        let Some(space) = stream.machine.space(actor.origin.pid) else { return found };
        // 32-bit code enters the kernel through the vDSO.
        let is_in_vdso = |address: &&u64| {
            space
                .find(**address)
                .is_some_and(|mapping| stream.machine.images[mapping.image].kind == ImageKind::Vdso)
        };
        for (depth, &address) in stack.user.iter().skip_while(is_in_vdso).enumerate() {
            let Some(mapping) = space.find(address) else { continue };
            found.is_in_glibc |=
                depth == 0 && stream.machine.images[mapping.image].short_name() == "libc.so.6";
            let function = stream
                .files
                .get(mapping.image)
                .and_then(|file| file.functions().at_offset(mapping.offset_of(address)));
            let Some(name) = function.map(|function| demangle(&function.name)) else { continue };
            found.is_in_glibc &= depth > 0 || &*name != "syscall";
            let known = locks::known(&name, false);
            let chosen =
                options.wait_in.iter().any(|pattern| locks::is_like(&name, pattern)).then_some("function");
            if let Some(kind) =
                known.filter(|known| known.role == Role::WaitIn).map(|known| known.value).or(chosen)
            {
                found.wait_in.get_or_insert((name, kind));
            } else if depth < LOCKING_FRAMES && found.innermost.is_none() {
                found.innermost = known.filter(|known| known.role != Role::Inside);
                found.is_parking_lot = name.trim_start_matches('<').starts_with("parking_lot::");
                found.is_rust_writer = name.ends_with("::write_contended");
            }
        }
        // Python's joins, conditions and queues all sleep on its plain locks.
        let in_python = stack.python.first().and_then(|frame| stream.pythons.label(frame.function()));
        found.innermost = in_python.and_then(|label| locks::known(&label, false)).or(found.innermost);
        found
    })
}

/// `None` for a wait that has nothing to do with locks.
pub(super) fn classify<'a>(stream: &Stream, waiter: &'a Actor, options: &LockTracing) -> Option<Class<'a>> {
    let class = functions(stream, waiter, options).classify(&waiter.detail)?;
    match class.place {
        Place::Futex { address, .. } if stream.pythons.is_gil(waiter.origin.pid, address) => {
            // The mutex inside it is held for a few instructions, by waiters too.
            (class.kind != Some("mutex")).then_some(Class {
                place: Place::Gil,
                kind: Some(locks::GIL),
                is_idle: false,
            })
        }
        _ => Some(class),
    }
}

impl Functions {
    /// The type of lock that this stack releases, if it says.
    pub fn releases(&self) -> Option<&'static str> {
        self.innermost.filter(|known| known.role == Role::Release).map(|known| known.value)
    }

    fn classify(&self, call: &Detail) -> Option<Class<'_>> {
        /// Only 32-bit programs have it.
        const F_SETLKW64: u64 = 14;
        const SETLKW: [u64; 3] = [libc::F_SETLKW as u64, F_SETLKW64, libc::F_OFD_SETLKW as u64];
        let [first, second, third] = call.arguments;
        let file =
            Place::File { descriptor: first as u32, inode: (call.extra != 0).then_some((third, call.extra)) };
        let (place, kind) = match (&self.wait_in, call.syscall) {
            (Some((function, kind)), _) => (Place::Function(function), *kind),
            (_, syscall::FLOCK) => (file, "flock"),
            (_, syscall::FCNTL) if SETLKW.contains(&(second & 0xffff_ffff)) => (file, "fcntl"),
            (_, syscall::FUTEX | syscall::FUTEX_WAIT | syscall::FUTEX_WAITV) => {
                return self.classify_futex(call);
            }
            _ => return None,
        };
        Some(Class { place, kind: Some(kind), is_idle: false })
    }

    fn classify_futex(&self, call: &Detail) -> Option<Class<'_>> {
        let [mut address, operation, value] = call.arguments;
        let (operation, value) = if call.syscall == syscall::FUTEX {
            (operation as u32, value as u32)
        } else {
            (futex::WAIT_BITSET, 0)
        };
        let is_shared = operation & futex::PRIVATE == 0;
        let (kind, is_idle) =
            match (operation & futex::COMMAND, self.innermost.filter(|known| known.role != Role::Release)) {
                (futex::LOCK_PI | futex::LOCK_PI2, _) => (Some("pi-mutex"), false),
                (futex::WAIT, Some(Known { value: "barrier", .. })) => (Some("barrier"), true),
                // glibc's own lock, under a condition variable too. Its function is named only in the debug file.
                (futex::WAIT, _) if self.is_in_glibc && value == 2 => (Some("mutex"), false),
                (futex::WAIT | futex::WAIT_BITSET | futex::WAIT_REQUEUE_PI, Some(known)) => {
                    (Some(known.value), known.role == Role::Idle)
                }
                // Without that file, these leave no named frame: a join waits on the thread's id, a semaphore
                // on zero, and a mutex with a time limit on two.
                (futex::WAIT_BITSET, None) if self.is_in_glibc && value == 2 => (Some("mutex"), false),
                (futex::WAIT_BITSET, None) if self.is_in_glibc && is_shared && value > 2 => {
                    (Some("join"), true)
                }
                (futex::WAIT_BITSET, None) if self.is_in_glibc && value == 0 => (Some("semaphore"), false),
                // Rust's parked threads, however much is inlined.
                (futex::WAIT_BITSET, None) if value == u32::MAX => (Some("parked"), true),
                (futex::WAIT | futex::WAIT_BITSET | futex::WAIT_REQUEUE_PI, None) => (None, false),
                _ => return None,
            };
        if call.extra != 0 && (self.is_parking_lot || operation & futex::COMMAND != futex::WAIT) {
            address = call.extra;
        } else if kind == Some("rwlock") && self.is_in_glibc {
            // Readers and writers sleep on two words, eight bytes into the lock.
            address = (address & !7).wrapping_sub(8);
        } else if kind == Some("rwlock") && self.is_rust_writer {
            // They sleep on the lock's second word, and its readers on the first.
            address = address.wrapping_sub(4);
        }
        Some(Class { place: Place::Futex { address, is_shared }, kind, is_idle })
    }
}
