//! The two events that system calls make, with the paths that they are given.

use anyhow::{Context, Result};
use profiler_common::cpu::native::register::IP;
use profiler_common::cpu::native::{PT_REGS_SYSCALL, PT_REGS_SYSCALL_ARGUMENTS};
use profiler_common::fetch::{COMPAT_SYSCALL, SYSCALL_SLOTS, UNKNOWN_SYSCALL, operator};

use super::{Hook, Place, Program, Traced, filter};
use crate::cpu::native::RESULT_REGISTERS;
use crate::expr::Expr;
use crate::text::printable;
use crate::tracepoint::syscalls::{self, COMPAT_BIT, Signature, Signatures, TEXT_FIELDS};
use crate::tracepoint::{Field, Format, IP_FIELD, Layout};

const NUMBER: Expr = Expr::Context { offset: PT_REGS_SYSCALL as u16 * 8, size: 4 };

/// One list of calls, and the filters for it.
pub struct Choice {
    /// `None` is all of them, even those that prof does not know.
    pub numbers: Option<Vec<u32>>,
    pub filters: Vec<String>,
}

/// Entries and exits. An exit has the arguments too, since a path can be read only once its page is in memory.
pub fn events(choices: &[Choice], signatures: &Signatures) -> Result<[Traced; 2]> {
    let mut events = syscalls::formats().map(|format| Traced { format, hooks: Vec::new(), filter: None });
    for slot in 0..SYSCALL_SLOTS {
        let Some(choice) = choices
            .iter()
            .rfind(|choice| choice.numbers.as_ref().is_none_or(|numbers| numbers.contains(&slot)))
        else {
            continue;
        };
        let signature = signatures.get(if slot < UNKNOWN_SYSCALL { slot } else { COMPAT_BIT });
        for (Traced { format, hooks, .. }, is_exit) in events.iter_mut().zip([false, true]) {
            let mut program = fetch(format, &signature, slot, is_exit);
            for text in &choice.filters {
                let context =
                    || format!("bad filter '{}' for {}", printable(text.as_bytes()), signature.name);
                // An entry passes a filter that asks about its result. These exits have other arguments.
                match filter::parse(text, &by_argument_names(format, &signature, is_exit)) {
                    Ok(_) if is_exit && signature.name.starts_with("execve") && !text.contains("ret") => {}
                    Ok((condition, _)) => program.require(&condition),
                    Err(error) if is_exit => return Err(error).with_context(context),
                    Err(_) => {}
                }
            }
            hooks.push(Hook {
                place: Place::Syscall(slot + if is_exit { SYSCALL_SLOTS } else { 0 }),
                program,
            });
        }
    }
    Ok(events)
}

fn field<'a>(format: &'a Format, name: &str) -> &'a Field {
    format.field(name).expect("the format is our own")
}

fn argument(format: &Format, index: usize) -> Field {
    let all = field(format, "args");
    Field { offset: all.offset + 8 * index, size: 8, layout: Layout::Scalar, fault_bit: None, ..all.clone() }
}

/// An argument, among the saved registers.
fn given(index: usize) -> Expr {
    Expr::Context { offset: PT_REGS_SYSCALL_ARGUMENTS[index] as u16 * 8, size: 8 }
}

fn fetch(format: &Format, signature: &Signature, slot: u32, is_exit: bool) -> Program {
    let mut program = Program::new(format.fixed_bytes());
    let mark = if slot == COMPAT_SYSCALL { COMPAT_BIT } else { 0 };
    program.store(&NUMBER.with_constant(operator::OR, mark.into()), field(format, "id"));
    program.store(
        &if is_exit { Expr::Register(RESULT_REGISTERS[0]) } else { Expr::Constant(0) },
        field(format, "ret"),
    );
    for index in 0..PT_REGS_SYSCALL_ARGUMENTS.len() {
        let is_used = index < signature.arguments.len();
        program.store(&if is_used { given(index) } else { Expr::Constant(0) }, &argument(format, index));
    }
    program.store(&Expr::Register(IP), field(format, IP_FIELD));
    let mut texts = signature.texts();
    for name in TEXT_FIELDS {
        match texts.next() {
            Some(index) => {
                program.store_text(&given(index), &Expr::Constant(u64::MAX), true, field(format, name))
            }
            None => program.store(&Expr::Constant(0), field(format, name)),
        }
    }
    program
}

/// The same record, with the fields that a filter names.
fn by_argument_names(format: &Format, signature: &Signature, is_exit: bool) -> Format {
    let named = signature.arguments.iter().enumerate().map(|(index, own)| {
        let number = Field { size: own.bytes(), is_signed: own.is_signed(), ..argument(format, index) };
        let text = signature
            .texts()
            .position(|text| text == index)
            .map(|text| field(format, TEXT_FIELDS[text]).clone());
        Field { name: own.name.clone(), ..text.unwrap_or(number) }
    });
    format.with_fields(named.chain(is_exit.then(|| field(format, "ret").clone())).collect())
}
