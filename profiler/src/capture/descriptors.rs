//! Holds more descriptors than `ulimit -n` allows, as events on thousands of threads need.
//!
//! The limit is on one table of descriptors, and a thread can have a table of its own. So keepers take over
//! those that are only switched and read from then on, and do that on request.

use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::mpsc::{Sender, channel, sync_channel};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::JoinHandle;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Those that a keeper may take, and none has yet.
static MOVABLE: Mutex<Vec<Weak<Slot>>> = Mutex::new(Vec::new());

pub struct Descriptor(Arc<Slot>);

struct Slot {
    number: RawFd,
    /// In whose table that is, if not in the process's.
    keeper: OnceLock<Arc<Keeper>>,
}

type Job = Box<dyn FnOnce() + Send>;

struct Keeper {
    jobs: Option<Sender<Job>>,
    thread: Option<JoinHandle<()>>,
}

/// Raises the limit as far as it goes.
pub fn allow_many() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Gives all movable descriptors to a new keeper, if they fill half of the table. None of them may be borrowed.
pub fn make_room() {
    let mut movable = MOVABLE.lock().expect("nothing panics with the lock");
    if getrlimit(Resource::Nofile).current.is_none_or(|limit| (movable.len() as u64) < limit / 2) {
        return;
    }
    let slots: Vec<_> = movable.drain(..).filter_map(|slot| slot.upgrade()).collect();
    // Without a keeper, opening more will fail, and that error names the limit.
    let Some(keeper) = Keeper::start(slots.iter().map(|slot| slot.number).collect()).map(Arc::new) else {
        return;
    };
    for slot in slots.iter().filter(|slot| slot.keeper.set(keeper.clone()).is_ok()) {
        // SAFETY: the slot owned it, and from now on means the keeper's copy.
        unsafe { rustix::io::close(slot.number) };
    }
}

impl Descriptor {
    pub fn new(own: OwnedFd, is_movable: bool) -> Self {
        let slot = Arc::new(Slot { number: own.into_raw_fd(), keeper: OnceLock::new() });
        MOVABLE
            .lock()
            .expect("nothing panics with the lock")
            .extend(is_movable.then(|| Arc::downgrade(&slot)));
        Self(slot)
    }

    /// Runs `act` on a thread that has it.
    pub fn with<T: Send + 'static>(&self, act: impl FnOnce(BorrowedFd) -> T + Send + 'static) -> T {
        let Some(keeper) = self.0.keeper.get() else { return act(self.as_fd()) };
        let (number, (answer, answered)) = (self.0.number, sync_channel(1));
        // SAFETY: it is open in the keeper's table until the keeper ends.
        let job = move || _ = answer.send(act(unsafe { BorrowedFd::borrow_raw(number) }));
        keeper.jobs.as_ref().map(|jobs| jobs.send(Box::new(job)));
        answered.recv().expect("a keeper outlives its descriptors")
    }
}

impl AsFd for Descriptor {
    /// Only until [`make_room`], for one that is movable.
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(self.0.keeper.get().is_none(), "a keeper has this descriptor");
        // SAFETY: the slot owns it.
        unsafe { BorrowedFd::borrow_raw(self.0.number) }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.keeper.get().is_none() {
            // SAFETY: the slot owns it.
            unsafe { rustix::io::close(self.number) };
        }
    }
}

impl Keeper {
    fn start(mut kept: Vec<RawFd>) -> Option<Self> {
        let ((jobs, waiting), (ready, is_ready)) = (channel::<Job>(), sync_channel(1));
        kept.sort_unstable();
        let keep = move || {
            let close = |from: RawFd, to: RawFd| {
                // SAFETY: this thread uses no descriptors but the kept ones, and closes only its own copies.
                from > to || unsafe { libc::syscall(libc::SYS_close_range, from, to, 0) } == 0
            };
            let starts = [0].into_iter().chain(kept.iter().map(|number| number + 1));
            let mut others = starts.zip(kept.iter().map(|number| number - 1).chain([RawFd::MAX]));
            // SAFETY: as above. A signal's handler would use others, so none may run here.
            let is_apart = unsafe {
                let mut all = std::mem::zeroed();
                libc::sigfillset(&mut all);
                libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
                unshare_unsafe(UnshareFlags::FILES).is_ok()
            };
            if is_apart && others.all(|(from, to)| close(from, to)) && ready.send(()).is_ok() {
                waiting.into_iter().for_each(|job| job());
                // The end of a thread would close them only after it has been joined.
                close(0, RawFd::MAX);
            }
        };
        let thread = std::thread::Builder::new().stack_size(64 << 10).spawn(keep).ok();
        is_ready.recv().ok().map(|()| Self { jobs: Some(jobs), thread })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.jobs = None;
        self.thread.take().map(JoinHandle::join);
    }
}
