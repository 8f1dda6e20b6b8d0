//! The browser of `report`, `top` and `lock`, in a real pseudo-terminal.

use rustix::process::{Pid, Signal, kill_process};

use crate::locks::{locks, with_programs};
use crate::support::terminal::{DOWN, ESCAPE, LEFT, Terminal};
use crate::support::{Sandbox, assert_has};

fn recorded_chain(flags: &str) -> Sandbox {
    let sandbox = Sandbox::with_chain();
    sandbox.ok(&format!("prof record -e cpu-clock {flags} ./chain 300"));
    sandbox
}

/// As a pattern: the share of a function and its callees, counted from the samples that `script` prints.
fn share_of(sandbox: &Sandbox, function: &str) -> String {
    let text = sandbox.ok("prof script -F ip,sym").stdout;
    let samples: Vec<_> = text.split("\n\n").filter(|sample| !sample.trim().is_empty()).collect();
    let under = samples.iter().filter(|sample| sample.split_whitespace().any(|word| word == function));
    format!("{:.2}%", 100.0 * under.count() as f64 / samples.len() as f64)
}

#[test]
fn the_table_unfolds_and_leads_to_calls_flames_and_code() {
    needs!("sampling", "gcc");
    let sandbox = recorded_chain("");
    let [work, heavy, light] = ["work", "heavy", "light"].map(|function| share_of(&sandbox, function));
    let mut terminal = Terminal::start(&sandbox, "prof report");
    terminal.shows(r"^\d+ samples of 'cpu-clock.*\n Children +Self +Command +Shared Object +Symbol$");
    terminal.shows(&format!(r"^\+ +{heavy} +\S+ +chain +chain +\[\.\] heavy$"));
    terminal.press("?").shows("Unfold or fold one level").shows("List the keys").press("q");

    terminal.press("/work\r").shows("search: work").lacks("heavy");
    terminal.press("+").shows(&format!(r"^- +{work} .* work\n  \+ +{heavy} → heavy\n  \+ +{light} → light$"));
    terminal.press(LEFT).lacks("heavy").press("e").shows(r"→ count \(inlined\)");
    terminal.press("P").shows("wrote perf.hist.0");
    assert_has(&String::from_utf8(sandbox.read("perf.hist.0")).unwrap(), &format!("{light} → light"));
    terminal.press("Cv+").shows(r"← descend\n.*← main$");

    terminal.press("c").shows(&format!(
        r"Callers\n\+ +{work} ← descend(?s:.*)━ {work} .* work .*\nCallees\n\+ +{heavy} → heavy"
    ));
    terminal.press("v\r").shows(&format!(r"{heavy} ← work(?s:.*)━ {heavy} .* heavy .*\nCallees\n.*→ spin"));
    terminal.press("v\r").shows(r"← heavy\n.*← light").press("qqq");

    terminal.press("g").shows(r"^▏work\s*▏*\n▏heavy +▏light");
    terminal.press(&DOWN.repeat(30)).shows(r"samples?: ").press("\x1b[H").shows(r"samples: chain$");
    let depth = terminal.lines().iter().position(|line| line.starts_with("▏heavy")).unwrap() - 1;
    terminal.press(&DOWN.repeat(depth)).shows(&format!(r"^{heavy}, \d+ samples: heavy$"));
    terminal.press("\x1b[C\r").shows("^▏work\n▏light$").press(ESCAPE).shows("^▏heavy +▏light").press("q");

    terminal
        .press("/spin\r\r")
        .shows(r"in chain: spin$")
        .shows(r"count \(inlined\):")
        .shows(r"\d\.\d\d │  chain\.c:14  for \(volatile");
    terminal.press("/↑\r").shows(r"│┌>(?s:.*)│└─ +\w+: ↑ j");
    terminal.press("S").lacks("↑").shows(r"chain\.c:17  void spin").press("qq").is_given_back(0);
}

#[test]
fn annotate_opens_the_code_and_follows_calls() {
    needs!("sampling", "gcc");
    let sandbox = recorded_chain("");
    let mut terminal = Terminal::start(&sandbox, "prof annotate --children work");
    terminal.shows("with callees in chain: work$").shows(r"→ call +\w+ <heavy>");
    terminal.press("\r").shows("in chain: heavy$").press("q\t\r").shows("in chain: light$");
    terminal.press("qq").is_given_back(0);
    let mut piped = Terminal::start(&sandbox, "prof report --tui >copy </dev/null");
    piped.shows(r"\[\.\] heavy").press("q").is_given_back(0);
}

#[test]
fn zoom_and_events_choose_the_rows() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("cp chain other; prof record -e cpu-clock,task-clock -- sh -c './chain 300; ./other 100'");
    let mut terminal = Terminal::start(&sandbox, "prof report --no-children");
    terminal.shows(r"'cpu-clock\S*' \(1 of 2\)").shows(r"other +other +\[\.\] spin");
    terminal.press("t").shows("thread: chain").lacks("other");
    terminal.press("F").shows(r"^\+ +(9\d|100)\.\d\d% +chain +chain");
    terminal.press("\t").shows(r"'task-clock\S*' \(2 of 2\), thread: chain");
    terminal.press(ESCAPE).shows("other +other").press(DOWN).press("d").shows("file: other").lacks("chain");
    terminal.press("/nothing\r").shows("No row matches").press("\r").shows("no row is chosen");
    terminal.press("q").is_given_back(0);
}

#[test]
fn odd_names_stay_text_at_any_size_and_without_colour() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::new();
    sandbox.ok(r"sed 's/ODD/\x1b]0;title\x07\xfe/' $PROGRAMS/odd_names.c >odd.c; gcc $CFLAGS -pthread odd.c -o odd; prof record ./odd");
    let mut terminal = Terminal::start(&sandbox, "NO_COLOR=1 prof report --no-children");
    terminal.shows("a;b 12 +odd").shows(r"\\x1b\[2J\\xff +odd").shows(r"日本語 +odd +\[\.\] long_a\w+…$");
    let file_column = |row| {
        (0..80).find(|&column| terminal.screen().contents_between(row, column, row, column + 3) == "odd")
    };
    assert!(file_column(2).is_some() && file_column(2) == file_column(3) && file_column(3) == file_column(4));
    terminal.resize(140, 40).wait("a wider and higher screen", |terminal| {
        let lines = terminal.lines();
        lines[39].starts_with("? keys")
            && lines[2..5].iter().all(|line| line.chars().count() > 130 && line.ends_with('…'))
    });
    terminal.press("n\x1b[F").shows("j_end$").press("q\r").shows(r"\\x1b\]0;title\\x07\\xfe");
    terminal.press("qg").shows("▏日本語");
    for (columns, rows) in [(9, 3), (2, 2), (80, 24)] {
        let before = terminal.bytes.len();
        terminal
            .resize(columns, rows)
            .press("q?qcq\rqg")
            .wait("a new screen", |terminal| terminal.bytes.len() > before);
    }
    terminal.press("qq").is_given_back(0);
    let written = String::from_utf8(terminal.bytes.clone()).unwrap();
    assert!(!["\x1b]", "38;5;", "48;5;"].iter().any(|sequence| written.contains(sequence)));
}

#[test]
fn the_terminal_is_given_back_and_messages_come_after() {
    needs!("sampling", "gcc");
    let sandbox = recorded_chain("-z0");
    sandbox.ok("cp perf.data whole; truncate -s 20000 perf.data");
    let start = || {
        let mut terminal = Terminal::start(&sandbox, "sh -c 'echo $$ >pid; exec prof report'");
        terminal.shows("q quit").lacks("prof:");
        let pid = String::from_utf8(sandbox.read("pid")).unwrap().trim().parse().unwrap();
        (terminal, Pid::from_raw(pid).unwrap())
    };
    for (signal, status) in [(Signal::TERM, 143), (Signal::HUP, 129)] {
        let (mut terminal, pid) = start();
        kill_process(pid, signal).unwrap();
        terminal.is_given_back(status);
    }
    start().0.press("g\x03").is_given_back(0).shows("^prof: perf.data ");
    let (terminal, pid) = start();
    drop(terminal);
    sandbox
        .ok(&format!("while grep -qs '^State:.[^Z]' /proc/{}/status; do sleep 0.05; done", pid.as_raw_pid()));

    let mut terminal = Terminal::start(&sandbox, "prof report -i whole; echo status $?.; read; fg");
    terminal.shows("q quit").press("\x1a").is_given_back(148).press("\n").shows("q quit");
    terminal.press("/heavy\r").shows("search: heavy").press("q").is_given_back(0);

    Terminal::start(&sandbox, "prof report -i whole --stdio -g none | head -9")
        .shows("^# Samples")
        .is_given_back(0);
    Terminal::start(&sandbox, "prof report -i whole --header-only").shows("^# cmdline").is_given_back(0);
    assert_has(
        &sandbox.run("setsid -w prof report --tui").stderr,
        "there is no terminal for the browser: use --stdio",
    );
}

#[test]
fn top_follows_a_command_and_holds_back_its_output() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    let script = "echo greeting; ./chain 300; until [ -e go ]; do sleep 0.1; done; exec ./other 600000";
    let mut terminal =
        Terminal::start(&sandbox, &format!("cp chain other; prof top -d 0.1 -- sh -c '{script}'"));
    terminal.shows(r"chain +chain +\[\.\] spin").lacks("greeting");
    sandbox.write("go", "");
    terminal.press("/spin\r").shows(r"other +other +\[\.\] spin").lacks("chain");
    terminal.press("+").shows(r"← heavy\n.*← light");
    let samples = terminal.find(r"^(\d+ samples)");
    terminal.lacks(&samples).shows(r"← heavy\n.*← light");
    terminal.press("f").shows("frozen").press("\r").shows("in other: spin").press("qq");
    terminal.is_given_back(0).shows("^greeting");

    Terminal::start(&sandbox, "prof top -- ./missing")
        .is_given_back(127)
        .shows("^prof: cannot run ./missing");
}

#[test]
fn top_writes_a_log() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::with_chain();
    let plain = sandbox.ok("./chain 600000 & prof top -p $! -d 0.2 -E 1 --duration 1.5; kill $!").stdout;
    let tables: Vec<Vec<_>> = plain.split_terminator("\n\n").map(|table| table.lines().collect()).collect();
    assert!(
        tables.len() > 1
            && tables.last().is_some_and(|last| last.len() == 3 && last[2].ends_with("[.] spin")),
        "{plain}"
    );
    let output = sandbox.run("prof top -g -- sh -c './chain 200; exit 3'");
    assert_has(&output.stdout, "→ heavy");
    assert_eq!(output.status, 3);
}

#[test]
fn a_lock_has_its_waiters_and_holders_side_by_side() {
    needs!("root", "gcc");
    let sandbox = with_programs();
    let count = &locks(&sandbox.ok("prof lock --json --save perf.data -- ./locks mutex"))[0]["count"];
    let mut terminal = Terminal::start(&sandbox, "prof lock");
    terminal
        .shows(&format!(r"^ *{count} .* mutex +cache\+0x10"))
        .shows("^Waiters +│Holders")
        .shows("quick_holder *│.*slow_holder");
    terminal
        .press("\t\t\r")
        .shows(r"'holders of cache\+0x10'")
        .press("/slow_holder\r\r")
        .shows("with callees in locks: slow_holder");
    terminal.shows(r"\d\.\d\d │.*→ call .*<pthread_mutex_unlock@plt>").press("qqq").is_given_back(0);
    Terminal::start(&sandbox, "prof lock --stdio -E 1").shows("count +total").is_given_back(0);
}

mod guest {
    #[test]
    #[ignore = "for a guest"]
    fn top_watches_the_machine_without_its_idling() {
        let sandbox = crate::guest::guest();
        let busy = sandbox.ok("./chain 600000 & prof top -F 200 -E 1000 --duration 3; kill $!").stdout;
        assert!(busy.contains("[.] spin") && !busy.contains("swapper") && !busy.contains("_halt"), "{busy}");
        super::assert_has(&sandbox.ok("prof top -F 200 --idle --duration 2").stdout, "swapper");
    }
}
