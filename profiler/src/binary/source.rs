//! Finds the source files that debug data names.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::Root;

const MAX_SOURCE_BYTES: u64 = 64 << 20;

/// Under `folder`, with ever fewer of the path's own folders, and then where it was built.
pub fn read_source(path: &Path, folder: Option<&Path>) -> std::io::Result<Vec<u8>> {
    let parts: Vec<_> =
        path.components().filter(|part| matches!(part, std::path::Component::Normal(_))).collect();
    let moved = folder.into_iter().flat_map(|folder| {
        (0..parts.len()).map(|skipped| folder.join(parts[skipped..].iter().collect::<PathBuf>()))
    });
    let file = moved
        .into_iter()
        .find_map(|path| Root::Own.open(&path).ok())
        .map_or_else(|| Root::Own.open(path), Ok)?;
    let mut bytes = Vec::new();
    // The kernel's own files claim to be empty, and reading one such as /proc/kmsg takes its content away.
    (&file).take(file.metadata()?.len().min(MAX_SOURCE_BYTES)).read_to_end(&mut bytes).map(|_| bytes)
}
