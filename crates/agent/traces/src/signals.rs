//! Processes the metrics of Application Signals. SDKs measure latency, errors and faults. The agent
//! resolves their dimensions, applies the user's rules, limits their cardinality and sends them as
//! EMF records.
//!
//! ```text
//! data point ──> environment and remote workload ──> keep, drop ──> replace ──> limiter ──> record
//! ```

pub mod dimensions;

mod limiter;
pub(crate) mod points;
mod records;
mod rules;
mod runtime;
pub mod workloads;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use joiner_agent_base::config::signal_rules::Dimension;
use joiner_agent_base::config::traces;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::{MetricSink, MetricValue};
use joiner_agent_base::entity::{EntityStore, ServiceIdentity};
use joiner_agent_base::listen::Refusal;
use joiner_agent_base::sync::lock;
use opentelemetry_proto::tonic::common::v1::KeyValue;

use self::dimensions::{Dimensions, TelemetrySource};
use self::limiter::CardinalityLimiter;
use self::points::{DataPoint, OtlpMetric};
pub use self::records::NAMESPACE;
use self::records::{RecordAggregator, SeriesKey};
use self::workloads::WorkloadResolver;
use crate::attributes::{AttributeIndex, pairs, scalar};
use crate::cumulative::CumulativeTotals;
use crate::metrics::TraceMetrics;
use crate::otlp::{Encoding, METRICS};

pub const LOG_GROUP: &str = "/aws/application-signals/data";
const DEFAULT_THRESHOLD: usize = 500;
/// Once a resource's buffered records take this much memory, they are sent before its remaining
/// data points are read.
const BUFFERED_BYTES: usize = 2 << 20;
/// The previous values of this many cumulative counters are remembered.
const MAX_CUMULATIVE_SERIES: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
const POINTS_BETWEEN_YIELDS: usize = 128;

/// Turns the OTLP metrics of Application Signals into records, and gives spans the same names.
pub struct ApplicationSignals {
    pub workloads: WorkloadResolver,
    settings: traces::SignalsConfig,
    entities: EntityStore,
    limiter: Mutex<CardinalityLimiter>,
    /// The previous value of each cumulative counter.
    totals: CumulativeTotals,
    sink: MetricSink,
    destination: Arc<Destination>,
    metrics: Arc<TraceMetrics>,
}

impl ApplicationSignals {
    pub fn new(
        settings: traces::SignalsConfig,
        entities: EntityStore,
        workloads: WorkloadResolver,
        (sink, destination): (MetricSink, Arc<Destination>),
        metrics: Arc<TraceMetrics>,
    ) -> Self {
        let threshold = settings
            .limiter
            .drop_threshold
            .map_or(DEFAULT_THRESHOLD, |count| count.get() as usize);
        let limiter = Mutex::new(CardinalityLimiter::new(
            threshold,
            settings.limiter.rotation(),
            Instant::now(),
        ));
        let totals = CumulativeTotals::new(MAX_CUMULATIVE_SERIES);
        Self {
            workloads,
            settings,
            entities,
            limiter,
            totals,
            sink,
            destination,
            metrics,
        }
    }

    /// Gives a span the dimensions that its metrics have, so that the console can link the two.
    pub fn name_span<'a>(&self, dimensions: &mut Dimensions<'a>, identity: &'a ServiceIdentity) {
        self.resolve(dimensions, identity);
        rules::replace(&self.settings.rules, dimensions);
    }

    /// Sets the environment, and replaces a remote IP address with the name of its workload.
    fn resolve<'a>(&self, dimensions: &mut Dimensions<'a>, identity: &'a ServiceIdentity) {
        if identity.stated_environment.is_some() || dimensions.get(Dimension::Environment).is_none()
        {
            dimensions.set(Dimension::Environment, &*identity.environment);
        }
        if let Some(workload) = self.workloads.find(dimensions) {
            if dimensions.get(Dimension::RemoteEnvironment).is_none() {
                dimensions.set(
                    Dimension::RemoteEnvironment,
                    self.entities.environment(&workload.namespace),
                );
            }
            dimensions.set(Dimension::RemoteService, workload.name);
        }
    }

    /// Sends the records of a request, and returns how many data points could not be read.
    pub async fn export(&self, encoding: Encoding, request: &[u8]) -> Result<usize, Refusal> {
        // The clock is read once. Otherwise a new second could split the record of data points that
        // have no usable time.
        let now = jiff::Timestamp::now().as_second();
        let mut rejected = 0;
        let mut reject = |refusal: Refusal| {
            rejected += 1;
            self.metrics
                .drop_point(refusal.name(), "a resource, metric or point cannot be read");
        };
        for group in &encoding.groups(request, METRICS)? {
            let Ok(resource) = group.resource(encoding).map_err(&mut reject) else {
                continue;
            };
            self.look_up(encoding, &group.items).await;
            let identity = crate::resource::identify(&self.entities, &resource);
            let mut records = RecordAggregator::default();
            for metric in &group.items {
                let Ok(Some(metric)) = OtlpMetric::read(encoding, metric).map_err(&mut reject)
                else {
                    continue;
                };
                for (number, point) in metric.points.iter().enumerate() {
                    metric.point(point).map_or_else(&mut reject, |point| {
                        self.aggregate(&metric, point, now, &identity, &mut records)
                    });
                    if records.bytes > BUFFERED_BYTES {
                        self.send(&mut records, &identity, &resource).await;
                    }
                    yield_periodically(number).await;
                }
            }
            self.send(&mut records, &identity, &resource).await;
        }
        Ok(rejected)
    }

    /// Looks up, in one go, the remote addresses of these metrics whose workloads are not known.
    async fn look_up(&self, encoding: Encoding, metrics: &[&[u8]]) {
        let mut unknown = BTreeSet::new();
        for metric in metrics {
            let Ok(Some(metric)) = OtlpMetric::read(encoding, metric) else {
                continue;
            };
            for (number, point) in metric.points.iter().enumerate() {
                if let Ok(point) = metric.point(point) {
                    let dimensions = Dimensions::take_from(&AttributeIndex::new(&point.attributes));
                    unknown.extend(self.workloads.unknown(&dimensions).map(str::to_owned));
                }
                yield_periodically(number).await;
            }
        }
        self.workloads.look_up(unknown).await;
    }

    /// Adds one data point to `records`, unless it is unknown, illegal or dropped by a rule.
    fn aggregate(
        &self,
        metric: &OtlpMetric,
        mut point: DataPoint,
        now: i64,
        identity: &ServiceIdentity,
        records: &mut RecordAggregator,
    ) {
        let value = point.value.take();
        let attributes = AttributeIndex::new(&point.attributes);
        let red = ["Latency", "Error", "Fault"]
            .into_iter()
            .find(|name| name.eq_ignore_ascii_case(&metric.name));
        let (names, source, mut dimensions) = match red {
            Some(name) => (
                vec![name],
                TelemetrySource::take_from(&attributes),
                Dimensions::take_from(&attributes),
            ),
            None => (
                runtime::names(&metric.name, &point.attributes),
                Some(TelemetrySource::RuntimeMetric),
                Dimensions::default(),
            ),
        };
        let source = match source {
            Some(source) if !names.is_empty() => source,
            _ => return self.metrics.skip_point("unknown"),
        };
        let Some(value) = value.and_then(|value| self.to_delta(metric, &point, value, identity))
        else {
            return;
        };
        if let (None, Some(service)) = (dimensions.get(Dimension::Service), &identity.service) {
            dimensions.set(Dimension::Service, &**service);
        }
        self.resolve(&mut dimensions, identity);
        if rules::drops(&self.settings.rules, &dimensions) {
            return self.metrics.skip_point("rule");
        }
        // The limiter never folds a series that a rule has kept or changed.
        let chosen = rules::keeps(&self.settings.rules, &dimensions)
            | rules::replace(&self.settings.rules, &mut dimensions);
        if !dimensions.are_legal() {
            return self.metrics.drop_point(
                "not_ascii",
                "CloudWatch takes only printable ASCII in a dimension",
            );
        }
        let is_whole = red.is_some() && (chosen || !self.fold(&mut dimensions));
        let extra = if is_whole {
            records::extra_fields(&attributes)
        } else {
            Vec::new()
        };
        let seconds = usable_time(point.nanoseconds, now);
        let series = SeriesKey {
            seconds,
            source,
            dimensions: dimensions.into_owned(),
            extra,
        };
        for name in names {
            if !records.add(series.clone(), name, metric.unit, value.clone()) {
                self.metrics
                    .drop_point("malformed", "one metric comes in two kinds");
            }
        }
    }

    /// Turns a cumulative value into its delta, because CloudWatch sums the values that it gets. A
    /// counter's first value gives none.
    fn to_delta(
        &self,
        metric: &OtlpMetric,
        point: &DataPoint,
        value: MetricValue,
        identity: &ServiceIdentity,
    ) -> Option<MetricValue> {
        match value {
            value if !metric.is_cumulative => Some(value),
            MetricValue::Number(_) => {
                let labels: BTreeSet<_> = pairs(&point.attributes)
                    .map(|(key, value)| (key, scalar(value)))
                    .collect();
                let sender = (&identity.service, &identity.pod, point.start_nanoseconds);
                self.totals.delta((sender, &metric.name, labels), value)
            }
            _ => {
                self.metrics
                    .drop_point("cumulative", "histograms must have delta temporality");
                None
            }
        }
    }

    /// Applies the cardinality limiter, and returns whether it folded the series.
    fn fold(&self, dimensions: &mut Dimensions) -> bool {
        let limiter = &self.settings.limiter;
        let original = if limiter.log_dropped_metrics {
            Some(dimensions.clone())
        } else {
            None
        };
        let folded = !limiter.disabled && lock(&self.limiter).fold(dimensions, Instant::now());
        if folded {
            self.metrics.folded_points.inc();
            if let Some(original) = original {
                tracing::debug!("the limiter folded {original}");
            }
        }
        folded
    }

    async fn send(
        &self,
        records: &mut RecordAggregator,
        identity: &ServiceIdentity,
        resource: &[KeyValue],
    ) {
        let mut common = self.entities.fields(identity);
        common.extend(identity.pod.clone().map(|pod| ("K8s.Pod", pod)));
        common.push(("Telemetry.SDK", records::sdk(resource)));
        common.push((
            "Telemetry.Agent",
            concat!("joiner-agent/", env!("CARGO_PKG_VERSION")).to_owned(),
        ));
        common.push(("Version", "1".to_owned()));
        let entity = self.entities.entity(identity);
        let destination = entity.map_or_else(
            || self.destination.clone(),
            |entity| self.destination.with_entity(entity),
        );
        for (number, record) in records.finish(&common).enumerate() {
            self.sink.room().await;
            self.sink.send(&destination, record);
            yield_periodically(number).await;
        }
    }
}

/// Yields now and then, so that the other listeners can run.
pub(crate) async fn yield_periodically(number: usize) {
    if number % POINTS_BETWEEN_YIELDS == POINTS_BETWEEN_YIELDS - 1 {
        tokio::task::yield_now().await;
    }
}

/// Returns a data point's time in seconds. A time that CloudWatch would refuse is replaced by
/// `now`.
pub(crate) fn usable_time(nanoseconds: u64, now: i64) -> i64 {
    let stated = (nanoseconds / 1_000_000_000) as i64;
    if (-13 * 24 * 3600..3600).contains(&(stated - now)) {
        stated
    } else {
        now
    }
}
