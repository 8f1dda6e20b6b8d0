//! The code mappings of one process, or of the kernel.

use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// Of `start`. For the kernel and for anonymous memory, offsets are addresses.
    pub file_offset: u64,
    pub image: ImageId,
}

impl Mapping {
    #[inline]
    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.start).wrapping_add(self.file_offset)
    }

    #[inline]
    pub fn contains(&self, address: u64) -> bool {
        (self.start..self.end).contains(&address)
    }

    /// Whether the two overlap, and put different code there.
    pub fn contradicts(&self, other: &Self) -> bool {
        self.start < other.end
            && other.start < self.end
            && (self.image != other.image || self.offset_of(0) != other.offset_of(0))
    }
}

/// Cheap to clone, as `fork` needs.
#[derive(Clone, Default)]
pub struct AddressSpace {
    /// In order of address, without overlaps.
    mappings: Arc<Vec<Mapping>>,
    /// Unique to this space, and new whenever a mapped address comes to mean other code.
    pub version: u64,
}

impl AddressSpace {
    #[inline]
    pub fn find(&self, address: u64) -> Option<&Mapping> {
        let index = self.mappings.partition_point(|mapping| mapping.end <= address);
        self.mappings.get(index).filter(|mapping| mapping.start <= address)
    }

    pub fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    pub(super) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.mappings) > 1
    }

    /// The kernel reports no unmapping: a new mapping replaces whatever it covers.
    pub(super) fn insert(&mut self, new: Mapping, fresh_version: u64) {
        if new.start >= new.end {
            return;
        }
        let covered = self.overlapping(new.start, new.end);
        if self.version == 0 || self.mappings[covered].iter().any(|old| old.contradicts(&new)) {
            self.version = fresh_version;
        }
        self.replace(new.start, new.end, Some(new));
    }

    pub(super) fn remove(&mut self, start: u64, end: u64, fresh_version: u64) {
        self.version = fresh_version;
        self.replace(start, end, None);
    }

    fn overlapping(&self, start: u64, end: u64) -> std::ops::Range<usize> {
        let first = self.mappings.partition_point(|mapping| mapping.end <= start);
        first..self.mappings.partition_point(|mapping| mapping.start < end).max(first)
    }

    fn replace(&mut self, start: u64, end: u64, new: Option<Mapping>) {
        let covered = self.overlapping(start, end);
        let old = &self.mappings[covered.clone()];
        let before = old.first().filter(|old| old.start < start).map(|&old| Mapping { end: start, ..old });
        let after = old.last().filter(|old| old.end > end);
        let after = after.map(|&old| Mapping { start: end, file_offset: old.offset_of(end), ..old });
        Arc::make_mut(&mut self.mappings).splice(covered, [before, new, after].into_iter().flatten());
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ImageId(pub u32);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn the_last_mapping_of_an_address_wins(maps in prop::collection::vec((0..60u64, 0..20u64, 0..3u32), 0..20)) {
            let (mut space, mut model) = (AddressSpace::default(), [None; 80]);
            for (version, (start, length, image)) in (1..).zip(maps) {
                let (before, version_before) = (model, space.version);
                let new = Mapping { start, end: start + length, file_offset: 7, image: ImageId(image) };
                space.insert(new, version);
                (0..length).for_each(|at| model[(start + at) as usize] = Some((new.image, 7 + at)));
                if before.iter().zip(&model).any(|(old, new)| old.is_some() && old != new) {
                    prop_assert_ne!(space.version, version_before);
                }
            }
            for (address, expected) in (0..).zip(model) {
                prop_assert_eq!(space.find(address).map(|found| (found.image, found.offset_of(address))), expected);
            }
        }
    }
}
