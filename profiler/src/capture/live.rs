//! The loop of a live session: it waits for rings, timers, signals and the command.

use std::future::pending;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::{Instant, MissedTickBehavior, sleep, sleep_until};

use super::command::Child;
use super::session::Session;
use super::target::Target;
use crate::perfdata::order::Batch;

/// Rings are drained at least this often, which bounds what `kill -9` can lose.
const TICK: Duration = Duration::from_millis(450);
/// The side band wakes us at once, since a replaced mapping cuts stacks until it is known. After
/// that it must wait, or a build would cost a wake-up for each mapping.
const SIDE_BAND_PAUSE: Duration = Duration::from_millis(20);
/// The time that a command has to act on a signal that it may have got along with us.
const SIGNAL_GRACE: Duration = Duration::from_millis(300);

/// Locks are named from /proc, which has a process only while it lives.
const TRACING_POLL: Duration = Duration::from_millis(25);
const PATIENCE: Duration = Duration::from_secs(1);

/// About the last SIGINT.
static IS_FROM_TERMINAL: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub delay: Option<Duration>,
    /// Counts from the end of the delay.
    pub duration: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    CommandExited,
    /// The time is up, or the target is gone.
    Complete,
    /// SIGINT from the terminal, which has sent it to the command as well.
    Keyboard,
    Signal,
    /// The consumer can take no more.
    Refused,
}

/// When a batch was taken.
#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    Any,
    /// About twice a second.
    Tick,
    /// With the time at which recording stopped.
    End(u64),
}

/// The consumer of a live session's batches.
pub trait Drained {
    /// A batch to fill, or `None` if the consumer is so far behind that the rings must wait.
    fn spare(&mut self) -> Option<Batch>;
    /// Returns whether to go on.
    fn take(&mut self, batch: Batch, moment: Moment) -> bool;
    /// After each drain, for one that changes the session as it runs.
    fn steer(&mut self, _: &mut Session) {}
}

/// From its creation on, signals no longer end the process.
pub struct Live {
    runtime: Runtime,
    signals: Signals,
}

struct Signals {
    interrupt: Signal,
    terminate: Signal,
    /// `None` under `nohup`.
    hangup: Option<Signal>,
}

impl Signals {
    async fn next(&mut self) -> Ending {
        tokio::select! {
            _ = self.interrupt.recv() => if IS_FROM_TERMINAL.load(Ordering::Relaxed) { Ending::Keyboard } else { Ending::Signal },
            _ = self.terminate.recv() => Ending::Signal,
            Some(()) = async { self.hangup.as_mut()?.recv().await } => Ending::Signal,
        }
    }
}

impl Live {
    pub fn new() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let _context = runtime.enter();
        // Past a limit on file size, a write must fail rather than kill us. The handler stays for good.
        drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        // SAFETY: the action only stores a flag.
        unsafe {
            signal_hook_registry::register_sigaction(libc::SIGINT, |info| {
                IS_FROM_TERMINAL.store(info.si_code == libc::SI_KERNEL, Ordering::Relaxed)
            })
        }?;
        let signals = Signals {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: (!is_ignored(libc::SIGHUP)).then(|| signal(SignalKind::hangup())).transpose()?,
        };
        Ok(Self { runtime, signals })
    }

    /// Starts recording, unless the end of a delay is to do that.
    pub fn start(&self, session: &mut Session, limits: Limits) -> Result<()> {
        if limits.delay.is_some() { Ok(()) } else { session.start() }
    }

    pub fn run(
        &mut self,
        session: &mut Session,
        child: Option<&Child>,
        limits: Limits,
        consumer: &mut impl Drained,
    ) -> Result<Ending> {
        let ending = self.runtime.block_on(async {
            let wake = Arc::new(Notify::new());
            let mut watchers = tokio::task::JoinSet::new();
            for (ring, is_side_band) in session.wakers() {
                watchers.spawn(watch(
                    readable(&ring)?,
                    wake.clone(),
                    is_side_band.then_some(SIDE_BAND_PAUSE),
                ));
            }
            let exit = child.map(|child| readable(&child.pidfd)).transpose()?;
            let mut start = limits.delay.map(|delay| Instant::now() + delay);
            let end = limits.duration.map(|duration| start.unwrap_or_else(Instant::now) + duration);
            let mut ticks =
                tokio::time::interval(session.frugality.map_or(TICK, |frugality| frugality.drain_interval));
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                let is_tick = tokio::select! {
                    biased;
                    ending = self.signals.next() => return Ok(ending),
                    () = exited(exit.as_ref()) => return Ok(Ending::CommandExited),
                    () = until(end) => return Ok(Ending::Complete),
                    () = until(start) => {
                        start = None;
                        session.start()?;
                        false
                    }
                    _ = ticks.tick() => true,
                    () = wake.notified() => false,
                    () = sleep(TRACING_POLL), if session.is_tracing() => false,
                };
                if consumer.spare().is_some_and(|spare| {
                    !consumer
                        .take(session.take_batch(spare), if is_tick { Moment::Tick } else { Moment::Any })
                }) {
                    return Ok(Ending::Refused);
                }
                consumer.steer(session);
                if is_tick && session.target.has_ended() {
                    return anyhow::Ok(Ending::Complete);
                }
            }
        })?;
        let (batch, end) = session.take_last_batch()?;
        consumer.take(batch, Moment::End(end));
        Ok(ending)
    }

    /// For a session without rings: waits for its end, or gives `None` at `deadline`.
    pub fn wait(
        &mut self,
        child: Option<&Child>,
        target: &Target,
        deadline: Option<std::time::Instant>,
    ) -> Result<Option<Ending>> {
        self.runtime.block_on(async {
            let exit = child.map(|child| readable(&child.pidfd)).transpose()?;
            while !target.has_ended() {
                tokio::select! {
                    biased;
                    ending = self.signals.next() => return Ok(Some(ending)),
                    () = exited(exit.as_ref()) => return Ok(Some(Ending::CommandExited)),
                    () = until(deadline.map(Instant::from_std)) => return Ok(None),
                    () = sleep(TRACING_POLL), if target.names_threads() => {}
                }
            }
            Ok(Some(Ending::Complete))
        })
    }

    /// Waits for the command, and gives the exit status that is to be ours.
    pub fn reap(&mut self, child: Child, mut ending: Ending) -> Result<u8> {
        self.runtime.block_on(async {
            let exit = readable(&child.pidfd)?;
            let mut deadline = (ending == Ending::Complete).then(Instant::now);
            let mut was_asked = false;
            loop {
                if ending == Ending::Signal && !was_asked {
                    deadline = deadline.or(Some(Instant::now() + SIGNAL_GRACE));
                }
                tokio::select! {
                    biased;
                    () = exited(Some(&exit)) => break,
                    () = until(deadline) => if std::mem::replace(&mut was_asked, true) {
                        log::warn!("the command has not ended on SIGTERM: waiting for it, or for Ctrl-C");
                        deadline = None;
                    } else {
                        child.terminate();
                        deadline = Some(Instant::now() + PATIENCE);
                    },
                    // A second signal leaves a command that ignores ours to itself.
                    next = self.signals.next() => if was_asked { return Ok(1) } else { ending = next },
                }
            }
            let status = child.wait();
            Ok(if ending == Ending::Complete && was_asked { 0 } else { status })
        })
    }
}

fn readable(descriptor: &impl AsFd) -> Result<AsyncFd<OwnedFd>> {
    let own = descriptor.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) }.map_err(std::io::Error::from)?)
}

async fn watch(ring: AsyncFd<OwnedFd>, wake: Arc<Notify>, pause: Option<Duration>) {
    while let Ok(mut ready) = ring.readable().await {
        ready.clear_ready();
        wake.notify_one();
        if let Some(pause) = pause {
            sleep(pause).await;
        }
    }
}

async fn exited(pidfd: Option<&AsyncFd<OwnedFd>>) {
    match pidfd {
        Some(pidfd) => drop(pidfd.readable().await),
        None => pending().await,
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: a zeroed `sigaction` is valid, and this only reads the current one into it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
