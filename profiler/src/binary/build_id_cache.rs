//! perf's build-id cache, `~/.debug`, which keeps the files that recordings need.
//!
//! A file is kept as `<its path>/<build-id>/elf`, and `.build-id/xx/yyyy` links to that folder.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Elf, Root};
use crate::files::{check_private, make_private_folder, write_atomically};
use crate::perfdata::file_id::BuildId;

pub(super) const LINKS: &str = ".build-id";

const CHEAP_COPY_BYTES: usize = 32 << 20;
/// Anyone can run a sparse file of any size.
const MAX_COPY_BYTES: usize = 8 << 30;

/// The files in the folder of one build.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Runtime,
    Debug,
    Vdso,
    Kallsyms,
}

impl Part {
    pub const ALL: [Self; 4] = [Self::Runtime, Self::Debug, Self::Vdso, Self::Kallsyms];

    pub fn of_runtime(name: &Path) -> Self {
        if name == Path::new("[vdso]") { Self::Vdso } else { Self::Runtime }
    }

    pub fn file_name(self) -> &'static str {
        ["elf", "debug", "vdso", "kallsyms"][self as usize]
    }
}

#[derive(Clone)]
pub struct BuildIdCache(pub(super) PathBuf);

impl BuildIdCache {
    /// At `folder`, or else where perf has it.
    pub fn at(folder: Option<PathBuf>) -> Result<Self> {
        let folder = folder.or_else(|| std::env::var_os("PERF_BUILDID_DIR").map(PathBuf::from));
        let folder = folder.or_else(|| Some(std::env::home_dir()?.join(".debug")));
        let folder = folder.context("there is no home folder for the build-id cache: give --buildid-dir")?;
        // Any file can claim a build-id.
        if rustix::process::geteuid().is_root() {
            check_private(&folder)
                .context("root does not use this build-id cache (--buildid-dir names another)")?;
        }
        Ok(Self(folder))
    }

    pub(super) fn link_of(&self, id: BuildId) -> PathBuf {
        let id = id.to_string();
        self.0.join(LINKS).join(&id[..2]).join(&id[2..])
    }

    pub fn path_of(&self, id: BuildId, part: Part) -> PathBuf {
        self.link_of(id).join(part.file_name())
    }

    /// Keeps `elf` as a part of the build that ran as `name`: by a hard link where that is possible.
    pub fn add(&self, name: &Path, part: Part, elf: &Elf) -> Result<()> {
        let id = elf.build_id.context("it has no build-id")?;
        // Writing over a file in place changes its hard link too, and stripping keeps its build-id.
        let is_as_good = |kept: Elf| {
            kept.has_build_id(id)
                && [".symtab", ".debug_info"]
                    .iter()
                    .all(|name| kept.has_section(name) || !elf.has_section(name))
        };
        if Elf::open(&Root::Own, &self.path_of(id, part)).is_ok_and(is_as_good) {
            return Ok(());
        }
        let target = self.folder_for(name, id)?.join(part.file_name());
        let _ = fs::remove_file(&target);
        let is_same_file = |linked: fs::Metadata| {
            elf.metadata.as_ref().is_some_and(|own| (own.dev(), own.ino()) == (linked.dev(), linked.ino()))
        };
        // A link would keep a set-id program usable after its upgrade. And unlike a package manager, a
        // user may write over a file in place, so theirs are copied while that is cheap, and another's always.
        let is_ours = |about: &fs::Metadata| [0, rustix::process::geteuid().as_raw()].contains(&about.uid());
        let may_link =
            elf.metadata.as_ref().is_some_and(|about| about.mode() & 0o6002 == 0 && is_ours(about))
                && (elf.path.starts_with("/usr") || elf.bytes.len() > CHEAP_COPY_BYTES);
        let source = elf.root.outer_path(&elf.path);
        if may_link
            && fs::hard_link(source, &target).is_ok()
            && target.symlink_metadata().is_ok_and(is_same_file)
        {
            return Ok(());
        }
        ensure!(elf.bytes.len() <= MAX_COPY_BYTES, "it is larger than {} GiB", MAX_COPY_BYTES >> 30);
        Ok(write_atomically(&target, |file| file.write_all(&elf.bytes))?)
    }

    fn folder_for(&self, name: &Path, id: BuildId) -> io::Result<PathBuf> {
        let link = self.link_of(id);
        make_private_folder(link.parent().unwrap_or(&self.0))?;
        if link.is_dir() {
            return Ok(link);
        }
        let mut folder: PathBuf =
            name.components().filter(|part| matches!(part, Component::Normal(_))).collect();
        if folder.starts_with(LINKS) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "its path clashes with the cache's own"));
        }
        folder.push(id.to_string());
        make_private_folder(&self.0.join(&folder))?;
        let _ = fs::remove_file(&link);
        symlink(Path::new("../..").join(folder), &link)?;
        Ok(link)
    }

    /// Each build with the path that it ran under, in order of path.
    pub fn list(&self) -> Vec<(PathBuf, BuildId)> {
        let entries =
            |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let mut builds: Vec<_> = entries(self.0.join(LINKS))
            .flat_map(entries)
            .filter_map(|link| {
                let folder = self.folder_behind(&link)?;
                let id = BuildId::new(&hex::decode(folder.file_name()?.as_encoded_bytes()).ok()?)?;
                let name = folder.parent()?;
                let is_pseudo_file = name.as_os_str().as_encoded_bytes().starts_with(b"[");
                Some((if is_pseudo_file { name.to_owned() } else { Path::new("/").join(name) }, id))
            })
            .collect();
        builds.sort();
        builds
    }

    /// Says whether the build was there.
    pub fn remove(&self, id: BuildId) -> io::Result<bool> {
        let link = self.link_of(id);
        let Some(folder) = self.folder_behind(&link) else { return Ok(false) };
        if link.exists() {
            fs::remove_dir_all(self.0.join(folder))?;
        }
        fs::remove_file(link).map(|()| true)
    }

    /// Where a link leads, relative to the cache. A link that leads out of it is no entry.
    pub(super) fn folder_behind(&self, link: &Path) -> Option<PathBuf> {
        let folder = link.read_link().ok()?.strip_prefix("../..").ok()?.to_owned();
        let stays_inside = folder.components().all(|part| matches!(part, Component::Normal(_)));
        (stays_inside && folder.components().count() > 1).then_some(folder)
    }
}
