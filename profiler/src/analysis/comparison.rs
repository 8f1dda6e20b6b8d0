//! The table of `diff`: each row's weight in each recording, and whether a change is more than chance.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::named::{FrameKind, NamedProfile, Series};
use super::paths::PathId;
use super::{Column, Selection, Weight};
use crate::text::base_name;

/// A change is beyond noise from this many standard errors on. A table has many rows, and with the
/// usual two, one row in twenty would pass by chance.
pub const STANDARD_ERRORS: f64 = 3.0;

pub struct ComparedRow {
    /// One for each column.
    pub cells: Vec<String>,
    /// By recording.
    pub weights: Vec<Weight>,
}

/// What a recording's shares are shares of.
#[derive(Clone, Copy, Default)]
pub struct Whole {
    pub weight: Weight,
    squared_periods: f64,
}

pub struct Comparison {
    pub rows: Vec<ComparedRow>,
    /// By recording.
    pub wholes: Vec<Whole>,
}

impl Whole {
    pub fn of(series: &Series) -> Self {
        let mut whole = Self::default();
        series.samples.iter().for_each(|sample| whole.add(sample.weight()));
        whole
    }

    fn add(&mut self, weight: Weight) {
        self.weight += weight;
        self.squared_periods += (weight.period as f64).powi(2) / weight.samples as f64;
    }

    /// How many samples of equal weight would tell as much (Kish's formula). A few long waits among many
    /// short ones make it small.
    pub fn effective_samples(&self) -> f64 {
        (self.weight.period as f64).powi(2) / self.squared_periods.max(1.0)
    }
}

impl Comparison {
    /// With `is_relative`, shares are those of the selected samples, and not of all.
    pub fn new(
        profile: &NamedProfile,
        recordings: &[Option<&Series>],
        columns: &[Column],
        selection: &Selection,
        is_relative: bool,
    ) -> Self {
        let mut rows = IndexMap::<Vec<String>, Vec<Weight>, RandomState>::default();
        let mut wholes = vec![Whole::default(); recordings.len()];
        let mut known = hashbrown::HashMap::new();
        for (recording, series) in recordings.iter().enumerate() {
            for sample in series.iter().flat_map(|series| &series.samples) {
                let row =
                    *known.entry((sample.thread, profile.paths.frame(sample.path))).or_insert_with(|| {
                        let thread = &profile.threads[sample.thread as usize].name;
                        let entry = rows.entry(cells(profile, thread, sample.path, columns, selection)?);
                        let index = entry.index();
                        entry.or_insert_with(|| vec![Weight::default(); recordings.len()]);
                        Some(index)
                    });
                if let Some(row) = row {
                    rows[row][recording] += sample.weight();
                }
                if row.is_some() || !is_relative {
                    wholes[recording].add(sample.weight());
                }
            }
        }
        Self {
            rows: rows.into_iter().map(|(cells, weights)| ComparedRow { cells, weights }).collect(),
            wholes,
        }
    }

    pub fn percent(&self, row: &ComparedRow, recording: usize) -> f64 {
        row.weights[recording].percent_of(self.wholes[recording].weight)
    }

    /// In points of percent, from the baseline.
    pub fn delta(&self, row: &ComparedRow, recording: usize) -> f64 {
        self.percent(row, recording) - self.percent(row, 0)
    }

    /// The rows whose share grew by more than `points` and by more than noise, each with the recording.
    pub fn growths_above(&self, points: f64) -> impl Iterator<Item = (&ComparedRow, usize)> {
        let all =
            self.rows.iter().flat_map(|row| (1..row.weights.len()).map(move |recording| (row, recording)));
        all.filter(move |&(row, recording)| {
            self.delta(row, recording) > points && !self.could_be_noise(row, recording)
        })
    }

    /// Whether sampling the same work twice could give this change: the test for two proportions.
    pub fn could_be_noise(&self, row: &ComparedRow, recording: usize) -> bool {
        let [(before, m), (after, n)] = [0, recording]
            .map(|side| (self.percent(row, side) / 100.0, self.wholes[side].effective_samples()));
        if m == 0.0 || n == 0.0 {
            return true;
        }
        let pooled = (before * m + after * n) / (m + n);
        (after - before).abs()
            <= STANDARD_ERRORS * (pooled * (1.0 - pooled) * (1.0 / m + 1.0 / n)).max(0.0).sqrt()
    }
}

/// `None` if the selection leaves it out.
fn cells(
    profile: &NamedProfile,
    thread: &str,
    path: PathId,
    columns: &[Column],
    selection: &Selection,
) -> Option<Vec<String>> {
    let frame = profile.frame(path);
    let file = profile.file_name(frame).unwrap_or("[unknown]");
    let chosen = [(&selection.comms, thread), (&selection.files, file), (&selection.functions, &frame.name)];
    chosen.iter().all(|(list, name)| list.is_empty() || list.iter().any(|item| item == name)).then_some(())?;
    let cell = |column: &Column| match (column, &frame.line) {
        (Column::Comm, _) => thread.to_owned(),
        (Column::File, _) => file.to_owned(),
        (Column::Line, Some((source, number))) => format!("{}:{number}", base_name(source)),
        (Column::Line, None) => frame.name.to_string(),
        _ => format!("[{}] {}", if frame.kind == FrameKind::Kernel { 'k' } else { '.' }, frame.name),
    };
    Some(columns.iter().map(cell).collect())
}

#[test]
fn noise_depends_on_the_number_and_the_spread_of_samples() {
    let is_noise = |periods: &[u64], before: u64, after: u64| {
        let mut whole = Whole::default();
        periods.iter().for_each(|&period| whole.add(Weight { period, samples: 1 }));
        let weights =
            [before, after].map(|percent| Weight { period: whole.weight.period * percent / 100, samples: 1 });
        let row = ComparedRow { cells: Vec::new(), weights: weights.into() };
        Comparison { rows: Vec::new(), wholes: vec![whole; 2] }.could_be_noise(&row, 1)
    };
    // At 1,000 samples and a half, three standard errors are 6.7 points.
    assert!(is_noise(&[10; 1000], 47, 53) && !is_noise(&[10; 1000], 46, 54));
    assert!(is_noise(&[100], 0, 100));
    assert!(is_noise(&[[10; 1000].as_slice(), &[10_000]].concat(), 30, 70));
}
