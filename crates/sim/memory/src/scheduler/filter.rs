//! Whether a pod may run on a node.

use std::collections::BTreeSet;

use joiner_model::{Effect, Labels, Node, Pod, PodSpec, Resources, Selector, Taint, Volume, keys};

use super::topology::Rules;
use crate::cluster::{Cluster, Seat};

/// What has been worked out about one pod, to be held against each node.
pub struct Filters<'a> {
    cluster: &'a Cluster,
    pod: &'a Pod,
    volumes: Vec<&'a Volume>,
    topology: Rules<'a>,
}

impl<'a> Filters<'a> {
    /// `None` if one of its volume claims rules out every node.
    pub fn new(cluster: &'a Cluster, pod: &'a Pod) -> Option<Self> {
        let volume = |name: &String| Some(cluster.storage.mount(&pod.namespace, name).ok()?.volume);
        let volumes = pod.volume_claims.iter().map(volume).collect::<Option<_>>()?;
        Some(Self { cluster, pod, volumes, topology: Rules::new(cluster, pod) })
    }

    /// The one node that a DaemonSet's pod is for.
    pub fn pinned_to(&self) -> Option<&'a Seat> {
        let pin = self.pod.spec.node_terms.first().filter(|_| self.pod.is_daemon())?.0.last()?;
        self.cluster.seats.get(pin.values.first()?)
    }

    pub fn pass(&self, seat: &Seat) -> bool {
        has_room(self.pod, seat, &seat.requested) && self.pass_but_for_room(seat)
    }

    pub fn pass_but_for_room(&self, seat: &Seat) -> bool {
        let spec = &self.pod.spec;
        let node = &seat.node;
        (!node.cordoned || spec.tolerates(&Taint::new(keys::UNSCHEDULABLE_TAINT, Effect::NoSchedule)))
            && tolerates(spec, node)
            && self.kubelet_accepts(seat)
            && self.volumes_fit(seat)
            && self.topology.allow(&node.labels)
    }

    /// The kubelet checks these again, and fails a pod that was bound against them.
    pub fn kubelet_admits(&self, seat: &Seat) -> bool {
        has_room(self.pod, seat, &seat.requested) && self.kubelet_accepts(seat)
    }

    fn kubelet_accepts(&self, seat: &Seat) -> bool {
        let taken = || seat.pods.values().flat_map(|other| &other.spec.host_ports);
        (self.pinned_to().is_some() || suits(&self.pod.spec, &seat.node.labels))
            && !self.pod.spec.host_ports.iter().any(|port| taken().any(|other| port.clashes_with(other)))
    }

    fn volumes_fit(&self, seat: &Seat) -> bool {
        self.volumes.iter().all(|volume| {
            let limit = volume.driver.as_ref().and_then(|driver| seat.volume_limits.get(driver));
            any_term(&volume.node_terms, &seat.node.labels)
                && limit.is_none_or(|limit| self.attachments(seat, volume) <= *limit as usize)
        })
    }

    /// How many claims of this volume's driver the node would hold with the pod on it.
    fn attachments(&self, seat: &Seat, volume: &Volume) -> usize {
        let pods = seat.pods.values().map(|pod| &**pod).chain([self.pod]);
        let claims = pods.flat_map(|pod| pod.volume_claims.iter().map(|name| (&pod.namespace, name)));
        let same_driver = |&(namespace, name): &(&String, &String)| {
            self.cluster.storage.mount(namespace, name).is_ok_and(|mount| mount.volume.driver == volume.driver)
        };
        claims.filter(same_driver).collect::<BTreeSet<_>>().len()
    }
}

pub fn has_room(pod: &Pod, seat: &Seat, requested: &Resources) -> bool {
    let free = |name| seat.node.allocatable.get(name).saturating_sub(requested.get(name));
    pod.spec.requests.iter().all(|(name, amount)| amount <= free(name))
}

/// Its node selector and required node affinity hold.
pub fn suits(spec: &PodSpec, labels: &Labels) -> bool {
    spec.node_selector.matches(labels) && any_term(&spec.node_terms, labels)
}

pub fn tolerates(spec: &PodSpec, node: &Node) -> bool {
    node.taints.iter().all(|taint| taint.effect == Effect::PreferNoSchedule || spec.tolerates(taint))
}

fn any_term(terms: &[Selector], labels: &Labels) -> bool {
    terms.is_empty() || terms.iter().any(|term| term.matches(labels))
}
