//! The fields at the end of a sample, most of which say how a memory access went.

use super::attr::Attr;
use super::sys::*;
use crate::cursor::{Cursor, Words};

/// What a source of data is when the event does not say.
const NO_DATA_SOURCE: u64 = 0x0508_0021;

#[derive(Clone, Copy, Default)]
pub struct Tail<'a> {
    pub weight: u64,
    pub instruction_latency: u16,
    pub data_source: u64,
    pub transaction: u64,
    /// Their ABI, and their values.
    pub interrupt_registers: Option<(u64, Words<'a>)>,
    pub physical_address: u64,
}

impl<'a> Tail<'a> {
    /// `body` is what follows the user stack.
    pub(super) fn parse(attr: &Attr, mut body: Cursor<'a>) -> Option<Self> {
        let mut field =
            |fields: u64, absent: u64| if attr.samples(fields) { body.u64() } else { Some(absent) };
        let weight = field(PERF_SAMPLE_WEIGHT | PERF_SAMPLE_WEIGHT_STRUCT, 0)?;
        let (data_source, transaction) =
            (field(PERF_SAMPLE_DATA_SRC, NO_DATA_SOURCE)?, field(PERF_SAMPLE_TRANSACTION, 0)?);
        let interrupt_registers = match field(PERF_SAMPLE_REGS_INTR, 0)? {
            0 => None,
            abi => Some((abi, body.words(attr.sample_regs_intr.count_ones().into())?)),
        };
        let physical_address = if attr.samples(PERF_SAMPLE_PHYS_ADDR) { body.u64()? } else { 0 };
        let (weight, instruction_latency) = if attr.samples(PERF_SAMPLE_WEIGHT_STRUCT) {
            (weight & 0xffff_ffff, (weight >> 32) as u16)
        } else {
            (weight, 0)
        };
        Some(Self {
            weight,
            instruction_latency,
            data_source,
            transaction,
            interrupt_registers,
            physical_address,
        })
    }

    /// The fields of `union perf_mem_data_src`, in perf's words.
    pub fn describe_source(&self) -> String {
        let part = |first: u32, width: u32| self.data_source >> first & ((1 << width) - 1);
        let names = |bits: u64, names: &[&str]| {
            names
                .iter()
                .enumerate()
                .filter(|(bit, _)| bits >> bit & 1 != 0)
                .map(|(_, &name)| name.to_owned())
                .collect::<Vec<_>>()
        };
        let either =
            |names: Vec<String>| if names.is_empty() { "N/A".to_owned() } else { names.join(" or ") };
        let verdict = |bits: u64| {
            if bits & 2 != 0 {
                " hit"
            } else if bits & 4 != 0 {
                " miss"
            } else {
                ""
            }
        };
        let operation = names(part(1, 4), &["LOAD", "STORE", "PFETCH", "EXEC"])
            .into_iter()
            .next()
            .filter(|_| part(0, 1) == 0);
        let (level, number, tlb) = (part(5, 14), part(33, 4), part(26, 7));
        let mut levels = names(
            level >> 3,
            &[
                "L1",
                "LFB/MAB",
                "L2",
                "L3",
                "Local RAM",
                "Remote RAM (1 hop)",
                "Remote RAM (2 hops)",
                "Remote Cache (1 hop)",
                "Remote Cache (2 hops)",
                "I/O",
                "Uncached",
            ],
        );
        let numbered = [
            "L2 MHB",
            "Memory-side Cache",
            "L0",
            "Uncached",
            "CXL",
            "I/O",
            "Any cache",
            "LFB/MAB",
            "RAM",
            "PMEM",
            "N/A",
        ]
        .get((number as usize).wrapping_sub(5));
        levels.extend((number != 0).then(|| numbered.map_or(format!("L{number}"), |&name| name.to_owned())));
        let snoops = [
            names(part(19, 5), &["N/A", "None", "Hit", "Miss", "HitM"]),
            names(part(38, 2), &["Fwd", "Peer"]),
        ]
        .concat();
        format!(
            "|OP {}|LVL {}{}{}|SNP {}|TLB {}{}|LCK {}|BLK {}",
            operation.as_deref().unwrap_or("N/A"),
            if part(37, 1) != 0 { "Remote " } else { "" },
            either(levels),
            verdict(level),
            either(snoops),
            either(names(tlb >> 3, &["L1", "L2", "Walker", "Fault"])),
            verdict(tlb),
            ["No", "N/A", "Yes", "N/A"][part(24, 2) as usize],
            Some(names(part(41, 2), &[" Data", " Addr"]).concat())
                .filter(|names| !names.is_empty())
                .as_deref()
                .unwrap_or(" N/A"),
        )
    }
}
