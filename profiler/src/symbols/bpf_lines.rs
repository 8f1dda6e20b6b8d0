//! Source lines of BPF programs that are still loaded, which blazesym gets from the kernel's BTF.

use blazesym::MaybeDefault;
use blazesym::symbolize::source::{Kernel, Source};
use blazesym::symbolize::{Input, Symbolizer};

/// The file and line of each address in the program called `name`. Its name holds a hash of its code.
pub fn lines(name: &[u8], addresses: &[u64]) -> Vec<Option<(String, u32)>> {
    let source =
        Source::Kernel(Kernel { vmlinux: MaybeDefault::None, debug_syms: false, ..Kernel::default() });
    let symbolizer = Symbolizer::new();
    let line = |&address| {
        let symbol = symbolizer.symbolize_single(&source, Input::AbsAddr(address)).ok()?.into_sym()?;
        let is_same_program = name.ends_with(symbol.name.as_bytes());
        let place = symbol.code_info.filter(|_| is_same_program)?;
        Some((place.to_path().to_string_lossy().into_owned(), place.line?))
    };
    addresses.iter().map(line).collect()
}
