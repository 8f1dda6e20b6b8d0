//! Gives each distinct site and each distinct stack a number, so that all later work is done once for it.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use indexmap::IndexSet;
use profiler_common::step::End;

use crate::machine::Machine;
use crate::symbols::{Site, SiteId};

const CACHE_BITS: u32 = 16;
const MIX: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StackId(u32);

#[derive(Clone, Copy)]
struct Stack {
    start: usize,
    length: u32,
    end: End,
    /// Since [`Stacks::take_sample_counts`].
    samples: u64,
}

#[derive(Clone, Copy, Default)]
struct CachedSite {
    address: u64,
    /// The version of the address space, and in the low bit whether it is a return address.
    context: u32,
    site: u32,
}

pub struct Stacks {
    sites: IndexSet<Site, RandomState>,
    /// Spares nearly all frames the search for their mapping.
    cache: Box<[CachedSite; 1 << CACHE_BITS]>,
    stacks: Vec<Stack>,
    /// The sites of all stacks, end to end.
    frames: Vec<SiteId>,
    /// Each with the low half of its hash.
    ids: HashTable<(u32, StackId)>,
    hasher: RandomState,
}

/// A stack whose frames are being added, leaf first.
pub struct NewStack<'a> {
    stacks: &'a mut Stacks,
    machine: &'a mut Machine,
    pid: u32,
    /// For the user's frames and the kernel's.
    contexts: [u32; 2],
    start: usize,
    limit: usize,
}

impl Stacks {
    pub fn new() -> Self {
        Self {
            sites: IndexSet::default(),
            cache: vec![CachedSite::default(); 1 << CACHE_BITS]
                .try_into()
                .unwrap_or_else(|_| unreachable!("same size")),
            stacks: Vec::new(),
            frames: Vec::new(),
            ids: HashTable::new(),
            hasher: RandomState::default(),
        }
    }

    #[inline]
    pub fn begin<'a>(&'a mut self, machine: &'a mut Machine, pid: u32, max_frames: usize) -> NewStack<'a> {
        let versions = [machine.space(pid).map_or(0, |space| space.version), machine.kernel.version];
        // Zero turns the cache off: for a space without mappings, and after two billion of them.
        let contexts = versions.map(|version| u32::try_from(version * 2).unwrap_or(0));
        let start = self.frames.len();
        NewStack { stacks: self, machine, pid, contexts, start, limit: start.saturating_add(max_frames) }
    }

    pub fn sites(&self) -> &indexmap::set::Slice<Site> {
        self.sites.as_slice()
    }

    /// Leaf first, and never empty.
    #[inline]
    pub fn get(&self, id: StackId) -> &[SiteId] {
        self.stacks[id.0 as usize].sites(&self.frames)
    }

    pub fn end(&self, id: StackId) -> End {
        self.stacks[id.0 as usize].end
    }

    /// Each stack, with the number of its samples since the last call.
    pub fn take_sample_counts(&mut self) -> impl Iterator<Item = (&[SiteId], u64)> {
        self.stacks.iter_mut().map(|stack| (stack.sites(&self.frames), std::mem::take(&mut stack.samples)))
    }

    /// Forgets the stacks, and keeps the sites.
    pub fn clear(&mut self) {
        self.stacks.clear();
        self.frames.clear();
        self.ids.clear();
    }

    /// The same, and gives back their memory.
    pub fn release(&mut self) {
        (self.stacks, self.frames, self.ids) = Default::default();
    }
}

impl Stack {
    #[inline]
    fn sites<'a>(&self, frames: &'a [SiteId]) -> &'a [SiteId] {
        &frames[self.start..][..self.length as usize]
    }
}

impl NewStack<'_> {
    #[inline]
    pub fn push(&mut self, address: u64, in_kernel: bool, after_call: bool) {
        if self.stacks.frames.len() >= self.limit {
            return;
        }
        let context = self.contexts[usize::from(in_kernel)] | u32::from(after_call);
        let slot = ((address ^ u64::from(context) << 32).wrapping_mul(MIX) >> (64 - CACHE_BITS)) as usize;
        let cached = self.stacks.cache[slot];
        let site = if cached.address == address && cached.context == context && context > 1 {
            cached.site
        } else {
            self.find_site(address, in_kernel, after_call, slot, context)
        };
        self.stacks.frames.push(SiteId(site));
    }

    #[inline(never)]
    fn find_site(
        &mut self,
        address: u64,
        in_kernel: bool,
        after_call: bool,
        slot: usize,
        context: u32,
    ) -> u32 {
        let mapping = match in_kernel {
            true => self.machine.kernel_mapping(address),
            false => self.machine.space(self.pid).and_then(|space| space.find(address)).copied(),
        };
        let offset = mapping.map_or(address, |mapping| mapping.offset_of(address));
        let site = Site { image: mapping.map(|mapping| mapping.image), offset, in_kernel, after_call };
        let site = self.stacks.sites.insert_full(site).0 as u32;
        // An address that is not mapped may be so later, under the same version.
        if mapping.is_some() {
            self.stacks.cache[slot] = CachedSite { address, context, site };
        }
        site
    }

    #[inline]
    pub fn finish(self, end: End) -> StackId {
        let Stacks { stacks, frames, ids, hasher, .. } = self.stacks;
        let new = &frames[self.start..];
        let hash = hasher.hash_one(bytemuck::cast_slice::<_, u8>(new)) as u32;
        let spread = |hash: u32| u64::from(hash).wrapping_mul(MIX);
        let is_same = |&(other, id): &(u32, StackId)| {
            let stack = &stacks[id.0 as usize];
            other == hash
                && stack.end == end
                && bytemuck::cast_slice::<_, u8>(stack.sites(frames)) == bytemuck::cast_slice(new)
        };
        let next = StackId(stacks.len() as u32);
        let (_, id) =
            *ids.entry(spread(hash), is_same, |&(hash, _)| spread(hash)).or_insert((hash, next)).get();
        if id == next {
            stacks.push(Stack { start: self.start, length: new.len() as u32, end, samples: 0 });
        } else {
            frames.truncate(self.start);
        }
        stacks[id.0 as usize].samples += 1;
        id
    }
}
