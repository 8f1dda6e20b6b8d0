//! The flags that say where the recorded files are now.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;

use super::global::Global;
use crate::binary::{Locator, Root};
use crate::replay::Options;
use crate::symbols::KernelFiles;
use crate::text::printable_path;

#[derive(Args)]
pub struct Places {
    /// The kernel's ELF file, for its lines and inlined functions
    #[arg(short = 'k', long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
    /// A copy of the recorded machine's /proc/kallsyms
    #[arg(long, value_name = "FILE")]
    kallsyms: Option<PathBuf>,
    /// Look for the recorded files under this folder
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
}

impl Places {
    pub fn options(&self, global: &Global) -> Result<Options> {
        Ok(Options {
            locator: Locator::new(root_of(self.symfs.clone())?, global.cache()).with_debuginfod(),
            kernel_files: KernelFiles::open(self.vmlinux.clone(), self.kallsyms.clone())?,
            ..Options::default()
        })
    }
}

pub fn root_of(symfs: Option<PathBuf>) -> Result<Root> {
    let Some(folder) = symfs else { return Ok(Root::Own) };
    ensure!(folder.is_dir(), "--symfs needs a folder, and {} is none", printable_path(&folder));
    Ok(Root::Folder(folder))
}
