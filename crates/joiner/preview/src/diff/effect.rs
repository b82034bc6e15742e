//! What a change does to a cluster. The engine's own logic decides which nodes drift, and how fast
//! disruption budgets let them be replaced.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use joiner_diagnose_logs::mask;
use joiner_engine::disruption::forecast::{self, Outdated, OutdatedReason};
use joiner_engine::{Index, StateNodeId};
use joiner_model::{DaemonSet, DriftReason, NodeClaim, Object, Pod, SignedDuration, Timestamp};
use serde::Serialize;

use super::cost::{self, DaemonSetCost, UnschedulablePods, rounded};
use super::selectors;
use super::side::{DiffSide, daemon_pod, runs_on};

/// The assumptions under which the effect of a change is worked out.
#[derive(Debug, Clone, Copy)]
pub struct EffectOptions {
    pub now: Timestamp,
    /// The time from a replacement's launch until the old node is gone.
    pub replace_time: SignedDuration,
    /// The input has no Nodes or NodeClaims, so the nodes that `joiner plan` would launch stand in
    /// for them.
    pub is_planned: bool,
}

/// The effect of a change on nodes, pods and cost.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DiffEffect {
    pub nodes_are_planned: bool,
    /// The nodes that would be replaced or removed.
    pub nodes: Vec<NodeEffect>,
    /// The nodes that may drift, depending on what a changed selector selects in AWS.
    pub may_drift: Vec<NodeEffect>,
    pub pods_moved: usize,
    pub rolls: Vec<Rollout>,
    pub unschedulable: Vec<UnschedulablePods>,
    pub hourly_cost_before: f64,
    pub hourly_cost_after: f64,
    /// The cost of the nodes that are running. The two costs above are those of fresh plans.
    pub hourly_cost_running: Option<f64>,
    pub daemon_sets: Vec<DaemonSetCost>,
}

/// One node that the change replaces or removes, and why.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeEffect {
    /// The name of the Node, or of its NodeClaim if it has not registered yet.
    pub name: String,
    pub node_claim: String,
    pub node_pool: String,
    pub reason: &'static str,
    pub fields: Vec<String>,
    pub message: Option<String>,
    pub pods: usize,
    /// The node would be replaced even without this change.
    pub already_drifted: bool,
    pub blocked_by: Option<String>,
}

/// How long it takes to replace one NodePool's nodes. Blocked nodes are not counted.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    pub node_pool: String,
    pub nodes: u32,
    pub most_at_once: u32,
    /// The time until a disruption budget allows the first replacement.
    pub wait_seconds: i64,
    /// The time until the last node is gone, or `None` if that never happens.
    pub seconds: Option<i64>,
    pub stopped_by: Option<String>,
}

const POOL_DELETED: &str = "NodePoolDeleted";

/// Works out the effect of changing a cluster from `before` to `after`.
pub fn effect(before: &DiffSide, after: &DiffSide, options: EffectOptions) -> DiffEffect {
    let old = before.index();
    let rolled_out = after.rolled_out(&old);
    let old_plan = cost::plan(before);
    let new_plan = cost::plan(&rolled_out);
    let new = rolled_out.index();
    let resized = cost::resized(&old, &new);
    let unschedulable = cost::newly_unschedulable(&old, &old_plan, &new_plan);

    let running = if options.is_planned {
        selectors::resolve(before, None).launched(&old_plan.nodes, options.now)
    } else {
        before.clone()
    };
    let change = BeforeAndAfter::new(&running, after, &resized, options);
    let nodes = change.nodes(&cost::unschedulable_ids(&unschedulable));
    let prices = old.claims().filter_map(|claim| {
        old.state_node(&StateNodeId::Claim(claim.name.clone()))?
            .price
    });
    DiffEffect {
        nodes_are_planned: options.is_planned,
        may_drift: change.may_drift(&nodes),
        pods_moved: nodes.iter().map(|node| node.pods).sum(),
        rolls: change.rolls(&nodes),
        nodes,
        unschedulable,
        hourly_cost_before: rounded(old_plan.hourly_cost()),
        hourly_cost_after: rounded(new_plan.hourly_cost()),
        hourly_cost_running: if options.is_planned {
            None
        } else {
            Some(rounded(prices.sum()))
        },
        daemon_sets: resized
            .iter()
            .map(|set| cost::daemon_set_cost(set, &old, &rolled_out, &new_plan))
            .collect(),
    }
}

/// Two indexes of the same nodes and pods: before the change is applied, and just after.
struct BeforeAndAfter {
    old: Index,
    new: Index,
    options: EffectOptions,
}

impl BeforeAndAfter {
    fn new(
        running: &DiffSide,
        after: &DiffSide,
        resized: &[&DaemonSet],
        options: EffectOptions,
    ) -> Self {
        let old = running.index();
        let is_renewed = |pod: &Pod| {
            let is_of = |set: &&DaemonSet| {
                set.namespace == pod.namespace
                    && pod.owner.as_ref().is_some_and(|it| it.name == set.name)
            };
            pod.is_daemon() && resized.iter().any(is_of)
        };
        let is_pod_or_node =
            |it: &Object| matches!(it, Object::Pod(_) | Object::Node(_) | Object::NodeClaim(_));
        let state = running
            .objects
            .iter()
            .filter(|it| is_pod_or_node(it) && !matches!(it, Object::Pod(pod) if is_renewed(pod)));
        // A new PodDisruptionBudget has no status yet, and would seem to allow no eviction.
        let is_new_budget = |it: &Object| {
            matches!(it, Object::PodDisruptionBudget(_)) && old.get(&it.key()).is_none()
        };
        let rest = selectors::resolve(after, Some(&old)).objects.into_iter();
        let rest = rest.filter(|it| !is_pod_or_node(it) && !is_new_budget(it));
        let mut new = after
            .with(
                rest.chain(state.cloned())
                    .chain(waiting_daemons(&old, resized)),
            )
            .index();
        forecast::carry_over(&old, &mut new);
        Self { old, new, options }
    }

    fn node(&self, claim: &NodeClaim, reason: &'static str, fields: Vec<String>) -> NodeEffect {
        NodeEffect {
            name: self
                .old
                .node_of(claim)
                .map_or(&claim.name, |node| &node.name)
                .clone(),
            node_claim: claim.name.clone(),
            node_pool: claim.pool().unwrap_or_default().to_owned(),
            reason,
            fields,
            message: None,
            pods: self.pods(claim).count(),
            already_drifted: false,
            blocked_by: None,
        }
    }

    fn pods(&self, claim: &NodeClaim) -> impl Iterator<Item = &Arc<Pod>> {
        self.old
            .node_of(claim)
            .into_iter()
            .flat_map(|node| self.old.pods_on(&node.name))
            .filter(|pod| pod.is_movable())
    }

    fn nodes(&self, unschedulable_ids: &HashSet<&str>) -> Vec<NodeEffect> {
        let now = self.options.now;
        let already: HashSet<_> = forecast::outdated(&self.old, now)
            .into_iter()
            .map(|it| it.claim.name.clone())
            .collect();
        let drifted = forecast::outdated(&self.new, now).into_iter().map(|found| {
            let Outdated {
                claim,
                reason,
                fields,
                message,
                blocker,
            } = found;
            let stuck = self
                .pods(&claim)
                .map(|pod| pod.id())
                .find(|pod| unschedulable_ids.contains(pod.as_str()));
            NodeEffect {
                // The message is shown only if it names no fields. Their values are left to the
                // field diff, which knows which are secret.
                message: if fields.is_empty() {
                    Some(mask(&message).into_owned())
                } else {
                    None
                },
                already_drifted: already.contains(&claim.name),
                blocked_by: blocker
                    .map(|it| it.to_string())
                    .or(stuck.map(|pod| format!("pod {pod} would fit nowhere"))),
                ..self.node(
                    &claim,
                    reason.as_str(),
                    if fields.is_empty() {
                        field_of(reason)
                    } else {
                        fields
                    },
                )
            }
        });
        let is_orphaned = |claim: &&Arc<NodeClaim>| {
            claim.deleted.is_none()
                && claim
                    .pool()
                    .is_some_and(|it| self.old.pool(it).is_some() && self.new.pool(it).is_none())
        };
        let orphans = self
            .old
            .claims()
            .filter(is_orphaned)
            .map(|claim| NodeEffect {
                message: Some("its NodePool is deleted, which no budget slows".to_owned()),
                ..self.node(claim, POOL_DELETED, Vec::new())
            });
        drifted.chain(orphans).collect()
    }

    /// Returns the nodes, other than `certain`, that drift only if a changed selector selects
    /// something else in AWS.
    fn may_drift(&self, certain: &[NodeEffect]) -> Vec<NodeEffect> {
        let certain: HashSet<_> = certain.iter().map(|node| &node.node_claim).collect();
        let may_drift = |claim: &Arc<NodeClaim>| {
            let [old, new] =
                [&self.old, &self.new].map(|index| index.class(&claim.template.node_class));
            let fields =
                selectors::unresolved_selectors(claim, old?, new?, self.options.is_planned);
            if fields.is_empty() {
                None
            } else {
                Some(self.node(claim, "SelectorChanged", fields))
            }
        };
        self.old
            .claims()
            .filter(|it| it.deleted.is_none() && !certain.contains(&it.name))
            .filter_map(may_drift)
            .collect()
    }

    fn rolls(&self, nodes: &[NodeEffect]) -> Vec<Rollout> {
        let EffectOptions {
            now, replace_time, ..
        } = self.options;
        let mut counts = BTreeMap::<_, u32>::new();
        nodes
            .iter()
            .filter(|it| it.blocked_by.is_none())
            .for_each(|it| *counts.entry(&it.node_pool).or_default() += 1);
        let roll = |(pool, nodes): (&String, u32)| {
            let pace = forecast::pace(&self.new, now, self.new.pool(pool)?, nodes, replace_time);
            let from_now = |time: Timestamp| time.duration_since(now).as_secs();
            Some(Rollout {
                node_pool: pool.clone(),
                nodes,
                most_at_once: pace.as_ref().map_or(0, |pace| pace.most_at_once),
                wait_seconds: pace.as_ref().map_or(0, |pace| from_now(pace.starts)),
                seconds: pace.as_ref().ok().map(|pace| from_now(pace.ends)),
                stopped_by: pace.err(),
            })
        };
        counts.into_iter().filter_map(roll).collect()
    }
}

/// Returns an unschedulable pod of each DaemonSet for each node, so that the engine checks whether
/// it would fit there. A node is skipped if the pod could make room by preemption.
fn waiting_daemons(index: &Index, sets: &[&DaemonSet]) -> Vec<Object> {
    let mut pods = Vec::new();
    for set in sets {
        let can_preempt = |node: &str| {
            index
                .pods_on(node)
                .any(|it| it.is_movable() && it.spec.priority < set.spec.priority)
        };
        let nodes = index
            .nodes()
            .filter(|node| runs_on(set, node) && !can_preempt(&node.name));
        pods.extend(nodes.map(|node| {
            Object::Pod(Arc::new(Pod {
                unschedulable: true,
                ..daemon_pod(set, node)
            }))
        }));
    }
    pods
}

/// Returns the field behind a drift that is found by looking at the instance, and not by comparing
/// hashes.
fn field_of(reason: OutdatedReason) -> Vec<String> {
    let field = match reason {
        OutdatedReason::Drift(DriftReason::RequirementsDrifted) => "NodePool requirements",
        OutdatedReason::Drift(DriftReason::AMIDrift) => "EC2NodeClass amiSelectorTerms",
        OutdatedReason::Drift(DriftReason::SubnetDrift) => "EC2NodeClass subnetSelectorTerms",
        OutdatedReason::Drift(DriftReason::SecurityGroupDrift) => {
            "EC2NodeClass securityGroupSelectorTerms"
        }
        OutdatedReason::Drift(DriftReason::CapacityReservationDrift) => {
            "EC2NodeClass capacityReservationSelectorTerms"
        }
        _ => return Vec::new(),
    };
    vec![field.to_owned()]
}
