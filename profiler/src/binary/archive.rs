//! Packs builds from the build-id cache into the archive that `perf archive` makes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;

use anyhow::{Context, Result};

use super::build_id_cache::{BuildIdCache, Part};
use super::{Locator, Root};
use crate::machine::{ImageId, ImageKind, Images};
use crate::perfdata::record::BuildId;

/// Puts the sampled files into the cache, if they are not there. Gives their builds, and the names of
/// those that cannot be had. The kernel's large files count only if the user has added them.
pub fn gather(
    cache: &BuildIdCache,
    sampled: &BTreeSet<ImageId>,
    images: &Images,
    locator: &Locator,
) -> Result<(Vec<BuildId>, Vec<String>)> {
    let (mut builds, mut missing) = (BTreeSet::new(), Vec::new());
    for image in sampled.iter().map(|&id| &images[id]) {
        let id = images.build_id(image);
        match image.kind {
            ImageKind::File | ImageKind::Vdso => {
                match locator.runtime(image, id).ok().filter(|elf| elf.build_id.is_some()) {
                    Some(elf) => builds.extend(
                        cache
                            .add_with_debug_data(image.path(), &elf, locator)
                            .with_context(|| format!("cannot keep {}", image.name))?,
                    ),
                    None => missing.push(image.name.clone()),
                }
            }
            _ => builds.extend(id.filter(|&id| cache.link_of(id).is_dir())),
        }
    }
    Ok((Vec::from_iter(builds), missing))
}

/// Unpacked into another cache, the archive adds these builds to it.
pub fn write(cache: &BuildIdCache, builds: &[BuildId], out: &mut File) -> io::Result<()> {
    let mut archive = tar::Builder::new(bzip2::write::BzEncoder::new(out, bzip2::Compression::fast()));
    archive.follow_symlinks(false);
    for &id in builds {
        let link = cache.link_of(id);
        let folder = cache
            .folder_behind(&link)
            .ok_or_else(|| io::Error::other(format!("{id} is not in the cache")))?;
        for part in Part::ALL.into_iter().filter(|&part| cache.path_of(id, part).is_file()) {
            // Not the file's own owner and mode: it may be a hard link to anybody's program.
            let file = Root::Own.open(&cache.path_of(id, part))?;
            let mut header = tar::Header::new_gnu();
            header.set_metadata_in_mode(&file.metadata()?, tar::HeaderMode::Deterministic);
            archive.append_data(&mut header, folder.join(part.file_name()), file)?;
        }
        archive.append_path_with_name(&link, link.strip_prefix(&cache.0).map_err(io::Error::other)?)?;
    }
    archive.into_inner()?.finish().map(drop)
}
