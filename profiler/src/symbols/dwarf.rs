//! Inlined calls and source lines from DWARF, wherever its parts lie: dwz's file, `.dwo` or `.dwp`.
//!
//! addr2line's own loader is not used, because it opens whatever path the DWARF names.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use addr2line::{Context, LookupContinuation, LookupResult, SplitDwarfLoad};
use bytes::Bytes;
use gimli::{
    AbbreviationsCacheStrategy, DW_FORM_ref_addr, DebugAranges, DebugInfo, DebugInfoOffset, DwarfPackage,
    Reader as _, RunTimeEndian, Section, SectionId,
};
use rayon::prelude::*;

use crate::binary::frame_info::{Slice, endian_of};
use crate::binary::{Elf, Locator};

/// First, all that a look-up reads: leaving out the others saves unpacking them. Then those that a
/// package's index has to fit.
const READ_SECTIONS: usize = 10;
const SECTIONS: [SectionId; 16] = [
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugStr,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStrOffsets,
    SectionId::DebugCuIndex,
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
    SectionId::DebugTypes,
];

type Reader = Slice<'static>;
type LazyContext = OnceCell<Option<Box<Context<Reader>>>>;

pub struct Dwarf {
    sections: Arc<gimli::Dwarf<Reader>>,
    /// From `.debug_aranges`, in order: some code, and its index in `units`.
    ranges: Vec<(Range<u64>, usize)>,
    /// Each unit's offset, and a context for it alone. One for all units must first read each of them.
    units: Vec<(DebugInfoOffset, LazyContext)>,
    has_unlisted_units: bool,
    whole: OnceCell<Option<Context<Reader>>>,
    package: Option<DwarfPackage<Reader>>,
    runtime: Elf,
    /// Last, so that it outlives the readers above, which point into it.
    storage: Storage,
}

/// One level of inlining at an address.
pub struct DwarfFrame<'a> {
    /// Mangled, where the DWARF has that.
    pub function: Option<&'a [u8]>,
    pub line: Option<(&'a str, u32)>,
}

#[derive(Default)]
struct Storage(std::sync::Mutex<Vec<Bytes>>);

impl Storage {
    /// Unpacks the sections side by side, and gives a loader for gimli.
    fn load(&self, elf: &Elf, split: bool) -> impl Fn(SectionId) -> Result<Reader, gimli::Error> + use<> {
        let endian = elf.object().map_or(RunTimeEndian::Little, |object| endian_of(&object));
        let load = |id: &SectionId| elf.section(if split { id.dwo_name()? } else { id.name() });
        let wanted = if split { &SECTIONS[..] } else { &SECTIONS[..READ_SECTIONS] };
        let sections: Vec<Bytes> = wanted.par_iter().map(|id| load(id).unwrap_or_default()).collect();
        // SAFETY: the bytes do not move, and are kept below until the `Dwarf` that reads them is
        // dropped. No reader leaves it, except as a borrow of it.
        let slices: Vec<&'static [u8]> =
            sections.iter().map(|bytes| unsafe { &*std::ptr::from_ref(&**bytes) }).collect();
        self.0.lock().expect("nothing panics with this lock").extend(sections);
        move |id| {
            Ok(Slice::new(
                wanted.iter().position(|&known| known == id).map_or(&[], |index| slices[index]),
                endian,
            ))
        }
    }
}

impl Dwarf {
    pub fn load(runtime: &Elf, debug: Option<&Elf>, locator: &Locator) -> Option<Self> {
        let holder = debug.into_iter().chain([runtime]).find(|elf| elf.has_section(".debug_info"))?;
        let storage = Storage::default();
        let mut sections = gimli::Dwarf::load(storage.load(holder, false)).ok()?;
        if let Some(shared) = locator.supplementary(holder) {
            sections.load_sup(storage.load(&shared, false)).ok()?;
        }
        let (ranges, units) = index_units(&sections);
        let mut headers = sections.units();
        let has_unlisted_units = std::iter::from_fn(|| headers.next().ok()?).count() > units.len();
        // Units are looked up by their ids, so the package of another build gives nothing.
        let paths = [runtime, holder].map(|elf| elf.path.with_added_extension("dwp"));
        let package = locator.search(runtime, &paths, |_| true).and_then(|package| {
            let load = storage.load(&package, true);
            DwarfPackage::load(&load, load(SectionId::EhFrame).ok()?).ok()
        });
        Some(Self {
            sections: Arc::new(sections),
            ranges,
            units: units.into_iter().map(|unit| (unit, OnceCell::new())).collect(),
            has_unlisted_units,
            whole: OnceCell::new(),
            package,
            runtime: runtime.clone(),
            storage,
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
                let mut sections = self.sections_with(self.sections.debug_info, self.sections.debug_aranges);
                sections.populate_abbreviations_cache(AbbreviationsCacheStrategy::Duplicates);
                Context::from_dwarf(sections).ok()
            };
            self.whole.get_or_init(all).as_ref()
        })
    }

    /// `None` for a unit that may refer to another, as those from LTO and dwz do.
    fn context_of_unit(&self, offset: DebugInfoOffset) -> Option<Context<Reader>> {
        let header = self.sections.debug_info.header_from_offset(offset).ok()?;
        let abbreviations = self.sections.abbreviations(&header).ok()?;
        let mut in_order = (1..).map_while(|code| abbreviations.get(code)).peekable();
        in_order.peek().filter(|_| self.sections.sup.is_none())?;
        in_order
            .all(|entry| entry.attributes().iter().all(|field| field.form() != DW_FORM_ref_addr))
            .then_some(())?;
        let all = *self.sections.debug_info.reader();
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
        let copy = self.sections.borrow(|&section| section);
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
                    lookup = continuation.resume(self.split_unit(&load, locator))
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

    fn split_unit(
        &self,
        load: &SplitDwarfLoad<Reader>,
        locator: &Locator,
    ) -> Option<Arc<gimli::Dwarf<Reader>>> {
        if let Some(unit) =
            self.package.as_ref().and_then(|package| package.find_cu(load.dwo_id, &load.parent).ok()?)
        {
            return Some(Arc::new(unit));
        }
        let path_of = |bytes: Reader| PathBuf::from(OsStr::from_bytes(bytes.slice()));
        let name = path_of(load.path?);
        let beside = self.runtime.path.parent().unwrap_or(Path::new("/"));
        let paths = [
            load.comp_dir.map(path_of).unwrap_or_default().join(&name),
            beside.join(&name),
            beside.join(name.file_name()?),
        ];
        paths.into_iter().find_map(|path| {
            let file = locator.search(&self.runtime, &[path], |_| true)?;
            let mut unit = gimli::Dwarf::load(self.storage.load(&file, true)).ok()?;
            let mut headers = unit.units();
            let ids =
                std::iter::from_fn(|| headers.next().ok()?).map(|header| unit.unit(header).ok()?.dwo_id);
            ids.flatten().find(|&id| id == load.dwo_id)?;
            unit.make_dwo(&load.parent);
            Some(Arc::new(unit))
        })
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
