//! Folded stacks: a line for each, with its frames from the thread down, and its weight.

use std::io::{self, Write};

use crate::analysis::named::{NamedFrame, NamedProfile, Series};
use crate::analysis::paths::PathId;

/// A `;` in a name becomes `:`.
pub fn write(profile: &NamedProfile, series: &Series, out: &mut dyn Write) -> io::Result<()> {
    write_with(profile, series, |frame| frame.name.replace(';', ":"), 0.0, out)
}

/// A frame with less than `min_percent` counts for its caller. Threads are never left out.
pub fn write_with(
    profile: &NamedProfile,
    series: &Series,
    name_of: impl Fn(&NamedFrame) -> String,
    min_percent: f64,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (paths, names) = (&profile.paths, profile.frames.iter().map(name_of).collect::<Vec<_>>());
    let mut own = series.own_weights(paths);
    let totals = paths.totals(own.clone());
    for path in paths.ids().rev().filter(|&path| paths.caller(path) != PathId::EMPTY) {
        if totals[path.index()].percent_of(totals[PathId::EMPTY.index()]) < min_percent {
            let weight = std::mem::take(&mut own[path.index()]);
            own[paths.caller(path).index()] += weight;
        }
    }
    let (mut line, mut ends) = (Vec::new(), vec![0]);
    for (path, length) in paths.depth_first().into_iter().skip(1) {
        ends.truncate(length as usize);
        line.truncate(ends[length as usize - 1]);
        line.extend((length > 1).then_some(b';'));
        line.extend_from_slice(names[paths.frame(path) as usize].as_bytes());
        ends.push(line.len());
        if own[path.index()].samples > 0 {
            out.write_all(&line)?;
            writeln!(out, " {}", own[path.index()].period)?;
        }
    }
    Ok(())
}
