//! The time by AWS's clock. AWS refuses a signature that is more than a few minutes off, and a
//! node's clock can be.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

/// A smaller difference does no harm, and cannot be told from the time that an answer takes.
const TOLERANCE_SECONDS: i64 = 60;

/// The node's clock, corrected by the `Date` header of AWS's last answer.
#[derive(Default)]
pub struct Clock {
    skew_seconds: AtomicI64,
}

impl Clock {
    pub fn skew_seconds(&self) -> i64 {
        self.skew_seconds.load(Ordering::Relaxed)
    }

    pub fn now(&self) -> SystemTime {
        let (now, skew) = (SystemTime::now(), self.skew_seconds());
        let distance = Duration::from_secs(skew.unsigned_abs());
        if skew < 0 {
            now - distance
        } else {
            now + distance
        }
    }

    /// Learns from the `date` of an answer to a request that the node's clock saw `sent` and
    /// `answered`.
    pub fn observe(&self, date: &[u8], sent: Timestamp, answered: Timestamp) {
        let date = DateTimeParser::new().parse_timestamp(date).ok();
        // No request can be signed for a time before 1970, and a proxy may answer anything.
        let Some(date) = date.map(Timestamp::as_second).filter(|date| *date > 86_400) else {
            return;
        };
        let plausible =
            sent.as_second() - TOLERANCE_SECONDS..=answered.as_second() + TOLERANCE_SECONDS;
        let skew = if plausible.contains(&date) {
            0
        } else {
            date - answered.as_second()
        };
        if self.skew_seconds.swap(skew, Ordering::Relaxed) == 0 && skew != 0 {
            let direction = if skew > 0 { "behind" } else { "ahead of" };
            tracing::warn!(
                "the node's clock is {} s {direction} AWS's; calls are signed with AWS's time",
                skew.abs()
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_difference_counts_and_a_repaired_clock_is_trusted_again() {
        let at = |time| format!("2027-01-01T{time}Z").parse().unwrap();
        let clock = Clock::default();
        for (date, skew) in [
            ("Fri, 01 Jan 2027 12:00:01 GMT", 0),
            ("Fri, 01 Jan 2027 09:00:25 GMT", -3 * 3600),
            ("soon", -3 * 3600),
            ("Thu, 01 Jan 1970 00:00:00 GMT", -3 * 3600),
            ("Fri, 01 Jan 2027 12:20:25 GMT", 1200),
            ("Fri, 01 Jan 2027 12:01:00 GMT", 0),
        ] {
            clock.observe(date.as_bytes(), at("12:00:00"), at("12:00:25"));
            assert_eq!(clock.skew_seconds(), skew, "{date}");
        }
    }
}
