//! Where a driver that publishes CSIStorageCapacities has room for a new volume.
//!
//! As in kube-scheduler, each claim is compared with the reported figure on its own. A driver
//! reports for a node of its own only once that node runs, so a new node is expected to bring room
//! unless the class reports for wider domains, such as zones.

use std::collections::BTreeSet;

use itertools::Itertools;
use joiner_model::{Mount, Selector, Snapshot, StateNode, keys, quantity};
use rustc_hash::FxHashMap;

use super::nodes::{Nodes, instance_store_of, meets};
use super::reach::Reach;

/// Finds the reach of a new volume, once for each class and size.
pub struct Capacities<'n, 'a> {
    snapshot: &'a Snapshot,
    nodes: &'n Nodes<'a>,
    known: FxHashMap<(&'a str, i64), Reach<'a>>,
}

impl<'n, 'a> Capacities<'n, 'a> {
    pub fn new(snapshot: &'a Snapshot, nodes: &'n Nodes<'a>) -> Self {
        Self {
            snapshot,
            nodes,
            known: FxHashMap::default(),
        }
    }

    /// Returns `None` if capacity does not matter to the claim.
    pub fn reach(&mut self, mount: &Mount<'a>) -> Option<Reach<'a>> {
        let key = (
            mount.claim.class_name.as_deref()?,
            mount.claim.request.traits.bytes,
        );
        if key.1 == 0 || !self.snapshot.storage.needs_capacity(mount) {
            return None;
        }
        if !self.known.contains_key(&key) {
            self.known.insert(key, self.find(key.0, key.1));
        }
        self.known.get(&key).cloned()
    }

    fn find(&self, class: &str, bytes: i64) -> Reach<'a> {
        let all = self.snapshot.storage.capacities.values();
        let of_class = all.filter(|it| it.class_name == class).collect_vec();
        let mut reported = BTreeSet::new();
        let mut existing = BTreeSet::new();
        let mut only_instance_store = true;
        for &capacity in &of_class {
            for node in self.nodes.matching(&capacity.nodes) {
                reported.insert(node.name.as_str());
                existing.extend((capacity.largest_volume >= bytes).then_some(node.name.as_str()));
                only_instance_store &= node.labels.contains_key(keys::LOCAL_NVME);
            }
        }
        let mut wide = of_class
            .iter()
            .filter(|it| self.can_select_new_nodes(&it.nodes))
            .peekable();
        let new_nodes = if wide.peek().is_some() {
            let enough = wide.filter(|it| it.largest_volume >= bytes);
            enough.map(|it| it.nodes.clone()).collect()
        } else if only_instance_store && !reported.is_empty() {
            vec![Selector(vec![instance_store_of(bytes)])]
        } else {
            vec![Selector::default()]
        };
        let is_yet_to_report = |node: &&StateNode| {
            node.may_gain_storage()
                && !reported.contains(node.name.as_str())
                && new_nodes.iter().any(|term| meets(node, term))
        };
        let booting = self.nodes.iter().filter(is_yet_to_report);
        existing.extend(booting.map(|node| node.name.as_str()));
        let size = quantity::format(keys::MEMORY, bytes);
        let why =
            format!("storage class {class} has no capacity for a volume of {size} on its nodes");
        Reach::new(existing, new_nodes, why)
    }

    fn can_select_new_nodes(&self, selector: &Selector) -> bool {
        let is_planned = |key: &String| {
            let mut templates = self.snapshot.pools.iter().map(|it| &it.pool.template);
            keys::is_set_by_instance(key)
                || templates.any(|template| {
                    template.labels.contains_key(key)
                        || template.requirements.iter().any(|rule| rule.key == *key)
                })
        };
        (selector.0.iter()).all(|rule| rule.key != keys::HOSTNAME && is_planned(&rule.key))
    }
}
