//! Embeds the name of each sampled function in the recording, before the first sample that needs it.

use std::collections::BTreeMap;

use hashbrown::HashSet;

use super::files::Files;
use super::kernel_code::KernelCode;
use crate::machine::{AddressSpace, ImageId, ImageKind, Images};
use crate::perfdata::extension::{Extension, NamedRange};
use crate::perfdata::framing::Origin;
use crate::perfdata::record::Record;

/// Past this, the addresses that have been seen are forgotten, which costs only time.
const MAX_SEEN: usize = 1 << 20;

#[derive(Default)]
struct Sampled {
    offsets: HashSet<u64>,
    /// Those of `offsets` that have not been looked up.
    new: Vec<u64>,
    /// The starts of the functions that have been written.
    written: HashSet<u64>,
}

#[derive(Default)]
pub struct NameCollector {
    /// Lets nearly all frames pass without a search for their mapping: addresses, mixed with their space.
    seen: HashSet<u64>,
    /// The last user stack and the version of its space. Most of the next one is the same.
    last: (Vec<u64>, u64),
    images: BTreeMap<ImageId, Sampled>,
    /// The numbers of those that have been written.
    pub python_functions: HashSet<u32>,
}

impl NameCollector {
    #[inline]
    pub fn add_user_stack(&mut self, space: &AddressSpace, frames: &[u64]) {
        let (last, version) = &mut self.last;
        let shared = frames.iter().rev().zip(last.iter().rev()).take_while(|(new, old)| new == old).count();
        let mut rest = &frames[..frames.len() - if *version == space.version { shared } else { 0 }];
        frames.clone_into(last);
        *version = space.version;
        while let Some(unmapped) = self.add(space, rest) {
            rest = &rest[unmapped + 1..];
        }
    }

    /// Gives the first address that is not mapped, and leaves out those after it.
    #[inline]
    pub fn add(&mut self, space: &AddressSpace, addresses: &[u64]) -> Option<usize> {
        let salt = space.version.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        for (index, &address) in addresses.iter().enumerate() {
            if self.seen.contains(&(address ^ salt)) {
                continue;
            }
            let Some(mapping) = space.find(address) else { return Some(index) };
            if self.seen.len() >= MAX_SEEN {
                self.seen.clear();
            }
            self.seen.insert(address ^ salt);
            let (sampled, offset) =
                (self.images.entry(mapping.image).or_default(), mapping.offset_of(address));
            if sampled.offsets.insert(offset) {
                sampled.new.push(offset);
            }
        }
        None
    }

    pub fn sampled_images(&self) -> impl Iterator<Item = ImageId> {
        self.images.keys().copied()
    }

    /// The records for the functions that are new.
    pub fn take_records(&mut self, images: &Images, files: &Files, kernel: &mut KernelCode) -> Vec<u8> {
        let mut records = Vec::new();
        for (&id, Sampled { new, written, .. }) in
            self.images.iter_mut().filter(|(_, sampled)| !sampled.new.is_empty())
        {
            let image = &images[id];
            let mut functions = Vec::new();
            let mut add = |found: Option<NamedRange>| {
                functions
                    .extend(found.filter(|found| written.insert(found.start)).map(NamedRange::into_owned))
            };
            match (&image.kind, files.get(id)) {
                // Kernel frames are return addresses, so readers look before them too.
                (ImageKind::Kernel { .. } | ImageKind::Module { .. }, _) => {
                    new.iter()
                        .flat_map(|&offset| [offset, offset.saturating_sub(1)])
                        .for_each(|offset| add(kernel.function(image, offset)));
                }
                (_, Some(file)) => {
                    new.iter().for_each(|&offset| add(file.functions().at_offset(offset)));
                    if !file.elf.is_intact() {
                        functions.clear();
                    }
                }
                _ => {}
            }
            new.clear();
            functions.sort_unstable();
            Record::Extension(Extension::Names { path: &image.path, file: image.file, functions })
                .write(&Origin::default(), &mut records);
        }
        records
    }
}
