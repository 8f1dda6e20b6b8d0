//! An SQLite database. docs/scripting.md has its tables, and some queries.

use std::path::Path;

use anyhow::Result;
use hashbrown::HashMap;
use rusqlite::{Connection, OpenFlags, params};

use super::RECORDS_AT_ONCE;
use crate::perfdata::record::Record;
use crate::replay::{Item, Replay};
use crate::symbols::{FunctionId, Naming, SiteId};

/// The file is new and is thrown away on any error, so it needs no journal. Names are added last, when all are known.
const SCHEMA: &str = "
    PRAGMA user_version = 1; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA foreign_keys = OFF;
    CREATE TABLE events (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
    CREATE TABLE comms (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
    CREATE TABLE functions (id INTEGER PRIMARY KEY, symbol TEXT, dso TEXT, in_kernel INTEGER NOT NULL, inlined INTEGER NOT NULL);
    CREATE TABLE frames (
        stack_id INTEGER NOT NULL, depth INTEGER NOT NULL, function_id INTEGER NOT NULL REFERENCES functions,
        source TEXT, line INTEGER, PRIMARY KEY (stack_id, depth)) WITHOUT ROWID;
    CREATE TABLE samples (
        id INTEGER PRIMARY KEY, event_id INTEGER NOT NULL REFERENCES events, time INTEGER NOT NULL, pid INTEGER NOT NULL,
        tid INTEGER NOT NULL, cpu INTEGER, comm_id INTEGER NOT NULL REFERENCES comms, period INTEGER NOT NULL,
        function_id INTEGER NOT NULL REFERENCES functions, stack_id INTEGER NOT NULL, cut INTEGER NOT NULL, fields TEXT);
    CREATE VIEW samples_view AS
        SELECT samples.id, events.name AS event, time, pid, tid, cpu, comms.name AS comm, period, symbol, dso, stack_id, cut, fields
        FROM samples JOIN events ON events.id = event_id JOIN comms ON comms.id = comm_id JOIN functions ON functions.id = function_id;
    CREATE VIEW frames_view AS
        SELECT stack_id, depth, symbol, dso, in_kernel, inlined, source, line FROM frames JOIN functions ON functions.id = function_id;
";

/// Gives the number of samples.
pub fn write(replay: &mut Replay, path: &Path) -> Result<u64> {
    let mut connection = Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NOFOLLOW | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    connection.execute_batch(SCHEMA)?;
    let transaction = connection.transaction()?;
    let mut add_sample =
        transaction.prepare("INSERT INTO samples VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
    let mut add_frame = transaction.prepare("INSERT INTO frames VALUES (?, ?, ?, ?, ?)")?;
    let formats: Vec<_> = replay
        .metadata
        .events
        .iter()
        .map(|event| replay.metadata.features.format_of(&event.attr).cloned())
        .collect();
    let (mut stacks, mut count) = (HashMap::<Box<[SiteId]>, i64>::new(), 0);
    loop {
        let mut hits = Vec::new();
        let (list, has_more) = replay.stretch(RECORDS_AT_ONCE, |step| {
            let (Some(Item::Sample(hit)), Record::Sample(sample)) = (step.item, step.record) else { return };
            let fields = formats[hit.origin.event].as_ref().map(|format| {
                format
                    .values(sample.raw)
                    .map(|(name, value)| (name, value.to_json()))
                    .collect::<serde_json::Value>()
                    .to_string()
            });
            hits.push((hit, fields));
        });
        let names = &replay.symbolizer.names;
        for (hit, fields) in hits {
            let (origin, sites, next) = (hit.origin, list.get(hit.stack), stacks.len() as i64);
            let stack =
                stacks.get(sites).copied().unwrap_or_else(|| *stacks.entry(sites.into()).or_insert(next));
            for (frame, depth) in
                sites.iter().filter(|_| stack == next).flat_map(|&site| names.frames(site)).zip(0i64..)
            {
                add_frame.execute(params![
                    stack,
                    depth,
                    frame.function.0,
                    frame.line.map(|line| names.file(line)),
                    frame.line.map(|line| line.number)
                ])?;
            }
            let (time, period, function) =
                (origin.time.cast_signed(), hit.period.cast_signed(), names.outer_frame(sites[0]).function.0);
            let (pid, tid, is_cut) =
                (origin.pid.cast_signed(), origin.tid.cast_signed(), list.end(hit.stack).is_cut());
            add_sample.execute(params![
                origin.event as i64,
                time,
                pid,
                tid,
                origin.cpu,
                hit.comm.0,
                period,
                function,
                stack,
                is_cut,
                fields
            ])?;
            count += 1;
        }
        if !has_more {
            break;
        }
    }
    drop((add_sample, add_frame));
    add_names(replay, &transaction)?;
    transaction.commit()?;
    Ok(count)
}

fn add_names(replay: &Replay, connection: &Connection) -> Result<()> {
    for (event, id) in replay.metadata.events.iter().zip(0i64..) {
        connection.execute("INSERT INTO events VALUES (?, ?)", params![id, event.name])?;
    }
    let mut add_comm = connection.prepare("INSERT INTO comms VALUES (?, ?)")?;
    replay
        .machine
        .comm_names()
        .zip(0i64..)
        .try_for_each(|(name, id)| add_comm.execute(params![id, name]).map(drop))?;
    let (names, mut add_function) =
        (&replay.symbolizer.names, connection.prepare("INSERT INTO functions VALUES (?, ?, ?, ?, ?)")?);
    for id in 0..names.all_frames().iter().map(|frame| frame.function.0 + 1).max().unwrap_or(0) {
        let function = names.function(FunctionId(id));
        let symbol = Some(&*function.name).filter(|_| !matches!(function.naming, Naming::Address(_)));
        let file = function.image.map(|image| &replay.machine.images[image].name);
        add_function.execute(params![
            id,
            symbol,
            file,
            function.in_kernel,
            function.naming == Naming::Inlined
        ])?;
    }
    Ok(())
}
