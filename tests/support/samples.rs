//! Parses the output of `script`, and holds it to expectations. tests/cases/README.md has their grammar.

use std::collections::{BTreeSet, HashMap, HashSet};

use regex_lite::Regex;

use super::Output;

pub const FIELDS: &str = "comm,pid,tid,ip,sym,dso";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub symbol: String,
    pub file: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub thread: String,
    pub pid: String,
    pub kernel: Vec<Frame>,
    pub user: Vec<Frame>,
}

pub struct Samples {
    pub all: Vec<Sample>,
    pub warnings: String,
}

impl Samples {
    pub fn parse(output: Output) -> Self {
        let header = Regex::new(r"^(.*?)\s*(-?\d+)/-?\d+\s*$").unwrap();
        let frame = Regex::new(r"^\s+([0-9a-f]+) (.*) \(((?:[^()]|\([^()]*\))*)\)\s*$").unwrap();
        let mut frames = HashMap::new();
        let mut parse = |block: &str| {
            let mut lines = block.trim_matches('\n').lines();
            let header =
                header.captures(lines.next().unwrap()).unwrap_or_else(|| panic!("not a sample: {block}"));
            let mut sample = Sample {
                thread: header[1].trim().to_owned(),
                pid: header[2].to_owned(),
                kernel: Vec::new(),
                user: Vec::new(),
            };
            for line in lines {
                let (in_kernel, frame): &(bool, Frame) = frames.entry(line.to_owned()).or_insert_with(|| {
                    let parts = frame.captures(line).unwrap_or_else(|| panic!("not a frame: {line}"));
                    (
                        u64::from_str_radix(&parts[1], 16).unwrap() >= 1 << 63,
                        Frame { symbol: parts[2].to_owned(), file: parts[3].to_owned() },
                    )
                });
                if *in_kernel { &mut sample.kernel } else { &mut sample.user }.push(frame.clone());
            }
            sample
        };
        Self {
            all: output
                .stdout
                .split("\n\n")
                .filter(|block| !block.trim().is_empty())
                .map(&mut parse)
                .collect(),
            warnings: output.stderr,
        }
    }

    /// Those whose user stack is like this pattern.
    pub fn having(&self, stack: &str) -> Self {
        let patterns: Vec<&str> = stack.split(' ').collect();
        let all = self.all.iter().filter(|sample| is_stack(&sample.user, &patterns)).cloned().collect();
        Self { all, warnings: self.warnings.clone() }
    }

    /// By prof's own account, which knows a root from a frame that it could not get past.
    #[track_caller]
    pub fn expect_whole(&self, percent: usize) {
        let cut = Regex::new(r"(\d+) stacks? cut")
            .unwrap()
            .captures(&self.warnings)
            .map_or(0, |found| found[1].parse().unwrap());
        assert!(100 * cut <= (100 - percent) * self.all.len(), "of {}: {}", self.all.len(), self.warnings);
    }

    /// The first stack must have three times the samples of the second, within five standard deviations.
    #[track_caller]
    pub fn expect_three_to_one(&self, three: &str, one: &str) {
        let [three, one] = [three, one].map(|stack| self.having(stack).all.len() as f64);
        let all = three + one;
        assert!(
            all >= 100.0 && (one - all / 4.0).abs() < 5.0 * (all * 3.0 / 16.0).sqrt(),
            "{three} to {one}"
        );
    }

    /// How many samples have this frame in the kernel.
    pub fn with_kernel_frame(&self, pattern: &str) -> usize {
        self.all.iter().filter(|sample| sample.kernel.iter().any(|frame| is_frame(frame, pattern))).count()
    }

    #[track_caller]
    pub fn expect(&self, line: &str) -> &Self {
        let words = shlex::split(line).unwrap();
        match &words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["at", "least", limit, "distinct", "stacks"] => {
                let found = self.all.iter().map(|sample| &sample.user).collect::<HashSet<_>>().len();
                assert!(found >= limit.parse().unwrap(), "{found}, wanted {line}");
            }
            ["at", bound, limit, rest @ ..] => self.expect_count(line, *bound == "least", limit, rest),
            ["never", frame] => self.expect_count(
                line,
                false,
                "0",
                &["samples", "have", "the", "stack:", "...", frame, "..."],
            ),
            ["script", "warns"] => assert!(!self.warnings.is_empty(), "script printed no warning"),
            ["script", "is", "silent"] => assert_eq!(self.warnings, ""),
            _ => panic!("bad expectation: {line}"),
        }
        self
    }

    #[track_caller]
    fn expect_count(&self, line: &str, is_least: bool, limit: &str, mut words: &[&str]) {
        let (mut chosen, mut patterns): (Vec<&Sample>, &[&str]) = (self.all.iter().collect(), &["..."]);
        loop {
            words = match words {
                [] => break,
                ["samples", rest @ ..] | ["of", "samples", rest @ ..] => rest,
                [first @ ("of" | "with"), key, value, rest @ ..] => {
                    chosen.retain(|sample| match (*first, *key) {
                        ("of", "thread") => is_like(&sample.thread, value),
                        ("of", "pid") => sample.pid == *value,
                        ("with", "leaf") => sample.user.first().is_some_and(|leaf| is_frame(leaf, value)),
                        _ => panic!("bad expectation: {line}"),
                    });
                    rest
                }
                ["have", "the", "stack:", rest @ ..] => {
                    patterns = rest;
                    &[]
                }
                _ => panic!("bad expectation: {line}"),
            };
        }
        let mut verdicts = HashMap::new();
        let (hits, misses): (Vec<&Sample>, Vec<&Sample>) = chosen.iter().partition(|sample| {
            *verdicts.entry(&sample.user).or_insert_with(|| is_stack(&sample.user, patterns))
        });
        // A guest's CPUs take turns, and so miss any number of a timer's ticks. Shares hold there too.
        let is_guest_count = is_least && !limit.ends_with('%') && is_in_guest();
        let highest_limit = if is_guest_count { 5.0 } else { f64::MAX };
        let (limit, figure) = match limit.strip_suffix('%') {
            Some(limit) => (limit, 100.0 * hits.len() as f64 / chosen.len().max(1) as f64),
            None => (limit, hits.len() as f64),
        };
        let limit = limit.parse::<f64>().unwrap().min(highest_limit);
        let examples = if is_least { &misses } else { &hits };
        let example = examples
            .get(examples.len() / 2)
            .map(|sample| sample.user.iter().take(40).map(|frame| &frame.symbol).collect::<Vec<_>>());
        let (found, all) = (hits.len(), chosen.len());
        assert!(
            if is_least { figure >= limit } else { figure <= limit },
            "{found} of {all}, wanted {line}; such as {example:?}\n{}",
            self.warnings
        );
    }
}

pub fn is_in_guest() -> bool {
    std::env::var_os("GUEST_KERNEL").is_some()
}

fn is_like(text: &str, pattern: &str) -> bool {
    pattern.split('|').any(|choice| wildmatch::WildMatchPattern::<'*', '\0'>::new(choice).matches(text))
}

fn is_frame(frame: &Frame, pattern: &str) -> bool {
    if pattern.ends_with(')') {
        is_like(&format!("{} ({})", frame.symbol, frame.file), pattern)
    } else {
        is_like(&frame.symbol, pattern)
    }
}

fn is_stack(stack: &[Frame], patterns: &[&str]) -> bool {
    // How many frames the patterns so far can have covered.
    let mut depths = BTreeSet::from([0]);
    for &pattern in patterns {
        let repeated = pattern.strip_suffix('}').and_then(|pattern| pattern.rsplit_once('{'));
        let (frame, times) = repeated.map_or((pattern, 1), |(frame, times)| (frame, times.parse().unwrap()));
        for _ in 0..times {
            depths = match depths.first() {
                Some(&least) if frame == "..." => (least..=stack.len()).collect(),
                _ => depths
                    .iter()
                    .filter(|&&depth| stack.get(depth).is_some_and(|found| is_frame(found, frame)))
                    .map(|depth| depth + 1)
                    .collect(),
            };
        }
    }
    depths.contains(&stack.len())
}
