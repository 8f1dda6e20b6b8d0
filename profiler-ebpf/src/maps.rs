//! The maps and settings. User space sets the sizes that depend on the machine.

use aya_ebpf::Global;
use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::btf_maps::{Array, ArrayOfMaps, HashMap, LruHashMap, RingBuf};
use aya_ebpf::macros::btf_map;
use profiler_common::PAGE_SIZE;
use profiler_common::fetch::{Instruction, Machine};
use profiler_common::maps::{
    CHUNK_LINES, Counters, MAX_CHUNKS, Process, SEEN_CODE_SLOTS, Settings, TableLine,
};
use profiler_common::python::Interpreter;

use crate::walk::Scratch;

#[unsafe(no_mangle)]
// SAFETY: `Settings` is plain numbers.
pub static SETTINGS: Global<Settings> = Global::new(unsafe { core::mem::zeroed() });

/// Reads one field of [`SETTINGS`], which the verifier then knows as a constant.
macro_rules! setting {
    ($($field:ident).+) => {{
        let settings = (&raw const $crate::maps::SETTINGS).cast::<profiler_common::maps::Settings>();
        // SAFETY: `Global` is transparent, and nothing writes to it once the program is loaded.
        unsafe { (&raw const (*settings).$($field).+).read_volatile() }
    }};
}
pub(crate) use setting;

const MMAPABLE: usize = BPF_F_MMAPABLE as usize;

pub type Ring = RingBuf<(), PAGE_SIZE>;

/// A ring for each CPU: in an NMI, a shared ring only tries its lock, and drops the sample.
#[btf_map]
pub static RINGS: ArrayOfMaps<Ring, 1> = ArrayOfMaps::new();

/// By CPU and program. Not a per-CPU array, whose values may not be this large. The flag aligns it.
#[btf_map]
pub static SCRATCH: Array<Scratch, 1, MMAPABLE> = Array::new();

/// By CPU.
#[btf_map]
pub static COUNTERS: Array<Counters, 1, MMAPABLE> = Array::new();

/// All unwind tables, end to end. User space adds chunks as it needs them, and writes through a mapping.
#[btf_map]
pub static TABLES: ArrayOfMaps<Array<TableLine, CHUNK_LINES, MMAPABLE>, MAX_CHUNKS> = ArrayOfMaps::new();

/// By pid, as the recorder sees it.
#[btf_map]
pub static PROCESSES: HashMap<u32, Process, 8192, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

/// By pid too. User space adds one as soon as it is mapped.
#[btf_map]
pub static PYTHONS: HashMap<u32, Interpreter, 8192, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

/// Each slot has the last key of Python code that fell on it.
#[btf_map]
pub static SEEN_CODE: Array<u64, { SEEN_CODE_SLOTS as usize }, MMAPABLE> = Array::new();

/// A byte of flags for each thread id, as the recorder sees them.
#[btf_map]
pub static THREADS: Array<[u8; 8], 1, MMAPABLE> = Array::new();

/// The tables of sites, and their instructions.
#[btf_map]
pub static CODE: Array<Instruction, 1, MMAPABLE> = Array::new();

#[btf_map]
pub static MACHINES: Array<Machine, 1, MMAPABLE> = Array::new();

/// By pid, id and frame: a time and a word.
#[btf_map]
pub static MARKS: LruHashMap<[u64; 2], [u64; 2], 1> = LruHashMap::new();
