//! The real binary, against real programs and kernels. `cargo xtask test` installs what these need.

#[macro_use]
mod support;

mod agent;
mod annotate;
mod arm64;
mod browser;
mod cases;
mod chroot;
mod diff;
mod errors;
mod examples;
mod exports;
mod fleet;
mod go;
mod guest;
mod i386;
mod install;
mod jit;
mod kernel_fixtures;
mod locks;
mod names;
mod oracles;
mod page;
mod perf_files;
mod probe_values;
mod probes;
mod python;
mod record;
mod scripts;
mod stat;
mod stress;
mod trace;
mod travel;
mod untrusted;
mod views;
mod waits;
