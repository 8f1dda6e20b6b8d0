//! What tells one file from another in a recording.

use std::fmt;

use crate::cursor::{Cursor, Put};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BuildId {
    pub(super) bytes: [u8; Self::MAX_BYTES],
    pub(super) length: u8,
}

impl BuildId {
    pub const MAX_BYTES: usize = 20;

    /// `None` for an empty id. A longer one than records can hold is cut, as perf does.
    pub fn new(id: &[u8]) -> Option<Self> {
        let id = &id[..id.len().min(Self::MAX_BYTES)];
        let mut bytes = [0; Self::MAX_BYTES];
        bytes[..id.len()].copy_from_slice(id);
        (bytes != [0; Self::MAX_BYTES]).then_some(Self { bytes, length: id.len() as u8 })
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }

    /// Old files do not give an id's length, but pad it with zeros.
    pub fn matches(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.as_bytes()))
    }
}

impl fmt::Debug for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What a recording knows about a file beyond its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FileId {
    Unknown,
    Inode { major: u32, minor: u32, inode: u64, generation: u64 },
    Build(BuildId),
}

impl FileId {
    pub(super) fn parse(body: &mut Cursor, is_build_id: bool) -> Option<Self> {
        if is_build_id {
            let field = body.bytes(24)?;
            return Some(
                field[4..].get(..field[0].into()).and_then(BuildId::new).map_or(Self::Unknown, Self::Build),
            );
        }
        let (major, minor, inode, generation) = (body.u32()?, body.u32()?, body.u64()?, body.u64()?);
        Some(if inode == 0 { Self::Unknown } else { Self::Inode { major, minor, inode, generation } })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Unknown => out.put([0u64; 3]),
            Self::Inode { major, minor, inode, generation } => {
                out.put([major, minor]).put([inode, generation])
            }
            Self::Build(id) => out.put([id.length, 0, 0, 0]).put(id.bytes),
        };
    }

    /// Whether the recorder saw an ELF file: by its build-id, or by the stamp in its generation.
    pub fn is_known_elf(&self) -> bool {
        matches!(self, Self::Build(_))
            || matches!(self, Self::Inode { generation, .. } if generation >> 32 & 1 != 0)
    }

    pub fn build_id(&self) -> Option<BuildId> {
        if let Self::Build(id) = self { Some(*id) } else { None }
    }
}
