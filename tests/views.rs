//! `report`, `script` and `flamegraph`, with perf as the oracle where it shows the same.

use std::collections::BTreeMap;

use crate::support::samples::{FIELDS, Samples};
use crate::support::{Sandbox, assert_has};

/// One static program, whose functions have no aliases among the sampled ones, on two threads.
fn recorded_by(tool: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!(
        "gcc $CFLAGS -O0 -fno-omit-frame-pointer -pthread $PROGRAMS/chain.c -o chain
         ./chain 9000 3 2 & sleep 0.2; {tool} -e cpu-clock:u -F 999 -g -p $! -- sleep 0.5; kill $!"
    ));
    sandbox
}

/// Without comments, blank lines and the widths of columns.
pub fn content(text: &str) -> Vec<String> {
    let lines = text
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    lines.filter(|line| !line.is_empty()).collect()
}

#[track_caller]
pub fn assert_same_as_perf(sandbox: &Sandbox, arguments: &str, in_any_order: bool) {
    let [mut ours, mut theirs] =
        ["prof", "perf"].map(|tool| content(&sandbox.ok(&format!("{tool} {arguments}")).stdout));
    if in_any_order {
        ours.sort();
        theirs.sort();
    }
    assert!(!ours.is_empty(), "{arguments} printed nothing");
    assert_eq!(ours, theirs, "{arguments}");
}

#[test]
fn perf_reads_our_file_with_the_same_stacks() {
    needs!("root", "gcc", "perf");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("prof record -- sh -c './chain 200 900; ./chain 100 2 2'");
    // The tools choose different aliases, so frames are compared by address and file.
    assert_same_as_perf(
        &sandbox,
        "script --no-inline --max-stack 1024 -F comm,pid,tid,cpu,time,period,event,ip,dso",
        false,
    );
    assert_same_as_perf(&sandbox, "report --stdio --no-children -g none -n --sort comm,dso", true);
    let by_perf =
        Samples::parse(sandbox.ok(&format!("perf script --no-inline --max-stack 1024 -F {FIELDS}")));
    by_perf.expect("at least 150 samples have the stack: spin heavy|light work descend{900} main ... _start");
}

#[test]
fn script_has_the_layout_of_perf() {
    needs!("sampling", "gcc", "perf");
    let sandbox = recorded_by("perf record --sample-cpu");
    for flags in [
        "-G",
        "-G -F +pid --ns",
        "-G -F -period,-cpu",
        "-F comm,tid,time",
        "--no-inline --max-stack 4 -S spin",
        "-G -F +srcline -S spin",
    ] {
        let [ours, theirs] = ["prof", "perf"]
            .map(|tool| sandbox.ok(&format!("{tool} script --dsos $PWD/chain {flags}")).stdout);
        assert!(ours.len() > 1000);
        assert_eq!(ours, theirs, "{flags}");
    }
}

#[test]
fn tables_equal_those_of_perf() {
    needs!("sampling", "gcc", "perf");
    let sandbox = recorded_by("perf record --sample-cpu");
    let times = sandbox.ok("prof script -F time").stdout;
    let middle = times.lines().nth(200).unwrap().trim().trim_end_matches(':');
    for flags in [
        "-n --sort comm,dso",
        "--no-children --dsos chain -n --sort sym,cpu",
        "--no-children --sort comm,dso --percent-limit 5",
        "--no-children --comms chain --symbols spin,light",
        &format!("--no-children -n --sort comm --time {middle},"),
        "--no-children -n --sort comm -C 0,1",
    ] {
        assert_same_as_perf(&sandbox, &format!("report --stdio --no-inline -g none {flags}"), true);
    }
}

#[test]
fn call_graphs_equal_those_of_perf() {
    needs!("sampling", "gcc", "perf");
    // Two threads may have as many samples, and ties come in any order. So one gets less of a shared CPU.
    let sandbox = recorded_by("renice -n 2 -p $!; taskset -ap 1 $!; perf record");
    for (function, flags) in [
        // The threshold leaves out `clock_gettime`, for which the two choose different aliases.
        ("work", "-g graph,3"),
        ("descend", "-g graph,3"),
        ("descend", "-g graph,3,callee"),
        ("spin", ""),
        ("spin", "--no-children"),
        ("spin", "--no-children -g fractal,3,callee"),
        ("spin", "--no-children -g folded,3,caller,count"),
        ("spin", "--no-children -g flat,3"),
    ] {
        let [ours, theirs] = ["prof", "perf"].map(|tool| {
            let lines = content(&sandbox.ok(&format!("{tool} report --stdio --no-inline {flags}")).stdout);
            let below =
                lines.into_iter().skip_while(|line| !line.ends_with(&format!("[.] {function}"))).skip(1);
            below.take_while(|line| !line.contains("[.]")).collect::<Vec<_>>()
        });
        assert!(ours.len() >= 2);
        assert_eq!(ours, theirs, "{function} {flags}");
    }
}

#[test]
fn a_dwarf_recording_of_perf_is_unwound() {
    needs!("sampling", "gcc", "perf");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("perf record -q -z -e cpu-clock -F 999 --call-graph dwarf ./chain 300 20");
    sandbox.samples("").expect(
        "at least 95% of samples have the stack: ... spin heavy|light work descend{20} main ... _start",
    );
}

#[test]
fn report_shows_threads_lines_and_its_header() {
    needs!("sampling", "gcc");
    let sandbox = recorded_by("prof record");
    let rows = |flags: &str| {
        content(&sandbox.ok(&format!("prof report -q -g none --no-children -t ';' {flags}")).stdout)
    };
    assert_eq!((rows("--sort pid").len(), rows("--sort tid").len()), (1, 2));
    assert!(
        rows("--sort srcline,sym")[0].ends_with("%;chain.c:14;[.] spin"),
        "{:?}",
        rows("--sort srcline,sym")
    );
    let count = |flags: &str| {
        rows(&format!("-n --sort comm {flags}"))[0].split(';').nth(1).unwrap().parse::<u32>().unwrap()
    };
    assert_eq!(count("--time 50%/1") + count("--time 50%/2"), count(""));
    assert_has(&sandbox.ok("prof report --stats").stdout, &format!("SAMPLE events: {:10}", count("")));
    assert_has(&sandbox.ok("prof report --header").stdout, "# event : name = cpu-clock:u,");
    assert_has(&sandbox.ok("prof report -g none").stdout, "[.] count (inlined)");
}

#[test]
fn folded_stacks_have_the_known_split_and_the_whole_weight() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("prof record -F 4999 ./chain 1000");
    let mut weights = BTreeMap::<&str, f64>::new();
    for line in sandbox.ok("prof flamegraph --folded").stdout.lines() {
        let (stack, weight) = line.rsplit_once(' ').unwrap();
        let part = ["heavy", "light"]
            .into_iter()
            .find(|name| stack.contains(&format!("main;descend;work;{name};spin")));
        *weights.entry(part.unwrap_or("rest")).or_default() += weight.parse::<f64>().unwrap();
    }
    assert!((2.5..3.6).contains(&(weights["heavy"] / weights["light"])), "{weights:?}");
    assert_has(
        &sandbox.ok("prof report").stdout,
        &format!("Event count (approx.): {}\n", weights.values().sum::<f64>()),
    );
}

#[test]
fn each_view_records_on_the_spot() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    let command = "-- sh -c 'echo noise; ./chain 200; exit 3'";
    for view in ["report --freq 2000", "script -e cpu-clock", "flamegraph -F 500 --folded"] {
        let output = sandbox.run(&format!("prof {view} {command}"));
        assert_eq!(output.status, 3);
        assert!(
            output.stdout.contains("heavy")
                && !output.stdout.contains("noise")
                && output.stderr.contains("noise"),
            "{view}"
        );
    }
    sandbox.ok("./chain 9000 & prof flamegraph -p $! --duration 0.3 -o flamegraph.svg");
    assert_has(&String::from_utf8(sandbox.read("flamegraph.svg")).unwrap(), "<title>heavy (");
    assert!(!sandbox.path("perf.data").exists());
}

#[test]
fn names_stay_text() {
    needs!("sampling", "gcc", "xmllint");
    let sandbox = Sandbox::with_chain();
    sandbox.ok(r#"name=$'<a>&;\e[2J\n\xff 1'; objcopy --redefine-sym heavy=$'</script>\e]0;x' chain "$name"; prof record "./$name" 200"#);
    for view in [
        "report --header",
        "script",
        "flamegraph --folded",
        "flamegraph -o -",
        "buildid-list",
        "buildid-cache -l",
    ] {
        let output = sandbox.ok(&format!("prof {view}"));
        assert!(!format!("{}{}", output.stdout, output.stderr).contains(['\x1b', '\u{fffd}']), "{view}");
        assert_has(&output.stdout, r"\x1b[2J\x0a\xff 1");
    }
    sandbox.ok("prof flamegraph --format svg; xmllint --noout flamegraph.svg");
    assert!(
        sandbox
            .ok("prof flamegraph --folded")
            .stdout
            .lines()
            .all(|line| line.starts_with(r"<a>&:\x1b[2J\x0a\xff 1;"))
    );
}

#[test]
fn a_closed_pipe_is_no_failure() {
    needs!("sampling", "gcc");
    let output = Sandbox::with_chain().ok("prof record -q ./chain 300 1000; prof script | head -n 1");
    assert_eq!(output.stderr, "");
}
