//! Finds the stubs through which a file calls other files' functions. They have no symbols.

use std::ops::Range;

use hashbrown::HashMap;
use iced_x86::{Decoder, DecoderOptions, FlowControl};
use object::read::elf::SectionHeader;
use object::{
    Architecture, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, Relocation, RelocationTarget,
};

pub const SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];
pub const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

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
        Architecture::X86_64 => stubs_by_slot(object),
        Architecture::Aarch64 => stubs_by_order(object, ".rela.plt", 32, 16),
        Architecture::I386 => stubs_by_order(object, ".rel.plt", 16, 16),
        Architecture::Arm => stubs_by_order(object, ".rel.plt", 20, 12),
        _ => None,
    }
    .unwrap_or_default()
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
    for section in SECTIONS.iter().filter_map(|name| object.section_by_name(name)) {
        let (base, code) = (section.address(), section.data().ok()?);
        let is_short = section.name() == Ok(".plt.got") && !code.starts_with(&ENDBR64);
        let size = Some(entry_size(object, &section)).filter(|&size| size >= 8).unwrap_or(if is_short {
            8
        } else {
            16
        });
        for (start, entry) in (base..=u64::MAX - size).step_by(size as usize).zip(code.chunks(size as usize))
        {
            let jump =
                Decoder::with_ip(64, entry, start, DecoderOptions::NONE).into_iter().find(|instruction| {
                    instruction.flow_control() == FlowControl::IndirectBranch
                        && instruction.is_ip_rel_memory_operand()
                });
            if let Some(jump) = jump {
                by_slot.entry(jump.ip_rel_memory_address()).or_default().push(start..start + size);
            }
        }
    }
    let mut stubs = Vec::new();
    for (slot, relocation) in object.dynamic_relocations()? {
        for addresses in by_slot.remove(&slot).unwrap_or_default() {
            stubs.extend(target(object, &relocation).map(|target| Stub { addresses, target }));
        }
    }
    Some(stubs)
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
