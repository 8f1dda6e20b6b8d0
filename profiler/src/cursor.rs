//! Reads numbers of either byte order from a slice, and writes ours to a buffer.

use crate::text::until_nul;

/// Each read gives `None` past the end.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub rest: &'a [u8],
    /// Whether the bytes are in the order opposite to this machine's.
    pub swapped: bool,
}

macro_rules! read_number {
    ($($type:ident),*) => {$(
        #[inline]
        pub fn $type(&mut self) -> Option<$type> {
            let (bytes, rest) = self.rest.split_first_chunk()?;
            self.rest = rest;
            let number = $type::from_ne_bytes(*bytes);
            Some(if self.swapped { number.swap_bytes() } else { number })
        }
    )*};
}

impl<'a> Cursor<'a> {
    pub fn new(rest: &'a [u8], swapped: bool) -> Self {
        Self { rest, swapped }
    }

    read_number!(u8, u16, u32, u64);

    #[inline]
    pub fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..count)
    }

    #[inline]
    pub fn words(&mut self, count: u64) -> Option<Words<'a>> {
        let bytes = self.bytes(usize::try_from(count).ok()?.checked_mul(8)?)?;
        Some(Words { words: bytes.as_chunks().0, swapped: self.swapped })
    }

    /// A string that fills the rest, with padding.
    pub fn padded_string(self) -> &'a [u8] {
        until_nul(self.rest)
    }

    /// A string after its padded length, as feature sections hold them.
    pub fn counted_string(&mut self) -> Option<&'a [u8]> {
        let length = self.u32()?;
        self.bytes(length as usize).map(until_nul)
    }

    /// The type, name and content of each of these ELF notes.
    pub fn notes(mut self) -> impl Iterator<Item = (u32, &'a [u8], &'a [u8])> {
        std::iter::from_fn(move || {
            let (name_size, size, kind) = (self.u32()? as usize, self.u32()? as usize, self.u32()?);
            let mut padded = |size: usize| self.bytes(size.next_multiple_of(4))?.get(..size);
            Some((kind, padded(name_size)?, padded(size)?))
        })
    }

    pub fn varint(&mut self) -> Option<u64> {
        let mut reader = gimli::EndianSlice::new(self.rest, gimli::LittleEndian);
        let number = gimli::leb128::read::unsigned(&mut reader).ok()?;
        self.rest = reader.slice();
        Some(number)
    }
}

/// An array of 64-bit numbers inside a record.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Words<'a> {
    words: &'a [[u8; 8]],
    pub swapped: bool,
}

impl<'a> Words<'a> {
    pub fn native(words: &'a [u64]) -> Self {
        Self { words: bytemuck::cast_slice(words), swapped: false }
    }

    pub fn len(&self) -> usize {
        self.words.len()
    }

    pub fn get(&self, index: usize) -> Option<u64> {
        self.iter().nth(index)
    }

    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = u64> + use<'a> {
        let swapped = self.swapped;
        self.words
            .iter()
            .map(move |&bytes| u64::from_ne_bytes(bytes))
            .map(move |n| if swapped { n.swap_bytes() } else { n })
    }
}

/// Appends values in this machine's byte order.
pub trait Put {
    fn put(&mut self, value: impl bytemuck::NoUninit) -> &mut Self;
    /// Appends a NUL, and more of them up to a multiple of eight bytes.
    fn put_padded_string(&mut self, text: &[u8]) -> &mut Self;
    fn put_counted_string(&mut self, text: &[u8]) -> &mut Self;
    fn put_varint(&mut self, number: u64) -> &mut Self;
    fn put_words(&mut self, words: Words) -> &mut Self;
}

impl Put for Vec<u8> {
    #[inline]
    fn put(&mut self, value: impl bytemuck::NoUninit) -> &mut Self {
        self.extend_from_slice(bytemuck::bytes_of(&value));
        self
    }

    fn put_padded_string(&mut self, text: &[u8]) -> &mut Self {
        self.extend_from_slice(text);
        self.resize(self.len() + 8 - text.len() % 8, 0);
        self
    }

    fn put_counted_string(&mut self, text: &[u8]) -> &mut Self {
        self.put((text.len() + 1).next_multiple_of(8) as u32).put_padded_string(text)
    }

    fn put_varint(&mut self, number: u64) -> &mut Self {
        prost::encoding::encode_varint(number, self);
        self
    }

    #[inline]
    fn put_words(&mut self, words: Words) -> &mut Self {
        if words.swapped {
            self.extend(words.iter().flat_map(u64::to_ne_bytes));
        } else {
            self.extend_from_slice(words.words.as_flattened());
        }
        self
    }
}
