//! Converts OTLP data points into the values of CloudWatch metrics.

use joiner_agent_base::emf::MetricValue;
use joiner_agent_base::listen::Refusal;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::metrics::v1::exponential_histogram_data_point::Buckets;
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;
use opentelemetry_proto::tonic::metrics::v1::{
    AggregationTemporality, DataPointFlags, ExponentialHistogramDataPoint, HistogramDataPoint,
    NumberDataPoint,
};
use serde::Deserialize;

use crate::otlp::{Encoding, Field};

#[derive(Clone, Copy, PartialEq)]
enum MetricKind {
    Gauge,
    Sum,
    Histogram,
    Exponential,
}

const KINDS: [(MetricKind, Field); 4] = [
    (MetricKind::Gauge, Field(5, "gauge")),
    (MetricKind::Sum, Field(7, "sum")),
    (MetricKind::Histogram, Field(9, "histogram")),
    (MetricKind::Exponential, Field(10, "exponentialHistogram")),
];

/// OTLP's `Metric` message, without its data.
#[derive(prost::Message, Deserialize)]
#[serde(default)]
struct MetricHeader {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    unit: String,
}

/// The fields that OTLP's sums and histograms have beside their data points.
#[derive(prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Aggregation {
    #[prost(int32, tag = "2")]
    #[serde(alias = "aggregation_temporality", deserialize_with = "temporality")]
    aggregation_temporality: i32,
    #[prost(bool, tag = "3")]
    #[serde(alias = "is_monotonic")]
    is_monotonic: bool,
}

/// Reads a temporality, which JSON may give by its number or by its name.
fn temporality<'de, D: serde::Deserializer<'de>>(json: D) -> Result<i32, D::Error> {
    let stated = <&serde_json::value::RawValue>::deserialize(json)?.get();
    AggregationTemporality::from_str_name(stated.trim_matches('"'))
        .map_or_else(|| stated.parse(), |named| Ok(named as i32))
        .map_err(serde::de::Error::custom)
}

/// An OTLP metric whose data points are still encoded.
pub struct OtlpMetric<'a> {
    pub name: String,
    /// CloudWatch's name for the unit, which is empty if it has none.
    pub unit: &'static str,
    /// The unit as the SDK spelt it.
    pub stated_unit: String,
    /// Whether a histogram with explicit bounds keeps its buckets, and not only its statistics.
    pub keeps_buckets: bool,
    /// Whether each value is a total since the process started, and not a delta or a gauge.
    pub is_cumulative: bool,
    pub points: Vec<&'a [u8]>,
    kind: MetricKind,
    encoding: Encoding,
}

/// One decoded data point. It has no value if the SDK recorded none.
pub struct DataPoint {
    pub attributes: Vec<KeyValue>,
    pub start_nanoseconds: u64,
    pub nanoseconds: u64,
    pub value: Option<MetricValue>,
}

impl<'a> OtlpMetric<'a> {
    /// Reads a metric. Returns `None` for a summary, which no SDK of Application Signals sends.
    pub fn read(encoding: Encoding, encoded: &'a [u8]) -> Result<Option<Self>, Refusal> {
        for (kind, field) in KINDS {
            if let Some(data) = encoding.parts(encoded, field)?.pop() {
                let head: MetricHeader = encoding.decode_head(encoded)?;
                let aggregation: Aggregation = encoding.decode_head(data)?;
                let cumulative = aggregation.aggregation_temporality
                    == AggregationTemporality::Cumulative as i32;
                let is_cumulative =
                    cumulative && (kind != MetricKind::Sum || aggregation.is_monotonic);
                let points = encoding.parts(data, Field(1, "dataPoints"))?;
                return Ok(Some(Self {
                    unit: unit(&head.unit),
                    stated_unit: head.unit,
                    keeps_buckets: false,
                    name: head.name,
                    is_cumulative,
                    points,
                    kind,
                    encoding,
                }));
            }
        }
        Ok(None)
    }

    pub fn point(&self, encoded: &[u8]) -> Result<DataPoint, Refusal> {
        // This is a macro because the three types of data point share their field names, but no
        // trait.
        macro_rules! point {
            ($type:ty, $value:expr) => {{
                let point: $type = self.encoding.decode(encoded)?;
                let recorded = point.flags & DataPointFlags::NoRecordedValueMask as u32 == 0;
                let start_nanoseconds = point.start_time_unix_nano;
                let nanoseconds = point.time_unix_nano;
                DataPoint {
                    value: if recorded { $value(&point) } else { None },
                    attributes: point.attributes,
                    start_nanoseconds,
                    nanoseconds,
                }
            }};
        }
        let point = match self.kind {
            MetricKind::Gauge | MetricKind::Sum => point!(NumberDataPoint, number),
            MetricKind::Histogram if self.keeps_buckets => point!(HistogramDataPoint, bucketed),
            MetricKind::Histogram => point!(HistogramDataPoint, statistics),
            MetricKind::Exponential => point!(ExponentialHistogramDataPoint, distribution),
        };
        if point.value.as_ref().is_none_or(is_possible) {
            Ok(point)
        } else {
            Err(Refusal::Malformed)
        }
    }
}

/// Says whether a value is finite and consistent. Any other would spoil the values that it is
/// merged with.
fn is_possible(value: &MetricValue) -> bool {
    match value {
        MetricValue::Number(number) => number.is_finite(),
        MetricValue::Statistics { sum, min, max, .. }
        | MetricValue::Distribution { sum, min, max, .. } => {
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
    (point.count > 0).then_some(MetricValue::Statistics {
        count,
        sum,
        min,
        max,
    })
}

/// Converts a histogram with explicit bounds. Each bucket is represented by its midpoint, and the
/// two open ones by their bound.
fn bucketed(point: &HistogramDataPoint) -> Option<MetricValue> {
    let bounds = &point.explicit_bounds;
    if bounds.is_empty() || point.bucket_counts.len() != bounds.len() + 1 {
        return statistics(point);
    }
    let middle = |index: usize| {
        let upper = bounds[index.min(bounds.len() - 1)];
        f64::midpoint(bounds[index.saturating_sub(1)], upper)
    };
    let counts = point.bucket_counts.iter().enumerate();
    let buckets: Vec<_> = counts
        .filter(|(_, count)| **count > 0)
        .map(|(index, count)| (middle(index), *count as f64))
        .collect();
    let (lowest, highest) = (buckets.first()?.0, buckets.last()?.0);
    Some(MetricValue::Distribution {
        sum: point.sum?,
        min: point.min.unwrap_or(lowest),
        max: point.max.unwrap_or(highest),
        buckets,
    })
}

/// Converts an exponential histogram. Each bucket is represented by its midpoint, clamped to the
/// recorded minimum and maximum.
fn distribution(point: &ExponentialHistogramDataPoint) -> Option<MetricValue> {
    let bound = |index: f64| (index * (-f64::from(point.scale)).exp2()).exp2();
    let side = |buckets: &Option<Buckets>, sign: f64| {
        let counts = buckets
            .iter()
            .flat_map(|it| it.bucket_counts.iter().zip(i64::from(it.offset)..));
        let middle = |index: f64| sign * f64::midpoint(bound(index), bound(index + 1.0));
        counts
            .filter(|(count, _)| **count > 0)
            .map(|(count, index)| (middle(index as f64), *count as f64))
            .collect::<Vec<_>>()
    };
    let mut buckets = side(&point.negative, -1.0);
    buckets.reverse();
    if point.zero_count > 0 {
        buckets.push((0.0, point.zero_count as f64));
    }
    buckets.extend(side(&point.positive, 1.0));
    let min = point.min.unwrap_or(buckets.first()?.0);
    let max = point.max.unwrap_or(buckets.last()?.0);
    buckets
        .iter_mut()
        .for_each(|(value, _)| *value = value.max(min).min(max));
    let sum = point
        .sum
        .unwrap_or_else(|| buckets.iter().map(|(value, count)| value * count).sum());
    Some(MetricValue::Distribution {
        buckets,
        sum,
        min,
        max,
    })
}

/// Adds `more` to `total`. If the two are of different kinds, it returns `more` and changes
/// nothing.
pub fn merge(total: &mut MetricValue, more: MetricValue) -> Option<MetricValue> {
    match (total, more) {
        (MetricValue::Number(total), MetricValue::Number(more)) => *total += more,
        (
            MetricValue::Statistics {
                count,
                sum,
                min,
                max,
            },
            MetricValue::Statistics {
                count: n,
                sum: s,
                min: low,
                max: high,
            },
        ) => {
            *count += n;
            *sum += s;
            *min = min.min(low);
            *max = max.max(high);
        }
        (
            MetricValue::Distribution {
                buckets,
                sum,
                min,
                max,
            },
            MetricValue::Distribution {
                buckets: more,
                sum: s,
                min: low,
                max: high,
            },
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

/// Sorts a distribution's buckets, and joins those that merging has left with the same value.
pub fn join_equal_buckets(value: &mut MetricValue) {
    if let MetricValue::Distribution { buckets, .. } = value {
        buckets.sort_by(|a, b| a.0.total_cmp(&b.0));
        buckets.dedup_by(|next, kept| {
            kept.1 += if next.0 == kept.0 { next.1 } else { 0.0 };
            next.0 == kept.0
        });
    }
}
