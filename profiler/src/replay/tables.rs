//! The unwind tables for a recording that holds copies of stacks, as `perf record --call-graph dwarf` makes.

use hashbrown::HashMap;
use profiler_common::rule::Rule;

use crate::binary::Locator;
use crate::machine::{AddressSpace, ImageId, Images};
use crate::unwind::{Table, rule_in};

#[derive(Default)]
pub struct Tables(HashMap<ImageId, Option<Table>>);

impl Tables {
    /// Gives the rule at each address of `space`.
    pub fn code(
        &mut self,
        space: &AddressSpace,
        images: &Images,
        locator: &Locator,
    ) -> impl FnMut(u64) -> Rule {
        move |address| {
            let Some(mapping) = space.find(address) else { return Rule::NO_MAPPING };
            let image = &images[mapping.image];
            let table = self.0.entry(mapping.image).or_insert_with(|| {
                let elf = locator.runtime(image, images.build_id(image)).ok()?;
                Table::of(&elf, || locator.debug(&elf))
            });
            rule_in(image, table.as_ref(), mapping.offset_of(address))
        }
    }
}
