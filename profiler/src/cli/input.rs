//! Opens the recording that `-i` names.

use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::FileType;

use super::fleet::{Credentials, as_url};
use super::global::Global;
use crate::binary::{Locator, Root};
use crate::replay::{Input, Options, Replay};
use crate::text::printable_path;

pub const DEFAULT_FILE: &str = "perf.data";

/// As in perf, a pipe on standard input. One that has been closed with nothing in it is no recording.
pub fn default_input() -> &'static Path {
    let stdin = std::io::stdin();
    let has_data = || {
        let mut pipe = [PollFd::new(&stdin, PollFlags::IN)];
        rustix::event::poll(&mut pipe, None).is_ok() && pipe[0].revents().contains(PollFlags::IN)
    };
    Path::new(if is_pipe(&stdin) && has_data() { "-" } else { DEFAULT_FILE })
}

pub fn is_pipe(file: &impl AsFd) -> bool {
    rustix::fs::fstat(file).is_ok_and(|about| FileType::from_raw_mode(about.st_mode) == FileType::Fifo)
}

pub fn open_input(path: &Path) -> Result<Input> {
    ensure!(as_url(path).is_none(), "this command needs a recording, and a server has only sums of stacks");
    if path == Path::new("-") {
        ensure!(
            !std::io::stdin().is_terminal(),
            "standard input is a terminal: send a recording into it, or name a file with -i"
        );
        return Ok(Input {
            file: std::io::stdin().as_fd().try_clone_to_owned()?.into(),
            name: "standard input".to_owned(),
        });
    }
    let name = printable_path(path).into_owned();
    match crate::files::open(path) {
        Ok(file) => Ok(Input { file, name }),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound && path == Path::new(DEFAULT_FILE) => {
            bail!("there is no {name} here: make one with `prof record`, or name a file with -i")
        }
        Err(error) => Err(error).context(format!("cannot open {name}")),
    }
}

/// Where the `-i` of each viewing command becomes a source of records. `options.filter.slice` is what
/// `--since`, `--until` and `--where` ask for.
pub fn replay_source(path: &Path, credentials: &Credentials, options: Options) -> Result<Replay> {
    if let Some(url) = as_url(path) {
        return credentials.replay(url, options);
    }
    credentials.check_unused()?;
    Replay::start(open_input(path)?, options)
}

/// For commands that only need to know what a recording sampled.
pub fn replay_plainly(input: Input, global: &Global) -> Result<Replay> {
    Replay::start(input, Options { locator: Locator::new(Root::Own, global.cache()), ..Options::default() })
}
