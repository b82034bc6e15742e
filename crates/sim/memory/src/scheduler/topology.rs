//! The filters that depend on where other pods are: topology spread, pod affinity and
//! anti-affinity.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{AffinityTerm, Labels, Pod, Spread, keys};

use super::filter::{matches_node_affinity, tolerates};
use crate::cluster::{NodeInfo, SimCluster};

/// A topology key and one of its values.
pub type Domain<'a> = (&'a str, &'a str);

pub fn domain<'a>(key: &'a str, labels: &'a Labels) -> Option<Domain<'a>> {
    Some((key, labels.get(key)?))
}

/// Returns whether `term`, which belongs to the pod `holder`, selects the pod `other`.
pub fn selects(cluster: &SimCluster, holder: &Pod, term: &AffinityTerm, other: &Pod) -> bool {
    let in_scope = || match &term.namespace_selector {
        None if term.namespaces.is_empty() => other.namespace == holder.namespace,
        _ if term.namespaces.contains(&other.namespace) => true,
        Some(selector) => selector.matches(&cluster.namespace_labels(&other.namespace)),
        None => false,
    };
    term.selector.matches(&other.spec.labels) && in_scope()
}

/// Lists each bound pod with the labels of its node.
pub fn bound_pods(cluster: &SimCluster) -> impl Iterator<Item = (&Pod, &Labels)> {
    cluster
        .node_infos()
        .flat_map(|info| info.pods.values().map(|pod| (&**pod, &info.node.labels)))
}

/// Returns whether a term is about more than one node.
pub fn is_wide(term: &AffinityTerm) -> bool {
    term.topology_key != keys::HOSTNAME
}

/// Returns whether anti-affinity on the hostname keeps a pod apart from one on this node.
pub fn clashes_on_node(cluster: &SimCluster, pod: &Pod, info: &NodeInfo) -> bool {
    let avoids = |holder: &Pod, other: &Pod| {
        let mut terms = holder.spec.anti_affinity.iter();
        terms.any(|term| !is_wide(term) && selects(cluster, holder, term, other))
    };
    info.node.labels.contains_key(keys::HOSTNAME)
        && (info.pods.values()).any(|other| avoids(pod, other) || avoids(other, pod))
}

/// Lists each bound pod that has terms which [`clashes_on_node`] does not cover, with the labels of its node.
pub fn term_holders(cluster: &SimCluster) -> impl Iterator<Item = (&Pod, &Labels)> {
    let pods = cluster.with_affinity.values();
    pods.filter_map(|pod| {
        Some((
            &**pod,
            &cluster.node_infos.get(pod.node_name.as_ref()?)?.node.labels,
        ))
    })
}

/// Counts the pods that `spread` selects in each domain. A node counts only if it has the topology
/// keys of all the pod's constraints with the same `whenUnsatisfiable`.
pub fn spread_counts<'a>(
    cluster: &'a SimCluster,
    pod: &Pod,
    spread: &Spread,
) -> BTreeMap<&'a str, usize> {
    let peers = || {
        pod.spec
            .spread
            .iter()
            .filter(|other| other.required == spread.required)
    };
    let eligible = |info: &&NodeInfo| {
        peers().all(|peer| info.node.labels.contains_key(&peer.topology_key))
            && (!spread.honor_node_affinity || matches_node_affinity(&pod.spec, &info.node.labels))
            && (!spread.honor_taints || tolerates(&pod.spec, &info.node))
    };
    let counted = |other: &Pod| {
        other.deleted.is_none()
            && spread.selector.matches(&other.spec.labels)
            && other.namespace == pod.namespace
    };
    let mut counts = BTreeMap::new();
    for info in cluster.node_infos().filter(eligible) {
        if let Some(value) = info.node.labels.get(&spread.topology_key) {
            *counts.entry(value.as_str()).or_default() +=
                info.pods.values().filter(|other| counted(other)).count();
        }
    }
    counts
}

/// The required spread, affinity and anti-affinity of one pod, as sets of domains. Anti-affinity on
/// the hostname is left to [`clashes_on_node`].
pub struct TopologyFilter<'a> {
    /// The node must have each of these keys.
    needed_keys: Vec<&'a str>,
    /// The domains that spread or anti-affinity rules out.
    forbidden: BTreeSet<Domain<'a>>,
    forbidden_keys: BTreeSet<&'a str>,
    affinity: &'a [AffinityTerm],
    /// The domains that have a pod which meets every affinity term. `None` means that any domain
    /// will do.
    affinity_domains: Option<BTreeSet<Domain<'a>>>,
}

impl<'a> TopologyFilter<'a> {
    pub fn new(cluster: &'a SimCluster, pod: &'a Pod) -> Self {
        let spec = &pod.spec;
        let spreads = || spec.spread.iter().filter(|spread| spread.required);
        let mut forbidden: BTreeSet<_> = spreads()
            .flat_map(|spread| too_full(cluster, pod, spread))
            .collect();
        for term in spec.anti_affinity.iter().filter(|term| is_wide(term)) {
            let avoided =
                bound_pods(cluster).filter(|(other, _)| selects(cluster, pod, term, other));
            forbidden.extend(avoided.filter_map(|(_, labels)| domain(&term.topology_key, labels)));
        }
        for (holder, labels) in term_holders(cluster) {
            let against = holder
                .spec
                .anti_affinity
                .iter()
                .filter(|term| is_wide(term) && selects(cluster, holder, term, pod));
            forbidden.extend(against.filter_map(|term| domain(&term.topology_key, labels)));
        }
        let affinity_keys = spec.affinity.iter().map(|term| term.topology_key.as_str());
        Self {
            needed_keys: spreads()
                .map(|spread| spread.topology_key.as_str())
                .chain(affinity_keys)
                .collect(),
            forbidden_keys: forbidden.iter().map(|(key, _)| *key).collect(),
            forbidden,
            affinity: &spec.affinity,
            affinity_domains: affinity_domains(cluster, pod, |_| true),
        }
    }

    pub fn allow(&self, labels: &Labels) -> bool {
        let is_in = |domains: &BTreeSet<Domain>, key: &str| {
            domain(key, labels).is_some_and(|it| domains.contains(&it))
        };
        self.needed_keys.iter().all(|key| labels.contains_key(*key))
            && !self
                .forbidden_keys
                .iter()
                .any(|key| is_in(&self.forbidden, key))
            && (self.affinity_domains.as_ref()).is_none_or(|domains| {
                self.affinity
                    .iter()
                    .all(|term| is_in(domains, &term.topology_key))
            })
    }
}

/// Returns the domains in which one more pod would exceed `maxSkew`.
fn too_full<'a>(cluster: &'a SimCluster, pod: &Pod, spread: &'a Spread) -> Vec<Domain<'a>> {
    let counts = spread_counts(cluster, pod, spread);
    let enough_domains = counts.len() >= spread.min_domains as usize;
    let fewest = if enough_domains {
        counts.values().copied().min().unwrap_or(0)
    } else {
        0
    };
    let itself = usize::from(spread.selector.matches(&pod.spec.labels));
    let full = counts
        .into_iter()
        .filter(|(_, count)| count + itself > fewest + spread.max_skew as usize);
    full.map(|(value, _)| (spread.topology_key.as_str(), value))
        .collect()
}

/// Returns whether a pod's affinity is met on a node even without the node's pods of a lower
/// priority. kube-scheduler preempts only there, so a pod never evicts what it must be near.
pub fn affinity_outlasts_victims(cluster: &SimCluster, pod: &Pod, info: &NodeInfo) -> bool {
    let stays = |other: &Pod| {
        other.spec.priority >= pod.spec.priority
            || other.node_name.as_ref() != Some(&info.node.name)
    };
    affinity_domains(cluster, pod, stays).is_none_or(|domains| {
        pod.spec.affinity.iter().all(|term| {
            domain(&term.topology_key, &info.node.labels).is_some_and(|it| domains.contains(&it))
        })
    })
}

fn affinity_domains<'a>(
    cluster: &'a SimCluster,
    pod: &'a Pod,
    counts: impl Fn(&Pod) -> bool,
) -> Option<BTreeSet<Domain<'a>>> {
    let terms = &pod.spec.affinity;
    if terms.is_empty() {
        return None;
    }
    let meets_all = |other: &Pod| terms.iter().all(|term| selects(cluster, pod, term, other));
    let domains: BTreeSet<_> = (bound_pods(cluster)
        .filter(|(other, _)| counts(other) && meets_all(other)))
    .flat_map(|(_, labels)| {
        terms
            .iter()
            .filter_map(|term| domain(&term.topology_key, labels))
    })
    .collect();
    // As in kube-scheduler, the first pod of a group with affinity to itself may go anywhere.
    if domains.is_empty() && meets_all(pod) {
        None
    } else {
        Some(domains)
    }
}
