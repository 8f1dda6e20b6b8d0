//! perf's JSON schema, version 1.

use std::io::{self, Write};

use serde_json::json;

use super::RECORDS_AT_ONCE;
use crate::perfdata::record::Record;
use crate::replay::{Item, Replay};
use crate::symbols::{Naming, SiteId};
use crate::text::{json_text, put_hex_digits, put_number};

/// Gives the number of samples.
pub fn write(replay: &mut Replay, out: &mut dyn Write) -> io::Result<u64> {
    let (metadata, features) = (&replay.metadata, &replay.metadata.features);
    let captured = metadata
        .modified
        .and_then(|time| jiff::Timestamp::try_from(time).ok())
        .map(|time| time.strftime("%Y-%m-%dT%H:%M:%SZ").to_string());
    let headers = json!({
        "header-version": 1, "captured-on": captured, "data-offset": metadata.data_offset, "data-size": metadata.data_size,
        "feat-offset": metadata.data_offset.saturating_add(metadata.data_size), "hostname": features.hostname, "os-release": features.os_release,
        "arch": features.arch, "cpu-desc": features.cpu_description, "cpuid": features.cpu_id, "nrcpus-online": features.cpus.map(|cpus| cpus[1]),
        "nrcpus-avail": features.cpus.map(|cpus| cpus[0]), "perf-version": features.version, "cmdline": features.command_line,
    });
    write!(
        out,
        "{{\n\t\"linux-perf-json-version\": 1,\n\t\"headers\": {},\n\t\"samples\": [",
        json_text(&headers)
    )?;
    let formats: Vec<_> =
        metadata.events.iter().map(|event| features.format_of(&event.attr).cloned()).collect();
    let (mut count, mut sites, mut comms) = (0, Vec::<String>::new(), Vec::<String>::new());
    let mut line = Vec::new();
    loop {
        let (mut hits, mut addresses) = (Vec::new(), Vec::<u64>::new());
        let (list, has_more) = replay.stretch(RECORDS_AT_ONCE, |step| {
            let (Some(Item::Sample(hit)), Record::Sample(sample)) = (step.item, step.record) else { return };
            let fields = formats[hit.origin.event].iter().flat_map(|format| format.values(sample.raw));
            let fields: String = fields
                .map(|(name, value)| {
                    format!(", {}: {}", json_text(&name.into()), json_text(&value.to_json()))
                })
                .collect();
            hits.push((hit, addresses.len(), fields));
            addresses.extend(step.addresses.kernel.iter().chain(&step.addresses.user));
        });
        sites.extend(
            (sites.len()..replay.symbolizer.names.site_count())
                .map(|site| describe(SiteId(site as u32), replay))
                .collect::<Vec<_>>(),
        );
        comms.extend(
            replay
                .machine
                .comm_names()
                .skip(comms.len())
                .map(|name| json_text(&name.into()))
                .collect::<Vec<_>>(),
        );
        for (hit, first, fields) in hits {
            let origin = hit.origin;
            line.clear();
            line.extend_from_slice(&b",\n\t\t{\"timestamp\": "[usize::from(count == 0)..]);
            put_number(&mut line, origin.time, 0, b' ');
            let ids = [(", \"pid\": ", origin.pid), (", \"tid\": ", origin.tid)];
            for (key, id) in ids.into_iter().chain(origin.cpu.map(|cpu| (", \"cpu\": ", cpu))) {
                line.extend_from_slice(key.as_bytes());
                put_number(&mut line, id.cast_signed(), 0, b' ');
            }
            write!(line, ", \"comm\": {}, \"callchain\": [", comms[hit.comm.0 as usize])?;
            for (depth, (site, &address)) in list.get(hit.stack).iter().zip(&addresses[first..]).enumerate() {
                line.extend_from_slice(&b", {\"ip\": \"0x"[if depth == 0 { 2 } else { 0 }..]);
                put_hex_digits(&mut line, address, 0);
                line.push(b'"');
                line.extend_from_slice(sites[site.0 as usize].as_bytes());
                line.push(b'}');
            }
            // A field may be called as one of the keys above, so they have an object of their own.
            match fields.strip_prefix(", ") {
                Some(fields) => write!(line, "], \"fields\": {{{fields}}}}}")?,
                None => line.extend_from_slice(b"]}"),
            }
            out.write_all(&line)?;
            count += 1;
        }
        if !has_more {
            return writeln!(out, "\n\t]\n}}").map(|()| count);
        }
    }
}

/// What follows a frame's address.
fn describe(site: SiteId, replay: &Replay) -> String {
    let function = replay.symbolizer.names.function(replay.symbolizer.names.outer_frame(site).function);
    match (function.naming, function.image) {
        (Naming::Address(_), _) | (_, None) => String::new(),
        (_, Some(image)) => format!(
            ", \"symbol\": {}, \"dso\": {}",
            json_text(&(*function.name).into()),
            json_text(&replay.machine.images[image].short_name().into())
        ),
    }
}
