//! `prof annotate`

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;

use super::global::{Global, print};
use super::reading::{Choosing, Opened, Reading};
use super::values::parse_percent;
use crate::analysis::{Selection, Weight};
use crate::annotate::text::Printer;
use crate::annotate::{Listing, Options, Syntax, Unit, View};
use crate::browser;
use crate::browser::screen::Screen;
use crate::browser::{CodeScreen, Data, TableScreen, Terminal};
use crate::symbols::{Detail, FunctionId};
use crate::text::{count, nearest_few, printable};
use crate::view::report::Report;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  prof annotate parse_line\n  prof annotate --stdio -l --percent-limit 5 -- ./app"
)]
pub struct Annotate {
    /// The function [default: all that have samples, hottest first]
    #[arg(value_name = "FUNCTION")]
    function: Option<String>,
    /// The same
    #[arg(short, long, value_name = "FUNCTION", conflicts_with = "function")]
    symbol: Option<String>,
    /// Print text in perf's layout, as is the default without a terminal
    #[arg(long, group = "interface")]
    stdio: bool,
    /// Print text in the browser's layout: with arrows, and the shares of source lines
    #[arg(long, group = "interface")]
    stdio2: bool,
    /// Open the browser, as is the default on a terminal
    #[arg(long, group = "interface", conflicts_with = "print_line")]
    tui: bool,
    /// Print the hottest source lines first, and name them beside their instructions
    #[arg(short = 'l', long)]
    print_line: bool,
    /// Show the whole paths of source files
    #[arg(short = 'P', long)]
    full_paths: bool,
    /// Show numbers of samples instead of percentages
    #[arg(short = 'n', long)]
    show_nr_samples: bool,
    /// Show sums of periods instead of percentages
    #[arg(long, conflicts_with = "show_nr_samples")]
    show_total_period: bool,
    /// Charge each call with the samples of its callees, as is the default for a function with no others
    #[arg(long)]
    children: bool,
    /// Leave out functions with a smaller share
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    percent_limit: Option<f64>,
    /// Show source lines, as is the default
    #[arg(long, overrides_with = "no_source")]
    source: bool,
    /// Show only instructions
    #[arg(long)]
    no_source: bool,
    /// Go on past a function whose code cannot be found, as prof always does
    #[arg(long)]
    skip_missing: bool,
    #[command(flatten)]
    disassembling: Disassembling,
    #[command(flatten)]
    choosing: Choosing,
    #[command(flatten)]
    reading: Reading,
}

/// For each command that can show a function's code.
#[derive(Args)]
pub struct Disassembling {
    /// The syntax of instructions
    #[arg(short = 'M', long, value_name = "STYLE", default_value = "att")]
    disassembler_style: Syntax,
    /// Look for source files under this folder first
    #[arg(long, visible_alias = "prefix", value_name = "DIR")]
    source_dir: Option<PathBuf>,
}

impl Disassembling {
    pub fn apply(self, mut data: Data) -> Data {
        (data.annotation.syntax, data.annotation.source_folder) = (self.disassembler_style, self.source_dir);
        data
    }
}

impl Annotate {
    pub fn run(self, global: &Global) -> Result<u8> {
        let browses =
            self.tui || (!self.stdio && !self.stdio2 && !self.print_line && browser::is_interactive());
        let mut selection = self.choosing.selection();
        selection
            .functions
            .extend(self.function.or(self.symbol).map(|name| printable(name.as_bytes()).into_owned()));
        let is_named = !selection.functions.is_empty();
        let report = Report {
            selection: selection.clone(),
            children: Some(self.children || is_named),
            inlined: self.reading.shows_inlined(),
            percent_limit: self.percent_limit,
            ..browser::plain_report()
        };
        self.reading.refuse_server("addresses of instructions")?;
        let records = self.reading.records(false);
        let needs_stacks = browses || is_named || self.children;
        let Opened { replay, status } =
            self.reading.open(global, records, Detail::default(), needs_stacks)?;
        let mut data = self.disassembling.apply(Data::read(replay, report));
        data.annotation = Options {
            view: if self.no_source { View::Instructions } else { View::Mixed },
            unit: match (self.show_nr_samples, self.show_total_period) {
                (true, _) => Unit::Samples,
                (_, true) => Unit::Period,
                _ => Unit::Percent,
            },
            full_paths: self.full_paths,
            ..data.annotation
        };
        let choice = Choice { selection, with_callees: self.children.then_some(true) };
        let result = match choice.find_event(&mut data) {
            Ok(()) if browses => choice.browse(&mut data),
            Ok(()) => {
                let printer = Printer {
                    options: &data.annotation.clone(),
                    like_browser: self.stdio2,
                    sums_lines: self.print_line,
                };
                print(|out| choice.write(&mut data, &printer, out)).map(|()| 0)
            }
            Err(error) => Err(error),
        };
        data.finish();
        result.map(|own| own.max(status))
    }
}

/// Which functions to annotate.
struct Choice {
    selection: Selection,
    with_callees: Option<bool>,
}

impl Choice {
    /// Of the current event, hottest first. One that was asked for need have no samples of its own.
    fn functions(&self, data: &Data) -> Vec<FunctionId> {
        let is_named = !self.selection.functions.is_empty();
        let chosen = data
            .event()
            .spots
            .functions()
            .filter(|&id| self.selection.has_function(data.names().function(id), &data.replay.machine));
        let weighed = chosen.map(|id| {
            let (mut own, mut all) = (Weight::default(), Weight::default());
            for spot in data.spots_of(id) {
                own += spot.own;
                all += spot.own;
                all += spot.called;
            }
            (
                std::cmp::Reverse(if self.with_callees.unwrap_or(is_named && own.samples == 0) {
                    all
                } else {
                    own
                }),
                id,
            )
        });
        let limit = data.report.percent_limit.unwrap_or(0.0);
        let mut functions: Vec<_> = weighed
            .filter(|(weight, _)| weight.0.samples > 0 && weight.0.percent_of(data.event().total()) >= limit)
            .collect();
        functions.sort();
        functions.into_iter().map(|(_, id)| id).collect()
    }

    /// Switches to the first event that has any.
    fn find_event(&self, data: &mut Data) -> Result<()> {
        for _ in 0..data.event_count() {
            if !self.functions(data).is_empty() {
                return Ok(());
            }
            data.switch_event(1);
        }
        let [name, ..] = &self.selection.functions[..] else {
            bail!("there are no samples to annotate: none was recorded, or none passes the filters")
        };
        let names = data.event().spots.functions().map(|id| &*data.names().function(id).name);
        match &nearest_few(name, names)[..] {
            similar if similar.is_empty() || similar.contains(&name.as_str()) => {
                bail!(
                    "no sample that passes the filters fell in {name}: if it is inlined, annotate its caller"
                )
            }
            similar => bail!("no sample fell in {name}: did you mean {}?", similar.join(", ")),
        }
    }

    /// Starts in the hottest function, with the table behind it.
    fn browse(&self, data: &mut Data) -> Result<u8> {
        let functions = self.functions(data);
        let code = CodeScreen::new(data, functions[0], self.with_callees);
        let mut screens: Vec<Box<dyn Screen>> = Vec::new();
        if functions.len() > 1 || data.event_count() > 1 {
            screens.push(Box::new(TableScreen::new(data)));
        }
        match code {
            Ok(code) => screens.push(Box::new(code)),
            Err(error) if functions.len() == 1 => return Err(error),
            Err(error) => log::warn!("{error:#}"),
        }
        browser::browse(Terminal::open()?, data, screens, None)
    }

    fn write(&self, data: &mut Data, printer: &Printer, out: &mut dyn Write) -> Result<()> {
        let (mut written, mut failures) = (0, Vec::new());
        for _ in 0..data.event_count() {
            for function in self.functions(data) {
                match Listing::new(&data.replay, function, &data.annotation) {
                    Ok(listing) => {
                        let counts = listing.count(
                            &data.spots_of(function),
                            data.replay.stacks.sites(),
                            self.with_callees,
                        );
                        printer.write(&listing, &counts, &data.event().name, out)?;
                        written += 1;
                    }
                    Err(error) => failures.push(error),
                }
            }
            data.switch_event(1);
        }
        out.flush()?;
        if let Some(first) = failures.first() {
            ensure!(written > 0, "{first:#}");
            log::warn!("left out {}. The hottest: {first:#}", count(failures.len() as u64, "function"));
        }
        Ok(())
    }
}
