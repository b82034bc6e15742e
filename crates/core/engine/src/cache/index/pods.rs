//! The index of pods, by name and by node.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{Pod, keys};
use rustc_hash::FxHashMap;

/// A pod's `namespace/name`.
pub(super) type PodId = Arc<str>;
/// Pods in the order of their ids, which keeps every plan repeatable.
pub(super) type SortedPods = BTreeMap<PodId, Arc<Pod>>;

/// Every pod, each of which is either on a node or unbound.
#[derive(Debug, Default)]
pub(super) struct PodIndex {
    by_id: FxHashMap<PodId, Arc<Pod>>,
    by_node: FxHashMap<String, SortedPods>,
    unbound: SortedPods,
    /// These pods need a plan. The module `waiting` decides which they are.
    pub waiting: SortedPods,
    wide_anti_affinity_count: usize,
    /// The number of pods of each priority that hold room on a node.
    priorities: BTreeMap<i32, usize>,
}

/// Returns whether the pod's anti-affinity keeps other pods out of more than its own node.
pub(super) fn has_wide_anti_affinity(pod: &Pod) -> bool {
    pod.spec
        .anti_affinity
        .iter()
        .any(|term| term.topology_key != keys::HOSTNAME)
}

fn holds_room(pod: &Pod) -> bool {
    pod.node_name.is_some() && !pod.is_finished()
}

impl PodIndex {
    pub fn get(&self, id: &str) -> Option<&Arc<Pod>> {
        self.by_id.get(id)
    }

    /// Returns every pod, in no particular order.
    pub fn all(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.by_id.values()
    }

    pub fn on_node(&self, node: &str) -> Option<&SortedPods> {
        self.by_node.get(node)
    }

    pub fn unbound(&self) -> &SortedPods {
        &self.unbound
    }

    pub fn any_has_wide_anti_affinity(&self) -> bool {
        self.wide_anti_affinity_count > 0
    }

    /// Returns the lowest priority of a pod that holds room on a node.
    pub fn lowest_priority(&self) -> Option<i32> {
        self.priorities.keys().next().copied()
    }

    /// Stores a pod, and returns its previous version.
    pub fn insert(&mut self, id: &PodId, pod: &Arc<Pod>) -> Option<Arc<Pod>> {
        let old = self.by_id.insert(id.clone(), pod.clone());
        self.wide_anti_affinity_count += usize::from(has_wide_anti_affinity(pod));
        if holds_room(pod) {
            *self.priorities.entry(pod.spec.priority).or_default() += 1;
        }
        if let Some(old) = &old {
            self.uncount_priority(old);
            self.wide_anti_affinity_count -= usize::from(has_wide_anti_affinity(old));
            if old.node_name != pod.node_name {
                self.remove_from_node(id, old);
            }
        }
        let neighbours = match &pod.node_name {
            Some(node) => self.by_node.entry(node.clone()).or_default(),
            None => &mut self.unbound,
        };
        neighbours.insert(id.clone(), pod.clone());
        old
    }

    pub fn remove(&mut self, id: &str) -> Option<(PodId, Arc<Pod>)> {
        let (id, pod) = self.by_id.remove_entry(id)?;
        self.wide_anti_affinity_count -= usize::from(has_wide_anti_affinity(&pod));
        self.uncount_priority(&pod);
        self.remove_from_node(&id, &pod);
        self.waiting.remove(&id);
        Some((id, pod))
    }

    fn uncount_priority(&mut self, pod: &Pod) {
        if holds_room(pod)
            && let Some(count) = self.priorities.get_mut(&pod.spec.priority)
        {
            *count -= 1;
            if *count == 0 {
                self.priorities.remove(&pod.spec.priority);
            }
        }
    }

    fn remove_from_node(&mut self, id: &PodId, pod: &Pod) {
        let Some(node) = &pod.node_name else {
            self.unbound.remove(id);
            return;
        };
        if let Some(pods) = self.by_node.get_mut(node) {
            pods.remove(id);
            if pods.is_empty() {
                self.by_node.remove(node);
            }
        }
    }
}
