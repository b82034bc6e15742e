//! The rules that concern one node alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{DaemonSet, HostPort, NodePhase, Pod, PodSpec, Resources, Snapshot, StateNode, Storage, Volume};
use rustc_hash::FxHashSet;

use crate::place::{Place, untolerated};
use crate::{Fault, Rule};

/// What a node has left before the pods in question come.
#[derive(Default)]
pub(crate) struct Room<'a> {
    free: Resources,
    ports: Vec<&'a HostPort>,
    volumes: FxHashSet<Attachment<'a>>,
    volume_limits: Option<&'a BTreeMap<String, u32>>,
}

/// Driver, namespace and claim.
type Attachment<'a> = (&'a str, &'a str, &'a str);

impl<'a> Room<'a> {
    pub fn new(allocatable: &Resources, volume_limits: &'a BTreeMap<String, u32>) -> Self {
        Self { free: allocatable.clone(), volume_limits: Some(volume_limits), ..Self::default() }
    }

    /// With only those of the host's pods that `counts` picks.
    pub fn of(snapshot: &'a Snapshot, state_node: &'a StateNode, counts: impl Fn(&Pod) -> bool) -> Self {
        let mut room = Self::new(&state_node.allocatable, &state_node.volume_limits);
        state_node.pods.iter().filter(|pod| counts(pod)).for_each(|pod| room.take(&snapshot.storage, pod));
        awaited_daemons(snapshot, state_node, counts).for_each(|daemon| room.reserve(&daemon.spec));
        room
    }

    pub fn reserve(&mut self, spec: &'a PodSpec) {
        self.free -= &spec.requests;
        self.ports.extend(&spec.host_ports);
    }

    pub fn take(&mut self, storage: &'a Storage, pod: &'a Pod) {
        self.reserve(&pod.spec);
        for claim in &pod.volume_claims {
            let driver = storage.mount(&pod.namespace, claim).ok().and_then(|mount| mount.volume.driver.as_deref());
            self.volumes.extend(driver.map(|driver| (driver, pod.namespace.as_str(), claim.as_str())));
        }
    }
}

/// The DaemonSets whose pods have yet to reach a booting host.
pub(crate) fn awaited_daemons<'a>(
    snapshot: &'a Snapshot,
    state_node: &'a StateNode,
    counts: impl Fn(&Pod) -> bool,
) -> impl Iterator<Item = &'a DaemonSet> {
    let has_arrived = move |daemon: &DaemonSet| {
        let is_its_own = |pod: &Pod| {
            pod.namespace == daemon.namespace && pod.owner.as_ref().is_some_and(|owner| owner.name == daemon.name)
        };
        state_node.pods.iter().any(|pod| pod.is_daemon() && is_its_own(pod) && counts(pod))
    };
    let booting = state_node.state == NodePhase::Booting;
    snapshot
        .daemon_sets
        .iter()
        .filter(move |daemon| booting && Place::of(state_node).runs(&daemon.spec) && !has_arrived(daemon))
}

/// What some pods ask of whichever machine they share.
#[derive(Default)]
pub(crate) struct Load<'a> {
    requests: Resources,
    /// One pod for each run of like pods.
    pub kinds: Vec<&'a Pod>,
    /// Those of [`Self::kinds`] that select nodes.
    choosy: Vec<&'a Pod>,
    ports: Vec<(&'a Pod, &'a HostPort)>,
    mounts: Vec<(&'a Pod, &'a str, &'a Volume)>,
}

impl<'a> Load<'a> {
    /// Adds to `faults` what is wrong with these pods on any machine with the taints of `place`.
    pub fn new(
        storage: &'a Storage,
        place: Place,
        pods: impl IntoIterator<Item = &'a Pod>,
        faults: &mut Vec<Fault>,
    ) -> Self {
        let mut load = Self::default();
        for pod in pods {
            let mut report = |rule| faults.push(Fault::new(place.name, pod, rule));
            load.requests += &pod.spec.requests;
            if load.kinds.last().is_none_or(|last| !Arc::ptr_eq(&last.spec, &pod.spec)) {
                load.kinds.push(pod);
                untolerated(place.taints(), &pod.spec.tolerations)
                    .into_iter()
                    .for_each(|taint| report(Rule::Taint(taint.clone())));
            }
            let clash =
                pod.spec.host_ports.iter().find(|port| load.ports.iter().any(|(_, used)| used.clashes_with(port)));
            clash.into_iter().for_each(|port| report(Rule::HostPort(port.port)));
            load.ports.extend(pod.spec.host_ports.iter().map(|port| (pod, port)));
            for claim in &pod.volume_claims {
                match storage.mount(&pod.namespace, claim) {
                    Ok(mount) => load.mounts.push((pod, claim, mount.volume)),
                    Err(problem) => report(Rule::Claim(claim.clone(), problem)),
                }
            }
        }
        let selects = |pod: &&Pod| !(pod.spec.node_selector.0.is_empty() && pod.spec.node_terms.is_empty());
        load.choosy = load.kinds.iter().copied().filter(selects).collect();
        load
    }

    pub fn check(&self, place: Place, room: &Room, faults: &mut Vec<Fault>) {
        let mut report = |pod, rule| faults.push(Fault::new(place.name, pod, rule));
        for pod in self.choosy.iter().filter(|pod| !place.is_selected_by(&pod.spec)) {
            report(pod, Rule::NodeAffinity(place.machine()));
        }
        for (pod, port) in self.ports.iter().filter(|(_, port)| room.ports.iter().any(|used| used.clashes_with(port))) {
            report(pod, Rule::HostPort(port.port));
        }
        for (pod, claim, _) in self.mounts.iter().filter(|(.., volume)| !place.meets_any(&volume.node_terms)) {
            report(pod, Rule::VolumeAffinity((*claim).to_owned()));
        }
        // Like kube-scheduler, this passes over a resource that is overcommitted but not asked for.
        for (resource, amount) in self.requests.iter() {
            let excess = amount.saturating_sub(room.free.get(resource));
            if excess > 0 {
                let rule = Rule::Resource { machine: place.machine(), resource: resource.to_owned(), excess };
                faults.push(Fault::of_node(place.name, rule));
            }
        }
        if !self.mounts.is_empty() {
            self.check_attachments(place, room, faults);
        }
    }

    fn check_attachments(&self, place: Place, room: &Room, faults: &mut Vec<Fault>) {
        let attachments = self
            .mounts
            .iter()
            .filter_map(|(pod, claim, volume)| Some((volume.driver.as_deref()?, pod.namespace.as_str(), *claim)));
        let added: FxHashSet<_> = attachments.filter(|attachment| !room.volumes.contains(attachment)).collect();
        for (driver, &limit) in room.volume_limits.into_iter().flatten() {
            let [new, old] = [&added, &room.volumes].map(|set| set.iter().filter(|(own, ..)| own == driver).count());
            if new > 0 && new + old > limit as usize {
                let rule =
                    Rule::VolumeLimit { machine: place.machine(), driver: driver.clone(), count: new + old, limit };
                faults.push(Fault::of_node(place.name, rule));
            }
        }
    }
}
