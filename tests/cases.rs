//! Runs the folders under tests/cases.

use crate::support::samples::is_in_guest;
use crate::support::{Sandbox, has_all, tests_folder};

pub fn run_case(group: &str, name: &str, record_flags: &str) {
    let folder = tests_folder().join("cases").join(group).join(name.replace('_', "-"));
    let expectations = std::fs::read_to_string(folder.join("expect")).unwrap();
    let (needs, lines): (Vec<&str>, Vec<&str>) =
        expectations.lines().partition(|line| line.starts_with("needs "));
    if !has_all(
        &needs.iter().map(|line| line.split(' ').nth(1).unwrap()).chain(["sampling"]).collect::<Vec<_>>(),
    ) {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.ok(&format!(
        "cp '{}'/* . && PROF_RECORD_FLAGS='{record_flags}' bash -euo pipefail case.sh",
        folder.display()
    ));
    let samples = sandbox.samples("");
    // Emulation stretches the few instructions, as in `swapcontext`, in which a stack cannot be unwound.
    for line in lines.into_iter().filter(|&line| !(is_in_guest() && line == "script is silent")) {
        let variable = line.split_once("${").and_then(|(_, rest)| rest.split_once('}')).map(|(name, _)| name);
        let value =
            variable.map(|name| (format!("${{{name}}}"), String::from_utf8(sandbox.read(name)).unwrap()));
        samples.expect(&value.map_or(line.to_owned(), |(name, value)| line.replace(&name, value.trim())));
    }
}

macro_rules! cases {
    ($module:ident, $group:literal, $flags:literal, $needs:literal: $($name:ident)*) => {
        mod $module {
            $(#[test]
            fn $name() {
                needs!($needs);
                super::run_case($group, stringify!($name), $flags);
            })*
        }
    };
}

cases!(stacks, "stacks", "", "root":
    already_running alternate_signal_stack assembly big_frames coroutine debug_frame_only deep_100
    deep_1000 dlclose_reuse dynamic_linker exceptions first_samples fork_then_exec generated_code
    linkers long_cxx_names main_thread_exits many_stacks musl_signal no_unwind_tables noreturn_call
    odd_thread_names program_fails realigned_stack recorder_interrupted recorder_killed recorder_stopped
    rust_v0_names short_lived signal_handler static_fixed static_pie thread_creation vfork);

cases!(names, "names", "", "sampling":
    chroot_after_start debuglink_in_namespace dwz go_stripped libc_debug_file minidebuginfo
    overwritten_without_build_id pidns_both pidns_target plt_lazy plt_lld plt_mold plt_now plt_sec
    replaced_binary split_dwarf_dwo split_dwarf_dwp stripped vdso zstd_sections);

// Without BPF. Left out are the cases whose stacks one copy of 64 KiB cannot hold.
cases!(copied_stacks, "stacks", "--no-bpf", "sampling":
    already_running assembly deep_1000 dlclose_reuse dynamic_linker first_samples fork_then_exec noreturn_call
    realigned_stack recorder_stopped short_lived signal_handler vfork);

#[test]
fn each_folder_is_listed() {
    let listed: Vec<&str> = include_str!("cases.rs")
        .split(|character: char| !character.is_alphanumeric() && character != '_')
        .collect();
    for folder in ["stacks", "names"]
        .iter()
        .flat_map(|group| tests_folder().join("cases").join(group).read_dir().unwrap())
    {
        let name = folder.unwrap().file_name().into_string().unwrap();
        assert!(listed.contains(&name.replace('-', "_").as_str()), "{name} is not run");
    }
}
