//! The rules between pods on different nodes, checked on the state that a plan leaves behind.
//!
//! Anti-affinity is checked here, and pod affinity and topology spread in the submodules.

mod affinity;
mod spread;

use std::hash::Hash;

use joiner_model::{AffinityTerm, PodSpec, Snapshot};
use rustc_hash::FxHashMap;

use crate::pod_index::{PodIndex, PodsOnNode, Presence};
use crate::{Rule, Violation};

/// Returns the topology keys of all of a pod's required rules.
pub(crate) fn keys_of(spec: &PodSpec) -> impl Iterator<Item = &str> {
    needed_keys(spec).chain(
        spec.anti_affinity
            .iter()
            .map(|term| term.topology_key.as_str()),
    )
}

/// Returns the topology keys that a pod's node must have as labels. Anti-affinity needs none,
/// because it is met where its key is missing.
pub(crate) fn needed_keys(spec: &PodSpec) -> impl Iterator<Item = &str> {
    let spreads = spec
        .spread
        .iter()
        .filter(|spread| spread.required)
        .map(|spread| spread.topology_key.as_str());
    spreads.chain(spec.affinity.iter().map(|term| term.topology_key.as_str()))
}

pub(crate) fn check<'a>(
    snapshot: &'a Snapshot,
    index: &PodIndex<'a>,
    violations: &mut Vec<Violation>,
) {
    for replica_group in index
        .replica_groups
        .iter()
        .filter(|replica_group| replica_group.has_planned)
    {
        for key in needed_keys(replica_group.spec) {
            let unlabelled = replica_group.entries.iter().filter(|entry| {
                entry.presence == Presence::Planned && index.domain(entry, key).is_none()
            });
            violations.extend(
                unlabelled.map(|entry| violation(index, entry, Rule::NoDomain(key.to_owned()))),
            );
        }
    }
    let terms = index.with_anti_affinity.iter().flat_map(|&id| {
        let replica_group = &index.replica_groups[id];
        replica_group
            .spec
            .anti_affinity
            .iter()
            .map(move |term| ((replica_group.namespace, term), id))
    });
    for ((own_namespace, term), owners) in grouped(terms) {
        check_anti_affinity(index, own_namespace, term, &owners, violations);
    }
    affinity::check(index, violations);
    spread::check(snapshot, index, violations);
}

fn check_anti_affinity(
    index: &PodIndex,
    own_namespace: &str,
    term: &AffinityTerm,
    owners: &[usize],
    violations: &mut Vec<Violation>,
) {
    let terms = std::slice::from_ref(term);
    let key = &term.topology_key;
    let homes = index.entries(owners);
    let homes = homes.filter_map(|entry| index.domain(entry, key));
    let matching = index.select_in_domains(own_namespace, term, homes);
    if !owners
        .iter()
        .chain(&matching)
        .any(|id| index.replica_groups[*id].has_planned)
    {
        return;
    }
    // For each domain, this holds how many pods match and one planned pod among them.
    let mut found: FxHashMap<&str, (u32, Option<&PodsOnNode>)> = FxHashMap::default();
    for entry in index.entries(&matching) {
        if let Some(domain) = index.domain(entry, key) {
            let (count, planned) = found.entry(domain).or_default();
            *count += entry.count;
            *planned = planned.or((entry.presence == Presence::Planned).then_some(entry));
        }
    }
    for replica_group in owners.iter().map(|id| &index.replica_groups[*id]) {
        let itself =
            u32::from(index.all_select(own_namespace, terms, own_namespace, replica_group.spec));
        for entry in &replica_group.entries {
            let Some(&(count, planned)) = index
                .domain(entry, key)
                .and_then(|domain| found.get(domain))
            else {
                continue;
            };
            let offender = if entry.presence == Presence::Planned {
                (count > itself).then_some(entry)
            } else {
                planned
            };
            violations.extend(
                offender.map(|entry| violation(index, entry, Rule::AntiAffinity(key.clone()))),
            );
        }
    }
}

fn violation(index: &PodIndex, entry: &PodsOnNode, rule: Rule) -> Violation {
    Violation {
        node: Some(index.nodes[entry.position].name.to_owned()),
        pod: entry.pod.map(|pod| pod.id()),
        rule,
    }
}

/// Returns each distinct rule with the replica groups that carry it, in the order in which the
/// rules first appear.
fn grouped<R: Clone + Eq + Hash>(
    carried: impl Iterator<Item = (R, usize)>,
) -> Vec<(R, Vec<usize>)> {
    let mut positions = FxHashMap::default();
    let mut groups: Vec<(R, Vec<usize>)> = Vec::new();
    for (rule, replica_group) in carried {
        let position = *positions.entry(rule.clone()).or_insert(groups.len());
        match groups.get_mut(position) {
            Some((_, replica_groups)) if replica_groups.last() == Some(&replica_group) => {}
            Some((_, replica_groups)) => replica_groups.push(replica_group),
            None => groups.push((rule, vec![replica_group])),
        }
    }
    groups
}
