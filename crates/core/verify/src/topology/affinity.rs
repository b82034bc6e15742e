//! Checks required pod affinity: there must be an order of binding in which each pod finds a
//! matching pod in its domain.

use joiner_model::{AffinityTerm, keys};
use rustc_hash::FxHashSet;

use super::{grouped, violation};
use crate::pod_index::{PodIndex, PodsOnNode, Presence};
use crate::{Rule, Violation};

/// The index of a replica group and the position of a node.
type GroupOnNode = (usize, usize);

/// The planned pods that carry one list of affinity terms.
struct AffinityGroup<'c, 'a> {
    own_namespace: &'a str,
    terms: &'a [AffinityTerm],
    /// The replica groups that satisfy the affinity. As in kube-scheduler, a pod does so only if it
    /// matches all the terms.
    matching: Vec<usize>,
    waiting: Vec<(usize, &'c PodsOnNode<'a>)>,
}

pub(super) fn check(index: &PodIndex, violations: &mut Vec<Violation>) {
    let carriers = index
        .replica_groups
        .iter()
        .enumerate()
        .filter(|(_, replica_group)| {
            replica_group.has_planned && !replica_group.spec.affinity.is_empty()
        });
    let rules = grouped(carriers.map(|(id, replica_group)| {
        (
            (replica_group.namespace, &replica_group.spec.affinity[..]),
            id,
        )
    }));
    let mut groups: Vec<_> = rules
        .into_iter()
        .map(|((own_namespace, terms), owners)| {
            AffinityGroup::new(index, own_namespace, terms, &owners)
        })
        .collect();
    // Going first is ruled out by any matching pod that went before. So the pods that the fewest
    // groups select get their turn first.
    let mut selecting = vec![0; index.replica_groups.len()];
    for id in groups.iter().flat_map(|group| &group.matching) {
        selecting[*id] += 1;
    }
    groups.sort_by_cached_key(|group| group.waiting.iter().map(|(id, _)| selecting[*id]).min());
    let mut bound = FxHashSet::default();
    let mut bound_first = FxHashSet::default();
    loop {
        let before = bound.len();
        groups.retain_mut(|group| !group.bind(index, &mut bound));
        if bound.len() == before {
            bound.extend(
                groups
                    .iter_mut()
                    .filter_map(|group| group.bind_first(index, &mut bound_first)),
            );
        }
        if bound.len() == before {
            break;
        }
    }
    for AffinityGroup { terms, waiting, .. } in groups {
        let keys = terms
            .iter()
            .map(|term| term.topology_key.as_str())
            .collect::<Vec<_>>()
            .join(" and ");
        violations.extend(
            waiting
                .iter()
                .map(|(_, entry)| violation(index, entry, Rule::Affinity(keys.clone()))),
        );
    }
}

impl<'c, 'a> AffinityGroup<'c, 'a> {
    fn new(
        index: &'c PodIndex<'a>,
        own_namespace: &'a str,
        terms: &'a [AffinityTerm],
        owners: &[usize],
    ) -> Self {
        let waiting = entries(index, owners)
            .filter(|(_, entry)| entry.presence == Presence::Planned)
            .collect();
        Self {
            own_namespace,
            terms,
            matching: index.select_by_terms(own_namespace, terms),
            waiting,
        }
    }

    /// Binds the pods that have a matching pod in their domains. Returns whether none is left
    /// waiting.
    fn bind(&mut self, index: &PodIndex, bound: &mut FxHashSet<GroupOnNode>) -> bool {
        let is_there = |(id, entry): &(usize, &PodsOnNode)| {
            entry.presence != Presence::Planned
                || index.replica_groups[*id].spec.affinity.is_empty()
                || bound.contains(&(*id, entry.position))
        };
        let keys = || self.terms.iter().map(|term| term.topology_key.as_str());
        let present = entries(index, &self.matching).filter(is_there);
        let occupied: FxHashSet<_> = present
            .flat_map(|(_, entry)| {
                keys().filter_map(move |key| Some((key, index.domain(entry, key)?)))
            })
            .collect();
        self.waiting.retain(|(id, entry)| {
            let is_satisfied = keys().all(|key| {
                index
                    .domain(entry, key)
                    .is_some_and(|domain| occupied.contains(&(key, domain)))
            });
            if is_satisfied {
                bound.insert((*id, entry.position));
            }
            !is_satisfied
        });
        self.waiting.is_empty()
    }

    /// Lets a pod that matches its own terms go first, if no other pod that matches them could have
    /// been bound before it.
    fn bind_first(
        &mut self,
        index: &PodIndex<'a>,
        bound_first: &mut FxHashSet<usize>,
    ) -> Option<GroupOnNode> {
        // A DaemonSet's future pod is sure to come first only on its own node.
        let in_a_domain = |entry: &PodsOnNode| {
            self.terms.iter().any(|term| {
                (entry.pod.is_some() || term.topology_key == keys::HOSTNAME)
                    && index.domain(entry, &term.topology_key).is_some()
            })
        };
        let earlier = |(id, entry): (usize, &'_ PodsOnNode)| {
            bound_first.contains(&id) || entry.presence != Presence::Planned
        };
        if entries(index, &self.matching)
            .any(|(id, entry)| earlier((id, entry)) && in_a_domain(entry))
        {
            return None;
        }
        let matches_itself = |(id, _): &(usize, &PodsOnNode)| {
            index.all_select(
                self.own_namespace,
                self.terms,
                self.own_namespace,
                index.replica_groups[*id].spec,
            )
        };
        let anchors = self.anchors(index);
        let may_go_first = |waiting: &(usize, &PodsOnNode)| {
            matches_itself(waiting)
                && anchors.iter().all(|(key, domains)| {
                    (index.domain(waiting.1, key)).is_some_and(|domain| domains.contains(domain))
                })
        };
        // Only one pod can go first, so it should be one that can follow no pod of another group.
        let own: FxHashSet<_> = self.waiting.iter().map(|(id, _)| *id).collect();
        let domains = |entry| {
            self.terms
                .iter()
                .map(move |term| (&term.topology_key, index.domain(entry, &term.topology_key)))
        };
        let others = entries(index, &self.matching).filter(|(id, _)| !own.contains(id));
        let served: FxHashSet<_> = others.flat_map(|(_, entry)| domains(entry)).collect();
        let (first, _) = (self.waiting.iter().enumerate())
            .filter(|(_, waiting)| may_go_first(waiting))
            .min_by_key(|(_, waiting)| domains(waiting.1).all(|domain| served.contains(&domain)))?;
        let (id, entry) = self.waiting.remove(first);
        bound_first.insert(id);
        Some((id, entry.position))
    }

    /// Returns, for each topology key, the domains in which the first pod finds the others still
    /// running on leaving nodes. A pod that is alone finds none, and no pod can join a leaving node
    /// itself.
    fn anchors(&self, index: &PodIndex<'a>) -> Vec<(&'a str, FxHashSet<&'a str>)> {
        let planned = entries(index, &self.matching)
            .filter(|(_, entry)| entry.presence == Presence::Planned)
            .map(|(_, entry)| entry.count);
        if planned.sum::<u32>() < 2 {
            return Vec::new();
        }
        let domains = |key| -> FxHashSet<_> {
            let groups = self.matching.iter().map(|id| &index.replica_groups[*id]);
            (groups.flat_map(|group| &group.origins))
                .filter_map(|origin| origin.domain(key))
                .collect()
        };
        (self.terms.iter().map(|term| term.topology_key.as_str()))
            .filter(|key| *key != keys::HOSTNAME)
            .map(|key| (key, domains(key)))
            .filter(|(_, domains)| !domains.is_empty())
            .collect()
    }
}

fn entries<'c, 'a>(
    index: &'c PodIndex<'a>,
    replica_groups: &[usize],
) -> impl Iterator<Item = (usize, &'c PodsOnNode<'a>)> {
    replica_groups.iter().flat_map(|&id| {
        index.replica_groups[id]
            .entries
            .iter()
            .map(move |entry| (id, entry))
    })
}
