//! The flags that choose among an agent's samples: `--since`, `--until` and `--where`.

use anyhow::{Context, Result, ensure};
use clap::Args;
use jiff::civil::{Date, DateTime, Time};
use jiff::{Timestamp, ToSpan, Zoned};

use super::values::parse_duration;
use crate::labels::{Condition, Slice};
use crate::text::time_of_day;

#[derive(Args, Clone, Default)]
pub struct Slicing {
    /// Of an agent's samples, those from this time on: 03:12, 'yesterday 03:12', '2027-01-02 03:12', or 15m for so long ago
    #[arg(long, value_name = "WHEN", value_parser = parse_when)]
    pub since: Option<When>,
    /// Those before this time
    #[arg(long, value_name = "WHEN", value_parser = parse_when)]
    pub until: Option<When>,
    /// Those with this label, or with != the others: host, exe, cgroup, unit, container, pod, or one of your own
    #[arg(long = "where", value_name = "LABEL=VALUE")]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum When {
    At(Timestamp),
    /// On a day that the other end of the range, or the present, decides.
    OfDay(Time),
}

impl Slicing {
    pub fn slice(self) -> Result<Slice> {
        // Finding the time zone takes half a millisecond.
        if self.since.or(self.until).is_none() {
            return Ok(Slice { since: None, until: None, conditions: self.conditions });
        }
        self.slice_at(&Zoned::now())
    }

    fn slice_at(self, now: &Zoned) -> Result<Slice> {
        let zoned = |time: Timestamp| time.to_zoned(now.time_zone().clone());
        let last_before = |when: When, end: &Zoned| match when {
            When::At(time) => anyhow::Ok(zoned(time)),
            When::OfDay(time) if time <= end.time() => Ok(end.with().time(time).build()?),
            When::OfDay(time) => Ok(end.yesterday()?.with().time(time).build()?),
        };
        let end = if let Some(When::At(time)) = self.until { zoned(time) } else { now.clone() };
        let since = self.since.map(|when| last_before(when, &end)).transpose()?;
        let until = self.until.map(|when| match &since {
            Some(since) => last_before(when, &since.tomorrow()?),
            None => last_before(when, now),
        });
        let nanoseconds = |time: Zoned| time.timestamp().as_nanosecond().clamp(0, i64::MAX.into()) as u64;
        let (since, until) = (since.map(nanoseconds), until.transpose()?.map(nanoseconds));
        if let Some((since, until)) = since.zip(until) {
            let [start, end] = [since, until].map(time_of_day);
            ensure!(since < until, "the range is empty: it starts at {start} and ends at {end}");
        }
        Ok(Slice { since, until, conditions: self.conditions })
    }
}

pub fn parse_when(text: &str) -> Result<When> {
    parse_when_at(text.trim(), &Zoned::now()).context(
        "expected 03:12, 'yesterday 03:12', '2027-01-02 03:12', @SECONDS since 1970, or a time ago such as 15m, 2h or 1d",
    )
}

fn parse_when_at(text: &str, now: &Zoned) -> Option<When> {
    let local = |time: DateTime| Some(When::At(now.time_zone().to_timestamp(time).ok()?));
    let of_day = |text: &str| {
        let padded = if text.find(':')? == 1 { format!("0{text}") } else { text.to_owned() };
        // The parser would take the time out of a whole date, and pass over an offset.
        padded.bytes().all(|byte| matches!(byte, b'0'..=b':' | b'.')).then(|| padded.parse::<Time>().ok())?
    };
    let (first, rest) = text.split_once(' ').unwrap_or((text, "00:00"));
    let day = match first {
        "today" => Some(now.date()),
        "yesterday" => now.date().checked_sub(1.day()).ok(),
        _ => Date::strptime("%Y-%m-%d", first).ok(),
    };
    if text == "now" {
        Some(When::At(now.timestamp()))
    } else if let Some(seconds) = text.strip_prefix('@') {
        Timestamp::from_duration(format!("PT{seconds}S").parse().ok()?).ok().map(When::At)
    } else if let Ok(time) = text.parse() {
        Some(When::At(time))
    } else if let Some(day) = day {
        local(day.to_datetime(of_day(rest.trim())?))
    } else if text.contains('T') {
        local(text.parse().ok()?)
    } else if text.contains(':') {
        of_day(text).map(When::OfDay)
    } else {
        // A bare number could as well be a year or an hour.
        let ago =
            Some(text.trim_end_matches("ago").trim()).filter(|ago| ago.ends_with(char::is_alphabetic))?;
        now.timestamp().checked_sub(parse_duration(ago).ok()?).ok().map(When::At)
    }
}

#[test]
fn times_are_local_and_a_time_of_day_is_the_last_such() {
    let zone = jiff::tz::TimeZone::fixed(jiff::tz::offset(2));
    let now = "2027-01-02T01:00:00Z".parse::<Timestamp>().unwrap().to_zoned(zone);
    let range = |since: &str, until: &str| {
        let (since, until) = (Some(parse_when_at(since, &now)?), Some(parse_when_at(until, &now)?));
        let slice = Slicing { since, until, conditions: Vec::new() }.slice_at(&now).ok()?;
        let show =
            |time: Option<u64>| Timestamp::from_nanosecond(time.unwrap().into()).unwrap().strftime("%d %T");
        Some(format!("{} {}", show(slice.since), show(slice.until)))
    };
    for (since, until, utc) in [
        ("2:30", "02:45:10", "02 00:30:00 02 00:45:10"),
        ("03:12", "03:13", "01 01:12:00 01 01:13:00"),
        ("23:50", "00:10", "01 21:50:00 01 22:10:00"),
        ("yesterday 01:00", "01:05", "31 23:00:00 31 23:05:00"),
        ("1d", "15m ago", "01 01:00:00 02 00:45:00"),
        ("2027-01-01", "2027-01-01T12:00", "31 22:00:00 01 10:00:00"),
        ("2027-01-01 03:12Z", "now", "01 03:12:00 02 01:00:00"),
        ("@1798761600.5", "today", "01 00:00:00 01 22:00:00"),
    ] {
        assert_eq!(range(since, until).as_deref(), Some(utc), "{since} to {until}");
    }
    assert_eq!(parse_when_at("@1.25", &now), Some(When::At(Timestamp::from_millisecond(1250).unwrap())));
    assert_eq!([range("1h", "2h"), range("12", "now"), range("25:00", "now")], [None, None, None]);
}
