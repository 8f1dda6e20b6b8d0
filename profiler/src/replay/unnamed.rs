//! Sums up the code that has no names: which files, what share of the samples, and what would help.

use std::collections::BTreeMap;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::analysis::Stacks;
use crate::machine::{ImageId, Images};
use crate::symbols::{Names, SiteId, Unnamed};
use crate::text::share;

const FILES_A_LINE: usize = 4;

#[derive(Default)]
pub struct UnnamedTally {
    /// How many samples have an unnamed frame there.
    samples: IndexMap<(Unnamed, Option<ImageId>), u64, RandomState>,
    /// By site: its index in `samples`.
    by_site: Vec<Option<u32>>,
}

impl UnnamedTally {
    pub fn add(&mut self, stacks: &mut Stacks, names: &Names) {
        for site in self.by_site.len()..names.site_count() {
            let function = names.function(names.outer_frame(SiteId(site as u32)).function);
            self.by_site.push(function.unnamed().map(|cause| {
                let entry = self.samples.entry((cause, function.image));
                let index = entry.index();
                entry.or_default();
                index as u32
            }));
        }
        let mut last_counted = vec![usize::MAX; self.samples.len()];
        for (stack, (sites, samples)) in stacks.take_sample_counts().enumerate() {
            for index in sites.iter().filter_map(|site| self.by_site[site.0 as usize]) {
                if std::mem::replace(&mut last_counted[index as usize], stack) != stack {
                    self.samples[index as usize] += samples;
                }
            }
        }
    }

    pub fn summary(&self, images: &Images, all_samples: u64) -> Option<String> {
        let mut by_cause = BTreeMap::<Unnamed, BTreeMap<&str, u64>>::new();
        for (&(cause, image), &samples) in self.samples.iter().filter(|(_, samples)| **samples > 0) {
            *by_cause
                .entry(cause)
                .or_default()
                .entry(image.map_or("[unknown]", |image| &images[image].name))
                .or_default() += samples;
        }
        let lines = by_cause.into_iter().map(|(cause, files)| {
            let mut files = Vec::from_iter(files);
            files.sort_by_key(|&(_, samples)| std::cmp::Reverse(samples));
            let mut parts: Vec<_> = files
                .iter()
                .take(FILES_A_LINE)
                .map(|&(file, samples)| format!("{file} ({})", share(samples, all_samples)))
                .collect();
            parts
                .extend((files.len() > FILES_A_LINE).then(|| format!("{} more", files.len() - FILES_A_LINE)));
            format!("\n  {}: {}", parts.join(", "), cause.advice())
        });
        let lines: String = lines.collect();
        (!lines.is_empty())
            .then(|| format!("some frames have no name (with the share of samples that have one):{lines}"))
    }
}
