//! What the pods that run already leave for those to come.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use joiner_model::{NodePhase, Pod, PodSpec, Snapshot, StateNode};
use rustc_hash::FxHashMap;

use super::daemons::Daemon;
use super::groups::GroupIndex;
use super::sites::Sites;
use super::topology::{Rule, Topology};
use crate::amounts::{self, Amounts, Dimensions};
use crate::census::{Census, Resident};
use crate::tally::{Footprint, Tally};

/// Replicas share their spec, so its address tells which have been looked at.
type Likeness<'a> = (*const PodSpec, &'a str);

fn likeness(pod: &Pod) -> Likeness<'_> {
    (Arc::as_ptr(&pod.spec), &pod.namespace)
}

fn running(state_node: &StateNode) -> impl Iterator<Item = &Pod> {
    state_node.pods.iter().map(|pod| &**pod).filter(|pod| !pod.is_finished())
}

/// The lasting rules of the hosts' pods.
pub struct Residents<'a>(FxHashMap<Likeness<'a>, Vec<Rule>>);

impl<'a> Residents<'a> {
    pub fn new(sites: &Sites<'a>, topology: &mut Topology<'a>) -> Self {
        let mut rules = FxHashMap::default();
        for pod in sites.state_nodes.iter().flat_map(|state_node| running(state_node)) {
            if !pod.spec.anti_affinity.is_empty() || !pod.spec.host_ports.is_empty() {
                rules.entry(likeness(pod)).or_insert_with(|| topology.lasting_rules(sites, &pod.namespace, &pod.spec));
            }
        }
        Self(rules)
    }

    /// Counts them in the groups that matter to a pending pod: the census, and a tally for each host.
    pub fn count(
        &self,
        sites: &Sites<'a>,
        topology: &Topology<'a>,
        index: &GroupIndex<'_, 'a>,
        relevant: &FixedBitSet,
    ) -> (Census, Vec<Tally>) {
        let mut census = Census::new(topology);
        let mut tallies = vec![Tally::default(); sites.state_nodes.len()];
        if relevant.is_clear() {
            return (census, tallies);
        }
        let mut known: FxHashMap<_, (Vec<usize>, Vec<Rule>, Footprint)> = FxHashMap::default();
        for (place, state_node) in sites.state_nodes.iter().enumerate() {
            for pod in running(state_node) {
                let terminating = pod.deleted.is_some();
                let (member_of, rules, footprint) = known.entry((likeness(pod), terminating)).or_insert_with(|| {
                    let mut member_of = index.groups_of(&pod.namespace, &pod.spec);
                    member_of
                        .retain(|group| relevant[*group] && !(terminating && topology.groups[*group].is_for_spread()));
                    let mut rules = self.0.get(&likeness(pod)).cloned().unwrap_or_default();
                    rules.retain(|rule| relevant[rule.group]);
                    let footprint = topology.footprint(&member_of, &rules);
                    (member_of, rules, footprint)
                });
                census.add(topology, Resident { member_of, rules }, sites.offers.len() + place, 1);
                tallies[place].add(footprint, 1);
            }
        }
        (census, tallies)
    }
}

pub fn free_room(
    snapshot: &Snapshot,
    state_node: &StateNode,
    site: usize,
    daemons: &[Daemon],
    dimensions: &Dimensions,
) -> Amounts {
    let mut used = running(state_node).map(|pod| &pod.spec.requests).sum();
    if state_node.state == NodePhase::Booting {
        let is_there = |daemon: &Daemon| {
            let named = |pod: &Pod| pod.owner.as_ref().is_some_and(|owner| owner.name == daemon.set.name);
            running(state_node).any(|pod| pod.is_daemon() && pod.namespace == daemon.set.namespace && named(pod))
        };
        for daemon in daemons.iter().filter(|daemon| daemon.sites.contains(site) && !is_there(daemon)) {
            used += &daemon.set.spec.requests;
        }
    }
    let mut attached = BTreeMap::new();
    if dimensions.has_volumes() {
        let claims: BTreeSet<_> =
            running(state_node).flat_map(|pod| pod.volume_claims.iter().map(|claim| (&pod.namespace, claim))).collect();
        let mounts = claims.into_iter().filter_map(|(namespace, claim)| snapshot.storage.mount(namespace, claim).ok());
        mounts
            .filter_map(|mount| mount.volume.driver.as_deref())
            .for_each(|driver| *attached.entry(driver).or_default() += 1);
    }
    let mut room = dimensions.room(&state_node.allocatable, &state_node.volume_limits);
    amounts::take(&mut room, &dimensions.request(&used, &attached), 1);
    room
}
