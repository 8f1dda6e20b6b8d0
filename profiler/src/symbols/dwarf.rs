//! Inlined calls and source lines from DWARF.
//!
//! addr2line's own loader is not used, because it opens whatever path the DWARF names.

use std::cell::OnceCell;
use std::ops::Range;

use addr2line::{Context, LookupContinuation, LookupResult};
use gimli::{
    AbbreviationsCacheStrategy, DW_FORM_ref_addr, DebugAranges, DebugInfo, DebugInfoOffset, Reader as _,
    Section,
};

use crate::binary::debug_sections::{DebugSections, Reader};
use crate::binary::frame_info::Slice;
use crate::binary::{Elf, Locator};

type LazyContext = OnceCell<Option<Box<Context<Reader>>>>;

pub struct Dwarf {
    /// From `.debug_aranges`, in order: some code, and its index in `units`.
    ranges: Vec<(Range<u64>, usize)>,
    /// Each unit's offset, and a context for it alone. One for all units must first read each of them.
    units: Vec<(DebugInfoOffset, LazyContext)>,
    has_unlisted_units: bool,
    whole: OnceCell<Option<Context<Reader>>>,
    /// Last, so that it outlives the readers above, which point into it.
    sections: DebugSections,
}

/// One level of inlining at an address.
pub struct DwarfFrame<'a> {
    /// Mangled, where the DWARF has that.
    pub function: Option<&'a [u8]>,
    pub line: Option<(&'a str, u32)>,
}

impl Dwarf {
    pub fn load(runtime: &Elf, debug: Option<&Elf>, locator: &Locator) -> Option<Self> {
        let sections = DebugSections::load(runtime, debug, locator, false)?;
        let (ranges, units) = index_units(&sections.dwarf);
        let mut headers = sections.dwarf.units();
        Some(Self {
            has_unlisted_units: std::iter::from_fn(|| headers.next().ok()?).count() > units.len(),
            ranges,
            units: units.into_iter().map(|unit| (unit, OnceCell::new())).collect(),
            whole: OnceCell::new(),
            sections,
        })
    }

    fn context(&self, address: u64) -> Option<&Context<Reader>> {
        let before = &self.ranges[..self.ranges.partition_point(|(range, _)| range.start <= address)];
        let listed = before.last().filter(|(range, _)| range.contains(&address));
        let alone = listed.and_then(|&(_, unit)| {
            let (offset, context) = &self.units[unit];
            context.get_or_init(|| self.context_of_unit(*offset).map(Box::new)).as_deref()
        });
        alone.or_else(|| {
            (listed.is_some() || self.has_unlisted_units).then_some(())?;
            let all = || {
                let mut sections =
                    self.sections_with(self.sections.dwarf.debug_info, self.sections.dwarf.debug_aranges);
                sections.populate_abbreviations_cache(AbbreviationsCacheStrategy::Duplicates);
                Context::from_dwarf(sections).ok()
            };
            self.whole.get_or_init(all).as_ref()
        })
    }

    /// `None` for a unit that may refer to another, as those from LTO and dwz do.
    fn context_of_unit(&self, offset: DebugInfoOffset) -> Option<Context<Reader>> {
        let header = self.sections.dwarf.debug_info.header_from_offset(offset).ok()?;
        let abbreviations = self.sections.dwarf.abbreviations(&header).ok()?;
        let mut in_order = (1..).map_while(|code| abbreviations.get(code)).peekable();
        in_order.peek().filter(|_| self.sections.dwarf.sup.is_none())?;
        in_order
            .all(|entry| entry.attributes().iter().all(|field| field.form() != DW_FORM_ref_addr))
            .then_some(())?;
        let all = *self.sections.dwarf.debug_info.reader();
        let unit =
            Slice::new(all.slice().get(offset.0..)?.get(..header.length_including_self())?, all.endian());
        Context::from_dwarf(self.sections_with(unit.into(), Slice::new(&[], all.endian()).into())).ok()
    }

    fn sections_with(
        &self,
        debug_info: DebugInfo<Reader>,
        debug_aranges: DebugAranges<Reader>,
    ) -> gimli::Dwarf<Reader> {
        #[allow(deprecated, reason = "its successor is for owned sections")]
        let copy = self.sections.dwarf.borrow(|&section| section);
        gimli::Dwarf { debug_info, debug_aranges, ..copy }
    }

    /// Innermost first. Empty if the DWARF does not cover the address, or is damaged there.
    pub fn frames(&self, address: u64, locator: &Locator) -> Vec<DwarfFrame<'_>> {
        let Some(context) = self.context(address) else { return Vec::new() };
        let mut lookup = context.find_frames(address);
        let frames = loop {
            match lookup {
                LookupResult::Output(frames) => break frames,
                LookupResult::Load { load, continuation } => {
                    lookup = continuation.resume(self.sections.split_unit(&load, locator))
                }
            }
        };
        let convert =
            |frame: addr2line::Frame<'_, Reader>| frame.function.map(|function| function.name.slice());
        let collect = || {
            let (mut frames, mut all) = (frames?, Vec::new());
            while let Some(frame) = frames.next()? {
                let line = frame.location.as_ref().and_then(|location| location.file.zip(location.line));
                all.push(DwarfFrame { line, function: convert(frame) });
            }
            Ok::<_, gimli::Error>(all)
        };
        collect().unwrap_or_default()
    }
}

fn index_units(sections: &gimli::Dwarf<Reader>) -> (Vec<(Range<u64>, usize)>, Vec<DebugInfoOffset>) {
    let (mut ranges, mut units, mut headers) = (Vec::new(), Vec::new(), sections.debug_aranges.headers());
    while let Ok(Some(header)) = headers.next() {
        let mut entries = header.entries();
        let own = std::iter::from_fn(|| entries.next().ok()?)
            .map(|entry| entry.range())
            .filter(|range| range.begin < range.end);
        ranges.extend(own.map(|range| (range.begin..range.end, units.len())));
        units.push(header.debug_info_offset());
    }
    // Each unit that uses an inline function claims the one copy that the linker kept.
    ranges.sort_by_key(|(range, _)| range.start);
    ranges.dedup_by_key(|(range, _)| range.start);
    (ranges, units)
}
