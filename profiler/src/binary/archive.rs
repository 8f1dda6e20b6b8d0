//! Gathers whole builds in the build-id cache, and packs them into the archive that `perf archive` makes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result};

use super::build_id_cache::{BuildIdCache, Part};
use super::{Elf, Locator, Root};
use crate::machine::{ImageId, ImageKind, Images};
use crate::perfdata::file_id::BuildId;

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
                        add_with_debug_data(cache, image.path(), &elf, locator)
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

/// Keeps a file with all that describes it, and gives the builds that this makes.
pub fn add_with_debug_data(
    cache: &BuildIdCache,
    name: &Path,
    elf: &Elf,
    locator: &Locator,
) -> Result<Vec<BuildId>> {
    let has_code = elf.has_section(".text") || !elf.has_section(".debug_info");
    cache.add(name, if has_code { Part::of_runtime(name) } else { Part::Debug }, elf)?;
    let debug = locator.debug(elf).filter(|debug| debug.build_id.is_some());
    debug.iter().try_for_each(|debug| cache.add(name, Part::Debug, debug))?;
    let shared = locator.supplementary(debug.as_ref().unwrap_or(elf));
    shared.iter().try_for_each(|shared| cache.add(&shared.path, Part::Debug, shared))?;
    Ok([Some(elf), shared.as_ref()].into_iter().filter_map(|elf| elf?.build_id).collect())
}
