//! Inserts batches: first the frames and stacks that the server may lack, and then the weights.

use std::fmt;

use anyhow::{Context, Result};
use hashbrown::{HashMap, HashSet};

use super::rows::{FrameRow, Row, SamplesRow, StackRow, Value};
use super::{FRAMES, KIND, SAMPLES, SCHEMA, STACKS, lacks_table, post};
use crate::analysis::named::{FrameKind, NamedProfile};
use crate::fleet::batch::{Batch, Stack};
use crate::fleet::content_id;
use crate::fleet::server::{Access, Server, gzip};
use crate::fleet::summary::Frame;
use crate::fleet::uploader::{Delivery, Destination, PATIENCE};
use crate::labels::{Labels, own};

/// The tables forget what is not sent again: see schema.sql.
const RESEND_SECONDS: u32 = 24 * 3600;
/// They then take 2.4 MB.
const MAX_KNOWN_IDS: usize = 200_000;
/// The first version that can gather the inserts of many clients.
const GATHERS_INSERTS: u32 = 22;

pub struct ClickHouse {
    server: Server,
    /// What holds as long as nothing fails. Afterwards, it may be another server that answers.
    session: Option<Session>,
}

struct Session {
    version: u32,
    /// The time of its first batch.
    started: u32,
    /// Of the frames and stacks that the server has.
    known: HashSet<u64>,
}

/// The rows of one batch, by table.
struct Encoder<'a> {
    profile: &'a NamedProfile,
    time: u32,
    known: &'a mut HashSet<u64>,
    /// By the profile's number.
    frame_ids: HashMap<u32, u64>,
    frames: Vec<u8>,
    stacks: Vec<u8>,
}

impl ClickHouse {
    pub fn new(access: Access) -> Result<Self> {
        Ok(Self { server: Server::new(&KIND, access, PATIENCE)?, session: None })
    }

    fn connect(&self, time: u32) -> Result<Session> {
        let answer = post(&self.server, &[], &[], b"SELECT version()")?;
        let version = String::from_utf8_lossy(&answer).split('.').next().and_then(|major| major.parse().ok());
        let version = version.context("what answers there is not ClickHouse's HTTP interface")?;
        Ok(Session { version, started: time, known: HashSet::new() })
    }

    fn store(&mut self, batch: &Batch) -> Result<()> {
        let Some(time) = batch.groups.keys().map(|group| group.time).next() else { return Ok(()) };
        let is_current = |session: &Session| {
            session.started.abs_diff(time) < RESEND_SECONDS && session.known.len() < MAX_KNOWN_IDS
        };
        let mut session = self.session.take().filter(is_current).map_or_else(|| self.connect(time), Ok)?;
        let mut encoder = Encoder {
            profile: &batch.profile,
            time,
            known: &mut session.known,
            frame_ids: HashMap::new(),
            frames: Vec::new(),
            stacks: Vec::new(),
        };
        let samples = encoder.samples(batch);
        self.insert::<FrameRow>(session.version, FRAMES, &encoder.frames)?;
        self.insert::<StackRow>(session.version, STACKS, &encoder.stacks)?;
        self.insert::<SamplesRow>(session.version, SAMPLES, &samples)?;
        self.session = Some(session);
        Ok(())
    }

    fn insert<R: Row>(&self, version: u32, table: &str, rows: &[u8]) -> Result<()> {
        let statement = format!("INSERT INTO {table} ({}) FORMAT RowBinary", R::COLUMNS);
        // Success must mean that the rows are in their table, on their shard.
        let mut parameters = vec![("query", &*statement), ("insert_distributed_sync", "1")];
        if version >= GATHERS_INSERTS {
            parameters.extend([("async_insert", "1"), ("wait_for_async_insert", "1")]);
        }
        if !rows.is_empty() {
            post(&self.server, &parameters, &[("Content-Encoding", "gzip")], &gzip(rows))?;
        }
        Ok(())
    }

    fn create_tables(&self) -> Result<()> {
        let mut statements = SCHEMA.split_terminator(";\n");
        let created =
            statements.try_for_each(|statement| post(&self.server, &[], &[], statement.as_bytes()).map(drop));
        created.context("it lacks prof's tables, which `prof agent --clickhouse-schema` prints, and they could not be made")?;
        log::warn!("made prof's tables in {}", self.server);
        Ok(())
    }
}

impl fmt::Display for ClickHouse {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.server.fmt(f)
    }
}

impl Destination for ClickHouse {
    fn name(&self) -> &'static str {
        KIND.name
    }

    fn send(&mut self, batch: &Batch) -> Result<Delivery> {
        match self.store(batch) {
            Err(error) if lacks_table(&error) => self.create_tables().and_then(|()| self.store(batch))?,
            stored => stored?,
        }
        Ok(Delivery::Done)
    }
}

impl Encoder<'_> {
    fn samples(&mut self, batch: &Batch) -> Vec<u8> {
        let mut rows = Vec::new();
        for (group, stacks) in &batch.groups {
            // In order, so that the same stacks in the next row compress to little.
            let mut sums: Vec<_> =
                stacks.iter().map(|(&stack, &weight)| (self.stack(stack), weight)).collect();
            sums.sort_unstable();
            let row = SamplesRow {
                time: group.time,
                event: batch.profile.series[group.event].event.clone(),
                labels: ordered(&group.labels),
                thread: group.thread.clone(),
                batch: batch.id,
                stacks: sums.iter().map(|&(stack, _)| stack).collect(),
                counts: sums.iter().map(|(_, weight)| weight.samples as u32).collect(),
                weights: sums.iter().map(|(_, weight)| weight.period).collect(),
            };
            row.write(&mut rows);
        }
        rows
    }

    fn stack(&mut self, stack: Stack) -> u64 {
        let profile = self.profile;
        let calls = profile.calls(stack.path).filter(|&call| profile.frame(call).kind != FrameKind::Cut);
        let frames = calls.map(|call| self.frame(profile.paths.frame(call))).collect();
        let row = StackRow { id: 0, seen: 0, ending: stack.end, frames };
        let id = id_of(&row);
        if self.known.insert(id) {
            StackRow { id, seen: self.time, ..row }.write(&mut self.stacks);
        }
        id
    }

    fn frame(&mut self, number: u32) -> u64 {
        *self.frame_ids.entry(number).or_insert_with(|| {
            let Frame { kind, file, name } = Frame::of(self.profile, &self.profile.frames[number as usize]);
            let row = FrameRow { id: 0, seen: 0, kind, file, name };
            let id = id_of(&row);
            if self.known.insert(id) {
                FrameRow { id, seen: self.time, ..row }.write(&mut self.frames);
            }
            id
        })
    }
}

/// The table is in order of these lists, so what most hosts have in common comes first.
fn ordered(labels: &Labels) -> Vec<String> {
    let mut labels = Vec::from_iter(labels);
    labels.sort_by_key(|(name, _)| match name.as_str() {
        own::EXE => 0,
        own::UNIT => 1,
        own::CGROUP | own::POD | own::CONTAINER => 3,
        own::HOST => 4,
        _ => 2,
    });
    labels.into_iter().map(|(name, value)| format!("{name}={value}")).collect()
}

/// Of a row whose id and time are still zero, and so the same on every host.
fn id_of(row: &impl Value) -> u64 {
    let mut bytes = Vec::with_capacity(512);
    row.write(&mut bytes);
    content_id(&bytes)
}
