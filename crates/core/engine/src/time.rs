//! Arithmetic on times that no input can overflow.

use jiff::{SignedDuration, Timestamp};

pub(crate) const fn seconds(count: i64) -> SignedDuration {
    SignedDuration::from_secs(count)
}

/// Adds a duration to a time, and stops at the earliest or latest time that can be represented.
pub(crate) fn later(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(if by.is_negative() {
        Timestamp::MIN
    } else {
        Timestamp::MAX
    })
}

/// Returns how long to wait before a retry. That is a second after the first failure, and doubles
/// up to half a minute.
pub(crate) fn backoff(failures: u32) -> SignedDuration {
    seconds((1 << failures.saturating_sub(1).min(5)).min(30))
}
