//! Where a session's events are: the kernel ends them for good when their CPU or cgroup goes, even if that returns.

use std::fmt;
use std::os::unix::fs::MetadataExt;

use super::sysfs::Sysfs;
use super::target::Target;
use crate::text::count;

/// Each is known by an inode, which is another after it has been away.
#[derive(PartialEq)]
pub struct Places {
    cpus: Vec<(u32, Option<u64>)>,
    cgroups: Vec<Option<u64>>,
}

impl Places {
    pub(super) fn of(target: &Target) -> Self {
        let sysfs = Sysfs::get();
        let cpu = |cpu| (cpu, sysfs.inode(&format!("devices/system/cpu/cpu{cpu}/topology")));
        Self {
            cpus: sysfs.cpus("online").into_iter().map(cpu).collect(),
            cgroups: target.cgroups.iter().map(|folder| Some(folder.metadata().ok()?.ino())).collect(),
        }
    }

    pub fn cpu_count(&self) -> usize {
        self.cpus.len().max(1)
    }
}

impl fmt::Display for Places {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if !self.cgroups.is_empty() {
            write!(
                f,
                "{} of {} on ",
                self.cgroups.iter().flatten().count(),
                count(self.cgroups.len() as u64, "cgroup")
            )?;
        }
        f.write_str(&count(self.cpus.len() as u64, "CPU"))
    }
}
