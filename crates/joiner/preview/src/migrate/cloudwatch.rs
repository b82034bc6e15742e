//! Finds the components of the CloudWatch stack. Beside Joiner's agent, their host ports would
//! clash and their data would be sent twice.

use std::collections::BTreeSet;

use joiner_engine::Index;
use joiner_model::Resources;
use serde::Serialize;
use serde_json::Value;

use super::Severity::Warning;
use super::container::below;
use super::release::is_joiners;
use super::{
    MigrationFinding, items, kind, list_first_few, name, namespace_or_default, release, text,
};

/// The ports that the chart's agents may listen on.
const AGENT_PORTS: [u64; 10] = [2000, 2021, 2022, 2023, 4315, 4316, 4317, 4318, 8125, 25888];
/// The CPU and memory that the chart's node agent requests.
const AGENT_MILLICORES: i64 = 25;
const AGENT_MEMORY: i64 = 48 << 20;

/// A program that Joiner's agent replaces, and how to recognize it.
struct KnownComponent {
    /// A container runs this program if the last segment of its image's name contains one of these.
    images: &'static [&'static str],
    id: &'static str,
    sends: &'static [&'static str],
    /// The ports that it listens on without declaring them.
    ports: &'static [u64],
    step: &'static str,
}

/// The signal that log shippers send.
const LOGS: &str = "logs";
const LOGS_STEP: &str = "if it sends to CloudWatch, set containerLogs.enabled, and remove it once \
                         every node has a Ready agent";
const TRACES_STEP: &str = "remove it, then set applicationSignals.enabled";

/// The first entry that matches an image counts, so the operator comes before the agent.
const KNOWN: [KnownComponent; 6] = [
    KnownComponent {
        images: &["cloudwatch-agent-operator"],
        id: "cloudwatch-operator",
        sends: &["instrumentation"],
        ports: &[],
        step: "remove it last, as it brings the agent back; then set webhook.enabled and \
               crds.observability",
    },
    KnownComponent {
        images: &["cloudwatch-agent"],
        id: "cloudwatch-agent",
        sends: &["metrics", "traces"],
        ports: &[2000, 4315, 4316],
        step: "remove it, then set containerInsights.enabled for its metrics and \
               applicationSignals.enabled for its traces",
    },
    KnownComponent {
        images: &["fluent-bit", "fluentbit"],
        id: "fluent-bit",
        sends: &[LOGS],
        ports: &[],
        step: LOGS_STEP,
    },
    KnownComponent {
        images: &["fluentd"],
        id: "fluentd",
        sends: &[LOGS],
        ports: &[],
        step: LOGS_STEP,
    },
    KnownComponent {
        images: &["xray-daemon"],
        id: "xray-daemon",
        sends: &["traces"],
        ports: &[2000],
        step: TRACES_STEP,
    },
    KnownComponent {
        images: &["k8s-event-logger"],
        id: "event-logger",
        sends: &["events"],
        ports: &[],
        step: "set kubernetesEvents.enabled, then remove it",
    },
];

/// A DaemonSet or Deployment that overlaps with Joiner's agent.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CloudWatchComponent {
    /// The program, such as `fluent-bit`. It is `other` for a workload that only holds a port.
    pub component: &'static str,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub release: Option<String>,
    /// What would be sent or done twice.
    pub doubles: &'static [&'static str],
    /// The host ports that Joiner's agent needs too.
    pub clashing_ports: BTreeSet<u64>,
    #[serde(skip)]
    step: &'static str,
}

/// The folders from which programs read their configuration, each with the program's id.
const CONFIG_FOLDERS: [(&str, &str); 2] = [
    ("/fluent-bit/etc", "fluent-bit"),
    ("/etc/cwagentconfig", "cloudwatch-agent"),
];

fn by_image(container: &Value) -> Option<&'static KnownComponent> {
    let image = text(&container["image"])
        .rsplit('/')
        .next()?
        .split([':', '@'])
        .next()?;
    let is_it = |known: &&KnownComponent| known.images.iter().any(|part| image.contains(part));
    KNOWN.iter().find(is_it)
}

/// A team's own build or mirror may have any name, but reads its configuration from the same place.
fn by_mounts(container: &Value) -> Option<&'static KnownComponent> {
    let (_, id) = CONFIG_FOLDERS.iter().find(|(folder, _)| {
        items(&container["volumeMounts"]).any(|it| below(folder, text(&it["mountPath"])).is_some())
    })?;
    KNOWN.iter().find(|known| known.id == *id)
}

/// Recognizes a workload by its images, or else by its mounts. Only a Deployment's first container
/// counts, because a sidecar shares neither the node's ports nor its logs.
fn known(workload: &Value) -> Option<(&'static KnownComponent, &Value)> {
    let containers = || items(&workload["spec"]["template"]["spec"]["containers"]);
    let looked_at = if kind(workload) == "DaemonSet" {
        containers().len()
    } else {
        1
    };
    [by_image, by_mounts].into_iter().find_map(|recognize| {
        let mut candidates = containers().take(looked_at);
        candidates.find_map(|container| Some((recognize(container)?, container)))
    })
}

/// Returns the id of the program that an object runs, and its container.
pub(super) fn program(object: &Value) -> Option<(&'static str, &Value)> {
    let (known, container) = known(object).filter(|_| may_overlap(object))?;
    Some((known.id, container))
}

fn may_overlap(object: &Value) -> bool {
    let runs_known = || known(object).is_some();
    !is_joiners(object)
        && match kind(object) {
            "DaemonSet" => true,
            "Deployment" | "StatefulSet" => runs_known(),
            _ => false,
        }
}

pub(super) fn find(objects: &[Value]) -> Vec<CloudWatchComponent> {
    objects
        .iter()
        .filter(|it| may_overlap(it))
        .filter_map(component)
        .collect()
}

fn component(workload: &Value) -> Option<CloudWatchComponent> {
    let pod = &workload["spec"]["template"]["spec"];
    let known = known(workload).map(|(known, _)| known);
    let on_host = pod["hostNetwork"] == true;
    let declared = items(&pod["containers"]).flat_map(|container| items(&container["ports"]));
    let declared = declared
        .filter_map(|port| port[if on_host { "containerPort" } else { "hostPort" }].as_u64());
    let undeclared = match known {
        Some(known) if on_host => known.ports,
        _ => &[],
    };
    let clashing_ports: BTreeSet<_> = declared
        .chain(undeclared.iter().copied())
        .filter(|port| AGENT_PORTS.contains(port))
        .collect();
    if known.is_none() && clashing_ports.is_empty() {
        return None;
    }
    Some(CloudWatchComponent {
        component: known.map_or("other", |known| known.id),
        kind: kind(workload).to_owned(),
        namespace: namespace_or_default(workload).to_owned(),
        name: name(workload).to_owned(),
        release: release(workload).map(str::to_owned),
        doubles: known.map_or(&[], |known| known.sends),
        step: known.map_or(
            "move it to other ports, or leave these out of the agent's configuration",
            |known| known.step,
        ),
        clashing_ports,
    })
}

pub(super) fn findings(components: &[CloudWatchComponent], index: &Index) -> Vec<MigrationFinding> {
    let finding = |it: &CloudWatchComponent| {
        let ports: Vec<_> = it.clashing_ports.iter().map(u64::to_string).collect();
        let mut harm = Vec::new();
        if !it.doubles.is_empty() {
            harm.push(format!("{} would double", it.doubles.join(" and ")));
        }
        if !ports.is_empty() {
            harm.push(format!("the node's port {} would clash", ports.join(", ")));
        }
        let message = format!(
            "beside {} {}/{}, {}",
            it.kind,
            it.namespace,
            it.name,
            harm.join(", and ")
        );
        MigrationFinding::new(
            Warning,
            if it.doubles.is_empty() {
                "host-port"
            } else {
                it.component
            },
            message,
        )
        .with_step(it.step)
    };
    let mut findings: Vec<_> = components.iter().map(finding).collect();
    if components.iter().any(|it| it.doubles.contains(&LOGS)) {
        findings.extend(full_nodes(index));
    }
    findings
}

/// Warns about nodes that have no room for the agent. The agent preempts no pod, so it waits there
/// until the old log shipper is removed.
fn full_nodes(index: &Index) -> Option<MigrationFinding> {
    let is_full = |node: &&std::sync::Arc<joiner_model::Node>| {
        let pods: Vec<_> = index
            .pods_on(&node.name)
            .filter(|pod| !pod.is_finished())
            .collect();
        let has_agent = pods.iter().any(|pod| {
            pod.spec
                .labels
                .get("app.kubernetes.io/name")
                .is_some_and(|it| it == "joiner-agent")
        });
        let mut free = node.allocatable.clone();
        free -= &pods.iter().map(|pod| &pod.spec.requests).sum::<Resources>();
        let is_fargate = node
            .labels
            .get("eks.amazonaws.com/compute-type")
            .is_some_and(|it| it == "fargate");
        !has_agent
            && !is_fargate
            && (free.cpu < AGENT_MILLICORES || free.memory < AGENT_MEMORY || free.pods < 1)
    };
    let full: Vec<_> = index
        .nodes()
        .filter(is_full)
        .map(|node| &node.name)
        .collect();
    if full.is_empty() {
        return None;
    }
    let message = format!(
        "these nodes have no room for the agent: {}",
        list_first_few(&full)
    );
    Some(
        MigrationFinding::new(Warning, "no-room-for-agent", message).with_step(
            "it starts there when the old shipper leaves, and reads the logs from their start",
        ),
    )
}
