//! Generated code: perf maps, jitdump files, Node and Java.

use crate::support::samples::{Frame, Samples};
use crate::support::{Sandbox, assert_has};

/// `ended PID` removes the map of a process, and `started` waits for a program's word in `out`.
const SHELL: &str = r#"
    ended() { rm -f /tmp/perf-$1.map; }
    started() { until grep -qs ready out; do sleep 0.02; done; }
    pid_in() { prof script -F pid -i ${1:-perf.data} 2>/dev/null | awk 'NF { pid = $1 } END { print pid }'; }
"#;
const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";
const JAVA_CHAIN: &str = "'int Split.leaf(int)*' 'int Split.heavy(int)*|int Split.light(int)*' 'int Split.outer(int)*' ... \
    JavaCalls::call_helper ... start_thread *clone*";

fn with_jit() -> Sandbox {
    Sandbox::with_app("gcc $CFLAGS", "jit.c")
}

fn with_java() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("javac -J-XX:TieredStopAtLevel=1 -d . $PROGRAMS/Split.java");
    sandbox
}

/// Of the samples in generated code under `caller`, nearly all have that name, and none has another.
#[track_caller]
fn expect_name(samples: &Samples, caller: &str, name: &str) {
    let under =
        samples.all.iter().filter(|sample| sample.user.get(1).is_some_and(|frame| frame.symbol == caller));
    let leaves: Vec<_> =
        under.map(|sample| &sample.user[0]).filter(|leaf| leaf.file.starts_with("[JIT]")).collect();
    let count = |name: &str| leaves.iter().filter(|leaf| leaf.symbol == name).count();
    let (right, unnamed) = (count(name), if name == "[unknown]" { 0 } else { count("[unknown]") });
    assert!(right > 50 && right > 4 * unnamed && right + unnamed == leaves.len(), "{caller}: {leaves:?}");
}

/// A quarter of the samples in `leaf` are under `light`, within five standard deviations.
#[track_caller]
fn expect_split(samples: &Samples) {
    let under = |caller: &str| {
        let is_under = |pair: &[Frame]| pair[0].symbol.contains("leaf") && pair[1].symbol.contains(caller);
        samples.all.iter().filter(|sample| sample.user.windows(2).any(is_under)).count() as f64
    };
    let (light, all) = (under("light"), under("light") + under("heavy"));
    assert!(all > 300.0 && (light - all / 4.0).abs() < 5.0 * (all * 3.0 / 16.0).sqrt(), "{light} of {all}");
}

#[test]
fn a_map_names_each_sample_as_of_its_time_and_its_names_outlive_it() {
    needs!("sampling", "gcc", "perf");
    let sandbox = with_jit();
    sandbox.ok(&format!(
        "{SHELL} prof record -o perf.data -- ./app map=stale end 'map=old one' end watched first map=new end second map=half third
        ended $(pid_in); perf script >/dev/null"
    ));
    let samples = sandbox.samples("");
    samples.expect("never stale").expect("never half");
    samples.expect("at least 99% of samples with leaf 'old one|new' have the stack: * until_read|first|second|third main ... _start");
    expect_name(&samples, "first", "old one");
    expect_name(&samples, "second", "new");
    expect_name(&samples, "third", "new");
}

#[test]
fn a_map_that_is_written_last_still_names_all_samples() {
    needs!("sampling", "gcc");
    let sandbox = with_jit();
    sandbox
        .ok(&format!("{SHELL} prof record -o perf.data -- ./app first second map=late end; ended $(pid_in)"));
    expect_name(&sandbox.samples(""), "first", "late");
}

#[test]
fn a_jitdump_gives_names_by_time_through_moves_and_lines() {
    needs!("sampling", "gcc");
    let sandbox = with_jit();
    sandbox.ok("prof record -o perf.data -- ./app load=a first move second back load=b third; rm jit-*.dump");
    let samples = sandbox.samples("");
    for (caller, name) in [("first", "a"), ("second", "a"), ("third", "b")] {
        expect_name(&samples, caller, name);
    }
    assert_has(&sandbox.ok("prof script -F ip,sym,srcline").stdout, " a\n  script.x:7\n");
    let rows = sandbox.ok("prof report --stdio --no-children -g none -s sym").stdout;
    assert_eq!(rows.lines().filter(|row| row.trim_end().ends_with("[.] a")).count(), 1, "{rows}");
}

#[test]
fn perfs_recordings_need_no_inject_and_keep_their_names_after_it() {
    needs!("root", "gcc", "perf");
    let sandbox = with_jit();
    let record = "perf record -q -e cpu-clock -F 999 --call-graph dwarf";
    sandbox.ok(&format!(
        "{record} -k mono -o timed.data ./app load=a first move second back load=b third
        {record} -o untimed.data ./app load=a first move second back load=b third
        {record} -o map.data ./app map=stale end map=mapped end first"
    ));
    let expect_names = |suffix: &str| {
        let [timed, untimed, map] =
            ["timed", "untimed", "map"].map(|name| sandbox.samples(&format!("-i {name}.{suffix}")));
        for (caller, name) in [("first", "a"), ("second", "a"), ("third", "b")] {
            expect_name(&timed, caller, name);
        }
        expect_name(&untimed, "first", "[unknown]");
        expect_name(&untimed, "second", "a");
        expect_name(&map, "first", "mapped");
        untimed.warnings
    };
    assert_has(&expect_names("data"), "perf record -k mono");
    sandbox.ok(&format!(
        "{SHELL} for name in timed untimed map; do prof inject --jit -i $name.data -o $name.jit; perf script -F ip -G -i $name.jit >/dev/null; done
        rm jit-*.dump; ended $(pid_in map.data)"
    ));
    expect_names("jit");
}

#[test]
fn only_the_processs_own_regular_and_recent_map_counts() {
    needs!("root", "gcc");
    let sandbox = with_jit();
    // In a /tmp of its own, where it is process 1. The lines cover all addresses that it may get.
    let record = |plant: &str| {
        let script = format!(
            "mkdir -p tmp; rm -f tmp/*; cp app lines tmp; cd tmp; {plant}; cd ..
            prof record -o perf.data -- unshare -pfm sh -c 'mount --bind tmp /tmp; exec /tmp/app first'"
        );
        (sandbox.ok(&script).stderr, sandbox.samples(""))
    };
    let everywhere = (0x6000u64..0x8000).map(|high| format!("{:x} ffffffff planted\n", high << 32));
    sandbox.write("lines", everywhere.collect::<String>());
    expect_name(&record("cp lines perf-1.map").1, "first", "planted");
    for (plant, message) in [
        (
            "cp lines perf-1.map; chown 65534 perf-1.map",
            "its owner, user 65534, is neither root nor the process's",
        ),
        ("ln -s lines perf-1.map", "it is a link, or no regular file"),
        ("mkfifo perf-1.map", "it is a link, or no regular file"),
        ("cp lines perf-1.map; touch -d yesterday perf-1.map", ""),
    ] {
        let (messages, samples) = record(plant);
        assert_has(&messages, message);
        expect_name(&samples, "first", "[unknown]");
    }
}

#[test]
fn node_gets_its_flags_and_leaves_nothing_behind() {
    needs!("sampling", "node");
    let sandbox = Sandbox::new();
    let output = sandbox.ok(&format!(
        "{SHELL} prof record -o perf.data -- node --no-turbo-inlining $PROGRAMS/split.js 1; ls -A; test ! -e /tmp/perf-$(pid_in).map"
    ));
    assert_eq!(output.stdout, "ready\nperf.data\n");
    assert_has(&output.stderr, "added --perf-basic-prof --interpreted-frames-native-stack");
    let samples = sandbox.samples("");
    samples.expect(
        "at least 99% of samples with leaf 'JS:leaf *split.js:4:14' have the stack: \
        * 'JS:heavy *|JS:light *' 'JS:outer *' 'JS:main *' ... Builtins_JSEntry|*+0x* ... node::* ... _start",
    );
    expect_split(&samples);
}

#[test]
fn stacks_pass_through_v8s_builtins() {
    needs!("root", "node");
    let program = "while (process.cpuUsage().user < 1e6) JSON.parse(JSON.stringify([3, 1, 2].sort((a, b) => a - b).map(String)))";
    let output = Sandbox::new().ok(&format!("prof record -o perf.data -- node -e '{program}'"));
    assert!(output.number_before("% of") >= 98.0, "{}", output.stderr);
}

#[test]
fn node_without_flags_is_told_which_it_needs_and_its_jitdump_has_lines() {
    needs!("sampling", "node");
    let sandbox = Sandbox::new();
    let record = "prof record --no-runtime-flags -o perf.data -- node";
    let plain = sandbox.ok(&format!("{record} $PROGRAMS/split.js 0.3")).stderr;
    assert_has(&plain, "restart node with --perf-basic-prof --interpreted-frames-native-stack");
    assert!(!plain.contains("added"), "{plain}");
    let dumped = sandbox
        .ok(&format!("{record} --perf-prof --no-turbo-inlining $PROGRAMS/split.js 0.5; rm jit-*.dump"))
        .stderr;
    assert_has(&dumped, "restart node with --interpreted-frames-native-stack");
    assert_has(&sandbox.ok("prof script -F ip,sym,srcline").stdout, "split.js:4:14\n  split.js:6\n");
}

#[test]
fn java_gets_its_flags_and_leaves_nothing_behind() {
    needs!("sampling", "javac");
    let sandbox = with_java();
    let output = sandbox.ok(&format!(
        "{SHELL} prof record -o perf.data -- java -Xbatch -XX:-Inline Split 1.5; ls -A; test ! -e /tmp/perf-$(pid_in).map"
    ));
    assert_eq!(output.stdout, "ready\nSplit.class\nperf.data\n");
    assert_has(&output.stderr, "added -XX:+PreserveFramePointer");
    assert_has(&output.stderr, "not compiled yet show as Interpreter");
    let samples = sandbox.samples("");
    samples.expect(&format!("at least 98% of samples with leaf '*Split.leaf*' have the stack: {JAVA_CHAIN}"));
    expect_split(&samples);
}

#[test]
fn a_running_jvm_is_asked_in_its_namespaces_and_as_its_user() {
    needs!("root", "javac");
    let sandbox = with_java();
    let output = sandbox.ok(&format!(
        "{SHELL} mkdir -m 1777 tmp; cp Split.class tmp
        unshare -pfm --mount-proc --kill-child sh -c 'mount --bind tmp /tmp; cd /tmp
            exec {AS_NOBODY} java -XX:+PreserveFramePointer -Xbatch -XX:-Inline Split 200' >out &
        started
        until prof record --tree -p $! --duration 0.5 -o perf.data && [ $(prof script -F pid -G | grep -c .) -gt 50 ]; do :; done
        prof top --stdio -d 0.3 --tree -p $! >table &
        until grep -qs Split.leaf table; do sleep 0.05; done; kill $!; wait $! || true
        cat out; ls -A tmp"
    ));
    assert_eq!(output.stdout, "ready\n.java_pid1\nSplit.class\nhsperfdata_nobody\n");
    sandbox.samples("").expect(&format!("at least 80% of samples have the stack: {JAVA_CHAIN}"));
}

#[test]
fn a_jvm_that_would_take_sigquit_amiss_gets_none() {
    needs!("sampling", "javac");
    let sandbox = with_java();
    let record = |java: &str, prof: &str| {
        let output = sandbox.ok(&format!(
            "{SHELL} rm -f out; {java} -Xbatch -XX:-Inline Split 200 >out &
            started; prof record {prof} -p $! --duration 0.5 -o perf.data
            if [ -e /tmp/.java_pid$! ]; then echo listens; fi; kill $!; wait $! || true; rm -f /tmp/.java_pid$!; cat out"
        ));
        assert_has(&output.stderr, "restart java with -XX:+PreserveFramePointer");
        output
    };
    let disabled = record("JDK_JAVA_OPTIONS=-XX:+DisableAttachMechanism java -XX:-UsePerfData", "");
    assert_eq!(disabled.stdout, "ready\n");
    assert_has(&disabled.stderr, "restart it without -XX:+DisableAttachMechanism");
    assert_eq!(record("java", "--no-jvm-attach").stdout, "ready\n");
    // This one would die of it, and listens from its start instead.
    assert_eq!(record("java -Xrs -XX:-UsePerfData", "").stdout, "listens\nready\n");
    sandbox.samples("").expect("at least 5 samples with leaf '*Split.leaf*'");
}

#[test]
fn a_jvm_that_is_still_starting_comes_to_no_harm() {
    needs!("sampling", "javac");
    let sandbox = with_java();
    assert_eq!(sandbox.ok("prof record --no-runtime-flags -o perf.data -- java Split 0.3").stdout, "ready\n");
}

#[test]
fn waits_and_probes_have_generated_frames() {
    needs!("root", "java", "node");
    let sandbox = Sandbox::new();
    let locks = sandbox.ok("prof lock --json -Y monitor -- java -Xcomp -XX:TieredStopAtLevel=1 -XX:CompileOnly=Monitors $PROGRAMS/Monitors.java");
    assert_has(&locks.stdout, " Monitors.");
    let nap = "(function nap() { Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 200); process.cwd(); process.umask(0) })()";
    for events in ["--off-cpu", "-e syscalls:sys_enter_umask"] {
        let output = sandbox
            .ok(&format!("prof record {events} -o perf.data -- node -e '{nap}'; prof script -F ip,sym"));
        assert_has(&output.stdout, "JS:nap ");
    }
}
