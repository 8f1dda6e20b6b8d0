//! The machine code of one function, with the names and lines that go with its addresses.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use object::{
    Architecture, Object, ObjectKind, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationKind,
    RelocationTarget, SymbolKind,
};

use super::demangle::demangle;
use super::dwarf::DwarfFrame;
use super::kallsyms::Kallsyms;
use super::names::Unnamed;
use super::resolver::{Context, Files, Resolver};
use crate::binary::{Elf, is_code};
use crate::capture::kcore;
use crate::cpu::{self, Cpu};
use crate::text::printable;

/// A symbol that claims more than this is no function.
const MAX_BYTES: u64 = 8 << 20;

pub struct Code<'a> {
    /// As its file has it, or else as the running kernel does.
    pub address: u64,
    pub bytes: Vec<u8>,
    pub cpu: Cpu,
    origin: Origin<'a>,
    context: Context<'a>,
    /// In a module's file: the addresses of operands that the loader fills in, and what with.
    unlinked: BTreeMap<u64, String>,
    /// The pointers that the dynamic linker fills in, in order of address.
    slots: OnceCell<Vec<(u64, RelocationTarget, i64)>>,
}

#[derive(Clone, Copy)]
enum Origin<'a> {
    File(&'a Files),
    RunningKernel(&'a Kallsyms),
}

/// One level of inlining at an instruction.
pub struct Level {
    /// Safe to print.
    pub function: Option<Box<str>>,
    /// The path is untrusted.
    pub line: Option<(Vec<u8>, u32)>,
}

impl<'a> Code<'a> {
    pub(super) fn read(resolver: &'a Resolver, context: Context<'a>, start: u64) -> Result<Self> {
        let explain = |cause: Unnamed| anyhow!("{}: {}", context.image.name, cause.advice());
        let files = resolver.files(context);
        if !context.image.in_kernel() || files.is_err_and(|cause| cause == Unnamed::Generated) {
            files.map_err(explain)?;
        }
        let function = resolver.function_at(context, start).map_err(explain)?;
        let size = function.size - start.wrapping_sub(function.start);
        ensure!(size <= MAX_BYTES, "its symbol claims {size} bytes, too many for a function");
        let files = files.ok().filter(|files| files.agree(context.image, start, start));
        match files.map(|files| Self::from_file(files, context, start, size)).transpose()?.flatten() {
            Some(code) => Ok(code),
            None if context.image.in_kernel() => Self::from_running_kernel(context, start, size).map_err(|cause| {
                anyhow!("no file has its code, and {cause:#}: install the kernel's debug package, or name vmlinux with -k")
            }),
            None => bail!("{} does not hold its code: add the whole file with `prof buildid-cache -a FILE`", context.image.name),
        }
    }

    fn new(origin: Origin<'a>, context: Context<'a>, address: u64, bytes: Vec<u8>) -> Self {
        Self {
            address,
            bytes,
            cpu: profiler_common::cpu::native::CPU,
            origin,
            context,
            unlinked: BTreeMap::new(),
            slots: OnceCell::new(),
        }
    }

    fn from_file(files: &'a Files, context: Context<'a>, start: u64, size: u64) -> Result<Option<Self>> {
        let elf = &files.runtime;
        let object =
            elf.object().filter(|_| elf.is_intact()).context("its file has changed since it was opened")?;
        let cpu = match object.architecture() {
            Architecture::X86_64_X32 => Cpu::X86_64,
            other => cpu::of_file(other)
                .with_context(|| format!("it is {other:?} code, and prof disassembles only x86 and arm64"))?,
        };
        let Some(address) = files.address_of(start) else { return Ok(None) };
        let cut = |(base, bytes): (u64, &[u8])| {
            let rest = bytes.get(usize::try_from(address.checked_sub(base)?).ok()?..)?;
            (!rest.is_empty()).then(|| rest[..rest.len().min(size as usize)].to_vec())
        };
        // A module has no segments, and a program need not have sections.
        let section = object
            .sections()
            .find(|section| is_code(section) && elf.section_range(section).contains(&address));
        let in_section = || cut((elf.section_range(section.as_ref()?).start, section.as_ref()?.data().ok()?));
        let Some(bytes) = elf.code_segments().find_map(cut).or_else(in_section) else { return Ok(None) };
        let mut code = Self { cpu, ..Self::new(Origin::File(files), context, address, bytes) };
        if let Some(section) = section.filter(|_| object.kind() == ObjectKind::Relocatable) {
            code.link(elf, &object, &section);
        }
        Ok(Some(code))
    }

    fn from_running_kernel(context: Context<'a>, start: u64, size: u64) -> Result<Self> {
        let Context { image, images, locator, kernel, .. } = context;
        let placed = kernel.kallsyms(image, images, locator).ok();
        let (_, shift) = placed
            .filter(|_| kernel.is_running(images) && !kernel.overrides_embedded())
            .context("the running kernel is not known to have the same")?;
        let kallsyms = kernel.running_kallsyms().map_err(|cause| anyhow!(cause.advice()))?;
        let address = start.wrapping_add(shift);
        let bytes = kcore::read(address, size).context("/proc/kcore cannot be read")?;
        Ok(Self::new(Origin::RunningKernel(kallsyms), context, address, bytes))
    }

    /// Fills in a module's jumps to its own code, and notes the names of all else that it refers to.
    fn link(&mut self, elf: &Elf, object: &object::File, section: &object::Section) {
        let base = elf.section_range(section).start;
        for (offset, relocation) in section.relocations() {
            let place = base.wrapping_add(offset);
            let RelocationTarget::Symbol(symbol) = relocation.target() else { continue };
            let operand = self.bytes.get_mut(place.wrapping_sub(self.address) as usize..);
            let (Some(operand), Ok(symbol)) =
                (operand.and_then(|rest| rest.first_chunk_mut::<4>()), object.symbol_by_index(symbol))
            else {
                continue;
            };
            let home = symbol.section_index().and_then(|index| object.section_by_index(index).ok());
            let is_relative =
                matches!(relocation.kind(), RelocationKind::Relative | RelocationKind::PltRelative);
            match home {
                Some(home) if is_relative && is_code(&home) && self.cpu != Cpu::Aarch64 => {
                    let target = elf.section_range(&home).start.wrapping_add(symbol.address());
                    *operand = (target.wrapping_add_signed(relocation.addend()).wrapping_sub(place) as u32)
                        .to_le_bytes();
                }
                home => {
                    let name = match home.filter(|_| symbol.kind() == SymbolKind::Section) {
                        Some(home) => home.name_bytes().map(|name| self.show(name)),
                        None => symbol.name_bytes().map(|name| self.show(name)),
                    };
                    self.unlinked.insert(place, name.unwrap_or_default().into());
                }
            }
        }
    }

    fn show(&self, symbol: &[u8]) -> Box<str> {
        if self.context.detail.mangled { printable(symbol).into() } else { demangle(symbol) }
    }

    /// What the instruction at these addresses refers to, if its bytes do not say.
    pub fn unlinked_name(&self, instruction: Range<u64>) -> Option<&str> {
        self.unlinked.range(instruction).next().map(|(_, name)| name.as_str())
    }

    /// `name` or `name+0x10`.
    pub fn name_at(&self, address: u64) -> Option<String> {
        let function = match self.origin {
            Origin::File(files) => files.functions().at_address(address)?,
            Origin::RunningKernel(kallsyms) => kallsyms.find(address)?.range,
        };
        let file = if function.has_name() { "" } else { self.context.image.short_name() };
        Some(format!("{file}{}", function.label(address, |name| self.show(name))))
    }

    /// What the dynamic linker points the word at `address` to.
    pub fn name_behind(&self, address: u64) -> Option<String> {
        let Origin::File(files) = self.origin else { return None };
        let object = files.runtime.object()?;
        let slots = self.slots.get_or_init(|| {
            let relocations = object.dynamic_relocations().into_iter().flatten();
            let mut slots: Vec<_> =
                relocations.map(|(place, with)| (place, with.target(), with.addend())).collect();
            slots.sort_by_key(|&(place, ..)| place);
            slots
        });
        match slots[slots.binary_search_by_key(&address, |&(place, ..)| place).ok()?] {
            (_, RelocationTarget::Symbol(symbol), _) => Some(
                self.show(object.dynamic_symbol_table()?.symbol_by_index(symbol).ok()?.name_bytes().ok()?)
                    .into(),
            ),
            (.., addend) => self.name_at(addend.cast_unsigned()),
        }
    }

    /// Innermost first. Empty without debug data.
    pub fn levels(&self, address: u64) -> Vec<Level> {
        let Origin::File(files) = self.origin else { return Vec::new() };
        let Some(dwarf) = files.dwarf(self.context.locator) else {
            let line = files.functions().go.as_ref().and_then(|go| go.line(address));
            return vec![Level { function: None, line: line.map(|(file, number)| (file.into(), number)) }];
        };
        let frames = dwarf.frames(address, self.context.locator).into_iter();
        let level = |frame: DwarfFrame| Level {
            function: frame.function.map(|name| self.show(name)),
            line: frame.line.map(|(file, number)| (file.into(), number)),
        };
        frames.map(level).collect()
    }
}
