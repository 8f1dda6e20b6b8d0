//! Symbolizes each distinct site once, an image a thread, and numbers the functions that it finds.

use std::borrow::Cow;
use std::sync::Arc;

use hashbrown::HashMap;
use rayon::prelude::*;

use super::code::Code;
use super::demangle::demangle;
use super::generated::Generated;
use super::kernel::RecordedKernel;
use super::names::{Detail, Frame, Function, FunctionId, Line, Names, Naming, RawFrame, Site, Unnamed};
use super::resolver::{Context, Embedded, Resolver};
use crate::binary::Locator;
use crate::machine::{ImageId, Images, Machine};
use crate::perfdata::code::NamedCode;
use crate::perfdata::extension::NamedRange;
use crate::perfdata::file_id::FileId;
use crate::progress;
use crate::text::printable;

const SITES_AT_ONCE: usize = 64 << 10;

pub struct Symbolizer {
    pub names: Names,
    pub kernel: Arc<RecordedKernel>,
    pub generated: Generated,
    locator: Locator,
    pub detail: Detail,
    embedded: HashMap<(Box<[u8]>, FileId), Embedded>,
    /// By image.
    resolvers: Vec<Resolver>,
    numbers: Numbers,
}

/// The numbers that functions have been given.
#[derive(Default)]
struct Numbers {
    by_start: HashMap<(Option<ImageId>, Naming, u64), FunctionId>,
    inlined: HashMap<Option<ImageId>, HashMap<Vec<u8>, FunctionId>>,
}

impl Symbolizer {
    pub fn new(locator: Locator, kernel: RecordedKernel, detail: Detail) -> Self {
        Self {
            names: Names::default(),
            kernel: Arc::new(kernel),
            generated: Generated::default(),
            locator,
            detail,
            embedded: HashMap::new(),
            resolvers: Vec::new(),
            numbers: Numbers::default(),
        }
    }

    pub fn locator(&self) -> &Locator {
        &self.locator
    }

    /// Takes in names that the recording holds. `shift` is added to their starts.
    pub fn embed(&mut self, path: &[u8], file: FileId, functions: &[NamedRange], shift: u64) {
        let names = self.embedded.entry((path.into(), file)).or_default();
        for function in functions {
            let start = function.start.wrapping_add(shift);
            // Each recording of a folder has most of them again.
            if names
                .get(&start)
                .is_none_or(|known| (known.size, &known.name) != (function.size, &function.name))
            {
                names.insert(start, NamedRange { start, ..function.clone().into_owned() });
            }
        }
    }

    /// Takes in the name that some generated code has from now on.
    pub fn name_code(&mut self, machine: &mut Machine, code: &NamedCode) {
        machine.name_code(code, self.generated.add(code, self.detail));
    }

    /// The machine code of a function, or why it cannot be had.
    pub fn code<'a>(&'a self, images: &'a Images, function: &Function) -> anyhow::Result<Code<'a>> {
        let id = match (function.naming, function.image) {
            _ if self.detail.only_embedded => anyhow::bail!("a server has only its name"),
            _ if images.is_python(function.image) => {
                anyhow::bail!("it is Python, with no machine code: `prof report -s srcline` shows its lines")
            }
            (Naming::Symbol | Naming::Bounds, Some(id)) => id,
            _ => anyhow::bail!(function.unnamed().map_or("it is inlined into others", Unnamed::advice)),
        };
        let (image, Self { kernel, generated, locator, detail, .. }) = (&images[id], self);
        let embedded = self.embedded.get(&(image.path.clone(), image.file));
        let context = Context { image, embedded, generated, images, locator, kernel, detail: *detail };
        Code::read(&self.resolvers[id.0 as usize], context, function.start)
    }

    /// Gives frames to those of `sites` that have none yet.
    pub fn resolve(&mut self, images: &Images, sites: &[Site]) {
        // In portions, which bounds the memory for frames that are not numbered yet.
        while self.names.sites.len() < sites.len() {
            self.resolve_all(images, &sites[..sites.len().min(self.names.sites.len() + SITES_AT_ONCE)]);
        }
    }

    fn resolve_all(&mut self, images: &Images, sites: &[Site]) {
        let first = self.names.sites.len();
        let mut by_image: Vec<Vec<usize>> = images.iter().map(|_| Vec::new()).collect();
        self.resolvers.resize_with(by_image.len(), Resolver::default);
        self.names.sites.resize(sites.len(), (0, 0));
        let mut unnamed = Vec::new();
        for (index, site) in sites.iter().enumerate().skip(first) {
            site.image.map_or(&mut unnamed, |image| &mut by_image[image.0 as usize]).push(index);
        }

        let bar =
            progress::items("reading symbols", by_image.iter().filter(|indexes| !indexes.is_empty()).count());
        let Self { names, kernel, generated, locator, detail, embedded, resolvers, numbers } = self;
        let work: Vec<_> = resolvers
            .iter_mut()
            .zip(images.iter())
            .zip(&mut by_image)
            .filter(|(_, indexes)| !indexes.is_empty())
            .collect();
        let resolved = work.into_par_iter().with_max_len(1).map(|((resolver, (_, image)), indexes)| {
            indexes.sort_unstable_by_key(|&index| sites[index].offset);
            let embedded = embedded.get(&(image.path.clone(), image.file));
            let context = Context { image, embedded, generated, images, locator, kernel, detail: *detail };
            let frames = resolver.resolve(context, indexes.iter().map(|&index| sites[index]));
            bar.inc(1);
            (&*indexes, frames)
        });
        let mut resolved: Vec<_> = resolved.collect();

        let unmapped = |&index: &usize| {
            let naming = Naming::Address(Unnamed::Unmapped);
            RawFrame { naming, symbol: Cow::default(), start: sites[index].offset, size: 0, line: None }
        };
        resolved.push((&unnamed, unnamed.iter().map(unmapped).collect()));
        let (known_functions, mut symbols) = (names.functions.len(), Vec::new());
        for (indexes, frames) in resolved {
            let mut frames = frames.into_iter();
            for &index in indexes {
                let start = names.frames.len() as u32;
                for frame in frames.by_ref() {
                    let is_last = frame.naming != Naming::Inlined;
                    numbers.add_frame(names, sites[index], frame, &mut symbols);
                    if is_last {
                        break;
                    }
                }
                names.sites[index] = (start, names.frames.len() as u32);
            }
        }
        names.functions[known_functions..].par_iter_mut().zip(symbols).for_each(|(function, symbol)| {
            function.name = match (function.naming, function.image) {
                (Naming::Bounds, Some(image)) => {
                    format!("{}{}", images[image].short_name(), printable(&symbol)).into()
                }
                (Naming::Address(_), _) => format!("{:#018x}", function.start).into(),
                _ if detail.mangled || images.is_python(function.image) => printable(&symbol).into(),
                _ => demangle(&symbol),
            };
        });
    }
}

impl Numbers {
    /// A new function has no name yet: its symbol goes to `symbols`.
    fn add_frame<'a>(
        &mut self,
        names: &mut Names,
        site: Site,
        frame: RawFrame<'a>,
        symbols: &mut Vec<Cow<'a, [u8]>>,
    ) {
        let RawFrame { naming, symbol, start, size, line } = frame;
        let next = FunctionId(names.functions.len() as u32);
        let function = *match naming {
            Naming::Inlined => {
                self.inlined.entry(site.image).or_default().entry_ref(&*symbol).or_insert(next)
            }
            _ => self.by_start.entry((site.image, naming, start)).or_insert(next),
        };
        if function == next {
            names.functions.push(Function {
                name: Box::default(),
                naming,
                image: site.image,
                in_kernel: site.in_kernel,
                start,
                size,
            });
            symbols.push(symbol);
        }
        let line = line.map(|(file, number)| {
            let file = printable(&file);
            let file =
                names.files.get_index_of(&*file).unwrap_or_else(|| names.files.insert_full(file.into()).0);
            Line { file: file as u32, number }
        });
        names.frames.push(Frame { function, line });
    }
}
