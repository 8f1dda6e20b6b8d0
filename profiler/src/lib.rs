//! prof, the Linux profiler. docs/architecture.md shows how these modules fit together.

mod agent;
mod analysis;
mod annotate;
mod binary;
mod browser;
mod capture;
pub mod cli;
mod clones;
mod convert;
mod cpu;
mod cursor;
mod export;
mod expr;
mod fetch;
mod files;
mod fleet;
#[doc(hidden)]
pub mod fuzz;
mod https;
mod inject;
mod jit;
mod labels;
mod locks;
mod machine;
mod perfdata;
mod probe;
mod progress;
mod python;
mod quality;
mod record;
mod replay;
mod scripting;
mod selftest;
mod stat;
mod symbols;
mod text;
mod tracepoint;
mod unwind;
mod view;

/// Property tests try the same cases in each run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
