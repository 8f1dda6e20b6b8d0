//! `prof flamegraph`

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};

use super::converting::{convert, has_extension};
use super::global::Global;
use super::reading::Reading;
use crate::export::folded;
use crate::text::{printable, printable_path};
use crate::view::flamegraph::write_svg;
use crate::view::page::{Choice, Page};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof flamegraph -- g++ -O2 -c big.cc\n  prof flamegraph -i perf.data -o picture.svg"
)]
pub struct Flamegraph {
    /// The file to write: a page (.html), a picture (.svg), or - [default: flamegraph.html]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// What to write, whatever the file is called [default: by the name, and svg for -]
    #[arg(long, conflicts_with = "folded")]
    format: Option<Format>,
    /// Write folded stacks instead, by default to standard output
    #[arg(long)]
    folded: bool,
    /// Record stacks, as prof does unless told `--call-graph none`
    #[arg(short = 'g')]
    stacks: bool,
    /// The heading of the page or picture
    #[arg(long, conflicts_with = "folded")]
    title: Option<String>,
    #[command(flatten)]
    reading: Reading,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Html,
    Svg,
    #[value(skip)]
    Folded,
}

impl Format {
    fn of_file(path: &Path) -> Result<Self> {
        if has_extension(path, "html") || has_extension(path, "htm") {
            Ok(Self::Html)
        } else if has_extension(path, "svg") || path.extension().is_none() {
            Ok(Self::Svg)
        } else {
            let name = printable_path(path);
            bail!("a flame graph is a picture or a page: end {name} in .svg or .html, or ask for --folded")
        }
    }

    fn default_output(self) -> &'static str {
        match self {
            Self::Html => "flamegraph.html",
            Self::Svg => "flamegraph.svg",
            Self::Folded => "-",
        }
    }
}

impl Flamegraph {
    pub fn run(self, global: &Global) -> Result<u8> {
        let format = match self.format.or(self.folded.then_some(Format::Folded)) {
            Some(format) => format,
            None => self.output.as_deref().map_or(Ok(Format::Html), Format::of_file)?,
        };
        let path = self.output.unwrap_or_else(|| format.default_output().into());
        let title = self.title.as_ref().map(|title| printable(title.as_bytes()));
        convert(self.reading, global, false, path, |loaded, out| {
            let (profile, title) = (&loaded.profile, title.as_deref().unwrap_or(&loaded.title));
            match format {
                Format::Folded => folded::write(profile, loaded.only_series(), out),
                Format::Svg => write_svg(profile, loaded.only_series(), title, out),
                Format::Html => {
                    let events = profile.series.iter().map(|series| series.event.clone()).enumerate();
                    let choices =
                        events.map(|(series, label)| Choice { label, series, compared: None }).collect();
                    Page { profile, title, choices, chosen: loaded.chosen, notes: loaded.problems.clone() }
                        .write(out)
                }
            }
        })
    }
}
