//! Questions that tests and `joiner simulate` ask about the state of a simulation.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::cloud::instance_id;
use joiner_model::{Node, Phase, Pod};

use super::Sim;
use crate::cluster::{SimCluster, is_waiting};
use crate::{ClusterSample, Machine};

impl Sim {
    pub fn cluster(&self) -> &SimCluster {
        &self.cluster
    }

    /// Returns the pods that need a node and have none.
    pub fn waiting_pods(&self) -> Vec<&Arc<Pod>> {
        self.cluster.pods().filter(|pod| is_waiting(pod)).collect()
    }

    /// Returns the pods of a workload that are not terminating.
    pub fn pods_of(&self, workload: &str) -> Vec<&Arc<Pod>> {
        let owned = |pod: &&Arc<Pod>| {
            pod.owner
                .as_ref()
                .is_some_and(|owner| owner.name == workload)
        };
        self.cluster
            .pods()
            .filter(owned)
            .filter(|pod| pod.deleted.is_none())
            .collect()
    }

    /// Returns whether no pod is Pending, apart from terminating ones.
    pub fn all_running(&self) -> bool {
        self.cluster
            .pods()
            .all(|pod| pod.deleted.is_some() || pod.phase != Phase::Pending)
    }

    pub fn node_names(&self) -> Vec<String> {
        self.cluster.nodes().map(|node| node.name.clone()).collect()
    }

    /// Returns the types of the instances that are being paid for, sorted.
    pub fn instance_types(&self) -> Vec<&str> {
        let mut types: Vec<_> = self
            .cloud
            .running()
            .map(|machine| machine.instance.instance_type.as_str())
            .collect();
        types.sort_unstable();
        types
    }

    pub fn hourly_cost(&self) -> f64 {
        self.cloud.hourly_cost()
    }

    pub fn machine_of(&self, node: &Node) -> Option<&Machine> {
        self.cloud.machine(
            node.provider_id
                .as_deref()
                .and_then(instance_id)
                .unwrap_or(&node.name),
        )
    }

    /// Returns the ids of running instances that have a NodePool's tag, and that no NodeClaim
    /// names.
    pub fn leaked_instances(&self) -> Vec<&str> {
        let claimed: BTreeSet<_> = self
            .cluster
            .claims()
            .filter_map(|claim| instance_id(claim.status.provider_id.as_deref()?))
            .collect();
        let pooled = self
            .cloud
            .running()
            .map(|machine| &machine.instance)
            .filter(|instance| instance.pool().is_some());
        pooled
            .map(|instance| instance.id.as_str())
            .filter(|id| !claimed.contains(id))
            .collect()
    }

    /// Adds a sample to the log if the cost, the number of instances or the number of Pending pods
    /// has changed.
    pub(super) fn take_sample(&mut self) {
        let last = self.log.samples.last().copied();
        let cost_changed = std::mem::take(&mut self.log.cost_changed);
        if cost_changed || last.is_none_or(|it| it.waiting_pods != self.log.waiting_pods) {
            let (hourly_cost, machines) = match last {
                Some(last) if !cost_changed => (last.hourly_cost, last.machines),
                _ => (self.hourly_cost(), self.cloud.running().count()),
            };
            let sample = ClusterSample {
                time: self.now,
                hourly_cost,
                machines,
                waiting_pods: self.log.waiting_pods,
            };
            if last.is_none_or(|it| {
                ClusterSample {
                    time: self.now,
                    ..it
                } != sample
            }) {
                self.log.samples.push(sample);
            }
        }
    }
}
