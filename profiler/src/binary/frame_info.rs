//! Lists the functions that a file's call frame information describes.

use std::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry,
    RunTimeEndian, UnwindSection, Vendor,
};
use hashbrown::HashMap;
use object::elf::PT_GNU_EH_FRAME;
use object::read::elf::ProgramHeader;
use object::{Architecture, Object, ObjectSection, ObjectSegment};

pub type Slice<'a> = EndianSlice<'a, RunTimeEndian>;
pub type Fde<'a> = FrameDescriptionEntry<Slice<'a>>;

pub fn endian_of(object: &object::File) -> RunTimeEndian {
    if object.is_little_endian() { RunTimeEndian::Little } else { RunTimeEndian::Big }
}

pub fn address_size(object: &object::File) -> u8 {
    if object.is_64() { 8 } else { 4 }
}

/// arm64 has an instruction of its own there, for pointer authentication.
fn vendor(object: &object::File) -> Vendor {
    if object.architecture() == Architecture::Aarch64 { Vendor::AArch64 } else { Vendor::Default }
}

/// `bytes` are that section, of this file or of its debug file.
pub fn debug_frame<'a>(object: &object::File, bytes: &'a [u8]) -> DebugFrame<Slice<'a>> {
    let mut section = DebugFrame::new(bytes, endian_of(object));
    section.set_address_size(address_size(object));
    section.set_vendor(vendor(object));
    section
}

/// `.eh_frame`, and what its pointers are relative to.
pub fn eh_frame<'a>(object: &object::File<'a>) -> Option<(EhFrame<Slice<'a>>, BaseAddresses)> {
    let by_section = object
        .section_by_name(".eh_frame")
        .and_then(|section| Some((section.address(), section.data().ok()?)));
    let (address, bytes) = by_section.or_else(|| eh_frame_by_segment(object))?;
    let mut section = EhFrame::new(bytes, endian_of(object));
    section.set_address_size(address_size(object));
    section.set_vendor(vendor(object));
    let address_of = |name| object.section_by_name(name).map_or(0, |section| section.address());
    let bases = BaseAddresses::default()
        .set_eh_frame(address)
        .set_text(address_of(".text"))
        .set_got(address_of(".got"));
    Some((section, bases))
}

/// For a file whose section headers were stripped.
fn eh_frame_by_segment<'a>(object: &object::File<'a>) -> Option<(u64, &'a [u8])> {
    let object::File::Elf64(elf) = object else { return None };
    let endian = elf.endian();
    let segment =
        elf.elf_program_headers().iter().find(|segment| segment.p_type(endian) == PT_GNU_EH_FRAME)?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(segment.p_vaddr(endian));
    let header =
        EhFrameHdr::new(segment.data(endian, elf.data()).ok()?, endian_of(object)).parse(&bases, 8).ok()?;
    let address = header.eh_frame_ptr().direct().ok()?;
    let rest_of = |segment: object::Segment<'a, '_>| {
        segment.data().ok()?.get(address.checked_sub(segment.address())? as usize..)
    };
    Some((address, object.segments().find_map(rest_of)?))
}

/// All entries up to the first damaged one, in the order of the section.
pub fn entries<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
) -> impl Iterator<Item = Fde<'a>> {
    let (mut entries, mut cies) = (section.entries(bases), HashMap::new());
    std::iter::from_fn(move || entries.next().ok()?).filter_map(move |entry| {
        let CieOrFde::Fde(partial) = entry else { return None };
        let cie = |section: &S, bases: &BaseAddresses, offset: S::Offset| {
            let key = gimli::UnwindOffset::into(offset);
            cies.entry(key).or_insert_with(|| section.cie_from_offset(bases, offset)).clone()
        };
        // A linker points the entries of discarded functions at zero.
        partial.parse(cie).ok().filter(|fde| fde.initial_address() != 0)
    })
}

/// The addresses of each function in `.eh_frame`, in order.
pub fn function_ranges(object: &object::File) -> Vec<Range<u64>> {
    let Some((section, bases)) = eh_frame(object) else { return Vec::new() };
    let mut ranges: Vec<_> =
        entries(&section, &bases).map(|fde| fde.initial_address()..fde.end_address()).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges
}
