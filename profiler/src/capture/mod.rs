//! The only code that talks to the live kernel: perf events, rings, BPF, BTF, `/proc` and `/sys`.

mod attrs;
mod bpf;
mod btf;
pub mod catalog;
pub mod checks;
pub mod command;
pub mod counters;
mod event;
mod event_syntax;
mod hooks;
pub mod kcore;
pub mod kernel;
mod live;
mod maps;
mod perf_event;
mod pmu;
mod ring;
mod session;
mod sleeper;
pub mod snapshot;
mod sysfs;
mod tables;
mod target;
mod threads;
mod tracefs;
mod tracing;

pub use self::catalog::Probes;
pub use self::event::{CallGraph, EventList, EventRequest, EventSpec, Rate};
pub use self::event_syntax::TOOL_KIND;
pub use self::live::{Drained, Ending, Limits, Live, Moment};
pub use self::session::{Session, SessionOptions, Source};
pub use self::sysfs::parse_cpu_list;
pub use self::tables::KernelTables;
pub use self::target::{Target, cgroup_names};
pub use self::tracing::{LockTracing, Tracing};
