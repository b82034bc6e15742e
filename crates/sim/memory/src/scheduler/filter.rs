//! kube-scheduler's filter plugins, which decide whether a pod may run on a node.

use std::cell::OnceCell;

use joiner_model::{Effect, Labels, Node, Pod, PodSpec, Resources, Selector, Taint, keys};

use super::claims::ClaimFilter;
use super::topology::{TopologyFilter, clashes_on_node};
use crate::cluster::{NodeInfo, SimCluster};

/// What is worked out once for a pod, and then checked against each node.
pub struct Filters<'a> {
    cluster: &'a SimCluster,
    pod: &'a Pod,
    pub claims: ClaimFilter<'a>,
    /// This takes a look at every pod, so it waits until a node has passed all else.
    topology: OnceCell<TopologyFilter<'a>>,
}

impl<'a> Filters<'a> {
    /// Returns `None` if one of the pod's PersistentVolumeClaims rules out every node.
    pub fn new(cluster: &'a SimCluster, pod: &'a Pod) -> Option<Self> {
        Some(Self {
            cluster,
            pod,
            claims: ClaimFilter::new(cluster, pod)?,
            topology: OnceCell::new(),
        })
    }

    /// Returns the one node that a DaemonSet's pod is meant for.
    pub fn pinned_to(&self) -> Option<&'a NodeInfo> {
        if !self.pod.is_daemon() {
            return None;
        }
        let pin = self.pod.spec.node_terms.first()?.0.last()?;
        self.cluster.node_infos.get(pin.values.first()?)
    }

    /// `requested` is how much of the node is taken.
    pub fn pass(&self, info: &NodeInfo, requested: &Resources) -> bool {
        has_room(self.pod, info, requested) && self.pass_ignoring_resources(info)
    }

    /// Checks everything but resource requests, which preemption can free.
    pub fn pass_ignoring_resources(&self, info: &NodeInfo) -> bool {
        let spec = &self.pod.spec;
        let node = &info.node;
        let topology =
            || (self.topology).get_or_init(|| TopologyFilter::new(self.cluster, self.pod));
        (!node.cordoned
            || spec.tolerates(&Taint::new(keys::UNSCHEDULABLE_TAINT, Effect::NoSchedule)))
            && tolerates(spec, node)
            && self.kubelet_accepts(info)
            && self.claims.pass(info)
            && !clashes_on_node(self.cluster, self.pod, info)
            && topology().allow(&node.labels)
    }

    /// Repeats the checks of the kubelet's admission. A pod that is bound against them fails.
    pub fn kubelet_admits(&self, info: &NodeInfo) -> bool {
        has_room(self.pod, info, &info.requested) && self.kubelet_accepts(info)
    }

    fn kubelet_accepts(&self, info: &NodeInfo) -> bool {
        let taken = || info.pods.values().flat_map(|other| &other.spec.host_ports);
        (self.pinned_to().is_some() || matches_node_affinity(&self.pod.spec, &info.node.labels))
            && !self
                .pod
                .spec
                .host_ports
                .iter()
                .any(|port| taken().any(|other| port.clashes_with(other)))
    }
}

pub fn has_room(pod: &Pod, info: &NodeInfo, requested: &Resources) -> bool {
    let free = |name| {
        info.node
            .allocatable
            .get(name)
            .saturating_sub(requested.get(name))
    };
    pod.spec
        .requests
        .iter()
        .all(|(name, amount)| amount <= free(name))
}

/// Returns whether a node with these labels meets the pod's node selector and required node
/// affinity.
pub fn matches_node_affinity(spec: &PodSpec, labels: &Labels) -> bool {
    spec.node_selector.matches(labels) && any_term(&spec.node_terms, labels)
}

pub fn tolerates(spec: &PodSpec, node: &Node) -> bool {
    node.taints
        .iter()
        .all(|taint| taint.effect == Effect::PreferNoSchedule || spec.tolerates(taint))
}

pub fn any_term(terms: &[Selector], labels: &Labels) -> bool {
    terms.is_empty() || terms.iter().any(|term| term.matches(labels))
}
