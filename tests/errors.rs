//! Each mistake gets one clear message and a failing status. Damage costs only what it touches.

use crate::support::{Sandbox, assert_has};

#[test]
fn each_mistake_gets_one_line() {
    needs!("sampling");
    let sandbox = Sandbox::new();
    sandbox.ok("echo 'some text, and no recording' >text; touch empty; mkdir folder; prof record -q -o good true; head -c 60 good >cut");
    for (arguments, message) in [
        ("record no-such-command", "cannot run no-such-command: no such command"),
        ("record ./text", "cannot run ./text: Permission denied"),
        ("record", "nothing to record"),
        ("record -p 4194304", "no process has the pid 4194304"),
        ("record -t 4194304", "no thread has the id 4194304"),
        ("record -e cpu-clok true", "did you mean cpu-clock?"),
        ("record -C 8000 true", "CPU 8000 is offline, or does not exist"),
        ("record -G no/such true", "cgroup"),
        ("record -o no/such/file true", "cannot write to no/such/file"),
        ("record -o folder true", "not a regular file"),
        ("report", "there is no perf.data here"),
        ("report -i absent", "cannot open absent: No such file"),
        ("report -i text", "it is not a recording"),
        ("script -i empty", "it is empty"),
        ("script -i folder", "it is a folder"),
        ("flamegraph -i cut", "header is damaged or cut off"),
        ("flamegraph -o x.png -- true", "end x.png in .svg"),
        ("script -i good -F addr", "have no addr"),
        ("report -i good --freq 10", "need something to record"),
        ("report -i good -k text", "cannot use text as vmlinux"),
        ("report -i good --kallsyms text", "cannot use text as kallsyms"),
        ("report -i good --symfs text", "--symfs needs a folder"),
        ("buildid-cache -a text", "cannot add text"),
        ("test nonsense", "no check matches"),
    ] {
        let output = sandbox.run(&format!("prof {arguments}"));
        // An ordinary user is also told how recording has to be done.
        let lines: Vec<_> = output.stderr.lines().filter(|line| !line.contains("takes root")).collect();
        assert!(output.status > 0 && lines.len() == 1, "{arguments}: {}", output.stderr);
        assert_has(lines[0], message);
    }
}

#[test]
fn a_damaged_recording_gives_what_is_whole() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    let mut random = fastrand::Rng::with_seed(1);
    for level in [0, 1] {
        sandbox.ok(&format!("prof record -z{level} -F 4999 ./chain 600"));
        let whole = sandbox.read("perf.data");
        sandbox.write("perf.data", &whole[..whole.len() / 2]);
        let samples = sandbox.samples("");
        samples.expect("at least 500 samples have the stack: ... spin ... main ... _start");
        assert_has(&samples.warnings, "is cut off at offset");
        for round in 0..60 {
            let mut bytes = whole.clone();
            // The header and the first records decide the most.
            let reach = if round % 2 == 0 { 2000 } else { bytes.len() };
            (0..4).for_each(|_| bytes[random.usize(..reach)] = random.u8(..));
            sandbox.write("perf.data", bytes);
            let view = ["report --header", "script", "flamegraph -o -"][round % 3];
            let status = sandbox.run(&format!("ulimit -v 4000000; prof {view} >/dev/null")).status;
            assert!(status == 0 || status == 1, "round {round} of level {level} gave {status}");
        }
    }
}

#[test]
fn a_damaged_program_costs_only_its_own_names() {
    needs!("sampling", "gcc", "perf");
    let sandbox = Sandbox::with_chain();
    // perf's file has no names of its own, and its stacks are still to be unwound.
    sandbox.ok("perf record -q -N -e cpu-clock -F 300 --call-graph dwarf -- sh -c 'cp chain intact; ./chain 100; ./intact 100'");
    let (whole, mut random) = (sandbox.read("chain"), fastrand::Rng::with_seed(1));
    for round in 0..100 {
        let mut bytes = whole.clone();
        (0..20).for_each(|_| bytes[random.usize(..whole.len())] = random.u8(..));
        (0..2).for_each(|_| bytes[whole.len() - random.usize(1..2400)] = random.u8(..));
        bytes.truncate(if round % 10 == 0 { random.usize(..whole.len()) } else { whole.len() });
        sandbox.write("chain", bytes);
        sandbox.samples("").expect(
            "at least 15 samples of thread intact have the stack: count spin * work descend main ... _start",
        );
    }
}

#[test]
fn a_fifo_in_place_of_a_debug_file_is_not_opened() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox
        .ok("objcopy --only-keep-debug chain chain.debug; objcopy -g --add-gnu-debuglink=chain.debug chain
        rm chain.debug; mkfifo chain.debug chain.dwp; prof record ./chain 100");
    sandbox.samples("").expect("at least 50 samples have the stack: spin ... _start");
}
