//! The one way to get a plan: pack, verify, and fall back. The controller and every command use it,
//! so that they all give the same answer.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{Plan, PlannedNode, Pod, PodSpec, Snapshot, Unplaced};
use joiner_planner::consolidate::RemovalOptions;
use joiner_verify::{Rule, Violation};
use rustc_hash::FxHashSet;

/// Taking a pod out of a plan may break a rule for the next replica, and so on. After this many
/// rounds, the replicas of a pod at fault all go at once.
const CAREFUL_ROUNDS: u32 = 8;

/// A plan that is legal for its snapshot.
#[derive(Debug)]
pub struct VerifiedPlan {
    pub plan: Plan,
    /// These are the rules that the packer's own plan broke. Each is a bug in Joiner.
    pub faults: Vec<Violation>,
}

impl VerifiedPlan {
    pub fn of(snapshot: &Snapshot) -> Self {
        Self::packed_by(snapshot, joiner_planner::plan)
    }

    /// Returns the packer's plan if it is legal. Otherwise it returns the legal part of that plan
    /// or of a first-fit plan, whichever places more pods.
    pub fn packed_by(snapshot: &Snapshot, pack: impl FnOnce(&Snapshot) -> Plan) -> Self {
        Self::with_fallback(snapshot, pack, joiner_planner::plan_pod_by_pod)
    }

    fn with_fallback(
        snapshot: &Snapshot,
        pack: impl FnOnce(&Snapshot) -> Plan,
        simpler: impl FnOnce(&Snapshot) -> Plan,
    ) -> Self {
        let plan = pack(snapshot);
        let faults = joiner_verify::check(snapshot, &plan);
        let Some(first) = faults.first() else {
            return Self { plan, faults };
        };
        let [packed, simple] = [plan, simpler(snapshot)].map(|it| legal_part(snapshot, it, first));
        let plan = if simple.placed_pods().count() > packed.placed_pods().count() {
            simple
        } else {
            packed
        };
        Self { plan, faults }
    }

    /// Returns the options with which a simulated removal of nodes is planned in this way.
    pub fn for_removals() -> RemovalOptions<'static> {
        RemovalOptions {
            verify: &|snapshot, plan| Self::packed_by(snapshot, |_| plan).plan,
            ..RemovalOptions::default()
        }
    }

    /// Says what was wrong with the packer's plan, if anything was.
    pub fn warning(&self) -> Option<String> {
        let first = self.faults.first()?;
        Some(format!(
            "a plan failed verification and was mended, which is a bug in Joiner: {first} ({} in all)",
            self.faults.len()
        ))
    }
}

/// Takes the pods at fault out of a plan, and lists them as unplaced.
fn legal_part(snapshot: &Snapshot, mut plan: Plan, fault: &Violation) -> Plan {
    let mut unaccounted: FxHashSet<_> = snapshot.pending.iter().map(|pod| pod.id()).collect();
    take_out(&mut plan, |_, pod| !unaccounted.contains(&pod.id()));
    if prune(snapshot.clone(), &mut plan, Pruning::Pods) {
        // The bound was for more pods than are left.
        plan.lower_bound = 0.0;
    }
    for pod in plan.placed_pods() {
        unaccounted.remove(&pod.id());
    }
    plan.unplaced.retain_mut(|left| {
        left.pods.retain(|pod| unaccounted.remove(&pod.id()));
        !left.pods.is_empty()
    });
    let mut by_workload = BTreeMap::<_, Vec<_>>::new();
    for pod in (snapshot.pending.iter()).filter(|pod| unaccounted.contains(&pod.id())) {
        let workload = (&pod.namespace, pod.owner.as_ref().ok_or(&pod.name));
        by_workload.entry(workload).or_default().push(pod.clone());
    }
    plan.unplaced
        .extend(by_workload.into_values().map(|pods| Unplaced {
            pods,
            reason: format!(
                "no plan for it passed Joiner's own checks, which is a fault in Joiner: {fault}"
            ),
        }));
    plan
}

/// How much goes out of a plan with a pod that breaks a rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pruning {
    /// Only the pod goes, with its replicas on that node. The node may then be larger than needed.
    Pods,
    /// All of that node's pods go, for a caller that plans them again.
    Nodes,
}

/// Takes pods out of a plan until the rest is legal, and returns whether it took any.
pub(crate) fn prune(mut snapshot: Snapshot, plan: &mut Plan, pruning: Pruning) -> bool {
    let unplaced = std::mem::take(&mut plan.unplaced);
    let mut round = 0;
    loop {
        // A pod that is in the plan twice must still show as a fault.
        let distinct: BTreeMap<_, _> = (plan.placed_pods())
            .map(|pod| ((&pod.namespace, &pod.name), pod))
            .collect();
        snapshot.pending = distinct.into_values().cloned().collect();
        let faults = joiner_verify::check(&snapshot, plan);
        if faults.is_empty() || (plan.nodes.is_empty() && plan.placements.is_empty()) {
            break;
        }
        let culprits = Culprits::of(plan, &faults, pruning, round);
        if !take_out(plan, |node, pod| culprits.includes(node, pod)) {
            take_out(plan, |_, _| true);
        }
        round += 1;
    }
    plan.unplaced = unplaced;
    round > 0
}

/// Removes the pods that `pick` accepts on their nodes, and the nodes that are left without pods.
/// Returns whether it removed anything.
fn take_out(plan: &mut Plan, pick: impl Fn(&str, &Pod) -> bool) -> bool {
    let size = |plan: &Plan| (plan.placed_pods().count(), plan.nodes.len());
    let before = size(plan);
    plan.nodes.retain_mut(|node| {
        for pod in node.pods.extract_if(.., |pod| pick(&node.name, pod)) {
            node.requests -= &pod.spec.requests;
        }
        !node.pods.is_empty()
    });
    plan.placements.retain_mut(|placement| {
        (placement.pods).retain(|pod| !pick(&placement.state_node, pod));
        !placement.pods.is_empty()
    });
    size(plan) != before
}

/// What tells the replicas of a workload from other pods. One fault stands for all of them on its
/// node.
type Likeness = (*const PodSpec, String, Vec<String>);

fn likeness(pod: &Pod) -> Likeness {
    let spec = Arc::as_ptr(&pod.spec);
    (spec, pod.namespace.clone(), pod.volume_claims.clone())
}

/// The part of a plan that its faults point to.
#[derive(Default)]
struct Culprits {
    nodes: FxHashSet<String>,
    /// These pods go wherever they are.
    pods: FxHashSet<String>,
    /// These replicas go from one node or, with `None`, from all.
    replicas: FxHashSet<(Option<String>, Likeness)>,
}

impl Culprits {
    fn of(plan: &Plan, faults: &[Violation], pruning: Pruning, round: u32) -> Self {
        let by_id: BTreeMap<_, _> = plan.placed_pods().map(|pod| (pod.id(), pod)).collect();
        let mut culprits = Self::default();
        for fault in faults {
            let pod = fault.pod.as_ref().and_then(|id| by_id.get(id));
            match (&fault.node, pod) {
                (Some(node), Some(pod)) if pruning == Pruning::Pods => {
                    let node = (round < CAREFUL_ROUNDS).then(|| node.clone());
                    culprits.replicas.insert((node, likeness(pod)));
                }
                (Some(node), _) => {
                    culprits.nodes.insert(node.clone());
                }
                (None, Some(pod)) => {
                    culprits.pods.insert(pod.id());
                }
                // The plan buys too much, so its last nodes go, and twice as many in each round.
                (None, None) => {
                    let nodes = plan.nodes.iter().rev();
                    let involved = nodes.filter(|node| counts_towards(node, &fault.rule));
                    let excess = involved.take(2_usize.saturating_pow(round));
                    culprits.nodes.extend(excess.map(|node| node.name.clone()));
                }
            }
        }
        culprits
    }

    fn includes(&self, node: &str, pod: &Pod) -> bool {
        let is_replica = |node| self.replicas.contains(&(node, likeness(pod)));
        self.nodes.contains(node)
            || self.pods.contains(&pod.id())
            || is_replica(None)
            || is_replica(Some(node.to_owned()))
    }
}

fn counts_towards(node: &PlannedNode, rule: &Rule) -> bool {
    match rule {
        Rule::Limit { pool, .. } => pool.as_ref().is_none_or(|pool| *pool == node.pool),
        Rule::ReservationFull { id, .. } => {
            (node.offering.reservation.as_ref()).is_some_and(|held| held.id == *id)
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use joiner_model::{
        AffinityTerm, Placement, Requirement, Resources, Selector, StateNode, keys,
    };

    use super::*;

    fn cpu(cpu: i64) -> Resources {
        Resources {
            cpu,
            ..Resources::default()
        }
    }

    /// Returns a pod of one core, which may have to share its node with another.
    fn pod(name: &str, follows: Option<&str>) -> Arc<Pod> {
        let affinity = follows.map(|app| AffinityTerm {
            topology_key: keys::HOSTNAME.to_owned(),
            selector: Selector(vec![Requirement::equals("app", app)]),
            ..AffinityTerm::default()
        });
        Arc::new(Pod {
            name: name.to_owned(),
            spec: Arc::new(PodSpec {
                labels: [("app".to_owned(), name.to_owned())].into(),
                requests: cpu(1000),
                affinity: affinity.into_iter().collect(),
                ..PodSpec::default()
            }),
            ..Pod::default()
        })
    }

    fn cluster(pending: Vec<Arc<Pod>>, cores: [i64; 2]) -> Snapshot {
        let state_node = |(name, cores): (&str, i64)| {
            Arc::new(StateNode {
                name: name.to_owned(),
                allocatable: cpu(cores * 1000),
                ..StateNode::default()
            })
        };
        Snapshot {
            pending,
            state_nodes: ["x", "y"].into_iter().zip(cores).map(state_node).collect(),
            ..Snapshot::default()
        }
    }

    /// Returns a packer that puts the pending pods with these indices on `x` and on `y`.
    fn putting(x: &[usize], y: &[usize]) -> impl Fn(&Snapshot) -> Plan + use<> {
        let lists = [("x", x.to_vec()), ("y", y.to_vec())];
        move |snapshot| {
            let placement = |(name, pods): &(&str, Vec<usize>)| Placement {
                state_node: (*name).to_owned(),
                pods: (pods.iter().map(|pod| snapshot.pending[*pod].clone())).collect(),
            };
            Plan {
                placements: lists.iter().map(placement).collect(),
                ..Plan::default()
            }
        }
    }

    /// Returns the names of the placed pods, after checking that the plan is legal and was mended.
    fn placed(snapshot: &Snapshot, verified: &VerifiedPlan) -> String {
        assert_eq!(joiner_verify::check(snapshot, &verified.plan), []);
        assert!(verified.warning().is_some());
        (verified.plan.placed_pods())
            .map(|pod| pod.name.as_str())
            .collect()
    }

    #[test]
    fn an_illegal_plan_gives_way_to_a_simpler_one_that_places_more() {
        let snapshot = cluster(vec![pod("a", None), pod("b", None)], [1, 1]);
        let verified = VerifiedPlan::packed_by(&snapshot, putting(&[0, 1], &[]));
        assert_eq!(placed(&snapshot, &verified).len(), 2);
    }

    #[test]
    fn a_pod_at_fault_takes_only_its_followers_with_it() {
        let pods = vec![
            pod("a", None),
            pod("b", Some("absent")),
            pod("c", Some("b")),
            pod("d", Some("a")),
            pod("e", None),
        ];
        let snapshot = cluster(pods, [9, 9]);
        let pack = putting(&[0, 1, 2, 3], &[4]);
        let verified = VerifiedPlan::with_fallback(&snapshot, &pack, &pack);
        assert_eq!(placed(&snapshot, &verified), "ade");
    }

    #[test]
    fn an_overfull_node_and_a_pod_that_is_lost_or_doubled_spare_the_rest() {
        let pods = ["a", "b", "c", "d", "e"].map(|name| pod(name, None));
        let snapshot = cluster(pods.into(), [1, 9]);
        let pack = putting(&[0, 1], &[2, 3, 3]);
        let verified = VerifiedPlan::with_fallback(&snapshot, &pack, &pack);
        assert_eq!(placed(&snapshot, &verified), "c");
    }
}
