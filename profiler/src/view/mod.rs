//! Shows a recording as text or as a picture.

pub mod branches;
pub mod call_graph;
mod calls;
pub mod diff;
pub mod events;
pub mod flamegraph;
pub mod header;
pub mod lock_tables;
pub mod locks;
pub mod page;
pub mod records;
pub mod report;
pub mod sample_fields;
pub mod sched;
pub mod script;
pub mod script_fields;
pub mod stat;
mod syscall;
pub mod table;
pub mod tasks;
pub mod trace;

use crate::symbols::{Line, Names};
use crate::text::base_name;

/// `app.c:12`, or with the file's whole path.
pub fn source_line(names: &Names, line: Line, full_path: bool) -> String {
    let file = names.file(line);
    format!("{}:{}", if full_path { file } else { base_name(file) }, line.number)
}
