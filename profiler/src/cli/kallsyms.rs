//! `prof kallsyms`

use anyhow::{Result, anyhow};
use clap::Args;

use super::global::print;
use crate::machine::KERNEL_NAME;
use crate::symbols::{self, KernelSymbol};
use crate::text::{nearest, printable};

#[derive(Args)]
#[command(after_help = "Example:\n  prof kallsyms schedule")]
pub struct Kallsyms {
    /// Functions of the kernel, its modules or BPF programs
    #[arg(required = true, value_delimiter = ',', value_name = "SYMBOL")]
    symbols: Vec<String>,
}

impl Kallsyms {
    pub fn run(self) -> Result<u8> {
        let kallsyms = symbols::Kallsyms::of_running_kernel()
            .map_err(|cause| anyhow!("cannot read kernel symbols: {}", cause.advice()))?;
        print(|out| {
            let mut status = 0;
            for name in &self.symbols {
                let found: Vec<_> = kallsyms.by_name(name).collect();
                for KernelSymbol { range, owner } in &found {
                    let (owner, file) = match owner.map(printable) {
                        Some(module) => (format!("[{module}]"), format!("[{module}]")),
                        None => ("[kernel]".to_owned(), KERNEL_NAME.to_owned()),
                    };
                    writeln!(
                        out,
                        "{name}: {owner} {file} {:#x}-{:#x}",
                        range.start,
                        range.start + range.size
                    )?;
                }
                if found.is_empty() {
                    let all: Vec<_> =
                        kallsyms.all().map(|symbol| printable(&symbol.range.name).into_owned()).collect();
                    let hint = nearest(name, all.iter().map(String::as_str))
                        .map(|similar| format!(": did you mean {similar}?"));
                    out.flush()?;
                    log::error!(
                        "the kernel has no function {}{}",
                        printable(name.as_bytes()),
                        hint.unwrap_or_default()
                    );
                    status = 1;
                }
            }
            Ok(status)
        })
    }
}
