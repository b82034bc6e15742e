//! Stand-ins for the controllers of Deployments, ReplicaSets, StatefulSets and Jobs.

mod budgets;
mod daemons;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use budgets::PdbController;
pub use daemons::{DaemonSetController, daemon_target};
use joiner_model::{Object, ObjectKey, Owner, Phase, Pod, PodSpec, SignedDuration, Workload};

use crate::cluster::{SimCluster, WatchEvent, as_pod};

/// Identifies a top-level workload by its namespace, kind and name.
pub type WorkloadKey = (String, Arc<Owner>);

/// A write that one of Kubernetes' own controllers asks of the API server.
pub enum ApiWrite {
    /// Creates a pod. Its volume claims are added later, and an empty name is generated from its
    /// owner's.
    Create(Pod),
    Delete(ObjectKey),
    Put(Object),
}

/// The desired and actual pods of one workload. Its object may be missing, as in a dump of pods
/// alone.
#[derive(Default)]
pub struct WorkloadState {
    object: Option<ObjectKey>,
    pub replicas: u32,
    template: Arc<PodSpec>,
    /// The owner of new pods, where that is not the workload itself but its ReplicaSet.
    owner: Option<Arc<Owner>>,
    /// A pod whose claims and inline disks those of new pods are modelled on.
    pub sample: Option<Arc<Pod>>,
    pub pods: BTreeMap<String, Arc<Pod>>,
    /// The pods of an older revision.
    outdated: BTreeSet<String>,
    /// How long each pod of a Job runs. Without it, pods run for ever.
    pub run_time: Option<SignedDuration>,
}

/// Keeps every workload at its number of replicas, and carries out rolling updates.
#[derive(Default)]
pub struct WorkloadControllers {
    pub sets: BTreeMap<WorkloadKey, WorkloadState>,
    /// The Deployment of each ReplicaSet.
    parents: BTreeMap<WorkloadKey, WorkloadKey>,
    dirty: BTreeSet<WorkloadKey>,
    orphans: Vec<ObjectKey>,
}

pub fn workload_key(workload: &Workload) -> WorkloadKey {
    (
        workload.namespace.clone(),
        Arc::new(Owner {
            kind: workload.kind.clone(),
            name: workload.name.clone(),
        }),
    )
}

impl WorkloadControllers {
    pub fn key_of(&self, pod: &Pod) -> Option<WorkloadKey> {
        if pod.is_daemon() || pod.is_static() {
            return None;
        }
        let key = (pod.namespace.clone(), pod.owner.clone()?);
        Some(self.parents.get(&key).cloned().unwrap_or(key))
    }

    pub fn workload_of(&self, pod: &Pod) -> Option<&WorkloadState> {
        self.sets.get(&self.key_of(pod)?)
    }

    pub fn observe(&mut self, change: &WatchEvent) {
        match (&change.old, &change.new) {
            (_, Some(Object::Workload(workload))) => self.observe_workload(&change.key, workload),
            (Some(Object::Workload(workload)), None) => {
                let pods = self
                    .sets
                    .remove(&workload_key(workload))
                    .into_iter()
                    .flat_map(|set| set.pods.into_values());
                self.orphans.extend(pods.map(|pod| ObjectKey::pod(&pod)));
            }
            _ => {
                let [old, new] =
                    [&change.old, &change.new].map(|object| object.as_ref().and_then(as_pod));
                let Some(key) = new.or(old).and_then(|pod| self.key_of(pod)) else {
                    return;
                };
                if let Some(set) = self.sets.get_mut(&key) {
                    set.observe_pod(&change.key.name, new);
                    // Outside a rollout, it matters only which pods exist and are staying.
                    let state = |pod: &Arc<Pod>| (pod.deleted.is_some(), pod.is_finished());
                    if !set.outdated.is_empty() || old.map(state) != new.map(state) {
                        self.dirty.insert(key);
                    }
                }
            }
        }
    }

    fn observe_workload(&mut self, object: &ObjectKey, workload: &Workload) {
        let key = workload_key(workload);
        if workload.kind == "ReplicaSet"
            && let Some(parent) = workload.owner.clone()
        {
            self.parents
                .insert(key, (workload.namespace.clone(), Arc::new(parent)));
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

    /// Learns from pods that are about to be loaded what their replacements look like, and how many
    /// replicas to keep.
    pub fn adopt<'a>(
        &mut self,
        pods: impl Iterator<Item = &'a Arc<Pod>>,
        loaded: impl Iterator<Item = WorkloadKey>,
    ) {
        let mut counts: BTreeMap<WorkloadKey, u32> = loaded.map(|key| (key, 0)).collect();
        for pod in pods {
            self.link_by_name(pod);
            // A StatefulSet's terminating pod comes back under its name.
            let key = self
                .key_of(pod)
                .filter(|(_, owner)| pod.deleted.is_none() || owner.kind == "StatefulSet");
            let Some(key) = key else { continue };
            *counts.entry(key.clone()).or_default() += 1;
            let set = self.sets.entry(key).or_insert_with(|| WorkloadState {
                replicas: u32::MAX,
                ..WorkloadState::default()
            });
            // The pod's spec is preferred to the template, since only the pod has been through
            // admission webhooks.
            set.template = pod.spec.clone();
            set.owner = pod.owner.clone();
            set.sample = Some(Arc::new(Pod::clone(pod)));
        }
        for (key, count) in counts {
            self.edit(&key, |set| set.replicas = set.replicas.min(count));
        }
    }

    /// Finds the Deployment of a ReplicaSet that is missing from a dump, by the ReplicaSet's name.
    fn link_by_name(&mut self, pod: &Pod) {
        let Some(key) = self
            .key_of(pod)
            .filter(|key| key.1.kind == "ReplicaSet" && !self.sets.contains_key(key))
        else {
            return;
        };
        let name = key
            .1
            .name
            .rsplit_once('-')
            .map_or("", |(name, _)| name)
            .to_owned();
        let parent = (
            key.0.clone(),
            Arc::new(Owner {
                kind: "Deployment".into(),
                name,
            }),
        );
        if self.sets.contains_key(&parent) {
            self.parents.insert(key, parent);
        }
    }

    /// Changes a workload, which is then reconciled and written to its object. Returns whether the
    /// workload exists.
    pub fn edit(&mut self, key: &WorkloadKey, edit: impl FnOnce(&mut WorkloadState)) -> bool {
        self.dirty.insert(key.clone());
        self.sets.get_mut(key).map(edit).is_some()
    }

    pub fn reconcile(&mut self, cluster: &SimCluster) -> Vec<ApiWrite> {
        let mut writes: Vec<_> = self.orphans.drain(..).map(ApiWrite::Delete).collect();
        for key in std::mem::take(&mut self.dirty) {
            let Some(set) = self.sets.get(&key) else {
                continue;
            };
            writes.extend(set.status(cluster).map(ApiWrite::Put));
            writes.extend(if key.1.kind == "StatefulSet" {
                set.reconcile_as_stateful_set(&key)
            } else {
                set.reconcile_as_deployment(&key)
            });
        }
        writes
    }
}

impl WorkloadState {
    fn observe_pod(&mut self, name: &str, pod: Option<&Arc<Pod>>) {
        match pod.filter(|pod| !pod.is_finished()) {
            Some(pod) => {
                self.pods.insert(name.to_owned(), pod.clone());
            }
            None => {
                self.outdated.remove(name);
                if self.pods.remove(name).is_some()
                    && pod.is_some_and(|pod| pod.phase == Phase::Succeeded)
                {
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
        self.pods
            .values()
            .map(|pod| &**pod)
            .filter(|pod| pod.deleted.is_none())
    }

    fn status(&self, cluster: &SimCluster) -> Option<Object> {
        let Object::Workload(stored) = cluster.get(self.object.as_ref()?)? else {
            return None;
        };
        let rolling_out = self.live().any(|pod| self.outdated.contains(&pod.name));
        let current = Workload {
            replicas: self.replicas,
            template: self.template.clone(),
            rolling_out,
            ..(**stored).clone()
        };
        if current == **stored {
            None
        } else {
            Some(Object::Workload(current.into()))
        }
    }

    fn new_pod(&self, (namespace, owner): &WorkloadKey, name: String) -> ApiWrite {
        ApiWrite::Create(Pod {
            namespace: namespace.clone(),
            spec: self.template.clone(),
            owner: Some(self.owner.as_ref().unwrap_or(owner).clone()),
            name,
            ..Pod::default()
        })
    }

    /// Reconciles as a Deployment does, with the default `maxSurge` and `maxUnavailable` of 25%.
    fn reconcile_as_deployment(&self, key: &WorkloadKey) -> Vec<ApiWrite> {
        let wanted = self.replicas as usize;
        let (old, new): (Vec<_>, Vec<_>) = self
            .live()
            .partition(|pod| self.outdated.contains(&pod.name));
        let room = (wanted + wanted.div_ceil(4)).saturating_sub(old.len() + new.len());
        let missing = wanted.saturating_sub(new.len()).min(room);
        let spare_old = (old.len() + new.iter().filter(|pod| pod.ready).count())
            .saturating_sub(wanted - wanted / 4);
        let surplus = new.len().saturating_sub(wanted);
        let leaving = scale_down(new, surplus).chain(scale_down(old, spare_old));
        leaving
            .chain((0..missing).map(|_| self.new_pod(key, String::new())))
            .collect()
    }

    /// Reconciles as a StatefulSet does: pods keep their names, and are updated one by one from the
    /// last.
    fn reconcile_as_stateful_set(&self, key: &WorkloadKey) -> Vec<ApiWrite> {
        let names: Vec<_> = (0..self.replicas)
            .map(|ordinal| format!("{}-{ordinal}", key.1.name))
            .collect();
        let wanted: BTreeSet<_> = names.iter().collect();
        let delete =
            |name: &String| ApiWrite::Delete(ObjectKey::new(joiner_model::Kind::Pod, &key.0, name));
        let surplus = self
            .live()
            .map(|pod| &pod.name)
            .filter(|name| !wanted.contains(name));
        let steady = names.iter().all(|name| {
            self.pods
                .get(name)
                .is_some_and(|pod| pod.ready && pod.deleted.is_none())
        });
        let updated = names
            .iter()
            .rev()
            .find(|name| steady && self.outdated.contains(*name));
        let missing = names.iter().filter(|name| !self.pods.contains_key(*name));
        surplus
            .chain(updated)
            .map(delete)
            .chain(missing.map(|name| self.new_pod(key, name.clone())))
            .collect()
    }
}

/// Chooses the pods to delete in the ReplicaSet controller's order: unbound ones first, then
/// unready ones, those with a low deletion cost, those that share a node, and the youngest.
fn scale_down(mut pods: Vec<&Pod>, count: usize) -> impl Iterator<Item = ApiWrite> {
    if count > 0 {
        let mut crowd: BTreeMap<_, u32> = BTreeMap::new();
        pods.iter()
            .for_each(|pod| *crowd.entry(&pod.node_name).or_default() += 1);
        pods.sort_by_cached_key(|pod| {
            let use_so_far = (
                pod.node_name.is_some(),
                pod.phase == Phase::Running,
                pod.ready,
            );
            (
                use_so_far,
                pod.spec.deletion_cost,
                Reverse(crowd[&pod.node_name]),
                Reverse(pod.created),
            )
        });
    }
    pods.into_iter()
        .take(count)
        .map(|pod| ApiWrite::Delete(ObjectKey::pod(pod)))
}
