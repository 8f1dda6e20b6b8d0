//! Sums and spreads of durations, and of other measurements.

use std::collections::BTreeMap;

use crate::locks::bucket;

/// Times are nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Waits {
    pub count: u64,
    pub total: u64,
    pub shortest: u64,
    pub longest: u64,
    /// How often the lock was taken, with or without a wait, where the recording says.
    pub acquired: u64,
}

impl Waits {
    pub fn one(duration: u64) -> Self {
        Self { count: 1, total: duration, shortest: duration, longest: duration, acquired: 1 }
    }

    pub fn add(&mut self, other: Self) {
        let shortest =
            [*self, other].into_iter().filter(|waits| waits.count > 0).map(|waits| waits.shortest).min();
        *self = Self {
            count: self.count.saturating_add(other.count),
            total: self.total.saturating_add(other.total),
            shortest: shortest.unwrap_or(0),
            longest: self.longest.max(other.longest),
            acquired: self.acquired.saturating_add(other.acquired),
        };
    }

    pub fn mean(&self) -> u64 {
        self.total / self.count.max(1)
    }
}

/// By bucket.
#[derive(Default)]
pub struct Histogram(pub BTreeMap<u16, Waits>);

impl Histogram {
    pub fn add(&mut self, duration: u64) {
        self.0.entry(bucket(duration)).or_default().add(Waits::one(duration));
    }

    pub fn sum(&self) -> Waits {
        let mut sum = Waits::default();
        self.0.values().for_each(|&waits| sum.add(waits));
        sum
    }

    /// How many took from each power of two of nanoseconds to the next.
    pub fn octaves(&self) -> BTreeMap<u32, u64> {
        let mut octaves = BTreeMap::<u32, u64>::new();
        for waits in self.0.values() {
            let count = octaves.entry(waits.longest.max(1).ilog2()).or_default();
            *count = count.saturating_add(waits.count);
        }
        octaves
    }

    /// The longest wait of the bucket that holds this share, and so within a sixteenth of the true one.
    pub fn percentile(&self, percent: u64) -> u64 {
        let (count, mut below) = (self.0.values().map(|waits| u128::from(waits.count)).sum::<u128>(), 0);
        let reaches = |waits: &&Waits| {
            below += u128::from(waits.count);
            below * 100 >= count * u128::from(percent)
        };
        self.0.values().find(reaches).map_or(0, |waits| waits.longest)
    }
}

/// A running mean and variance, by Welford's method.
#[derive(Clone, Copy, Default)]
pub struct Spread {
    pub count: u64,
    pub mean: f64,
    pub least: f64,
    pub most: f64,
    squares: f64,
}

impl Spread {
    pub fn add(&mut self, value: f64) {
        (self.least, self.most) =
            if self.count == 0 { (value, value) } else { (self.least.min(value), self.most.max(value)) };
        self.count += 1;
        let distance = value - self.mean;
        self.mean += distance / self.count as f64;
        self.squares += distance * (value - self.mean);
    }

    pub fn total(&self) -> f64 {
        self.mean * self.count as f64
    }

    /// The standard error of the mean, which is what perf calls its deviation.
    pub fn error(&self) -> f64 {
        if self.count < 2 { 0.0 } else { (self.squares / (self.count - 1) as f64 / self.count as f64).sqrt() }
    }

    pub fn percent_error(&self) -> f64 {
        if self.mean == 0.0 { 0.0 } else { 100.0 * self.error() / self.mean }
    }
}
