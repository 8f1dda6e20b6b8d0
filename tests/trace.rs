//! `prof trace`: system calls, tracepoints and probes as they happen.

use serde_json::json;

use crate::probes::{family, probed};
use crate::support::{Sandbox, assert_has};

#[test]
fn a_system_call_has_its_path_flags_and_error() {
    needs!("root");
    let sandbox = Sandbox::new();
    let output = sandbox.run("prof trace -o lines -e openat cat /no/such");
    assert_eq!(output.status, 1, "the command's status is prof's");
    let lines = String::from_utf8(sandbox.read("lines")).unwrap();
    assert_has(&lines, "openat(dfd: CWD, filename: \"/no/such\", flags: RDONLY");
    assert_has(&lines, "= -1 ENOENT (No such file or directory)");

    let failed = sandbox.run("prof trace --json --failure cat /no/such").json_lines();
    assert!(failed.iter().all(|call| call["error"].is_string()), "{failed:?}");
    let call = failed.iter().find(|call| call["args"]["filename"] == "/no/such").unwrap();
    assert_eq!(
        json!([call["comm"], call["syscall"], call["ret"], call["error"]]),
        json!(["cat", "openat", -2, "ENOENT"])
    );
}

#[test]
fn the_summary_counts_each_threads_calls() {
    needs!("root", "gcc");
    let sandbox = family();
    let rows = sandbox.ok("prof trace -s --json -e sched_yield ./app 1 2 640").json_lines();
    assert_eq!(
        rows.iter().map(|row| json!([row["summary"], row["calls"]])).collect::<Vec<_>>(),
        vec![json!(["sched_yield", 10]); 6]
    );
    let table = sandbox.ok("prof trace -s ./app 0 1 640").stderr;
    assert!(
        table.lines().any(|row| row.split_whitespace().take(3).eq(["sched_yield", "10", "0"])),
        "{table}"
    );
}

#[test]
fn events_of_all_kinds_come_in_the_order_that_they_happened() {
    needs!("root", "gcc");
    let script =
        "prof trace --json -e syscalls:sys_enter_write -e sched:sched_process_exit -x app -e mix ./app";
    let events = probed().ok(script).json_lines();
    let names: Vec<_> = events.iter().map(|event| &event["event"]).collect();
    assert_eq!(names, ["probe_app:mix", "syscalls:sys_enter_write", "sched:sched_process_exit"]);
    assert_eq!(json!([events[1]["fields"]["count"], events[2]["fields"]["comm"]]), json!([5, "app"]));
}

#[test]
fn filters_choose_by_number_name_and_text() {
    needs!("root", "gcc");
    let sandbox = probed();
    for (event, filter, count) in [
        ("mix small colour", "small < 0 && colour == BLUE", 3),
        ("mix small", "!(small >= -2) || small == 6", 2),
        ("find_by_name name", "name ~ \"c?*\"", 1),
        ("inspect a->level", "level != 0", 10),
    ] {
        let output =
            sandbox.ok(&format!("prof trace --json -x app -e '{event}' --filter '{filter}' ./app 10"));
        assert_eq!(output.json_lines().len(), count, "{filter}");
    }
}

#[test]
fn max_events_ends_the_trace() {
    needs!("root", "gcc");
    assert_eq!(probed().ok("prof trace --json --max-events 3 -x app -e mix ./app 100").json_lines().len(), 3);
}

#[test]
fn the_targets_texts_cannot_control_the_terminal() {
    needs!("root", "gcc");
    let lines = probed().ok("prof trace -x app -e 'find_by_name name' ./app").stderr;
    assert_has(&lines, r#"name: "cy\x1b[2J")"#);
    assert!(!lines.contains('\x1b'));
}

#[test]
fn an_events_own_stack_setting_holds_from_its_first_hit() {
    needs!("root", "gcc");
    let script = "prof trace --json --max-stack 1 -x app -e mix -e tally/max-stack=99/ ./app";
    let hits = probed().ok(script).json_lines();
    let [short, whole] = [0, 1].map(|hit| hits[hit]["stack"].as_array().unwrap());
    assert_eq!(short.len(), 1, "{short:?}");
    assert_eq!(
        json!([
            whole[0]["function"],
            whole[0]["inlined"],
            whole[1]["function"],
            whole.last().unwrap()["function"]
        ]),
        json!(["tally", true, "main", "_start"])
    );
}

#[test]
fn latency_has_every_call_in_its_histogram() {
    needs!("root", "gcc");
    let latency = family().ok("prof trace --json -x app --latency hit ./app 0 4 100").json_lines().remove(0);
    let bars = latency["histogram"].as_array().unwrap().iter().map(|bar| bar["calls"].as_u64().unwrap());
    assert_eq!((latency["calls"].as_u64(), bars.sum::<u64>()), (Some(400), 400));
}

#[test]
fn a_wrong_event_or_filter_gets_one_line() {
    needs!("root");
    Sandbox::new().expect_refusals(&[
        ("trace -e opnat true", "did you mean openat?"),
        ("trace -e sched:sched_swtch true", "did you mean sched:sched_switch?"),
        ("trace -e openat --filter 'nope == 1' true", "there are dfd, filename"),
        ("trace -e openat --filter 'dfd ==' true", "bad filter"),
        ("trace -p 4194304", "no process has the pid 4194304"),
    ]);
}

#[test]
fn the_only_hit_in_ping_has_its_whole_stack() {
    needs!("root", "ping", "unshare", "/usr/lib/debug/.build-id");
    // With a network of its own, ping has nowhere to send to. It still parses its address.
    let output = Sandbox::new().run(
        "prof probe -x /lib/x86_64-linux-gnu/libc.so.6 inet_pton
         unshare -n prof trace --no-syscalls -e probe_libc:inet_pton/call-graph=dwarf/ ping -6 -c 1 ::1 2>&1",
    );
    let frames: Vec<_> =
        output.stdout.lines().skip_while(|line| !line.contains("probe_libc:inet_pton(")).collect();
    let place = |name: &str| frames.iter().position(|line| line.contains(name)).expect(&output.stdout);
    assert!(["inet_pton (", "(inlined)", "getaddrinfo (/", " _start"].map(place).is_sorted(), "{frames:#?}");
}

#[test]
fn a_tracepoint_that_counts_time_is_one_hit_each() {
    needs!("root", "gcc");
    let text = Sandbox::with_chain().ok("prof trace -e sched:sched_stat_runtime ./chain 100").stderr;
    let times: Vec<f64> = text
        .lines()
        .flat_map(|line| line.split_once("runtime: ")?.1.split([',', ')', ' ']).next()?.parse().ok())
        .collect();
    assert!((9e7..13e7).contains(&times.iter().sum::<f64>()), "{text}");
}
