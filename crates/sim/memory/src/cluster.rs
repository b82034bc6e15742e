//! What the API server stores, with the indexes that Kubernetes' own controllers keep.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{
    DaemonSet, Kind, Labels, Node, NodeClaim, NodeClass, NodePool, Object, ObjectKey, Owner, Pod, Resources, Storage,
    Timestamp, Workload,
};

/// One write, as a watch reports it.
#[derive(Debug, Clone)]
pub struct Change {
    pub key: ObjectKey,
    pub old: Option<Object>,
    pub new: Option<Object>,
}

/// A node with the pods that hold room on it.
#[derive(Debug, Clone, Default)]
pub struct Seat {
    pub node: Arc<Node>,
    pub pods: BTreeMap<ObjectKey, Arc<Pod>>,
    pub requested: Resources,
    pub volume_limits: BTreeMap<String, u32>,
}

#[derive(Default)]
pub struct Cluster {
    objects: BTreeMap<ObjectKey, Object>,
    pub(crate) seats: BTreeMap<String, Seat>,
    /// Bound pods that have any kind of pod affinity.
    pub(crate) with_affinity: BTreeMap<ObjectKey, Arc<Pod>>,
    /// How many pods each node has, by namespace and owner.
    pub(crate) replicas: BTreeMap<(String, Arc<Owner>), BTreeMap<String, u32>>,
    pub(crate) storage: Storage,
    /// Of all the pods that have ever been bound.
    pub(crate) lowest_priority: Option<i32>,
    version: u64,
    changes: Vec<Change>,
}

/// A listing and a look-up by name, for a kind without a namespace.
macro_rules! accessors {
    ($all:ident, $one:ident, $kind:ident) => {
        pub fn $all(&self) -> impl Iterator<Item = &Arc<$kind>> {
            self.list(Kind::$kind).filter_map(|object| if let Object::$kind(it) = object { Some(it) } else { None })
        }

        pub fn $one(&self, name: &str) -> Option<&Arc<$kind>> {
            if let Object::$kind(it) = self.get(&ObjectKey::global(Kind::$kind, name))? { Some(it) } else { None }
        }
    };
}

impl Cluster {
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
        from_first.take_while(move |(key, _)| key.kind == kind).map(|(_, object)| object)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.list(Kind::Pod).filter_map(as_pod)
    }

    pub fn pod(&self, key: &ObjectKey) -> Option<&Arc<Pod>> {
        self.get(key).and_then(as_pod)
    }

    /// Those that hold room there.
    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Arc<Pod>> + use<'_> {
        self.seats.get(node).into_iter().flat_map(|seat| seat.pods.values())
    }

    pub fn seats(&self) -> impl Iterator<Item = &Seat> {
        self.seats.values()
    }

    pub fn daemon_sets(&self) -> impl Iterator<Item = &DaemonSet> {
        self.list(Kind::DaemonSet).filter_map(|object| if let Object::DaemonSet(it) = object { Some(it) } else { None })
    }

    pub fn workload(&self, namespace: &str, owner: &Owner) -> Option<&Arc<Workload>> {
        let key = ObjectKey::new(Kind::of_workload(&owner.kind)?, namespace, &owner.name);
        if let Object::Workload(workload) = self.get(&key)? { Some(workload) } else { None }
    }

    pub fn claim_of(&self, node: &Node) -> Option<&Arc<NodeClaim>> {
        self.claims().find(|claim| node.provider_id.is_some() && claim.status.provider_id == node.provider_id)
    }

    pub(crate) fn namespace_labels(&self, name: &str) -> Labels {
        let mut all = match self.get(&ObjectKey::global(Kind::Namespace, name)) {
            Some(Object::Namespace { labels, .. }) => labels.clone(),
            _ => Labels::new(),
        };
        all.insert("kubernetes.io/metadata.name".into(), name.into());
        all
    }

    pub(crate) fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// A number that nothing else has been given.
    pub(crate) fn next_version(&mut self) -> u64 {
        self.version += 1;
        self.version
    }

    /// Stores an object under a new resource version, and returns it. Writing what is stored already changes nothing.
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
        self.record(Change { key, old, new: Some(object.clone()) });
        object
    }

    pub(crate) fn remove(&mut self, key: &ObjectKey) {
        if let Some(old) = self.objects.remove(key) {
            self.record(Change { key: key.clone(), old: Some(old), new: None });
        }
    }

    /// Stores the object, unless it was only waiting for its finalizers and has none left.
    pub(crate) fn put_or_finish(&mut self, object: Object) -> Option<Object> {
        let finished = match &object {
            Object::Node(node) => node.deleted.is_some() && !node.finalizer,
            Object::NodeClaim(it) => it.deleted.is_some() && !it.finalizer && it.other_finalizers.is_empty(),
            Object::NodeClass(it) => it.deleted.is_some() && !it.finalizer && it.other_finalizers.is_empty(),
            _ => false,
        };
        if finished {
            self.remove(&object.key());
        }
        (!finished).then(|| self.put(object))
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

    fn record(&mut self, change: Change) {
        let ObjectKey { kind, namespace, name } = &change.key;
        let storage = &mut self.storage;
        match (&change.new, kind) {
            (_, Kind::Pod) => {
                change.old.iter().filter_map(as_pod).for_each(|pod| self.unseat(&change.key, pod));
                change.new.iter().filter_map(as_pod).for_each(|pod| self.seat(&change.key, pod));
            }
            (Some(Object::Node(node)), _) => self.seats.entry(name.clone()).or_default().node = node.clone(),
            (None, Kind::Node) => self.remove_seat(name),
            (Some(Object::CsiNode { limits, .. }), _) => {
                self.seats.get_mut(name).into_iter().for_each(|seat| seat.volume_limits.clone_from(limits));
            }
            (Some(Object::VolumeClaim { claim, .. }), _) => {
                storage.claims.insert(format!("{namespace}/{name}"), claim.clone());
            }
            (None, Kind::VolumeClaim) => drop(storage.claims.remove(&format!("{namespace}/{name}"))),
            (Some(Object::Volume { volume, .. }), _) => drop(storage.volumes.insert(name.clone(), volume.clone())),
            (None, Kind::Volume) => drop(storage.volumes.remove(name)),
            (Some(Object::StorageClass { class, .. }), _) => drop(storage.classes.insert(name.clone(), class.clone())),
            (None, Kind::StorageClass) => drop(storage.classes.remove(name)),
            _ => {}
        }
        self.changes.push(change);
    }

    /// The pods of a Node that is gone are collected at once.
    fn remove_seat(&mut self, name: &str) {
        let pods: Vec<_> = self.pods_on(name).map(|pod| ObjectKey::pod(pod)).collect();
        pods.iter().for_each(|key| self.remove(key));
        self.remove(&ObjectKey::global(Kind::CsiNode, name));
        self.seats.remove(name);
    }

    fn seat(&mut self, key: &ObjectKey, pod: &Arc<Pod>) {
        let Some(name) = pod.node_name.as_ref().filter(|_| !pod.is_finished()) else { return };
        let Some(seat) = self.seats.get_mut(name) else { return };
        let spec = &pod.spec;
        seat.requested += &spec.requests;
        self.lowest_priority = Some(spec.priority.min(self.lowest_priority.unwrap_or(i32::MAX)));
        seat.pods.insert(key.clone(), pod.clone());
        let preferred = spec.preferred_affinity.len() + spec.preferred_anti_affinity.len();
        if spec.affinity.len() + spec.anti_affinity.len() + preferred > 0 {
            self.with_affinity.insert(key.clone(), pod.clone());
        }
        if let Some(owner) = replica_key(pod) {
            *self.replicas.entry(owner).or_default().entry(name.clone()).or_default() += 1;
        }
    }

    fn unseat(&mut self, key: &ObjectKey, pod: &Pod) {
        let Some(name) = &pod.node_name else { return };
        let Some(seat) = self.seats.get_mut(name).filter(|seat| seat.pods.contains_key(key)) else { return };
        seat.requested -= &pod.spec.requests;
        seat.pods.remove(key);
        self.with_affinity.remove(key);
        if let Some(owner) = replica_key(pod)
            && let Some(counts) = self.replicas.get_mut(&owner)
        {
            counts.entry(name.clone()).and_modify(|count| *count -= 1);
            counts.retain(|_, count| *count > 0);
        }
    }
}

pub(crate) fn replica_key(pod: &Pod) -> Option<(String, Arc<Owner>)> {
    Some((pod.namespace.clone(), pod.owner.clone().filter(|_| pod.is_movable())?))
}

pub(crate) fn as_pod(object: &Object) -> Option<&Arc<Pod>> {
    if let Object::Pod(pod) = object { Some(pod) } else { None }
}

/// It needs a node, and has none.
pub(crate) fn is_waiting(pod: &Pod) -> bool {
    pod.node_name.is_none() && pod.is_movable()
}

pub(crate) fn is_ready(node: &Node) -> bool {
    node.conditions.is_true("Ready")
}
