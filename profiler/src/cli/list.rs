//! `prof list`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use wildmatch::WildMatch;

use super::choice;
use super::global::{Global, print};
use crate::capture::Probes;
use crate::capture::catalog::{self, Kind};
use crate::probe::Source;
use crate::text::{printable, printable_path};

const KINDS: [(Kind, &[&str], &str); 7] = [
    (Kind::Hardware, &["hw", "hardware"], "Hardware event"),
    (Kind::Software, &["sw", "software"], "Software event"),
    (Kind::Tool, &["sw", "software"], "Tool event"),
    (Kind::Cache, &["cache", "hwcache"], "Hardware cache event"),
    (Kind::Pmu, &["pmu"], "Kernel PMU event"),
    (Kind::Tracepoint, &["tracepoint"], "Tracepoint event"),
    (Kind::Static, &["sdt"], "SDT event"),
];

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof list sw\n  prof list 'sched:*'\n  prof list -x /usr/bin/python3 sdt"
)]
pub struct List {
    /// The program or library whose static probes to list [default: those in the build-id cache]
    #[arg(short = 'x', long, value_name = "FILE")]
    exec: Option<PathBuf>,
    /// Print only the names, on one line
    #[arg(long)]
    raw_dump: bool,
    /// hw, sw, cache, pmu, tracepoint, sdt, a glob, or a part of a name
    #[arg(value_name = "KIND|PATTERN")]
    patterns: Vec<String>,
}

impl List {
    pub fn run(self, global: &Global) -> Result<u8> {
        let finder = choice::finder(self.exec.map(Source::File), global);
        finder.source.iter().try_for_each(|source| finder.subject(source).map(drop))?;
        let is_kind = |pattern: &&String| KINDS.iter().any(|(_, words, _)| words.contains(&pattern.as_str()));
        let glob = |pattern: &String| {
            WildMatch::new(&if pattern.contains(['*', '?', ':']) {
                pattern.clone()
            } else {
                format!("*{pattern}*")
            })
        };
        let globs: Vec<_> = self.patterns.iter().filter(|pattern| !is_kind(pattern)).map(glob).collect();
        let mut lines = Vec::new();
        for (kind, words, title) in KINDS {
            let is_whole = self.patterns.is_empty()
                || self.patterns.iter().any(|pattern| words.contains(&pattern.as_str()));
            if !is_whole && globs.is_empty() {
                continue;
            }
            let mut all = catalog::list(kind)
                .inspect_err(|error| log::warn!("no tracepoints are listed: {error:#}"))
                .unwrap_or_default();
            match kind {
                Kind::Tracepoint => all.extend(finder.saved_names()?.into_iter().map(|name| vec![name])),
                Kind::Static => all.extend(
                    finder.static_probes().map(|(name, path)| vec![name, printable_path(&path).into_owned()]),
                ),
                _ => {}
            }
            all.retain(|names| {
                is_whole
                    || names
                        .iter()
                        .take(if kind == Kind::Static { 1 } else { 2 })
                        .any(|name| globs.iter().any(|glob| glob.matches(name)))
            });
            all.sort();
            all.dedup();
            lines.extend(all.into_iter().map(|names| match kind {
                _ if self.raw_dump => format!("{} ", names[0]),
                Kind::Static => format!("  {:<50} [{title}] in {}\n", names[0], names[1]),
                _ => format!("  {:<50} [{title}]\n", names.join(" OR ")),
            }));
        }
        ensure!(
            !lines.is_empty() || globs.is_empty(),
            "no event here fits {}",
            printable(self.patterns.join(" ").as_bytes())
        );
        print(|out| {
            Ok(write!(out, "{}{}", lines.concat(), if self.raw_dump { "\n" } else { "" }).map(|()| 0)?)
        })
    }
}
