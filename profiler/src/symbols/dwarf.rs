//! Inlined calls and source lines from DWARF, wherever its parts lie: dwz's file, `.dwo` or `.dwp`.
//!
//! addr2line's own loader is not used, because it opens whatever path the DWARF names.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use addr2line::{Context, LookupContinuation, LookupResult, SplitDwarfLoad};
use bytes::Bytes;
use gimli::{AbbreviationsCacheStrategy, DwarfPackage, RunTimeEndian, SectionId};
use rayon::prelude::*;

use crate::binary::frame_info::{Slice, endian_of};
use crate::binary::{Elf, Locator};

/// All that a look-up reads. Leaving out the others saves unpacking them.
const SECTIONS: [SectionId; 11] = [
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
];

type Reader = Slice<'static>;

pub struct Dwarf {
    context: Context<Reader>,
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
        let sections: Vec<Bytes> = SECTIONS.par_iter().map(|id| load(id).unwrap_or_default()).collect();
        // SAFETY: the bytes do not move, and are kept below until the `Dwarf` that reads them is
        // dropped. No reader leaves it, except as a borrow of it.
        let slices: Vec<&'static [u8]> =
            sections.iter().map(|bytes| unsafe { &*std::ptr::from_ref(&**bytes) }).collect();
        self.0.lock().expect("nothing panics with this lock").extend(sections);
        move |id| {
            Ok(Slice::new(
                SECTIONS.iter().position(|&known| known == id).map_or(&[], |index| slices[index]),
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
        sections.populate_abbreviations_cache(AbbreviationsCacheStrategy::Duplicates);
        // Units are looked up by their ids, so the package of another build gives nothing.
        let paths = [runtime, holder].map(|elf| elf.path.with_added_extension("dwp"));
        let package = locator.search(runtime, &paths, |_| true).and_then(|package| {
            let load = storage.load(&package, true);
            DwarfPackage::load(&load, load(SectionId::DebugMacro).ok()?).ok()
        });
        Some(Self {
            context: Context::from_dwarf(sections).ok()?,
            package,
            runtime: runtime.clone(),
            storage,
        })
    }

    /// Innermost first. Empty if the DWARF does not cover the address, or is damaged there.
    pub fn frames(&self, address: u64, locator: &Locator) -> Vec<DwarfFrame<'_>> {
        let mut lookup = self.context.find_frames(address);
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
