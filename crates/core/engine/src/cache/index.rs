//! Compact records of the cluster, updated for each event and never rebuilt.
//!
//! A claim and its node are joined by their instance's id; together, or either alone, they are a machine. Pods are
//! filed under their node, or as unbound. A pod that needs room may hold a seat on a machine. Hosts and machine
//! types are worked out when a snapshot asks for them, and kept until what they rest on changes.

mod daemon_sets;
mod pods;
mod queries;
mod seats;
mod state_nodes;
mod supply;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::cloud::{Instance, instance_id};
use joiner_model::{
    Catalog, Kind, Labels, Node, NodeClaim, NodeClass, NodePool, Object, ObjectKey, Pod, Settings, Storage, Timestamp,
    UnavailableOffering, VolumeAttachment, keys,
};
use rustc_hash::FxHashMap;

pub use daemon_sets::daemon_runs_on;
pub(crate) use daemon_sets::{awaits_daemon, needs_cordon};
pub(crate) use seats::PodClass;
use state_nodes::StateNodeCache;
pub(crate) use state_nodes::{is_foreign, is_tainted};
pub use state_nodes::{is_initialized, is_landing, is_ready};
pub use supply::preflight_subject;
pub(crate) use supply::{Types, in_shifted_zone, pool_usage, zone_offering};

/// `namespace/name`.
type PodId = Arc<str>;
type Pods = BTreeMap<PodId, Arc<Pod>>;

/// A machine goes by its claim if it has one, since that comes first and leaves last.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum StateNodeId {
    Claim(String),
    Node(String),
}

/// What has changed, gone or come due since the engine last looked.
#[derive(Debug, Default)]
pub(crate) struct Changes {
    /// Also when a pod or volume on the node changed, or its claim.
    pub nodes: BTreeSet<String>,
    /// Also when its node is listed.
    pub claims: BTreeSet<String>,
    pub pools: BTreeSet<String>,
    pub classes: BTreeSet<String>,
    /// Of every other kind but pods.
    pub others: BTreeSet<ObjectKey>,
    /// Pools that gained or lost a machine, or capacity.
    pub usage: BTreeSet<String>,
    /// Pods that were bound to a node, or that finished, began to terminate or vanished there. No DaemonSet's.
    pub pod_events: Vec<Arc<Pod>>,
    pub pods_bound: Vec<Arc<Pod>>,
    pub pods_started: Vec<Arc<Pod>>,
    /// An unbound pod began to wait for a plan.
    pub waiting: bool,
    /// A pod on a node that is being emptied began to wait for a plan.
    pub displaced: bool,
    /// Something happened that may help a pod that could not be placed.
    pub supply: bool,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        [&self.nodes, &self.claims, &self.pools, &self.classes, &self.usage].iter().all(|names| names.is_empty())
            && [&self.pod_events, &self.pods_bound, &self.pods_started].iter().all(|pods| pods.is_empty())
            && self.others.is_empty()
            && !(self.waiting || self.displaced || self.supply)
    }
}

#[derive(Debug)]
struct NodeEntry {
    node: Arc<Node>,
    state_nodes: StateNodeCache,
    /// Its pods have been filed as this says.
    exit: pods::Exit,
    /// Someone is draining it.
    draining: bool,
    /// Its capacity has been offered to the catalogue.
    observed: bool,
}

#[derive(Debug)]
struct ClaimEntry {
    claim: Arc<NodeClaim>,
    state_nodes: StateNodeCache,
}

#[derive(Debug, Default)]
pub struct Index {
    settings: Arc<Settings>,
    flags: Arc<Settings>,
    binding_denied: bool,
    /// A node class launches nothing until its status says that it can.
    needs_class_status: bool,
    revision: u64,
    changes: Changes,

    pods: FxHashMap<PodId, Arc<Pod>>,
    pods_by_node: FxHashMap<String, Pods>,
    unbound: Pods,
    /// Those that need a plan.
    waiting: Pods,
    seats: seats::Seats,
    /// How many pods keep others out of more than their own node.
    wide_repellers: usize,

    nodes: BTreeMap<String, NodeEntry>,
    claims: BTreeMap<String, ClaimEntry>,
    node_by_instance: FxHashMap<String, String>,
    claim_by_instance: FxHashMap<String, String>,
    instances: FxHashMap<String, Instance>,

    pools: BTreeMap<String, Arc<NodePool>>,
    classes: BTreeMap<String, Arc<NodeClass>>,
    supply: supply::Supply,
    unavailable_offerings: BTreeMap<UnavailableOffering, Timestamp>,

    namespaces: Arc<BTreeMap<String, Labels>>,
    storage: Arc<Storage>,
    attachments_by_node: FxHashMap<String, BTreeMap<String, VolumeAttachment>>,
    /// Every kind that has no field above.
    others: BTreeMap<ObjectKey, Object>,
}

/// What joins a claim to its node.
fn instance_key(provider_id: Option<&String>) -> Option<&str> {
    provider_id.map(|id| instance_id(id).unwrap_or(id))
}

impl Index {
    pub fn new(catalog: Arc<Catalog>, settings: Arc<Settings>) -> Self {
        Self { flags: settings.clone(), settings, supply: supply::Supply::new(catalog), ..Self::default() }
    }

    /// An index of a cluster as it stands, in which booting nodes keep the pods that they were bought for.
    pub fn of(catalog: Arc<Catalog>, settings: Arc<Settings>, objects: impl IntoIterator<Item = Object>) -> Self {
        let mut index = Self::new(catalog, settings);
        objects.into_iter().for_each(|object| index.apply(object));
        let booting = index.claims().filter(|claim| !index.is_open(&StateNodeId::Claim(claim.name.clone())));
        for claim in booting.cloned().collect::<Vec<_>>() {
            index.restore_seats(&claim);
        }
        index.fill_vacancies();
        index
    }

    pub fn apply(&mut self, object: Object) {
        match object {
            Object::Pod(pod) => self.apply_pod(pod),
            Object::Node(node) => self.set_node(&node.name.clone(), Some(node)),
            Object::NodeClaim(claim) => self.set_claim(&claim.name.clone(), Some(claim)),
            Object::NodePool(pool) => self.set_pool(&pool.name.clone(), Some(pool)),
            Object::NodeClass(class) => self.set_class(&class.name.clone(), Some(class)),
            other => self.set_other(other.key(), Some(other)),
        }
    }

    pub fn remove(&mut self, key: &ObjectKey) {
        match key.kind {
            Kind::Pod => self.remove_pod(&format!("{}/{}", key.namespace, key.name)),
            Kind::Node => self.set_node(&key.name, None),
            Kind::NodeClaim => self.set_claim(&key.name, None),
            Kind::NodePool => self.set_pool(&key.name, None),
            Kind::NodeClass => self.set_class(&key.name, None),
            _ => self.set_other(key.clone(), None),
        }
    }

    fn set_node(&mut self, name: &str, node: Option<Arc<Node>>) {
        if self.node(name) == node.as_ref() {
            return;
        }
        // A kubelet's heartbeat changes nothing but the version.
        if let (Some(entry), Some(node)) = (self.nodes.get_mut(name), &node)
            && *entry.node == (Node { resource_version: entry.node.resource_version.clone(), ..Node::clone(node) })
        {
            entry.node = node.clone();
            return;
        }
        self.machine_changed(&StateNodeId::Node(name.to_owned()));
        let old = self.nodes.remove(name);
        let old_node = old.as_ref().map(|entry| &entry.node);
        if old_node.map(|node| &node.capacity) != node.as_ref().map(|node| &node.capacity) {
            let pools = old_node.into_iter().chain(&node).filter_map(|node| node.labels.get(keys::NODE_POOL));
            self.changes.usage.extend(pools.cloned());
        }
        let ids = [old_node, node.as_ref()].map(|node| instance_key(node?.provider_id.as_ref()));
        relink(&mut self.node_by_instance, name, ids);
        if let Some(node) = node {
            let kept = old.filter(|entry| entry.node.uid == node.uid);
            let (exit, draining, observed) =
                kept.map_or_else(Default::default, |entry| (entry.exit, entry.draining, entry.observed));
            self.nodes.insert(
                name.to_owned(),
                NodeEntry { node, state_nodes: StateNodeCache::default(), exit, draining, observed },
            );
            self.machine_changed(&StateNodeId::Node(name.to_owned()));
            self.update_exit(name);
            self.observe(name);
        } else {
            self.release_seats(&StateNodeId::Node(name.to_owned()));
            self.refile_pods_on(name);
            self.changes.supply = true;
        }
    }

    fn set_claim(&mut self, name: &str, claim: Option<Arc<NodeClaim>>) {
        if self.claim(name) == claim.as_ref() {
            return;
        }
        let id = StateNodeId::Claim(name.to_owned());
        self.machine_changed(&id);
        let old = self.claims.remove(name).map(|entry| entry.claim);
        if old.as_ref().map(|claim| &claim.status.capacity) != claim.as_ref().map(|claim| &claim.status.capacity) {
            self.changes.usage.extend(old.iter().chain(&claim).filter_map(|claim| claim.pool()).map(str::to_owned));
        }
        let ids = [&old, &claim].map(|claim| instance_key(claim.as_ref()?.status.provider_id.as_ref()));
        relink(&mut self.claim_by_instance, name, ids);
        match &claim {
            Some(claim) => {
                self.claims.insert(
                    name.to_owned(),
                    ClaimEntry { claim: claim.clone(), state_nodes: StateNodeCache::default() },
                );
                self.machine_changed(&id);
            }
            None => {
                ids[0].and_then(|id| self.instances.remove(id));
                self.changes.supply = true;
            }
        }
        if claim.as_ref().is_none_or(|claim| claim.deleted.is_some()) {
            self.release_seats(&id);
        }
        if let Some(node) = claim.or(old).and_then(|claim| self.node_of(&claim).cloned()) {
            self.update_exit(&node.name);
        }
    }

    fn set_other(&mut self, key: ObjectKey, object: Option<Object>) {
        if self.others.get(&key) == object.as_ref() {
            return;
        }
        let old = match &object {
            Some(object) => self.others.insert(key.clone(), object.clone()),
            None => self.others.remove(&key),
        };
        self.revision += 1;
        if let Some(old) = &old {
            self.unfile(old, object.as_ref());
        }
        if let Some(object) = object {
            self.file(object, old.is_none());
        }
        let helps = [Kind::DaemonSet, Kind::Namespace, Kind::VolumeClaim, Kind::Volume, Kind::StorageClass];
        self.changes.supply |= helps.contains(&key.kind);
        self.changes.others.insert(key);
    }

    fn file(&mut self, object: Object, new: bool) {
        match object {
            Object::Namespace { name, labels } => drop(Arc::make_mut(&mut self.namespaces).insert(name, labels)),
            Object::VolumeClaim { namespace, name, claim } => {
                Arc::make_mut(&mut self.storage).claims.insert(format!("{namespace}/{name}"), claim);
            }
            Object::Volume { name, volume } => drop(Arc::make_mut(&mut self.storage).volumes.insert(name, volume)),
            Object::StorageClass { name, class } => drop(Arc::make_mut(&mut self.storage).classes.insert(name, class)),
            Object::CsiNode { name, .. } => self.machine_changed(&StateNodeId::Node(name)),
            Object::VolumeAttachment(attachment) => {
                let on_node = self.attachments_by_node.entry(attachment.node_name.clone()).or_default();
                on_node.insert(attachment.name.clone(), attachment);
            }
            Object::NodeOverlay(_) if new => self.reshape(),
            Object::Settings(settings) => self.set_settings(settings),
            _ => {}
        }
    }

    fn unfile(&mut self, object: &Object, successor: Option<&Object>) {
        match (object, successor) {
            (Object::Namespace { name, .. }, None) => drop(Arc::make_mut(&mut self.namespaces).remove(name)),
            (Object::VolumeClaim { namespace, name, .. }, None) => {
                Arc::make_mut(&mut self.storage).claims.remove(&format!("{namespace}/{name}"));
            }
            (Object::Volume { name, .. }, None) => drop(Arc::make_mut(&mut self.storage).volumes.remove(name)),
            (Object::StorageClass { name, .. }, None) => drop(Arc::make_mut(&mut self.storage).classes.remove(name)),
            (Object::CsiNode { name, .. }, None) => self.machine_changed(&StateNodeId::Node(name.clone())),
            (Object::VolumeAttachment(attachment), _) => {
                let on_node = self.attachments_by_node.entry(attachment.node_name.clone()).or_default();
                on_node.remove(&attachment.name);
                if on_node.is_empty() {
                    self.attachments_by_node.remove(&attachment.node_name);
                }
                self.requeue(&ObjectKey::node(&attachment.node_name));
            }
            (Object::NodeOverlay(_), _) => self.reshape(),
            (Object::Settings(_), None) => self.set_settings(self.flags.clone()),
            _ => {}
        }
    }

    fn set_settings(&mut self, mut settings: Arc<Settings>) {
        if self.binding_denied {
            Arc::make_mut(&mut settings).bind_pods = false;
        }
        self.settings = settings;
        self.reshape();
    }

    pub(crate) fn deny_binding(&mut self) {
        self.binding_denied = true;
        self.set_settings(self.settings.clone());
    }

    pub(crate) fn require_class_status(&mut self) {
        self.needs_class_status = true;
    }

    fn machine_changed(&mut self, id: &StateNodeId) {
        self.revision += 1;
        let (claim, node) = self.touch_machine(id);
        if let Some(entry) = claim.and_then(|name| self.claims.get_mut(&name)) {
            entry.state_nodes = StateNodeCache::default();
        }
        if let Some(entry) = node.and_then(|name| self.nodes.get_mut(&name)) {
            entry.state_nodes = StateNodeCache::default();
        }
    }

    /// Returns the names of its claim and its node.
    fn touch_machine(&mut self, id: &StateNodeId) -> (Option<String>, Option<String>) {
        let (claim, node) = self.claim_and_node(id);
        let (claim, node) = match id {
            StateNodeId::Claim(name) => (Some(name.clone()), node.map(|node| node.name.clone())),
            StateNodeId::Node(name) => (claim.map(|claim| claim.name.clone()), Some(name.clone())),
        };
        self.changes.claims.extend(claim.clone());
        self.changes.nodes.extend(node.clone());
        (claim, node)
    }

    /// Lists an object among the changes, so that it is looked at again.
    pub(crate) fn requeue(&mut self, key: &ObjectKey) {
        match key.kind {
            Kind::Pod => {}
            Kind::Node => drop(self.touch_machine(&StateNodeId::Node(key.name.clone()))),
            Kind::NodeClaim => drop(self.touch_machine(&StateNodeId::Claim(key.name.clone()))),
            Kind::NodePool => drop(self.changes.pools.insert(key.name.clone())),
            Kind::NodeClass => drop(self.changes.classes.insert(key.name.clone())),
            _ => drop(self.changes.others.insert(key.clone())),
        }
    }

    /// Replaces the changes with everything there is.
    pub(crate) fn requeue_all(&mut self) {
        let [waiting, displaced] =
            [false, true].map(|bound| self.waiting().any(|pod| pod.node_name.is_some() == bound));
        self.changes = Changes {
            nodes: self.nodes.keys().cloned().collect(),
            claims: self.claims.keys().cloned().collect(),
            pools: self.pools.keys().cloned().collect(),
            classes: self.classes.keys().cloned().collect(),
            others: self.others.keys().cloned().collect(),
            waiting,
            displaced,
            supply: true,
            ..Changes::default()
        };
    }

    pub(crate) fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    /// Keeps what the cloud says about a claim's instance.
    pub(crate) fn set_instance(&mut self, instance: Instance) {
        let Some(claim) = self.claim_by_instance.get(&instance.id) else { return };
        if self.instances.get(&instance.id) != Some(&instance) {
            self.revision += 1;
            self.changes.claims.insert(claim.clone());
            self.instances.insert(instance.id.clone(), instance);
        }
    }
}

fn relink(names: &mut FxHashMap<String, String>, name: &str, [old, new]: [Option<&str>; 2]) {
    if let Some(old) = old.filter(|old| names.get(*old).is_some_and(|linked| linked == name)) {
        names.remove(old);
    }
    if let Some(new) = new {
        names.insert(new.to_owned(), name.to_owned());
    }
}
