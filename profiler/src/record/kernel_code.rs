//! Describes the kernel's code to the recording as samples reach it: the kernel sends no records
//! about itself, its modules, or the BPF programs that were loaded earlier.

use std::cell::{OnceCell, RefCell};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::capture::kernel::{self, Module};
use crate::machine::{Image, ImageKind, KERNEL_NAME, Machine};
use crate::perfdata::extension::NamedRange;
use crate::perfdata::file_id::FileId;
use crate::perfdata::record::{Mmap, Record};
use crate::symbols::{Kallsyms, Unnamed};

const ANCHOR: &str = "_text";
const MODULES_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct KernelCode {
    core: OnceCell<Result<Kallsyms, Unnamed>>,
    /// The thread that reads `core`, which takes a tenth of a second unless it is cached.
    reading: RefCell<Option<JoinHandle<Result<Kallsyms, Unnamed>>>>,
    /// With modules and BPF programs. Slow to read, so only for a sample outside the kernel itself.
    loaded: Option<Kallsyms>,
    /// As of the last look at them.
    modules: Vec<Module>,
    modules_read: Option<Instant>,
    /// Whether `loaded` was read since the last tick, so that reading it again would be futile.
    is_fresh: bool,
    /// Whether generated code has come or gone since `loaded` was read.
    is_outdated: bool,
}

impl KernelCode {
    /// Reads the kernel's own symbols at once.
    pub fn ready() -> Self {
        Self { core: Kallsyms::of_running_core().into(), ..Self::default() }
    }

    fn core(&self) -> Result<&Kallsyms, Unnamed> {
        let read = || match self.reading.take() {
            Some(thread) => thread.join().expect("reading kallsyms does not panic"),
            None => Kallsyms::of_running_core(),
        };
        self.core.get_or_init(read).as_ref().map_err(|&cause| cause)
    }

    /// Whether the kernel's own symbols can be had without waiting. If not, they are on their way.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        let start = || std::thread::spawn(Kallsyms::of_running_core);
        self.core.get().is_some() || self.reading.get_mut().get_or_insert_with(start).is_finished()
    }

    /// The function of the kernel itself that a return address is in.
    pub fn core_name(&self, address: u64) -> Option<std::borrow::Cow<'_, [u8]>> {
        Some(self.core().ok()?.find(address.wrapping_sub(1))?.range.name)
    }

    /// Why kernel frames have no names, if there are any.
    pub fn problem(&self) -> Option<Unnamed> {
        self.core.get()?.as_ref().err().copied()
    }

    /// Gives the record that maps `address`, which no record has mapped yet, if it can be found.
    pub fn describe(&mut self, address: u64, has_kernel: bool, take: impl FnOnce(Record)) {
        if !has_kernel {
            return take(Record::Mmap(self.kernel_mapping(format!("{KERNEL_NAME}{ANCHOR}").as_bytes())));
        }
        let known = self.loaded.as_ref().and_then(|loaded| loaded.find(address));
        if !self.is_fresh && known.is_none_or(|symbol| self.is_outdated && symbol.is_generated()) {
            self.modules = kernel::modules();
            self.loaded = Kallsyms::of_running_kernel().ok();
            (self.is_fresh, self.is_outdated) = (true, false);
        }
        let Some((loaded, symbol)) =
            self.loaded.as_ref().and_then(|loaded| Some((loaded, loaded.find(address)?)))
        else {
            return;
        };
        if symbol.is_generated() {
            let NamedRange { start, size, name } = &symbol.range;
            return take(Record::Ksymbol { start: *start, length: *size as u32, name, removed: false });
        }
        let Some(module) = self.modules.iter().find(|module| Some(module.name.as_bytes()) == symbol.owner)
        else {
            return;
        };
        // Its start-up code lies elsewhere, and is freed.
        let own = loaded
            .all()
            .filter(|other| other.owner == symbol.owner && module.addresses.contains(&other.range.start));
        let (start, end) = (
            module.addresses.start,
            own.map(|other| other.range.start + other.range.size).max().unwrap_or(0),
        );
        if (start..end).contains(&address) {
            let file = kernel::module_build_id(&module.name).map_or(FileId::Unknown, FileId::Build);
            take(Record::Mmap(Mmap {
                file,
                ..Mmap::in_kernel(format!("[{}]", module.name).as_bytes(), start, end - start)
            }));
        }
    }

    fn kernel_mapping<'a>(&self, path: &'a [u8]) -> Mmap<'a> {
        let extent = self.core().ok().and_then(|core| {
            let last = core.all().next_back()?.range;
            Some((core.address_of(ANCHOR)?, last.start + last.size))
        });
        let (start, end) = extent.unwrap_or_default();
        let file = kernel::build_id().map_or(FileId::Unknown, FileId::Build);
        Mmap { file_offset: start, file, ..Mmap::in_kernel(path, start, end - start) }
    }

    /// Gives the records that unmap the modules that are gone, since others may take their place.
    pub fn forget_removed_modules(&mut self, machine: &Machine) -> Vec<Record<'static>> {
        if self.modules.is_empty() || self.modules_read.is_some_and(|then| then.elapsed() < MODULES_INTERVAL)
        {
            return Vec::new();
        }
        self.modules_read = Some(Instant::now());
        let now = kernel::modules();
        if now == self.modules {
            return Vec::new();
        }
        let is_gone = |image: &Image| match &image.kind {
            ImageKind::Module { name } => {
                !now.iter().any(|module| module.name == *name && module.addresses.start == image.start)
            }
            _ => false,
        };
        let gone = machine.kernel.mappings().iter().filter(|mapping| is_gone(&machine.images[mapping.image]));
        let records = gone.map(|mapping| Record::Ksymbol {
            start: mapping.start,
            length: (mapping.end - mapping.start) as u32,
            name: b"",
            removed: true,
        });
        let records = records.collect();
        (self.loaded, self.modules, self.is_fresh) = (None, now, false);
        records
    }

    /// Lets the next unknown address cause a new reading of kallsyms.
    pub fn tick(&mut self) {
        self.is_fresh = false;
    }

    /// For when the kernel says that generated code has come or gone.
    pub fn outdate(&mut self) {
        (self.is_outdated, self.is_fresh) = (true, false);
    }

    /// The function at an offset of the kernel or a module.
    pub fn function(&mut self, image: &Image, offset: u64) -> Option<NamedRange<'_>> {
        let ImageKind::Module { name } = &image.kind else {
            return Some(self.core().ok()?.find(offset)?.range);
        };
        if self.loaded.is_none() {
            self.loaded = Kallsyms::of_running_kernel().ok();
        }
        let symbol = self
            .loaded
            .as_ref()?
            .find(image.start + offset)
            .filter(|symbol| symbol.owner == Some(name.as_bytes()))?;
        Some(NamedRange { start: symbol.range.start.checked_sub(image.start)?, ..symbol.range })
    }
}
