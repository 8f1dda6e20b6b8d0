//! What a probe is put in: a program or library, the kernel, or one of its modules.

use std::cell::OnceCell;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use object::{Object, ObjectKind, ObjectSegment, ObjectSymbol};

use super::debug_info::DebugInfo;
use crate::binary::{Elf, Locator, Root, stamp};
use crate::capture::kernel;
use crate::cpu;
use crate::fetch::{Place, ProbedFile};
use crate::perfdata::extension::NamedRange;
use crate::symbols::{Functions, Kallsyms, demangle};
use crate::text::{printable, printable_path};

/// What `-x`, `-m` and `-k` say.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    File(PathBuf),
    Kernel { module: Option<String>, vmlinux: Option<PathBuf> },
}

enum Kind {
    User(Arc<ProbedFile>),
    /// Without its ELF file, the kernel has only kallsyms, and addresses are those of this boot.
    Kernel {
        module: Option<String>,
        kallsyms: Kallsyms,
    },
}

pub struct Subject {
    kind: Kind,
    /// Safe to print.
    pub name: String,
    pub(super) elf: Option<Elf>,
    pub(super) debug: Option<Elf>,
    functions: Option<Functions>,
    locator: Arc<Locator>,
    debug_info: OnceCell<Option<DebugInfo>>,
}

impl Subject {
    pub fn open(source: &Source, locator: &Arc<Locator>) -> Result<Self> {
        let (kind, name, elf) = match source {
            Source::File(path) => {
                let name = printable_path(path).into_owned();
                let (file, elf) = open_file(path).with_context(|| format!("cannot probe {name}"))?;
                (Kind::User(Arc::new(file)), name, Some(elf))
            }
            Source::Kernel { module, vmlinux } => {
                let kallsyms = if module.is_some() {
                    Kallsyms::of_running_kernel()
                } else {
                    Kallsyms::of_running_core()
                };
                let kallsyms = kallsyms
                    .map_err(|cause| anyhow!("cannot read the kernel's symbols: {}", cause.advice()))?;
                let name = module.as_ref().map_or("the kernel".to_owned(), |module| {
                    format!("the module {}", printable(module.as_bytes()))
                });
                let elf = kernel_file(module.as_deref(), vmlinux.as_deref(), locator)
                    .with_context(|| format!("cannot probe {name}"))?;
                (Kind::Kernel { module: module.clone(), kallsyms }, name, elf)
            }
        };
        let debug = elf.as_ref().filter(|_| matches!(kind, Kind::User(_))).and_then(|elf| locator.debug(elf));
        let functions = elf.as_ref().map(|elf| Functions::new(elf, debug.as_ref()));
        Ok(Self { kind, name, elf, debug, functions, locator: locator.clone(), debug_info: OnceCell::new() })
    }

    pub fn is_kernel(&self) -> bool {
        matches!(self.kind, Kind::Kernel { .. })
    }

    /// The sections of a module lie apart, at distances that its file does not tell.
    pub(super) fn is_module(&self) -> bool {
        matches!(self.kind, Kind::Kernel { module: Some(_), .. })
    }

    pub(super) fn is_go(&self) -> bool {
        self.functions.as_ref().is_some_and(Functions::is_go)
    }

    /// perf's group for its probes: `probe_libc` for libc.so.6.
    pub(super) fn group(&self) -> String {
        let Kind::User(file) = &self.kind else { return "probe".to_owned() };
        let name = file.path.file_name().unwrap_or_default().to_string_lossy();
        format!(
            "probe_{}",
            name.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next().unwrap_or_default()
        )
    }

    /// Changes whenever its code may have.
    pub(super) fn identity(&self) -> String {
        let by_file = |elf: &Elf| {
            elf.build_id.map_or_else(
                || format!("stamp {:x}", elf.metadata.as_ref().map_or(0, stamp)),
                |id| id.to_string(),
            )
        };
        self.elf.as_ref().map_or_else(kernel::release, by_file)
    }

    pub(super) fn debug_info(&self) -> Option<&DebugInfo> {
        let load = || {
            let info = DebugInfo::load(self.elf.as_ref()?, self.debug.as_ref(), self.locator.clone())?;
            if let [first, others @ ..] = &info.missing_parts()[..] {
                let more =
                    if others.is_empty() { String::new() } else { format!(" (and {} more)", others.len()) };
                log::warn!(
                    "{} lacks the debug data in {first}{more}, which is missing or of another \
                     build: put that file, or a .dwp, beside it",
                    self.name
                );
            }
            Some(info)
        };
        self.debug_info.get_or_init(load).as_ref()
    }

    /// The same, or what to install.
    pub(super) fn needed_debug_info(&self) -> Result<&DebugInfo> {
        let name = &self.name;
        self.debug_info().with_context(|| match self.kind {
            Kind::User(_) => format!(
                "{name} has no debug data, which lines and variables need: build it with -g, install its debug package \
                 (find-dbgsym-packages {name} names it), or set DEBUGINFOD_URLS"
            ),
            Kind::Kernel { .. } => format!(
                "{name} has no debug data, which lines and variables need: install linux-image-{}-dbg (elsewhere kernel-debuginfo), \
                 or name vmlinux with -k",
                kernel::release()
            ),
        })
    }

    pub(super) fn symbols(&self) -> Vec<NamedRange<'_>> {
        match (&self.functions, &self.kind) {
            (Some(functions), _) => functions.all().collect(),
            (None, Kind::Kernel { module, kallsyms }) => kallsyms
                .all()
                .filter(|symbol| symbol.owner == module.as_deref().map(str::as_bytes))
                .map(|symbol| symbol.range)
                .collect(),
            (None, Kind::User(_)) => Vec::new(),
        }
    }

    pub(super) fn function_at(&self, address: u64) -> Option<NamedRange<'_>> {
        match (&self.functions, &self.kind) {
            (None, Kind::Kernel { kallsyms, .. }) => Some(kallsyms.find(address)?.range),
            (functions, _) => functions.as_ref()?.at_address(address),
        }
    }

    /// `main+12`
    pub(super) fn label(&self, address: u64) -> String {
        let function = self.function_at(address).filter(|function| function.has_name());
        function.map_or(format!("{address:#x}"), |function| {
            format!("{}+{}", demangle(&function.name), address - function.start)
        })
    }

    /// The address of any symbol.
    pub(super) fn address_of(&self, name: &str) -> Option<u64> {
        self.elf.iter().chain(&self.debug).find_map(|elf| {
            let object = elf.object()?;
            let mut symbols = object.symbols().chain(object.dynamic_symbols());
            symbols
                .find(|symbol| !symbol.is_undefined() && symbol.name() == Ok(name))
                .map(|symbol| symbol.address())
        })
    }

    /// As much of these addresses as one segment has. Nothing in the kernel, which changes its own code.
    pub(super) fn code(&self, addresses: Range<u64>) -> Option<(u64, &[u8])> {
        let mut segments = self.elf.as_ref().filter(|_| !self.is_kernel())?.code_segments();
        segments.find_map(|(start, bytes)| {
            let (first, end) = (addresses.start.max(start), addresses.end.min(start + bytes.len() as u64));
            (first < end).then(|| (first, &bytes[(first - start) as usize..(end - start) as usize]))
        })
    }

    /// Whether no exception, panic or change of stacks can pass through its frames.
    pub(super) fn is_plain_program(&self) -> bool {
        let Some((elf, object)) = self.elf.as_ref().and_then(|elf| Some((elf, elf.object()?))) else {
            return false;
        };
        let is_program = object.kind() == ObjectKind::Executable
            || (elf.has_section(".interp") && !elf.has_section(".gnu.version_d"));
        let is_risky = |name: &[u8]| {
            [&b"_Z"[..], b"__cxa_throw", b"_Unwind_", b"swapcontext", b"dlopen"]
                .iter()
                .any(|start| name.starts_with(start))
        };
        let mut symbols = object.dynamic_symbols().chain(object.symbols());
        is_program
            && !self.is_go()
            && !elf.has_section(".gcc_except_table")
            && !symbols.any(|symbol| symbol.name_bytes().is_ok_and(is_risky))
    }

    /// What to tell the kernel for an address, and for that of a semaphore.
    pub(super) fn place(&self, address: u64, semaphore: Option<u64>, on_return: bool) -> Result<Place> {
        let outside = || format!("{address:#x} is not in the code of {}", self.name);
        match &self.kind {
            Kind::User(file) => {
                let elf = self.elf.as_ref().with_context(outside)?;
                let in_data = |address: u64| {
                    let found = elf
                        .object()?
                        .segments()
                        .map(|segment| (segment.file_range(), address.wrapping_sub(segment.address())))
                        .find(|((_, size), distance)| distance < size);
                    found.map(|((offset, _), distance)| offset + distance)
                };
                let semaphore = semaphore
                    .map(|address| in_data(address).context("its semaphore is not in the file"))
                    .transpose()?;
                let offset = elf.offsets_of(address..address).with_context(outside)?.start;
                Ok(Place::User { file: file.clone(), offset, semaphore, on_return })
            }
            Kind::Kernel { module: Some(module), .. } => {
                let function = self.function_at(address).with_context(outside)?;
                Ok(Place::Kernel {
                    symbol: format!("{module}:{}+{}", printable(&function.name), address - function.start),
                    on_return,
                })
            }
            // Many functions share a name, and this says which.
            Kind::Kernel { kallsyms, .. } => {
                let text =
                    if self.elf.is_some() { self.address_of("_text") } else { kallsyms.address_of("_text") };
                let offset = text.and_then(|text| address.checked_sub(text)).with_context(outside)?;
                Ok(Place::Kernel { symbol: format!("_text+{offset}"), on_return })
            }
        }
    }

    /// Whether the running kernel still has this code, which is not so for what only starts it.
    pub(super) fn is_present(&self, address: u64) -> bool {
        let function = self.function_at(address);
        match (&self.kind, &self.elf) {
            (Kind::User(_), _) => self.code(address..address.saturating_add(1)).is_some(),
            (Kind::Kernel { module: None, .. }, Some(elf)) => elf
                .object()
                .and_then(|object| Some(elf.section_range(&object.section_by_name(".text")?)))
                .is_some_and(|text| text.contains(&address)),
            (_, Some(_)) => function.is_some() && address < 1 << 30,
            _ => function.is_some(),
        }
    }
}

fn open_file(path: &Path) -> Result<(ProbedFile, Elf)> {
    // Its debug files are in the container too.
    let mut parts = path.components();
    let prefix: PathBuf = parts.by_ref().take(4).collect();
    let (root, inner) = match prefix.starts_with("/proc") && prefix.ends_with("root") {
        true => (Root::Folder(prefix), Path::new("/").join(parts.as_path())),
        false => (Root::Own, path.canonicalize().unwrap_or(path.to_owned())),
    };
    let file = root.open(&inner)?;
    let elf = Elf::from_file(&file, &root, &inner)
        .map_err(|_| anyhow!("it is not an ELF file: name a program or a library"))?;
    ensure!(
        elf.object().is_some_and(
            |object| cpu::of_file(object.architecture()) == Some(profiler_common::cpu::native::CPU)
        ),
        "it is not for {}",
        cpu::native::NAME
    );
    ensure!(
        elf.code_segments().any(|(_, code)| !code.is_empty()),
        "it has no code to run: name the program, not its object or debug file"
    );
    Ok((ProbedFile { file, path: path.to_owned() }, elf))
}

fn kernel_file(module: Option<&str>, vmlinux: Option<&Path>, locator: &Locator) -> Result<Option<Elf>> {
    let release = kernel::release();
    match (module, vmlinux) {
        (Some(name), _) => {
            ensure!(
                kernel::modules().iter().any(|module| module.name == name),
                "it is not loaded: run modprobe first"
            );
            Ok(kernel::module_build_id(name).and_then(|id| locator.module(None, name, id, &release)))
        }
        (None, Some(path)) => match Elf::open(&Root::Own, path)
            .with_context(|| format!("cannot read {}", printable_path(path)))?
        {
            elf if kernel::build_id().is_some_and(|id| elf.has_build_id(id)) => Ok(Some(elf)),
            _ => bail!("{} is not the kernel that is running", printable_path(path)),
        },
        (None, None) => Ok(kernel::build_id().and_then(|id| locator.vmlinux(id, &release))),
    }
}
