//! The pods that already run on existing nodes: the resources they leave free, and how topology
//! rules count them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use joiner_model::{NodePhase, Pod, PodSpec, Snapshot, StateNode};
use rustc_hash::FxHashMap;

use super::daemons::DaemonPlacement;
use super::targets::PlacementTargets;
use super::topology::{Topology, TopologyRule};
use super::topology_groups::TopologyGroupIndex;
use crate::domain_counts::{DomainCounts, TopologyPod};
use crate::hostname_counts::{HostnameCounts, HostnameRules};
use crate::resources::{self, ResourceDimensions, ResourceVector};

/// Identifies pods that are alike. Replicas share one spec, so its address and the namespace
/// suffice.
type ReplicaKey<'a> = (*const PodSpec, &'a str);

fn replica_key(pod: &Pod) -> ReplicaKey<'_> {
    (Arc::as_ptr(&pod.spec), &pod.namespace)
}

fn running(state_node: &StateNode) -> impl Iterator<Item = &Pod> {
    state_node
        .pods
        .iter()
        .map(|pod| &**pod)
        .filter(|pod| !pod.is_finished())
}

/// The anti-affinity and host port rules of the running pods, which also bind pods that come later.
pub struct RunningPods<'a>(FxHashMap<ReplicaKey<'a>, Vec<TopologyRule>>);

impl<'a> RunningPods<'a> {
    pub fn new(targets: &PlacementTargets<'a>, topology: &mut Topology<'a>) -> Self {
        let mut rules = FxHashMap::default();
        for pod in targets
            .state_nodes
            .iter()
            .flat_map(|state_node| running(state_node))
        {
            if !pod.spec.anti_affinity.is_empty() || !pod.spec.host_ports.is_empty() {
                rules.entry(replica_key(pod)).or_insert_with(|| {
                    topology.symmetric_rules(targets, &pod.namespace, &pod.spec)
                });
            }
        }
        Self(rules)
    }

    /// Counts the running pods in the `relevant` topology groups. Returns the counts by domain and
    /// those of each existing node.
    pub fn count(
        &self,
        targets: &PlacementTargets<'a>,
        topology: &Topology<'a>,
        index: &TopologyGroupIndex<'_, 'a>,
        relevant: &FixedBitSet,
    ) -> (DomainCounts, Vec<HostnameCounts>) {
        let mut domain_counts = DomainCounts::new(topology);
        let mut node_counts = vec![HostnameCounts::of_existing_node(); targets.state_nodes.len()];
        if relevant.is_clear() {
            return (domain_counts, node_counts);
        }
        let mut known: FxHashMap<_, (Vec<usize>, Vec<TopologyRule>, HostnameRules)> =
            FxHashMap::default();
        for (position, state_node) in targets.state_nodes.iter().enumerate() {
            for pod in running(state_node) {
                let terminating = pod.deleted.is_some();
                let (member_of, rules, hostname_rules) = known
                    .entry((replica_key(pod), terminating))
                    .or_insert_with(|| {
                        let mut member_of = index.groups_of(&pod.namespace, &pod.spec);
                        member_of.retain(|group| {
                            relevant[*group]
                                && !(terminating && topology.groups[*group].is_for_spread())
                        });
                        let mut rules = self.0.get(&replica_key(pod)).cloned().unwrap_or_default();
                        rules.retain(|rule| relevant[topology.counted_and_exempt(rule.group).0]);
                        let hostname_rules = topology.hostname_rules(&member_of, &rules);
                        (member_of, rules, hostname_rules)
                    });
                domain_counts.add(
                    topology,
                    TopologyPod { member_of, rules },
                    targets.offers.len() + position,
                    1,
                );
                node_counts[position].add(hostname_rules, 1);
            }
        }
        (domain_counts, node_counts)
    }
}

/// Returns the resources that an existing node has free. A booting node keeps room for the
/// DaemonSets whose pods have not arrived yet. With `preempts`, placeholder DaemonSets take none.
pub fn free_room(
    snapshot: &Snapshot,
    state_node: &StateNode,
    target: usize,
    daemons: &[DaemonPlacement],
    dimensions: &ResourceDimensions,
    preempts: bool,
) -> ResourceVector {
    let gives_way = |spec: &PodSpec| preempts && snapshot.settings.is_below_cutoff(spec);
    let staying = running(state_node).filter(|pod| !(gives_way(&pod.spec) && pod.is_daemon()));
    let mut used = staying.map(|pod| &pod.spec.requests).sum();
    if state_node.state == NodePhase::Booting {
        let is_there = |daemon: &DaemonPlacement| {
            let named = |pod: &Pod| {
                pod.owner
                    .as_ref()
                    .is_some_and(|owner| owner.name == daemon.set.name)
            };
            running(state_node)
                .any(|pod| pod.is_daemon() && pod.namespace == daemon.set.namespace && named(pod))
        };
        for daemon in daemons
            .iter()
            .filter(|daemon| daemon.targets.contains(target) && !is_there(daemon))
            .filter(|daemon| !gives_way(&daemon.set.spec))
        {
            used += &daemon.set.spec.requests;
        }
    }
    let mut attached = BTreeMap::new();
    if dimensions.has_volumes() {
        let claims: BTreeSet<_> = running(state_node)
            .flat_map(|pod| {
                pod.volume_claims
                    .iter()
                    .map(|claim| (&pod.namespace, claim))
            })
            .collect();
        let disks = running(state_node).flat_map(|pod| &pod.inline_disks);
        claims
            .into_iter()
            .filter_map(|(namespace, claim)| snapshot.storage.driver_of(namespace, claim))
            .chain(disks.unique().filter_map(|disk| disk.driver))
            .for_each(|driver| *attached.entry(driver).or_default() += 1);
    }
    let mut room = dimensions.room_of_node(state_node);
    resources::take(&mut room, &dimensions.request(&used, &attached), 1);
    room
}
