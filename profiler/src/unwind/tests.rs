//! The table and the step, against plain models and against framehop on real files.

use std::path::Path;

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder};
use object::{Object, ObjectSection};
use profiler_common::ring::PT_REGS_WORDS;
use profiler_common::rule::{Rule, Slot, TOP_WORDS, kind, register};
use profiler_common::step::{End, Frame, Thread, pt_regs_index};
use profiler_common::table::find_rule;
use proptest::prelude::*;

use super::{StackCopy, Table, table};
use crate::binary::{Elf, Root, frame_info};

/// A stack on which each word tells where it is.
struct Telltale;

impl Thread for Telltale {
    fn read(&self, address: u64) -> Option<u64> {
        Some(address + (1 << 40))
    }

    fn register(&self, _: u8) -> Option<u64> {
        None
    }
}

fn assert_same_as_framehop(path: &Path) {
    const SP: u64 = 0x10_0000;
    const FP: u64 = 0x20_0000;
    let elf = Elf::open(&Root::Own, path).unwrap();
    let (table, object) = (Table::of(&elf, || None).unwrap(), elf.object().unwrap());
    let section = |name| object.section_by_name(name).unwrap();
    let sections = ExplicitModuleSectionInfo {
        eh_frame_svma: Some(elf.section_range(&section(".eh_frame"))),
        eh_frame: Some(section(".eh_frame").data().unwrap()),
        ..Default::default()
    };
    let (mut oracle, mut cache) = (UnwinderX86_64::<&[u8]>::new(), CacheX86_64::new());
    oracle.add_module(Module::new(String::new(), 0..1 << 32, 0, sections));

    let (functions, mut random, mut compared) =
        (frame_info::function_ranges(&object), fastrand::Rng::with_seed(1), 0);
    for _ in 0..50_000 {
        let range = random.choice(&functions).unwrap().clone();
        let pc = range.start + random.u64(..(range.end - range.start).max(1));
        let rule = table.rule_at(elf.offsets_of(pc..pc).unwrap().start);
        // framehop follows only the stack and frame pointers.
        if !rule.is_plain() || rule.fp_slot() == Slot::LOST {
            continue;
        }
        let ours = Frame::sampled(pc, SP, FP, 0).caller(rule, &Telltale).unwrap();
        let mut registers = UnwindRegsX86_64::new(pc, SP, FP);
        let mut read = |address| Telltale.read(address).ok_or(());
        let return_address =
            oracle.unwind_frame(FrameAddress::InstructionPointer(pc), &mut registers, &mut cache, &mut read);
        assert_eq!(
            (Ok(Some(ours.pc + 1)), ours.sp, ours.fp),
            (return_address, registers.sp(), registers.bp()),
            "at {pc:#x} of {path:?}"
        );
        compared += 1;
    }
    assert!(compared > 49_000, "only {compared} addresses of {path:?} have plain rules");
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
    files.into_iter().for_each(|file| assert_same_as_framehop(file.as_ref()));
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
            let rule = Rule::from_register(register::SP, 8 * words);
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
    fn the_kernels_short_step_equals_the_full_one(from_fp: bool, words in 1..100i32, fp in slots(), bx in slots()) {
        let rule = Rule::from_register(if from_fp { register::FP } else { register::SP }, 8 * words).with_slots(fp, bx);
        prop_assume!(rule.is_plain());
        let frame = Frame::sampled(1, 0x1000, 0x9000, 7);
        let cfa = frame.plain_cfa(rule);
        let top = std::array::from_fn(|index| Telltale.read(cfa - 8 * (TOP_WORDS - index) as u64).unwrap());
        prop_assert_eq!(frame.plain_caller(rule, cfa, &top), frame.caller(rule, &Telltale).ok());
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
            let (base, offset) = [(register::SP, 24 + 8 * locals as i32), (register::FP, 24), (register::BX, 24)][usize::from(style)];
            rules.push(Rule::from_register(base, offset).with_slots(Slot(-2), Slot(-3)));
        }
        let mut registers = [0; PT_REGS_WORDS];
        for (number, value) in [(register::IP, rules.len() as u64 * 16 - 8), (register::SP, sp(&stack)), (register::FP, fp), (register::BX, bx)] {
            registers[pt_regs_index(number)] = value;
        }
        let bytes: Vec<u8> = stack.iter().rev().flat_map(|word| word.to_le_bytes()).collect();
        let expected: Vec<u64> = (0..rules.len() as u64).rev().map(|index| index * 16 + 8).collect();
        for length in [bytes.len(), cut.min(bytes.len() - 1)] {
            let mut frames = Vec::new();
            let end = StackCopy::of_pages(&registers, vec![(sp(&stack), &bytes[..length])]).unwind(&mut |pc| rules[pc as usize / 16], &mut frames);
            prop_assert!(expected.starts_with(&frames));
            prop_assert_eq!((end, frames.len() == expected.len()), if length == bytes.len() { (End::Root, true) } else { (End::CopyEnded, false) });
        }
    }
}

#[test]
fn a_gap_in_the_rules_is_no_root() {
    let frame = Frame::sampled(1, 0x1000, 0, 0);
    assert_eq!(
        [Rule::MISSING, Rule::TRY_FP].map(|rule| frame.caller(rule, &Telltale)),
        [Err(End::NoRule); 2]
    );
    assert_eq!(frame.caller(Rule::new(kind::FROM_REGISTER, 11, 8), &Telltale), Err(End::NoRule));
}
