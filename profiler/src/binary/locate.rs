//! Where a mapped file and its debug data may be, and the proof that a file is the right one.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;

use bytes::Bytes;
use hashbrown::HashMap;
use object::Object;

use super::build_id_cache::{BuildIdCache, Part};
use super::debuginfod::{Artifact, Debuginfod};
use super::{Elf, Root, stamp};
use crate::machine::{Image, ImageKind};
use crate::perfdata::file_id::{BuildId, FileId};

pub(super) const DEBUG_FOLDER: &str = "/usr/lib/debug";

/// Why there is no file. Where several places were tried, the greatest is the one to report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Unavailable {
    Missing,
    Forbidden,
    /// The file at that path is not the one that ran.
    Changed,
    Damaged,
    NoDescriptor,
}

impl From<io::Error> for Unavailable {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::PermissionDenied => Self::Forbidden,
            io::ErrorKind::InvalidData => Self::Damaged,
            _ if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => Self::NoDescriptor,
            _ => Self::Missing,
        }
    }
}

#[derive(Default)]
pub struct Locator {
    /// From `--symfs`.
    pub root: Root,
    pub cache: Option<BuildIdCache>,
    /// When the recording ended: a file without a build-id that is newer cannot be the one that ran.
    pub recorded_at: Option<SystemTime>,
    /// Whether the recording was made under the kernel that is running.
    pub same_kernel: bool,
    pub(super) debuginfod: Option<Debuginfod>,
    pub(super) module_files: OnceLock<ModuleFiles>,
}

impl Locator {
    pub fn new(root: Root, cache: Option<BuildIdCache>) -> Self {
        Self { root, cache, ..Self::default() }
    }

    /// Lets it download from the servers in `DEBUGINFOD_URLS`.
    pub fn with_debuginfod(self) -> Self {
        Self { debuginfod: Debuginfod::from_environment(), ..self }
    }

    /// The file that a recording mapped, wherever it may be now.
    pub fn runtime(&self, image: &Image, build_id: Option<BuildId>) -> Result<Elf, Unavailable> {
        let file = build_id.map_or(image.file, FileId::Build);
        if image.kind == ImageKind::Vdso {
            let fits = |own: &Elf| {
                build_id.map_or(self.same_kernel && image.start > u32::MAX.into(), |id| own.has_build_id(id))
            };
            return own_vdso()
                .filter(fits)
                .or_else(|| self.cached(build_id?, Part::Vdso))
                .ok_or(Unavailable::Missing);
        }
        let open = |root: &Root, file: FileId| {
            let elf = open_checked(root.open(image.path()), root, image.path(), file)?;
            let modified = elf.metadata.as_ref().and_then(|about| about.modified().ok());
            let is_newer =
                modified.zip(self.recorded_at).is_some_and(|(modified, recorded)| modified > recorded);
            if build_id.is_none() && is_newer && self.root == Root::Own {
                Err(Unavailable::Changed)
            } else {
                Ok(elf)
            }
        };
        // A copy under --symfs has another inode.
        let is_copy = build_id.is_none() && self.root != Root::Own;
        open(&self.root, if is_copy { FileId::Unknown } else { file }).or_else(|cause| {
            let in_process =
                || open(&Root::of_process(image.pid), file).ok().filter(|_| file != FileId::Unknown);
            let stored = || {
                self.cached(build_id?, Part::Runtime)
                    .or_else(|| self.download(build_id?, Artifact::Executable))
            };
            let relabel = |elf: Elf| elf.placed(&self.root, image.path());
            in_process().or_else(|| stored().map(relabel)).ok_or(cause)
        })
    }

    /// The separate debug file of `runtime`, if it needs one and has one.
    pub fn debug(&self, runtime: &Elf) -> Option<Elf> {
        if runtime.has_section(".debug_info") && runtime.has_section(".symtab") {
            return None;
        }
        let id = runtime.build_id;
        let object = runtime.object()?;
        let link = object.gnu_debuglink().ok().flatten();
        let fits = |debug: &Elf| match (id, link) {
            (Some(id), _) if debug.build_id.is_some() => debug.has_build_id(id),
            (_, Some((_, checksum))) => crc32fast::hash(&debug.bytes) == checksum,
            _ => false,
        };
        let folder = runtime.path.parent().unwrap_or(Path::new("/"));
        let mirror = |path: &Path| Path::new(DEBUG_FOLDER).join(path.strip_prefix("/").unwrap_or(path));
        let mut paths = Vec::from_iter(id.map(build_id_path));
        if let Some((name, _)) = link {
            let name = OsStr::from_bytes(name);
            paths.extend([folder.join(name), folder.join(".debug").join(name), mirror(folder).join(name)]);
        }
        paths.extend([mirror(&runtime.path), mirror(&runtime.path.with_added_extension("debug"))]);
        // A link may name a file with the same name in another folder, and so match the file itself.
        self.search(runtime, &paths, |debug| debug.bytes.len() != runtime.bytes.len() && fits(debug))
            .or_else(|| self.stored_debug(id?))
    }

    /// The file into which dwz moved what `debug` shares with other files.
    pub fn supplementary(&self, debug: &Elf) -> Option<Elf> {
        let object = debug.object()?;
        let (path, id) = object.gnu_debugaltlink().ok()??;
        let id = BuildId::new(id)?;
        // A relative path counts from the file itself, not from a link to it.
        let real_path = debug.path.canonicalize().ok().filter(|_| debug.root == Root::Own);
        let path = real_path.as_ref().unwrap_or(&debug.path).parent()?.join(OsStr::from_bytes(path));
        self.search(debug, &[path, build_id_path(id)], |found| found.has_build_id(id))
            .or_else(|| self.stored_debug(id))
    }

    /// The first file that `fits`, in the root of `near` or in our own.
    pub fn search(&self, near: &Elf, paths: &[PathBuf], fits: impl Fn(&Elf) -> bool) -> Option<Elf> {
        let roots = [Some(&near.root), Some(&self.root).filter(|own| **own != near.root)];
        roots
            .into_iter()
            .flatten()
            .flat_map(|root| paths.iter().filter_map(|path| Elf::open(root, path).ok()))
            .find(fits)
    }

    pub(super) fn stored_debug(&self, id: BuildId) -> Option<Elf> {
        self.cached(id, Part::Debug).or_else(|| self.download(id, Artifact::DebugInfo))
    }

    pub(super) fn cached(&self, id: BuildId, part: Part) -> Option<Elf> {
        Elf::open(&Root::Own, &self.cache.as_ref()?.path_of(id, part)).ok().filter(|elf| elf.has_build_id(id))
    }

    fn download(&self, id: BuildId, artifact: Artifact) -> Option<Elf> {
        self.debuginfod.as_ref()?.fetch(id, artifact)
    }
}

pub(super) fn build_id_path(id: BuildId) -> PathBuf {
    let id = id.to_string();
    format!("{DEBUG_FOLDER}/.build-id/{}/{}.debug", &id[..2], &id[2..]).into()
}

/// Opens a file that a running process has mapped at `addresses`, even if it has been deleted or
/// lies in a container. `relatives` are likely to share its root, should it have exited.
pub fn open_in_process(
    pid: u32,
    relatives: &[u32],
    addresses: Range<u64>,
    path: &Path,
    file: FileId,
) -> Result<Elf, Unavailable> {
    let in_root = |root: Root| open_checked(root.open(path), &root, path, file);
    let through =
        |link: String| open_checked(Root::Own.open(link.as_ref()), &Root::of_process(pid), path, file);
    // Our own root comes first, since it will still be there when the process is gone.
    in_root(Root::Own).or_else(|cause| {
        let roots = std::iter::once(&pid).chain(relatives).map(|&pid| in_root(Root::of_process(pid)));
        let links = [
            format!("/proc/{pid}/map_files/{:x}-{:x}", addresses.start, addresses.end),
            format!("/proc/{pid}/exe"),
        ];
        roots.chain(links.into_iter().map(through)).find_map(Result::ok).ok_or(cause)
    })
}

fn open_checked(
    opened: io::Result<File>,
    root: &Root,
    path: &Path,
    expected: FileId,
) -> Result<Elf, Unavailable> {
    let file = opened?;
    // Overlay and btrfs mounts report other device numbers than the kernel's records do.
    if let FileId::Inode { inode, generation, .. } = expected {
        let (about, stamped, generation) = (file.metadata()?, (generation >> 32) as u32, generation as u32);
        let is_reused = generation != 0 && generation_of(&file).is_some_and(|now| now != generation);
        if about.ino() != inode || is_reused || (stamped != 0 && stamped != stamp(&about)) {
            return Err(Unavailable::Changed);
        }
    }
    let elf = Elf::from_file(&file, root, path)?;
    if expected.build_id().is_some_and(|id| !elf.has_build_id(id)) {
        Err(Unavailable::Changed)
    } else {
        Ok(elf)
    }
}

/// Tells a file from an earlier one with the same inode number.
fn generation_of(file: &File) -> Option<u32> {
    let mut generation: libc::c_long = 0;
    // SAFETY: the request writes at most a `long`.
    let failed = unsafe {
        libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(file), libc::FS_IOC_GETVERSION, &raw mut generation)
    };
    (failed == 0).then_some(generation as u32)
}

/// The vDSO that the running kernel gives 64-bit processes.
pub fn own_vdso() -> Option<Elf> {
    // SAFETY: the kernel maps a whole ELF image at this address for the life of the process, and its
    // section headers come last.
    let image = unsafe {
        let header = (libc::getauxval(libc::AT_SYSINFO_EHDR) as *const libc::Elf64_Ehdr).as_ref()?;
        let size = header.e_shoff as usize + usize::from(header.e_shnum) * usize::from(header.e_shentsize);
        std::slice::from_raw_parts(std::ptr::from_ref(header).cast(), size)
    };
    Elf::from_bytes(Bytes::from_static(image)).ok()
}

/// That of 32-bit processes is found only in one of them.
pub fn vdso_in_process(tid: u32, addresses: Range<u64>) -> Option<Elf> {
    const MAX_BYTES: u64 = 256 << 10;
    let mut image = vec![0; addresses.end.saturating_sub(addresses.start).min(MAX_BYTES) as usize];
    File::open(format!("/proc/{tid}/mem")).ok()?.read_exact_at(&mut image, addresses.start).ok()?;
    Elf::from_bytes(Some(image).filter(|image| image.starts_with(b"\x7fELF\x01"))?.into()).ok()
}

/// By module name.
pub(super) type ModuleFiles = HashMap<String, Vec<PathBuf>>;
