//! Names from files of other CPUs, from a debuginfod server, and from the running kernel.

use crate::support::fixture::Fixture;
use crate::support::{Sandbox, assert_has};

#[test]
fn ppc64_functions_are_found_through_their_descriptors() {
    needs!("powerpc64-linux-gnu-as");
    let sandbox = Sandbox::new();
    let text = sandbox.ok("powerpc64-linux-gnu-as -a64 -g $PROGRAMS/descriptors.s -o app.o; powerpc64-linux-gnu-ld --build-id app.o -o app
        cp app unstripped; powerpc64-linux-gnu-objcopy --only-keep-debug app app.debug
        powerpc64-linux-gnu-objcopy --strip-all --add-gnu-debuglink=app.debug app
        readelf -SW app | sed -n 's/.* .text *PROGBITS *[0-9a-f]* \\([0-9a-f]*\\) .*/\\1/p'");
    let start = 0x1000_0000 + u64::from_str_radix(text.stdout.trim(), 16).unwrap();
    for file in ["app", "unstripped"] {
        let mut fixture = Fixture::new(true);
        fixture.map(sandbox.path(file).to_str().unwrap(), 0x1000_0000).sample(&[start + 20, start + 4]);
        sandbox.write("perf.data", &fixture.bytes);
        let words: Vec<_> = sandbox
            .ok("prof script -F ip,sym,symoff,srcline")
            .stdout
            .split_whitespace()
            .map(str::to_owned)
            .collect();
        assert_eq!(
            [&words[1..3], &words[4..]].concat(),
            ["second+0x4", "descriptors.s:22", "_start+0x4", "descriptors.s:14"]
        );
    }
}

#[test]
fn each_kind_of_stub_has_the_name_of_its_function() {
    needs!("gcc", "objdump", "ld.lld", "mold");
    let sandbox = Sandbox::new();
    sandbox.write("app.c", "#include <stdlib.h>\n#include <stdio.h>\nvoid *volatile p; int main(void) { p = free; free(0); puts(\"\"); return getchar(); }");
    for linker in ["bfd", "bfd -fcf-protection -Wl,-z,ibtplt", "lld", "lld -Wl,-z,force-ibt", "mold"] {
        // Where main's calls go, in order.
        let calls = sandbox.ok(&format!(
            "gcc -O0 -fno-builtin -fuse-ld={linker} app.c -o app 2>/dev/null; objdump -F --disassemble=main app | sed -n 's/.*call.*File Offset: 0x\\(.*\\))/\\1/p'"
        ));
        let mut fixture = Fixture::new(false);
        fixture.map(sandbox.path("app").to_str().unwrap(), 0x10000);
        calls
            .stdout
            .lines()
            .for_each(|offset| _ = fixture.sample(&[0x10000 + u64::from_str_radix(offset, 16).unwrap()]));
        sandbox.write("perf.data", &fixture.bytes);
        let names: Vec<_> =
            sandbox.samples("").all.iter().map(|sample| sample.user[0].symbol.clone()).collect();
        assert_eq!(names, ["free@plt", "puts@plt", "getchar@plt"], "{linker}");
    }
}

#[test]
fn a_label_does_not_name_the_stripped_function_after_it() {
    needs!("sampling", "gcc");
    let sandbox = Sandbox::new();
    sandbox.write("app.c", r#"asm(".globl label\nlabel: ret"); static void hidden(void) { for (volatile int i = 0; i < 100000000; i++) {} } int main(void) { hidden(); }"#);
    sandbox.ok("gcc $CFLAGS -fno-toplevel-reorder -fno-asynchronous-unwind-tables app.c -o app; strip -x app; prof record ./app");
    sandbox.samples("").expect("at least 10 samples").expect("never label");
}

#[test]
fn stripped_go_has_its_lines() {
    needs!("sampling", "go");
    let sandbox = Sandbox::new();
    sandbox.ok("cp $PROGRAMS/../cases/names/go-stripped/* .; bash -eu case.sh");
    let text = sandbox.ok("prof script -F ip,sym,srcline").stdout;
    assert!(text.matches("main.work\n  app.go:23\n").count() > 100, "{text:.600}");
}

#[test]
fn debuginfod_supplies_a_debug_file_once() {
    needs!("sampling", "gcc", "debuginfod", "debuginfod-find");
    let sandbox = Sandbox::with_chain();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    sandbox.ok("mkdir served; objcopy --only-keep-debug chain served/chain.debug; strip chain; prof record ./chain 200");
    let before = sandbox.samples("");
    assert_has(&before.expect("never spin").warnings, "set DEBUGINFOD_URLS");
    let script = format!("DEBUGINFOD_URLS=http://127.0.0.1:{port} prof script -F ip,sym,srcline");
    let served = sandbox.ok(&format!(
        "debuginfod -p {port} -d :memory: -F served 2>log & server=$!
         until DEBUGINFOD_CACHE_PATH=$(mktemp -dp .) DEBUGINFOD_URLS=http://127.0.0.1:{port} debuginfod-find debuginfo chain >/dev/null 2>&1; do sleep 0.2; done
         {script}; kill $server; wait"
    ));
    assert_has(&served.stdout, "count\n  chain.c:14 (inlined)");
    assert_eq!(sandbox.ok(&script).stdout, served.stdout, "the cache has it");
    let without_server = sandbox.ok(&format!("rm -r ~/.cache; {script}"));
    assert_eq!(
        without_server.stderr.matches("debuginfod at http://127.0.0.1").count(),
        1,
        "{}",
        without_server.stderr
    );
}

#[test]
fn kernel_frames_and_kallsyms_agree_with_the_kernel() {
    needs!("root", "dd");
    let sandbox = Sandbox::new();
    sandbox.ok("prof record -- dd if=/dev/urandom of=/dev/null bs=1M count=100");
    let samples = sandbox.samples("");
    assert!(samples.with_kernel_frame("do_syscall_64 ([kernel.kallsyms])") * 10 > samples.all.len() * 9);
    samples.expect("at least 90% of samples have the stack: read ...");
    let address = sandbox.ok("sed -n 's/ T schedule$//p' /proc/kallsyms").stdout;
    assert_has(
        &sandbox.ok("prof kallsyms schedule").stdout,
        &format!("schedule: [kernel] [kernel.kallsyms] 0x{}-0x", address.trim()),
    );
    let unknown = sandbox.run("prof kallsyms shcedule");
    assert_eq!(
        (unknown.status, unknown.stderr.as_str()),
        (1, "prof: the kernel has no function shcedule: did you mean schedule?\n")
    );
}
