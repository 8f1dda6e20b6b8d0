//! Probes find their sites, read the right values, count exactly, and leave their target as it was.

use serde_json::{Value, json};

use crate::support::{Sandbox, assert_has};

const C_BUILDS: [&str; 4] = ["gcc -g -O0", "gcc -g -O2", "clang-22 -g -O0", "clang-22 -g -O2"];

pub fn probed() -> Sandbox {
    Sandbox::with_app("gcc -g -O2", "probed.c")
}

pub fn family() -> Sandbox {
    Sandbox::with_app("gcc -g -O2 -pthread -no-pie", "family.c")
}

/// The values of each hit in a run of `./app`, in order, and what the program printed.
#[track_caller]
fn hits(sandbox: &Sandbox, events: &str) -> (Value, String) {
    let output = sandbox.ok(&format!("prof trace --json -x ./app {events} -- ./app"));
    let values = |mut hit: Value| {
        hit["fields"].as_object_mut().unwrap().remove("__probe_ip");
        hit["fields"].take()
    };
    (output.json_lines().into_iter().map(values).collect(), output.stderr)
}

#[test]
fn c_values_are_right_with_each_compiler() {
    needs!("root", "gcc", "clang-22");
    let fault = json!({"missing": "fault"});
    let expected = json!([
        {"small": -3, "byte": 201, "big": 1i64 << 41, "colour": "BLUE", "yes": "true", "pair_left": 1, "pair_right": 9, "last": -1},
        {"sum": (1i64 << 41) + 198},
        {"c": 3, "flag": 5, "level": -7, "tag": "first", "counter": 41},
        {"c": fault, "flag": fault, "level": fault, "tag": fault, "counter": 41},
        {"amount": 0},
        {"amount": 12},
        {"result": 57},
    ]);
    let events = "-e 'mix $params' -e 'mix:3 sum' -e 'inspect a->b.c[2] a->flag a->level a->tag counter' \
        -e 'tally amount' -e 'to_library%return result=$retval'";
    for build in C_BUILDS {
        assert_eq!(hits(&Sandbox::with_app(build, "probed.c"), events).0, expected, "{build}");
    }
}

#[test]
fn values_equal_those_of_gdb() {
    needs!("root", "gcc", "clang-22", "gdb");
    for build in C_BUILDS {
        let sandbox = Sandbox::with_app(build, "probed.c");
        let names = ["small", "big", "colour", "yes", "pair.right", "last"];
        let prints = names.map(|name| format!("-ex 'print {name}'")).join(" ");
        let session = sandbox.ok(&format!("gdb -nx -batch -ex 'break mix' -ex run {prints} ./app")).stdout;
        let by_gdb: Vec<_> =
            session.lines().filter_map(|line| Some(line.strip_prefix('$')?.split_once(" = ")?.1)).collect();
        let (hits, _) = hits(&sandbox, &format!("-e 'mix {}'", names.join(" ")));
        let by_prof =
            names.map(|name| hits[0][name.trim_start_matches("pair.")].to_string().replace('"', ""));
        assert_eq!(by_gdb, by_prof, "{build}");
    }
}

#[test]
fn cxx_overloads_and_strings_are_read_and_exceptions_pass() {
    needs!("root", "g++");
    let name = "a name that is long enough for the heap";
    let expected = json!([
        {"id": 1}, {"name": name, "state": "closed"}, {"value": 1}, {"value": 2}, {"price": 3, "total": 4},
        {"result": 0}, {"result": 20},
    ]);
    let events = "-e 'shop::handle $params' -e 'shop::twice value' -e 'Cart::add price total' \
        -e 'shop::check%return result=$retval'";
    for build in ["g++ -g -O0", "g++ -g -O2"] {
        let (hits, printed) = hits(&Sandbox::with_app(build, "probed.cc"), events);
        assert_eq!(hits, expected, "{build}");
        assert_has(&printed, "caught 2");
    }
}

#[test]
fn rust_strings_and_generics_are_read_and_panics_pass() {
    needs!("root", "rustc");
    let expected = json!([
        {"name": "two\0words", "owner": "owner", "state": "Closed", "id": 7}, {"value": 3}, {"value": -4}, {}, {},
    ]);
    let events = "-e 'shop::handle $params' -e 'shop::twice value' -e shop::check%return";
    for build in ["rustc --edition 2021 -g", "rustc --edition 2021 -g -O"] {
        let (hits, printed) = hits(&Sandbox::with_app(build, "probed.rs"), events);
        assert_eq!(hits, expected, "{build}");
        assert_has(&printed, "caught 1");
    }
}

#[test]
fn go_values_are_read_and_stacks_move_under_a_return_probe() {
    needs!("root", "go");
    let sandbox = Sandbox::with_app("go build", "probed.go");
    let (hits, printed) = hits(&sandbox, "-e 'main.descend depth name' --filter 'depth == 99'");
    assert_eq!(hits, json!(vec![json!({"depth": 99, "name": "gopher"}); 8]));
    assert_has(&printed, "done");
    assert_eq!(sandbox.counts("--exec ./app -e main.descend,main.descend%return ./app"), [800, 800]);
}

#[test]
fn counts_are_exact_across_fork_exec_and_threads() {
    needs!("root", "gcc");
    let sandbox = family();
    // Five processes of eight threads each.
    let (command, calls) = ("./app 2 8 100", 5 * 8 * 100);
    assert_eq!(sandbox.counts(&format!("--exec ./app -e hit,hit%return {command}")), [calls, calls]);
    let traced = sandbox.ok(&format!("prof trace --json -x ./app -e 'hit number' {command}")).json_lines();
    assert_eq!(traced.len() as u64, calls);
    assert_eq!(traced.iter().filter(|hit| hit["fields"]["number"] == 99).count(), 5 * 8);
}

#[test]
fn inlined_cloned_and_looping_functions_count_each_call_once() {
    needs!("root", "gcc");
    let events = "tally,scaled,count_down,forward%return,by_pointer%return,probed.c:$(grep -n 'return &items' probed.c | cut -d: -f1)";
    for build in &C_BUILDS[..2] {
        let counts =
            Sandbox::with_app(build, "probed.c").counts(&format!("--exec ./app -e {events} ./app 10"));
        assert_eq!(counts, [20, 20, 10, 10, 10, 11], "{build}");
    }
}

#[test]
fn an_ifunc_means_its_implementations() {
    const LIBC: &str = "/lib/x86_64-linux-gnu/libc.so.6";
    needs!("root", "gcc", LIBC);
    let sandbox = probed();
    // A copy, so that other processes' memcmp is left alone.
    sandbox.ok(&format!("cp {LIBC} . && gcc -O2 probed.c -o app -Wl,-rpath,$PWD"));
    let [few, many] =
        [1, 101].map(|rounds| sandbox.counts(&format!("--exec ./libc.so.6 -e memcmp ./app {rounds}")));
    assert_eq!(many.iter().sum::<u64>() - few.iter().sum::<u64>(), 100);
}

#[test]
fn a_static_probe_has_its_semaphore_raised_and_its_text_whole() {
    needs!("root", "gcc", "/usr/include/x86_64-linux-gnu/sys/sdt.h");
    let sandbox = Sandbox::with_app("gcc -O2", "static_probes.c");
    assert_has(&sandbox.ok("prof list -x app sdt").stdout, "sdt_shop:query__start");
    let (hits, _) = hits(&sandbox, "-e 'sdt_shop:query__start text=arg1:string arg2 arg3 arg4'");
    assert_eq!(hits, json!([{"text": "q".repeat(5999), "arg2": 1, "arg3": -3, "arg4": 77}]));
    assert_eq!(sandbox.counts("-e sdt_shop:query__start ./app"), [1]);
    assert_eq!(sandbox.run("./app").status, 1, "the semaphore is still raised");
}

#[test]
fn functions_lines_and_variables_are_listed() {
    needs!("gcc");
    let sandbox = probed();
    assert_eq!(sandbox.ok("prof probe -x app -F '*by_*'").stdout, "by_pointer\nfind_by_name\n");
    assert_has(&sandbox.ok("prof probe -x app -L find_by_name").stdout, " 3          sink = i;\n");
    let variables = sandbox.ok("prof probe -x app -V mix:3").stdout;
    assert_has(&variables, "struct pair\tpair\n");
    assert_has(&variables, "long int\tsum\n");
}

#[test]
fn a_saved_probe_is_listed_used_and_deleted() {
    needs!("root", "gcc");
    let sandbox = probed();
    sandbox.ok("prof probe -x app 'found=tally amount'");
    assert_has(&sandbox.ok("prof probe -l").stdout, "probe_app:found_1 ");
    assert_has(&sandbox.ok("prof list 'probe_app:fou*'").stdout, "probe_app:found_1 ");
    sandbox.expect_refusals(&[("probe -x app found=mix", "probe_app:found is defined already")]);
    assert_eq!(sandbox.counts("-e 'probe_app:found*' ./app 3"), [3, 3]);
    assert_eq!(sandbox.ok("prof probe -d 'probe_app:*' 2>/dev/null >&2; prof probe -l").stdout, "");
}

#[test]
fn a_saved_probe_follows_a_rebuilt_file_unless_it_is_an_offset() {
    needs!("root", "gcc");
    let sandbox = probed();
    sandbox.ok("prof probe -x app named=mix; prof probe -x app placed=mix+4; prof probe -x app gone=inspect
        gcc -g -O0 -Dinspect=renamed probed.c -o app");
    assert_eq!(sandbox.counts("-e probe_app:named ./app 3"), [3]);
    sandbox.expect_refusals(&[
        ("stat -e probe_app:placed ./app", "changed"),
        ("stat -e probe_app:gone ./app", "inspect"),
    ]);
}

#[test]
fn nothing_stays_armed_after_prof_is_killed() {
    needs!("root", "gcc");
    family().ok(r#"mkfifo input; exec 3<>input; ./app 0 1 100 wait <input & target=$!
        read -r start size _ < <(nm -S app | grep ' hit$')
        code() { dd if=/proc/$target/mem bs=1 skip=$((0x$start)) count=$((0x$size)) status=none | od -An -tx1; }
        within_a_minute() { for _ in {1..1200}; do eval "$1" && return; sleep 0.05; done; echo "never: $1"; false; }
        within_a_minute '[ /proc/$target/exe -ef app ] && grep -q libc /proc/$target/maps'; intact=$(code)
        prof trace -x app -e 'hit number' -p $target & tracer=$!
        within_a_minute '[ "$(code)" != "$intact" ]'
        kill -9 $tracer
        within_a_minute '[ "$(code)" = "$intact" ]'
        echo >&3; wait $target; wait $tracer || true
        definitions() { unshare -m sh -c 'mkdir -p fs; mount -t tracefs none fs; cat fs/uprobe_events'; }
        within_a_minute 'prof stat --exec app -e hit ./app 0 1 1; [[ $(definitions) != *prof_run_*_${tracer}_* ]]'"#);
}

#[test]
fn a_recorded_probe_has_its_fields_and_stacks_for_both_tools() {
    needs!("root", "gcc", "perf");
    let sandbox = probed();
    let output = sandbox.ok("prof record -x app -e 'find_by_name name' ./app 500");
    assert_eq!((output.number_before(" samples"), output.number_before(" lost")), (501.0, 0.0));
    sandbox.samples("").expect("at least 501 samples have the stack: find_by_name main ... _start");
    for (reader, field) in [
        ("prof script", "name=\"bob\""),
        ("perf script", "name=\"bob\""),
        ("prof trace -i perf.data 2>&1", "name: \"bob\""),
    ] {
        let text = sandbox.ok(reader).stdout;
        assert_eq!((text.matches(field).count(), text.matches(" _start").count()), (500, 501), "{reader}");
    }
}

#[test]
fn a_wrong_site_or_value_gets_the_nearest_that_exist() {
    needs!("gcc");
    let sandbox = probed();
    sandbox.ok("strip -g app -o bare");
    sandbox.expect_refusals(&[
        ("probe -x app find_by_nam", "the nearest are find_by_name"),
        ("probe -x app 'mix smal'", "the nearest are small"),
        ("probe -x app 'inspect a->levl'", "the nearest are level"),
        ("probe -x app mix:90", "the nearest lines"),
        ("probe -x app mix+1", "not the start of an instruction"),
        ("probe -x app 'mix $retval'", "%return"),
        ("probe -x bare 'mix small'", "install its debug package"),
    ]);
    assert_eq!(sandbox.ok("prof probe -l").stdout, "");
}
