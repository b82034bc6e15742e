//! Which labels of a node a pod's scheduling rules look at.

use crate::{Pod, PodSpec, Selector, keys};

impl Pod {
    /// Whether anything that the pod itself asks for may depend on its node's zone.
    pub fn minds_zone(&self) -> bool {
        self.needs_scheduler
            || !self.volume_claims.is_empty()
            || !self.inline_disks.is_empty()
            || self.spec.minds_zone()
    }
}

impl PodSpec {
    /// Returns all node selector terms of a pod, both required and preferred.
    pub fn node_selectors(&self) -> impl Iterator<Item = &Selector> {
        let preferred = self
            .preferred_node_terms
            .iter()
            .map(|preference| &preference.term);
        self.node_terms
            .iter()
            .chain(preferred)
            .chain([&self.node_selector])
    }

    /// Returns the topology key of each of a pod's affinities, anti-affinities and spreads.
    pub fn topology_keys(&self) -> impl Iterator<Item = &String> {
        let preferred = self
            .preferred_affinity
            .iter()
            .chain(&self.preferred_anti_affinity)
            .map(|preference| &preference.term);
        let terms = self
            .affinity
            .iter()
            .chain(&self.anti_affinity)
            .chain(preferred);
        terms
            .map(|term| &term.topology_key)
            .chain(self.spread.iter().map(|rule| &rule.topology_key))
    }

    /// Whether the spec selects nodes by zone, or has a topology rule that is wider than a node.
    pub fn minds_zone(&self) -> bool {
        let mut requirements = self.node_selectors().flat_map(|selector| &selector.0);
        requirements.any(|wanted| wanted.key == keys::ZONE || wanted.key == keys::ZONE_ID)
            || self.topology_keys().any(|key| key != keys::HOSTNAME)
    }
}
