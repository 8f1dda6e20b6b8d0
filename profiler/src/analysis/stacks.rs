//! Gives each distinct site and each distinct stack a number, so that all later work is done once for it.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use profiler_common::step::End;

use crate::machine::{Machine, Mapping};
use crate::perfdata::framing::Origin;
use crate::symbols::{Site, SiteId};

/// How many threads have their last stack remembered.
const RECENT_THREADS: usize = 32;

#[derive(Clone, Copy, Default, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StackId(pub(super) u32);

impl StackId {
    /// Stacks are numbered from zero, without gaps.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The addresses of one sample, leaf first.
#[derive(Default)]
pub struct RawStack {
    pub kernel: Vec<u64>,
    pub user: Vec<u64>,
    /// Whether the user's callers are return addresses, as the kernel's are, or call sites.
    pub user_frames_return: bool,
}

#[derive(Clone, Copy)]
struct Stack {
    start: usize,
    length: u32,
    end: End,
    /// Since [`Stacks::take_sample_counts`].
    samples: u64,
}

#[derive(Default)]
pub struct StackList {
    stacks: Vec<Stack>,
    /// The sites of all stacks, end to end.
    frames: Vec<SiteId>,
}

#[derive(Default)]
struct Sites {
    list: Vec<Site>,
    /// Each site's offset, the rest of it as one number, and its id: the table of callers, and that of
    /// leaves. Callers are few and looked up often, and so stay in the CPU's cache.
    ids: [HashTable<(u64, u32, SiteId)>; 2],
    hasher: RandomState,
}

/// A thread's last callers. Its next stack has mostly the same ones.
#[derive(Default)]
struct Recent {
    /// The version of their address space, and whether they are return addresses.
    context: (u64, bool),
    /// Outermost first, as far as they are mapped.
    callers: Vec<(u64, SiteId)>,
}

#[derive(Default)]
pub struct Stacks {
    sites: Sites,
    recent: [Recent; RECENT_THREADS],
    list: StackList,
    /// Each with the low half of its hash.
    ids: HashTable<(u32, StackId)>,
    /// By site: a guess at the stack that has no other frame, which spares recordings without stacks a search.
    lone: Vec<StackId>,
}

impl StackList {
    /// Leaf first, and never empty.
    #[inline]
    pub fn get(&self, id: StackId) -> &[SiteId] {
        self.stacks[id.0 as usize].sites(&self.frames)
    }

    pub fn end(&self, id: StackId) -> End {
        self.stacks[id.0 as usize].end
    }
}

impl Stack {
    #[inline]
    fn sites<'a>(&self, frames: &'a [SiteId]) -> &'a [SiteId] {
        &frames[self.start..][..self.length as usize]
    }
}

impl Sites {
    #[inline]
    fn intern(
        &mut self,
        mapping: Option<Mapping>,
        address: u64,
        in_kernel: bool,
        is_leaf: bool,
        returns: bool,
    ) -> SiteId {
        let (image, offset) =
            mapping.map_or((None, address), |mapping| (Some(mapping.image), mapping.offset_of(address)));
        let after_call = returns && !is_leaf;
        let rest =
            image.map_or(0, |image| image.0 + 1) << 2 | u32::from(in_kernel) << 1 | u32::from(after_call);
        let hash = |offset: u64, rest: u32| self.hasher.hash_one(offset ^ u64::from(rest) << 40);
        let table = &mut self.ids[usize::from(is_leaf)];
        let known = table.find(hash(offset, rest), |known| (known.0, known.1) == (offset, rest));
        known.map(|known| known.2).unwrap_or_else(|| {
            let site = SiteId(self.list.len() as u32);
            self.list.push(Site { image, offset, in_kernel, after_call });
            table.insert_unique(hash(offset, rest), (offset, rest, site), |known| hash(known.0, known.1));
            site
        })
    }
}

impl Stacks {
    #[inline]
    pub fn intern(&mut self, machine: &mut Machine, origin: &Origin, raw: &RawStack, end: End) -> StackId {
        let start = self.list.frames.len();
        for (index, &address) in raw.kernel.iter().enumerate() {
            self.list.frames.push(self.sites.intern(
                machine.kernel_mapping(address),
                address,
                true,
                index == 0,
                true,
            ));
        }
        if let Some((&leaf, callers)) = raw.user.split_first() {
            let process = machine.process(origin.pid);
            let (space, find) = (process.map(|process| &process.space), |address| {
                machine
                    .images
                    .python
                    .mapping(address)
                    .or_else(|| process?.find_code(address, &machine.images))
            });
            let recent = &mut self.recent[origin.tid as usize % RECENT_THREADS];
            let context = (space.map_or(0, |space| space.version), raw.user_frames_return);
            let shared =
                callers.iter().rev().zip(&recent.callers).take_while(|(new, (old, _))| *new == old).count();
            recent.callers.truncate(if std::mem::replace(&mut recent.context, context) == context {
                shared
            } else {
                0
            });
            // An address that is not mapped may be so later, under the same version.
            let mut mapped = usize::MAX;
            for &address in callers.iter().rev().skip(recent.callers.len()) {
                let mapping =
                    find(address.wrapping_sub(raw.user_frames_return.into())).or_else(|| find(address));
                mapped = mapped.min(if mapping.is_some() { usize::MAX } else { recent.callers.len() });
                recent.callers.push((
                    address,
                    self.sites.intern(mapping, address, false, false, raw.user_frames_return),
                ));
            }
            self.list.frames.push(self.sites.intern(find(leaf), leaf, false, true, false));
            self.list.frames.extend(recent.callers.iter().rev().map(|&(_, site)| site));
            recent.callers.truncate(mapped);
        }
        let &[site] = &self.list.frames[start..] else { return self.number(start, end) };
        self.lone.resize(self.sites.list.len(), StackId(0));
        let guess = self.lone[site.0 as usize];
        match self.list.stacks.get_mut(guess.index()) {
            Some(stack) if stack.end == end && stack.sites(&self.list.frames) == [site] => {
                stack.samples += 1;
                self.list.frames.truncate(start);
            }
            _ => self.lone[site.0 as usize] = self.number(start, end),
        }
        self.lone[site.0 as usize]
    }

    /// For addresses that are no chain of calls, in the process or in the kernel.
    pub fn intern_places(
        &mut self,
        machine: &mut Machine,
        origin: &Origin,
        addresses: impl Iterator<Item = u64>,
    ) -> StackId {
        let start = self.list.frames.len();
        for address in addresses {
            let in_process =
                machine.process(origin.pid).and_then(|process| process.find_code(address, &machine.images));
            let in_kernel = in_process.is_none().then(|| machine.kernel_mapping(address)).flatten();
            let site = self.sites.intern(
                in_process.or(in_kernel),
                address,
                in_kernel.is_some() || address.cast_signed() < 0,
                true,
                false,
            );
            self.list.frames.push(site);
        }
        self.number(start, End::Unchecked)
    }

    /// Numbers the stack whose frames are the last ones from `start` on.
    #[inline]
    fn number(&mut self, start: usize, end: End) -> StackId {
        let StackList { stacks, frames } = &mut self.list;
        let new: &[u8] = bytemuck::cast_slice(&frames[start..]);
        let hash = self.sites.hasher.hash_one(new) as u32;
        let spread = |hash: u32| u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let is_same = |&(other, id): &(u32, StackId)| {
            let stack = &stacks[id.0 as usize];
            other == hash && stack.end == end && bytemuck::cast_slice::<_, u8>(stack.sites(frames)) == new
        };
        let next = StackId(stacks.len() as u32);
        let (_, id) =
            *self.ids.entry(spread(hash), is_same, |&(hash, _)| spread(hash)).or_insert((hash, next)).get();
        if id == next {
            stacks.push(Stack { start, length: (frames.len() - start) as u32, end, samples: 0 });
        } else {
            frames.truncate(start);
        }
        stacks[id.0 as usize].samples += 1;
        id
    }

    /// For more samples than the one that interning it has counted.
    pub fn count(&mut self, id: StackId, samples: u64) {
        self.list.stacks[id.index()].samples += samples;
    }

    pub fn sites(&self) -> &[Site] {
        &self.sites.list
    }

    /// Each stack, with the number of its samples since the last call.
    pub fn take_sample_counts(&mut self) -> impl Iterator<Item = (&[SiteId], u64)> {
        let StackList { stacks, frames } = &mut self.list;
        stacks.iter_mut().map(|stack| (stack.sites(frames), std::mem::take(&mut stack.samples)))
    }

    /// Gives the stacks so far, and numbers the next ones anew. The sites stay.
    pub fn take_list(&mut self) -> StackList {
        self.ids.clear();
        std::mem::take(&mut self.list)
    }
}
