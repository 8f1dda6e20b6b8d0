//! Runs each command that the README, the docs and `--help` show, in a folder with the files that they name.

use regex_lite::Regex;

use crate::support::cgroup::Cgroup;
use crate::support::{Sandbox, tests_folder};

const FILES: &str = r#"cp $PROGRAMS/example.c app.c; gcc -g -o app app.c
    gcc $CFLAGS -pthread $PROGRAMS/locks.c -o locks; printf '#!/bin/sh\nexec ./locks timeout\n' >server; chmod +x server
    printf 'all:\n\t./app\n' >Makefile; echo 'int f() { return 1; }' >big.cc; touch stackcollapse.py
    echo 'sum(range(3000000))' | tee app.py >server.py; echo 'for (let i = 0; i < 3e7; i++);' >app.js
    prof record -q -o old.data ./app; for name in new main branch a b; do cp old.data $name.data; done
    echo secret >password; mkdir folder"#;

/// What stands in for what this machine lacks, and for long waits. No server answers at that port.
const STAND_INS: [(&str, &str); 16] = [
    ("^prof agent", "prof agent --dir folder"),
    (r"'sdt_postgresql:query__start arg1:string'", "sdt_example:query__start"),
    (r"\bcat /nope", "$0 || test $$? = 1"),
    ("%x0", if cfg!(target_arch = "x86_64") { "%di" } else { "%x0" }),
    (r"-p (1234|PID|\$\(head [^)]*\))", "-p $target"),
    ("--pid 1234", "--pid $target"),
    (r"(sleep|--duration) [\d.]+s?", "$1 0.3"),
    ("-d 10 ", "-d 1 "),
    (r"/var/lib/prof|\$CH", "folder"),
    ("/etc/prof/password", "password"),
    (r"\w+\.example\.com:\d+", "127.0.0.1:1"),
    (r"--since (03:10 --until 03:15|1h)", "--since 1h"),
    ("25h --base-until 24h", "1h --base-until now"),
    (r"(--where|--base-where) \w+=\S+", "$1 env=prod"),
    ("pprof -http :8080", "pprof -top"),
    (r"^prof (agent|top)\b", "prof $1 --duration 1"),
];

/// As blocks of commands, each with where it stands.
fn examples() -> Vec<(String, Vec<String>)> {
    let command = Regex::new(r"^(?:    |  )?(?:\$ )?((?:prof|perf) [a-z].*|source <\(prof .*)").unwrap();
    let commands = |text: &str, is_code: &mut dyn FnMut(&str) -> bool| {
        let lines = text.lines().filter(|line| is_code(line));
        lines
            .filter_map(|line| Some(command.captures(line)?[1].split(" # ").next()?.to_owned()))
            .collect::<Vec<_>>()
    };
    let root = tests_folder().join("..");
    let pages = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut all = Vec::new();
    for page in pages.filter(|path| path.extension().unwrap() == "md").chain([root.join("README.md")]) {
        let mut is_fenced = false;
        let mut is_code = |line: &str| {
            is_fenced ^= line.starts_with("```");
            is_fenced || line.starts_with("    ")
        };
        let text = std::fs::read_to_string(&page).unwrap();
        all.push((page.file_name().unwrap().display().to_string(), commands(&text, &mut is_code)));
    }
    let mut waiting = vec![String::new()];
    while let Some(name) = waiting.pop() {
        let help = std::process::Command::new(crate::support::prof())
            .args(name.split_whitespace())
            .arg("--help")
            .output();
        let help = String::from_utf8(help.unwrap().stdout).unwrap();
        let inner = help.split_once("Commands:\n").map_or("", |(_, rest)| rest.split("\n\n").next().unwrap());
        let inner = inner.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
        waiting.extend(
            inner.filter(|inner| !["", "help"].contains(inner)).map(|inner| format!("{name} {inner}")),
        );
        let (_, shown) = help.split_once("\nExample").unwrap_or_else(|| panic!("prof{name} has no example"));
        all.push((format!("prof{name} --help"), commands(shown, &mut |_| true)));
    }
    all
}

/// Whether it looks at other processes than its own, or takes kprobes.
fn needs_guest(line: &str) -> bool {
    let is_live = Regex::new(r"^prof (top|agent|stat|trace|record|\w+ record|lock contention -b)").unwrap();
    let has_own_target = Regex::new(r" -- | -p | -i |\./app|ping").unwrap();
    let is_wide = Regex::new(r" -a | -G |do_sys_openat2|vfs_read").unwrap();
    is_wide.is_match(line) || (is_live.is_match(line) && !has_own_target.is_match(line))
}

fn run_all(sandbox: &Sandbox, start: &str, is_chosen: impl Fn(&str) -> bool) -> usize {
    let (mut failures, mut count) = (String::new(), 0);
    for (place, lines) in examples() {
        for (index, line) in lines.iter().filter(|line| is_chosen(line)).enumerate() {
            let command = STAND_INS.iter().fold(line.clone(), |line, (pattern, stand_in)| {
                let stand_in = stand_in.replace("$target", "$$target");
                Regex::new(pattern).unwrap().replace_all(&line, stand_in).into_owned()
            });
            let start = if index == 0 { start } else { "" };
            let target = if command.contains("$target") { "./app 500 & target=$!; sleep 0.05" } else { "" };
            let output = sandbox.run(&format!("{start}\n{target}\n{command}"));
            if output.status != 0 {
                failures += &format!("{place}: {command}\n{}\n", output.stderr);
            }
            count += 1;
        }
    }
    assert!(failures.is_empty(), "{failures}");
    count
}

#[test]
fn examples_run() {
    needs!("root", "gcc", "make", "node", "javac", "python3", "go", "perf", "ping");
    let (sandbox, cgroup) = (Sandbox::new(), Cgroup::new());
    sandbox.ok(FILES);
    sandbox.ok(&format!(
        "echo 'class App {{ public static void main(String[] words) {{}} }}' >App.java; javac App.java
        export group={}; . $PROGRAMS/agent.sh; start -F 999 --label env=prod; within . ./app 300; stop; mv d/* folder",
        cgroup.0.display()
    ));
    let start = "cp old.data perf.data; cp old.data perf.data.old; rm -rf ~/.local/state perf.db perf.json";
    assert!(run_all(&sandbox, start, |line| !needs_guest(line)) > 120);
}

mod guest {
    #[test]
    #[ignore = "for a guest"]
    fn examples_run() {
        let sandbox = crate::guest::guest();
        sandbox.ok("echo secret >password; mkdir -p /sys/fs/cgroup/system.slice");
        assert!(super::run_all(&sandbox, "", super::needs_guest) > 10);
    }
}
