//! ClickHouse, over HTTP. No label or name is ever part of a statement: see `rows`, and `read::literal`.

mod read;
mod rows;
mod write;

use anyhow::Result;

pub use self::read::read;
pub use self::write::ClickHouse;
use super::server::{Kind, Refusal, Request, Server};

pub const SCHEMA: &str = include_str!("schema.sql");
const SAMPLES: &str = "prof_v1_samples";
const STACKS: &str = "prof_v1_stacks";
const FRAMES: &str = "prof_v1_frames";

const KIND: Kind = Kind {
    name: "ClickHouse",
    example: "https://[USER@]HOST:8443[/?database=NAME]",
    parameters: &["database"],
    default_user: Some("default"),
};
const MAX_ANSWER_BYTES: u64 = 2 << 30;

fn post(
    server: &Server,
    parameters: &[(&str, &str)],
    headers: &[(&str, &str)],
    body: &[u8],
) -> Result<Vec<u8>> {
    // Otherwise an error can follow the status 200.
    let mut all = vec![("wait_end_of_query", "1")];
    all.extend(server.parameter("database").map(|name| ("database", name)));
    all.extend(parameters);
    server.post(Request { path: "", parameters: &all, headers, body }, MAX_ANSWER_BYTES)
}

fn lacks_table(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|refusal: &Refusal| {
        ["Code: 60.", "Code: 60,"].iter().any(|code| refusal.text.starts_with(code))
    })
}
