//! Node repair: replacing a node whose health conditions have been bad for too long.

use joiner_model::{
    Condition, ConditionType, IntOrPercent, Node, NodePool, SignedDuration, Timestamp,
};

use super::evaluator::Evaluator;
use crate::cache::in_shifted_zone;
use crate::time::{later, seconds};

/// These are the conditions of the kubelet and of EKS's node monitoring agent, each with how long
/// it may be bad.
const TOLERATION_DURATIONS: [(&str, SignedDuration); 6] = [
    (ConditionType::Ready.as_str(), seconds(30 * 60)),
    ("StorageReady", seconds(30 * 60)),
    ("NetworkingReady", seconds(30 * 60)),
    ("KernelReady", seconds(30 * 60)),
    ("ContainerRuntimeReady", seconds(30 * 60)),
    ("AcceleratedHardwareReady", seconds(10 * 60)),
];
/// If more of a NodePool than this is unhealthy, the cause is unlikely to be the instances, and
/// nothing is repaired.
const MAX_UNHEALTHY: IntOrPercent = IntOrPercent::Percent(20);

/// What becomes of an unhealthy node. Each variant starts with the type of the bad condition.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Repair {
    #[error("its condition {0} is bad, and it is replaced at {1:.0} unless that mends")]
    Waiting(String, Timestamp),
    #[error("its condition {0} is bad, but it is not replaced, as {1}")]
    Halted(String, &'static str),
    #[error("its condition {0} has been bad for too long")]
    Due(String),
}

/// Returns the bad condition whose toleration ends first, and when it ends.
fn unhealthy_condition(node: &Node) -> Option<(&Condition, Timestamp)> {
    let bad = TOLERATION_DURATIONS
        .into_iter()
        .filter_map(|(kind, tolerated)| {
            let condition = node.conditions.get(kind).filter(|found| {
                found.status == Some(false)
                    || (kind == ConditionType::Ready.as_str() && found.status.is_none())
            })?;
            Some((condition, later(condition.since, tolerated)))
        });
    bad.min_by_key(|(_, end)| *end)
}

impl Evaluator<'_> {
    pub fn repair(&self, node: &Node, pool: &NodePool) -> Option<Repair> {
        if !self.index.settings().gates.node_repair {
            return None;
        }
        let (condition, end) = unhealthy_condition(node)?;
        let kind = condition.kind.clone();
        if !self.is_due(end) {
            return Some(Repair::Waiting(kind, end));
        }
        if in_shifted_zone(self.index, &node.labels) {
            return Some(Repair::Halted(kind, "its zone is under a zonal shift"));
        }
        let claims = self
            .index
            .claims()
            .filter(|claim| claim.pool() == Some(&pool.name));
        let nodes = claims.filter_map(|claim| self.index.node_of(claim));
        let (total, unhealthy) = nodes.fold((0, 0), |(total, bad), node| {
            (
                total + 1,
                bad + u32::from(unhealthy_condition(node).is_some()),
            )
        });
        Some(if unhealthy > MAX_UNHEALTHY.of(total) {
            Repair::Halted(kind, "more than 20% of its pool is unhealthy")
        } else {
            Repair::Due(kind)
        })
    }
}
