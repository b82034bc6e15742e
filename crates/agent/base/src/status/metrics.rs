//! The names, help texts and labels of the agent's own Prometheus metrics.

use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::AgentStatus;

/// Why log events will never be stored. It is the `reason` label of
/// `joiner_agent_logs_dropped_events_total`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DropReason {
    /// Their file was deleted, and neither the spool nor the allowance for deleted files had room.
    SpoolFull,
    /// CloudWatch kept calling each of them invalid, and accepted others of their stream.
    Invalid,
    /// They are older than their log group's retention.
    Expired,
    /// They are over 14 days old.
    TooOld,
    /// They are over 2 hours in the future.
    TooNew,
    /// A Windows event channel wrapped before they were read.
    Overwritten,
    /// Their entry in the journal or in an event channel is damaged.
    Unreadable,
    /// The queue of their metrics was full.
    QueueFull,
    /// A record of metrics is larger than one log event may be.
    TooLarge,
}

impl DropReason {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::SpoolFull => "spool_full",
            Self::Invalid => "invalid",
            Self::Expired => "expired",
            Self::TooOld => "too_old",
            Self::TooNew => "too_new",
            Self::Overwritten => "overwritten",
            Self::Unreadable => "unreadable",
            Self::QueueFull => "queue_full",
            Self::TooLarge => "too_large",
        }
    }
}

/// The label of `logs_dropped_events`.
#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
pub(super) struct ReasonLabel {
    pub reason: &'static str,
}

/// The labels of `aws_errors`.
#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
pub(super) struct AwsErrorLabels {
    pub action: String,
    pub code: String,
}

/// The label of `aws_denied`.
#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
pub(super) struct ActionLabel {
    pub action: String,
}

/// The label of `packets_received`.
#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
pub(super) struct ListenerLabel {
    pub listener: &'static str,
}

/// The labels of `packets_dropped`.
#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
pub(super) struct RefusalLabels {
    pub listener: &'static str,
    pub reason: &'static str,
}

impl AgentStatus {
    pub(super) fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("joiner_agent");
        for (name, help, counter) in [
            (
                "logs_sent_events",
                "Events that CloudWatch has stored",
                &self.sent_events,
            ),
            (
                "logs_sent_bytes",
                "Bytes in acknowledged calls, as CloudWatch counts them",
                &self.sent_bytes,
            ),
            (
                "logs_filtered_events",
                "Events left out by a filter",
                &self.filtered_events,
            ),
            (
                "logs_restamped_events",
                "Events whose time was moved into CloudWatch's range",
                &self.restamped_events,
            ),
            (
                "logs_lost_bytes",
                "Bytes truncated or deleted before they could be read",
                &self.lost_bytes,
            ),
            (
                "logs_rejected_entities",
                "Calls whose events CloudWatch stored without their entity",
                &self.rejected_entities,
            ),
            (
                "task_failures",
                "Tasks of metrics and traces that failed",
                &self.task_failures,
            ),
        ] {
            registry.register(name, help, counter.clone());
        }
        for (name, help, gauge) in [
            (
                "logs_lag_bytes",
                "Bytes of logs not yet acknowledged",
                &self.lag_bytes,
            ),
            (
                "logs_lag_seconds",
                "The longest time that any source has been behind",
                &self.lag_seconds,
            ),
            (
                "logs_buffered_bytes",
                "Memory held by unacknowledged batches",
                &self.buffered_bytes,
            ),
            (
                "logs_spool_bytes",
                "Size of the disk spool",
                &self.spool_bytes,
            ),
            (
                "logs_sources",
                "Containers, file sets, journals and channels being read",
                &self.sources,
            ),
            (
                "clock_skew_seconds",
                "How far AWS's clock is ahead of the node's, or 0 within a minute",
                &self.clock_skew_seconds,
            ),
        ] {
            registry.register(name, help, gauge.clone());
        }
        registry.register(
            "logs_dropped_events",
            "Events that will never be stored: spool_full, invalid, expired, too_old, too_new, \
             overwritten or unreadable; for records of metrics, queue_full or too_large",
            self.dropped_events.clone(),
        );
        registry.register(
            "aws_errors",
            "AWS calls that failed",
            self.aws_errors.clone(),
        );
        registry.register(
            "aws_denied",
            "AWS calls that IAM denied",
            self.aws_denied.clone(),
        );
        registry.register(
            "packets_received",
            "Datagrams, lines and requests that reached a listener",
            self.packets_received.clone(),
        );
        registry.register(
            "packets_dropped",
            "Input that a listener turned away: malformed, oversized, rate, connections, series \
             or overloaded",
            self.packets_dropped.clone(),
        );
        let stale = Gauge::<i64>::default();
        stale.set(self.stale().len() as i64);
        registry.register(
            "stale_sources",
            "Sources of metrics or traces whose data is overdue",
            stale,
        );
        registry
    }
}
