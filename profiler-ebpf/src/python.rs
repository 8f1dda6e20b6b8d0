//! Sends the frames of a thread that runs CPython, and the names of code that user space has not seen.
//!
//! The names come from here because the process may be gone by the time that user space would look.

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::helpers::generated::{bpf_probe_read_kernel, bpf_probe_read_user, bpf_ringbuf_output};
use profiler_common::MAX_USER_FRAMES;
use profiler_common::maps::SEEN_CODE_SLOTS;
use profiler_common::python::{
    CodeRecord, Frame, Interpreter, MAX_FRAMES, MAX_THREADS, Memory, Stack, Walker,
};
use profiler_common::ring::{Head, kind};

use crate::maps::{PYTHONS, Ring, SEEN_CODE};
use crate::task::Task;
use crate::verifier::{Flow, forget_memory, opaque, repeat};
use crate::walk::Scratch;

const KNOWN_THREADS: usize = 256;

#[repr(C)]
pub struct PythonScratch {
    walker: Walker,
    /// By thread id: that, mixed with its process's identity, and the address of its state.
    threads: [[u64; 2]; KNOWN_THREADS],
    /// The record under construction: this and `frames`, with room for the stack pointers.
    stack: Stack,
    frames: [Frame; MAX_FRAMES + MAX_USER_FRAMES / 4],
    code: CodeRecord,
}

struct Live;

impl Memory for Live {
    #[inline(always)]
    unsafe fn read(&self, address: u64, into: *mut u8, length: u32) -> bool {
        // SAFETY: the caller vouches for the room, and the helper checks the source.
        unsafe { bpf_probe_read_user(into.cast(), length, address as _) == 0 }
    }

    #[inline(always)]
    fn at_most(&self, length: u64, limit: usize) -> usize {
        // Older verifiers do not carry what a comparison shows to a copy on the stack.
        opaque(length.min(limit as u64)) as usize % (limit + 1).next_power_of_two()
    }
}

struct Walk<'a> {
    scratch: &'a mut Scratch,
    python: &'a Interpreter,
    ring: &'a Ring,
}

/// The native frames must have been walked, or their registers taken.
#[inline(always)]
pub fn send_stack(scratch: &mut Scratch, ring: &Ring, task: Task) {
    // SAFETY: a value that is replaced meanwhile gives no frames, as its code type is not the process's.
    let Some(python) = (unsafe { PYTHONS.get(scratch.sample.pid) }) else { return };
    let walk = &mut Walk { scratch, python, ring };
    find_thread(walk, task.own_tid());
    forget_memory();
    walk.scratch.python.stack.frames = 0;
    repeat(MAX_FRAMES as u32, add_frame, walk);
    submit(walk.scratch, ring);
}

#[inline(always)]
fn find_thread(walk: &mut Walk, tid: u32) {
    let (identity, slot) = (walk.scratch.sample.identity, opaque(tid.into()) as usize % KNOWN_THREADS);
    let (key, own) = (identity ^ u64::from(tid), &mut walk.scratch.python);
    own.walker.begin(identity, tid);
    if own.threads[slot][0] == key {
        own.walker.try_thread(walk.python, &Live, own.threads[slot][1]);
    }
    forget_memory();
    if !own.walker.has_frames_left() {
        own.walker.begin_search(walk.python, &Live);
        repeat(MAX_THREADS, search, walk);
        let own = &mut walk.scratch.python;
        own.threads[slot] = [key, own.walker.thread];
    }
}

#[inline(never)]
extern "C" fn search(_: u32, walk: &mut Walk) -> Flow {
    if walk.scratch.python.walker.search(walk.python, &Live) { Flow::Continue } else { Flow::Break }
}

#[inline(never)]
extern "C" fn add_frame(_: u32, walk: &mut Walk) -> Flow {
    if !walk.scratch.python.walker.step(walk.python, &Live) {
        return Flow::Break;
    }
    forget_memory();
    let own = &mut walk.scratch.python;
    let Frame { code: key, instruction, entry } = own.walker.frame;
    own.frames[opaque(own.stack.frames) as usize % MAX_FRAMES] = Frame { code: key, instruction, entry };
    own.stack.frames += 1;
    let Some(seen) = SEEN_CODE.get_ptr_mut((key >> 32) as u32 % SEEN_CODE_SLOTS).filter(|_| key != 0) else {
        return Flow::Continue;
    };
    // SAFETY: a map value, which all programs read and write at once.
    if unsafe { seen.read_volatile() } != key {
        let bytes = own.walker.describe(walk.python, &Live, &mut own.code);
        walk.scratch.bytes_since_wakeup += bytes as u64;
        if bytes != 0 && output(walk.ring, (&raw const walk.scratch.python.code).cast(), bytes) {
            // SAFETY: as above.
            unsafe { seen.write_volatile(key) };
        }
    }
    Flow::Continue
}

#[inline(always)]
fn submit(scratch: &mut Scratch, ring: &Ring) {
    let frames = Live.at_most(scratch.python.stack.frames, MAX_FRAMES);
    if frames == 0 {
        return;
    }
    let head = scratch.sample.head;
    scratch.python.stack.head = Head { kind: kind::PYTHON_STACK, ..head };
    let native = if head.kind == kind::UNWOUND { scratch.used - scratch.first_user_word } else { 0 };
    let native_bytes = 4 * Live.at_most(native, MAX_USER_FRAMES);
    let pointers = &raw const scratch.stack_pointers[opaque(scratch.first_user_word) as usize % 256];
    // SAFETY: there is room for that many after the last frame.
    unsafe {
        bpf_probe_read_kernel(
            scratch.python.frames.as_mut_ptr().add(frames).cast(),
            native_bytes as u32,
            pointers.cast(),
        )
    };
    let bytes = size_of::<Stack>() + frames * size_of::<Frame>() + native_bytes;
    scratch.bytes_since_wakeup += bytes as u64;
    // User space counts a stack whose evaluator has no frames.
    output(ring, (&raw const scratch.python.stack).cast(), bytes);
}

#[inline(always)]
fn output(ring: &Ring, record: *const u8, bytes: usize) -> bool {
    let ring = core::ptr::from_ref(ring).cast_mut().cast();
    // SAFETY: the verifier checks that the record's map value holds that many bytes.
    unsafe { bpf_ringbuf_output(ring, record.cast_mut().cast(), bytes as u64, BPF_RB_NO_WAKEUP.into()) == 0 }
}
