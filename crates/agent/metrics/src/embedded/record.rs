//! Validates a record that an EMF client has sent, and applies the metric filters to it.

use std::borrow::Cow;

use joiner_agent_base::config::{MetricFilter, check_group_name};
use joiner_agent_base::emf::NAMESPACE_KEYS;
use joiner_k8s_client::json::sorted;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

/// An entry of a record's `CloudWatchMetrics`, which declares metrics and their dimension sets.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct MetricDirective<'a> {
    #[serde(rename = "Namespace")]
    _namespace: &'a str,
    #[serde(default, borrow)]
    dimensions: Vec<Vec<&'a str>>,
    #[serde(borrow)]
    metrics: Vec<MetricDefinition<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct MetricDefinition<'a> {
    name: &'a str,
}

/// A record that was received, with the log group, stream and time that it names.
#[derive(Debug, PartialEq)]
pub struct ReceivedRecord {
    pub group: Option<String>,
    pub stream: Option<String>,
    pub millis: Option<i64>,
    /// The record as it was received, unless a filter has changed it. It is `None` if its
    /// Kubernetes namespace is filtered out.
    pub message: Option<String>,
}

/// Joins the lines of a datagram if together they are one record. JSON has line breaks only between
/// its tokens, so spaces can take their place.
pub fn on_one_line(datagram: &[u8]) -> Cow<'_, [u8]> {
    let datagram = datagram.trim_ascii();
    if !datagram.contains(&b'\n') || serde_json::from_slice::<IgnoredAny>(datagram).is_err() {
        return datagram.into();
    }
    let spaced = |byte: &u8| if b"\r\n".contains(byte) { b' ' } else { *byte };
    datagram.iter().map(spaced).collect()
}

/// Reads and filters a record. A record that declares no metrics is a structured log, and is
/// accepted too.
pub fn parse(line: &[u8], filter: &MetricFilter) -> Result<ReceivedRecord, &'static str> {
    let text = str::from_utf8(line).map_err(|_| "a line is not UTF-8")?;
    let mut root: Map<String, Value> =
        serde_json::from_str(text).map_err(|_| "a line is not a JSON object")?;
    let metadata = root.get("_aws").unwrap_or(&Value::Null);
    let name = |own: &str, older| {
        metadata[own]
            .as_str()
            .or_else(|| root.get(older)?.as_str())
            .filter(|name| !name.is_empty())
            .map(String::from)
    };
    let group = name("LogGroupName", "log_group_name");
    let stream = name("LogStreamName", "log_stream_name");
    group
        .as_deref()
        .map(check_group_name)
        .transpose()
        .map_err(|_| "a record's log group has an illegal name")?;
    let millis = metadata["Timestamp"].as_i64();
    let namespace = NAMESPACE_KEYS
        .iter()
        .find_map(|key| root.get(*key)?.as_str());
    let wanted = namespace.is_none_or(|namespace| filter.has_namespace(namespace));
    let directives = match root.get_mut("_aws") {
        Some(metadata) if millis.is_some() => metadata.get_mut("CloudWatchMetrics"),
        Some(_) => return Err("a record's _aws has no Timestamp"),
        None => root.get_mut("CloudWatchMetrics"),
    };
    let changed = match directives {
        Some(directives) => {
            apply_filter(directives, filter).ok_or("a record's CloudWatchMetrics are malformed")?
        }
        None => false,
    };
    if changed {
        let is_empty = |directives: &Value| directives.as_array().is_some_and(Vec::is_empty);
        root.retain(|key, value| match key.as_str() {
            "_aws" => !is_empty(&value["CloudWatchMetrics"]),
            key => key != "CloudWatchMetrics" || !is_empty(value),
        });
    }
    let message = match (wanted, changed) {
        (false, _) => None,
        (true, true) => Some(sorted(Value::Object(root)).to_string()),
        (true, false) => Some(text.to_owned()),
    };
    Ok(ReceivedRecord {
        group,
        stream,
        millis,
        message,
    })
}

/// Removes the metrics and dimension sets that the filter excludes, and returns whether there were
/// any. Returns `None` if a directive is malformed.
fn apply_filter(directives: &mut Value, filter: &MetricFilter) -> Option<bool> {
    let mut changed = false;
    for mut directive in std::mem::take(directives.as_array_mut()?) {
        let MetricDirective {
            dimensions,
            metrics,
            ..
        } = MetricDirective::deserialize(directive.as_object()?).ok()?;
        let sets: Vec<_> = dimensions
            .iter()
            .map(|set| set.iter().all(|key| filter.has_dimension(key)))
            .collect();
        let metrics: Vec<_> = metrics
            .iter()
            .map(|metric| filter.has_metric(metric.name))
            .collect();
        let mut emptied = false;
        for (key, kept) in [("Dimensions", sets), ("Metrics", metrics)] {
            if !kept.contains(&false) {
                continue;
            }
            changed = true;
            emptied = emptied || !kept.contains(&true);
            let mut kept = kept.into_iter();
            directive[key]
                .as_array_mut()?
                .retain(|_| kept.next() == Some(true));
        }
        if !emptied {
            directives.as_array_mut()?.push(directive);
        }
    }
    Some(changed)
}
