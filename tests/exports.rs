//! `prof export`, read by the tools that it is for. perf gives the totals to expect.

use serde_json::Value;

use crate::support::web::NPM_PACKAGES;
use crate::support::{Sandbox, assert_has};

const EXPORT_ALL: &str =
    "for file in x.pb.gz x.firefox.json.gz x.speedscope.json x.folded; do prof export -o $file";
const PPROF: &str = "go tool pprof -symbolize=none -nodefraction=0";

impl Sandbox {
    pub const ODD_THREAD: &str = r"a;b 12\x1b[2J\xff";

    pub fn odd_functions() -> [String; 3] {
        let long = format!("big<{}>", ["std::pair<int, long>"; 500].join(", "));
        [r#"</script><img src=x onerror="alert(1)">\x1b[0m"#.into(), "hash<[u8; 32]>".into(), long]
    }

    /// With a recording of `chain`, whose thread and functions have those names.
    pub fn with_odd_names() -> Self {
        let sandbox = Self::with_chain();
        let [heavy, light, work] = Self::odd_functions().map(|name| name.replace(r"\x1b", "\x1b"));
        sandbox.ok(&format!(
            r#"name=$'a;b 12\e[2J\xff'
               objcopy -g --redefine-sym 'heavy={heavy}' --redefine-sym 'light={light}' --redefine-sym 'work={work}' chain "$name"
               prof record -e cpu-clock:u "./$name" 200"#
        ));
        sandbox
    }

    /// The functions of all threads, as the Firefox Profiler's own code reads them.
    fn firefox_functions(&self) -> Vec<Value> {
        let output = self.ok(&format!(
            r#"export PROFILER_CLI_SESSION_DIR=$(mktemp -d -p "$HOME") PATH='{NPM_PACKAGES}/.bin':$PATH
               profiler-cli load x.firefox.json.gz >&2; trap 'profiler-cli stop >&2' EXIT
               threads=$(zcat x.firefox.json.gz | grep -o '"isMainThread"' | wc -l)
               for ((i = 0; i < threads; i++)); do profiler-cli thread functions --thread t-$i --limit 9999 --json; done"#
        ));
        let threads = serde_json::Deserializer::from_str(&output.stdout).into_iter::<Value>();
        threads.flat_map(|thread| thread.unwrap()["functions"].as_array().unwrap().clone()).collect()
    }

    /// The rows of speedscope's table of functions, for the heaviest thread.
    fn speedscope_rows(&self) -> String {
        let steps = ["upload | #file | x.speedscope.json", "click | text=Sandwich", "wait | td", "text | tr"];
        self.drive(&format!("{NPM_PACKAGES}/speedscope/dist/release/index.html"), &steps).concat()
    }
}

/// Exports the event in each format, and checks each total. Gives the folded stacks.
#[track_caller]
fn assert_equal_totals(sandbox: &Sandbox, event: &str, is_time: bool) -> String {
    sandbox.ok(&format!("{EXPORT_ALL} -e {event}; done"));
    let script = sandbox.ok("perf script -G -F period,event").stdout;
    let of_event = script.lines().filter(|line| line.contains(&format!(" {event}")));
    let total: u64 =
        of_event.map(|line| line.split_whitespace().next().unwrap().parse::<u64>().unwrap()).sum();
    assert!(total > 0);

    let folded = String::from_utf8(sandbox.read("x.folded")).unwrap();
    assert_eq!(
        folded.lines().map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).sum::<u64>(),
        total
    );

    let (flag, unit) = if is_time { ("-unit=ns", "ns") } else { ("", "") };
    assert_has(
        &sandbox.ok(&format!("{PPROF} -top {flag} x.pb.gz")).stdout,
        &format!("100% of {total}{unit} total"),
    );

    let own: f64 =
        sandbox.firefox_functions().iter().map(|function| function["selfSamples"].as_f64().unwrap()).sum();
    assert_eq!((own * if is_time { 1e6 } else { 1.0 }).round() as u64, total);

    let speedscope: Value = serde_json::from_slice(&sandbox.read("x.speedscope.json")).unwrap();
    let weights = speedscope["profiles"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|thread| thread["weights"].as_array().unwrap());
    assert_eq!(weights.map(|weight| weight.as_u64().unwrap()).sum::<u64>(), total);
    folded
}

#[test]
fn cpu_time_has_one_total_and_keeps_lines_and_inlined_calls() {
    needs!("sampling", "gcc", "perf", "go", "chromium", NPM_PACKAGES);
    let sandbox = Sandbox::with_chain();
    sandbox.ok("prof record -e cpu-clock:u ./chain 200 2 2");
    assert_has(
        &assert_equal_totals(&sandbox, "cpu-clock", true),
        "main;descend;descend;work;heavy;spin;count ",
    );
    let top = sandbox.ok(&format!("{PPROF} -top -lines x.pb.gz")).stdout;
    assert_has(&top, "File: chain\n");
    assert_has(&top, "chain.c:14 (inline)");
    assert_has(&sandbox.ok(&format!("{PPROF} -tags x.pb.gz")).stdout, "thread: Total");
    assert_has(&sandbox.speedscope_rows(), "heavy");
}

#[test]
fn waits_locks_and_probes_have_one_total() {
    needs!("root", "gcc", "perf", "go", NPM_PACKAGES);
    let sandbox = Sandbox::with_chain();
    // More nanoseconds than 31 bits hold.
    sandbox.ok("prof record --off-cpu sleep 2.2");
    assert_has(&assert_equal_totals(&sandbox, "offcpu-time", true), "do_nanosleep");
    sandbox.ok(
        "gcc $CFLAGS -pthread $PROGRAMS/../cases/stacks/many-stacks/app.c -o locks; prof lock record ./locks",
    );
    assert_has(&assert_equal_totals(&sandbox, "lock-wait", true), "hold_left");
    sandbox.ok("prof record -e syscalls:sys_enter_clock_gettime ./chain 50");
    assert_has(&assert_equal_totals(&sandbox, "syscalls:sys_enter_clock_gettime", false), ";work;");
}

#[test]
fn names_stay_text_in_each_format() {
    needs!("sampling", "gcc", "go", "chromium", NPM_PACKAGES);
    let sandbox = Sandbox::with_odd_names();
    sandbox.ok(&format!("{EXPORT_ALL}; done"));
    let firefox: Vec<_> =
        sandbox.firefox_functions().iter().map(|function| function["name"].clone()).collect();
    let commands =
        [&format!("{PPROF} -raw x.pb.gz"), "cat x.folded", "prof diff perf.data perf.data -s comm,symbol"];
    let ([pprof, folded, diff], speedscope) =
        (commands.map(|command| sandbox.ok(command).stdout), sandbox.speedscope_rows());
    for name in Sandbox::odd_functions() {
        assert!(firefox.contains(&name.as_str().into()), "{name}");
        [&pprof, &speedscope].iter().for_each(|text| assert_has(text, &name));
        assert_has(&folded, &name.replace(';', ":"));
    }
    [&pprof, &diff].iter().for_each(|text| assert_has(text, Sandbox::ODD_THREAD));
    assert!(folded.lines().all(|line| line.starts_with(&Sandbox::ODD_THREAD.replace(';', ":"))));
}
