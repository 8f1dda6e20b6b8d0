//! The kernel's event sources, as sysfs describes them.

use anyhow::{Context, Result, ensure};

use super::sysfs::{Sysfs, parse_cpu_list};
use crate::perfdata::attr::Attr;

const FOLDER: &str = "bus/event_source/devices";

#[derive(Clone)]
pub struct Pmu<'a> {
    sysfs: &'a Sysfs,
    pub name: String,
    pub kind: u32,
}

impl<'a> Pmu<'a> {
    pub fn named(sysfs: &'a Sysfs, name: &str) -> Option<Self> {
        let kind = sysfs.text(&format!("{FOLDER}/{name}/type"))?.parse().ok()?;
        Some(Self { sysfs, name: name.to_owned(), kind })
    }

    pub fn all(sysfs: &'a Sysfs) -> impl Iterator<Item = Self> {
        sysfs.list(FOLDER).into_iter().filter_map(|name| Self::named(sysfs, &name))
    }

    /// One PMU for each kind of core, on a CPU that has several kinds.
    pub fn hybrid_cores(sysfs: &'a Sysfs) -> Vec<Self> {
        let cores: Vec<_> = Self::all(sysfs).filter(|pmu| pmu.file("cpus").is_some()).collect();
        if cores.len() > 1 { cores } else { Vec::new() }
    }

    fn file(&self, name: &str) -> Option<String> {
        self.sysfs.text(&format!("{FOLDER}/{}/{name}", self.name))
    }

    /// The only CPUs on which its events can be opened, if it has such a limit.
    pub fn cpus(&self) -> Option<Vec<u32>> {
        parse_cpu_list(&self.file("cpus").or_else(|| self.file("cpumask"))?).ok()
    }

    /// The terms that an event's name stands for.
    pub fn alias(&self, name: &str) -> Option<String> {
        self.file(&format!("events/{name}"))
    }

    /// The names of its `events` or of its `format` terms.
    pub fn names(&self, folder: &str) -> Vec<String> {
        self.sysfs.list(&format!("{FOLDER}/{}/{folder}", self.name))
    }

    /// Puts `value` in the bits that a format such as `config:0-7,32-35` gives. `None` for an unknown term.
    pub fn apply_term(&self, attr: &mut Attr, term: &str, value: u64) -> Option<Result<()>> {
        let format = self.file(&format!("format/{term}"))?;
        let mut apply = || {
            let (field, bits) = format.split_once(':').context("sysfs gives it no bits")?;
            let field = config_field(attr, field)
                .with_context(|| format!("it needs {field}, which prof cannot set"))?;
            let mut rest = value;
            // Lists of bits are written as lists of CPUs are.
            for bit in parse_cpu_list(bits)?.into_iter().filter(|&bit| bit < 64) {
                *field = *field & !(1 << bit) | (rest & 1) << bit;
                rest >>= 1;
            }
            ensure!(rest == 0, "{value:#x} does not fit its bits, {bits}");
            Ok(())
        };
        Some(apply().with_context(|| format!("bad term {term}")))
    }
}

pub fn config_field<'a>(attr: &'a mut Attr, name: &str) -> Option<&'a mut u64> {
    match name {
        "config" => Some(&mut attr.config),
        "config1" => Some(&mut attr.config1),
        "config2" => Some(&mut attr.config2),
        _ => None,
    }
}
