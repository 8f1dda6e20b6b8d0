//! `report --header` and `report --stats`, in perf's layout.

use std::io::{self, Write};

use super::events::attributes;
use super::records;
use crate::perfdata::events::Event;
use crate::perfdata::framing::kind;
use crate::perfdata::reader::Metadata;
use crate::replay::{Item, Replay};
use crate::text::seconds;

pub fn write_header(metadata: &Metadata, out: &mut dyn Write) -> io::Result<()> {
    let features = &metadata.features;
    let captured = metadata.modified.and_then(|time| jiff::Zoned::try_from(time).ok());
    let times = features.sample_times;
    let before_events = [
        ("captured on   ", captured.map(|time| time.strftime("%a %b %e %H:%M:%S %Y").to_string())),
        ("data offset   ", Some(metadata.data_offset.to_string())),
        ("data size     ", Some(metadata.data_size.to_string())),
        ("hostname", features.hostname.clone()),
        ("os release", features.os_release.clone()),
        ("perf version", features.version.clone()),
        ("arch", features.arch.clone()),
        ("nrcpus online", features.cpus.map(|[_, online]| online.to_string())),
        ("nrcpus avail", features.cpus.map(|[available, _]| available.to_string())),
        ("cpudesc", features.cpu_description.clone()),
        ("cpuid", features.cpu_id.clone()),
        ("total memory", features.memory_kib.map(|kib| format!("{kib} kB"))),
        ("cmdline", Some(features.command_line.join(" ")).filter(|line| !line.is_empty())),
    ];
    let after_events = [
        ("time of first sample", times.map(|[first, _]| seconds(first))),
        ("time of last sample", times.map(|[_, last]| seconds(last))),
        (
            "sample duration",
            times.map(|[first, last]| format!("{:10.3} ms", last.saturating_sub(first) as f64 / 1e6)),
        ),
        ("compressed", features.zstd_level.map(|level| format!("Zstd, level = {level}"))),
    ];
    let events = metadata.events.iter().map(|event| ("event", Some(describe(event))));
    writeln!(out, "# ========")?;
    for (name, value) in before_events.into_iter().chain(events).chain(after_events) {
        value.map_or(Ok(()), |value| writeln!(out, "# {name} : {value}"))?;
    }
    writeln!(out, "# ========\n#")
}

fn describe(event: &Event) -> String {
    attributes(&event.attr)
        .fold(format!("name = {}", event.name), |line, (name, value)| format!("{line}, {name} = {value}"))
}

/// With `dumps`, each record comes first.
pub fn write_stats(mut replay: Replay, dumps: bool, out: &mut dyn Write) -> io::Result<()> {
    let mut samples: Vec<_> = replay.metadata.events.iter().map(|event| (event.name.clone(), 0u64)).collect();
    if !dumps {
        replay.leave_out_stacks();
    }
    records::for_each(&mut replay, |step| {
        if let Some(Item::Sample(hit)) = step.item {
            samples[hit.origin.event].1 += 1
        }
        if dumps { records::dump(step, out) } else { Ok(()) }
    })?;
    let summary = replay.finish();
    let total: u64 = summary.counts.values().sum();
    writeln!(out, "\nAggregated stats:\n{:>16} events: {total:10}", "TOTAL")?;
    for (&record, &count) in &summary.counts {
        writeln!(
            out,
            "{:>16} events: {count:10}  ({:4.1}%)",
            kind::name(record),
            100.0 * count as f64 / total as f64
        )?;
    }
    for (name, count) in samples.iter().filter(|(_, count)| *count > 0) {
        writeln!(out, "{name} stats:\n{:>16} events: {count:10}", "SAMPLE")?;
    }
    Ok(())
}
