//! `prof lock`, against programs that time their own waits.

use serde_json::Value;

use crate::support::fixture::Fixture;
use crate::support::{Output, Sandbox, assert_has};

const WITHOUT_DEBUG_FILES: &str = "unshare -m sh -c 'mount -t tmpfs none /usr/lib/debug; exec \"$@\"' -";

pub fn with_programs() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("for name in locks faults; do gcc $CFLAGS -pthread $PROGRAMS/$name.c -o $name; done");
    sandbox
}

/// The locks of `prof lock --json`, most waited for first.
pub fn locks(output: &Output) -> Vec<Value> {
    serde_json::from_str::<Value>(&output.stdout).unwrap()["locks"].as_array().unwrap().clone()
}

/// The time in those stacks of a side that have a function whose name holds `function`.
pub fn time_under(lock: &Value, side: &str, function: &str) -> f64 {
    let stacks = lock[format!("{side}_stacks")].as_array().unwrap().iter();
    let chosen = stacks.filter(|entry| entry["stack"].to_string().contains(function));
    chosen.map(|entry| entry["ns"].as_f64().unwrap()).sum()
}

/// Holds the first lock to the program's own figures, and gives it.
#[track_caller]
fn expect_slow_holder(output: &Output, kind: &str, name: &str) -> Value {
    let (all, context) = (locks(output), format!("{kind} {name}\n{}{}", output.stdout, output.stderr));
    let total = all[0]["total_ns"].as_f64().unwrap();
    assert!(all[0]["type"] == kind && all[0]["lock"].as_str().unwrap().contains(name), "{context}");
    assert!((total / output.number_before(" ns waited") - 1.0).abs() < 0.05, "{context}");
    assert!(time_under(&all[0], "waiter", "quick_holder") > 0.9 * total, "{context}");
    let caused = output.number_before(" ns behind the slow holder");
    assert!(time_under(&all[0], "holder", "slow_holder") > 0.9 * caused, "{context}");
    // The idle threads and the joins wait for as long as the program runs.
    assert!(all[1..].iter().all(|lock| lock["total_ns"].as_f64().unwrap() < 0.05 * total), "{context}");
    all[0].clone()
}

#[test]
fn each_kind_of_lock_in_c_has_its_time_and_its_slow_holder() {
    needs!("root", "gcc");
    let sandbox = with_programs();
    for (argument, kind, name) in [
        ("mutex", "mutex", "cache+0x10"),
        ("rwlock", "rwlock", "cache+0x10"),
        ("semaphore", "semaphore", "cache+0x10"),
        ("pi", "pi-mutex", "cache+0x10"),
        ("stdio", "mutex", ""),
        ("waitv", "futex", "cache+0x10"),
        ("requeue", "futex", "elsewhere"),
        ("shared", "mutex", " in [shared]"),
        ("flock", "flock", "/lock-file"),
        ("fcntl", "fcntl", "/lock-file"),
    ] {
        for start in ["", WITHOUT_DEBUG_FILES] {
            expect_slow_holder(
                &sandbox.ok(&format!("{start} prof lock --json -- ./locks {argument}")),
                kind,
                name,
            );
        }
    }
}

#[test]
fn a_mutex_of_cxx_shows_the_functions_outside_the_library() {
    needs!("root", "g++");
    let sandbox = Sandbox::new();
    for level in ["-O0", "-O2"] {
        let script = format!("g++ {level} -g $PROGRAMS/locks.cc -o locks; prof lock --json -- ./locks");
        let lock = expect_slow_holder(&sandbox.ok(&script), "mutex", "cache");
        assert_eq!(
            [&lock["waiters"][0]["function"], &lock["holders"][0]["function"]],
            ["quick_holder", "slow_holder"]
        );
    }
}

#[test]
fn the_locks_of_rust_have_their_time_and_their_slow_holder() {
    needs!("root", "cargo");
    let (sandbox, folder) = (Sandbox::new(), env!("CARGO_TARGET_TMPDIR"));
    let mut build = std::process::Command::new(env!("CARGO"));
    build
        .args(["build", "--locked", "--quiet", "--package", "xtask", "--example", "locks", "--target-dir"])
        .arg(format!("{folder}/.."));
    assert!(build.status().unwrap().success());
    for (argument, kind, name) in [
        ("mutex", "mutex", "locks::MUTEX"),
        ("rwlock", "rwlock", "locks::RWLOCK"),
        ("writers", "rwlock", "locks::RWLOCK"),
        ("parking_lot", "mutex", "locks::PARKING_LOT"),
    ] {
        let output = sandbox.ok(&format!("prof lock --json -- {folder}/../debug/examples/locks {argument}"));
        let lock = expect_slow_holder(&output, kind, name);
        assert_eq!(lock["lock"], name);
        assert_has(&lock["holders"][0]["function"].to_string(), "locks::slow_holder");
    }
}

#[test]
fn a_wait_that_times_out_blames_nobody() {
    needs!("root", "gcc");
    let sandbox = with_programs();
    for start in ["", WITHOUT_DEBUG_FILES] {
        let output = sandbox.ok(&format!("{start} prof lock --json -- ./locks timeout"));
        let (lock, waited) = (&locks(&output)[0], output.number_before(" ns waited"));
        assert_eq!([&lock["type"], &lock["lock"]], ["mutex", "cache+0x10"]);
        assert!(lock["total_ns"].as_f64().unwrap() > 0.95 * waited);
        // The last wait of each thread may end with the release.
        assert!(time_under(lock, "holder", "") < 0.02 * waited, "{lock}");
    }
}

#[test]
fn idle_waits_and_the_users_own_locks_count_when_asked_for() {
    needs!("root", "gcc");
    let sandbox = with_programs();
    assert_eq!(locks(&sandbox.ok("prof lock --json --user-only -- ./locks token")), [] as [Value; 0]);
    expect_slow_holder(
        &sandbox.ok("prof lock --json --wait-in 'take_*' -- ./locks token"),
        "function",
        "take_token",
    );
    let idle = locks(&sandbox.ok("prof lock --json --idle -Y condition -- ./locks mutex"));
    assert!(time_under(&idle[0], "waiter", "idler") > 0.7e9, "{idle:?}");
}

#[test]
fn a_running_process_is_traced_and_its_neighbour_is_not() {
    needs!("root", "gcc");
    let script = "./locks rwlock & ./locks mutex & prof lock --json --user-only -p $!; wait";
    let all = locks(&with_programs().ok(script));
    assert!(all.iter().all(|lock| lock["type"] == "mutex"), "{all:?}");
    assert!(time_under(&all[0], "holder", "slow_holder") > 0.5e9, "{all:?}");
}

#[test]
fn java_monitors_are_locks() {
    needs!("root", "java");
    let all = locks(&Sandbox::new().ok("prof lock --json -Y monitor -- java $PROGRAMS/Monitors.java"));
    // While one of the four sleeps for 0.8 s in all, half of the others on average still want a turn.
    assert!(all[0]["total_ns"].as_f64().unwrap() > 1e9, "{all:?}");
}

#[test]
fn row_locks_of_postgres_come_first_and_have_their_holders() {
    needs!("root", "pg_config");
    let output = Sandbox::new().ok(r#"chmod 777 .; cat >load.sh <<'END'
        set -e; export PATH=$(pg_config --bindir):$PATH PGHOST=$PWD
        initdb -N data; pg_ctl -D data -w -o "-k $PWD -h ''" start; trap 'pg_ctl -D data -m immediate stop' EXIT
        pgbench -qi postgres; pgbench -c 16 -T 3 postgres
END
        prof lock --json --user-only -- sh -c 'setpriv --reuid postgres --regid postgres --clear-groups sh load.sh >&2'"#);
    let all = locks(&output);
    assert_eq!(all[0]["lock"], "ProcSleep");
    let light = all.iter().find(|lock| lock["lock"] == "LWLockAcquire").unwrap();
    for (lock, release) in [(&all[0], "CommitTransactionCommand"), (light, "PostgresMain")] {
        assert!(time_under(lock, "holder", release) > 0.4 * lock["total_ns"].as_f64().unwrap(), "{lock}");
    }
}

pub fn expect_mmap_lock(sandbox: &Sandbox) {
    let all = locks(&sandbox.ok("prof lock --json -- ./faults 500"));
    let (lock, total) = (&all[0], all[0]["total_ns"].as_f64().unwrap());
    assert_eq!([&lock["type"], &lock["lock"]], ["rwsem", "mmap_lock"]);
    assert!(time_under(lock, "waiter", "map_and_touch") > 0.8 * total, "{lock}");
    assert!(time_under(lock, "holder", "map_and_touch") > 0.5 * total, "{lock}");
}

#[test]
fn threads_that_map_and_fault_wait_for_mmap_lock() {
    needs!("root", "gcc");
    expect_mmap_lock(&with_programs());
}

#[test]
fn a_recording_gives_the_live_report_and_both_flame_graphs() {
    needs!("root", "gcc");
    let sandbox = with_programs();
    let live = sandbox.ok("prof lock -v --save perf.data -- ./locks mutex").stdout;
    assert_eq!(sandbox.ok("prof lock -v").stdout, live);
    assert_has(&live, "held by");
    assert_has(&sandbox.ok("prof flamegraph --folded").stdout, ";quick_holder;");
    assert_has(&sandbox.ok("prof flamegraph --folded --event lock-hold").stdout, ";slow_holder;");
    assert_has(&sandbox.ok("prof report --stdio").stdout, "of event 'lock-hold'");
}

#[test]
fn the_forms_of_perf_divide_the_same_waits() {
    needs!("root", "gcc");
    let sandbox = with_programs();
    sandbox.ok("prof lock record -- sh -c './locks mutex & ./faults 300; wait'");
    let rows = |arguments: &str| -> Vec<Vec<String>> {
        let table = sandbox.ok(&format!("prof lock {arguments} -q -x,")).stdout;
        table.lines().map(|line| line.split(',').map(|cell| cell.trim().to_owned()).collect()).collect()
    };
    let count =
        |arguments: &str| rows(arguments).iter().map(|row| row[0].parse::<u64>().unwrap()).sum::<u64>();
    let all = count("");
    for form in ["contention", "contention -t", "contention -l", "contention -o", "contention --lock-cgroup"]
    {
        assert_eq!(count(form), all, "{form}");
    }
    let mutex = count("-L cache+0x10");
    assert!(mutex > 50 && mutex < all);
    assert_eq!(count("contention -S quick_holder,slow_holder -Y mutex -L cache+0x10"), mutex);
    assert_eq!(rows("contention -l -E 1 -k wait_max -F contended")[0][0], mutex.to_string());
    assert_has(&sandbox.ok("prof lock report --output table; cat table").stdout, "mmap_lock");
    assert_has(&sandbox.ok("prof lock info").stdout, "cache+0x10");
}

#[test]
fn a_recording_without_locks_says_how_to_make_one() {
    let sandbox = Sandbox::new();
    sandbox.write("perf.data", &Fixture::new(false).sample(&[0x1000]).bytes);
    assert_has(&sandbox.run("prof lock").stderr, "make a recording with `prof lock record`");
}

#[test]
fn a_file_lock_keeps_its_file_when_the_descriptor_moves_on() {
    needs!("root", "flock");
    let sandbox = Sandbox::new();
    sandbox.write("turns.sh", "for _ in $(seq 20); do flock wanted sleep 0.01 & sleep 0.003; exec 3>wanted; flock 3; exec 3>other; wait; done");
    let all = locks(&sandbox.ok("prof lock --json -Y flock -- sh turns.sh"));
    let inode = format!("inode {}", sandbox.ok("stat -c %i wanted").stdout.trim());
    let name = all[0]["lock"].as_str().unwrap();
    assert!(all.len() == 1 && (name.ends_with("/wanted") || name == inode), "{all:?}");
}
