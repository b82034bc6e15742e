//! A metric as an alarm names it, and whether a record would give it data.

use std::collections::BTreeMap;
use std::fmt;

use joiner_k8s_client::json::{items, text};
use serde_json::Value;

use super::{EmfRecord, NAMESPACE_KEYS};
use crate::config::MetricFilter;

/// One CloudWatch metric, or the metrics that a Metrics Insights query selects.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MetricQuery {
    pub namespace: String,
    pub name: String,
    /// Each dimension that the metric must have, with its value if the query fixes one.
    pub dimensions: BTreeMap<String, Option<String>>,
    /// The metric may have further dimensions.
    pub is_open: bool,
}

impl MetricQuery {
    pub fn value(&self, key: &str) -> Option<&str> {
        self.dimensions.get(key)?.as_deref()
    }

    fn accepts(&self, set: &[&str]) -> bool {
        (self.is_open || set.len() == self.dimensions.len())
            && self.dimensions.keys().all(|key| set.contains(&&**key))
    }

    /// Says whether CloudWatch would extract this metric from a record like `record`, whatever the
    /// values of its dimensions are.
    pub fn is_fed_by(&self, mut record: EmfRecord, filter: &MetricFilter) -> bool {
        for key in record.dimension_keys() {
            record.text(&key, "any");
        }
        let namespace = NAMESPACE_KEYS.iter().find_map(|key| self.value(key));
        if namespace.is_some_and(|namespace| !filter.has_namespace(namespace)) {
            return false;
        }
        let encoded = record.encode(&filter.for_any_namespace());
        let event: Value = serde_json::from_str(&encoded.unwrap_or_default()).unwrap_or_default();
        let directives = [&event, &event["_aws"]].map(|it| items(&it["CloudWatchMetrics"]));
        directives.into_iter().flatten().any(|directive| {
            let mut sets = items(&directive["Dimensions"]);
            directive["Namespace"] == self.namespace
                && items(&directive["Metrics"]).any(|metric| metric["Name"] == self.name)
                && sets.any(|set| self.accepts(&Vec::from_iter(items(set).map(text))))
        })
    }
}

impl fmt::Display for MetricQuery {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let dimensions = self.dimensions.iter().map(|(key, value)| match value {
            Some(value) => format!("{key}={value}"),
            None => key.clone(),
        });
        let dimensions = Vec::from_iter(dimensions).join(", ");
        write!(out, "{} {}{{{dimensions}}}", self.namespace, self.name)
    }
}
