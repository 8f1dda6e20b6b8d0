//! Loads the BPF object, and reads what its programs write.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use aya::maps::{ArrayOfMaps, Map, MapData, RingBuf};
use aya::programs::{PerfEvent, ProgramError, RawTracePoint, RawTracePointRunOptions, TestRun};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel, include_bytes_aligned};
use aya_log::EbpfLogger;
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_RINGBUF;
use memmap2::{MmapOptions, MmapRaw};
use profiler_common::maps::{Counters, Settings, TableLine};

use super::btf;
use super::tables::KernelTables;

static OBJECT: &[u8] = include_bytes_aligned!("../../bpf/x86_64.o");

pub struct BpfOptions<'a> {
    pub cpus: &'a [u32],
    pub ring_bytes: usize,
    pub table_bytes: usize,
    pub uid: Option<u32>,
    pub several_events: bool,
}

pub struct CpuRing {
    pub cpu: u32,
    pub ring: RingBuf<MapData>,
    reported_lost: u64,
}

pub struct Sampler {
    object: Ebpf,
    pub rings: Vec<CpuRing>,
    counters: MmapRaw,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Sampler {
    pub fn load(options: &BpfOptions) -> Result<(Self, KernelTables)> {
        // This fails soonest, and most clearly, for a user who may not use BPF.
        let rings = options
            .cpus
            .iter()
            .map(|&cpu| Ok((cpu, create_ring(options.ring_bytes)?)))
            .collect::<Result<Vec<_>>>()?;
        let settings = Settings {
            offsets: btf::kernel_offsets()?,
            ring_bytes: options.ring_bytes as u32,
            uid: options.uid.unwrap_or(Settings::ANY_UID),
            several_events: options.several_events.into(),
        };
        let slots = options.cpus.last().map_or(1, |last| last + 1);
        let is_verbose = log::log_enabled!(log::Level::Debug);
        let mut object = EbpfLoader::new()
            .verifier_log_level(if is_verbose {
                VerifierLogLevel::default()
            } else {
                VerifierLogLevel::DISABLE
            })
            .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
            .override_global(aya_log::LEVEL, if is_verbose { &u8::MAX } else { &0u8 }, true)
            .map_max_entries("RINGS", slots)
            .map_max_entries("SCRATCH", slots)
            .map_max_entries("COUNTERS", slots)
            .map_max_entries("TABLES", (options.table_bytes / size_of::<TableLine>()) as u32)
            .load(OBJECT)?;

        let Map::ArrayOfMaps(ring_slots) = take_map(&mut object, "RINGS")? else {
            anyhow::bail!("RINGS holds no maps")
        };
        std::thread::scope(|scope| {
            // Each update waits for an RCU grace period, which those that wait together share.
            let insert = |cpu: u32, ring: &MapData| -> Result<()> {
                let slots = MapData::from_fd(ring_slots.fd().as_fd().try_clone_to_owned()?)?;
                Ok(ArrayOfMaps::<_, MapData>::try_from(Map::ArrayOfMaps(slots))?.set(cpu, ring, 0)?)
            };
            let inserts: Vec<_> =
                rings.iter().map(|(cpu, ring)| scope.spawn(move || insert(*cpu, ring))).collect();
            load_programs(&mut object)?;
            inserts.into_iter().try_for_each(|insert| insert.join().expect("an update does not panic"))
        })?;

        let rings = rings
            .into_iter()
            .map(|(cpu, ring)| Ok(CpuRing { cpu, ring: Map::RingBuf(ring).try_into()?, reported_lost: 0 }));
        let tables = KernelTables::new(
            map_array(&mut object, "TABLES", options.table_bytes)?,
            take_map(&mut object, "PROCESSES")?.try_into()?,
        );
        let sampler = Self {
            rings: rings.collect::<Result<_>>()?,
            counters: map_array(&mut object, "COUNTERS", slots as usize * size_of::<Counters>())?,
            logger: is_verbose.then(|| EbpfLogger::init(&mut object)).transpose()?,
            object,
        };
        Ok((sampler, tables))
    }

    pub fn program(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.object.program("sample").context("the BPF object has no sampling program")?.fd()?.as_fd())
    }

    /// Gives each record with its CPU, and then each CPU that has lost samples with their number.
    pub fn drain(&mut self, mut take: impl FnMut(u32, Result<&[u8], u64>)) {
        for CpuRing { cpu, ring, reported_lost } in &mut self.rings {
            while let Some(record) = ring.next() {
                take(*cpu, Ok(&record));
            }
            // SAFETY: the array has an element for each CPU, which BPF updates a word at a time.
            let lost = unsafe {
                let counters = self.counters.as_mut_ptr().cast::<Counters>().add(*cpu as usize);
                AtomicU64::from_ptr(&raw mut (*counters).lost_samples).load(Ordering::Relaxed)
            };
            if lost > *reported_lost {
                take(*cpu, Err(lost - std::mem::replace(reported_lost, lost)));
            }
        }
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
    }
}

fn create_ring(bytes: usize) -> Result<MapData> {
    let definition = aya_obj::Map::new_from_params(BPF_MAP_TYPE_RINGBUF as u32, 0, 0, bytes as u32, 0);
    Ok(MapData::create(definition, "prof_ring", None)?)
}

fn load_programs(object: &mut Ebpf) -> Result<()> {
    let with_log = |error: ProgramError| match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            log::debug!("{verifier_log}");
            anyhow::Error::new(io_error).context("the kernel refuses prof's BPF program (-vv shows why)")
        }
        other => other.into(),
    };
    let learn: &mut RawTracePoint =
        object.program_mut("learn_pid_namespace").context("a program is missing")?.try_into()?;
    learn.load().map_err(with_log)?;
    learn.test_run(RawTracePointRunOptions::new())?;
    let sample: &mut PerfEvent = object.program_mut("sample").context("a program is missing")?.try_into()?;
    sample.load().map_err(with_log)
}

fn take_map(object: &mut Ebpf, name: &str) -> Result<Map> {
    object.take_map(name).with_context(|| format!("the BPF object has no map {name}"))
}

fn map_array(object: &mut Ebpf, name: &str, bytes: usize) -> Result<MmapRaw> {
    let Map::Array(array) = take_map(object, name)? else { anyhow::bail!("{name} is no array") };
    Ok(MmapOptions::new().len(bytes).map_raw(array.fd().as_fd().as_raw_fd())?)
}
