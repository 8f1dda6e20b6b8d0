//! Loads the BPF object, and reads what its programs write.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::maps::{Map, MapData, RingBuf};
use aya::programs::{PerfEvent, Program, RawTracePoint, RawTracePointRunOptions, TestRun};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use aya_log::EbpfLogger;
use memmap2::MmapRaw;
use profiler_common::fetch::Machine;
use profiler_common::maps::{Counters, Settings};
use profiler_common::ring::Head;

use super::hooks::Hooks;
use super::object::{program, take_data, take_map, with_verifier_log};
use super::tables::KernelTables;
use super::target::Target;
use super::threads::Threads;
use super::tracing::{Tracer, Tracing};
use super::{KernelPythons, btf, kernel, maps};
use crate::cpu::{self, native};

/// How many hits may be under way at once beyond one a CPU, as when threads are preempted in them. Fewer
/// of them can take their stacks, which needs more memory.
const SPARE_MACHINES: u32 = 256;
const SPARE_SCRATCH: u32 = 64;
/// A hit that waits this long for a page no longer holds up the records after it.
const MAX_HIT_NS: u64 = 1_000_000_000;

pub struct BpfOptions<'a> {
    pub cpus: &'a [u32],
    pub ring_bytes: usize,
    /// How many events the run has.
    pub events: usize,
    /// Whether any does.
    pub samples: bool,
    pub hooks: Option<&'a Hooks>,
    pub target: &'a Target,
    pub tracing: &'a Tracing,
}

pub struct CpuRing {
    pub cpu: u32,
    pub ring: RingBuf<MapData>,
    reported_lost: u64,
}

/// Records for which a CPU's ring had no room.
pub struct Loss {
    pub cpu: u32,
    pub count: u64,
    /// Of the first and the last.
    pub times: [u64; 2],
}

pub struct Sampler {
    object: Ebpf,
    pub tracer: Option<Tracer>,
    pub threads: Option<Threads>,
    machines: Option<MmapRaw>,
    pub rings: Vec<CpuRing>,
    counters: MmapRaw,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Sampler {
    /// `notes` gets what this kernel cannot trace.
    pub fn load(options: &BpfOptions, notes: &mut Vec<String>) -> Result<(Self, KernelTables)> {
        // This fails soonest, and most clearly, for a user who may not use BPF.
        let rings = options
            .cpus
            .iter()
            .map(|&cpu| Ok((cpu, maps::create_ring(options.ring_bytes)?)))
            .collect::<Result<Vec<_>>>()?;
        ensure!(
            !kernel::can_hang_on_user_reads(),
            "reading stacks from BPF can hang this kernel; Linux 6.1.39 and 6.4 are safe"
        );
        let slots = options.cpus.last().map_or(1, |last| last + 1);
        let traces_waits = *options.tracing != Tracing::Nothing;
        let own_scratch = if traces_waits { 4 } else { options.samples.into() };
        let settings = Settings {
            offsets: btf::kernel_offsets()?,
            ring_bytes: options.ring_bytes as u32,
            // Where several programs fill the ring, each counts only its own bytes.
            wake_bytes: options.ring_bytes as u32
                / if traces_waits || options.hooks.is_some() { 64 } else { 4 },
            slots: own_scratch,
            uid: options.target.uid.unwrap_or(Settings::ANY_UID),
            several_events: (options.events > 1).into(),
            tracing: options.tracing.flags(),
            machines: options.hooks.map_or(0, |_| slots + SPARE_MACHINES),
            shared_scratch: if options.hooks.is_some_and(|hooks| hooks.has_stacks) {
                slots + SPARE_SCRATCH
            } else {
                0
            },
            first_shared_scratch: slots * own_scratch,
            address_mask: cpu::address_mask(profiler_common::cpu::native::CPU),
            ..Settings::default()
        };
        let follows = traces_waits || options.hooks.is_some();
        let settings = if follows { Threads::configure(settings, options.target)? } else { settings };
        let (thread_elements, code) = (
            if follows { Threads::elements() } else { 1 },
            options.hooks.map_or(&[][..], |hooks| &hooks.code),
        );
        let has_marks = code.iter().any(|instruction| instruction.op == profiler_common::fetch::op::MARK);
        let is_verbose = log::log_enabled!(log::Level::Debug);
        let mut object = loader()
            .verifier_log_level(if is_verbose {
                VerifierLogLevel::default()
            } else {
                VerifierLogLevel::DISABLE
            })
            .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
            .override_global(aya_log::LEVEL, if is_verbose { &u8::MAX } else { &0u8 }, true)
            .map_max_entries("RINGS", slots)
            .map_max_entries("SCRATCH", (settings.first_shared_scratch + settings.shared_scratch).max(1))
            .map_max_entries("THREADS", thread_elements)
            .map_max_entries("CODE", code.len().max(1) as u32)
            .map_max_entries("MACHINES", settings.machines.max(1))
            .map_max_entries("MARKS", if has_marks { 1 << 16 } else { 1 })
            .map_max_entries("COUNTERS", slots)
            .load(native::bpf_object())?;

        let ring_slots = take_data(&mut object, "RINGS")?;
        let mut tables = KernelTables::new(
            take_data(&mut object, "TABLES")?,
            take_map(&mut object, "PROCESSES")?.try_into()?,
        );
        // The updates wait rather than work, so the verifier runs meanwhile.
        let tracer = std::thread::scope(|scope| {
            let updates =
                [scope.spawn(|| maps::insert_all(&ring_slots, &rings)), scope.spawn(|| tables.grow_to(1))];
            let tracer = load_programs(&mut object, options, notes)?;
            updates
                .into_iter()
                .try_for_each(|update| update.join().expect("an update does not panic"))
                .map(|()| tracer)
        })?;

        let pythons = take_map(&mut object, "PYTHONS")?.try_into()?;
        tables.pythons = Some(KernelPythons::new(pythons, &take_data(&mut object, "SEEN_CODE")?)?);
        let rings = rings
            .into_iter()
            .map(|(cpu, ring)| Ok(CpuRing { cpu, ring: Map::RingBuf(ring).try_into()?, reported_lost: 0 }));
        if !code.is_empty() {
            let (bytes, array): (&[u8], _) = (
                bytemuck::cast_slice(code),
                maps::map_array(&take_data(&mut object, "CODE")?, size_of_val(code))?,
            );
            // SAFETY: the array is that large, and no program that reads it is attached yet.
            unsafe { array.as_mut_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        let machine_bytes = settings.machines as usize * size_of::<Machine>();
        let sampler = Self {
            threads: follows.then(|| Threads::follow(&mut object, thread_elements)).transpose()?,
            machines: options
                .hooks
                .map(|_| maps::map_array(&take_data(&mut object, "MACHINES")?, machine_bytes))
                .transpose()?,
            rings: rings.collect::<Result<_>>()?,
            counters: maps::map_array(
                &take_data(&mut object, "COUNTERS")?,
                slots as usize * size_of::<Counters>(),
            )?,
            logger: is_verbose.then(|| EbpfLogger::init(&mut object)).transpose()?,
            object,
            tracer,
        };
        for &cpu in options
            .cpus
            .iter()
            .filter(|cpu| options.target.cpus.as_ref().is_some_and(|chosen| !chosen.contains(cpu)))
        {
            // SAFETY: the array has an element for each CPU, and no program that uses it is attached yet.
            unsafe { (*sampler.counters.as_mut_ptr().cast::<Counters>().add(cpu as usize)).is_left_out = 1 };
        }
        Ok((sampler, tables))
    }

    pub fn program(&self, name: &str) -> Result<BorrowedFd<'_>> {
        Ok(self
            .object
            .program(name)
            .with_context(|| format!("the BPF object has no program {name}"))?
            .fd()?
            .as_fd())
    }

    /// The size of the programs' working memory.
    pub fn scratch_bytes(&self) -> u64 {
        let Some(Map::Array(array)) = self.object.map("SCRATCH") else { return 0 };
        array.info().map_or(0, |about| u64::from(about.value_size()) * u64::from(about.max_entries()))
    }

    /// The time up to which all records have been written, which is before `now` while a hit is under way.
    pub fn horizon(&self, now: u64) -> u64 {
        let Some(machines) = &self.machines else { return now };
        let claims = (0..machines.len() / size_of::<Machine>()).map(|index| {
            // SAFETY: within the mapping, and BPF writes this word at once.
            unsafe {
                (&raw const (*machines.as_ptr().cast::<Machine>().add(index)).claimed_at).read_volatile()
            }
        });
        claims
            .filter(|&time| time > now.saturating_sub(MAX_HIT_NS))
            .fold(now, |horizon, time| horizon.min(time - 1))
    }

    pub fn start_tracing(&mut self) -> Result<()> {
        self.tracer.as_ref().map_or(Ok(()), |tracer| tracer.start(&mut self.object))
    }

    /// Gives the number of events that the programs missed.
    pub fn stop_tracing(&mut self) -> Result<u64> {
        self.tracer.as_mut().map_or(Ok(0), |tracer| tracer.stop(&mut self.object))
    }

    /// How long the programs have run, on the time of the threads that they sampled.
    pub fn run_time(&self) -> Duration {
        Duration::from_nanos(
            self.rings.iter().map(|ring| read_counters(&self.counters, ring.cpu).nanoseconds).sum(),
        )
    }

    /// Gives each record with its CPU and time, and returns what was lost since the last call.
    pub fn drain(&mut self, mut take: impl FnMut(u32, u64, &[u8])) -> Vec<Loss> {
        let (start, mut losses) = (kernel::now(), Vec::new());
        for CpuRing { cpu, ring, reported_lost } in &mut self.rings {
            while let Some(record) = ring.next() {
                let Head { time, .. } = bytemuck::pod_read_unaligned(&record[..size_of::<Head>()]);
                take(*cpu, time, &record);
                // Copies can come faster than they are taken, and stop only once the first has been unwound.
                if time > start {
                    break;
                }
            }
            // SAFETY: the array has an element for each CPU, and BPF writes this aligned word at once.
            let first_loss = unsafe {
                AtomicU64::from_ptr(
                    &raw mut (*self.counters.as_mut_ptr().cast::<Counters>().add(*cpu as usize)).first_loss,
                )
            };
            let first = first_loss.swap(0, Ordering::Acquire);
            let Counters { lost_samples, last_loss, .. } = read_counters(&self.counters, *cpu);
            if first != 0 || lost_samples > *reported_lost {
                let count = lost_samples - std::mem::replace(reported_lost, lost_samples);
                losses.push(Loss {
                    cpu: *cpu,
                    count,
                    times: [if first == 0 { last_loss } else { first }, last_loss],
                });
            }
        }
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
        losses
    }
}

fn read_counters(array: &MmapRaw, cpu: u32) -> Counters {
    // SAFETY: the array has an element for each CPU, and BPF writes each of its words at once.
    unsafe { array.as_ptr().cast::<Counters>().add(cpu as usize).read_volatile() }
}

/// aya's loader begins by decoding all of the kernel's BTF, which our object has no use for, and which
/// would be a third of the CPU time of a short recording. On a thread with no /sys, it does not.
fn loader<'a>() -> EbpfLoader<'a> {
    let create = || {
        // SAFETY: this gives the thread a root folder of its own, and leaves its descriptors shared.
        if unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FS) }.is_ok() {
            // Without the right to do this, it only takes longer.
            let _ = rustix::process::chroot("/dev");
        }
        EbpfLoader::new()
    };
    std::thread::scope(|scope| scope.spawn(create).join()).expect("creating a loader does not panic")
}

fn load_programs(object: &mut Ebpf, options: &BpfOptions, notes: &mut Vec<String>) -> Result<Option<Tracer>> {
    let learn = program::<RawTracePoint>(object, "learn_pid_namespace")?;
    learn.load().map_err(with_verifier_log)?;
    learn.test_run(RawTracePointRunOptions::new())?;
    for name in options.hooks.map(Hooks::programs).unwrap_or_default() {
        match object.program_mut(name) {
            Some(Program::UProbe(program)) => program.load(),
            Some(Program::KProbe(program)) => program.load(),
            Some(Program::TracePoint(program)) => program.load(),
            _ => program::<RawTracePoint>(object, name)?.load(),
        }
        .map_err(with_verifier_log)?;
    }
    if options.samples {
        program::<PerfEvent>(object, "sample")?.load().map_err(with_verifier_log)?;
    }
    let load_tracer = || Tracer::load(object, options.tracing, notes);
    (*options.tracing != Tracing::Nothing).then(load_tracer).transpose()
}

pub(super) fn explain_bpf(error: &anyhow::Error) -> String {
    let is_denied = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
        .any(|cause| cause.raw_os_error() == Some(libc::EPERM));
    if is_denied {
        "BPF takes root, or the capabilities BPF and PERFMON".to_owned()
    } else {
        format!("{error:#}")
    }
}
