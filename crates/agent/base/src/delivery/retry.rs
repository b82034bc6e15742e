//! The pause after a failure.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// After this many doublings every pause is at its longest.
const DOUBLINGS: u32 = 16;

/// An exponential backoff, whose pause grows with each failure in a row.
#[derive(Clone, Copy, Default)]
pub struct Retry {
    failures: u32,
    paused_until: Option<Instant>,
}

impl Retry {
    /// Counts a failure. Jitter can make the pause up to twice `longest`.
    pub fn fail(&mut self, now: Instant, longest: Duration) {
        // Calls that were in flight together fail together, and count as one failure.
        if !self.allows(now) {
            return;
        }
        let mut pauses = ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_max_delay(longest)
            .without_max_times()
            .with_jitter()
            .build();
        let pause = pauses.nth(self.failures.min(DOUBLINGS) as usize);
        self.paused_until = Some(now + pause.unwrap_or(longest));
        self.failures = self.failures.saturating_add(1);
    }

    /// Pauses without counting a failure.
    pub fn pause_until(&mut self, until: Instant) {
        self.paused_until = Some(until);
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn allows(&self, now: Instant) -> bool {
        self.paused_until.is_none_or(|until| now >= until)
    }
}
