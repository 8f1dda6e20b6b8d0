//! Finds vmlinux and the files of kernel modules. Only a matching build-id makes one usable.

use std::path::{Path, PathBuf};

use super::build_id_cache::Part;
use super::locate::{DEBUG_FOLDER, ModuleFiles, build_id_path};
use super::{Elf, Locator};
use crate::machine::Image;
use crate::perfdata::file_id::BuildId;

impl Locator {
    pub fn vmlinux(&self, id: BuildId, release: &str) -> Option<Elf> {
        let paths = [
            format!("{DEBUG_FOLDER}/boot/vmlinux-{release}"),
            format!("{DEBUG_FOLDER}/boot/vmlinux-{release}.debug"),
            format!("{DEBUG_FOLDER}/lib/modules/{release}/vmlinux"),
            format!("/lib/modules/{release}/build/vmlinux"),
            format!("/boot/vmlinux-{release}"),
            "/boot/vmlinux".to_owned(),
            "vmlinux".to_owned(),
        ];
        self.richest(id, paths.into_iter().map(PathBuf::from))
    }

    /// `recorded` is where a recording says that it was.
    pub fn module(&self, recorded: Option<&Path>, name: &str, id: BuildId, release: &str) -> Option<Elf> {
        let installed = self.module_files.get_or_init(|| {
            let mut files = ModuleFiles::new();
            for folder in [format!("{DEBUG_FOLDER}/lib/modules/{release}"), format!("/lib/modules/{release}")]
            {
                self.list_modules(folder.as_ref(), &mut files);
            }
            files
        });
        let recorded = recorded.filter(|path| path.is_absolute()).map(Path::to_owned);
        self.richest(id, installed.get(name).into_iter().flatten().cloned().chain(recorded))
    }

    /// The first file of this build with DWARF, or else the first one.
    fn richest(&self, id: BuildId, paths: impl Iterator<Item = PathBuf>) -> Option<Elf> {
        let on_disk = paths.chain([build_id_path(id)]).filter_map(|path| Elf::open(&self.root, &path).ok());
        let cached = std::iter::once_with(|| self.cached(id, Part::Runtime)).flatten();
        let mut first = None;
        for elf in on_disk.filter(|elf| elf.has_build_id(id)).chain(cached) {
            if elf.has_section(".debug_info") {
                return Some(elf);
            }
            first.get_or_insert(elf);
        }
        self.stored_debug(id).or(first)
    }

    fn list_modules(&self, folder: &Path, files: &mut ModuleFiles) {
        for entry in self.root.outer_path(folder).read_dir().into_iter().flatten().flatten() {
            let path = folder.join(entry.file_name());
            // Links are not followed: `build` leads into the kernel's source.
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.list_modules(&path, files);
            } else if let Some(name) = entry.file_name().to_str().filter(|name| name.contains(".ko")) {
                files.entry(Image::module_name(name)).or_default().push(path);
            }
        }
    }
}
