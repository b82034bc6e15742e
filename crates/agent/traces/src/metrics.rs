//! Defines the agent's own Prometheus metrics for traces and Application Signals.

use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use joiner_agent_base::status::AgentStatus;
use joiner_agent_base::sync::lock;
use joiner_k8s_client::Mute;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;

const WARNING_PERIOD: Duration = Duration::from_secs(60);

type ByReason = Family<[(&'static str, &'static str); 1], Counter>;

/// Counts what is sent and dropped, and warns of each reason for dropping at most once a minute.
pub struct TraceMetrics {
    pub sent_segments: Counter,
    pub buffered_bytes: Gauge,
    pub folded_points: Counter,
    dropped_segments: ByReason,
    dropped_points: ByReason,
    warnings: Mutex<Mute<(&'static str, &'static str)>>,
}

impl TraceMetrics {
    pub fn new(status: &AgentStatus) -> Self {
        let metrics = Self {
            sent_segments: Counter::default(),
            buffered_bytes: Gauge::default(),
            folded_points: Counter::default(),
            dropped_segments: ByReason::default(),
            dropped_points: ByReason::default(),
            warnings: Mutex::default(),
        };
        status.register(
            "traces_sent_segments",
            "Segments that X-Ray has taken",
            metrics.sent_segments.clone(),
        );
        status.register(
            "traces_dropped_segments",
            "Segments that will never be stored: malformed, oversized, rejected or unprocessed",
            metrics.dropped_segments.clone(),
        );
        status.register(
            "traces_buffered_bytes",
            "Memory held by unsent segments",
            metrics.buffered_bytes.clone(),
        );
        status.register(
            "signals_dropped_points",
            "Data points that gave no record: rule, unknown, not_ascii, cumulative, malformed or \
             oversized",
            metrics.dropped_points.clone(),
        );
        status.register(
            "signals_folded_points",
            "Data points that the limiter folded",
            metrics.folded_points.clone(),
        );
        metrics
    }

    pub fn drop_segments(&self, reason: &'static str, count: usize, detail: impl Display) {
        self.dropped_segments
            .get_or_create(&[("reason", reason)])
            .inc_by(count as u64);
        self.warn("segments", reason, detail);
    }

    pub fn drop_point(&self, reason: &'static str, detail: impl Display) {
        self.skip_point(reason);
        self.warn("data points", reason, detail);
    }

    /// Counts a data point that is left out on purpose, and so gets no warning.
    pub fn skip_point(&self, reason: &'static str) {
        self.dropped_points
            .get_or_create(&[("reason", reason)])
            .inc();
    }

    fn warn(&self, things: &'static str, reason: &'static str, detail: impl Display) {
        if lock(&self.warnings).allows((things, reason), Instant::now(), WARNING_PERIOD) {
            tracing::warn!(reason, "dropping {things}: {detail}");
        }
    }
}
