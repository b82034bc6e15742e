//! The rules that depend on where other pods are.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{AffinityTerm, Labels, Pod, Spread};

use super::filter::{suits, tolerates};
use crate::cluster::{Cluster, Seat};

/// A topology key and one of its values.
pub type Domain<'a> = (&'a str, &'a str);

pub fn domain<'a>(key: &'a str, labels: &'a Labels) -> Option<Domain<'a>> {
    Some((key, labels.get(key)?))
}

/// Whether a term of `holder` selects `other`.
pub fn selects(cluster: &Cluster, holder: &Pod, term: &AffinityTerm, other: &Pod) -> bool {
    let in_scope = || match &term.namespace_selector {
        None if term.namespaces.is_empty() => other.namespace == holder.namespace,
        _ if term.namespaces.contains(&other.namespace) => true,
        Some(selector) => selector.matches(&cluster.namespace_labels(&other.namespace)),
        None => false,
    };
    term.selector.matches(&other.spec.labels) && in_scope()
}

/// Each bound pod with the labels of its node.
pub fn bound_pods(cluster: &Cluster) -> impl Iterator<Item = (&Pod, &Labels)> {
    cluster.seats().flat_map(|seat| seat.pods.values().map(|pod| (&**pod, &seat.node.labels)))
}

/// Each bound pod that has terms of its own, with the labels of its node.
pub fn term_holders(cluster: &Cluster) -> impl Iterator<Item = (&Pod, &Labels)> {
    let pods = cluster.with_affinity.values();
    pods.filter_map(|pod| Some((&**pod, &cluster.seats.get(pod.node_name.as_ref()?)?.node.labels)))
}

/// The pods that `spread` counts in each domain. Nodes need the keys of all the pod's constraints of its strength.
pub fn spread_counts<'a>(cluster: &'a Cluster, pod: &Pod, spread: &Spread) -> BTreeMap<&'a str, usize> {
    let peers = || pod.spec.spread.iter().filter(|other| other.required == spread.required);
    let eligible = |seat: &&Seat| {
        peers().all(|peer| seat.node.labels.contains_key(&peer.topology_key))
            && (!spread.honor_node_affinity || suits(&pod.spec, &seat.node.labels))
            && (!spread.honor_taints || tolerates(&pod.spec, &seat.node))
    };
    let counted = |other: &Pod| {
        other.deleted.is_none() && spread.selector.matches(&other.spec.labels) && other.namespace == pod.namespace
    };
    let mut counts = BTreeMap::new();
    for seat in cluster.seats().filter(eligible) {
        if let Some(value) = seat.node.labels.get(&spread.topology_key) {
            *counts.entry(value.as_str()).or_default() += seat.pods.values().filter(|other| counted(other)).count();
        }
    }
    counts
}

/// The required spread, affinity and anti-affinity of one pod, as sets of domains.
pub struct Rules<'a> {
    /// The node must have each of these keys.
    needed_keys: Vec<&'a str>,
    closed: BTreeSet<Domain<'a>>,
    closed_keys: BTreeSet<&'a str>,
    affinity: &'a [AffinityTerm],
    /// Where pods run that meet every affinity term. `None` when any domain will do.
    company: Option<BTreeSet<Domain<'a>>>,
}

impl<'a> Rules<'a> {
    pub fn new(cluster: &'a Cluster, pod: &'a Pod) -> Self {
        let spec = &pod.spec;
        let spreads = || spec.spread.iter().filter(|spread| spread.required);
        let mut closed: BTreeSet<_> = spreads().flat_map(|spread| too_full(cluster, pod, spread)).collect();
        for term in &spec.anti_affinity {
            let shunned = bound_pods(cluster).filter(|(other, _)| selects(cluster, pod, term, other));
            closed.extend(shunned.filter_map(|(_, labels)| domain(&term.topology_key, labels)));
        }
        for (holder, labels) in term_holders(cluster) {
            let against = holder.spec.anti_affinity.iter().filter(|term| selects(cluster, holder, term, pod));
            closed.extend(against.filter_map(|term| domain(&term.topology_key, labels)));
        }
        let affinity_keys = spec.affinity.iter().map(|term| term.topology_key.as_str());
        Self {
            needed_keys: spreads().map(|spread| spread.topology_key.as_str()).chain(affinity_keys).collect(),
            closed_keys: closed.iter().map(|(key, _)| *key).collect(),
            closed,
            affinity: &spec.affinity,
            company: company(cluster, pod),
        }
    }

    pub fn allow(&self, labels: &Labels) -> bool {
        let is_in = |domains: &BTreeSet<Domain>, key: &str| domain(key, labels).is_some_and(|it| domains.contains(&it));
        self.needed_keys.iter().all(|key| labels.contains_key(*key))
            && !self.closed_keys.iter().any(|key| is_in(&self.closed, key))
            && (self.company.as_ref())
                .is_none_or(|with| self.affinity.iter().all(|term| is_in(with, &term.topology_key)))
    }
}

fn too_full<'a>(cluster: &'a Cluster, pod: &Pod, spread: &'a Spread) -> Vec<Domain<'a>> {
    let counts = spread_counts(cluster, pod, spread);
    let enough_domains = counts.len() >= spread.min_domains as usize;
    let fewest = counts.values().copied().min().filter(|_| enough_domains).unwrap_or(0);
    let itself = usize::from(spread.selector.matches(&pod.spec.labels));
    let full = counts.into_iter().filter(|(_, count)| count + itself > fewest + spread.max_skew as usize);
    full.map(|(value, _)| (spread.topology_key.as_str(), value)).collect()
}

fn company<'a>(cluster: &'a Cluster, pod: &'a Pod) -> Option<BTreeSet<Domain<'a>>> {
    let terms = Some(&pod.spec.affinity).filter(|terms| !terms.is_empty())?;
    let meets_all = |other: &Pod| terms.iter().all(|term| selects(cluster, pod, term, other));
    let domains: BTreeSet<_> = (bound_pods(cluster).filter(|(other, _)| meets_all(other)))
        .flat_map(|(_, labels)| terms.iter().filter_map(|term| domain(&term.topology_key, labels)))
        .collect();
    // The first pod of a group that wants its own company may go anywhere.
    (!domains.is_empty() || !meets_all(pod)).then_some(domains)
}
