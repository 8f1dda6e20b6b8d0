//! The fields of `script` that few samples have: those of tracepoints, memory accesses, registers and branches.

use std::io::{self, Write};

use super::script_fields::{Field, Fields};
use crate::cpu;
use crate::cursor::Words;
use crate::perfdata::sample::{Branch, Sample};
use crate::replay::{Replay, Step};
use crate::symbols::{Naming, RecordedKernel, SiteId};
use crate::tracepoint::Format;

/// Those that stand before the sample's address.
pub fn write_before(
    fields: Fields,
    step: &Step,
    sample: &Sample,
    format: Option<&Format>,
    kernel: &RecordedKernel,
    out: &mut Vec<u8>,
) -> io::Result<()> {
    let events = &step.metadata.events;
    let tail = || sample.tail(step.bytes, &events[step.origin.event].attr, events.swapped);
    format.iter().for_each(|format| {
        format.print(sample.raw, &|address| kernel.function_name(address, &step.machine.images), out)
    });
    if fields.has(Field::Address) {
        write!(out, "{:16x}", sample.address.unwrap_or(0))?;
    }
    if fields.has(Field::DataSource) {
        write!(out, "{:16x} {}", tail().data_source, tail().describe_source())?;
    }
    if fields.has(Field::Weight) {
        write!(out, "{:16}", tail().weight)?;
    }
    if fields.has(Field::InstructionLatency) {
        write!(out, "{:16}", tail().instruction_latency)?;
    }
    Ok(())
}

/// Those that stand after its stack.
pub fn write_after(fields: Fields, step: &Step, sample: &Sample, out: &mut Vec<u8>) -> io::Result<()> {
    let [interrupted, user] = if fields.has(Field::InterruptRegisters) || fields.has(Field::UserRegisters) {
        registers(step, sample)
    } else {
        Default::default()
    };
    for (field, text) in [(Field::InterruptRegisters, interrupted), (Field::UserRegisters, user)] {
        out.extend(text.bytes().filter(|_| fields.has(field)));
    }
    for branch in sample.branch_list().filter(|_| fields.has(Field::Branches)) {
        write!(out, " {:#x}/{:#x}{}", branch.from, branch.to, flags(&branch))?;
    }
    if fields.has(Field::PhysicalAddress) {
        write!(
            out,
            "{:16x}",
            sample
                .tail(step.bytes, &step.metadata.events[step.origin.event].attr, step.metadata.events.swapped)
                .physical_address
        )?;
    }
    Ok(())
}

/// At the interrupt, and in user space. Empty where the sample has none.
pub fn registers(step: &Step, sample: &Sample) -> [String; 2] {
    let (events, cpu) = (&step.metadata.events, cpu::of_machine(step.metadata.features.arch.as_deref()));
    let attr = &events[step.origin.event].attr;
    let text = |mask: u64, found: Option<(u64, Words)>| {
        let Some((abi, values)) = found else { return String::new() };
        let name = |bit: usize| {
            cpu.and_then(|cpu| cpu::perf_register_name(cpu, bit)).map_or(format!("r{bit}"), str::to_owned)
        };
        let pairs = (0..64)
            .filter(|bit| mask >> bit & 1 != 0)
            .zip(values.iter())
            .map(|(bit, value)| format!("{:>5}:{value:#x} ", name(bit)));
        format!(" ABI:{abi} {}", pairs.collect::<String>())
    };
    [
        text(attr.sample_regs_intr, sample.tail(step.bytes, attr, events.swapped).interrupt_registers),
        text(
            attr.sample_regs_user,
            sample.user_registers.map(|user| (1 + u64::from(user.is_64_bit), user.values)),
        ),
    ]
}

fn flags(branch: &Branch) -> String {
    let letter = |is_so: bool, letter| if is_so { letter } else { '-' };
    let prediction = branch.is_mispredicted.map_or('-', |is_so| if is_so { 'M' } else { 'P' });
    format!(
        "/{prediction}/{}/{}/{}/ ",
        letter(branch.in_transaction, 'X'),
        letter(branch.is_abort, 'A'),
        branch.cycles
    )
}

/// `main+0x10`
pub fn place_of(site: SiteId, replay: &Replay) -> String {
    let function = replay.symbolizer.names.function(replay.symbolizer.names.outer_frame(site).function);
    match function.naming {
        Naming::Address(_) => "[unknown]".to_owned(),
        _ => format!(
            "{}+{:#x}",
            function.name,
            function.distance_to(replay.stacks.sites()[site.0 as usize].offset)
        ),
    }
}

pub fn write_named_branches(sites: &[SiteId], branches: &[Branch], replay: &Replay, out: &mut Vec<u8>) {
    for (&[from, to], branch) in sites.as_chunks().0.iter().zip(branches) {
        out.extend(format!(" {}/{}{}", place_of(from, replay), place_of(to, replay), flags(branch)).bytes());
    }
}
