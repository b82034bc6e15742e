//! OTLP data points, as readings for CloudWatch.

use joiner_agent_base::emf::MetricValue;
use joiner_agent_base::listen::Refusal;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::metrics::v1::exponential_histogram_data_point::Buckets;
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;
use opentelemetry_proto::tonic::metrics::v1::{
    AggregationTemporality, DataPointFlags, ExponentialHistogramDataPoint, HistogramDataPoint, NumberDataPoint,
};
use serde::Deserialize;

use crate::otlp::{Encoding, Field};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Gauge,
    Sum,
    Histogram,
    Exponential,
}

const KINDS: [(Kind, Field); 4] = [
    (Kind::Gauge, Field(5, "gauge")),
    (Kind::Sum, Field(7, "sum")),
    (Kind::Histogram, Field(9, "histogram")),
    (Kind::Exponential, Field(10, "exponentialHistogram")),
];

/// OTLP's `Metric`, without its data.
#[derive(prost::Message, Deserialize)]
#[serde(default)]
struct Head {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    unit: String,
}

/// What OTLP's kinds of data have beside their points.
#[derive(prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Aggregation {
    #[prost(int32, tag = "2")]
    aggregation_temporality: i32,
    #[prost(bool, tag = "3")]
    is_monotonic: bool,
}

pub struct Metric<'a> {
    pub name: String,
    /// CloudWatch's name for it, if it has one.
    pub unit: &'static str,
    /// Its values only grow, from the start of the process.
    pub is_running_total: bool,
    pub points: Vec<&'a [u8]>,
    kind: Kind,
    encoding: Encoding,
}

pub struct Point {
    pub attributes: Vec<KeyValue>,
    pub start_nanoseconds: u64,
    pub nanoseconds: u64,
    pub reading: Option<MetricValue>,
}

impl<'a> Metric<'a> {
    /// `None` for a summary, which no SDK of Application Signals sends.
    pub fn read(encoding: Encoding, encoded: &'a [u8]) -> Result<Option<Self>, Refusal> {
        for (kind, field) in KINDS {
            if let Some(data) = encoding.parts(encoded, field)?.pop() {
                let (head, aggregation): (Head, Aggregation) =
                    (encoding.decode_head(encoded)?, encoding.decode_head(data)?);
                let cumulative = aggregation.aggregation_temporality == AggregationTemporality::Cumulative as i32;
                let is_running_total = cumulative && (kind != Kind::Sum || aggregation.is_monotonic);
                let points = encoding.parts(data, Field(1, "dataPoints"))?;
                return Ok(Some(Self {
                    unit: unit(&head.unit),
                    name: head.name,
                    is_running_total,
                    points,
                    kind,
                    encoding,
                }));
            }
        }
        Ok(None)
    }

    pub fn point(&self, encoded: &[u8]) -> Result<Point, Refusal> {
        // The three types share their fields' names, and nothing else.
        macro_rules! point {
            ($type:ty, $reading:expr) => {{
                let point: $type = self.encoding.decode(encoded)?;
                let recorded = point.flags & DataPointFlags::NoRecordedValueMask as u32 == 0;
                let start_nanoseconds = point.start_time_unix_nano;
                let nanoseconds = point.time_unix_nano;
                Point {
                    reading: $reading(&point).filter(|_| recorded),
                    attributes: point.attributes,
                    start_nanoseconds,
                    nanoseconds,
                }
            }};
        }
        let point = match self.kind {
            Kind::Gauge | Kind::Sum => point!(NumberDataPoint, number),
            Kind::Histogram => point!(HistogramDataPoint, statistics),
            Kind::Exponential => point!(ExponentialHistogramDataPoint, distribution),
        };
        if point.reading.as_ref().is_none_or(is_possible) { Ok(point) } else { Err(Refusal::Malformed) }
    }
}

/// One that is not would spoil the readings that it is merged with.
fn is_possible(reading: &MetricValue) -> bool {
    match reading {
        MetricValue::Number(number) => number.is_finite(),
        MetricValue::Statistics { sum, min, max, .. } | MetricValue::Distribution { sum, min, max, .. } => {
            [sum, min, max].iter().all(|number| number.is_finite()) && min <= max
        }
    }
}

fn unit(stated: &str) -> &'static str {
    match stated {
        "ms" | "Milliseconds" => "Milliseconds",
        "s" | "Seconds" => "Seconds",
        "us" | "Microseconds" => "Microseconds",
        "By" | "bytes" | "Bytes" => "Bytes",
        "%" | "Percent" => "Percent",
        _ => "",
    }
}

fn number(point: &NumberDataPoint) -> Option<MetricValue> {
    point.value.map(|value| match value {
        Value::AsDouble(number) => MetricValue::Number(number),
        Value::AsInt(number) => MetricValue::Number(number as f64),
    })
}

fn statistics(point: &HistogramDataPoint) -> Option<MetricValue> {
    let count = point.count as f64;
    let sum = point.sum?;
    let min = point.min.unwrap_or(sum / count);
    let max = point.max.unwrap_or(sum / count);
    (point.count > 0).then_some(MetricValue::Statistics { count, sum, min, max })
}

/// Each bucket stands at its middle, or as near to it as a recorded value can have been.
fn distribution(point: &ExponentialHistogramDataPoint) -> Option<MetricValue> {
    let bound = |index: f64| (index * (-f64::from(point.scale)).exp2()).exp2();
    let side = |buckets: &Option<Buckets>, sign: f64| {
        let counts = buckets.iter().flat_map(|it| it.bucket_counts.iter().zip(i64::from(it.offset)..));
        let middle = |index: f64| sign * f64::midpoint(bound(index), bound(index + 1.0));
        counts
            .filter(|(count, _)| **count > 0)
            .map(|(count, index)| (middle(index as f64), *count as f64))
            .collect::<Vec<_>>()
    };
    let mut buckets = side(&point.negative, -1.0);
    buckets.reverse();
    buckets.extend((point.zero_count > 0).then_some((0.0, point.zero_count as f64)));
    buckets.extend(side(&point.positive, 1.0));
    let min = point.min.unwrap_or(buckets.first()?.0);
    let max = point.max.unwrap_or(buckets.last()?.0);
    buckets.iter_mut().for_each(|(value, _)| *value = value.max(min).min(max));
    let sum = point.sum.unwrap_or_else(|| buckets.iter().map(|(value, count)| value * count).sum());
    Some(MetricValue::Distribution { buckets, sum, min, max })
}

/// Makes `total` stand for both. Hands `more` back if they are of different kinds.
pub fn merge(total: &mut MetricValue, more: MetricValue) -> Option<MetricValue> {
    match (total, more) {
        (MetricValue::Number(total), MetricValue::Number(more)) => *total += more,
        (
            MetricValue::Statistics { count, sum, min, max },
            MetricValue::Statistics { count: n, sum: s, min: low, max: high },
        ) => {
            *count += n;
            *sum += s;
            *min = min.min(low);
            *max = max.max(high);
        }
        (
            MetricValue::Distribution { buckets, sum, min, max },
            MetricValue::Distribution { buckets: more, sum: s, min: low, max: high },
        ) => {
            buckets.extend(more);
            *sum += s;
            *min = min.min(low);
            *max = max.max(high);
        }
        (_, more) => return Some(more),
    }
    None
}

/// Joins the buckets that merging has left with the same value.
pub fn tidy(reading: &mut MetricValue) {
    if let MetricValue::Distribution { buckets, .. } = reading {
        buckets.sort_by(|a, b| a.0.total_cmp(&b.0));
        buckets.dedup_by(|next, kept| {
            kept.1 += if next.0 == kept.0 { next.1 } else { 0.0 };
            next.0 == kept.0
        });
    }
}
