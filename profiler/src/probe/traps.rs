//! The instructions at which the kernel stops for a site, so that it has exactly one hit a call and harms nothing.

use anyhow::{Context, Result, bail, ensure};
use profiler_common::cpu::native::register::{GOROUTINE, IP, SP};
use profiler_common::fetch::operator;

use super::code::{Code, Exits};
use super::location::Missing;
use super::shapes::Value;
use super::subject::Subject;
use crate::cpu::native::{self, CALL_BYTES};
use crate::expr::Expr;
use crate::fetch::{Mark, Place};

pub struct Trap {
    pub place: Place,
    /// What comes before the hit, and may drop it.
    pub steps: Vec<Step>,
    /// The address that it is shown at, and its values. `None` for a trap that only leaves marks.
    pub hit: Option<(Expr, Vec<Value>)>,
}

/// A mark has a frame and a word.
pub enum Step {
    Require(Expr),
    Mark(Mark, [Expr; 2]),
    RequireMark(Mark, [Expr; 2]),
    ForbidMark(Mark, [Expr; 2]),
}

fn parts(values: &[Value]) -> impl Iterator<Item = &Expr> {
    values.iter().flat_map(|value| value.parts.iter().flatten())
}

impl Trap {
    /// At exactly this instruction.
    pub fn new(
        subject: &Subject,
        address: u64,
        semaphore: Option<u64>,
        steps: Vec<Step>,
        hit: Option<(u64, Vec<Value>)>,
    ) -> Result<Self> {
        let skid = if subject.is_kernel() { native::KPROBE_SKID } else { 0 };
        let at_run_time = |other: u64| Expr::Register(IP).plus(other.wrapping_sub(address + skid));
        let relocate = |part| Some(if let Expr::Static(other) = part { at_run_time(other) } else { part });
        let hit = hit.map(|(shown_at, mut values)| {
            values
                .iter_mut()
                .flat_map(|value| value.parts.iter_mut().flatten())
                .for_each(|part| *part = part.rewrite(&relocate).expect("each part stays"));
            (at_run_time(shown_at), values)
        });
        Ok(Self { place: subject.place(address, semaphore, false)?, steps, hit })
    }

    pub fn values(&self) -> &[Value] {
        self.hit.as_ref().map_or(&[], |(_, values)| values)
    }
}

/// For an address, or a quicker instruction after it. Where a call begins with a loop, its jumps back
/// are marked, so that they count for no call.
pub fn at(
    subject: &Subject,
    address: u64,
    begins_call: bool,
    mut steps: Vec<Step>,
    hit: Option<(u64, Vec<Value>)>,
) -> Result<Vec<Trap>> {
    let (code, mut traps) = (Code::of(subject, address), Vec::new());
    for (jump, is_taken) in code.iter().filter(|_| begins_call).flat_map(|code| code.loops_to(address)) {
        let is_taken = is_taken.with_context(|| {
            format!("{} begins with a loop whose rounds prof cannot tell from calls", subject.label(address))
        })?;
        traps.push(Trap::new(
            subject,
            jump,
            None,
            vec![Step::Require(is_taken), Step::Mark(Mark::Loop, call_at_entry(subject))],
            None,
        )?);
    }
    if !traps.is_empty() {
        steps.insert(0, Step::ForbidMark(Mark::Loop, call_at_entry(subject)));
    }
    let operands = steps.iter().flat_map(|step| match step {
        Step::Require(condition) => std::slice::from_ref(condition),
        Step::Mark(_, operands) | Step::RequireMark(_, operands) | Step::ForbidMark(_, operands) => operands,
    });
    let needed: Vec<_> = operands.chain(hit.iter().flat_map(|(_, values)| parts(values))).collect();
    let stop = checked_stop(subject, code.as_ref(), address, &needed)?;
    traps.push(Trap::new(subject, stop, None, steps, hit)?);
    Ok(traps)
}

/// The kernel checks places in its own code.
fn checked_stop(subject: &Subject, code: Option<&Code>, address: u64, needed: &[&Expr]) -> Result<u64> {
    if subject.is_kernel() {
        return Ok(address);
    }
    let place = subject.label(address);
    let code = code.with_context(|| {
        format!(
            "{place} is in no function that prof knows, so it cannot tell that an instruction starts there"
        )
    })?;
    if code.from(address).is_none() {
        let near: Vec<_> = code.around(address).into_iter().map(|start| subject.label(start)).collect();
        bail!(
            "{place} is not the start of an instruction, and a probe there would corrupt the program: the nearest are {}",
            near.join(" and ")
        );
    }
    code.best_stop(subject, address, needed)
        .with_context(|| format!("the kernel cannot safely probe the instruction at {place}: choose another"))
}

/// Optimised code often says only that a variable is what a register was at the function's entry. These
/// traps keep such registers. Without an `entry`, those values are lost.
pub fn marks_at_entry(subject: &Subject, entry: Option<u64>, values: &mut [Value]) -> Result<Vec<Trap>> {
    let marks = register_marks(&parts(values).collect::<Vec<_>>());
    if marks.is_empty() {
        return Ok(Vec::new());
    }
    let traps = entry.and_then(|entry| at(subject, entry, true, marks, None).ok());
    for value in values.iter_mut().filter(|_| traps.is_none()) {
        if value.parts.iter().flatten().any(|part| part.has(|part| matches!(part, Expr::AtEntry(..)))) {
            value.parts = Err(Missing::OptimizedOut);
        }
    }
    Ok(traps.unwrap_or_default())
}

fn register_marks(parts: &[&Expr]) -> Vec<Step> {
    let is_needed = |register: u8| {
        parts.iter().any(|part| part.has(|part| matches!(part, Expr::AtEntry(own, _) if *own == register)))
    };
    let mark = |register| {
        Step::Mark(Mark::Register(register), [Expr::Register(SP).plus(CALL_BYTES), Expr::Register(register)])
    };
    (0..IP).filter(|&register| is_needed(register)).map(mark).collect()
}

/// `read` gives the values at an address, and is told if the result is not there yet.
pub fn at_returns(
    subject: &Subject,
    entry: u64,
    times_calls: bool,
    mut read: impl FnMut(u64, Option<Missing>) -> Result<Vec<Value>>,
) -> Result<Vec<Trap>> {
    let exits = if subject.is_kernel() { None } else { Exits::of(subject, entry) };
    let code = Code::of(subject, entry);
    let (mut traps, mut call, mut marks) = (Vec::new(), call_at_entry(subject), times_calls);
    let begins_with_loop = || code.as_ref().is_some_and(|code| code.loops_to(entry).next().is_some());
    // Replacing the return address breaks exceptions and Go's stacks, and cuts ours. It is the last resort.
    if subject.is_kernel()
        || (exits.as_ref().is_none_or(|exits| !exits.open_jumps.is_empty())
            && subject.is_plain_program()
            && !begins_with_loop())
    {
        ensure!(
            checked_stop(subject, code.as_ref(), entry, &[&Expr::Register(IP)])? == entry,
            "the kernel cannot probe its first instruction"
        );
        let mut values = read(entry, None)?;
        // The return address has been popped by then.
        let after_return = |part| match part {
            Expr::AtEntry(register, _) => Some(Expr::AtEntry(register, Box::new(Expr::Register(SP)))),
            part => Some(part),
        };
        for part in values.iter_mut().flat_map(|value| value.parts.iter_mut().flatten()) {
            *part = part.rewrite(&after_return).expect("each part stays");
        }
        ensure!(
            !parts(&values).any(|part| part.has(|part| matches!(part, Expr::Static(_)))),
            "%ip is not known there"
        );
        // The kernel may have replaced the return address before the entry's trap looks at it.
        call[1] = Expr::Constant(0);
        let claim = marks.then(|| {
            Step::RequireMark(
                Mark::Call,
                [Expr::Register(SP).plus(CALL_BYTES.wrapping_neg()), Expr::Constant(0)],
            )
        });
        traps.push(Trap {
            place: subject.place(entry, None, true)?,
            steps: claim.into_iter().collect(),
            hit: Some((Expr::Register(IP), values)),
        });
    } else {
        let Exits { returns, shared_returns, open_jumps } =
            exits.context("it leads on to code that prof cannot follow: probe a line of it")?;
        marks |= !shared_returns.is_empty() || !open_jumps.is_empty();
        let returns = returns.into_iter().chain(shared_returns).map(|address| (address, None));
        for (address, missing) in
            returns.chain(open_jumps.into_iter().map(|address| (address, Some(Missing::AfterTailCall))))
        {
            let claim = marks.then(|| Step::RequireMark(Mark::Call, call.clone()));
            traps.push(Trap::new(
                subject,
                address,
                None,
                claim.into_iter().collect(),
                Some((address, read(address, missing)?)),
            )?);
        }
        ensure!(!traps.is_empty(), "it never returns");
    }
    let mut steps = register_marks(&traps.iter().flat_map(|trap| parts(trap.values())).collect::<Vec<_>>());
    steps.extend(marks.then_some(Step::Mark(Mark::Call, call)));
    if !steps.is_empty() {
        let entry = code.filter(|_| subject.is_go()).map_or(entry, |code| code.after_stack_check(entry));
        traps.extend(at(subject, entry, true, steps, None)?);
    }
    Ok(traps)
}

/// A call's frame and return address, as they are at its first and last instructions. A goroutine's
/// stack moves, and the goroutine moves between threads, but its depth stays.
fn call_at_entry(subject: &Subject) -> [Expr; 2] {
    let (pointer, goroutine) = (Expr::Register(SP), Expr::Register(GOROUTINE));
    let depth = goroutine.clone().plus(8).load(8).with(operator::SUBTRACT, pointer.clone());
    [
        if subject.is_go() {
            depth.with_constant(operator::SHIFT_LEFT, 40).with(operator::XOR, goroutine)
        } else {
            pointer
        },
        native::return_address(),
    ]
}
