//! The existing nodes, as volumes and devices find them.

use std::cell::RefCell;

use joiner_model::{NodePhase, Operator, Pod, Requirement, Selector, Snapshot, StateNode, keys};
use rustc_hash::FxHashMap;

/// The nodes that are not leaving. What a leaving node's pods use is about to be free.
pub struct Nodes<'a> {
    snapshot: &'a Snapshot,
    /// The nodes by key and value, for each label that has been searched by.
    by_label: RefCell<FxHashMap<&'a str, FxHashMap<&'a str, Vec<&'a StateNode>>>>,
}

impl<'a> Nodes<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        Self {
            snapshot,
            by_label: RefCell::default(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &'a StateNode> + use<'a> {
        let all = self.snapshot.state_nodes.iter().map(|node| &**node);
        all.filter(|node| node.state != NodePhase::Leaving)
    }

    pub fn pods(&self) -> impl Iterator<Item = (&'a StateNode, &'a Pod)> + use<'a> {
        self.iter()
            .flat_map(|node| pods_on(node).map(move |pod| (node, pod)))
    }

    /// Returns the nodes that a selector matches. Local storage has a selector for each node, so
    /// the search starts from an index.
    pub fn matching(&self, selector: &'a Selector) -> Vec<&'a StateNode> {
        let listing = selector
            .0
            .iter()
            .filter(|rule| rule.operator == Operator::In);
        let mut found: Vec<_> = match listing.max_by_key(|rule| rule.key == keys::HOSTNAME) {
            Some(rule) => {
                let mut by_label = self.by_label.borrow_mut();
                let by_value = by_label
                    .entry(&rule.key)
                    .or_insert_with(|| self.index(&rule.key));
                let listed = rule
                    .values
                    .iter()
                    .filter_map(|it| by_value.get(it.as_str()));
                listed.flatten().copied().collect()
            }
            None => self.iter().collect(),
        };
        found.retain(|node| meets(node, selector));
        found
    }

    fn index(&self, key: &str) -> FxHashMap<&'a str, Vec<&'a StateNode>> {
        let mut by_value: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for node in self.iter() {
            if let Some(value) = label(node, key) {
                by_value.entry(value).or_default().push(node);
            }
        }
        by_value
    }
}

pub fn pods_on(node: &StateNode) -> impl Iterator<Item = &Pod> {
    node.pods
        .iter()
        .map(|pod| &**pod)
        .filter(|pod| !pod.is_finished())
}

pub fn label<'n>(node: &'n StateNode, key: &str) -> Option<&'n str> {
    let fallback = keys::names_node(key).then_some(&node.name);
    node.labels.get(key).or(fallback).map(String::as_str)
}

pub fn meets(node: &StateNode, selector: &Selector) -> bool {
    selector
        .0
        .iter()
        .all(|rule| rule.accepts(label(node, &rule.key)))
}

/// Returns the requirement that a node has an instance store of this size at least.
pub fn instance_store_of(bytes: i64) -> Requirement {
    let gigabytes = bytes.unsigned_abs().div_ceil(1_000_000_000).max(1);
    Requirement::new(keys::LOCAL_NVME, Operator::Gte, [gigabytes.to_string()])
}
