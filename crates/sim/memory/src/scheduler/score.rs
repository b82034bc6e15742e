//! kube-scheduler's default scoring plugins, with their default weights. Image locality is left
//! out.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use joiner_model::{AffinityTerm, Effect, Pod, Weighted, keys};

use super::topology::{Domain, bound_pods, domain, selects, spread_counts, term_holders};
use crate::cluster::{NodeInfo, SimCluster, replica_key};

const TOP: f64 = 100.0;
/// The `maxSkew` of kube-scheduler's default constraints, for a pod that has none of its own.
const DEFAULT_SPREAD: [(&str, u32); 2] = [(keys::HOSTNAME, 3), (keys::ZONE, 5)];
/// The requests that are assumed for a pod that states none.
const DEFAULT_CPU: i64 = 100;
const DEFAULT_MEMORY: i64 = 200 << 20;

/// Returns the node with the highest weighted score. Ties are broken at random.
pub fn best<'a>(
    cluster: &SimCluster,
    pod: &Pod,
    node_infos: &[&'a NodeInfo],
    rng: &mut Rng,
) -> Option<&'a NodeInfo> {
    if node_infos.len() < 2 {
        return node_infos.first().copied();
    }
    let each = |score: fn(&Pod, &NodeInfo) -> f64| {
        node_infos
            .iter()
            .map(|info| score(pod, info))
            .collect::<Vec<_>>()
    };
    let plugins = [
        (
            3,
            normalize(each(untolerated_soft_taints))
                .into_iter()
                .map(|share| TOP - share)
                .collect(),
        ),
        (2, normalize(each(preferred_node_affinity))),
        (2, spread(cluster, pod, node_infos)),
        (2, pod_affinity(cluster, pod, node_infos)),
        (1, each(least_allocated)),
        (1, each(balanced)),
    ];
    let total = |index: usize| {
        plugins
            .iter()
            .map(|(weight, scores)| weight * scores[index] as i64)
            .sum::<i64>()
    };
    let highest = (0..node_infos.len()).map(total).max()?;
    rng.choice(
        (0..node_infos.len())
            .filter(|index| total(*index) == highest)
            .collect::<Vec<_>>(),
    )
    .map(|index| node_infos[index])
}

fn range(scores: impl Iterator<Item = f64>) -> (f64, f64) {
    scores.fold((f64::MAX, f64::MIN), |(low, high), score| {
        (low.min(score), high.max(score))
    })
}

/// Scales the scores so that the highest is 100.
fn normalize(scores: Vec<f64>) -> Vec<f64> {
    let (_, highest) = range(scores.iter().copied());
    scores
        .into_iter()
        .map(|score| {
            if highest > 0.0 {
                TOP * score / highest
            } else {
                0.0
            }
        })
        .collect()
}

fn untolerated_soft_taints(pod: &Pod, info: &NodeInfo) -> f64 {
    let soft = info
        .node
        .taints
        .iter()
        .filter(|taint| taint.effect == Effect::PreferNoSchedule);
    soft.filter(|taint| !pod.spec.tolerates(taint)).count() as f64
}

fn preferred_node_affinity(pod: &Pod, info: &NodeInfo) -> f64 {
    let met = pod
        .spec
        .preferred_node_terms
        .iter()
        .filter(|preferred| preferred.term.matches(&info.node.labels));
    met.map(|preferred| f64::from(preferred.weight)).sum()
}

fn share(requested: f64, allocatable: i64) -> f64 {
    (requested / allocatable.max(1) as f64).min(1.0)
}

fn least_allocated(pod: &Pod, info: &NodeInfo) -> f64 {
    let or_default = |amount: i64, default: i64| if amount == 0 { default } else { amount } as f64;
    let requests = info
        .pods
        .values()
        .map(|other| &other.spec.requests)
        .chain([&pod.spec.requests]);
    let (cpu, memory) = requests.fold((0.0, 0.0), |(cpu, memory), it| {
        (
            cpu + or_default(it.cpu, DEFAULT_CPU),
            memory + or_default(it.memory, DEFAULT_MEMORY),
        )
    });
    TOP * (1.0
        - (share(cpu, info.node.allocatable.cpu) + share(memory, info.node.allocatable.memory))
            / 2.0)
}

fn balanced(pod: &Pod, info: &NodeInfo) -> f64 {
    let used = |name| {
        share(
            info.requested.get(name) as f64 + pod.spec.requests.get(name) as f64,
            info.node.allocatable.get(name),
        )
    };
    TOP * (1.0 - (used(keys::CPU) - used(keys::MEMORY)).abs() / 2.0)
}

/// A `ScheduleAnyway` constraint's topology key and `maxSkew`, with its count of pods in each
/// domain.
type SoftSpread<'a> = (&'a str, u32, BTreeMap<&'a str, usize>);

fn soft_spreads<'a>(cluster: &'a SimCluster, pod: &'a Pod) -> Vec<SoftSpread<'a>> {
    if !pod.spec.spread.is_empty() {
        let soft = pod.spec.spread.iter().filter(|spread| !spread.required);
        return soft
            .map(|it| {
                (
                    it.topology_key.as_str(),
                    it.max_skew,
                    spread_counts(cluster, pod, it),
                )
            })
            .collect();
    }
    let owner = replica_key(pod).filter(|(_, owner)| owner.kind != "Job");
    let Some(siblings) = owner.and_then(|owner| cluster.replicas.get(&owner)) else {
        return Vec::new();
    };
    let by_domain = |(key, skew): (&'a str, u32)| {
        let mut counts = BTreeMap::new();
        for (node, count) in siblings {
            if let Some(value) = cluster
                .node_infos
                .get(node)
                .and_then(|info| info.node.labels.get(key))
            {
                *counts.entry(value.as_str()).or_default() += *count as usize;
            }
        }
        (key, skew, counts)
    };
    DEFAULT_SPREAD.map(by_domain).into()
}

/// Scores nodes as the PodTopologySpread plugin does.
fn spread(cluster: &SimCluster, pod: &Pod, node_infos: &[&NodeInfo]) -> Vec<f64> {
    let mut crowding = vec![Some(0.0); node_infos.len()];
    for (key, skew, counts) in soft_spreads(cluster, pod) {
        let values: Vec<_> = node_infos
            .iter()
            .map(|info| info.node.labels.get(key))
            .collect();
        let weight = (values.iter().flatten().collect::<BTreeSet<_>>().len() as f64 + 2.0).ln();
        for (sum, value) in crowding.iter_mut().zip(values) {
            let pods = value.map(|value| counts.get(value.as_str()).copied().unwrap_or(0) as f64);
            *sum = sum
                .zip(pods)
                .map(|(sum, pods)| sum + pods * weight + f64::from(skew) - 1.0);
        }
    }
    let (low, high) = range(crowding.iter().flatten().map(|sum: &f64| sum.round()));
    let score = |sum: f64| {
        if high > 0.0 {
            TOP * (high + low - sum.round()) / high
        } else {
            TOP
        }
    };
    crowding
        .into_iter()
        .map(|sum| sum.map_or(0.0, score))
        .collect()
}

/// Lists a pod's preferred pod affinity terms. Those of anti-affinity get a negative weight.
fn preferred_terms(pod: &Pod) -> impl Iterator<Item = (&AffinityTerm, f64)> {
    fn signed(
        terms: &[Weighted<AffinityTerm>],
        sign: f64,
    ) -> impl Iterator<Item = (&AffinityTerm, f64)> {
        terms
            .iter()
            .map(move |preferred| (&preferred.term, sign * f64::from(preferred.weight)))
    }
    signed(&pod.spec.preferred_affinity, 1.0).chain(signed(&pod.spec.preferred_anti_affinity, -1.0))
}

/// Scores nodes as the InterPodAffinity plugin does.
fn pod_affinity(cluster: &SimCluster, pod: &Pod, node_infos: &[&NodeInfo]) -> Vec<f64> {
    let own = preferred_terms(pod).flat_map(|(term, weight)| {
        let selected =
            bound_pods(cluster).filter(move |(other, _)| selects(cluster, pod, term, other));
        selected.map(move |(_, labels)| (term, weight, labels))
    });
    let others = term_holders(cluster).flat_map(|(holder, labels)| {
        let terms =
            preferred_terms(holder).chain(holder.spec.affinity.iter().map(|term| (term, 1.0)));
        let selecting = terms.filter(move |(term, _)| selects(cluster, holder, term, pod));
        selecting.map(move |(term, weight)| (term, weight, labels))
    });
    let mut weights: BTreeMap<Domain, f64> = BTreeMap::new();
    for (term, weight, labels) in own.chain(others) {
        if let Some(domain) = domain(&term.topology_key, labels) {
            *weights.entry(domain).or_default() += weight;
        }
    }
    let keys: BTreeSet<_> = weights.keys().map(|(key, _)| *key).collect();
    let sum = |info: &&NodeInfo| {
        keys.iter()
            .filter_map(|key| weights.get(&domain(key, &info.node.labels)?).copied())
            .sum()
    };
    let sums: Vec<f64> = node_infos.iter().map(sum).collect();
    let (low, high) = range(sums.iter().copied());
    sums.into_iter()
        .map(|sum| {
            if high > low {
                TOP * (sum - low) / (high - low)
            } else {
                0.0
            }
        })
        .collect()
}
