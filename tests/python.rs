//! CPython's frames, in Debian's build and in conda-forge's.

use std::collections::HashMap;

use crate::locks::{locks, time_under};
use crate::support::samples::{Frame, Sample, Samples};
use crate::support::{Output, Sandbox, assert_has, has_all};

const DEBIAN: &str = "/usr/bin/python3";
const RECORD: &str = "prof record -e cpu-clock -F 999 --";
pub const CHAIN: &str = "spin heavy|light Work.both ... steps ... split.<locals>.<lambda> repeat split '<module app.py>' ... PyEval_EvalCode ... _start";

/// A file among those that `cargo xtask test` installs.
fn installed(path: &str) -> Option<String> {
    let path = format!("{}/{path}", std::env::var("PYTHONS").unwrap_or("/the-folder-in-PYTHONS".to_owned()));
    has_all(&["root", &path]).then_some(path)
}

/// The oldest layout and the newest.
fn two_pythons() -> impl Iterator<Item = String> {
    installed("python-3.14/bin/python").into_iter().flat_map(|newest| [DEBIAN.to_owned(), newest])
}

fn with_app() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("cp $PROGRAMS/app.py .");
    sandbox
}

fn record(sandbox: &Sandbox, python: &str, mode: &str) -> (Output, Samples) {
    (sandbox.ok(&format!("{RECORD} {python} app.py {mode}")), sandbox.samples("--no-inline"))
}

fn has(sample: &Sample, function: &str) -> bool {
    sample.user.iter().any(|frame| frame.symbol == function)
}

fn place_of(sandbox: &Sandbox, mark: &str) -> String {
    let line = sandbox.ok(&format!("grep -n '# {mark}' app.py | cut -d: -f1")).stdout;
    format!("app.py:{}", line.trim())
}

#[test]
fn each_version_has_its_chain_its_lines_and_its_split() {
    needs!("root", "gcc", DEBIAN);
    let sandbox = with_app();
    let mut pythons = vec![DEBIAN.to_owned()];
    for version in ["3.11", "3.12", "3.13", "3.14"] {
        let Some(prefix) = installed(&format!("python-{version}")) else { return };
        pythons.push(format!("{prefix}/bin/python"));
        sandbox.ok(&format!(
            "echo 'int Py_BytesMain(int, char **); int main(int n, char **words) {{ return Py_BytesMain(n, words); }}' |
             gcc -xc - -o shared{version} -L{prefix}/lib -lpython{version} -Wl,-rpath,{prefix}/lib"
        ));
        pythons.push(format!("env PYTHONHOME={prefix} ./shared{version}"));
    }
    for python in pythons {
        let (output, samples) = record(&sandbox, &python, "split 0.6");
        assert!(output.number_before("% of") >= 99.0, "{python}: {}", output.stderr);
        let under = |function| samples.all.iter().filter(|sample| has(sample, function)).count() as f64;
        let (heavy, all) = (under("heavy"), under("heavy") + under("light"));
        assert!(all > 400.0 && (heavy / all - 0.75).abs() < 0.11, "{python}: {heavy} of {all}");
        let inner = |sample: &&Sample| has(sample, "heavy") && has(sample, "spin");
        let lines: Vec<_> = samples.all.iter().filter(inner).flat_map(|sample| &sample.user).collect();
        let at = |function: &str, mark| {
            let place = place_of(&sandbox, mark);
            let own = lines.iter().filter(|frame| frame.symbol == function);
            own.filter(|frame| frame.file.ends_with(&place)).count() as f64
        };
        assert!(at("Work.both", "HEAVY") > 0.95 * heavy && at("spin", "SPIN") > 0.3 * heavy, "{python}");
        samples.expect(&format!("at least 99% of samples with leaf spin have the stack: {CHAIN}"));
    }
}

#[test]
fn every_view_has_the_frames_and_perf_has_the_native_ones() {
    needs!("root", "perf", DEBIAN);
    let sandbox = with_app();
    record(&sandbox, DEBIAN, "split 0.4");
    let place = place_of(&sandbox, "SPIN");
    sandbox.ok("rm app.py; prof inject -B -i perf.data -o copy");
    for (command, expected) in [
        ("prof report --stdio --no-children -g none", "app.py"),
        ("prof report --stdio --no-children -g none -s srcline", &place),
        ("prof export --format folded", "Work.both;heavy;spin"),
        ("prof script -i copy", "Work.both"),
        ("prof script --no-python", "_PyEval_EvalFrameDefault"),
        ("perf script", "_PyEval_EvalFrameDefault"),
    ] {
        assert_has(&sandbox.ok(command).stdout, expected);
    }
    assert_has(&sandbox.run("prof annotate --stdio spin").stderr, "it is Python");
}

#[test]
fn threads_without_the_gil_and_names_in_any_script_are_shown() {
    let sandbox = with_app();
    for python in two_pythons() {
        let (_, samples) = record(&sandbox, &python, "without_gil 0.4");
        samples.expect("at least 250 samples have the stack: '* (*libcrypto*)' ... digest repeat ... Thread.run ... start_thread ...");
        samples.expect(
            "at least 250 samples have the stack: ... spin light repeat ... Thread.run ... start_thread ...",
        );
        let (_, samples) = record(&sandbox, &python, "names 0.3");
        samples.expect("at least 200 samples have the stack: ... spin 𐐀𐐁 名前 größe repeat names ... _start");
    }
}

#[test]
fn code_at_the_address_of_freed_code_has_its_own_name() {
    let sandbox = with_app();
    for python in two_pythons() {
        let (_, samples) = record(&sandbox, &python, "generated 0.5");
        let made = samples.all.iter().flat_map(|sample| {
            let frames = sample.user.iter().filter(|frame| frame.symbol.starts_with("made"));
            frames.map(|frame| (&frame.symbol, &sample.thread))
        });
        let made: Vec<_> = made.collect();
        assert!(
            made.len() > 300 && made.iter().all(|(function, thread)| function == thread),
            "{python}: {made:?}"
        );
    }
}

#[test]
fn short_children_keep_their_names_and_a_later_program_has_none() {
    needs!("gcc");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("cp $PROGRAMS/app.py .");
    for python in two_pythons() {
        let (_, samples) = record(&sandbox, &python, "forks 0.5");
        samples.expect("at least 300 samples have the stack: ... spin heavy repeat forks ... _start");
        samples.expect("at least 100 samples of thread chain have the stack: ... spin ... main ... _start");
        samples.expect("at most 0 samples of thread chain have the stack: ... '* (*.py*)' ...");
    }
}

#[test]
fn a_stack_past_the_limit_keeps_its_inner_frames_and_is_counted() {
    let sandbox = with_app();
    for python in two_pythons() {
        let (output, samples) = record(&sandbox, &python, "deep 0.2");
        samples.expect(
            "at least 100 samples have the stack: ... spin light repeat descend{900} deep ... _start",
        );
        samples.expect("at least 100 samples have the stack: ... spin light repeat descend{1021}");
        assert_has(&output.stderr, "at the limit of depth");
    }
}

#[test]
fn garbage_in_the_state_of_a_thread_costs_only_its_python_frames() {
    needs!("gcc");
    let sandbox = with_app();
    sandbox.ok("gcc $CFLAGS -shared -fPIC $PROGRAMS/spoil.c -o spoil.so");
    for python in two_pythons() {
        let (output, samples) = record(&sandbox, &python, "garbage 0.3");
        samples
            .expect("at least 200 samples have the stack: ... spoil ... _PyEval_EvalFrameDefault ... _start");
        samples.expect("at most 3 samples have the stack: ... spoil ... '* (*.py*)' ...");
        samples.expect("at least 200 samples have the stack: ... spin heavy repeat garbage ... _start");
        assert_has(&output.stderr, "the evaluator in place of some Python frames");
    }
}

#[test]
fn an_unknown_version_has_native_frames_and_one_note() {
    let Some(python) = installed("python-3.10/bin/python") else { return };
    let sandbox = with_app();
    let output = sandbox.ok(&format!("{RECORD} sh -c 'for _ in 1 2; do {python} app.py split 0.2; done'"));
    assert_eq!(
        output.stderr.matches("a Python before 3.11 has only native frames").count(),
        1,
        "{}",
        output.stderr
    );
    let samples = sandbox.samples("--no-inline");
    samples.expect("at least 200 samples have the stack: ... _PyEval_EvalFrameDefault ... _start");
    samples.expect("never '* (*.py*)'");
}

#[test]
fn the_gil_is_named_with_the_function_that_held_it() {
    let sandbox = with_app();
    for python in two_pythons() {
        let output = sandbox.ok(&format!("prof lock --json --user-only -- {python} app.py contend 0.6"));
        // The first thread's join takes longer, and is no contention.
        let gil = locks(&output).swap_remove(0);
        let waited = time_under(&gil, "waiter", "doze");
        // It sleeps for 2 ms, and then waits for 5.
        assert!(gil["lock"] == "GIL" && gil["type"] == "gil" && waited > 0.2e9, "{python}: {gil}");
        assert!(time_under(&gil, "holder", "repeat") > 0.7 * waited, "{python}: {gil}");
        let report = sandbox.ok(&format!("prof lock --user-only -- {python} app.py contend 0.3")).stdout;
        ["GIL", "doze", "spin"].iter().for_each(|word| assert_has(&report, word));
    }
}

#[test]
fn waits_and_probes_have_the_frames_even_of_a_thread_that_slept_before() {
    let sandbox = with_app();
    for python in two_pythons() {
        sandbox.ok(&format!("prof record --off-cpu -- {python} app.py nap 0.2"));
        sandbox
            .samples("--no-inline")
            .expect("at least 1 samples have the stack: *nanosleep* ... nap '<module app.py>' ... _start");
        sandbox.ok(&format!(
            "unshare -pf {python} app.py nap 60 >ready &
             until grep -q ready ready && pid=$(pgrep -P $!) && grep -q '^230 ' /proc/$pid/syscall; do sleep 0.05; done
             prof record --off-cpu -p $pid --duration 0.2; kill -9 $pid; rm ready"
        ));
        sandbox
            .samples("--no-inline")
            .expect("at least 1 samples have the stack: *nanosleep* ... nap '<module app.py>' ...");
        sandbox.ok(&format!(
            "prof probe -f -x /usr/lib/x86_64-linux-gnu/libc.so.6 ask=getppid; prof record -g -e probe_libc:ask -- {python} app.py ask 0; prof probe -d '*'"
        ));
        sandbox
            .samples("--no-inline")
            .expect("at least 7 samples have the stack: *getppid ... ask '<module app.py>' ... _start");
        assert_has(&sandbox.ok("prof script -F event,trace").stdout, "probe_libc:ask");
    }
}

/// Both sample one run of a real program: the standard library's tokenizer and unparser, on its own files.
#[test]
fn shares_and_lines_agree_with_py_spy() {
    let (Some(python), Some(spy)) = (installed("python-3.11/bin/python"), installed("py-spy/bin/py-spy"))
    else {
        return;
    };
    let sandbox = with_app();
    sandbox.ok(&format!(
        "{RECORD} {spy} record -r 300 -f raw -o spied -- {python} app.py library 3 || test -s spied"
    ));
    let shares = |stacks: Vec<(Vec<String>, f64)>| {
        let stacks: Vec<_> = stacks
            .into_iter()
            .filter(|(frames, _)| frames.iter().any(|frame| frame.starts_with("library ")))
            .collect();
        let (all, mut shares) =
            (stacks.iter().map(|(_, count)| count).sum::<f64>(), HashMap::<String, f64>::new());
        for (frames, count) in stacks {
            std::collections::BTreeSet::from_iter(frames)
                .into_iter()
                .for_each(|frame| *shares.entry(frame).or_default() += count / all);
        }
        (shares, all)
    };
    let spied = String::from_utf8(sandbox.read("spied")).unwrap();
    let spied = spied.lines().filter_map(|line| line.rsplit_once(' '));
    let (theirs, samples) = shares(
        spied
            .map(|(stack, count)| (stack.split(';').map(str::to_owned).collect(), count.parse().unwrap()))
            .collect(),
    );
    let as_spied = |sample: Sample| {
        let frames = sample.user.iter().filter(|frame| frame.file.contains(".py:"));
        let show = |frame: &Frame| format!("{} ({})", frame.symbol, frame.file.rsplit('/').next().unwrap());
        (frames.map(show).collect(), 1.0)
    };
    let (ours, _) = shares(sandbox.samples("--no-inline").all.into_iter().map(as_spied).collect());
    let large: Vec<_> =
        theirs.iter().filter(|(frame, share)| **share > 0.15 && !frame.starts_with("<module>")).collect();
    assert!(samples > 200.0 && large.len() >= 8, "{samples} samples: {large:?}");
    for (frame, share) in large {
        let own = ours.get(frame).copied().unwrap_or(0.0);
        assert!(
            own > 0.0 && (own - share).abs() < 3.0 / samples.sqrt(),
            "{frame}: {own}, and {share} of {samples} in py-spy"
        );
    }
}
