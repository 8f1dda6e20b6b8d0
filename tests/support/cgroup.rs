//! A cgroup of a test's own, which keeps an agent away from all other processes.

use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct Cgroup(pub PathBuf);

impl Cgroup {
    pub fn new() -> Self {
        let mounts = std::fs::read_to_string("/proc/self/mounts").unwrap();
        let root = mounts.lines().find_map(|line| line.split_once(" cgroup2 ")?.0.split(' ').nth(1));
        let folder =
            tempfile::Builder::new().prefix("prof-test").tempdir_in(root.expect("cgroup2 is mounted"));
        Self(folder.unwrap().keep())
    }
}

fn remove(folder: &Path) -> bool {
    let below = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    below.filter(|path| path.is_dir()).all(|path| remove(&path)) && std::fs::remove_dir(folder).is_ok()
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = std::fs::write(self.0.join("cgroup.kill"), "1");
        (0..500).take_while(|_| !remove(&self.0)).for_each(|_| std::thread::sleep(Duration::from_millis(10)));
    }
}
