//! The files that recorded processes map. Each is opened as soon as it is seen, while it still can be.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use hashbrown::{HashMap, HashSet};

use crate::binary::build_id_cache::{BuildIdCache, Part};
use crate::binary::{Elf, Locator, Root, open_in_process, own_vdso, stamp, vdso_in_process};
use crate::capture::kernel;
use crate::machine::{Image, ImageId, Machine};
use crate::perfdata::file_id::FileId;
use crate::perfdata::record::Mmap;
use crate::python::Build;
use crate::symbols::{Functions, Variables};
use crate::unwind::Table;

/// How many of a process's ancestors may stand in for it once it has exited.
const ANCESTORS: usize = 4;

pub struct MappedFile {
    pub elf: Elf,
    pub python: Option<Build>,
    debug: OnceCell<Option<Elf>>,
    table: OnceCell<Option<Table>>,
    functions: OnceCell<Functions>,
    variables: OnceCell<Variables>,
}

impl MappedFile {
    fn new(elf: Elf) -> Rc<Self> {
        let file = Self::with(Build::of(&elf), elf, OnceCell::new());
        // A container's root goes away with its process.
        if file.elf.root != Root::Own {
            file.debug();
        }
        Rc::new(file)
    }

    fn with(python: Option<Build>, elf: Elf, debug: OnceCell<Option<Elf>>) -> Self {
        Self {
            python,
            elf,
            debug,
            table: OnceCell::new(),
            functions: OnceCell::new(),
            variables: OnceCell::new(),
        }
    }

    /// With the same debug file, so that its table will be the same as the kernel has.
    fn unread(&self) -> Rc<Self> {
        Rc::new(Self::with(self.python.clone(), self.elf.clone(), self.debug.clone()))
    }

    fn debug(&self) -> Option<&Elf> {
        self.debug.get_or_init(|| Locator::default().debug(&self.elf)).as_ref()
    }

    pub fn table(&self) -> Option<&Table> {
        let build = || Table::of(&self.elf, || self.debug().cloned());
        self.table.get_or_init(|| build().filter(|_| self.elf.is_intact())).as_ref()
    }

    pub fn functions(&self) -> &Functions {
        self.functions.get_or_init(|| Functions::new(&self.elf, self.debug()))
    }

    pub fn variables(&self) -> &Variables {
        self.variables.get_or_init(|| Variables::new(&self.elf, self.debug()))
    }

    pub fn add_to_cache(&self, cache: &BuildIdCache, image: &Image) -> anyhow::Result<()> {
        cache.add(image.path(), Part::of_runtime(image.path()), &self.elf)?;
        // A debug file in our own root will be found again. One in a container will not.
        let in_container = self.debug().filter(|debug| debug.root != Root::Own && debug.build_id.is_some());
        in_container.map_or(Ok(()), |debug| cache.add(image.path(), Part::Debug, debug))
    }
}

/// A file's path and id, as the kernel gave them.
type Given = (Box<[u8]>, FileId);

#[derive(Default)]
pub struct Files {
    /// The value has the id that the recording is to have.
    opened: HashMap<Given, (FileId, Rc<MappedFile>)>,
    by_image: HashMap<ImageId, Rc<MappedFile>>,
}

impl Files {
    /// Opens the mapping's file, and gives the mapping its build-id if the kernel did not.
    pub fn open(&mut self, mmap: &mut Mmap, time: u64, machine: &Machine) -> Option<Rc<MappedFile>> {
        let is_vdso = mmap.path == b"[vdso]";
        let is_32_bit_vdso = is_vdso && mmap.start <= u32::MAX.into();
        if !is_vdso && mmap.file == FileId::Unknown {
            return None;
        }
        let is_memory = mmap.path.starts_with(b"/memfd:");
        if !is_memory {
            mmap.path = mmap.path.strip_suffix(b" (deleted)").unwrap_or(mmap.path);
        }
        let key = (if is_32_bit_vdso { b"[vdso32]" } else { mmap.path }.into(), mmap.file);
        let (id, file) = match self.opened.get(&key).filter(|(_, file)| file.elf.seems_current()) {
            Some(known) => known.clone(),
            None => {
                let elf = if is_32_bit_vdso {
                    vdso_in_process(mmap.tid, mmap.start..mmap.start + mmap.length)
                } else if is_vdso {
                    own_vdso()
                } else {
                    open_file(mmap, time, machine)
                };
                let Some(elf) = elf else {
                    // No file will match this, so that no later one can pass for the one that ran.
                    mmap.file = stamped(mmap.file, 2);
                    return None;
                };
                let id = elf
                    .build_id
                    .map_or(stamped(mmap.file, elf.metadata.as_ref().map_or(0, stamp)), FileId::Build);
                self.opened.entry(key).insert((id, MappedFile::new(elf))).get().clone()
            }
        };
        mmap.file = id;
        Some(file)
    }

    pub fn assign(&mut self, image: ImageId, file: Rc<MappedFile>) {
        let known = self.by_image.entry(image).or_insert_with(|| file.clone());
        if !Rc::ptr_eq(known, &file) && !known.elf.is_intact() {
            *known = file;
        }
    }

    pub fn count(&self) -> usize {
        self.opened.len()
    }

    /// Closes the others, which lets the disk have back those that were deleted.
    pub fn retain(&mut self, used: &HashSet<ImageId>) {
        self.by_image.retain(|image, _| used.contains(image));
        let kept: HashSet<_> = self.by_image.values().map(Rc::as_ptr).collect();
        self.opened.retain(|_, (_, file)| kept.contains(&Rc::as_ptr(file)));
    }

    /// Drops what has been read from all files but the `spared`, and says from how many.
    pub fn evict(&mut self, spared: impl Iterator<Item = ImageId>) -> u64 {
        let spared: HashSet<_> =
            spared.filter_map(|image| Some(Rc::as_ptr(self.by_image.get(&image)?))).collect();
        // The old ones are held until the end, so that no new one gets the address of one.
        let mut replaced = HashMap::new();
        for file in self.by_image.values_mut().chain(self.opened.values_mut().map(|(_, file)| file)) {
            if !spared.contains(&Rc::as_ptr(file))
                && (file.table.get().is_some() || file.functions.get().is_some())
            {
                *file = replaced
                    .entry(Rc::as_ptr(file))
                    .or_insert_with(|| (file.clone(), file.unread()))
                    .1
                    .clone();
            }
        }
        replaced.len() as u64
    }

    #[inline]
    pub fn get(&self, image: ImageId) -> Option<&MappedFile> {
        self.by_image.get(&image).map(|file| &**file)
    }
}

fn open_file(mmap: &Mmap, time: u64, machine: &Machine) -> Option<Elf> {
    let parent =
        |pid: &u32| machine.process(*pid).map(|process| process.parent).filter(|&parent| parent != 0);
    let relatives: Vec<u32> = std::iter::successors(parent(&mmap.pid), parent).take(ANCESTORS).collect();
    let path = Path::new(OsStr::from_bytes(mmap.path));
    // Through the thread, since the first one may have exited.
    let elf =
        open_in_process(mmap.tid, &relatives, mmap.start..mmap.start + mmap.length, path, mmap.file).ok()?;
    // Without a build-id, only its age shows that it was not written over since. Time zero is before the recording.
    let age = elf.metadata.as_ref().and_then(|about| about.modified().ok()?.elapsed().ok());
    let is_newer =
        time != 0 && age.is_some_and(|age| age.as_nanos() < kernel::now().saturating_sub(time).into());
    (elf.build_id.is_some() || !is_newer).then_some(elf)
}

/// Puts a file's stamp into the half of its generation that the kernel leaves empty.
fn stamped(mut id: FileId, stamp: u32) -> FileId {
    if let FileId::Inode { generation, .. } = &mut id {
        *generation |= u64::from(stamp) << 32;
    }
    id
}
