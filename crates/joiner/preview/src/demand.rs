//! The plan for a whole cluster, which `plan`, `explain` and `diff` all start from.

use joiner_engine::{Index, VerifiedPlan};
use joiner_model::{Plan, Snapshot, Unplaced};

use crate::static_nodes::StaticNodes;

/// All that a cluster needs nodes for: its pending and displaced pods, its CapacityBuffers, and the
/// missing replicas of its static NodePools.
pub struct ClusterDemand {
    pub snapshot: Snapshot,
    /// These pods get no node for now, because of their futile launches.
    held: Vec<Unplaced>,
    static_nodes: StaticNodes,
}

impl ClusterDemand {
    /// Adds the static NodePools' missing nodes to the index, as NodeClaims that are starting.
    pub fn of(index: &mut Index) -> Self {
        let static_nodes = StaticNodes::launch(index);
        let mut snapshot = index.snapshot();
        snapshot
            .pending
            .extend(joiner_engine::disruption::buffer_pods(index));
        Self {
            held: index.hold_back(&mut snapshot.pending),
            snapshot,
            static_nodes,
        }
    }

    pub fn plan(&self) -> Plan {
        self.packed_by(joiner_planner::plan).plan
    }

    pub fn packed_by(&self, pack: impl FnOnce(&Snapshot) -> Plan) -> VerifiedPlan {
        let mut verified = VerifiedPlan::packed_by(&self.snapshot, pack);
        self.static_nodes.clone().add_to(&mut verified.plan);
        verified.plan.unplaced.extend_from_slice(&self.held);
        verified
    }
}
