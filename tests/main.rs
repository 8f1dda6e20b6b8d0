//! The real binary, against real programs and kernels. `cargo xtask test` installs what these need.

#[macro_use]
mod support;

mod cases;
mod chroot;
mod errors;
mod guest;
mod kernel_fixtures;
mod locks;
mod names;
mod oracles;
mod probe_values;
mod record;
mod travel;
mod views;
mod waits;
