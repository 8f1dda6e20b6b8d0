//! What symbolizing gives: for each distinct place in the code, its frames.

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use crate::binary::Unavailable;
use crate::machine::ImageId;

/// A place in the code, the same in every process that maps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    /// `None` outside all mappings, where the offset is the address.
    pub image: Option<ImageId>,
    pub offset: u64,
    pub in_kernel: bool,
    /// A return address, which stands for the call before it.
    pub after_call: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, bytemuck::NoUninit)]
#[repr(transparent)]
pub struct SiteId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FunctionId(pub u32);

/// Why code has no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Unnamed {
    NoSymbol,
    NoFile(Unavailable),
    Generated,
    NotInMap,
    Unmapped,
    KernelAddressesHidden,
    NoKallsyms,
    OtherKernel,
}

impl Unnamed {
    /// The cause, and its fix.
    pub fn advice(self) -> &'static str {
        match self {
            Self::NoSymbol => {
                "no symbol there; install the debug package (find-dbgsym-packages FILE names it), or set DEBUGINFOD_URLS"
            }
            Self::NoFile(Unavailable::Missing) => {
                "not found; bring it with `prof archive`, or name its root with --symfs"
            }
            Self::NoFile(Unavailable::Forbidden) => "not readable by this user",
            Self::NoFile(Unavailable::Changed) => {
                "not the build that ran; add that one with `prof buildid-cache -a FILE`"
            }
            Self::NoFile(Unavailable::Damaged) => "not a valid ELF file",
            Self::NoFile(Unavailable::NoDescriptor) => "prof was out of descriptors; raise `ulimit -n`",
            Self::Generated => "code that was made at run time, with no file behind it",
            Self::NotInMap => {
                "code that was made at run time, and that no /tmp/perf-PID.map or jitdump names for that moment"
            }
            Self::Unmapped => "addresses outside all recorded code",
            Self::KernelAddressesHidden => {
                "the kernel hid its addresses; record as root, with kernel.kptr_restrict at 0 or 1"
            }
            Self::NoKallsyms => "there is no /proc/kallsyms; mount /proc",
            Self::OtherKernel => {
                "not what is running now; give the recorded kernel with -k, or its kallsyms with --kallsyms"
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Naming {
    Symbol,
    Inlined,
    /// Its bounds are known, and its name is made of its file and address.
    Bounds,
    /// A single address, which is its name.
    Address(Unnamed),
}

#[derive(Clone, Debug)]
pub struct Function {
    /// Demangled, and safe to print.
    pub name: Box<str>,
    pub naming: Naming,
    pub image: Option<ImageId>,
    pub in_kernel: bool,
    /// The offset at which it starts, unless it is inlined.
    pub start: u64,
    /// Zero where it is not known.
    pub size: u64,
}

impl Function {
    /// How far into it the site at `offset` lies.
    pub fn distance_to(&self, offset: u64) -> u64 {
        let is_generated = distance_in_slot(self.start).is_some() && self.naming == Naming::Symbol;
        distance_in_slot(offset).filter(|_| is_generated).unwrap_or(offset.saturating_sub(self.start))
    }

    pub fn unnamed(&self) -> Option<Unnamed> {
        match self.naming {
            Naming::Symbol | Naming::Inlined => None,
            Naming::Bounds => Some(Unnamed::NoSymbol),
            Naming::Address(cause) => Some(cause),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Line {
    pub(super) file: u32,
    pub number: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub function: FunctionId,
    pub line: Option<Line>,
}

#[derive(Default)]
pub struct Names {
    pub(super) functions: Vec<Function>,
    pub(super) frames: Vec<Frame>,
    /// By site: where its frames start and end.
    pub(super) sites: Vec<(u32, u32)>,
    pub(super) files: IndexSet<Box<str>, RandomState>,
}

impl Names {
    /// Inlined calls first, and last the function that holds them.
    #[inline]
    pub fn frames(&self, site: SiteId) -> &[Frame] {
        &self.frames[self.frame_range(site)]
    }

    /// Where the site's frames are in [`Self::all_frames`].
    #[inline]
    pub fn frame_range(&self, site: SiteId) -> std::ops::Range<usize> {
        let (start, end) = self.sites[site.0 as usize];
        start as usize..end as usize
    }

    pub fn all_frames(&self) -> &[Frame] {
        &self.frames
    }

    /// The frame of the function that holds the site.
    #[inline]
    pub fn outer_frame(&self, site: SiteId) -> Frame {
        self.frames[self.sites[site.0 as usize].1 as usize - 1]
    }

    #[inline]
    pub fn function(&self, id: FunctionId) -> &Function {
        &self.functions[id.0 as usize]
    }

    pub fn function_count(&self) -> usize {
        self.functions.len()
    }

    /// How many sites have their frames.
    pub fn site_count(&self) -> usize {
        self.sites.len()
    }

    /// The path of the source file. Safe to print.
    pub fn file(&self, line: Line) -> &str {
        &self.files[line.file as usize]
    }
}

/// What is wanted beyond the names of functions. Inlined calls and lines cost reading the DWARF.
#[derive(Clone, Copy, Debug, Default)]
pub struct Detail {
    pub inlined: bool,
    pub lines: bool,
    pub mangled: bool,
    /// The evaluator's frames instead of Python's.
    pub native: bool,
    /// No file is opened for what the recording does not name.
    pub only_embedded: bool,
}

impl Detail {
    pub const ONLY_EMBEDDED: Self =
        Self { inlined: false, lines: false, mangled: false, native: false, only_embedded: true };
}

/// A frame before its names are demangled and numbered.
pub struct RawFrame<'a> {
    pub naming: Naming,
    pub symbol: std::borrow::Cow<'a, [u8]>,
    pub start: u64,
    pub size: u64,
    pub line: Option<(std::borrow::Cow<'a, [u8]>, u32)>,
}

impl<'a> RawFrame<'a> {
    pub(super) fn named(symbol: std::borrow::Cow<'a, [u8]>, start: u64) -> Self {
        Self { naming: Naming::Symbol, symbol, start, size: 0, line: None }
    }
}

pub(super) const FIRST_SLOT: u64 = 1 << 62;

pub(super) const SLOT_BITS: u32 = 32;

/// How far into its function an offset lies, if it is a slot's.
pub(super) fn distance_in_slot(offset: u64) -> Option<u64> {
    (offset / FIRST_SLOT == 1).then_some(offset % (1 << SLOT_BITS))
}
