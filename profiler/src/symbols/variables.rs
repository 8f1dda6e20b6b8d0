//! The static variables of one program or library.

use super::elf_symbols::Collector;
use super::table::SymbolTable;
use crate::binary::Elf;
use crate::perfdata::extension::NamedRange;

pub struct Variables(SymbolTable);

impl Variables {
    pub fn new(runtime: &Elf, debug: Option<&Elf>) -> Self {
        let mut collector = Collector::for_data();
        [Some(runtime), debug].into_iter().flatten().for_each(|elf| collector.add(elf));
        Self(collector.finish())
    }

    /// The variable at an ELF address.
    pub fn at(&self, address: u64) -> Option<NamedRange<'_>> {
        self.0.find(address).map(|symbol| self.0.range(symbol))
    }
}
