//! From a probe's text to its sites, and to the instructions that fetch its values there.
//!
//! `definition` reads the text. `functions`, `lines` and `usdt` find the places, `values` and `shapes` what to read
//! there, and `sites` joins them. `traps` asks `code` where it is safe and quick to stop. `event` makes events.

#![allow(non_upper_case_globals, reason = "gimli spells its constants as DWARF does")]

mod code;
mod debug_info;
mod definition;
mod event;
mod finder;
mod folded;
mod functions;
mod lines;
pub mod listing;
mod location;
mod object;
mod pattern;
mod shapes;
mod sites;
mod store;
mod subject;
mod traps;
mod types;
mod usdt;
mod values;
mod variables;

pub use self::finder::Finder;
pub use self::store::{Listed, Store};
pub use self::subject::Source;
