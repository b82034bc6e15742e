//! Arithmetic on the virtual clock that no input can overflow.

use joiner_model::{SignedDuration, Timestamp};

pub fn later(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by.max(SignedDuration::ZERO))
        .unwrap_or(Timestamp::MAX)
}

pub fn seconds(from: Timestamp, to: Timestamp) -> f64 {
    to.duration_since(from).as_secs_f64().max(0.0)
}

pub fn hours(from: Timestamp, to: Timestamp) -> f64 {
    seconds(from, to) / 3600.0
}
