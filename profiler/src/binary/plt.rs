//! Finds the stubs through which a file calls other files' functions. They have no symbols.

use std::ops::Range;

use hashbrown::HashMap;
use object::read::elf::SectionHeader;
use object::{
    Architecture, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, Relocation, RelocationTarget,
};

use crate::cpu::{aarch64, x86};

pub const SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];

pub struct Stub<'a> {
    pub addresses: Range<u64>,
    pub target: Target<'a>,
}

pub enum Target<'a> {
    Symbol(&'a [u8]),
    /// An IFUNC of the same file, by the address of its resolver.
    Resolver(u64),
}

pub fn stubs<'a>(object: &object::File<'a>) -> Vec<Stub<'a>> {
    match object.architecture() {
        Architecture::X86_64 | Architecture::Aarch64 => stubs_by_slot(object),
        Architecture::I386 => stubs_by_order(object, ".rel.plt", 16, 16),
        Architecture::Arm => stubs_by_order(object, ".rel.plt", 20, 12),
        _ => None,
    }
    .unwrap_or_default()
}

/// Where stubs start. arm64's have no other rules, so there these include the ones that nothing names.
pub fn starts(object: &object::File) -> Vec<u64> {
    if object.architecture() == Architecture::Aarch64 {
        jumps(object).into_iter().map(|(addresses, _)| addresses.start).collect()
    } else {
        stubs(object).into_iter().map(|stub| stub.addresses.start).collect()
    }
}

fn target<'a>(object: &object::File<'a>, relocation: &Relocation) -> Option<Target<'a>> {
    Some(match relocation.target() {
        RelocationTarget::Symbol(index) => {
            Target::Symbol(object.dynamic_symbol_table()?.symbol_by_index(index).ok()?.name_bytes().ok()?)
        }
        _ => Target::Resolver(relocation.addend().cast_unsigned()),
    })
}

/// Linkers lay out their stubs differently, but each jumps through a slot that a relocation names.
fn stubs_by_slot<'a>(object: &object::File<'a>) -> Option<Vec<Stub<'a>>> {
    let mut by_slot = HashMap::<u64, Vec<Range<u64>>>::new();
    for (addresses, slot) in jumps(object) {
        by_slot.entry(slot).or_default().push(addresses);
    }
    let mut stubs = Vec::new();
    for (slot, relocation) in object.dynamic_relocations()? {
        for addresses in by_slot.remove(&slot).unwrap_or_default() {
            stubs.extend(target(object, &relocation).map(|target| Stub { addresses, target }));
        }
    }
    Some(stubs)
}

/// The addresses of each stub, and of its slot.
fn jumps(object: &object::File) -> Vec<(Range<u64>, u64)> {
    let in_section = |section: object::Section| {
        let (base, code) = (section.address(), section.data().unwrap_or_default());
        if object.architecture() == Architecture::Aarch64 {
            return aarch64::frames::stubs(code, base);
        }
        let is_short = section.name() == Ok(".plt.got") && !code.starts_with(&x86::frames::ENDBR64);
        let usual = if is_short { 8 } else { 16 };
        x86::frames::stubs(
            code,
            base,
            Some(entry_size(object, &section)).filter(|&size| size >= 8).unwrap_or(usual),
        )
    };
    SECTIONS.iter().filter_map(|name| object.section_by_name(name)).flat_map(in_section).collect()
}

fn entry_size(object: &object::File, section: &object::Section) -> u64 {
    let object::File::Elf64(elf) = object else { return 0 };
    elf.elf_section_table().section(section.index()).map_or(0, |header| header.sh_entsize(elf.endian()))
}

/// Stubs of one size, in the order of the last relocations. Used only if the sizes bear that out.
fn stubs_by_order<'a>(
    object: &object::File<'a>,
    relocations: &str,
    header: u64,
    size: u64,
) -> Option<Vec<Stub<'a>>> {
    let (plt, relocations) = (object.section_by_name(".plt")?, object.section_by_name(relocations)?);
    let count = relocations.size() / if object.is_64() { 24 } else { 8 };
    (count.checked_mul(size)?.checked_add(header)? == plt.size())
        .then_some(plt.address().checked_add(plt.size())?)?;
    let all: Vec<_> = object.dynamic_relocations()?.collect();
    let stubs = all.get(all.len().checked_sub(count as usize)?..)?.iter().zip(0..).filter_map(
        |((_, relocation), index)| {
            let start = plt.address() + header + index * size;
            Some(Stub { addresses: start..start + size, target: target(object, relocation)? })
        },
    );
    Some(stubs.collect())
}
