//! `prof flamegraph`

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::reading::{Opened, Reading};
use super::{Global, print};
use crate::perfdata::payload::OFF_CPU_EVENT;
use crate::symbols::Detail;
use crate::text::{printable, printable_path};
use crate::view::flamegraph::FlameGraph;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof flamegraph -- g++ -O2 -c big.cc\n  prof flamegraph -i perf.data --folded"
)]
pub struct Flamegraph {
    /// The file to write, or - [default: flamegraph.svg, or - with --folded]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write folded stacks instead of a picture
    #[arg(long)]
    folded: bool,
    /// Record stacks, as prof does unless told `--call-graph none`
    #[arg(short = 'g')]
    stacks: bool,
    /// The heading of the picture
    #[arg(long, conflicts_with = "folded")]
    title: Option<String>,
    #[command(flatten)]
    reading: Reading,
}

impl Flamegraph {
    pub fn run(mut self, global: &Global) -> Result<u8> {
        let path = self.output.unwrap_or_else(|| if self.folded { "-" } else { "flamegraph.svg" }.into());
        let (name, is_stdout) = (printable_path(&path), path == Path::new("-"));
        let is_svg = path.extension().is_none_or(|extension| extension.eq_ignore_ascii_case("svg"));
        ensure!(
            self.folded || is_svg,
            "a flame graph is an SVG picture: end {name} in .svg, or ask for --folded"
        );
        // A recording must not be lost to a mistake that shows now.
        let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        if !is_stdout && !path.exists() {
            tempfile::tempfile_in(folder).with_context(|| format!("cannot write to {name}"))?;
        }

        let records = self.reading.records(true);
        self.reading.check_output(&path, records)?;
        // For a file, -e chooses among its events.
        let off_cpu = self.reading.sampling.off_cpu.then(|| OFF_CPU_EVENT.to_owned());
        let event =
            if records { off_cpu } else { self.reading.sampling.events.lists.pop().map(|list| list.text) };
        let title =
            self.title.map(|title| printable(title.as_bytes()).into_owned()).or(self.reading.describe());
        let detail = Detail { inlined: self.reading.shows_inlined(), ..Detail::default() };
        let Opened { mut replay, status } = self.reading.open(global, records, detail, true)?;
        let graph = FlameGraph::new(&mut replay, event.as_deref());
        replay.finish();
        let graph = match graph {
            Err(error) if status != 0 => {
                log::error!("{error:#}");
                return Ok(status);
            }
            graph => graph?,
        };
        let write = |out: &mut dyn Write| {
            if self.folded {
                graph.write_folded(out)
            } else {
                graph.write_svg(title.as_deref().unwrap_or("Flame Graph"), out)
            }
        };
        if is_stdout {
            return print(|out| Ok(write(out).map(|()| status)?));
        }
        let written = File::create(&path)
            .map(BufWriter::new)
            .and_then(|mut out| write(&mut out).and_then(|()| out.flush()));
        written.with_context(|| format!("cannot write to {name}"))?;
        log::warn!("wrote {name}");
        Ok(status)
    }
}
