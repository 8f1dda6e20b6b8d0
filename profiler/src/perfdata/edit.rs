//! Changes the call chains of samples, and leaves the rest of each record as it is.

use hashbrown::HashMap;
use profiler_common::step::End;

use super::attr::{Attr, flag};
use super::events::Events;
use super::framing::{HEADER_BYTES, Header, kind, put_record};
use super::order::Batch;
use super::record::Record;
use super::sample::{Sample, TRACEPOINT_MARK, context, put_raw};
use super::sys::*;
use crate::cursor::{Cursor, Put};

const MAX_RECORD_BYTES: usize = u16::MAX as usize & !7;
/// Past this, samples no longer wait for their user frames.
const MAX_WAITING_BYTES: usize = 64 << 20;

/// The attribute of an event whose copies of the stack have been unwound.
pub fn unwound_attr(attr: &Attr) -> Attr {
    let mut new = Attr { sample_regs_user: 0, sample_stack_user: 0, ..*attr };
    new.sample_type = attr.sample_type & !(PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER)
        | PERF_SAMPLE_CALLCHAIN
        | PERF_SAMPLE_RAW;
    new.set(flag::EXCLUDE_CALLCHAIN_USER, false);
    if attr.kind == PERF_TYPE_TRACEPOINT {
        new.config1 = TRACEPOINT_MARK;
    }
    new
}

/// Appends a sample for [`unwound_attr`]. `user` has call sites, as our unwinder gives them.
pub fn write_unwound(bytes: &[u8], sample: &Sample, user: &[u64], end: End, out: &mut Vec<u8>) {
    let (mut kernel, parts) = (Vec::new(), sample.parts(bytes));
    sample.split_chain(&mut kernel, &mut vec![0]);
    // Another source's raw data leaves no place to say that they are call sites.
    let keeps_raw = !sample.is_tracepoint && sample.raw.len() > 4;
    let user = user.iter().enumerate().map(|(depth, &address)| address + u64::from(keeps_raw && depth > 0));
    let mut chain: Vec<u64> =
        (!kernel.is_empty()).then_some(context::KERNEL).into_iter().chain(kernel).collect();
    chain.extend((user.len() > 0).then_some(context::USER).into_iter().chain(user));
    let room = MAX_RECORD_BYTES.saturating_sub(bytes.len() - parts.user.len() - parts.chain.len() + 24) / 8;
    let end = if chain.len() > room { End::TooDeep } else { end };
    chain.truncate(room);
    rewrite(bytes, out, |out| {
        out.extend_from_slice(parts.before);
        out.put(chain.len() as u64).extend_from_slice(bytemuck::cast_slice(&chain));
        match keeps_raw {
            true => out.extend_from_slice(parts.raw),
            false => {
                let raw = if sample.is_tracepoint { sample.raw } else { &[] };
                put_raw(out, raw, sample.python, sample.is_tracepoint, end)
            }
        }
        out.extend([parts.branches, parts.after].concat());
    });
}

fn rewrite(bytes: &[u8], out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let header = Header::parse(bytes, false).expect("it has been parsed");
    put_record(out, header.kind, header.misc.into(), fill);
}

/// Since Linux 6.19 the kernel may walk a user stack later, as the thread leaves the kernel. This holds
/// such samples back, and gives them with those frames.
#[derive(Default)]
pub struct Deferred {
    /// By thread: each sample with its cookie.
    waiting: HashMap<u32, Vec<(u64, Vec<u8>)>>,
    waiting_bytes: usize,
}

impl Deferred {
    pub fn is_needed(events: &Events) -> bool {
        !events.swapped && events.iter().any(|event| event.attr.has(flag::DEFER_CALLCHAIN))
    }

    pub fn join(&mut self, batch: &Batch, events: &Events, is_last: bool) -> Batch {
        let mut joined = Batch::default();
        for (_, bytes) in batch.iter() {
            match events.parse(bytes) {
                Some((origin, Record::Sample(sample))) if let Some(cookie) = cookie_of(&sample) => {
                    self.waiting_bytes += bytes.len();
                    self.waiting.entry(origin.tid).or_default().push((cookie, bytes.to_vec()));
                }
                Some((origin, _)) if bytes.starts_with(&kind::CALLCHAIN_DEFERRED.to_ne_bytes()) => {
                    let mut body = Cursor::new(&bytes[HEADER_BYTES..], false);
                    let found = body.u64().zip(body.u64().and_then(|count| body.words(count)));
                    self.release(
                        origin.tid,
                        found.map(|(cookie, frames)| (cookie, frames.iter().collect())),
                        events,
                        &mut joined,
                    );
                }
                // Their mappings are about to go.
                Some((
                    _,
                    Record::Exit(super::record::Task { tid, .. }) | Record::Comm { tid, exec: true, .. },
                )) => {
                    self.release(tid, None, events, &mut joined);
                    joined.push(0, 0, bytes);
                }
                _ => joined.push(0, 0, bytes),
            }
        }
        if is_last || self.waiting_bytes > MAX_WAITING_BYTES {
            let mut tids: Vec<u32> = self.waiting.keys().copied().collect();
            tids.sort_unstable();
            tids.into_iter().for_each(|tid| self.release(tid, None, events, &mut joined));
        }
        joined
    }

    /// A sample with another cookie has lost its frames, and goes without them.
    fn release(&mut self, tid: u32, frames: Option<(u64, Vec<u64>)>, events: &Events, into: &mut Batch) {
        for (cookie, bytes) in self.waiting.remove(&tid).unwrap_or_default() {
            self.waiting_bytes -= bytes.len();
            let Some((_, Record::Sample(sample))) = events.parse(&bytes) else { continue };
            let (parts, own) = (sample.parts(&bytes), sample.chain.unwrap_or_default());
            let user = frames
                .iter()
                .filter(|(own, _)| *own == cookie)
                .flat_map(|(_, frames)| std::iter::once(context::USER).chain(frames.iter().copied()));
            let chain: Vec<u64> = own
                .iter()
                .take(own.len() - 2)
                .chain(user.take(MAX_RECORD_BYTES.saturating_sub(bytes.len()) / 8))
                .collect();
            let mut whole = Vec::new();
            rewrite(&bytes, &mut whole, |out| {
                out.extend_from_slice(parts.before);
                out.put(chain.len() as u64).extend(
                    [bytemuck::cast_slice(&chain), parts.raw, parts.branches, parts.user, parts.after]
                        .concat(),
                );
            });
            into.push(0, 0, &whole);
        }
    }
}

fn cookie_of(sample: &Sample) -> Option<u64> {
    let chain = sample.chain?;
    (chain.get(chain.len().checked_sub(2)?)? == context::USER_DEFERRED).then(|| chain.get(chain.len() - 1))?
}
