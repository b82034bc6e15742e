//! Gathers one resource's readings into a record for each series.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use joiner_agent_base::emf::{EmfFormat, EmfRecord, MetricValue};
use opentelemetry_proto::tonic::common::v1::KeyValue;

use super::dimensions::Dimensions;
use super::points::{merge, tidy};
use crate::attributes::{Attributes, cut, find_text, scalar};

const NAMESPACE: &str = "ApplicationSignals";
/// Of a point's attributes that are no dimension.
const MAX_EXTRA_FIELDS: usize = 32;
const MAX_FIELD_BYTES: usize = 1024;
const RENAMED: [(&str, &str); 5] = [
    ("aws.remote.db.user", "RemoteDbUser"),
    ("aws.remote.resource.cfn.primary.identifier", "RemoteResourceCfnPrimaryIdentifier"),
    ("aws.remote.resource.account.id", "RemoteResourceAccountId"),
    ("aws.remote.resource.account.access_key", "RemoteResourceAccountAccessKey"),
    ("aws.remote.resource.region", "RemoteResourceRegion"),
];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    pub seconds: i64,
    /// `Telemetry.Source`
    pub source: &'static str,
    pub dimensions: Dimensions<'static>,
    pub extra: Vec<(String, String)>,
}

#[derive(Default)]
pub struct Records {
    readings: BTreeMap<Series, BTreeMap<&'static str, (&'static str, MetricValue)>>,
    /// Roughly, of all that was added.
    pub bytes: usize,
}

impl Records {
    /// Returns whether the reading fits the series' earlier ones.
    pub fn add(&mut self, series: Series, name: &'static str, unit: &'static str, reading: MetricValue) -> bool {
        let texts = series.dimensions.iter().map(|(_, text)| text).chain(series.extra.iter().map(|(_, text)| &**text));
        let buckets =
            if let MetricValue::Distribution { buckets, .. } = &reading { size_of_val(&**buckets) } else { 0 };
        self.bytes += size_of::<Series>() + texts.map(str::len).sum::<usize>() + buckets;
        match self.readings.entry(series).or_default().entry(name) {
            Entry::Occupied(mut earlier) => return merge(&mut earlier.get_mut().1, reading).is_none(),
            Entry::Vacant(place) => place.insert((unit, reading)),
        };
        true
    }

    /// Takes them out. Every record gets the `common` fields.
    pub fn finish(&mut self, common: &[(&'static str, String)]) -> impl Iterator<Item = EmfRecord> {
        std::mem::take(self).readings.into_iter().map(move |(series, readings)| {
            let mut record = EmfRecord::new(EmfFormat::Standard, NAMESPACE, series.seconds * 1000);
            let extra = series.extra.iter().map(|(key, text)| (&**key, &**text));
            let common = common.iter().map(|(key, text)| (*key, &**text));
            let dimensions = series.dimensions.iter().map(|(dimension, text)| (dimension.name(), text));
            for (key, text) in extra.chain(common).chain(dimensions).chain([("Telemetry.Source", series.source)]) {
                record.text(key, text);
            }
            let sets = series.dimensions.sets(series.source);
            for (name, (unit, mut reading)) in readings {
                tidy(&mut reading);
                record.metric(name, unit, reading, &sets);
            }
            record
        })
    }
}

/// The attributes that have no other place.
pub fn extra_fields(attributes: &Attributes) -> Vec<(String, String)> {
    let field = |(key, value): (&str, &_)| {
        let key = RENAMED.iter().find(|(from, _)| *from == key).map_or(key, |(_, to)| to);
        Some((cut(key, 255).to_owned(), cut(&scalar(value)?, MAX_FIELD_BYTES).to_owned()))
    };
    let mut fields: Vec<_> = attributes.leftovers().filter_map(field).take(MAX_EXTRA_FIELDS).collect();
    fields.sort_unstable();
    fields
}

/// `Telemetry.SDK`: name, version, language, and how the service was instrumented.
pub fn sdk(resource: &[KeyValue]) -> String {
    let text = |name| find_text(resource, name);
    let automatic = text("telemetry.auto.version").or(text("telemetry.distro.version"));
    let mode = if automatic.is_some() { "Auto" } else { "Manual" };
    let version = automatic.or(text("telemetry.sdk.version"));
    let parts = [text("telemetry.sdk.name"), version, text("telemetry.sdk.language"), Some(mode)];
    parts.map(|part| cut(part.unwrap_or("-"), 100).replace(' ', "")).join(",")
}
