//! Reads the time of a log line. Many logs leave the year out, so lines are compared by their time
//! within the year.

use std::sync::LazyLock;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use regex::{Captures, Regex};

const YEAR: i64 = 366 * 86_400;
/// The year that is assumed when a line has none. A leap year has every day that a line can name.
const LEAP_YEAR: i16 = 2000;
const MONTHS: [&str; 12] = [
    "Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec",
];

/// The known timestamp formats. The kubelet's own (klog) comes first, because it is the same
/// however its log was exported.
static FORMS: LazyLock<[Regex; 5]> = LazyLock::new(|| {
    let time = "(?<h>[0-9]{1,2}):(?<m>[0-9]{2}):(?<s>[0-9]{2})";
    [
        format!("[IWEF](?<month>[0-9]{{2}})(?<day>[0-9]{{2}}) {time}"),
        format!(
            "^.{{0,48}}?(?<year>20[0-9]{{2}})[-/](?<month>[0-9]{{2}})[-/](?<day>[0-9]{{2}})[T \
             ]{time}(?:[.,][0-9]+)?(?:(?<east>[+-][0-9]{{2}}):?(?<minutes>[0-9]{{2}}))?"
        ),
        format!(
            "^(?<name>{}) +(?<day>[0-9]{{1,2}}) {time}",
            MONTHS.join("|")
        ),
        format!(
            "(?<month>[0-9]{{1,2}})/(?<day>[0-9]{{1,2}})/(?<year>20[0-9]{{2}}) {time} \
             (?<half>[AP])M"
        ),
        r#"(?:/Date\(|"timestamp": )(?<milliseconds>[0-9]{13})"#.to_owned(),
    ]
    .map(|form| Regex::new(&form).expect("the forms of time are valid"))
});

/// A time without its year, in seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TimeOfYear(i64);

impl TimeOfYear {
    pub fn of(line: &str) -> Option<Self> {
        let time = FORMS
            .iter()
            .find_map(|form| instant(&form.captures(line)?))?;
        let time = Offset::UTC
            .to_datetime(time)
            .with()
            .year(LEAP_YEAR)
            .build()
            .ok()?;
        Some(Self(Offset::UTC.to_timestamp(time).ok()?.as_second()))
    }

    /// Returns the seconds from `other` to `self`, which are negative if `self` is earlier. The
    /// shorter way round the year is taken, so January comes after December.
    pub fn seconds_after(self, other: Self) -> i64 {
        (self.0 - other.0 + YEAR / 2).rem_euclid(YEAR) - YEAR / 2
    }
}

/// Returns the time of a line that has a full date. A time without a zone is taken as UTC, which is
/// EC2's default.
pub fn timestamp(line: &str) -> Option<Timestamp> {
    FORMS
        .iter()
        .filter_map(|form| form.captures(line))
        .find(|parts| parts.name("year").is_some())
        .and_then(|p| instant(&p))
}

fn instant(parts: &Captures) -> Option<Timestamp> {
    let text = |name| parts.name(name).map(|part| part.as_str());
    if let Some(milliseconds) = text("milliseconds") {
        return Timestamp::from_millisecond(milliseconds.parse().ok()?).ok();
    }
    let number = |name| text(name)?.parse::<i8>().ok();
    let month = number("month").or_else(|| {
        (1..)
            .zip(MONTHS)
            .find(|(_, it)| Some(*it) == text("name"))
            .map(|it| it.0)
    })?;
    let hour = match text("half") {
        Some(half) => number("h")? % 12 + if half == "P" { 12 } else { 0 },
        None => number("h")?,
    };
    let year = text("year")
        .and_then(|year| year.parse().ok())
        .unwrap_or(LEAP_YEAR);
    let time = DateTime::new(
        year,
        month,
        number("day")?,
        hour,
        number("m")?,
        number("s")?,
        0,
    )
    .ok()?;
    let [hours, minutes] = ["east", "minutes"].map(|name| i32::from(number(name).unwrap_or(0)));
    let east = hours * 3600 + minutes * if hours < 0 { -60 } else { 60 };
    Offset::from_seconds(east).ok()?.to_timestamp(time).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_gives_the_same_clock() {
        let clock = TimeOfYear::of("E0304 15:06:07.000001 1 a.go:1] x");
        assert!(clock.is_some());
        for line in [
            "Mar  4 15:06:07 host",
            "2026-03-04T10:06:07-0500 host",
            "2026/03/04 15:06:07Z:",
            "3/4/2026 3:06:07 PM",
        ] {
            assert_eq!(TimeOfYear::of(line), clock, "{line}");
        }
        assert_eq!(TimeOfYear::of("E1399 99:99:99"), None);
    }

    #[test]
    fn new_year_comes_after_the_old() {
        let [old, new] =
            ["Dec 31 23:59:50 a", "Jan 01 00:00:10 a"].map(|line| TimeOfYear::of(line).unwrap());
        assert_eq!((new.seconds_after(old), old.seconds_after(new)), (20, -20));
    }
}
