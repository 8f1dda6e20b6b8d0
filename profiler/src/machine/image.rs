//! The things that hold code: files, the vDSO, anonymous memory, the kernel and its modules.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hashbrown::HashMap;

use super::Mapping;
use super::python::PythonFunctions;
use super::space::ImageId;
use crate::perfdata::file_id::{BuildId, FileId};
use crate::perfdata::record::{BuildIdEntry, KERNEL_PID, Mmap};
use crate::text::{base_name, printable};

/// perf's name for the kernel. In a mapping, the name of the symbol at its offset follows.
pub const KERNEL_NAME: &str = "[kernel.kallsyms]";
const ENTRY_TRAMPOLINE: &[u8] = b"__entry_SYSCALL_64_trampoline";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ImageKind {
    File,
    Vdso,
    /// Memory that a process has written code into.
    Anonymous,
    /// Pages that the kernel provides, such as `[uprobes]`.
    Special,
    /// With a symbol and its address, which show how far KASLR moved the kernel.
    Kernel {
        anchor: Option<(String, u64)>,
    },
    /// The copy of the system call entry that x86 kernels from 4.14 to 4.19 map for each CPU.
    EntryTrampoline,
    Module {
        name: String,
    },
    /// One function, such as a BPF program. The image's path is its name.
    KernelGenerated,
    /// A source file.
    Python,
}

#[derive(Clone, Debug)]
pub struct Image {
    pub kind: ImageKind,
    /// As recorded, and untrusted.
    pub path: Box<[u8]>,
    pub file: FileId,
    /// The first process to map it, and where.
    pub pid: u32,
    pub start: u64,
    /// As `script` shows it. Safe to print.
    pub name: String,
}

impl Image {
    pub fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.path))
    }

    /// As `report` shows it.
    pub fn short_name(&self) -> &str {
        match self.kind {
            ImageKind::Module { .. } | ImageKind::Anonymous => &self.name,
            _ => base_name(&self.name),
        }
    }

    pub fn in_kernel(&self) -> bool {
        self.pid == KERNEL_PID
    }

    /// The path under which the build-id table and cache know it.
    pub fn build_id_path(&self) -> &[u8] {
        match self.kind {
            ImageKind::Kernel { .. } | ImageKind::EntryTrampoline => KERNEL_NAME.as_bytes(),
            _ => &self.path,
        }
    }
}

#[derive(Default)]
pub struct Images {
    list: Vec<Image>,
    /// The number tells apart images with the same path and file: by pid, or by address.
    ids: HashMap<(Box<[u8]>, FileId, u64), ImageId>,
    build_ids: HashMap<Box<[u8]>, BuildId>,
    /// Places in `list` whose images have been forgotten.
    free: Vec<ImageId>,
    pub python: PythonFunctions,
}

impl std::ops::Index<ImageId> for Images {
    type Output = Image;

    fn index(&self, id: ImageId) -> &Image {
        &self.list[id.0 as usize]
    }
}

impl Images {
    pub fn iter(&self) -> impl Iterator<Item = (ImageId, &Image)> {
        (0..).map(ImageId).zip(&self.list)
    }

    pub fn is_python(&self, image: Option<ImageId>) -> bool {
        image.is_some_and(|image| self[image].kind == ImageKind::Python)
    }

    pub fn count(&self) -> usize {
        self.list.len()
    }

    pub fn add_build_id(&mut self, entry: &BuildIdEntry) {
        self.build_ids.insert(entry.path.as_slice().into(), entry.id);
    }

    /// From the image's own mapping or, failing that, from the recording's table.
    pub fn build_id(&self, image: &Image) -> Option<BuildId> {
        image.file.build_id().or_else(|| self.build_ids.get(image.build_id_path()).copied())
    }

    pub fn build_id_entry(&self, image: &Image) -> Option<BuildIdEntry> {
        Some(BuildIdEntry {
            id: self.build_id(image)?,
            path: image.build_id_path().to_vec(),
            in_kernel: image.in_kernel(),
        })
    }

    pub fn kernel(&self) -> Option<&Image> {
        self.list.iter().find(|image| matches!(image.kind, ImageKind::Kernel { .. }))
    }

    pub(super) fn intern(&mut self, mmap: &Mmap) -> Mapping {
        let kind = classify(mmap);
        let (mut start, mut end) = (mmap.start, mmap.start.saturating_add(mmap.length));
        let (instance, file_offset) = match kind {
            ImageKind::File => (0, mmap.file_offset),
            // 32-bit processes have a vDSO of their own.
            ImageKind::Vdso | ImageKind::Special => (u64::from(start <= u32::MAX.into()), 0),
            ImageKind::Anonymous => (mmap.pid.into(), start),
            ImageKind::Kernel { .. } => {
                // A recorder that could not read the kernel's addresses leaves them out.
                if start == end {
                    (start, end) = (1 << 63, u64::MAX);
                }
                (0, start)
            }
            ImageKind::EntryTrampoline | ImageKind::Python => (0, 0),
            ImageKind::Module { .. } | ImageKind::KernelGenerated => (start, 0),
        };
        let is_placed_kernel = matches!(kind, ImageKind::Kernel { anchor: Some(_) });
        let image = self.add(kind, mmap, instance);
        // A folder may span several boots. The offsets of a kernel are its addresses in the first.
        let file_offset = match (&self[image].kind, is_placed_kernel) {
            (ImageKind::Kernel { anchor: Some((_, first)) }, true) => {
                file_offset.wrapping_add(first.wrapping_sub(mmap.file_offset))
            }
            _ => file_offset,
        };
        Mapping { start, end, file_offset, image }
    }

    pub(super) fn intern_generated_kernel_code(&mut self, name: &[u8], start: u64) -> ImageId {
        self.add(ImageKind::KernelGenerated, &Mmap::in_kernel(name, start, 0), start)
    }

    pub(super) fn add_python_function(&mut self, number: u32, file: &[u8], name: &[u8]) {
        let image = self.add(ImageKind::Python, &Mmap { pid: 0, ..Mmap::in_kernel(file, 0, 0) }, u64::MAX);
        self.python.add(number, image, name);
    }

    /// Older versions of perf recorded no mapping for the trampolines, whose addresses were fixed.
    pub(super) fn entry_trampoline_at(&mut self, address: u64) -> Option<Mapping> {
        const FIRST: u64 = 0xffff_fe00_0000_6000;
        const STRIDE: u64 = 0x2c000;
        const MAX_CPUS: u64 = 8192;
        let distance = address.checked_sub(FIRST).filter(|d| d % STRIDE < 0x1000 && d / STRIDE < MAX_CPUS)?;
        Some(self.intern(&Mmap::in_kernel(ENTRY_TRAMPOLINE, address - distance % STRIDE, 0x1000)))
    }

    fn add(&mut self, kind: ImageKind, mmap: &Mmap, instance: u64) -> ImageId {
        *self.ids.entry((mmap.path.into(), mmap.file, instance)).or_insert_with(|| {
            let name = match &kind {
                ImageKind::Kernel { .. } | ImageKind::EntryTrampoline => KERNEL_NAME.to_owned(),
                ImageKind::Module { name } => format!("[{name}]"),
                ImageKind::Anonymous => format!("[JIT] tid {}", mmap.pid),
                _ => printable(mmap.path).into_owned(),
            };
            let image = Image {
                kind,
                path: mmap.path.into(),
                file: mmap.file,
                pid: mmap.pid,
                start: mmap.start,
                name,
            };
            let id = self.free.pop().unwrap_or(ImageId(self.list.len() as u32));
            self.list.splice(id.0 as usize..self.list.len().min(id.0 as usize + 1), [image]);
            id
        })
    }

    /// The ids of the others will stand for new images.
    pub(super) fn retain(&mut self, is_used: impl Fn(ImageId) -> bool) {
        self.free.extend(self.ids.extract_if(|_, id| !is_used(*id)).map(|(_, id)| id));
    }
}

fn classify(mmap: &Mmap) -> ImageKind {
    const ANONYMOUS: [&str; 8] =
        ["//anon", "/dev/zero", "/anon_hugepage", "/SYSV", "/memfd:", "[heap]", "[stack", "[anon"];
    let path = printable(mmap.path);
    if mmap.pid == KERNEL_PID {
        return match path.strip_prefix(KERNEL_NAME) {
            Some(symbol) => ImageKind::Kernel {
                anchor: (mmap.file_offset != 0).then(|| (symbol.to_owned(), mmap.file_offset)),
            },
            None if mmap.path == ENTRY_TRAMPOLINE => ImageKind::EntryTrampoline,
            None => ImageKind::Module { name: Image::module_name(&path) },
        };
    }
    match &*path {
        "[vdso]" => ImageKind::Vdso,
        _ if mmap.file.is_known_elf() => ImageKind::File,
        path if ANONYMOUS.iter().any(|prefix| path.starts_with(prefix)) => ImageKind::Anonymous,
        path if path.starts_with('/') => ImageKind::File,
        _ => ImageKind::Special,
    }
}

impl Image {
    /// The kernel's name for the module in `dm-mod.ko.xz` or `[dm_mod]`.
    pub fn module_name(path: &str) -> String {
        let file = base_name(path).trim_matches(['[', ']']);
        file.split_once(".ko").map_or(file, |(stem, _)| stem).replace('-', "_")
    }
}
