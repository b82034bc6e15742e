//! Builds the Helm values with which Joiner's chart takes the place of Karpenter's release.

use joiner_apimachinery::json;
use serde_json::{Value, json};

use super::chart::{ChartValues, SIGNALS};
use super::{Installation, items, kops, name, namespace_or_default, of_kind, release, text};

/// Each of Karpenter's flags, with its key under the chart's `settings`.
const SETTINGS: [(&str, &str); 18] = [
    ("cluster-name", "clusterName"),
    ("cluster-endpoint", "clusterEndpoint"),
    ("cluster-ca-bundle", "clusterCABundle"),
    ("interruption-queue", "interruptionQueue"),
    ("batch-idle-duration", "batchIdleDuration"),
    ("batch-max-duration", "batchMaxDuration"),
    ("preference-policy", "preferencePolicy"),
    ("min-values-policy", "minValuesPolicy"),
    ("reserved-enis", "reservedENIs"),
    ("ami-refresh-interval", "amiRefreshInterval"),
    ("subnet-refresh-interval", "subnetRefreshInterval"),
    ("vm-memory-overhead-percent", "vmMemoryOverheadPercent"),
    ("ignore-dra-requests", "ignoreDRARequests"),
    ("eks-control-plane", "eksControlPlane"),
    ("isolated-vpc", "isolatedVPC"),
    ("enable-zonal-shift", "enableZonalShift"),
    ("disable-dry-run", "disableDryRun"),
    (
        "disable-cluster-state-observability",
        "disableClusterStateObservability",
    ),
];
/// The entries of [`SETTINGS`] before this index are strings. The others are numbers or booleans.
const FIRST_TYPED: usize = 11;
/// The environment variables that are carried over in another way, or that either chart sets by
/// itself.
const ACCOUNTED_FOR: &str = "FEATURE_GATES AWS_FEATURE_GATES SCHEDULER_CONFIG \
                             LEADER_ELECTION_NAME LEADER_ELECTION_NAMESPACE
    DISABLE_LEADER_ELECTION AWS_REGION LOG_LEVEL LOG_OUTPUT_PATHS LOG_ERROR_OUTPUT_PATHS \
                             METRICS_PORT HEALTH_PROBE_PORT
    KARPENTER_SERVICE KUBERNETES_MIN_VERSION SYSTEM_NAMESPACE MEMORY_LIMIT CPU_REQUESTS \
                             ENABLE_PROFILING
    DISABLE_CONTROLLER_WARMUP";

/// Returns the names of Karpenter's environment variables that the chart values do not carry over.
pub(super) fn not_carried(karpenter: &Installation) -> Vec<&str> {
    let is_carried = |variable: &&Value| {
        let name = text(&variable["name"]);
        let is_setting = SETTINGS
            .iter()
            .any(|(flag, _)| flag.to_uppercase().replace('-', "_") == name);
        is_setting && variable["valueFrom"].is_null()
            || ACCOUNTED_FOR.split_whitespace().any(|known| known == name)
            || karpenter.managed_by_kops && kops::ROLE_VARIABLES.contains(&name)
    };
    items(&karpenter.container["env"])
        .filter(|it| !is_carried(it))
        .map(|it| text(&it["name"]))
        .collect()
}

/// Returns the chart values. Logs, metrics and traces start disabled, so that switching the
/// controller changes nothing else. Once Joiner is `installed`, they stay as they are.
pub(super) fn values(
    karpenter: Option<&Installation>,
    installed: Option<&ChartValues>,
    objects: &[Value],
) -> Value {
    let has_namespace = objects.iter().any(|object| match super::kind(object) {
        "Namespace" => name(object) == "amazon-cloudwatch",
        _ => namespace_or_default(object) == "amazon-cloudwatch",
    });
    let mut values = match installed {
        Some(_) => json!({}),
        None => json!({
            "crds": {"observability": false},
            "agent": {"createNamespace": !has_namespace},
        }),
    };
    for part in SIGNALS.into_iter().chain(["webhook"]) {
        values[part] = json!({"enabled": installed.is_some_and(|it| it.is_on(part))});
    }
    let Some(karpenter) = karpenter else {
        return values;
    };
    if karpenter.managed_by_kops {
        values["crds"]["nodes"] = false.into();
    } else {
        take_over_release(karpenter, objects, &mut values);
    }
    values["settings"] = settings(karpenter);
    if let Some(lease) = &karpenter.lease {
        values["leaderElection"] = json!(lease);
    }
    for (flag, key) in [("aws-region", "region"), ("log-level", "logLevel")] {
        if let Some(value) = karpenter.option(flag) {
            values[key] = value.into();
        }
    }
    values
}

/// Adds the values by which the chart replaces the objects of Karpenter's release.
fn take_over_release(karpenter: &Installation, objects: &[Value], values: &mut Value) {
    // A Deployment's selector is immutable, so the chart must keep Karpenter's names.
    let selector = &karpenter.object["spec"]["selector"]["matchLabels"];
    values["nameOverride"] = selector["app.kubernetes.io/name"]
        .as_str()
        .unwrap_or("karpenter")
        .into();
    values["fullnameOverride"] = karpenter.deployment.as_str().into();
    // The release's own values may name a tag or a mirror of Karpenter's image, which would run
    // with Joiner's arguments.
    values["controller"] = json!({"image": {"repository": "", "tag": "", "digest": ""}});
    values["serviceAccount"] = service_account(karpenter, objects);
}

fn settings(karpenter: &Installation) -> Value {
    let mut settings = json!({});
    for (place, (flag, key)) in SETTINGS.into_iter().enumerate() {
        let Some(text) = karpenter.option(flag) else {
            continue;
        };
        let typed = if place >= FIRST_TYPED {
            serde_json::from_str(&text.to_lowercase()).ok()
        } else {
            None
        };
        settings[key] = typed.unwrap_or_else(|| text.into());
    }
    if let Some(gates) = karpenter.gates() {
        settings["featureGates"] = json!({
            "reservedCapacity": gates.reserved_capacity,
            "spotToSpotConsolidation": gates.spot_to_spot_consolidation,
            "nodeRepair": gates.node_repair,
            "nodeOverlay": gates.node_overlay,
            "staticCapacity": gates.static_capacity,
            "capacityBuffer": gates.capacity_buffer,
        });
    }
    settings
}

/// Returns the `serviceAccount` values. The chart must create the ServiceAccount exactly if
/// Karpenter's release did: Helm deletes one that the release stops creating, and refuses one that
/// another tool created.
fn service_account(karpenter: &Installation, objects: &[Value]) -> Value {
    let mut values = json!({"name": karpenter.service_account});
    let is_it = |it: &&Value| {
        (namespace_or_default(it), name(it)) == (&karpenter.namespace, &karpenter.service_account)
    };
    if let Some(account) = of_kind(objects, "ServiceAccount").find(is_it) {
        values["create"] = (release(account) == karpenter.release.as_deref()
            && karpenter.release.is_some())
        .into();
        let annotations = json::entries(&account["metadata"]["annotations"]);
        for (key, value) in annotations.filter(|(key, _)| key.starts_with("eks.amazonaws.com/")) {
            values["annotations"][key] = value.clone();
        }
    }
    values
}
