//! The static file, alone in a chroot with its target.

use crate::support::samples::{FIELDS, Samples};
use crate::support::{Output, Sandbox, assert_has, prof};

fn in_chroot(has_proc: bool) -> Option<(Output, Samples)> {
    let sandbox = Sandbox::with_chain();
    let is_static = !sandbox.ok(&format!("readelf -l '{}'", prof().display())).stdout.contains("INTERP");
    if !is_static && !crate::support::has_all(&["/the static prof that `cargo xtask test` builds"]) {
        return None;
    }
    sandbox.ok("mkdir root; cp $PROF chain root; cp --parents $(ldd chain | grep -o '/[^ ]*') root");
    let mount = if has_proc { "mkdir -p root/proc; mount -t proc proc root/proc" } else { "true" };
    let inside = |arguments: &str| {
        sandbox.ok(&format!("unshare -m sh -ec '{mount}; env -i $(which chroot) root /prof {arguments}'"))
    };
    let record = inside("record -- /chain 500 1000");
    let report = inside("report -g none");
    assert_has(&report.stdout, "[.] descend");
    assert!(report.stderr.lines().count() <= 3, "{}", report.stderr);
    assert_eq!(sandbox.ok("ls root | grep -cE '^(sys|etc|dev|root)$' || true").stdout, "0\n");
    Some((record, Samples::parse(inside(&format!("script -F {FIELDS}")))))
}

fn assert_whole_and_from_the_kernel(record: &Output, samples: &Samples) {
    assert!(record.number_before("% were unwound in the kernel") > 90.0, "{}", record.stderr);
    samples.expect("at least 400 samples have the stack: ... spin heavy|light work descend{1000} main * __libc_start_main _start");
}

#[test]
fn with_only_proc_stacks_are_whole_and_named() {
    needs!("root", "gcc", "unshare");
    let Some((record, samples)) = in_chroot(true) else { return };
    assert_whole_and_from_the_kernel(&record, &samples);
    assert_eq!(record.stderr.lines().count(), 2, "{}", record.stderr);
    assert_eq!(samples.with_kernel_frame("[unknown]"), 0);
}

#[test]
fn without_proc_a_command_still_works() {
    needs!("root", "gcc", "unshare");
    let Some((record, samples)) = in_chroot(false) else { return };
    assert_whole_and_from_the_kernel(&record, &samples);
    assert_eq!(record.stderr.matches("mount /proc").count(), 1, "{}", record.stderr);
}
