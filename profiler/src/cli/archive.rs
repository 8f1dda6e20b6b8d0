//! `prof archive`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::global::Global;
use super::input::{DEFAULT_FILE, open_input, replay_plainly};
use crate::binary::archive;
use crate::files::write_atomically;
use crate::text::{count, printable_path};

#[derive(Args)]
#[command(after_help = "Example:\n  prof archive perf.data")]
pub struct Archive {
    /// The recording; the archive gets its name and .tar.bz2
    #[arg(value_name = "FILE", default_value = DEFAULT_FILE)]
    input: PathBuf,
}

impl Archive {
    pub fn run(self, global: &Global) -> Result<u8> {
        let cache = global.needed_cache()?;
        let mut replay = replay_plainly(open_input(&self.input)?, global)?;
        let sampled = replay.sampled_images();
        let (builds, missing) =
            archive::gather(&cache, &sampled, &replay.machine.images, replay.symbolizer.locator())?;
        replay.finish();
        if !missing.is_empty() {
            log::warn!("left out, being gone or without a build-id: {}", missing.join(", "));
        }
        ensure!(!builds.is_empty(), "there is no file to pack");
        let path = self.input.with_added_extension("tar.bz2");
        let name = printable_path(&path);
        write_atomically(&path, |file| archive::write(&cache, &builds, file))
            .with_context(|| format!("cannot write to {name}"))?;
        log::warn!(
            "packed {} into {name}; on the other machine, run: mkdir -p ~/.debug && tar xf {name} -C ~/.debug",
            count(builds.len() as u64, "file")
        );
        Ok(0)
    }
}
