//! Reads a running JVM's flags from its memory, through the tables that it exports for debuggers.
//!
//! Its command line would not do: flags also come from the environment and from files.

use std::fs::File;
use std::os::unix::fs::FileExt;

use hashbrown::HashMap;
use object::{Object, ObjectSymbol};

use crate::binary::Elf;
use crate::machine::Mapping;
use crate::text::until_nul;

/// Both tables, and the flags, are a fraction of this.
const MAX_ENTRIES: u64 = 8192;

#[derive(Clone, Copy)]
pub struct Flags {
    pub preserves_frame_pointer: bool,
    pub disables_attach: bool,
    /// Whether it listens from its start, with no signal.
    pub listens: bool,
    /// `None` if it is too old to write a map at all.
    pub dumps_at_exit: Option<bool>,
}

/// The addresses of HotSpot's `gHotSpotVM...` variables, by the rest of their names.
pub struct Exports(HashMap<String, u64>);

impl Exports {
    /// `None` for a `libjvm.so` that is not a 64-bit HotSpot.
    pub fn of(elf: &Elf, mapping: &Mapping) -> Option<Self> {
        let offset = mapping.file_offset + (mapping.end - mapping.start) / 2;
        let shift = mapping
            .start
            .wrapping_sub(mapping.file_offset)
            .wrapping_add(offset)
            .wrapping_sub(elf.address_of(offset)?);
        let object = elf.object().filter(|object| object.is_64())?;
        let exports = object.dynamic_symbols().filter(ObjectSymbol::is_definition).filter_map(|symbol| {
            Some((
                symbol.name().ok()?.strip_prefix("gHotSpotVM")?.to_owned(),
                symbol.address().wrapping_add(shift),
            ))
        });
        Some(Self(exports.collect())).filter(|exports| exports.0.contains_key("Structs"))
    }

    pub fn read_flags(&self, pid: u32) -> Option<Flags> {
        let memory = Memory { file: File::open(format!("/proc/{pid}/mem")).ok()?, exports: self };
        let flags = memory.flags()?;
        let is_on = |name: &str| Some(memory.bytes::<1>(*flags.get(name.as_bytes())?)? != [0]);
        Some(Flags {
            preserves_frame_pointer: is_on("PreserveFramePointer")?,
            disables_attach: is_on("DisableAttachMechanism")?,
            listens: is_on("StartAttachListener")? || is_on("ReduceSignalUsage")?,
            dumps_at_exit: is_on("DumpPerfMapAtExit"),
        })
    }
}

struct Memory<'a> {
    file: File,
    exports: &'a Exports,
}

impl Memory<'_> {
    fn bytes<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.file.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    fn word(&self, address: u64) -> Option<u64> {
        self.bytes(address).map(u64::from_ne_bytes)
    }

    /// The start of the string that the word at `address` points to.
    fn text(&self, address: u64) -> Option<Vec<u8>> {
        Some(until_nul(&self.bytes::<48>(self.word(address)?)?).to_vec())
    }

    fn export(&self, name: &str) -> Option<u64> {
        self.word(*self.exports.0.get(name)?)
    }

    /// The entries of the table of `Struct`s or `Type`s that describe a flag.
    fn entries(&self, table: &str) -> Option<Vec<u64>> {
        let (first, stride) =
            (self.export(&format!("{table}s"))?, self.export(&format!("{table}EntryArrayStride"))?);
        let name_offset = self.export(&format!("{table}EntryTypeNameOffset"))?;
        let entries = (0..MAX_ENTRIES).map(|index| first.wrapping_add(index.wrapping_mul(stride)));
        let named = entries.map_while(|entry| Some((entry, self.text(entry.wrapping_add(name_offset))?)));
        Some(
            named.filter(|(_, name)| name == b"JVMFlag" || name == b"Flag").map(|(entry, _)| entry).collect(),
        )
    }

    /// Where each flag's value is.
    fn flags(&self) -> Option<HashMap<Vec<u8>, u64>> {
        let (fields, name_offset) = (self.entries("Struct")?, self.export("StructEntryFieldNameOffset")?);
        let field = |name: &str, column: &str| {
            let is_it = |entry: &&u64| {
                self.text(entry.wrapping_add(name_offset)).is_some_and(|own| own == name.as_bytes())
            };
            self.word(
                fields.iter().find(is_it)?.wrapping_add(self.export(&format!("StructEntry{column}Offset"))?),
            )
        };
        let (first, count) =
            (self.word(field("flags", "Address")?)?, self.word(field("numFlags", "Address")?)?);
        let (name, value) = (field("_name", "Offset")?, field("_addr", "Offset")?);
        let size =
            self.word(self.entries("Type")?.first()?.wrapping_add(self.export("TypeEntrySizeOffset")?))?;
        let flags = (0..count.min(MAX_ENTRIES)).map(|index| first.wrapping_add(index.wrapping_mul(size)));
        let read =
            |flag: u64| Some((self.text(flag.wrapping_add(name))?, self.word(flag.wrapping_add(value))?));
        Some(flags.filter_map(read).collect())
    }
}
