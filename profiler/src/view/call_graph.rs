//! The call graphs of `report`, in perf's layouts.

use std::io::{self, Write};
use std::str::FromStr;

use anyhow::{Result, bail};

use super::source_line;
use crate::analysis::{Branch, Order, Weight};
use crate::symbols::{Frame, Names, Naming};

const MARGIN: &str = "            ";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    None,
    /// A tree, with shares of all samples.
    Graph,
    /// A tree, with shares of the parent.
    Fractal,
    Flat,
    Folded,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    Percent,
    Period,
    Count,
}

/// The value of `-g`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Style {
    pub layout: Layout,
    pub threshold: Option<f64>,
    /// The most branches to show at one place.
    pub limit: usize,
    pub order: Option<Order>,
    pub by_line: bool,
    pub value: Value,
}

impl Default for Style {
    fn default() -> Self {
        Self {
            layout: Layout::Graph,
            threshold: None,
            limit: usize::MAX,
            order: None,
            by_line: false,
            value: Value::Percent,
        }
    }
}

impl FromStr for Style {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut style = Self::default();
        for word in text.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            match (word, word.parse::<f64>()) {
                ("none", _) => style.layout = Layout::None,
                ("graph", _) => style.layout = Layout::Graph,
                ("fractal", _) => style.layout = Layout::Fractal,
                ("flat", _) => style.layout = Layout::Flat,
                ("folded", _) => style.layout = Layout::Folded,
                ("caller", _) => style.order = Some(Order::Caller),
                ("callee", _) => style.order = Some(Order::Callee),
                ("function" | "srcline", _) => style.by_line = word == "srcline",
                ("percent", _) => style.value = Value::Percent,
                ("period", _) => style.value = Value::Period,
                ("count", _) => style.value = Value::Count,
                (_, Ok(threshold @ 0.0..=100.0)) if style.threshold.is_none() => {
                    style.threshold = Some(threshold)
                }
                (_, Ok(limit @ 1.0..)) if style.threshold.is_some() => style.limit = limit as usize,
                _ => bail!(
                    "'{word}' is none of graph, fractal, flat, folded, none; a percentage and a limit; \
                     caller, callee; function, srcline; percent, period, count"
                ),
            }
        }
        Ok(style)
    }
}

pub struct Printer<'a> {
    pub style: Style,
    pub threshold: f64,
    pub names: &'a Names,
    pub whole: Weight,
    pub separator: Option<&'a str>,
    /// Whether the row starts with its function, which the graph then need not repeat.
    pub skips_first_frame: bool,
}

impl Printer<'_> {
    /// Writes the graph under a row of this weight.
    pub fn write(&self, branches: &[Branch], row: Weight, out: &mut dyn Write) -> io::Result<()> {
        let base = if self.style.layout == Layout::Fractal { row } else { self.whole };
        match (self.style.layout, branches) {
            (Layout::None, _) | (_, []) => return Ok(()),
            (Layout::Flat | Layout::Folded, _) => return self.write_stacks(branches, out),
            (_, [only]) if only.weight == row => {
                let mut frames = only.frames.iter().skip(self.skips_first_frame.into());
                let mut margin = MARGIN.to_owned();
                if let Some(first) = frames.next() {
                    writeln!(out, "{MARGIN}|\n{MARGIN}---{}", self.name(first))?;
                    margin += "   ";
                } else if only.children.is_empty() {
                    return Ok(());
                }
                frames.try_for_each(|frame| writeln!(out, "{margin}{}", self.name(frame)))?;
                self.write_level(&only.children, self.base_below(only, base), &mut margin, out)?;
            }
            _ => self.write_level(branches, base, &mut MARGIN.to_owned(), out)?,
        }
        writeln!(out)
    }

    fn base_below(&self, branch: &Branch, base: Weight) -> Weight {
        if self.style.layout == Layout::Fractal { branch.weight - branch.own } else { base }
    }

    fn write_level(
        &self,
        branches: &[Branch],
        base: Weight,
        margin: &mut String,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let (branches, width) = (&branches[..branches.len().min(self.style.limit)], margin.len());
        for (index, branch) in branches.iter().enumerate() {
            let bar = if index + 1 < branches.len() { '|' } else { ' ' };
            writeln!(
                out,
                "{margin}|          \n{margin}{bar}--{}--{}",
                self.value(branch.weight, base),
                self.name(&branch.frames[0])
            )?;
            margin.push(bar);
            margin.push_str("          ");
            branch.frames[1..].iter().try_for_each(|frame| writeln!(out, "{margin}{}", self.name(frame)))?;
            self.write_level(&branch.children, self.base_below(branch, base), margin, out)?;
            margin.truncate(width);
        }
        Ok(())
    }

    fn write_stacks(&self, branches: &[Branch], out: &mut dyn Write) -> io::Result<()> {
        let mut stacks = Vec::new();
        let mut waiting: Vec<_> = branches.iter().map(|branch| (branch, Vec::new())).collect();
        while let Some((branch, mut names)) = waiting.pop() {
            names.extend(branch.frames.iter().map(|frame| self.name(frame)));
            waiting.extend(branch.children.iter().map(|child| (child, names.clone())));
            if branch.own.samples > 0 && branch.own.percent_of(self.whole) >= self.threshold {
                stacks.push((std::cmp::Reverse(branch.own), names));
            }
        }
        stacks.sort();
        for (weight, names) in stacks.iter().take(self.style.limit) {
            let value = self.value(weight.0, self.whole);
            if self.style.layout == Layout::Folded {
                writeln!(out, "{value} {}", names.join(self.separator.unwrap_or(";")))?;
            } else {
                writeln!(out, "           {value}\n                {}\n", names.join("\n                "))?;
            }
        }
        Ok(())
    }

    fn value(&self, weight: Weight, base: Weight) -> String {
        match self.style.value {
            Value::Percent => format!("{:.2}%", weight.percent_of(base)),
            Value::Period => weight.period.to_string(),
            Value::Count => weight.samples.to_string(),
        }
    }

    fn name(&self, frame: &Frame) -> String {
        let function = self.names.function(frame.function);
        let line = frame
            .line
            .filter(|_| self.style.by_line)
            .map(|line| format!(" {}", source_line(self.names, line, false)));
        match function.naming {
            Naming::Address(_) => format!("{:#x}", function.start),
            naming => format!(
                "{}{}{}",
                function.name,
                line.unwrap_or_default(),
                if naming == Naming::Inlined { " (inlined)" } else { "" }
            ),
        }
    }
}
