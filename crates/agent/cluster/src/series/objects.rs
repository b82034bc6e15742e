//! The `kube_*` families of every kind but pods. Paths are JSON pointers into the object.

use joiner_k8s_client::json::{self, condition_status, items, text, unix_seconds};
use serde_json::Value;

use self::Extractor::{Condition, Conditions, Count, Info, Number, OneOf, Quantities, Time, With};
use super::SampleWriter;
use crate::kind::ObjectKind;

type Path = &'static str;
type Family = (&'static str, Extractor);

/// How the samples of one family are read from an object.
pub enum Extractor {
    /// Reads a number or a flag that the API server leaves out when it is 0.
    Count(Path),
    /// Reads a number or a quantity, and gives no sample if there is none.
    Number(Path),
    Time(Path),
    /// Gives the value 1, with these labels.
    Info(&'static [(&'static str, Path)]),
    /// Gives a sample for each of these values of the label `phase`.
    OneOf(&'static [&'static str]),
    Quantities(Path),
    Conditions,
    Condition(&'static str),
    With(fn(&Value, &mut SampleWriter)),
}

const CREATED: Family = ("created", Time("/metadata/creationTimestamp"));
const GENERATION: Family = ("metadata_generation", Count("/metadata/generation"));
const OBSERVED_GENERATION: Family = (
    "status_observed_generation",
    Count("/status/observedGeneration"),
);
const OWNER: Family = ("owner", With(owners));

const NODE: &[Family] = &[
    CREATED,
    ("info", With(node_info)),
    ("deletion_timestamp", Time("/metadata/deletionTimestamp")),
    ("role", With(roles)),
    ("spec_taint", With(taints)),
    ("spec_unschedulable", Count("/spec/unschedulable")),
    ("status_allocatable", Quantities("/status/allocatable")),
    ("status_capacity", Quantities("/status/capacity")),
    ("status_condition", Conditions),
];
const NAMESPACE: &[Family] = &[CREATED, ("status_phase", OneOf(&["Active", "Terminating"]))];
const SERVICE: &[Family] = &[
    (
        "info",
        Info(&[
            ("uid", "/metadata/uid"),
            ("cluster_ip", "/spec/clusterIP"),
            ("external_name", "/spec/externalName"),
        ]),
    ),
    (
        "spec_type",
        Info(&[("uid", "/metadata/uid"), ("type", "/spec/type")]),
    ),
];
const DEPLOYMENT: &[Family] = &[
    CREATED,
    GENERATION,
    OBSERVED_GENERATION,
    ("spec_paused", Count("/spec/paused")),
    ("spec_replicas", Count("/spec/replicas")),
    ("status_condition", Conditions),
    ("status_replicas", Count("/status/replicas")),
    (
        "status_replicas_available",
        Count("/status/availableReplicas"),
    ),
    ("status_replicas_ready", Count("/status/readyReplicas")),
    (
        "status_replicas_unavailable",
        Count("/status/unavailableReplicas"),
    ),
    ("status_replicas_updated", Count("/status/updatedReplicas")),
];
const REPLICA_SET: &[Family] = &[
    CREATED,
    OWNER,
    ("spec_replicas", Count("/spec/replicas")),
    ("status_ready_replicas", Count("/status/readyReplicas")),
    ("status_replicas", Count("/status/replicas")),
];
const STATEFUL_SET: &[Family] = &[
    CREATED,
    GENERATION,
    OBSERVED_GENERATION,
    ("replicas", Count("/spec/replicas")),
    (
        "status_current_revision",
        Info(&[("revision", "/status/currentRevision")]),
    ),
    (
        "status_update_revision",
        Info(&[("revision", "/status/updateRevision")]),
    ),
    ("status_replicas", Count("/status/replicas")),
    (
        "status_replicas_available",
        Count("/status/availableReplicas"),
    ),
    ("status_replicas_current", Count("/status/currentReplicas")),
    ("status_replicas_ready", Count("/status/readyReplicas")),
    ("status_replicas_updated", Count("/status/updatedReplicas")),
];
const DAEMON_SET: &[Family] = &[
    CREATED,
    GENERATION,
    OBSERVED_GENERATION,
    (
        "status_current_number_scheduled",
        Count("/status/currentNumberScheduled"),
    ),
    (
        "status_desired_number_scheduled",
        Count("/status/desiredNumberScheduled"),
    ),
    ("status_number_available", Count("/status/numberAvailable")),
    (
        "status_number_misscheduled",
        Count("/status/numberMisscheduled"),
    ),
    ("status_number_ready", Count("/status/numberReady")),
    (
        "status_number_unavailable",
        Count("/status/numberUnavailable"),
    ),
    (
        "status_updated_number_scheduled",
        Count("/status/updatedNumberScheduled"),
    ),
];
const JOB: &[Family] = &[
    CREATED,
    OWNER,
    ("info", Info(&[])),
    ("complete", Condition("Complete")),
    ("failed", Condition("Failed")),
    ("spec_completions", Number("/spec/completions")),
    ("spec_parallelism", Number("/spec/parallelism")),
    ("status_active", Count("/status/active")),
    ("status_completion_time", Time("/status/completionTime")),
    ("status_failed", Count("/status/failed")),
    ("status_start_time", Time("/status/startTime")),
    ("status_succeeded", Count("/status/succeeded")),
];
const CRON_JOB: &[Family] = &[
    CREATED,
    (
        "info",
        Info(&[
            ("schedule", "/spec/schedule"),
            ("concurrency_policy", "/spec/concurrencyPolicy"),
        ]),
    ),
    ("spec_suspend", Count("/spec/suspend")),
    (
        "status_active",
        With(|job, out| out.put(&[], items(&job["status"]["active"]).count() as f64)),
    ),
    (
        "status_last_schedule_time",
        Time("/status/lastScheduleTime"),
    ),
    (
        "status_last_successful_time",
        Time("/status/lastSuccessfulTime"),
    ),
];
const VOLUME: &[Family] = &[
    ("capacity_bytes", Number("/spec/capacity/storage")),
    (
        "info",
        Info(&[
            ("storageclass", "/spec/storageClassName"),
            ("csi_driver", "/spec/csi/driver"),
        ]),
    ),
    (
        "status_phase",
        OneOf(&["Pending", "Available", "Bound", "Released", "Failed"]),
    ),
];
const CLAIM: &[Family] = &[
    CREATED,
    ("access_mode", With(access_modes)),
    (
        "info",
        Info(&[
            ("storageclass", "/spec/storageClassName"),
            ("volumename", "/spec/volumeName"),
        ]),
    ),
    (
        "resource_requests_storage_bytes",
        Number("/spec/resources/requests/storage"),
    ),
    ("status_phase", OneOf(&["Lost", "Bound", "Pending"])),
];

pub fn families(kind: ObjectKind) -> &'static [Family] {
    match kind {
        ObjectKind::Node => NODE,
        ObjectKind::Namespace => NAMESPACE,
        ObjectKind::Service => SERVICE,
        ObjectKind::Deployment => DEPLOYMENT,
        ObjectKind::ReplicaSet => REPLICA_SET,
        ObjectKind::StatefulSet => STATEFUL_SET,
        ObjectKind::DaemonSet => DAEMON_SET,
        ObjectKind::Job => JOB,
        ObjectKind::CronJob => CRON_JOB,
        ObjectKind::PersistentVolume => VOLUME,
        ObjectKind::PersistentVolumeClaim => CLAIM,
        ObjectKind::EndpointSlice | ObjectKind::Ingress | ObjectKind::Pod => &[],
    }
}

impl Extractor {
    pub(super) fn read(&self, object: &Value, out: &mut SampleWriter) {
        let at = |path| object.pointer(path).unwrap_or(&Value::Null);
        match self {
            Count(path) => out.put(&[], at(path).as_f64().unwrap_or((at(path) == true).into())),
            Number(path) => {
                if let Some(number) = json::amount(at(path)) {
                    out.put(&[], number);
                }
            }
            Time(path) => out.time(unix_seconds(at(path))),
            Info(labels) => {
                out.flag(
                    &labels
                        .iter()
                        .map(|(label, path)| (*label, text(at(path))))
                        .collect::<Vec<_>>(),
                    true,
                );
            }
            OneOf(phases) => out.one_of(&[], "phase", phases, text(&object["status"]["phase"])),
            Quantities(path) => {
                let amounts = json::entries(at(path));
                amounts.for_each(|(resource, amount)| out.amount(&[], resource, text(amount)));
            }
            Conditions => {
                for condition in items(&object["status"]["conditions"]) {
                    out.condition_status(
                        &[("condition", text(&condition["type"]))],
                        "status",
                        text(&condition["status"]),
                    );
                }
            }
            Condition(kind) => {
                out.condition_status(&[], "condition", condition_status(object, kind))
            }
            With(read) => read(object, out),
        }
    }
}

fn owners(object: &Value, out: &mut SampleWriter) {
    let mut owners: Vec<_> = items(&object["metadata"]["ownerReferences"]).collect();
    if owners.is_empty() {
        owners.push(&Value::Null);
    }
    for owner in owners {
        let controller = if owner.is_null() {
            String::new()
        } else {
            (owner["controller"] == true).to_string()
        };
        let kind = text(&owner["kind"]);
        let name = text(&owner["name"]);
        out.flag(
            &[
                ("owner_kind", kind),
                ("owner_name", name),
                ("owner_is_controller", &controller),
            ],
            true,
        );
    }
}

fn node_info(node: &Value, out: &mut SampleWriter) {
    let spec = &node["spec"];
    let system = &node["status"]["nodeInfo"];
    let internal =
        items(&node["status"]["addresses"]).find(|address| address["type"] == "InternalIP");
    let labels = [
        ("kernel_version", &system["kernelVersion"]),
        ("os_image", &system["osImage"]),
        (
            "container_runtime_version",
            &system["containerRuntimeVersion"],
        ),
        ("kubelet_version", &system["kubeletVersion"]),
        ("provider_id", &spec["providerID"]),
        ("pod_cidr", &spec["podCIDR"]),
        ("system_uuid", &system["systemUUID"]),
        ("internal_ip", &internal.unwrap_or(&Value::Null)["address"]),
    ];
    out.flag(&labels.map(|(label, value)| (label, text(value))), true);
}

fn roles(node: &Value, out: &mut SampleWriter) {
    let labels = json::entries(&node["metadata"]["labels"]);
    for role in labels.filter_map(|(label, _)| label.strip_prefix("node-role.kubernetes.io/")) {
        out.flag(&[("role", role)], true);
    }
}

fn taints(node: &Value, out: &mut SampleWriter) {
    for taint in items(&node["spec"]["taints"]) {
        out.flag(
            &["key", "value", "effect"].map(|field| (field, text(&taint[field]))),
            true,
        );
    }
}

fn access_modes(claim: &Value, out: &mut SampleWriter) {
    items(&claim["spec"]["accessModes"])
        .for_each(|mode| out.flag(&[("access_mode", text(mode))], true));
}
