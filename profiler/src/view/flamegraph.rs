//! A flame graph as an SVG picture, which inferno draws from folded stacks.

use std::io::{self, Write};

use inferno::flamegraph::color::{MultiPalette, Palette};

use crate::analysis::named::{FrameKind, NamedFrame, NamedProfile, Series};
use crate::export::folded;
use crate::text::count;

/// A frame narrower than this part of the picture is not drawn, and counts for its caller.
const MIN_PERCENT: f64 = 0.01;

pub fn write_svg(
    profile: &NamedProfile,
    series: &Series,
    title: &str,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut lines = Vec::new();
    folded::write_with(profile, series, name_for_inferno, MIN_PERCENT, &mut lines)?;

    let mut options = inferno::flamegraph::Options::default();
    options.title = title.to_owned();
    options.subtitle = Some(format!("{} of {}", count(series.total().samples, "sample"), series.event));
    options.count_name = if series.is_time { "ns" } else { "events" }.to_owned();
    options.colors = Palette::Multi(MultiPalette::Java);
    options.deterministic = true;
    options.min_width = 0.0;
    inferno::flamegraph::from_reader(&mut options, &lines[..], out)
}

/// The Greek question mark looks like the `;` that separates frames. To inferno, a line that starts with
/// "# " is a comment, and a number after a space a second weight.
fn name_for_inferno(frame: &NamedFrame) -> String {
    let name = &frame.name;
    let guard = if name.ends_with(char::is_numeric) && name.contains(' ') { "\u{200b}" } else { "" };
    let colour = match frame.kind {
        FrameKind::Kernel => "_[k]",
        FrameKind::Jit => "_[j]",
        _ if frame.is_inlined => "_[i]",
        _ => "",
    };
    name.replace(';', "\u{37e}").replace("# ", "#\u{a0}") + guard + colour
}
