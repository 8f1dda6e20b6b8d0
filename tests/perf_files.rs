//! Files and pipes that perf writes or reads, with perf as the oracle.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::fixture::Fixture;
use crate::support::{Sandbox, assert_has, tests_folder};
use crate::views::{assert_same_as_perf, content};

const PERF_RECORD: &str = "perf record -q -e cpu-clock:u -F 2000";

/// By event, command and file. perf's spelling of modules and of JIT code varies between versions.
fn totals(script: &str) -> BTreeMap<String, usize> {
    let mut totals = BTreeMap::new();
    for line in content(script) {
        let Some((start, file)) = line.rsplit_once(" (") else { continue };
        let name = file.trim_end_matches(')').rsplit('/').next().unwrap();
        let name = name.trim_matches(['[', ']']).trim_end_matches(".ko").replace('-', "_");
        let name = if name.starts_with("JIT") || name.ends_with(".map") { "JIT" } else { &name };
        *totals.entry(format!("{} {name}", start.rsplit_once(' ').unwrap().0)).or_default() += 1;
    }
    totals
}

#[test]
fn public_files_give_their_samples_build_ids_and_totals() {
    needs!("perf");
    let folder = tests_folder().join("../../shared/perf-data");
    let Ok(list) = std::fs::read_to_string(folder.join("samples.tsv")) else {
        return eprintln!("skipped: there is no {}", folder.display());
    };
    let (sandbox, mut faults, mut compared) = (Sandbox::new(), Vec::new(), 0);
    for (name, count) in list.lines().skip(1).filter_map(|line| line.split_once('\t')) {
        let path = folder.join(name).display().to_string();
        let stats = content(&sandbox.ok(&format!("prof report --stats -i {path}")).stdout);
        let found = stats.iter().find_map(|line| line.strip_prefix("SAMPLE events: ")?.split(' ').next());
        assert_eq!(found.unwrap_or("0"), count, "{name}");
        if let Ok(expected) = std::fs::read_to_string(format!("{path}.buildids")) {
            let ids = |text: &str| {
                content(text).into_iter().filter(|line| line.contains(' ')).collect::<BTreeSet<_>>()
            };
            assert_eq!(
                ids(&sandbox.ok(&format!("prof buildid-list -i {path}")).stdout),
                ids(&expected),
                "{name}"
            );
        }
        let script = format!("script -f -G -F comm,event,ip,dso -i {path}");
        let theirs = sandbox
            .run(&format!("timeout 20 perf {script} --itrace=e --no-inline 2>/dev/null && echo '# whole'"));
        if theirs.stdout.ends_with("# whole\n") {
            let (ours, theirs) =
                (totals(&sandbox.run(&format!("prof {script} --no-inline")).stdout), totals(&theirs.stdout));
            let differing = ours.keys().chain(theirs.keys()).filter(|&key| ours.get(key) != theirs.get(key));
            faults.extend(
                differing
                    .take(4)
                    .map(|key| format!("{name}: {key}: {:?}, perf {:?}", ours.get(key), theirs.get(key))),
            );
            compared += 1;
        }
    }
    assert!(faults.is_empty() && compared > 20, "of {compared} files:\n{}", faults.join("\n"));
}

#[test]
fn every_mix_of_tools_works_in_a_pipe() {
    needs!("root", "gcc", "perf");
    let sandbox = Sandbox::with_chain();
    for mix in 0..8 {
        let [record, inject, report] = [1, 2, 4].map(|place| if mix & place == 0 { "prof" } else { "perf" });
        let output = sandbox.ok(&format!(
            "{record} record -q -e cpu-clock -g -o - sh -c 'echo noise; ./chain 60 1' | {inject} inject -b |
             {report} report -i - --stdio --no-children -g none --sort symbol"
        ));
        assert_has(&content(&output.stdout)[0], "spin");
        assert_has(&output.stderr, "noise");
        assert!(!output.stderr.contains("Warning"), "{record} {inject} {report}: {}", output.stderr);
    }
    // A pipe needs no flag, and may be kept in a file. A file may come through a pipe.
    sandbox.ok("prof record ./chain 60 1 | cat > piped; prof inject -b -i piped -o perf.data");
    let expected = sandbox.ok("prof script").stdout;
    assert_has(&expected, "spin");
    for way in ["prof script -i piped", "cat piped | prof script", "cat perf.data | prof script -i -"] {
        assert_eq!(sandbox.ok(way).stdout, expected, "{way}");
    }
}

#[test]
fn other_kinds_of_recordings_read_as_in_perf() {
    needs!("sampling", "gcc", "perf");
    let sandbox = Sandbox::with_chain();
    for flags in
        ["--threads", "-z", "-e page-faults:u -d -W", "--switch-events", "-e '{cpu-clock:u,page-faults:u}:S'"]
    {
        sandbox.ok(&format!("rm -rf perf.data*; {PERF_RECORD} {flags} ./chain 60 1 2"));
        assert_same_as_perf(&sandbox, "script -F comm,tid,time,period,event,ip,dso --ns", true);
        assert_same_as_perf(&sandbox, "evlist -v", false);
    }
    assert_same_as_perf(&sandbox, "report --task", false);
    assert_same_as_perf(
        &sandbox,
        "script -F comm,tid,time,event --show-task-events | grep -v perf-exec",
        true,
    );
}

#[test]
fn copies_of_stacks_are_unwound_and_can_be_dropped() {
    needs!("sampling", "gcc", "perf");
    let sandbox = Sandbox::with_chain();
    // A random gap of up to 8 KiB lies between the frames and the environment, and the copy must span it.
    // The secret must not be in perf's command line, which each copy of the file keeps.
    let command = "sh -c 'exec env -i SECRET=$SECRET ./chain 400 5'";
    sandbox.ok(&format!("export SECRET=on-the-stack; {PERF_RECORD} --call-graph dwarf,16384 {command}"));
    let expected =
        "at least 100 samples have the stack: count spin heavy|light work descend{5} main ... _start";
    sandbox.samples("").expect(expected);
    sandbox.ok("prof inject --unwind -i perf.data -o small; prof inject --unwind --no-compress -i perf.data -o plain");
    sandbox.samples("-i small").expect(expected);
    assert!(sandbox.read("small").len() * 30 < sandbox.read("perf.data").len());
    sandbox.ok("grep -q on-the-stack perf.data && ! grep -q on-the-stack plain");
    assert_same_as_perf(&sandbox, "script -i small --no-inline -F time,ip,dso", false);
}

#[test]
fn inject_adds_build_ids_and_drops_unsampled_mappings() {
    needs!("sampling", "gcc", "perf");
    let sandbox = Sandbox::with_chain();
    sandbox.ok(&format!("{PERF_RECORD} -B -N sh -c 'for i in $(seq 30); do /bin/true; done; ./chain 60 1'"));
    let id = sandbox.ok("perf buildid-list -i chain").stdout;
    // Given the vDSO's build-id, perf looks for it only in its cache.
    let show = |file: &str| {
        sandbox.ok(&format!("perf script -i {file} -F comm,time,ip,sym,dso | grep -v vdso")).stdout
    };
    let mappings = |file: &str| sandbox.ok(&format!("perf script -i {file} --show-mmap-events")).stdout;
    for flag in ["-b", "--buildid-all", "--mmap2-buildid-all", "-B"] {
        sandbox.ok(&format!("rm -f copy; prof inject {flag} -i perf.data -o copy"));
        assert_has(&(sandbox.ok("perf buildid-list -i copy").stdout + &mappings("copy")), id.trim());
        assert_eq!(show("copy"), show("perf.data"), "{flag}");
    }
    let [before, after] = ["perf.data", "copy"].map(|file| mappings(file).matches("RECORD_MMAP").count());
    assert!(after * 2 < before, "{after} of {before} mappings are left");
}

#[test]
fn deferred_frames_join_their_samples() {
    let sandbox = Sandbox::new();
    let mut fixture = Fixture::with_deferred_chains();
    let (kernel, deferred) = (0xffff_ffff_8100_0010, (-640i64).cast_unsigned());
    fixture.sample(&[kernel, deferred, 7]).sample(&[kernel + 1, deferred, 7]).sample(&[
        kernel + 2,
        deferred,
        6,
    ]);
    sandbox.write("perf.data", &fixture.deferred_chain(7, &[0x1000, 0x2000]).bytes);
    assert_eq!(
        content(&sandbox.ok("prof script -F ip").stdout).join(" "),
        "ffffffff81000010 1000 2000 ffffffff81000011 1000 2000 ffffffff81000012"
    );
}

#[test]
fn a_cut_file_gives_what_is_whole_and_says_where_it_ends() {
    needs!("sampling", "gcc", "perf");
    let sandbox = Sandbox::with_chain();
    sandbox.ok(&format!("{PERF_RECORD} -g -o - ./chain 300 20 > whole"));
    let bytes = sandbox.read("whole");
    sandbox.write("cut", &bytes[..(bytes.len() - 2000) | 1]);
    let [whole, cut] = ["whole", "cut"].map(|file| sandbox.ok(&format!("prof script -F time,ip -i {file}")));
    let lost = whole.stdout.lines().count() - cut.stdout.lines().count();
    assert!((1..400).contains(&lost), "{lost} lines are lost");
    assert_eq!(cut.stderr.matches("cut off at offset").count(), 1, "{}", cut.stderr);
}

#[test]
fn linked_as_perf_each_flag_is_taken_or_refused_by_name() {
    needs!("perf");
    let sandbox = Sandbox::new();
    let table = std::fs::read_to_string(tests_folder().join("../docs/perf.md")).unwrap();
    let mut faults = Vec::new();
    for command in [
        "record",
        "report",
        "script",
        "inject",
        "evlist",
        "stat",
        "trace",
        "probe",
        "list",
        "data convert",
        "buildid-list",
        "buildid-cache",
        "annotate",
        "top",
        "diff",
        "lock contention",
        "sched timehist",
    ] {
        let rows: Vec<_> = table
            .lines()
            .filter(|row| row.split('|').nth(1).is_some_and(|cell| cell.contains(&format!("`{command}`"))))
            .collect();
        let (theirs, ours) = (
            sandbox.run(&format!("perf {command} -h 2>&1")).stdout,
            sandbox.ok(&format!("prof {command} --help")).stdout,
        );
        let words = |text: &str| {
            text.split([' ', ',', '`', '[', '=', ']', '\n', '.']).map(str::to_owned).collect::<Vec<_>>()
        };
        let flags = theirs.lines().filter(|line| line.starts_with("    -") || line.starts_with("        --"));
        for flag in flags.filter_map(|line| words(line).into_iter().find(|word| word.starts_with("--"))) {
            let is_right = match rows.iter().find(|row| words(row.split('|').nth(2).unwrap()).contains(&flag))
            {
                Some(row) if row.contains("| absent |") => sandbox
                    .run(&format!("prof {command} {flag}"))
                    .stderr
                    .contains(&format!("there is no `{command} {flag}`")),
                Some(row) => {
                    row.contains("| accepted |")
                        || row.contains("another name")
                        || words(&ours).contains(&flag)
                }
                None => false,
            };
            faults.extend((!is_right).then(|| format!("{command} {flag}")));
        }
    }
    assert!(faults.is_empty(), "docs/perf.md is wrong or silent on: {faults:?}");
    assert_has(&sandbox.run("prof c2c record").stderr, "there is no `c2c`");
    assert_has(
        &sandbox.ok("ln -s $(which prof) perf; ./perf --no-pager --version; ./perf help rep").stdout,
        "perf version",
    );
}
