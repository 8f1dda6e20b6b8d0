//! Time off the CPU, and the scheduler, against programs whose waits are known.

use crate::support::{Sandbox, assert_has};

const PART: f64 = 0.3e9;

fn with_waits() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("gcc $CFLAGS -pthread $PROGRAMS/waits.c -o waits");
    sandbox
}

/// The nanoseconds in an event's stacks that hold `frames`.
fn time_in(sandbox: &Sandbox, event: &str, frames: &str) -> f64 {
    let folded = sandbox.ok(&format!("prof flamegraph --folded -e {event}")).stdout;
    let chosen = folded.lines().filter(|line| line.contains(frames));
    chosen.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[track_caller]
fn assert_near(found: f64, wanted: f64) {
    assert!((found / wanted - 1.0).abs() < 0.1, "{found}, wanted {wanted}");
}

#[test]
fn blocked_time_has_whole_stacks_and_wakers() {
    needs!("root", "gcc");
    let sandbox = with_waits();
    sandbox.ok("prof record --off-cpu ./waits");
    for frames in [";main;sleeps;", ";_start;__libc_start_main;__libc_start_call_main;main;reads;"] {
        assert_near(time_in(&sandbox, "offcpu-time", frames), PART);
    }
    assert_near(time_in(&sandbox, "offcpu-time", ";pauses;"), 3.0 * PART);
    assert!(time_in(&sandbox, "offcpu-time", ";runs;") < 0.05 * PART);
    assert_near(time_in(&sandbox, "offcpu-waker", ";writes;"), PART);
    assert_near(time_in(&sandbox, "offcpu-waker", ";hrtimer_wakeup"), 2.0 * PART);
}

#[test]
fn perf_reads_blocked_time() {
    needs!("root", "gcc", "perf");
    let script = "prof record --off-cpu ./waits; perf script --no-inline -F event,ip,sym";
    let text = with_waits().ok(script).stdout;
    assert!(text.split("\n\n").any(|sample| sample.contains("offcpu-time") && sample.contains(" reads\n")));
}

#[test]
fn wall_time_adds_up_to_a_threads_life_even_on_a_shared_cpu() {
    needs!("root", "gcc");
    let sandbox = with_waits();
    let output = sandbox
        .ok("taskset -c 0 sh -c 'while :; do :; done' & prof record --wall taskset -c 0 ./waits; kill $!");
    assert_near(time_in(&sandbox, "wall-time", "waits;_start;"), output.number_before(" ns lived"));
    ["runs", "sleeps", "reads"]
        .iter()
        .for_each(|part| assert_near(time_in(&sandbox, "wall-time", &format!(";main;{part}")), PART));
}

#[test]
fn a_wait_that_spans_the_recording_counts() {
    needs!("root", "gcc");
    let sandbox = with_waits();
    sandbox.ok("./waits forever & sleep 0.2; prof record --off-cpu -p $! --duration 500ms");
    [";main;pause", ";pauses;"]
        .iter()
        .for_each(|frames| assert_near(time_in(&sandbox, "offcpu-time", frames), 0.5e9));
}

#[test]
fn a_full_ring_is_counted() {
    needs!("root", "perf");
    let script = "prof record --off-cpu -m 256K -- sh -c 'kill -STOP $PPID; perf bench sched pipe -l 20000; kill -CONT $PPID'";
    let output = Sandbox::new().ok(script);
    assert!(output.number_before(" lost") > 10_000.0, "{}", output.stderr);
}

#[test]
fn each_turn_of_a_ping_pong_has_its_waker() {
    needs!("root");
    let sandbox = Sandbox::new();
    let output = sandbox.ok("prof sched record -- taskset -c 0 prof bench sched pipe -l 1000");
    assert_has(&output.stdout, "usecs/op");
    let turns = sandbox.ok("prof sched timehist -q").stdout;
    let woken_by_other = turns.lines().filter(|line| {
        let words: Vec<_> = line.split_whitespace().collect();
        words[2].starts_with("prof[") && words[6].starts_with("prof[") && words[2] != words[6]
    });
    // One that preempts its waker finds it still running, and need not wake it in turn.
    assert!((990..2020).contains(&woken_by_other.count()), "{}", &turns[..2000]);
}

#[test]
fn threads_that_share_a_cpu_wait_for_it_as_the_kernel_says() {
    needs!("root");
    let sandbox = Sandbox::new();
    sandbox.write("spin.sh", "i=0; while [ $i -lt 300000 ]; do i=$((i + 1)); done; read -r times </proc/$$/schedstat; echo $$ $times");
    let output = sandbox.ok("prof sched record -- taskset -c 0 sh -c 'sh spin.sh & sh spin.sh; wait'");
    let table = sandbox.ok("prof sched latency -p").stdout;
    assert_eq!(output.stdout.lines().count(), 2);
    for line in output.stdout.lines() {
        let [pid, ran, delayed, _] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let row = table.lines().find(|row| row.contains(&format!("sh:{pid} "))).unwrap();
        let cell = |index| -> f64 {
            row.split('|').nth(index).unwrap().split([' ', ':']).find_map(|word| word.parse().ok()).unwrap()
        };
        assert_near(cell(1) * 1e6, ran.parse().unwrap());
        assert_near(cell(2) * cell(3) * 1e6, delayed.parse().unwrap());
    }
}

#[test]
fn the_messaging_load_runs_in_each_form() {
    for flags in ["", "-p", "-t", "-pt"] {
        let output = Sandbox::new().ok(&format!("prof bench sched messaging -g 1 -l 10 {flags}"));
        assert_has(&output.stdout, if flags.contains('t') { "40 threads run" } else { "40 processes run" });
    }
}

#[test]
fn the_last_run_of_a_thread_counts_in_a_pid_namespace() {
    needs!("root", "gcc");
    let turns = with_waits()
        .ok("unshare -pf --mount-proc prof sched record ./waits; prof sched timehist --state -q")
        .stdout;
    let ended = turns.lines().filter(|line| line.contains('/') && line.contains(" X "));
    assert_eq!(ended.count(), 2, "{turns}");
}
