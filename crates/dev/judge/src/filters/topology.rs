//! The plugins `PodTopologySpread` and `InterPodAffinity`.

use std::collections::BTreeMap;

use joiner_model::keys;

use super::Cluster;
use crate::case::{Node, Pod, Spread};

impl Cluster<'_> {
    pub fn meets_spreads(&self, pod: &Pod, node: &Node) -> bool {
        pod.required_spreads()
            .all(|spread| self.meets_spread(pod, spread, node))
    }

    fn meets_spread(&self, pod: &Pod, spread: &Spread, node: &Node) -> bool {
        let Some(domain) = node.label(&spread.key) else {
            return false;
        };
        let is_eligible = |node: &Node| {
            pod.required_spreads()
                .all(|any| node.label(&any.key).is_some())
                && (spread.ignores_affinity || pod.selects(node))
                && (!spread.honors_taints || pod.tolerates_taints(node))
        };
        let mut counts = BTreeMap::new();
        for (position, node) in self
            .nodes
            .iter()
            .enumerate()
            .filter(|(_, node)| is_eligible(node))
        {
            let is_spared = |other: &Pod| {
                self.spares_new_daemons
                    && node.is_new
                    && self.case.daemons.iter().any(|it| it.name == other.name)
            };
            let counted = self
                .pods_on(position)
                .filter(|other| spread.counts(pod, other) && !is_spared(other));
            *counts.entry(node.label(&spread.key)).or_insert(0) += counted.count();
        }
        let here = counts.get(&Some(domain)).unwrap_or(&0)
            + usize::from(spread.selector.matches(pod, pod));
        let is_new_domain = |node: &Node| {
            let is_new_host = spread.key == keys::HOSTNAME;
            (is_new_host || !counts.contains_key(&node.label(&spread.key))) && is_eligible(node)
        };
        let least = counts.values().min().unwrap_or(&0);
        here <= spread.max_skew
            || (here <= least + spread.max_skew
                && counts.len() >= spread.min_domains.unwrap_or(1)
                && !self.launchable.iter().any(is_new_domain))
    }

    pub fn meets_affinity(&self, pod: &Pod, node: &Node) -> bool {
        (pod.required_affinity()).all(|term| node.label(&term.key).is_some())
            && (self.goes_first(pod)
                || (pod.required_affinity())
                    .all(|term| self.hosts(pod).any(|it| share_domain(it, node, &term.key))))
    }

    /// Returns the nodes of the pods that satisfy a pod's affinity.
    fn hosts(&self, pod: &Pod) -> impl Iterator<Item = &Node> {
        let matching = self.pods.iter().filter(|(other, _)| pod.follows(other));
        matching.map(|(_, position)| self.nodes[*position])
    }

    fn goes_first(&self, pod: &Pod) -> bool {
        let has_domain =
            |host: &Node| (pod.required_affinity()).any(|term| host.label(&term.key).is_some());
        pod.follows(pod) && !self.hosts(pod).any(has_domain)
    }

    /// Returns whether the first pod of a group goes where its other pods still run on leaving
    /// nodes. They move one at a time, so kube-scheduler would send it nowhere else.
    pub fn stays_with_group(&self, pod: &Pod, node: &Node) -> bool {
        let members = || self.case.pending().filter(|other| pod.follows(other));
        let is_anchored = |key: &String| {
            let origins = || members().filter_map(|other| other.origin.as_ref()?.get(key));
            origins().next().is_none() || origins().any(|it| node.labels.get(key) == Some(it))
        };
        !self.goes_first(pod)
            || members().count() < 2
            || (pod.required_affinity()).all(|it| it.key == keys::HOSTNAME || is_anchored(&it.key))
    }

    pub fn meets_anti_affinity(&self, pod: &Pod, node: &Node) -> bool {
        self.pods.iter().all(|&(other, position)| {
            let repels = |owner: &Pod, target: &Pod| {
                owner.required_anti_affinity().any(|term| {
                    share_domain(self.nodes[position], node, &term.key)
                        && term.matches(owner, target)
                })
            };
            !repels(pod, other) && !repels(other, pod)
        })
    }
}

fn share_domain(a: &Node, b: &Node, key: &str) -> bool {
    a.label(key)
        .is_some_and(|domain| b.label(key) == Some(domain))
}
