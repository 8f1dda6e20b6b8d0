//! The flame graph's page, used in Chromium. perf, reading the same file, gives the figures to expect.

use crate::support::web::NPM_PACKAGES;
use crate::support::{Sandbox, assert_has};

const DETAIL: &str = "text | #detail";
const SUMMARY: &str = "text | #summary";

/// The number before the word `samples`.
fn samples_in(text: &str) -> usize {
    let (before, _) = text.split_once(" sample").unwrap_or_else(|| panic!("no samples in: {text}"));
    before.rsplit(' ').next().unwrap().replace(',', "").parse().unwrap()
}

/// How many samples perf prints with all of these words.
fn counted_by_perf(sandbox: &Sandbox, words: &[&str]) -> usize {
    let script = sandbox.ok("perf script --no-inline -F comm,event,ip,sym").stdout;
    let has_all =
        |sample: &&str| words.iter().all(|word| sample.split_whitespace().any(|other| other == *word));
    script.trim_end().split("\n\n").filter(has_all).count()
}

#[test]
fn zoom_search_inversion_and_table_agree_with_perf() {
    needs!("sampling", "gcc", "perf", "chromium", NPM_PACKAGES);
    let sandbox = Sandbox::with_chain();
    sandbox.ok("prof record -e cpu-clock:u -c 500000 ./chain 400 3; prof flamegraph --no-inline");
    let count = |name| counted_by_perf(&sandbox, &[name]);
    let share = |name| format!("{:.2}%", 100.0 * count(name) as f64 / count("chain") as f64);
    // Under `all`, the thread and three frames of start-up: main, descend three times, work and heavy.
    let steps = [
        &[SUMMARY, "point | 0.4 | 10", DETAIL, "point | 0.9 | 10", DETAIL][..],
        &["zoom | 0.4 | 10", "reload", "point | 0.9 | 10", DETAIL, "back", "point | 0.9 | 10", DETAIL],
        &[
            "fill | #search | ^(desc|hea)",
            "reload",
            "text | #matched",
            "fill | #search | (",
            "text | #matched",
        ],
        &["fill | #search | ", "click | #invert", "point | 0.3 | 1", DETAIL, "point | 0.3 | 2", DETAIL],
        &["click | #show-table", "text | tbody tr:first-child", "text | tbody tr:has-text('descend')"],
        &[
            "click | th:has-text('Function')",
            "click | th:has-text('Function')",
            "reload",
            "text | td:nth-child(5)",
        ],
        &["background", "click | #theme", "reload", "background"],
    ];
    let [all, heavy, light, zoomed, back, matched, broken, leaf, caller, first, recursive, names, day, night] =
        sandbox.browse("flamegraph.html", &steps.concat());
    assert_eq!(samples_in(&all), count("chain"));
    let boxes = [
        (heavy, "heavy"),
        (light, "light"),
        (zoomed, "heavy"),
        (back, "light"),
        (leaf, "spin"),
        (caller, "heavy"),
    ];
    for (detail, name) in boxes {
        assert!(detail.starts_with(name), "{detail} is not {name}");
        // A sample in `heavy` itself is not among those that reach it from `spin`.
        assert!(count(name).abs_diff(samples_in(&detail)) <= 2, "{detail}");
    }
    assert_eq!((matched, broken.as_str()), (format!("Matched {}", share("descend")), "Not a regex"));
    assert!(first.ends_with("spin chain"), "{first}");
    assert_has(&recursive, &share("descend"));
    assert!(names.split('|').is_sorted_by(|a, b| a >= b) && names.contains("work|spin"), "{names}");
    assert_eq!([day, night], ["rgb(255, 255, 255)", "rgb(23, 24, 27)"]);
}

#[test]
fn pickers_and_the_timeline_choose_samples() {
    needs!("sampling", "gcc", "perf", "chromium", NPM_PACKAGES);
    let sandbox = Sandbox::with_chain();
    sandbox.ok(
        "cp chain later; prof record -e cpu-clock:u,page-faults/period=1/u -- sh -c './chain 100; sleep 3; ./later 100'
         prof flamegraph",
    );
    let steps = [
        &[
            "drag | 0.5 | 1.1",
            "reload",
            "select | #thread | chain",
            SUMMARY,
            "select | #thread | later",
            SUMMARY,
        ][..],
        &[
            "click | #reset",
            "select | #thread | chain",
            SUMMARY,
            "select | #event | page-faults",
            "reload",
            SUMMARY,
        ],
    ];
    let [early, late, whole, faults] = sandbox.browse("flamegraph.html", &steps.concat());
    let count = |words: &[&str]| counted_by_perf(&sandbox, words);
    assert_eq!(samples_in(&early), 0);
    assert_eq!(samples_in(&late), count(&["later", "cpu-clock:u:"]));
    assert_eq!(samples_in(&whole), count(&["chain", "cpu-clock:u:"]));
    assert_eq!(samples_in(&faults), count(&["chain"]) - samples_in(&whole));
    assert!(faults.ends_with(" events") && whole.ends_with(" ms"), "{faults}, {whole}");
}

#[test]
fn kinds_of_frames_are_told_apart() {
    needs!("root", "gcc", "chromium", NPM_PACKAGES);
    let sandbox = Sandbox::with_chain();
    sandbox.ok("gcc $CFLAGS $PROGRAMS/../cases/stacks/generated-code/app.c -o generated
         prof flamegraph --off-cpu -- sh -c './chain 200 1100; ./generated; sleep 0.1'");
    let steps = ["text | #legend", "text | #notes", "select | #thread | sleep", "click | #show-table"];
    let [legend, notes, rows] = sandbox.browse("flamegraph.html", &[&steps[..], &["text | #rows"]].concat());
    assert_eq!(legend, "user kernel inlined jit cut thread");
    assert_has(&notes, "cut");
    assert_has(&rows, "do_nanosleep");
}

#[test]
fn names_stay_text_in_the_page() {
    needs!("sampling", "gcc", "chromium", NPM_PACKAGES);
    let sandbox = Sandbox::with_odd_names();
    sandbox.ok("prof flamegraph --title '</title><script>alert(1)</script>'");
    let steps = ["text | #title", "text | #thread", "click | #show-table", "text | #rows"];
    let by_click = ["click | td:has-text('[u8; 32]')", "text | #matched"];
    let [title, threads, rows, matched] =
        sandbox.browse("flamegraph.html", &[&steps[..], &by_click].concat());
    assert_eq!(title, "</title><script>alert(1)</script>");
    assert_has(&threads, Sandbox::ODD_THREAD);
    Sandbox::odd_functions().iter().for_each(|name| assert_has(&rows, name));
    assert!(matched.starts_with("Matched ") && matched != "Matched 0.00%", "{matched}");
}

#[test]
fn a_profile_too_large_for_the_page_keeps_its_total_and_says_what_is_merged() {
    needs!("sampling", "gcc", "perf", "chromium", NPM_PACKAGES);
    let sandbox = Sandbox::new();
    let output = sandbox.ok("gcc -O0 -fno-omit-frame-pointer $PROGRAMS/branches.c -o branches
         perf record -q -m 128 -e page-faults:u -c 1 -g ./branches 130000; prof flamegraph");
    assert!(sandbox.read("flamegraph.html").len() < 5_000_000);
    let [summary, notes, matched] = sandbox
        .browse("flamegraph.html", &[SUMMARY, "text | #notes", "fill | #search | merged", "text | #matched"]);
    let all: usize = sandbox.ok("perf script -G -F tid | wc -l").stdout.trim().parse().unwrap();
    assert_eq!(samples_in(&summary), all);
    let merged = samples_in(notes.split_once("[merged]").unwrap().1);
    assert_has(&output.stderr, &format!("[merged], in {merged} samples"));
    assert_eq!(matched, format!("Matched {:.2}%", 100.0 * merged as f64 / all as f64));
}

#[test]
fn a_differential_graph_is_red_where_a_share_grew() {
    needs!("sampling", "gcc", "chromium", NPM_PACKAGES);
    let sandbox = Sandbox::with_two_builds();
    sandbox.ok("prof diff old.data new.data --flamegraph");
    let of_row = |part| [format!("colour | {part} | 8"), format!("point | {part} | 8"), DETAIL.to_owned()];
    let steps =
        [of_row(0.1), of_row(0.8), ["colour | 0.5 | 7".into(), "point | 0.5 | 7".into(), DETAIL.into()]]
            .concat();
    let [blue, heavy, red, light, grey, work] =
        sandbox.browse("diff.html", &steps.iter().map(String::as_str).collect::<Vec<_>>());
    let redness = |colour: &str| {
        let parts: Vec<i32> = colour.split(' ').map(|part| part.parse().unwrap()).collect();
        parts[0] - parts[2]
    };
    assert!(redness(&blue) < -50 && redness(&red) > 50 && redness(&grey).abs() < 10, "{blue}, {red}, {grey}");
    for (detail, name, change) in [(heavy, "heavy", "(-"), (light, "light", "(+"), (work, "work", "(~")] {
        assert!(detail.starts_with(name) && detail.contains(change), "{detail}");
    }
}
