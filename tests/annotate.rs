//! `prof annotate`, against perf and objdump.

use std::collections::BTreeMap;

use crate::support::{Sandbox, assert_has};

/// By address: the share and the text of each instruction.
fn instructions(text: &str) -> BTreeMap<u64, (String, String)> {
    let pattern = regex_lite::Regex::new(r"(?m)^ *([\d.]+) : +([0-9a-f]+): +(.*)$").unwrap();
    let found = pattern.captures_iter(text);
    found
        .map(|line| (u64::from_str_radix(&line[2], 16).unwrap(), (line[1].to_owned(), line[3].to_owned())))
        .collect()
}

/// The share of the instruction that has `text`.
#[track_caller]
fn share_at(listing: &str, text: &str) -> f64 {
    let found = instructions(listing).into_values().find(|(_, own)| own.contains(text));
    found.unwrap_or_else(|| panic!("no {text} in:\n{listing}")).0.parse().unwrap()
}

#[test]
fn shares_and_targets_are_those_of_perf() {
    needs!("sampling", "gcc", "perf", "objdump");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("perf record -q -o perf.data -e cpu-clock:u ./chain 400");
    for flags in ["", "-n", "--show-total-period", "-M intel"] {
        let [ours, perfs] = ["prof", "perf"].map(|tool| {
            let listing = instructions(
                &sandbox.ok(&format!("{tool} annotate -i perf.data --stdio {flags} spin")).stdout,
            );
            let target = |text: &str| {
                text.contains('<').then(|| text.split_whitespace().map(str::to_owned).collect::<Vec<_>>())
            };
            listing
                .into_iter()
                .map(|(address, (share, text))| (address, share, target(&text)))
                .collect::<Vec<_>>()
        });
        assert!(ours.len() > 5);
        assert_eq!(ours, perfs, "{flags}");
    }
    let text = sandbox.ok("prof annotate -l spin").stdout;
    for part in ["count (inlined):", ": 14   for (volatile int i", " chain.c:14\n", "// chain.c:14"] {
        assert_has(&text, part);
    }
    assert_has(&sandbox.ok("prof annotate --stdio2").stdout, ": ↑ j");
    assert_has(&sandbox.ok("mkdir moved; mv chain.c moved; prof annotate spin").stdout, ": 14   chain.c:14");
    assert_has(&sandbox.ok("prof annotate --source-dir moved spin").stdout, ": 14   for (volatile int i");
}

#[test]
fn calls_are_named_and_charged_with_their_callees() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("gcc $CFLAGS -fno-plt -pthread chain.c -o direct; prof record -e cpu-clock ./chain 300 5");
    let listing = sandbox.ok("prof annotate --children work").stdout;
    let stacks = sandbox.ok("prof script -F ip,sym").stdout;
    let expected =
        100.0 * stacks.matches(" heavy\n").count() as f64 / stacks.matches(" work\n").count() as f64;
    assert!((share_at(&listing, "<heavy>") - expected).abs() < 0.01, "{expected}\n{listing}");
    assert_has(&listing, "<clock_gettime@plt>");
    assert!(share_at(&sandbox.ok("prof annotate descend").stdout, "<work>") > 99.0);
    assert_has(&sandbox.ok("prof annotate work -- ./direct 50").stdout, "<clock_gettime>");
}

#[test]
fn waits_and_probes_are_annotated() {
    needs!("root", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox.write("nap.c", "#include <unistd.h>\nint main(void) { usleep(100000); return 0; }");
    let waits = sandbox.ok("gcc $CFLAGS nap.c -o nap; prof annotate --off-cpu main -- ./nap").stdout;
    assert!(share_at(waits.split_once("for offcpu-time").unwrap().1, "<usleep@plt>") > 50.0, "{waits}");
    let hits =
        instructions(&sandbox.ok("prof record -x ./chain -e heavy ./chain 50; prof annotate heavy").stdout);
    assert_eq!(hits.values().next().unwrap().0, "100.00");
}

#[test]
fn what_cannot_be_annotated_says_why() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("prof record -N ./chain 100; gcc -O0 -pthread chain.c -o chain");
    for (function, cause) in [("spim", "did you mean spin"), ("spin", "not the build that ran")] {
        let output = sandbox.run(&format!("prof annotate {function}"));
        assert_has(&output.stderr, cause);
        assert_eq!((output.status, &*output.stdout), (1, ""));
    }
}

mod guest {
    use super::*;
    use crate::guest::{WITH_DEBUG_PACKAGE, ZRAM, guest};

    #[test]
    #[ignore = "for a guest"]
    fn the_kernel_and_a_module_come_from_their_files_or_from_kcore() {
        let sandbox = guest();
        sandbox.write("load.sh", ZRAM);
        sandbox.ok("seq 300000 >text; prof record -F 200 -- sh -e load.sh");
        for (function, callee) in [("ksys_write", "<vfs_write>"), ("LZ4_compress_HC", "call")] {
            let [running, file] = ["", WITH_DEBUG_PACKAGE]
                .map(|start| sandbox.ok(&format!("{start} prof annotate --children {function}")).stdout);
            assert!(
                running.contains(callee) && !running.contains(".c:") && file.contains(".c:"),
                "{running}{file}"
            );
            assert_has(&file, "<__fentry__>");
            let shares = |listing| {
                instructions(listing)
                    .into_values()
                    .map(|(share, _)| share)
                    .filter(|share| share != "0.00")
                    .collect::<Vec<_>>()
            };
            assert!(!shares(&file).is_empty() && shares(&file) == shares(&running), "{running}{file}");
        }
        sandbox.ok(crate::guest::UNLOAD);
    }
}
