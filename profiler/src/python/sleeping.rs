//! Walks the Python frames of a thread that sleeps, through /proc.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytemuck::Zeroable;
use profiler_common::python::{CodeRecord, Frame, Interpreter, MAX_FRAMES, MAX_THREADS, Memory, Walker};

struct Process(File);

impl Memory for Process {
    unsafe fn read(&self, address: u64, into: *mut u8, length: u32) -> bool {
        // SAFETY: the caller vouches for the room.
        self.0
            .read_exact_at(unsafe { std::slice::from_raw_parts_mut(into, length as usize) }, address)
            .is_ok()
    }
}

/// `own_tid` is the thread's id in its own namespace. `take` gets the record of each frame's code.
pub fn walk_sleeping(
    python: &Interpreter,
    tid: u32,
    own_tid: u32,
    mut take: impl FnMut(&[u8]),
) -> Vec<Frame> {
    let Ok(memory) = File::open(format!("/proc/{tid}/mem")).map(Process) else { return Vec::new() };
    let (mut walker, mut record, mut frames) =
        (Walker::zeroed(), bytemuck::zeroed_box::<CodeRecord>(), Vec::new());
    walker.begin(tid.into(), own_tid);
    walker.begin_search(python, &memory);
    let _ = (0..MAX_THREADS).all(|_| walker.search(python, &memory));
    while frames.len() < MAX_FRAMES && walker.step(python, &memory) {
        frames.push(walker.frame);
        if walker.frame.code != 0 {
            let size = walker.describe(python, &memory, &mut record);
            take(&bytemuck::bytes_of(&*record)[..size]);
        }
    }
    frames
}
