//! Embeds the name of each sampled function in the recording, before the first sample that needs it.

use std::collections::BTreeMap;

use hashbrown::HashSet;

use super::files::Files;
use super::kernel_code::KernelCode;
use crate::machine::{AddressSpace, ImageId, ImageKind, Images};
use crate::perfdata::extension::{Extension, NamedRange};
use crate::perfdata::record::{Origin, Record};

const FILTER_BITS: u32 = 15;

#[derive(Default)]
struct Sampled {
    offsets: HashSet<u64>,
    /// Those of `offsets` that have not been looked up.
    new: Vec<u64>,
    /// The starts of the functions that have been written.
    written: HashSet<u64>,
}

pub struct NameCollector {
    /// Lets nearly all frames pass without a look-up: the addresses last seen, mixed with their space.
    filter: Box<[u64; 1 << FILTER_BITS]>,
    images: BTreeMap<ImageId, Sampled>,
}

impl NameCollector {
    pub fn new() -> Self {
        Self { filter: bytemuck::zeroed_box(), images: BTreeMap::new() }
    }

    /// Gives the first address that is not mapped, and leaves out those after it.
    #[inline]
    pub fn add(&mut self, space: &AddressSpace, addresses: &[u64]) -> Option<usize> {
        const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
        let salt = space.version.wrapping_add(1).wrapping_mul(MIX);
        for (index, &address) in addresses.iter().enumerate() {
            let key = address ^ salt;
            let seen = &mut self.filter[(key.wrapping_mul(MIX) >> (64 - FILTER_BITS)) as usize];
            if *seen == key {
                continue;
            }
            let Some(mapping) = space.find(address) else { return Some(index) };
            *seen = key;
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

    /// Appends the records for the functions that are new.
    pub fn write(&mut self, images: &Images, files: &Files, kernel: &mut KernelCode, out: &mut Vec<u8>) {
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
                    if file.elf.was_overwritten() {
                        functions.clear();
                    }
                }
                _ => {}
            }
            new.clear();
            functions.sort_unstable();
            Record::Extension(Extension::Names { path: &image.path, file: image.file, functions })
                .write(&Origin::default(), out);
        }
    }
}
