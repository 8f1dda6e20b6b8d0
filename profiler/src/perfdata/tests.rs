//! What the writer writes, the reader reads.

use std::io::Seek;

use profiler_common::step::End;
use proptest::prelude::*;

use super::attr::{Attr, flag};
use super::events::Event;
use super::extension::{Extension, NamedRange};
use super::features::Features;
use super::file_id::{BuildId, FileId};
use super::framing::Origin;
use super::order::Batch;
use super::reader::Reader;
use super::record::{Mmap, Record, Task};
use super::sample::{STACK_FIELDS, STORED_FIELDS, Sample};
use super::sys::*;
use super::writer::{Writer, end_round};
use crate::cursor::{Cursor, Put, Words};

/// The makings of a record, which borrows from them.
type Parts = (u8, [u32; 4], [u64; 3], Vec<u8>, Vec<u64>);

fn record_of((kind, [a, b, c, d], [x, y, z], name, words): &Parts) -> Record<'_> {
    let task = Task { pid: *a, parent_pid: *b, tid: *c, parent_tid: *d };
    let file = BuildId::new(name)
        .filter(|_| a % 2 == 0)
        .map_or(FileId::Inode { major: *c, minor: *d, inode: x | 1, generation: *y }, FileId::Build);
    match kind % 7 {
        0 => Record::Mmap(Mmap {
            pid: *a,
            tid: *b,
            start: *x,
            length: *y,
            file_offset: *z,
            file,
            executable: b % 2 == 0,
            path: name,
        }),
        1 => Record::Comm { pid: *a, tid: *b, name, exec: c % 2 == 0 },
        2 => Record::Fork { task, inherits: x % 2 == 0 },
        3 => Record::Exit(task),
        4 => Record::Ksymbol { start: *x, length: *a, name, removed: b % 2 == 0 },
        5 => Record::Lost(*x),
        _ => Record::Sample(Sample {
            in_kernel: a % 2 == 0,
            ip: *x,
            period: *y,
            chain: Some(Words::native(words)),
            end: End::from_number(kind % 12),
            ..Sample::default()
        }),
    }
}

fn write_and_open(records: &[u8], is_pipe: bool, zstd_level: Option<i32>) -> Reader {
    Reader::open(write(records, is_pipe, zstd_level)).unwrap()
}

fn write(records: &[u8], is_pipe: bool, zstd_level: Option<i32>) -> std::fs::File {
    let attr =
        Attr { sample_type: STORED_FIELDS | STACK_FIELDS, flags: flag::SAMPLE_ID_ALL, ..Attr::default() };
    let events: Vec<_> =
        (1..=2).map(|id| Event { attr, name: format!("event {id}"), ids: vec![id] }).collect();
    let mut file = tempfile::tempfile().unwrap();
    let mut writer =
        Writer::create(file.try_clone().unwrap(), is_pipe, Features::default().stored(&events), zstd_level)
            .unwrap();
    writer
        .add(records)
        .and_then(|()| writer.flush())
        .and_then(|()| writer.finish(&Features::default()))
        .unwrap();
    file.rewind().unwrap();
    file
}

fn all_records(reader: &mut Reader) -> Vec<Vec<u8>> {
    let batches = std::iter::from_fn(|| reader.next_batch(Batch::default()));
    batches.flat_map(|batch| batch.iter().map(|(_, bytes)| bytes.to_vec()).collect::<Vec<_>>()).collect()
}

proptest! {
    #![proptest_config(crate::seeded(40))]

    #[test]
    fn records_come_back_in_order_of_time(
        parts in prop::collection::vec((any::<u8>(), any::<[u32; 4]>(), any::<[u64; 3]>(), prop::collection::vec(1..=255u8, 0..40), prop::collection::vec(any::<u64>(), 0..1200)), 0..600),
        is_compressed: bool,
        is_pipe: bool,
    ) {
        // Two rings, each in order, are written in turn, a round after each.
        let time = |index: usize| (index / 100 * 100 + index % 50 * 2 + index / 50 % 2 + 1) as u64;
        let origin = |index: usize| Origin { event: index % 2, pid: 1, tid: index as u32, time: time(index), cpu: Some(3) };
        let mut bytes = Vec::new();
        for (index, parts) in parts.iter().enumerate() {
            record_of(parts).write(&origin(index), &mut bytes);
            if index % 50 == 49 {
                end_round(&mut bytes);
            }
        }
        let mut reader = write_and_open(&bytes, is_pipe, is_compressed.then_some(1));
        let (records, mut order) = (all_records(&mut reader), Vec::from_iter(0..parts.len()));
        order.sort_by_key(|&index| time(index));
        prop_assert_eq!(records.len(), parts.len());
        for (bytes, index) in records.iter().zip(order) {
            let mut read = reader.metadata.events.parse(bytes);
            if let Some((_, Record::Sample(sample))) = &mut read {
                sample.starts = Default::default();
            }
            prop_assert_eq!(read, Some((origin(index), record_of(&parts[index]))));
        }
        prop_assert_eq!(&reader.metadata.events[1].name, "event 2");
        prop_assert_eq!(reader.finish().damage, None);
    }
}

#[test]
fn many_long_names_are_spread_over_records() {
    let functions: Vec<_> = (0..50)
        .map(|n| NamedRange { start: n << 33, size: n, name: vec![b'x'; 600 * n as usize].into() })
        .collect();
    let mut bytes = Vec::new();
    Record::Extension(Extension::Names {
        path: b"/app",
        file: FileId::Unknown,
        functions: functions.clone(),
    })
    .write(&Origin::default(), &mut bytes);
    let mut reader = write_and_open(&bytes, false, Some(1));
    let records = all_records(&mut reader);
    let read = records.iter().flat_map(|bytes| match reader.metadata.events.parse(bytes) {
        Some((_, Record::Extension(Extension::Names { path: b"/app", functions, .. })))
            if bytes.len() % 8 == 0 =>
        {
            functions
        }
        other => panic!("{other:?}"),
    });
    assert_eq!(read.collect::<Vec<_>>(), functions);
}

/// Recordings are kept for years: these bytes must go on meaning this.
#[test]
fn version_1_of_our_records_still_reads() {
    let body = hex::decode(concat!(
        "70726f66",
        "0100",
        "0100",
        "02000000",
        "01000000",
        "02000000abcd000000000000000000000000000000000000",
        "08000000",
        "2f61707000000000",
        "800120046d61696e",
        "4008052b30786330",
        "00000000",
    ));
    let body = body.unwrap();
    let functions =
        vec![NamedRange { start: 0x80, size: 0x20, name: b"main".into() }, NamedRange::unnamed(0xc0, 8)];
    let file = FileId::Build(BuildId::new(&[0xab, 0xcd]).unwrap());
    assert_eq!(
        Extension::parse(Cursor::new(&body, false)),
        Some(Extension::Names { path: b"/app", file, functions })
    );
    assert_eq!(End::ALL.map(|end| end as u8), std::array::from_fn(|index| index as u8));
}

#[test]
fn the_hardware_call_stack_gives_the_callers() {
    let attr = Attr { sample_type: PERF_SAMPLE_IP | PERF_SAMPLE_BRANCH_STACK, ..Attr::default() };
    let mut body = Vec::new();
    body.put([0x205u64, 2]).put([0x110u64, 0x200, 0]).put([0x20u64, 0x100, 0]);
    let frames = |misc: u32| {
        Sample::parse(&attr, misc as u16, Cursor::new(&body, false))
            .unwrap()
            .1
            .branch_call_stack()
            .collect::<Vec<_>>()
    };
    assert_eq!(frames(PERF_RECORD_MISC_USER), [0x205, 0x110, 0x20]);
    assert_eq!(frames(PERF_RECORD_MISC_KERNEL), [0x200, 0x110, 0x20]);
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn damage_costs_samples_and_nothing_more(
        is_pipe: bool,
        zstd_level in proptest::option::of(Just(1)),
        damage in proptest::collection::vec(any::<(proptest::sample::Index, u8)>(), 1..8),
    ) {
        let mut records = Vec::new();
        for time in 1..=20 {
            let origin = Origin { time, ..Origin::default() };
            Record::Mmap(Mmap::in_kernel(b"[module]", time << 12, 1 << 12)).write(&origin, &mut records);
            let chain = [time << 12, 5, 6];
            Record::Sample(Sample { chain: Some(Words::native(&chain)), ..Sample::default() }).write(&origin, &mut records);
        }
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut write(&records, is_pipe, zstd_level), &mut bytes).unwrap();
        prop_assert_eq!(crate::fuzz::recording(&bytes), 20);
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
            // Damage may turn a mapping into a sample.
            prop_assert!(crate::fuzz::recording(&bytes) <= 40);
        }
    }
}
