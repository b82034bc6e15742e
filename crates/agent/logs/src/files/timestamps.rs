//! The CloudWatch agent's `timestamp_format`: strftime directives, found anywhere in a line.

use anyhow::bail;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use regex::Regex;

const MONTHS: [&str; 12] = [
    "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec",
];

/// A compiled `timestamp_format`, with the time zone of the times that state none.
#[derive(Clone, Debug)]
pub struct TimestampFormat {
    pub pattern: Regex,
    zone: TimeZone,
}

impl TimestampFormat {
    pub fn new(format: &str, zone: TimeZone) -> anyhow::Result<Self> {
        let mut pattern = String::new();
        let mut letters = format.chars();
        while let Some(letter) = letters.next() {
            match letter {
                '%' => pattern.push_str(directive(letters.find(|letter| *letter != '-'))?),
                ' ' => pattern.push_str(" +"),
                _ => pattern.push_str(&regex::escape(&letter.to_string())),
            }
        }
        Ok(Self {
            pattern: Regex::new(&pattern)?,
            zone,
        })
    }

    /// Returns the time stated in `text`, in milliseconds. What the format leaves out of the date
    /// is taken from `now`.
    pub fn find(&self, text: &str, now: i64) -> Option<i64> {
        let found = self.pattern.captures(text)?;
        let part = |name| found.name(name).map(|part| part.as_str());
        let number = |name| part(name)?.trim().parse::<i8>().ok();
        let today = self
            .zone
            .to_datetime(Timestamp::from_millisecond(now).ok()?);
        let named = |name: &str| {
            (1..)
                .zip(MONTHS)
                .find(|(_, month)| name[..3].eq_ignore_ascii_case(month))
        };
        let month = number("m")
            .or_else(|| Some(named(part("b")?)?.0))
            .unwrap_or(today.month());
        let stated_year = part("Y")
            .and_then(|year| year.parse().ok())
            .or(number("y").map(|year| 2000 + i16::from(year)));
        let year = stated_year.unwrap_or(today.year() - i16::from(month > today.month() + 1));
        let afternoon = part("p").is_some_and(|half| half.eq_ignore_ascii_case("pm"));
        let hour = number("H")
            .or(number("I").map(|hour| hour % 12 + if afternoon { 12 } else { 0 }))
            .unwrap_or(0);
        let nanos = part("f").map_or(Some(0), |digits| format!("{digits:0<9}").parse().ok())?;
        let day = number("d").unwrap_or(today.day());
        let minute = number("M").unwrap_or(0);
        let second = number("S").unwrap_or(0);
        let civil = DateTime::new(year, month, day, hour, minute, second, nanos).ok()?;
        let time = match part("z") {
            Some(offset) => TimeZone::UTC
                .to_timestamp(civil)
                .ok()?
                .checked_sub(offset_from_utc(offset)?)
                .ok()?,
            None => self.zone.to_timestamp(civil).ok()?,
        };
        Some(time.as_millisecond())
    }
}

fn offset_from_utc(text: &str) -> Option<SignedDuration> {
    let hours_and_minutes: i64 = if text == "Z" {
        0
    } else {
        text.replace(':', "").parse().ok()?
    };
    Some(SignedDuration::from_mins(
        hours_and_minutes / 100 * 60 + hours_and_minutes % 100,
    ))
}

fn directive(letter: Option<char>) -> anyhow::Result<&'static str> {
    Ok(match letter {
        Some('Y') => "(?<Y>[0-9]{4})",
        Some('y') => "(?<y>[0-9]{2})",
        Some('m') => "(?<m>[0-9]{1,2})",
        Some('b' | 'B') => "(?<b>[A-Za-z]{3,9})",
        Some('d') => "(?<d>[0-9]{1,2})",
        Some('H') => "(?<H>[0-9]{1,2})",
        Some('I') => "(?<I>[0-9]{1,2})",
        Some('M') => "(?<M>[0-9]{1,2})",
        Some('S') => "(?<S>[0-9]{1,2})",
        Some('f') => r"\.?(?<f>[0-9]{1,9})",
        Some('p') => "(?<p>[AaPp][Mm])",
        Some('z') => "(?<z>Z|[+-][0-9]{2}:?[0-9]{2})",
        Some('a' | 'A' | 'Z') => "[A-Za-z]{3,9}",
        Some('%') => "%",
        _ => bail!(
            "%{} is not a timestamp directive",
            letter.map(String::from).unwrap_or_default()
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_found_in_the_usual_formats() {
        let millis = |time: &str| time.parse::<Timestamp>().unwrap().as_millisecond();
        let find = |format, text| {
            TimestampFormat::new(format, TimeZone::UTC)
                .unwrap()
                .find(text, millis("2027-01-02T00:00Z"))
        };
        assert_eq!(
            find("%b %d %H:%M:%S", "Dec  3 23:59:01 host"),
            Some(millis("2026-12-03T23:59:01Z"))
        );
        assert_eq!(
            find("%d/%b/%Y:%H:%M:%S %z", "- [01/Jan/2027:10:00:00 -0530]"),
            Some(millis("2027-01-01T15:30Z"))
        );
        assert_eq!(
            find("%y-%-m-%-d %I:%M:%S.%f %p", "27-1-1 12:00:00.25 PM"),
            Some(millis("2027-01-01T12:00:00.25Z"))
        );
        assert_eq!(find("%Y-%m-%d", "2027-13-45"), None);
    }
}
