//! The DWARF of one file, wherever its parts lie: dwz's file, `.dwo` or `.dwp`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use addr2line::SplitDwarfLoad;
use bytes::Bytes;
use gimli::{DwarfPackage, RunTimeEndian, SectionId};
use rayon::prelude::*;

use super::frame_info::{Slice, endian_of};
use super::{Elf, Locator};

/// First, all that naming code reads: leaving out the others saves unpacking them. Then those for
/// variables, and last those that a package's index has to fit.
const CODE_SECTIONS: usize = 10;
const VARIABLE_SECTIONS: usize = 13;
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

/// Lives only as long as its [`DebugSections`].
pub type Reader = Slice<'static>;

pub struct DebugSections {
    pub dwarf: Arc<gimli::Dwarf<Reader>>,
    package: Option<DwarfPackage<Reader>>,
    runtime: Elf,
    /// Last, so that it outlives the readers above, which point into it.
    storage: Storage,
}

#[derive(Default)]
struct Storage(std::sync::Mutex<Vec<Bytes>>);

impl Storage {
    /// Unpacks the sections side by side, and gives a loader for gimli.
    fn load(
        &self,
        elf: &Elf,
        split: bool,
        wanted: &'static [SectionId],
    ) -> impl Fn(SectionId) -> Result<Reader, gimli::Error> + use<> {
        let endian = elf.object().map_or(RunTimeEndian::Little, |object| endian_of(&object));
        let load = |id: &SectionId| elf.section(if split { id.dwo_name()? } else { id.name() });
        let sections: Vec<Bytes> = wanted.par_iter().map(|id| load(id).unwrap_or_default()).collect();
        // SAFETY: the bytes do not move, and are kept below until the `DebugSections` that reads them is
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

impl DebugSections {
    pub fn load(runtime: &Elf, debug: Option<&Elf>, locator: &Locator, with_variables: bool) -> Option<Self> {
        let holder = debug.into_iter().chain([runtime]).find(|elf| elf.has_section(".debug_info"))?;
        let (storage, wanted) =
            (Storage::default(), &SECTIONS[..if with_variables { VARIABLE_SECTIONS } else { CODE_SECTIONS }]);
        let mut dwarf = gimli::Dwarf::load(storage.load(holder, false, wanted)).ok()?;
        if let Some(shared) = locator.supplementary(holder) {
            dwarf.load_sup(storage.load(&shared, false, wanted)).ok()?;
        }
        // Units are looked up by their ids, so the package of another build gives nothing.
        let paths = [runtime, holder].map(|elf| elf.path.with_added_extension("dwp"));
        let package = locator.search(runtime, &paths, |_| true).and_then(|package| {
            let load = storage.load(&package, true, &SECTIONS);
            DwarfPackage::load(&load, load(SectionId::EhFrame).ok()?).ok()
        });
        Some(Self { dwarf: Arc::new(dwarf), package, runtime: runtime.clone(), storage })
    }

    pub fn split_unit(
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
            let mut unit = gimli::Dwarf::load(self.storage.load(&file, true, &SECTIONS)).ok()?;
            let mut headers = unit.units();
            let ids =
                std::iter::from_fn(|| headers.next().ok()?).map(|header| unit.unit(header).ok()?.dwo_id);
            ids.flatten().find(|&id| id == load.dwo_id)?;
            unit.make_dwo(&load.parent);
            Some(Arc::new(unit))
        })
    }
}
