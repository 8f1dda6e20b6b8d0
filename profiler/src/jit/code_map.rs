//! Which function lies at which addresses, at one moment.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::perfdata::code::MAX_NAME_BYTES;
use crate::text::until_nul;

/// A process that names more than this loses its older names.
const MAX_BYTES: usize = 256 << 20;

#[derive(Debug, PartialEq)]
pub struct Function {
    pub entry: u64,
    /// Empty where it is not known which of several it was.
    pub name: Box<[u8]>,
    pub lines: Box<[u8]>,
}

/// A function, or what later ones have left of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    pub addresses: Range<u64>,
    pub function: Arc<Function>,
}

impl Piece {
    /// `None` if no code has that size.
    pub fn new(entry: u64, size: u64, name: &[u8], lines: Box<[u8]>) -> Option<Self> {
        let end = entry.checked_add(size).filter(|_| (1..=u32::MAX.into()).contains(&size))?;
        let name = until_nul(&name[..name.len().min(MAX_NAME_BYTES)]).into();
        Some(Self { addresses: entry..end, function: Arc::new(Function { entry, name, lines }) })
    }

    pub fn bytes(&self) -> usize {
        size_of::<(Self, Function)>() + self.function.name.len() + self.function.lines.len()
    }
}

#[derive(Default)]
pub struct CodeMap {
    /// By their starts, without overlaps.
    pieces: BTreeMap<u64, Piece>,
    bytes: usize,
}

impl CodeMap {
    pub fn find(&self, address: u64) -> Option<&Piece> {
        self.pieces
            .range(..=address)
            .next_back()
            .map(|(_, piece)| piece)
            .filter(|piece| address < piece.addresses.end)
    }

    /// Last first.
    pub fn overlapping(&self, addresses: &Range<u64>) -> impl Iterator<Item = &Piece> {
        let before_end = self.pieces.range(..addresses.end).rev().map(|(_, piece)| piece);
        before_end.take_while(|piece| piece.addresses.end > addresses.start)
    }

    /// Pieces without a name, for the addresses of `new` that have another name now.
    pub fn disputed(&self, new: &Piece) -> Vec<Piece> {
        let others = self.overlapping(&new.addresses).filter(|old| old.function.name != new.function.name);
        let shared = |old: &Piece| {
            let start = old.addresses.start.max(new.addresses.start);
            Piece::new(start, old.addresses.end.min(new.addresses.end) - start, b"", Box::default())
        };
        others.filter_map(shared).collect()
    }

    pub fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.pieces.values()
    }

    pub fn into_pieces(self) -> impl Iterator<Item = Piece> {
        self.pieces.into_values()
    }

    /// Replaces whatever it covers.
    pub fn insert(&mut self, piece: Piece) {
        self.remove(&piece.addresses);
        if self.bytes > MAX_BYTES {
            *self = Self::default();
        }
        self.put(piece);
    }

    /// Says whether there was anything.
    pub fn remove(&mut self, addresses: &Range<u64>) -> bool {
        let covered: Vec<Piece> = self.overlapping(addresses).cloned().collect();
        for old in &covered {
            self.pieces.remove(&old.addresses.start);
            self.bytes -= old.bytes();
            for rest in [old.addresses.start..addresses.start, addresses.end..old.addresses.end] {
                if !rest.is_empty() {
                    self.put(Piece { addresses: rest, ..old.clone() });
                }
            }
        }
        !covered.is_empty()
    }

    fn put(&mut self, piece: Piece) {
        self.bytes += piece.bytes();
        self.pieces.insert(piece.addresses.start, piece);
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn the_last_function_at_an_address_wins(list in proptest::collection::vec((0..60u64, 1..20u64), 0..20)) {
        let (mut map, mut model) = (CodeMap::default(), [None; 80]);
        for (name, (entry, size)) in (1..).zip(list) {
            map.insert(Piece::new(entry, size, &[name], Box::default()).unwrap());
            model[entry as usize..][..size as usize].fill(Some(name));
        }
        for (address, name) in (0..).zip(model) {
            proptest::prop_assert_eq!(map.find(address).map(|piece| piece.function.name[0]), name);
        }
    }
}
