//! The controller's Prometheus metrics, as types.
//!
//! Each row of `metrics/table.rs` becomes a struct whose fields are the metric's labels, and which
//! has only the methods of its kind. A wrong name, label set or kind therefore does not compile.
//!
//! ```
//! use joiner_model::metrics::{Counter, NodesCreated};
//!
//! let sample = NodesCreated { nodepool: "default", zone: "us-east-1a" }.increment();
//! assert_eq!(sample.name, "karpenter_nodes_created_total");
//! ```

mod table;

use jiff::SignedDuration;

pub use table::*;

/// What Prometheus and the reference page are told about a metric. Descriptors sort by name.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Descriptor {
    /// The full name, such as `karpenter_nodeclaims_created_total`.
    pub name: &'static str,
    pub kind: MetricKind,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

/// The Prometheus type of a metric.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum MetricKind {
    Counter,
    Gauge,
    Histogram,
    Summary,
}

/// One measurement of one series, on its way to the controller's registry.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Metric {
    /// The descriptor's name.
    pub name: &'static str,
    pub descriptor: &'static Descriptor,
    pub labels: Vec<(&'static str, String)>,
    pub value: MetricValue,
}

/// What a [`Metric`] does to its series.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum MetricValue {
    /// The number is added to a counter.
    Count(u64),
    /// The number is one observation of a histogram or summary.
    Seconds(f64),
    /// The number becomes a gauge's value.
    Gauge(f64),
}

/// A metric with a value for each of its labels.
pub trait Series {
    const DESCRIPTOR: &'static Descriptor;

    fn labels(&self) -> Vec<(&'static str, String)>;
}

fn sample<S: Series + ?Sized>(series: &S, value: MetricValue) -> Metric {
    Metric {
        name: S::DESCRIPTOR.name,
        descriptor: S::DESCRIPTOR,
        labels: series.labels(),
        value,
    }
}

/// A series that only goes up.
pub trait Counter: Series {
    #[must_use]
    fn increment(&self) -> Metric {
        self.increment_by(1)
    }

    #[must_use]
    fn increment_by(&self, count: u64) -> Metric {
        sample(self, MetricValue::Count(count))
    }
}

/// A series that holds a current value.
pub trait Gauge: Series {
    #[must_use]
    fn set(&self, value: f64) -> Metric {
        sample(self, MetricValue::Gauge(value))
    }

    /// Sets the gauge to 1 or 0.
    #[must_use]
    fn set_flag(&self, flag: bool) -> Metric {
        self.set(f64::from(u8::from(flag)))
    }
}

/// A histogram or summary of durations.
pub trait Timer: Series {
    /// A negative duration counts as zero, since it only means that two clocks disagree.
    #[must_use]
    fn observe(&self, duration: SignedDuration) -> Metric {
        sample(self, MetricValue::Seconds(duration.as_secs_f64().max(0.0)))
    }
}
