//! DWARF's tree of entries, as handles that follow references across units and files.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use addr2line::SplitDwarfLoad;
use gimli::constants::*;
use gimli::{AttributeValue, UnitHeader, UnitOffset, UnitRef};
use hashbrown::HashMap;
use rayon::prelude::*;

use crate::binary::debug_sections::{DebugSections, Reader};
use crate::binary::{Elf, Locator};
use crate::symbols::demangle;
use crate::text::{printable, printable_path};

/// Damaged DWARF may refer in circles.
pub const MAX_REFERENCES: usize = 64;

type LazyUnit = (UnitHeader<Reader>, OnceLock<Option<Unit>>);

pub struct DebugInfo {
    /// The file's own, and those of dwz's file. In order of offset.
    units: [Vec<LazyUnit>; 2],
    locator: Arc<Locator>,
    /// Last, so that it outlives the readers above.
    sections: DebugSections,
}

pub struct Unit {
    dwarf: Arc<gimli::Dwarf<Reader>>,
    own: gimli::Unit<Reader>,
    /// The part in the `.dwo` file, which has all but the lines.
    split: Option<(Arc<gimli::Dwarf<Reader>>, gimli::Unit<Reader>)>,
    is_shared: bool,
    rows: OnceLock<Vec<Row>>,
    functions: OnceLock<Vec<(Range<u64>, UnitOffset)>>,
}

/// A statement's first instruction.
#[derive(Clone, Copy)]
pub struct Row {
    pub address: u64,
    pub file: u64,
    pub line: u32,
    pub column: u32,
    pub ends_prologue: bool,
}

#[derive(Clone, Copy)]
pub struct Die<'a> {
    pub info: &'a DebugInfo,
    pub unit: &'a Unit,
    offset: UnitOffset,
    pub tag: DwTag,
}

impl PartialEq for Die<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.unit, other.unit) && self.offset == other.offset
    }
}

impl DebugInfo {
    pub fn load(runtime: &Elf, debug: Option<&Elf>, locator: Arc<Locator>) -> Option<Self> {
        let sections = DebugSections::load(runtime, debug, &locator, true)?;
        let headers = |dwarf: &gimli::Dwarf<Reader>| {
            let mut headers = dwarf.units();
            std::iter::from_fn(|| headers.next().ok()?).map(|header| (header, OnceLock::new())).collect()
        };
        Some(Self {
            units: [headers(&sections.dwarf), sections.dwarf.sup().map_or_else(Vec::new, headers)],
            locator,
            sections,
        })
    }

    fn unit(&self, is_shared: bool, index: usize) -> Option<&Unit> {
        let (header, unit) = self.units[usize::from(is_shared)].get(index)?;
        let load = || {
            let dwarf =
                if is_shared { self.sections.dwarf.sup.clone()? } else { self.sections.dwarf.clone() };
            let own = dwarf.unit(*header).ok()?;
            let split = self.split_part(&dwarf, &own);
            Some(Unit { dwarf, own, split, is_shared, rows: OnceLock::new(), functions: OnceLock::new() })
        };
        unit.get_or_init(load).as_ref()
    }

    fn split_part(
        &self,
        parent: &Arc<gimli::Dwarf<Reader>>,
        skeleton: &gimli::Unit<Reader>,
    ) -> Option<(Arc<gimli::Dwarf<Reader>>, gimli::Unit<Reader>)> {
        let dwo_id = skeleton.dwo_id?;
        let path = skeleton.dwo_name().ok()?.and_then(|name| parent.attr_string(skeleton, name).ok());
        let load = SplitDwarfLoad { dwo_id, comp_dir: skeleton.comp_dir, path, parent: parent.clone() };
        let dwarf = self.sections.split_unit(&load, &self.locator)?;
        let mut headers = dwarf.units();
        let mut unit = std::iter::from_fn(|| headers.next().ok()?)
            .filter_map(|header| dwarf.unit(header).ok())
            .find(|unit| unit.dwo_id == Some(dwo_id))?;
        unit.copy_relocated_attributes(skeleton);
        Some((dwarf, unit))
    }

    /// The top entry of each of the file's own units.
    pub fn roots(&self) -> impl ParallelIterator<Item = Die<'_>> {
        (0..self.units[0].len()).into_par_iter().filter_map(|index| self.root_of(self.unit(false, index)?))
    }

    /// The `.dwo` files that were not found, or are of another build. Safe to print.
    pub fn missing_parts(&self) -> Vec<String> {
        let name = |root: Die| {
            let Unit { dwarf, own, split: None, .. } = root.unit else { return None };
            let name = dwarf.attr_string(own, own.dwo_name().ok()??).ok()?;
            let parts = [own.comp_dir, Some(name)];
            let path: PathBuf = parts.iter().flatten().map(|part| OsStr::from_bytes(part.slice())).collect();
            Some(printable_path(&path).into_owned())
        };
        self.roots().filter_map(name).collect()
    }

    fn root_of<'a>(&'a self, unit: &'a Unit) -> Option<Die<'a>> {
        self.die(unit, unit.entries().header.root_offset())
    }

    fn die<'a>(&'a self, unit: &'a Unit, offset: UnitOffset) -> Option<Die<'a>> {
        let tag = unit.entries().unit.entries_raw(Some(offset)).ok()?.read_abbreviation().ok()??.tag();
        Some(Die { info: self, unit, offset, tag })
    }

    pub fn die_at(&self, is_shared: bool, offset: gimli::DebugInfoOffset) -> Option<Die<'_>> {
        let index = self.units[usize::from(is_shared)]
            .partition_point(|(header, _)| header.offset().0 <= offset.0)
            .checked_sub(1)?;
        let unit = self.unit(is_shared, index)?;
        self.die(unit, offset.to_unit_offset(&unit.own.header)?)
    }

    /// The function that holds an address.
    pub fn function_at(&self, address: u64) -> Option<Die<'_>> {
        self.roots().filter(|root| root.unit.covers(address)).find_map_first(|root| root.function_at(address))
    }

    /// Each copy in the code, whole or inlined, of the functions whose name or symbol is wanted.
    pub fn copies(&self, is_wanted: impl Fn(&[u8]) -> bool + Sync) -> Vec<Die<'_>> {
        let of_unit = |root| {
            let mut by_origin = HashMap::new();
            let has_name = |die: Die| [die.name(), die.symbol()].into_iter().flatten().any(&is_wanted);
            let mut copies = Die::all_with(
                root,
                &[DW_TAG_subprogram, DW_TAG_inlined_subroutine],
                &[DW_AT_low_pc, DW_AT_ranges],
            );
            copies.retain(|&copy| match copy.own(DW_AT_abstract_origin) {
                Some(AttributeValue::UnitRef(origin)) => {
                    *by_origin.entry(origin).or_insert_with(|| has_name(copy))
                }
                _ => has_name(copy),
            });
            copies
        };
        self.roots().flat_map_iter(of_unit).collect()
    }
}

impl Unit {
    pub fn entries(&self) -> UnitRef<'_, Reader> {
        self.split.as_ref().map_or(self.own.unit_ref(&self.dwarf), |(dwarf, unit)| unit.unit_ref(dwarf))
    }

    fn covers(&self, address: u64) -> bool {
        let Ok(mut ranges) = self.dwarf.unit_ranges(&self.own) else { return false };
        std::iter::from_fn(|| ranges.next().ok()?).any(|range| (range.begin..range.end).contains(&address))
    }

    /// In order of address.
    pub fn rows(&self) -> &[Row] {
        self.rows.get_or_init(|| {
            let (mut all, mut is_discarded, mut is_first) = (Vec::new(), false, true);
            let Some(mut rows) = self.own.line_program.clone().map(|program| program.rows()) else {
                return all;
            };
            while let Ok(Some((_, row))) = rows.next_row() {
                // A linker points the lines of discarded functions at zero.
                if std::mem::replace(&mut is_first, row.end_sequence()) {
                    is_discarded = row.address() == 0 && !self.covers_zero();
                }
                if let Some(line) = row
                    .line()
                    .filter(|_| (row.is_stmt() || row.prologue_end()) && !row.end_sequence() && !is_discarded)
                {
                    let column = if let gimli::ColumnType::Column(column) = row.column() {
                        column.get() as u32
                    } else {
                        0
                    };
                    all.push(Row {
                        address: row.address(),
                        file: row.file_index(),
                        line: line.get() as u32,
                        column,
                        ends_prologue: row.prologue_end(),
                    });
                }
            }
            all.sort_by_key(|row| row.address);
            all
        })
    }

    /// Only the code of a kernel module starts there.
    fn covers_zero(&self) -> bool {
        self.own.comp_dir.is_some()
            && self.entries().entry(self.entries().header.root_offset()).is_ok_and(|root| {
                let producer =
                    root.attr_value(DW_AT_producer).and_then(|text| self.entries().attr_string(text).ok());
                producer.is_some_and(|text| memchr::memmem::find(text.slice(), b"-mcmodel=kernel").is_some())
            })
    }

    /// Each source file with its number.
    pub fn files(&self) -> impl Iterator<Item = (u64, PathBuf)> {
        let count = self.own.line_program.as_ref().map_or(0, |program| program.header().file_names().len());
        (0..=count as u64).filter_map(|index| Some((index, self.file(index)?)))
    }

    pub fn file(&self, index: u64) -> Option<PathBuf> {
        let header = self.own.line_program.as_ref()?.header();
        let file = header.file(index)?;
        let text = |value| self.dwarf.attr_string(&self.own, value).ok();
        let folder = file.directory(header).filter(|_| file.directory_index() != 0).and_then(text);
        let parts = [self.own.comp_dir, folder, Some(text(file.path_name())?)];
        let path: PathBuf = parts.iter().flatten().map(|part| OsStr::from_bytes(part.slice())).collect();
        Some(path.components().collect())
    }
}

impl<'a> Die<'a> {
    pub fn root(self) -> Self {
        self.info.root_of(self.unit).unwrap_or(self)
    }

    pub fn at(self, offset: UnitOffset) -> Option<Self> {
        self.info.die(self.unit, offset)
    }

    pub fn own(self, name: DwAt) -> Option<AttributeValue<Reader>> {
        let mut entries = self.unit.entries().unit.entries_raw(Some(self.offset)).ok()?;
        let specs = entries.read_abbreviation().ok()??.attributes();
        let position = specs.iter().position(|spec| spec.name() == name)?;
        entries.skip_attributes(&specs[..position]).ok()?;
        Some(entries.read_attribute(specs[position]).ok()?.value())
    }

    fn follow(self, value: AttributeValue<Reader>) -> Option<Self> {
        match value {
            AttributeValue::UnitRef(offset) => self.at(offset),
            AttributeValue::DebugInfoRef(offset) => self.info.die_at(self.unit.is_shared, offset),
            AttributeValue::DebugInfoRefSup(offset) => self.info.die_at(true, offset),
            _ => None,
        }
    }

    /// The entry that this one is a copy or the definition of.
    pub fn origin(self) -> Option<Self> {
        self.follow(self.own(DW_AT_abstract_origin).or_else(|| self.own(DW_AT_specification))?)
    }

    /// Itself, and the entries that it takes its other attributes from.
    pub fn lineage(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |die| die.origin()).take(MAX_REFERENCES)
    }

    /// An attribute, with the entry that has it.
    pub fn find(self, name: DwAt) -> Option<(Self, AttributeValue<Reader>)> {
        self.lineage().find_map(|die| Some((die, die.own(name)?)))
    }

    pub fn number(self, name: DwAt) -> Option<u64> {
        use AttributeValue::*;
        Some(match self.find(name)?.1 {
            Sdata(number) => number.cast_unsigned(),
            FileIndex(number) => number,
            Encoding(encoding) => encoding.0.into(),
            Language(language) => language.0.into(),
            CallingConvention(convention) => convention.0.into(),
            Flag(flag) => flag.into(),
            other => other.udata_value()?,
        })
    }

    pub fn text(self, name: DwAt) -> Option<&'a [u8]> {
        let (holder, value) = self.find(name)?;
        Some(holder.unit.entries().attr_string(value).ok()?.slice())
    }

    pub fn reference(self, name: DwAt) -> Option<Self> {
        let (holder, value) = self.find(name)?;
        holder.follow(value)
    }

    pub fn name(self) -> Option<&'a [u8]> {
        self.text(DW_AT_name)
    }

    /// Safe to print.
    pub fn label(self) -> String {
        printable(self.name().unwrap_or_default()).into_owned()
    }

    pub fn symbol(self) -> Option<&'a [u8]> {
        self.text(DW_AT_linkage_name).or_else(|| self.text(DW_AT_MIPS_linkage_name))
    }

    /// With its namespaces and classes, as the source spells it.
    pub fn full_name(self) -> String {
        if let Some(symbol) =
            self.symbol().filter(|symbol| symbol.starts_with(b"_Z") || symbol.starts_with(b"_R"))
        {
            return demangle(symbol).into();
        }
        let declaration = self.lineage().last().unwrap_or(self);
        let is_c = matches!(
            self.language(),
            DW_LANG_C | DW_LANG_C89 | DW_LANG_C99 | DW_LANG_C11 | DW_LANG_C17 | DW_LANG_Go
        );
        let scopes = if is_c { Vec::new() } else { declaration.ancestors() };
        let named = scopes.into_iter().skip(1).chain([self]).map(Self::label).filter(|name| !name.is_empty());
        named.collect::<Vec<_>>().join("::")
    }

    pub fn language(self) -> DwLang {
        DwLang(self.root().number(DW_AT_language).unwrap_or(0) as u16)
    }

    /// gcc follows variables and statements through optimised code from a function's first instruction on.
    pub fn is_optimised_by_gcc(self) -> bool {
        let producer = self.producer();
        producer.starts_with("GNU")
            && producer.rsplit(' ').find(|flag| flag.starts_with("-O")).is_some_and(|flag| flag != "-O0")
    }

    /// Whether each copy of a statement has exactly one row. gcc loses that when it optimises at link time.
    pub fn has_statement_frontiers(self) -> bool {
        let producer = self.producer();
        self.is_optimised_by_gcc()
            && !producer.starts_with("GNU GIMPLE")
            && !producer.contains("-gno-statement-frontiers")
    }

    fn producer(self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.root().text(DW_AT_producer).unwrap_or_default())
    }

    /// The file and line of its declaration.
    pub fn declared_at(self) -> Option<(PathBuf, u32)> {
        let (holder, _) = self.find(DW_AT_decl_file)?;
        Some((holder.unit.file(holder.number(DW_AT_decl_file)?)?, self.number(DW_AT_decl_line)? as u32))
    }

    pub fn children(self) -> Vec<Self> {
        let collect = || {
            let mut tree = self.unit.entries().unit.entries_tree(Some(self.offset)).ok()?;
            let (mut children, mut all) = (tree.root().ok()?.children(), Vec::new());
            while let Ok(Some(child)) = children.next() {
                all.push(Self { offset: child.entry().offset(), tag: child.entry().tag(), ..self });
            }
            Some(all)
        };
        collect().unwrap_or_default()
    }

    pub fn children_with(self, tag: DwTag) -> impl Iterator<Item = Self> {
        self.children().into_iter().filter(move |child| child.tag == tag)
    }

    /// Visits the entries of its unit in order, with their depth and abbreviation, while `visit` says so.
    fn walk_unit(self, mut visit: impl FnMut(Self, usize, &gimli::Abbreviation) -> bool) -> Option<()> {
        let mut entries = self.unit.entries().unit.entries_raw(None).ok()?;
        while !entries.is_empty() {
            let (offset, depth) = (entries.next_offset(), entries.next_depth());
            let Some(abbreviation) = entries.read_abbreviation().ok()? else { continue };
            visit(Self { offset, tag: abbreviation.tag(), ..self }, depth.max(0) as usize, abbreviation)
                .then_some(())?;
            entries.skip_attributes(abbreviation.attributes()).ok()?;
        }
        Some(())
    }

    /// The entries of its unit that have one of these tags, and one of these attributes.
    pub fn all_with(self, tags: &[DwTag], attributes: &[DwAt]) -> Vec<Self> {
        let mut found = Vec::new();
        self.walk_unit(|die, _, abbreviation| {
            if tags.contains(&die.tag)
                && abbreviation.attributes().iter().any(|spec| attributes.contains(&spec.name()))
            {
                found.push(die);
            }
            true
        });
        found
    }

    /// From the unit's top entry down.
    pub fn ancestors(self) -> Vec<Self> {
        let mut path = Vec::new();
        self.walk_unit(|die, depth, _| {
            path.truncate(depth);
            path.push(die);
            die.offset < self.offset
        });
        path.pop();
        path
    }

    pub fn ranges(self) -> Vec<Range<u64>> {
        let unit = self.unit.entries();
        let Some(mut ranges) = unit.entry(self.offset).and_then(|entry| unit.die_ranges(&entry)).ok() else {
            return Vec::new();
        };
        std::iter::from_fn(|| ranges.next().ok()?).map(|range| range.begin..range.end).collect()
    }

    /// Where a copy of a function is entered.
    pub fn entry(self) -> Option<u64> {
        let first = || self.ranges().first().map(|range| range.start);
        match self.own(DW_AT_entry_pc) {
            Some(value) if let Some(distance) = value.udata_value() => first()?.checked_add(distance),
            Some(value) => self.unit.entries().attr_address(value).ok()?,
            None => self
                .own(DW_AT_low_pc)
                .and_then(|value| self.unit.entries().attr_address(value).ok()?)
                .or_else(first),
        }
    }

    pub fn covers(self, address: u64) -> bool {
        self.ranges().iter().any(|range| range.contains(&address))
            || (self.tag == DW_TAG_inlined_subroutine && self.entry() == Some(address))
    }

    /// The function of this unit that holds an address.
    pub fn function_at(self, address: u64) -> Option<Self> {
        let functions = self.unit.functions.get_or_init(|| {
            let all = self.all_with(&[DW_TAG_subprogram], &[DW_AT_low_pc, DW_AT_ranges]).into_iter();
            let mut all: Vec<_> =
                all.flat_map(|die| die.ranges().into_iter().map(move |range| (range, die.offset))).collect();
            all.sort_by_key(|(range, _)| range.start);
            all
        });
        let (range, offset) =
            functions[..functions.partition_point(|(range, _)| range.start <= address)].last()?;
        self.at(*offset).filter(|_| range.contains(&address))
    }

    /// Itself, and the blocks and inlined calls in it that hold an address, from the outermost on.
    pub fn scopes_at(self, address: u64) -> Vec<Self> {
        let inner = |scope: &Self| {
            let mut children = scope.children().into_iter();
            children.find(|child| {
                matches!(child.tag, DW_TAG_lexical_block | DW_TAG_inlined_subroutine) && child.covers(address)
            })
        };
        std::iter::successors(Some(self), inner).collect()
    }
}
