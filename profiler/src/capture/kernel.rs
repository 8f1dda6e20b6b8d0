//! Facts about the running kernel.

use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_info};
use hashbrown::HashMap;

use super::sysfs::Sysfs;
use crate::perfdata::cursor::Cursor;
use crate::perfdata::features::Features;
use crate::perfdata::record::BuildId;
use crate::text::printable;

/// The most functions that one BPF program can have.
const MAX_BPF_FUNCTIONS: usize = 256;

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
    let mut notes = Cursor::new(&notes, false);
    loop {
        let (name_size, size, kind) = (notes.u32()? as usize, notes.u32()? as usize, notes.u32()?);
        let (name, content) =
            (notes.bytes(name_size.next_multiple_of(4))?, notes.bytes(size.next_multiple_of(4))?);
        if kind == object::elf::NT_GNU_BUILD_ID && name == b"GNU\0" {
            return BuildId::new(&content[..size]);
        }
    }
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

/// The size of each function of the loaded BPF programs, by its address.
pub fn bpf_function_sizes() -> HashMap<u64, u32> {
    let mut all = HashMap::new();
    for program in
        aya::programs::loaded_programs().map_while(Result::ok).filter_map(|program| program.fd().ok())
    {
        let (mut starts, mut sizes) = ([0u64; MAX_BPF_FUNCTIONS], [0u32; MAX_BPF_FUNCTIONS]);
        bpf_program_info(&program, &mut starts, &mut sizes);
        all.extend(starts.into_iter().zip(sizes).take_while(|&(start, _)| start != 0));
    }
    all
}

/// How often the kernel did not run a program, because one was running on that CPU.
pub(super) fn missed_runs(program: impl AsFd) -> u64 {
    bpf_program_info(&program, &mut [], &mut []).recursion_misses
}

/// For the fields that aya does not give. The arrays get the starts and sizes of its functions.
fn bpf_program_info(program: &impl AsFd, starts: &mut [u64], sizes: &mut [u32]) -> bpf_prog_info {
    // SAFETY: both structures are plain numbers, and the kernel is told the size of all that it fills.
    unsafe {
        let (mut info, mut request): (bpf_prog_info, bpf_attr) = std::mem::zeroed();
        (info.nr_jited_ksyms, info.jited_ksyms) = (starts.len() as u32, starts.as_mut_ptr() as u64);
        (info.nr_jited_func_lens, info.jited_func_lens) = (sizes.len() as u32, sizes.as_mut_ptr() as u64);
        request.info.bpf_fd = program.as_fd().as_raw_fd().cast_unsigned();
        (request.info.info_len, request.info.info) = (size_of_val(&info) as u32, (&raw mut info) as u64);
        libc::syscall(
            libc::SYS_bpf,
            bpf_cmd::BPF_OBJ_GET_INFO_BY_FD,
            &raw mut request,
            size_of_val(&request),
        );
        info
    }
}

/// aya opens the perf events that it attaches to, and so cannot attach to ours.
pub(super) fn link_to_event(program: BorrowedFd, event: BorrowedFd, cookie: u64) -> io::Result<OwnedFd> {
    new_link(bpf_cmd::BPF_LINK_CREATE, |request| {
        request.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd().cast_unsigned();
        request.link_create.__bindgen_anon_2.target_fd = event.as_raw_fd().cast_unsigned();
        request.link_create.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
        request.link_create.__bindgen_anon_3.perf_event.bpf_cookie = cookie;
    })
}

pub(super) fn link_to_raw_tracepoint(program: BorrowedFd, name: &str) -> io::Result<OwnedFd> {
    let name = std::ffi::CString::new(name)?;
    new_link(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, |request| {
        (request.raw_tracepoint.name, request.raw_tracepoint.prog_fd) =
            (name.as_ptr() as u64, program.as_raw_fd().cast_unsigned());
    })
}

fn new_link(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: the request is plain numbers, and the kernel returns a descriptor that nobody else owns.
    unsafe {
        let mut request: bpf_attr = std::mem::zeroed();
        fill(&mut request);
        match libc::syscall(libc::SYS_bpf, command, &raw mut request, size_of_val(&request)) {
            ..0 => Err(io::Error::last_os_error()),
            link => Ok(OwnedFd::from_raw_fd(link as i32)),
        }
    }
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
