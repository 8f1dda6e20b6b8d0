//! perf's records and files: types, reader, writer and ordering. docs/format.md has what prof adds.

pub mod attr;
pub mod batches;
pub mod code;
pub mod edit;
pub mod events;
pub mod extension;
pub mod features;
pub mod file_id;
pub mod folder;
pub mod framing;
pub mod header;
pub mod memory;
pub mod order;
pub mod payload;
pub mod python;
pub mod reader;
pub mod record;
pub mod sample;
pub mod stream;
mod tracing_data;
pub mod writer;

#[cfg(test)]
mod tests;

/// The kernel's constants.
pub mod sys {
    use perf_event_open_sys::bindings;
    pub use perf_event_open_sys::bindings::*;

    /// The fields of a sample are bits of a `u64`.
    macro_rules! widen { ($($name:ident)*) => { $(pub const $name: u64 = bindings::$name as u64;)* } }
    widen!(PERF_SAMPLE_IP PERF_SAMPLE_TID PERF_SAMPLE_TIME PERF_SAMPLE_ADDR PERF_SAMPLE_READ PERF_SAMPLE_CALLCHAIN);
    widen!(PERF_SAMPLE_ID PERF_SAMPLE_CPU PERF_SAMPLE_PERIOD PERF_SAMPLE_STREAM_ID PERF_SAMPLE_RAW PERF_SAMPLE_IDENTIFIER);
    widen!(PERF_SAMPLE_BRANCH_STACK PERF_SAMPLE_REGS_USER PERF_SAMPLE_STACK_USER PERF_SAMPLE_WEIGHT PERF_SAMPLE_WEIGHT_STRUCT);
    widen!(PERF_SAMPLE_DATA_SRC PERF_SAMPLE_TRANSACTION PERF_SAMPLE_REGS_INTR PERF_SAMPLE_PHYS_ADDR);
}

const MAGIC: u64 = u64::from_le_bytes(*b"PERFILE2");
const FILE_HEADER_BYTES: u64 = 104;
const PIPE_HEADER_BYTES: u64 = 16;
