//! `prof probe`

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};

use super::choice;
use super::global::{Global, print};
use crate::probe::{Finder, Listed, Source, Store, listing};
use crate::text::{nearest_few, printable};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof probe -x ./app -L find_by_name\n  prof probe -x ./app 'found=find_by_name:7 name:string'\n  prof trace -e 'probe_app:*' -- ./app"
)]
#[command(group(ArgGroup::new("show").args(["list", "line", "vars", "funcs"]).conflicts_with_all(["add", "definition", "del"])))]
#[command(group(ArgGroup::new("action").args(["list", "line", "vars", "funcs", "add", "definition", "del"]).required(true).multiple(true)))]
pub struct Probe {
    /// The program or library [default: the kernel]
    #[arg(short = 'x', long, value_name = "FILE", conflicts_with_all = ["module", "vmlinux"])]
    exec: Option<PathBuf>,
    /// A module of the kernel
    #[arg(short, long, value_name = "NAME")]
    module: Option<String>,
    /// The kernel's ELF file, for its lines and variables
    #[arg(short = 'k', long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
    /// Define a probe
    #[arg(short, long, value_name = "PROBE")]
    add: Vec<String>,
    /// Delete the probes that fit
    #[arg(short, long, value_name = "[GROUP:]EVENT", value_delimiter = ',')]
    del: Vec<String>,
    /// List the probes that are defined
    #[arg(short, long, value_name = "[GROUP:]EVENT", num_args = 0..=1, default_missing_value = "*")]
    list: Option<String>,
    /// Show the source, with the numbers of the lines that can be probed
    #[arg(short = 'L', long, value_name = "FUNCTION|FILE[:FIRST[-LAST|+COUNT]]")]
    line: Option<String>,
    /// Show the variables at a site
    #[arg(short = 'V', long, value_name = "SITE")]
    vars: Vec<String>,
    /// With --vars, also the static variables of its source file
    #[arg(long, requires = "vars")]
    externs: bool,
    /// List the functions
    #[arg(short = 'F', long, value_name = "PATTERN", num_args = 0..=1, default_missing_value = "*")]
    funcs: Option<String>,
    /// With --funcs, show symbols as the file has them
    #[arg(long, requires = "funcs")]
    no_demangle: bool,
    /// The folder that the source is in now
    #[arg(short, long, value_name = "DIR", requires = "line")]
    source: Option<PathBuf>,
    /// If a name is taken, use the next free one
    #[arg(short, long)]
    force: bool,
    /// Show what would be defined or deleted, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// [[GROUP:]EVENT=]FUNCTION[@FILE][:LINE|+OFFSET|%return], FILE:LINE or sdt_PROVIDER:NAME; then [NAME=]VALUE[:TYPE]...
    #[arg(value_name = "PROBE")]
    definition: Vec<String>,
}

fn lines_of(events: &[Listed]) -> String {
    events.iter().map(|(name, about)| format!("  {name:<20} ({about})\n")).collect()
}

impl Probe {
    pub fn run(mut self, global: &Global) -> Result<u8> {
        // SAFETY: this only sets a parameter. Without it, reading all units grows the heaps a page at a time.
        unsafe { libc::mallopt(libc::M_TOP_PAD, 16 << 20) };
        let in_kernel = (self.module.is_some() || self.vmlinux.is_some()).then(|| Source::Kernel {
            module: self.module.as_deref().map(crate::machine::Image::module_name),
            vmlinux: self.vmlinux.clone(),
        });
        let finder = choice::finder(self.exec.take().map(Source::File).or(in_kernel), global);
        let text = match &self {
            Self { list: Some(pattern), .. } => lines_of(&Store::read()?.list(pattern)),
            Self { line: Some(range), .. } => listing::lines(&finder, range, self.source.as_deref())?,
            Self { funcs: Some(pattern), .. } => listing::functions(&finder, pattern, self.no_demangle)?,
            _ if !self.vars.is_empty() => self
                .vars
                .iter()
                .map(|site| listing::variables(&finder, site, self.externs))
                .collect::<Result<_>>()?,
            _ => {
                // As with perf, this is a message, not output.
                let text = self.change(&finder)?;
                return Ok(std::io::stderr()
                    .write_all(if global.quiet { b"" } else { text.as_bytes() })
                    .map(|()| 0)?);
            }
        };
        print(|out| Ok(out.write_all(text.as_bytes()).map(|()| 0)?))
    }

    /// Makes all changes or none, and says what they are.
    fn change(&self, finder: &Finder) -> Result<String> {
        let (mut store, mut text) = (Store::read_to_change()?, String::new());
        for pattern in &self.del {
            let (all, removed) = (store.list("*"), store.remove(pattern));
            let hint = nearest_few(pattern, all.iter().map(|(name, _)| name.as_str()))
                .first()
                .map(|name| format!("did you mean {name}?"));
            let is_glob = pattern.contains(['*', '?']);
            ensure!(
                is_glob || !removed.is_empty(),
                "there is no probe {}: {}",
                printable(pattern.as_bytes()),
                hint.as_deref().unwrap_or("`prof probe -l` lists them")
            );
            text.extend(removed.iter().map(|name| format!("Removed event: {name}\n")));
        }
        let (words, mut added) =
            ((!self.definition.is_empty()).then(|| self.definition.join(" ")), Vec::new());
        for definition in self.add.iter().chain(&words) {
            added.extend(finder.add(definition, &mut store, self.force)?);
        }
        if let Some((last, _)) = added.last() {
            text +=
                &format!("Added new event{}:\n{}", if added.len() > 1 { "s" } else { "" }, lines_of(&added));
            text += &format!(
                "\nYou can now use it in prof trace, stat and record, such as:\n\n\tprof trace -e {last} -- COMMAND\n\n"
            );
        }
        if self.dry_run {
            return Ok(text + "This was a dry run: nothing has changed.\n");
        }
        store.save().map(|()| text)
    }
}
