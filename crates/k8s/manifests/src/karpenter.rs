//! Recognises a pod of Karpenter's controller, and reads which Lease it uses.

use joiner_apimachinery::json::{self, items, text};
use serde_json::Value;

pub const DEFAULT_LEASE: &str = "karpenter-leader-election";

/// A Karpenter whose container is running.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Karpenter {
    /// The Lease's namespace and name, or `None` if leader election is off.
    pub lease: Option<(String, String)>,
    /// The cluster that it manages, or `None` if the pod does not state it.
    pub cluster_name: Option<String>,
}

impl Karpenter {
    pub fn of(pod: &Value) -> Option<Self> {
        let container = controller(pod).filter(|container| !is_placeholder(container))?;
        let status = items(&pod["status"]["containerStatuses"])
            .find(|status| status["name"] == container["name"])?;
        status["state"].get("running")?;

        let own_namespace = json::namespace(pod);
        let namespace = option(container, "leader-election-namespace").unwrap_or(own_namespace);
        let name = option(container, "leader-election-name").unwrap_or(DEFAULT_LEASE);
        let alone = has_switch(container, "disable-leader-election");
        Some(Self {
            lease: if alone {
                None
            } else {
                Some((namespace.to_owned(), name.to_owned()))
            },
            cluster_name: option(container, "cluster-name").map(str::to_owned),
        })
    }
}

/// Finds Karpenter's container in a pod or a pod template. Joiner's own pods may carry Karpenter's
/// name and variables, so they are ruled out by their `part-of` label.
pub fn controller(pod: &Value) -> Option<&Value> {
    let label = |key: &str| pod["metadata"]["labels"][key].as_str();
    if label("app.kubernetes.io/part-of") == Some("joiner") {
        return None;
    }
    items(&pod["spec"]["containers"]).find(|container| {
        let image = text(&container["image"]);
        let is_named = label("app.kubernetes.io/name") == Some("karpenter")
            && container["name"] == "controller";
        is_named
            || image.contains("karpenter/controller")
            || variable(container, "KARPENTER_SERVICE").is_some()
    })
}

/// Whether Karpenter's container runs Joiner's placeholder image, as it does on kOps.
pub fn is_placeholder(container: &Value) -> bool {
    let mut name_and_digest = text(&container["image"]).split('@');
    name_and_digest
        .next()
        .is_some_and(|name| name.ends_with("-placeholder"))
}

fn variable<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    items(&container["env"]).rfind(|variable| variable["name"] == name)?["value"].as_str()
}

fn words(container: &Value) -> impl Iterator<Item = &str> {
    items(&container["command"])
        .chain(items(&container["args"]))
        .filter_map(Value::as_str)
}

/// Returns the value of one of Karpenter's flags, or else that of the matching environment
/// variable.
pub fn option<'a>(container: &'a Value, flag: &str) -> Option<&'a str> {
    let mut words = words(container);
    while let Some(word) = words.next() {
        match word.trim_start_matches('-').strip_prefix(flag) {
            Some("") => return words.next(),
            Some(rest) if rest.starts_with('=') => return Some(&rest[1..]),
            _ => {}
        }
    }
    variable(container, &flag.to_uppercase().replace('-', "_")).filter(|value| !value.is_empty())
}

/// Says whether one of Karpenter's boolean flags is on.
pub fn has_switch(container: &Value, flag: &str) -> bool {
    words(container).any(|word| word.trim_start_matches('-') == flag)
        || option(container, flag)
            .is_some_and(|value| ["true", "t", "1"].contains(&&*value.to_lowercase()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(container: Value) -> Value {
        json!({
            "metadata": {
                "namespace": "kube-system",
                "labels": {"app.kubernetes.io/name": "karpenter"},
            },
            "spec": {"containers": [{"name": "proxy"}, container]},
            "status": {"containerStatuses": [{"name": "controller", "state": {"running": {}}}]},
        })
    }

    fn lease_with(field: &str, value: Value) -> Option<String> {
        let karpenter = Karpenter::of(&pod(json!({"name": "controller", field: value}))).unwrap();
        karpenter
            .lease
            .map(|(namespace, name)| format!("{namespace}/{name}"))
    }

    #[test]
    fn the_lease_follows_from_flags_and_variables() {
        let env =
            |name: &str, value: &str| lease_with("env", json!([{"name": name, "value": value}]));
        assert_eq!(
            env("LEADER_ELECTION_NAMESPACE", "").unwrap(),
            "kube-system/karpenter-leader-election"
        );
        assert_eq!(env("LEADER_ELECTION_NAME", "x").unwrap(), "kube-system/x");
        assert_eq!(env("DISABLE_LEADER_ELECTION", "True"), None);
        assert_eq!(
            lease_with("args", json!(["--disable-leader-election"])),
            None
        );
        let flags = json!([
            "--leader-election-namespace",
            "a",
            "-leader-election-name=b"
        ]);
        assert_eq!(lease_with("args", flags).unwrap(), "a/b");
    }

    #[test]
    fn joiner_and_a_karpenter_that_does_not_run_are_none() {
        let mut own = pod(json!({"name": "controller"}));
        let mut crashed = own.clone();
        let placeholder =
            pod(json!({"name": "controller", "image": "a/joiner:1-placeholder@sha256:0"}));
        own["metadata"]["labels"]["app.kubernetes.io/part-of"] = "joiner".into();
        crashed["status"]["containerStatuses"][0]["state"] = json!({"waiting": {}});
        assert_eq!(
            [own, crashed, placeholder, json!({})].map(|pod| Karpenter::of(&pod)),
            [None, None, None, None]
        );
    }
}
