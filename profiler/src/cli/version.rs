//! `prof version`

use anyhow::Result;
use clap::Args;

use super::global::{Global, print};

/// Each with what gives it, or else with nothing. Those that scripts look for have perf's names.
const FEATURES: [(&str, &str); 12] = [
    ("dwarf", "gimli"),
    ("dwarf_getlocations", "gimli"),
    ("dwarf-unwind", "prof's unwinder, in the kernel too"),
    ("libelf", "object"),
    ("libtraceevent", "prof's reader of formats"),
    ("debuginfod", "ureq and rustls"),
    ("bpf", "aya"),
    ("zstd", "libzstd"),
    ("lzma", "liblzma"),
    ("libpython", "the python3 in PATH"),
    ("libperl", ""),
    ("auxtrace", ""),
];

#[derive(Args)]
#[command(after_help = "Example:\n  prof version --build-options")]
pub struct Version {
    /// Also list what this build can do
    #[arg(long)]
    build_options: bool,
}

impl Version {
    /// `name` is what prof was called as.
    pub fn run(self, global: &Global, name: &str) -> Result<u8> {
        print(|out| {
            writeln!(
                out,
                "{name} version {}{}",
                env!("CARGO_PKG_VERSION"),
                if name == "prof" { "" } else { " (prof)" }
            )?;
            for (feature, source) in FEATURES.iter().filter(|_| self.build_options || global.verbose > 0) {
                writeln!(
                    out,
                    "{feature:>22}: [ {} ]{}{source}",
                    if source.is_empty() { "OFF" } else { "on " },
                    if source.is_empty() { "" } else { "  # " }
                )?;
            }
            Ok(0)
        })
    }
}
