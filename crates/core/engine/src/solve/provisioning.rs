//! The provisioning job: it packs pending pods, has the plan verified, and falls back to a simpler
//! plan.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{Plan, Pod, Snapshot, Unplaced};
use joiner_verify::Violation;

/// Taking a node out of a plan may break a rule for another node, so pruning takes a few rounds.
const PRUNING_ROUNDS: usize = 4;

/// Pods are planned in two batches that run at the same time, so that an interruption never waits
/// for a large batch of new pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum BatchKind {
    /// These pods are unschedulable and have no node.
    Unbound,
    /// These pods are on a node that is being drained, or replace a pod that was.
    Displaced,
}

/// One batch of pods, as the pending pods of a snapshot.
#[derive(Debug)]
pub(crate) struct ProvisioningProblem {
    pub kind: BatchKind,
    /// This was the index's revision when the snapshot was taken.
    pub revision: u64,
    pub snapshot: Snapshot,
}

/// The plan for one batch.
#[derive(Debug)]
pub(crate) struct ProvisioningSolution {
    pub kind: BatchKind,
    pub revision: u64,
    /// The plan is legal for the snapshot.
    pub plan: Plan,
    /// These are the rules that the packer's own plan broke, if it had to be replaced.
    pub faults: Vec<Violation>,
}

impl ProvisioningProblem {
    pub fn run(self, pack: fn(&Snapshot) -> Plan) -> ProvisioningSolution {
        let (plan, faults) = legal_plan(self.snapshot, pack, joiner_planner::plan_pod_by_pod);
        ProvisioningSolution {
            kind: self.kind,
            revision: self.revision,
            plan,
            faults,
        }
    }
}

/// Returns the packer's plan if it is legal. Otherwise it returns the legal part of the simpler
/// plan, with the faults of the packer's.
fn legal_plan(
    snapshot: Snapshot,
    packer: fn(&Snapshot) -> Plan,
    simpler: fn(&Snapshot) -> Plan,
) -> (Plan, Vec<Violation>) {
    let plan = packer(&snapshot);
    let faults = joiner_verify::check(&snapshot, &plan);
    if faults.is_empty() {
        return (plan, faults);
    }
    let mut plan = simpler(&snapshot);
    let pods = prune(snapshot, &mut plan);
    if !pods.is_empty() {
        let reason = format!(
            "no plan for it passed Joiner's own checks, which is a fault in Joiner: {}",
            faults[0]
        );
        plan.unplaced.push(Unplaced { pods, reason });
    }
    (plan, faults)
}

pub(crate) fn placed_pods(plan: &Plan) -> impl Iterator<Item = &Arc<Pod>> {
    plan.nodes
        .iter()
        .flat_map(|node| &node.pods)
        .chain(plan.placements.iter().flat_map(|placement| &placement.pods))
}

/// Takes nodes and placements out of a plan until the rest is legal, and returns their pods.
pub(crate) fn prune(mut snapshot: Snapshot, plan: &mut Plan) -> Vec<Arc<Pod>> {
    let unplaced = std::mem::take(&mut plan.unplaced);
    let mut dropped = Vec::new();
    for round in 1..=PRUNING_ROUNDS {
        // A pod that is in the plan twice must still show as a fault.
        let distinct: BTreeMap<_, _> = placed_pods(plan)
            .map(|pod| ((&pod.namespace, &pod.name), pod))
            .collect();
        snapshot.pending = distinct.into_values().cloned().collect();
        let faults = joiner_verify::check(&snapshot, plan);
        if faults.is_empty() {
            break;
        }
        let culprits: BTreeSet<_> = faults
            .iter()
            .filter_map(|fault| fault.node.as_ref())
            .collect();
        let all = culprits.is_empty() || round == PRUNING_ROUNDS;
        dropped.extend(
            plan.nodes
                .extract_if(.., |node| all || culprits.contains(&node.name))
                .flat_map(|node| node.pods),
        );
        let placements = plan.placements.extract_if(.., |placement| {
            all || culprits.contains(&placement.state_node)
        });
        dropped.extend(placements.flat_map(|placement| placement.pods));
    }
    plan.unplaced = unplaced;
    dropped
}

#[cfg(test)]
mod tests {
    use joiner_model::{Placement, PodSpec, Resources, StateNode};

    use super::*;

    fn cpu(cpu: i64) -> Resources {
        Resources {
            cpu,
            ..Resources::default()
        }
    }

    fn two_pods_and_state_nodes(room: [i64; 2]) -> Snapshot {
        let spec = Arc::new(PodSpec {
            requests: cpu(1000),
            ..PodSpec::default()
        });
        let pod = |name: &str| {
            Arc::new(Pod {
                name: name.to_owned(),
                spec: spec.clone(),
                ..Pod::default()
            })
        };
        let state_node = |name: &str, room| {
            Arc::new(StateNode {
                name: name.to_owned(),
                allocatable: cpu(room),
                ..StateNode::default()
            })
        };
        Snapshot {
            pending: vec![pod("a"), pod("b")],
            state_nodes: vec![state_node("x", room[0]), state_node("y", room[1])],
            ..Snapshot::default()
        }
    }

    fn all_on_first(snapshot: &Snapshot) -> Plan {
        Plan {
            placements: vec![Placement {
                state_node: "x".to_owned(),
                pods: snapshot.pending.clone(),
            }],
            ..Plan::default()
        }
    }

    fn one_each(snapshot: &Snapshot) -> Plan {
        let pairs = snapshot.state_nodes.iter().zip(&snapshot.pending);
        let placements = pairs.map(|(state_node, pod)| Placement {
            state_node: state_node.name.clone(),
            pods: vec![pod.clone()],
        });
        Plan {
            placements: placements.collect(),
            ..Plan::default()
        }
    }

    #[test]
    fn an_illegal_plan_is_replaced_by_the_simpler_one() {
        let snapshot = two_pods_and_state_nodes([1000, 1000]);
        let (plan, faults) = legal_plan(snapshot.clone(), all_on_first, one_each);
        assert_eq!((plan, faults.len()), (one_each(&snapshot), 1));
    }

    #[test]
    fn only_the_legal_part_of_the_simpler_plan_is_kept() {
        let (plan, _) = legal_plan(
            two_pods_and_state_nodes([1000, 500]),
            all_on_first,
            one_each,
        );
        assert_eq!(
            placed_pods(&plan)
                .map(|pod| pod.name.as_str())
                .collect::<Vec<_>>(),
            ["a"]
        );
        assert_eq!(plan.unplaced[0].pods[0].name, "b");
    }
}
