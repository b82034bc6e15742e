//! Turns the OTLP metrics of `metrics_collected.otlp` into custom metrics. As in the CloudWatch
//! agent, every attribute of a data point and of its resource is a dimension.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use joiner_agent_base::config::metrics::Unit;
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::{EmfFormat, EmfRecord, MetricSink, MetricValue, custom, is_name};
use joiner_agent_base::host::Host;
use joiner_agent_base::listen::Refusal;
use opentelemetry_proto::tonic::common::v1::KeyValue;

use crate::attributes::{pairs, scalar};
use crate::cumulative::CumulativeTotals;
use crate::listeners::MetricsSection;
use crate::metrics::TraceMetrics;
use crate::otlp::{Encoding, METRICS};
use crate::signals::points::OtlpMetric;
use crate::signals::{usable_time, yield_periodically};

/// This is where the CloudWatch agent writes those of `logs.metrics_collected.otlp`.
const LOG_GROUP: &str = "/aws/cwagent";
const QUEUE_BYTES: usize = 2 << 20;
const MAX_CUMULATIVE_SERIES: NonZeroUsize = NonZeroUsize::new(32_768).unwrap();
const MAX_DIMENSIONS: usize = 30;
/// An attribute with this name and the value `true` asks for a resolution of one second.
const HIGH_RESOLUTION: &str = "aws:StorageResolution";

type Attributes = BTreeMap<String, String>;

/// Sends the metrics that one section of the configuration receives.
pub struct CustomMetrics {
    section: MetricsSection,
    namespace: String,
    appended: Vec<&'static str>,
    rollups: Vec<Vec<String>>,
    host: Arc<Host>,
    totals: CumulativeTotals,
    sink: MetricSink,
    destination: Arc<Destination>,
    metrics: Arc<TraceMetrics>,
}

impl CustomMetrics {
    pub fn new(
        context: &AgentContext,
        section: MetricsSection,
        metrics: Arc<TraceMetrics>,
    ) -> Self {
        let AgentContext { config, host, .. } = context;
        let (namespace, appended, rollups, group) = match section {
            MetricsSection::Metrics => (
                custom::namespace(config),
                custom::appended_keys(config),
                config.metrics.aggregation_dimensions.clone(),
                host.group("otlp"),
            ),
            MetricsSection::Logs => (
                custom::DEFAULT_NAMESPACE,
                Vec::new(),
                Vec::new(),
                LOG_GROUP.to_owned(),
            ),
        };
        Self {
            section,
            namespace: namespace.to_owned(),
            appended,
            rollups,
            host: host.clone(),
            totals: CumulativeTotals::new(MAX_CUMULATIVE_SERIES),
            sink: context
                .sinks
                .sink_for_group("OTLP metrics", &group, QUEUE_BYTES),
            destination: Destination::for_metrics(&group, &host.node),
            metrics,
        }
    }

    /// Sends a record for each data point, and returns how many could not be read.
    pub async fn export(&self, encoding: Encoding, request: &[u8]) -> Result<usize, Refusal> {
        let now = jiff::Timestamp::now().as_second();
        let mut rejected = 0;
        let mut reject = |refusal: Refusal| {
            rejected += 1;
            let detail = "a resource, metric or point cannot be read, or is a summary";
            self.metrics.drop_point(refusal.name(), detail);
        };
        let mut number = 0;
        for group in &encoding.groups(request, METRICS)? {
            let Ok(resource) = group.resource(encoding).map_err(&mut reject) else {
                continue;
            };
            let mut common = texts(&resource);
            common.extend(custom::with_values(&self.appended, &self.host));
            for metric in &group.items {
                let metric = OtlpMetric::read(encoding, metric).and_then(|metric| {
                    let named = metric.filter(|metric| is_name(&metric.name));
                    named.ok_or(Refusal::Malformed)
                });
                let Ok(mut metric) = metric.map_err(&mut reject) else {
                    continue;
                };
                metric.keeps_buckets = self.section == MetricsSection::Metrics;
                for point in &metric.points {
                    number += 1;
                    yield_periodically(number).await;
                    let Ok(point) = metric.point(point).map_err(&mut reject) else {
                        continue;
                    };
                    let mut attributes = texts(&point.attributes);
                    attributes.extend(common.clone());
                    let series = (&metric.name, &attributes, point.start_nanoseconds);
                    let value = match point.value {
                        Some(total) if metric.is_cumulative => self.totals.delta(series, total),
                        value => value,
                    };
                    let Some(value) = value else { continue };
                    let millis = usable_time(point.nanoseconds, now) * 1000;
                    let record = self.record(&metric, attributes, value, millis);
                    self.sink.room().await;
                    self.sink.send(&self.destination, record);
                }
            }
        }
        Ok(rejected)
    }

    fn record(
        &self,
        metric: &OtlpMetric,
        mut attributes: Attributes,
        value: MetricValue,
        millis: i64,
    ) -> EmfRecord {
        let mut record = EmfRecord::new(EmfFormat::Standard, &self.namespace, millis);
        let resolution = attributes.remove(HIGH_RESOLUTION);
        record.high_resolution = resolution.is_some_and(|it| it.eq_ignore_ascii_case("true"));
        attributes.remove(&metric.name);
        for (key, text) in &attributes {
            record.text(key, text);
        }
        // Of too many dimensions, the CloudWatch agent keeps `host` and the first others by name.
        let mut keys: Vec<_> = attributes.into_keys().collect();
        keys.sort_by_key(|key| key != "host");
        keys.truncate(MAX_DIMENSIONS);
        let mut sets = vec![keys];
        sets.extend_from_slice(&self.rollups);
        record.metric(&metric.name, unit(metric), value, &sets);
        record
    }
}

/// Returns the attributes that CloudWatch takes as dimensions.
fn texts(attributes: &[KeyValue]) -> Attributes {
    pairs(attributes)
        .filter_map(|(key, value)| Some((key.to_owned(), scalar(value)?)))
        .filter(|(key, text)| is_name(key) && !text.trim().is_empty())
        .collect()
}

/// Returns CloudWatch's name for a metric's unit, or nothing if it has none.
fn unit(metric: &OtlpMetric) -> &'static str {
    match &*metric.stated_unit {
        "bit" => "Bits",
        "kBy" | "KBy" => "Kilobytes",
        "MBy" => "Megabytes",
        "GBy" => "Gigabytes",
        "By/s" => "Bytes/Second",
        other => Unit::try_from(other.to_owned()).map_or(metric.unit, |unit| unit.0),
    }
}
