//! Plays a whole recording into a [`NamedProfile`].

use std::sync::mpsc::sync_channel;

use super::{Item, Replay};
use crate::analysis::named::NamedProfile;
use crate::analysis::naming::{Namer, PathFinder};

/// So few that their stacks stay in the CPU's cache.
const SAMPLES_A_STRETCH: usize = 32 << 10;

impl Replay {
    /// Plays all that is left. [`Self::finish`] then tells the user what was wrong, and is for a process
    /// that is about to exit: one that goes on drops the replay instead.
    pub fn named(&mut self) -> NamedProfile {
        let (mut namer, (sender, stretches)) = (Namer::default(), sync_channel(2));
        let finder = std::thread::spawn(move || {
            let mut finder = PathFinder::default();
            stretches.into_iter().for_each(|stretch| finder.add(stretch));
            finder
        });
        let mut has_more = true;
        while has_more {
            has_more = self.advance(|item| {
                if let Item::Sample(hit) = item {
                    namer.add(hit)
                }
            });
            if !has_more || namer.pending() >= SAMPLES_A_STRETCH {
                let stretch = namer.take_stretch(self.take_stacks(), &self.symbolizer.names, &self.machine);
                sender.send(stretch).expect("the finder waits for all stretches");
            }
        }
        drop(sender);
        namer.finish(finder.join().expect("the finder does not panic"), &self.metadata.events)
    }
}
