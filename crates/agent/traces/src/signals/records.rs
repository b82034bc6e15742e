//! Aggregates the values of one resource into an EMF record for each series.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use joiner_agent_base::emf::{EmfFormat, EmfRecord, MetricValue};
use opentelemetry_proto::tonic::common::v1::KeyValue;

use super::dimensions::{Dimensions, TelemetrySource};
use super::points::{join_equal_buckets, merge};
use crate::attributes::{AttributeIndex, find_text, scalar, truncate};

pub const NAMESPACE: &str = "ApplicationSignals";
/// A record gets at most this many of a data point's attributes that are not dimensions.
const MAX_EXTRA_FIELDS: usize = 32;
const MAX_FIELD_BYTES: usize = 1024;
const RENAMED: [(&str, &str); 5] = [
    ("aws.remote.db.user", "RemoteDbUser"),
    (
        "aws.remote.resource.cfn.primary.identifier",
        "RemoteResourceCfnPrimaryIdentifier",
    ),
    ("aws.remote.resource.account.id", "RemoteResourceAccountId"),
    (
        "aws.remote.resource.account.access_key",
        "RemoteResourceAccountAccessKey",
    ),
    ("aws.remote.resource.region", "RemoteResourceRegion"),
];

/// Identifies an EMF record. Values with the same key are written into the same record.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeriesKey {
    pub seconds: i64,
    pub source: TelemetrySource,
    pub dimensions: Dimensions<'static>,
    pub extra: Vec<(String, String)>,
}

/// Buffers the values of one resource, by series and metric name.
#[derive(Default)]
pub struct RecordAggregator {
    values: BTreeMap<SeriesKey, BTreeMap<&'static str, (&'static str, MetricValue)>>,
    /// An estimate of the memory of all that was added.
    pub bytes: usize,
}

impl RecordAggregator {
    /// Adds a value. Returns false if the series has an earlier value of another kind under this
    /// name.
    pub fn add(
        &mut self,
        series: SeriesKey,
        name: &'static str,
        unit: &'static str,
        value: MetricValue,
    ) -> bool {
        let texts = series
            .dimensions
            .iter()
            .map(|(_, text)| text)
            .chain(series.extra.iter().map(|(_, text)| &**text));
        let buckets = if let MetricValue::Distribution { buckets, .. } = &value {
            size_of_val(&**buckets)
        } else {
            0
        };
        self.bytes += size_of::<SeriesKey>() + texts.map(str::len).sum::<usize>() + buckets;
        match self.values.entry(series).or_default().entry(name) {
            Entry::Occupied(mut earlier) => {
                return merge(&mut earlier.get_mut().1, value).is_none();
            }
            Entry::Vacant(place) => place.insert((unit, value)),
        };
        true
    }

    /// Removes the buffered values and returns their records. Every record gets the `common`
    /// fields.
    pub fn finish(&mut self, common: &[(&'static str, String)]) -> impl Iterator<Item = EmfRecord> {
        std::mem::take(self)
            .values
            .into_iter()
            .map(move |(series, values)| {
                let mut record =
                    EmfRecord::new(EmfFormat::Standard, NAMESPACE, series.seconds * 1000);
                let extra = series.extra.iter().map(|(key, text)| (&**key, &**text));
                let common = common.iter().map(|(key, text)| (*key, &**text));
                let dimensions = series
                    .dimensions
                    .iter()
                    .map(|(dimension, text)| (dimension.name(), text));
                for (key, text) in extra
                    .chain(common)
                    .chain(dimensions)
                    .chain([("Telemetry.Source", series.source.name())])
                {
                    record.text(key, text);
                }
                let sets = series.dimensions.sets(series.source);
                for (name, (unit, mut value)) in values {
                    join_equal_buckets(&mut value);
                    record.metric(name, unit, value, &sets);
                }
                record
            })
    }
}

/// Returns the attributes that are not dimensions, as fields of a record.
pub fn extra_fields(attributes: &AttributeIndex) -> Vec<(String, String)> {
    let field = |(key, value): (&str, &_)| {
        let key = RENAMED
            .iter()
            .find(|(from, _)| *from == key)
            .map_or(key, |(_, to)| to);
        Some((
            truncate(key, 255).to_owned(),
            truncate(&scalar(value)?, MAX_FIELD_BYTES).to_owned(),
        ))
    };
    let mut fields: Vec<_> = attributes
        .remaining()
        .filter_map(field)
        .take(MAX_EXTRA_FIELDS)
        .collect();
    fields.sort_unstable();
    fields
}

/// Returns the field `Telemetry.SDK`: the SDK's name, version and language, and how the service was
/// instrumented.
pub fn sdk(resource: &[KeyValue]) -> String {
    let text = |name| find_text(resource, name);
    let automatic = text("telemetry.auto.version").or(text("telemetry.distro.version"));
    let mode = if automatic.is_some() {
        "Auto"
    } else {
        "Manual"
    };
    let version = automatic.or(text("telemetry.sdk.version"));
    let parts = [
        text("telemetry.sdk.name"),
        version,
        text("telemetry.sdk.language"),
        Some(mode),
    ];
    parts
        .map(|part| truncate(part.unwrap_or("-"), 100).replace(' ', ""))
        .join(",")
}
