//! `prof record`: its targets, events, file and account.

use crate::support::{Sandbox, assert_has};

const WHOLE: &str = "have the stack: ... spin heavy|light work descend main ... _start";

#[test]
fn the_account_adds_up() {
    needs!("root", "gcc");
    let sandbox = Sandbox::with_chain();
    let output = sandbox.ok("prof record -- ./chain 500");
    let samples = sandbox.samples("");
    assert_eq!(output.number_before(" samples of c"), samples.all.len() as f64);
    assert!((450..600).contains(&samples.all.len()), "999 Hz for half a second gave {}", samples.all.len());
    assert!(output.number_before("% were unwound in the kernel") > 90.0);
    assert!(output.number_before("% of") > 99.0);
    assert!(output.number_before(" ms of CPU") > 0.0);
    samples.expect(&format!("at least 95% of samples {WHOLE}")).expect("script is silent");
}

#[test]
fn an_ordinary_user_gets_whole_stacks_without_bpf() {
    needs!("root", "gcc", "setpriv");
    let sandbox = Sandbox::with_chain();
    let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    let output =
        sandbox.ok(&format!("cp $PROF own; chmod 777 .; {as_nobody} ./own record -- ./chain 300 200"));
    assert_has(&output.stderr, "BPF takes root");
    assert_has(&output.stderr, ", and 0% were unwound in the kernel");
    sandbox.samples("").expect("at least 250 samples have the stack: ... work descend{200} main ... _start");
    let refused = sandbox.run(&format!("sleep 30 & {as_nobody} ./own record -p $! -- true"));
    assert_has(&refused.stderr, "permission denied");
    assert_has(
        &sandbox.run(&format!("{as_nobody} ./own test bpf")).stdout,
        "root or the capabilities BPF and PERFMON",
    );
}

#[test]
fn the_command_keeps_its_streams_and_gives_its_status() {
    needs!("sampling");
    let sandbox = Sandbox::new();
    let output = sandbox.run("echo in | prof record -q sh -c 'cat; exit 7'");
    assert_eq!((output.status, output.stdout.as_str(), output.stderr.as_str()), (7, "in\n", ""));
    assert_eq!(sandbox.run("prof record -q sh -c 'kill -TERM $$'").status, 128 + 15);
    let state = "grep -E 'SigIgn|SigBlk' /proc/self/status; ulimit -n; ls /proc/self/fd";
    assert_eq!(
        sandbox.ok(&format!("ulimit -Sn 500; prof record -q bash -c \"{state}\"")).stdout,
        sandbox.ok(&format!("ulimit -Sn 500; {state}")).stdout
    );
}

#[test]
fn the_file_is_private_and_an_older_one_is_kept() {
    needs!("sampling");
    let sandbox = Sandbox::new();
    sandbox.ok("umask 0; echo earlier >perf.data; prof record true");
    assert_eq!(sandbox.ok("stat -c %a perf.data; cat perf.data.old").stdout, "600\nearlier\n");
    let before = sandbox.read("perf.data");
    assert_eq!(sandbox.run("prof record no-such-command").status, 127);
    assert_eq!(
        (sandbox.read("perf.data"), sandbox.ok("ls -A").stdout.as_str()),
        (before, "perf.data\nperf.data.old\n")
    );
}

#[test]
fn output_goes_through_a_link_or_to_a_device() {
    needs!("sampling");
    let sandbox = Sandbox::new();
    sandbox.ok("echo earlier >real; ln -s real link; prof record -o link true; test -L link; prof record -o /dev/null true");
    assert!(sandbox.read("real").starts_with(b"PERFILE2") && sandbox.read("real.old") == b"earlier\n");
    assert_has(&sandbox.run("prof flamegraph -i real --folded -o link").stderr, "is the recording itself");
}

#[test]
fn inherited_signal_settings_hold() {
    needs!("sampling");
    let sandbox = Sandbox::new();
    assert_eq!(
        sandbox.run("nohup prof record -- sh -c 'sleep 1; exit 5' & sleep 0.5; kill -HUP $!; wait $!").status,
        5
    );
    assert_eq!(sandbox.run("env --ignore-signal=CHLD prof record -- sh -c 'exit 5'").status, 5);
}

#[test]
fn a_full_disk_leaves_a_readable_file_and_a_living_command() {
    needs!("root", "gcc", "unshare");
    let sandbox = Sandbox::with_chain();
    let script = "mount -t tmpfs -o size=128k none small; prof record -z0 -o small/perf.data -- sh -c './chain 2000; touch finished'; s=$?; cp small/perf.data .; exit $s";
    sandbox.write("full.sh", script);
    let output = sandbox.run("mkdir small; unshare -m sh full.sh");
    assert_eq!(output.status, 1);
    assert_has(&output.stderr, "No space left on device");
    assert!(sandbox.path("finished").exists());
    let samples = sandbox.samples("");
    assert_eq!(output.number_before(" samples of c"), samples.all.len() as f64);
    samples.expect(&format!("at least 300 samples {WHOLE}"));
}

#[test]
fn kill_loses_less_than_a_second_and_leaves_nothing_in_the_kernel() {
    needs!("root", "gcc", "bpftool", "perf");
    let sandbox = Sandbox::with_chain();
    let output = sandbox.ok("prof record -- sh -c './chain 2000; touch done; sleep 100' & recorder=$!
        while [ ! -e done ]; do sleep 0.01; done
        programs=$(sed -n 's/^prog_id:\\s*//p' /proc/$recorder/fdinfo/*)
        kill -KILL $recorder; sleep 1
        for id in $programs; do bpftool prog show id $id 2>/dev/null || echo gone; done");
    assert_eq!(output.stdout, "gone\ngone\n");
    let samples = sandbox.samples("");
    samples.expect(&format!("at least 1000 samples {WHOLE}"));
    assert_has(&samples.warnings, "is unfinished");
    assert_eq!(sandbox.ok("perf script -F tid | wc -l").stdout.trim(), samples.all.len().to_string());
}

#[test]
fn a_thread_is_recorded_without_its_siblings() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox.ok(
        "./chain 9000 1 2 & sleep 0.2; prof record -t $(ls /proc/$!/task | grep -vx $!) --duration 400ms",
    );
    sandbox
        .samples("")
        .expect("at least 100 samples")
        .expect("at least 100% of samples have the stack: ... descend worker * *");
}

#[test]
fn earlier_children_take_tree_and_later_ones_do_not() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    let start =
        "cp chain early; cp chain late; sh -c './early 9000 & sleep 0.6; ./late 200; sleep 9' & sleep 0.1";
    assert_has(&sandbox.ok(&format!("{start}; prof record -p $! -- sleep 1.2")).stderr, "--tree adds them");
    sandbox
        .samples("")
        .expect("at most 0 samples of thread early")
        .expect(&format!("at least 150 samples of thread late {WHOLE}"));
    let sandbox = Sandbox::with_chain();
    sandbox.ok(&format!("{start}; prof record -p $! --tree -- sleep 1"));
    sandbox.samples("").expect(&format!("at least 150 samples of thread early {WHOLE}"));
}

#[test]
fn recording_ends_with_its_target_or_its_time() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("./chain 700 & prof record -p $!");
    sandbox.samples("").expect("at least 200 samples");
    sandbox.ok("prof record --duration 0.3 -- ./chain 600000");
    sandbox.samples("").expect("at least 100 samples").expect("at most 400 samples");
    assert_eq!(
        sandbox.run("timeout --foreground --preserve-status 0.5 prof record -- ./chain 600000").status,
        128 + 15
    );
    sandbox.samples("").expect("at least 100 samples").expect("script is silent");
}

#[test]
fn a_delay_leaves_out_the_start() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("cp chain early; prof record -D 700 -- sh -c './early 200; sleep 1; ./chain 200'");
    sandbox
        .samples("")
        .expect("at most 0 samples of thread early")
        .expect(&format!("at least 150 samples {WHOLE}"));
}

#[test]
fn each_event_keeps_its_own_rate_and_stacks() {
    needs!("root", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("prof record -R -m 64 -z3 -e '{cpu-clock/freq=2000/,task-clock/period=4000000,max-stack=2/}:u' -e 'faults/call-graph=no,period=2,name=f/' -- ./chain 400");
    let text = sandbox.ok("prof script --no-inline -F event,period,ip").stdout;
    let count = |start: &str| {
        text.lines()
            .filter(|line| line.split_whitespace().collect::<Vec<_>>().join(" ").starts_with(start))
            .count()
    };
    assert!((700..900).contains(&count("500000 cpu-clock/freq=2000/:u:")), "{text}");
    assert!((85..115).contains(&count("4000000 task-clock")));
    assert!((10..100).contains(&count("2 f: ")));
    let depths = |event| {
        text.split("\n\n").filter_map(move |block| Some(block.split_once(event)?.1.lines().count() - 1))
    };
    assert!(depths("task-clock").all(|depth| depth <= 2) && depths("cpu-clock").any(|depth| depth == 8));
}

#[test]
fn a_breakpoint_samples_each_hit() {
    needs!("sampling", "gcc", "nm");
    let sandbox = Sandbox::new();
    sandbox.write("app.c", "volatile long watched; void touch(void) { watched = 1; } int main(void) { for (int i = 0; i < 37; i++) touch(); }");
    sandbox.ok("gcc $CFLAGS -no-pie app.c -o app; prof record -e mem:0x$(nm app | sed -n 's/ B watched//p')/8:w:u ./app");
    sandbox
        .samples("")
        .expect("at least 37 samples have the stack: touch main ... _start")
        .expect("at most 37 samples");
    assert_eq!(
        sandbox.ok("prof script -F addr | sort -u").stdout.trim(),
        sandbox.ok("nm app | sed -n 's/^0*\\(.*\\) B watched/\\1/p'").stdout.trim()
    );
}

#[test]
fn other_call_graph_modes_do_as_they_say() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox.ok(
        "gcc $CFLAGS -O0 -fno-omit-frame-pointer chain.c -o framed; prof record --call-graph fp ./framed 200",
    );
    sandbox
        .samples("")
        .expect("at least 150 samples have the stack: ... spin heavy|light work descend main ...");
    sandbox.ok("prof record --call-graph none ./chain 200");
    let lines = sandbox.ok("prof script -F ip,sym").stdout;
    assert!(lines.lines().filter(|line| line.ends_with(" spin")).count() > 150 && !lines.contains("main"));
    // The hardware's own call stack, or else ours.
    sandbox.ok("prof record --call-graph lbr ./chain 200");
    sandbox
        .samples("")
        .expect("at least 150 samples have the stack: ... spin heavy|light work descend main ...");
    assert_has(
        &sandbox.ok("prof record -e cpu-clock --call-graph lbr true").stderr,
        "no LBR call stacks on this machine",
    );
}

#[test]
fn a_stack_past_the_limit_is_cut_and_counted() {
    needs!("root", "gcc");
    let sandbox = Sandbox::with_chain();
    assert_has(&sandbox.ok("prof record ./chain 200 3000").stderr, "at the limit of depth");
    sandbox
        .samples("--no-inline")
        .expect("at least 100% of samples with leaf spin have the stack: spin * work descend{1021}");
    assert_has(&sandbox.ok("prof flamegraph --folded").stdout, "chain;[cut];descend;");
}

#[test]
fn time_in_threads_too_short_to_sample_is_reported() {
    needs!("root", "gcc");
    let sandbox = Sandbox::new();
    sandbox.write("app.c", "#include <pthread.h>
        void *work(void *unused) { for (volatile int i = 0; i < 50000; i++) {} return 0; }
        int main(void) { pthread_t t; for (int i = 0; i < 5000; i++) pthread_create(&t, 0, work, 0), pthread_join(t, 0); }");
    assert!(
        sandbox
            .ok("gcc -pthread app.c -o app; prof record -e cpu-clock ./app")
            .number_before("% of cpu-clock has no samples")
            > 30.0
    );
}

#[test]
fn no_stack_memory_reaches_the_file() {
    needs!("root", "gcc");
    let sandbox = Sandbox::new();
    sandbox.write(
        "app.c",
        "void spin(void) { for (volatile int i = 0; i < 100000000; i++) {} }
int main(void) { volatile char secret[] = \"hunter2hunter2\"; spin(); return secret[0] - 'h'; }",
    );
    sandbox.ok("gcc $CFLAGS app.c -o app; perf record -q --call-graph dwarf -o control.data ./app; grep -q hunter2 control.data");
    for flags in ["", "--no-bpf"] {
        assert_eq!(
            sandbox.run(&format!("prof record -z0 {flags} ./app && grep -c hunter2 perf.data")).stdout,
            "0\n"
        );
    }
}

#[test]
fn the_built_in_workloads_spin_where_they_say() {
    needs!("sampling");
    let sandbox = Sandbox::new();
    let top = |workload: &str| {
        let table = sandbox.ok(&format!("prof record -q -e cpu-clock:u -- prof test -w {workload}; prof report -q -g none --no-children -s sym -t,")).stdout;
        let (share, symbol) = table.lines().next().unwrap().split_once("%,[.] ").unwrap();
        (symbol.to_owned(), share.parse::<f64>().unwrap() > 99.0)
    };
    for (workload, symbol) in [
        ("noploop", "noploop"),
        ("thloop 0.5", "test_loop"),
        ("leafloop 0.5", "leaf"),
        ("sqrtloop 0.5", "sqrtloop"),
    ] {
        assert_eq!(top(workload), (symbol.to_owned(), true));
    }
}

#[test]
fn the_self_test_passes_for_root_and_picks_by_word() {
    needs!("root");
    let sandbox = Sandbox::new();
    assert_eq!(
        sandbox
            .ok("prof test")
            .stdout
            .lines()
            .filter(|line| line.ends_with(": Ok") || line.ends_with(": Skip"))
            .count(),
        12
    );
    assert_eq!(sandbox.ok("prof test -v btf").stdout.lines().count(), 2);
}
