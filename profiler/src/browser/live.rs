//! Feeds the browser, or a log, from a recording that is still going on.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use super::keys::Key;
use super::screen::{KeyList, Screen};
use super::{Data, TableScreen};
use crate::analysis::{Fading, Profile, WeighedStack};
use crate::symbols::Function;

/// How often the recording is read between refreshes, so that it does not back up.
const POLL: Duration = Duration::from_millis(250);
/// A recording that comes faster than it can be read must still leave time for the keys.
const MAX_READING: Duration = Duration::from_millis(200);

/// Where a CPU with nothing to do spends its time. The scheduler also calls some on behalf of other tasks.
const IDLE_FUNCTIONS: &str = "acpi_idle_do_entry acpi_idle_enter acpi_processor_ffh_cstate_enter acpi_safe_halt \
    amd_e400_idle arch_cpu_idle cpu_idle cpu_idle_poll cpu_startup_entry cpuidle_enter cpuidle_enter_state \
    cpuidle_idle_call default_idle default_idle_call do_idle enter_idle exit_idle idle_cpu intel_idle \
    intel_idle_ibrs intel_idle_irq intel_idle_s2idle intel_idle_xstate io_idle mwait_idle mwait_idle_with_hints \
    native_safe_halt poll_idle pv_native_safe_halt tdx_safe_halt xen_safe_halt";

pub(super) const KEYS: KeyList = &[
    ("f", "Freeze the view, or let it go on"),
    ("z", "Show only the samples since the last refresh, or let them fade"),
];

#[derive(Clone, Copy)]
pub struct LiveOptions {
    pub interval: Duration,
    /// Whether each refresh forgets all older samples.
    pub zeroes: bool,
    pub shows_idle: bool,
}

pub struct Live {
    options: LiveOptions,
    /// Since the last refresh.
    fresh: Profile,
    /// By event.
    recent: Vec<Fading>,
    refreshed: Instant,
    /// Whether the first samples are shown as soon as they come.
    is_eager: bool,
    is_frozen: bool,
    has_ended: bool,
}

fn is_idle(function: &Function) -> bool {
    // The compiler's copies of a function have a suffix.
    let name = function.name.split(['.', ' ']).next();
    function.in_kernel && IDLE_FUNCTIONS.split(' ').any(|idle| Some(idle) == name)
}

impl Live {
    pub fn new(data: &mut Data, options: LiveOptions) -> Self {
        data.replay.patience = Duration::ZERO;
        let recent = data.replay.metadata.events.iter().map(|_| Fading::default()).collect();
        let live = Self {
            options,
            fresh: data.new_profile(),
            recent,
            refreshed: Instant::now(),
            is_eager: true,
            is_frozen: false,
            has_ended: false,
        };
        live.describe(data);
        live
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// How long the next [`Self::update`] can wait.
    pub(super) fn patience(&self) -> Option<Duration> {
        (!self.has_ended).then(|| self.options.interval.saturating_sub(self.refreshed.elapsed()).min(POLL))
    }

    /// Reads what has come, and says whether `data` has changed.
    pub(super) fn update(&mut self, data: &mut Data) -> bool {
        if self.has_ended {
            return false;
        }
        let (start, shows_idle) = (Instant::now(), self.options.shows_idle);
        // The records of a round come out of the next one, so an empty stretch need not be the last.
        let mut empty_stretches = 0;
        while empty_stretches < 3 && !self.has_ended && start.elapsed() < MAX_READING {
            let records = data.advance(|hit| {
                if shows_idle || hit.origin.tid != 0 {
                    self.fresh.add(hit);
                }
            });
            self.has_ended = records.is_none();
            empty_stretches += usize::from(records == Some(0));
        }
        let has_first = self.is_eager && self.fresh.totals.iter().any(|total| total.samples > 0);
        let is_due = has_first || self.has_ended || self.refreshed.elapsed() >= self.options.interval;
        if is_due {
            self.is_eager &= !has_first;
            self.refresh(data);
        }
        is_due && (!self.is_frozen || self.has_ended)
    }

    fn refresh(&mut self, data: &mut Data) {
        self.refreshed = Instant::now();
        let (stacks, fresh) =
            (data.replay.take_stacks(), std::mem::replace(&mut self.fresh, data.new_profile()));
        let names = data.names();
        let is_wanted = |stack: &WeighedStack| {
            self.options.shows_idle || !is_idle(names.function(names.outer_frame(stack.sites[0]).function))
        };
        for (event, recent) in self.recent.iter_mut().enumerate() {
            // The last table stays for good, so it is not emptied for the few samples before the end.
            match self.options.zeroes {
                true if !self.has_ended => *recent = Fading::default(),
                false if !self.has_ended => recent.fade(),
                _ => {}
            }
            let new = fresh.stacks_of(event).map(|sample| WeighedStack::new(sample, &stacks));
            new.filter(is_wanted).for_each(|stack| recent.add(stack));
        }
        if !self.is_frozen {
            data.show(
                self.recent
                    .iter()
                    .enumerate()
                    .map(|(event, recent)| data.samples_of(event, recent.stacks()))
                    .collect(),
            );
        }
        self.describe(data);
    }

    fn describe(&self, data: &mut Data) {
        data.state = match () {
            () if self.has_ended => "ended",
            () if self.is_frozen => "frozen",
            () if self.options.zeroes => "live, zeroing",
            () => "live",
        }
        .to_owned();
        let lost = data.replay.quality.lost_samples();
        if lost > 0 {
            data.state += &format!(", lost: {lost}");
        }
    }

    pub(super) fn press(&mut self, key: Key, data: &mut Data) {
        self.is_frozen ^= key == Key::Char('f');
        self.options.zeroes ^= key == Key::Char('z');
        self.describe(data);
    }

    /// Writes each event's table at each refresh, until the recording ends.
    pub fn log(&mut self, data: &mut Data, mut table: TableScreen, out: &mut dyn Write) -> io::Result<()> {
        self.is_eager = false;
        while let Some(patience) = self.patience() {
            std::thread::sleep(patience);
            if self.update(data) {
                for _ in 0..data.event_count() {
                    table.refresh(data);
                    table.write(data, !data.report.quiet, out)?;
                    writeln!(out)?;
                    data.switch_event(1);
                }
                out.flush()?;
            }
        }
        Ok(())
    }

    /// Reads to the end, so that the recorder is never left waiting.
    pub fn drain(data: &mut Data) {
        data.replay.patience = Duration::MAX;
        while data.advance(drop).is_some() {}
    }
}

#[test]
fn only_the_kernel_has_idle_functions() {
    let function = |name: &str, in_kernel| Function {
        name: name.into(),
        naming: crate::symbols::Naming::Symbol,
        image: None,
        size: 0,
        in_kernel,
        start: 0,
    };
    assert!(
        is_idle(&function("intel_idle", true))
            && is_idle(&function("mwait_idle_with_hints.constprop.0", true))
    );
    assert!(!is_idle(&function("do_idle", false)) && !is_idle(&function("select_idle_sibling", true)));
}
