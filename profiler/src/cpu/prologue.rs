//! Code that is not optimised has its parameters where DWARF says only after its prologue. Following the
//! prologue's moves tells where they are at the entry, which is run once a call, and is quick to probe.

use profiler_common::cpu::native::register::{IP, SP};

use crate::expr::Expr;

/// The machine after a prologue, in terms of the machine before it. `None` is what cannot be told.
pub struct Prologue {
    pub registers: [Option<Expr>; IP as usize],
    /// Distances from the first stack pointer, sizes and values.
    stores: Vec<(i64, u8, Option<Expr>)>,
}

impl Prologue {
    pub fn empty() -> Self {
        Self {
            registers: std::array::from_fn(|number| Some(Expr::Register(number as u8))),
            stores: Vec::new(),
        }
    }

    /// What a value after the prologue is before it.
    pub fn undo(&self, value: &Expr) -> Option<Expr> {
        value.rewrite(&|part| match part {
            Expr::Register(number) => self.registers.get(usize::from(number))?.clone(),
            Expr::Load(address, size) => self.load(*address, size),
            part => Some(part),
        })
    }

    /// The address of a text, which the prologue must not have made.
    pub fn undo_address(&self, address: &Expr) -> Option<Expr> {
        self.undo(address).filter(|address| in_frame(address).is_none_or(|distance| distance >= 0))
    }

    /// `None` outside the frame.
    pub fn store(&mut self, address: &Expr, size: u8, value: Option<Expr>) -> Option<()> {
        self.stores.push((in_frame(address)?, size, value));
        Some(())
    }

    pub fn load(&self, address: Expr, size: u8) -> Option<Expr> {
        let Some(start) = in_frame(&address) else { return Some(address.load(size)) };
        let end = start.saturating_add(size.into());
        match self
            .stores
            .iter()
            .rfind(|&&(at, length, _)| at < end && start < at.saturating_add(length.into()))
        {
            Some((at, length, value)) if *at <= start && end <= at + i64::from(*length) => {
                Some(value.clone()?.bits(8 * (start - at) as u64, 8 * u64::from(size), false))
            }
            None if start >= 0 => Some(address.load(size)),
            _ => None,
        }
    }
}

/// The distance of an address from the first stack pointer.
fn in_frame(address: &Expr) -> Option<i64> {
    let (base, offset) = address.base_and_offset();
    (*base == Expr::Register(SP)).then_some(offset.cast_signed())
}
