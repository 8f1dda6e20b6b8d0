//! `report --tasks` and `--mmaps`: the tree of a recording's threads, in perf's layout.

use std::collections::BTreeMap;
use std::io::{self, Write};

use crate::machine::{AddressSpace, CommId};
use crate::perfdata::file_id::FileId;
use crate::perfdata::record::{KERNEL_PID, Record};
use crate::replay::{Replay, Step};
use crate::text::printable;

/// As it was last.
struct Thread {
    pid: u32,
    parent: Option<u32>,
    comm: CommId,
    space: AddressSpace,
}

pub fn write(replay: &mut Replay, with_mappings: bool, out: &mut dyn Write) -> io::Result<()> {
    let mut threads = BTreeMap::new();
    let mut take = |Step { record, origin, machine, .. }: Step| {
        let (pid, tid, parent) = match *record {
            Record::Fork { task, .. } => {
                (task.pid, task.tid, Some(task.parent_tid).filter(|&parent| parent != task.tid))
            }
            Record::Comm { pid, tid, .. } => (pid, tid, None),
            Record::Mmap(mmap) if mmap.pid != KERNEL_PID => (mmap.pid, mmap.tid, None),
            Record::Sample(_) if !threads.contains_key(&origin.tid) => (origin.pid, origin.tid, None),
            _ => return,
        };
        let parent = parent.or(threads.get(&tid).and_then(|known: &Thread| known.parent));
        let space = machine.space(pid).filter(|_| with_mappings).cloned().unwrap_or_default();
        threads.insert(tid, Thread { pid, parent, comm: machine.comm(tid), space });
    };
    super::records::for_each(replay, |step| {
        take(step);
        Ok(())
    })?;
    threads.entry(0).or_insert(Thread {
        pid: 0,
        parent: None,
        comm: replay.machine.comm(0),
        space: AddressSpace::default(),
    });

    let mut children = BTreeMap::<Option<u32>, Vec<u32>>::new();
    threads.iter().rev().for_each(|(&tid, thread)| {
        children.entry(thread.parent.filter(|parent| threads.contains_key(parent))).or_default().push(tid)
    });
    writeln!(out, "#      pid      tid     ppid  comm")?;
    // Where ids were reused, threads may seem to descend from one another, and have no top.
    while let Some((_, tops)) = children.pop_first() {
        let mut waiting: Vec<_> = tops.into_iter().map(|tid| (tid, 0)).collect();
        while let Some((tid, depth)) = waiting.pop() {
            let Thread { pid, parent, comm, space } = &threads[&tid];
            let ids =
                [*pid, tid, parent.unwrap_or(u32::MAX)].map(|id| format!(" {:8}", id.cast_signed())).concat();
            writeln!(out, " {ids} |{:depth$}{}", "", replay.machine.comm_name(*comm))?;
            for mapping in space.mappings() {
                let image = &replay.machine.images[mapping.image];
                let inode = if let FileId::Inode { inode, .. } = image.file { inode } else { 0 };
                writeln!(
                    out,
                    "{:1$}{2:x}-{3:x} r-xp {4:08x} {inode} {5}",
                    "",
                    32 + depth,
                    mapping.start,
                    mapping.end,
                    mapping.file_offset,
                    printable(&image.path)
                )?;
            }
            waiting.extend(
                children.remove(&Some(tid)).into_iter().flatten().map(|child| (child, (depth + 1).min(1000))),
            );
        }
    }
    Ok(())
}
