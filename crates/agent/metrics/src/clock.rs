//! When samples are taken, and when a source counts as stale.

use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior};

/// A rate needs two samples. The second is taken early, so that a new node has metrics soon.
const SECOND_SAMPLE_DELAY: Duration = Duration::from_secs(10);
/// With `--once`, the second sample follows after this long.
const SECOND_SAMPLE_DELAY_ONCE: Duration = Duration::from_secs(1);
/// A source counts as stale when this many intervals have passed without data.
pub(crate) const STALE_AFTER_INTERVALS: u32 = 3;

/// Returns a timer that ticks for each sample after the first.
pub(crate) fn sample_timer(interval: Duration, once: bool) -> Interval {
    let first = if once {
        SECOND_SAMPLE_DELAY_ONCE
    } else {
        SECOND_SAMPLE_DELAY.min(interval)
    };
    let mut ticks = tokio::time::interval_at(Instant::now() + first, interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

pub(crate) fn now_millis() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
