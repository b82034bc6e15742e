//! `karpenter_pods_state`, which has a series for each pod.

use std::collections::HashMap;
use std::sync::Arc;

use joiner_model::metrics::{Gauge, Metric, PodsState};
use joiner_model::{Node, Phase, Pod, keys};

use crate::cache::Index;

/// The pods at the time of a scrape. Their series are worked out off the main loop, as they are
/// written.
#[derive(Debug, Default)]
pub struct PodGauges {
    pods: Vec<Arc<Pod>>,
    nodes: Vec<Arc<Node>>,
}

impl PodGauges {
    pub fn of(index: &Index) -> Self {
        Self {
            pods: index.all_pods().cloned().collect(),
            nodes: index.nodes().cloned().collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pods.is_empty()
    }

    pub fn series(&self) -> impl Iterator<Item = Metric> {
        let nodes: HashMap<_, _> = self.nodes.iter().map(|it| (&it.name, &**it)).collect();
        self.pods.iter().map(move |pod| {
            let node = pod.node_name.as_ref().and_then(|name| nodes.get(name));
            state(pod, node.copied())
        })
    }
}

fn state(pod: &Pod, node: Option<&Node>) -> Metric {
    let label = |key| {
        node.and_then(|it| it.labels.get(key))
            .map_or("", String::as_str)
    };
    let flag = |holds| if holds { "true" } else { "false" };
    PodsState {
        name: &pod.name,
        namespace: &pod.namespace,
        owner: &owner_link(pod),
        node: pod.node_name.as_deref().unwrap_or_default(),
        scheduled: flag(pod.node_name.is_some()),
        nodepool: label(keys::NODE_POOL),
        zone: label(keys::ZONE),
        arch: label(keys::ARCH),
        capacity_type: label(keys::CAPACITY_TYPE),
        instance_type: label(keys::INSTANCE_TYPE),
        phase: match pod.phase {
            Phase::Pending => "Pending",
            Phase::Running => "Running",
            Phase::Succeeded => "Succeeded",
            Phase::Failed => "Failed",
        },
        ready: flag(pod.ready),
        managed: flag(!label(keys::NODE_POOL).is_empty()),
    }
    .set_flag(true)
}

/// Returns the path of a pod's owner as Karpenter writes it. The cache keeps no API version, so the
/// path of a custom kind begins at its namespace.
fn owner_link(pod: &Pod) -> String {
    let Some(owner) = &pod.owner else {
        return String::new();
    };
    let api = match owner.kind.as_str() {
        "DaemonSet" | "ReplicaSet" | "StatefulSet" => "/apis/apps/v1",
        "Job" => "/apis/batch/v1",
        "Node" | "ReplicationController" => "/apis/v1",
        _ => "",
    };
    let kind = owner.kind.to_lowercase();
    format!("{api}/namespaces/{}/{kind}s/{}", pod.namespace, owner.name)
}
