//! The recent samples of a live view.
//!
//! Old samples fade by being forgotten, an even share of them at a time. Scaling their weights down would
//! keep every stack for good, and dropping the light ones would wrong the functions with many callers.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::{Group, WeighedStack, Weight};
use crate::symbols::SiteId;

/// Each round forgets one sample in so many, so about as many rounds' worth of them are kept.
const LIFETIME: u64 = 8;

#[derive(Default)]
pub struct Fading {
    /// By group, sites and whether the stack is cut.
    weights: IndexMap<(Group, Box<[SiteId]>, bool), Weight, RandomState>,
    rounds: u64,
}

impl Fading {
    pub fn add(&mut self, stack: WeighedStack) {
        *self.weights.entry((stack.group, stack.sites.into(), stack.is_cut)).or_default() += stack.weight;
    }

    pub fn fade(&mut self) {
        self.rounds += 1;
        // Counting starts elsewhere in each round, or the first few stacks would never have their turn.
        let mut counted = self.rounds % LIFETIME;
        self.weights.retain(|_, weight| {
            counted += weight.samples;
            let samples = weight.samples - counted / LIFETIME;
            counted %= LIFETIME;
            let period = u128::from(weight.period) * u128::from(samples) / u128::from(weight.samples);
            *weight = Weight { period: period as u64, samples };
            samples > 0
        });
    }

    /// A group at a time.
    pub fn stacks(&self) -> Vec<WeighedStack<'_>> {
        let all = self.weights.iter();
        let mut stacks: Vec<_> = all
            .map(|((group, sites, is_cut), &weight)| WeighedStack {
                group: *group,
                sites,
                is_cut: *is_cut,
                weight,
            })
            .collect();
        stacks.sort_by_key(|stack| stack.group);
        stacks
    }
}

#[test]
fn stacks_level_off_and_rare_ones_keep_their_share() {
    let mut fading = Fading::default();
    for round in 0..200 {
        fading.fade();
        for sample in 0..1000 {
            // Half of the samples have one stack, and each of the others has a new one.
            let sites = &[SiteId(if sample % 2 == 0 { 0 } else { round * 1000 + sample })];
            let weight = Weight { period: 10, samples: 1 };
            fading.add(WeighedStack { group: Group::default(), sites, is_cut: false, weight });
        }
    }
    let stacks = fading.stacks();
    assert!((3900..4100).contains(&stacks.len()), "{}", stacks.len());
    assert!((39_000..41_000).contains(&stacks[0].weight.period));
    assert!(stacks[1..].iter().all(|stack| stack.sites[0].0 > 100_000));
}
