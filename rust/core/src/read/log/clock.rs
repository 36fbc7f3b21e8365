//! The times in a log. Most lines give no year, so a time is seconds into a leap year.

use std::sync::LazyLock;

use jiff::civil::{DateTime, date};
use regex::Regex;

const DAY: i64 = 24 * 3600;
const LEAP_YEAR: i16 = 2024;

pub fn time_in(line: &str) -> Option<i64> {
    static CLOCK: LazyLock<Regex> = LazyLock::new(|| {
        let day = r"(?:\b[EWIF]([0-9]{1,2})([0-9]{2})|20[0-9]{2}-([0-9]{2})-([0-9]{2}))";
        Regex::new(&format!("{day}[ _T]([0-9]{{2}}):([0-9]{{2}}):([0-9]{{2}})"))
            .expect("the pattern is valid")
    });
    let found = CLOCK.captures(line)?;
    let mut parts = found.iter().skip(1).flatten();
    let mut next = || parts.next()?.as_str().parse::<i8>().ok();
    let time = DateTime::new(LEAP_YEAR, next()?, next()?, next()?, next()?, next()?, 0).ok()?;
    Some(time.duration_since(date(LEAP_YEAR, 1, 1).into()).as_secs())
}

/// The least that they can be apart: a new year may lie between them, and the year may have no 29
/// February.
pub fn seconds_apart(a: i64, b: i64) -> i64 {
    let leap_day = i64::from(date(LEAP_YEAR, 2, 29).day_of_year() - 1) * DAY;
    let spans_leap_day = a.min(b) < leap_day && a.max(b) >= leap_day + DAY;
    let apart = (a - b).abs();
    (apart - DAY * i64::from(spans_leap_day)).min(366 * DAY - apart)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn midnight_is_no_gap_in_any_month() {
        for (before, after) in [
            ("0430", "0501"),
            ("0531", "0601"),
            ("0228", "0301"),
            ("0229", "0301"),
            ("1231", "0101"),
        ] {
            let [a, b] = [format!("W{before} 23:59:59"), format!("E{after} 00:00:02")]
                .map(|line| time_in(&line).unwrap());
            assert_eq!(seconds_apart(a, b), 3, "{before}");
        }
    }
}
