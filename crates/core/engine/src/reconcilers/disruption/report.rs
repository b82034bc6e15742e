//! Describing disruptions for people.

use joiner_model::DisruptionReason;

use super::candidates::Candidate;
use crate::cache::{Index, StateNodeId};
use crate::interface::Decision;
use crate::solve::disruption::Command;

/// A message lists at most this many names.
const NAMES_LISTED: usize = 4;

/// Describes a command for the log and for reports.
pub(super) fn describe(index: &Index, command: &Command, candidates: &[Candidate]) -> Decision {
    let Command {
        reason,
        nodes,
        later,
        plan,
        saving,
    } = command;
    let types: Vec<_> = plan
        .nodes
        .iter()
        .map(|node| node.instance_type.clone())
        .collect();
    let mut message = match &types[..] {
        [] => format!("remove {}", list_names(nodes)),
        _ => format!("replace {} with {}", list_names(nodes), list_names(&types)),
    };
    let pods = nodes
        .iter()
        .flat_map(|node| index.pods_on(node))
        .filter(|pod| pod.is_movable())
        .count();
    message += &match reason {
        DisruptionReason::Drifted => candidates
            .first()
            .map_or(String::new(), |candidate| format!(": {}", candidate.why)),
        DisruptionReason::Empty => format!(": no pod needs it, which saves ${saving:.4} an hour"),
        _ if later.is_empty() => {
            format!(
                ": saves ${saving:.4} an hour for {pods} evictions, ${:.4} each",
                saving / pods.max(1) as f64
            )
        }
        _ => format!(
            ", with {} to follow: saves ${saving:.4} an hour in the end",
            list_names(later)
        ),
    };
    let removed: Vec<_> = candidates
        .iter()
        .map(|candidate| candidate.claim.clone())
        .collect();
    let cost_change = plan.hourly_cost()
        - removed
            .iter()
            .map(|claim| price_of(index, claim))
            .sum::<f64>();
    Decision {
        reason: candidates
            .first()
            .map(|candidate| candidate.decision_reason)
            .unwrap_or_default(),
        message,
        launched: Vec::new(),
        removed,
        cost_change,
    }
}

pub(super) fn price_of(index: &Index, claim: &str) -> f64 {
    index
        .state_node(&StateNodeId::Claim(claim.to_owned()))
        .and_then(|state_node| state_node.price)
        .unwrap_or(0.0)
}

pub(super) fn list_names(names: &[String]) -> String {
    match names.split_at_checked(NAMES_LISTED) {
        Some((first, rest)) if !rest.is_empty() => {
            format!("{} and {} more", first.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}
