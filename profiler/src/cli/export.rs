//! `prof export`

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use flate2::Compression;
use flate2::write::GzEncoder;

use super::converting::{convert, has_extension};
use super::global::Global;
use super::reading::Reading;
use crate::export::{self, firefox, folded, pprof, speedscope};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof export --format pprof && go tool pprof -top profile.pb.gz\n  prof export --format firefox -o app.json.gz -- ./app"
)]
pub struct Export {
    /// The tool that is to read it [default: by the end of the output's name]
    #[arg(long)]
    format: Option<Format>,
    /// The file to write, or -. A name in .gz is compressed [default: profile.pb.gz,
    /// profile.firefox.json, profile.speedscope.json, or - for folded]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Record stacks, as prof does unless told `--call-graph none`
    #[arg(short = 'g')]
    stacks: bool,
    #[command(flatten)]
    reading: Reading,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Pprof,
    Firefox,
    Speedscope,
    Folded,
}

impl Format {
    fn of_file(path: &Path) -> Option<Self> {
        const ENDINGS: [(&str, Format); 5] = [
            (".pb", Format::Pprof),
            (".pprof", Format::Pprof),
            (".firefox.json", Format::Firefox),
            (".speedscope.json", Format::Speedscope),
            (".folded", Format::Folded),
        ];
        let name = path.to_string_lossy();
        ENDINGS
            .iter()
            .find(|(ending, _)| name.trim_end_matches(".gz").ends_with(ending))
            .map(|&(_, format)| format)
    }

    fn default_output(self) -> &'static str {
        match self {
            Self::Pprof => "profile.pb.gz",
            Self::Firefox => "profile.firefox.json",
            Self::Speedscope => "profile.speedscope.json",
            Self::Folded => "-",
        }
    }

    fn write(self, export: export::Export, out: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Pprof => out.write_all(&pprof::encode(export)),
            Self::Firefox => firefox::write(export, out),
            Self::Speedscope => speedscope::write(export, out),
            Self::Folded => folded::write(export.profile, export.series, out),
        }
    }
}

impl Export {
    pub fn run(self, global: &Global) -> Result<u8> {
        let format = self.format.or_else(|| Format::of_file(self.output.as_deref()?));
        let format = format.context("name the format: --format pprof, firefox, speedscope or folded")?;
        let path = self.output.unwrap_or_else(|| format.default_output().into());
        // pprof's files are compressed whatever they are called.
        let is_pprof = format == Format::Pprof;
        let compresses = is_pprof || has_extension(&path, "gz");
        ensure!(
            !(is_pprof && path == Path::new("-") && io::stdout().is_terminal()),
            "pprof's format is binary: name a file with -o, or send the output to a pipe"
        );
        convert(self.reading, global, is_pprof, path, |loaded, out| {
            let (profile, series) = (&loaded.profile, loaded.only_series());
            let export = export::Export { profile, series, title: &loaded.title, ended: loaded.ended };
            if !compresses {
                return format.write(export, out);
            }
            let mut gzip = io::BufWriter::with_capacity(64 << 10, GzEncoder::new(out, Compression::new(2)));
            format.write(export, &mut gzip)?;
            gzip.into_inner().map_err(io::IntoInnerError::into_error)?.finish().map(drop)
        })
    }
}
