//! Under each strain the target is unharmed, kept plus lost is what happened, and the file opens.

use crate::support::samples::Samples;
use crate::support::{Output, Sandbox, assert_has};

/// Runs a script with `./app`, and in `$stores` an event for each of its stores.
struct Stress(Sandbox);

impl Stress {
    fn new() -> Self {
        Self(Sandbox::with_app("gcc $CFLAGS -no-pie -pthread", "stress.c"))
    }

    #[track_caller]
    fn run(&self, script: &str) -> Output {
        let output = self.0.ok(&format!(
            "rm -f ready go finished; stores=mem:0x$(nm app | sed -n 's/ B watched//p')/8:w:u
            await() {{ while [ ! -e $1 ]; do sleep 0.01; done; }}
            {script}"
        ));
        assert!(self.0.path("finished").exists(), "the target did not finish: {}", output.stderr);
        output
    }

    /// Gives the samples that were kept.
    #[track_caller]
    fn expect_account(&self, script: &str, stores: usize) -> Samples {
        let (output, samples) = (self.run(script), self.0.samples("--no-inline"));
        let (kept, lost) = (output.number_before(" samples of "), output.number_before(" lost;"));
        assert_eq!((kept, kept + lost), (samples.all.len() as f64, stores as f64), "{}", output.stderr);
        if lost > 0.0 {
            assert_has(&samples.warnings, &format!("{lost} "));
        }
        samples
    }

    /// Copies of one library, each with a build-id and a function's name of its own.
    fn add_libraries(&self, count: usize) {
        self.0.write("lib.c", "static void in_lib_XXXX(void (*f)(void)) { f(); } void *enter = in_lib_XXXX;");
        self.0.ok(
            "gcc $CFLAGS -g0 -shared -fPIC -Wl,--build-id=0x58585858000102030405060708090a0b lib.c -o lib",
        );
        let original = self.0.read("lib");
        for number in (0..count).map(|number| format!("{number:04}")) {
            let mut copy = original.clone();
            for at in memchr::memmem::find_iter(&original, "XXXX") {
                copy[at..at + 4].copy_from_slice(number.as_bytes());
            }
            self.0.write(&format!("lib{number}.so"), copy);
        }
    }
}

#[test]
fn five_thousand_threads_with_few_descriptors() {
    needs!("root", "gcc");
    let stress = Stress::new();
    for script in [
        "touch go; ulimit -n 256; prof record -e $stores ./app threads 5000",
        "./app threads 5000 & await ready; ulimit -n 256
        prof record -e $stores -p $! -- sh -c 'touch go; while [ ! -e finished ]; do sleep 0.01; done'",
    ] {
        stress
            .expect_account(script, 5001)
            .expect("at least 90% of samples have the stack: touch worker * *");
    }
}

#[test]
fn five_thousand_threads_are_counted_with_few_descriptors() {
    needs!("root", "gcc");
    let output = Stress::new().run(
        "./app threads 5000 & await ready; ulimit -n 256
        prof stat -x, -e $stores,cs -p $! -- sh -c 'touch go; while [ ! -e finished ]; do sleep 0.01; done'",
    );
    assert!(output.stderr.starts_with("5001,"), "{}", output.stderr);
}

#[test]
fn a_thousand_libraries_with_few_descriptors() {
    needs!("root", "gcc");
    let stress = Stress::new();
    stress.add_libraries(1000);
    stress
        .expect_account("ulimit -n 256; prof record -e $stores ./app libraries 1000", 1000)
        .expect("at least 1000 samples have the stack: touch in_lib_* libraries main ... _start")
        .expect("at least 1000 distinct stacks");
    let names = stress.0.ok("ulimit -n 256; prof script -F ip,sym,dso,srcline").stdout;
    let is_own = |line: &&str| {
        line.split_once("in_lib_").is_some_and(|(_, rest)| rest.ends_with(&format!("/lib{}.so)", &rest[..4])))
    };
    assert_eq!(names.lines().filter(is_own).count(), 1000);
}

#[test]
fn twenty_thousand_short_processes() {
    needs!("root", "gcc");
    Stress::new()
        .expect_account("ulimit -n 256; prof record -e $stores ./app processes 20000", 20_000)
        .expect("at least 19000 samples")
        .expect("at least 99% of samples have the stack: touch main ... _start");
}

#[test]
fn little_locked_memory_is_enough() {
    needs!("root", "gcc", "setpriv");
    let stress = Stress::new();
    for user in ["--bounding-set -ipc_lock", "--reuid 65534 --regid 65534 --clear-groups"] {
        let script = format!(
            "cp $PROF own; chmod 777 .; rm -f perf.data*; ulimit -l 0
            setpriv {user} ./own record -N -e $stores ./app stores 2000"
        );
        stress
            .expect_account(&script, 2000)
            .expect("at least 5 samples have the stack: touch main ... _start");
    }
}

#[test]
fn a_recorder_that_is_stopped_counts_what_it_missed() {
    needs!("root", "gcc");
    let stress = Stress::new();
    for flags in ["", "--no-bpf", "--call-graph fp"] {
        let script = format!(
            "prof record -m 256K {flags} -e $stores ./app stores 50000 & await ready
            kill -STOP $!; sleep 2; await finished; kill -CONT $!; wait $!"
        );
        stress.expect_account(&script, 50_000).expect("at most 40000 samples");
    }
}

#[test]
fn a_loss_makes_no_wait_longer_than_it_was() {
    needs!("root", "gcc");
    let stress = Stress::new();
    let output = stress.run(
        "prof record --off-cpu -m 64K -e faults ./app naps 6000 & await ready
        kill -STOP $!; await finished; kill -CONT $!; wait $!",
    );
    assert_has(&output.stderr, "whose ends may be among the lost events");
    let waits =
        stress.0.ok("prof flamegraph --folded -e offcpu-time | sed -n 's/.*;leave_cpu;.* //p'").stdout;
    let (found, took) = (waits.lines().flat_map(str::parse::<u64>).sum::<u64>(), output.stdout.trim());
    assert!(found <= took.parse().unwrap(), "{found} ns, though it took {took} ns");
}

#[test]
fn the_highest_rate_leaves_the_target_its_work() {
    needs!("root", "gcc");
    let stress = Stress::new();
    let output = stress.run("prof record -e cpu-clock -F max ./app stores 20000000");
    let samples = stress.0.samples("--no-inline");
    assert_eq!(output.number_before(" samples of "), samples.all.len() as f64);
    samples.expect("at least 500 samples have the stack: ... main ... _start").expect_whole(90);
}

#[test]
fn a_flood_of_hits_does_not_keep_tables_from_the_kernel() {
    needs!("root", "gcc");
    let stress = Stress::new();
    for _ in 0..3 {
        let output =
            stress.run("rm -rf ~/.cache/prof/unwind*; prof record -x app -e touch ./app stores 100000");
        assert!(output.number_before("% were unwound in the kernel") > 70.0, "{}", output.stderr);
    }
}

#[test]
fn two_profs_and_a_perf_each_see_everything() {
    needs!("root", "gcc", "perf");
    let stress = Stress::new();
    let script = "prof record -e $stores perf record -q -N -e $stores -c 1 -o second.data \
        prof record -q -e $stores -o third.data ./app stores 3000";
    stress.expect_account(script, 3000);
    for file in ["perf.data", "second.data", "third.data"] {
        let names = stress.0.ok(&format!("prof script -G -F ip,sym -i {file} | grep -c ' touch$'")).stdout;
        assert_eq!(names, "3000\n", "{file}");
    }
}

#[test]
fn a_closed_pipe_spares_the_command() {
    needs!("root", "gcc");
    let stress = Stress::new();
    for writer in ["record -e $stores -o -", "trace -x app -e touch -o /dev/stdout"] {
        stress.run(&format!("prof {writer} ./app stores 50000 | head -c 100 >start || true"));
    }
    let viewers = "prof record -q -e $stores ./app stores 20000
        for view in script 'report -D' 'flamegraph --folded'; do prof $view | true; done";
    assert!(!stress.run(viewers).stderr.contains("pipe"));
}

#[test]
fn a_kill_at_any_moment_leaves_a_file_that_opens() {
    needs!("root", "gcc");
    let (stress, mut random) = (Stress::new(), fastrand::Rng::with_seed(1));
    stress.run("prof record -q -e $stores ./app stores 10");
    for round in 0..24 {
        let recorder = ["record -e $stores", "record -x app -e touch", "record --off-cpu"][round % 3];
        // Most of what can go wrong is at the start. A command that was not started yet never is.
        let pause = 0.7 * random.f64().powi(3);
        stress.run(&format!(
            "prof {recorder} sh -c 'touch go; for i in 1 2 3; do ./app stores 9000; sleep 0.1; done; touch done' &
            sleep {pause}; kill -KILL $! || true; wait $! || true; sleep 0.1
            if [ -e go ]; then await done; rm done; else touch finished; fi"
        ));
        stress.0.ok("prof script >/dev/null; prof report --stats");
    }
}
