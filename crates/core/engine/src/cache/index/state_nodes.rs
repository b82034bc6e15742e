//! Machines as the planner sees them, and snapshots.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use joiner_model::{
    Kind, Labels, Node, NodeClaim, NodePhase, Object, ObjectKey, Pod, Resources, Snapshot, StateNode, Taint, keys,
};

use super::pods::{Exit, repels_widely};
use super::{Index, NodeEntry, StateNodeId};
use crate::names::{INITIALIZED, LANDING, READY, REGISTERED};

#[derive(Debug, Default)]
pub(super) struct StateNodeCache {
    /// With the pods that are bound to it.
    actual: OnceLock<Arc<StateNode>>,
    /// Also with those that are promised to it.
    planned: OnceLock<Arc<StateNode>>,
}

pub fn is_ready(node: &Node) -> bool {
    node.conditions.is_true(READY)
}

pub fn is_initialized(node: &Node) -> bool {
    node.labels.get(keys::INITIALIZED).is_some_and(|value| value == "true")
}

/// It has the taint of a node that is to go.
pub(crate) fn is_tainted(node: &Node) -> bool {
    node.taints.iter().any(|taint| taint.key == keys::DISRUPTED_TAINT)
}

/// It is of another provider's pool, such as EKS Auto Mode's, which uses the same finalizer and taint.
pub(crate) fn is_foreign(node: &Node) -> bool {
    node.labels.contains_key(keys::NODE_POOL) && !node.labels.contains_key(keys::NODE_CLASS)
}

/// Joiner has cordoned it until its planned pods are bound.
pub fn is_landing(node: &Node) -> bool {
    node.cordoned && node.annotations.contains_key(LANDING)
}

impl Index {
    /// Everything there is, with every pod that has no node and no seat as pending.
    pub fn snapshot(&self) -> Snapshot {
        let unbound = self.unbound.iter().filter(|(id, pod)| pod.is_movable() && !self.seats.holds(id));
        let displaced = self.waiting().filter(|pod| pod.node_name.is_some());
        self.snapshot_for(unbound.map(|(_, pod)| pod).chain(displaced).cloned().collect())
    }

    /// A host is named after its node, or its claim while it has none. One that is leaving lists no pod that needs
    /// room elsewhere, unless that pod has an affinity, by which it may still draw others to its zone.
    pub fn snapshot_for(&self, pending: Vec<Arc<Pod>>) -> Snapshot {
        let nodes =
            self.nodes.values().map(|entry| self.planned_state_node(&entry.state_nodes, None, Some(&entry.node)));
        let alone = self.claims.values().filter(|entry| self.node_of(&entry.claim).is_none());
        let claims = alone.map(|entry| self.planned_state_node(&entry.state_nodes, Some(&entry.claim), None));
        let stragglers = self.nodes.values().filter_map(|entry| self.stragglers(entry));
        Snapshot {
            pools: self.pools().map(|pool| self.supply_of(pool)).collect(),
            unavailable_offerings: self.unavailable_offerings.keys().cloned().collect(),
            pending,
            ..self.snapshot_of(nodes.chain(claims).chain(stragglers).collect())
        }
    }

    /// A host that is leaving counts for no spread. But kube-scheduler counts its protected pods for as long as they
    /// care to stay, so those get a closed host of their own, which belongs to no pool.
    fn stragglers(&self, entry: &NodeEntry) -> Option<Arc<StateNode>> {
        if entry.exit != (Exit::Emptying { deadline: false }) {
            return None;
        }
        let StateNode { name, labels, taints, pods, .. } =
            &**self.actual_state_node(&entry.state_nodes, None, Some(&entry.node));
        let stays = |pod: &&Arc<Pod>| {
            self.needs_room(pod) && !self.wants_plan(pod) && pod.spec.spread.iter().any(|spread| spread.required)
        };
        let pods: Vec<_> = pods.iter().filter(stays).cloned().collect();
        (!pods.is_empty()).then(|| {
            let name = format!("{name} (draining)");
            let labels = labels.clone();
            let taints = taints.clone();
            Arc::new(StateNode { name, state: NodePhase::Closed, labels, taints, pods, ..StateNode::default() })
        })
    }

    /// What kube-scheduler sees of the nodes that matter to these bindings: the pods that are bound to them.
    pub(crate) fn snapshot_for_binding(&self, bindings: &[(String, Arc<Pod>)]) -> Snapshot {
        let looks_around = |pod: &Pod| {
            repels_widely(pod) || !pod.spec.affinity.is_empty() || pod.spec.spread.iter().any(|spread| spread.required)
        };
        let entangled = self.wide_repellers > 0 || bindings.iter().any(|(_, pod)| looks_around(pod));
        let targets: BTreeSet<_> = bindings.iter().map(|(node, _)| node).collect();
        let entries = self.nodes.iter().filter(|(name, _)| entangled || targets.contains(name));
        self.snapshot_of(
            entries
                .map(|(_, entry)| self.actual_state_node(&entry.state_nodes, None, Some(&entry.node)).clone())
                .collect(),
        )
    }

    /// Every node, with the pods that are bound to it.
    pub(crate) fn actual_state_nodes(&self) -> Vec<Arc<StateNode>> {
        self.nodes
            .values()
            .map(|entry| self.actual_state_node(&entry.state_nodes, None, Some(&entry.node)).clone())
            .collect()
    }

    fn snapshot_of(&self, state_nodes: Vec<Arc<StateNode>>) -> Snapshot {
        Snapshot {
            settings: self.settings.clone(),
            daemon_sets: self.daemon_sets().cloned().collect(),
            namespaces: self.namespaces.clone(),
            storage: self.storage.clone(),
            state_nodes,
            ..Snapshot::default()
        }
    }

    /// As a snapshot has it.
    pub fn state_node(&self, machine: &StateNodeId) -> Option<Arc<StateNode>> {
        Some(match self.claim_and_node(machine) {
            (_, Some(node)) => self.planned_state_node(&self.nodes.get(&node.name)?.state_nodes, None, Some(node)),
            (claim, None) => {
                self.planned_state_node(&self.claims.get(&claim?.name)?.state_nodes, claim.map(Arc::as_ref), None)
            }
        })
    }

    /// Whether the machine is done booting and landing, so that kube-scheduler knows all about it.
    pub fn is_open(&self, machine: &StateNodeId) -> bool {
        let (claim, node) = self.claim_and_node(machine);
        node.is_some_and(|node| !is_landing(node) && claim.is_none_or(|claim| has_booted(claim, node)))
    }

    pub(super) fn forget_state_nodes(&mut self) {
        let caches = self.nodes.values_mut().map(|entry| &mut entry.state_nodes);
        caches
            .chain(self.claims.values_mut().map(|entry| &mut entry.state_nodes))
            .for_each(|cache| *cache = StateNodeCache::default());
    }

    fn planned_state_node(
        &self,
        cache: &StateNodeCache,
        claim: Option<&NodeClaim>,
        node: Option<&Node>,
    ) -> Arc<StateNode> {
        let build = || {
            let mut state_node = self.actual_state_node(cache, claim, node).clone();
            let machine = self.state_node_id(&state_node.name);
            if state_node.state == NodePhase::Leaving {
                Arc::make_mut(&mut state_node)
                    .pods
                    .retain(|pod| !self.needs_room(pod) || !pod.spec.affinity.is_empty());
            } else if let Some(machine) = machine.filter(|machine| self.is_nominated(machine)) {
                Arc::make_mut(&mut state_node).pods.extend(self.nominated_pods(&machine).cloned());
            }
            state_node
        };
        cache.planned.get_or_init(build).clone()
    }

    fn actual_state_node<'a>(
        &self,
        cache: &'a StateNodeCache,
        claim: Option<&NodeClaim>,
        node: Option<&Node>,
    ) -> &'a Arc<StateNode> {
        cache.actual.get_or_init(|| {
            let claim = claim.or_else(|| self.claim_of(node?).map(Arc::as_ref));
            let mut state_node = claim.map(|claim| self.expected_state_node(claim)).unwrap_or_default();
            if let Some(node) = node {
                self.lay_node_over(&mut state_node, claim, node);
            }
            if let Some((volume_limits, price)) = self.listing_of(claim, &state_node) {
                state_node.price = price;
                state_node.volume_limits = volume_limits;
            }
            if let Some(Object::CsiNode { limits, .. }) =
                self.others.get(&ObjectKey::global(Kind::CsiNode, &state_node.name))
            {
                state_node.volume_limits.extend(limits.clone());
            }
            Arc::new(state_node)
        })
    }

    /// What a claim will become.
    fn expected_state_node(&self, claim: &NodeClaim) -> StateNode {
        let mut state_node = StateNode {
            name: claim.name.clone(),
            pool: claim.pool().map(str::to_owned),
            state: match claim.deleted {
                Some(_) => NodePhase::Leaving,
                None if claim.status.conditions.is_true(REGISTERED) => NodePhase::Closed,
                None => NodePhase::Booting,
            },
            taints: claim.template.taints.clone(),
            capacity: claim.status.capacity.clone(),
            allocatable: claim.status.allocatable.clone(),
            ..StateNode::default()
        };
        if claim.status.provider_id.is_none()
            && let Some(first) = self.launch_candidates(claim, false).into_iter().next()
        {
            state_node.labels = first.labels;
            state_node
                .labels
                .extend(first.offerings[0].labels().map(|(key, value)| (key.to_owned(), value.to_owned())));
            state_node.capacity = first.capacity;
            let allocatable =
                |types: Arc<super::supply::Types>| Some(types.get(&first.instance_type)?.allocatable.clone());
            state_node.allocatable = self.types_of_claim(claim).and_then(allocatable).unwrap_or_default();
        }
        state_node.labels.extend(canonical(&claim.labels));
        state_node
    }

    fn lay_node_over(&self, state_node: &mut StateNode, claim: Option<&NodeClaim>, node: &Node) {
        let booting = claim.filter(|claim| !has_booted(claim, node));
        let cordoned = node.cordoned && !is_landing(node);
        // A node in a file may have no status.
        let failing = node.conditions.get(READY).is_some() && !is_ready(node);
        state_node.name.clone_from(&node.name);
        state_node.pool = state_node.pool.take().or_else(|| node.labels.get(keys::NODE_POOL).cloned());
        state_node.pods = self.pods_on(&node.name).filter(|pod| !pod.is_finished()).cloned().collect();
        state_node.state = if self.nodes.get(&node.name).is_some_and(|entry| entry.exit != Exit::Staying) {
            NodePhase::Leaving
        } else if cordoned || (failing && booting.is_none()) {
            NodePhase::Closed
        } else if booting.is_some() || is_landing(node) {
            NodePhase::Booting
        } else {
            NodePhase::Ready
        };
        if booting.is_none() {
            (state_node.labels, state_node.taints, state_node.capacity, state_node.allocatable) = Default::default();
        } else {
            state_node
                .labels
                .extend([keys::REGISTERED, keys::INITIALIZED].map(|key| (key.to_owned(), "true".to_owned())));
        }
        state_node.labels.extend(canonical(&node.labels));
        // Device plugins report late, so what a booting node has not reported stays as expected.
        let report =
            |total: &mut Resources, reported: &Resources| reported.iter().for_each(|(name, n)| total.set(name, n));
        report(&mut state_node.capacity, &node.capacity);
        report(&mut state_node.allocatable, &node.allocatable);
        let passing = |taint: &Taint| {
            (taint.key == keys::UNSCHEDULABLE_TAINT && !cordoned)
                || booting.is_some_and(|claim| lifts_itself(claim, taint))
        };
        let lasting: Vec<_> =
            node.taints.iter().filter(|t| !passing(t) && !state_node.taints.contains(t)).cloned().collect();
        state_node.taints.extend(lasting);
    }
}

fn has_booted(claim: &NodeClaim, node: &Node) -> bool {
    is_initialized(node) || claim.status.conditions.is_true(INITIALIZED)
}

fn lifts_itself(claim: &NodeClaim, taint: &Taint) -> bool {
    taint.is_transient()
        || taint.key == keys::UNREGISTERED_TAINT
        || claim.template.startup_taints.iter().any(|startup| startup.is_same_as(taint))
}

/// Where a label is there under both keys, the current one wins.
fn canonical(labels: &Labels) -> impl Iterator<Item = (String, String)> {
    let kept =
        labels.iter().filter(|(key, _)| keys::canonical(key) == *key || !labels.contains_key(keys::canonical(key)));
    kept.map(|(key, value)| (keys::canonical(key).to_owned(), value.clone()))
}
