//! One ELF file: its identity, its sections, and how its offsets and addresses relate.

use std::borrow::Cow;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use object::elf::{PF_X, SHF_ALLOC, SHF_EXECINSTR};
use object::{
    CompressionFormat, Object, ObjectKind, ObjectSection, ObjectSegment, ObjectSymbol, RelocationKind,
    RelocationTarget, SectionFlags, SegmentFlags,
};

use super::Root;
use crate::files::mapped;
use crate::perfdata::file_id::BuildId;

/// Nothing that is unpacked may be larger: three times the DWARF of a web browser.
const MAX_UNPACKED_BYTES: u64 = 16 << 30;
/// Nor may it grow by more than deflate can manage, which real data stays far below.
const MAX_UNPACK_RATIO: u64 = 1100;

/// For a whole file: only kernel modules and MiniDebugInfo are packed so.
const MAX_UNPACKED_FILE_BYTES: u64 = 1 << 30;

const MAX_COPY_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug)]
struct Segment {
    offset: u64,
    address: u64,
    size: u64,
}

#[derive(Clone)]
pub struct Elf {
    pub bytes: Bytes,
    /// Where the file was when it ran, which is where its debug files are looked for.
    pub root: Root,
    pub path: PathBuf,
    /// `None` for an image from memory.
    pub metadata: Option<Metadata>,
    pub build_id: Option<BuildId>,
    /// Where that lies in `bytes`.
    build_id_at: usize,
    code: Vec<Segment>,
    /// For a kernel module, whose sections all claim address zero: by section index.
    section_addresses: Vec<u64>,
}

impl Elf {
    pub fn open(root: &Root, path: &Path) -> io::Result<Self> {
        Self::from_file(&root.open(path)?, root, path)
    }

    /// A kernel module that xz, zstd or gzip has packed is unpacked.
    pub fn from_file(file: &File, root: &Root, path: &Path) -> io::Result<Self> {
        let mut elf = Self::from_packed(mapped::map(file)?)?;
        if elf.is_copy() {
            elf.bytes = Bytes::copy_from_slice(&elf.bytes);
        }
        Ok(Self { metadata: Some(file.metadata()?), ..elf }.placed(root, path))
    }

    pub(super) fn placed(self, root: &Root, path: &Path) -> Self {
        Self { root: root.clone(), path: path.to_owned(), ..self }
    }

    pub fn from_packed(bytes: Bytes) -> io::Result<Self> {
        Self::from_bytes(unpack(bytes)?)
    }

    pub fn from_bytes(bytes: Bytes) -> io::Result<Self> {
        let object = object::File::parse(&*bytes)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        let code = object.segments().filter_map(|segment| {
            let (offset, size) = segment.file_range();
            let is_code = matches!(segment.flags(), SegmentFlags::Elf { p_flags } if p_flags & PF_X != 0);
            let fits = offset.checked_add(size)? <= bytes.len() as u64
                && segment.address().checked_add(size).is_some();
            (is_code && fits).then_some(Segment { offset, address: segment.address(), size })
        });
        let id = object.build_id().ok().flatten();
        Ok(Self {
            root: Root::Own,
            path: PathBuf::new(),
            metadata: None,
            build_id: id.and_then(BuildId::new),
            build_id_at: id.map_or(0, |id| id.as_ptr().addr() - bytes.as_ptr().addr()),
            code: code.collect(),
            section_addresses: if object.kind() == ObjectKind::Relocatable {
                lay_out_module(&object)
            } else {
                Vec::new()
            },
            bytes: bytes.clone(),
        })
    }

    /// `None` only if the file has changed since it was opened.
    pub fn object(&self) -> Option<object::File<'_>> {
        object::File::parse(&*self.bytes).ok()
    }

    pub fn has_build_id(&self, id: BuildId) -> bool {
        self.build_id.is_some_and(|own| own.matches(&id))
    }

    /// Whether the file is still what it was when it was opened.
    pub fn is_current(&self) -> bool {
        if let Some(id) = self.build_id {
            return self.object().and_then(|object| BuildId::new(object.build_id().ok()??)) == Some(id);
        }
        let now = self.root.outer_path(&self.path).metadata().ok();
        now.zip(self.metadata.as_ref())
            .is_none_or(|(now, then)| now.ino() != then.ino() || stamp(&now) == stamp(then))
    }

    /// The same for a check at each `mmap`. It may pass a file that is only partly there.
    #[inline]
    pub fn seems_current(&self) -> bool {
        self.build_id
            .map_or_else(|| self.is_current(), |id| self.bytes[self.build_id_at..].starts_with(id.as_bytes()))
    }

    /// Whether the bytes are still those that were opened: writing over a file shows through its mapping.
    pub fn is_intact(&self) -> bool {
        self.is_copy() || self.is_current()
    }

    /// Only its path can tell that a file without a build-id has changed, so a small one is read at once.
    fn is_copy(&self) -> bool {
        self.build_id.is_none() && self.bytes.len() <= MAX_COPY_BYTES
    }

    pub fn has_section(&self, name: &str) -> bool {
        self.object().is_some_and(|object| {
            object
                .section_by_name(name)
                .is_some_and(|section| section.file_range().is_some_and(|(_, size)| size > 0))
        })
    }

    /// Names this very file. A build-id alone would let anyone's file pose as another.
    pub fn cache_key(&self) -> Option<String> {
        let about = self.metadata.as_ref().filter(|_| !mapped::saw_truncation())?;
        let id = self.build_id.map(|id| id.to_string()).unwrap_or_default();
        Some(format!(
            "{id}-{:x}-{:x}-{:x}-{:x}.{:x}",
            about.dev(),
            about.ino(),
            about.len(),
            about.mtime(),
            about.mtime_nsec()
        ))
    }

    /// The ELF address of the code at a file offset.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let segment = self.code.iter().find(|segment| offset.wrapping_sub(segment.offset) < segment.size)?;
        Some(segment.address + (offset - segment.offset))
    }

    /// The file offsets of a range of code.
    pub fn offsets_of(&self, addresses: Range<u64>) -> Option<Range<u64>> {
        let segment =
            self.code.iter().find(|segment| addresses.start.wrapping_sub(segment.address) < segment.size)?;
        let offset =
            |address: u64| segment.offset + address.saturating_sub(segment.address).min(segment.size);
        Some(offset(addresses.start)..offset(addresses.end))
    }

    /// The ELF address at the start of a mapping of these offsets of code.
    pub fn address_of_mapping(&self, mapped: Range<u64>) -> Option<u64> {
        let code = self
            .code
            .iter()
            .find(|segment| segment.offset < mapped.end && mapped.start < segment.offset + segment.size)?;
        Some(code.address.wrapping_add(mapped.start).wrapping_sub(code.offset))
    }

    /// The ELF address of data that lies `distance` after that.
    pub fn data_address(&self, mapped: Range<u64>, distance: u64) -> Option<u64> {
        let address = self.address_of_mapping(mapped)?.wrapping_add(distance);
        self.object()?
            .segments()
            .any(|segment| address.wrapping_sub(segment.address()) < segment.size())
            .then_some(address)
    }

    /// The addresses and bytes of each executable segment.
    pub fn code_segments(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.code
            .iter()
            .map(|segment| (segment.address, &self.bytes[segment.offset as usize..][..segment.size as usize]))
    }

    pub fn section_range(&self, section: &object::Section) -> Range<u64> {
        let start = self.section_addresses.get(section.index().0).copied().unwrap_or(section.address());
        start..start.saturating_add(section.size())
    }

    /// What to add to the value of a symbol in this section.
    pub fn symbol_base(&self, section: usize) -> u64 {
        self.section_addresses.get(section).copied().unwrap_or(0)
    }

    /// The content of a section, unpacked and relocated.
    pub fn section(&self, name: &str) -> Option<Bytes> {
        let object = self.object()?;
        let section = object.section_by_name(name)?;
        let packed = section.compressed_data().ok()?;
        (packed.uncompressed_size <= unpack_limit(packed.data)).then_some(())?;
        let mut data = match packed.format {
            // `object` would unpack all that there is, whatever size the section claims.
            CompressionFormat::Zstandard => {
                zstd::bulk::decompress(packed.data, packed.uncompressed_size as usize).ok()?.into()
            }
            _ => packed.decompress().ok()?,
        };
        if !self.section_addresses.is_empty() {
            self.relocate(&object, &section, &mut data)?;
        }
        Some(match data {
            Cow::Borrowed(slice) => self.bytes.slice_ref(slice),
            Cow::Owned(vector) => vector.into(),
        })
    }

    fn relocate(&self, object: &object::File, section: &object::Section, data: &mut Cow<[u8]>) -> Option<()> {
        for (offset, relocation) in section.relocations() {
            let (RelocationKind::Absolute, RelocationTarget::Symbol(symbol), size @ 1..=8) =
                (relocation.kind(), relocation.target(), usize::from(relocation.size() / 8))
            else {
                continue;
            };
            let place = data.to_mut().get_mut(usize::try_from(offset).ok()?..)?.get_mut(..size)?;
            let big_endian = !object.is_little_endian();
            let symbol = object.symbol_by_index(symbol).ok()?;
            let base = self.symbol_base(symbol.section_index().map_or(0, |index| index.0));
            let mut value = base.wrapping_add(symbol.address()).wrapping_add_signed(relocation.addend());
            if big_endian {
                place.reverse();
            }
            if relocation.has_implicit_addend() {
                value =
                    value.wrapping_add(place.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)));
            }
            place.copy_from_slice(&value.to_le_bytes()[..size]);
            if big_endian {
                place.reverse();
            }
        }
        Some(())
    }
}

/// Tells the versions of a file that is written over in place. Never zero. Recordings hold it.
pub fn stamp(about: &Metadata) -> u32 {
    let fields = [about.mtime(), about.mtime_nsec(), about.len().cast_signed()];
    crc32fast::hash(fields.map(i64::to_le_bytes).as_flattened()) | 1
}

pub fn is_code(section: &object::Section) -> bool {
    has_flag(section, SHF_EXECINSTR)
}

fn has_flag(section: &object::Section, flag: u32) -> bool {
    matches!(section.flags(), SectionFlags::Elf { sh_flags } if sh_flags & u64::from(flag) != 0)
}

/// Puts the code where the kernel's loader does, counting from the module's base: the sections that
/// outlive its start-up, in their order. The others go out of the way.
fn lay_out_module(object: &object::File) -> Vec<u64> {
    let (mut addresses, mut ends) = (vec![0], [1u64 << 30, 0]);
    for section in object.sections() {
        let is_core_code = is_code(&section) && !section.name().is_ok_and(|name| name.starts_with(".init"));
        let end = &mut ends[usize::from(is_core_code)];
        let mut address = 0;
        if has_flag(&section, SHF_ALLOC) {
            address = end.checked_next_multiple_of(section.align().max(1)).unwrap_or(*end);
            *end = address.saturating_add(section.size());
        }
        addresses.push(address);
    }
    addresses
}

fn unpack_limit(packed: &[u8]) -> u64 {
    (packed.len() as u64 * MAX_UNPACK_RATIO).clamp(1 << 20, MAX_UNPACKED_BYTES)
}

fn unpack(bytes: Bytes) -> io::Result<Bytes> {
    let reader: Box<dyn Read> = match *bytes {
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(liblzma::bufread::XzDecoder::new(&*bytes)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(&*bytes)?),
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(&*bytes)),
        _ => return Ok(bytes),
    };
    let mut unpacked = Vec::new();
    reader
        .take(unpack_limit(&bytes).min(MAX_UNPACKED_FILE_BYTES))
        .read_to_end(&mut unpacked)
        .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
    Ok(unpacked.into())
}
