//! What tests/programs/portable.c and switches.go must give, on any CPU.

use serde_json::Value;

use super::samples::Samples;

#[track_caller]
pub fn expect_c_stacks(samples: &Samples) {
    samples.expect_whole(99);
    samples.expect_three_to_one("leaf three split main ... _start", "leaf one split main ... _start");
    for (phase, leaf, stack) in [
        ("large_frame", "leaf", "leaf busy realigned large_frame main ... _start"),
        ("sort", "leaf", "leaf busy compare ... qsort* sort main ... _start"),
        (
            "signal_plain",
            "leaf",
            "leaf busy plain_handler * await_signal interrupted signal_plain main ... _start",
        ),
        (
            "signal_informed",
            "leaf",
            "leaf busy informed_handler * await_signal interrupted signal_informed main ... _start",
        ),
        ("read_clock", "*", "... read_clock main ... _start"),
        ("call_kernel", "*", "... call_kernel main ... _start"),
        ("other_thread", "leaf", "leaf busy in_thread * *"),
    ] {
        let chosen = format!("samples of thread {phase} with leaf {leaf}");
        samples.expect(&format!("at least 10 {chosen}"));
        samples.expect(&format!("at least 95% of {chosen} have the stack: {stack}"));
    }
    samples.expect("at least 3 samples of thread read_clock with leaf '* ([vdso])'");
}

/// `json` is what `prof lock --json` says of the program without arguments.
#[track_caller]
pub fn expect_c_lock(json: &str) {
    let lock = &serde_json::from_str::<Value>(json).expect(json)["locks"][0];
    assert_eq!((lock["lock"].as_str(), lock["type"].as_str()), (Some("gate"), Some("mutex")), "{json}");
    assert!(lock["total_ns"].as_f64().unwrap() > 0.1e9, "{json}");
    assert!(lock["waiter_stacks"][0]["stack"].to_string().contains("\"waiter"), "{json}");
    let holder = lock["holder_stacks"][0]["stack"].to_string();
    assert!(holder.contains("\"holder") && holder.contains("\"main"), "{json}");
}

#[track_caller]
pub fn expect_go_stacks(samples: &Samples, has_c_names: bool) {
    const MAIN: &str = "main.repeat main.main runtime.main runtime.goexit*";
    const TO_C: &str = "runtime.asmcgocall* runtime.cgocall main._Cfunc_*";
    const FROM_C: &str = "main.repeat main.calledBack ... runtime.cgocallback* crosscall2 ...";
    let c = |names: &str| {
        if has_c_names {
            names.to_owned()
        } else {
            names.split(' ').map(|_| "*").collect::<Vec<_>>().join(" ")
        }
    };
    let (spin, calls_back) = (c("c_spin c_outer"), c("c_calls_back"));
    let called_back = format!("{FROM_C} {calls_back} {TO_C} main.callBack ... runtime.goexit*");

    samples.expect_whole(99);
    samples.expect_three_to_one(
        &format!("main.spin main.three main.split {MAIN}"),
        &format!("main.spin main.one main.split {MAIN}"),
    );
    for stack in [
        format!("{spin} {TO_C} main.callC {MAIN}"),
        format!("main.spin main.spinLong {called_back}"),
        format!("{spin} {TO_C} main.callC {called_back}"),
        format!("main.spin main.spinLong {FROM_C} {} * *", c("c_thread")),
    ] {
        samples.expect(&format!("at least 10 samples have the stack: {stack}"));
    }
    for (inside, stack) in [
        (
            "runtime.callers.func1",
            format!("... runtime.systemstack* runtime.callers ... main.onSystemStack {MAIN}"),
        ),
        ("runtime.copystack runtime.newstack", "... runtime.morestack* * ... runtime.goexit*".to_owned()),
        (
            "time.now*|runtime.walltime*|runtime.nanotime1*",
            "... runtime.goexit*|runtime.mcall|runtime.mstart*".to_owned(),
        ),
        (
            "runtime.sigtramp*",
            "... runtime.sigtramp* * * ... runtime.goexit*|runtime.mcall|runtime.mstart*".to_owned(),
        ),
    ] {
        let samples = samples.having(&format!("... {inside} ..."));
        samples
            .expect("at least 3 samples")
            .expect(&format!("at least 80% of samples have the stack: {stack}"));
    }
}
