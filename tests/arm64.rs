//! prof on arm64. One guest runs tests/programs/arm64-guest.sh for all these tests, which judge what it left.

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::support::portable::{expect_c_lock, expect_c_stacks, expect_go_stacks};
use crate::support::{Output, Sandbox, assert_has, has_all};

const SCRIPT: &str = r#"
    cc() { aarch64-linux-gnu-gcc -o "$1" "$PROGRAMS/$2" "${@:3}"; }
    cc idle idle.c
    cc plain portable.c $CFLAGS -pthread
    cc signed portable.c $CFLAGS -pthread -fno-omit-frame-pointer -mbranch-protection=standard -static
    cc bare portable.c $CFLAGS -pthread -fno-omit-frame-pointer -mbranch-protection=standard \
        -g0 -fno-asynchronous-unwind-tables -fno-unwind-tables
    cc probed-O0 probed.c -g -O0
    cc probed-O2 probed.c -g -O2 -mbranch-protection=standard
    cc convention convention.c -g -O2 -idirafter /usr/include/x86_64-linux-gnu
    CC=aarch64-linux-gnu-gcc CGO_ENABLED=1 GOARCH=arm64 go build "$PROGRAMS/switches.go"
    cp "$PROGRAMS/arm64-guest.sh" run.sh
    boot() { bash "$PROGRAMS/../../xtask/guest/arm64.sh" .; }
    # Under emulation a kernel now and then panics by itself.
    { boot || boot; } >&2
    tar -c ."#;

/// The guest's folder as an archive, since nothing would remove a folder that a static held.
static RESULTS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let sandbox = Sandbox::new();
    eprint!("{}", sandbox.ok(&format!("{SCRIPT} >../results.tar")).stderr);
    sandbox.read("../results.tar")
});

/// A sandbox with that folder's files, unless something that the guest needs is missing.
fn results() -> Option<Sandbox> {
    has_all(&["$ARM64_GUEST", "qemu-system-aarch64", "aarch64-linux-gnu-gcc", "go"]).then(|| {
        let sandbox = Sandbox::new();
        tar::Archive::new(&RESULTS[..]).unpack(sandbox.path("")).unwrap();
        sandbox
    })
}

fn outcome(sandbox: &Sandbox, name: &str) -> Output {
    let text = |end: &str| String::from_utf8(sandbox.read(&format!("{name}.{end}"))).unwrap();
    Output { status: text("status").trim().parse().unwrap(), stdout: text("out"), stderr: text("err") }
}

#[track_caller]
fn success(sandbox: &Sandbox, name: &str) -> Output {
    let output = outcome(sandbox, name);
    assert_eq!(output.status, 0, "{name}: {}", output.stderr);
    output
}

/// The values of each hit.
#[track_caller]
fn hits(sandbox: &Sandbox, name: &str) -> Value {
    let values = |mut hit: Value| {
        hit["fields"].as_object_mut().unwrap().remove("__probe_ip");
        hit["fields"].take()
    };
    success(sandbox, name).json_lines().into_iter().map(values).collect()
}

#[track_caller]
fn expect_stacks_from_kernel(name: &str) {
    let Some(sandbox) = results() else { return };
    let output = success(&sandbox, name);
    assert!(output.number_before("% were unwound in the kernel") > 50.0, "{}", output.stderr);
    expect_c_stacks(&sandbox.samples(&format!("-i {name}.data")));
}

#[test]
fn stacks_are_whole_without_frame_pointers() {
    expect_stacks_from_kernel("plain");
}

#[test]
fn hardware_cycles_have_whole_stacks_through_signed_return_addresses() {
    expect_stacks_from_kernel("signed");
    let Some(sandbox) = results() else { return };
    assert_has(&success(&sandbox, "signed").stderr, "samples of cycles");
}

#[test]
fn stacks_are_whole_without_unwind_tables() {
    expect_stacks_from_kernel("bare");
}

#[test]
fn stacks_are_whole_from_copies() {
    let Some(sandbox) = results() else { return };
    success(&sandbox, "copied");
    expect_c_stacks(&sandbox.samples("-i copied.data"));
}

#[test]
fn kernel_frames_are_named() {
    let Some(sandbox) = results() else { return };
    assert!(
        sandbox
            .samples("-i plain.data")
            .having("... call_kernel main ...")
            .with_kernel_frame("el0_svc*|el0t_64_sync*")
            > 0
    );
}

#[test]
fn go_stacks_cross_each_switch() {
    let Some(sandbox) = results() else { return };
    success(&sandbox, "go");
    expect_go_stacks(&sandbox.samples("-i go.data --no-inline"), true);
}

#[test]
fn a_mutex_has_its_waiter_and_its_holder() {
    let Some(sandbox) = results() else { return };
    expect_c_lock(&success(&sandbox, "lock").stdout);
}

#[test]
fn probes_read_the_right_values() {
    let Some(sandbox) = results() else { return };
    let fault = json!({"missing": "fault"});
    let expected = json!([
        {"small": -3, "byte": 201, "big": 1i64 << 41, "colour": "BLUE", "yes": "true", "pair_left": 1, "pair_right": 9, "last": -1},
        {"sum": (1i64 << 41) + 198},
        {"c": 3, "tag": "first", "counter": 41},
        {"c": fault, "tag": fault, "counter": 41},
        {"amount": 0},
        {"amount": 12},
        {"result": 57},
    ]);
    for name in ["values-O0", "values-O2"] {
        assert_eq!(hits(&sandbox, name), expected, "{name}");
    }
}

#[test]
fn probes_know_the_calling_convention() {
    let Some(sandbox) = results() else { return };
    let hits = hits(&sandbox, "convention");
    assert!(hits[2].as_object().unwrap().values().all(|value| value["missing"].is_string()), "{hits}");
    let expected = json!([
        {"first": 1, "ninth": 9}, {"r_a": 5, "r_b": 6, "r_c": 7}, hits[2], {"rounds": 3}, {"r": 8},
        {"arg1": 1, "arg2": 6, "arg3": 77},
    ]);
    assert_eq!(hits, expected);
}

#[test]
fn a_probe_is_refused_between_an_exclusive_load_and_its_store() {
    let Some(sandbox) = results() else { return };
    assert_has(&outcome(&sandbox, "exclusive").stderr, "cannot safely probe the instruction at increment+4");
}

#[test]
fn probes_have_stacks_at_entries_and_returns() {
    let Some(sandbox) = results() else { return };
    success(&sandbox, "stacks");
    let samples = sandbox.samples("-i stacks.data --no-inline");
    assert_eq!(
        ["scaled* main ... _start", "mix main ... _start"].map(|stack| samples.having(stack).all.len()),
        [40, 20]
    );
}

#[test]
fn system_calls_have_their_names_and_arguments() {
    let Some(sandbox) = results() else { return };
    assert_has(&outcome(&sandbox, "calls").stderr, "openat(dfd: CWD, filename: \"/no-such-file\"");
}

#[test]
fn instructions_are_those_of_objdump() {
    let Some(sandbox) = results() else { return };
    // Each address with its mnemonic, and with its target if it has one.
    let parse = |text: &str| {
        let line =
            regex_lite::Regex::new(r"(?m) ([0-9a-f]{6}):\s+([a-z]+)(?:[^/\n]*\s([0-9a-f]+ <.*>))?").unwrap();
        let parts = |found: regex_lite::Captures| {
            [1, 2, 3].map(|at| found.get(at).map(|part| part.as_str().to_owned()))
        };
        line.captures_iter(text)
            .map(parts)
            .map(|[address, name, target]| {
                // objdump names the symbol before a page too.
                let target = target.filter(|_| name.as_deref() != Some("adrp"));
                (address, name, target)
            })
            .collect::<Vec<_>>()
    };
    let objdump = |name| {
        sandbox
            .ok(&format!("aarch64-linux-gnu-objdump --no-show-raw-insn --disassemble={name} signed"))
            .stdout
    };
    let in_guest = success(&sandbox, "annotate").stdout;
    assert!(parse(&in_guest).len() > 5, "{in_guest}");
    assert_eq!(parse(&in_guest), parse(&objdump("leaf")));
    // Another CPU's prof reads it as well.
    let here =
        sandbox.ok("mkdir work; cp signed work; prof annotate -i signed.data --symfs . --stdio leaf").stdout;
    assert_eq!(parse(&here), parse(&in_guest));
}
