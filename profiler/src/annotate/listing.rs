//! Joins a function's instructions, their source lines and its samples.

use std::path::PathBuf;

use anyhow::{Context, Result};
use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use super::disassembly::{Flow, Instruction, Syntax, disassemble};
use super::source::Sources;
use crate::analysis::{Spot, Weight};
use crate::replay::Replay;
use crate::symbols::{FunctionId, Level, Site};
use crate::text::{base_name, printable};

#[derive(Clone, Default)]
pub struct Options {
    pub syntax: Syntax,
    pub view: View,
    pub unit: Unit,
    /// Where the source is, if not where it was built.
    pub source_folder: Option<PathBuf>,
    pub full_paths: bool,
    pub hides_inlined: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum View {
    #[default]
    Mixed,
    Instructions,
    Source,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Unit {
    /// Of the function's period.
    #[default]
    Percent,
    Period,
    Samples,
}

impl Unit {
    pub fn title(self) -> &'static str {
        ["Percent", "Period", "Samples"][self as usize]
    }

    pub fn width(self) -> usize {
        if self == Self::Period { 12 } else { 8 }
    }

    pub fn show(self, weight: Weight, whole: Weight) -> String {
        match self {
            Self::Percent => format!("{:.2}", weight.percent_of(whole)),
            Self::Period => weight.period.to_string(),
            Self::Samples => weight.samples.to_string(),
        }
    }
}

pub struct SourceLine {
    /// `app.c:12`
    pub place: String,
    pub number: u32,
    /// `None` without the file.
    pub text: Option<String>,
    /// Files are numbered as they first appear.
    file: usize,
}

/// One line of a listing. The numbers are indexes into the lists of [`Listing`].
#[derive(Clone, Copy, PartialEq)]
pub enum Entry {
    /// The code that follows is from this function.
    Scope(usize),
    Source(usize),
    Instruction(usize),
}

/// All its text is safe to print.
pub struct Listing {
    pub function: FunctionId,
    pub name: String,
    pub file: String,
    pub instructions: Vec<Instruction>,
    pub lines: Vec<SourceLine>,
    /// The function itself, and those inlined into it as `inner in outer (inlined)`.
    pub scopes: Vec<String>,
    /// By instruction: its scope and line.
    origins: Vec<(usize, Option<usize>)>,
    /// The function's offset in its image.
    start: u64,
    size: u64,
}

/// The samples of a listing.
pub struct Counts {
    pub with_callees: bool,
    pub by_instruction: Vec<Weight>,
    pub by_line: Vec<Weight>,
    pub total: Weight,
}

impl Listing {
    pub fn new(replay: &Replay, id: FunctionId, options: &Options) -> Result<Self> {
        let (function, images) = (replay.symbolizer.names.function(id), &replay.machine.images);
        let code = replay
            .symbolizer
            .code(images, function)
            .with_context(|| format!("cannot annotate {:.100}", function.name))?;
        let instructions = disassemble(&code, options.syntax);
        let mut sources = Sources::new(options.source_folder.as_deref());
        let mut scopes = IndexSet::<String, RandomState>::from_iter([function.name.to_string()]);
        let mut files = IndexSet::<Vec<u8>, RandomState>::default();
        let mut lines = IndexMap::<(usize, u32), SourceLine, RandomState>::default();
        let origin = |instruction: &Instruction| {
            let mut levels = code.levels(instruction.address);
            if options.hides_inlined {
                levels.drain(..levels.len().saturating_sub(1));
            }
            let inlined: Vec<_> = levels[..levels.len().saturating_sub(1)]
                .iter()
                .filter_map(|level| level.function.as_deref())
                .collect();
            let scope = if inlined.is_empty() {
                0
            } else {
                scopes.insert_full(inlined.join(" in ") + " (inlined)").0
            };
            let line = levels
                .into_iter()
                .next()
                .and_then(|Level { line, .. }| line)
                .filter(|&(_, number)| number > 0);
            let line = line.map(|(path, number)| {
                let file = files.insert_full(path).0;
                let entry = lines.entry((file, number));
                let index = entry.index();
                entry.or_insert_with(|| {
                    let path = printable(&files[file]);
                    let place =
                        format!("{}:{number}", if options.full_paths { &path } else { base_name(&path) });
                    SourceLine { place, number, text: sources.line(&files[file], number), file }
                });
                index
            });
            (scope, line)
        };
        Ok(Self {
            function: id,
            name: function.name.to_string(),
            file: function.image.map_or("", |image| images[image].short_name()).to_owned(),
            origins: instructions.iter().map(origin).collect(),
            instructions,
            lines: lines.into_values().collect(),
            scopes: scopes.into_iter().collect(),
            start: function.start,
            size: code.bytes.len() as u64,
        })
    }

    pub fn address(&self) -> u64 {
        self.instructions.first().map_or(0, |first| first.address)
    }

    /// The offset in the image of an address near the function.
    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.address()).wrapping_add(self.start)
    }

    /// The instruction that holds this address of the function.
    pub fn instruction_at(&self, address: u64) -> usize {
        self.instructions.partition_point(|instruction| instruction.address <= address).saturating_sub(1)
    }

    pub fn line_of(&self, instruction: usize) -> Option<usize> {
        self.origins[instruction].1
    }

    /// `with_callees` charges a call with the samples under it. A function that only waits has no others.
    pub fn count(&self, spots: &[Spot], sites: &[Site], with_callees: Option<bool>) -> Counts {
        let mut counts = Counts {
            with_callees: with_callees.unwrap_or_else(|| spots.iter().all(|spot| spot.own.samples == 0)),
            by_instruction: vec![Weight::default(); self.instructions.len()],
            by_line: vec![Weight::default(); self.lines.len()],
            total: Weight::default(),
        };
        for spot in spots {
            let (site, mut weight) = (sites[spot.site.0 as usize], spot.own);
            if counts.with_callees {
                weight += spot.called;
            }
            counts.total += weight;
            // An interrupt can return to the first instruction, which follows no call.
            let distance = site.offset.wrapping_sub(self.start).saturating_sub(site.after_call.into());
            if distance < self.size {
                let index = self.instruction_at(self.address().wrapping_add(distance));
                counts.by_instruction[index] += weight;
                self.line_of(index).into_iter().for_each(|line| counts.by_line[line] += weight);
            }
        }
        counts
    }

    /// The lines of a view. Above instructions, a source line weighs as much as those that follow it.
    pub fn entries(&self, view: View, counts: &Counts) -> Vec<(Entry, Weight)> {
        if view == View::Source {
            let mut order = Vec::from_iter(0..self.lines.len());
            order.sort_by_key(|&line| (self.lines[line].file, self.lines[line].number));
            return order.into_iter().map(|line| (Entry::Source(line), counts.by_line[line])).collect();
        }
        let (mut entries, mut previous, mut source) = (Vec::new(), (0, None), None);
        for (index, (&(scope, line), &weight)) in self.origins.iter().zip(&counts.by_instruction).enumerate()
        {
            if view == View::Mixed && (scope, line) != previous {
                entries.extend((scope != previous.0).then_some((Entry::Scope(scope), Weight::default())));
                source = line.map(|_| entries.len());
                entries.extend(line.map(|line| (Entry::Source(line), Weight::default())));
                previous = (scope, line);
            }
            source.into_iter().for_each(|source| entries[source].1 += weight);
            entries.push((Entry::Instruction(index), weight));
        }
        entries
    }

    /// An entry as the browser shows it. Instructions go by their distance, unless `with_addresses`.
    pub fn text(&self, entry: Entry, with_addresses: bool) -> String {
        match entry {
            Entry::Scope(scope) => format!("{}:", self.scopes[scope]),
            Entry::Source(line) => {
                let SourceLine { place, text, .. } = &self.lines[line];
                text.as_ref().map_or(place.clone(), |text| format!("{place}  {}", text.trim_start()))
            }
            Entry::Instruction(index) => {
                let instruction = &self.instructions[index];
                let base = if with_addresses { 0 } else { self.address() };
                let text = match instruction.flow {
                    // The name would only repeat that of this function.
                    Flow::Jump(target) => {
                        let words =
                            instruction.text.split(' ').take_while(|word| *word != format!("{target:x}"));
                        format!("{} {:x}", words.collect::<Vec<_>>().join(" "), target.wrapping_sub(base))
                    }
                    _ => instruction.text.clone(),
                };
                format!("{:6x}: {} {text}", instruction.address.wrapping_sub(base), instruction.arrow())
            }
        }
    }
}

impl Counts {
    /// Says what the shares are of.
    pub fn describe(&self) -> &'static str {
        if self.with_callees { "local period with callees" } else { "local period" }
    }
}
