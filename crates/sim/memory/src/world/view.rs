//! Looking at a simulation.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::cloud::instance_id;
use joiner_model::{Node, Phase, Pod};

use super::Sim;
use crate::cluster::{Cluster, is_waiting};
use crate::{Machine, Sample};

impl Sim {
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Pods that need a node and have none.
    pub fn waiting_pods(&self) -> Vec<&Arc<Pod>> {
        self.cluster.pods().filter(|pod| is_waiting(pod)).collect()
    }

    /// The pods of a workload that are not terminating.
    pub fn pods_of(&self, workload: &str) -> Vec<&Arc<Pod>> {
        let owned = |pod: &&Arc<Pod>| pod.owner.as_ref().is_some_and(|owner| owner.name == workload);
        self.cluster.pods().filter(owned).filter(|pod| pod.deleted.is_none()).collect()
    }

    /// Whether every pod that is not finished or terminating is Running.
    pub fn all_running(&self) -> bool {
        self.cluster.pods().all(|pod| pod.deleted.is_some() || pod.phase != Phase::Pending)
    }

    pub fn node_names(&self) -> Vec<String> {
        self.cluster.nodes().map(|node| node.name.clone()).collect()
    }

    /// The types of the machines that are being paid for, sorted.
    pub fn instance_types(&self) -> Vec<&str> {
        let mut types: Vec<_> = self.cloud.running().map(|machine| machine.instance.instance_type.as_str()).collect();
        types.sort_unstable();
        types
    }

    pub fn hourly_cost(&self) -> f64 {
        self.cloud.hourly_cost()
    }

    pub fn machine_of(&self, node: &Node) -> Option<&Machine> {
        self.cloud.machine(node.provider_id.as_deref().and_then(instance_id).unwrap_or(&node.name))
    }

    /// The ids of instances that a pool pays for, and that no NodeClaim names.
    pub fn leaked_instances(&self) -> Vec<&str> {
        let claimed: BTreeSet<_> =
            self.cluster.claims().filter_map(|claim| instance_id(claim.status.provider_id.as_deref()?)).collect();
        let pooled = self.cloud.running().map(|machine| &machine.instance).filter(|instance| instance.pool().is_some());
        pooled.map(|instance| instance.id.as_str()).filter(|id| !claimed.contains(id)).collect()
    }

    pub(super) fn take_sample(&mut self) {
        let last = self.log.samples.last().copied();
        if std::mem::take(&mut self.log.cost_changed) || last.is_none_or(|it| it.waiting_pods != self.log.waiting_pods)
        {
            let hourly_cost = self.hourly_cost();
            let machines = self.cloud.running().count();
            let sample = Sample { time: self.now, hourly_cost, machines, waiting_pods: self.log.waiting_pods };
            self.log
                .samples
                .extend(Some(sample).filter(|_| last.is_none_or(|it| Sample { time: self.now, ..it } != sample)));
        }
    }
}
