//! `prof stat` and `prof list`.

use crate::probes::family;
use crate::support::{Sandbox, assert_has};

const YIELDS: &str = "syscalls:sys_enter_sched_yield";

#[test]
fn the_default_events_have_perfs_layout_and_the_status_is_the_commands() {
    needs!("sampling");
    let output = Sandbox::new().run("prof stat sh -c 'exit 7'");
    assert_eq!(output.status, 7);
    for part in [
        "Performance counter stats for 'sh -c exit 7':",
        "msec task-clock",
        "page-faults",
        "cycles",
        "seconds time elapsed",
    ] {
        assert_has(&output.stderr, part);
    }
}

#[test]
fn children_are_counted_unless_they_are_left_out() {
    needs!("root", "gcc");
    let sandbox = family();
    // Three processes of two threads, each of which yields ten times.
    assert_eq!(sandbox.counts(&format!("-e '{{{YIELDS},sched:sched_process_fork}}' ./app 1 2 640")), [60, 5]);
    assert_eq!(sandbox.counts(&format!("-i -e {YIELDS} ./app 1 2 640")), [10]);
    assert_eq!(sandbox.counts("--exec app -e 'hit number' --filter 'number < 7' ./app 1 2 640"), [42]);
}

#[test]
fn repeats_give_a_mean_and_its_error() {
    needs!("root", "gcc");
    let row = family().ok(&format!("prof stat -r3 -x';' -e {YIELDS} ./app 0 1 640")).stderr;
    assert!(row.starts_with(&format!("10;;{YIELDS};0.00%;")), "{row}");
}

#[test]
fn intervals_add_up_to_the_whole() {
    needs!("root", "gcc");
    let script = format!(
        "prof stat -j -I20 -o rows -e {YIELDS} sh -c './app 0 1 640; sleep 0.1; ./app 0 1 640'; grep '^{{' rows"
    );
    let rows = family().ok(&script).json_lines();
    assert!(rows.iter().all(|row| row["event"] == YIELDS && row["interval"].is_number()), "{rows:?}");
    let counts = rows.iter().filter_map(|row| row["counter-value"].as_str()?.parse::<f64>().ok());
    assert_eq!(counts.sum::<f64>(), 20.0);
}

#[test]
fn a_running_process_is_counted_from_when_the_command_starts() {
    needs!("root", "gcc");
    let script = "mkfifo input output; exec 3<>input; ./app 1 2 100 wait <input >output & exec 4<output
        prof stat -x, --exec app -e hit -p $! -- sh -c 'exec <output; echo >input; cat'";
    let row = family().ok(script).stderr;
    assert!(row.starts_with("600,,probe_app:hit,"), "{row}");
}

#[test]
fn list_chooses_by_kind_and_glob_and_mounts_nothing() {
    needs!("root");
    let sandbox = Sandbox::new();
    let software = sandbox.ok("prof list sw").stdout;
    assert!(software.contains("task-clock") && !software.contains("sched:"), "{software}");
    let script = "before=$(grep -c tracefs /proc/mounts || true); prof list --raw-dump 'sched:*process_ex*'
        [ $before = $(grep -c tracefs /proc/mounts) ]";
    assert_eq!(sandbox.ok(script).stdout.trim(), "sched:sched_process_exec sched:sched_process_exit");
}
