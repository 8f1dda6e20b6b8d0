//! The functions of one program or library, from its runtime image and its debug image together.

use std::cell::OnceCell;
use std::ops::Range;

use super::elf_symbols::Collector;
use super::table::SymbolTable;
use crate::binary::go::GoTable;
use crate::binary::{Elf, frame_info, plt};
use crate::perfdata::extension::NamedRange;

pub struct Functions {
    runtime: Elf,
    symbols: SymbolTable,
    pub(super) go: Option<GoTable>,
    /// In order of address, as are the next.
    stubs: OnceCell<Vec<NamedRange<'static>>>,
    unwind_ranges: OnceCell<Vec<Range<u64>>>,
}

impl Functions {
    pub fn new(runtime: &Elf, debug: Option<&Elf>) -> Self {
        let mut collector = Collector::for_image(runtime);
        let mini_debug_info = || Elf::from_bytes(runtime.section(".gnu_debugdata")?).ok();
        collector.add(runtime);
        if let Some(debug) =
            debug.filter(|debug| debug.has_section(".symtab")).cloned().or_else(mini_debug_info)
        {
            collector.add(&debug);
        }
        Self {
            runtime: runtime.clone(),
            symbols: collector.finish(),
            go: GoTable::of(runtime),
            stubs: OnceCell::new(),
            unwind_ranges: OnceCell::new(),
        }
    }

    /// The function at a file offset, with its range in file offsets.
    pub fn at_offset(&self, offset: u64) -> Option<NamedRange<'_>> {
        let address = self.runtime.address_of(offset)?;
        let function = self.at_address(address)?;
        Some(NamedRange { start: offset.checked_sub(address - function.start)?, ..function })
    }

    /// The function at an ELF address.
    pub fn at_address(&self, address: u64) -> Option<NamedRange<'_>> {
        let symbol = self.symbols.find(address).filter(|symbol| !self.symbols.name(symbol).is_empty());
        if let Some(symbol) = symbol.filter(|symbol| symbol.has_size != 0) {
            return Some(self.symbols.range(symbol));
        }
        if let Some(function) = self.go.as_ref().and_then(|go| go.find(address)) {
            let Range { start, end } = function.addresses;
            return Some(NamedRange { start, size: end - start, name: function.name.into() });
        }
        if let Some(stub) =
            last_before(self.stubs(), address, |stub| stub.start).filter(|stub| stub.contains(address))
        {
            return Some(stub.clone());
        }
        let ranges = self.unwind_ranges.get_or_init(|| {
            self.runtime.object().map(|o| frame_info::function_ranges(&o)).unwrap_or_default()
        });
        let range =
            last_before(ranges, address, |range| range.start).filter(|range| range.contains(&address));
        match (symbol, range) {
            // A symbol without a size does not reach into the next function, even a nameless one.
            (Some(symbol), range) if range.is_none_or(|range| range.start <= symbol.start) => {
                Some(self.symbols.range(symbol))
            }
            (_, range) => range.map(|range| NamedRange::unnamed(range.start, range.end - range.start)),
        }
    }

    fn stubs(&self) -> &[NamedRange<'static>] {
        self.stubs.get_or_init(|| {
            let stubs = self.runtime.object().map(|object| plt::stubs(&object)).unwrap_or_default();
            let named = stubs.into_iter().filter_map(|plt::Stub { addresses, target }| {
                let name = match target {
                    plt::Target::Symbol(name) => name,
                    plt::Target::Resolver(at) => {
                        self.symbols.name(self.symbols.find(at).filter(|symbol| symbol.start == at)?)
                    }
                };
                Some(NamedRange {
                    start: addresses.start,
                    size: addresses.end - addresses.start,
                    name: [name, b"@plt"].concat().into(),
                })
            });
            let mut named: Vec<_> = named.collect();
            named.sort();
            named
        })
    }
}

fn last_before<T>(sorted: &[T], address: u64, start: impl Fn(&T) -> u64) -> Option<&T> {
    sorted[..sorted.partition_point(|item| start(item) <= address)].last()
}
