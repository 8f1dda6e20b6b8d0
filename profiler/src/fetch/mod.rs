//! What to do at a hit, as instructions for [`profiler_common::fetch`], and where to do it.

mod filter;
mod program;
pub mod syscalls;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use profiler_common::fetch::operator;

pub use self::program::{Mark, Program};
use crate::expr::Expr;
use crate::text::printable;
use crate::tracepoint::{Format, Layout};

/// The very file that was checked, whatever becomes of its path.
#[derive(Debug)]
pub struct ProbedFile {
    pub file: File,
    pub path: PathBuf,
}

#[derive(Clone, Debug)]
pub enum Place {
    /// Offsets in the file. `on_return` replaces the return address, as only plain C can bear.
    User {
        file: Arc<ProbedFile>,
        offset: u64,
        semaphore: Option<u64>,
        on_return: bool,
    },
    /// `[module:]symbol+offset`
    Kernel {
        symbol: String,
        on_return: bool,
    },
    Tracepoint(u64),
    /// A place in the tables of system calls.
    Syscall(u32),
}

#[derive(Clone, Debug)]
pub struct Hook {
    pub place: Place,
    pub program: Program,
}

/// An event whose samples are hits with fields: a probe, a tracepoint or system calls.
#[derive(Clone, Debug)]
pub struct Traced {
    pub format: Format,
    /// None for an event that only the kernel can sample, such as another tool's probe.
    pub hooks: Vec<Hook>,
    /// For the kernel, should it sample a tracepoint itself.
    pub filter: Option<String>,
}

impl Traced {
    /// `is_static` says that the kernel's source has it, so that BPF gets its record.
    pub fn of_tracepoint(format: Format, is_static: bool) -> Self {
        let ends = format.fields.iter().filter_map(|field| {
            let Layout::Dynamic { is_relative } = field.layout else { return None };
            let half = |at: usize| Expr::Context { offset: (field.offset + at) as u16, size: 2 };
            Some(half(0).with(operator::ADD, half(2)).plus(if is_relative {
                field.offset as u64 + 4
            } else {
                0
            }))
        });
        let mut program = Program::new(format.fixed_bytes());
        program.copy_context(
            &ends.fold(Expr::Constant(format.fixed_bytes() as u64), |all, end| all.with(operator::MAX, end)),
        );
        let hook = is_static.then_some(Hook { place: Place::Tracepoint(format.id), program });
        Self { format, hooks: hook.into_iter().collect(), filter: None }
    }

    /// Whether it is in tracefs already, with the id of its format.
    pub fn is_tracepoint(&self) -> bool {
        self.hooks.iter().all(|hook| matches!(hook.place, Place::Tracepoint(_)))
    }

    /// Keeps only the hits that pass.
    pub fn add_filter(&mut self, text: &str) -> Result<()> {
        let (condition, text) = filter::parse(text, &self.format).with_context(|| {
            format!("bad filter '{}' for {}", printable(text.as_bytes()), self.format.full_name())
        })?;
        self.hooks.iter_mut().for_each(|hook| hook.program.require(&condition));
        self.filter = Some(self.filter.take().map_or(text.clone(), |first| format!("({first}) && ({text})")));
        Ok(())
    }
}
