//! What `cargo xtask dist` and `install` make: packages, man pages and completion.

use crate::support::terminal::Terminal;
use crate::support::{Sandbox, assert_has, tests_folder};

/// The README's first example, without its way of building prof.
fn first_example() -> String {
    let readme = std::fs::read_to_string(tests_folder().join("../README.md")).unwrap();
    readme.lines().find_map(|line| line.split_once("--bin prof -- ")).unwrap().1.to_owned()
}

#[test]
fn the_deb_and_the_tarball_run_the_first_example() {
    needs!("root", "$XTASK", "dpkg");
    let sandbox = Sandbox::new();
    sandbox.ok("$XTASK dist >made; mkdir -p root/var/lib/dpkg local
        dpkg --root $PWD/root --log /dev/null --force-script-chrootless -i $(grep deb$ made)
        tar -xzf $(grep tar.gz$ made) -C local --strip-components 1");
    for prefix in ["root/usr", "local"] {
        sandbox.ok(&format!("rm -f flamegraph.html; {prefix}/bin/prof {}", first_example()));
        assert!(sandbox.read("flamegraph.html").len() > 20_000);
    }
    let unit = sandbox.ok("cat root/usr/lib/systemd/system/prof-agent.service").stdout;
    assert_has(&unit, "ExecStart=/usr/bin/prof agent --config /etc/prof/agent.toml");
    let left = "dpkg --root $PWD/root --log /dev/null --force-script-chrootless -r prof >&2
        cd root; find . -type f ! -path './var/*'";
    assert_eq!(sandbox.ok(left).stdout, "./etc/prof/agent.toml\n");
}

#[test]
fn install_goes_where_it_is_told_and_keeps_settings() {
    needs!("$XTASK", "man", "git");
    let sandbox = Sandbox::new();
    let tree = "git -c safe.directory='*' -C $PROGRAMS status --porcelain --ignored";
    let before = sandbox.ok(tree).stdout;
    let install = "umask 077; DESTDIR='new stage' sysconfdir=/etc/opt $XTASK install prefix=/opt/prof";
    sandbox.ok(&format!("{install}; echo 'freq = 5' >'new stage/etc/opt/prof/agent.toml'; {install}"));
    assert_eq!(sandbox.ok(tree).stdout, before);
    assert_eq!(sandbox.read("new stage/etc/opt/prof/agent.toml"), b"freq = 5\n");
    assert_eq!(sandbox.ok("find 'new stage' ! -perm -444").stdout, "");
    assert_has(
        &sandbox.ok("cat 'new stage'/opt/prof/lib/systemd/system/*").stdout,
        "ExecStart=/opt/prof/bin/prof agent --config /etc/opt/prof/agent.toml",
    );
    let page = sandbox.ok("man --warnings -M 'new stage/opt/prof/share/man' prof-lock-record");
    assert_eq!(page.stderr, "");
    ["--duration", "prof lock record -- ./server"].iter().for_each(|part| assert_has(&page.stdout, part));
    assert_has(&sandbox.run("$XTASK install bindir=/x").stderr, "expected DESTDIR=DIR");
}

#[test]
fn each_shell_completes_commands_flags_events_and_files() {
    needs!("root", "zsh", "fish");
    for shell in [
        "prof generate bash >rc; bash --rcfile rc -i",
        "prof generate zsh >_prof; echo 'fpath+=($PWD); autoload compinit; compinit -u' >~/.zshrc; zsh -d",
        "prof generate fish >rc; mkdir -p ~/.local/share/fish/generated_completions; fish -C 'source rc'",
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("earlier.data", "");
        let mut terminal = Terminal::start(&sandbox, shell);
        terminal.resize(200, 24).press("echo rea''dy\r").shows("^ready");
        for (typed, completed) in [
            ("prof flameg", "prof flamegraph"),
            ("prof lock record --dura", "prof lock record --duration"),
            ("prof stat -e cs,task-cl", "prof stat -e cs,task-clock"),
            ("prof record --event=sched:sched_swit", "prof record --event=sched:sched_switch"),
            ("prof trace -e sigaltst", "prof trace -e sigaltstack"),
            ("prof report -i earl", "prof report -i earlier.data"),
        ] {
            terminal.press(typed).press("\t").shows(completed).press("\x15");
        }
    }
}
