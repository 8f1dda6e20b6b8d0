//! The flags of all commands, and where their text goes.

use std::fs::File;
use std::io;
use std::io::{BufWriter, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{ArgAction, Args};

use crate::binary::build_id_cache::BuildIdCache;

#[derive(Args)]
#[command(next_help_heading = "General")]
pub(super) struct Global {
    /// Say more; twice, also what the BPF side does
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub verbose: u8,
    /// Leave out messages and headings
    #[arg(short, long, global = true)]
    pub quiet: bool,
    /// The build-id cache [default: ~/.debug]
    #[arg(long, global = true, value_name = "DIR")]
    pub buildid_dir: Option<PathBuf>,
}

impl Global {
    pub fn needed_cache(&self) -> Result<BuildIdCache> {
        BuildIdCache::at(self.buildid_dir.clone())
    }

    pub fn cache(&self) -> Option<BuildIdCache> {
        static TOLD: std::sync::Once = std::sync::Once::new();
        let level = if self.buildid_dir.is_some() { log::Level::Warn } else { log::Level::Info };
        self.needed_cache().inspect_err(|error| TOLD.call_once(|| log::log!(level, "{error:#}"))).ok()
    }
}

/// Runs `write` on standard output, without the search for line ends that Rust's own makes.
pub(super) fn print<T>(write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // A larger pipe means fewer switches between us and its reader. It fails on anything else.
    let _ = rustix::pipe::fcntl_setpipe_size(&stdout, 1 << 20);
    let mut out = BufWriter::with_capacity(64 << 10, stdout);
    let result = write(&mut out)?;
    out.flush()?;
    Ok(result)
}

/// Where `stat` and `trace` write: as with perf, standard error, which leaves the output to the command.
pub(super) fn open_log(path: Option<&Path>, appends: bool) -> Result<File> {
    let Some(path) = path else { return Ok(io::stderr().as_fd().try_clone_to_owned()?.into()) };
    crate::files::create(path, appends)
        .with_context(|| format!("cannot write to {}", crate::text::printable_path(path)))
}
