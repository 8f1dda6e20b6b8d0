//! ClickHouse's RowBinary format, in which every string has its length: no text needs escaping.

use crate::cursor::{Cursor, Put};

/// A type of column.
pub trait Value: Sized {
    fn write(&self, out: &mut Vec<u8>);
    fn read(row: &mut Cursor) -> Option<Self>;
}

macro_rules! numbers { ($($type:ident)*) => { $(
    impl Value for $type {
        fn write(&self, out: &mut Vec<u8>) {
            out.extend(self.to_le_bytes());
        }

        fn read(row: &mut Cursor) -> Option<Self> {
            row.bytes(size_of::<Self>())?.try_into().ok().map(Self::from_le_bytes)
        }
    }
)* } }
numbers!(u8 u32 u64);

/// Whoever can write to the server chooses its text, so this makes it safe to print.
impl Value for String {
    fn write(&self, out: &mut Vec<u8>) {
        out.put_varint(self.len() as u64).extend(self.as_bytes());
    }

    fn read(row: &mut Cursor) -> Option<Self> {
        let length = usize::try_from(row.varint()?).ok()?;
        Some(crate::text::printable(row.bytes(length)?).into_owned())
    }
}

impl<T: Value> Value for Vec<T> {
    fn write(&self, out: &mut Vec<u8>) {
        out.put_varint(self.len() as u64);
        self.iter().for_each(|item| item.write(out));
    }

    fn read(row: &mut Cursor) -> Option<Self> {
        (0..row.varint()?).map(|_| T::read(row)).collect()
    }
}

/// Declares a row, whose fields are named as its columns.
macro_rules! row {
    ($(#[$doc:meta])* $name:ident { $first:ident: $first_type:ty $(, $field:ident: $type:ty)* }) => {
        $(#[$doc])*
        pub struct $name { pub $first: $first_type, $(pub $field: $type),* }

        impl Row for $name {
            const COLUMNS: &str = concat!(stringify!($first) $(, ", ", stringify!($field))*);
        }

        impl Value for $name {
            fn write(&self, out: &mut Vec<u8>) {
                self.$first.write(out);
                $(self.$field.write(out);)*
            }

            fn read(row: &mut Cursor) -> Option<Self> {
                Some(Self { $first: Value::read(row)?, $($field: Value::read(row)?),* })
            }
        }
    };
}

pub trait Row: Value {
    const COLUMNS: &str;
}

row! {
    /// The last three have an item for each stack.
    SamplesRow { time: u32, event: String, labels: Vec<String>, thread: String, batch: u64, stacks: Vec<u64>, counts: Vec<u32>, weights: Vec<u64> }
}
row! { StackRow { id: u64, seen: u32, ending: u8, frames: Vec<u64> } }
row! { FrameRow { id: u64, seen: u32, kind: String, file: String, name: String } }
row! {
    /// What the server makes of many of the samples' rows.
    SumRow { event: String, thread: String, stack: u64, count: u64, weight: u64 }
}

/// `None` unless the bytes are whole rows.
pub fn read_all<T: Value>(bytes: &[u8]) -> Option<Vec<T>> {
    let mut cursor = Cursor::new(bytes, false);
    std::iter::from_fn(|| (!cursor.rest.is_empty()).then(|| T::read(&mut cursor))).collect()
}
