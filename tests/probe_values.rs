//! Probes show the value that the program has, or say that they cannot: never another one.

use crate::support::{Output, Sandbox, assert_has};

/// With `./app`, built from tests/programs/values.c.
fn with_c(compiler: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!(
        "cp $PROGRAMS/values.c . && {compiler} -g -DOTHER -c values.c -o other.o
         {compiler} -g -c values.c && {compiler} -g values.o other.o -o app"
    ));
    sandbox
}

#[track_caller]
fn trace(sandbox: &Sandbox, probe: &str) -> Output {
    sandbox.ok(&format!("prof trace -x app -e '{probe}' ./app"))
}

/// The first hit has these values, and no others.
#[track_caller]
fn assert_reads(sandbox: &Sandbox, probe: &str, values: &str) {
    let text = trace(sandbox, probe).stderr;
    let first = text.lines().find_map(|line| line.split_once("__probe_ip: ")?.1.split_once(", "));
    assert_eq!(first.map(|(_, rest)| rest), Some(&*format!("{values})")), "{probe}:\n{text}");
}

fn line_with(sandbox: &Sandbox, comment: &str) -> String {
    format!("values.c:{}", sandbox.ok(&format!("grep -n '{comment}' values.c | cut -d: -f1")).stdout.trim())
}

#[track_caller]
fn count(sandbox: &Sandbox, flags: &str) -> u64 {
    let text = sandbox.ok(&format!("prof stat -x, {flags}")).stderr;
    text.lines().find_map(|line| line.split(',').next()?.parse().ok()).expect(&text)
}

#[test]
fn memory_is_read_through_a_parameter_before_the_prologue() {
    needs!("root", "gcc", "clang");
    for compiler in ["gcc -O0", "clang -O0"] {
        let sandbox = with_c(compiler);
        assert_reads(&sandbox, "find text=+0(name):string", "text: \"plum\"");
        assert_reads(&sandbox, "move raw=+4(point):s32 point->y by=+4(%di):s32", "raw: 2, y: 2, by: 2");
    }
}

#[test]
fn filter_sees_the_whole_name_of_a_thread() {
    needs!("root", "gcc");
    let sandbox = with_c("gcc -O0");
    sandbox.ok("cp app fifteen_letters");
    for (filter, hits) in [("== fifteen_letters", 3), ("== fifteen_letterz", 0), ("~ *rs", 3), ("== f", 0)] {
        let flags = format!("--exec fifteen_letters -e find --filter 'comm {filter}' ./fifteen_letters");
        assert_eq!(count(&sandbox, &flags), hits, "{filter}");
    }
}

#[test]
fn tracepoint_filter_takes_text_without_quotation_marks() {
    needs!("root");
    let flags = "-e sched:sched_process_exec --filter 'filename ~ *true && (comm == true)' true";
    assert_eq!(count(&Sandbox::new(), flags), 1);
}

#[test]
fn c_structures_are_read_where_they_are_returned() {
    needs!("root", "gcc", "clang");
    for compiler in ["gcc -O0", "clang -O2"] {
        let sandbox = with_c(compiler);
        assert_reads(&sandbox, "make_big%return r=$retval", "r_a: 5, r_b: 6, r_c: 7");
        assert_reads(&sandbox, "make_or_jump%return r=$retval", "r_a: 5, r_b: 6, r_c: 7");
        assert_reads(&sandbox, "make_packed%return r=$retval", "r_c: 1, r_l: 9");
        assert_reads(&sandbox, "make_point%return r=$retval", "r_x: 1, r_y: 9");
    }
}

#[test]
fn classes_are_read_where_they_are_returned() {
    needs!("root", "g++", "clang++");
    for compiler in ["g++", "clang++"] {
        let sandbox = Sandbox::new();
        sandbox.ok(&format!("{compiler} -std=c++17 -g $PROGRAMS/values.cc -o app"));
        assert_reads(&sandbox, "owner%return r=$retval", "r_a: 5, r_b: 6");
        assert_reads(&sandbox, "holder%return r=$retval", "r_owner_a: 5, r_owner_b: 6");
        assert_reads(&sandbox, "copied%return r=$retval", "r_a: 5");
        assert_reads(&sandbox, "plain%return r=$retval", "r_a: 5, r_b: 6");
    }
}

#[test]
fn large_result_of_an_internal_rust_function_is_read() {
    needs!("root", "rustc");
    let sandbox = Sandbox::new();
    sandbox.write(
        "app.rs",
        r#"use std::hint::black_box;
           #[inline(never)]
           fn name(times: usize) -> String { "ab".repeat(times) }
           fn main() { black_box(name(black_box(2))); }"#,
    );
    sandbox.ok("rustc -O -g app.rs");
    assert_reads(&sandbox, "app::name%return r=$retval", "r: \"abab\"");
}

#[test]
fn static_that_is_optimised_out_is_not_that_of_another_file() {
    needs!("root", "gcc");
    for compiler in ["gcc -O2", "gcc -O2 -flto"] {
        let sandbox = with_c(&format!("{compiler} -fno-inline"));
        assert_reads(&sandbox, "hide level", "level: <optimized out>");
        assert_reads(&sandbox, "other level", "level: 2");
        assert_reads(&sandbox, "find first=decoy[0]", "first: 111");
    }
}

#[test]
fn line_counts_once_without_statement_frontiers() {
    needs!("root", "gcc");
    for compiler in ["gcc -O2", "gcc -O2 -flto", "gcc -O2 -gno-statement-frontiers"] {
        let sandbox = with_c(compiler);
        let line = line_with(&sandbox, "Runs 7 times");
        assert_eq!(count(&sandbox, &format!("--exec app -e {line} ./app")), 7, "{compiler}");
    }
}

#[test]
fn line_counts_in_each_inlined_call_after_link_time_optimisation() {
    needs!("root", "gcc");
    let sandbox = with_c("gcc -O2 -flto");
    assert_eq!(count(&sandbox, &format!("--exec app -e all={} ./app", line_with(&sandbox, "Runs twice"))), 2);
}

#[test]
fn local_hides_a_parameter_only_in_its_block() {
    needs!("root", "gcc");
    let sandbox = with_c("gcc -O0");
    assert_reads(&sandbox, "hide x", "x: 1");
    assert_reads(&sandbox, "hide $params", "x: 1");
    let line = line_with(&sandbox, "Hidden here");
    assert_reads(&sandbox, &format!("{line} $params inner=x"), "x: 1, inner: 77");
}

#[test]
fn whole_call_has_the_time_of_its_entry() {
    needs!("root");
    let text = Sandbox::new().ok("prof trace -e clock_nanosleep --duration 50 sleep 0.1").stderr;
    assert_eq!(text.split_whitespace().next(), Some("0.000"), "{text}");
}

#[test]
fn operators_and_destructors_are_counted_apart() {
    needs!("root", "g++");
    let script =
        "g++ -std=c++17 -g $PROGRAMS/values.cc -o app && prof stat -x, --exec app -e 'Owner::*' ./app";
    let text = Sandbox::new().ok(script).stderr;
    for (hits, name) in [(1, "operator_eq"), (2, "operator_lt"), (2, "destroy_Owner")] {
        assert_has(&text, &format!("{hits},,probe_app:Owner_{name},"));
    }
}

#[test]
fn replaced_program_is_refused_with_the_path_to_the_old_one() {
    needs!("root", "gcc");
    let sandbox = Sandbox::new();
    sandbox.write(
        "app.c",
        "#include <unistd.h>\nvoid tick(void) { usleep(1000); }\nint main(void) { for (;;) tick(); }",
    );
    let script = "gcc app.c -o app; ./app & until [ /proc/$!/exe -ef app ]; do sleep 0.01; done
                  cp app new; mv new app; echo $!";
    let pid = sandbox.ok(script).stdout.trim().to_owned();
    let refused = sandbox.run(&format!("prof stat --exec app -e tick -p {pid} --duration 0.2"));
    assert_ne!(refused.status, 0);
    assert_has(&refused.stderr, &format!("/proc/{pid}/exe"));
    assert!(count(&sandbox, &format!("--exec /proc/{pid}/exe -e tick -p {pid} --duration 0.5")) > 0);
}

#[test]
fn missing_dwo_is_named() {
    needs!("gcc");
    let sandbox = with_c("gcc -O2 -gsplit-dwarf");
    let script = "prof probe -n -x app 'find $params'";
    assert!(!sandbox.ok(script).stderr.contains(".dwo"));
    assert_has(&sandbox.run(&format!("rm values.dwo; {script}")).stderr, "/values.dwo");
}

#[test]
fn folded_functions_are_noted() {
    needs!("root", "gcc");
    let sandbox = with_c("gcc -O2");
    assert_has(&trace(&sandbox, "right").stderr, "left, right were folded");
    assert!(!trace(&sandbox, "find").stderr.contains("folded"));
    let aliased = sandbox.ok("prof probe -n -x $(gcc -print-file-name=libc.so.6) malloc").stderr;
    assert!(!aliased.contains("folded"), "{aliased}");
}

#[test]
fn depth_that_was_asked_for_is_no_problem() {
    needs!("root", "gcc");
    let text = with_c("gcc -O0").ok("prof trace --max-stack 2 -x app -e find ./app").stderr;
    assert_has(&text, "main (");
    assert!(!text.contains("limit of depth"), "{text}");
}
