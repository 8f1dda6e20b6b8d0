//! Records without end: one session, whose records go into one file after another. docs/agent.md describes it.
//!
//! ```text
//! rings ─▶ pacer (the CPU budget) ─▶ worker (files, the memory budget) ─▶ shelf (the folder and its limits)
//! ```

mod memory;
mod metrics;
mod pacer;
mod shelf;
mod worker;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::Result;

use self::memory::MemoryBudget;
use self::metrics::Metrics;
use self::pacer::{Clocks, Pacer};
pub use self::shelf::Retention;
use self::shelf::Shelf;
use self::worker::Worker;
use crate::capture::{EventSpec, Frugality, Limits, Live, Session, SessionOptions, Target, Tracing, kernel};
use crate::fleet::{Destination, Uploads};
use crate::labels::Labels;
use crate::perfdata::features::Features;
use crate::record::{KernelCode, Parts, Plan};
use crate::text::printable_path;

/// The rings are drained after about so many samples of a busy machine, within the two limits of each kind.
/// With few CPUs waking up is much of the cost, and with many their rings are small.
const SAMPLES_A_DRAIN: usize = 16;
const PERIODS_A_DRAIN: [usize; 2] = [2, 8];
const DRAIN_INTERVAL: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(450)];

pub struct Settings {
    /// A clock with a fixed period.
    pub spec: EventSpec,
    pub tracing: Tracing,
    pub target: Target,
    pub attaches_to_jvms: bool,
    /// Those of all samples.
    pub labels: Labels,
    pub folder: PathBuf,
    /// Whole seconds.
    pub interval: Duration,
    pub retention: Retention,
    pub max_memory: u64,
    /// As a share of all CPUs.
    pub max_cpu: f64,
    pub metrics: Option<SocketAddr>,
    pub destinations: Vec<Box<dyn Destination>>,
    pub duration: Option<Duration>,
}

pub fn run(settings: Settings) -> Result<()> {
    let Settings {
        spec,
        tracing,
        target,
        attaches_to_jvms,
        labels,
        folder,
        interval,
        retention,
        max_memory,
        max_cpu,
        metrics,
        destinations,
        duration,
    } = settings;
    let (address, metrics) = (metrics, Metrics::default());
    let mut shelf = Shelf::open(&folder, retention)?;
    let address = address.map(|address| metrics.serve(address)).transpose()?;
    let mut live = Live::new()?;
    let uploads = Uploads::start(destinations, &folder, interval)?;
    shelf.uploads = uploads.clone();
    metrics.update(|figures| figures.uploads = uploads.clone());
    shelf.tidy();

    let (period, mut budget) = (spec.attr.sample_period, MemoryBudget::new(max_memory));
    let periods = (SAMPLES_A_DRAIN / kernel::cpu_count()).clamp(PERIODS_A_DRAIN[0], PERIODS_A_DRAIN[1]);
    let drain_interval = Duration::from_nanos(period * periods as u64);
    let options = SessionOptions {
        specs: vec![spec],
        tracing: tracing.clone(),
        target,
        command_pid: None,
        delayed: false,
        ring_bytes: None,
        use_bpf: true,
        frugality: Some(Frugality {
            drain_interval: drain_interval.clamp(DRAIN_INTERVAL[0], DRAIN_INTERVAL[1]),
            all_rings_bytes: budget.for_rings(),
        }),
    };
    // Before the rings begin to fill.
    let (kernel, mut notes) = (KernelCode::ready(), Vec::new());
    let mut session = Session::open(options, &mut notes)?;
    notes.iter().for_each(|note| log::warn!("{note}"));
    budget.unmapped_bytes = session.unmapped_bytes();
    let (plan, layout, mut tables) =
        (Plan::of(&session, tracing, attaches_to_jvms), session.layout(), session.tables.take());
    tables.iter_mut().for_each(|tables| tables.limit_to(budget.for_tables()));
    // The real command line may have the address of a server.
    let command_line = vec!["prof".to_owned(), "agent".to_owned()];
    let stored =
        Features { version: Some(crate::record::VERSION.to_owned()), command_line, ..kernel::describe() };
    let stored = stored.stored(&plan.events());
    let parts = Parts { plan, layout, tables, kernel };

    let (queued_bytes, limits) = (AtomicUsize::new(0), Limits { delay: None, duration });
    let ((batches, to_record), (used, spares)) = (channel(), channel());
    let queue = pacer::Queue { batches, spares, queued_bytes: &queued_bytes, max_bytes: budget.for_queue() };
    let mut pacer = Pacer::new(queue, &session, period, max_cpu, interval, metrics.clone());
    let start = Clocks::now();
    live.start(&mut session, limits)?;
    address.iter().for_each(|address| log::warn!("serving http://{address}/metrics"));
    log::warn!("recording into {}", printable_path(&folder));
    let worker = Worker { shelf, stored, labels, interval, budget, metrics, said: Default::default() };
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| worker.run(start, parts, to_record, used, &queued_bytes));
        let ending = live.run(&mut session, None, limits, &mut pacer);
        let bpf_time = session.bpf_run_time();
        drop((pacer, session));
        let account =
            crate::record::Account { bpf_time, ..worker.join().expect("the worker does not panic") };
        account
            .summary(None)
            .into_iter()
            .chain(account.quality.problems())
            .for_each(|line| log::warn!("{line}"));
        uploads.finish();
        ending.map(drop)
    })
}
