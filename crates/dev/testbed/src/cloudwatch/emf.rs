//! Validates records in the embedded metric format. The real CloudWatch stores an invalid record
//! and reports no error.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Map, Value};

const UNITS: &str = "Seconds Microseconds Milliseconds Bytes Kilobytes Megabytes Gigabytes \
                     Terabytes Bits Kilobits Megabits Gigabits Terabits Percent Count \
                     Bytes/Second Kilobytes/Second Megabytes/Second Gigabytes/Second \
                     Terabytes/Second Bits/Second Kilobits/Second Megabits/Second Gigabits/Second \
                     Terabits/Second Count/Second None";

/// One data point of one series.
#[derive(Clone, Debug, PartialEq)]
pub struct Metric {
    pub namespace: String,
    pub name: String,
    /// The unit, which is the text `None` if the record states none.
    pub unit: String,
    pub dimensions: BTreeMap<String, String>,
    pub value: Value,
    pub high_resolution: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "PascalCase")]
struct Directive {
    namespace: String,
    dimensions: Vec<Vec<String>>,
    metrics: Vec<Definition>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "PascalCase")]
struct Definition {
    name: String,
    unit: Option<String>,
    storage_resolution: Option<u8>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "PascalCase")]
struct Statistics {
    count: f64,
    sum: f64,
    min: f64,
    max: f64,
    values: Option<Vec<f64>>,
    counts: Option<Vec<f64>>,
}

macro_rules! require {
    ($holds:expr, $($message:tt)*) => {
        match $holds {
            true => {}
            false => return Err(format!($($message)*)),
        }
    };
}

/// Returns the metrics that CloudWatch would extract. A JSON object that declares none is valid.
pub fn validate(message: &str) -> Result<Vec<Metric>, String> {
    require!(message.len() <= 1_000_000, "the record is over 1 MB");
    let root: Map<String, Value> =
        serde_json::from_str(message).map_err(|error| format!("not an object: {error}"))?;
    let (directives, timestamp) = match (root.get("_aws"), root.get("CloudWatchMetrics")) {
        (None, None) => return Ok(Vec::new()),
        (Some(metadata), None) => (
            &metadata["CloudWatchMetrics"],
            metadata["Timestamp"].as_i64(),
        ),
        (None, Some(directives)) => {
            require!(
                root.get("Version") == Some(&"0".into()),
                "directives at the root need Version \"0\""
            );
            (
                directives,
                root.get("Timestamp")
                    .and_then(|time| time.as_str()?.parse().ok()),
            )
        }
        (Some(_), Some(_)) => return Err("there are directives in both forms".to_owned()),
    };
    require!(
        timestamp.is_some_and(|time| (1e12..1e13).contains(&(time as f64))),
        "no Timestamp in milliseconds"
    );
    let directives = Vec::<Directive>::deserialize(directives)
        .map_err(|error| format!("a directive: {error}"))?;
    require!(!directives.is_empty(), "there is no directive");
    let mut metrics = Vec::new();
    for directive in &directives {
        extract(directive, &root, &mut metrics)?;
    }
    let series: BTreeSet<_> = metrics
        .iter()
        .map(|one| (&one.namespace, &one.name, &one.dimensions))
        .collect();
    require!(
        series.len() == metrics.len(),
        "a series is declared twice, and so counted twice"
    );
    Ok(metrics)
}

fn is_name(name: &str) -> bool {
    name.len() <= 255
        && !name.trim().is_empty()
        && name.chars().all(|letter| (' '..='~').contains(&letter))
}

fn extract(
    directive: &Directive,
    root: &Map<String, Value>,
    metrics: &mut Vec<Metric>,
) -> Result<(), String> {
    let namespace = &directive.namespace;
    require!(
        is_name(namespace) && !namespace.starts_with("AWS/"),
        "{namespace:?} is not a namespace"
    );
    require!(
        (1..=100).contains(&directive.metrics.len()),
        "a directive has 1 to 100 metrics"
    );
    require!(
        !directive.dimensions.is_empty(),
        "a directive has no dimension set"
    );
    let sets: Vec<_> = directive
        .dimensions
        .iter()
        .map(|keys| dimensions(keys, root))
        .collect::<Result<_, _>>()?;
    for Definition {
        name,
        unit,
        storage_resolution,
    } in &directive.metrics
    {
        let unit = unit.as_deref().unwrap_or("None");
        require!(is_name(name), "{name:?} is not a metric's name");
        require!(
            UNITS.split(' ').any(|known| known == unit),
            "{unit:?} is not a unit"
        );
        require!(
            matches!(storage_resolution, None | Some(1 | 60)),
            "StorageResolution is 1 or 60"
        );
        let value = root.get(name).ok_or(format!("{name} has no value"))?;
        check_value(value).map_err(|cause| format!("{name}: {cause}"))?;
        metrics.extend(sets.iter().map(|dimensions| Metric {
            namespace: namespace.clone(),
            name: name.clone(),
            unit: unit.to_owned(),
            dimensions: dimensions.clone(),
            value: value.clone(),
            high_resolution: *storage_resolution == Some(1),
        }));
    }
    Ok(())
}

fn dimensions(
    keys: &[String],
    root: &Map<String, Value>,
) -> Result<BTreeMap<String, String>, String> {
    require!(keys.len() <= 30, "a dimension set has over 30 keys");
    let mut set = BTreeMap::new();
    for key in keys {
        require!(
            is_name(key) && !key.starts_with(':'),
            "{key:?} is not a dimension's name"
        );
        let value = root
            .get(key)
            .and_then(Value::as_str)
            .ok_or(format!("the dimension {key} has no text"))?;
        require!(
            !value.trim().is_empty() && value.chars().count() <= 1024,
            "the dimension {key} is empty or too long"
        );
        require!(
            set.insert(key.clone(), value.to_owned()).is_none(),
            "{key} is twice in a set"
        );
    }
    Ok(set)
}

fn check_value(value: &Value) -> Result<(), String> {
    let numbers = match value {
        Value::Array(_) => Vec::deserialize(value).map_err(|error| error.to_string())?,
        Value::Object(_) => {
            let Statistics {
                count,
                sum,
                min,
                max,
                values,
                counts,
            } = Statistics::deserialize(value).map_err(|error| error.to_string())?;
            require!(
                count > 0.0 && min <= max && sum.abs() < 2_f64.powi(360),
                "the statistics are impossible"
            );
            require!(
                values.as_ref().map(Vec::len) == counts.as_ref().map(Vec::len),
                "Values and Counts differ"
            );
            let total = counts.map_or(count, |counts| counts.iter().sum());
            require!(
                (total - count).abs() <= count * 1e-9,
                "Counts do not add up to Count"
            );
            values.unwrap_or(vec![min, max])
        }
        _ => vec![value.as_f64().ok_or("it is not a number")?],
    };
    require!(
        (1..=100).contains(&numbers.len()),
        "an array has 1 to 100 numbers"
    );
    require!(
        numbers.iter().all(|number| number.abs() <= 2_f64.powi(360)),
        "a number is out of range"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_broken_rule_is_found() {
        let directive = json!({
            "Namespace": "n",
            "Dimensions": [["d"], []],
            "Metrics": [{"Name": "m", "Unit": "Count"}],
        });
        let good = json!({
            "_aws": {"Timestamp": 1_800_000_000_000_i64, "CloudWatchMetrics": [directive]},
            "d": "x",
            "m": 1,
        });
        assert_eq!(validate(&good.to_string()).unwrap().len(), 2);
        for (place, value) in [
            ("/d", json!(1)),
            ("/d", json!("")),
            ("/m", json!("1")),
            ("/m", json!(vec![1; 101])),
            (
                "/m",
                json!({"Count": 2, "Sum": 1, "Min": 1, "Max": 1, "Values": [1], "Counts": [1]}),
            ),
            ("/_aws/Timestamp", json!(1_800_000_000)),
            ("/_aws/CloudWatchMetrics/0/Dimensions/1", json!(["d"])),
            (
                "/_aws/CloudWatchMetrics/0/Metrics/0/Unit",
                json!("Millicores"),
            ),
            ("/_aws/CloudWatchMetrics/0/Metrics/0/Name", json!("other")),
        ] {
            let mut record = good.clone();
            *record.pointer_mut(place).unwrap() = value;
            assert!(validate(&record.to_string()).is_err(), "{record}");
        }
    }
}
