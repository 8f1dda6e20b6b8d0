//! The agent's uploads, and reading them back. The folder that they came from gives the profile to expect.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use regex_lite::Regex;
use serde_json::Value;

use crate::support::cgroup::Cgroup;
use crate::support::{Sandbox, assert_has};

/// Would end a string, a statement or a parameter, if it were ever taken for one.
const ODD_LABEL: &str = r"x'); DROP TABLE prof_v1_samples; -- \ {a:String} &b=%27 é";
const TABLES: [&str; 3] = ["prof_v1_samples", "prof_v1_stacks", "prof_v1_frames"];

/// `cargo xtask test` puts them there.
fn clickhouse_tool(path: &str) -> String {
    format!("{}/.cache/prof-dev/clickhouse/{path}", std::env::home_dir().unwrap().display())
}

#[track_caller]
fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The answer, if it is a success.
fn post(url: &str, body: &str) -> Result<String, String> {
    let client: ureq::Agent =
        ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
    let mut response = client.post(url).send(body).map_err(|error| error.to_string())?;
    let text = response.body_mut().read_to_string().unwrap().trim_end().to_owned();
    if response.status().is_success() { Ok(text) } else { Err(text) }
}

/// Each differs from the others.
fn free_ports<const COUNT: usize>() -> [u16; COUNT] {
    [(); COUNT]
        .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
        .each_ref()
        .map(|listener| listener.local_addr().unwrap().port())
}

impl Sandbox {
    fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Starts one of tests/programs/servers.py, in a folder of that name. Gives its host and port.
    fn serve(&self, kind: &str) -> String {
        let modules = clickhouse_tool("python");
        self.ok(&format!("mkdir -p {kind}; PYTHONPATH='{modules}' python3 -B $PROGRAMS/servers.py {kind} {kind} >{kind}.log 2>&1 &"));
        wait_until("the server listens", || self.text(&format!("{kind}/port")).ends_with('\n'));
        format!("127.0.0.1:{}", self.text(&format!("{kind}/port")).trim())
    }

    /// By stack, the weight that a source has with these flags.
    #[track_caller]
    fn folded(&self, source: &str, flags: &str) -> BTreeMap<String, u64> {
        let folded =
            self.ok(&format!("prof export --format folded --no-inline -i '{source}' {flags}")).stdout;
        // The server has no pids.
        let folded = Regex::new(r"\[JIT\] tid \d+").unwrap().replace_all(&folded, "[JIT]");
        let mut weights = BTreeMap::new();
        for (stack, weight) in folded.lines().map(|line| line.rsplit_once(' ').unwrap()) {
            *weights.entry(stack.to_owned()).or_default() += weight.parse::<u64>().unwrap();
        }
        assert!(!weights.is_empty());
        weights
    }
}

/// A cgroup of the test's own, with programs to run in it, and agents that watch it.
struct Host {
    sandbox: Sandbox,
    cgroup: Cgroup,
}

impl std::ops::Deref for Host {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Host {
    /// With `./chain`, and a copy whose thread and functions have odd names.
    fn new() -> Self {
        let sandbox = Sandbox::with_chain();
        let [heavy, light, work] = Sandbox::odd_functions().map(|name| name.replace(r"\x1b", "\x1b"));
        sandbox.write("label", ODD_LABEL);
        sandbox.ok(&format!(
            r#"objcopy -g --redefine-sym 'heavy={heavy}' --redefine-sym 'light={light}' --redefine-sym 'work={work}' chain $'odd\';\e\xff'"#
        ));
        Self { sandbox, cgroup: Cgroup::new() }
    }

    /// Starts an agent that writes to this folder, and waits until it records. Its pid goes to `FOLDER.pid`.
    fn start(&self, folder: &str, flags: &str) {
        let before = self.files(folder, ".part");
        self.ok(&format!(
            "prof agent --dir {folder} -G {} -F 499 --interval 1s --max-cpu 100 {flags} 2>>{folder}.log & echo $! >{folder}.pid",
            self.cgroup.0.display()
        ));
        wait_until("the agent records", || {
            self.files(folder, ".part").iter().any(|name| !before.contains(name))
        });
    }

    fn work(&self, script: &str) {
        self.ok(&format!("echo $$ >{}/cgroup.procs; {script}", self.cgroup.0.display()));
    }

    fn stop(&self, folder: &str, signal: &str) {
        self.ok(&format!("kill -{signal} $(cat {folder}.pid)"));
        let status = format!("/proc/{}/status", self.text(&format!("{folder}.pid")).trim());
        let has_ended = |status: String| status.contains("zombie") && status.contains("Threads:\t1\n");
        wait_until("the agent has ended", || std::fs::read_to_string(&status).map_or(true, has_ended));
    }

    fn files(&self, folder: &str, ending: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(folder)).into_iter().flatten();
        entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .filter(|name| name.ends_with(ending))
            .collect()
    }

    /// Stops the agent once these servers have all that has been recorded so far.
    fn drain(&self, folder: &str, servers: &[&str]) {
        let number = |name: &String| name[..8].parse::<u64>().unwrap();
        let open = self.files(folder, ".part");
        wait_until("those recordings are finished", || {
            open.iter().all(|name| !self.path(folder).join(name).exists())
        });
        let last = self.files(folder, ".data").iter().map(number).max().unwrap();
        for server in servers {
            let marks = format!("{folder}/.sent-v1/{server}");
            wait_until("the server has all", || {
                self.files(&marks, ".data").iter().any(|name| number(name) >= last)
            });
        }
        self.stop(folder, "TERM");
    }

    /// What the mock of Pyroscope has got: by id, a profile's file and labels, and how often it came.
    fn pushed(&self) -> BTreeMap<String, (Value, usize)> {
        let mut all = BTreeMap::new();
        for line in self.text("pyroscope/profiles").lines() {
            let profile: Value = serde_json::from_str(line).unwrap();
            let bytes =
                |profile: &Value| self.read(&format!("pyroscope/{}", profile["file"].as_str().unwrap()));
            let (first, times) = all.entry(profile["id"].to_string()).or_insert((profile.clone(), 0));
            assert_eq!((bytes(first), &first["labels"]), (bytes(&profile), &profile["labels"]));
            *times += 1;
        }
        all
    }

    /// What `go tool pprof` makes of those that have these labels, each taken once.
    fn pprof(&self, labels: &[(&str, &str)], flags: &str) -> String {
        let chosen = self
            .pushed()
            .into_values()
            .filter(|(profile, _)| labels.iter().all(|&(name, value)| profile["labels"][name] == value));
        let files: Vec<_> = chosen.map(|(profile, _)| profile["file"].as_str().unwrap().to_owned()).collect();
        self.ok(&format!(
            "cd pyroscope; go tool pprof -symbolize=none -nodefraction=0 -unit=ns {flags} {}",
            files.join(" ")
        ))
        .stdout
    }
}

fn metric(port: u16, name: &str, server: &str) -> u64 {
    let client: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let text = client
        .get(format!("http://127.0.0.1:{port}/metrics"))
        .call()
        .unwrap()
        .body_mut()
        .read_to_string()
        .unwrap();
    let start = format!("prof_{name}{{server=\"{server}\"}} ");
    text.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok()).expect(&text)
}

#[test]
fn clickhouse_gives_each_view_what_the_folder_gives() {
    needs!("root", "gcc", "node", "perf", "/usr/bin/python3", &clickhouse_tool("python"));
    let host = Host::new();
    let url = format!("http://{}/?database=fleet", host.serve("clickhouse"));
    let sql = |statement: &str| post(&url, statement).unwrap();
    post(url.split('?').next().unwrap(), "CREATE DATABASE fleet").unwrap();
    assert_has(&host.run(&format!("prof report --since 1h -i '{url}'")).stderr, "no agent has written there");

    host.start(
        "d",
        &format!(r#"--clickhouse '{url}' --off-cpu --label release=1 --label "note=$(cat label)""#),
    );
    host.work("./chain 1100 5; ./odd* 200; sleep 0.1; dd if=/dev/zero of=/dev/null bs=1M count=2000");
    host.drain("d", &["clickhouse"]);
    // The ranges must part on a second that no recording spans.
    let middle = host.ok("sleep 1; date +@%s").stdout.trim().to_owned();
    host.start("d", &format!("--clickhouse '{url}' --label release=2"));
    host.work(
        r#"./chain 300 5
           /usr/bin/python3 -c $'import time\ndef crunch():\n  while time.process_time() < 0.5: sum(range(999))\ncrunch()'
           node --perf-basic-prof --no-logfile-per-isolate --logfile=/dev/null -e 'function churn() { for (let i = 0; i < 1e6; i++) globalThis.last = i }
               while (process.cpuUsage().user < 6e5) churn()' & echo $! >node.pid; wait"#,
    );
    host.drain("d", &["clickhouse"]);
    host.ok("rm /tmp/perf-$(cat node.pid).map");
    assert_has(&host.text("d.log"), "made prof's tables");

    for flags in [
        "--since 1h",
        "--since 1h -e offcpu-time",
        &format!("--since {middle}"),
        &format!("--until {middle}"),
        r#"--where "note=$(cat label)""#,
        "--where note= --where release=1 --where release=2",
        "--where release!=2 --where exe=chain",
    ] {
        assert_eq!(host.folded(&url, flags), host.folded("d", flags), "{flags}");
    }
    let stacks = String::from_iter(host.folded(&url, "").into_keys());
    [&Sandbox::odd_functions()[2], ";crunch", ";JS:churn"].iter().for_each(|name| assert_has(&stacks, name));

    // Only the name of the source may differ. These show the number of samples, and not only their weight.
    for command in [
        "report --stdio -n --no-inline -g none --sort comm,dso,symbol".to_owned(),
        "diff --where release=2 --base-where release=1".to_owned(),
        format!("diff --since {middle} --base-until {middle}"),
    ] {
        let [summed, whole] = [&url, "d"].map(|source| {
            let text = host.ok(&format!("prof {command} -i '{source}'")).stdout.replace(&url, "d");
            let mut lines = Vec::from_iter(
                text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")),
            );
            // Code without a symbol has its address only in the folder.
            lines.retain(|line| {
                line.contains("amples") || ["spin", "heavy", "light"].iter().any(|name| line.ends_with(name))
            });
            lines.sort();
            lines
        });
        assert!(whole.iter().any(|line| line.contains("spin")));
        assert_eq!(summed, whole, "{command}");
    }

    let periods = host
        .ok("for file in d/*.data; do perf script -i $file -G -F period,event; done | grep cpu-clock")
        .stdout;
    let periods = Vec::from_iter(
        periods.lines().map(|line| line.split_whitespace().next().unwrap().parse::<u64>().unwrap()),
    );
    assert_eq!(
        sql(
            "SELECT sum(arraySum(counts)), sum(arraySum(weights)) FROM prof_v1_samples FINAL WHERE event = 'cpu-clock'"
        ),
        format!("{}\t{}", periods.len(), periods.iter().sum::<u64>())
    );
    let picture = host
        .ok(&format!("prof flamegraph -i '{url}' -o x.svg; prof flamegraph -i '{url}' -o x.html; cat x.svg"))
        .stdout;
    assert_has(&picture, &format!("{} samples of cpu-clock", periods.len()));
    let manual =
        include_str!("../docs/fleet.md").split("```sql").nth(1).unwrap().split("```").next().unwrap();
    assert!(sql(manual).starts_with("exe=chain\t"));

    // Each of the two runs has sent a stack once, however many of its recordings had it.
    let sent: u64 = host
        .text("clickhouse/inserts")
        .lines()
        .filter_map(|line| line.strip_prefix("prof_v1_stacks ")?.split(' ').next()?.parse::<u64>().ok())
        .sum();
    let used = sql(
        "SELECT uniqExact(has(labels, 'release=1'), stack) FROM prof_v1_samples ARRAY JOIN stacks AS stack",
    );
    assert!(sent == used.parse::<u64>().unwrap(), "{sent} {used}");
    assert_eq!(
        sql("SELECT count() FROM prof_v1_stacks FINAL"),
        sql("SELECT uniqExact(arrayJoin(stacks)) FROM prof_v1_samples")
    );
    let statements = host.text("clickhouse/statements");
    assert!(!statements.contains("DROP TABLE") && !statements.contains("onerror"));

    let total: u64 = host.folded(&url, "").values().sum();
    sql("TRUNCATE TABLE prof_v1_frames");
    assert_has(&host.ok(&format!("prof report --stdio -i '{url}'")).stderr, "(100%), shown as [unknown]");
    assert_eq!(host.folded(&url, "").values().sum::<u64>(), total);
}

#[test]
fn an_outage_lost_answers_and_a_kill_lose_nothing_and_count_nothing_twice() {
    needs!("root", "gcc", "go", "python3", &clickhouse_tool("python"));
    let (host, servers, [port]) = (Host::new(), ["clickhouse", "pyroscope"], free_ports());
    let [clickhouse, pyroscope] = servers.map(|kind| format!("http://{}", host.serve(kind)));
    for statement in host.ok("prof agent --clickhouse-schema").stdout.split_terminator(";\n") {
        post(&clickhouse, statement).unwrap();
    }
    // Merges would remove the repeats that reading must pass over.
    post(&clickhouse, "SYSTEM STOP MERGES prof_v1_samples").unwrap();
    let flags = format!("--clickhouse {clickhouse} --pyroscope {pyroscope} --metrics 127.0.0.1:{port}");
    let unanswered = |kind: &&str| host.text(&format!("{kind}/answers")).matches("none").count();

    host.ok("touch {clickhouse,pyroscope}/down");
    host.start("d", &flags);
    host.work("./chain 1200");
    for server in servers {
        wait_until("recordings pile up", || {
            metric(port, "uploads_waiting", server) >= 2 && metric(port, "upload_failures_total", server) >= 2
        });
    }
    host.ok("touch {clickhouse,pyroscope}/mute; rm */down");
    wait_until("a batch has come twice", || servers.iter().all(|kind| unanswered(kind) >= 2));
    host.ok("touch {clickhouse,pyroscope}/stall; rm */mute");
    host.work("./chain 300 3");
    wait_until("both hold back an answer", || {
        servers.iter().all(|kind| host.path(kind).join("stalled").exists())
    });
    host.stop("d", "KILL");
    host.ok("rm */stall");

    host.start("d", &flags);
    host.work("./chain 300 7");
    host.drain("d", &servers);
    let expected = host.folded("d", "");
    assert_eq!(host.folded(&clickhouse, ""), expected);
    let rows = |mode: &str| {
        post(&clickhouse, &format!("SELECT count() FROM prof_v1_samples {mode}"))
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    assert!(rows("") > rows("FINAL"));
    assert!(host.pushed().values().any(|&(_, times)| times > 1));
    assert_has(&host.pprof(&[], "-top"), &format!("100% of {}ns total", expected.values().sum::<u64>()));
    assert_eq!(host.text("d.log").matches("recordings wait on disk for ClickHouse").count(), 1);

    // A later run sends none of it again.
    let logs = || [host.text("clickhouse/inserts"), host.text("pyroscope/profiles")];
    let before = logs();
    host.start("d", &flags);
    host.drain("d", &servers);
    assert_eq!(logs(), before);
}

#[test]
fn what_no_server_will_have_is_counted() {
    needs!("root", "gcc", "python3");
    let (host, [port]) = (Host::new(), free_ports());
    let url = format!("http://{}", host.serve("pyroscope"));
    host.ok("touch pyroscope/strict");
    host.start("d", &format!("--pyroscope {url} --metrics 127.0.0.1:{port} --max-age 3s"));
    host.work("./chain 100");
    wait_until("one is refused", || metric(port, "uploads_refused_total", "pyroscope") >= 1);
    host.ok("touch pyroscope/down");
    host.work("./chain 100");
    wait_until("one is deleted", || metric(port, "uploads_deleted_unsent_total", "pyroscope") >= 1);
    host.ok("rm pyroscope/{down,strict}");
    wait_until("it goes on", || {
        host.work("./chain 100");
        !host.text("pyroscope/profiles").is_empty()
    });
    host.stop("d", "TERM");
    assert_has(&host.text("d.log"), "outside of ingestion window");
    assert_has(&host.text("d.log"), "1 recording so far deleted before Pyroscope had it");
    let recordings = host.files("d", ".data");
    assert!(host.files("d/.sent-v1/pyroscope", "").iter().all(|mark| recordings.contains(mark)));
}

#[test]
fn pyroscope_gets_profiles_over_tls_that_is_verified_with_secrets_that_are_not_shown() {
    needs!("root", "gcc", "go", "openssl", "python3");
    let host = Host::new();
    host.ok(r#"new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "$@"; }
           for name in ca other; do new -subj /CN=$name -keyout $name.key -out $name.pem; done
           new -subj /CN=server -CA ca.pem -CAkey ca.key -keyout key -out certificate \
               -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
           mkdir pyroscope; cat key certificate >pyroscope/tls.pem
           printf 'Basic %s' "$(printf 'me@shop:s3cret: é' | base64)" >pyroscope/credentials
           echo 'wr0ng-one' >password"#);
    let place = host.serve("pyroscope");
    let by_name = place.replace("127.0.0.1", "localhost");
    for (arguments, message) in [
        (format!("-i https://{place}"), "name that with --ca-file"),
        (format!("-i https://{place} --ca-file other.pem"), "invalid peer certificate"),
        (format!("-i https://{by_name} --ca-file ca.pem"), "not valid for name"),
    ] {
        host.expect_refusals(&[(&format!("report --since 1h {arguments}"), message)]);
    }
    assert_eq!(host.text("pyroscope/answers"), "");

    let flags = "--ca-file ca.pem --pyroscope-password-file password --off-cpu -vv";
    host.start(
        "d",
        &format!(
            r#"--pyroscope 'https://me%40shop@{place}/?tenant=team-a' {flags} --label "note=$(cat label)""#
        ),
    );
    host.work("./chain 600 5; ./odd* 200; sleep 0.1");
    wait_until("the password is refused", || {
        host.text("d.log").contains("it answered 401: refused: Basic ***")
    });
    host.ok(r"printf 's3cret: é\r\n' >new; mv new password");
    host.drain("d", &["pyroscope"]);
    host.ok("! grep -r -a -e s3cret -e wr0ng -e bWVAc2hvcD d d.log");

    for (profile, times) in host.pushed().values() {
        assert_eq!(
            (&profile["tenant"], &profile["labels"]["note"], *times),
            (&"team-a".into(), &ODD_LABEL.into(), 1)
        );
    }
    let folded = host.folded("d", "--where exe=chain");
    let top = host.pprof(&[("__name__", "process_cpu"), ("service_name", "chain")], "-top");
    assert_has(&top, "Type: cpu\n");
    assert_has(&top, &format!("100% of {}ns total", folded.values().sum::<u64>()));
    let heavy: u64 =
        folded.iter().filter(|(stack, _)| stack.contains(";heavy")).map(|(_, weight)| weight).sum();
    assert_has(top.lines().find(|line| line.ends_with(" heavy")).unwrap(), &format!(" {heavy}ns "));
    let blocked: u64 = host.folded("d", "-e offcpu-time").values().sum();
    assert_has(&host.pprof(&[("__name__", "offcpu")], "-top"), &format!("100% of {blocked}ns total"));
}

/// The same columns and keys, without what Debian's server is too old for.
fn plain(schema: &str) -> String {
    let changes = [
        (r" CODEC\(.*\)", ""),
        (r"LowCardinality\((\w+)\)", "$1"),
        (r",\n +INDEX .*", ""),
        (r"\nTTL .*\nSETTINGS .*;", ";"),
    ];
    changes.iter().fold(schema.to_owned(), |text, (old, new)| {
        Regex::new(old).unwrap().replace_all(&text, *new).into_owned()
    })
}

#[test]
fn two_agents_write_to_two_shards_of_a_real_server() {
    let server = clickhouse_tool("usr/sbin/clickhouse-server");
    needs!("root", "gcc", &server);
    let (host, [first, second, native @ ..]) = (Host::new(), free_ports::<4>());
    let shards = native
        .map(|port| format!("<shard><replica><host>127.0.0.1</host><port>{port}</port></replica></shard>"))
        .concat();
    let user = |name: &str, password: &str, profile: &str| {
        format!(
            "<{name}><password>{password}</password><networks><ip>127.0.0.1</ip></networks><profile>{profile}</profile><quota>default</quota></{name}>"
        )
    };
    let users = [
        user("default", "", "default"),
        user("agent", "s3cret", "default"),
        user("reader", "0ther", "reading"),
    ]
    .concat();
    for (http, native) in [first, second].into_iter().zip(native) {
        host.write(
            &format!("{http}.xml"),
            format!(
                "<yandex><logger><level>warning</level><console>1</console></logger><path>./{http}/</path>
                 <listen_host>127.0.0.1</listen_host><http_port>{http}</http_port><tcp_port>{native}</tcp_port>
                 <mark_cache_size>10000000</mark_cache_size><remote_servers><fleet>{shards}</fleet></remote_servers>
                 <users_config>{http}.xml</users_config><users>{users}</users><quotas><default/></quotas>
                 <profiles><default/><reading><readonly>1</readonly></reading></profiles></yandex>"
            ),
        );
        host.ok(&format!("'{server}' --config-file={http}.xml >{http}.log 2>&1 &"));
    }
    let schema = plain(&host.ok("prof agent --clickhouse-schema").stdout);
    let manual =
        include_str!("../docs/fleet.md").lines().filter(|line| line.contains("ENGINE = Distributed"));
    let sql = |port: u16, database: &str, statement: &str| {
        post(&format!("http://127.0.0.1:{port}/?database={database}"), statement)
    };
    for port in [first, second] {
        wait_until("the server answers", || sql(port, "default", "CREATE DATABASE shard").is_ok());
        schema.split_terminator(";\n").for_each(|statement| _ = sql(port, "shard", statement).unwrap());
        sql(port, "shard", "SYSTEM STOP MERGES").unwrap();
        manual.clone().for_each(|statement| _ = sql(port, "default", statement).unwrap());
    }

    host.ok("echo s3cret >password");
    let flags = |name: &str, port: u16| {
        format!(
            "--label host={name} --clickhouse http://agent@127.0.0.1:{port} --clickhouse-password-file password"
        )
    };
    host.start("one", &flags("one", first));
    host.start("two", &flags("two", second));
    // A batch's shard is a matter of chance.
    wait_until("both shards have rows of each table", || {
        host.work("./chain 300 5; ./odd* 100");
        let has_rows =
            |port, table: &str| sql(port, "shard", &format!("SELECT count() FROM {table}")).unwrap() != "0";
        TABLES.iter().all(|table| has_rows(first, table) && has_rows(second, table))
    });
    ["one", "two"].iter().for_each(|folder| host.drain(folder, &["clickhouse"]));
    // All of one host's comes again, through the other server.
    host.ok("rm -r one/.sent-v1");
    host.start("one", &flags("one", second));
    host.drain("one", &["clickhouse"]);
    let rows = |mode: &str| {
        sql(first, "default", &format!("SELECT count() FROM prof_v1_samples {mode}"))
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    assert!(rows("") > rows("FINAL"));

    let url = format!("http://reader@127.0.0.1:{first}");
    host.ok("echo 0ther >reader");
    let summed = |flags: &str| host.folded(&url, &format!("--clickhouse-password-file reader {flags}"));
    let [mut both, two] = ["one", "two"].map(|folder| host.folded(folder, ""));
    assert_eq!(summed("--where host=one"), both);
    assert_eq!(summed("--where host!=one --where pod="), two);
    two.into_iter().for_each(|(stack, weight)| *both.entry(stack).or_default() += weight);
    assert_eq!(summed(""), both);
    let diff = format!("prof diff -i {url} --since 1h --where host=two --base-where host=one");
    assert_has(&host.ok(&format!("PROF_CLICKHOUSE_PASSWORD=0ther {diff}")).stdout, "spin");
    assert_has(&host.run(&diff).stderr, "or set PROF_CLICKHOUSE_PASSWORD");
    let refused = host.run(&format!("PROF_CLICKHOUSE_PASSWORD=wr0ng {diff}")).stderr;
    assert!(refused.contains("it answered 401") && !refused.contains("wr0ng"), "{refused}");
}

#[test]
fn a_wrong_address_or_secret_is_refused_with_its_fix() {
    let (sandbox, [port]) = (Sandbox::new(), free_ports());
    let (place, exposed) =
        (format!("127.0.0.1:{port}"), "name a file that holds it with --clickhouse-password-file");
    sandbox.write("settings.toml", format!("pyroscope = 'http://me:s3cret@{place}'"));
    sandbox.ok(r"printf 's3cret\nmore\n' >two-lines; touch empty");
    for (arguments, message) in [
        (format!("agent --dir d --clickhouse http://me:s3cret@{place}"), exposed),
        (format!("agent --dir d --clickhouse 'http://me:s3cret/?#@{place}'"), exposed),
        (format!("agent --dir d --clickhouse 'http://{place}/?password=s3cret'"), exposed),
        (format!("agent --dir d --clickhouse me:s3cret@{place}"), "write it as https://"),
        ("agent --dir d --config settings.toml".to_owned(), "or set PROF_PYROSCOPE_PASSWORD"),
        (
            format!("agent --dir d --pyroscope 'http://{place}/?token=s3cret'"),
            "a parameter that prof does not know",
        ),
        (
            format!("agent --dir d --pyroscope http://{place} --pyroscope-password-file two-lines"),
            "on one line",
        ),
        (
            format!("agent --dir d --pyroscope http://{place} --pyroscope-password-file missing"),
            "password from missing",
        ),
        (format!("agent --dir d --pyroscope https://{place} --ca-file empty"), "it has none in PEM"),
        ("agent --dir d --ca-file empty".to_owned(), "needs --clickhouse or --pyroscope"),
        (format!("flamegraph -i http://me:s3cret@{place}"), exposed),
        (format!("diff -i http://me:s3cret@{place} --base-where a=b"), exposed),
        (format!("evlist -i http://me:s3cret@{place}"), "needs a recording"),
        (format!("report -i tcp://{place}"), "write it as https://"),
        (format!("report -i http://{place} --since 1h"), "Connection refused"),
        (format!("report -i http://{place} --pid 1"), "choose with --since, --until and --where"),
        (format!("report -i http://{place} --sort pid"), "has no records, pids"),
        (format!("lock -i http://{place}"), "flamegraph -e lock-wait"),
        (format!("annotate -i http://{place}"), "read the agent's folder"),
    ] {
        let output = sandbox.run(&format!("prof {arguments}"));
        assert!(
            output.status == 1 && output.stderr.lines().count() == 1 && !output.stderr.contains("s3cret"),
            "{}",
            output.stderr
        );
        assert_has(&output.stderr, message);
    }
    assert!(!sandbox.path("d").exists());
}
