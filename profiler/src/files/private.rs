//! Folders that only this user can write, and a cache in them for results that are slow to make.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::draft::write_atomically;
use super::mapped::releasable;
use super::place::is_superior;

/// Past this, the oldest entries of a folder go.
const MAX_BYTES: u64 = 256 << 20;

pub struct PrivateCache(PathBuf);

/// `$XDG_CACHE_HOME`, or its default.
pub fn cache_home() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    chosen.or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

pub fn make_private_folder(folder: &Path) -> io::Result<()> {
    check_private(folder)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Fails if another user could put files into the folder, as under `sudo -E`. It need not exist.
pub fn check_private(folder: &Path) -> io::Result<()> {
    let (user, folder) = (rustix::process::geteuid().as_raw(), std::path::absolute(folder)?);
    // A link counts with both the folders that it lies in and those that it leads to.
    let real = folder.ancestors().find_map(|existing| existing.canonicalize().ok()).unwrap_or_default();
    for ancestor in folder.ancestors().chain(real.ancestors()) {
        let Ok(about) = ancestor.metadata() else { continue };
        let others_write =
            about.mode() & 0o002 != 0 || (about.mode() & 0o020 != 0 && user == 0 && about.gid() != 0);
        let is_sticky = about.mode() & 0o1000 != 0 && ancestor != folder;
        let owners = [about.uid(), ancestor.symlink_metadata()?.uid()];
        if owners.iter().any(|&owner| owner != user && !is_superior(owner)) || (others_write && !is_sticky) {
            let why = format!("another user can write to {}", crate::text::printable_path(ancestor));
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        }
    }
    Ok(())
}

impl PrivateCache {
    /// `kind` names the folder, and includes the version of its format.
    pub fn open(kind: &str) -> Option<Self> {
        let folder = cache_home()?.join("prof").join(kind);
        make_private_folder(&folder).inspect_err(|error| log::info!("not caching {kind}: {error}")).ok()?;
        Some(Self(folder))
    }

    /// The entry's parts, end to end, starting on a page boundary.
    pub fn load(&self, key: &str) -> Option<Bytes> {
        let file = File::open(self.0.join(key)).ok()?;
        // SAFETY: entries are replaced, never changed.
        let bytes = releasable(unsafe { memmap2::MmapOptions::new().populate().map(&file) }.ok()?);
        // A crash of the machine can leave a file with holes.
        let (content, checksum) = bytes.split_last_chunk()?;
        (crc32fast::hash(content) == u32::from_ne_bytes(*checksum)).then(|| bytes.slice(..content.len()))
    }

    /// A failure costs only time, in a later run.
    pub fn store(&self, key: &str, parts: &[&[u8]]) {
        let stored = write_atomically(&self.0.join(key), |file| {
            let mut checksum = crc32fast::Hasher::new();
            parts.iter().inspect(|part| checksum.update(part)).try_for_each(|part| file.write_all(part))?;
            file.write_all(&checksum.finalize().to_ne_bytes())
        });
        if let Err(error) = stored.and_then(|()| self.prune()) {
            log::info!("cannot cache in {}: {error}", self.0.display());
        }
    }

    fn prune(&self) -> io::Result<()> {
        let entries =
            fs::read_dir(&self.0)?.flatten().filter_map(|entry| Some((entry.metadata().ok()?, entry.path())));
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by_key(|(about, _)| std::cmp::Reverse(about.atime().max(about.mtime())));
        let mut total = 0;
        for (about, path) in entries {
            total += about.len();
            if total > MAX_BYTES {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}
