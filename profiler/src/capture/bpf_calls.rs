//! The calls of `bpf(2)` that aya lacks.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_info};
use hashbrown::HashMap;

/// The most functions that one BPF program can have.
const MAX_BPF_FUNCTIONS: usize = 256;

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
