//! On the thread that drains the rings: hands on their records, and keeps the sampling within the CPU budget.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use super::metrics::Metrics;
use crate::capture::{Drained, Moment, Places, Session, kernel};
use crate::perfdata::folder::SECOND;
use crate::perfdata::order::Batch;
use crate::record::own_cpu_time;

/// Shorter peaks, as when the table of a large program is built, are averaged over this.
const LONGEST_WINDOW: Duration = Duration::from_secs(10);
/// The rate is halved down to about one sample a second, and doubled when that would leave room to spare.
const LONGEST_PERIOD: u64 = SECOND;
const ROOM_TO_DOUBLE: f64 = 2.5;

pub struct Delivery {
    pub batch: Batch,
    /// A tick comes once a second, just after the wall clock's.
    pub moment: Moment,
    /// As of its drain, however long it then waits. No later batch has an older record.
    pub clocks: Clocks,
}

#[derive(Clone, Copy)]
pub struct Clocks {
    /// On the records' clock.
    pub time: u64,
    /// What turns such a time into the time of day.
    pub offset: u64,
}

impl Clocks {
    pub fn now() -> Self {
        Self { time: kernel::now(), offset: kernel::clock_offset() }
    }
}

pub struct Queue<'a> {
    pub batches: Sender<Delivery>,
    pub spares: Receiver<Batch>,
    pub queued_bytes: &'a AtomicUsize,
    /// With this much waiting, the rings are left to fill, and count what they lose.
    pub max_bytes: usize,
}

pub struct Pacer<'a> {
    queue: Queue<'a>,
    /// When the last drain began, and the wall clock's second at the last tick.
    clocks: Clocks,
    second: u64,
    is_tick: bool,
    places: Places,
    governor: Governor,
    window: Duration,
    /// When the current window began, and the CPU time by then.
    window_start: (Instant, Duration),
    is_starting: bool,
    metrics: Metrics,
}

struct Governor {
    asked_period: u64,
    period: u64,
    max_share: f64,
}

impl<'a> Pacer<'a> {
    pub fn new(
        queue: Queue<'a>,
        session: &Session,
        period: u64,
        max_share: f64,
        interval: Duration,
        metrics: Metrics,
    ) -> Self {
        metrics.update(|figures| figures.period = period);
        Self {
            queue,
            clocks: Clocks::now(),
            second: 0,
            is_tick: false,
            places: session.places(),
            governor: Governor { asked_period: period, period, max_share },
            window: interval.min(LONGEST_WINDOW),
            window_start: (Instant::now(), Duration::ZERO),
            is_starting: true,
            metrics,
        }
    }

    fn follow_places(&mut self, session: &mut Session) {
        let places = session.places();
        if places != self.places {
            log::warn!("a CPU or a chosen cgroup has come or gone: sampling {places}");
            match session.reattach() {
                Ok(()) => self.places = places,
                // It may have changed again meanwhile.
                Err(_) if session.places() != places => {}
                Err(error) => {
                    log::warn!("{error:#}");
                    self.places = places;
                }
            }
        }
    }

    fn govern(&mut self, session: &mut Session) {
        let (elapsed, bpf_time) = (self.window_start.0.elapsed(), session.bpf_run_time().unwrap_or_default());
        self.metrics.update(|figures| figures.bpf_time = bpf_time);
        if elapsed < self.window.mul_f32(0.9) {
            return;
        }
        let used = own_cpu_time() + bpf_time;
        let (_, before) = std::mem::replace(&mut self.window_start, (Instant::now(), used));
        let share = used.saturating_sub(before).div_duration_f64(elapsed) / self.places.cpu_count() as f64;
        // Starting costs the same at any rate.
        let Some(period) =
            (!std::mem::take(&mut self.is_starting)).then(|| self.governor.next_period(share)).flatten()
        else {
            return;
        };
        let (rate, budget) = (SECOND as f64 / period as f64, 100.0 * self.governor.max_share);
        log::warn!(
            "sampling at {rate:.1} Hz, as the agent took {:.3}% of all CPUs and --max-cpu is {budget}",
            100.0 * share
        );
        session.set_period(period);
        self.metrics.update(|figures| figures.period = period);
    }
}

impl Governor {
    /// `None` if it stays.
    fn next_period(&mut self, share: f64) -> Option<u64> {
        let period = if share > self.max_share {
            Some(2 * self.period).filter(|&period| period <= LONGEST_PERIOD)
        } else {
            Some(self.period / 2)
                .filter(|&period| period >= self.asked_period && share * ROOM_TO_DOUBLE < self.max_share)
        };
        period.inspect(|&period| self.period = period)
    }
}

impl Drained for Pacer<'_> {
    fn spare(&mut self) -> Option<Batch> {
        self.clocks = Clocks::now();
        let Queue { spares, queued_bytes, max_bytes, .. } = &self.queue;
        (queued_bytes.load(Ordering::Relaxed) < *max_bytes)
            .then(|| spares.try_iter().last().unwrap_or_default())
    }

    fn take(&mut self, batch: Batch, moment: Moment) -> bool {
        let second = self.clocks.time.wrapping_add(self.clocks.offset) / SECOND;
        let moment = match moment {
            Moment::End(_) => moment,
            _ if std::mem::replace(&mut self.second, second) != second => Moment::Tick,
            _ if batch.byte_count() == 0 => return true,
            _ => Moment::Any,
        };
        self.is_tick |= moment == Moment::Tick;
        self.queue.queued_bytes.fetch_add(batch.byte_count(), Ordering::Relaxed);
        self.queue.batches.send(Delivery { batch, moment, clocks: self.clocks }).is_ok()
    }

    fn steer(&mut self, session: &mut Session) {
        if std::mem::take(&mut self.is_tick) {
            self.follow_places(session);
            self.govern(session);
        }
    }
}

#[test]
fn the_rate_falls_to_about_one_a_second_and_comes_back_with_room_to_spare() {
    let mut governor = Governor { asked_period: SECOND / 5, period: SECOND / 5, max_share: 0.01 };
    let periods = [0.02, 0.02, 0.02, 0.005, 0.001, 0.001, 0.001]
        .map(|share| Some(governor.next_period(share)? * 10 / SECOND));
    assert_eq!(periods, [Some(4), Some(8), None, None, Some(4), Some(2), None]);
}
