//! `prof diff`, against perf's and against programs whose change is known.

use std::collections::BTreeMap;

use crate::support::{Sandbox, assert_has};

impl Sandbox {
    /// `old.data` has three quarters of its time in `heavy`, and `new.data` in `light`. The new build has
    /// another name, other addresses, and a clone's suffix on `light`.
    pub fn with_two_builds() -> Self {
        let sandbox = Self::new();
        sandbox.ok("sed 's/^void spin/static inline __attribute__((always_inline)) &/' $PROGRAMS/chain.c >old.c
             sed 's/spin(3)/spin(x)/; s/spin(1)/spin(3)/; s/spin(x)/spin(1)/' old.c >new.c
             gcc $CFLAGS -pthread old.c -o app-old; gcc $CFLAGS -pthread -falign-functions=256 new.c -o app-new
             objcopy --strip-debug --redefine-sym light=light.constprop.0 app-new
             for build in old new; do prof record -e cpu-clock:u -F 1999 -o $build.data ./app-$build 300; done");
        sandbox
    }
}

/// By the last column: the others, without perf's padding.
fn rows(sandbox: &Sandbox, command: &str) -> BTreeMap<String, Vec<String>> {
    let table = sandbox.ok(&format!("{command} -t ';'")).stdout;
    let row = |line: &str| {
        let mut cells: Vec<_> =
            line.split(';').map(|cell| cell.trim().trim_end_matches('%').to_owned()).collect();
        (cells.pop().unwrap(), cells)
    };
    table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(row).collect()
}

#[test]
fn figures_equal_those_of_perf() {
    needs!("sampling", "gcc", "perf");
    let sandbox = Sandbox::with_two_builds();
    sandbox.ok("for time in 100 200; do perf record -q -e cpu-clock:u -F 1999 ./app-old $time; done");
    for flags in ["", "-c delta -p", "-c ratio", "-c wdiff:2,3", "-S heavy,light --percentage relative"] {
        let [ours, theirs] =
            ["prof", "perf"].map(|tool| rows(&sandbox, &format!("{tool} diff -s symbol {flags}")));
        for name in ["[.] heavy", "[.] light"] {
            let numbers =
                |row: &[String]| row.iter().filter_map(|cell| cell.parse().ok()).collect::<Vec<f64>>();
            let (ours, theirs) = (numbers(&ours[name]), numbers(&theirs[name]));
            // perf leaves a change of under 0.01 blank.
            let [ours, theirs] =
                [ours, theirs].map(|row| Vec::from_iter(row.into_iter().filter(|n| n.abs() > 0.015)));
            assert!(!ours.is_empty());
            assert_eq!(ours, theirs, "{flags}");
        }
    }
}

#[test]
fn functions_match_across_builds_and_only_real_changes_fail() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_two_builds();
    let table = rows(&sandbox, "prof diff old.data new.data old.data -s comm,dso,symbol");
    for (name, change) in [("[.] heavy", -50.0), ("[.] light", 50.0)] {
        let [_, delta, noise, same, same_noise, thread, file] = &table[name][..] else { panic!("{table:?}") };
        assert!((delta.parse::<f64>().unwrap() - change).abs() < 20.0, "{table:?}");
        assert_eq!([noise, same, same_noise, thread, file], ["", "+0.00", "~", "app-old", "app-old"]);
    }

    let failed = sandbox.run("prof diff old.data new.data --fail-above 10");
    assert_eq!(failed.status, 3);
    assert_has(&failed.stderr, "[.] light grew from");
    assert_has(&failed.stderr, "taking app-new for a build of app-old");
    assert_has(&failed.stdout, "# Baseline  Delta Abs  Noise  Shared Object");
    sandbox.ok(
        "prof diff old.data new.data --fail-above 80; prof diff old.data new.data --fail-above 10 -S heavy",
    );
    // A handful of samples proves nothing, however far apart the shares are.
    sandbox.ok("prof record -e cpu-clock:u -c 50000000 -o few.data ./app-new 120");
    sandbox.ok("prof diff old.data few.data --fail-above 0 -S heavy,light");
}

#[test]
fn mistakes_name_their_fix() {
    needs!("sampling");
    let sandbox = Sandbox::new();
    sandbox.ok(
        "prof record -e page-faults:u -c 1 -o a.data true; prof record -e minor-faults:u -c 1 -o b.data true",
    );
    for (arguments, message) in [
        ("diff", "run `prof record` twice"),
        ("diff a.data b.data", "no event in common: a.data has page-faults:u; b.data has minor-faults:u"),
        ("diff a.data a.data -o x.html", "--flamegraph FILE"),
        ("diff a.data a.data -o 2", "0 to 1"),
        ("diff a.data a.data -s pid", "comm, dso, symbol or srcline"),
        ("diff a.data a.data -S nothing", "no sample passes"),
        ("diff a.data a.data --flamegraph b.data", "end b.data in .html"),
        ("export -i a.data", "--format pprof"),
        ("export -i a.data --format pprof -o a.data", "is the recording itself"),
        ("export -i a.data --format pprof -e cycles", "it has page-faults:u"),
    ] {
        let output = sandbox.run(&format!("prof {arguments}"));
        assert!(matches!(output.status, 1 | 2), "{arguments}");
        assert_has(&output.stderr, message);
    }
}
