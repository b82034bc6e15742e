//! A stand-in for the DaemonSet controller.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{
    DaemonSet, Kind, Node, Object, ObjectKey, Owner, Pod, Requirement, Selector, keys,
};

use super::ApiWrite;
use crate::cluster::{SimCluster, WatchEvent, as_pod};
use crate::scheduler::{matches_node_affinity, tolerates};

/// Keeps one pod of each DaemonSet on every node that it matches.
#[derive(Default)]
pub struct DaemonSetController {
    /// The pod of each DaemonSet, by node name and then by DaemonSet.
    pods: BTreeMap<String, BTreeMap<ObjectKey, ObjectKey>>,
    dirty_nodes: BTreeSet<String>,
    /// The DaemonSets that have changed or gone. Their pods are all replaced at once.
    outdated: BTreeSet<ObjectKey>,
}

/// Returns the node that a DaemonSet's pod is meant for.
pub fn daemon_target(pod: &Pod) -> Option<&String> {
    pod.node_name
        .as_ref()
        .or_else(|| pod.spec.node_terms.first()?.0.last()?.values.first())
}

impl DaemonSetController {
    pub fn observe(&mut self, cluster: &SimCluster, change: &WatchEvent) {
        match change.key.kind {
            Kind::Node => {
                self.dirty_nodes.insert(change.key.name.clone());
            }
            Kind::DaemonSet => {
                self.outdated.extend(change.old.as_ref().map(Object::key));
                self.dirty_nodes.extend(cluster.node_infos.keys().cloned());
            }
            _ => {
                let pod = change
                    .new
                    .as_ref()
                    .or(change.old.as_ref())
                    .and_then(as_pod)
                    .filter(|pod| pod.is_daemon());
                let Some((pod, (node, owner))) =
                    pod.and_then(|pod| Some((pod, daemon_target(pod).zip(pod.owner.as_ref())?)))
                else {
                    return;
                };
                let set = ObjectKey::new(Kind::DaemonSet, &pod.namespace, &owner.name);
                let on_node = self.pods.entry(node.clone()).or_default();
                if change.new.is_some() {
                    on_node.insert(set, change.key.clone());
                } else {
                    on_node.remove(&set);
                    self.dirty_nodes.insert(node.clone());
                }
            }
        }
    }

    pub fn reconcile(&mut self, cluster: &SimCluster) -> Vec<ApiWrite> {
        let mut writes = Vec::new();
        for name in std::mem::take(&mut self.dirty_nodes) {
            let Some(node) = cluster.node(&name) else {
                writes.extend(
                    self.pods
                        .remove(&name)
                        .into_iter()
                        .flatten()
                        .map(|(_, pod)| ApiWrite::Delete(pod)),
                );
                continue;
            };
            let present = self.pods.entry(name).or_default();
            let outdated = present
                .iter()
                .filter(|(set, _)| self.outdated.contains(set));
            writes.extend(outdated.map(|(_, pod)| ApiWrite::Delete(pod.clone())));
            for set in cluster.daemon_sets() {
                let wanted = matches_node_affinity(&set.spec, &node.labels);
                match present.get(&ObjectKey::new(Kind::DaemonSet, &set.namespace, &set.name)) {
                    Some(pod) if !wanted => writes.push(ApiWrite::Delete(pod.clone())),
                    None if wanted && tolerates(&set.spec, node) => {
                        writes.push(ApiWrite::Create(pinned_pod(set, node)))
                    }
                    _ => {}
                }
            }
        }
        self.outdated.clear();
        writes
    }
}

fn pinned_pod(set: &DaemonSet, node: &Node) -> Pod {
    let mut spec = (*set.spec).clone();
    spec.node_terms = vec![Selector(vec![Requirement::equals(
        keys::HOSTNAME,
        &node.name,
    )])];
    let owner = Owner {
        kind: "DaemonSet".into(),
        name: set.name.clone(),
    };
    Pod {
        namespace: set.namespace.clone(),
        spec: spec.into(),
        owner: Some(Arc::new(owner)),
        ..Pod::default()
    }
}
