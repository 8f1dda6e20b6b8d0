//! Python scripts and `data convert`, with perf as the oracle.

use serde_json::Value;

use crate::support::{Sandbox, assert_has, tests_folder};
use crate::views::assert_same_as_perf;

fn recorded() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("gcc $CFLAGS -O0 -fno-omit-frame-pointer -pthread $PROGRAMS/chain.c -o chain
         perf record -q -e cpu-clock:u -F 2000 -g --sample-cpu ./chain 100 3");
    sandbox
}

#[test]
fn process_event_gets_the_dictionary_of_perf() {
    needs!("sampling", "gcc", "perf", "python3");
    let sandbox = recorded();
    sandbox.write(
        "show.py",
        "import sys
def trace_begin(): print('begin', sys.argv[1:])
def trace_end(): print('end')
def process_event(event):
    if event.get('symbol') != 'spin': return
    frames = [(frame['ip'], frame['dso'], frame['sym']['name'], frame['sym']['end'] - frame['sym']['start']) for frame in event['callchain'][:4]]
    print(event['ev_name'], event['comm'], event['dso'], event['attr'], event['raw_buf'], sorted(event['sample'].items()), frames)
",
    );
    assert_has(&sandbox.ok("prof script -s show.py").stdout, "'descend'");
    assert_same_as_perf(&sandbox, "script -s show.py one two", false);
    sandbox.write("fails.py", "def process_event(event): 1 / 0\n");
    assert_has(&sandbox.ok("! prof script -s fails.py").stderr, "ZeroDivisionError");
}

#[test]
fn the_scripts_that_come_with_perf_run() {
    needs!("sampling", "gcc", "perf", "python3");
    let sandbox = recorded();
    let stacks = |tool| {
        sandbox.ok(&format!("{tool} script -s /usr/lib/perf-core/scripts/python/stackcollapse.py | grep -o 'main;desc.*spin .*'")).stdout
    };
    assert_eq!(stacks("prof"), stacks("perf"));
}

#[test]
fn a_generated_script_shows_the_fields_of_a_probe() {
    needs!("root", "gcc", "perf", "python3");
    let sandbox = Sandbox::new();
    sandbox
        .write("calls.c", "int step(int n) { return n; }\nint main(void) { return step(41) + step(-41); }\n");
    sandbox.ok("gcc -g calls.c -o calls; prof record -x calls -e 'step n' ./calls; prof script -g python");
    let shown = sandbox.ok("prof script -s perf-script.py").stdout;
    assert_has(&shown, "n=41");
    assert_has(&shown, "n=-41");
    sandbox.write(
        "rest.py",
        "def trace_unhandled(name, context, fields): print(name, fields['n'], fields['common_comm'])\n",
    );
    assert_eq!(
        sandbox.ok("prof script -s rest.py").stdout,
        "probe_calls__step 41 calls\nprobe_calls__step -41 calls\n"
    );
}

#[test]
fn json_has_the_schema_of_perf() {
    needs!("sampling", "gcc", "perf");
    let sandbox = recorded();
    let [ours, theirs] = ["prof", "perf"].map(|tool| {
        sandbox.ok(&format!("{tool} data convert --to-json {tool}.json"));
        let json: Value = serde_json::from_slice(&sandbox.read(&format!("{tool}.json"))).unwrap();
        let samples = json["samples"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|sample| sample["callchain"][0]["symbol"] == "spin");
        let samples = samples.map(|sample| {
            ["/timestamp", "/pid", "/tid", "/cpu", "/comm", "/callchain/0", "/callchain/3"]
                .map(|path| sample.pointer(path).cloned())
        });
        (json["headers"].clone(), samples.collect::<Vec<_>>())
    });
    assert!(ours.1.len() > 20);
    assert_eq!(ours, theirs);
}

#[test]
fn the_queries_of_the_manual_run() {
    needs!("sampling", "gcc", "perf", "python3");
    let sandbox = recorded();
    sandbox.ok("prof data convert --to-sqlite perf.db");
    let query = |sql: &str| {
        sandbox.write("query", sql);
        sandbox.ok(r#"python3 -c 'import sqlite3; [print(*row) for row in sqlite3.connect("perf.db").execute(open("query").read())]'"#).stdout
    };
    assert_eq!(query("SELECT count(*) FROM samples_view"), sandbox.ok("perf script -G | wc -l").stdout);
    let manual = std::fs::read_to_string(tests_folder().join("../docs/scripting.md")).unwrap();
    let queries = manual.split("```sql").nth(1).unwrap().split("```").next().unwrap();
    for sql in queries.split_inclusive(";\n").filter(|sql| !sql.contains("fields")) {
        assert_has(&query(sql), "spin");
    }
}
