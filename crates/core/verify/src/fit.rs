//! The rules that concern a single node: resources, taints, node affinity, host ports and volumes.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{
    DaemonSet, HostPort, InlineDisk, NodePhase, Pod, PodSpec, Resources, Snapshot, StateNode,
    Storage, Volume,
};
use rustc_hash::FxHashSet;

use crate::node_view::{NodeView, untolerated};
use crate::{Rule, Violation};

/// What a node has free before the pods being checked arrive.
#[derive(Default)]
pub(crate) struct NodeRoom<'a> {
    free: Resources,
    ports: Vec<&'a HostPort>,
    disks: Vec<&'a InlineDisk>,
    volumes: FxHashSet<Attachment<'a>>,
    volume_limits: Option<&'a BTreeMap<String, u32>>,
}

/// An attached volume: its CSI driver, and the namespace and name of its claim. An inline
/// disk has no namespace.
type Attachment<'a> = (&'a str, &'a str, &'a str);

fn inline_attachment(disk: &InlineDisk) -> Option<Attachment<'_>> {
    Some((disk.driver?, "", &disk.id))
}

fn disks_conflict(one: &InlineDisk, other: &InlineDisk) -> bool {
    one.id == other.id && !(one.read_only && other.read_only)
}

impl<'a> NodeRoom<'a> {
    pub fn new(allocatable: &Resources, volume_limits: &'a BTreeMap<String, u32>) -> Self {
        Self {
            free: allocatable.clone(),
            volume_limits: Some(volume_limits),
            ..Self::default()
        }
    }

    /// Returns the room on an existing node, where only the pods that `counts` accepts take any.
    pub fn of(
        snapshot: &'a Snapshot,
        state_node: &'a StateNode,
        counts: impl Fn(&Pod) -> bool,
    ) -> Self {
        let mut room = Self::new(&state_node.allocatable, &state_node.volume_limits);
        state_node
            .pods
            .iter()
            .filter(|pod| counts(pod))
            .for_each(|pod| room.take(&snapshot.storage, pod));
        awaited_daemons(snapshot, state_node, counts).for_each(|daemon| room.reserve(&daemon.spec));
        room
    }

    pub fn reserve(&mut self, spec: &'a PodSpec) {
        self.free -= &spec.requests;
        self.ports.extend(&spec.host_ports);
    }

    /// Gives back the resources of a pod that is preempted. Its host ports stay taken.
    pub fn preempt(&mut self, spec: &PodSpec) {
        self.free += &spec.requests;
    }

    pub fn take(&mut self, storage: &'a Storage, pod: &'a Pod) {
        self.reserve(&pod.spec);
        self.disks.extend(&pod.inline_disks);
        self.volumes
            .extend(pod.inline_disks.iter().filter_map(inline_attachment));
        for claim in &pod.volume_claims {
            let driver = storage.driver_of(&pod.namespace, claim);
            self.volumes
                .extend(driver.map(|driver| (driver, pod.namespace.as_str(), claim.as_str())));
        }
    }
}

/// Returns the DaemonSets whose pods have yet to reach a booting node.
pub(crate) fn awaited_daemons<'a>(
    snapshot: &'a Snapshot,
    state_node: &'a StateNode,
    counts: impl Fn(&Pod) -> bool,
) -> impl Iterator<Item = &'a DaemonSet> {
    let has_arrived = move |daemon: &DaemonSet| {
        let is_its_own = |pod: &Pod| {
            pod.namespace == daemon.namespace
                && pod
                    .owner
                    .as_ref()
                    .is_some_and(|owner| owner.name == daemon.name)
        };
        state_node
            .pods
            .iter()
            .any(|pod| pod.is_daemon() && is_its_own(pod) && counts(pod))
    };
    let booting = state_node.state == NodePhase::Booting;
    snapshot.daemon_sets.iter().filter(move |daemon| {
        booting && NodeView::of(state_node).runs(&daemon.spec) && !has_arrived(daemon)
    })
}

/// What some pods need of whichever node they share.
#[derive(Default)]
pub(crate) struct PodLoad<'a> {
    requests: Resources,
    /// One pod for each run of pods with the same spec.
    pub samples: Vec<&'a Pod>,
    /// Those of the samples that have a node selector or node affinity.
    with_selectors: Vec<&'a Pod>,
    ports: Vec<(&'a Pod, &'a HostPort)>,
    disks: Vec<(&'a Pod, &'a InlineDisk)>,
    mounts: Vec<(&'a Pod, &'a str, &'a Volume)>,
}

impl<'a> PodLoad<'a> {
    /// Sums up the pods' needs, and reports what is wrong with them on any instance type with the
    /// taints of `node`.
    pub fn new(
        storage: &'a Storage,
        node: NodeView,
        pods: impl IntoIterator<Item = &'a Pod>,
        violations: &mut Vec<Violation>,
    ) -> Self {
        let mut load = Self::default();
        for pod in pods {
            let mut report = |rule| violations.push(Violation::new(node.name, pod, rule));
            load.requests += &pod.spec.requests;
            if load
                .samples
                .last()
                .is_none_or(|last| !Arc::ptr_eq(&last.spec, &pod.spec))
            {
                load.samples.push(pod);
                if let Some(taint) = untolerated(node.taints(), &pod.spec.tolerations) {
                    report(Rule::Taint(taint.clone()));
                }
            }
            let clash = pod
                .spec
                .host_ports
                .iter()
                .find(|port| load.ports.iter().any(|(_, used)| used.clashes_with(port)));
            if let Some(port) = clash {
                report(Rule::HostPort(port.port));
            }
            load.ports
                .extend(pod.spec.host_ports.iter().map(|port| (pod, port)));
            let is_taken = |disk: &&InlineDisk| {
                load.disks
                    .iter()
                    .any(|(_, used)| disks_conflict(disk, used))
            };
            if let Some(disk) = pod.inline_disks.iter().find(is_taken) {
                report(Rule::DiskConflict(disk.id.clone()));
            }
            load.disks
                .extend(pod.inline_disks.iter().map(|disk| (pod, disk)));
            for claim in &pod.volume_claims {
                match storage.next_mount(pod, claim) {
                    Ok(mount) => load.mounts.push((pod, claim, mount.volume)),
                    Err(problem) => report(Rule::Claim(claim.clone(), problem)),
                }
            }
        }
        let selects =
            |pod: &&Pod| !(pod.spec.node_selector.0.is_empty() && pod.spec.node_terms.is_empty());
        load.with_selectors = load.samples.iter().copied().filter(selects).collect();
        load
    }

    pub fn check(&self, node: NodeView, room: &NodeRoom, violations: &mut Vec<Violation>) {
        let mut report = |pod, rule| violations.push(Violation::new(node.name, pod, rule));
        for pod in self
            .with_selectors
            .iter()
            .filter(|pod| !node.is_selected_by(&pod.spec))
        {
            report(pod, Rule::NodeAffinity(node.instance_type_name()));
        }
        for (pod, port) in self
            .ports
            .iter()
            .filter(|(_, port)| room.ports.iter().any(|used| used.clashes_with(port)))
        {
            report(pod, Rule::HostPort(port.port));
        }
        for (pod, disk) in &self.disks {
            if room.disks.iter().any(|used| disks_conflict(disk, used)) {
                report(pod, Rule::DiskConflict(disk.id.clone()));
            }
        }
        for (pod, claim, _) in self
            .mounts
            .iter()
            .filter(|(.., volume)| !node.meets_any(&volume.node_terms))
        {
            report(pod, Rule::VolumeAffinity((*claim).to_owned()));
        }
        // Like kube-scheduler, this ignores an overcommitted resource that the pods do not request.
        for (resource, amount) in self.requests.iter() {
            let excess = amount.saturating_sub(room.free.get(resource));
            if excess > 0 {
                let rule = Rule::Resource {
                    instance_type: node.instance_type_name(),
                    resource: resource.to_owned(),
                    excess,
                };
                violations.push(Violation::of_node(node.name, rule));
            }
        }
        if !self.mounts.is_empty() || !self.disks.is_empty() {
            self.check_attachments(node, room, violations);
        }
    }

    fn check_attachments(&self, node: NodeView, room: &NodeRoom, violations: &mut Vec<Violation>) {
        let attachments = self.mounts.iter().filter_map(|(pod, claim, volume)| {
            Some((volume.driver.as_deref()?, pod.namespace.as_str(), *claim))
        });
        let added: FxHashSet<_> = attachments
            .chain(
                self.disks
                    .iter()
                    .filter_map(|(_, disk)| inline_attachment(disk)),
            )
            .filter(|attachment| !room.volumes.contains(attachment))
            .collect();
        for (driver, &limit) in room.volume_limits.into_iter().flatten() {
            let [new, old] = [&added, &room.volumes]
                .map(|set| set.iter().filter(|(own, ..)| own == driver).count());
            if new > 0 && new + old > limit as usize {
                let rule = Rule::VolumeLimit {
                    instance_type: node.instance_type_name(),
                    driver: driver.clone(),
                    count: new + old,
                    limit,
                };
                violations.push(Violation::of_node(node.name, rule));
            }
        }
    }
}
