//! locks.c, with the locks of Rust.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Condvar, Mutex, RwLock, mpsc};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

static MUTEX: Mutex<()> = Mutex::new(());
static RWLOCK: RwLock<()> = RwLock::new(());
static PARKING_LOT: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

static WAITED: AtomicU64 = AtomicU64::new(0);
static BEHIND_SLOW: AtomicU64 = AtomicU64::new(0);
static SLOW_HELD: AtomicU64 = AtomicU64::new(0);
static IS_DONE: AtomicBool = AtomicBool::new(false);

#[inline(never)]
fn slow_holder<Guard>(take: impl Fn() -> Guard) {
    for _ in 0..25 {
        let (guard, start) = (take(), Instant::now());
        sleep(Duration::from_millis(30));
        SLOW_HELD.fetch_add(start.elapsed().as_nanos() as u64, SeqCst);
        drop(guard);
        sleep(Duration::from_millis(4));
    }
    IS_DONE.store(true, SeqCst);
}

#[inline(never)]
fn quick_holder<Guard>(take: impl Fn() -> Guard) {
    while !IS_DONE.load(SeqCst) {
        let (held, start) = (SLOW_HELD.load(SeqCst), Instant::now());
        let guard = take();
        let waited = start.elapsed().as_nanos() as u64;
        WAITED.fetch_add(waited, SeqCst);
        BEHIND_SLOW.fetch_add(waited.min(SLOW_HELD.load(SeqCst) - held), SeqCst);
        drop(guard);
        sleep(Duration::from_millis(1));
    }
}

fn contend<Slow, Quick>(slow: impl Fn() -> Slow, quick: impl Fn() -> Quick + Copy + Send) {
    thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(move || quick_holder(quick))));
        slow_holder(slow);
    });
}

fn main() {
    let (_work, queue) = mpsc::channel::<()>();
    thread::spawn(move || queue.recv());
    thread::spawn(|| drop(Condvar::new().wait(Mutex::new(()).lock().unwrap())));
    match std::env::args().nth(1).as_deref() {
        Some("mutex") => contend(|| MUTEX.lock(), || MUTEX.lock()),
        Some("rwlock") => contend(|| RWLOCK.write(), || RWLOCK.read()),
        Some("writers") => contend(|| RWLOCK.write(), || RWLOCK.write()),
        _ => contend(|| PARKING_LOT.lock(), || PARKING_LOT.lock()),
    }
    eprintln!("{WAITED:?} ns waited, {BEHIND_SLOW:?} ns behind the slow holder");
}
