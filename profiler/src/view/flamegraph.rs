//! Flame graphs: as folded stacks, or as an SVG picture that inferno draws.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use hashbrown::HashMap;
use inferno::flamegraph::color::{MultiPalette, Palette};

use crate::analysis::{CallTree, Grouping, Label, Profile};
use crate::perfdata::events::Event;
use crate::perfdata::sys::{PERF_COUNT_SW_TASK_CLOCK, PERF_TYPE_SOFTWARE};
use crate::replay::Replay;
use crate::symbols::{Frame, Naming};

/// A frame narrower than this part of the picture is not drawn, and counts for its caller.
const MIN_PERCENT: f64 = 0.01;

pub struct FlameGraph {
    tree: CallTree,
    event: Event,
    /// By label: its name, and inferno's mark for its colour.
    names: Vec<(String, &'static str)>,
}

impl FlameGraph {
    /// Of the event called `wanted`, or else of the first that has samples.
    pub fn new(replay: &mut Replay, wanted: Option<&str>) -> Result<Self> {
        let mut profile =
            Profile::new(replay.metadata.events.len(), Grouping { comm: true, ..Grouping::default() });
        let stacks = replay.for_each_sample(|hit| profile.add(hit));
        let (events, names, machine) = (&replay.metadata.events, &replay.symbolizer.names, &replay.machine);
        let sampled: Vec<usize> =
            (0..events.len()).filter(|&event| profile.totals[event].samples > 0).collect();
        ensure!(
            !sampled.is_empty(),
            "there are no samples to draw: none was recorded, or none passes the filters"
        );
        let listed =
            || sampled.iter().map(|&event| events[event].name.as_str()).collect::<Vec<_>>().join(", ");
        let is_wanted = |name: &str| {
            wanted.is_none_or(|wanted| name == wanted || name.split([':', '/']).next() == Some(wanted))
        };
        let event = sampled.iter().copied().find(|&event| is_wanted(&events[event].name));
        let event = event
            .with_context(|| format!("the recording has no samples of that event: it has {}", listed()))?;
        if wanted.is_none() && sampled.len() > 1 {
            log::warn!("drawing the first of {}: choose another with -e", listed());
        }

        let name_of = |frame: Frame| {
            let function = names.function(frame.function);
            let file = function.image.map_or("unknown", |image| machine.images[image].short_name());
            let name = match function.naming {
                Naming::Address(_) if file.starts_with('[') => file.to_owned(),
                Naming::Address(_) => format!("[{file}]"),
                _ => function.name.to_string(),
            };
            (
                name,
                if function.in_kernel {
                    "_[k]"
                } else if function.naming == Naming::Inlined {
                    "_[i]"
                } else {
                    ""
                },
            )
        };
        // Frames that look the same are one.
        let (mut by_name, mut by_function) = (HashMap::new(), HashMap::new());
        let relabel = |frame: Frame| {
            *by_function
                .entry(frame.function)
                .or_insert_with(|| *by_name.entry(name_of(frame)).or_insert(frame))
        };
        let tree = CallTree::new(profile.stacks_of(event), &stacks, names, true, relabel);
        let names = tree.labels().map(|label| match label {
            Label::Frame(frame) => name_of(frame),
            Label::Cut => ("[cut]".to_owned(), ""),
            Label::Group(group) => (
                group
                    .comm
                    .map(|comm| machine.comm_name(comm))
                    .filter(|name| !name.trim().is_empty())
                    .unwrap_or("[no name]")
                    .to_owned(),
                "",
            ),
        });
        Ok(Self { names: names.collect(), tree, event: events[event].clone() })
    }

    /// A line for each stack: its frames from the thread down, and its weight. A `;` in a name becomes `:`.
    pub fn write_folded(&self, out: &mut dyn Write) -> io::Result<()> {
        let names: Vec<_> = self.names.iter().map(|(name, _)| name.replace(';', ":")).collect();
        self.fold(&names, 0.0, out)
    }

    pub fn write_svg(&self, title: &str, out: &mut dyn Write) -> io::Result<()> {
        // The Greek question mark looks like the `;` that separates frames. To inferno, a line that
        // starts with "# " is a comment, and a number after a space a second weight.
        let safe = |name: &str| {
            name.replace(';', "\u{37e}").replace("# ", "#\u{a0}")
                + if name.ends_with(char::is_numeric) && name.contains(' ') { "\u{200b}" } else { "" }
        };
        let names: Vec<_> = self.names.iter().map(|(name, mark)| safe(name) + mark).collect();
        let mut folded = Vec::new();
        self.fold(&names, MIN_PERCENT, &mut folded)?;

        let is_clock = self.event.attr.kind == PERF_TYPE_SOFTWARE
            && self.event.attr.config <= PERF_COUNT_SW_TASK_CLOCK.into();
        let mut options = inferno::flamegraph::Options::default();
        options.title = title.to_owned();
        options.subtitle = Some(format!(
            "{} of {}",
            crate::text::count(self.tree.total(CallTree::ROOT).samples, "sample"),
            self.event.name
        ));
        options.count_name = if is_clock { "ns" } else { "events" }.to_owned();
        options.colors = Palette::Multi(MultiPalette::Java);
        options.deterministic = true;
        options.min_width = 0.0;
        inferno::flamegraph::from_reader(&mut options, &folded[..], out)
    }

    fn fold(&self, names: &[String], min_percent: f64, out: &mut dyn Write) -> io::Result<()> {
        let (tree, mut line, mut ends) = (&self.tree, Vec::new(), Vec::new());
        let is_shown = |node| tree.total(node).percent_of(tree.total(CallTree::ROOT)) >= min_percent;
        let mut result = Ok(());
        for top in tree.children(CallTree::ROOT) {
            tree.walk(top, |node, depth| {
                if result.is_err() || (depth > 0 && !is_shown(node)) {
                    return false;
                }
                ends.truncate(depth);
                line.truncate(ends.last().copied().unwrap_or(0));
                line.extend((depth > 0).then_some(b';'));
                line.extend_from_slice(names[tree.label_index(node)].as_bytes());
                ends.push(line.len());
                let own = tree
                    .children(node)
                    .filter(|&child| is_shown(child))
                    .fold(tree.total(node), |rest, child| rest - tree.total(child));
                if own.samples > 0 {
                    result = out.write_all(&line).and_then(|()| writeln!(out, " {}", own.period));
                }
                true
            });
        }
        result
    }
}
