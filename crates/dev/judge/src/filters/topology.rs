//! The plugins `PodTopologySpread` and `InterPodAffinity`.

use std::collections::BTreeMap;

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
            let counted = self
                .pods_on(position)
                .filter(|other| spread.counts(pod, other));
            *counts.entry(node.label(&spread.key)).or_insert(0) += counted.count();
        }
        let here = counts.get(&Some(domain)).unwrap_or(&0)
            + usize::from(spread.selector.matches(pod, pod));
        let is_new_domain = |node: &Node| {
            let is_new_host = spread.key == joiner_model::keys::HOSTNAME;
            (is_new_host || !counts.contains_key(&node.label(&spread.key))) && is_eligible(node)
        };
        let least = counts.values().min().unwrap_or(&0);
        here <= spread.max_skew
            || (here <= least + spread.max_skew
                && counts.len() >= spread.min_domains.unwrap_or(1)
                && !self.launchable.iter().any(is_new_domain))
    }

    pub fn meets_affinity(&self, pod: &Pod, node: &Node) -> bool {
        let terms = || pod.required_affinity();
        let matches_all = |other: &Pod| terms().all(|term| term.matches(pod, other));
        let hosts = || {
            let matching = self.pods.iter().filter(|(other, _)| matches_all(other));
            matching.map(|(_, position)| self.nodes[*position])
        };
        let is_first = || {
            matches_all(pod)
                && !hosts().any(|host| terms().any(|term| host.label(&term.key).is_some()))
        };
        terms().all(|term| node.label(&term.key).is_some())
            && (terms().all(|term| hosts().any(|host| share_domain(host, node, &term.key)))
                || is_first())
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
