//! Go's own table of functions, which stripping leaves in place. This reads Go 1.18 and later.

use std::ops::Range;

use bytes::Bytes;
use object::{Object, ObjectSection};

use super::Elf;
use crate::cursor::Cursor;
use crate::text::until_nul;

const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;
/// The place of the first function's address in `runtime.moduledata`.
const MODULE_TEXT_WORD: usize = 22;
/// The number of the table that says which inlined call an instruction belongs to.
const PCDATA_INLINE_INDEX: u32 = 2;

pub struct GoTable {
    bytes: Bytes,
    swapped: bool,
    has_start_line: bool,
    instruction_bytes: u64,
    count: usize,
    text: u64,
    // Offsets of the parts.
    names: usize,
    units: usize,
    files: usize,
    values: usize,
    functions: usize,
}

pub struct GoFunction<'a> {
    pub addresses: Range<u64>,
    pub name: &'a [u8],
    /// It starts a goroutine or a thread.
    pub is_top_frame: bool,
    /// It moves the stack pointer in ways that the table does not follow.
    pub switches_stack: bool,
    // Offsets of tables of values, or zero.
    frame_sizes: u32,
    files: u32,
    lines: u32,
    inline_indexes: u32,
    unit: u32,
}

/// Its address and its bytes. For a position-independent file, another linker merges its section into a larger one.
fn find_table(elf: &Elf, object: &object::File) -> Option<(u64, Bytes)> {
    let section = |name| Some((object.section_by_name(name)?.address(), elf.section(name)?));
    section(".gopclntab").or_else(|| section(".data.rel.ro.gopclntab")).or_else(|| {
        object.section_by_name(".go.buildinfo")?;
        let (address, bytes) = section(".data.rel.ro")?;
        let is_header = |word: &[u8; 8]| matches!(word, [0xf0 | 0xf1, 0xff, 0xff, 0xff, 0, 0, 1 | 4, 4 | 8]);
        let start = 8 * bytes.as_chunks().0.iter().position(is_header)?;
        Some((address.wrapping_add(start as u64), bytes.slice(start..)))
    })
}

impl GoTable {
    pub fn of(elf: &Elf) -> Option<Self> {
        let object = elf.object()?;
        let (address, bytes) = find_table(elf, &object)?;
        let swapped = object.is_little_endian() != cfg!(target_endian = "little");
        let mut header = Cursor::new(&bytes, swapped);
        let magic = header.u32().filter(|magic| [MAGIC_1_18, MAGIC_1_20].contains(magic))?;
        let (_padding, instruction_bytes, pointer_bytes) = (header.u16()?, header.u8()?, header.u8()?);
        let mut word = || if pointer_bytes == 8 { header.u64() } else { header.u32().map(u64::from) };
        let (count, _file_count, text) = (word()?, word()?, word()?);
        // Go 1.26 has moved it from here to the description of the module. Another linker puts C code before it.
        let relocated = |at: u64| {
            object
                .dynamic_relocations()?
                .find(|&(place, _)| place == at)
                .map(|(_, with)| with.addend() as u64)
        };
        let pointer = |value: u64, at: u64| Some(value).filter(|&value| value != 0).or_else(|| relocated(at));
        let in_module = || {
            let (module, place) =
                (object.section_by_name(".go.module")?, MODULE_TEXT_WORD * usize::from(pointer_bytes));
            let mut field = Cursor::new(module.data().ok()?.get(place..)?, swapped);
            let value = if pointer_bytes == 8 { field.u64()? } else { field.u32()?.into() };
            pointer(value, module.address().wrapping_add(place as u64))
        };
        let text = pointer(text, address.wrapping_add(8 + 2 * u64::from(pointer_bytes)))
            .or_else(in_module)
            .or_else(|| Some(object.section_by_name(".text")?.address()))?;
        let mut offset = || word().map(|offset| offset as usize).filter(|&offset| offset <= bytes.len());
        Some(Self {
            swapped,
            has_start_line: magic == MAGIC_1_20,
            instruction_bytes: instruction_bytes.into(),
            count: (count as usize).min(bytes.len() / 8),
            text,
            names: offset()?,
            units: offset()?,
            files: offset()?,
            values: offset()?,
            functions: offset()?,
            bytes: bytes.clone(),
        })
    }

    fn at(&self, part: usize, offset: usize) -> Option<Cursor<'_>> {
        Some(Cursor::new(self.bytes.get(part + offset..)?, self.swapped))
    }

    fn function(&self, index: usize) -> Option<GoFunction<'_>> {
        let mut entry = self.at(self.functions, index * 8)?;
        let (start, offset, end) = (entry.u32()?, entry.u32()?, entry.u32()?);
        let mut fields = self.at(self.functions, offset as usize)?;
        let mut next = || fields.u32();
        let (_start, name, _arguments, _defer) = (next()?, next()?, next()?, next()?);
        let (frame_sizes, files, lines, table_count, unit) = (next()?, next()?, next()?, next()?, next()?);
        if self.has_start_line {
            next()?;
        }
        let flags = fields.bytes(4)?[1];
        fields.bytes(4 * PCDATA_INLINE_INDEX.min(table_count) as usize)?;
        Some(GoFunction {
            addresses: self.text.checked_add(start.into())?..self.text.checked_add(end.into())?,
            name: until_nul(self.at(self.names, name as usize)?.rest),
            is_top_frame: flags & 1 != 0,
            switches_stack: flags & 2 != 0,
            frame_sizes,
            files,
            lines,
            inline_indexes: if table_count > PCDATA_INLINE_INDEX { fields.u32()? } else { 0 },
            unit,
        })
    }

    pub fn functions(&self) -> impl Iterator<Item = GoFunction<'_>> {
        // Functions that overlap could make a small file describe code without end.
        let mut end = 0;
        let follows = move |function: &GoFunction| {
            let is_next = end <= function.addresses.start;
            end = end.max(function.addresses.end);
            is_next
        };
        (0..self.count).filter_map(|index| self.function(index)).filter(follows)
    }

    pub fn find(&self, address: u64) -> Option<GoFunction<'_>> {
        let (entries, _) = self.bytes.get(self.functions..)?.get(..self.count * 8)?.as_chunks::<8>();
        let offset = address.checked_sub(self.text)?;
        let after = entries.partition_point(|entry| {
            Cursor::new(entry, self.swapped).u32().is_some_and(|start| u64::from(start) <= offset)
        });
        self.function(after.checked_sub(1)?).filter(|function| function.addresses.contains(&address))
    }

    /// How far the stack pointer is below its value on entry, for each range of the function.
    pub fn frame_sizes(&self, function: &GoFunction) -> impl Iterator<Item = (Range<u64>, i32)> {
        self.values(function, function.frame_sizes)
    }

    /// The file and line. `None` in inlined code, whose line is not one of this function.
    pub fn line(&self, address: u64) -> Option<(&[u8], u32)> {
        let function = self.find(address)?;
        let value = |table| {
            self.values(&function, table).find(|(range, _)| range.contains(&address)).map(|(_, value)| value)
        };
        if value(function.inline_indexes).is_some_and(|index| index >= 0) {
            return None;
        }
        let file = function.unit.checked_add_signed(value(function.files)?)?;
        let name = self.at(self.units, 4 * file as usize)?.u32()?;
        Some((until_nul(self.at(self.files, name as usize)?.rest), value(function.lines)?.try_into().ok()?))
    }

    /// Decodes pairs of a zigzag change of the value and a length of code.
    fn values(&self, function: &GoFunction, table: u32) -> impl Iterator<Item = (Range<u64>, i32)> + use<'_> {
        let mut pairs = self.at(self.values, table as usize).filter(|_| table != 0);
        let Range { start, end } = function.addresses;
        let (mut address, mut value) = (start, -1i32);
        std::iter::from_fn(move || {
            let pairs = pairs.as_mut().filter(|_| address < end)?;
            let change = pairs.varint().filter(|&change| change != 0 || address == start)? as u32;
            value = value.wrapping_add((change >> 1).cast_signed() ^ -(change & 1).cast_signed());
            let length = pairs.varint()?.checked_mul(self.instruction_bytes).filter(|&length| length > 0)?;
            let range = address..address.saturating_add(length).min(end);
            address = range.end;
            Some((range, value))
        })
    }
}
