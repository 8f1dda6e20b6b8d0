//! Each kind of record as one line in perf's words, for `script --show-*-events` and `report -D`.

use std::io::{self, Write};

use crate::cursor::Cursor;
use crate::perfdata::file_id::FileId;
use crate::perfdata::framing::{HEADER_BYTES, Header, kind};
use crate::perfdata::record::{Mmap, Record};
use crate::perfdata::sys::*;
use crate::replay::{Item, Replay, Step};
use crate::text::printable;

/// C's `%#x`.
fn hex(number: u64) -> String {
    if number == 0 { "0".to_owned() } else { format!("{number:#x}") }
}

pub fn describe(step: &Step) -> String {
    let swapped = step.metadata.events.swapped;
    let header = Header::parse(step.bytes, swapped).expect("it has been parsed");
    let body = Cursor::new(&step.bytes[HEADER_BYTES..], swapped);
    format!("PERF_RECORD_{}{}", kind::name(header.kind), details(step, header, body).unwrap_or_default())
}

fn details(step: &Step, header: Header, mut body: Cursor) -> Option<String> {
    Some(match (step.record, header.kind) {
        (Record::Sample(sample), _) => {
            let (pid, tid) = (step.origin.pid.cast_signed(), step.origin.tid.cast_signed());
            format!(
                "(IP, {:#x}): {pid}/{tid}: {} period: {} addr: {}",
                header.misc,
                hex(sample.ip),
                sample.period,
                hex(sample.address.unwrap_or(0))
            )
        }
        (Record::Mmap(mmap), _) => mapping(mmap, header, body)?,
        (Record::Comm { pid, tid, name, exec }, _) => {
            format!("{}: {}:{pid}/{tid}", if *exec { " exec" } else { "" }, printable(name))
        }
        (Record::Fork { task, .. } | Record::Exit(task), _) => {
            let [pid, tid, parent_pid, parent_tid] =
                [task.pid, task.tid, task.parent_pid, task.parent_tid].map(u32::cast_signed);
            format!("({pid}:{tid}):({parent_pid}:{parent_tid})")
        }
        (Record::Lost(count), _) => format!(" lost {count}"),
        (Record::LostSamples(count), _) => format!(": lost samples :{count}"),
        (&Record::Switch { is_out, is_preempted, other }, _) => {
            let direction = if is_preempted {
                "OUT preempt"
            } else if is_out {
                "OUT"
            } else {
                "IN"
            };
            let other = other.map(|ids| ids.map(u32::cast_signed)).map(|[pid, tid]| {
                format!("  {} pid/tid: {pid:5}/{tid:<5}", if is_out { "next" } else { "prev" })
            });
            format!(" {direction:11}{}", other.unwrap_or_default())
        }
        (Record::Ksymbol { start, length, name, removed }, _) => {
            body.bytes(12)?;
            format!(
                " addr {start:x} len {length} type {} flags {:#x} name {}",
                body.u16()?,
                u8::from(*removed),
                printable(name)
            )
        }
        (Record::BuildId(entry), _) => format!(": {} {}", entry.id, printable(&entry.path)),
        (_, PERF_RECORD_NAMESPACES) => {
            let (pid, tid, count) = (body.u32()?, body.u32()?, body.u64()?);
            let names =
                ["net", "uts", "ipc", "pid", "user", "mnt", "cgroup"].iter().take(count as usize).enumerate();
            let all = names
                .map(|(index, name)| Some(format!("{index}/{name}: {}/{}", body.u64()?, hex(body.u64()?))))
                .collect::<Option<Vec<_>>>()?;
            format!(
                " {pid}/{tid} - nr_namespaces: {count}\n\t\t[{}]",
                all.chunks(4).map(|line| line.join(", ")).collect::<Vec<_>>().join(", \n\t\t ")
            )
        }
        (_, PERF_RECORD_CGROUP) => format!(" cgroup: {} {}", body.u64()?, printable(body.padded_string())),
        (_, PERF_RECORD_BPF_EVENT) => {
            format!(" type {}, flags {}, id {}", body.u16()?, body.u16()?, body.u32()?)
        }
        (_, PERF_RECORD_TEXT_POKE) => {
            format!(" {:x} old len {} new len {}", body.u64()?, body.u16()?, body.u16()?)
        }
        _ => return None,
    })
}

fn mapping(mmap: &Mmap, header: Header, mut body: Cursor) -> Option<String> {
    let start = format!(
        " {}/{}: [{}({}) @ {}",
        mmap.pid.cast_signed(),
        mmap.tid.cast_signed(),
        hex(mmap.start),
        hex(mmap.length),
        hex(mmap.file_offset)
    );
    if header.kind == PERF_RECORD_MMAP {
        return Some(format!(
            "{start}]: {} {}",
            if mmap.executable { 'x' } else { 'r' },
            printable(mmap.path)
        ));
    }
    let file = match mmap.file {
        FileId::Build(id) => format!("<{id}>"),
        FileId::Inode { major, minor, inode, generation } => {
            format!("{major:02x}:{minor:02x} {inode} {generation}")
        }
        FileId::Unknown => "00:00 0 0".to_owned(),
    };
    body.bytes(56)?;
    Some(format!("{start} {file}]: {} {}", permissions(body.u32()?, body.u32()?), printable(mmap.path)))
}

fn permissions(protection: u32, flags: u32) -> String {
    let access =
        "rwx".chars().enumerate().map(|(bit, letter)| if protection >> bit & 1 != 0 { letter } else { '-' });
    access.chain([if flags.cast_signed() & libc::MAP_SHARED != 0 { 's' } else { 'p' }]).collect()
}

/// For those who need no names. Stops at the first error.
pub fn for_each(replay: &mut Replay, mut take: impl FnMut(Step) -> io::Result<()>) -> io::Result<()> {
    let mut result = Ok(());
    while result.is_ok()
        && replay
            .advance_fully(|step| result = std::mem::replace(&mut result, Ok(())).and_then(|()| take(step)))
    {
        replay.stacks.take_list();
    }
    result
}

/// A record's bytes, and what they say.
pub fn dump(step: Step, out: &mut dyn Write) -> io::Result<()> {
    // A sample that has read several counters comes once for each.
    if matches!(step.item, Some(Item::Sample(hit)) if hit.origin.event != step.origin.event) {
        return Ok(());
    }
    let (size, origin) = (step.bytes.len(), step.origin);
    writeln!(out, "\n. ... raw event: size {size} bytes")?;
    for (line, bytes) in step.bytes.chunks(16).enumerate() {
        let digits: String = bytes.iter().map(|byte| format!(" {byte:02x}")).collect();
        let letters: String = bytes
            .iter()
            .map(|&byte| if byte.is_ascii_graphic() || byte == b' ' { byte as char } else { '.' })
            .collect();
        writeln!(out, ".  {:04x}: {digits:48}  {letters}", 16 * line)?;
    }
    writeln!(
        out,
        "\n{}{} [{size:#x}]: {}",
        origin.cpu.map(|cpu| format!("{cpu} ")).unwrap_or_default(),
        origin.time,
        describe(&step)
    )?;
    let Record::Sample(sample) = step.record else { return Ok(()) };
    if let Some(chain) = sample.chain {
        writeln!(out, "... FP chain: nr:{}", chain.len())?;
        chain
            .iter()
            .enumerate()
            .try_for_each(|(index, word)| writeln!(out, "..... {index:2}: {word:016x}"))?;
    }
    if sample.branches.len() > 0 {
        writeln!(out, "... branch stack: nr:{}", sample.branches.len() / 3)?;
        sample.branch_list().enumerate().try_for_each(|(index, branch)| {
            writeln!(
                out,
                "..... {index:2}: {:016x} -> {:016x} {} cycles",
                branch.from, branch.to, branch.cycles
            )
        })?;
    }
    let comm = step.machine.comm(origin.tid);
    writeln!(out, " ... thread: {}:{}", step.machine.comm_name(comm), origin.tid.cast_signed())
}
