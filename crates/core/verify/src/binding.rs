//! Checks whether a pod may be bound to a node at this moment, as kube-scheduler's filters would
//! decide it.

mod spread_counts;

use std::sync::Arc;

use joiner_model::{Pod, Snapshot, Spread};
use rustc_hash::FxHashMap;

use self::spread_counts::SpreadCounts;
use crate::fit::{NodeRoom, PodLoad};
use crate::node_view::NodeView;
use crate::pod_index::{PodIndex, PodsOnNode, Presence};
use crate::{Rule, Violation, topology};

/// Checks bindings one after another, each with the earlier ones in place.
///
/// Every node of the snapshot is taken for a registered Node, whatever its phase, and only these
/// nodes make up topology domains. A pod that is only nominated to a node has no node name, and
/// does not count yet.
pub struct BindingChecker<'a> {
    snapshot: &'a Snapshot,
    /// Its nodes are those of the snapshot, in the same order.
    index: PodIndex<'a>,
    positions: FxHashMap<&'a str, usize>,
    rooms: FxHashMap<usize, NodeRoom<'a>>,
    spread_counts: SpreadCounts<'a>,
}

fn is_bound(pod: &Pod) -> bool {
    pod.node_name.is_some()
}

impl<'a> BindingChecker<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let mut index = PodIndex::new(&snapshot.namespaces);
        let mut positions = FxHashMap::default();
        for state_node in &snapshot.state_nodes {
            let position = index.add_node(NodeView::of(state_node));
            positions.insert(state_node.name.as_str(), position);
            for pod in state_node.pods.iter().filter(|pod| is_bound(pod)) {
                index.add_pod(position, pod, Presence::of_running(pod));
            }
        }
        Self {
            snapshot,
            index,
            positions,
            rooms: FxHashMap::default(),
            spread_counts: SpreadCounts::default(),
        }
    }

    /// Counts the pod as bound, unless a rule forbids the binding.
    pub fn bind(&mut self, state_node: &str, pod: &'a Arc<Pod>) -> Result<(), Box<Violation>> {
        if let Some(violation) = self.violations(state_node, pod).into_iter().next() {
            return Err(Box::new(violation));
        }
        let position = self.positions[state_node];
        self.index.add_pod(position, pod, Presence::Running);
        self.spread_counts.note_binding(position, pod);
        let storage = &self.snapshot.storage;
        self.room(position).take(storage, pod);
        Ok(())
    }

    /// Returns every rule that forbids the binding.
    pub fn violations(&mut self, state_node: &str, pod: &Pod) -> Vec<Violation> {
        let Some(&position) = self.positions.get(state_node) else {
            return vec![Violation::of_node(state_node, Rule::UnknownNode)];
        };
        let node = self.index.nodes[position];
        let mut violations = Vec::new();
        PodLoad::new(&self.snapshot.storage, node, [pod], &mut violations).check(
            node,
            self.room(position),
            &mut violations,
        );
        let missing = topology::needed_keys(&pod.spec).find(|key| node.domain(key).is_none());
        let required = pod.spec.spread.iter().filter(|spread| spread.required);
        let skewed: Vec<_> = required
            .filter_map(|spread| self.spread(node, pod, spread))
            .collect();
        let broken = (missing
            .map(|key| Rule::NoDomain(key.to_owned()))
            .into_iter())
        .chain(skewed)
        .chain(self.affinity(node, pod))
        .chain(self.anti_affinity(node, pod));
        violations.extend(broken.map(|rule| Violation::new(state_node, pod, rule)));
        violations
    }

    fn room(&mut self, position: usize) -> &mut NodeRoom<'a> {
        let snapshot = self.snapshot;
        self.rooms
            .entry(position)
            .or_insert_with(|| NodeRoom::of(snapshot, &snapshot.state_nodes[position], is_bound))
    }

    fn spread(&mut self, node: NodeView<'a>, pod: &Pod, spread: &Spread) -> Option<Rule> {
        let skew = self.spread_counts.skew(&self.index, node, pod, spread)?;
        (skew > spread.max_skew).then(|| Rule::Spread {
            key: spread.topology_key.clone(),
            skew,
            allowed: spread.max_skew,
        })
    }

    fn affinity(&self, node: NodeView, pod: &Pod) -> Option<Rule> {
        let index = &self.index;
        let terms = &pod.spec.affinity;
        let matching = index.select_by_terms(&pod.namespace, terms);
        let in_a_domain = |entry: &PodsOnNode| {
            terms
                .iter()
                .any(|term| index.domain(entry, &term.topology_key).is_some())
        };
        if !index.entries(&matching).any(in_a_domain)
            && index.all_select(&pod.namespace, terms, &pod.namespace, &pod.spec)
        {
            return None;
        }
        let unmet = terms
            .iter()
            .find(|term| !self.is_near(&matching, node, &term.topology_key))?;
        Some(Rule::Affinity(unmet.topology_key.clone()))
    }

    fn anti_affinity(&self, node: NodeView<'a>, pod: &Pod) -> Option<Rule> {
        let index = &self.index;
        let own = pod.spec.anti_affinity.iter().find(|term| {
            self.is_near(
                &index.select_in_domains(&pod.namespace, term, node.domain(&term.topology_key)),
                node,
                &term.topology_key,
            )
        });
        let of_others = || {
            index
                .with_anti_affinity_near(node)
                .into_iter()
                .find_map(|id| {
                    let replica_group = &index.replica_groups[id];
                    replica_group.spec.anti_affinity.iter().find(|term| {
                        index.all_select(
                            replica_group.namespace,
                            std::slice::from_ref(term),
                            &pod.namespace,
                            &pod.spec,
                        ) && self.is_near(&[id], node, &term.topology_key)
                    })
                })
        };
        own.or_else(of_others)
            .map(|term| Rule::AntiAffinity(term.topology_key.clone()))
    }

    /// Returns whether a pod of these replica groups is in the same domain as `node`.
    fn is_near(&self, replica_groups: &[usize], node: NodeView, key: &str) -> bool {
        let domain = node.domain(key);
        domain.is_some()
            && self
                .index
                .entries(replica_groups)
                .any(|entry| self.index.domain(entry, key) == domain)
    }
}
