//! `diff`: perf's table of recordings side by side.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use super::table::duration;
use crate::analysis::Column;
use crate::analysis::comparison::{ComparedRow, Comparison};
use crate::analysis::named::Series;
use crate::text::count;

const NOISE_MARK: &str = "~";
/// The widest that one long name makes its column.
const MAX_PADDING: usize = 100;

/// How a row's change from the baseline is shown.
#[derive(Clone, Copy, PartialEq)]
pub enum Compute {
    Delta,
    /// The same, ordered by size whatever the sign.
    DeltaAbs,
    Ratio,
    /// The difference of the periods, with these factors for the baseline and the other.
    Weighted(u32, u32),
}

pub struct DiffTable<'a> {
    pub files: &'a [String],
    pub columns: &'a [Column],
    pub compute: Compute,
    /// The recording by whose change rows are ordered, or 0 for the baseline's share.
    pub order: usize,
    pub baseline_only: bool,
    pub periods: bool,
    pub formula: bool,
    pub separator: Option<&'a str>,
    pub quiet: bool,
}

impl DiffTable<'_> {
    pub fn write(&self, baseline: &Series, comparison: &Comparison, out: &mut dyn Write) -> io::Result<()> {
        let rank = |row: &ComparedRow| match (self.order, self.compute) {
            (0, _) => comparison.percent(row, 0),
            (other, Compute::DeltaAbs) => comparison.delta(row, other).abs(),
            (other, _) => self.change(comparison, row, other).unwrap_or(f64::NEG_INFINITY),
        };
        let mut rows: Vec<_> =
            comparison.rows.iter().filter(|row| !self.baseline_only || row.weights[0].samples > 0).collect();
        rows.sort_by(|a, b| rank(b).total_cmp(&rank(a)).then_with(|| a.cells.cmp(&b.cells)));
        let mut lines = vec![self.titles()];
        lines.extend(rows.into_iter().map(|row| self.cells(comparison, row)));

        if !self.quiet {
            self.write_heading(baseline, comparison, out)?;
        }
        let numbers = lines[0].len() - self.columns.len();
        let texts = match self.separator {
            // As in `report`, the separator becomes a dot in names.
            Some(separator) => {
                let field = |cell: &String| cell.replace(separator, ".");
                lines
                    .iter()
                    .map(|cells| cells.iter().map(field).collect::<Vec<_>>().join(separator))
                    .collect()
            }
            None => padded(lines, numbers),
        };
        let (headings, indent) = if self.separator.is_some() { (1, "") } else { (2, "  ") };
        for (index, text) in texts.iter().enumerate().skip(if self.quiet { headings } else { 0 }) {
            writeln!(out, "{}{text}", if index < headings { "# " } else { indent })?;
        }
        if self.quiet { Ok(()) } else { writeln!(out) }
    }

    fn write_heading(
        &self,
        baseline: &Series,
        comparison: &Comparison,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        writeln!(out, "# Event '{}'\n#\n# Data files:", baseline.event)?;
        let before = comparison.wholes[0].weight;
        for (index, (file, whole)) in self.files.iter().zip(&comparison.wholes).enumerate() {
            let (period, samples) = (whole.weight.period, count(whole.weight.samples, "sample"));
            let amount = if baseline.is_time { duration(period) } else { count(period, "event") };
            let (role, growth) = match index {
                0 => (" (Baseline)", String::new()),
                _ => ("", format!(" ({:+.1}%)", whole.weight.percent_of(before) - 100.0)),
            };
            writeln!(out, "#  [{index}] {file}{role}: {samples}, {}{growth}", amount.trim_end())?;
        }
        writeln!(out, "#\n# {NOISE_MARK} marks a change of share that sampling noise could explain.\n#")
    }

    fn titles(&self) -> Vec<String> {
        let change = match self.compute {
            Compute::Delta => "Delta",
            Compute::DeltaAbs => "Delta Abs",
            Compute::Ratio => "Ratio",
            Compute::Weighted(..) => "Weighted diff",
        };
        let mut titles = Vec::new();
        for recording in 0..self.files.len() {
            let own = match recording {
                0 => vec![("Baseline", true), ("Base period", self.periods)],
                _ => {
                    vec![(change, true), ("Noise", true), ("Formula", self.formula), ("Period", self.periods)]
                }
            };
            let suffix = if self.files.len() > 2 { format!("/{recording}") } else { String::new() };
            titles.extend(
                own.iter().filter(|(_, is_shown)| *is_shown).map(|(title, _)| format!("{title}{suffix}")),
            );
        }
        titles.extend(self.columns.iter().map(|column| match column {
            Column::Comm => "Command".to_owned(),
            Column::File => "Shared Object".to_owned(),
            Column::Line => "Source:Line".to_owned(),
            _ => "Symbol".to_owned(),
        }));
        titles
    }

    /// `None` for a ratio to nothing.
    fn change(&self, comparison: &Comparison, row: &ComparedRow, recording: usize) -> Option<f64> {
        let [before, after] = [0, recording].map(|side| row.weights[side].period as f64);
        match self.compute {
            Compute::Delta | Compute::DeltaAbs => Some(comparison.delta(row, recording)),
            Compute::Ratio => (before > 0.0).then(|| after / before),
            Compute::Weighted(first, second) => Some(after * f64::from(second) - before * f64::from(first)),
        }
    }

    fn cells(&self, comparison: &Comparison, row: &ComparedRow) -> Vec<String> {
        let (before, in_baseline) = (row.weights[0].period, row.weights[0].samples > 0);
        let mut cells =
            vec![if in_baseline { format!("{:.2}%", comparison.percent(row, 0)) } else { String::new() }];
        cells.extend(self.periods.then(|| before.to_string()));
        for (recording, weight) in row.weights.iter().enumerate().skip(1) {
            let after = weight.period;
            let (whole_before, whole) = (comparison.wholes[0].weight, comparison.wholes[recording].weight);
            let is_shown = whole.samples > 0 && (in_baseline || weight.samples > 0);
            let change = match (self.compute, self.change(comparison, row, recording)) {
                (_, None) => "N/A".to_owned(),
                (Compute::Ratio, Some(ratio)) => format!("{ratio:.6}"),
                (Compute::Weighted(..), Some(difference)) => format!("{difference:.0}"),
                (_, Some(delta)) => format!("{delta:+.2}%"),
            };
            let mark = if comparison.could_be_noise(row, recording) { NOISE_MARK } else { "" };
            let formula = self.formula.then(|| match self.compute {
                Compute::Ratio => format!("{after} / {before}"),
                Compute::Weighted(first, second) => format!("({after} * {second}) - ({before} * {first})"),
                _ => {
                    format!("({after} * 100 / {}) - ({before} * 100 / {})", whole.period, whole_before.period)
                }
            });
            let own = [Some(change), Some(mark.to_owned()), formula, self.periods.then(|| after.to_string())];
            cells.extend(own.into_iter().flatten().map(|cell| if is_shown { cell } else { String::new() }));
        }
        cells.extend_from_slice(&row.cells);
        cells
    }
}

/// Aligns the lines, and puts dots under the first. The first `numbers` cells stand to the right.
fn padded(mut lines: Vec<Vec<String>>, numbers: usize) -> Vec<String> {
    let widest = |column: usize| lines.iter().map(|cells| cells[column].width()).max().unwrap_or(0);
    let widths: Vec<_> = (0..lines[0].len()).map(|column| widest(column).min(MAX_PADDING)).collect();
    lines.insert(1, widths.iter().map(|&width| ".".repeat(width)).collect());
    let pad = |(column, cell): (usize, &String)| {
        let padding = " ".repeat(widths[column].saturating_sub(cell.width()));
        if column < numbers { format!("{padding}{cell}  ") } else { format!("{cell}{padding}  ") }
    };
    lines
        .iter()
        .map(|cells| cells.iter().enumerate().map(pad).collect::<String>().trim_end().to_owned())
        .collect()
}
