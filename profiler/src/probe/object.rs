//! A value in the probed program, and the place from which it is seen.

use anyhow::Result;

use super::debug_info::Die;
use super::location::{Content, Location, Missing, Stop};
use super::types::Type;
use crate::expr::Expr;

/// What a site's arguments can refer to.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub stop: Stop<'a>,
    /// The copy of a function whose variables are meant.
    pub function: Option<Die<'a>>,
    pub kind: SiteKind<'a>,
}

#[derive(Clone, Copy)]
pub enum SiteKind<'a> {
    Code {
        is_call: bool,
    },
    /// With why the result is not there, if it is not.
    Return(Option<Missing>),
    /// With its operands.
    Static(&'a [String]),
}

/// A place, and what lies there.
#[derive(Clone)]
pub struct Object<'a> {
    pub location: Location<'a>,
    /// `None` for a register or raw memory.
    pub kind: Option<Type<'a>>,
    pub bits: Option<(u64, u64)>,
}

impl<'a> Object<'a> {
    pub fn new(location: impl Into<Location<'a>>, kind: Option<Type<'a>>) -> Self {
        Self { location: location.into(), kind, bits: None }
    }

    pub(super) fn number(&self, size: u64, is_signed: bool) -> Result<Expr, Missing> {
        let (first, width) = self.bits.unwrap_or((0, 8 * size));
        let bytes = Some(first.saturating_add(width).div_ceil(8))
            .filter(|bytes| (1..=8).contains(bytes))
            .ok_or(Missing::OptimizedOut)?;
        let whole = self.location.read(bytes)?;
        Ok(if is_signed || self.bits.is_some() { whole.bits(first, width, is_signed) } else { whole })
    }
}

pub(super) fn content_of<'a>(made: Result<Content<'a>, Missing>) -> Content<'a> {
    made.unwrap_or_else(Content::Missing)
}
