//! `annotate --stdio`: listings in perf's layout, or in that of the browser.

use std::io::{self, Write};

use super::{Counts, Entry, Listing, Options};

/// Lines with a smaller percentage are left out of the summary, and not named beside their instructions.
const NOTABLE: f64 = 0.5;

pub struct Printer<'a> {
    pub options: &'a Options,
    /// With arrows, and with shares beside the source too.
    pub like_browser: bool,
    pub sums_lines: bool,
}

impl Printer<'_> {
    pub fn write(
        &self,
        listing: &Listing,
        counts: &Counts,
        event: &str,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        if self.sums_lines {
            write_summary(listing, counts, out)?;
        }
        let (unit, width) = (self.options.unit, self.options.unit.width());
        let heading = format!(
            "Source code & Disassembly of {} for {event} ({} samples, percent: {})",
            listing.file,
            counts.total.samples,
            counts.describe()
        );
        writeln!(out, "{:>width$} |\t{heading}\n{}", unit.title(), "-".repeat(heading.len() + width + 8))?;
        writeln!(
            out,
            "{:width$} :\n{:width$} :      {:016x} <{}>:",
            "",
            "",
            listing.address(),
            listing.name
        )?;
        for (entry, weight) in listing.entries(self.options.view, counts) {
            let is_counted =
                if self.like_browser { weight.samples > 0 } else { matches!(entry, Entry::Instruction(_)) };
            let number = if is_counted { unit.show(weight, counts.total) } else { String::new() };
            let text = match entry {
                _ if self.like_browser => listing.text(entry, false),
                Entry::Scope(scope) => format!("     {}:", listing.scopes[scope]),
                Entry::Source(line) => {
                    let line = &listing.lines[line];
                    format!("{:<4} {}", line.number, line.text.as_ref().unwrap_or(&line.place).trim_start())
                }
                Entry::Instruction(index) => {
                    let is_notable = self.sums_lines && weight.percent_of(counts.total) >= NOTABLE;
                    let place = listing
                        .line_of(index)
                        .filter(|_| is_notable)
                        .map(|line| format!(" // {}", listing.lines[line].place));
                    let instruction = &listing.instructions[index];
                    format!("{:6x}:   {}{}", instruction.address, instruction.text, place.unwrap_or_default())
                }
            };
            writeln!(out, "{number:>width$} : {}", text.trim_end())?;
        }
        Ok(())
    }
}

fn write_summary(listing: &Listing, counts: &Counts, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "\nSorted summary for file {}\n{}\n", listing.file, "-".repeat(46))?;
    let mut lines: Vec<_> = listing.lines.iter().zip(&counts.by_line).collect();
    lines.sort_by_key(|&(_, &weight)| std::cmp::Reverse(weight));
    let shares = lines.into_iter().map(|(line, weight)| (line, weight.percent_of(counts.total)));
    shares
        .take_while(|&(_, share)| share >= NOTABLE)
        .try_for_each(|(line, share)| writeln!(out, "{share:8.2} {}", line.place))
}
