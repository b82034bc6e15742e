//! Reading Kubernetes objects as plain JSON. Whatever is absent or of the wrong type reads as empty.

use serde_json::Value;

const SUFFIXES: [(&str, f64); 12] = [
    ("Ki", (1u64 << 10) as f64),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
    ("Pi", (1u64 << 50) as f64),
    ("Ei", (1u64 << 60) as f64),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("E", 1e18),
];
/// These divide, since 0.001 is no exact float.
const FRACTIONS: [(&str, f64); 3] = [("m", 1e3), ("u", 1e6), ("n", 1e9)];

#[inline]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Seconds since 1970.
pub fn seconds(time: &Value) -> Option<i64> {
    Some(time.as_str()?.parse::<jiff::Timestamp>().ok()?.as_second())
}

/// The status of a condition: `True`, `False`, `Unknown` or nothing.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a str {
    let found = items(&object["status"]["conditions"]).find(|condition| condition["type"] == kind);
    found.map_or("", |condition| text(&condition["status"]))
}

/// `250m` is 0.25 and `1Ki` is 1024.
pub fn quantity(text: &str) -> Option<f64> {
    let before = |suffix| text.strip_suffix(suffix)?.parse::<f64>().ok();
    let multiple = || SUFFIXES.iter().find_map(|(suffix, factor)| Some(before(suffix)? * factor));
    let fraction = || FRACTIONS.iter().find_map(|(suffix, divisor)| Some(before(suffix)? / divisor));
    text.parse().ok().or_else(multiple).or_else(fraction).filter(|amount: &f64| amount.is_finite())
}

/// The reference to an object's controller, or else to its first owner.
pub fn owner(object: &Value) -> Option<&Value> {
    let owners = || items(&object["metadata"]["ownerReferences"]);
    owners().find(|owner| owner["controller"] == true).or_else(|| owners().next())
}

/// The kind and name of a pod's workload, told from the pod alone. A pod without an owner is its own.
pub fn workload(pod: &Value) -> (&str, &str) {
    let metadata = &pod["metadata"];
    let owner = owner(pod).filter(|owner| owner["kind"] != "Node");
    let Some(owner) = owner else { return ("Pod", text(&metadata["name"])) };
    joiner_k8s_client::workload_of(text(&owner["kind"]), text(&owner["name"]), |key| metadata["labels"][key].as_str())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn quantities_are_read_in_every_notation() {
        let read = ["2", "350m", "1.5Ki", "1e3", "1E", "3M", "NaN", "Mi", "1x", ""].map(quantity);
        let known = [2.0, 0.35, 1536.0, 1000.0, 1e18, 3e6].map(Some);
        assert_eq!((&read[..6], &read[6..]), (&known[..], &[None; 4][..]));
    }

    #[test]
    fn a_workload_is_told_from_the_owner_and_the_hash() {
        for (kind, name, expected) in [
            ("ReplicaSet", "my-web-5d9c", ("Deployment", "my-web")),
            ("ReplicaSet", "my-web", ("ReplicaSet", "my-web")),
            ("Job", "nightly-29000000", ("CronJob", "nightly")),
            ("Job", "migrate-2", ("Job", "migrate-2")),
            ("StatefulSet", "db", ("StatefulSet", "db")),
            ("Node", "a", ("Pod", "p")),
        ] {
            let owners = json!([{"kind": kind, "name": name}]);
            let labels = json!({"pod-template-hash": "5d9c"});
            let pod = json!({"metadata": {"name": "p", "labels": labels, "ownerReferences": owners}});
            assert_eq!(workload(&pod), expected);
        }
    }
}
