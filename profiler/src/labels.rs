//! The labels of an agent's samples, and the choice of samples by their labels and their time of day.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

use crate::text::{printable, time_of_day};

/// What the agent sets by itself.
pub mod own {
    pub const HOST: &str = "host";
    pub const EXE: &str = "exe";
    pub const CGROUP: &str = "cgroup";
    pub const UNIT: &str = "unit";
    pub const CONTAINER: &str = "container";
    pub const POD: &str = "pod";
    /// Those that differ from process to process.
    pub const OF_PROCESSES: [&str; 5] = [EXE, CGROUP, UNIT, CONTAINER, POD];
}

const MAX_NAME_BYTES: usize = 64;
pub const MAX_VALUE_BYTES: usize = 1024;

/// Values by name. Both are safe to print, and no value is empty.
pub type Labels = BTreeMap<String, String>;

/// Splits `name=value`. Names are those that Prometheus and Pyroscope take.
pub fn parse_pair(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("expected NAME=VALUE")?;
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    ensure!(
        is_word
            && name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.len() <= MAX_NAME_BYTES,
        "a label's name is a letter and then letters, digits or _, up to {MAX_NAME_BYTES} in all"
    );
    ensure!(value.len() <= MAX_VALUE_BYTES, "a label's value has at most {MAX_VALUE_BYTES} bytes");
    Ok((name.to_owned(), value.to_owned()))
}

/// `label=value` or `label!=value`. A label that a sample lacks counts as empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub label: String,
    pub value: String,
    pub is_negated: bool,
}

impl FromStr for Condition {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (label, value) = text.split_once('=').context("expected LABEL=VALUE or LABEL!=VALUE")?;
        let negated = label.strip_suffix('!');
        let (label, value) = parse_pair(&format!("{}={value}", negated.unwrap_or(label)))?;
        Ok(Self { label, value, is_negated: negated.is_some() })
    }
}

/// Which of an agent's samples to show. Times are nanoseconds since 1970, and `until` is left out.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Slice {
    pub since: Option<u64>,
    pub until: Option<u64>,
    /// Of those that ask for values of the same label, one must hold. All others must.
    pub conditions: Vec<Condition>,
}

impl Slice {
    pub fn is_everything(&self) -> bool {
        *self == Self::default()
    }

    /// Whether any moment from `first` to `last` is in it.
    #[inline]
    pub fn overlaps(&self, first: u64, last: u64) -> bool {
        self.since.is_none_or(|since| since <= last) && self.until.is_none_or(|until| first < until)
    }

    pub fn accepts(&self, labels: &Labels) -> bool {
        let is_equal = |Condition { label, value, .. }: &Condition| {
            labels.get(label).map_or("", String::as_str) == value
        };
        self.conditions.iter().all(|condition| {
            let is_alternative = |other: &&Condition| !other.is_negated && other.label == condition.label;
            if condition.is_negated {
                !is_equal(condition)
            } else {
                self.conditions.iter().filter(is_alternative).any(is_equal)
            }
        })
    }
}

impl fmt::Display for Slice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ends = [("since", self.since), ("until", self.until)].into_iter();
        let times = ends.filter_map(|(word, time)| Some(format!("{word} {}", time_of_day(time?))));
        let conditions = self.conditions.iter().map(|Condition { label, value, is_negated }| {
            format!("{label}{}={}", if *is_negated { "!" } else { "" }, printable(value.as_bytes()))
        });
        f.write_str(&times.chain(conditions).collect::<Vec<_>>().join(" "))
    }
}

#[test]
fn values_of_one_label_are_alternatives_and_other_conditions_all_hold() {
    let labels = Labels::from([("exe".into(), "a=b".into()), ("host".into(), "one".into())]);
    let accepts = |conditions: &str| {
        let conditions = conditions.split(' ').map(|text| text.parse().unwrap()).collect();
        Slice { conditions, ..Slice::default() }.accepts(&labels)
    };
    assert!(["exe=a=b", "host=two host=one", "host!=two exe=a=b", "pod=", "exe!="].into_iter().all(accepts));
    assert!(
        !["exe=a", "host=one exe=c", "host!=one", "pod!=", "host=one host!=one"].into_iter().any(accepts)
    );
}
