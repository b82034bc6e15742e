//! `joiner explain pod`: why a pod is Pending, and which node it would get.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_engine::{Index, StateNodeId};
use joiner_model::{ConditionType, NodePhase, Phase, Pod, Snapshot};
use joiner_verify::{BindingChecker, Rule};
use serde::Serialize;

use crate::{ClusterDemand, PlannedPlacement, destinations};

/// How far a pod is from having a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum PodState {
    /// The pod has a node.
    Bound,
    /// The pod has finished, or is being deleted.
    Ended,
    /// The pod waits for something other than capacity, such as a scheduling gate.
    Held,
    /// The pod is nominated to a node that is still starting.
    Awaited,
    /// The pod fits an existing node.
    FitsNode,
    /// The pod would get a new node.
    NeedsNode,
    /// The pod fits no existing node, and no NodePool can launch one for it.
    Unschedulable,
}

/// The answer of `joiner explain pod`.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodReport {
    pub pod: String,
    pub state: PodState,
    /// The rest of a sentence that starts with the pod's name.
    pub summary: String,
    pub destination: Option<PlannedPlacement>,
    /// If the pod fits no existing node, this says how many nodes each scheduling rule excludes.
    pub refused_by: BTreeMap<String, usize>,
}

pub fn explain_pod(index: &mut Index, pod: &Arc<Pod>) -> PodReport {
    let report = |state, summary| PodReport {
        pod: pod.id(),
        state,
        summary,
        destination: None,
        refused_by: BTreeMap::new(),
    };
    if let Some((state, summary)) = without_plan(index, pod) {
        return report(state, summary);
    }
    let snapshot = index.snapshot_for(Vec::new());
    let mut demand = ClusterDemand::of(index);
    demand.snapshot.pending.retain(|other| !other.spec.gated);
    let plan = demand.plan();
    let is_it = |other: &Pod| (&other.namespace, &other.name) == (&pod.namespace, &pod.name);
    let destination = destinations(&plan, is_it).pop();
    let (state, summary) = match &destination {
        Some(found) if found.new.is_none() => (
            PodState::FitsNode,
            format!("needs no new node: it fits {}", found.place()),
        ),
        Some(found) => (
            PodState::NeedsNode,
            format!("fits no node, and would get {}", found.place()),
        ),
        None => {
            let left = plan
                .unplaced
                .iter()
                .find(|left| left.pods.iter().any(|other| is_it(other)));
            (
                PodState::Unschedulable,
                format!(
                    "can get no node: {}",
                    left.map_or("it was not planned for", |left| &left.reason)
                ),
            )
        }
    };
    let summary = match state {
        PodState::FitsNode => summary,
        _ => with_launch_trouble(index, pod, summary),
    };
    let refused_by = if state == PodState::FitsNode {
        BTreeMap::new()
    } else {
        refusals(&snapshot, pod)
    };
    PodReport {
        destination,
        refused_by,
        ..report(state, summary)
    }
}

/// Explains a pod whose state is clear without planning. Returns `None` for any other.
fn without_plan(index: &Index, pod: &Pod) -> Option<(PodState, String)> {
    let held = |summary: &str| Some((PodState::Held, summary.to_owned()));
    match (&pod.node_name, index.nominated_node(pod)) {
        _ if pod.is_finished() => Some((PodState::Ended, "has finished".to_owned())),
        _ if pod.deleted.is_some() => Some((PodState::Ended, "is being deleted".to_owned())),
        (Some(node), _) if pod.phase == Phase::Pending => Some((
            PodState::Bound,
            format!("has node {node} already; what keeps it Pending is up to that node's kubelet"),
        )),
        (Some(node), _) => Some((PodState::Bound, format!("runs on {node}"))),
        _ if pod.spec.gated => held("has a scheduling gate, so no scheduler looks at it"),
        _ if pod.nominated_node.is_some() => {
            held("waits while kube-scheduler preempts other pods for it")
        }
        _ if !pod.is_movable() => {
            held("belongs to one node, which lacks room for it or is not ready; it gets no other")
        }
        (None, Some(StateNodeId::Claim(name) | StateNodeId::Node(name))) => Some((
            PodState::Awaited,
            with_launch_trouble(
                index,
                pod,
                format!("waits for {name}, which was launched for it and is starting"),
            ),
        )),
        (None, None) => None,
    }
}

/// Adds what has gone wrong with the pod's launches, unless the summary says so already.
fn with_launch_trouble(index: &Index, pod: &Pod, summary: String) -> String {
    let mut parts = vec![summary];
    if let Some(history) = index
        .futile_launches_of(pod)
        .filter(|it| !parts[0].contains(it))
    {
        parts.push(format!("Note that {history}"));
    }
    let awaited = index
        .nominated_node(pod)
        .and_then(|id| index.claim_and_node(id).0);
    let condition = awaited.and_then(|it| it.status.conditions.get(ConditionType::PodsAccepted));
    parts.extend(condition.map(|it| it.message.clone()));
    parts.extend(
        index
            .pools()
            .filter_map(|pool| index.describe_learned_taints(&pool.name)),
    );
    parts.join(". ")
}

/// Counts the existing nodes by the first rule that keeps the pod off them.
fn refusals(snapshot: &Snapshot, pod: &Pod) -> BTreeMap<String, usize> {
    let mut binder = BindingChecker::new(snapshot);
    let mut counts = BTreeMap::new();
    for state_node in &snapshot.state_nodes {
        let why = match (
            state_node.state,
            binder
                .violations(&state_node.name, pod)
                .into_iter()
                .next()
                .map(|fault| fault.rule),
        ) {
            (NodePhase::Leaving, _) => "being removed".to_owned(),
            (NodePhase::Closed, _) => "cordoned or not ready".to_owned(),
            (_, Some(Rule::Resource { resource, .. })) => format!("too little {resource} free"),
            (_, Some(Rule::NodeAffinity(_))) => {
                "not selected by its node selector or affinity".to_owned()
            }
            (_, Some(Rule::Spread { key, .. })) => format!("its spread over {key} would be broken"),
            (_, Some(rule)) => rule.to_string(),
            (_, None) => "the room is needed by other pods".to_owned(),
        };
        *counts.entry(why).or_default() += 1;
    }
    counts
}
