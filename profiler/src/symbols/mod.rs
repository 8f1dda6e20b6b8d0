//! From an address to its frames: functions, inlined calls and source lines.

mod bpf_lines;
mod code;
mod demangle;
mod dwarf;
mod elf_symbols;
mod functions;
mod generated;
mod kallsyms;
mod kernel;
mod names;
mod resolver;
mod symbolizer;
mod table;
mod variables;

pub use self::code::{Code, Level};
pub use self::demangle::demangle;
pub use self::functions::Functions;
pub use self::kallsyms::{Kallsyms, KernelSymbol};
pub use self::kernel::{KernelFiles, RecordedKernel};
pub use self::names::{Detail, Frame, Function, FunctionId, Line, Names, Naming, Site, SiteId, Unnamed};
pub use self::symbolizer::Symbolizer;
pub use self::variables::Variables;
