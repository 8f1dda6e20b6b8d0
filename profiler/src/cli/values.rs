//! Times, sizes and shares, as flags take them.

use std::time::Duration;

use anyhow::{Context, Result};
use rustix::param::page_size;

const MAX_RING_BYTES: usize = 1 << 30;

pub fn parse_duration(text: &str) -> Result<Duration> {
    const A_YEAR: f64 = 366.0 * 86400.0;
    let units = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86400.0), ("", 1.0)];
    let seconds = units
        .iter()
        .find_map(|(unit, seconds)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * seconds));
    seconds
        .filter(|&seconds| seconds > 0.0 && seconds <= A_YEAR)
        .map(Duration::from_secs_f64)
        .context("expected a time such as 10, 1.5s, 500ms, 2m or 1h")
}

pub(super) fn parse_frequency(text: &str) -> Result<u64> {
    // Any rate is lowered to what the kernel allows.
    if text == "max" { Some(1_000_000) } else { text.parse().ok().filter(|&hz| hz > 0) }
        .context("expected a number above 0, or max")
}

pub fn parse_ring_size(text: &str) -> Result<usize> {
    let units = [('B', 1), ('K', 1 << 10), ('M', 1 << 20), ('G', 1 << 30)];
    let upper = text.to_uppercase();
    let (number, unit) = units
        .into_iter()
        .find_map(|(letter, unit)| Some((upper.strip_suffix(letter)?, unit)))
        .unwrap_or((text, page_size()));
    let bytes = number
        .parse::<usize>()
        .ok()
        .and_then(|number| number.checked_mul(unit))
        .filter(|bytes| (1..=MAX_RING_BYTES).contains(bytes));
    Ok(bytes
        .context("expected a number of pages, or a size such as 512K or 8M, up to 1G")?
        .max(page_size())
        .next_power_of_two())
}

pub fn parse_percent(text: &str) -> Result<f64> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|percent| (0.0..=100.0).contains(percent))
        .context("expected a number from 0 to 100")
}

/// In powers of 1000, as sizes are shown, or of 1024 with `Ki`, `Mi` and so on.
pub(super) fn parse_size(text: &str) -> Result<u64> {
    let upper = text.to_uppercase();
    let (number, unit) = upper.split_at(upper.find(char::is_alphabetic).unwrap_or(upper.len()));
    let unit = unit.strip_suffix('B').unwrap_or(unit);
    let (letter, base) = unit.strip_suffix('I').map_or((unit, 1000f64), |letter| (letter, 1024.0));
    let power = ["K", "M", "G", "T"].iter().position(|known| *known == letter);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * base.powi(power as i32 + 1));
    Ok(bytes
        .filter(|&bytes| bytes >= 1.0)
        .context("expected a size with its unit, such as 500K, 100M or 2G")? as u64)
}

pub(super) fn parse_share(text: &str) -> Result<f64> {
    let percent = text
        .trim_end_matches('%')
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|&percent| percent > 0.0 && percent <= 100.0);
    Ok(percent.context("expected a percentage above 0, such as 0.5")? / 100.0)
}

/// Gives nanoseconds.
pub(super) fn parse_milliseconds(text: &str) -> Result<u64> {
    text.parse::<f64>()
        .ok()
        .filter(|time| (0.0..1e12).contains(time))
        .map(|time| (time * 1e6) as u64)
        .context("expected milliseconds, such as 0.5")
}
