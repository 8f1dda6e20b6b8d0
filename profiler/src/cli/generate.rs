//! `prof generate`: man pages and shell completion, both from the flags.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Command, Subcommand, ValueHint};
use clap_complete::engine::{self, ArgValueCandidates, CompletionCandidate};

use super::choice;
use super::global::{Global, print};
use crate::capture::Probes;
use crate::capture::catalog::{self, Kind};
use crate::text::printable_path;

#[derive(Args)]
#[command(after_help = "Example:\n  source <(prof generate bash)")]
pub struct Generate {
    #[command(subcommand)]
    what: What,
}

#[derive(Subcommand)]
enum What {
    /// Write a man page for each command
    #[command(after_help = "Example:\n  prof generate man ~/.local/share/man/man1")]
    Man { folder: PathBuf },
    /// Print the completion for bash
    #[command(after_help = "Example:\n  source <(prof generate bash)")]
    Bash,
    /// Print the completion for zsh
    #[command(after_help = "Example:\n  prof generate zsh >_prof")]
    Zsh,
    /// Print the completion for fish
    #[command(after_help = "Example:\n  prof generate fish >prof.fish")]
    Fish,
    /// Print what the last of these words can become, with a tab before its help
    #[command(hide = true)]
    Candidates {
        #[arg(last = true, required = true)]
        words: Vec<OsString>,
    },
}

impl Generate {
    pub fn run(self, global: &Global, root: Command) -> Result<u8> {
        let text = match self.what {
            What::Man { folder } => {
                let written = write_pages(root, &folder);
                return written.with_context(|| format!("cannot write to {}", printable_path(&folder)));
            }
            What::Bash => include_str!("completion/prof.bash").to_owned(),
            What::Zsh => include_str!("completion/prof.zsh").to_owned(),
            What::Fish => include_str!("completion/prof.fish").to_owned(),
            What::Candidates { words } => candidates(root, words, global),
        };
        print(|out| Ok(out.write_all(text.as_bytes()).map(|()| 0)?))
    }
}

fn write_pages(root: Command, folder: &Path) -> Result<u8> {
    std::fs::create_dir_all(folder)?;
    clap_mangen::generate_to(root, folder)?;
    Ok(0)
}

/// Empty where the shell should offer files, which it also knows how to quote.
fn candidates(root: Command, words: Vec<OsString>, global: &Global) -> String {
    let wants_flag = words.last().is_some_and(|word| word.as_encoded_bytes().starts_with(b"-"));
    let saved = choice::finder(None, global).saved_names().unwrap_or_default();
    let last = words.len() - 1;
    let all = engine::complete(&mut with_values(root, &saved), words, last, None).unwrap_or_default();
    let line = |candidate: &CompletionCandidate| {
        let (word, help) = (candidate.get_value().to_str()?, candidate.get_help().map(ToString::to_string));
        let is_offered = !candidate.is_hide_set() && (wants_flag || !word.starts_with('-'));
        is_offered.then(|| format!("{word}\t{}\n", help.unwrap_or_default()))
    };
    all.iter().filter_map(line).collect()
}

fn with_values(command: Command, saved: &[String]) -> Command {
    let (saved_here, has_syscalls) = (saved.to_vec(), command.get_name() == "trace");
    let events = ArgValueCandidates::new(move || {
        let known = Kind::ALL.into_iter().flat_map(|kind| catalog::list(kind).unwrap_or_default().concat());
        let syscalls = syscalls::Sysno::iter().filter(|_| has_syscalls).map(|call| call.name().to_owned());
        known.chain(saved_here.clone()).chain(syscalls).map(CompletionCandidate::new).collect()
    });
    command.mut_subcommands(|inner| with_values(inner, saved)).mut_args(|flag| match flag {
        _ if flag.get_id() == "event" => flag.value_delimiter(',').add(events.clone()),
        _ if flag.get_action().takes_values() => flag.value_hint(ValueHint::Other),
        _ => flag,
    })
}
