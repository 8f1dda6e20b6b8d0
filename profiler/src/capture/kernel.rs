//! Facts about the running kernel.

use std::io::{self, Read};
use std::ops::Range;

use super::sysfs::Sysfs;
use crate::cursor::Cursor;
use crate::perfdata::features::Features;
use crate::perfdata::file_id::BuildId;
use crate::text::printable;

#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    pub name: String,
    /// From the start of its code. Since Linux 6.4 its data lies elsewhere, but counts in its size.
    pub addresses: Range<u64>,
}

pub fn hostname() -> String {
    printable(rustix::system::uname().nodename().to_bytes()).into_owned()
}

pub fn release() -> String {
    printable(rustix::system::uname().release().to_bytes()).into_owned()
}

/// Whether reading user memory from an interrupt can hang this kernel: from 5.19 on, that took a lock
/// that the interrupted code might hold. Linux 6.4 mended it, and the stable 6.1 soon after.
pub fn can_hang_on_user_reads() -> bool {
    // Debian's release has no patch level, but its version does.
    let version = printable(rustix::system::uname().version().to_bytes())
        .split_once("Debian ")
        .map(|(_, version)| version.to_owned());
    is_unmended(&version.unwrap_or_else(release))
}

fn is_unmended(version: &str) -> bool {
    let numbers: Vec<u32> =
        version.split(['.', '-', '+', ' ']).take(3).map_while(|number| number.parse().ok()).collect();
    matches!(numbers[..], [5, 19, ..] | [6, 0 | 2 | 3, ..] | [6, 1, 0..39])
}

pub fn cpu_count() -> usize {
    Sysfs::get().cpus("online").len().max(1)
}

pub fn has_proc() -> bool {
    std::path::Path::new("/proc/self/maps").exists()
}

/// A number from `/proc/sys/kernel`.
pub fn setting(name: &str) -> Option<i64> {
    std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

pub fn boot_id() -> Option<String> {
    procfs::sys::kernel::random::boot_id().ok().map(|id| id.trim().to_owned())
}

pub fn kallsyms() -> io::Result<Vec<u8>> {
    std::fs::read("/proc/kallsyms")
}

/// Whether kallsyms shows this user its addresses, judging by its first text symbol.
pub fn shows_addresses() -> bool {
    let lines = std::fs::File::open("/proc/kallsyms")
        .map(|file| io::BufRead::lines(io::BufReader::new(file.take(1 << 20))));
    let first = lines.into_iter().flatten().map_while(Result::ok).find(|line| line.contains(" T "));
    first.is_some_and(|line| !line.starts_with("00000000"))
}

pub fn build_id() -> Option<BuildId> {
    build_id_in_notes("kernel/notes")
}

pub fn module_build_id(name: &str) -> Option<BuildId> {
    build_id_in_notes(&format!("module/{name}/notes/.note.gnu.build-id"))
}

fn build_id_in_notes(path: &str) -> Option<BuildId> {
    let notes = Sysfs::get().read(path).ok()?;
    let mut notes = Cursor::new(&notes, false).notes();
    BuildId::new(notes.find(|&(kind, name, _)| kind == object::elf::NT_GNU_BUILD_ID && name == b"GNU\0")?.2)
}

/// The loaded modules whose addresses this user may see.
pub fn modules() -> Vec<Module> {
    // procfs's parser leaves out the address.
    let text = std::fs::read_to_string("/proc/modules").unwrap_or_default();
    let module = |line: &str| {
        let [name, size, _users, _dependents, _state, start, ..] = *line.split(' ').collect::<Vec<_>>()
        else {
            return None;
        };
        let start = u64::from_str_radix(start.strip_prefix("0x")?, 16).ok().filter(|&start| start != 0)?;
        Some(Module { name: name.to_owned(), addresses: start..start.checked_add(size.parse().ok()?)? })
    };
    text.lines().filter_map(module).collect()
}

/// What a recording's header says about this machine.
pub fn describe() -> Features {
    let sysfs = Sysfs::get();
    let memory = rustix::system::sysinfo();
    // Only the first CPU's entry is read, since the kernel may wake each CPU to print its own.
    let cpu_info = std::fs::File::open("/proc/cpuinfo")
        .and_then(|file| io::read_to_string(file.take(512)))
        .unwrap_or_default();
    let model = cpu_info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    Features {
        hostname: Some(hostname()),
        os_release: Some(release()),
        arch: Some(std::env::consts::ARCH.to_owned()),
        cpu_description: model.map(|(_, name)| printable(name.as_bytes()).into_owned()),
        cpus: Some([
            sysfs.cpus("present").last().map_or(0, |last| last + 1),
            sysfs.cpus("online").len() as u32,
        ]),
        memory_kib: Some(memory.totalram * u64::from(memory.mem_unit) / 1024),
        ..Features::default()
    }
}

/// The time on the clock that all records carry, in nanoseconds.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    (time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64).wrapping_add_signed(-time_namespace_offset())
}

/// What to add to [`now`], wrapping, for the nanoseconds since 1970. Only a step of that clock, or a sleep, changes it.
pub fn clock_offset() -> u64 {
    let reading = |_| {
        let (before, wall) = (now(), std::time::UNIX_EPOCH.elapsed().unwrap_or_default());
        (now().wrapping_sub(before), (wall.as_nanos() as u64).wrapping_sub(before))
    };
    // We may be preempted between the clocks.
    (0..3).map(reading).min().map_or(0, |(_, offset)| offset)
}

/// The kernel's records are on the machine's clock, whatever time namespace their reader is in.
fn time_namespace_offset() -> i64 {
    static OFFSET: std::sync::OnceLock<i64> = std::sync::OnceLock::new();
    *OFFSET.get_or_init(|| {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
        line.split_whitespace()
            .flat_map(str::parse::<i64>)
            .zip([1_000_000_000, 1])
            .map(|(part, unit)| part * unit)
            .sum()
    })
}

#[test]
fn kernels_that_can_hang_are_known_by_their_versions() {
    assert!(["5.19.0-46-generic", "6.1.25-37.47.amzn2023.x86_64", "6.2.0"].into_iter().all(is_unmended));
    assert!(!["5.15.0-100", "6.1.197-1 (2026-12-01)", "6.4.0", "7.3.0-fc"].into_iter().any(is_unmended));
}
