//! Decides which kallsyms and which files describe the kernel of a recording.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use object::{Object, ObjectSymbol};

use super::kallsyms::Kallsyms;
use super::names::Unnamed;
use crate::binary::build_id_cache::Part;
use crate::binary::{Elf, Locator, Root};
use crate::capture::kernel;
use crate::files::read_at_most;
use crate::machine::{Image, ImageKind, Images};
use crate::perfdata::features::Features;
use crate::perfdata::file_id::BuildId;
use crate::text::printable_path;

/// Ten times that of a machine with many modules.
const MAX_KALLSYMS_BYTES: u64 = 256 << 20;

/// What the user has named with `-k` and `--kallsyms`.
#[derive(Default)]
pub struct KernelFiles {
    vmlinux: Option<Elf>,
    kallsyms: Option<Kallsyms>,
}

impl KernelFiles {
    pub fn is_empty(&self) -> bool {
        self.vmlinux.is_none() && self.kallsyms.is_none()
    }

    pub fn open(vmlinux: Option<PathBuf>, kallsyms: Option<PathBuf>) -> Result<Self> {
        let vmlinux = vmlinux.map(|path| {
            Elf::open(&Root::Own, &path).with_context(|| {
                format!("cannot use {} as vmlinux, an unpacked ELF file", printable_path(&path))
            })
        });
        let kallsyms = kallsyms.map(|path| {
            let parsed =
                read_at_most(&path, MAX_KALLSYMS_BYTES).map_err(anyhow::Error::from).and_then(|text| {
                    Kallsyms::parse(&text).map_err(|cause| match cause {
                        Unnamed::KernelAddressesHidden => {
                            anyhow!("all its addresses are zero: copy /proc/kallsyms as root")
                        }
                        _ => {
                            anyhow!("no line of it reads `ADDRESS TYPE NAME`, as those of /proc/kallsyms do")
                        }
                    })
                });
            parsed.with_context(|| format!("cannot use {} as kallsyms", printable_path(&path)))
        });
        Ok(Self { vmlinux: vmlinux.transpose()?, kallsyms: kallsyms.transpose()? })
    }
}

pub struct RecordedKernel {
    given: KernelFiles,
    release: String,
    /// For a recording without build-ids: whether it was made on this machine, with this release.
    pub looks_like_running: bool,
    core: OnceLock<Result<Kallsyms, Unnamed>>,
    with_modules: OnceLock<Result<Kallsyms, Unnamed>>,
    variables: OnceLock<Option<Kallsyms>>,
    functions: OnceLock<Option<Kallsyms>>,
}

/// A list of symbols, and what to add to an image's offset to get an address in it.
pub type Placed<T> = (T, u64);

impl RecordedKernel {
    pub fn new(given: KernelFiles, features: &Features) -> Self {
        let (hostname, release) = (Some(kernel::hostname()), Some(kernel::release()));
        Self {
            given,
            release: features.os_release.clone().filter(|release| !release.contains('/')).unwrap_or_default(),
            looks_like_running: features.hostname == hostname && features.os_release == release,
            core: OnceLock::new(),
            with_modules: OnceLock::new(),
            variables: OnceLock::new(),
            functions: OnceLock::new(),
        }
    }

    /// Whether the user's kallsyms is to be used instead of the names in the recording.
    pub(super) fn overrides_embedded(&self) -> bool {
        self.given.kallsyms.is_some()
    }

    fn build_id(&self, images: &Images) -> Option<BuildId> {
        let recorded = images.kernel().and_then(|image| images.build_id(image));
        recorded.or_else(|| kernel::build_id().filter(|_| self.looks_like_running))
    }

    /// An agent's folder may span an upgrade. Only its first kernel has more than the embedded names.
    fn is_described(&self, image: &Image, images: &Images) -> bool {
        image.file.build_id().is_none_or(|id| self.build_id(images).is_none_or(|first| first == id))
    }

    pub(super) fn is_running(&self, images: &Images) -> bool {
        self.build_id(images).zip(kernel::build_id()).map_or(self.looks_like_running, |(a, b)| a.matches(&b))
    }

    pub(super) fn kallsyms(
        &self,
        image: &Image,
        images: &Images,
        locator: &Locator,
    ) -> Result<Placed<&Kallsyms>, Unnamed> {
        if let ImageKind::Module { name } = &image.kind {
            return self.module_kallsyms(image, name, images);
        }
        self.is_described(image, images).then_some(()).ok_or(Unnamed::OtherKernel)?;
        let found = || {
            self.core.get_or_init(|| {
                if self.is_running(images) {
                    return Kallsyms::of_running_core();
                }
                let saved = || {
                    let path = locator.cache.as_ref()?.path_of(self.build_id(images)?, Part::Kallsyms);
                    read_at_most(&path, MAX_KALLSYMS_BYTES).ok()
                };
                Kallsyms::parse(&saved().ok_or(Unnamed::OtherKernel)?)
            })
        };
        let kallsyms =
            self.given.kallsyms.as_ref().map_or_else(|| found().as_ref().map_err(|&cause| cause), Ok)?;
        let shift = shift(image, images, |name| kallsyms.address_of(name));
        // Without an anchor, only the user can vouch that a list is from the same boot.
        let vouched = (self.overrides_embedded() && image.kind != ImageKind::EntryTrampoline).then_some(0);
        Ok((kallsyms, shift.or(vouched).ok_or(Unnamed::KernelAddressesHidden)?))
    }

    fn module_kallsyms(
        &self,
        image: &Image,
        name: &str,
        images: &Images,
    ) -> Result<Placed<&Kallsyms>, Unnamed> {
        if let Some(given) = &self.given.kallsyms {
            return Ok((given, image.start));
        }
        let same_build = images
            .build_id(image)
            .is_none_or(|id| kernel::module_build_id(name).is_some_and(|own| own.matches(&id)));
        let loaded = kernel::modules().into_iter().find(|module| module.name == name);
        let loaded = loaded.filter(|_| same_build && self.is_running(images)).ok_or(Unnamed::OtherKernel)?;
        Ok((self.running_kallsyms()?, loaded.addresses.start))
    }

    pub(super) fn running_kallsyms(&self) -> Result<&Kallsyms, Unnamed> {
        self.with_modules.get_or_init(Kallsyms::of_running_kernel).as_ref().map_err(|&cause| cause)
    }

    fn is_this_boot(&self, images: &Images) -> bool {
        let is_in_place = |image| {
            shift(image, images, |name| Kallsyms::of_running_core().ok()?.address_of(name)) == Some(0)
        };
        self.is_running(images) && images.kernel().is_some_and(is_in_place)
    }

    /// `name+0x10` for an address in a tracepoint's field, if the recording is of this very boot.
    pub fn function_name(&self, address: u64, images: &Images) -> Option<String> {
        let kallsyms =
            self.functions.get_or_init(|| self.is_this_boot(images).then(Kallsyms::of_running_core)?.ok());
        let found = self.given.kallsyms.as_ref().or(kallsyms.as_ref())?.find(address)?.range;
        Some(format!("{}+{:#x}", super::demangle(&found.name), address - found.start))
    }

    /// The name of a static variable, on the same terms.
    pub fn variable(&self, address: u64, images: &Images) -> Option<String> {
        self.variables
            .get_or_init(|| self.is_this_boot(images).then(Kallsyms::of_running_variables)?.ok())
            .as_ref()?
            .find(address)
            .map(|found| found.range.label(address, super::demangle))
    }

    /// vmlinux or a module's file.
    pub(super) fn file(&self, image: &Image, images: &Images, locator: &Locator) -> Option<Placed<Elf>> {
        if let ImageKind::Module { name } = &image.kind {
            let id = images
                .build_id(image)
                .or_else(|| kernel::module_build_id(name).filter(|_| self.is_running(images)))?;
            return Some((locator.module(Some(image.path()), name, id, &self.release)?, 0));
        }
        self.is_described(image, images).then_some(())?;
        let id = self.build_id(images);
        let given = self.given.vmlinux.clone().filter(|given| id.is_none_or(|id| given.has_build_id(id)));
        let vmlinux = given.or_else(|| locator.vmlinux(id?, &self.release))?;
        let shift = shift(image, images, |name| Some(vmlinux.object()?.symbol_by_name(name)?.address()))?;
        Some((vmlinux, shift))
    }

    /// What to tell a user whose vmlinux is of another build.
    pub fn refusal(&self, images: &Images) -> Option<String> {
        let (given, id) = (self.given.vmlinux.as_ref()?, self.build_id(images)?);
        let path = printable_path(&given.path);
        (!given.has_build_id(id))
            .then(|| format!("{path} was not used: it is not the recorded kernel, whose build-id is {id}"))
    }
}

/// Undoes KASLR by a symbol whose address the recording has.
fn shift(image: &Image, images: &Images, address_of: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    if image.kind == ImageKind::EntryTrampoline {
        return address_of("_entry_trampoline").or_else(|| address_of("entry_SYSCALL_64_trampoline"));
    }
    let ImageKind::Kernel { anchor: Some((symbol, recorded)) } = &images.kernel()?.kind else { return None };
    Some(address_of(symbol)?.wrapping_sub(*recorded))
}
