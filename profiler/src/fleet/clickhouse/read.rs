//! Has the server sum the chosen samples by stack, and then fetches those stacks and their frames.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use profiler_common::step::End;

use super::rows::{FrameRow, Row, StackRow, SumRow, Value, read_all};
use super::{FRAMES, KIND, SAMPLES, STACKS, lacks_table, post};
use crate::analysis::Weight;
use crate::fleet::server::{Access, Server};
use crate::fleet::summary::{Frame, Sum, Summary};
use crate::labels::{Condition, Slice};
use crate::perfdata::folder::SECOND;
use crate::replay::Input;
use crate::text::time_of_day;

const PATIENCE: Duration = Duration::from_secs(600);
/// By default a statement may have 256 KiB, and a user who only reads cannot change that.
const IDS_A_QUERY: usize = 10_000;

/// Without `--since`, so that a slip does not sum a month of a fleet.
const DEFAULT_SPAN: u64 = 3600 * SECOND;

/// A recording with a sample for each sum.
pub fn read(access: Access, slice: &Slice) -> Result<Input> {
    let server = Server::new(&KIND, access, PATIENCE)?;
    let since = slice.since.unwrap_or_else(|| {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let since = slice.until.unwrap_or(now).saturating_sub(DEFAULT_SPAN);
        log::warn!("summing from {}: --since can go further back", time_of_day(since));
        since
    });
    let query = &Slice { since: Some(since), ..slice.clone() };
    let summary = summarize(&server, query).map_err(|error| match lacks_table(&error) {
        true => error.context("no agent has written there: if they use another database, add ?database=NAME"),
        false => error,
    });
    let file = summary.and_then(|summary| summary.into_recording());
    Ok(Input { file: file.with_context(|| format!("cannot read from {server}"))?, name: server.to_string() })
}

fn summarize(server: &Server, query: &Slice) -> Result<Summary> {
    let sums: Vec<SumRow> = select(server, &sums_statement(query))?;
    ensure!(
        !sums.is_empty(),
        "it has no samples with those labels whose minute starts in that range: widen --since, --until or --where"
    );
    let stacks: Vec<StackRow> = look_up(server, STACKS, sums.iter().map(|sum| sum.stack))?;
    let frames: Vec<FrameRow> =
        look_up(server, FRAMES, stacks.iter().flat_map(|stack| stack.frames.iter().copied()))?;
    let sum = |SumRow { event, thread, stack, count, weight }| Sum {
        event,
        thread,
        stack,
        weight: Weight { period: weight, samples: count },
    };
    let stack = |StackRow { id, ending, frames, .. }| {
        (id, (End::from_number(ending).unwrap_or(End::Unchecked), frames))
    };
    let frame = |FrameRow { id, kind, file, name, .. }| (id, Frame { kind, file, name });
    Ok(Summary {
        start: query.since.unwrap_or(0),
        sums: sums.into_iter().map(sum).collect(),
        stacks: stacks.into_iter().map(stack).collect(),
        frames: frames.into_iter().map(frame).collect(),
    })
}

/// Repeats of a row are alike in all that PREWHERE tests, so it may come before FINAL.
fn sums_statement(slice: &Slice) -> String {
    let ends = [(">=", slice.since), ("<", slice.until)].into_iter();
    let mut conditions: Vec<_> =
        ends.filter_map(|(sign, time)| Some(format!("time {sign} toDateTime({})", seconds(time?)))).collect();
    let test = |Condition { label, value, .. }: &Condition| match literal(&format!("{label}={value}")) {
        start if value.is_empty() => format!("NOT arrayExists(label -> startsWith(label, {start}), labels)"),
        pair => format!("has(labels, {pair})"),
    };
    let mut alternatives = BTreeMap::<_, Vec<_>>::new();
    for condition in &slice.conditions {
        match condition.is_negated {
            true => conditions.push(format!("NOT ({})", test(condition))),
            false => alternatives.entry(&condition.label).or_default().push(test(condition)),
        }
    }
    conditions.extend(alternatives.values().map(|tests| format!("({})", tests.join(" OR "))));
    format!(
        "SELECT event, thread, stack, sum(count), sum(weight) FROM {SAMPLES} FINAL \
         ARRAY JOIN stacks AS stack, counts AS count, weights AS weight PREWHERE {} GROUP BY event, thread, stack",
        conditions.join(" AND ")
    )
}

fn seconds(nanoseconds: u64) -> u32 {
    nanoseconds.div_ceil(SECOND).try_into().unwrap_or(u32::MAX)
}

/// Any text as an expression, with nothing of it but hexadecimal digits.
fn literal(text: &str) -> String {
    format!("unhex('{}')", hex::encode(text))
}

fn look_up<R: Row>(server: &Server, table: &str, ids: impl Iterator<Item = u64>) -> Result<Vec<R>> {
    let mut ids = Vec::from_iter(hashbrown::HashSet::<u64>::from_iter(ids));
    // Each query then reads its own stretch of the table.
    ids.sort_unstable();
    let mut rows = Vec::with_capacity(ids.len());
    for some in ids.chunks(IDS_A_QUERY) {
        let list = some.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
        rows.extend(select(
            server,
            &format!("SELECT {} FROM {table} WHERE id IN ({list}) LIMIT 1 BY id", R::COLUMNS),
        )?);
    }
    Ok(rows)
}

fn select<T: Value>(server: &Server, statement: &str) -> Result<Vec<T>> {
    log::info!("asking: {:.400}", statement);
    let answer = post(server, &[], &[], format!("{statement} FORMAT RowBinary").as_bytes())?;
    read_all(&answer).context("its answer is not the rows of prof's tables")
}
