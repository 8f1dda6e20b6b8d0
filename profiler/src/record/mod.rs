//! Makes a recording: one thread drains the rings, and another turns their records into the file.

mod account;
mod cgroups;
mod files;
mod kernel_code;
mod names;
mod output;
mod plan;
mod python;
mod recorder;
mod sparse;
mod stack;
mod stacks;
mod stream;
mod uploads;
mod waits;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Context, Result};
use rustix::process::{getpriority_process, setpriority_process};

pub use self::account::{Account, own_cpu_time};
pub use self::kernel_code::KernelCode;
pub use self::output::Output;
pub use self::plan::Plan;
pub use self::recorder::{Parts, Recorder};
pub use self::stream::Closed;
use crate::binary::build_id_cache::BuildIdCache;
use crate::capture::command::Child;
use crate::capture::{
    Drained, Ending, EventSpec, Limits, Live, Moment, Session, SessionOptions, Target, Tracing, kernel,
};
use crate::jit::Launch;
use crate::perfdata::features::Features;
use crate::perfdata::order::Batch;
use crate::perfdata::writer::Writer;
use crate::text::printable;

/// With this much waiting for the recorder, the rings are left to fill, and count what they lose.
const MAX_QUEUED_BYTES: usize = 512 << 20;
pub const VERSION: &str = concat!("prof ", env!("CARGO_PKG_VERSION"));
const FIRST_PROBE_ID: u64 = 50_000;
/// In steps of niceness.
const TRACING_PRECEDENCE: i32 = 10;

pub struct Settings {
    pub specs: Vec<EventSpec>,
    pub tracing: Tracing,
    pub target: Target,
    pub command: Vec<OsString>,
    pub limits: Limits,
    pub ring_bytes: Option<usize>,
    pub use_bpf: bool,
    /// Whether a `node` or `java` command gets the flags that name its code.
    pub adds_runtime_flags: bool,
    pub attaches_to_jvms: bool,
    pub zstd_level: Option<i32>,
    /// Where to keep the sampled files.
    pub cache: Option<BuildIdCache>,
    /// Whether the command's output must stay out of ours.
    pub stdout_is_ours: bool,
}

impl Settings {
    /// With no events yet.
    pub fn new(target: Target, command: Vec<OsString>) -> Self {
        Self {
            specs: Vec::new(),
            tracing: Tracing::Nothing,
            target,
            command,
            limits: Limits::default(),
            ring_bytes: None,
            use_bpf: true,
            adds_runtime_flags: false,
            attaches_to_jvms: true,
            zstd_level: None,
            cache: None,
            stdout_is_ours: false,
        }
    }
}

/// Records, gives the account to `report` while the command may still run, and returns our exit status.
pub fn record(settings: Settings, output: &mut Output, report: impl FnOnce(&Account)) -> Result<u8> {
    let Settings {
        mut specs,
        tracing,
        target,
        command,
        limits,
        ring_bytes,
        use_bpf,
        adds_runtime_flags,
        attaches_to_jvms,
        zstd_level,
        cache,
        stdout_is_ours,
    } = settings;
    let mut notes = Vec::new();
    // Probes are known to no kernel, and get ids that none uses.
    for (spec, id) in specs.iter_mut().zip(FIRST_PROBE_ID..) {
        if let Some(traced) = spec.traced.as_mut().filter(|traced| !traced.is_tracepoint()) {
            (traced.format, spec.attr.config) = (traced.format.clone().with_id(id), id);
        }
    }
    let fork = |command: &[OsString]| Child::fork(command, stdout_is_ours);
    // Beside another target, a command only bounds the recording.
    let (mut child, _launch) = if command.is_empty() {
        (None, None)
    } else if adds_runtime_flags && (target.is_empty() || target.all) {
        Some(Launch::fork(command, &mut notes, fork)?).unzip()
    } else {
        (Some(fork(&command)?), None)
    };
    let command_pid = child.as_ref().map(Child::pid);
    let options = SessionOptions {
        specs,
        tracing: tracing.clone(),
        target,
        command_pid,
        delayed: limits.delay.is_some(),
        ring_bytes,
        use_bpf,
        frugality: None,
    };
    let mut session = Session::open(options, &mut notes)?;
    notes.dedup();
    notes.iter().for_each(|note| log::warn!("{note}"));

    let features = Features {
        version: Some(VERSION.to_owned()),
        command_line: std::env::args_os().map(|word| printable(word.as_bytes()).into_owned()).collect(),
        formats: session
            .specs
            .iter()
            .flat_map(|spec| &spec.traced)
            .map(|traced| traced.format.clone())
            .collect(),
        ..kernel::describe()
    };
    let mut live = Live::new()?;
    let cannot_write = format!("cannot write to {output}");
    // Those who cause many waits keep all CPUs busy, and would keep us from the rings. The command has
    // been forked, so it does not inherit this; without the right to it, losses are counted as ever.
    let niceness = getpriority_process(None).unwrap_or(0);
    if session.is_tracing() {
        let _ = setpriority_process(None, niceness - TRACING_PRECEDENCE);
    }
    let plan = Plan::of(&session, tracing, attaches_to_jvms);
    let writer =
        Writer::create(output.file()?, output.is_pipe(), features.stored(&plan.events()), zstd_level)
            .context(cannot_write.clone())?;
    let (layout, tables) = (session.layout(), session.tables.take());
    live.start(&mut session, limits)?;
    child.as_mut().map(Child::release).transpose()?;
    // Only now is there a recording for which an older one must make way.
    output.publish()?;

    let queued_bytes = AtomicUsize::new(0);
    let ((batches, to_record), (used, spares)) = (channel(), channel());
    let (ending, (account, written)) = std::thread::scope(|scope| {
        let worker = scope.spawn(|| {
            consume(Recorder::new(plan, layout, tables, writer), cache, to_record, used, &queued_bytes)
        });
        let ending = live.run(
            &mut session,
            child.as_ref(),
            limits,
            &mut Queue { batches, spares, queued_bytes: &queued_bytes },
        );
        let (bpf_time, counted, missed) =
            (session.bpf_run_time(), session.first_event_count(), session.missed);
        drop(session);
        let (account, written) = worker.join().expect("the recorder does not panic");
        (ending, (Account { bpf_time, counted, missed, ..account }, written))
    });
    let _ = setpriority_process(None, niceness);
    report(&account);
    // A reader that has seen enough ends the recording, as the clock would.
    let is_unread = written.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe);
    let (ending, written) = match ending {
        Ok(Ending::Refused) if is_unread => (Ok(Ending::Complete), Ok(())),
        ending => (ending, if is_unread { Ok(()) } else { written }),
    };
    // A command outlives a recording that failed.
    let status =
        child.map(|child| live.reap(child, *ending.as_ref().unwrap_or(&Ending::Refused))).transpose()?;
    written.context(format!("{cannot_write}, which holds the recording up to that point"))?;
    ending.map(|_| status.unwrap_or(0))
}

struct Queue<'a> {
    batches: Sender<(Batch, Moment)>,
    spares: Receiver<Batch>,
    queued_bytes: &'a AtomicUsize,
}

impl Drained for Queue<'_> {
    fn spare(&mut self) -> Option<Batch> {
        (self.queued_bytes.load(Ordering::Relaxed) < MAX_QUEUED_BYTES)
            .then(|| self.spares.try_iter().last().unwrap_or_default())
    }

    fn take(&mut self, batch: Batch, moment: Moment) -> bool {
        self.queued_bytes.fetch_add(batch.byte_count(), Ordering::Relaxed);
        self.batches.send((batch, moment)).is_ok()
    }
}

fn consume(
    mut recorder: Recorder,
    cache: Option<BuildIdCache>,
    batches: Receiver<(Batch, Moment)>,
    used: Sender<Batch>,
    queued_bytes: &AtomicUsize,
) -> (Account, std::io::Result<()>) {
    let written = batches.into_iter().try_for_each(|(batch, moment)| {
        recorder.add(&batch, moment)?;
        queued_bytes.fetch_sub(batch.byte_count(), Ordering::Relaxed);
        // The other end goes away first.
        let _ = used.send(batch);
        Ok(())
    });
    let Closed { account, result, .. } = recorder.close(cache);
    (account, written.and(result))
}
