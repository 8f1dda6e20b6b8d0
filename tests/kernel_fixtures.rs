//! Kernels that no machine here runs, as made-up recordings.

use crate::support::fixture::Fixture;
use crate::support::{Sandbox, assert_has};

const TEXT: u64 = 0xffff_ffff_8100_0000;
const MODULE: u64 = 0xffff_ffff_c000_0000;
const KALLSYMS: &str = "ffffffff81000000 T _text
ffffffff81000100 T gives_up
ffffffff81000130 T __pfx_interrupted
ffffffff81000140 T interrupted
ffffffff81001000 T _entry_trampoline
ffffffff81001000 T entry_SYSCALL_64_trampoline
ffffffff81002000 T _etext
ffffffffc0000000 t packs\t[my_module]
";

fn names(sandbox: &Sandbox, fixture: &Fixture, flags: &str) -> (Vec<String>, String) {
    sandbox.write("perf.data", &fixture.bytes);
    let samples = sandbox.samples(flags);
    (
        samples
            .all
            .iter()
            .flat_map(|sample| &sample.kernel)
            .map(|frame| format!("{} {}", frame.symbol, frame.file))
            .collect(),
        samples.warnings,
    )
}

fn with_kallsyms(fixture: &Fixture) -> Vec<String> {
    let sandbox = Sandbox::new();
    sandbox.write("kallsyms", KALLSYMS);
    names(&sandbox, fixture, "--kallsyms kallsyms")
        .0
        .iter()
        .map(|name| name.replace(" [kernel.kallsyms]", ""))
        .collect()
}

#[test]
fn kallsyms_of_another_boot_is_moved_by_the_anchor() {
    let moved = TEXT + 0x2a00_0000;
    let mut fixture = Fixture::new(false);
    fixture
        .kernel_map("[kernel.kallsyms]_text", moved, 0x3000, moved)
        .sample(&[moved + 0x101])
        .sample(&[moved + 0x2001]);
    assert_eq!(with_kallsyms(&fixture), ["gives_up", "[unknown]"]);
}

#[test]
fn padding_belongs_to_the_next_function_and_a_return_into_it_to_the_last() {
    let mut fixture = Fixture::new(false);
    fixture.kernel_map("[kernel.kallsyms]_text", TEXT, 0x2000, TEXT).sample(&[
        TEXT + 0x138,
        TEXT + 0x130,
        TEXT + 0x140,
    ]);
    assert_eq!(with_kallsyms(&fixture), ["interrupted", "gives_up", "interrupted"]);
}

#[test]
fn entry_trampolines_are_named_with_and_without_their_mappings() {
    let mut fixture = Fixture::new(false);
    fixture.kernel_map("[kernel.kallsyms]_text", TEXT, 0x2000, TEXT);
    fixture.kernel_map("__entry_SYSCALL_64_trampoline", 0xffff_fe80_0000_6000, 0x1000, 0x123_000);
    fixture
        .sample(&[0xffff_fe80_0000_601b])
        .sample(&[0xffff_fe00_0003_201b])
        .sample(&[0xffff_fe00_0003_301b]);
    assert_eq!(
        with_kallsyms(&fixture),
        ["entry_SYSCALL_64_trampoline", "entry_SYSCALL_64_trampoline", "[unknown] [unknown]"]
    );
}

#[test]
fn a_module_gets_only_its_own_symbols() {
    let mut fixture = Fixture::new(false);
    fixture.kernel_map("/lib/modules/4.19/my-module.ko.xz", MODULE, 0x100, 0).kernel_map(
        "[other]",
        MODULE + 0x100,
        0x100,
        0,
    );
    fixture.sample(&[MODULE + 8]).sample(&[MODULE + 0x108]);
    assert_eq!(with_kallsyms(&fixture), ["packs [my_module]", "[unknown] [other]"]);
}

#[test]
fn module_files_are_read_however_they_are_packed_and_only_with_the_right_build_id() {
    needs!("gcc", "xz", "zstd", "gzip");
    let sandbox = Sandbox::new();
    sandbox.write("m.c", "__attribute__((section(\".init.text\"))) void start(void) {}\nvoid first(void) {}\n__attribute__((section(\".text.unlikely\"), aligned(256))) void second(void) {}\n");
    let id = sandbox.ok("gcc -g -c m.c; ld -r --build-id m.o -o m.ko; xz -k m.ko; zstd -q m.ko; gzip -k m.ko; prof buildid-list -i m.ko").stdout;
    for (file, id, expected) in [
        ("m.ko", id.as_str(), "second\n  m.c:3"),
        ("m.ko.xz", &id, "second\n  m.c:3"),
        ("m.ko.zst", &id, "second\n  m.c:3"),
        ("m.ko.gz", &id, "second\n  m.c:3"),
        ("m.ko", "0123456789", "[unknown]"),
    ] {
        let (mut fixture, path) = (Fixture::new(false), format!("/{file}"));
        fixture.kernel_build_id(&path, id).kernel_map(&path, MODULE, 0x1000, 0).sample(&[MODULE + 0x101]);
        sandbox.write("perf.data", &fixture.bytes);
        assert_has(&sandbox.ok("prof script --symfs . -F ip,sym,srcline").stdout, expected);
    }
}

#[test]
fn a_vmlinux_of_another_build_is_refused() {
    needs!("gcc");
    let sandbox = Sandbox::new();
    sandbox.write(
        "k.s",
        ".globl _text\n_text: nop\n.type schedule, @function\nschedule: nop; ret\n.size schedule, 2\n",
    );
    let id = sandbox.ok("gcc -c k.s; ld --build-id -e _text -Ttext 0xffffffff81000000 k.o -o image; prof buildid-list -i image").stdout;
    let recording = |id: &str| {
        let mut fixture = Fixture::new(false);
        fixture.kernel_build_id("[kernel.kallsyms]", id).kernel_map(
            "[kernel.kallsyms]_text",
            TEXT + 0x20_0000,
            16,
            TEXT + 0x20_0000,
        );
        fixture.sample(&[TEXT + 0x20_0001]);
        fixture
    };
    assert_eq!(
        names(&sandbox, &recording(&id), "-k image"),
        (vec!["schedule [kernel.kallsyms]".to_owned()], String::new())
    );
    let (frames, warnings) = names(&sandbox, &recording("0123456789"), "-k image");
    assert_eq!(frames, ["[unknown] [kernel.kallsyms]"]);
    assert_has(&warnings, "image was not used");
}

#[test]
fn an_all_zero_kallsyms_is_refused_with_its_fix() {
    let sandbox = Sandbox::new();
    sandbox.write("perf.data", &Fixture::new(false).bytes);
    let output = sandbox.run("echo '0000000000000000 T _text' >zeros; prof report --kallsyms zeros");
    assert_eq!((output.status, output.stderr.lines().count()), (1, 1));
    assert_has(&output.stderr, "copy /proc/kallsyms as root");
}
