//! The counters of traces and Application Signals.

use std::fmt::Display;
use std::num::NonZeroU32;

use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use joiner_agent_base::status::AgentStatus;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;

type ByReason = Family<[(&'static str, &'static str); 1], Counter>;

pub struct Tally {
    pub sent_segments: Counter,
    pub buffered_bytes: Gauge,
    pub folded_points: Counter,
    dropped_segments: ByReason,
    dropped_points: ByReason,
    warnings: DefaultKeyedRateLimiter<(&'static str, &'static str)>,
}

impl Tally {
    pub fn new(status: &AgentStatus) -> Self {
        let tally = Self {
            sent_segments: Counter::default(),
            buffered_bytes: Gauge::default(),
            folded_points: Counter::default(),
            dropped_segments: ByReason::default(),
            dropped_points: ByReason::default(),
            warnings: RateLimiter::keyed(Quota::per_minute(NonZeroU32::MIN)),
        };
        status.register("traces_sent_segments", "Segments that X-Ray has taken", tally.sent_segments.clone());
        status.register(
            "traces_dropped_segments",
            "Segments that will never be stored: malformed, oversized, rejected or unprocessed",
            tally.dropped_segments.clone(),
        );
        status.register("traces_buffered_bytes", "Memory held by unsent segments", tally.buffered_bytes.clone());
        status.register(
            "signals_dropped_points",
            "Data points that gave no record: rule, unknown, not_ascii, cumulative, malformed or oversized",
            tally.dropped_points.clone(),
        );
        status.register("signals_folded_points", "Data points that the limiter folded", tally.folded_points.clone());
        tally
    }

    pub fn drop_segments(&self, reason: &'static str, count: usize, detail: impl Display) {
        self.dropped_segments.get_or_create(&[("reason", reason)]).inc_by(count as u64);
        self.warn("segments", reason, detail);
    }

    pub fn drop_point(&self, reason: &'static str, detail: impl Display) {
        self.skip_point(reason);
        self.warn("data points", reason, detail);
    }

    /// For a point that is left out on purpose.
    pub fn skip_point(&self, reason: &'static str) {
        self.dropped_points.get_or_create(&[("reason", reason)]).inc();
    }

    fn warn(&self, things: &'static str, reason: &'static str, detail: impl Display) {
        if self.warnings.check_key(&(things, reason)).is_ok() {
            tracing::warn!(reason, "dropping {things}: {detail}");
        }
    }
}
