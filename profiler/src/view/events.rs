//! A recording's events and their attributes, in perf's words: for `evlist`, and for `--header`.

use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::reader::Metadata;

const SAMPLE_FIELDS: &str = "IP TID TIME ADDR READ CALLCHAIN ID CPU PERIOD STREAM_ID RAW BRANCH_STACK REGS_USER STACK_USER \
    WEIGHT DATA_SRC IDENTIFIER TRANSACTION REGS_INTR PHYS_ADDR AUX CGROUP DATA_PAGE_SIZE CODE_PAGE_SIZE WEIGHT_STRUCT";
const READ_FIELDS: &str = "TOTAL_TIME_ENABLED TOTAL_TIME_RUNNING ID GROUP LOST";
const BRANCH_KINDS: &str = "USER KERNEL HV ANY ANY_CALL ANY_RETURN IND_CALL ABORT_TX IN_TX NO_TX COND CALL_STACK IND_JUMP CALL \
    NO_FLAGS NO_CYCLES TYPE_SAVE HW_INDEX PRIV_SAVE COUNTERS";
/// By bit. `precise_ip` has two.
const FLAGS: &str = "disabled inherit pinned exclusive exclude_user exclude_kernel exclude_hv exclude_idle mmap comm freq inherit_stat \
    enable_on_exec task watermark precise_ip - mmap_data sample_id_all exclude_host exclude_guest exclude_callchain_kernel \
    exclude_callchain_user mmap2 comm_exec use_clockid context_switch write_backward namespaces ksymbol bpf_event aux_output cgroup \
    text_poke build_id inherit_thread remove_on_exec sigtrap defer_callchain defer_output";

/// Each field that is not zero, with its value.
pub fn attributes(attr: &Attr) -> impl Iterator<Item = (&'static str, String)> {
    let (number, hex) = (
        |value: u64| (value != 0).then(|| value.to_string()),
        |value: u64| (value != 0).then(|| format!("{value:#x}")),
    );
    let bits = |names: &str, value: u64| {
        (value != 0).then(|| {
            names
                .split(' ')
                .zip(0..)
                .filter(|(_, bit)| value >> bit & 1 != 0)
                .map(|(name, _)| name)
                .collect::<Vec<_>>()
                .join("|")
        })
    };
    let first = [
        ("type", number(attr.kind.into())),
        ("size", number(attr.size.into())),
        ("config", hex(attr.config)),
        ("{ sample_period, sample_freq }", number(attr.sample_period)),
        ("sample_type", bits(SAMPLE_FIELDS, attr.sample_type)),
        ("read_format", bits(READ_FIELDS, attr.read_format)),
    ];
    let flags = FLAGS.split(' ').zip(0..).filter(|(name, _)| *name != "-").map(|(name, bit)| {
        (name, number(if bit == flag::PRECISE_SHIFT { attr.precise_ip() } else { attr.flags >> bit & 1 }))
    });
    let last = [
        ("{ wakeup_events, wakeup_watermark }", number(attr.wakeup_watermark.into())),
        ("bp_type", number(attr.bp_type.into())),
        ("{ bp_addr, config1 }", hex(attr.config1)),
        ("{ bp_len, config2 }", hex(attr.config2)),
        ("branch_sample_type", bits(BRANCH_KINDS, attr.branch_sample_type)),
        ("sample_regs_user", hex(attr.sample_regs_user)),
        ("sample_stack_user", number(attr.sample_stack_user.into())),
        ("clockid", number(attr.clockid.cast_unsigned().into())),
        ("sample_regs_intr", hex(attr.sample_regs_intr)),
        ("aux_watermark", number(attr.aux_watermark.into())),
        ("sample_max_stack", number(attr.sample_max_stack.into())),
    ];
    first
        .into_iter()
        .chain(flags)
        .chain(last)
        .filter_map(|(name, value)| Some((name, value?)))
        .collect::<Vec<_>>()
        .into_iter()
}

#[derive(Clone, Copy, Default)]
pub struct Listing {
    pub attributes: bool,
    pub rates: bool,
    pub groups: bool,
    pub fields: bool,
}

/// A line for each event, or for each group.
pub fn list(metadata: &Metadata, listing: Listing) -> Vec<String> {
    let lines = metadata.events.iter().enumerate().filter_map(|(index, event)| {
        let (attr, mut details) = (&event.attr, Vec::new());
        if let Some(group) = metadata
            .features
            .groups
            .iter()
            .find(|group| listing.groups && group.len() > 1 && group.contains(&index))
        {
            let names =
                metadata.events.iter().take(group.end).skip(group.start).map(|event| event.name.as_str());
            return (index == group.start).then(|| format!("{{{}}}", names.collect::<Vec<_>>().join(",")));
        }
        if listing.attributes {
            details.extend(attributes(attr).map(|(name, value)| format!("{name}: {value}")));
        } else if listing.rates {
            details.push(format!(
                "sample_{}={}",
                if attr.has(flag::FREQ) { "freq" } else { "period" },
                attr.sample_period
            ));
        }
        if listing.fields {
            let names = metadata.features.format_of(attr).map(|format| {
                format.own_fields().map(|field| field.name.as_str()).collect::<Vec<_>>().join(",")
            });
            details.push(
                names.map_or("(not a tracepoint)".to_owned(), |names| format!("trace_fields: {names}")),
            );
        }
        Some(if details.is_empty() {
            event.name.clone()
        } else {
            format!("{}: {}", event.name, details.join(", "))
        })
    });
    lines.collect()
}
