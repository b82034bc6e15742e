//! The Helm release that is Karpenter's or already Joiner's, and the values that it has today.

use std::io::Read;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use joiner_apimachinery::json::{entries, namespace};
use serde::Deserialize;
use serde_json::{Value, json};

use super::container::pod_spec;
use super::{installation, items, kind, name, namespace_or_default, of_kind, release, text};

/// A release holds its whole chart. Helm compresses it to fit a Secret of 1 MiB.
const MAX_RELEASE_BYTES: u64 = 64 << 20;

/// A Helm release, by the namespace of its Secrets and its name.
#[derive(Debug, Clone, PartialEq)]
pub struct ReleaseName {
    pub namespace: String,
    pub name: String,
}

pub(super) fn is_joiners(object: &Value) -> bool {
    let is_marked = |it: &Value| it["metadata"]["labels"]["app.kubernetes.io/part-of"] == "joiner";
    is_marked(object) || is_marked(&object["spec"]["template"])
}

/// Returns the workloads of Joiner's chart, Deployments first.
pub(super) fn joiner_workloads(objects: &[Value]) -> impl Iterator<Item = &Value> {
    let workloads = of_kind(objects, "Deployment").chain(of_kind(objects, "DaemonSet"));
    workloads.filter(|it| is_joiners(it))
}

/// Returns the release whose values the switch builds on: Joiner's, or else Karpenter's.
pub fn current_release(objects: &[Value]) -> Option<ReleaseName> {
    let of = |object: &Value| {
        let stated = object["metadata"]["annotations"]["meta.helm.sh/release-namespace"].as_str();
        Some(ReleaseName {
            name: release(object)?.to_owned(),
            namespace: stated.unwrap_or(namespace_or_default(object)).to_owned(),
        })
    };
    let karpenter = || of(&installation::find(objects).first()?.object);
    joiner_workloads(objects).find_map(of).or_else(karpenter)
}

pub(super) fn is_deployed_release(object: &Value) -> bool {
    kind(object) == "Secret"
        && object["type"] == "helm.sh/release.v1"
        && object["metadata"]["labels"]["status"] == "deployed"
}

/// Returns the values that the user gave the current release, if its Secret is among the objects.
pub(super) fn stored_values(objects: &[Value]) -> Option<Value> {
    #[derive(Deserialize)]
    struct Stored {
        #[serde(default)]
        config: Value,
    }

    let wanted = current_release(objects)?;
    let secret = objects.iter().find(|it| {
        is_deployed_release(it)
            && namespace(it) == wanted.namespace
            && it["metadata"]["labels"]["name"] == wanted.name
    })?;
    // Helm encodes the release once, and the API once more.
    let encoded = BASE64_STANDARD.decode(text(&secret["data"]["release"]));
    let packed = BASE64_STANDARD.decode(encoded.ok()?).ok()?;
    let mut json = Vec::new();
    let mut unpacked = GzDecoder::new(&packed[..]).take(MAX_RELEASE_BYTES);
    unpacked.read_to_end(&mut json).ok()?;
    Some(serde_json::from_slice::<Stored>(&json).ok()?.config)
}

/// Works out from Joiner's own objects which signals are on and how its agents are configured. It is
/// for a dump, and for tools that store no release.
pub(super) fn running_values(objects: &[Value]) -> Value {
    let containers = joiner_workloads(objects).map(|it| &pod_spec(it)["containers"][0]);
    let arguments: Vec<_> = containers
        .flat_map(|container| items(&container["args"]).map(text))
        .collect();
    let runs = |component: &str| {
        let lists = arguments.iter().filter_map(|it| it.strip_prefix("--only="));
        lists
            .flat_map(|list| list.split(','))
            .any(|it| it == component)
    };
    let sends_events = runs("cluster") && !arguments.contains(&"--events=false");
    let mut values = json!({
        "containerLogs": {"enabled": runs("logs")},
        "kubernetesEvents": {"enabled": sends_events},
        "containerInsights": {"enabled": runs("metrics")},
        "applicationSignals": {"enabled": runs("traces")},
        "webhook": {"enabled": arguments.contains(&"webhook")},
    });
    let maps = of_kind(objects, "ConfigMap");
    let own = maps.filter(|map| is_joiners(map) && name(map).starts_with("joiner-agent"));
    for (key, file) in own.flat_map(|map| entries(&map["data"])) {
        match key.as_str() {
            "agent.json" => values["agent"]["config"] = file.clone(),
            "prometheus.yaml" => values["agent"]["prometheus"]["config"] = file.clone(),
            _ => {}
        }
    }
    values
}
