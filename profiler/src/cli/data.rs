//! `prof data`

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args, Subcommand};

use super::global::{Global, print};
use super::reading::{Opened, Reading};
use crate::convert::{json, sqlite};
use crate::files::{Draft, Place};
use crate::symbols::Detail;
use crate::text::{count, printable_path};

#[derive(Args)]
#[command(after_help = "Example:\n  prof data convert --to-sqlite perf.db -i perf.data")]
pub struct Data {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write each sample as JSON, or into a database
    #[command(after_help = "Example:\n  prof data convert --to-json perf.json")]
    #[command(group(ArgGroup::new("format").args(["to_json", "to_sqlite"]).required(true)))]
    Convert {
        /// The file to write in perf's JSON schema, or -
        #[arg(long, value_name = "FILE")]
        to_json: Option<PathBuf>,
        /// The SQLite database to make
        #[arg(long, value_name = "FILE")]
        to_sqlite: Option<PathBuf>,
        #[command(flatten)]
        reading: Reading,
    },
}

pub fn adjust(command: clap::Command) -> clap::Command {
    command.mut_subcommand("convert", |convert| {
        convert.mut_arg("force", |flag| flag.help("Replace a file that is there"))
    })
}

impl Data {
    pub fn run(self, global: &Global) -> Result<u8> {
        let Command::Convert { to_json, to_sqlite, reading } = self.command;
        let (is_json, path) = (to_json.is_some(), to_json.or(to_sqlite).expect("one is required"));
        let (name, records, is_stdout) = (
            printable_path(&path),
            reading.records(false),
            path == Path::new("-") || path == Path::new("/dev/stdout"),
        );
        ensure!(is_json || !is_stdout, "a database needs a file");
        reading.check_output(&path, records)?;
        ensure!(
            is_stdout || reading.force || !path.exists(),
            "{name} is there already: replace it with --force"
        );
        let draft = (!is_stdout).then(|| Draft::new(Place::of(&path)?)).transpose();
        let draft = draft.with_context(|| format!("cannot write to {name}"))?;
        let detail = Detail {
            inlined: !is_json && reading.shows_inlined(),
            lines: !is_json && reading.shows_inlined(),
            ..Detail::default()
        };
        let Opened { mut replay, status } = reading.open(global, records, detail, true)?;
        let Some(draft) = draft else {
            print(|out| Ok(json::write(&mut replay, out)?))?;
            replay.finish();
            return Ok(status);
        };
        let mut write = || {
            let mut out = BufWriter::with_capacity(64 << 10, &draft.file);
            if is_json {
                Ok(json::write(&mut replay, &mut out).and_then(|samples| out.flush().map(|()| samples))?)
            } else {
                sqlite::write(&mut replay, &draft.path()?)
            }
        };
        let samples = write()
            .and_then(|samples| Ok(draft.publish().map(|()| samples)?))
            .with_context(|| format!("cannot write to {name}"))?;
        replay.finish();
        log::warn!("wrote {} to {name}", count(samples, "sample"));
        Ok(status)
    }
}
