//! Recognises CPython in a program or library by what it exports, and gives the layout of its version.

use std::ops::Range;

use object::elf::{FileHeader64, gnu_hash};
use object::read::elf::{ElfFile, Sym, VersionTable};
use object::{Endianness, Object, ObjectSegment};
use profiler_common::python::{Interpreter, Layout};

use crate::binary::Elf;

/// Where `_Py_DebugOffsets`, which begins the runtime's state since 3.13, has what may change in a minor release.
const DEBUG_FREE_THREADED: u64 = 16;
const DEBUG_LIST: u64 = 40;
const DEBUG_INTERPRETER_NEXT: u64 = 64;
const DEBUG_INTERPRETER_THREADS: u64 = 72;
/// Of `interpreters.head` before that.
const LIST: u64 = 40;

const PYTHON_3_11: Layout = Layout {
    interpreter_next: 0,
    interpreter_threads: 16,
    thread_id: 160,
    thread_frame: 56,
    c_frame_current: 8,
    c_frame_previous: 16,
    frame_code: 32,
    frame_previous: 48,
    frame_owner: 69,
    code_first_line: 72,
    code_version: Layout::ABSENT,
    code_first_traceable: 168,
    code_instructions: 184,
    ascii_data: 48,
    text_data: 72,
    unused: [0; 7],
};
const PYTHON_3_12: Layout = Layout {
    interpreter_threads: 72,
    thread_id: 144,
    c_frame_current: 0,
    c_frame_previous: Layout::ABSENT,
    frame_code: 0,
    frame_previous: 8,
    frame_owner: 70,
    code_first_line: 68,
    code_version: 92,
    code_first_traceable: 176,
    code_instructions: 192,
    ascii_data: 40,
    text_data: 56,
    ..PYTHON_3_11
};
const PYTHON_3_13: Layout = Layout {
    thread_id: 160,
    thread_frame: 72,
    c_frame_current: Layout::ABSENT,
    code_first_traceable: 184,
    code_instructions: 200,
    ..PYTHON_3_12
};
const PYTHON_3_14: Layout =
    Layout { frame_owner: 74, code_first_traceable: 192, code_instructions: 208, ..PYTHON_3_13 };

/// A file that holds the interpreter.
#[derive(Clone)]
pub enum Build {
    /// With the file's own addresses.
    Known(Loaded),
    /// What it is, such as `Python 3.15.0`.
    Unknown(String),
}

#[derive(Clone)]
pub struct Loaded {
    pub interpreter: Interpreter,
    /// `_PyRuntime`, whose only condition variables are those of the GIL.
    pub runtime: Range<u64>,
    pub evaluator: Range<u64>,
}

impl Loaded {
    pub fn moved_by(&self, bias: u64) -> Self {
        let moved = |range: &Range<u64>| range.start.wrapping_add(bias)..range.end.wrapping_add(bias);
        let Interpreter { list, code_type, layout } = self.interpreter;
        Self {
            interpreter: Interpreter {
                list: list.wrapping_add(bias),
                code_type: code_type.wrapping_add(bias),
                layout,
            },
            runtime: moved(&self.runtime),
            evaluator: moved(&self.evaluator),
        }
    }
}

type File<'a> = ElfFile<'a, FileHeader64<Endianness>>;

impl Build {
    /// Every mapped file is asked, so this reads only its hash table.
    pub fn of(elf: &Elf) -> Option<Self> {
        let file = File::parse(&*elf.bytes).ok()?;
        exported(&file, "Py_GetVersion")?;
        let Some(version) = exported(&file, "Py_Version").and_then(|at| word(&file, at.start)) else {
            return Some(Self::Unknown("a Python before 3.11".to_owned()));
        };
        let [level, micro, minor, major, ..] = version.to_le_bytes();
        let name = format!("Python {major}.{minor}.{micro}");
        let layout = match (major, minor) {
            // Layouts settle with the first release candidate.
            _ if level < 0xc0 => return Some(Self::Unknown(format!("an alpha or beta of {name}"))),
            (3, 11) => PYTHON_3_11,
            (3, 12) => PYTHON_3_12,
            (3, 13) => PYTHON_3_13,
            (3, 14) => PYTHON_3_14,
            _ => return Some(Self::Unknown(name)),
        };
        let loaded = load(&file, layout, minor >= 13);
        Some(loaded.map_or_else(|| Self::Unknown(format!("a free-threaded or altered {name}")), Self::Known))
    }
}

fn load(file: &File, mut layout: Layout, has_debug_offsets: bool) -> Option<Loaded> {
    let (runtime, mut list) = (exported(file, "_PyRuntime")?, LIST);
    if has_debug_offsets {
        let field = |offset: u64| word(file, runtime.start.checked_add(offset)?);
        (field(0)?.to_le_bytes() == *b"xdebugpy" && field(DEBUG_FREE_THREADED)? == 0).then_some(())?;
        list = field(DEBUG_LIST)?;
        layout.interpreter_next = field(DEBUG_INTERPRETER_NEXT)?.try_into().ok()?;
        layout.interpreter_threads = field(DEBUG_INTERPRETER_THREADS)?.try_into().ok()?;
    } else {
        // `--with-trace-refs` makes the head of every object longer.
        exported(file, "_Py_ForgetReference").is_none().then_some(())?;
    }
    let (list, code_type) = (runtime.start.checked_add(list)?, exported(file, "PyCode_Type")?.start);
    let evaluator = exported(file, "_PyEval_EvalFrameDefault")?;
    Some(Loaded { interpreter: Interpreter { list, code_type, layout }, runtime, evaluator })
}

fn exported(file: &File, name: &str) -> Option<Range<u64>> {
    let (endian, name, symbols) = (file.endian(), name.as_bytes(), file.elf_dynamic_symbol_table());
    let (table, _) = file.elf_section_table().gnu_hash(endian, file.data()).ok()??;
    let (_, symbol) = table.find(endian, name, gnu_hash(name), None, symbols, &VersionTable::default())?;
    let start = symbol.st_value(endian);
    (!symbol.is_undefined(endian)).then_some(start..start.checked_add(symbol.st_size(endian))?)
}

fn word(file: &File, address: u64) -> Option<u64> {
    let bytes = file.segments().find_map(|segment| segment.data_range(address, 8).ok()?)?;
    Some(u64::from_le_bytes(bytes.try_into().ok()?))
}
