//! Reads sysfs and its like, even in a chroot that has none: root can make a mount that is attached nowhere.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Dir, Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

/// The most CPUs that a kernel can be built for.
const MAX_CPUS: u32 = 8192;

pub struct Sysfs(Option<OwnedFd>);

impl Sysfs {
    pub fn get() -> &'static Self {
        static SYSFS: OnceLock<Sysfs> = OnceLock::new();
        SYSFS.get_or_init(|| {
            let mounted = Self::at("/sys");
            if mounted.open("devices/system/cpu").is_ok() {
                mounted
            } else {
                Self::mount_detached("sysfs", false).unwrap_or(Self(None))
            }
        })
    }

    pub fn at(folder: impl AsRef<std::path::Path>) -> Self {
        Self(File::open(folder).ok().map(OwnedFd::from))
    }

    /// A mount that only this leads to, and that goes away with it.
    pub fn mount_detached(filesystem: &str, is_writable: bool) -> io::Result<Self> {
        let context = fsopen(filesystem, FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        let attributes =
            if is_writable { MountAttrFlags::empty() } else { MountAttrFlags::MOUNT_ATTR_RDONLY };
        Ok(Self(Some(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)))
    }

    pub fn open(&self, path: &str) -> io::Result<File> {
        self.open_with(path, OFlags::RDONLY)
    }

    pub fn open_with(&self, path: &str, flags: OFlags) -> io::Result<File> {
        let root = self.0.as_ref().ok_or(io::ErrorKind::NotFound)?;
        Ok(rustix::fs::openat(root, path, flags | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    pub fn inode(&self, path: &str) -> Option<u64> {
        Some(rustix::fs::statat(self.0.as_ref()?, path, rustix::fs::AtFlags::empty()).ok()?.st_ino)
    }

    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(path)?.read_to_end(&mut bytes).map(|_| bytes)
    }

    pub fn text(&self, path: &str) -> Option<String> {
        Some(String::from_utf8(self.read(path).ok()?).ok()?.trim().to_owned())
    }

    /// The names in a folder, in order.
    pub fn list(&self, path: &str) -> Vec<String> {
        let entries =
            self.open(path).ok().and_then(|folder| Dir::new(folder).ok()).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().to_str().ok().map(str::to_owned));
        let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
        names.sort();
        names
    }

    /// The CPUs that are `online` or `present`.
    pub fn cpus(&self, state: &str) -> Vec<u32> {
        self.text(&format!("devices/system/cpu/{state}"))
            .and_then(|list| parse_cpu_list(&list).ok())
            .unwrap_or_else(|| {
                // The kernel refuses events on CPUs beyond those that it has.
                (0..MAX_CPUS).take_while(|&cpu| super::perf_event::cpu_exists(cpu)).collect()
            })
    }
}

/// `0,2-5`
pub fn parse_cpu_list(list: &str) -> Result<Vec<u32>> {
    let mut cpus = Vec::new();
    for part in list.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let number = |text: &str| text.trim().parse::<u32>().ok().filter(|&cpu| cpu < MAX_CPUS);
        let (first, last) = number(first).zip(number(last)).context("expected CPUs such as 0,2-5")?;
        ensure!(first <= last, "the range {part} runs backwards");
        cpus.extend(first..=last);
    }
    cpus.sort_unstable();
    cpus.dedup();
    Ok(cpus)
}
