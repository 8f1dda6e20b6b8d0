//! Sends the agent's recordings to servers, and reads a fleet's profile back. docs/fleet.md describes both.
//!
//! ```text
//! recording ─▶ queue ─▶ batch ─▶ clickhouse::write, pyroscope
//! clickhouse::read ─▶ summary ─▶ a recording in memory, for any view
//! ```

mod batch;
pub mod clickhouse;
pub mod pyroscope;
mod queue;
mod server;
mod summary;
mod uploader;

pub use self::server::Access;
pub use self::uploader::{Counters, Destination, Uploads};

/// The first 64 bits of SHA-256, so that no process can choose names that pose as another's.
fn content_id(bytes: &[u8]) -> u64 {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    u64::from_le_bytes(*digest.as_ref().first_chunk().expect("it has 32 bytes"))
}
