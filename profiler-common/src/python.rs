//! Walks the frames of a CPython thread. The kernel runs this on the current thread, and user space on
//! one that sleeps.
//!
//! All that it reads is the process's own memory, which may be half updated or made up. So each walk is
//! bounded, and only an object of the code type makes a frame.

use bytemuck::{Pod, Zeroable};

use crate::ring::{Head, kind};

/// A little more than the interpreter's own default limit on recursion.
pub const MAX_FRAMES: usize = 1024;
/// How many thread states and interpreters are searched.
pub const MAX_THREADS: u32 = 8192;
/// Of a function's name, its file's name and its table of lines.
pub const MAX_PART_BYTES: [usize; 3] = [2047, 4095, 16383];
const CODE_BYTES: usize = (MAX_PART_BYTES[0] + MAX_PART_BYTES[1] + MAX_PART_BYTES[2]).next_multiple_of(8);

// What all supported versions agree on.
const OBJECT_TYPE: u8 = 8;
const OBJECT_LENGTH: u8 = 16;
const OBJECT_HASH: u8 = 24;
const BYTES_DATA: u8 = 32;
const TEXT_STATE: u8 = 32;
const THREAD_NEXT: u8 = 8;
const FRAME_INSTRUCTION: u8 = 56;
const FRAME_BYTES: u8 = 80;
/// From this owner on, a frame only marks where the evaluator was entered, and lies on the C stack.
const ENTRY_OWNER: u8 = 3;
/// Where a code object points to its name, its file's name and its table of lines.
const CODE_PARTS: [u8; 3] = [128, 112, 136];

pub trait Memory {
    /// Says whether it could.
    ///
    /// # Safety
    /// `into` must have room for `length` bytes.
    unsafe fn read(&self, address: u64, into: *mut u8, length: u32) -> bool;

    /// The verifier needs this said in its own way.
    fn at_most(&self, length: u64, limit: usize) -> usize {
        length.min(limit as u64) as usize
    }
}

/// Byte offsets in the structures of one version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    pub interpreter_next: u16,
    pub interpreter_threads: u16,
    pub thread_id: u8,
    /// Of the current frame or, before 3.13, of the `_PyCFrame` that points to it.
    pub thread_frame: u8,
    /// In that. See [`Self::ABSENT`].
    pub c_frame_current: u8,
    /// Only for 3.11, where nothing else tells where the evaluator was entered.
    pub c_frame_previous: u8,
    pub frame_code: u8,
    pub frame_previous: u8,
    pub frame_owner: u8,
    pub code_first_line: u8,
    /// Of the number that tells a code object from an earlier one at its address.
    pub code_version: u8,
    pub code_first_traceable: u8,
    pub code_instructions: u8,
    /// Of the characters in an ASCII string, and in any other.
    pub ascii_data: u8,
    pub text_data: u8,
    pub unused: [u8; 7],
}

impl Layout {
    pub const ABSENT: u8 = u8::MAX;
}

/// The CPython in one process.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Interpreter {
    /// The address of the pointer to the first interpreter state.
    pub list: u64,
    pub code_type: u64,
    pub layout: Layout,
}

/// Either part may be absent, and is then zero.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    /// As in [`Code::key`].
    pub code: u64,
    /// In units of two bytes.
    pub instruction: u32,
    /// If the evaluator was entered for the frames up to this one: the low half of an address in that
    /// call's native frame, with the lowest bit set.
    pub entry: u32,
}

/// A ring record, which comes just before the sample with its time and thread. Its [`Frame`]s follow,
/// innermost first, and then the low half of the stack pointer of each native frame that the kernel unwound.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Stack {
    pub head: Head,
    pub frames: u64,
}

/// A ring record about a code object. Its time is zero, so that it comes before all that needs it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Code {
    pub head: Head,
    /// Stands for this object, in this process, with this content.
    pub key: u64,
    pub first_line: u32,
    /// Of the parts that follow, in the order of [`MAX_PART_BYTES`].
    pub lengths: [u16; 3],
    /// The bytes of a character in each.
    pub widths: [u8; 3],
    pub unused: [u8; 3],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CodeRecord {
    pub code: Code,
    pub parts: [u8; CODE_BYTES],
}

/// The start of one of the process's structures.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Block([u64; 32]);

impl Block {
    #[inline(always)]
    fn load(&mut self, memory: &impl Memory, address: u64, length: u8) -> bool {
        // A bad address would cost a page fault.
        // SAFETY: a block has 256 bytes.
        address >> 16 != 0 && unsafe { memory.read(address, self.0.as_mut_ptr().cast(), length.into()) }
    }

    /// The field at `offset`, in the low bits.
    #[inline(always)]
    fn at(&self, offset: u8) -> u64 {
        self.0[usize::from(offset / 8)] >> (offset % 8 * 8)
    }
}

/// All that a walk remembers. In the kernel it lies in a map, so the verifier has few paths to follow.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Walker {
    /// Of the last step.
    pub frame: Frame,
    /// The thread state that was tried last.
    pub thread: u64,
    /// Tells this process from all others.
    seed: u64,
    /// As the process sees it.
    thread_id: u64,
    next_interpreter: u64,
    next_thread: u64,
    next_frame: u64,
    /// For 3.11: the `_PyCFrame` of this call of the evaluator, and that of the one outside it with its frame.
    c_frame: u64,
    outer_c_frame: u64,
    outer_frame: u64,
    code: Block,
    other: Block,
}

impl Walker {
    #[inline(always)]
    pub fn begin(&mut self, seed: u64, thread_id: u32) {
        (self.seed, self.thread_id, self.next_frame) = (seed, thread_id.into(), 0);
    }

    #[inline(always)]
    pub fn has_frames_left(&self) -> bool {
        self.next_frame != 0
    }

    /// Has the walk start in this thread state, if that is the thread's own and runs any code.
    #[inline(always)]
    pub fn try_thread(&mut self, python: &Interpreter, memory: &impl Memory, thread: u64) {
        let layout = &python.layout;
        (self.thread, self.next_thread) = (thread, 0);
        if !self.other.load(memory, thread, layout.thread_id | 7) {
            return;
        }
        self.next_thread = self.other.at(THREAD_NEXT);
        if self.other.at(layout.thread_id) as u32 != self.thread_id as u32 {
            return;
        }
        self.next_frame = self.other.at(layout.thread_frame);
        if layout.c_frame_current != Layout::ABSENT {
            self.enter_c_frame(layout, memory, self.next_frame);
        }
    }

    #[inline(always)]
    fn enter_c_frame(&mut self, layout: &Layout, memory: &impl Memory, c_frame: u64) {
        self.c_frame = c_frame;
        self.next_frame = self.word(memory, c_frame.wrapping_add(layout.c_frame_current.into()));
        if layout.c_frame_previous != Layout::ABSENT {
            self.outer_c_frame = self.word(memory, c_frame.wrapping_add(layout.c_frame_previous.into()));
            self.outer_frame =
                self.word(memory, self.outer_c_frame.wrapping_add(layout.c_frame_current.into()));
        }
    }

    /// Zero if it cannot be read.
    #[inline(always)]
    fn word(&mut self, memory: &impl Memory, address: u64) -> u64 {
        if self.other.load(memory, address, 8) { self.other.at(0) } else { 0 }
    }

    /// The interpreter's own variable for the current thread is empty without the GIL, so lists are searched.
    #[inline(always)]
    pub fn begin_search(&mut self, python: &Interpreter, memory: &impl Memory) {
        (self.next_interpreter, self.next_thread) = (self.word(memory, python.list), 0);
    }

    /// Says whether the search goes on.
    #[inline(always)]
    pub fn search(&mut self, python: &Interpreter, memory: &impl Memory) -> bool {
        if self.next_thread != 0 {
            self.try_thread(python, memory, self.next_thread);
            return !self.has_frames_left();
        }
        let state = self.next_interpreter;
        self.next_thread = self.word(memory, state.wrapping_add(python.layout.interpreter_threads.into()));
        self.next_interpreter = self.word(memory, state.wrapping_add(python.layout.interpreter_next.into()));
        state != 0
    }

    /// Fills [`Self::frame`], and says whether it could.
    #[inline(always)]
    pub fn step(&mut self, python: &Interpreter, memory: &impl Memory) -> bool {
        let (layout, address) = (&python.layout, self.next_frame);
        if !self.other.load(memory, address, FRAME_BYTES) {
            return false;
        }
        self.frame = Frame::zeroed();
        self.next_frame = self.other.at(layout.frame_previous);
        if self.other.at(layout.frame_owner) as u8 >= ENTRY_OWNER {
            self.frame.entry = address as u32 | 1;
            return true;
        }
        // Since 3.14 the low bits say how the reference is counted.
        let code = self.other.at(layout.frame_code) & !7;
        let offset =
            self.other.at(FRAME_INSTRUCTION).wrapping_sub(code.wrapping_add(layout.code_instructions.into()));
        if !self.code.load(memory, code, layout.code_instructions)
            || self.code.at(OBJECT_TYPE) != python.code_type
        {
            return false;
        }
        // Python's own tracebacks leave out a frame that is still being set up.
        let instruction = offset / 2;
        if instruction >= u64::from(self.code.at(layout.code_first_traceable) as u32)
            && instruction < self.code.at(OBJECT_LENGTH)
        {
            self.frame.instruction = instruction as u32;
            self.frame.code = self.key(layout, memory, code) | 1;
        }
        if layout.c_frame_previous != Layout::ABSENT && self.next_frame == self.outer_frame {
            self.frame.entry = self.c_frame as u32 | 1;
            self.enter_c_frame(layout, memory, self.outer_c_frame);
        }
        true
    }

    /// Code that is made at run time is freed too, and the next then gets the very same addresses.
    #[inline(always)]
    fn key(&mut self, layout: &Layout, memory: &impl Memory, code: u64) -> u64 {
        let mut key = mix(mix(self.seed, code), self.code.at(layout.code_first_line) << 32);
        if layout.code_version != Layout::ABSENT {
            return mix(mix(key, self.code.at(layout.code_version) << 32), self.code.at(CODE_PARTS[0]));
        }
        key = self.mix_content(key, memory, CODE_PARTS[0], layout.ascii_data);
        key = self.mix_content(key, memory, CODE_PARTS[1], layout.ascii_data);
        self.mix_content(key, memory, CODE_PARTS[2], BYTES_DATA)
    }

    /// Mixes in the length, the hash and the first bytes of a string that the code object points to.
    #[inline(always)]
    fn mix_content(&mut self, mut key: u64, memory: &impl Memory, part: u8, data: u8) -> u64 {
        const WORDS: u8 = 4;
        let (object, data) = (self.code.at(part), data % 64);
        // A short one may end just before a page that is not there.
        if !self.other.load(memory, object, data + 8 * WORDS) {
            return mix(key, object);
        }
        let length = self.other.at(OBJECT_LENGTH);
        key = mix(mix(key, length), self.other.at(OBJECT_HASH));
        for word in 0..WORDS {
            // What follows the end is another object's, and changes. Branches would multiply the verifier's paths.
            let left = length.wrapping_sub(8 * u64::from(word)).cast_signed();
            let (is_outside, is_full) = (left >> 63, 7i64.wrapping_sub(left) >> 63);
            let mask = (!(-1 << ((left & 7) * 8)) | is_full) & !is_outside;
            key = mix(key, self.other.at(data + 8 * word) & mask.cast_unsigned());
        }
        key
    }

    /// Describes the code of the last step. Gives the record's size, or zero if a part cannot be read.
    #[inline(always)]
    pub fn describe(&mut self, python: &Interpreter, memory: &impl Memory, record: &mut CodeRecord) -> usize {
        record.code.head = Head { time: 0, kind: kind::PYTHON_CODE, tid: 0 };
        (record.code.key, record.code.first_line) =
            (self.frame.code, self.code.at(python.layout.code_first_line) as u32);
        let mut add = || {
            let used = self.add_part::<0>(&python.layout, memory, record, 0)?;
            let used = self.add_part::<1>(&python.layout, memory, record, used)?;
            self.add_part::<2>(&python.layout, memory, record, used)
        };
        add().map_or(0, |used| size_of::<Code>() + used)
    }

    #[inline(always)]
    fn add_part<const PART: usize>(
        &mut self,
        layout: &Layout,
        memory: &impl Memory,
        record: &mut CodeRecord,
        used: usize,
    ) -> Option<usize> {
        const COMPACT: u64 = 1 << 5;
        const ASCII: u64 = 1 << 6;
        let object = self.code.at(CODE_PARTS[PART]);
        self.other.load(memory, object, TEXT_STATE + 1).then_some(())?;
        let state = self.other.at(TEXT_STATE);
        let (data, width) = match PART {
            2 => (BYTES_DATA, 1),
            _ if state & COMPACT == 0 => return None,
            _ => (if state & ASCII != 0 { layout.ascii_data } else { layout.text_data }, state >> 2 & 7),
        };
        let length = memory.at_most(self.other.at(OBJECT_LENGTH).wrapping_mul(width), MAX_PART_BYTES[PART]);
        (record.code.lengths[PART], record.code.widths[PART]) = (length as u16, width as u8);
        // SAFETY: there is room for each part at its longest.
        let is_read = unsafe {
            memory.read(object.wrapping_add(data.into()), record.parts.as_mut_ptr().add(used), length as u32)
        };
        is_read.then_some(used + length)
    }
}

#[inline(always)]
fn mix(key: u64, word: u64) -> u64 {
    let product = (key ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}
