//! Recordings and the formats of tracepoints, told apart by their start. See docs/development.md.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(b"name:") {
        profiler::fuzz::tracepoint(bytes);
    } else {
        profiler::fuzz::recording(bytes);
    }
});
