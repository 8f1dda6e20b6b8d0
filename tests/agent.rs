//! `prof agent` on a cgroup of the test's own, and the viewing commands on its folder.

use crate::locks::{locks, time_under};
use crate::support::cgroup::Cgroup;
use crate::support::{Output, Sandbox, assert_has, tests_folder};

const WHOLE: &str = "with leaf count have the stack: count spin heavy|light work descend main ... _start";

/// Removes the first recordings of a busy program, and with them the first mention of its functions.
const LATER_RECORDINGS: &str = r#"start -F 199; await '(($(metric samples_total) > 100))'
    written() { metric 'recording_events_total{what="written"}'; }
    before=$(written); await '(($(written) > before))'; rm d/*.data
    before=$(metric samples_total); await '(($(metric samples_total) > before + 50))'; stop"#;

/// With `./chain`, and the functions of tests/programs/agent.sh.
struct Host {
    sandbox: Sandbox,
    cgroup: Cgroup,
}

impl Host {
    fn new() -> Self {
        Self { sandbox: Sandbox::with_chain(), cgroup: Cgroup::new() }
    }

    #[track_caller]
    fn ok(&self, script: &str) -> Output {
        self.sandbox.ok(&format!("export group={}; . $PROGRAMS/agent.sh; {script}", self.cgroup.0.display()))
    }

    fn recordings(&self) -> Vec<String> {
        self.ok("ls d").stdout.lines().map(str::to_owned).collect()
    }

    /// The weight of the samples that these flags choose.
    #[track_caller]
    fn milliseconds(&self, flags: &str) -> f64 {
        let stacks = self.ok(&format!("prof flamegraph --folded --no-inline -i d {flags}")).stdout;
        stacks.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>() / 1e6
    }

    /// A clock event also counts the time that a hypervisor takes, which a thread's CPU time leaves out.
    #[track_caller]
    fn expect_cpu_time(&self, flags: &str, expected: f64) {
        let found = self.milliseconds(flags);
        assert!(
            (0.8 * expected..1.4 * expected).contains(&found),
            "{found} ms for {flags}, and not {expected}"
        );
    }

    #[track_caller]
    fn expect_only_threads(&self, flags: &str, expected: &[&str]) {
        let threads = self.ok(&format!("prof script -i d -G -F comm {flags} | tr -d ' ' | sort -u")).stdout;
        assert_eq!(threads.split_whitespace().collect::<Vec<_>>(), expected, "{flags}");
    }
}

/// The unit's capabilities, as setpriv spells them.
pub fn capabilities() -> Vec<String> {
    let unit = std::fs::read_to_string(tests_folder().join("../packaging/prof-agent.service")).unwrap();
    let list = |key: &str| unit.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    assert_eq!(list("AmbientCapabilities="), list("CapabilityBoundingSet="));
    list("AmbientCapabilities=").split(' ').map(|name| name.replace("CAP_", "").to_lowercase()).collect()
}

/// What runs a command as the unit would.
pub fn as_nobody_with(capabilities: &[String]) -> String {
    let list = format!("-all,+{}", capabilities.join(",+"));
    format!(
        "setpriv --reuid 65534 --regid 65534 --clear-groups --no-new-privs --inh-caps {list} --ambient-caps {list} --bounding-set {list}"
    )
}

#[test]
fn samples_are_chosen_by_label_and_time_and_each_recording_stands_alone() {
    needs!("root", "perf");
    let host = Host::new();
    let (container, pod) = ("5a".repeat(32), "0b1c2d3e-0000-4111-8222-a1b2c3d4e5f6");
    let output = host.ok(&format!(
        r#"cp chain early; cp chain brief; cp chain outside; ./outside 300 &
        gcc $CFLAGS -pthread $(for name in spin heavy light work descend; do echo -D$name=late_$name; done) chain.c -o late
        printf 'freq = 499\n[label]\nenv = "test"\nzone = "a b"\n' >agent.toml; start --config agent.toml --label env=prod
        within web.service ./early 1500; date +@%s.%N >middle
        within kubepods/pod{pod}/{container} ./late 500
        within build.scope sh -c 'for run in $(seq 50); do ./brief 10; done'
        await '(($(metric samples_total) > 500))'; metrics; stop; rm early late brief"#
    ));
    // No sample falls between two recordings, or into both.
    let all = host.sandbox.samples("-i d --no-inline");
    assert_eq!(all.all.len() as f64, output.number_before(" samples of cpu-clock"));
    all.expect("at most 0 samples of thread outside");
    let whole = "have the stack: spin heavy|light work descend main ... _start";
    all.expect(&format!("at least 100 samples of thread brief {whole}"));
    let names = host.recordings();
    assert!(names.len() >= 3 && names.iter().all(|name| name.ends_with("s.data")), "{names:?}");
    let mut alone = 0;
    for name in &names {
        let samples = host.sandbox.samples(&format!("-i d/{name} --no-inline"));
        alone += samples.all.len();
        let perf = host.ok(&format!("perf script -i d/{name} -G -F comm")).stdout;
        assert!(perf.lines().map(str::trim).eq(samples.all.iter().map(|sample| &*sample.thread)), "{name}");
        assert!(samples.all.iter().all(|sample| all.all.contains(sample)), "{name}");
    }
    assert_eq!(alone, all.all.len());

    host.expect_cpu_time(
        "--where exe=early --where env=prod --where 'zone=a b' --where host=$(uname -n)",
        1500.0,
    );
    host.expect_cpu_time(&format!("--where pod={pod} --where container={container}"), 500.0);
    // Each was gone before the agent heard of it.
    host.expect_cpu_time("--where unit=build.scope --where exe=brief", 500.0);
    let ours = "--comms early,late,brief";
    host.expect_only_threads(&format!("{ours} --where cgroup=/$(basename $group)/web.service"), &["early"]);
    host.expect_only_threads(
        &format!("{ours} --where unit=web.service --where unit=build.scope"),
        &["brief", "early"],
    );
    host.expect_only_threads(&format!("{ours} --where pod= --where unit!=web.service"), &["brief"]);
    host.expect_only_threads(&format!("{ours} --until $(cat middle)"), &["early"]);
    host.expect_only_threads(&format!("{ours} --since $(cat middle) --until now"), &["brief", "late"]);
    assert_has(
        &host.ok("prof script -i d --where env=test").stderr,
        "no sample has env=test: there are prod",
    );
    assert_has(
        &host.sandbox.run("prof report -i d --until 1h").stderr,
        "no recording of that time: they reach from",
    );

    for view in ["report --stdio", "export --format speedscope -o -", "data convert --to-json /dev/stdout"] {
        let shown = host.ok(&format!("prof {view} -i d --since 1h --where exe=late")).stdout;
        assert!(shown.contains("spin") && !shown.contains("early"), "{view}: {shown}");
    }
    for sides in
        ["--base-where exe=early --where exe=late", "--base-until $(cat middle) --since $(cat middle)"]
    {
        let table = host.ok(&format!("prof diff -q -i d -s comm -t , {sides}")).stdout;
        let cell = |thread: &str, column: usize| {
            let row = table.lines().find(|row| row.ends_with(thread)).expect(&table);
            row.split(',').nth(column).unwrap().trim_matches([' ', '%']).parse().unwrap_or(0.0)
        };
        assert!(cell("early", 0) > 90.0 && cell("late", 0) == 0.0 && cell("late", 1) > 25.0, "{table}");
    }
    for line in
        ["prof_sampling_hertz 499.00", "# TYPE prof_cpu_seconds_total counter", "prof_whole_stacks_ratio "]
    {
        assert_has(&output.stdout, line);
    }
}

#[test]
fn a_killed_agents_recording_is_recovered_and_the_folder_keeps_its_limits() {
    needs!("root", "perf");
    let host = Host::new();
    let output = host.ok(r#"cp chain again; start -F 499 --interval 1h; within a ./chain 300
        await '(($(metric samples_total) >= 100))'; metric samples_total
        prof agent --dir d --cgroup $group --duration 1 || true
        kill -9 $agent; wait $agent || true; echo junk >d/00000007.part; echo mine >d/notes
        cp $(ls d/0* | head -1) d/00000000-20200101T000000Z-60s.data
        start -F 499 --max-age 1d; within a ./again 300; stop; perf script -i $(ls -S d/0000000[12]-* | head -1) >/dev/null"#);
    assert_has(&output.stderr, "another agent is writing there");
    assert_has(&output.stderr, ".part, which was left unfinished");
    let names = host.recordings();
    assert!(names.iter().all(|name| !name.ends_with(".part") && !name.starts_with("00000000")), "{names:?}");
    let samples = host.sandbox.samples("-i d");
    assert!(
        samples.all.len() >= output.stdout.trim().parse().unwrap() && !samples.warnings.contains("damaged")
    );
    for thread in ["chain", "again"] {
        samples.expect(&format!("at least 50 samples of thread {thread} {WHOLE}"));
    }

    // An empty recording has about 2 kB.
    host.ok(
        r#"start --max-size 5K; await '(($(metric recording_events_total{what=\"written\"}) >= 2))'; stop"#,
    );
    let (kept, bytes) = (host.recordings(), host.ok("cat d/*.data | wc -c").stdout);
    assert!(
        kept.len() >= 2 && kept[0] > names[names.len() - 2] && kept.contains(&"notes".to_owned()),
        "{kept:?}"
    );
    assert!(bytes.trim().parse::<u32>().unwrap() <= 5000, "{bytes}");
}

#[test]
fn past_its_budgets_it_samples_less_and_evicts_with_weights_and_stacks_still_right() {
    needs!("root");
    let host = Host::new();
    let output = host.ok(r#"cp chain warm; start -F 3200 --max-cpu 0.0001 --max-memory 10M
        within a ./warm 300; await '(($(metric sampling_hertz) < 3200))'
        within a ./chain 2000; await '(($(metric evictions_total) > 0))'; stop"#);
    assert_has(&output.stderr, "sampling at 800.0 Hz");
    host.expect_cpu_time("--where exe=chain", 2000.0);
    let samples = host.sandbox.samples("-i d");
    samples
        .expect("at most 4500 samples of thread chain")
        .expect(&format!("at least 99% of samples {WHOLE}"));
}

#[test]
fn it_outlasts_a_full_disk_and_a_cgroup_that_is_made_anew() {
    needs!("root", "unshare");
    let host = Host::new();
    host.sandbox.write(
        "full.sh",
        r#". $PROGRAMS/agent.sh; cp chain lost; mkdir disk $group/service; mount -t tmpfs -o size=1M,mode=700 none disk
        group=$group/service start -F 499 --dir disk; cat /dev/zero >disk/filler 2>/dev/null || true
        await 'grep -q "cannot write" log'; within service ./lost 200
        await '(($(metric lost_samples_total{cause=\"disk\"}) > 0))'
        rm disk/filler; rmdir $group/service; await 'grep -q "0 of 1 cgroup" log'
        mkdir $group/service; await 'grep -q "1 of 1 cgroup" log && grep -q "writing again" log'
        within service ./chain 400; stop; cp -r disk d"#,
    );
    assert_has(&host.ok("unshare -m bash -euo pipefail full.sh").stderr, "No space left on device");
    host.expect_cpu_time("--where exe=chain", 400.0);
    assert!(!host.sandbox.samples("-i d").warnings.contains("damaged"));
}

#[test]
fn waits_and_locks_are_summed_over_recordings_with_other_events() {
    needs!("root");
    let host = Host::new();
    host.ok("gcc $CFLAGS -pthread $PROGRAMS/locks.c -o locks; start -F 499; within a ./chain 300; stop
        start --off-cpu --locks; within idle.service sleep 2.5 & within a ./locks mutex 2>waited; within b ./locks mutex; wait $!; stop");
    host.expect_cpu_time("-e cpu-clock --where exe=chain", 300.0);
    let asleep = "-e offcpu-time --where unit=idle.service --where exe=sleep";
    assert!((2400.0..5000.0).contains(&host.milliseconds(asleep)), "{}", host.milliseconds(asleep));
    // Each recording has its part of a long sleep.
    let parts = host
        .ok("for part in d/*; do prof script -i $part --comms sleep | grep -c nanosleep || true; done")
        .stdout;
    assert!(parts.lines().filter(|count| *count != "0").count() >= 2, "{parts}");

    let all = locks(&host.ok("prof lock --json -i d --where cgroup=/$(basename $group)/a"));
    let (output, total) = (host.ok("cat waited >&2"), all[0]["total_ns"].as_f64().unwrap());
    assert!((total / output.number_before(" ns waited") - 1.0).abs() < 0.1, "{total}: {}", output.stderr);
    assert!(
        all[0]["type"] == "mutex" && time_under(&all[0], "holder", "slow_holder") > 0.5 * total,
        "{}",
        all[0]
    );
}

#[test]
fn each_recording_names_pythons_functions_anew() {
    needs!("root", "/usr/bin/python3");
    let host = Host::new();
    host.sandbox.write("busy.py", "def busy():\n    while True:\n        sum(range(1000))\n\nbusy()\n");
    host.ok(&format!("within a /usr/bin/python3 busy.py & {LATER_RECORDINGS}"));
    host.sandbox
        .samples("-i d")
        .expect("at least 90% of samples have the stack: ... busy <module* ... _start");
}

#[test]
fn each_recording_names_generated_code_anew() {
    needs!("root", "node");
    let host = Host::new();
    host.sandbox
        .write("busy.js", "function busy() { for (let n = 1; n != 0; ) n = (n * 3) % 7; }\nbusy();\n");
    host.ok(&format!(
        "within a node --perf-basic-prof --interpreted-frames-native-stack --no-logfile-per-isolate --logfile=/dev/null busy.js & {LATER_RECORDINGS}
        rm /tmp/perf-$(cat $group/a/cgroup.procs).map"
    ));
    host.sandbox.samples("-i d").expect("at least 20 samples have the stack: ... JS:busy* ...");
}

/// The target is root's, and only root may read it. Its library has been deleted, as by an upgrade.
#[test]
fn the_units_capabilities_suffice_and_each_is_needed() {
    needs!("root", "setpriv");
    let (host, all) = (Host::new(), capabilities());
    let mut script = r#"gcc $CFLAGS -shared -fPIC -pthread -Dmain=run chain.c -o libchain.so; cp $PROF prof
        echo 'int run(int, char **); int main(int count, char **words) { return run(count, words); }' >app.c
        gcc $CFLAGS app.c ./libchain.so -o app; chmod 700 app; mkdir $group/a; chmod 755 $group
        within a ./app 600000 & within a dd if=/dev/zero of=/dev/null bs=1M &
        await 'grep -qs libchain $(sed "s|.*|/proc/&/maps|" $group/a/cgroup.procs) /dev/null'; rm libchain.so
        "#
    .to_owned();
    let lacking = || all.iter().map(String::as_str).chain(["nothing"]);
    for name in lacking() {
        let others: Vec<_> = all.iter().filter(|other| *other != name).cloned().collect();
        script += &format!(
            "install -d -o 65534 {name}; XDG_CACHE_HOME=$PWD/{name} {} ./prof agent --dir {name}/d -G $group -F 199 \
                --max-cpu 100 --metrics 127.0.0.1:0 2>{name}.log & {name}=$!\n",
            as_nobody_with(&others)
        );
    }
    for name in lacking() {
        script += &format!(
            r#"await '! kill -0 ${name} || {{ grep -qs "recording into" {name}.log && (($(metric samples_total {name}.log) > 200)); }}'
            kill ${name} || true; wait ${name} || true
            "#
        );
    }
    host.ok(&(script + "echo 1 >$group/cgroup.kill; rm app"));
    let flaw = |name: &str| {
        let log = String::from_utf8(host.sandbox.read(&format!("{name}.log"))).unwrap();
        if !log.contains("its BPF program") || log.contains("kernel frames have no names") {
            return Some(log);
        }
        let stacks = host.ok(&format!("prof flamegraph --folded --no-inline -i {name}/d")).stdout;
        let has = |part: &str| stacks.lines().any(|stack| stack.contains(part));
        (!has(";main;run;descend;work;heavy;spin ") || !has(";vfs_read")).then_some(log + &stacks)
    };
    assert_eq!(flaw("nothing"), None);
    let setting =
        |name: &str| host.ok(&format!("cat /proc/sys/kernel/{name}")).stdout.trim().parse::<i32>().unwrap();
    let shows_kernel_to_all = setting("kptr_restrict") == 0 && setting("perf_event_paranoid") <= 1;
    for name in all.iter().filter(|name| !(*name == "syslog" && shows_kernel_to_all)) {
        assert!(flaw(name).is_some(), "the agent does without {name}");
    }
}

#[test]
fn bad_settings_are_refused_with_their_place() {
    needs!("sampling");
    let sandbox = Sandbox::new();
    sandbox.ok(r#"echo 'freq = 19
        max-agee = "1d"' >key.toml; echo 'max_size = 5' >value.toml; echo 'locks = "yes"' >kind.toml; echo 'dir = /x' >syntax.toml
        echo 'label.unit = "x"' >label.toml; mkdir -m 777 open; prof record -q true"#);
    let shipped = "agent --config $PROGRAMS/../../packaging/agent.toml --dir d -G no/such";
    sandbox.expect_refusals(&[
        ("agent --config key.toml", "line 2: max-agee: there is no such key, but there is max-age"),
        ("agent --config value.toml", "line 1: max_size: expected a size with its unit"),
        ("agent --config kind.toml", "locks: expected true or false"),
        ("agent --config syntax.toml", "cannot use syntax.toml: line 1"),
        ("agent --config label.toml", "the agent sets unit by itself"),
        ("agent --config absent.toml", "cannot use absent.toml"),
        (shipped, "there is no cgroup no/such"),
        ("agent -G no/such --dir open", "another user can write to"),
        ("agent -G no/such --max-memory 1M", "at least 10M"),
        ("report --where exe=true", "are for the recordings of `prof agent`"),
        ("flamegraph --since 1h -- true", "need an agent's recordings"),
        ("script -i open --since 1h --until 2h", "the range is empty"),
        ("diff -i open", "say what the baseline is"),
    ]);
}
