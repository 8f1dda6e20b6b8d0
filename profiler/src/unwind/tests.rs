//! The table and the step, against plain models and against framehop on real files.

use std::path::Path;

use framehop::aarch64::{CacheAarch64, UnwindRegsAarch64, UnwinderAarch64};
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder};
use object::{Object, ObjectSection};
use profiler_common::cpu::Cpu;
use profiler_common::cpu::x86_64::register::{FP, SP};
use profiler_common::rule::{Rule, Slot, TOP_WORDS, kind};
use profiler_common::step::{End, Frame, Thread};
use profiler_common::table::find_rule;
use proptest::prelude::*;

use super::spans::Spans;
use super::{StackCopy, Table, code, table};
use crate::binary::{Elf, Root, frame_info};

/// A stack on which each word tells where it is.
struct Telltale(Cpu);

const X86: Telltale = Telltale(Cpu::X86_64);
const LINK: u64 = 0x1234_5678;
const ARM64_LIBC: &str = "/usr/aarch64-linux-gnu/lib/libc.so.6";

impl Thread for Telltale {
    fn cpu(&self) -> Cpu {
        self.0
    }

    fn address_mask(&self) -> u64 {
        u64::MAX
    }

    fn read(&self, address: u64) -> Option<u64> {
        Some(address + (1 << 40))
    }

    fn register(&self, number: u8) -> Option<u64> {
        (self.0.link_register() == Some(number)).then_some(LINK)
    }
}

/// Addresses in the functions of a file.
fn some_addresses(object: &object::File) -> impl Iterator<Item = u64> + use<> {
    let (functions, mut random) = (frame_info::function_ranges(object), fastrand::Rng::with_seed(1));
    (0..50_000).map(move |_| {
        let range = random.choice(&functions).unwrap().clone();
        range.start + random.u64(..(range.end - range.start).max(1))
    })
}

fn assert_same_as_framehop(path: &Path, cpu: Cpu) {
    const SP: u64 = 0x10_0000;
    const FP: u64 = 0x20_0000;
    let elf = Elf::open(&Root::Own, path).unwrap();
    let (table, object) = (Table::of(&elf, || None).unwrap(), elf.object().unwrap());
    let section = |name| object.section_by_name(name).unwrap();
    let module = || {
        let sections = ExplicitModuleSectionInfo {
            eh_frame_svma: Some(elf.section_range(&section(".eh_frame"))),
            eh_frame: Some(section(".eh_frame").data().unwrap()),
            ..Default::default()
        };
        Module::new(String::new(), 0..1 << 32, 0, sections)
    };
    let (mut x86, mut x86_cache) = (UnwinderX86_64::<&[u8]>::new(), CacheX86_64::new());
    let (mut arm, mut arm_cache) = (UnwinderAarch64::<&[u8]>::new(), CacheAarch64::new());
    x86.add_module(module());
    arm.add_module(module());

    let (thread, mut compared) = (Telltale(cpu), 0);
    for pc in some_addresses(&object) {
        let rule = table.rule_at(elf.offsets_of(pc..pc).unwrap().start);
        // framehop follows only the stack and frame pointers, and the link register.
        let is_leaf = rule.kind() == kind::RETURN_IN_REGISTER && Some(rule.register()) == cpu.link_register();
        if !(rule.is_plain() || is_leaf) || rule.fp_slot() == Slot::LOST {
            continue;
        }
        let ours = Frame::sampled(pc, SP, FP, 0).caller(rule, &thread).unwrap();
        let (at, mut read) = (FrameAddress::InstructionPointer(pc), |address| thread.read(address).ok_or(()));
        let theirs = if cpu == Cpu::Aarch64 {
            let mut registers = UnwindRegsAarch64::new(LINK, SP, FP);
            (arm.unwind_frame(at, &mut registers, &mut arm_cache, &mut read), registers.sp(), registers.fp())
        } else {
            let mut registers = UnwindRegsX86_64::new(pc, SP, FP);
            (x86.unwind_frame(at, &mut registers, &mut x86_cache, &mut read), registers.sp(), registers.bp())
        };
        assert_eq!((Ok(Some(ours.pc + 1)), ours.sp, ours.fp), theirs, "at {pc:#x} of {path:?}");
        compared += 1;
    }
    assert!(compared > 49_000, "only {compared} addresses of {path:?} have plain rules");
}

/// The libc of another CPU, which `cargo xtask test` installs.
fn foreign(path: &str) -> Option<&Path> {
    let found = Some(Path::new(path)).filter(|path| path.exists());
    assert!(found.is_some() || std::env::var_os("CI").is_none(), "this test needs {path}");
    found
}

#[test]
fn steps_on_arm64_equal_those_of_framehop() {
    foreign(ARM64_LIBC).into_iter().for_each(|path| assert_same_as_framehop(path, Cpu::Aarch64));
}

#[test]
fn most_rules_from_instructions_equal_the_compilers() {
    for (path, cpu) in [(ARM64_LIBC, Cpu::Aarch64), ("/usr/lib32/libc.so.6", Cpu::I386)] {
        let Some(path) = foreign(path) else { continue };
        let elf = Elf::open(&Root::Own, path).unwrap();
        let (table, object) = (Table::of(&elf, || None).unwrap(), elf.object().unwrap());
        let mut traced = Spans::default();
        traced.fill_gaps(code::spans(&elf, &object, cpu, &Spans::default()));
        let (mut same, mut other) = (0, 0);
        for span in traced.as_slice() {
            let stated = table.rule_at(elf.offsets_of(span.addresses.clone()).unwrap().start);
            let step = |rule| {
                Frame::sampled(1, 0x1000, 0x9000, 0)
                    .caller(rule, &Telltale(cpu))
                    .ok()
                    .map(|frame| (frame.pc, frame.sp))
            };
            // Either pointer may do as the base.
            if let (Some(ours), Some(theirs), true) =
                (step(span.rule), step(stated), span.rule.register() == stated.register())
            {
                *if ours == theirs { &mut same } else { &mut other } += 1;
            }
        }
        // Some functions switch stacks, and some rules of hand-written code are wrong themselves.
        assert!(same > 20_000 && 200 * other < same, "{same} agree and {other} do not in {path:?}");
    }
}

#[test]
fn steps_equal_those_of_framehop() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut files: Vec<&str> = maps
        .lines()
        .filter(|line| line.contains(" r-xp "))
        .filter_map(|line| Some(&line[line.find('/')?..]))
        .collect();
    files.retain(|file| !file.contains("ld-linux"));
    assert!(files.len() >= 2, "this program and libc");
    files
        .into_iter()
        .for_each(|file| assert_same_as_framehop(file.as_ref(), profiler_common::cpu::native::CPU));
}

fn slots() -> impl Strategy<Value = Slot> {
    prop_oneof![Just(Slot::UNCHANGED), Just(Slot::LOST), (-12..-1i8).prop_map(Slot)]
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn a_table_gives_the_rule_of_each_span(pieces in prop::collection::vec((0..3u32, prop_oneof![1..4u32, 1..700u32], 1..5i32), 0..300)) {
        let (mut model, mut spans) = (Vec::new(), Vec::new());
        for (gap, length, words) in pieces {
            let rule = Rule::new(kind::FROM_SP, SP, 8 * words);
            model.resize(model.len() + gap as usize, Rule::MISSING);
            spans.push((model.len() as u32..model.len() as u32 + length, rule));
            model.resize(model.len() + length as usize, rule);
        }
        model.resize(model.len() + 300, Rule::MISSING);
        let words = table::encode(spans.into_iter(), model.len() as u32);
        for (offset, expected) in (0..).zip(model) {
            prop_assert_eq!(find_rule(&words[1..], words[0], offset), expected);
        }
    }

    #[test]
    fn the_kernels_short_step_equals_the_full_one(from_fp: bool, words in 1..100i64, above in prop::option::of(0..500_000i64), fp in slots(), bx in slots()) {
        let cpu = if above.is_some() { Cpu::Aarch64 } else { Cpu::X86_64 };
        let rule = Rule::from_register(cpu, if from_fp { cpu.fp() } else { cpu.sp() }, 8 * words, 8 * above.unwrap_or(0), [fp, bx]);
        prop_assume!(rule.is_plain());
        let (frame, thread) = (Frame::sampled(1, 0x1000, 0x9000, 7), Telltale(cpu));
        let anchor = frame.plain_anchor(rule, cpu);
        let top = std::array::from_fn(|index| thread.read(anchor - 8 * (TOP_WORDS - index) as u64).unwrap());
        prop_assert_eq!(frame.plain_caller(rule, anchor, &top, &thread), frame.caller(rule, &thread).ok());
    }

    /// Builds a stack call by call, as the functions themselves would, and unwinds it.
    #[test]
    fn a_made_up_stack_unwinds_to_its_calls(functions in prop::collection::vec((0..3u8, 0..40usize), 1..60), cut in 0..4000usize) {
        const TOP: u64 = 0x7000_0000;
        let (mut stack, mut rules, mut fp, mut bx) = (Vec::<u64>::new(), vec![Rule::ROOT], 0, 0);
        let sp = |stack: &Vec<u64>| TOP - 8 * stack.len() as u64;
        for (style, locals) in functions {
            stack.extend([rules.len() as u64 * 16 - 7, fp, bx]);
            (fp, bx) = (if style == 1 { sp(&stack) } else { 0xbad }, if style == 2 { sp(&stack) } else { 0xbad });
            stack.resize(stack.len() + locals, 0xdead);
            let (base, offset) = [(SP, 24 + 8 * locals as i64), (FP, 24), (3, 24)][usize::from(style)];
            rules.push(Rule::from_register(Cpu::X86_64, base, offset, 0, [Slot(-2), Slot(-3)]));
        }
        let register = |number| Some(match number { SP => sp(&stack), FP => fp, 3 => bx, _ => rules.len() as u64 * 16 - 8 });
        let bytes: Vec<u8> = stack.iter().rev().flat_map(|word| word.to_le_bytes()).collect();
        let expected: Vec<u64> = (0..rules.len() as u64).rev().map(|index| index * 16 + 8).collect();
        for length in [bytes.len(), cut.min(bytes.len() - 1)] {
            let mut frames = Vec::new();
            let end = StackCopy::new(Cpu::X86_64, register, vec![(sp(&stack), &bytes[..length])]).unwind(&mut |pc| rules[pc as usize / 16], &mut frames);
            prop_assert!(expected.starts_with(&frames));
            prop_assert_eq!((end, frames.len() == expected.len()), if length == bytes.len() { (End::Root, true) } else { (End::CopyEnded, false) });
        }
    }
}

#[test]
fn a_gap_in_the_rules_is_no_root() {
    let frame = Frame::sampled(1, 0x1000, 0, 0);
    assert_eq!([Rule::MISSING, Rule::TRY_FP].map(|rule| frame.caller(rule, &X86)), [Err(End::NoRule); 2]);
    assert_eq!(frame.caller(Rule::new(kind::FROM_REGISTER, 11, 8), &X86), Err(End::NoRule));
}
