//! A thread for each server, which sends it the finished recordings, oldest first, and never gives up.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::fs::{AtFlags, OFlags};

use super::batch::Batch;
use super::queue::Queue;
use super::server::Refusal;
use crate::perfdata::folder::Name;
use crate::progress;
use crate::text::count;

/// For one request.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// The waits after failures double, up to this many of the agent's intervals.
const LONGEST_WAIT: u32 = 2;
/// Recordings that have piled up are sent this many times as fast as they were made.
const CATCH_UP: u32 = 30;
const LAST_CHANCE: Duration = Duration::from_secs(5);
const TOO_LARGE: u16 = 413;

pub trait Destination: Send + std::fmt::Display {
    fn name(&self) -> &'static str;

    /// After an error it gets the same batch again, unless that is gone.
    fn send(&mut self, batch: &Batch) -> Result<Delivery>;
}

pub enum Delivery {
    Done,
    /// The server will never take some of it.
    Refused(anyhow::Error),
}

/// Of recordings, except for the failures.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub waiting: u64,
    pub sent: u64,
    /// Attempts, each of which is repeated.
    pub failures: u64,
    /// By the server, or as unreadable.
    pub refused: u64,
    pub deleted_unsent: u64,
}

struct State {
    queue: Queue,
    /// The one that is in memory, and so can be sent even if its file goes.
    current: Option<Name>,
    counters: Counters,
    is_stopping: bool,
    has_stopped: bool,
}

/// What a server's thread shares with the agent.
struct Lane {
    name: &'static str,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Clone, Default)]
pub struct Uploads(Vec<Arc<Lane>>);

impl Uploads {
    /// Starts with what is in the folder. `interval` is the time that each new recording spans.
    pub fn start(destinations: Vec<Box<dyn Destination>>, path: &Path, interval: Duration) -> Result<Self> {
        // Nobody waits for the reading of a recording.
        progress::hide();
        let start = |destination: Box<dyn Destination>| {
            let name = destination.name();
            let folder = File::open(path)?;
            let queue = Queue::open(path, name, &Name::all_in(&folder)?);
            let state = State {
                queue,
                current: None,
                counters: Counters::default(),
                is_stopping: false,
                has_stopped: false,
            };
            let lane = Arc::new(Lane { name, state: state.into(), changed: Condvar::new() });
            let sender = Sender { lane: lane.clone(), destination, folder, interval, batch: None };
            std::thread::Builder::new().name("upload".to_owned()).spawn(|| sender.run())?;
            Ok(lane)
        };
        destinations.into_iter().map(start).collect::<Result<_>>().map(Self)
    }

    pub fn add(&self, recording: Name) {
        self.0.iter().for_each(|lane| lane.change(|state| state.queue.add(recording)));
    }

    /// For a recording that has been deleted.
    pub fn forget(&self, recording: Name) {
        self.0.iter().for_each(|lane| lane.forget(recording));
    }

    /// By the name of the server, in lower case.
    pub fn counters(&self) -> Vec<(String, Counters)> {
        self.0.iter().map(|lane| (lane.name.to_lowercase(), lane.counters())).collect()
    }

    /// Gives the servers a few seconds to take what is left.
    pub fn finish(&self) {
        self.0.iter().for_each(|lane| lane.change(|state| state.is_stopping = true));
        let deadline = Instant::now() + LAST_CHANCE;
        for lane in &self.0 {
            drop(lane.wait(deadline.saturating_duration_since(Instant::now()), |state| state.has_stopped));
            if let waiting @ 1.. = lane.counters().waiting {
                log::warn!("{} left for the next run to send to {}", count(waiting, "recording"), lane.name);
            }
        }
    }
}

impl Lane {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics with the lock")
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn wait(&self, longest: Duration, is_over: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(self.lock(), longest, |state| !is_over(state));
        waited.expect("nothing panics with the lock").0
    }

    fn counters(&self) -> Counters {
        let state = self.lock();
        Counters { waiting: state.queue.len() as u64, ..state.counters }
    }

    fn forget(&self, recording: Name) {
        let mut state = self.lock();
        state.queue.unmark(recording);
        if state.current != Some(recording) && state.queue.take(recording) {
            state.counters.deleted_unsent += 1;
            let deleted = state.counters.deleted_unsent;
            drop(state);
            if deleted.is_power_of_two() {
                log::warn!(
                    "{} so far deleted before {} had it: let the folder keep more",
                    count(deleted, "recording"),
                    self.name
                );
            }
        }
    }
}

struct Sender {
    lane: Arc<Lane>,
    destination: Box<dyn Destination>,
    folder: File,
    interval: Duration,
    /// Kept between attempts.
    batch: Option<(Name, Batch)>,
}

impl Sender {
    fn run(mut self) {
        // Naming a recording's frames would otherwise start a thread for each CPU.
        let _pool = rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build();
        let (lane, mut failures) = (self.lane.clone(), 0);
        loop {
            // By chance, so that a fleet does not call all at once: on the minute, or after an outage.
            let pause = match failures {
                0 if lane.lock().queue.len() == 0 => {
                    drop(lane.wait(Duration::MAX, |state| state.is_stopping || state.queue.len() > 0));
                    self.interval.mul_f32(fastrand::f32() / 2.0)
                }
                0 => self.interval / CATCH_UP,
                _ => back_off(self.interval, failures).mul_f32(0.5 + fastrand::f32() / 2.0),
            };
            let mut state = lane.wait(pause, |state| state.is_stopping);
            let (oldest, is_stopping) = (state.queue.oldest(), state.is_stopping);
            state.current = oldest;
            drop(state);
            let Some(recording) = oldest else {
                if is_stopping {
                    break;
                }
                continue;
            };
            match self.attempt(recording) {
                Ok(()) if std::mem::take(&mut failures) > 0 => {
                    log::warn!("sending to {} again", self.destination)
                }
                Ok(()) => {}
                Err(error) => {
                    let level = if failures == 0 { log::Level::Warn } else { log::Level::Info };
                    log::log!(level, "recordings wait on disk for {}: {error:#}", self.destination);
                    failures += 1;
                    lane.lock().counters.failures += 1;
                    if is_stopping {
                        break;
                    }
                }
            }
        }
        lane.change(|state| state.has_stopped = true);
    }

    fn attempt(&mut self, recording: Name) -> Result<()> {
        let batch = match self.batch.take().filter(|(known, _)| *known == recording) {
            Some((_, batch)) => Ok(batch),
            None => match recording.open_in(&self.folder, OFlags::RDONLY) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                    self.lane.lock().current = None;
                    self.lane.forget(recording);
                    return Ok(());
                }
                // It may open later, once descriptors or memory are free.
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) =>
                {
                    return Err(error.into());
                }
                file => file.map_err(Into::into).and_then(|file| Batch::read(file, recording)),
            },
        };
        let delivery = match batch.map(|batch| (self.destination.send(&batch), batch)) {
            Ok((Ok(delivery), _)) => delivery,
            Ok((Err(error), batch))
                if error.downcast_ref::<Refusal>().is_none_or(|refusal| refusal.status != TOO_LARGE) =>
            {
                self.batch = Some((recording, batch));
                return Err(error);
            }
            Ok((Err(error), _)) | Err(error) => Delivery::Refused(error),
        };

        let mut state = self.lane.lock();
        state.current = None;
        state.queue.take(recording);
        if rustix::fs::statat(&self.folder, recording.to_string(), AtFlags::SYMLINK_NOFOLLOW).is_ok() {
            state.queue.mark(recording);
        }
        match delivery {
            Delivery::Done => state.counters.sent += 1,
            Delivery::Refused(error) => {
                state.counters.refused += 1;
                let refused = state.counters.refused;
                drop(state);
                let level = if refused.is_power_of_two() { log::Level::Warn } else { log::Level::Info };
                let so_far = count(refused, "recording");
                log::log!(
                    level,
                    "gave up sending {recording} to {} ({so_far} so far): {error:#}",
                    self.destination
                );
            }
        }
        Ok(())
    }
}

fn back_off(interval: Duration, failures: u32) -> Duration {
    (interval / CATCH_UP).saturating_mul(2u32.saturating_pow(failures)).min(interval * LONGEST_WAIT)
}

#[test]
fn waits_double_up_to_a_limit() {
    let seconds = [1, 2, 5, 6, 1000].map(|failures| back_off(Duration::from_secs(60), failures).as_secs());
    assert_eq!(seconds, [4, 8, 64, 120, 120]);
}
