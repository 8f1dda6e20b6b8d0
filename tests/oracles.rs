//! Stacks against gdb's, and names and lines against llvm-symbolizer's.

use std::collections::{HashMap, HashSet};

use object::{Object, ObjectSegment, ObjectSymbol, SymbolKind};

use crate::support::Sandbox;
use crate::support::fixture::Fixture;

const ADDRESSES: usize = 10_000;
const LIBC: &str = "/usr/lib/x86_64-linux-gnu/libc.so.6";

#[test]
fn stacks_equal_those_of_gdb() {
    needs!("root", "gcc", "gdb");
    let sandbox = Sandbox::new();
    let by_gdb = sandbox.ok("gcc $CFLAGS -pthread $PROGRAMS/nested.c -o app; read -r pid < <(./app)
        prof record -e cpu-clock:u -p $pid --duration 0.2; prof record -e cpu-clock:u -p $pid --duration 0.2 --no-bpf -o copied.data
        gdb -nx -batch -p $pid -ex 'thread 2' -ex 'frame apply all info frame'");
    // A return address stands for the call before it, except around a signal frame. Mappings start on a
    // page, so the low bits of an address are those of its offset.
    let (mut expected, mut is_exact) = (Vec::new(), true);
    for frame in by_gdb
        .stdout
        .split_once("#0")
        .unwrap()
        .1
        .split("\n#")
        .filter(|frame| frame.contains("Stack level"))
        .filter(|frame| !frame.contains("inlined into") && !frame.contains("tail call frame"))
    {
        let pc = u64::from_str_radix(
            frame.split_once("rip = 0x").unwrap().1.split([' ', ';']).next().unwrap(),
            16,
        )
        .unwrap();
        let is_signal = frame.lines().next().unwrap().contains("<signal handler called>");
        expected.push((pc - u64::from(!is_exact && !is_signal)) & 0xfff);
        is_exact = is_signal;
    }
    assert!(expected.len() > 15, "{}", by_gdb.stdout);
    for file in ["perf.data", "copied.data"] {
        let text = sandbox.ok(&format!("prof script -i {file} --no-inline -F ip")).stdout;
        assert!(text.len() > 10_000);
        for stack in text.split_terminator("\n\n") {
            assert_eq!(
                stack
                    .split_whitespace()
                    .map(|frame| u64::from_str_radix(frame, 16).unwrap() & 0xfff)
                    .collect::<Vec<_>>(),
                expected
            );
        }
    }
}

/// A function, and its file's name and line.
type Level = (String, Option<String>);

/// `symbols` is the file with the symbol table, and `place` adds the mapping and turns an address into a sample's.
fn assert_same_as_llvm(
    symbols: &str,
    flags: &str,
    place: impl FnOnce(&mut Fixture) -> Box<dyn Fn(u64) -> u64>,
) {
    let bytes = std::fs::read(symbols).unwrap();
    let (mut functions, mut aliases) = (Vec::new(), HashMap::<u64, HashSet<&str>>::new());
    let object = object::File::parse(&*bytes).unwrap();
    for symbol in object.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0) {
        let name = symbol.name().unwrap().split('@').next().unwrap();
        // prof gives the kernel's padding to the function that follows it.
        if !name.starts_with("__pfx_") {
            functions.push(symbol.address()..symbol.address() + symbol.size());
            aliases.entry(symbol.address()).or_default().insert(name);
        }
    }
    let mut random = fastrand::Rng::with_seed(1);
    let chosen: Vec<(u64, u64)> = (0..ADDRESSES)
        .map(|_| random.choice(&functions).unwrap().clone())
        .collect::<Vec<_>>()
        .into_iter()
        .map(|range| (range.start, random.u64(range)))
        .collect();

    let (sandbox, mut fixture) = (Sandbox::new(), Fixture::new(false));
    let to_sample = place(&mut fixture);
    chosen.iter().for_each(|&(_, address)| _ = fixture.sample(&[to_sample(address)]));
    sandbox.write("perf.data", &fixture.bytes);
    sandbox
        .write("addresses", chosen.iter().map(|(_, address)| format!("{address:#x}\n")).collect::<String>());
    let ours = sandbox.ok(&format!("prof script --no-demangle -F tid,ip,sym,srcline {flags}")).stdout;
    let theirs =
        sandbox.ok(&format!("llvm-symbolizer --no-demangle --basenames --obj={symbols} <addresses")).stdout;

    let parse_ours = |block: &str| {
        let frames = block
            .split("\n\t")
            .skip(1)
            .map(|frame| frame.trim().trim_end_matches(" (inlined)").split_once(' ').unwrap().1);
        let level = |frame: &str| {
            frame
                .split_once("\n  ")
                .map_or((frame.to_owned(), None), |(name, line)| (name.to_owned(), Some(line.to_owned())))
        };
        frames.map(level).collect::<Vec<Level>>()
    };
    let parse_theirs = |block: &str| {
        let lines: Vec<&str> = block.lines().collect();
        let place = |line: &str| {
            Some(line.rsplit_once(':').unwrap().0.to_owned()).filter(|place| !place.ends_with(":0"))
        };
        lines
            .chunks(2)
            .map(|pair| (pair[0].split('@').next().unwrap().to_owned(), place(pair[1])))
            .collect::<Vec<Level>>()
    };
    let pairs =
        ours.split_terminator("\n\n").map(parse_ours).zip(theirs.split_terminator("\n\n").map(parse_theirs));
    let (mut compared, mut with_inlining, mut differences) = (0, 0, Vec::new());
    for ((start, address), (ours, mut theirs)) in chosen.iter().zip(pairs) {
        // Where several symbols name one function, either is right. A local label in assembly is no function.
        let (outer, their_outer) = (ours.last().unwrap(), theirs.last_mut().unwrap());
        let is_alias = |name: &str| aliases[start].contains(name);
        if is_alias(&outer.0) && (is_alias(&their_outer.0) || their_outer.0.starts_with('.')) {
            their_outer.0.clone_from(&outer.0);
        }
        (compared, with_inlining) = (compared + 1, with_inlining + usize::from(ours.len() > 1));
        differences
            .extend((ours != theirs).then(|| format!("{address:#x}\n  prof {ours:?}\n  llvm {theirs:?}")));
    }
    assert_eq!(compared, ADDRESSES);
    assert!(with_inlining > ADDRESSES / 20);
    assert!(
        differences.is_empty(),
        "{} differ:\n{}",
        differences.len(),
        differences[..differences.len().min(8)].join("\n")
    );
}

fn assert_program_same_as_llvm(program: &str, symbols: &str) {
    const BASE: u64 = 0x1000_0000;
    let bytes = std::fs::read(program).unwrap();
    let segments: Vec<_> = object::File::parse(&*bytes)
        .unwrap()
        .segments()
        .map(|segment| (segment.address(), segment.file_range().0))
        .collect();
    assert_same_as_llvm(symbols, "", |fixture| {
        fixture.map(program, BASE);
        Box::new(move |address| {
            segments
                .iter()
                .rfind(|(start, _)| *start <= address)
                .map(|(start, offset)| BASE + offset + address - start)
                .unwrap()
        })
    });
}

#[test]
fn names_in_libc_equal_those_of_llvm() {
    needs!("llvm-symbolizer", LIBC, "/usr/lib/debug/.build-id");
    let id = Sandbox::new().ok(&format!("prof buildid-list -i {LIBC}")).stdout;
    assert_program_same_as_llvm(
        LIBC,
        &format!("/usr/lib/debug/.build-id/{}/{}.debug", &id[..2], id[2..].trim()),
    );
}

#[test]
fn names_in_rusts_library_equal_those_of_llvm() {
    needs!("llvm-symbolizer");
    let library = Sandbox::new().ok("ls $(rustc --print target-libdir)/libstd-*.so").stdout;
    assert_program_same_as_llvm(library.trim(), library.trim());
}

#[test]
fn names_in_vmlinux_equal_those_of_llvm() {
    const KASLR: u64 = 0x1a40_0000;
    const TEXT: u64 = 0xffff_ffff_8100_0000;
    let vmlinux =
        std::env::var("VMLINUX").unwrap_or("/the vmlinux that `cargo xtask test` fetches".to_owned());
    needs!("llvm-symbolizer", &vmlinux);
    assert_same_as_llvm(&vmlinux, &format!("-k {vmlinux}"), |fixture| {
        fixture.kernel_map("[kernel.kallsyms]_text", TEXT + KASLR, 1 << 28, TEXT + KASLR);
        Box::new(|address| address + KASLR)
    });
}
