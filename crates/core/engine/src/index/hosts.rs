//! Machines as the planner sees them, and snapshots.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use joiner_model::{
    Host, HostState, Kind, Labels, Node, NodeClaim, Object, ObjectKey, Pod, Resources, Snapshot, Taint, keys,
};

use super::pods::{Exit, repels_widely};
use super::{Index, MachineId, NodeEntry};
use crate::names::{INITIALIZED, LANDING, READY, REGISTERED};

#[derive(Debug, Default)]
pub(super) struct HostCache {
    /// With the pods that are bound to it.
    actual: OnceLock<Arc<Host>>,
    /// Also with those that are promised to it.
    planned: OnceLock<Arc<Host>>,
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
        let nodes = self.nodes.values().map(|entry| self.planned_host(&entry.hosts, None, Some(&entry.node)));
        let alone = self.claims.values().filter(|entry| self.node_of(&entry.claim).is_none());
        let claims = alone.map(|entry| self.planned_host(&entry.hosts, Some(&entry.claim), None));
        let stragglers = self.nodes.values().filter_map(|entry| self.stragglers(entry));
        Snapshot {
            pools: self.pools().map(|pool| self.supply_of(pool)).collect(),
            bars: self.bars.keys().cloned().collect(),
            pending,
            ..self.snapshot_of(nodes.chain(claims).chain(stragglers).collect())
        }
    }

    /// A host that is leaving counts for no spread. But kube-scheduler counts its protected pods for as long as they
    /// care to stay, so those get a closed host of their own, which belongs to no pool.
    fn stragglers(&self, entry: &NodeEntry) -> Option<Arc<Host>> {
        if entry.exit != (Exit::Emptying { deadline: false }) {
            return None;
        }
        let Host { name, labels, taints, pods, .. } = &**self.actual_host(&entry.hosts, None, Some(&entry.node));
        let stays = |pod: &&Arc<Pod>| {
            self.needs_room(pod) && !self.wants_plan(pod) && pod.spec.spread.iter().any(|spread| spread.required)
        };
        let pods: Vec<_> = pods.iter().filter(stays).cloned().collect();
        (!pods.is_empty()).then(|| {
            let (name, labels, taints) = (format!("{name} (draining)"), labels.clone(), taints.clone());
            Arc::new(Host { name, state: HostState::Closed, labels, taints, pods, ..Host::default() })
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
            entries.map(|(_, entry)| self.actual_host(&entry.hosts, None, Some(&entry.node)).clone()).collect(),
        )
    }

    /// Every node, with the pods that are bound to it.
    pub(crate) fn actual_hosts(&self) -> Vec<Arc<Host>> {
        self.nodes.values().map(|entry| self.actual_host(&entry.hosts, None, Some(&entry.node)).clone()).collect()
    }

    fn snapshot_of(&self, hosts: Vec<Arc<Host>>) -> Snapshot {
        Snapshot {
            settings: self.settings.clone(),
            daemon_sets: self.daemon_sets().cloned().collect(),
            namespaces: self.namespaces.clone(),
            storage: self.storage.clone(),
            hosts,
            ..Snapshot::default()
        }
    }

    /// As a snapshot has it.
    pub fn host(&self, machine: &MachineId) -> Option<Arc<Host>> {
        Some(match self.machine(machine) {
            (_, Some(node)) => self.planned_host(&self.nodes.get(&node.name)?.hosts, None, Some(node)),
            (claim, None) => self.planned_host(&self.claims.get(&claim?.name)?.hosts, claim.map(Arc::as_ref), None),
        })
    }

    /// Whether the machine is done booting and landing, so that kube-scheduler knows all about it.
    pub fn is_open(&self, machine: &MachineId) -> bool {
        let (claim, node) = self.machine(machine);
        node.is_some_and(|node| !is_landing(node) && claim.is_none_or(|claim| has_booted(claim, node)))
    }

    pub(super) fn forget_hosts(&mut self) {
        let caches = self.nodes.values_mut().map(|entry| &mut entry.hosts);
        caches
            .chain(self.claims.values_mut().map(|entry| &mut entry.hosts))
            .for_each(|cache| *cache = HostCache::default());
    }

    fn planned_host(&self, cache: &HostCache, claim: Option<&NodeClaim>, node: Option<&Node>) -> Arc<Host> {
        let build = || {
            let mut host = self.actual_host(cache, claim, node).clone();
            let machine = self.machine_named(&host.name);
            if host.state == HostState::Leaving {
                Arc::make_mut(&mut host).pods.retain(|pod| !self.needs_room(pod) || !pod.spec.affinity.is_empty());
            } else if let Some(machine) = machine.filter(|machine| self.is_held(machine)) {
                Arc::make_mut(&mut host).pods.extend(self.promised_to(&machine).cloned());
            }
            host
        };
        cache.planned.get_or_init(build).clone()
    }

    fn actual_host<'a>(&self, cache: &'a HostCache, claim: Option<&NodeClaim>, node: Option<&Node>) -> &'a Arc<Host> {
        cache.actual.get_or_init(|| {
            let claim = claim.or_else(|| self.claim_of(node?).map(Arc::as_ref));
            let mut host = claim.map(|claim| self.expected_host(claim)).unwrap_or_default();
            if let Some(node) = node {
                self.lay_node_over(&mut host, claim, node);
            }
            if let Some((volume_limits, price)) = self.listing_of(claim, &host) {
                host.price = price;
                host.volume_limits = volume_limits;
            }
            if let Some(Object::CsiNode { limits, .. }) = self.others.get(&ObjectKey::global(Kind::CsiNode, &host.name))
            {
                host.volume_limits.extend(limits.clone());
            }
            Arc::new(host)
        })
    }

    /// What a claim will become.
    fn expected_host(&self, claim: &NodeClaim) -> Host {
        let mut host = Host {
            name: claim.name.clone(),
            pool: claim.pool().map(str::to_owned),
            state: match claim.deleted {
                Some(_) => HostState::Leaving,
                None if claim.status.conditions.is_true(REGISTERED) => HostState::Closed,
                None => HostState::Booting,
            },
            taints: claim.template.taints.clone(),
            capacity: claim.status.capacity.clone(),
            allocatable: claim.status.allocatable.clone(),
            ..Host::default()
        };
        if claim.status.provider_id.is_none()
            && let Some(first) = self.candidates(claim, false).into_iter().next()
        {
            host.labels = first.labels;
            host.labels.extend(first.offerings[0].labels().map(|(key, value)| (key.to_owned(), value.to_owned())));
            host.capacity = first.capacity;
            let allocatable =
                |types: Arc<super::supply::Types>| Some(types.get(&first.instance_type)?.allocatable.clone());
            host.allocatable = self.types_of_claim(claim).and_then(allocatable).unwrap_or_default();
        }
        host.labels.extend(canonical(&claim.labels));
        host
    }

    fn lay_node_over(&self, host: &mut Host, claim: Option<&NodeClaim>, node: &Node) {
        let booting = claim.filter(|claim| !has_booted(claim, node));
        let cordoned = node.cordoned && !is_landing(node);
        // A node in a file may have no status.
        let failing = node.conditions.get(READY).is_some() && !is_ready(node);
        host.name.clone_from(&node.name);
        host.pool = host.pool.take().or_else(|| node.labels.get(keys::NODE_POOL).cloned());
        host.pods = self.pods_on(&node.name).filter(|pod| !pod.is_finished()).cloned().collect();
        host.state = if self.nodes.get(&node.name).is_some_and(|entry| entry.exit != Exit::Staying) {
            HostState::Leaving
        } else if cordoned || (failing && booting.is_none()) {
            HostState::Closed
        } else if booting.is_some() || is_landing(node) {
            HostState::Booting
        } else {
            HostState::Ready
        };
        if booting.is_none() {
            (host.labels, host.taints, host.capacity, host.allocatable) = Default::default();
        } else {
            host.labels.extend([keys::REGISTERED, keys::INITIALIZED].map(|key| (key.to_owned(), "true".to_owned())));
        }
        host.labels.extend(canonical(&node.labels));
        // Device plugins report late, so what a booting node has not reported stays as expected.
        let report =
            |total: &mut Resources, reported: &Resources| reported.iter().for_each(|(name, n)| total.set(name, n));
        report(&mut host.capacity, &node.capacity);
        report(&mut host.allocatable, &node.allocatable);
        let passing = |taint: &Taint| {
            (taint.key == keys::UNSCHEDULABLE_TAINT && !cordoned)
                || booting.is_some_and(|claim| lifts_itself(claim, taint))
        };
        let lasting: Vec<_> = node.taints.iter().filter(|t| !passing(t) && !host.taints.contains(t)).cloned().collect();
        host.taints.extend(lasting);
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
