//! What the API server stores, with the indexes that Kubernetes' own controllers keep.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{
    DaemonSet, Devices, Kind, Labels, Node, NodeClaim, NodeClass, NodePool, Object, ObjectKey,
    Owner, Pod, Resources, Storage, Timestamp, Workload,
};

use crate::scheduler::{FreeRoom, is_wide};

/// One write to an object, as a watch reports it.
#[derive(Debug, Clone)]
pub struct WatchEvent {
    pub key: ObjectKey,
    pub old: Option<Object>,
    pub new: Option<Object>,
}

/// A node with the unfinished pods that are bound to it, like kube-scheduler's `NodeInfo`.
#[derive(Debug, Clone, Default)]
pub struct NodeInfo {
    pub node: Arc<Node>,
    pub pods: BTreeMap<ObjectKey, Arc<Pod>>,
    /// The sum of the pods' requests.
    pub requested: Resources,
    /// How many volumes each CSI driver can attach, from the node's CSINode.
    pub volume_limits: BTreeMap<String, u32>,
}

/// The simulated API server's objects. Every write is also queued as a watch event.
#[derive(Default)]
pub struct SimCluster {
    objects: BTreeMap<ObjectKey, Object>,
    pub(crate) node_infos: BTreeMap<String, NodeInfo>,
    pub(crate) free_room: FreeRoom,
    /// The name of the NodeClaim with each provider ID.
    claims_by_provider: BTreeMap<String, String>,
    /// The bound pods that have any kind of pod affinity or anti-affinity, other than a required
    /// anti-affinity on the hostname.
    pub(crate) with_affinity: BTreeMap<ObjectKey, Arc<Pod>>,
    /// For each namespace and owner, how many of its pods each node has.
    pub(crate) replicas: BTreeMap<(String, Arc<Owner>), BTreeMap<String, u32>>,
    pub(crate) storage: Storage,
    pub(crate) devices: Devices,
    /// The lowest priority of any pod that has ever been bound. Only a pod above it can preempt.
    pub(crate) lowest_priority: Option<i32>,
    version: u64,
    changes: Vec<WatchEvent>,
}

/// Defines a listing and a look-up by name, for a kind that has no namespace.
macro_rules! accessors {
    ($all:ident, $one:ident, $kind:ident) => {
        pub fn $all(&self) -> impl Iterator<Item = &Arc<$kind>> {
            self.list(Kind::$kind).filter_map(|object| {
                if let Object::$kind(it) = object {
                    Some(it)
                } else {
                    None
                }
            })
        }

        pub fn $one(&self, name: &str) -> Option<&Arc<$kind>> {
            if let Object::$kind(it) = self.get(&ObjectKey::global(Kind::$kind, name))? {
                Some(it)
            } else {
                None
            }
        }
    };
}

impl SimCluster {
    accessors!(nodes, node, Node);
    accessors!(claims, claim, NodeClaim);
    accessors!(pools, pool, NodePool);
    accessors!(classes, class, NodeClass);

    pub fn get(&self, key: &ObjectKey) -> Option<&Object> {
        self.objects.get(key)
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.objects.values()
    }

    pub fn object_count(&self) -> usize {
        self.objects.len()
    }

    pub fn list(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        let from_first = self.objects.range(ObjectKey::global(kind, "")..);
        from_first
            .take_while(move |(key, _)| key.kind == kind)
            .map(|(_, object)| object)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.list(Kind::Pod).filter_map(as_pod)
    }

    pub fn pod(&self, key: &ObjectKey) -> Option<&Arc<Pod>> {
        self.get(key).and_then(as_pod)
    }

    /// Lists the unfinished pods that are bound to a node.
    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Arc<Pod>> + use<'_> {
        self.node_infos
            .get(node)
            .into_iter()
            .flat_map(|info| info.pods.values())
    }

    pub fn node_infos(&self) -> impl Iterator<Item = &NodeInfo> {
        self.node_infos.values()
    }

    pub fn daemon_sets(&self) -> impl Iterator<Item = &DaemonSet> {
        self.list(Kind::DaemonSet).filter_map(|object| {
            if let Object::DaemonSet(it) = object {
                Some(it)
            } else {
                None
            }
        })
    }

    pub fn workload(&self, namespace: &str, owner: &Owner) -> Option<&Arc<Workload>> {
        let key = ObjectKey::new(Kind::of_workload(&owner.kind)?, namespace, &owner.name);
        if let Object::Workload(workload) = self.get(&key)? {
            Some(workload)
        } else {
            None
        }
    }

    pub fn claim_of(&self, node: &Node) -> Option<&Arc<NodeClaim>> {
        self.claim(self.claims_by_provider.get(node.provider_id.as_ref()?)?)
    }

    pub(crate) fn namespace_labels(&self, name: &str) -> Labels {
        let mut all = match self.get(&ObjectKey::global(Kind::Namespace, name)) {
            Some(Object::Namespace { labels, .. }) => labels.clone(),
            _ => Labels::new(),
        };
        all.insert("kubernetes.io/metadata.name".into(), name.into());
        all
    }

    pub(crate) fn take_changes(&mut self) -> Vec<WatchEvent> {
        std::mem::take(&mut self.changes)
    }

    /// Returns a number that has not been given out before, for a resource version or a UID.
    pub(crate) fn next_version(&mut self) -> u64 {
        self.version += 1;
        self.version
    }

    /// Stores an object under a new resource version, and returns it. Writing what is stored
    /// already changes nothing.
    pub(crate) fn put(&mut self, mut object: Object) -> Object {
        let key = object.key();
        if self.get(&key) == Some(&object) {
            return object;
        }
        let version = self.next_version().to_string();
        match &mut object {
            Object::Node(node) => Arc::make_mut(node).resource_version = version,
            Object::NodeClaim(claim) => Arc::make_mut(claim).resource_version = version,
            Object::NodeClass(class) => Arc::make_mut(class).resource_version = version,
            _ => {}
        }
        let old = self.objects.insert(key.clone(), object.clone());
        self.record(WatchEvent {
            key,
            old,
            new: Some(object.clone()),
        });
        object
    }

    pub(crate) fn remove(&mut self, key: &ObjectKey) {
        if let Some(old) = self.objects.remove(key) {
            self.record(WatchEvent {
                key: key.clone(),
                old: Some(old),
                new: None,
            });
        }
    }

    /// Stores the object, or removes it if it is being deleted and its last finalizer is gone.
    pub(crate) fn put_or_finish(&mut self, object: Object) -> Option<Object> {
        let finished = match &object {
            Object::Node(node) => node.deleted.is_some() && !node.finalizer,
            Object::NodeClaim(it) => {
                it.deleted.is_some() && !it.finalizer && it.other_finalizers.is_empty()
            }
            Object::NodeClass(it) => {
                it.deleted.is_some() && !it.finalizer && it.other_finalizers.is_empty()
            }
            _ => false,
        };
        if finished {
            self.remove(&object.key());
            return None;
        }
        Some(self.put(object))
    }

    /// Deletes anything but a pod. Returns the object if a finalizer holds it.
    pub(crate) fn delete(&mut self, now: Timestamp, key: &ObjectKey) -> Option<Object> {
        let mut object = self.get(key)?.clone();
        match &mut object {
            Object::Node(node) => Arc::make_mut(node).deleted.get_or_insert(now),
            Object::NodeClaim(claim) => Arc::make_mut(claim).deleted.get_or_insert(now),
            Object::NodeClass(class) => Arc::make_mut(class).deleted.get_or_insert(now),
            _ => {
                self.remove(key);
                return None;
            }
        };
        self.put_or_finish(object)
    }

    pub(crate) fn edit_pod(&mut self, key: &ObjectKey, edit: impl FnOnce(&mut Pod)) {
        if let Some(mut pod) = self.pod(key).cloned() {
            edit(Arc::make_mut(&mut pod));
            self.put(Object::Pod(pod));
        }
    }

    pub(crate) fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut Node)) {
        if let Some(mut node) = self.node(name).cloned() {
            edit(Arc::make_mut(&mut node));
            self.put_or_finish(Object::Node(node));
        }
    }

    /// Updates the indexes for a write, and queues it for the watchers.
    fn record(&mut self, change: WatchEvent) {
        let ObjectKey { kind, name, .. } = &change.key;
        match (&change.new, kind) {
            (_, Kind::Pod) => {
                if let Some(Object::Pod(pod)) = &change.old {
                    self.unindex_pod(&change.key, pod);
                }
                if let Some(Object::Pod(pod)) = &change.new {
                    self.index_pod(&change.key, pod);
                }
            }
            (Some(Object::Node(node)), _) => {
                let info = self.node_infos.entry(name.clone()).or_default();
                self.free_room.edit(info, |info| info.node = node.clone());
            }
            (_, Kind::NodeClaim) => self.index_claim(&change),
            (None, Kind::Node) => self.remove_node_info(name),
            (Some(Object::CsiNode { limits, .. }), _) => {
                if let Some(info) = self.node_infos.get_mut(name) {
                    info.volume_limits.clone_from(limits);
                }
            }
            (Some(object), kind) if Storage::holds(*kind) => self.storage.insert(object),
            (None, kind) if Storage::holds(*kind) => self.storage.remove(&change.key),
            (Some(object), kind) if Devices::holds(*kind) => self.devices.insert(object),
            (None, kind) if Devices::holds(*kind) => self.devices.remove(&change.key),
            _ => {}
        }
        self.changes.push(change);
    }

    /// Forgets a Node that is gone. Its pods are garbage-collected at once.
    fn remove_node_info(&mut self, name: &str) {
        let pods: Vec<_> = self.pods_on(name).map(|pod| ObjectKey::pod(pod)).collect();
        pods.iter().for_each(|key| self.remove(key));
        self.remove(&ObjectKey::global(Kind::CsiNode, name));
        if let Some(info) = self.node_infos.remove(name) {
            self.free_room.remove(&info);
        }
    }

    fn index_claim(&mut self, change: &WatchEvent) {
        let [old, new] = [&change.old, &change.new].map(|object| match object {
            Some(Object::NodeClaim(claim)) => claim.status.provider_id.as_ref(),
            _ => None,
        });
        let name = &change.key.name;
        if let Some(id) = old.filter(|id| self.claims_by_provider.get(*id) == Some(name)) {
            self.claims_by_provider.remove(id);
        }
        (self.claims_by_provider).extend(new.map(|id| (id.clone(), name.clone())));
    }

    fn index_pod(&mut self, key: &ObjectKey, pod: &Arc<Pod>) {
        if pod.is_finished() {
            return;
        }
        let Some(name) = &pod.node_name else { return };
        let Some(info) = self.node_infos.get_mut(name) else {
            return;
        };
        let spec = &pod.spec;
        self.free_room
            .edit(info, |info| info.requested += &spec.requests);
        self.lowest_priority = Some(spec.priority.min(self.lowest_priority.unwrap_or(i32::MAX)));
        info.pods.insert(key.clone(), pod.clone());
        let preferred = spec.preferred_affinity.len() + spec.preferred_anti_affinity.len();
        if spec.affinity.len() + preferred > 0 || spec.anti_affinity.iter().any(is_wide) {
            self.with_affinity.insert(key.clone(), pod.clone());
        }
        if let Some(owner) = replica_key(pod) {
            *self
                .replicas
                .entry(owner)
                .or_default()
                .entry(name.clone())
                .or_default() += 1;
        }
    }

    fn unindex_pod(&mut self, key: &ObjectKey, pod: &Pod) {
        let Some(name) = &pod.node_name else { return };
        let Some(info) = self
            .node_infos
            .get_mut(name)
            .filter(|info| info.pods.contains_key(key))
        else {
            return;
        };
        self.free_room
            .edit(info, |info| info.requested -= &pod.spec.requests);
        info.pods.remove(key);
        self.with_affinity.remove(key);
        if let Some(owner) = replica_key(pod)
            && let Some(counts) = self.replicas.get_mut(&owner)
        {
            counts.entry(name.clone()).and_modify(|count| *count -= 1);
            counts.retain(|_, count| *count > 0);
        }
    }
}

/// Returns the namespace and owner by which a pod's replicas are counted. Pods that are tied to
/// their node, or have no owner, have none.
pub(crate) fn replica_key(pod: &Pod) -> Option<(String, Arc<Owner>)> {
    if !pod.is_movable() {
        return None;
    }
    Some((pod.namespace.clone(), pod.owner.clone()?))
}

pub(crate) fn as_pod(object: &Object) -> Option<&Arc<Pod>> {
    if let Object::Pod(pod) = object {
        Some(pod)
    } else {
        None
    }
}

/// Returns whether the pod needs a node and has none.
pub(crate) fn is_waiting(pod: &Pod) -> bool {
    pod.node_name.is_none() && pod.is_movable()
}

pub(crate) fn is_ready(node: &Node) -> bool {
    node.conditions.is_true("Ready")
}
