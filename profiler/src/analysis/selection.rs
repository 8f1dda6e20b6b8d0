//! Chooses by the names of threads, files and functions.

use crate::machine::{CommId, Machine};
use crate::symbols::Function;

/// An empty list lets all pass.
#[derive(Clone, Default)]
pub struct Selection {
    pub comms: Vec<String>,
    pub files: Vec<String>,
    pub functions: Vec<String>,
}

fn is_in(list: &[String], name: &str) -> bool {
    list.is_empty() || list.iter().any(|chosen| chosen == name)
}

impl Selection {
    pub fn is_empty(&self) -> bool {
        self.comms.is_empty() && self.files.is_empty() && self.functions.is_empty()
    }

    pub fn has_comm(&self, comm: CommId, machine: &Machine) -> bool {
        is_in(&self.comms, machine.comm_name(comm))
    }

    pub fn has_function(&self, function: &Function, machine: &Machine) -> bool {
        let names = function.image.map_or(["[unknown]"; 2], |image| {
            [&machine.images[image].name, machine.images[image].short_name()]
        });
        is_in(&self.functions, &function.name) && names.iter().any(|name| is_in(&self.files, name))
    }
}
