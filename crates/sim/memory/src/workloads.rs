//! The controllers of Deployments, ReplicaSets, StatefulSets and Jobs.

mod budgets;
mod daemons;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use budgets::Budgets;
pub use daemons::Daemons;
use joiner_model::{Object, ObjectKey, Owner, Phase, Pod, PodSpec, SignedDuration, Workload};

use crate::cluster::{Change, Cluster, as_pod};

/// A namespace and a controller in it that nothing else controls.
pub type SetKey = (String, Arc<Owner>);

/// What a controller asks of the API server.
pub enum Order {
    /// Without its volume claims, and with no name if it is to get one made up from its owner's.
    Create(Pod),
    Delete(ObjectKey),
    Put(Object),
}

/// One workload. Its object may be missing, as in a dump of pods alone.
#[derive(Default)]
pub struct Set {
    object: Option<ObjectKey>,
    pub replicas: u32,
    template: Arc<PodSpec>,
    /// The owner of new pods, where that is not the workload itself but its ReplicaSet.
    owner: Option<Arc<Owner>>,
    /// Of a sample pod, with that pod's name.
    pub claims: (String, Vec<String>),
    pub pods: BTreeMap<String, Arc<Pod>>,
    /// Pods of an older revision.
    outdated: BTreeSet<String>,
    /// How long each pod of a Job runs. Without it, for ever.
    pub run_time: Option<SignedDuration>,
}

#[derive(Default)]
pub struct Workloads {
    pub sets: BTreeMap<SetKey, Set>,
    /// The Deployment of each ReplicaSet.
    parents: BTreeMap<SetKey, SetKey>,
    dirty: BTreeSet<SetKey>,
    orphans: Vec<ObjectKey>,
}

pub fn set_key(workload: &Workload) -> SetKey {
    (workload.namespace.clone(), Arc::new(Owner { kind: workload.kind.clone(), name: workload.name.clone() }))
}

impl Workloads {
    pub fn key_of(&self, pod: &Pod) -> Option<SetKey> {
        let key = (pod.namespace.clone(), pod.owner.clone().filter(|_| !pod.is_daemon() && !pod.is_static())?);
        Some(self.parents.get(&key).cloned().unwrap_or(key))
    }

    pub fn set_of(&self, pod: &Pod) -> Option<&Set> {
        self.sets.get(&self.key_of(pod)?)
    }

    pub fn observe(&mut self, change: &Change) {
        match (&change.old, &change.new) {
            (_, Some(Object::Workload(workload))) => self.observe_workload(&change.key, workload),
            (Some(Object::Workload(workload)), None) => {
                let pods = self.sets.remove(&set_key(workload)).into_iter().flat_map(|set| set.pods.into_values());
                self.orphans.extend(pods.map(|pod| ObjectKey::pod(&pod)));
            }
            _ => {
                let [old, new] = [&change.old, &change.new].map(|object| object.as_ref().and_then(as_pod));
                let Some(key) = new.or(old).and_then(|pod| self.key_of(pod)) else { return };
                if let Some(set) = self.sets.get_mut(&key) {
                    set.observe_pod(&change.key.name, new);
                    self.dirty.insert(key);
                }
            }
        }
    }

    fn observe_workload(&mut self, object: &ObjectKey, workload: &Workload) {
        let key = set_key(workload);
        if let Some(parent) = workload.owner.clone().filter(|_| workload.kind == "ReplicaSet") {
            self.parents.insert(key, (workload.namespace.clone(), Arc::new(parent)));
            return;
        }
        let set = self.sets.entry(key.clone()).or_default();
        if set.template != workload.template {
            set.outdated = set.pods.keys().cloned().collect();
        }
        set.object = Some(object.clone());
        set.replicas = workload.replicas;
        set.template = workload.template.clone();
        self.dirty.insert(key);
    }

    /// Learns from pods that are about to be loaded what their successors look like, and how many of them to keep.
    pub fn adopt<'a>(&mut self, pods: impl Iterator<Item = &'a Arc<Pod>>, loaded: impl Iterator<Item = SetKey>) {
        let mut counts: BTreeMap<SetKey, u32> = loaded.map(|key| (key, 0)).collect();
        for pod in pods {
            self.link_by_name(pod);
            // A StatefulSet's terminating pod comes back under its name.
            let key = self.key_of(pod).filter(|(_, owner)| pod.deleted.is_none() || owner.kind == "StatefulSet");
            let Some(key) = key else { continue };
            *counts.entry(key.clone()).or_default() += 1;
            let set = self.sets.entry(key).or_insert_with(|| Set { replicas: u32::MAX, ..Set::default() });
            // A pod has been through admission, and its template has not.
            set.template = pod.spec.clone();
            set.owner = pod.owner.clone();
            set.claims = (pod.name.clone(), pod.volume_claims.clone());
        }
        for (key, count) in counts {
            self.edit(&key, |set| set.replicas = set.replicas.min(count));
        }
    }

    /// A ReplicaSet that is missing from a dump is still named after its Deployment.
    fn link_by_name(&mut self, pod: &Pod) {
        let Some(key) = self.key_of(pod).filter(|key| key.1.kind == "ReplicaSet" && !self.sets.contains_key(key))
        else {
            return;
        };
        let name = key.1.name.rsplit_once('-').map_or("", |(name, _)| name).to_owned();
        let parent = (key.0.clone(), Arc::new(Owner { kind: "Deployment".into(), name }));
        if self.sets.contains_key(&parent) {
            self.parents.insert(key, parent);
        }
    }

    /// Changes a set, which is then reconciled and written to its object. Whether there is such a set.
    pub fn edit(&mut self, key: &SetKey, edit: impl FnOnce(&mut Set)) -> bool {
        self.dirty.insert(key.clone());
        self.sets.get_mut(key).map(edit).is_some()
    }

    pub fn reconcile(&mut self, cluster: &Cluster) -> Vec<Order> {
        let mut orders: Vec<_> = self.orphans.drain(..).map(Order::Delete).collect();
        for key in std::mem::take(&mut self.dirty) {
            let Some(set) = self.sets.get(&key) else { continue };
            orders.extend(set.status(cluster).map(Order::Put));
            orders.extend(if key.1.kind == "StatefulSet" { set.in_order(&key) } else { set.in_any_order(&key) });
        }
        orders
    }
}

impl Set {
    fn observe_pod(&mut self, name: &str, pod: Option<&Arc<Pod>>) {
        match pod.filter(|pod| !pod.is_finished()) {
            Some(pod) => drop(self.pods.insert(name.to_owned(), pod.clone())),
            None => {
                self.outdated.remove(name);
                if self.pods.remove(name).is_some() && pod.is_some_and(|pod| pod.phase == Phase::Succeeded) {
                    self.replicas = self.replicas.saturating_sub(1);
                }
            }
        }
    }

    /// Starts a rollout to a template with these changes.
    pub fn roll(&mut self, edit: impl FnOnce(&mut PodSpec)) {
        edit(Arc::make_mut(&mut self.template));
        self.outdated = self.pods.keys().cloned().collect();
    }

    fn live(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(|pod| &**pod).filter(|pod| pod.deleted.is_none())
    }

    fn status(&self, cluster: &Cluster) -> Option<Object> {
        let Object::Workload(stored) = cluster.get(self.object.as_ref()?)? else { return None };
        let rolling_out = self.live().any(|pod| self.outdated.contains(&pod.name));
        let current =
            Workload { replicas: self.replicas, template: self.template.clone(), rolling_out, ..(**stored).clone() };
        (current != **stored).then(|| Object::Workload(current.into()))
    }

    fn new_pod(&self, (namespace, owner): &SetKey, name: String) -> Order {
        Order::Create(Pod {
            namespace: namespace.clone(),
            spec: self.template.clone(),
            owner: Some(self.owner.as_ref().unwrap_or(owner).clone()),
            name,
            ..Pod::default()
        })
    }

    /// A Deployment's rolling update with its defaults: a quarter more pods, and a quarter unavailable.
    fn in_any_order(&self, key: &SetKey) -> Vec<Order> {
        let wanted = self.replicas as usize;
        let (old, new): (Vec<_>, Vec<_>) = self.live().partition(|pod| self.outdated.contains(&pod.name));
        let room = (wanted + wanted.div_ceil(4)).saturating_sub(old.len() + new.len());
        let missing = wanted.saturating_sub(new.len()).min(room);
        let spare_old = (old.len() + new.iter().filter(|pod| pod.ready).count()).saturating_sub(wanted - wanted / 4);
        let surplus = new.len().saturating_sub(wanted);
        let leaving = first_to_go(new, surplus).chain(first_to_go(old, spare_old));
        leaving.chain((0..missing).map(|_| self.new_pod(key, String::new()))).collect()
    }

    /// A StatefulSet's pods keep their names, and are updated one by one from the last.
    fn in_order(&self, key: &SetKey) -> Vec<Order> {
        let names: Vec<_> = (0..self.replicas).map(|ordinal| format!("{}-{ordinal}", key.1.name)).collect();
        let wanted: BTreeSet<_> = names.iter().collect();
        let delete = |name: &String| Order::Delete(ObjectKey::new(joiner_model::Kind::Pod, &key.0, name));
        let surplus = self.live().map(|pod| &pod.name).filter(|name| !wanted.contains(name));
        let steady = names.iter().all(|name| self.pods.get(name).is_some_and(|pod| pod.ready && pod.deleted.is_none()));
        let updated = names.iter().rev().find(|name| steady && self.outdated.contains(*name));
        let missing = names.iter().filter(|name| !self.pods.contains_key(*name));
        surplus.chain(updated).map(delete).chain(missing.map(|name| self.new_pod(key, name.clone()))).collect()
    }
}

/// The ReplicaSet controller's choice: unplaced, unready, cheap to delete, crowded together, young.
fn first_to_go(mut pods: Vec<&Pod>, count: usize) -> impl Iterator<Item = Order> {
    if count > 0 {
        let mut crowd: BTreeMap<_, u32> = BTreeMap::new();
        pods.iter().for_each(|pod| *crowd.entry(&pod.node_name).or_default() += 1);
        pods.sort_by_cached_key(|pod| {
            let use_so_far = (pod.node_name.is_some(), pod.phase == Phase::Running, pod.ready);
            (use_so_far, pod.spec.deletion_cost, Reverse(crowd[&pod.node_name]), Reverse(pod.created))
        });
    }
    pods.into_iter().take(count).map(|pod| Order::Delete(ObjectKey::pod(pod)))
}
