//! Collects the symbols of code, or of data, from ELF symbol tables.

use std::ops::Range;

use bytes::Bytes;
use object::elf::{STB_GLOBAL, STB_LOCAL, STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, STT_OBJECT};
use object::read::elf::{ElfFile, FileHeader, Sym, SymbolTable as ElfSymbols};
use object::{Architecture, Endianness, Object, ObjectSection};

use super::table::{Symbol, SymbolTable, binding};
use crate::binary::{Elf, is_code};
use crate::cursor::Cursor;

#[derive(Default)]
pub struct Collector {
    symbols: Vec<Symbol>,
    strings: Vec<Bytes>,
    descriptors: Option<Descriptors>,
    wants_data: bool,
}

/// `.opd`. On PPC64 ELFv1 a function's symbol points at a descriptor there, which points at the
/// code. Only the runtime image has the content.
struct Descriptors {
    addresses: Range<u64>,
    bytes: Bytes,
    swapped: bool,
}

impl Collector {
    pub fn for_image(runtime: &Elf) -> Self {
        let descriptors = || {
            let object =
                runtime.object().filter(|object| object.architecture() == Architecture::PowerPc64)?;
            let addresses = runtime.section_range(&object.section_by_name(".opd")?);
            let swapped = object.is_little_endian() != cfg!(target_endian = "little");
            Some(Descriptors { addresses, bytes: runtime.section(".opd")?, swapped })
        };
        Self { descriptors: descriptors(), ..Self::default() }
    }

    pub fn for_data() -> Self {
        Self { wants_data: true, ..Self::default() }
    }

    /// Adds `.symtab` and `.dynsym`.
    pub fn add(&mut self, elf: &Elf) {
        let Some(object) = elf.object() else { return };
        let mut code = vec![None];
        code.extend(
            object
                .sections()
                .map(|section| (is_code(&section) != self.wants_data).then(|| elf.section_range(&section))),
        );
        match &object {
            object::File::Elf32(file) => self.add_file(elf, file, &code),
            object::File::Elf64(file) => self.add_file(elf, file, &code),
            _ => {}
        }
    }

    fn add_file<H: FileHeader<Endian = Endianness>>(
        &mut self,
        elf: &Elf,
        file: &ElfFile<H>,
        code: &[Option<Range<u64>>],
    ) {
        // `strip -x` leaves a table without the static functions.
        let has_statics = file
            .elf_symbol_table()
            .iter()
            .any(|symbol| symbol.st_type() == STT_FUNC && symbol.st_bind() == STB_LOCAL);
        self.add_table(elf, file, file.elf_symbol_table(), code, has_statics);
        self.add_table(elf, file, file.elf_dynamic_symbol_table(), code, false);
    }

    /// `is_complete` says that the table has every function, so that one ends where the next begins.
    fn add_table<H: FileHeader<Endian = Endianness>>(
        &mut self,
        elf: &Elf,
        file: &ElfFile<H>,
        table: &ElfSymbols<H>,
        code: &[Option<Range<u64>>],
        is_complete: bool,
    ) {
        let Ok(strings) = file.section_by_index(table.string_section()).and_then(|section| section.data())
        else {
            return;
        };
        let endian = file.endian();
        // The low bit of an ARM function's address says which instruction set it is in.
        let mask = if file.architecture() == Architecture::Arm { !1 } else { !0 };
        let symbols = table.enumerate().filter_map(|(index, symbol)| {
            let (name, size) = (symbol.st_name(endian), symbol.st_size(endian).into());
            let is_label = || !matches!(strings.get(name as usize), Some(b'$' | b'.'));
            let is_function = matches!(symbol.st_type(), STT_FUNC | STT_GNU_IFUNC);
            let is_code = is_function || (symbol.st_type() == STT_NOTYPE && is_label());
            (name != 0 && if self.wants_data { symbol.st_type() == STT_OBJECT && size > 0 } else { is_code })
                .then_some(())?;
            let section = table.symbol_section(endian, symbol, index).ok()??.0;
            let value = elf.symbol_base(section).wrapping_add(symbol.st_value(endian).into()) & mask;
            let (start, limit) = match self.descriptors.as_ref().filter(|opd| opd.addresses.contains(&value))
            {
                Some(opd) => {
                    let start =
                        Cursor::new(opd.bytes.get((value - opd.addresses.start) as usize..)?, opd.swapped)
                            .u64()?;
                    (start, code.iter().flatten().find(|section| section.contains(&start))?.end)
                }
                None => (value, code.get(section)?.as_ref().filter(|section| section.contains(&value))?.end),
            };
            Some(Symbol {
                start,
                end: if size == 0 && is_complete {
                    limit
                } else {
                    start.saturating_add(size.max(1)).min(limit)
                },
                name,
                strings: self.strings.len() as u16,
                binding: match symbol.st_bind() {
                    STB_GLOBAL => binding::GLOBAL,
                    STB_LOCAL => binding::LOCAL,
                    _ => binding::WEAK,
                },
                has_size: (size != 0).into(),
            })
        });
        let mut symbols: Vec<_> = symbols.collect();
        self.symbols.append(&mut symbols);
        self.strings.push(elf.bytes.slice_ref(strings));
    }

    pub fn finish(self) -> SymbolTable {
        SymbolTable::new(self.symbols, self.strings)
    }
}
