//! Reads a system call out of the records of its entry and its exit: prof's own, or the kernel's `raw_syscalls`.

use std::rc::Rc;

use crate::tracepoint::syscalls::{Signature, Signatures, TEXT_FIELDS};
use crate::tracepoint::{Format, Value};

pub struct Decoder {
    signatures: Signatures,
    /// Of entries and of exits.
    formats: [Format; 2],
}

pub struct Call {
    pub signature: Rc<Signature>,
    /// Empty if neither record has them.
    registers: Vec<u64>,
    /// In the order of the signature's. `None` for one that could not be read.
    texts: Vec<Option<Vec<u8>>>,
    pub result: Option<i64>,
    /// Whether the entry is that of this exit.
    pub has_entry: bool,
}

impl Decoder {
    pub fn new(signatures: Signatures, entry: Format, exit: Format) -> Self {
        Self { signatures, formats: [entry, exit] }
    }

    pub fn call(&self, entry: Option<&[u8]>, exit: Option<&[u8]>) -> Option<Call> {
        let number = |side: usize, raw: Option<&[u8]>, name| {
            self.formats[side].field(name)?.number(raw?, self.formats[side].swapped)
        };
        let (entered, left) =
            (number(0, entry, "id").map(|id| id as u32), number(1, exit, "id").map(|id| id as u32));
        // `rt_sigreturn` leaves with no number.
        let entry = entry.filter(|_| left.is_none_or(|left| Some(left) == entered || left == u32::MAX));
        let signature = self.signatures.get(entry.and(entered).or(left)?);
        let records =
            || self.formats.iter().zip([entry, exit]).filter_map(|(format, raw)| Some((format, raw?)));
        // After `execve`, the exit has the new program's registers.
        let records =
            || records().take(if signature.name.starts_with("execve") { entry.iter().count() } else { 2 });
        let registers = records().find_map(|(format, raw)| {
            let bytes = format.field("args")?.bytes(raw, format.swapped)?;
            Some(crate::cursor::Cursor::new(bytes, format.swapped).words(6)?.iter().collect())
        });
        let text = |name: &&str| {
            records().find_map(|(format, raw)| match format.value_of(name, raw)? {
                Value::Text(text) => Some(text.to_vec()),
                _ => None,
            })
        };
        Some(Call {
            registers: registers.unwrap_or_default(),
            texts: TEXT_FIELDS.iter().take(signature.texts().count()).map(text).collect(),
            result: number(1, exit, "ret").map(u64::cast_signed),
            has_entry: entry.is_some(),
            signature,
        })
    }
}

impl Call {
    /// Each with its value, and with the names of that value's bits if it has any.
    pub fn arguments(&self) -> impl Iterator<Item = (&str, Value<'_>, Option<String>)> {
        self.signature.arguments.iter().zip(&self.registers).enumerate().map(
            |(index, (argument, &register))| {
                let text = self
                    .signature
                    .texts()
                    .zip(&self.texts)
                    .find(|(position, _)| *position == index)
                    .and_then(|(_, text)| text.as_deref());
                let value = text.map_or_else(|| self.signature.plain_value(index, register), Value::Text);
                (argument.name.as_str(), value, self.signature.named_value(index, register))
            },
        )
    }
}
