//! 32-bit x86 processes on a 64-bit kernel.

use crate::support::portable::{expect_c_lock, expect_c_stacks};
use crate::support::{Sandbox, assert_has};

const LIBC: &str = "/usr/lib32/libc.a";

/// gcc-multilib would add a link to the kernel's headers, but cannot be installed beside a cross compiler.
fn built_with(flags: &str) -> Sandbox {
    Sandbox::with_app(
        &format!("gcc $CFLAGS -m32 -idirafter /usr/include/x86_64-linux-gnu -pthread {flags}"),
        "portable.c",
    )
}

#[test]
fn stacks_are_whole_in_the_kernel() {
    needs!("root", "gcc", LIBC);
    for flags in ["", "-static -fno-omit-frame-pointer", "-fno-asynchronous-unwind-tables"] {
        let sandbox = built_with(flags);
        let output = sandbox.ok("prof record -v -e cpu-clock -F 1999 -- ./app 100");
        expect_c_stacks(&sandbox.samples(""));
        assert!(output.number_before("% were unwound in the kernel") > 50.0, "{}", output.stderr);
    }
}

#[test]
fn stacks_are_whole_from_copies() {
    needs!("sampling", "gcc", LIBC);
    let sandbox = built_with("");
    sandbox.ok("prof record --no-bpf -e cpu-clock -F 999 -- ./app 150");
    expect_c_stacks(&sandbox.samples(""));
}

#[test]
fn copies_that_perf_made_are_unwound() {
    needs!("sampling", "gcc", "perf", LIBC);
    let sandbox = built_with("");
    sandbox.ok("perf record -q -o perf.data --call-graph dwarf -e cpu-clock:u -F 999 -- ./app 60");
    sandbox
        .samples("")
        .expect_three_to_one("leaf three split main ... _start", "leaf one split main ... _start");
}

#[test]
fn a_mutex_has_its_waiter_and_its_holder() {
    needs!("root", "gcc", LIBC);
    let sandbox = built_with("");
    expect_c_lock(&sandbox.ok("prof lock --json -- ./app").stdout);
    assert_has(&sandbox.ok("prof lock -- ./app").stdout, "waiter (100%)");
}
