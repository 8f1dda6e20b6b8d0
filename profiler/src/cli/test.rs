//! `prof test`

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::global::{Global, print};
use super::values::parse_duration;
use crate::selftest::CHECKS;
use crate::selftest::workloads::{self, Workload};

#[derive(Args)]
#[command(after_help = "Examples:\n  prof test -v bpf\n  prof record -- prof test -w noploop")]
pub struct Test {
    /// Run a workload instead, for a second or the time given
    #[arg(short, long)]
    workload: Option<Workload>,
    /// The numbers of the checks to run, or words from their names; `list` only lists them
    words: Vec<String>,
}

impl Test {
    pub fn run(mut self, global: &Global) -> Result<u8> {
        if let Some(workload) = self.workload {
            ensure!(self.words.len() <= 1, "a workload takes one argument, its time");
            workloads::run(
                workload,
                self.words.first().map_or(Ok(Duration::from_secs(1)), |time| parse_duration(time))?,
            );
            return Ok(0);
        }
        let only_lists = self.words.extract_if(..self.words.len().min(1), |word| word == "list").count() > 0;
        let picks = |word: &String, number: usize, name: &str| {
            word.parse()
                .map_or_else(|_| name.to_lowercase().contains(&word.to_lowercase()), |n: usize| n == number)
        };
        for word in &self.words {
            ensure!(
                (1..).zip(&CHECKS).any(|(number, check)| picks(word, number, check.name)),
                "no check matches '{word}': see `prof test list`"
            );
        }
        let chosen = (1..).zip(&CHECKS).filter(|(number, check)| {
            self.words.is_empty() || self.words.iter().any(|word| picks(word, *number, check.name))
        });
        print(|out| {
            let mut has_failed = false;
            for (number, check) in chosen {
                if only_lists {
                    writeln!(out, "{number:3}: {}", check.name)?;
                    continue;
                }
                let result = (check.run)();
                has_failed |= result.is_err() && !check.is_optional;
                let verdict = if result.is_ok() {
                    "Ok"
                } else if check.is_optional {
                    "Skip"
                } else {
                    "FAILED!"
                };
                writeln!(out, "{number:3}: {:32}: {verdict}", check.name)?;
                if global.verbose > 0 {
                    writeln!(out, "     {}", check.about)?;
                }
                if let Err(error) = result {
                    writeln!(out, "     {error:#}")?;
                }
                out.flush()?;
            }
            Ok(has_failed.into())
        })
    }
}
