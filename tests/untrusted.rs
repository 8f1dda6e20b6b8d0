//! What other users leave in root's way, and small files that ask for much.

use crate::support::{Sandbox, assert_has};

const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

#[test]
fn root_follows_no_link_and_opens_no_fifo_of_another_user() {
    needs!("root", "setpriv");
    let sandbox = Sandbox::new();
    sandbox.ok(&format!(
        "prof lock record -q -o good true; prof record -q -o samples sh -c 'seq 999999 | sort' >/dev/null
        mkdir guarded; cp good guarded/file; chmod 777 .
        {AS_NOBODY} sh -c 'ln -s guarded/file link; ln -s guarded folder; ln -s guarded/new dangling; mkfifo fifo'
        ln -s link chained"
    ));
    for command in [
        "record -o @ true",
        "inject -i good -o @",
        "flamegraph -i samples --format svg -o @",
        "export -i samples --format pprof -o @",
        "lock -i good --output @",
        "stat -o @ true",
        "trace -o @ true",
        "data convert -i good --force --to-sqlite @",
        "report -i @",
        "report -i good --kallsyms @",
        "agent --config @",
    ] {
        for path in ["link", "chained", "folder/file", "dangling", "fifo"] {
            let output = sandbox.run(&format!("timeout -s KILL 10 prof {}", command.replace('@', path)));
            let is_refused =
                ["another user's", "not a regular file"].iter().any(|why| output.stderr.contains(why));
            assert!(output.status == 1 && is_refused, "{command} with {path}: {}", output.stderr);
        }
    }
    assert_eq!(sandbox.ok("cmp good guarded/file; ls guarded").stdout, "file\n");
    // Links among a user's own things, and those of the user behind sudo, are no danger.
    sandbox.ok(&format!(
        "{AS_NOBODY} sh -c 'mkdir theirs; ln -s theirs own'; prof record -q -o own/perf.data true
        prof evlist -i own/perf.data; SUDO_UID=65534 prof evlist -i link"
    ));
}

#[test]
fn open_files_and_devices_can_be_named_in_a_user_namespace_too() {
    needs!("root", "setpriv", "unshare");
    let sandbox = Sandbox::new();
    let modes = sandbox.ok(&format!(
        "cp $PROF own; chmod 777 .; echo earlier >kept; prof record -q -o /dev/fd/3 true 3>>kept; stat -c %a kept kept.old
        prof data convert -i kept --to-sqlite /proc/self/cwd/all.db
        {AS_NOBODY} unshare -Ur bash -ec './own record -o /dev/null true; ./own record -o mine true; ./own evlist -i <(cat mine) >&2'"
    ));
    assert!(modes.stdout.starts_with("600\n") && sandbox.read("kept.old") == b"earlier\n");
}

#[test]
fn root_trusts_no_cache_that_another_user_can_write() {
    needs!("root", "gcc", "perf");
    let sandbox = Sandbox::with_chain();
    sandbox.ok("perf record -q -N -e cpu-clock:u -g ./chain 100; prof buildid-cache -a chain; rm chain");
    sandbox.samples("").expect("at least 50 samples have the stack: ... spin ...");
    sandbox.ok("chown 65534 ~/.debug");
    sandbox.samples("").expect("never spin");
    assert_has(&sandbox.run("prof buildid-cache -l").stderr, "another user can write to");
}

#[test]
fn a_script_imports_nothing_from_the_current_folder() {
    needs!("sampling", "python3");
    Sandbox::new().ok("for name in __future__ pickle struct; do echo 'open(\"ran\", \"w\")' >$name.py; done
        mkdir own; touch own/script.py; prof record -q true; prof script -s own/script.py; test ! -e ran");
}

fn record(kind: u32, words: &[u32]) -> Vec<u8> {
    bytemuck::cast_slice(&[&[kind, (8 + 4 * words.len() as u32) << 16], words].concat()).to_vec()
}

/// Reads a stream with one event and these records, under a cap on memory and time. Gives the messages.
fn read_under_caps(records: &[u8]) -> String {
    const ATTR: u32 = 64;
    let (sandbox, mut attr) = (Sandbox::new(), [0; 16]);
    (attr[0], attr[1]) = (1, 64);
    sandbox
        .write("perf.data", [b"PERFILE2", &16u64.to_ne_bytes()[..], &record(ATTR, &attr), records].concat());
    let output = sandbox.run("ulimit -v 3000000 -t 20; prof report");
    assert!(output.status == 0 || output.status == 1, "{}", output.stderr);
    output.stderr
}

#[test]
fn records_that_unpack_without_end_are_refused() {
    const COMPRESSED: u32 = 81;
    const FINISHED_ROUND: u32 = 68;
    let plain = [record(3, &[1; 1000]).repeat(4000), record(FINISHED_ROUND, &[])].concat();
    let packed = zstd::bulk::compress(&plain, 1).unwrap();
    let header = [COMPRESSED, (8 + packed.len() as u32) << 16];
    let messages = read_under_caps(&[bytemuck::cast_slice(&header), &packed[..]].concat().repeat(5000));
    assert_has(&messages, "unpacks to over 200 times its size");
}

#[test]
fn forks_cannot_multiply_mappings_without_end() {
    let map = |pid, page: u32| record(1, &[pid, pid, 0, page, 4096, 0, 0, 0, u32::from(b'/'), 0]);
    let parent = (1..20_000).flat_map(|page| map(1, page));
    let children = (2..50_000).flat_map(|pid| [record(7, &[pid, 1, pid, 1, 0, 0]), map(pid, 1)].concat());
    assert_has(&read_under_caps(&Vec::from_iter(parent.chain(children))), "mappings at once");
}
