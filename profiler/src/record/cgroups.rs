//! The cgroup of each sampled process, and the labels that its path gives.

use hashbrown::HashMap;

use crate::capture::{cgroup_names, snapshot};
use crate::labels::own;

const CONTAINER_ID_DIGITS: usize = 64;
const UID_LENGTH: usize = 36;

#[derive(Default)]
pub struct Cgroups {
    /// As of each one's last sample. BPF tells it, since a short process is gone before /proc could be asked.
    by_pid: HashMap<u32, u64>,
    /// Empty for one that was removed before it was looked for.
    paths: HashMap<u64, String>,
}

impl Cgroups {
    #[inline]
    pub fn saw(&mut self, pid: u32, id: u64) {
        if id != 0 {
            self.by_pid.insert(pid, id);
        }
    }

    /// Zero if it is not known.
    pub fn of(&mut self, pid: u32) -> u64 {
        if let Some(&id) = self.by_pid.get(&pid) {
            return id;
        }
        let find =
            |cgroups: &Self, path: &str| Some(*cgroups.paths.iter().find(|(_, known)| *known == path)?.0);
        let id = snapshot::cgroup_of(pid).and_then(|path| {
            find(self, &path).or_else(|| {
                self.paths.extend(cgroup_names());
                find(self, &path)
            })
        });
        *self.by_pid.entry(pid).or_insert(id.unwrap_or(0))
    }

    pub fn labels(&mut self, id: u64) -> Vec<(&'static str, String)> {
        if id != 0 && !self.paths.contains_key(&id) {
            self.paths.extend(cgroup_names());
        }
        labels_of_path(self.paths.entry(id).or_default())
    }

    /// Keeps the processes that `is_known`, and their cgroups.
    pub fn retain(&mut self, is_known: impl Fn(u32) -> bool) {
        /// Below this many, forgetting a path costs more than keeping it.
        const FEW: usize = 4096;
        self.by_pid.retain(|&pid, _| is_known(pid));
        if self.paths.len() > FEW {
            let used: hashbrown::HashSet<_> = self.by_pid.values().collect();
            self.paths.retain(|id, _| used.contains(id));
        }
    }
}

/// systemd, and the runtimes of containers with or without it, put their names and ids into the path.
fn labels_of_path(path: &str) -> Vec<(&'static str, String)> {
    let is_hex = |byte: u8| byte.is_ascii_hexdigit();
    let unit =
        |part: &str| [".service", ".scope"].iter().any(|kind| part.ends_with(kind)).then(|| part.to_owned());
    let container = |part: &str| {
        // CRI-O and Podman put the monitor of a container beside it.
        let id = part
            .split(['-', ':', '.'])
            .find(|word| word.len() == CONTAINER_ID_DIGITS && word.bytes().all(is_hex));
        id.filter(|_| !part.contains("conmon")).map(str::to_owned)
    };
    let pod = |part: &str| {
        let uid = part.rsplit_once("pod")?.1.split('.').next()?.replace('_', "-");
        // That of a static pod is a hash, without dashes.
        let fits = [UID_LENGTH, UID_LENGTH - 4].contains(&uid.len());
        (fits && uid.bytes().all(|byte| is_hex(byte) || byte == b'-')).then_some(uid)
    };
    let parts = || path.rsplit('/');
    let labels = [
        (own::CGROUP, Some(path.to_owned()).filter(|path| !path.is_empty())),
        (own::UNIT, parts().find_map(unit)),
        (own::CONTAINER, parts().find_map(container)),
        (own::POD, parts().find_map(pod)),
    ];
    labels.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

#[test]
fn units_containers_and_pods_are_read_from_the_paths_of_common_runtimes() {
    let (id, uid) = ("0123456789abcdef".repeat(4), "0b1c2d3e-0000-4111-8222-a1b2c3d4e5f6");
    for (path, expected) in [
        ("/system.slice/nginx.service", "unit=nginx.service"),
        (
            "/user.slice/user-1000.slice/user@1000.service/app.slice/podcast.service/sub",
            "unit=podcast.service",
        ),
        ("/docker/ID", "container=ID"),
        ("/system.slice/docker-ID.scope", "unit=docker-ID.scope container=ID"),
        ("/machine.slice/libpod-conmon-ID.scope", "unit=libpod-conmon-ID.scope"),
        ("/kubepods/burstable/podUID/ID", "container=ID pod=UID"),
        (
            "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podU_ID.slice/cri-containerd-ID.scope",
            "unit=cri-containerd-ID.scope container=ID pod=UID",
        ),
        ("/", ""),
    ] {
        let fill =
            |text: &str| text.replace("U_ID", &uid.replace('-', "_")).replace("UID", uid).replace("ID", &id);
        let labels: Vec<_> =
            labels_of_path(&fill(path)).iter().map(|(name, value)| format!("{name}={value}")).collect();
        assert_eq!(
            (&*labels[0], labels[1..].join(" ")),
            (&*format!("cgroup={}", fill(path)), fill(expected))
        );
    }
}
