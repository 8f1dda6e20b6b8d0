//! The flame graph as one HTML file: the program in `web/page`, and a profile packed for it.

mod pack;

use std::io::{self, Write};

use self::pack::Resolution;
pub use self::pack::{Choice, Page};

macro_rules! source {
    ($name:literal) => {
        include_str!(concat!("../../../../web/page/", $name))
    };
}

/// Each after those that it imports, as they become one module.
const MODULES: [&str; 9] = [
    source!("profile.js"),
    source!("format.js"),
    source!("state.js"),
    source!("weights.js"),
    source!("boxes.js"),
    source!("graph.js"),
    source!("timeline.js"),
    source!("table.js"),
    source!("main.js"),
];
/// With the program, this keeps a page under 5 MB.
const MAX_DATA_BYTES: usize = 4_900_000;
/// Tried in turn until the page fits.
const RESOLUTIONS: [Resolution; 6] = [
    Resolution { steps: 1000, min_share: 0.0 },
    Resolution { steps: 250, min_share: 1.5e-6 },
    Resolution { steps: 100, min_share: 1e-5 },
    Resolution { steps: 50, min_share: 1e-4 },
    Resolution { steps: 20, min_share: 1e-3 },
    Resolution { steps: 1, min_share: 1e-2 },
];

impl Page<'_> {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        // Two recordings have no time in common.
        let has_timeline = self.choices.iter().all(|choice| choice.compared.is_none());
        let mut packed = pack::Packed::default();
        for resolution in RESOLUTIONS {
            let steps = if has_timeline { resolution.steps } else { 1 };
            packed = pack::pack(self, Resolution { steps, ..resolution })?;
            if packed.text.len() <= MAX_DATA_BYTES {
                break;
            }
        }
        packed.note.iter().for_each(|note| log::warn!("{note}"));

        let (start, rest) = source!("page.html").split_once("/* style */").expect("the page has a style");
        let (middle, rest) = rest.split_once("/* data */").expect("the page has data");
        let (between, end) = rest.split_once("/* program */").expect("the page has a program");
        write!(out, "{start}{}{middle}{}{between}", source!("page.css"), packed.text)?;
        let lines = MODULES.iter().flat_map(|module| module.lines());
        lines.filter(|line| !line.starts_with("import ")).try_for_each(|line| writeln!(out, "{line}"))?;
        out.write_all(end.as_bytes())
    }
}
