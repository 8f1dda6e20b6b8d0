//! Where in each function its samples fell: at which instruction, or under which call.

use hashbrown::HashMap;

use super::{Group, WeighedStack, Weight};
use crate::symbols::{FunctionId, Names, SiteId};

#[derive(Clone, Copy)]
pub struct Spot {
    pub group: Group,
    pub site: SiteId,
    pub own: Weight,
    /// Of the samples in what is called here. A stack counts at a function's innermost frame only.
    pub called: Weight,
}

/// By the function that holds the code, never by one that is inlined there.
#[derive(Default)]
pub struct Spots(HashMap<FunctionId, Vec<Spot>>);

impl Spots {
    /// The stacks of a group should come together.
    pub fn new(stacks: &[WeighedStack], names: &Names) -> Self {
        let function_of: Vec<_> =
            (0..names.site_count() as u32).map(|site| names.outer_frame(SiteId(site)).function).collect();
        let mut last_stack_of = vec![0; names.function_count()];
        // By site: its own weight and that of its callees, in the current group.
        let mut sums = vec![[Weight::default(); 2]; names.site_count()];
        let (mut spots, mut touched, mut number) = (Self::default(), Vec::new(), 0u32);
        for run in stacks.chunk_by(|a, b| a.group == b.group) {
            for stack in run {
                number += 1;
                for (depth, &site) in stack.sites.iter().enumerate() {
                    let function = function_of[site.0 as usize];
                    if std::mem::replace(&mut last_stack_of[function.0 as usize], number) != number {
                        let sum = &mut sums[site.0 as usize];
                        if sum[0].samples + sum[1].samples == 0 {
                            touched.push(site);
                        }
                        sum[usize::from(depth > 0)] += stack.weight;
                    }
                }
            }
            for site in touched.drain(..) {
                let [own, called] = std::mem::take(&mut sums[site.0 as usize]);
                let spot = Spot { group: run[0].group, site, own, called };
                spots.0.entry(function_of[site.0 as usize]).or_default().push(spot);
            }
        }
        spots
    }

    pub fn of(&self, function: FunctionId) -> &[Spot] {
        self.0.get(&function).map_or(&[], Vec::as_slice)
    }

    /// In no order.
    pub fn functions(&self) -> impl Iterator<Item = FunctionId> {
        self.0.keys().copied()
    }
}
