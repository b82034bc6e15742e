//! Builds one EMF record, and leaves out whatever would make CloudWatch reject it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use crate::config::MetricFilter;

const MAX_METRICS: usize = 100;
const MAX_KEYS: usize = 30;
const MAX_NUMBERS: usize = 100;
const MAX_NAME_CHARS: usize = 255;
const MAX_VALUE_CHARS: usize = 1024;
/// CloudWatch accepts no number beyond 2^360.
const LARGEST: f64 = 2.348e108;
/// A float holds every whole number up to this one exactly.
const LARGEST_WHOLE: f64 = 9e15;
const RESERVED: [&str; 2] = ["_aws", "CloudWatchMetrics"];
/// The fields that may name a record's Kubernetes namespace.
pub const NAMESPACE_KEYS: [&str; 3] = ["Namespace", "K8s.Namespace", "namespace"];

/// Where a record keeps the directives that tell CloudWatch which metrics to extract.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EmfFormat {
    /// The directives are under `_aws`.
    Standard,
    /// The directives are at the root, with `Version` 0. Container Insights and the queries on its
    /// logs expect this.
    Insights,
}

/// The value of a metric: one number, or a summary of many.
#[derive(Clone, Debug, PartialEq)]
pub enum MetricValue {
    Number(f64),
    Statistics {
        count: f64,
        sum: f64,
        min: f64,
        max: f64,
    },
    /// Each of `buckets` is a value with its count. If there are over 100, neighbours are merged.
    Distribution {
        buckets: Vec<(f64, f64)>,
        sum: f64,
        min: f64,
        max: f64,
    },
}

impl From<f64> for MetricValue {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

fn number(value: f64) -> Option<Value> {
    let whole = value.fract() == 0.0 && value.abs() < LARGEST_WHOLE;
    if whole {
        Some(json!(value as i64))
    } else if value.abs() < LARGEST {
        Some(json!(value))
    } else {
        None
    }
}

impl MetricValue {
    fn into_json(self) -> Option<Value> {
        let statistics = |count: f64, sum, min, max| {
            if count <= 0.0 {
                return None;
            }
            let count = number(count)?;
            Some(json!({
                "Count": count,
                "Sum": number(sum)?,
                "Min": number(min)?,
                "Max": number(max)?,
            }))
        };
        match self {
            Self::Number(value) => number(value),
            Self::Statistics {
                count,
                sum,
                min,
                max,
            } => statistics(count, sum, min, max),
            Self::Distribution {
                mut buckets,
                sum,
                min,
                max,
            } => {
                buckets.retain(|(_, count)| *count > 0.0);
                let mut object =
                    statistics(buckets.iter().map(|(_, count)| count).sum(), sum, min, max)?;
                let buckets = at_most_100(buckets);
                object["Values"] = buckets
                    .iter()
                    .map(|(value, _)| number(*value))
                    .collect::<Option<_>>()?;
                object["Counts"] = buckets
                    .iter()
                    .map(|(_, count)| number(*count))
                    .collect::<Option<_>>()?;
                Some(object)
            }
        }
    }
}

fn at_most_100(mut buckets: Vec<(f64, f64)>) -> Vec<(f64, f64)> {
    if buckets.len() <= MAX_NUMBERS {
        return buckets;
    }
    buckets.sort_by(|a, b| a.0.total_cmp(&b.0));
    let merged = |neighbours: &[(f64, f64)]| {
        let count: f64 = neighbours.iter().map(|(_, count)| count).sum();
        (
            neighbours
                .iter()
                .map(|(value, weight)| value * (weight / count))
                .sum(),
            count,
        )
    };
    buckets
        .chunks(buckets.len().div_ceil(MAX_NUMBERS))
        .map(merged)
        .collect()
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Metric {
    name: String,
    #[serde(skip_serializing_if = "str::is_empty")]
    unit: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    storage_resolution: Option<u8>,
}

#[derive(Clone, Debug)]
struct Declaration {
    sets: Vec<Vec<String>>,
    metrics: Vec<Metric>,
}

/// A log event from which CloudWatch extracts metrics. It has fields, and declares which of them
/// are metrics and which are their dimensions.
#[derive(Clone, Debug)]
pub struct EmfRecord {
    format: EmfFormat,
    namespace: String,
    pub millis: i64,
    /// While this is set, the metrics that are added are stored with a resolution of one second.
    pub high_resolution: bool,
    fields: BTreeMap<String, Value>,
    declarations: Vec<Declaration>,
}

impl EmfRecord {
    /// Starts a record. `namespace` is a CloudWatch namespace, not a Kubernetes one.
    pub fn new(format: EmfFormat, namespace: &str, millis: i64) -> Self {
        Self {
            format,
            namespace: namespace.to_owned(),
            millis,
            high_resolution: false,
            fields: BTreeMap::new(),
            declarations: Vec::new(),
        }
    }

    /// Adds a text field, which a metric may use as a dimension. Empty text is left out.
    pub fn text(&mut self, key: &str, value: &str) -> &mut Self {
        if !value.is_empty() {
            let end = value
                .char_indices()
                .nth(MAX_VALUE_CHARS)
                .map_or(value.len(), |(at, _)| at);
            self.json(key, value[..end].into());
        }
        self
    }

    pub fn json(&mut self, key: &str, value: Value) -> &mut Self {
        self.fields.insert(key.to_owned(), value);
        self
    }

    /// Adds a number without making it a metric. One that CloudWatch would refuse, such as NaN, is
    /// left out.
    pub fn number(&mut self, key: &str, reading: impl Into<MetricValue>) -> &mut Self {
        if let Some(value) = reading.into().into_json() {
            self.json(key, value);
        }
        self
    }

    /// Adds a number and declares it a metric, with each of `sets` as its dimensions. A set is used
    /// only if all its keys have text when the record is sent. An empty `unit` is left out.
    pub fn metric<Set: AsRef<[Key]>, Key: AsRef<str>>(
        &mut self,
        name: &str,
        unit: &'static str,
        reading: impl Into<MetricValue>,
        sets: &[Set],
    ) -> &mut Self {
        self.number(name, reading).declare(name, unit, sets)
    }

    /// Declares the number called `name` a metric, provided that the record has it when it is sent.
    pub fn declare<Set: AsRef<[Key]>, Key: AsRef<str>>(
        &mut self,
        name: &str,
        unit: &'static str,
        sets: &[Set],
    ) -> &mut Self {
        let metric = Metric {
            name: name.to_owned(),
            unit,
            storage_resolution: self.high_resolution.then_some(1),
        };
        let is_same =
            |own: &Vec<String>, set: &Set| own.iter().eq(set.as_ref().iter().map(Key::as_ref));
        let found = self.declarations.iter_mut().find(|declaration| {
            declaration.sets.len() == sets.len()
                && declaration
                    .sets
                    .iter()
                    .zip(sets)
                    .all(|(a, b)| is_same(a, b))
        });
        match found {
            Some(declaration) if declaration.metrics.iter().any(|known| known.name == name) => {}
            Some(declaration) => declaration.metrics.push(metric),
            None => {
                let owned = |set: &Set| {
                    set.as_ref()
                        .iter()
                        .map(|key| key.as_ref().to_owned())
                        .collect()
                };
                self.declarations.push(Declaration {
                    sets: sets.iter().map(owned).collect(),
                    metrics: vec![metric],
                });
            }
        }
        self
    }

    /// Removes every declaration, so that the numbers stay in the log and CloudWatch extracts no
    /// metric.
    pub fn undeclare(&mut self) {
        self.declarations.clear();
    }

    /// Returns the keys of all declared dimension sets.
    pub(super) fn dimension_keys(&self) -> Vec<String> {
        let sets = self.declarations.iter().flat_map(|it| &it.sets);
        sets.flatten().cloned().collect()
    }

    pub fn get_text(&self, key: &str) -> Option<&str> {
        self.fields.get(key)?.as_str()
    }

    pub fn has(&self, key: &str) -> bool {
        self.fields.contains_key(key)
    }

    fn has_reading(&self, name: &str) -> bool {
        let taken = self.format == EmfFormat::Insights && matches!(name, "Timestamp" | "Version");
        is_name(name)
            && !taken
            && self
                .fields
                .get(name)
                .is_some_and(|value| value.is_number() || value.get("Count").is_some())
    }

    /// Returns the dimension sets that the record has every key of and that the filter allows. Keys
    /// are sorted, and no set repeats.
    fn usable_sets<'a>(
        &self,
        declaration: &'a Declaration,
        filter: &MetricFilter,
    ) -> Vec<Vec<&'a str>> {
        let has_text = |key: &str| {
            self.get_text(key)
                .is_some_and(|text| !text.trim().is_empty())
        };
        let mut sets = Vec::new();
        for set in &declaration.sets {
            let mut keys: Vec<_> = set.iter().map(String::as_str).collect();
            keys.sort_unstable();
            keys.dedup();
            let usable = keys
                .iter()
                .all(|key| is_name(key) && has_text(key) && filter.has_dimension(key));
            if usable && keys.len() <= MAX_KEYS && !sets.contains(&keys) {
                sets.push(keys);
            }
        }
        sets
    }

    /// Renders the log event, unless `filter` leaves out the record's namespace or every metric in
    /// it.
    pub fn encode(mut self, filter: &MetricFilter) -> Option<String> {
        if !NAMESPACE_KEYS
            .iter()
            .find_map(|key| self.get_text(key))
            .is_none_or(|name| filter.has_namespace(name))
        {
            return None;
        }
        let mut directives = Vec::new();
        let mut declared = false;
        for declaration in &self.declarations {
            let metrics = declaration
                .metrics
                .iter()
                .filter(|metric| self.has_reading(&metric.name));
            let metrics = metrics
                .inspect(|_| declared = true)
                .filter(|metric| filter.has_metric(&metric.name));
            let metrics: Vec<_> = metrics.collect();
            let sets = self.usable_sets(declaration, filter);
            if sets.is_empty() {
                continue;
            }
            for metrics in metrics.chunks(MAX_METRICS) {
                directives.push(
                    json!({"Namespace": self.namespace, "Dimensions": sets, "Metrics": metrics}),
                );
            }
        }
        let millis = self.millis;
        self.fields
            .retain(|key, _| !RESERVED.contains(&key.as_str()));
        match self.format {
            // The console queries these logs, whether or not metrics come of them.
            EmfFormat::Insights => {
                self.text("Timestamp", &millis.to_string())
                    .text("Version", "0");
                if !directives.is_empty() {
                    self.json("CloudWatchMetrics", directives.into());
                }
            }
            EmfFormat::Standard if directives.is_empty() && declared => return None,
            EmfFormat::Standard if directives.is_empty() => {}
            EmfFormat::Standard => {
                self.json(
                    "_aws",
                    json!({"Timestamp": millis, "CloudWatchMetrics": directives}),
                );
            }
        }
        self.fields.values_mut().for_each(Value::sort_all_objects);
        serde_json::to_string(&self.fields).ok()
    }
}

/// Says whether CloudWatch accepts `name` as the name of a metric or a dimension.
pub fn is_name(name: &str) -> bool {
    let printable = name.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    printable
        && !RESERVED.contains(&name)
        && name.len() <= MAX_NAME_CHARS
        && !name.trim().is_empty()
        && !name.starts_with(':')
}
