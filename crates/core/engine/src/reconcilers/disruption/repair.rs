//! Which nodes are too unhealthy to keep.

use joiner_model::{Condition, IntOrPercent, Node, NodePool, SignedDuration, Timestamp};

use super::survey::Survey;
use crate::cache::in_shifted_zone;
use crate::names::READY;
use crate::time::{later, seconds};

/// The conditions of the kubelet and of EKS's node monitoring agent, with how long each may be bad.
const TOLERATED: [(&str, SignedDuration); 6] = [
    (READY, seconds(30 * 60)),
    ("StorageReady", seconds(30 * 60)),
    ("NetworkingReady", seconds(30 * 60)),
    ("KernelReady", seconds(30 * 60)),
    ("ContainerRuntimeReady", seconds(30 * 60)),
    ("AcceleratedHardwareReady", seconds(10 * 60)),
];
/// With more of a pool unhealthy, the cause is unlikely to be the machines.
const MOST_UNHEALTHY: IntOrPercent = IntOrPercent::Percent(20);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Repair {
    #[error("its condition {0} is bad, and it is replaced at {1:.0} unless that mends")]
    Waiting(String, Timestamp),
    #[error("its condition {0} is bad, but it is not replaced, as {1}")]
    Halted(String, &'static str),
    #[error("its condition {0} has been bad for too long")]
    Due(String),
}

/// The bad condition whose time runs out first.
fn ailment(node: &Node) -> Option<(&Condition, Timestamp)> {
    let bad = TOLERATED.into_iter().filter_map(|(kind, tolerated)| {
        let condition = node
            .conditions
            .get(kind)
            .filter(|found| found.status == Some(false) || (kind == READY && found.status.is_none()))?;
        Some((condition, later(condition.since, tolerated)))
    });
    bad.min_by_key(|(_, end)| *end)
}

impl Survey<'_> {
    pub fn repair(&self, node: &Node, pool: &NodePool) -> Option<Repair> {
        let (condition, end) = ailment(node).filter(|_| self.index.settings().gates.node_repair)?;
        let kind = condition.kind.clone();
        if !self.is_due(end) {
            return Some(Repair::Waiting(kind, end));
        }
        if in_shifted_zone(self.index, &node.labels) {
            return Some(Repair::Halted(kind, "its zone is under a zonal shift"));
        }
        let claims = self.index.claims().filter(|claim| claim.pool() == Some(&pool.name));
        let nodes = claims.filter_map(|claim| self.index.node_of(claim));
        let (total, unhealthy) =
            nodes.fold((0, 0), |(total, bad), node| (total + 1, bad + u32::from(ailment(node).is_some())));
        Some(if unhealthy > MOST_UNHEALTHY.of(total) {
            Repair::Halted(kind, "more than 20% of its pool is unhealthy")
        } else {
            Repair::Due(kind)
        })
    }
}
