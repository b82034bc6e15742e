//! `joiner explain node`: why a node is or is not disrupted, what blocks that, and where its pods
//! would go.

use std::sync::Arc;

use joiner_engine::disruption::{Assessment, Blocker, Repair, assess};
use joiner_engine::{Index, StateNodeId};
use joiner_model::{ConditionType, NodeClaim, NodePhase, Pod, Timestamp, keys};
use joiner_planner::consolidate::NodeRemoval;
use serde::Serialize;

use crate::{PlannedPlacement, destinations};

/// Whether a node will be disrupted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum DisruptionState {
    /// The node has no NodeClaim, or its NodePool does not exist.
    #[default]
    Unmanaged,
    /// There is no reason to disrupt the node.
    Stays,
    /// The node would be disrupted, but something blocks that.
    Blocked,
    /// The node will be disrupted.
    Leaves,
    /// The node's disruption has begun.
    Leaving,
}

/// The answer of `joiner explain node`.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    pub node: String,
    pub node_claim: Option<String>,
    pub node_pool: Option<String>,
    pub instance_type: Option<String>,
    pub hourly_cost: Option<f64>,
    pub state: DisruptionState,
    /// The rest of a sentence that starts with the node's name.
    pub summary: String,
    pub blockers: Vec<String>,
    pub drift: Option<DriftReport>,
    pub health: Option<String>,
    pub expires: Option<Timestamp>,
    pub budget: Option<String>,
    /// Where the node's pods would go if it were removed.
    pub destinations: Vec<PlannedPlacement>,
    pub warnings: Vec<String>,
}

/// Why a node has drifted from its NodePool or EC2NodeClass.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct DriftReport {
    pub reason: &'static str,
    pub message: String,
}

/// Explains the Node or NodeClaim with this name. Returns `None` if there is neither.
pub fn explain_node(index: &Index, now: Timestamp, name: &str) -> Option<NodeReport> {
    let id = index.state_node_id(name)?;
    let state_node = index.state_node(&id)?;
    let claim = index.claim_and_node(&id).0;
    let mut report = NodeReport {
        node: state_node.name.clone(),
        node_claim: claim.map(|claim| claim.name.clone()),
        node_pool: state_node.pool.clone(),
        instance_type: state_node.labels.get(keys::INSTANCE_TYPE).cloned(),
        hourly_cost: state_node.price,
        ..NodeReport::default()
    };
    match (claim, claim.and_then(|claim| assess(index, now, claim))) {
        (Some(claim), _) if state_node.state == NodePhase::Leaving => report.leaving(index, claim),
        (_, Some(assessment)) => report.assessed(index, assessment),
        (Some(_), None) => report.summary = "stays, as its NodePool is not there".to_owned(),
        (None, _) => {
            report.summary =
                "stays, as it has no NodeClaim, and Joiner removes no other nodes".to_owned()
        }
    }
    let trouble = claim.and_then(|claim| claim.status.conditions.get(ConditionType::PodsAccepted));
    report
        .warnings
        .extend(trouble.map(|condition| match condition.status {
            None => condition.message.clone(),
            Some(_) => format!("Its launch did not help its pods: {}", condition.message),
        }));
    Some(report)
}

impl NodeReport {
    fn leaving(&mut self, index: &Index, claim: &Arc<NodeClaim>) {
        let conditions = &claim.status.conditions;
        let why = conditions
            .get(ConditionType::DisruptionReason)
            .map_or(String::new(), |reason| format!(" ({})", reason.message));
        let stage = match (claim.deleted, conditions.is_true(ConditionType::Drained)) {
            (None, _) => "is tainted, and waits for its replacements",
            (Some(_), false) => "is being drained",
            (Some(_), true) => "is drained, and waits for its volumes or its instance to go",
        };
        self.state = DisruptionState::Leaving;
        self.summary = format!("{stage}{why}");
        let pods = index
            .claim_and_node(&StateNodeId::Claim(claim.name.clone()))
            .1
            .into_iter()
            .flat_map(|node| index.pods_on(&node.name));
        self.blockers = pods
            .filter(|pod| pod.is_movable())
            .filter_map(|pod| drain_blocker(index, pod))
            .collect();
    }

    fn assessed(&mut self, index: &Index, found: Assessment) {
        let chosen = found.together.as_ref().or(found.evacuation.as_ref().ok());
        let own = |pod: &Pod| {
            pod.node_name.as_ref() == Some(&self.node)
                && index.pod(&pod.namespace, &pod.name).is_some()
        };
        self.destinations = chosen
            .map(|chosen| destinations(&chosen.plan, own))
            .unwrap_or_default();
        self.blockers
            .extend(found.blocker.iter().map(ToString::to_string));
        if found.allowed.nodes == 0 {
            self.blockers.push(found.allowed.why.clone());
        }
        let forced = match &found.repair {
            Some(due @ Repair::Due(_)) => Some(due.to_string()),
            _ if found.expired => Some("it is older than its expireAfter".to_owned()),
            _ => None,
        };
        let (state, summary) = match (forced, self.disruption_reason(&found, chosen)) {
            (Some(why), _) => {
                self.blockers.clear();
                (
                    DisruptionState::Leaves,
                    format!("leaves now, whatever its budgets say, as {why}"),
                )
            }
            (None, Err(why)) => (DisruptionState::Stays, format!("stays, as {why}")),
            (None, Ok(why)) if self.blockers.is_empty() => {
                (DisruptionState::Leaves, format!("leaves, as {why}"))
            }
            (None, Ok(why)) => (
                DisruptionState::Blocked,
                format!("would leave, as {why}, but is blocked"),
            ),
        };
        self.state = state;
        self.summary = summary;
        self.drift = found.drift.map(|drift| DriftReport {
            reason: drift.reason.as_str(),
            message: drift.message,
        });
        self.health = found.repair.map(|repair| repair.to_string());
        self.expires = found.expires;
        self.budget = Some(found.allowed.why);
        self.warnings.extend(found.warning);
    }

    /// Returns `Ok` with the reason to disrupt the node, or `Err` with the reason to keep it.
    fn disruption_reason(
        &mut self,
        found: &Assessment,
        chosen: Option<&NodeRemoval>,
    ) -> Result<String, String> {
        if let Some(cause) = &found.cause {
            self.blockers
                .extend(found.evacuation.as_ref().err().map(ToString::to_string));
            return Ok(cause.to_string());
        }
        let saving = chosen.map_or(0.0, |chosen| chosen.saving);
        match (&found.together, &found.refusal) {
            (Some(together), _) => {
                let others: Vec<_> = together
                    .removed
                    .iter()
                    .filter(|name| **name != self.node)
                    .map(String::as_str)
                    .collect();
                Ok(format!(
                    "repacking it with {} saves ${saving:.4} an hour",
                    others.join(", ")
                ))
            }
            (None, Some(_)) if found.blocker == Some(Blocker::Nominated) => {
                Err(Blocker::Nominated.to_string())
            }
            (None, Some(refusal)) => Err(refusal.to_string()),
            (None, None) if self.destinations.is_empty() => Ok("no pod needs it".to_owned()),
            (None, None) => Ok(format!("moving its pods saves ${saving:.4} an hour")),
        }
    }
}

/// Says why a pod cannot be evicted, if it cannot.
fn drain_blocker(index: &Index, pod: &Pod) -> Option<String> {
    if pod.spec.do_not_disrupt == joiner_model::DoNotDisrupt::Always {
        return Some(format!(
            "pod {} has the annotation {}",
            pod.id(),
            keys::DO_NOT_DISRUPT
        ));
    }
    let budget = index
        .pdbs_of(pod)
        .find(|budget| budget.disruptions_allowed == 0)?;
    Some(format!(
        "pod {} waits for PodDisruptionBudget {}",
        pod.id(),
        budget.name
    ))
}
