//! `data convert`: each sample of a recording, for tools that read JSON or SQL.

pub mod json;
pub mod sqlite;

/// Samples are symbolized about this many at a time.
const RECORDS_AT_ONCE: usize = 8 << 10;
