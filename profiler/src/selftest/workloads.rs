//! Programs whose profile is known. They and their functions have the names that perf's have.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Workload {
    /// Spins in `noploop`
    Noploop,
    /// Spins in `test_loop`, on two threads
    Thloop,
    /// Spins in `leaf`, which `parent` calls
    Leafloop,
    /// Takes square roots in `sqrtloop`
    Sqrtloop,
}

static DONE: AtomicBool = AtomicBool::new(false);

pub fn run(workload: Workload, duration: Duration) {
    std::thread::spawn(move || {
        std::thread::sleep(duration);
        DONE.store(true, Ordering::Relaxed);
    });
    match workload {
        Workload::Noploop => noploop(),
        Workload::Thloop => std::thread::scope(|scope| {
            scope.spawn(test_loop);
            test_loop();
        }),
        Workload::Leafloop => leafloop(),
        Workload::Sqrtloop => sqrtloop(),
    }
}

/// `mark` makes each caller's code its own, so that the compiler does not merge them.
#[inline(always)]
fn spin(mark: u8) {
    while !DONE.load(Ordering::Relaxed) {
        black_box(mark);
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
fn noploop() {
    spin(1);
}

#[inline(never)]
#[unsafe(no_mangle)]
fn test_loop() {
    spin(2);
}

#[inline(never)]
#[unsafe(no_mangle)]
fn leaf() {
    spin(3);
}

#[inline(never)]
#[unsafe(no_mangle)]
fn parent() {
    leaf();
    // Keeps the call from becoming a jump, here and below.
    black_box(4);
}

#[inline(never)]
#[unsafe(no_mangle)]
fn leafloop() {
    parent();
    black_box(5);
}

#[inline(never)]
#[unsafe(no_mangle)]
fn sqrtloop() {
    let mut number = 2.0f64;
    while !DONE.load(Ordering::Relaxed) {
        number = black_box(number.sqrt() + 2.0);
    }
}
