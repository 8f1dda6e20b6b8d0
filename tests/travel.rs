//! A recording reads the same after a rebuild, and on another machine.

use crate::support::{Sandbox, assert_has};

const WITH_LINES: &str = "script -F comm,ip,sym,srcline";

#[test]
fn names_are_in_the_recording_itself() {
    needs!("root", "gcc", "unshare");
    let sandbox = Sandbox::with_chain();
    sandbox
        .ok("prof record -N -- sh -c './chain 200; head -c 30M /dev/urandom >/dev/null'; test ! -e ~/.debug");
    let here = sandbox.ok("prof script --no-inline").stdout;
    // No program, no library, no kallsyms and no cache.
    let elsewhere = sandbox.ok("rm -r chain ~/.cache; mkdir empty; unshare -m sh -c 'mount -t tmpfs none /proc; prof script --symfs empty'").stdout;
    assert!(here.contains(" heavy+") && here.contains(" do_syscall_64+"));
    assert_eq!(here, elsewhere);
}

#[test]
fn the_cache_supplies_lines_after_a_rebuild() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    let before = sandbox.ok(&format!("prof --buildid-dir kept record ./chain 200; prof {WITH_LINES}")).stdout;
    assert_has(&before, "count\n  chain.c:14 (inlined)");
    sandbox.ok("sed -i 's/heavy/renamed/; 1i\\\\' chain.c; gcc $CFLAGS -pthread chain.c -o chain");
    assert_eq!(sandbox.ok(&format!("prof --buildid-dir kept {WITH_LINES}")).stdout, before);
    let uncached = sandbox.ok(&format!("prof {WITH_LINES}")).stdout;
    assert!(uncached.contains("heavy") && !uncached.contains("renamed") && !uncached.contains("chain.c"));
}

#[test]
fn the_cache_keeps_the_richer_file_and_survives_cp() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("strip -o stripped chain; prof record ./stripped 50; prof record ./chain 100; cp /bin/true chain; rm stripped");
    assert_has(&sandbox.ok(&format!("prof {WITH_LINES}")).stdout, "chain.c:14");
}

#[test]
fn a_program_that_runs_from_memory_has_its_names() {
    needs!("root", "gcc", "perl");
    let sandbox = Sandbox::new();
    sandbox.ok(r#"gcc $CFLAGS -Wl,--build-id=none $PROGRAMS/chain.c -o chain
        prof record -- perl -e 'my $name = "m"; my $fd = syscall(319, $name, 0); system("cat chain >/proc/$$/fd/$fd"); exec "/proc/self/fd/$fd", 300'"#);
    sandbox
        .samples("--no-inline")
        .expect("at least 250 samples have the stack: spin * work descend main ... _start");
}

#[test]
fn an_archive_carries_lines_to_prof_and_names_to_perf() {
    needs!("sampling", "gcc", "perf", "bzip2");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("objcopy --only-keep-debug chain chain.debug; objcopy -g --add-gnu-debuglink=chain.debug chain; prof record -N ./chain 200");
    let before = sandbox.ok(&format!("prof {WITH_LINES}")).stdout;
    assert_has(&before, "chain.c:14");
    sandbox.ok("prof archive; rm -r chain chain.debug ~/.debug; mkdir ~/.debug; tar xf perf.data.tar.bz2 -C ~/.debug");
    assert_eq!(sandbox.ok(&format!("prof {WITH_LINES}")).stdout, before);
    assert_has(&sandbox.ok("perf script --no-inline").stdout, " heavy+");
}

#[test]
fn build_ids_and_the_cache_are_those_of_perf() {
    needs!("sampling", "gcc", "perf");
    let sandbox = Sandbox::with_chain();
    for recorder in ["prof", "perf"] {
        sandbox.ok(&format!("{recorder} record -e cpu-clock:u ./chain 200"));
        for command in ["buildid-list", "buildid-list -i chain", "buildid-list -k"] {
            let [ours, theirs] =
                ["prof", "perf"].map(|tool| sandbox.ok(&format!("{tool} {command} | sort")).stdout);
            assert!(ours.len() > 40);
            assert_eq!(ours, theirs, "{command} after {recorder}");
        }
    }
    let listed =
        |tool: &str| sandbox.ok(&format!("{tool} buildid-cache -l | grep /chain | sort || true")).stdout;
    sandbox.ok("gcc -O0 -pthread chain.c -o chain; prof buildid-cache -a chain");
    // perf lists only the build that is at that path now.
    assert_eq!([listed("prof").lines().count(), listed("perf").lines().count()], [2, 1]);
    assert_has(&listed("prof"), &listed("perf"));
    sandbox.ok("prof buildid-cache -r chain");
    assert_eq!(listed("prof").lines().count(), 1);
    sandbox.ok("perf buildid-cache -a chain; prof buildid-cache -p chain; test -e chain");
    assert_eq!(listed("perf"), "");
    assert_eq!(sandbox.ok("prof buildid-cache -P -l").stdout, "");
}

#[test]
fn what_stays_unnamed_is_summed_up_once() {
    needs!("sampling", "gcc", "perf");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("cp chain gone; cp chain changed; perf record -q -N -e cpu-clock:u -- sh -c './gone 100; ./changed 100'
        rm gone; gcc -O0 -pthread chain.c -o changed");
    let output = sandbox.ok("prof report");
    assert!(!output.stdout.contains("spin"));
    let line =
        |file: &str| output.stderr.lines().filter(|line| line.contains(file)).collect::<Vec<_>>().join("\n");
    assert!(
        line("/gone (").contains("not found") && line("/changed (").contains("not the build that ran"),
        "{}",
        output.stderr
    );
    assert_eq!(output.stderr.matches("/gone").count(), 1);
}

#[test]
fn a_container_that_is_gone_has_left_its_names_and_lines() {
    needs!("root", "gcc", "unshare");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("mkdir private; prof record -- unshare -mpf sh -c 'mount -t tmpfs none private; mv chain private; private/chain 300; true'");
    sandbox.samples("").expect("at least 95% of samples of thread chain have the stack: \"count (inlined)\" spin ... main ... _start");
}

#[test]
fn a_cache_that_another_user_can_write_is_not_used() {
    needs!("root", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox
        .ok("prof record ./chain 50; ls ~/.cache/prof/unwind-* ~/.debug/.build-id; rm -r ~/.cache ~/.debug");
    assert_eq!(sandbox.ok("chown 65534 ~; prof record ./chain 50; ls -A ~").stdout, "");
}
