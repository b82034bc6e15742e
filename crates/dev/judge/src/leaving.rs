//! What a case becomes as its leaving nodes are drained.

use joiner_model::keys;

use crate::case::{Case, Node, Pod};

impl Case {
    /// Returns the cluster in which the pods that `moves` accepts are pending again. A node that has
    /// no other pods is gone, but still uses up its pool's limits, as it did when the plan was made.
    pub(crate) fn drained(&self, moves: impl Fn(&Pod) -> bool) -> Self {
        let mut after = self.clone();
        for node in self.nodes.iter().filter(|node| node.leaving) {
            let is_here = |pod: &Pod| pod.node.as_ref() == Some(&node.name);
            after.pods.retain(|pod| !(is_here(pod) && pod.terminating));
            for pod in (after.pods.iter_mut()).filter(|pod| is_here(pod) && moves(pod)) {
                pod.node = None;
                pod.origin = Some(node.labels.clone());
            }
            if !after.pods.iter().any(is_here) {
                after.remove(node);
            }
        }
        after
    }

    fn remove(&mut self, node: &Node) {
        self.nodes.retain(|other| other.name != node.name);
        let own = node.label(keys::NODE_POOL);
        if let Some(pool) = self.pools.iter_mut().find(|it| own == Some(&it.name)) {
            pool.node_limit = pool.node_limit.map(|limit| limit.saturating_sub(1));
            pool.cpu_limit = pool.cpu_limit.map(|limit| (limit - node.cpus).max(0));
        }
    }
}
