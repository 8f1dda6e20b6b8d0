//! Where a process leaves its files, and whose they must be to count. Anyone can write to /tmp.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::time::{ClockId, clock_gettime};

use crate::binary::Root;
use crate::capture::{Status, kernel};

/// Some file systems keep only whole seconds.
const TIME_SLACK: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Home {
    /// Its pid as it sees it.
    pub own_pid: u32,
    /// Its effective user and group, if it was seen alive.
    pub user: Option<(u32, u32)>,
    pub started: SystemTime,
    pub root: Root,
    /// Its /tmp, which this keeps within reach when it has exited.
    tmp: Option<Arc<OwnedFd>>,
    owners: Vec<u32>,
}

impl Home {
    /// Through one of its threads, since the first may have exited.
    pub fn of_running(pid: u32, tid: u32) -> Option<Self> {
        let status = Status::of(tid).filter(|status| status.numbers("Tgid") == [pid])?;
        let root = Root::of_process(tid);
        let tmp = match root.open_folder(Path::new("/tmp")) {
            Ok(tmp) => Some(Arc::new(tmp)),
            Err(_) => root.open_folder(Path::new("/")).ok().map(|_| None)?,
        };
        let ticks = procfs::process::Process::new(pid.cast_signed()).ok()?.stat().ok()?.starttime;
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
        let age = uptime.saturating_sub(Duration::from_millis(ticks * 1000 / procfs::ticks_per_second()));
        let owners = status.numbers("Uid");
        Some(Self {
            own_pid: status.numbers("NStgid").last().copied().unwrap_or(pid),
            user: Some((*owners.get(1)?, *status.numbers("Gid").get(1)?)),
            started: SystemTime::now().checked_sub(age)?,
            root,
            tmp,
            owners,
        })
    }

    /// Nothing tells whose it was, so only our own files count, and those of `other`.
    pub fn of_gone(pid: u32, root: Root, started: SystemTime, other: Option<u32>) -> Self {
        Self {
            own_pid: pid,
            user: None,
            started,
            tmp: root.open_folder(Path::new("/tmp")).ok().map(Arc::new),
            root,
            owners: other.into_iter().chain([rustix::process::geteuid().as_raw()]).collect(),
        }
    }

    pub fn map_name(&self) -> String {
        format!("perf-{}.map", self.own_pid)
    }

    /// `None` if there is none, or it is of an earlier process with this pid.
    pub fn open_map(&self) -> Result<Option<File>> {
        let open = || {
            let Some(handle) = self.handle(&self.map_name())? else { return Ok(None) };
            let file = self.open(&handle)?;
            anyhow::Ok((file.metadata()?.modified()? + TIME_SLACK >= self.started).then_some(file))
        };
        open().with_context(|| format!("/tmp/{} is not used", self.map_name()))
    }

    /// Whatever has this name in its /tmp. No link is followed, and nothing is opened.
    pub fn handle(&self, name: &str) -> io::Result<Option<File>> {
        let Some(tmp) = &self.tmp else { return Ok(None) };
        match rustix::fs::openat(tmp, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
        {
            Err(rustix::io::Errno::NOENT) => Ok(None),
            opened => Ok(Some(opened?.into())),
        }
    }

    fn open(&self, handle: &File) -> Result<File> {
        let about = handle.metadata()?;
        ensure!(about.is_file() && about.nlink() <= 1, "it is a link, or no regular file");
        self.check_owner(handle)?;
        Ok(Root::Own.open(&path_of(handle))?)
    }

    pub fn check_owner(&self, file: &File) -> Result<()> {
        let owner = file.metadata()?.uid();
        let expected = if self.user.is_some() { "the process's" } else { "yours" };
        ensure!(
            owner == 0 || self.owners.contains(&owner),
            "its owner, user {owner}, is neither root nor {expected}"
        );
        Ok(())
    }

    /// Makes an empty file in its /tmp.
    pub fn create(&self, name: &str) -> io::Result<()> {
        let tmp = self.tmp.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(tmp, name, flags, Mode::RUSR | Mode::WUSR).map(drop)?)
    }

    pub fn remove(&self, name: &str) {
        // It may be gone already.
        let _ = self.tmp.as_ref().map(|tmp| rustix::fs::unlinkat(tmp, name, AtFlags::empty()));
    }
}

/// Leads to that very file, whatever has its name by now.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// The date of a time on the clock of our samples.
pub fn date_of(time: u64) -> SystemTime {
    let age = Duration::from_nanos(kernel::now().saturating_sub(time));
    SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH)
}
