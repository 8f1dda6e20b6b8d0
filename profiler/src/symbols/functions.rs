//! The functions of one program or library, from its runtime image and its debug image together.

use std::cell::OnceCell;
use std::ops::Range;

use object::{Object, ObjectSymbol};

use super::elf_symbols::Collector;
use super::table::SymbolTable;
use crate::binary::go::{GoFunction, GoTable};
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
        let mini_debug_info = || Elf::from_packed(runtime.section(".gnu_debugdata")?).ok();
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

    /// All that have a name, with their aliases, by ELF address.
    pub fn all(&self) -> impl Iterator<Item = NamedRange<'_>> {
        let symbols = self
            .symbols
            .symbols
            .iter()
            .filter(|symbol| symbol.end > symbol.start)
            .map(|symbol| self.symbols.range(symbol));
        let in_go =
            self.go.iter().filter(|_| !self.runtime.has_section(".symtab")).flat_map(|go| go.functions());
        symbols.chain(in_go.map(|GoFunction { addresses, name, .. }| NamedRange {
            start: addresses.start,
            size: addresses.end - addresses.start,
            name: name.into(),
        }))
    }

    pub fn is_go(&self) -> bool {
        self.go.is_some()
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
        if let Some(rest) = self.rest_of_plt(address) {
            return Some(rest);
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
            (_, range) => range
                .map(|range| self.named_by_role(NamedRange::unnamed(range.start, range.end - range.start))),
        }
    }

    /// A stripped program that is started through the C library still begins at that library's `_start`.
    fn named_by_role(&self, function: NamedRange<'static>) -> NamedRange<'static> {
        let is_start = self.runtime.object().is_some_and(|object| {
            object.entry() == function.start
                && object
                    .dynamic_symbols()
                    .any(|symbol| symbol.is_undefined() && symbol.name() == Ok("__libc_start_main"))
        });
        if is_start { NamedRange { name: b"_start".into(), ..function } } else { function }
    }

    /// The code that calls the dynamic linker belongs to no one stub, and no debug file names it.
    fn rest_of_plt(&self, address: u64) -> Option<NamedRange<'static>> {
        let object = self.runtime.object()?;
        let (name, section) = plt::SECTIONS.iter().find_map(|name| {
            let section = self.runtime.section_range(&object.section_by_name(name)?);
            section.contains(&address).then_some((name, section))
        })?;
        let (before, after) =
            self.stubs().split_at(self.stubs().partition_point(|stub| stub.start <= address));
        let start = before.last().map_or(0, |stub| stub.start + stub.size).max(section.start);
        let end = after.first().map_or(u64::MAX, |stub| stub.start).min(section.end);
        Some(NamedRange { start, size: end - start, name: name.as_bytes().into() })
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

#[test]
fn the_first_entry_of_a_plt_has_a_name() {
    let own = Elf::open(&crate::binary::Root::Own, "/proc/self/exe".as_ref()).unwrap();
    let plt = own.section_range(&own.object().unwrap().section_by_name(".plt").unwrap());
    assert_eq!(*Functions::new(&own, None).at_address(plt.start + 6).unwrap().name, *b".plt");
}
