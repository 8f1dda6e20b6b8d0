//! Names the sites of one image, opening its files only when the recording's own names are not enough.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use super::dwarf::Dwarf;
use super::functions::Functions;
use super::generated::Generated;
use super::kallsyms::Kallsyms;
use super::kernel::{Placed, RecordedKernel};
use super::names::{Detail, Naming, RawFrame, Site, Unnamed};
use super::{bpf_lines, table};
use crate::binary::{Elf, Locator};
use crate::machine::{Image, ImageKind, Images};
use crate::perfdata::extension::NamedRange;

/// The kernel's name for the padding before a function, where some mitigations put code.
const PADDING_PREFIXES: [&[u8]; 2] = [b"__pfx_", b"__cfi_"];

/// The names that a recording has for one image, by their start.
pub type Embedded = BTreeMap<u64, NamedRange<'static>>;

/// What is known beyond the image itself.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub image: &'a Image,
    pub embedded: Option<&'a Embedded>,
    pub generated: &'a Generated,
    pub images: &'a Images,
    pub locator: &'a Locator,
    pub kernel: &'a RecordedKernel,
    pub detail: Detail,
}

pub(super) struct Files {
    pub runtime: Elf,
    debug: Option<Elf>,
    /// For the kernel and modules, what to add to an offset. Others have program headers for that.
    shift: Option<u64>,
    functions: OnceCell<Functions>,
    dwarf: OnceCell<Option<Dwarf>>,
}

impl Files {
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.shift.map_or_else(|| self.runtime.address_of(offset), |shift| Some(offset.wrapping_add(shift)))
    }

    pub fn dwarf(&self, locator: &Locator) -> Option<&Dwarf> {
        self.dwarf.get_or_init(|| Dwarf::load(&self.runtime, self.debug.as_ref(), locator)).as_ref()
    }

    pub fn functions(&self) -> &Functions {
        self.functions.get_or_init(|| Functions::new(&self.runtime, self.debug.as_ref()))
    }

    /// Where a module's sections lie is worked out, not recorded. Its symbols tell if that was right.
    pub fn agree(&self, image: &Image, offset: u64, function_start: u64) -> bool {
        !matches!(image.kind, ImageKind::Module { .. })
            || self.function(offset).is_some_and(|own| own.start == function_start)
    }

    fn function(&self, offset: u64) -> Option<NamedRange<'_>> {
        match self.shift {
            Some(shift) => Some(unshift(self.functions().at_address(offset.wrapping_add(shift))?, shift)),
            None => self.functions().at_offset(offset),
        }
    }
}

#[derive(Default)]
pub struct Resolver {
    files: OnceCell<Result<Files, Unnamed>>,
}

impl Resolver {
    /// The frames of all sites, end to end: for each, its inlined calls and then its function.
    pub fn resolve<'a>(
        &'a self,
        context: Context<'a>,
        sites: impl Iterator<Item = Site>,
    ) -> Vec<RawFrame<'a>> {
        if context.image.kind == ImageKind::KernelGenerated {
            return generated_frames(context, sites);
        }
        if context.image.kind == ImageKind::Python {
            return sites.map(|site| python_frame(context, site)).collect();
        }
        let kallsyms = OnceCell::new();
        let in_kallsyms = |offset| in_kallsyms(context, &kallsyms, offset);
        let function = |offset| self.function(context, offset, in_kallsyms);
        let mut frames = Vec::new();
        for site in sites {
            let call = site.offset.wrapping_sub(site.after_call.into());
            if context.image.kind == ImageKind::Anonymous {
                frames.push(context.generated.frame(call).unwrap_or(RawFrame {
                    naming: Naming::Address(Unnamed::NotInMap),
                    ..RawFrame::named(Default::default(), site.offset)
                }));
                continue;
            }
            // An interrupt can return to a function's first instruction, which follows no call. In
            // the kernel that is far likelier than a call that ends the function before it.
            let interrupted = || {
                function(site.offset)
                    .ok()
                    .filter(|found| found.start == site.offset && padded(&found.name).is_none())
            };
            match (site.in_kernel && site.after_call).then(interrupted).flatten() {
                Some(found) => self.frames(context, site, site.offset, Ok(found), &mut frames),
                None => self.frames(context, site, call, function(call), &mut frames),
            }
        }
        frames
    }

    /// The function at one offset.
    pub(super) fn function_at<'a>(
        &'a self,
        context: Context<'a>,
        offset: u64,
    ) -> Result<NamedRange<'a>, Unnamed> {
        self.function(context, offset, |offset| in_kallsyms(context, &OnceCell::new(), offset))
    }

    fn function<'a>(
        &'a self,
        context: Context<'a>,
        offset: u64,
        in_kallsyms: impl Fn(u64) -> Result<NamedRange<'a>, Unnamed>,
    ) -> Result<NamedRange<'a>, Unnamed> {
        let in_kernel = context.image.in_kernel();
        let embedded = context.embedded.filter(|_| !(in_kernel && context.kernel.overrides_embedded()));
        let embedded = embedded.and_then(|names| {
            let found = names
                .range(..=offset)
                .rev()
                .take(table::NESTING)
                .find(|(_, range)| range.contains(offset))?
                .1;
            Some(NamedRange { name: (&*found.name).into(), ..*found })
        });
        let in_file = || self.files(context)?.function(offset).ok_or(Unnamed::NoSymbol);
        match embedded {
            Some(named) if named.has_name() => Ok(named),
            found if context.detail.only_embedded => found.ok_or(Unnamed::NoSymbol),
            // A debug file may have been installed since.
            Some(bounds) if self.files(context).is_ok_and(|files| files.debug.is_some()) => {
                Ok(in_file().unwrap_or(bounds))
            }
            Some(bounds) => Ok(bounds),
            None if in_kernel => in_kallsyms(offset).or_else(|cause| in_file().map_err(|_| cause)),
            None => in_file(),
        }
    }

    fn frames<'a>(
        &'a self,
        context: Context<'a>,
        site: Site,
        offset: u64,
        function: Result<NamedRange<'a>, Unnamed>,
        out: &mut Vec<RawFrame<'a>>,
    ) {
        let mut outer = match function {
            Ok(found) if found.has_name() => match padded(&found.name).filter(|_| site.in_kernel) {
                Some(name) => RawFrame::named(name.to_vec().into(), found.start.wrapping_add(found.size)),
                None => RawFrame { size: found.size, ..RawFrame::named(found.name, found.start) },
            },
            Ok(bounds) => RawFrame {
                naming: Naming::Bounds,
                size: bounds.size,
                ..RawFrame::named(bounds.name, bounds.start)
            },
            Err(cause) => RawFrame {
                naming: Naming::Address(cause),
                ..RawFrame::named(Default::default(), site.offset)
            },
        };
        let Detail { inlined, lines, .. } = context.detail;
        let files = (inlined || lines).then(|| self.files(context).ok()).flatten();
        let files = files.filter(|files| files.agree(context.image, offset, outer.start));
        let Some((files, address)) = files.and_then(|files| Some((files, files.address_of(offset)?))) else {
            return out.push(outer);
        };

        let dwarf = files.dwarf(context.locator);
        let mut levels = dwarf.map(|dwarf| dwarf.frames(address, context.locator)).unwrap_or_default();
        let convert = |line: Option<(&'a str, u32)>| {
            line.filter(|_| lines).map(|(file, number)| (file.as_bytes().into(), number))
        };
        // With inlined calls hidden, the line is still that of the instruction itself, as in perf.
        outer.line =
            convert(if inlined { levels.last() } else { levels.first() }.and_then(|level| level.line));
        if let Some(name) =
            levels.pop().and_then(|level| level.function).filter(|_| outer.naming != Naming::Symbol)
        {
            let start = if outer.naming == Naming::Bounds { outer.start } else { offset };
            outer = RawFrame { line: outer.line, size: outer.size, ..RawFrame::named(name.into(), start) };
        }
        if lines && dwarf.is_none() {
            let line = files.functions().go.as_ref().and_then(|go| go.line(address));
            outer.line = line.map(|(file, number)| (file.into(), number));
        }
        let inlined = levels.into_iter().filter(|_| inlined).filter_map(|level| {
            Some(RawFrame {
                naming: Naming::Inlined,
                symbol: level.function?.into(),
                start: 0,
                size: 0,
                line: convert(level.line),
            })
        });
        out.extend(inlined.chain([outer]));
    }

    pub(super) fn files(&self, context: Context) -> Result<&Files, Unnamed> {
        let Context { image, images, locator, kernel, .. } = context;
        let open = || {
            let (runtime, shift) = match image.kind {
                ImageKind::File | ImageKind::Vdso => {
                    (locator.runtime(image, images.build_id(image)).map_err(Unnamed::NoFile)?, None)
                }
                ImageKind::Anonymous
                | ImageKind::Special
                | ImageKind::KernelGenerated
                | ImageKind::Python => {
                    return Err(Unnamed::Generated);
                }
                _ => kernel
                    .file(image, images, locator)
                    .map(|(elf, shift)| (elf, Some(shift)))
                    .ok_or(Unnamed::OtherKernel)?,
            };
            let debug = shift.is_none().then(|| locator.debug(&runtime)).flatten();
            Ok(Files { runtime, debug, shift, functions: OnceCell::new(), dwarf: OnceCell::new() })
        };
        self.files.get_or_init(open).as_ref().map_err(|&cause| cause)
    }
}

fn in_kallsyms<'a>(
    context: Context<'a>,
    found: &OnceCell<Result<Placed<&'a Kallsyms>, Unnamed>>,
    offset: u64,
) -> Result<NamedRange<'a>, Unnamed> {
    let (kallsyms, shift) =
        (*found.get_or_init(|| context.kernel.kallsyms(context.image, context.images, context.locator)))?;
    let symbol = kallsyms.find(offset.wrapping_add(shift)).ok_or(Unnamed::NoSymbol)?;
    let module =
        if let ImageKind::Module { name } = &context.image.kind { Some(name.as_bytes()) } else { None };
    if symbol.owner == module { Ok(unshift(symbol.range, shift)) } else { Err(Unnamed::NoSymbol) }
}

fn generated_frames<'a>(context: Context<'a>, sites: impl Iterator<Item = Site>) -> Vec<RawFrame<'a>> {
    let Context { image, images, kernel, detail, .. } = context;
    let addresses: Vec<u64> = sites
        .map(|site| image.start.wrapping_add(site.offset.saturating_sub(site.after_call.into())))
        .collect();
    let is_loaded = detail.lines && image.path.starts_with(b"bpf_prog_") && kernel.is_running(images);
    let lines =
        if is_loaded { bpf_lines::lines(&image.path, &addresses) } else { vec![None; addresses.len()] };
    let frame = |line: Option<(String, u32)>| RawFrame {
        line: line.map(|(file, number)| (file.into_bytes().into(), number)),
        ..RawFrame::named((&*image.path).into(), 0)
    };
    lines.into_iter().map(frame).collect()
}

fn python_frame(context: Context, site: Site) -> RawFrame {
    let (name, start, line) = context.images.python.at(site.offset);
    let line = line.filter(|_| context.detail.lines).map(|line| ((&*context.image.path).into(), line));
    RawFrame { line, ..RawFrame::named(name.into(), start) }
}

fn padded(symbol: &[u8]) -> Option<&[u8]> {
    PADDING_PREFIXES.iter().find_map(|prefix| symbol.strip_prefix(*prefix))
}

fn unshift(range: NamedRange, shift: u64) -> NamedRange {
    NamedRange { start: range.start.wrapping_sub(shift), ..range }
}
