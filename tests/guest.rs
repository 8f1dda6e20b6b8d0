//! What needs a machine of its own: whole-machine targets, modules and sysctls. `cargo xtask guest` runs these.

use crate::agent::{as_nobody_with, capabilities};
use crate::locks::{expect_mmap_lock, locks, with_programs};
use crate::support::{Sandbox, assert_has};

const WHOLE: &str = "have the stack: ... spin heavy|light work descend main ... _start";
/// Makes the kernel spend its time in a module.
pub const ZRAM: &str = "modprobe zram; echo 1 >/sys/block/zram0/reset
    echo lz4hc >/sys/block/zram0/comp_algorithm; echo 64M >/sys/block/zram0/disksize
    dd if=text of=/dev/zram0 bs=1M oflag=direct status=none";
pub const UNLOAD: &str = "echo 1 >/sys/block/zram0/reset; modprobe -r zram; modprobe -r lz4hc lz4hc_compress";
const IN_MODULE: &str = "LZ4HC_compress_generic* ([lz4hc_compress])";
/// Installs the kernel's debug package for the command that follows.
pub const WITH_DEBUG_PACKAGE: &str =
    "unshare -m sh -c 'mount --bind $GUEST_KERNEL/usr/lib/debug /usr/lib/debug; exec \"$@\"' -";

pub fn guest() -> Sandbox {
    assert_in_guest();
    Sandbox::with_chain()
}

fn guest_with_locks() -> Sandbox {
    assert_in_guest();
    with_programs()
}

fn assert_in_guest() {
    assert!(
        std::env::var_os("GUEST_KERNEL").is_some(),
        "this test changes the machine: run it with `cargo xtask guest`"
    );
}

#[test]
#[ignore = "for a guest"]
fn the_kernel_unwinds() {
    let sandbox = guest();
    let output = sandbox.ok("prof record -F 200 -e cpu-clock,task-clock -- unshare -pf prof record -o inner.data -F 200 ./chain 4000 500");
    assert_eq!(output.stderr.matches("BPF program").count(), 2, "{}", output.stderr);
    assert!(output.number_before("% were unwound in the kernel") > 50.0, "{}", output.stderr);
    for flags in ["", "-i inner.data"] {
        sandbox.samples(flags).expect(
            "at least 99% of samples with leaf count have the stack: ... work descend{500} main ... _start",
        );
    }
}

#[test]
#[ignore = "for a guest"]
fn hard_stacks_are_whole() {
    // Of the cases, those that leave out start-up, which emulation makes slow.
    assert_in_guest();
    for name in ["signal-handler", "assembly", "coroutine", "musl-signal", "vfork"] {
        crate::cases::run_case("stacks", name, "");
    }
}

#[test]
#[ignore = "for a guest"]
fn the_whole_machine_is_recorded_even_with_a_cpu_offline() {
    let sandbox = guest();
    sandbox.ok("cp chain early; ./early 60000 & echo 0 >/sys/devices/system/cpu/cpu1/online
        trap 'echo 1 >/sys/devices/system/cpu/cpu1/online' EXIT
        prof record -a -F 200 -- sh -c \"./chain 1000; kill $!; sleep 1\"; prof record -C 1 true 2>refusal || true");
    let samples = sandbox.samples("");
    samples
        .expect(&format!("at least 50 samples of thread early {WHOLE}"))
        .expect(&format!("at least 50 samples of thread chain {WHOLE}"));
    samples
        .expect("at least 20 samples of thread swapper")
        .expect("at most 0 samples of thread swapper have the stack: * ...");
    assert_eq!(samples.with_kernel_frame("[unknown] ([kernel.kallsyms])"), 0);
    assert_has(&String::from_utf8(sandbox.read("refusal")).unwrap(), "CPU 1 is offline");
}

#[test]
#[ignore = "for a guest"]
fn the_agent_has_the_whole_machine_through_a_cpus_absence_and_a_step_of_the_clock() {
    let sandbox = guest();
    // Under emulation the agent lags by seconds, so its queue needs more memory.
    let output = sandbox.ok(&format!(
        r#". $PROGRAMS/agent.sh; cp chain back; install -d -o 65534 own; online=/sys/devices/system/cpu/cpu1/online
        paranoid=/proc/sys/kernel/perf_event_paranoid; undo="echo 1 >$online; echo $(cat $paranoid) >$paranoid"
        trap "$undo" EXIT; echo 0 >$online; echo 2 >$paranoid
        XDG_CACHE_HOME=$PWD/own {} $PROF agent --dir own/d -F 49 --max-cpu 100 --max-memory 1G 2>log & agent=$!
        await 'grep -qs "recording into" log'; ./chain 500
        echo 1 >$online; await 'grep -q "sampling 4 CPUs" log'
        date -s '-1 day' >/dev/null; trap "$undo; date -s '+1 day' >/dev/null" EXIT; await 'grep -q "clock has moved" log'
        taskset -c 1 ./back 500; stop; ls own/d"#,
        as_nobody_with(&capabilities())
    ));
    assert_has(&output.stderr, "its BPF program");
    // The last name has the earliest time.
    let times: Vec<_> = output.stdout.lines().map(|name| name.split_once('-').unwrap().1).collect();
    assert!(times[times.len() - 1] < times[0], "{}", output.stdout);
    for (range, present, absent) in [("--since 12h", "chain", "back"), ("--until 12h", "back", "chain")] {
        let samples = sandbox.samples(&format!("-i own/d {range} --no-inline --comms chain,back"));
        samples.expect(&format!("at least 5 samples of thread {present} {WHOLE}"));
        samples.expect(&format!("at most 0 samples of thread {absent}"));
    }
}

#[test]
#[ignore = "for a guest"]
fn a_cpu_a_cgroup_and_a_user_each_leave_out_the_rest() {
    let sandbox = guest();
    sandbox.ok("cp chain other; taskset -c 0 ./other 600000 & mkdir /sys/fs/cgroup/chosen");
    for (target, start) in [
        ("-C 1", "taskset -c 1"),
        ("-G chosen", "sh -c 'echo $$ >/sys/fs/cgroup/chosen/cgroup.procs; exec \"$@\"' -"),
        ("-u nobody", "setpriv --reuid 65534"),
    ] {
        sandbox.ok(&format!("prof record -F 200 {target} -- {start} ./chain 2500"));
        sandbox
            .samples("")
            .expect(&format!("at least 50 samples of thread chain {WHOLE}"))
            .expect("at most 0 samples of thread other");
    }
}

#[test]
#[ignore = "for a guest"]
fn a_module_that_comes_and_goes_is_named_and_has_lines() {
    let sandbox = guest();
    sandbox.write("load.sh", format!("{ZRAM}; sleep 1; {UNLOAD}; modprobe dm-mod"));
    sandbox.ok("seq 1000000 >text; prof record -F 200 -- sh -e load.sh");
    let samples = sandbox.samples("");
    assert!(samples.with_kernel_frame(IN_MODULE) > 20 && samples.with_kernel_frame("* ([zram])") > 20);
    let with_lines =
        sandbox.ok(&format!("{WITH_DEBUG_PACKAGE} prof script --comms dd -F ip,sym,srcline")).stdout;
    // vmlinux has the second, and KASLR has moved it.
    for (function, file) in [("LZ4HC_compress_generic", "lz4hc_compress.c"), ("vfs_write", "read_write.c")] {
        let lines: Vec<_> = with_lines
            .split(&format!(" {function}"))
            .skip(1)
            .filter_map(|rest| rest.lines().nth(1))
            .collect();
        assert!(
            lines.len() > 20 && lines.iter().all(|line| line.trim().starts_with(file)),
            "{function}: {lines:?}"
        );
    }
    assert!(!sandbox.ok("prof script -F ip,sym,srcline").stdout.contains("lz4hc_compress.c"));
}

#[test]
#[ignore = "for a guest"]
fn modules_in_a_recording_of_perf_are_named_from_kallsyms_and_then_from_their_files() {
    let sandbox = guest();
    sandbox.ok(&format!("seq 1000000 >text; {ZRAM}; perf record -q --buildid-all -g -e cpu-clock -F 200 -- dd if=text of=/dev/zram0 bs=1M oflag=direct"));
    assert_has(&sandbox.ok("prof kallsyms LZ4_compress_HC").stdout, "[lz4hc_compress]");
    let loaded = sandbox.samples("").with_kernel_frame(IN_MODULE);
    sandbox.ok(&format!("{UNLOAD}; rm -r ~/.debug"));
    assert!(loaded > 20);
    assert_eq!(sandbox.samples("").with_kernel_frame(IN_MODULE), loaded);
}

#[test]
#[ignore = "for a guest"]
fn a_bpf_program_has_its_name_and_lines() {
    let sandbox = guest();
    sandbox.ok("clang-22 -target bpf -O2 -g -c $PROGRAMS/busy.bpf.c; bpftool prog load busy.bpf.o /sys/fs/bpf/busy; head -c 64 /dev/zero >packet
        prof record -F 200 -- bpftool prog run pinned /sys/fs/bpf/busy data_in packet repeat 100000");
    assert_has(&sandbox.ok("prof script -F ip,sym,srcline").stdout, "_busy\n  busy.bpf.c:");
    sandbox.ok("rm /sys/fs/bpf/busy");
    assert!(sandbox.samples("").with_kernel_frame("bpf_prog_*_busy") > 20);
}

#[test]
#[ignore = "for a guest"]
fn hidden_kernel_addresses_give_one_message_and_no_names() {
    let sandbox = guest();
    let output = sandbox
        .ok("echo 2 >/proc/sys/kernel/kptr_restrict; trap 'echo 0 >/proc/sys/kernel/kptr_restrict' EXIT
        prof record -F 200 -- dd if=/dev/urandom of=/dev/null bs=1M count=20");
    assert_eq!(output.stderr.matches("kptr_restrict").count(), 1, "{}", output.stderr);
    let samples = sandbox.samples("");
    assert!(samples.with_kernel_frame("*") > 5);
    assert!(samples.all.iter().flat_map(|sample| &sample.kernel).all(|frame| frame.symbol == "[unknown]"));
}

#[test]
#[ignore = "for a guest"]
fn a_user_whom_the_kernel_refuses_is_told_the_setting() {
    let output = guest().run("cp $PROF own; chmod 777 .; setpriv --reuid 65534 ./own record true");
    assert_eq!((output.status, output.stderr.lines().count()), (1, 1));
    assert_has(&output.stderr, "lower kernel.perf_event_paranoid from 3");
}

#[test]
#[ignore = "for a guest"]
fn tracing_everything_at_once_hangs_nothing() {
    let sandbox = guest_with_locks();
    // The load lasts until all tracers have ended, however slowly they start.
    let output = sandbox.ok("./faults 600000 & load=$!
        (prof record -a --off-cpu -F 500 --duration 8 & prof sched record -a -o sched.data --duration 8 &
         prof lock -a --json --duration 8 & prof bench sched messaging -g 2 -l 200 >&2; wait)
        kill $load; ! dmesg | grep -E 'BUG|WARNING|lockup|stall' >&2");
    let all = locks(&output);
    assert!(all.iter().any(|lock| lock["lock"] == "mmap_lock"), "{}", output.stderr);
    assert_has(&sandbox.ok("prof sched latency -i sched.data").stdout, "faults:(");
    assert_has(&sandbox.ok("prof flamegraph --folded -e offcpu-time").stdout, "faults;");
}

#[test]
#[ignore = "for a guest"]
fn threads_that_map_and_fault_wait_for_mmap_lock() {
    expect_mmap_lock(&guest_with_locks());
}

#[test]
#[ignore = "for a guest"]
fn the_locks_of_a_cgroup_leave_out_the_rest() {
    let script = "mkdir /sys/fs/cgroup/locking; ./locks rwlock & prof lock --json --user-only -G locking -- \
        sh -c 'echo $$ >/sys/fs/cgroup/locking/cgroup.procs; exec ./locks mutex'; wait";
    let all = locks(&guest_with_locks().ok(script));
    assert!(all[0]["lock"] == "cache+0x10" && all.iter().all(|lock| lock["type"] != "rwlock"), "{all:?}");
}

/// The sum of one column of numbers in both tools' tables.
fn column_sums(sandbox: &Sandbox, arguments: &str, column: usize) -> [u64; 2] {
    ["perf", "prof"].map(|tool| {
        let table = sandbox.ok(&format!("{tool} lock {arguments} -q 2>&1")).stdout;
        table.lines().filter_map(|line| line.split_whitespace().nth(column)?.parse::<u64>().ok()).sum()
    })
}

#[test]
#[ignore = "for a guest"]
fn a_lock_recording_of_perf_has_the_counts_that_perf_gives() {
    let sandbox = guest_with_locks();
    sandbox.ok("perf lock record -o perf.data -- ./faults 500");
    for form in ["contention", "contention -t"] {
        let [perf, prof] = column_sums(&sandbox, form, 0);
        assert!(perf > 50 && perf == prof, "{form}: {perf} and {prof}");
    }
}

/// Debian's kernels have no lockdep, so probes on a program stand in for its events, with their names and fields.
#[test]
#[ignore = "for a guest"]
fn the_events_of_lockdep_have_the_counts_that_perf_gives() {
    let sandbox = guest_with_locks();
    sandbox.ok(r#"gcc $CFLAGS $PROGRAMS/lockdep.c -o lockdep; probes=/sys/kernel/tracing/uprobe_events
        for event in lock_acquire lock_contended lock_acquired lock_release; do
            offset=$(nm lockdep | awk -v name=$event '$3 == name { print $1 }')
            echo "p:lock/$event $PWD/lockdep:0x$offset lockdep_addr=%di:x64 name=+0(%si):string flags=%dx:u32" >>$probes
        done
        trap ': >$probes' EXIT; perf record -o perf.data -c 1 -e 'lock:lock_*' ./lockdep"#);
    assert_eq!(column_sums(&sandbox, "report", 1), [30, 30]);
    assert_eq!(column_sums(&sandbox, "report", 2), [10, 10]);
    assert_has(&sandbox.ok("prof lock report").stdout, "&queue->lock");
}

#[test]
#[ignore = "for a guest"]
fn a_kprobe_has_its_arguments_and_result() {
    assert_in_guest();
    let script = "prof trace --json -e 'do_sys_openat2 dfd=%di:s32 path=+0($arg2):ustring' --filter 'path == \"/no/such\"' \
        -e 'do_sys_openat2%return result=$retval:s64' --filter 'result == -20' -- cat /no/such /dev/null/below";
    let output = Sandbox::new().run(script);
    let hits = output.json_lines();
    assert_eq!(hits.len(), 2, "{}{}", output.stdout, output.stderr);
    assert!(
        hits[0]["fields"]["dfd"] == -100 && hits[1]["event"] == "probe:do_sys_openat2__return",
        "{hits:?}"
    );
}

#[test]
#[ignore = "for a guest"]
fn events_of_the_whole_machine_are_counted_and_traced() {
    assert_in_guest();
    let sandbox = Sandbox::new();
    // The folders are made by a process that is not the command's.
    sandbox
        .ok("mkfifo ask answer; while read -r name <ask; do taskset -c 1 mkdir $name; echo >answer; done &");
    let ask = |name: &str| format!("-- sh -c 'echo {name} >ask; read line <answer'");
    assert_eq!(
        sandbox.counts(&format!("-a -e syscalls:sys_enter_mkdir -e do_mkdirat%return {}", ask("counted"))),
        [1, 1]
    );
    let calls = sandbox.ok(&format!("prof trace -a --json -e mkdir {}", ask("traced"))).json_lines();
    assert!(
        calls.len() == 1 && calls[0]["args"]["pathname"] == "traced" && calls[0]["cpu"] == 1,
        "{calls:?}"
    );
}

#[test]
#[ignore = "for a guest"]
fn python_has_its_frames() {
    let sandbox = guest();
    sandbox.ok("cp $PROGRAMS/app.py . && prof record -F 200 -- /usr/bin/python3 app.py split 2");
    let expected = format!("at least 20 samples have the stack: ... {}", crate::python::CHAIN);
    sandbox.samples("--no-inline").expect(&expected);
}
