//! Checks required topology spread constraints.
//!
//! The planned pods of a domain can be bound in some order if the domain's count ends within
//! `maxSkew` of the emptiest domain. Planned pods that match the selector but do not carry the
//! constraint are left out of that count, because they can be bound last.

use joiner_model::{Snapshot, Spread};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{grouped, violation};
use crate::domains::{LaunchableNodes, SpreadEligibility};
use crate::pod_index::{PodIndex, PodsOnNode, Presence};
use crate::{Rule, Violation};

/// The pods that a spread's selector matches in one domain.
#[derive(Default, Clone, Copy)]
struct SpreadCount {
    all: u32,
    /// Those that must be there when the last pod with the constraint is bound, that pod included.
    unavoidable: u32,
}

pub(super) fn check<'a>(
    snapshot: &'a Snapshot,
    index: &PodIndex<'a>,
    violations: &mut Vec<Violation>,
) {
    let carried = index
        .replica_groups
        .iter()
        .enumerate()
        .filter(|(_, replica_group)| replica_group.has_planned)
        .flat_map(|(id, replica_group)| {
            let required = replica_group
                .spec
                .spread
                .iter()
                .filter(|spread| spread.required);
            required.map(move |spread| {
                (
                    (
                        replica_group.namespace,
                        spread,
                        SpreadEligibility::new(replica_group.spec, spread),
                    ),
                    id,
                )
            })
        });
    let mut launchable = None;
    let mut known_domains: FxHashMap<_, FxHashSet<&str>> = FxHashMap::default();
    for ((own_namespace, spread, eligibility), owners) in grouped(carried) {
        let key = spread.topology_key.as_str();
        let by_domain = count(index, own_namespace, spread, &eligibility, &owners);
        // Over hostnames, the nodes that could be launched make one empty domain.
        let mut floor = 0;
        if (by_domain.values()).any(|count| count.unavoidable > spread.max_skew) {
            let domains = known_domains
                .entry((key, eligibility.clone()))
                .or_insert_with(|| {
                    let mut domains = launchable
                        .get_or_insert_with(|| LaunchableNodes::new(snapshot))
                        .domains(key, &eligibility);
                    let eligible = index.nodes.iter().filter(|node| eligibility.admits(**node));
                    domains.extend(eligible.filter_map(|node| node.domain(key)));
                    domains
                });
            if domains.len() >= spread.min_domains as usize && domains.len() == by_domain.len() {
                floor = by_domain.values().map(|count| count.all).min().unwrap_or(0);
            }
        }
        let mut reported = FxHashSet::default();
        for entry in index
            .entries(&owners)
            .filter(|entry| entry.presence == Presence::Planned)
        {
            let Some((domain, count)) = index
                .domain(entry, key)
                .and_then(|domain| by_domain.get_key_value(domain))
            else {
                continue;
            };
            let skew = count.unavoidable.saturating_sub(floor);
            if skew > spread.max_skew && reported.insert(domain) {
                violations.push(violation(
                    index,
                    entry,
                    Rule::Spread {
                        key: key.to_owned(),
                        skew,
                        allowed: spread.max_skew,
                    },
                ));
            }
        }
    }
}

/// Counts the matching pods in each domain that has any. `owners` must be sorted.
fn count<'a>(
    index: &PodIndex<'a>,
    own_namespace: &str,
    spread: &Spread,
    eligibility: &SpreadEligibility,
    owners: &[usize],
) -> FxHashMap<&'a str, SpreadCount> {
    let mut by_domain: FxHashMap<_, SpreadCount> = FxHashMap::default();
    let counts = |entry: &&PodsOnNode| {
        entry.presence != Presence::Uncounted && eligibility.admits(index.nodes[entry.position])
    };
    for id in index.select(own_namespace, &spread.selector) {
        let carries = owners.binary_search(&id).is_ok();
        for entry in index.replica_groups[id].entries.iter().filter(counts) {
            let Some(domain) = index.domain(entry, &spread.topology_key) else {
                continue;
            };
            let count = by_domain.entry(domain).or_default();
            count.all += entry.count;
            count.unavoidable += if carries || entry.presence == Presence::Running {
                entry.count
            } else {
                0
            };
        }
    }
    by_domain
}
