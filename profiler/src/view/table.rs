//! A table of text: aligned for people, or separated for scripts.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use crate::analysis::durations::Histogram;

pub struct Column {
    pub title: &'static str,
    /// At least this, and as wide as its widest cell.
    pub width: usize,
    pub is_number: bool,
}

impl Column {
    pub const fn right(title: &'static str, width: usize) -> Self {
        Self { title, width, is_number: true }
    }

    pub const fn left(title: &'static str) -> Self {
        Self { title, width: 0, is_number: false }
    }
}

/// The titles, and then each row, as lines.
pub fn aligned(columns: &[Column], rows: &[Vec<String>]) -> Vec<String> {
    let titles: Vec<String> = columns.iter().map(|column| column.title.to_owned()).collect();
    let all = || std::iter::once(&titles).chain(rows);
    let widths: Vec<_> = (0..columns.len())
        .map(|index| all().map(|row| row[index].width()).max().unwrap_or(0).max(columns[index].width))
        .collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(columns).zip(&widths).map(|((cell, column), width)| {
            let padding = " ".repeat(width - cell.width());
            if column.is_number { format!("{padding}{cell} ") } else { format!("  {cell}{padding}") }
        });
        cells.collect::<String>().trim_end().to_owned()
    };
    all().map(line).collect()
}

/// Quotes a cell that holds the separator, and keeps a spreadsheet from taking one for a formula.
pub fn write_separated(cells: &[impl AsRef<str>], separator: &str, out: &mut dyn Write) -> io::Result<()> {
    let quote = |cell: &str| {
        let guard =
            if cell.starts_with(['=', '+', '-', '@']) && cell.len() > 1 && cell.parse::<i64>().is_err() {
                "'"
            } else {
                ""
            };
        if cell.contains(separator.trim_end_matches(' ')) && !separator.trim().is_empty()
            || cell.contains(separator)
            || cell.contains('"')
        {
            format!("\"{guard}{}\"", cell.replace('"', "\"\""))
        } else {
            format!("{guard}{cell}")
        }
    };
    writeln!(out, "{}", cells.iter().map(|cell| quote(cell.as_ref())).collect::<Vec<_>>().join(separator))
}

/// Nanoseconds as perf writes them: `13.64 us`.
pub fn duration(nanoseconds: u64) -> String {
    let units = [(3600e9, "h "), (60e9, "m "), (1e9, "s "), (1e6, "ms"), (1e3, "us")];
    let unit = units.into_iter().find(|&(size, _)| nanoseconds as f64 >= size);
    unit.map_or(format!("{nanoseconds} ns"), |(size, name)| {
        format!("{:.2} {name}", nanoseconds as f64 / size)
    })
}

pub fn write_histogram(histogram: &Histogram, out: &mut dyn Write) -> io::Result<()> {
    const BAR_WIDTH: u64 = 40;
    let octaves = histogram.octaves();
    let (most, first, last) =
        (octaves.values().max().copied().unwrap_or(1), octaves.keys().next(), octaves.keys().next_back());
    writeln!(out)?;
    for octave in first.zip(last).into_iter().flat_map(|(&first, &last)| first..=last) {
        let count = octaves.get(&octave).copied().unwrap_or(0);
        let bar = "#".repeat(count.saturating_mul(BAR_WIDTH).div_ceil(most) as usize);
        writeln!(
            out,
            "{}",
            format!("          from {:>9} {count:>9} {bar}", duration(1 << octave)).trim_end()
        )?;
    }
    writeln!(out)
}

#[test]
fn separated_cells_stay_text() {
    let mut out = Vec::new();
    write_separated(&["map<a, b>", "say \"x\"", "=1+1", "-"], ",", &mut out).unwrap();
    assert_eq!(str::from_utf8(&out).unwrap(), "\"map<a, b>\",\"say \"\"x\"\"\",'=1+1,-\n");
}
