//! Writes the samples of one event for other tools. Each format has the same total.

pub mod firefox;
pub mod folded;
pub mod pprof;
pub mod speedscope;

use std::time::{Duration, SystemTime};

use crate::analysis::named::{NamedProfile, Series};

/// What is to be exported.
#[derive(Clone, Copy)]
pub struct Export<'a> {
    pub profile: &'a NamedProfile,
    pub series: &'a Series,
    pub title: &'a str,
    /// When the recording ended, by the calendar.
    pub ended: SystemTime,
}

impl Export<'_> {
    fn duration(&self) -> Duration {
        let (first, last) = self.series.span();
        Duration::from_nanos(last - first)
    }

    /// Since 1970.
    fn start(&self) -> Duration {
        self.ended.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().saturating_sub(self.duration())
    }

    fn mean_period(&self) -> u64 {
        let total = self.series.total();
        total.period / total.samples
    }
}
